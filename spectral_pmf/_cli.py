"""The ``spectral-pmf`` command: it parses arguments, calls the public API, and writes files."""

import argparse
import gc
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from astropy import log
from astropy import units as u
lazy import numpy as np
lazy from astropy.io import fits
lazy from matplotlib import pyplot as plt

import spectral_pmf

from .exceptions import PMFWarning
lazy from ._io.fits_writing import replace_atomically
lazy from ._io.grid import Grid
lazy from ._io.open_cube import read_uncertainty
lazy from ._products.tables import infer_table_format
lazy from ._results.files import check_writable

# Negative numbers, such as "-1e3", that argparse parses as options unless a space precedes them.
_AMBIGUOUS_NUMBER = re.compile(r"-(\d+\.|(\d+\.?\d*|\.\d+)e[-+]?\d+)", re.IGNORECASE)
# The CREATOR card of denoised cubes. --overwrite replaces no other cube.
_DENOISED_CREATOR = "spectral-pmf fit --denoised"


class _ArgumentParser(argparse.ArgumentParser):
    """An argument parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        """Print ``message`` without the usage text, and exit with status 2."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def run() -> NoReturn:
    """Run `main` as the process's entry point, and exit with its status.

    Existing objects are excluded from garbage collection, because scanning the objects of the
    imported libraries for reference cycles would slow the command down.
    """
    gc.freeze()
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with ``arguments`` (default: ``sys.argv[1:]``); return the exit status."""
    tokens = sys.argv[1:] if arguments is None else arguments
    tokens = [f" {token}" if _AMBIGUOUS_NUMBER.fullmatch(token) else token for token in tokens]
    options = _build_parser().parse_args(tokens)
    log_level = log.level
    with warnings.catch_warnings():
        # Suppress other libraries' header warnings, which would obscure this package's messages.
        log.setLevel("ERROR")
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", PMFWarning)
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
        try:
            options.run(options)
        except (OSError, ValueError, TypeError, MemoryError, EOFError, u.UnitsError) as error:
            _print_diagnostic("error", error)
            return 1
        except KeyboardInterrupt:
            _print_diagnostic("error", "interrupted")
            return 130
        finally:
            log.setLevel(log_level)
    return 0


def _print_diagnostic(severity: str, message: Any) -> None:
    """Print ``message`` to stderr on one line, prefixed by ``severity``."""
    print(f"spectral-pmf: {severity}: {' '.join(str(message).split())}", file=sys.stderr)


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser of the subcommands; each sets ``options.run`` to its handler."""
    text = "Positive Matrix Factorization of spectral cubes."
    parser = _ArgumentParser("spectral-pmf", description=text)
    parser.add_argument("--version", action="version", version=spectral_pmf.__version__)
    commands = parser.add_subparsers(required=True, metavar="{demo,fit,scan}")

    text = "fit a simulation of the Thumbprint Nebula; write thumbprint* in the current directory"
    commands.add_parser("demo", help=text, description=text).set_defaults(run=_run_demo)

    common = _ArgumentParser(add_help=False)
    common.add_argument("cube", type=Path, help="a FITS or GILDAS cube, or a CASA image")
    common.add_argument("--hdu", type=_parse_hdu, help="the cube's HDU (default: the first cube)")
    common.add_argument(
        "--noise", help="a sigma, as in '0.2 K', or a FITS file of errors (default: measured)"
    )
    common.add_argument(
        "--noise-hdu", type=_parse_hdu, help="the HDU of the errors, in --noise or else in the cube"
    )
    common.add_argument(
        "--line-free",
        nargs=3,
        action="append",
        metavar=("FROM", "TO", "UNIT"),
        help="estimate the noise in this range, as in -20 -5 km/s; may be repeated",
    )
    common.add_argument(
        "--range", nargs=3, metavar=("FROM", "TO", "UNIT"), help="fit only this spectral range"
    )
    common.add_argument(
        "--baseline", type=_parse_baseline, default="auto", help="an order, none or auto (default)"
    )
    common.add_argument("--continuum", type=Path, help="a cube with a model of the continuum")
    common.add_argument("--absorption", action="store_true", help="fit lines below the baseline")
    common.add_argument("--region", type=Path, help="a DS9 or CRTF file")
    common.add_argument(
        "--rest-value", type=_parse_quantity, help="of the line, as in '115.27 GHz'"
    )
    common.add_argument("--robust", action="store_true", help="downweight outliers (> 4 sigma)")
    common.add_argument(
        "--false-alarm-rate", type=float, help="the expected false sources (default: 0.01)"
    )
    common.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    common.add_argument("--memory", help="the memory budget, as in '4 GB' (default: 600 MB)")
    common.add_argument("--plot", type=Path, help="write the figure here, as PNG, PDF or SVG")
    common.add_argument("--overwrite", action="store_true", help="replace existing files")

    text = "fit a cube and print its factors"
    fit = commands.add_parser("fit", parents=[common], help=text, description=text)
    fit.add_argument("--rank", type=int, help="the number of factors (default: as scan recommends)")
    fit.add_argument("--doppler", action="store_true", help="fit each profile's velocity field")
    fit.add_argument(
        "--lines",
        nargs="+",
        help="a multiplet, as in 'NH3 (1,1)'; free; or entries, as in 'Ha=6562.80 AA' "
        "'NII=6583.45 AA:3,6548.05 AA:1' (default: identified from the rest frequency)",
    )
    fit.add_argument("--redshift", type=float, help="the redshift of zero velocity")
    fit.add_argument(
        "--project",
        nargs=2,
        type=Path,
        metavar=("CUBE", "OUTPUT"),
        help="also fit these factors to another cube, and write that result",
    )
    fit.add_argument("--fixed-widths", action="store_true", help="fit velocities, not widths")
    fit.add_argument(
        "--opacity",
        action=argparse.BooleanOptionalAction,
        help="fit an optical depth (default: for a known multiplet)",
    )
    fit.add_argument("--lsf", type=_parse_quantity, help="the instrument's FWHM, as in '2.5 AA'")
    fit.add_argument("--guess", nargs="+", metavar="V", help="initial centres, as in 8 29 km/s")
    fit.add_argument("--errors", action="store_true", help="add errors from 100 noise replicates")
    fit.add_argument("-o", "--output", type=Path, help="write the result to this FITS file")
    fit.add_argument(
        "--sources", type=Path, help="write a Doppler fit's sources, in the suffix's format"
    )
    fit.add_argument("--denoised", type=Path, help="write the denoised cube to this FITS file")
    fit.set_defaults(run=_run_fit)

    text = "estimate the number of factors in a cube"
    scan = commands.add_parser("scan", parents=[common], help=text, description=text)
    scan.add_argument("--compare", action="store_true", help="also fit the neighbouring ranks")
    scan.set_defaults(run=_run_scan)
    return parser


