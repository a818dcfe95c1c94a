"""Figures of a study's results. Every band and bar is Student's 95% interval over seeds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from feeler.evaluation.statistics import compute_mean_interval
from feeler.reports.plot_style import (
    BLUE,
    FIGURE_WIDTH,
    ReportFigure,
    add_legend,
    create_panels,
    get_line_style,
    set_log_ticks,
    set_step_axis,
    wrap_text,
)
from feeler.reports.tables import Document
from feeler.reports.training_figures import LogRows, compute_learning_curve, get_lowest_return
from feeler.runs.run import Run
from feeler.utils.errors import InputError

MAX_CURVES_PER_FIGURE = 12
MAX_SWEEP_LINES = 36
MAX_SPLIT_PANELS = 12
MAX_CURVE_POINTS = 50

type Arms = Mapping[str, Document]
"""The `arms` of a study's results, all scored on one family."""
type SeedCurves = tuple[np.ndarray, np.ndarray]
"""Step counts, and the returns by step and seed."""


def draw_confidence_band(
    axes: Axes, x: Sequence[float] | np.ndarray, by_seed: Sequence[np.ndarray] | np.ndarray, **style: Any
) -> Line2D:
    """Draw the mean over seeds, with its confidence band.

    Args:
        axes: The panel to draw on.
        x: The x coordinates.
        by_seed: For each x coordinate, the value of each seed.
        **style: Keyword arguments of `Axes.plot`, including `color`.

    Returns:
        The line, for a legend.
    """
    samples = [np.asarray(values, float) for values in by_seed]
    low, high = np.transpose([compute_mean_interval(values) or (np.nan, np.nan) for values in samples])
    axes.fill_between(x, low, high, color=style["color"], alpha=0.12, linewidth=0)
    return axes.plot(x, [values.mean() for values in samples], **style)[0]


def plot_final_returns(arms: Arms) -> Iterator[ReportFigure]:
    """Yield one figure of the final returns of `arms`, with a panel for each split."""
    split_names = _get_split_names(arms)
    figure, grid = create_panels(len(split_names), 4, height=0.9 + 0.24 * len(arms), sharey=True)
    figure.set_figwidth(FIGURE_WIDTH)
    for axes, split_name in zip(grid, split_names, strict=True):
        for row, arm in enumerate(arms.values()):
            if split := arm["splits"].get(split_name):
                _draw_seed_returns(axes, row, split)
        axes.set(title=wrap_text(split_name), xlabel="mean return", ylim=(len(arms) - 0.5, -0.5))
        axes.set_yticks(range(len(arms)), [wrap_text(label, 48) for label in arms])
        axes.grid(axis="x", color="0.92")
        axes.locator_params("x", nbins=4)
    yield ReportFigure("returns", "Returns", "Each seed, their mean and its 95% interval, on unseen tasks.", figure)


def _get_split_names(arms: Arms) -> list[str]:
    return list(dict.fromkeys(name for arm in arms.values() for name in arm["splits"]))[:MAX_SPLIT_PANELS]


def _draw_seed_returns(axes: Axes, row: int, split: Document) -> None:
    interval = split["interval"] or (np.nan, np.nan)
    axes.plot(interval, (row, row), color=BLUE, linewidth=5, alpha=0.3, solid_capstyle="butt")
    axes.plot(split["by_seed"], [row] * len(split["by_seed"]), ".", color="0.25", markersize=3)
    axes.plot(split["mean"], row, "|", color=BLUE, markersize=11, markeredgewidth=2)


def compute_seed_curves(
    runs: Sequence[Run], max_points: int = MAX_CURVE_POINTS, diverged_return: float | None = None
) -> SeedCurves | None:
    """Compute the learning curves of the last phase of several runs, on common step counts.

    Args:
        runs: The seeds of one arm.
        max_points: The target length of the curves.
        diverged_return: The return of a diverged episode. The default is each run's lowest return.

    Returns:
        The curves, or None if no run has logged a return.
    """
    curves = [compute_learning_curve(_read_last_phase(run), max_points, diverged_return) for run in runs]
    curves = [(steps, returns) for steps, returns in curves if len(steps)]
    return _align_curves(curves) if curves else None


def _read_last_phase(run: Run) -> LogRows:
    """Return the metrics of the last phase, since earlier phases train other agents. A damaged log gives no rows."""
    try:
        metrics = run.metrics()
    except InputError:
        return []
    return [row for row in metrics if row["phase"] == metrics[-1]["phase"]]


def _align_curves(curves: Sequence[tuple[np.ndarray, np.ndarray] | np.ndarray]) -> SeedCurves:
    """Interpolate `curves`, each a pair of steps and returns, at the steps of the first."""
    common_steps = curves[0][0]
    return common_steps, np.transpose([np.interp(common_steps, steps, returns) for steps, returns in curves])


