"""Validating a study before anything trains, and listing its runs."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from feeler.agents.feedforward import FeedforwardSpec
from feeler.commands.training_job import TrainingJob, create_training_job
from feeler.core.settings import Settings
from feeler.evaluation.compatibility import check_compatibility
from feeler.families.checksums import compute_checksums, list_simulator_files
from feeler.families.family import TEST_SPLIT
from feeler.families.loader import load_family
from feeler.methods.registry import get_method
from feeler.methods.settings import check_settings_used, create_default_settings, list_used_settings
from feeler.runs.run import (
    ARMS_CSV_FILE,
    CONFIG_FILE,
    EVALUATION_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    RUNS_CSV_FILE,
    Run,
    is_user_file,
)
from feeler.runs.writer import check_output_directory
from feeler.studies.config import Arm, StudyConfig, list_arms
from feeler.studies.scoring import EvaluationSpec, Scores, hash_rollouts
from feeler.training.builders import create_spec
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, UnknownNameError, prefix_input_errors


class PlannedRun(NamedTuple):
    """One run of a study.

    Attributes:
        arm: Its arm.
        seed: Its seed.
        run: Its directory, which may not exist yet.
        source: The run that supplies its earlier phases, if any.
    """

    arm: Arm
    seed: int
    run: Run
    source: Run | None

    def __str__(self) -> str:
        return f"{self.arm.label}, seed {self.seed}"


class StudyPlan:
    """A study that has passed every check. Creating it writes nothing.

    Args:
        study: The study.
        base_directory: The directory that its paths are relative to.
        output_directory: The directory of its runs and results.

    Raises:
        InputError: If an arm is invalid, an existing run differs from its arm, or a user's file would be replaced.
    """

    def __init__(self, study: StudyConfig, base_directory: Path, output_directory: Path) -> None:
        self.study = study
        self.output_directory = output_directory
        self.arms = list_arms(study, base_directory)
        _check_study_directory(output_directory)
        family_names = dict.fromkeys(name for arm in self.arms for name in (arm.family, arm.test_family))
        self.families = {name: load_family(name) for name in family_names}
        self.data_files = [path for pattern in study.files for path in _glob_data_files(base_directory, pattern)]
        self._checksums = {
            name: compute_checksums([*list_simulator_files(family.config), *self.data_files])
            for name, family in self.families.items()
        }
        self._fingerprints: dict[str, dict[str, object]] = {}
        self._arm_directories = {arm.label: output_directory / arm.directory_name for arm in self.arms}
        self.planned_runs: list[PlannedRun] = []
        for arm in self.arms:
            planned_runs = [self._plan_run(arm, seed) for seed in arm.seeds]
            with prefix_input_errors(f"arm {arm.label!r}"):
                self._check_arm(arm, planned_runs)
            self.planned_runs += planned_runs

    def create_job(self, planned: PlannedRun) -> TrainingJob:
        """Create the training job of `planned`. Until its source is finished, the job has no source."""
        arm = planned.arm
        from_run = None
        if planned.source is not None and planned.source.finished:
            from_run = f"{planned.source}@{arm.source_phase}" if arm.source_phase else str(planned.source)
        overrides = arm.settings | {"seed": planned.seed}
        return create_training_job(self.families[arm.family], arm.method, overrides, arm.task, from_run)

    def get_evaluation_spec(self, arm: Arm) -> EvaluationSpec:
        """Return how the runs of `arm` are evaluated."""
        study = self.study
        curve_split = None
        if study.curves or study.threshold is not None:
            curve_split = study.splits[0] if study.splits and TEST_SPLIT not in study.splits else TEST_SPLIT
        fingerprint = self._get_fingerprint(arm.test_family)
        return EvaluationSpec(self.families[arm.test_family], study.episodes, study.splits, curve_split, fingerprint)

    def get_family_label(self, arm: Arm) -> str:
        """Return the name of the test family of `arm`; or its path, if another test family has the same name."""
        name = self.families[arm.test_family].name
        paths = {other.test_family for other in self.arms if self.families[other.test_family].name == name}
        return name if len(paths) == 1 else arm.test_family

    def load_cached_scores(self, planned: PlannedRun) -> Scores | None:
        """Return the saved scores of `planned`, or None if it has to be evaluated."""
        return self.get_evaluation_spec(planned.arm).load_cached_scores(planned.run)

    def _plan_run(self, arm: Arm, seed: int) -> PlannedRun:
        name = f"seed-{seed}"
        source = None if arm.source_label is None else Run(self._arm_directories[arm.source_label] / name)
        return PlannedRun(arm, seed, Run(self._arm_directories[arm.label] / name), source)

    def _get_fingerprint(self, family_name: str) -> dict[str, object]:
        """A built-in simulator is identified by Feeler's version, and any other by its files and its behavior."""
        if family_name not in self._fingerprints:
            family = self.families[family_name]
            checksums = self._checksums[family_name]
            is_external = checksums or family.config.get_backend_definition().wraps_external_envs
            rollout_hash = hash_rollouts(family) if is_external else None
            fingerprint: dict[str, object] = {"feeler": version("feeler"), "files": checksums, "rollouts": rollout_hash}
            self._fingerprints[family_name] = fingerprint
        return self._fingerprints[family_name]

    def _check_arm(self, arm: Arm, planned_runs: Sequence[PlannedRun]) -> None:
        test_family = self.families[arm.test_family]
        for split in self.study.splits or []:
            test_family.get_split(split)
        _check_source_phase(arm)
        for planned in planned_runs:
            job = self.create_job(planned)
            check_settings_used(arm.arm_setting_names, arm.method, job.settings)
            check_output_directory(planned.run.path, overwrite=True)
            _check_replaceable(planned.run.path / EVALUATION_FILE)
            if planned.run.has_config:
                _check_run_matches_job(planned.run, job)
        if arm.test_family != arm.family:
            true_parameters = job.family.parameter_space.parameters if get_method(arm.method).observes_task else ()
            with prefix_input_errors("test_family"):
                spec = create_spec(FeedforwardSpec, job.family, job.settings, true_parameters=true_parameters)
                check_compatibility(spec, test_family)


