"""`feeler.compare`: train a study's missing runs, and evaluate every arm on the same tasks and initial states."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feeler.commands.report import write_report_after_training
from feeler.families.validation import check_family
from feeler.studies.config import resolve_study
from feeler.studies.executors.base import Executor
from feeler.studies.executors.local import LocalExecutor
from feeler.studies.planning import PlannedRun, StudyPlan
from feeler.studies.result_files import write_results
from feeler.studies.results import summarize_study
from feeler.utils.errors import StudyError, prefix_input_errors
from feeler.utils.file_io import PathLike


def compare(
    study: PathLike,
    *,
    out: PathLike,
    methods: Sequence[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    steps: int | float | str | None = None,
    threshold: float | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run a study file, or compare methods on one family.

    Args:
        study: The path of a study file; or, with `methods`, a built-in family's name or a family file.
        out: The output directory. Finished runs in it are reused, and interrupted ones are resumed.
        methods: The method of each arm, if there is no study file.
        seeds: The number of seeds, or a list of them. It overrides the file's value, as do the next two.
        steps: The budget of each run.
        threshold: A mean return. The results include the steps that each arm needs to reach it.
        ray: The address of a Ray cluster to train on, or `local` to start one.
        progress: Whether to print progress to stderr.

    Returns:
        `{"arms": {label: metrics}}`, which is also saved in `out`, with CSV tables and a report.

    Raises:
        InputError: If the study is invalid. Nothing has been trained.
        StudyError: If a run failed. The other runs have completed, and the error holds their `results`.
    """
    overrides = {"seeds": seeds, "steps": steps, "threshold": threshold}
    config, base_directory = resolve_study(os.fspath(study), methods, overrides)
    with prefix_input_errors(os.fspath(study)):
        plan = StudyPlan(config, base_directory, Path(out))
    pending_runs = [planned for planned in plan.planned_runs if plan.load_cached_scores(planned) is None]
    for name in dict.fromkeys(planned.arm.family for planned in pending_runs if not planned.run.finished):
        check_family(plan.families[name])

    with contextlib.closing(_create_executor(plan, ray if pending_runs else None, progress)) as executor:
        failures = _execute_runs(pending_runs, executor)
    results = summarize_study(plan, failures)
    write_results(results, plan.output_directory)
    write_report_after_training(plan.output_directory, None, None, progress)
    if failures:
        raise StudyError(results)
    return results


def _create_executor(plan: StudyPlan, ray_address: str | None, progress: bool) -> Executor:
    if ray_address is None:
        return LocalExecutor(plan, progress)
    from feeler.studies.executors.ray import RayExecutor

    return RayExecutor(plan, ray_address, progress)


def _execute_runs(pending_runs: list[PlannedRun], executor: Executor) -> dict[Path, str]:
    """Execute each run after its source, and return the error message of each failed run, by directory."""
    failures: dict[Path, str] = {}
    submitted_paths: set[Path] = set()
    while pending_runs or submitted_paths:
        incomplete_paths = submitted_paths | {planned.run.path for planned in pending_runs}
        blocked_runs = []
        for planned in pending_runs:
            source = planned.source
            if source is not None and source.path in incomplete_paths:
                blocked_runs.append(planned)
            elif source is not None and not (source.finished or planned.run.has_config):
                failures[planned.run.path] = f"Its source run, {source}, failed."
            else:
                executor.submit_run(planned)
                submitted_paths.add(planned.run.path)
        pending_runs = blocked_runs
        if submitted_paths:
            planned, error = executor.wait_for_run()
            submitted_paths.remove(planned.run.path)
            if error is not None:
                failures[planned.run.path] = error
    return failures
