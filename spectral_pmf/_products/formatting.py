"""Formatting of headings, tables and notes as plain text and as HTML."""

from collections.abc import Sequence
from html import escape

import numpy as np
from astropy.table import Column, QTable, Table

from .tables import format_column, format_measurements


def as_text(lines: list[str], *tables: Table, notes: Sequence[str] = ()) -> str:
    """Return the heading ``lines``, the complete ``tables`` and a list of ``notes`` as text."""
    texts = ["\n".join(table.pformat(max_lines=-1, max_width=-1)) for table in tables]
    return "\n".join([*lines, "\n\n".join(texts), *(f"* {note}" for note in notes)])


def as_html(lines: list[str], *tables: Table, notes: Sequence[str] = ()) -> str:
    """Return the heading ``lines``, the complete ``tables`` and a list of ``notes`` as HTML."""
    rows = (row for table in tables for row in table.pformat(-1, -1, html=True))
    html = "".join(rows).replace("<td>", '<td style="padding: 0 0.6em">')
    if notes:
        html += f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>"
    return f"<p>{'<br>'.join(map(escape, lines))}</p>{html}"


def format_table(table: QTable, total: tuple[float, float] | None = None) -> Table:
    """Return ``table`` with string cells, in which each value is rounded to match its error.

    A ``factor`` column is added if no other column identifies the rows. ``total`` is the total
    flux and its error, which become a last row if ``table`` has more than one.
    """
    table = Table(table)
    cells = {}
    if not {"rank", "factor", "components"} & set(table.colnames):
        cells["factor"] = list(map(str, range(len(table))))
    has_total = total is not None and len(table) > 1
    for name, column in table.columns.items():
        if f"{name}_error" in table.colnames:
            pairs = list(zip(column, table[f"{name}_error"]))
            if total and has_total and name == "flux":
                pairs.append(total)
            cells[name], cells[f"{name}_error"] = format_measurements(*zip(*pairs))
        elif name not in cells:
            cells[name] = format_column(column)
    if has_total:
        cells[next(iter(cells))].append("total")
        cells = {name: [*column, ""][: len(table) + 1] for name, column in cells.items()}
    units = {name: column.unit for name, column in table.columns.items()}
    return Table([Column(np.char.strip(cells[name]), name, unit=units.get(name)) for name in cells])
