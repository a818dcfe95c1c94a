"""Figures of a run's training, from its logs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.reports.plot_style import (
    BLUE,
    GREEN,
    RED,
    ReportFigure,
    add_legend,
    create_panels,
    interpolate_range,
    set_parameter_axis,
    set_step_axis,
)

MAX_CURVE_POINTS = 400
SMOOTHED_CURVE_POINTS = 40
MAX_TASK_POINTS = 4000
MAX_TASK_PANELS = 6
MAX_CHECKPOINT_PANELS = 4

type LogRows = Sequence[Mapping[str, Any]]
"""The rows of metrics.jsonl or tasks.jsonl."""
type SelectorDiagnostics = Mapping[str, Any]
"""The content of a checkpoint's selector.json."""


def get_lowest_return(rows: LogRows) -> float:
    """Return the lowest mean return in the metrics `rows`, or 0 if none is negative."""
    return min([0.0, *(row["return"] for row in rows if "return" in row)])


def compute_learning_curve(
    rows: LogRows, max_points: int = MAX_CURVE_POINTS, diverged_return: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute a learning curve.

    Args:
        rows: The metrics of one phase.
        max_points: The target length. Adjacent iterations are averaged, weighted by their episode counts.
        diverged_return: The return of a diverged episode. The default is the lowest return in `rows`.

    Returns:
        The step counts and the mean returns.
    """
    if diverged_return is None:
        diverged_return = get_lowest_return(rows)
    iterations = []
    for row in rows:
        completed_count = row["episodes"] if "return" in row else 0
        diverged_count = row.get("diverged", 0)
        if episode_count := completed_count + diverged_count:
            total = completed_count * row.get("return", 0) + diverged_count * diverged_return
            iterations.append((row["step"], total / episode_count, episode_count))
    if not iterations:
        return np.zeros(0), np.zeros(0)
    group_size = math.ceil(len(iterations) / max_points)
    groups = np.array_split(np.array(iterations), len(iterations) // group_size)
    steps, returns = np.transpose([np.average(group[:, :2], axis=0, weights=group[:, 2]) for group in groups])
    return steps, returns


def plot_learning_curves(metrics: LogRows) -> Iterator[ReportFigure]:
    """Yield a figure with a panel for each phase in `metrics` that logged a return, or nothing if none did."""
    phases = {phase: list(rows) for phase, rows in itertools.groupby(metrics, itemgetter("phase"))}
    phases = {phase: rows for phase, rows in phases.items() if any("return" in row for row in rows)}
    if not phases:
        return
    figure, grid = create_panels(len(phases))
    for axes, phase in zip(grid, phases, strict=True):
        axes.plot(*compute_learning_curve(phases[phase]), color=BLUE, alpha=0.25, linewidth=1)
        steps, smoothed_returns = compute_learning_curve(phases[phase], SMOOTHED_CURVE_POINTS)
        axes.plot(steps, smoothed_returns, color=BLUE, marker="." if len(steps) < 10 else "")
        axes.set(title=phase, ylabel="probe reward" if phase == "probe" else "return")
        set_step_axis(axes)
    caption = "The mean return of the episodes that ended in each iteration, with exploration, and smoothed."
    if any(row.get("diverged") for row in metrics):
        caption += " A diverged episode counts as the lowest return."
    yield ReportFigure("learning", "Learning curves", caption, figure)


def plot_training_tasks(
    parameter_space: ParameterSpace, tasks: LogRows, parameter_indices: Sequence[int]
) -> Iterator[ReportFigure]:
    """Plot the selected tasks against the step count, with a panel for each phase and parameter.

    Args:
        parameter_space: The space of the training tasks.
        tasks: The run's task log.
        parameter_indices: The parameters to show. Only the first few are used.

    Yields:
        One figure, or none if `tasks` or `parameter_indices` is empty.
    """
    phases = [list(rows) for _, rows in itertools.groupby(tasks, itemgetter("phase"))]
    if not phases or not parameter_indices:
        return
    phase_count = len(phases)
    phases = [rows[:: math.ceil(len(rows) * phase_count / MAX_TASK_POINTS)] for rows in phases]
    shown_indices = parameter_indices[: MAX_TASK_PANELS // min(phase_count, 3)]
    figure, grid = create_panels(len(shown_indices) * phase_count, phase_count if phase_count > 1 else 3, height=2.4)
    for axes, (index, rows) in zip(grid, itertools.product(shown_indices, phases), strict=True):
        _draw_tasks(axes, parameter_space.parameters[index], rows)
    caption = "A sample of the training trials, from dark (a phase's lowest returns) to yellow."
    if any("diverged" in row for row in tasks):
        caption += " Red crosses diverged."
    yield ReportFigure("tasks", "Training tasks over time", caption, figure)


def _draw_tasks(axes: Axes, parameter: Parameter, rows: LogRows) -> None:
    table = [(row["step"], row["task"].get(parameter.name, np.nan), row.get("return", np.nan)) for row in rows]
    steps, values, returns = np.array(table).T
    ranks = returns.argsort().argsort()
    diverged = np.isnan(returns)
    axes.scatter(steps, values, c=ranks, s=3 if len(rows) > 500 else 12, linewidths=0, rasterized=True)
    axes.plot(steps[diverged], values[diverged], "x", color=RED, markersize=4)
    axes.set_title(rows[0]["phase"])
    set_step_axis(axes)
    set_parameter_axis(axes, "y", parameter)


def plot_gaussian_process(
    parameter_space: ParameterSpace, phase: str, diagnostics_by_step: Mapping[int, SelectorDiagnostics]
) -> ReportFigure:
    """Plot a selector's Gaussian process, with a row for each parameter and a column for each of a few checkpoints.

    Args:
        parameter_space: The space that the selector samples.
        phase: The name of the phase.
        diagnostics_by_step: The selector's diagnostics at each checkpoint of `phase`.

    Returns:
        The figure.
    """
    all_steps = list(diagnostics_by_step)
    positions = np.linspace(0, len(all_steps) - 1, min(MAX_CHECKPOINT_PANELS, len(all_steps)))
    steps = [all_steps[round(position)] for position in positions]
    latest = diagnostics_by_step[steps[-1]]
    axis_count = len(latest["mean"])
    figure, grid = create_panels(axis_count * len(steps), len(steps), sharey=True)
    for axes, (axis, step) in zip(grid, itertools.product(range(axis_count), steps), strict=True):
        parameter = parameter_space.parameters[parameter_space.varying_indices[axis]]
        handles = _draw_posterior_slice(axes, parameter, diagnostics_by_step[step], axis)
        axes.set(title=f"after {step:,} steps", ylabel=latest["quantity"] if step == steps[0] else "")
        set_parameter_axis(axes, "x", parameter)
    add_legend(
        figure, handles, ["mean", "two standard deviations", "observations", "acquisition", "acquisition optimum"]
    )
    caption = f"The selector's posterior. The acquisition is {latest['acquisition_name']}."
    if len(parameter_space.varying_indices) > 1:
        caption += " Each row is a slice along one parameter, through the acquisition optimum."
    return ReportFigure(f"gp-{phase}", f"The Gaussian process of the {phase} phase", caption, figure)


def _draw_posterior_slice(
    axes: Axes, parameter: Parameter, diagnostics: SelectorDiagnostics, axis: int
) -> list[Artist]:
    """Draw the slice along `axis` of the unit cube, and return the legend handles."""
    mean = np.array(diagnostics["mean"][axis])
    std = np.array(diagnostics["spread"][axis])
    values = interpolate_range(parameter, np.linspace(0, 1, len(mean)))
    observed_values = interpolate_range(parameter, diagnostics["points"][axis])
    optimum = interpolate_range(parameter, diagnostics["best"][axis])
    return [
        axes.plot(values, mean, "--", color=GREEN)[0],
        axes.fill_between(values, mean - 2 * std, mean + 2 * std, color=GREEN, alpha=0.15, linewidth=0),
        axes.plot(observed_values, diagnostics["values"], ".", color=RED, markersize=4)[0],
        axes.plot(values, diagnostics["acquisition"][axis], color=BLUE)[0],
        axes.axvline(float(optimum), color="0.3", linewidth=0.8, linestyle=":"),
    ]
