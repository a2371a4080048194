"""Run the benchmarks that the manual quotes: python -m benchmarks [SECTION ...]

Set SPECTRAL_PMF_CUBES to a directory of real cubes to include them.
"""

import argparse
import os
import warnings

os.environ["TQDM_DISABLE"] = "1"

from . import accuracy, calls, continua, lines, memory, recover, score, speed
from .skies import KINDS
from .tools import describe_hardware

SECTIONS = {
    "peers": speed.compare_nmf_libraries,
    "weights": speed.measure_weighting_cost,
    "scaling": speed.measure_scaling,
    "analyses": speed.measure_analysis_cost,
    "gaussians": speed.compare_gaussian_fitting,
    "moving": speed.measure_doppler_cost,
    "startup": calls.measure_startup,
    "calls": calls.measure_public_calls,
    "streaming": memory.measure_streaming,
    "cluster": memory.measure_cluster,
    "score": score.print_scoreboard,
    "recover": recover.measure_denoising,
    "rank": accuracy.measure_rank_accuracy,
    "uncertainty": accuracy.measure_error_calibration,
    "doppler": accuracy.measure_doppler_accuracy,
    "maps": accuracy.measure_map_accuracy,
    "multiplets": lines.measure_multiplet_accuracy,
    "opacity": lines.measure_opacity_accuracy,
    "continua": continua.measure_flux_on_continuum,
    "crowd": continua.measure_crowded_field,
    "apertures": lines.measure_aperture_accuracy,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    score_options = parser.add_argument_group("options of the score section")
    score_options.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    score_options.add_argument("--seeds", type=int, default=20, help="seeds per kind (default: 20)")
    score_options.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    score_options.add_argument(
        "--processes", type=int, help="worker processes (default: one per core)"
    )
    options = vars(parser.parse_args())
    sections = options.pop("sections") or list(SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    print(describe_hardware())
    for name in sections:
        print(f"\n== {name}: {SECTIONS[name].__doc__}")
        SECTIONS[name](**options if name == "score" else {})
