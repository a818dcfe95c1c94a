"""Figures of a trained agent's returns, estimates and probe on evaluation tasks.

Throughout this module, `parameter_indices` is ordered with the most influential parameter first.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from feeler.agents.spec import AgentSpec
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.spaces import DiscreteActionSpace
from feeler.evaluation.report_data import ReportData
from feeler.reports.plot_style import (
    BLUE,
    RED,
    ReportFigure,
    create_panels,
    format_parameter_label,
    interpolate_range,
    set_parameter_axis,
    wrap_text,
)
from feeler.reports.regions import compute_bin_indices

MAX_PANELS = 9
MAX_HEATMAP_PARAMETERS = 3
MAX_EMBEDDING_PANELS = 6
MAX_WEIGHT_PANELS = 3
MAX_ACTION_PANELS = 8
MAX_ESTIMATE_POINTS = 400


def plot_agent(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int], spec: AgentSpec
) -> Iterator[ReportFigure]:
    """Plot every figure that applies to an agent.

    Args:
        parameter_space: The space of the evaluation tasks.
        report_data: The agent's evaluation trials.
        parameter_indices: The parameters to show. If it is empty, there are no figures.
        spec: The agent's spec.

    Yields:
        The figures, in page order.
    """
    if not parameter_indices:
        return
    yield _plot_returns(parameter_space, report_data, parameter_indices)
    if len(parameter_indices) > 1:
        yield _plot_return_heatmaps(parameter_space, report_data, parameter_indices)
    if report_data.inferred.shape[1]:
        if spec.estimated_parameters is not None:
            estimated = [index for index in parameter_indices if np.isfinite(report_data.inferred[:, index]).all()]
            if estimated:
                yield _plot_estimates(parameter_space, report_data, estimated)
        elif spec.context_kind == "mixture_weights":
            yield _plot_mixture_weights(parameter_space, report_data, parameter_indices)
        else:
            yield _plot_embeddings(parameter_space, report_data, parameter_indices)
    if report_data.probes.size:
        yield _plot_probe_actions(parameter_space, report_data, parameter_indices[0], spec)


def _describe_truncation(parameter_indices: Sequence[int], max_count: int) -> str:
    if len(parameter_indices) <= max_count:
        return ""
    return f" These are the {max_count} most influential of {len(parameter_indices)} parameters."


def _bin_tasks(parameter_space: ParameterSpace, index: int, tasks: np.ndarray, max_bins: int) -> tuple[np.ndarray, int]:
    """Return the bin of each task along parameter `index`, and the number of bins."""
    parameter = parameter_space.parameters[index]
    bin_count = min(max_bins, int(parameter.high - parameter.low) + 1) if parameter.integer else max_bins
    points = parameter_space.to_unit_cube(tasks)[:, parameter_space.varying_indices.index(index)]
    return compute_bin_indices(points, bin_count), bin_count


def _compute_bin_edges(parameter: Parameter, bin_count: int) -> np.ndarray:
    return interpolate_range(parameter, np.linspace(0, 1, bin_count + 1))


def _plot_returns(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int]
) -> ReportFigure:
    tasks, returns = report_data.get_all_trials()
    max_bins = int(np.clip(len(returns) // 24, 3, 16))
    figure, grid = create_panels(min(len(parameter_indices), MAX_PANELS), sharey=True)
    for axes, index in zip(grid, parameter_indices, strict=False):
        parameter = parameter_space.parameters[index]
        bin_indices, bin_count = _bin_tasks(parameter_space, index, tasks, max_bins)
        occupied_bins = np.unique(bin_indices)
        groups = [returns[bin_indices == bin_index] for bin_index in occupied_bins]
        centers = interpolate_range(parameter, (occupied_bins + 0.5) / bin_count)
        low, high = np.transpose([np.quantile(group, (0.1, 0.9)) for group in groups])
        axes.scatter(tasks[:, index], returns, 4, "0.6", alpha=0.5, linewidths=0, rasterized=True)
        axes.fill_between(centers, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(centers, [group.mean() for group in groups], color=BLUE, marker=".")
        axes.plot(report_data.diverged[:, index], report_data.diverged_returns, "x", color=RED)
        set_parameter_axis(axes, "x", parameter)
    for axes in grid[::3]:
        axes.set_ylabel("return")
    caption = f"{len(returns):,} test tasks, with the mean and the 10th to 90th percentile."
    if len(report_data.diverged):
        caption += " Red crosses diverged."
    caption += _describe_truncation(parameter_indices, MAX_PANELS)
    return ReportFigure("returns", "Return across each parameter", caption, figure)


def _compute_heatmap(
    parameter_space: ParameterSpace, tasks: np.ndarray, returns: np.ndarray, x_index: int, y_index: int
) -> np.ndarray:
    """Return the mean return by y bin and x bin. An empty cell is NaN."""
    max_bins = int(np.clip((len(returns) / 8) ** 0.5, 2, 12))
    x_bins, width = _bin_tasks(parameter_space, x_index, tasks, max_bins)
    y_bins, height = _bin_tasks(parameter_space, y_index, tasks, max_bins)
    cell_indices = y_bins * width + x_bins
    sums = np.bincount(cell_indices, returns, width * height)
    counts = np.bincount(cell_indices, minlength=width * height)
    return np.where(counts > 0, sums / counts.clip(1), np.nan).reshape(height, width)


def _plot_return_heatmaps(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int]
) -> ReportFigure:
    pairs = list(itertools.combinations(parameter_indices[:MAX_HEATMAP_PARAMETERS], 2))
    tasks, returns = report_data.get_all_trials()
    heatmaps = [_compute_heatmap(parameter_space, tasks, returns, *pair) for pair in pairs]
    color_scale = Normalize(min(map(np.nanmin, heatmaps)), max(map(np.nanmax, heatmaps)))
    worst_tasks = tasks[returns.argsort()[: len(returns) // 10]]
    figure, grid = create_panels(len(pairs), height=2.8 if len(pairs) > 1 else 4.2)
    for axes, pair, heatmap in zip(grid, pairs, heatmaps, strict=True):
        x_parameter, y_parameter = (parameter_space.parameters[index] for index in pair)
        x_edges = _compute_bin_edges(x_parameter, heatmap.shape[1])
        y_edges = _compute_bin_edges(y_parameter, heatmap.shape[0])
        mesh = axes.pcolormesh(x_edges, y_edges, heatmap, norm=color_scale)
        axes.plot(*worst_tasks[:, pair].T, ".", color="white", markersize=2.5)
        set_parameter_axis(axes, "x", x_parameter)
        set_parameter_axis(axes, "y", y_parameter)
    figure.colorbar(mesh, ax=grid, label="mean return")
    caption = "Dark is a low return. White dots are the worst tenth of the episodes."
    caption += _describe_truncation(parameter_indices, MAX_HEATMAP_PARAMETERS)
    return ReportFigure("map", "Return across each pair of parameters", caption, figure)


def _plot_estimates(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int]
) -> ReportFigure:
    figure, grid = create_panels(min(len(parameter_indices), MAX_PANELS), height=3)
    shown = slice(MAX_ESTIMATE_POINTS)
    for axes, index in zip(grid, parameter_indices, strict=False):
        parameter = parameter_space.parameters[index]
        true_values = report_data.tasks[:, index]
        estimates, low, high = report_data.inferred[:, index :: len(parameter_space)].T
        coverage = ((low <= true_values) & (true_values <= high)).mean()
        axes.vlines(true_values[shown], low[shown], high[shown], BLUE, alpha=0.2, linewidth=0.8, rasterized=True)
        axes.scatter(true_values[shown], estimates[shown], 5, BLUE, linewidths=0, rasterized=True)
        diagonal = (parameter.low, parameter.high)
        axes.plot(diagonal, diagonal, color="0.3", linewidth=0.8, linestyle=":")
        set_parameter_axis(axes, "x", parameter)
        set_parameter_axis(axes, "y", parameter)
        axes.set(ylabel="estimate", title=f"interval coverage {coverage:.0%}")
    caption = "The estimate at the end of the first episode, with its 90% interval, against the true value."
    caption += _describe_truncation(parameter_indices, MAX_PANELS)
    return ReportFigure("estimates", "Parameter estimates", caption, figure)


def _plot_embeddings(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int]
) -> ReportFigure:
    centered = report_data.inferred - report_data.inferred.mean(axis=0)
    components = np.linalg.svd(centered, full_matrices=False).Vh[:2]
    projected = np.pad(centered @ components.T, [(0, 0), (0, 1)])  # a 1-D embedding has no second component
    panel_count = min(len(parameter_indices), MAX_EMBEDDING_PANELS)
    figure, grid = create_panels(panel_count, height=2.8 if panel_count > 1 else 3.6)
    for axes, index in zip(grid, parameter_indices, strict=False):
        true_values = report_data.tasks[:, index]
        points = axes.scatter(projected[:, 0], projected[:, 1], 6, true_values, linewidths=0, rasterized=True)
        axes.set(xlabel="first component", ylabel="second component")
        figure.colorbar(points, label=format_parameter_label(parameter_space.parameters[index]))
    caption = "The embeddings' principal components. Where the colors separate, the embedding encodes that parameter."
    caption += _describe_truncation(parameter_indices, MAX_EMBEDDING_PANELS)
    return ReportFigure("embeddings", "Embeddings against the true parameters", caption, figure)


def _plot_mixture_weights(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_indices: Sequence[int]
) -> ReportFigure:
    weights = report_data.inferred
    policy_edges = np.arange(weights.shape[1] + 1) + 0.5
    max_weight = np.quantile(weights, 0.98)
    max_bins = int(np.clip(len(report_data.returns) // 10, 3, 16))
    figure, grid = create_panels(min(len(parameter_indices), MAX_WEIGHT_PANELS), sharey=True)
    for axes, index in zip(grid, parameter_indices, strict=False):
        parameter = parameter_space.parameters[index]
        bin_indices, bin_count = _bin_tasks(parameter_space, index, report_data.tasks, max_bins)
        membership = bin_indices[:, None] == np.arange(bin_count)
        means = weights.T @ membership / np.where(membership.any(axis=0), membership.sum(axis=0), np.nan)
        edges = _compute_bin_edges(parameter, bin_count)
        mesh = axes.pcolormesh(edges, policy_edges, means, cmap="Blues", vmin=0, vmax=max_weight, rasterized=True)
        set_parameter_axis(axes, "x", parameter)
    grid[0].set_ylabel("base policy")
    grid[0].locator_params("y", integer=True)
    figure.colorbar(mesh, ax=grid, label="mean weight")
    caption = "The weight that the calibration gives each base policy, by the true parameter."
    caption += _describe_truncation(parameter_indices, MAX_WEIGHT_PANELS)
    return ReportFigure("weights", "POSEC's weights", caption, figure)


def _plot_probe_actions(
    parameter_space: ParameterSpace, report_data: ReportData, parameter_index: int, spec: AgentSpec
) -> ReportFigure:
    actions = report_data.probes
    if isinstance(spec.actions, DiscreteActionSpace):
        actions = actions + spec.actions.first
    trial_count, step_count, action_size = actions.shape
    parameter = parameter_space.parameters[parameter_index]
    color_scale = ScalarMappable(Normalize(parameter.low, parameter.high))
    colors = color_scale.to_rgba(report_data.tasks[:trial_count, parameter_index])
    steps = np.arange(1, step_count + 1)
    figure, grid = create_panels(min(action_size, MAX_ACTION_PANELS), 4 if action_size > 3 else 3, height=2.4)
    for action_index, axes in enumerate(grid):
        axes.set_prop_cycle(color=colors)
        axes.plot(steps, actions[:, :, action_index].T, linewidth=0.9, alpha=0.8, marker="." if step_count < 3 else "")
        axes.set(xlabel="probe step", ylabel=f"action {action_index}")
        axes.locator_params("x", integer=True)
    figure.colorbar(color_scale, ax=grid, label=wrap_text(parameter.name))
    caption = f"On {trial_count} of the test tasks, in the system's units."
    return ReportFigure("probe", "The probe's actions", caption, figure)
