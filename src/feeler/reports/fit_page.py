"""The HTML page of a fit."""

import itertools
from typing import TYPE_CHECKING

from feeler.reports.fit_figures import plot_correlations, plot_logs
from feeler.reports.fit_table import (
    build_log_rows,
    build_parameter_rows,
    describe_findings,
    describe_logs,
    describe_verdict,
    format_percentage,
)
from feeler.reports.html import Table, render_page
from feeler.reports.plot_style import use_report_style
from feeler.reports.tables import Document, align_rows, format_number

if TYPE_CHECKING:
    from feeler.identification.fitting.result import FitResult

MAX_ERROR_ROW_COUNT = 500


def render_fit_page(result: FitResult, summary: Document) -> bytes:
    """Return the page for the `result` of a fit, whose JSON form is `summary`."""
    notes = [describe_verdict(summary), *describe_findings(summary)]
    if not any(log.is_held_out for log in result.logs):
        notes.append("No log was held out. Pass one with --holdout to test the model on other motion.")
    tables = [
        Table("Parameters", *align_rows(build_parameter_rows(summary))),
        Table("Logs", *align_rows(build_log_rows(summary)), text_column_count=2),
        _build_error_table(summary),
    ]
    if log_notes := [[note] for note in describe_logs(summary)]:
        tables.append(Table("How the logs were read", ["note"], log_notes, collapsed=True))
    with use_report_style():
        figures = itertools.chain(plot_logs(result, summary), plot_correlations(result))
        return render_page(f"Fit of {summary['family']}", notes, tables, figures)


def _build_error_table(summary: Document) -> Table:
    entries = [
        (log_name, name, errors)
        for log_name, log in summary["logs"].items()
        for name, errors in log["observations"].items()
    ]
    title = "Errors by observation"
    if len(entries) > MAX_ERROR_ROW_COUNT:
        title += f": the largest {MAX_ERROR_ROW_COUNT} of {len(entries):,}"
        entries = sorted(entries, key=lambda entry: -(entry[2]["error"] or 0))[:MAX_ERROR_ROW_COUNT]
    rows = [
        [log_name, name, format_number(errors["rms_error"]), format_percentage(errors["error"])]
        for log_name, name, errors in entries
    ]
    header = ["log", "observation", "RMS error", "relative to its standard deviation"]
    return Table(title, header, rows, text_column_count=2, collapsed=True)
