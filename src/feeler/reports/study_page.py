"""The HTML report of a study."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from feeler.core.schema import validate_document
from feeler.reports.html import Table, write_page
from feeler.reports.plot_style import ReportFigure, use_report_style
from feeler.reports.study_figures import Arms, plot_arm_curves, plot_final_returns, plot_sweeps
from feeler.reports.tables import Document, align_rows, build_comparison_notes, build_comparison_rows
from feeler.runs.run import RESULTS_FILE
from feeler.serialization.result_schemas import StudyResults
from feeler.utils.errors import InputError


def write_study_page(results: Document, directory: Path, path: Path) -> Path:
    """Write the report of a study.

    Args:
        results: The content of the study's results.json.
        directory: The study's directory.
        path: The output file.

    Returns:
        `path`.

    Raises:
        InputError: `results` is damaged, or `path` cannot be written.
    """
    try:
        validate_document(StudyResults, results)
    except InputError as error:
        raise InputError(
            f"{directory / RESULTS_FILE} is damaged: {str(error).removesuffix(' Add it.')} "
            "Delete it and run feeler compare again, which reuses the finished runs."
        ) from None
    arms_by_family: dict[str, dict[str, Document]] = {}
    for label, arm in results["arms"].items():
        arms_by_family.setdefault(arm["family"], {})[label] = arm
    notes = list(build_comparison_notes(results))
    for failure in results.get("failed", []):
        notes.append(f"FAILED: {failure['arm']}, seed {failure['seed']}. {failure['error']}")
    title = f"A study on {', '.join(arms_by_family)}" if arms_by_family else "A study with no finished runs"
    with use_report_style():
        return write_page(path, title, notes, _build_tables(results), _plot_families(arms_by_family, directory))


def _build_tables(results: Document) -> list[Table]:
    """Return a table for each family and split. Only the first table and those of test splits are expanded."""
    tables: list[Table] = []
    for (family, split), rows in build_comparison_rows(results).items():
        header, cells = align_rows(rows)
        tables.append(Table(f"{family}, {split} tasks", header, cells, collapsed=split != "test" and bool(tables)))
    return tables


def _plot_families(arms_by_family: Mapping[str, Arms], directory: Path) -> Iterator[ReportFigure]:
    for number, family in enumerate(arms_by_family, start=1):
        arms = arms_by_family[family]
        for figure in (*plot_final_returns(arms), *plot_sweeps(arms), *plot_arm_curves(arms, directory)):
            if len(arms_by_family) > 1:
                yield figure._replace(name=f"{figure.name}-{number}", title=f"{figure.title}: {family}")
            else:
                yield figure
