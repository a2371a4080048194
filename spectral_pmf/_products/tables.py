"""Astropy tables with display formats, rounding to the errors, and format-specific writing."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from astropy.io import registry
from astropy.table import Column, QTable, Table
from astropy.table.connect import TableWrite

from .._io import sky_geometry
from .._io.grid import Grid
from .._runtime import lock_warning_filters

# An error below this fraction of its value is floating-point round-off.
MIN_RELATIVE_ERROR = 1e-12
_SKY_KEYS = ("SKYFRAME", "RADESYS", "EQUINOX", "MJD-OBS")
_SPECTRAL_KEYS = ("SPECTYPE", "SPECSYS", "RESTFRQ", "REDSHIFT")
# Matches before a formula prefix at the start of a cell, or after a separator that CSV leaves
# unquoted and that a spreadsheet may split on.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@])")
# In Unicode order, from U+03B1.
_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron
    pi rho varsigma sigma tau upsilon phi chi psi omega""".split()
_LATEX_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "[": "{[}", "]": "{]}"}
    | {chr(0x3B1 + n): rf"$\{name}$" for n, name in enumerate(_GREEK_NAMES)}
    | {"\N{GREEK SMALL LETTER OMICRON}": "o"}
)


class _FactorTableWrite(TableWrite):
    """Adapts a table's text and metadata to the output format, then calls astropy's writer."""

    def __init__(self, instance: QTable, cls: type) -> None:
        super().__init__(instance, cls)
        self.table = instance

    def __call__(self, *args: Any, format: str | None = None, **options: Any) -> None:
        """Write the table; the arguments are those of `astropy.table.Table.write`."""
        table = QTable(self.table, copy=False)
        table.meta = dict(table.meta)
        if format is None and args and isinstance(args[0], str | os.PathLike):
            format = infer_table_format(args[0])
        name = (format or "").removeprefix("ascii.")
        frames = {key: table.meta[key] for key in _SKY_KEYS + _SPECTRAL_KEYS if key in table.meta}
        comments = [_describe_frames(frames, frames)] if frames else []
        if name == "fits":
            table = _escape_text(table, escape_non_ascii)
        elif name in ("latex", "aastex"):
            table = _format_latex_table(table, options.get("names"))
            latex_options = dict(options.get("latexdict", {}))
            preamble = np.atleast_1d(latex_options.get("preamble", [])).tolist()
            latex_options["preamble"] = [*(f"% {text}" for text in comments), *preamble]
            options["latexdict"] = latex_options
        elif "votable" in name:
            descriptions = filter(None, [table.meta.get("description"), *comments])
            table.meta["description"] = "; ".join(descriptions)
        elif name in ("ipac", "tdat"):
            keywords = {key: table.meta.pop(key) for key in frames}
            if name == "ipac":
                keywords = {key: {"value": value} for key, value in keywords.items()}
            table.meta["keywords"] = keywords | table.meta.get("keywords", {})
        elif name == "ecsv":
            if options.get("delimiter") == ",":
                table = _escape_text(table, _escape_formula)
        elif name not in ("hdf5", "parquet", "pandas.json"):
            table = _escape_text(table, _escape_formula)
            key = "initial_comments" if name == "qdp" else "comments"
            prefix = "! " if name == "qdp" else ""
            table.meta[key] = [*table.meta.get(key, []), *(prefix + text for text in comments)]
        table.write(*args, format=format, **options)


class FactorTable(QTable):
    """A table that writes its frames and line names in the form that each format requires.

    In LaTeX, each error is in the cell of its value.
    """

    write = registry.UnifiedReadWriteMethod(_FactorTableWrite)


def infer_table_format(path: str | os.PathLike) -> str | None:
    """Return astropy's table format for the suffix of ``path``, ignoring case; None if unknown."""
    name = os.fsdecode(path).lower()
    formats = registry.identify_format("write", Table, name, None, [name], {})
    if not formats and name.endswith((".vot", ".votable", ".xml")):
        return "votable"  # astropy identifies VOTables only when reading
    return next(iter(formats), None)


@lock_warning_filters()
def build_table(columns: dict[str, Any], grid: Grid | None = None) -> QTable:
    """Return a table of ``columns``, with the sky and spectral frames of ``grid`` as metadata.

    A column that has an ``_error`` column is displayed with enough digits to resolve its errors.
    """
    table = FactorTable(columns)
    for name, column in table.columns.items():
        if column.dtype.kind == "f":
            value_format = ".7g" if "velocity" in name else ".4g"
            column.info.format = ".2g" if "error" in name else value_format
        if f"{name}_error" in table.colnames:
            values, errors = (np.abs(np.asarray(table[key])) for key in (name, f"{name}_error"))
            if (valid := (errors > 0) & (values > 0)).any():
                digits = np.floor(np.log10(values[valid])) - np.floor(np.log10(errors[valid]))
                column.info.format = f".{int(np.clip(digits.max() + 2, 2, 9))}g"
    if grid is not None:
        table.meta.update(sky_geometry.get_frame_cards(grid.celestial) | grid.axis_cards)
        for name, column in table.columns.items():
            if name in sky_geometry.get_coordinate_names(grid.celestial):
                column.info.format = f".{sky_geometry.COORDINATE_DECIMALS}f"
                column.info.description = _describe_frames(table.meta, _SKY_KEYS)
            elif name in ("velocity", "peak_velocity"):
                column.info.description = _describe_frames(table.meta, _SPECTRAL_KEYS)
    return table


