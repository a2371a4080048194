"""``python -m spectral_pmf``."""

from ._cli import run

if __name__ == "__main__":
    run()
