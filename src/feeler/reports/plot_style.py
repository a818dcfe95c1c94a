"""Matplotlib style, layout and SVG encoding. Nothing here needs a display or changes pyplot's state."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, Formatter, NullLocator
from numpy.typing import ArrayLike

from feeler.core.parameter_space import Parameter
from feeler.reports.tick_locators import FittedLocator

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31", "#7b4fa3", "#888888")
BLUE, RED, GREEN = COLORS[:3]
LINE_STYLES = ("-", "--", ":", "-.")
FIGURE_WIDTH = 9.0
ROW_HEIGHT = 2.7
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "legend.frameon": False,
    "figure.facecolor": "white",
    "svg.fonttype": "none",
    "svg.hashsalt": "feeler",
    "text.parse_math": False,  # a `$` in a user's name is plain text
    "text.usetex": False,
}


class ReportFigure(NamedTuple):
    """A figure with the text that a page shows around it."""

    name: str
    """The HTML id, and the stem of the downloaded SVG file."""
    title: str
    caption: str
    figure: Figure


@contextlib.contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report style. Figures must be both created and encoded inside this context."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders SVG text with its own fonts
        yield


def create_panels(
    panel_count: int, max_columns: int = 3, height: float = ROW_HEIGHT, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of panels.

    Args:
        panel_count: The number of panels.
        max_columns: The maximum number of panels in a row.
        height: The height of a row, in inches.
        sharey: Whether the panels share their y axis.

    Returns:
        The figure, and its panels in row-major order.
    """
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    width = FIGURE_WIDTH if panel_count > 1 else 0.75 * FIGURE_WIDTH
    figure = Figure((width, row_count * height), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, sharey=sharey).ravel()
    for unused_axes in grid[panel_count:]:
        unused_axes.remove()
    for axes in grid[:panel_count]:
        axes.xaxis.set_major_locator(FittedLocator())
    return figure, list(grid[:panel_count])


def get_line_style(index: int) -> dict[str, Any]:
    """Return the `color` and `linestyle` keyword arguments that distinguish line number `index`."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)]}


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend of `handles` and `labels` below the panels, and enlarge `figure` to hold it."""
    labels = [wrap_text(label, 80) for label in labels]
    max_columns = int(figure.get_figwidth() * 12 / (max(map(len, labels)) + 8))
    column_count = max(1, min(len(labels), max_columns))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / column_count))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)


def wrap_text(text: str, width: int = 36) -> str:
    """Wrap `text` to at most 3 lines of `width` characters, with unprintable characters replaced by spaces."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable_text, width, max_lines=3, placeholder="...")


def format_parameter_label(parameter: Parameter) -> str:
    """Return the axis label of `parameter`."""
    return wrap_text(f"{parameter.name} (factor)" if parameter.relative else parameter.name)


def interpolate_range(parameter: Parameter, fractions: ArrayLike) -> np.ndarray:
    """Return the values at `fractions` of the range of `parameter`, without rounding integer parameters."""
    values = np.interp(np.asarray(fractions), (0, 1), parameter.sampling_bounds)
    return np.exp(values) if parameter.log else values


def set_parameter_axis(axes: Axes, axis_name: Literal["x", "y"], parameter: Parameter) -> None:
    """Set the label and the scale of the axis `axis_name` for `parameter`."""
    axes.set(**{f"{axis_name}label": format_parameter_label(parameter)})
    if parameter.log:
        axes.set(**{f"{axis_name}scale": "log"})
        set_log_ticks(axes.xaxis if axis_name == "x" else axes.yaxis, "{x:g}")
    elif parameter.integer:
        axes.locator_params(axis_name, integer=True)


def set_log_ticks(axis: Axis, formatter: Formatter | str) -> None:
    """Label the logarithmic `axis` with `formatter`. The default labels need mathtext, which the style disables."""
    axis.set_major_locator(FittedLocator(is_log=True))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(NullLocator())


def set_step_axis(axes: Axes, label: str = "steps") -> None:
    """Format the x axis of `axes` as a step count, with `label`."""
    axes.set_xlabel(label)
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def encode_svg(figure: Figure) -> bytes:
    """Encode `figure` as SVG, without metadata so that the result is reproducible."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return buffer.getvalue()