def _parse_hdu(text: str) -> int | str:
    """Return ``text`` as the index of an HDU if it is a number, or else as its name."""
    return int(text) if text.isdigit() else text


def _parse_quantity(text: str) -> u.Quantity:
    """Parse ``text`` as a number with a unit, such as "2.5 AA"."""
    try:
        return u.Quantity(text)
    except TypeError, ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with a unit") from None


def _parse_baseline(text: str) -> int | str | None:
    """Parse the value of ``--baseline``: a polynomial order, "none" or "auto"."""
    keywords = {"auto": "auto", "none": None}
    if not (text.isdigit() or text.lower() in keywords):
        raise argparse.ArgumentTypeError(f"{text!r} is not an order, none or auto")
    return int(text) if text.isdigit() else keywords[text.lower()]


def _parse_lines(tokens: list[str] | None) -> Any:
    """Convert the ``tokens`` of ``--lines`` to the ``lines`` option of `spectral_pmf.pmf`.

    Tokens of the form ``name=line[:strength],...`` give a dict. If no token contains "=", they are
    joined into one string: the name of a multiplet, or "free".
    """
    if tokens is None or not any("=" in token for token in tokens):
        return tokens and " ".join(tokens)
    entries = {}
    for token in tokens:
        name, _, lines = token.partition("=")
        try:
            parts = (item.partition(":") for item in lines.split(","))
            entries[name] = {u.Quantity(line): float(strength or 1) for line, _, strength in parts}
        except TypeError, ValueError:
            raise ValueError(
                f"--lines {token!r} must have the form 'NII=6583.45 AA:3,6548.05 AA:1'."
            ) from None
    if len(entries) < len(tokens):
        raise ValueError("Two entries of --lines have the same name.")
    return entries


