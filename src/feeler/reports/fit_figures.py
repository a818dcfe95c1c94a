"""The figures of a fit. Their size and drawing time are bounded, whatever the length and the number of the logs."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from feeler.reports.fit_table import format_percentage
from feeler.reports.plot_style import BLUE, GREEN, RED, ReportFigure, wrap_text
from feeler.reports.tables import Document

if TYPE_CHECKING:
    from feeler.identification.fitting.result import FitResult, LogFit

MAX_POINT_COUNT = 500
"""The number of time bins in a trace. Each bin is drawn as its minimum and maximum, so no peak is lost."""
MAX_TRACE_COUNT = 12
MAX_LOG_COUNT = 6
MAX_TRACES_PER_LOG = 4
MAX_ACTION_COUNT = 4
MAX_CORRELATED_COUNT = 16
DETAIL_STEP_COUNT = 300
"""A log with over 5 times this many steps gets a second figure, of this many steps around its largest residual."""
_WIDTH = 6.75
_GRAY = "#9aa3ab"


def plot_logs(result: FitResult, summary: Document) -> Iterator[ReportFigure]:
    """Yield the traces and residuals of the logs of `result`. With many logs or outputs, the worst are shown."""
    logs = _select_logs(result, summary)
    trace_count = min(MAX_TRACES_PER_LOG, MAX_TRACE_COUNT // len(logs))
    fitted_columns = np.flatnonzero(result.is_fitted_observation)
    for number, log in enumerate(logs, start=1):
        errors = np.nan_to_num(log.relative_errors[fitted_columns], nan=-1)
        columns = np.sort(fitted_columns[np.argsort(-errors, kind="stable")[:trace_count]])
        title = f"{'Held out' if log.is_held_out else 'Fitted'}: {log.name}"
        caption = _describe_simulation(log)
        if len(columns) < len(fitted_columns):
            caption += f" These are the {len(columns)} of {len(fitted_columns)} observations with the largest errors."
        if number == 1 and len(logs) < len(result.logs):
            caption += f" The page shows {len(logs)} of {len(result.logs)} logs, by largest error."
        yield ReportFigure(f"log-{number}", title, caption, _plot_traces(result, log, columns, slice(None)))
        if len(log.steps) > 5 * DETAIL_STEP_COUNT and len(columns):
            column = fitted_columns[errors.argmax()]
            center = np.nan_to_num(np.abs(log.measured[:, column] - log.simulated[:, column])).argmax()
            start = np.clip(center - DETAIL_STEP_COUNT // 2, 0, len(log.steps) - DETAIL_STEP_COUNT)
            figure = _plot_traces(result, log, np.array([column]), slice(start, start + DETAIL_STEP_COUNT))
            caption = f"{DETAIL_STEP_COUNT} steps around the largest residual of the worst observation."
            yield ReportFigure(f"log-{number}-detail", f"{title}, in detail", caption, figure)


def plot_correlations(result: FitResult) -> Iterator[ReportFigure]:
    """Yield the correlation matrix of the estimates of `result`, if there are several."""
    if len(result.parameters) < 2:
        return
    strengths = np.abs(result.correlations - np.eye(len(result.parameters))).max(axis=1)
    indices = np.sort(np.argsort(-strengths, kind="stable")[:MAX_CORRELATED_COUNT])
    # The strict lower triangle has no entry in the first row or the last column.
    matrix = np.ma.masked_array(result.correlations[np.ix_(indices, indices)], ~np.tri(len(indices), k=-1, dtype=bool))
    matrix = matrix[1:, :-1]
    names = [wrap_text(result.parameters[index].name, 28) for index in indices]
    label_size = 0.3 + 0.075 * max(len(line) for name in names for line in name.split("\n"))
    side = min(0.5 * len(matrix), 5.5)
    width, height = side + label_size + 0.1, side + 0.75 * label_size + 0.3
    figure = Figure((width, height))
    axes = figure.add_axes((label_size / width, 1 - (side + 0.1) / height, side / width, side / height))
    axes.pcolormesh(matrix, cmap="RdBu_r", vmin=-1, vmax=1, edgecolors="white")
    for (row, column), value in np.ma.ndenumerate(matrix):
        color = "white" if abs(value) > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, f"{value:z.2f}", ha="center", va="center", color=color, size=7.5)
    positions = np.arange(len(matrix)) + 0.5
    axes.set_xticks(positions, names[:-1], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(positions, names[1:])
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    caption = "Near 1 or -1, a change in one estimate can be offset by the other. Other motion may separate them."
    if len(indices) < len(result.parameters):
        caption += f" These are the {len(indices)} most correlated of {len(result.parameters)} parameters."
    yield ReportFigure("correlations", "Correlations of the estimates", caption, figure)


def compute_envelope(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a trace to at most `MAX_POINT_COUNT` time bins.

    Args:
        steps: The increasing step of each value.
        values: The trace. NaN is ignored.

    Returns:
        The steps and values of a line through each bin's minimum and maximum. It is NaN in bins with no value.
    """
    span = int(steps[-1] - steps[0]) + 1
    bin_size = math.ceil(span / MAX_POINT_COUNT)
    bins, first_rows = np.unique((steps - steps[0]).astype(np.int64) // bin_size, return_index=True)
    extremes = np.full((math.ceil(span / bin_size), 2), np.nan)
    extremes[bins, 0] = np.fmin.reduceat(values, first_rows)
    extremes[bins, 1] = np.fmax.reduceat(values, first_rows)
    extremes[~np.isfinite(extremes)] = np.nan
    is_falling = np.diff(extremes[:, 0], append=np.nan) < 0
    extremes[is_falling] = extremes[is_falling, ::-1]
    bin_steps = steps[0] + bin_size * np.arange(len(extremes)) + (bin_size - 1) / 2
    return (bin_steps, extremes[:, 0]) if bin_size == 1 else (bin_steps.repeat(2), extremes.ravel())


def _select_logs(result: FitResult, summary: Document) -> list[LogFit]:
    """Return up to `MAX_LOG_COUNT` logs in their order: the worst fitted and the worst held-out ones, alternately."""
    ranks: dict[str, int] = {}
    for is_held_out in (False, True):
        names = [log.name for log in result.logs if log.is_held_out == is_held_out]
        names.sort(key=lambda name: -(summary["logs"][name]["error"] or 0))
        ranks |= {name: rank for rank, name in enumerate(names)}
    selected = sorted(ranks, key=ranks.__getitem__)[:MAX_LOG_COUNT]
    return [log for log in result.logs if log.name in selected]


def _describe_simulation(log: LogFit) -> str:
    simulation = "runs freely from the start"
    if len(log.segment_starts) > 1:
        simulation = f"runs freely within each of {len(log.segment_starts):,} segments"
    return (
        f"The simulation replays the logged actions, and {simulation}. A residual is measured minus simulated: "
        "a pattern in it, unlike noise, is something that the model lacks."
    )


def _plot_traces(result: FitResult, log: LogFit, columns: np.ndarray, rows: slice) -> Figure:
    """Plot a trace and a residual for each of `columns`, above the actions. A fixed layout halves the drawing time."""
    steps = log.steps[rows]
    height = 1.95 * len(columns) + 1.4
    figure = Figure((_WIDTH, height))

    def add_panel(top: float, panel_height: float) -> Axes:
        axes = figure.add_axes((0.115, 1 - (top + panel_height) / height, 0.87, panel_height / height))
        axes.set_xlim(steps[0] * (log.period or 1), steps[-1] * (log.period or 1))
        axes.yaxis.set_major_locator(MaxNLocator(4 if panel_height > 1 else 2))
        axes.yaxis.set_major_formatter("{x:z.6g}")
        return axes

    def draw_trace(axes: Axes, values: np.ndarray, color: str, width: float, label: str = "") -> None:
        line_steps, line_values = compute_envelope(steps, values)
        axes.plot(line_steps * (log.period or 1), line_values, color=color, linewidth=width, label=label)

    for index, column in enumerate(columns):
        measured, simulated = log.measured[rows, column], log.simulated[rows, column]
        trace_axes = add_panel(0.25 + 1.95 * index, 1.1)
        draw_trace(trace_axes, measured, _GRAY, 2.4, "measured")
        draw_trace(trace_axes, simulated, BLUE, 0.9, "simulated")
        error = log.relative_errors[column]
        name = wrap_text(result.observation_names[column], 40).partition("\n")[0]
        title = f"{name}: error {format_percentage(error)}" if np.isfinite(error) else name
        trace_axes.set_title(title, loc="left", y=1, pad=4)
        if index == 0:
            trace_axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, borderpad=0.2)
        residual_axes = add_panel(1.45 + 1.95 * index, 0.45)
        residual_axes.axhline(0, color=_GRAY, linewidth=0.6)
        draw_trace(residual_axes, measured - simulated, RED, 0.7)
        residual_axes.set_ylabel("residual")
        trace_axes.set_xticks([])
        residual_axes.set_xticks([])
    actions = log.actions[rows].reshape(len(steps), -1)
    action_axes = add_panel(height - 1.15, 0.7)
    for values, color in zip(actions.T[:MAX_ACTION_COUNT], (GREEN, BLUE, RED, _GRAY), strict=False):
        draw_trace(action_axes, values.astype(float), color, 0.8)
    title = "actions" if actions.shape[1] <= MAX_ACTION_COUNT else f"the first {MAX_ACTION_COUNT} actions"
    action_axes.set_title(title, loc="left", y=1, pad=4)
    action_axes.set_xlabel("time (s)" if log.period else "step")
    action_axes.xaxis.set_major_locator(MaxNLocator(6, prune="upper"))
    action_axes.xaxis.set_major_formatter("{x:,.10g}")
    return figure
