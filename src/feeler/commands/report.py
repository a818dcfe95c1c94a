"""`feeler.report`. Matplotlib is slow to import, so the page modules are imported on first use."""

import os
from pathlib import Path

from feeler.agents.controller import EncoderFactory
from feeler.commands.policy_resolution import PolicyLike, resolve_baseline
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.runs.outputs import check_replaceable
from feeler.runs.run import CONFIG_FILE, REPORT_FILE, RESULTS_FILE, Run
from feeler.serialization.documents import check_required_keys, read_document
from feeler.utils.errors import InputError
from feeler.utils.terminal import print_message

MAX_EPISODES = 100_000


def report(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    episodes: int | None = None,
    family: FamilyLike | None = None,
    encoder: EncoderFactory | str | None = None,
    baseline: PolicyLike | None = None,
) -> Path:
    """Write the HTML report of a run or a study.

    Args:
        run: The directory of a run or a study.
        out: The output file. The default is `report.html` in that directory.
        episodes: Evaluate the run's agent again, on this many test tasks. By default a cached evaluation is reused.
        family: Another family with the same spaces, to evaluate the run's agent on.
        encoder: The agent's custom encoder, as a class or `file.py:Class`.
        baseline: What to compare the agent with, in any form that `feeler.eval` takes. By default, the neutral action.

    Returns:
        The path of the report.

    Raises:
        InputError: An argument is invalid, `out` is a file that Feeler did not write, or it cannot be written.
    """
    directory = Path(run)
    path = directory / REPORT_FILE if out is None else Path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML file. Give --out a name that ends in .html, not {path}.")
    check_replaceable(path, "--out")
    if "@" in directory.name and not directory.exists():
        raise InputError(f"A report covers a whole run, but {directory} is a checkpoint. Give {Run.open(run).path}.")
    if (directory / CONFIG_FILE).is_file():
        return _write_run_report(directory, path, episodes, family, encoder, baseline)
    if not (directory / RESULTS_FILE).is_file():
        raise InputError(
            f"{directory} has neither a run's {CONFIG_FILE} nor a study's {RESULTS_FILE}. "
            "Give a directory that train or compare wrote."
        )
    if any(option is not None for option in (episodes, family, encoder, baseline)):
        raise InputError(
            f"--episodes, --family, --encoder and --baseline apply to a run, but {directory} is a study. Omit them."
        )
    return _write_study_report(directory, path)


def write_report_after_training(
    run: str | os.PathLike[str], family: Family | None, encoder: EncoderFactory | str | None, progress: bool
) -> None:
    """Write the report of a finished run or study. Its results are saved already, so errors are only printed.

    Args:
        run: The directory of the run or the study.
        family: The run's family, or None for a study.
        encoder: The run's custom encoder, if it has one.
        progress: Whether to print progress messages to stderr.
    """
    if progress:
        print_message("Writing the report.")
    try:
        path = report(run, family=family, encoder=encoder)
    except Exception as error:
        print_message(f"The results are saved, but the report could not be written: {error}")
    else:
        if progress:
            print_message(f"Report: {path}")


def _write_run_report(
    directory: Path,
    path: Path,
    episodes: int | None,
    family: FamilyLike | None,
    encoder: EncoderFactory | str | None,
    baseline: PolicyLike | None,
) -> Path:
    if episodes is not None and not (type(episodes) is int and 2 <= episodes <= MAX_EPISODES):
        raise InputError(f"episodes = {episodes!r} is not valid. Give an integer from 2 to {MAX_EPISODES:,}.")
    from feeler.reports.run_page import write_run_page

    loaded_family = None if family is None else load_family(family)
    loaded_baseline = None if baseline is None else resolve_baseline(baseline)
    return write_run_page(Run(directory), path, loaded_family, encoder, episodes, loaded_baseline)


def _write_study_report(directory: Path, path: Path) -> Path:
    from feeler.reports.study_page import write_study_page

    results = read_document(directory / RESULTS_FILE)
    check_required_keys(directory / RESULTS_FILE, results, {"seeds": list, "threshold": object, "arms": dict})
    return write_study_page(results, directory, path)