def _parse_limits(low: str, high: str, unit: str) -> tuple[u.Quantity, u.Quantity]:
    """Return the limits ``low`` and ``high`` of a spectral range as quantities in ``unit``."""
    return u.Quantity(float(low), unit), u.Quantity(float(high), unit)


def _parse_guess(tokens: list[str] | None) -> u.Quantity | None:
    """Parse the ``tokens`` of ``--guess``: numbers, followed by their unit."""
    if tokens is None:
        return None
    try:
        return u.Quantity([float(token) for token in tokens[:-1]], tokens[-1])
    except ValueError:
        raise ValueError("--guess takes numbers and then their unit, as in 8 29 km/s.") from None


def _read_noise(options: argparse.Namespace, cube: Any) -> Any:
    """Return the ``noise`` option for ``cube``, from ``--noise`` and ``--noise-hdu``.

    This is None, the errors read from a file, or a scalar standard deviation.
    """
    if options.noise is None and options.noise_hdu is None:
        return None
    if (path := Path(options.noise or options.cube)).exists():
        return read_uncertainty(path, options.noise_hdu, cube)
    try:
        return u.Quantity(options.noise)
    except TypeError, ValueError:
        raise ValueError(
            f"--noise {options.noise!r} is neither a file nor a sigma, as in '0.2 K'."
        ) from None


def _check_outputs(options: argparse.Namespace, outputs: Sequence[Path | None]) -> None:
    """Raise if a path in ``outputs`` is an input, is repeated, or may not be overwritten.

    The inputs are the paths in ``options``. Items of ``outputs`` that are None are skipped.
    """
    projected_cube = (getattr(options, "project", None) or [None])[0]
    inputs = options.cube, options.noise, options.region, options.continuum, projected_cube
    reserved_paths = [Path(path).expanduser().resolve() for path in inputs if path]
    for path in filter(None, outputs):
        target = path.expanduser().resolve()
        for other in reserved_paths:
            # A CASA image is a directory, and hard links resolve to different paths.
            is_link = target.exists() and other.exists() and target.samefile(other)
            if is_link or target.is_relative_to(other):
                raise ValueError(f"{path} is an input, or is named twice. Choose another name.")
        reserved_paths.append(target)
        is_denoised = path == getattr(options, "denoised", None) and _is_denoised_output(target)
        if not (is_denoised and options.overwrite):
            check_writable(target, options.overwrite, "--overwrite")


def _is_denoised_output(path: Path) -> bool:
    """Return whether ``path`` is a FITS file that was written by ``--denoised``."""
    try:
        return fits.getheader(path).get("CREATOR") == _DENOISED_CREATOR
    except OSError, EOFError:
        return False


def _select_table_format(path: Path) -> str:
    """Return astropy's table format for the suffix of ``path``, or ECSV for an unknown suffix."""
    default = "fits" if ".fits" in map(str.lower, path.suffixes) else "ascii.ecsv"
    table_format = infer_table_format(path) or default
    package = {"hdf5": "h5py", "parquet": "pyarrow"}.get(table_format)
    if package and not find_spec(package):
        raise ValueError(f"--sources {path} requires {package}. Install it, or use another suffix.")
    return table_format


def _read_inputs(options: argparse.Namespace, *outputs: Path | None) -> dict[str, Any]:
    """Read the input files, and return the keyword arguments common to ``fit`` and ``scan``.

    The paths ``outputs`` are checked first, so that an unwritable one fails before any computation.
    """
    _check_outputs(options, outputs)
    ranges = options.line_free and [_parse_limits(*tokens) for tokens in options.line_free]
    names: tuple[str, ...]
    names = "region", "rest_value", "baseline", "absorption", "robust", "seed", "memory"
    if options.false_alarm_rate is not None:
        names += ("false_alarm_rate",)
    cube = spectral_pmf.read_cube(options.cube, options.hdu)
    noise = _read_noise(options, cube)
    continuum = options.continuum and spectral_pmf.read_cube(options.continuum)
    cubes = {"cube": cube, "noise": noise, "continuum": continuum}
    if options.range:
        cubes = _crop_to_range(cubes, options)
    return cubes | {"line_free": ranges} | {name: getattr(options, name) for name in names}


