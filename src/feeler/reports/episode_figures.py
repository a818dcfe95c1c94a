"""Time traces of a typical episode and of the worst one."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from feeler.evaluation.assessment import NEUTRAL_NAME
from feeler.evaluation.example_episodes import MAX_ACTION_COUNT, MAX_OUTPUT_COUNT
from feeler.evaluation.report_data import ReportData
from feeler.reports.plot_style import BLUE, RED, ReportFigure, add_legend, create_panels, wrap_text
from feeler.reports.tables import format_number

EPISODE_TITLES = ("Typical", "Worst")
PANEL_HEIGHT = 1.5
MAX_CAPTION_PARAMETERS = 8


def plot_example_episodes(report_data: ReportData | None) -> Iterator[ReportFigure]:
    """Yield a figure with a column for each episode of `report_data` and a row for each signal, if it has any."""
    if report_data is None or report_data.summary is None or report_data.examples is None:
        return
    summary = report_data.summary
    signals = summary["examples"]["signals"]
    episodes = summary["examples"]["episodes"]
    baseline_name = summary["metrics"].get("baseline", {}).get("name")
    row_indices = np.cumsum([kind != "set point" for kind, _ in signals]) - 1
    figure, panels = create_panels(len(episodes) * (row_indices[-1] + 1), len(episodes), PANEL_HEIGHT)
    figure.set_figheight(figure.get_figheight() + 0.6)
    times = np.arange(report_data.examples.shape[-1]) * (summary["period"] or 1)
    handles: dict[str, Artist] = {}
    for column, (title, episode, by_policy) in enumerate(
        zip(EPISODE_TITLES, episodes, report_data.examples, strict=True)
    ):
        rows = panels[column :: len(episodes)]
        for row_index, (kind, name), values in zip(row_indices, signals, by_policy.swapaxes(0, 1), strict=True):
            handles |= _draw_signal(rows[row_index], times, values, kind, baseline_name)
            if column == 0:
                rows[row_index].set_ylabel(wrap_text(name, 18))
        for axes in rows[:-1]:
            axes.sharex(rows[-1])
            axes.tick_params(labelbottom=False)
        rows[0].set_title(f"{title}: return {format_number(episode['return'])}{', failed' * episode['failed']}")
        rows[-1].set_xlabel("seconds" if summary["period"] else "steps")
    labels = {"agent": "agent", "baseline": baseline_name, "set point": "set point"}
    add_legend(figure, list(handles.values()), [labels[key] for key in handles])
    caption = "The episode with the median return, and the worst one. "
    caption += f"At most {MAX_OUTPUT_COUNT} outputs and {MAX_ACTION_COUNT} actions are shown."
    for title, episode in zip(EPISODE_TITLES, episodes, strict=True):
        if episode["task"]:
            caption += f" {title}: {_format_task(episode['task'])}."
    yield ReportFigure("episodes", "A typical episode and the worst one", caption, figure)


def _draw_signal(
    axes: Axes, times: np.ndarray, by_policy: np.ndarray, kind: str, baseline_name: str | None
) -> dict[str, Artist]:
    """Draw one signal of the agent and of the baseline, and return the legend handles."""
    style: dict[str, Any] = {"linewidth": 1.1, "marker": "." if np.isfinite(by_policy[0]).sum() < 3 else ""}
    if kind != "output":
        style["drawstyle"] = "steps-post"
    if kind == "set point":
        return {kind: axes.plot(times, by_policy[0], "--", color="0.15", zorder=4, **style)[0]}
    handles: dict[str, Artist] = {"agent": axes.plot(times, by_policy[0], color=BLUE, zorder=3, **style)[0]}
    if baseline_name is not None:
        agent_limits = axes.dataLim.frozen()
        handles["baseline"] = axes.plot(times, by_policy[1], color=RED, alpha=0.8, zorder=3, **style)[0]
        if baseline_name == NEUTRAL_NAME and kind == "output" and agent_limits.height > 0:
            axes.dataLim.set(agent_limits)  # An uncontrolled output can drift so far that the agent's would be flat.
    return handles


def _format_task(task: Mapping[str, float]) -> str:
    values = [f"{name} = {value:.3g}" for name, value in task.items()]
    omitted_count = len(values) - MAX_CAPTION_PARAMETERS
    return ", ".join(values[:MAX_CAPTION_PARAMETERS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
