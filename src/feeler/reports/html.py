"""A self-contained HTML page that runs no script and makes no request."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from feeler.reports.plot_style import ReportFigure, encode_svg
from feeler.runs.outputs import write_output


class Table(NamedTuple):
    """A table on a page."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    """The number of leading columns that are left-aligned. The others hold numbers."""
    collapsed: bool = False
    """Whether the table is shown after the figures, in a closed `<details>` element."""
    notes: Sequence[str] = ()
    """The paragraphs under the table."""
    wraps_cells: bool = False
    """Whether numeric cells may take several lines on a narrow screen."""


def write_page(
    path: Path, title: str, notes: Sequence[str], tables: Sequence[Table], figures: Iterable[ReportFigure]
) -> Path:
    """Write a page.

    Args:
        path: The output file.
        title: The page's heading.
        notes: The paragraphs under the heading.
        tables: The tables, in display order.
        figures: The figures, in display order.

    Returns:
        `path`.

    Raises:
        InputError: `path` cannot be written.
    """
    write_output(path, render_page(title, notes, tables, figures), "--out")
    return path


def render_page(title: str, notes: Sequence[str], tables: Sequence[Table], figures: Iterable[ReportFigure]) -> bytes:
    """Return what `write_page` writes. Figures are images, so that a user's names in them cannot inject markup."""
    encoded_figures = [(figure, base64.b64encode(encode_svg(figure.figure)).decode()) for figure in figures]
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = template.render(title=title, notes=notes, tables=tables, figures=encoded_figures)
    return page.encode(errors="replace")