def _compute_training_curves(arms: Arms, directory: Path) -> dict[str, SeedCurves]:
    """Return the curves of each arm. All arms share one return for diverged episodes, so that they are comparable."""
    runs_by_arm = {  # relative to `directory`, because the study may have moved
        label: [Run(directory.joinpath(*Path(run).parts[-2:])) for run in arm["runs"]] for label, arm in arms.items()
    }
    all_runs = itertools.chain.from_iterable(runs_by_arm.values())
    lowest_return = min((get_lowest_return(_read_last_phase(run)) for run in all_runs), default=0.0)
    curves_by_arm = {
        label: compute_seed_curves(runs, diverged_return=lowest_return) for label, runs in runs_by_arm.items()
    }
    return {label: curves for label, curves in curves_by_arm.items() if curves is not None}


def plot_arm_curves(arms: Arms, directory: Path) -> Iterator[ReportFigure]:
    """Plot the checkpoints' evaluation scores if every arm has them, or else the training returns.

    Args:
        arms: The arms to compare.
        directory: The study's directory, which contains the runs.

    Yields:
        A figure for every `MAX_CURVES_PER_FIGURE` arms.
    """
    has_checkpoint_scores = all("curves" in arm for arm in arms.values())
    if has_checkpoint_scores:
        curves_by_arm = {
            label: _align_curves([np.transpose(points) for points in arm["curves"]]) for label, arm in arms.items()
        }
        caption = "Each checkpoint's mean return on unseen tasks, with the 95% interval over seeds."
    else:
        curves_by_arm = _compute_training_curves(arms, directory)
        caption = (
            "Training returns in each arm's last phase, with the 95% interval over seeds. They include "
            "exploration and depend on the tasks that the arm selected, so compare arms by the returns above."
        )
    marker = "." if has_checkpoint_scores else ""
    for number, labels in enumerate(itertools.batched(curves_by_arm, MAX_CURVES_PER_FIGURE, strict=False), start=1):
        figure, grid = create_panels(1, height=3.6)
        axes = grid[0]
        handles = [
            draw_confidence_band(axes, *curves_by_arm[label], **get_line_style(index), marker=marker)
            for index, label in enumerate(labels)
        ]
        axes.set_ylabel("return")
        set_step_axis(axes, "steps, with every phase counted")
        add_legend(figure, handles, labels)
        title = "Learning curves" if number == 1 else "Learning curves, continued"
        yield ReportFigure(f"learning-{number}", title, caption, figure)


def plot_sweeps(arms: Arms) -> Iterator[ReportFigure]:
    """Yield a figure of the return against each numeric setting that `arms` sweep."""
    names = (name for arm in arms.values() for name, value in arm.get("sweep", {}).items() if _is_number(value))
    for setting in dict.fromkeys(names):
        yield _plot_sweep(arms, setting)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # `isinstance` would accept booleans


def _group_sweep_lines(arms: Arms, setting: str) -> dict[str, dict[float, Document]]:
    """Return the splits by line label and value of `setting`. A line fixes the arm and its other swept settings."""
    lines: dict[str, dict[float, Document]] = {}
    for arm in arms.values():
        value = arm["sweep"].get(setting)
        if _is_number(value):
            other_settings = (f"{name}={other}" for name, other in arm["sweep"].items() if name != setting)
            label = " ".join([arm["stem"], *other_settings])
            lines.setdefault(label, {})[value] = arm["splits"]
    return dict(itertools.islice(lines.items(), MAX_SWEEP_LINES))


def _plot_sweep(arms: Arms, setting: str) -> ReportFigure:
    lines = _group_sweep_lines(arms, setting)
    min_value = min(map(min, lines.values()))
    max_value = max(map(max, lines.values()))
    split_names = _get_split_names(arms)
    figure, grid = create_panels(len(split_names), 4, height=3)
    for axes, split_name in zip(grid, split_names, strict=True):
        handles = []
        for index, splits_by_value in enumerate(lines.values()):
            values = sorted(splits_by_value)
            by_seed = [splits_by_value[value][split_name]["by_seed"] for value in values]
            handles.append(draw_confidence_band(axes, values, by_seed, **get_line_style(index), marker="."))
        axes.set(title=wrap_text(split_name), xlabel=setting)
        if max_value > 20 * min_value > 0:
            axes.set_xscale("log")
            set_log_ticks(axes.xaxis, EngFormatter(sep="") if min_value >= 1 else "{x:g}")
    grid[0].set_ylabel("mean return")
    add_legend(figure, handles, list(lines))
    return ReportFigure(f"sweep-{setting}", f"Return against {setting}", "With the 95% interval over seeds.", figure)
