"""Writing the results of a study as JSON and CSV files."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feeler.commands.evaluate import SplitMetrics
from feeler.runs.run import ARMS_CSV_FILE, RESULTS_FILE, RUNS_CSV_FILE
from feeler.studies.scoring import report_write_errors
from feeler.utils.file_io import write_atomic, write_json

KEY_COLUMNS = ("arm", "method", "family", "split")
FORMULA_PREFIXES = ("=", "+", "-", "@")

type Row = dict[str, object]


def write_results(results: Mapping[str, Any], output_directory: Path) -> None:
    """Write `RESULTS_FILE`, a table with a row per arm and split, and a table with a row per run and split.

    Args:
        results: The output of `summarize_study`.
        output_directory: The study's directory. It is created if it does not exist.

    Raises:
        SimulationError: If a file cannot be written.
    """
    with report_write_errors(output_directory / RESULTS_FILE):
        output_directory.mkdir(parents=True, exist_ok=True)
        write_json(output_directory / RESULTS_FILE, results)
    arm_rows = []
    run_rows = []
    for label, arm in results["arms"].items():
        for split, metrics in arm["splits"].items():
            keys: Row = dict(zip(KEY_COLUMNS, (label, arm["method"], arm["family"], split), strict=True))
            totals = {"seeds": len(arm["seeds"]), "steps": arm["steps"], "seconds": arm["seconds"]}
            arm_rows.append(keys | totals | _create_arm_row(metrics))
            run_rows += [keys | row for row in _create_run_rows(arm["seeds"], metrics)]
    _write_csv(output_directory / ARMS_CSV_FILE, arm_rows)
    _write_csv(output_directory / RUNS_CSV_FILE, run_rows)


def _create_arm_row(metrics: SplitMetrics) -> Row:
    row: Row = {}
    for key, value in metrics.items():
        if key.endswith(("interval", "bootstrap")):
            row[f"{key}_low"], row[f"{key}_high"] = value or (None, None)
        elif key == "measures":
            row |= {f"measure_{name}": mean for name, mean in value.items()}
        elif not key.endswith("by_seed"):
            row[key] = value
    return row


def _create_run_rows(seeds: list[int], metrics: SplitMetrics) -> list[Row]:
    columns = {"seed": seeds}
    for key, values in metrics.items():
        if key.endswith("by_seed"):
            columns["mean" if key == "by_seed" else key.removesuffix("_by_seed")] = values
    return [{name: values[index] for name, values in columns.items()} for index in range(len(seeds))]


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    columns = dict.fromkeys([*KEY_COLUMNS, *(name for row in rows for name in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)
    with report_write_errors(path):
        write_atomic(path, text.getvalue().encode("utf-8-sig"))


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value
