"""HTML tables of escaped text, for notebooks."""

from collections.abc import Iterable, Sequence
from html import escape


def format_html_table(rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose cells are not interpreted as HTML or LaTeX."""
    row_elements = (f"<tr>{''.join(map(_format_cell, cells))}</tr>" for cells in rows)
    return f"<table>{''.join(row_elements)}</table>"


def _format_cell(text: str) -> str:
    # Notebooks render the text between two dollar signs of one text node as LaTeX.
    return f'<td style="text-align: left">{escape(text).replace("$", "<span>$</span>")}</td>'
