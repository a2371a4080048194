"""Combination of included and excluded regions; regions and spectral-cube ignore exclusion."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import regions
from astropy import units as u

from ..._runtime import lock_warning_filters
from ..._typing import Array
from ..grid import Grid
from ..spectral_axis import select_nearest_range
from .crtf import parse_crtf
from .ds9 import parse_ds9
from .shapes import Rasterizer, RegionMask, has_area, is_included


@lock_warning_filters()
def compute_selection(region: Any, grid: Grid) -> tuple[Array, Array]:
    """Return the pixel and channel masks of `compute_region_masks`, if ``region`` is not None.

    Raise a `ValueError` if no pixel is selected.
    """
    masks = _merge_masks(_iterate_masks(region, Rasterizer(grid)), is_ordered=False)
    if not masks:
        raise ValueError("region has no shape with an area, such as a circle, box or polygon.")
    pixels = np.logical_and.reduce([mask.pixels == mask.include for mask in masks])
    if masks[0].include and not masks[0].pixels.any():
        _, n_rows, n_columns = grid.shape
        lon, lat = grid.celestial.all_pix2world(*grid.map_centre, 0)
        raise ValueError(
            f"region contains no pixel centre of the map, which is {n_columns} x {n_rows} pixels "
            f"around {lon % 360:.4f} {lat:.4f} (degrees). Check its coordinates, frame and size."
        )
    if not pixels.any():
        raise ValueError("The excluded regions leave no pixel. Make them smaller.")
    channels = masks[0].channels
    return pixels, np.ones(grid.shape[0], bool) if channels is None else channels


def _iterate_masks(region: Any, rasterizer: Rasterizer) -> Iterator[RegionMask]:
    """Yield the masks of ``region``: a regions object, a file path, or a nested list of these."""
    if isinstance(region, str | os.PathLike):
        yield from _read_region_file(Path(region).expanduser(), rasterizer)
    elif isinstance(region, regions.Region):
        if has_area(region):
            limits = region.meta.get("range")
            channels = None if limits is None else _mask_range(u.Quantity(limits), rasterizer.grid)
            yield RegionMask(rasterizer.compute_mask(region), is_included(region), channels)
    elif isinstance(region, list | tuple | regions.Regions):
        for member in region:
            yield from _iterate_masks(member, rasterizer)
    else:
        raise TypeError(
            f"region is a {type(region).__name__}; expected a regions object, a list of them, or "
            "the path of a DS9 or CRTF file. For a mask array, use cube.with_mask."
        )


def _mask_range(limits: u.Quantity, grid: Grid) -> Array:
    """Return the channel mask of the two ``limits`` of a CRTF range that regions has parsed."""
    channels = select_nearest_range(grid.spectral.to_unit(limits.unit), limits.value)
    return grid.spectral.require_channels(channels, "The region's range")


def _read_region_file(path: Path, rasterizer: Rasterizer) -> list[RegionMask]:
    """Return the merged masks of the DS9 or CRTF file ``path``; its content decides the format."""
    text = path.read_text("utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is binary or UTF-16. Save the region file as UTF-8 text.")
    is_crtf = "#CRTF" in text or "[[" in text.replace(" ", "")
    file_format, parse = ("CRTF", parse_crtf) if is_crtf else ("DS9", parse_ds9)
    try:
        return _merge_masks(parse(text, rasterizer), is_ordered=is_crtf)
    except ValueError as error:
        message = f"{path} cannot be read as a {file_format} region file: {error}."
        raise ValueError(message) from error


def _merge_masks(masks: Iterable[RegionMask], is_ordered: bool) -> list[RegionMask]:
    """Return the union of the included ``masks``, then that of the excluded ones, where present.

    If ``is_ordered``, as in CASA, an included mask restores the pixels that earlier masks have
    excluded. Raise a `ValueError` unless the masks have a common spectral range.
    """
    unions: dict[bool, Array] = {}  # keyed by the include flag
    ranges: list[Array | None] = []
    for pixels, include, channels in masks:
        if is_ordered and include and False in unions:
            unions[False] &= ~pixels
        # An ordered list that starts with an exclusion implicitly includes the whole map.
        if not (is_ordered and include and list(unions) == [False]):
            unions[include] = unions.get(include, False) | pixels
        if include or channels is not None:
            ranges.append(None if channels is None or channels.all() else channels)
    common_range = ranges[0] if ranges else None
    is_range_excluded = common_range is not None and True not in unions
    if is_range_excluded or any(np.any(channels != common_range) for channels in ranges):
        raise ValueError(
            "The regions have different spectral ranges, or exclude a range. Give them all the "
            "same range, or mask the cube with cube.with_mask"
        )
    return [RegionMask(unions[key], key, common_range) for key in (True, False) if key in unions]
