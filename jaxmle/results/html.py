"""The content of a summary, and its rendering as text for a terminal or as HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import pandas as pd

#: The rows of a table that a summary shows, so that it fits on a screen.
MAX_TABLE_ROWS = 20

# Colors are inherited or translucent, so that they suit any theme. Styles are inline, as viewers strip style sheets.
_SUMMARY_STYLE = "max-width:68em;line-height:1.45;text-align:left;overflow-wrap:anywhere"
_TITLE_STYLE = "font-weight:600;font-size:1.1em;margin-bottom:6px"
_NOTE_STYLE = "margin:4px 0;padding:4px 10px;border-left:4px solid #e69f00;background:rgba(230,159,0,.14)"
_PART_STYLE = "margin-top:10px;overflow-x:auto"
_TABLE_STYLE = (
    "border-collapse:collapse;margin:0;width:auto;color:inherit;font-size:inherit;font-variant-numeric:tabular-nums"
)
_HEADER_ROW_STYLE = "border-bottom:1px solid rgba(128,128,128,.5)"
_CELL_STYLE = "padding:2px 8px;color:inherit;white-space:nowrap"


class SummaryTable(NamedTuple):
    """A table in a summary, of which the first `MAX_TABLE_ROWS` rows are shown."""

    frame: pd.DataFrame
    float_format: str = "{:.4g}"
    caption: str = ""

    @property
    def cells(self) -> pd.DataFrame:
        """The rows that are shown, with their floats formatted."""
        return self.frame[:MAX_TABLE_ROWS].map(
            lambda cell: self.float_format.format(cell) if isinstance(cell, float) else cell
        )

    @property
    def footer(self) -> str:
        """A line that counts the rows that are not shown, or an empty string."""
        hidden_count = len(self.frame) - MAX_TABLE_ROWS
        return f"... and {hidden_count:,} more" if hidden_count > 0 else ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.caption, self.cells.to_string(), self.footer]))


class Summary(NamedTuple):
    """A printable summary of a result."""

    title: str
    notes: Sequence[str]  # warnings, which are highlighted below the title
    parts: Sequence[SummaryTable | str]  # tables and paragraphs

    def render_text(self) -> str:
        return "\n\n".join(["\n! ".join([self.title, *self.notes]), *map(str, self.parts)])

    def render_html(self) -> str:
        """Return the summary as HTML with all text escaped. The CSS classes stop MathJax from parsing a `$`."""
        elements = [
            _render_element("div", escape(self.title), _TITLE_STYLE),
            *(_render_element("div", escape(note), _NOTE_STYLE) for note in self.notes),
            *(_render_element("div", _render_part(part), _PART_STYLE) for part in self.parts),
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{_SUMMARY_STYLE}">{"".join(elements)}</div>'


def _render_element(tag: str, inner_html: str, style: str) -> str:
    return f'<{tag} style="{style}">{inner_html}</{tag}>'


def _render_part(part: SummaryTable | str) -> str:
    if isinstance(part, str):
        return escape(part).replace("\n", "<br>")
    cells = part.cells
    axis_names = " \\ ".join(str(name) for name in (cells.index.name, cells.columns.name) if name is not None)
    rows = [_render_row([axis_names, *cells.columns], "th", _HEADER_ROW_STYLE)]
    rows += [_render_row(row, "td", "") for row in cells.itertuples(name=None)]
    return escape(part.caption) + _render_element("table", "".join(rows), _TABLE_STYLE) + part.footer


def _render_row(cells: Sequence[object], cell_tag: str, style: str) -> str:
    """Return a `<tr>` element in which the first of `cells` is a heading, and the others have the tag `cell_tag`."""
    heading, *values = (escape(str(cell)) for cell in cells)
    elements = [
        _render_element("th", heading, f"{_CELL_STYLE};text-align:left"),
        *(_render_element(cell_tag, value, f"{_CELL_STYLE};text-align:right") for value in values),
    ]
    return _render_element("tr", "".join(elements), style)
