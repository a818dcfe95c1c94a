"""An agent's metrics beside its baseline's. The CLI imports this module at startup, so it must not import NumPy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from feeler.reports.tables import Document, format_number, print_splits, print_table

_MARGIN_LABELS = {
    "delay_steps": "extra delay tolerated",
    "high_gain": "highest gain tolerated",
    "low_gain": "lowest gain tolerated",
}


def print_evaluation(result: Document) -> None:
    """Print the `result` of `feeler.eval`: a row for each split, and then each split beside the baseline."""
    print_splits(result)
    for name, metrics in result["splits"].items():
        header, rows = build_assessment_rows(metrics, result["period"])
        print()
        print_table([name, *header[1:]], rows)
    print()
    print(*build_assessment_notes(list(result["splits"].values())), sep="\n")


def build_assessment_rows(metrics: Document, period: float | None) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows for the `metrics` of one split, whose steps take `period` seconds."""
    baseline = metrics.get("baseline", {})
    rows = []

    def add_row(label: str, *keys: str, format_value: Callable[[Any], str] = format_number) -> None:
        values = _get_nested(metrics, keys), _get_nested(baseline, keys)
        difference = _get_nested(metrics, ("difference", *keys))
        cells = ["-" if value is None else format_value(value) for value in values]
        rows.append([label, *cells, _format_difference(difference, format_value)])

    add_row("mean return", "mean")
    add_row("worst tenth", "worst10")
    add_row("failure rate", "failure_rate", format_value=_format_percentage)
    if metrics["goal_rate"] or baseline.get("goal_rate"):
        add_row("ended at a goal", "goal_rate", format_value=_format_percentage)
    for name in metrics["measures"]:
        add_row(f"{name} (measure)", "measures", name)
    for name in metrics.get("loops", ()):
        add_row(f"{name}: absolute error", "loops", name, "absolute_error")
        add_row(f"{name}: overshoot", "loops", name, "overshoot", format_value=_format_percentage)
        add_row(f"{name}: settling time", "loops", name, format_value=partial(_format_settling, period))
        add_row(f"{name}: offset", "loops", name, "offset")
    if metrics.get("travel") is not None:
        add_row("actuator travel per step", "travel")
    for name, label in _MARGIN_LABELS.items():
        if name in (metrics.get("margins") or baseline.get("margins") or ()):
            format_level = partial(_format_duration, period) if name == "delay_steps" else "x{:g}".format
            add_row(label, "margins", name, format_value=partial(_format_margin, format_level))
    if not baseline:
        return ["", "agent"], [row[:2] for row in rows]
    return ["", "agent", baseline["name"], "difference (95% interval)"], rows


def build_assessment_notes(splits: Sequence[Document]) -> Iterator[str]:
    """Yield the sentences that define the rows of `splits`."""
    yield "A failure is a divergence, or a termination before the horizon other than at a goal."
    if "baseline" in splits[0]:
        yield "The difference is the agent's value less the baseline's, paired on the same tasks and initial states."
    has_loops = "loops" in splits[0]
    if has_loops:
        yield "Overshoot and settling time (to within 5%, or the noise) are medians, for each episode's largest step."
    for metrics in splits:
        if "margins" not in metrics:
            continue
        if metrics["margins"] is None:
            yield "The agent has no margins: it mostly fails, is no better than doing nothing, or the simulator raised."
        if margins := metrics["margins"] or metrics.get("baseline", {}).get("margins"):
            criterion = "each loop's absolute error at most doubles"
            if not has_loops:
                criterion = "the return keeps 80% of its advantage over doing nothing (and a cost at most doubles)"
            yield (
                f"A delay or gain is tolerated if, on {margins['episodes']} of the tasks, {criterion} and the failure "
                "rate rises by at most 5 points."
            )


def _get_nested(document: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        document = None if document is None else document.get(key)
    return document


def _format_difference(difference: Document | None, format_value: Callable[[float], str]) -> str:
    if difference is None or difference.get("value") is None:
        return ""
    text = format_value(difference["value"])
    if interval := difference["interval"]:
        text += f" ({format_value(interval[0])} to {format_value(interval[1])})"
    return text


def _format_percentage(fraction: float) -> str:
    return f"{fraction:.1%}"


def _format_duration(period: float | None, step_count: float) -> str:
    return f"{step_count * period:.4g} s" if period else f"{step_count:g} step{'s' * (step_count != 1)}"


def _format_settling(period: float | None, loop: Document) -> str:
    if loop["settled_rate"] is None:
        return "-"
    median = "never" if loop["settling_steps"] is None else _format_duration(period, loop["settling_steps"])
    return f"{median} ({loop['settled_rate']:.0%} settle)"


def _format_margin(format_level: Callable[[float], str], margin: Document) -> str:
    limit = "all tested" if margin["exceeded"] is None else f"not {format_level(margin['exceeded'])}"
    return f"{format_level(margin['tolerated'])} ({limit})"
