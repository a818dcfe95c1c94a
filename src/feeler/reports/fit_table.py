"""The result of `feeler.fit` as text. The CLI imports this module at startup, so it must not import NumPy or JAX."""

import math
from collections.abc import Iterator, Sequence

from feeler.reports.tables import Document, TableRow, align_rows, format_number, print_table
from feeler.utils.terminal import escape_line

MAX_LISTED_PAIRS = 5


def print_fit(summary: Document) -> None:
    """Print the result of `feeler.fit`: the parameters, the logs, the notes, the verdict and the written files."""
    print_table(*align_rows(build_parameter_rows(summary)))
    print()
    print_table(*align_rows(build_log_rows(summary)), text_columns=2)
    print()
    for line in (*describe_logs(summary), *describe_findings(summary), describe_verdict(summary)):
        print(escape_line(line))
    print(escape_line(f"Wrote {summary['out']}, for feeler train, and {summary['page']}."))


def build_parameter_rows(summary: Document) -> list[TableRow]:
    """Return a row for each parameter of the fit `summary`."""
    rows = []
    for name, parameter in summary["parameters"].items():
        prefix = "x " * parameter["factor"]
        value, low, high = format_estimate(parameter)
        rows.append(
            {
                "parameter": name,
                "estimate": prefix + value,
                f"{summary['confidence']:.0%} interval": f"{prefix}{low} to {high}",
                "identifiable": "yes" if parameter["identifiable"] else "NO",
                "declared range": prefix + _format_bounds(parameter["declared_range"]),
                "new range": prefix + _format_bounds(parameter["training_range"]),
            }
        )
    return rows


def build_log_rows(summary: Document) -> list[TableRow]:
    """Return a row for each log of the fit `summary`, with its error and its per-log values."""
    rows = []
    for log_name, log in summary["logs"].items():
        row = {
            "log": log_name,
            "use": "held out" if log["holdout"] else "fitted",
            "steps": f"{log['steps']:,}",
            "segments": f"{log['segments']:,}",
            "error": format_percentage(log["error"]),
        }
        for name, parameter in summary["parameters"].items():
            if log_name in (parameter["per_log"] or {}):
                row[f"value of {name}"] = "x " * parameter["factor"] + format_number(parameter["per_log"][log_name])
        rows.append(row)
    return rows


def format_estimate(parameter: Document) -> list[str]:
    """Format the value and the interval's bounds of `parameter`, with enough digits to distinguish the bounds."""
    numbers = [parameter["value"], *parameter["interval"]]
    if isinstance(parameter["value"], int):
        return [f"{number:g}" for number in numbers]
    magnitude, width = max(map(abs, numbers)), numbers[2] - numbers[1]
    digit_count = math.ceil(math.log10(magnitude / width)) + 2 if width > 0 else 0
    if digit_count <= 4:
        return [format_number(number) for number in numbers]
    return [f"{number:#.{min(digit_count, 9)}g}".rstrip(".") for number in numbers]


def format_percentage(fraction: float | None) -> str:
    """Format `fraction` as a percentage with 2 significant digits or more, or None as `-`."""
    if fraction is None:
        return "-"
    if fraction < 1e-5:
        return "under 0.001%"
    return f"{fraction:.0%}" if fraction >= 0.0995 else f"{100 * fraction:#.2g}%"


def describe_verdict(summary: Document) -> str:
    """Return whether the model explains the logs of the fit `summary`, and the errors."""
    verdict = "The model explains the data."
    if not summary["explains_data"]:
        verdict = "THE MODEL DOES NOT EXPLAIN THE DATA, so do not trust these values."
    if summary["error"] is None:
        return verdict
    errors = f"The simulation error is {format_percentage(summary['error'])} of the logs' standard deviation"
    if summary["holdout_error"] is not None:
        errors += f", and {format_percentage(summary['holdout_error'])} on held-out logs"
    return f"{verdict} {errors}."


def describe_findings(summary: Document) -> Iterator[str]:
    """Yield the notes on the whole fit, the parameters, the correlations and the splits of the fit `summary`."""
    yield from summary["notes"]
    yield from (parameter["note"] for parameter in summary["parameters"].values() if parameter["note"])
    if pairs := summary["correlated"]:
        listed = [f"{' and '.join(pair['parameters'])} ({pair['correlation']:+.2f})" for pair in pairs]
        if len(listed) > MAX_LISTED_PAIRS:
            listed[MAX_LISTED_PAIRS:] = [f"and {len(listed) - MAX_LISTED_PAIRS:,} more"]
        yield f"Correlated estimates, which the logs determine better in combination than alone: {'; '.join(listed)}."
    if summary["removed_splits"]:
        yield f"The new family omits the splits outside its ranges: {', '.join(summary['removed_splits'])}."


def describe_logs(summary: Document) -> Iterator[str]:
    """Yield the notes of the log reader in the fit `summary`. A note that all logs share appears once."""
    names_by_note: dict[str, list[str]] = {}
    for name, log in summary["logs"].items():
        for note in log["notes"]:
            names_by_note.setdefault(note, []).append(name)
    for note, names in names_by_note.items():
        yield f"{'Every log' if len(names) == len(summary['logs']) > 1 else ', '.join(names)}: {note}"


def build_file_header(summary: Document) -> list[str]:
    """Return the comment lines that start the family file of the fit `summary`."""
    log_names = [name for name, log in summary["logs"].items() if not log["holdout"]]
    lines = [
        f"Written by feeler fit, from {', '.join(log_names)}.",
        describe_verdict(summary),
        "The ranges are the uncertainty that remains. Replaced lines are kept as comments.",
    ]
    for name, parameter in summary["parameters"].items():
        value = "x " * parameter["factor"] + format_estimate(parameter)[0]
        lines.append(f"  {name}: {value if parameter['identifiable'] else 'not identifiable'}")
    return lines


def _format_bounds(bounds: Sequence[float]) -> str:
    return f"{bounds[0]:.10g} to {bounds[1]:.10g}"
