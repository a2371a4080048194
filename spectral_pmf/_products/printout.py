"""The heading and the tables that a result prints."""

from collections.abc import Iterator

from astropy.table import Table

from .._blocks.baseline import Baseline
from .cube_fit import CubeFit
from .factors import build_factor_table
from .formatting import format_table
from .lines import build_line_table
from .sources import build_source_table
from .statistics import compute_reduced_chi2, compute_total_flux

# The columns of the source table that are printed.
SOURCE_COLUMNS = "source x y size velocity velocity_error w50 w50_error flux flux_error components"


def format_heading(fit: CubeFit) -> list[str]:
    """Return the lines above the tables: the kind and size of ``fit``, its chi2 and its options."""
    method = "Doppler PMF" if fit.is_doppler else "PMF"
    target = f" of {fit.grid.title}" if fit.grid.title else ""
    lines = [
        f"{'Robust ' if fit.is_robust else ''}{method}{target} at rank {fit.rank}: "
        f"{len(fit.noise.sigma):,} spectra of {fit.grid.shape[0]} channels",
        f"chi2 {fit.chi2:,.1f}, reduced {compute_reduced_chi2(fit):.2f}; noise: {fit.noise.method}"
        + ("" if fit.converged else "; NOT CONVERGED"),
    ]
    if fit.term.line_names:
        redshift = fit.grid.redshift
        frame = "" if redshift is None else f"; velocities relative to z = {redshift:g}"
        lines.append(f"lines: {', '.join(fit.term.line_names)}{frame}")
    if fit.dataset.baseline.size:
        lines.append(f"baseline: {', and '.join(_describe_baseline(fit.dataset.baseline))}")
    if fit.absorption:
        lines.append("absorption: positive spectra and fluxes are absorbed intensity")
    if fit.history:
        cost = f", at a cost in chi2 of {fit.chi2_cost:.1f}" if fit.chi2_cost else ""
        lines.append(f"after {'; '.join(fit.history)}{cost}")
    return lines


def _describe_baseline(baseline: Baseline) -> Iterator[str]:
    """Yield a phrase for each kind of basis function in ``baseline``."""
    if len(baseline.refitted_basis) < baseline.size:
        yield "the given continuum"
    if baseline.order >= 0:
        yield f"order {baseline.order} in each pixel"
    if len(baseline.refitted_basis) > baseline.order + 1:
        yield "standing waves or spectral structure common to the pixels"


def format_tables(fit: CubeFit) -> Iterator[Table]:
    """Yield the formatted tables of the sources, factors and lines, as far as ``fit`` has them."""
    total = compute_total_flux(fit)
    if fit.is_doppler:
        yield format_table(build_source_table(fit)[SOURCE_COLUMNS.split()], total)
    yield format_table(build_factor_table(fit), total)
    if fit.term.transition_names:
        yield format_table(build_line_table(fit))