def _describe_frames(meta: dict[str, Any], keys: Iterable[str]) -> str:
    """Format the items of ``meta`` that ``keys`` names, as in ``"RADESYS ICRS"``."""
    return ", ".join(f"{key} {meta[key]}" for key in keys if key in meta)


def format_measurements(values: Any, errors: Any) -> tuple[list[str], list[str]]:
    """Format ``values`` and ``errors``, rounded to two significant digits of each error.

    All cells share one exponent, if they need any. A value without an error has five digits.

    Returns
    -------
    value_texts, error_texts : list of str
    """
    values, errors = (np.ma.filled(np.ma.array(data, float), np.nan) for data in (values, errors))
    errors = np.where(errors < MIN_RELATIVE_ERROR * np.abs(values), 0, errors)
    has_error = np.isfinite(errors) & (errors > 0)
    magnitudes = np.abs([values, errors])
    largest = _get_exponent(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
    decimals = [
        1 - _get_exponent(float(f"{error:.2g}")) if is_known else 4 - largest
        for error, is_known in zip(errors, has_error)
    ]
    is_fixed_point = -3 <= largest <= 4 or all(-4 <= count <= 6 for count in decimals)
    exponent = 0 if is_fixed_point else largest

    def format_number(number: float, decimal_count: int, trim_zeros: bool) -> str:
        if not np.isfinite(number):
            return str(number)
        decimal_count += exponent
        text = f"{round(number / 10.0**exponent, decimal_count):z.{max(decimal_count, 0)}f}"
        if trim_zeros and "." in text:
            text = text.rstrip("0").removesuffix(".")
        return f"{text}e{exponent}" if exponent and text != "0" else text

    value_texts, error_texts = [], []
    for value, error, count, is_known in zip(values, errors, decimals, has_error):
        error_texts.append(format_number(error, count, not is_known))
        # A value far below its error keeps its leading digit, so that it is not printed as "0".
        is_rounded_away = count + exponent <= 0 and _get_exponent(value) < -count
        if is_rounded_away:
            count = min(-_get_exponent(value), count + 4)
        value_texts.append(format_number(value, count, is_rounded_away or not is_known))
    return value_texts, error_texts


def _get_exponent(number: float) -> int:
    """Return the power of ten of the leading digit; 0 if ``number`` is zero or not finite."""
    return int(np.floor(np.log10(abs(number)))) if 0 < abs(number) < np.inf else 0


def _format_latex_cell(value: str, error: str = "0") -> str:
    """Return the formatted numbers ``value`` and ``error`` as one LaTeX math expression."""
    if not np.isfinite(float(value)):
        return "--"
    mantissa, _, exponent = value.partition("e")
    if 0 < float(error) < np.inf:
        error, _, exponent = error.partition("e")
        mantissa = rf"({mantissa} \pm {error})" if exponent else rf"{mantissa} \pm {error}"
    return rf"${mantissa} \times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"


def _format_latex_table(table: QTable, headings: list[str] | None) -> Table:
    """Return ``table`` with LaTeX cells and column names.

    Each error is merged into the cell of its value, unless ``headings`` names every column.
    """
    merged = Table(table)
    merge_errors = headings is None or len(headings) < len(table.colnames)
    for name in table.colnames:
        if name not in merged.colnames:
            continue
        column = merged[name]
        if column.dtype.kind == "U":
            merged[name] = [text.translate(_LATEX_ESCAPES) for text in column]
        elif merge_errors and f"{name}_error" in merged.colnames:
            texts = format_measurements(column, merged[f"{name}_error"])
            merged[name] = Column(list(map(_format_latex_cell, *texts)), unit=column.unit)
            merged.remove_column(f"{name}_error")
        elif column.dtype.kind == "f" and any(
            "e" in text or "nan" in text for text in column.info.iter_str_vals()
        ):
            cells = map(_format_latex_cell, format_column(column))
            merged[name] = Column(list(cells), unit=column.unit)
    if headings is None:
        headings = [name.replace("_", " ").translate(_LATEX_ESCAPES) for name in merged.colnames]
        merged.rename_columns(merged.colnames, headings)
    return merged


def format_column(column: Column) -> list[str]:
    """Return the cells of ``column`` in its display format, with at most one common exponent."""
    texts = [text.strip() for text in column.info.iter_str_vals()]
    if column.dtype.kind != "f" or not any("e" in text for text in texts):
        return texts
    values = [np.nan if text == "--" else float(text) for text in texts]
    return format_measurements(values, np.zeros(len(values)))[0]


def escape_non_ascii(text: str) -> str:
    """Replace the non-ASCII characters of ``text``, which FITS forbids, by Python escapes."""
    return text.encode("unicode_escape").decode()


def _escape_formula(text: str) -> str:
    """Insert the apostrophe that makes a spreadsheet read a formula in ``text`` as a string."""
    return _FORMULA_START.sub("'", text)


def _escape_text(table: QTable, escape: Callable[[str], str]) -> QTable:
    """Copy ``table``, with ``escape`` applied to the string cells and the column names."""
    escaped = QTable(table)
    for name in escaped.colnames:
        if escaped[name].dtype.kind == "U":
            escaped[name] = np.array([escape(text) for text in escaped[name]], str)
    escaped.rename_columns(escaped.colnames, [escape(name) for name in escaped.colnames])
    return escaped