def _crop_to_range(cubes: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    """Crop the values of ``cubes`` to the channels in ``--range``.

    Only values with the shape of ``cubes["cube"]``, or of one of its spectra, are cropped.
    """
    cube = cubes["cube"]
    spectral = Grid.from_cube(cube, options.rest_value).spectral
    mask = spectral.select_channels(_parse_limits(*options.range), "--range")
    first, last = mask.nonzero()[0][[0, -1]]

    def crop_channels(values: Any) -> Any:
        has_channels = np.shape(getattr(values, "array", values)) in (cube.shape, cube.shape[:1])
        return values[first : last + 1] if has_channels else values

    return {name: crop_channels(values) for name, values in cubes.items()}


def _save_figure(figure: Any, path: Path | str) -> None:
    """Write ``figure`` to ``path`` atomically, in the suffix's format or as PNG, and close it."""
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130, format=Path(path).suffix[1:] or "png")
    plt.close(figure)
    print(f"Wrote {path}")


def _run_fit(options: argparse.Namespace) -> None:
    """Run the ``fit`` subcommand: fit the cube, print the result and write the outputs."""
    second_path, projection_path = options.project or (None, None)
    for name in ("sources", "opacity"):
        if getattr(options, name) and not options.doppler:
            raise ValueError(f"Only a Doppler fit has {name}. Add --doppler.")
    outputs = options.output, options.plot, options.sources, options.denoised, projection_path
    table_format = options.sources and _select_table_format(options.sources)
    inputs = _read_inputs(options, *outputs)
    second_cube = spectral_pmf.read_cube(second_path) if second_path else None
    result = spectral_pmf.pmf(
        rank=options.rank,
        doppler=options.doppler,
        lines=_parse_lines(options.lines),
        redshift=options.redshift,
        widths=not options.fixed_widths,
        opacity=options.opacity,
        lsf=options.lsf,
        guess=_parse_guess(options.guess),
        **inputs,
    )
    print(result)
    if options.errors:
        print(result.errors())
    if options.output:
        result.write(options.output, overwrite=options.overwrite)
        print(f"Wrote {options.output}")
    if options.sources:
        with replace_atomically(options.sources) as temporary_path:
            result.sources.write(temporary_path, format=table_format)
        print(f"Wrote {options.sources}")
    if options.denoised:
        hdus = result.denoised().hdulist
        hdus[0].header["CREATOR"] = _DENOISED_CREATOR
        hdus.writeto(options.denoised, overwrite=options.overwrite)
        print(f"Wrote {options.denoised}")
    if options.plot:
        _save_figure(result.plot(), options.plot)
    if projection_path:
        print(projection := result.project(second_cube, memory=options.memory))
        projection.write(projection_path, overwrite=options.overwrite)
        print(f"Wrote {projection_path}")


def _run_scan(options: argparse.Namespace) -> None:
    """Run the ``scan`` subcommand: print the rank scan, and optionally plot it."""
    scan = spectral_pmf.scan_ranks(**_read_inputs(options, options.plot))
    print(scan)
    if options.compare:
        scan.table.pprint_all()
        scan.lineage().pprint_all()
    if options.plot:
        _save_figure(scan.plot(None if options.compare else []), options.plot)


def _run_demo(options: argparse.Namespace) -> None:
    """Run the ``demo`` subcommand: fit a simulated cube, and write to the current directory."""
    print("This is a simulated likeness of the Thumbprint Nebula, not observed data.\n")
    scan = spectral_pmf.scan_ranks(spectral_pmf.simulate.thumbprint().cube)
    print(scan, scan[3], scan[4], sep="\n\n", end="\n\n")
    # Choose an unused file stem, because the user may have edited the files of an earlier run.
    names = ("thumbprint" if run == 1 else f"thumbprint{run}" for run in range(1, sys.maxsize))
    stem = next(name for name in names if not any(Path().glob(f"{name}[._]*")))
    scan[4].write(f"{stem}.fits")
    print(f"Wrote {stem}.fits (rank 4)")
    _save_figure(scan.plot([3, 4]), f"{stem}_ranks.png")
    for rank in (3, 4):
        _save_figure(scan[rank].plot("dots"), f"{stem}_rank{rank}.png")
