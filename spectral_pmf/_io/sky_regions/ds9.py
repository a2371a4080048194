"""Parsing of DS9 region files, including the frames and flags that regions does not support."""

import re
import warnings
from collections.abc import Iterator

import regions

from ..._runtime import lock_warning_filters
from .shapes import Rasterizer, RegionMask, contains_points, has_area, is_included

_FRAME_NAMES = "image physical icrs fk5 j2000 fk4 b1950 galactic ecliptic wcs wcs0".split()
_QUOTED_VALUE = re.compile(r"=\s*(\{[^}]*\}|\"[^\"]*\"|'[^']*')")
_BACKGROUND_FLAG = re.compile(r"#.*\b(background\b(?!\s*=\s*0)|source\s*=\s*0)")
# DS9 allows a box or an ellipse without an angle, but regions requires one.
_SHAPE_WITHOUT_ANGLE = re.compile(r"((?:box|ellipse)\((?:[^,()]+,){3}[^,()]+)\)")
_IGNORED_KEYWORDS = tuple("global tile vector ruler compass projection segment polyline".split())


def parse_ds9(text: str, rasterizer: Rasterizer) -> Iterator[RegionMask]:
    """Yield a mask for each shape in the DS9 file ``text``, except markers and backgrounds."""
    frame = "physical"  # DS9's default
    for statement in _split_statements(text):
        if statement in _FRAME_NAMES:
            frame = rasterizer.frame.name if statement.startswith("wcs") else statement
        elif not (statement.startswith(_IGNORED_KEYWORDS) or _BACKGROUND_FLAG.search(statement)):
            for region in filter(has_area, _parse_statement(frame, statement)):
                if frame == "physical":
                    x_scale, x_offset, y_scale, y_offset = rasterizer.grid.physical_transform
                    x = (rasterizer.x + 1 - x_offset) / x_scale
                    y = (rasterizer.y + 1 - y_offset) / y_scale
                    yield RegionMask(contains_points(region, x - 1, y - 1), is_included(region))
                else:
                    yield RegionMask(rasterizer.compute_mask(region), is_included(region))


def _split_statements(text: str) -> Iterator[str]:
    """Yield the statements of ``text`` in lower case, with labels emptied and missing angles 0.

    Newlines and semicolons separate statements. After a ``#``, a semicolon starts a new statement
    only if a shape or a frame follows it.
    """
    for line in text.lower().splitlines():
        follows_comment = False
        for statement in map(str.strip, _QUOTED_VALUE.sub("={}", line).split(";")):
            if statement.startswith("#"):
                break
            if statement and (not follows_comment or "(" in statement or statement in _FRAME_NAMES):
                yield _SHAPE_WITHOUT_ANGLE.sub(r"\1,0)", statement)
            follows_comment = "#" in statement


def _parse_statement(frame: str, statement: str) -> list:
    """Return the regions of a ``statement`` in ``frame``, or raise a `ValueError` if invalid."""
    with lock_warning_filters():
        # The parser skips an invalid shape with a warning, which would alter the selection.
        warnings.filterwarnings(
            "error", "(?!Found duplicate).*(skipping|unable to|not a valid|cannot)"
        )
        text = f"{'image' if frame == 'physical' else frame}\n{statement}"
        try:
            return list(regions.Regions.parse(text, format="ds9"))
        except Exception as error:  # the parser raises many exception types
            reason = " ".join(str(error).replace(", skipping", "").split()).rstrip(".")
            raise ValueError(f"in '{statement}', {reason}") from error