def read_run_settings(run: Run) -> Settings:
    """Return the settings in the config of `run`. Raises `InputError` if one is invalid."""
    stored_settings = run.config["settings"]
    with prefix_input_errors(str(run.path / CONFIG_FILE)):
        return create_default_settings().apply_overrides(stored_settings)


def _check_study_directory(output_directory: Path) -> None:
    if output_directory.is_file() or Run(output_directory).has_config:
        raise InputError(f"{output_directory} is a file or a run. Choose a separate directory for --out.")
    for name in (RESULTS_FILE, ARMS_CSV_FILE, RUNS_CSV_FILE, REPORT_FILE):
        _check_replaceable(output_directory / name)


def _check_replaceable(path: Path) -> None:
    if is_user_file(path):
        raise InputError(f"{path} is not Feeler's, and the study would replace it. Move it, or choose another --out.")


def _glob_data_files(base_directory: Path, pattern: str) -> list[Path]:
    is_relative = bool(pattern) and not Path(pattern).is_absolute()
    paths = sorted(filter(Path.is_file, base_directory.glob(pattern))) if is_relative else []
    if not paths:
        raise InputError(f"files: {pattern!r} matches no file. Write it relative to the study file.")
    return paths


def _check_source_phase(arm: Arm) -> None:
    if arm.source_label is None:
        return
    reusable_phases = get_method(arm.method).reusable_phases
    if arm.source_phase and arm.source_phase not in reusable_phases:
        raise UnknownNameError("phase", arm.source_phase, reusable_phases)
    if not reusable_phases:
        raise InputError(f"The method {arm.method} has no earlier phase to take from another arm. Remove after.")


def _check_run_matches_job(run: Run, job: TrainingJob) -> None:
    if changed_files := [*run.find_changed_files("simulator"), *run.find_changed_files("code")]:
        raise InputError(
            f"{changed_files[0]} has changed since {run} was trained. Restore it, or choose another --out."
        )
    used_names = list_used_settings(job.method, job.settings)
    if used_names - flatten_dict(run.config["settings"]).keys():
        # The run is from a release with fewer settings, which derived other defaults. Only the user's values count.
        family_tables = job.family.config.settings, run.config["family"]["declaration"].get("settings", {})
        family_names = {name for table in family_tables for name in flatten_dict(table)}
        used_names &= {*job.override_names, *run.config["chosen"], *family_names}
    expected_config = job.config
    stored_config = {key: run.config[key] for key in expected_config}
    stored = _select_compared_values(stored_config, read_run_settings(run), used_names)
    expected = _select_compared_values(expected_config, job.settings, used_names)
    for name in sorted(stored.keys() | expected.keys()):
        if stored.get(name) != expected.get(name):
            raise InputError(
                f"{run} was trained with {name} = {stored.get(name)!r}, but the study now specifies "
                f"{expected.get(name)!r}. Relabel the arm, choose another --out, or delete that run."
            )


def _select_compared_values(config: dict[str, object], settings: Settings, used_names: set[str]) -> dict[str, object]:
    """Return the values that determine a run's result, by dotted name."""
    # A family's settings have an effect only through the resolved settings.
    excluded_prefixes = ("settings.", "family.declaration.settings.")
    values = {name: value for name, value in flatten_dict(config).items() if not name.startswith(excluded_prefixes)}
    # Only the arm and the seed of the source count, because the study's directory may have moved.
    values["from"] = values["from"] and Path(values["from"]).parts[-2:]
    setting_values = flatten_dict(settings.to_document())
    return values | {f"settings.{name}": setting_values[name] for name in used_names}
