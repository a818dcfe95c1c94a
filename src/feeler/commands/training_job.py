"""A validated training run that has not started."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feeler.agents.controller import Controller
from feeler.commands.settings_resolution import merge_settings
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.methods.base import MethodDefinition
from feeler.methods.registry import METHODS, get_method
from feeler.runs.provenance import compute_file_checksums, describe_family
from feeler.runs.run import Ledger, Run, count_steps
from feeler.runs.training_loop import run_phases
from feeler.runs.warm_start import find_source_checkpoint, inherit_overrides, inherit_settings
from feeler.runs.writer import RunWriter, open_run_writer
from feeler.selectors.registry import create_selector
from feeler.training.budgets import divide_budget
from feeler.training.config import ActuatorConfig
from feeler.training.phase import Phase
from feeler.utils.errors import InputError
from feeler.utils.file_io import PathLike


@dataclass(frozen=True)
class TrainingJob:
    """A run whose input has passed every check, and which has not written anything.

    Attributes:
        family: The family, with `task` pinned.
        method: The name of the method.
        settings: The resolved settings.
        override_names: The settings that the user gave, for this run or for `source`.
        task: The values of the pinned parameters.
        phases: The phases that will run.
        source: The checkpoint that supplies the earlier phases, if any.
        inherited: The steps of those phases.
    """

    family: Family
    method: str
    settings: Settings
    override_names: list[str]
    task: Mapping[str, float]
    phases: list[Phase]
    source: Run | None
    inherited: Ledger

    @property
    def config(self) -> dict[str, Any]:
        """The entries of `config.json` that determine the result."""
        return {
            "method": self.method,
            "family": describe_family(self.family),
            "task": {name: float(value) for name, value in self.task.items()},
            "from": None if self.source is None else str(self.source),
            "settings": self.settings.to_document(),
        }

    def find_unused_directory(self) -> Path:
        """Return the first default output directory that does not exist."""
        stem = f"runs/{self.family.name}-{self.method}-{self.settings['seed']}"
        paths = (Path(stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def create_run(self, writer: RunWriter, overwrite: bool) -> Controller | None:
        """Write the run as it is before its first step.

        Args:
            writer: The writer of the output directory.
            overwrite: Whether an existing run may be replaced.

        Returns:
            The controller of `source`, or None if there is no source.

        Raises:
            InputError: If the directory is not available, or `source` cannot be loaded.
        """
        controller = None
        if self.source is not None:
            controller = self.source.controller(self.source.encoder(self.settings["encoder.network"]))
        checksums = compute_file_checksums(self.family, self.settings)
        config = self.config | {"chosen": self.override_names, "files": checksums}
        writer.create_run(config, overwrite, None if controller is None else (controller, self.inherited))
        return controller

    def run_training(self, output_directory: Path, overwrite: bool, progress: bool) -> Run:
        """Create the run and train all its phases.

        Args:
            output_directory: The directory of the run.
            overwrite: Whether an existing run may be replaced.
            progress: Whether to show progress on stderr.

        Returns:
            The finished run.

        Raises:
            InputError: If `output_directory` is not available.
        """
        if self.source is not None and output_directory.resolve() == self.source.path.resolve():
            raise InputError(f"{output_directory} is the run that --from reads. Choose another --out.")
        with open_run_writer(output_directory) as writer:
            controller = self.create_run(writer, overwrite)
            run_phases(writer, self.phases, self.settings, controller, dict(self.inherited), progress)
        return Run(output_directory)


def create_training_job(
    family: FamilyLike,
    method: str,
    overrides: Mapping[str, object],
    task: Mapping[str, float],
    from_run: PathLike | None,
) -> TrainingJob:
    """Resolve the settings of a run and create its phases.

    Args:
        family: A built-in name, a family file, or the same content as a dictionary.
        method: The name of the method.
        overrides: The user's settings, by dotted name.
        task: The values of the parameters to pin.
        from_run: The run or checkpoint that supplies the earlier phases, if any.

    Returns:
        The job.

    Raises:
        InputError: If an argument is invalid, or the arguments are inconsistent.
    """
    definition = get_method(method)
    family = load_family(family).pin_task(task)
    if family.loops and ActuatorConfig not in definition.config_groups:
        supported = [name for name in METHODS if ActuatorConfig in get_method(name).config_groups]
        raise InputError(
            f"The method {method} has no integral action. Use --method {' or '.join(supported)}, or remove [track]."
        )
    source = None
    inherited: Ledger = {}
    if from_run is not None:
        source, inherited = find_source_checkpoint(from_run, definition, family)
        if source.config["method"] == method:
            overrides = inherit_overrides(source, overrides)
    settings = merge_settings(definition, family, overrides)
    _check_selectors(settings, family)
    if source is not None:
        settings = inherit_settings(settings, overrides, definition, source, inherited)

    completed = _list_completed_phases(definition, inherited)
    budgets = {name: spec.budget for name, spec in definition.reusable_phases.items() if name not in completed}
    settings = divide_budget(settings, budgets, definition.final_phase, overrides, count_steps(inherited))
    settings = definition.resolve_settings(settings, overrides, family, budgets)
    phases = create_remaining_phases(definition, family, settings, inherited)
    return TrainingJob(family, method, settings, sorted(overrides), task, phases, source, inherited)


def create_remaining_phases(
    method: MethodDefinition, family: Family, settings: Settings, inherited: Ledger
) -> list[Phase]:
    """Return the phases of `method` that follow those in `inherited`, on the back end that `settings` select."""
    family = replace(family, backend=family.backend.select_training_backend(settings))
    completed = _list_completed_phases(method, inherited)
    return [phase for phase in method.create_phases(family, settings) if phase.name not in completed]


def _check_selectors(settings: Settings, family: Family) -> None:
    for name, reference in settings.items():
        if name.endswith(".selector"):
            create_selector(reference, settings, family)


def _list_completed_phases(method: MethodDefinition, inherited: Ledger) -> list[str]:
    """Return the phases up to the last one in `inherited`, including optional ones that its run skipped."""
    names = list(method.reusable_phases)
    return names[: max((names.index(name) + 1 for name in inherited), default=0)]
