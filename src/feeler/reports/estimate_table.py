"""The terminal output of `feeler estimate`."""

from collections.abc import Mapping
from typing import Any

from feeler.reports.tables import format_interval, format_number, print_table


def print_estimate(result: Mapping[str, Any]) -> None:
    """Print the result of `feeler.estimate`: the parameters, the notes on the log, and the `unfamiliar` flag."""
    rows = []
    for name, parameter in result["parameters"].items():
        prefix = "x " * parameter["factor"]
        value = prefix + format_number(parameter["value"]) if parameter["identifiable"] else "not identified"
        rows.append((name, value, prefix + format_interval(parameter["interval"])))
    print_table(["parameter", "estimate", "90% interval"], rows)
    print(*result["notes"], sep="\n")
    steps = f"{result['steps']:,} steps"
    if result["period"] is not None:
        steps += f" with a period of {result['period']:.4g} s"
    if result["unfamiliar"]:
        print(
            f"UNFAMILIAR at {result['unfamiliar_steps']:,} of {steps}: the system behaves like "
            "nothing in training, so do not trust the estimate. Check the log's units, or widen the family."
        )
    else:
        print(f"Over {steps}, the system behaves like those in training.")
