"""`feeler.resume`: continue a run from its last checkpoint, or extend its budget."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium

from feeler.agents.controller import Controller
from feeler.commands.refine import create_refine_phase, create_target
from feeler.commands.report import write_report_after_training
from feeler.commands.settings_resolution import read_run_settings
from feeler.commands.training_job import create_remaining_phases
from feeler.core.schema import get_reference_name
from feeler.core.settings import Settings
from feeler.evaluation.compatibility import check_compatibility
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.methods.registry import get_method
from feeler.runs.provenance import compute_file_checksums, describe_family
from feeler.runs.run import (
    CONFIG_FILE,
    REPLACEMENT_DIRECTORY,
    START_DIRECTORY,
    STATE_FILE,
    Ledger,
    Run,
    count_steps,
    read_ledger,
)
from feeler.runs.training_loop import ResumePoint, run_phases
from feeler.runs.writer import open_run_writer
from feeler.serialization.agent import AGENT_SPEC_FILE, load_controller
from feeler.serialization.documents import check_required_keys
from feeler.serialization.training_state import SavedTrainingState
from feeler.training.phase import Phase
from feeler.training.policy_phase import PolicyPhase
from feeler.utils.errors import InputError
from feeler.utils.file_io import PathLike
from feeler.utils.terminal import print_message
from feeler.utils.user_code import resolve_relative_paths


def resume(
    run: PathLike,
    *,
    steps: int | float | str | None = None,
    family: FamilyLike | None = None,
    settings: Mapping[str, object] | None = None,
    env: gymnasium.Env | None = None,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """Finish a run with the result that it would have had without interruption, or extend its last phase.

    If an overwrite or an extension of `run` was interrupted, that training is resumed. The existing agent stays
    loadable until it is complete.

    Args:
        run: The directory of the run.
        steps: A larger budget for the whole run.
        family: The run's family, if its simulator has moved, has changed, or was given in Python.
        settings: The settings that refer to the user's code, if that has moved or was given in Python.
        env: The target of a run that `refine` started on an environment.
        progress: Whether to show progress on stderr.
        report: Whether to write the page that `feeler.report` writes.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument is invalid, or the run cannot be resumed.
        SimulationError: If the simulator fails, training diverges, or a write fails.
        Interrupted: If a signal stops training. The run can be resumed again.
    """
    requested = Run.open(run)
    directory = _get_run_directory(requested)
    if requested.finished and steps is None and not Run(directory / REPLACEMENT_DIRECTORY).has_config:
        return requested
    with open_run_writer(directory) as writer, writer.resume_run() as resumed:
        if resumed.finished and steps is None:
            return resumed
        _check_resumable(resumed, env)
        if progress and resumed.path != directory:
            print_message(f"Resuming {resumed}. It replaces the run in {directory} when it is complete.")
        saved = SavedTrainingState(resumed.path / STATE_FILE) if (resumed.path / STATE_FILE).exists() else None
        resolved = _resolve_settings(resumed, settings or {})
        if steps is not None:
            resolved = _extend_budget(resumed, resolved, steps)
            writer.resume_command += f" --steps {resolved['steps']}"
        loaded_family = None if env is not None else _load_family(resumed, family)

        controller, ledger = _load_initial_agent(resumed, resolved)
        phases = _create_phases(resumed, resolved, loaded_family, env, controller, ledger)
        # Creating the phases imports the user's code, whose checksums are those of the imported files.
        config = _update_config(resumed, resolved, loaded_family, is_new_family=family is not None)
        if saved is not None:
            ledger = saved.progress["ledger"]
            phase_index = _find_saved_phase(resumed, phases, saved)
            if phase_index > 0:
                controller = _load_phase_result(resumed, phases[phase_index - 1].name, ledger, resolved)
            phases = phases[phase_index:]
            if "target" not in config:
                phases[0] = _restore_env_count(phases[0], saved)
            if resumed.finished:
                _check_extension(phases[0], saved, resolved["steps"])
        run_phases(writer, phases, resolved, controller, ledger, progress, ResumePoint(config, saved))
    if report:
        write_report_after_training(Run(directory), loaded_family, resolved["encoder.network"], progress)
    return Run(directory)


def _get_run_directory(run: Run) -> Path:
    """Return the directory to lock, which for a replacement is that of the run that it replaces."""
    if run.step is not None:
        raise InputError(f"Only a run's latest state is kept. Give {run.path}, or use feeler train --from {run}.")
    absolute_path = run.path.resolve()
    return absolute_path.parent if absolute_path.name == REPLACEMENT_DIRECTORY else run.path


def _needs_env(run: Run) -> bool:
    return "target" in run.config and run.config["target"]["task"] is None


def _check_resumable(run: Run, env: gymnasium.Env | None) -> None:
    if env is not None and not _needs_env(run):
        raise InputError(f"{run} was not trained on an environment. Leave out env=.")
    if run.has_training_progress and not (run.path / STATE_FILE).exists():
        raise InputError(
            f"{run} has no {STATE_FILE}, so it cannot resume: the file is lost, or the run is from Feeler 0.1, which "
            "saved none. Restore the file, or use feeler refine on a checkpoint."
        )
    if "target" not in run.config:
        last_phase = get_method(run.config["method"]).final_phase
        check_required_keys(run.path / CONFIG_FILE, run.config, {f"settings.{last_phase}.steps": int})


def _resolve_settings(run: Run, overrides: Mapping[str, object]) -> Settings:
    """Return the settings of `run` with `overrides`, which may only replace references to the user's code."""
    stored = read_run_settings(run)
    overrides = resolve_relative_paths(overrides, Path())
    for name in overrides:
        if name not in stored.code_names or ":" not in get_reference_name(stored[name] or ""):
            raise InputError(f"{name} was fixed when the run began. Only references to custom code can be given again.")
    run.warn_if_changed("code")
    return stored.apply_overrides(overrides)


def _extend_budget(run: Run, settings: Settings, steps: int | float | str) -> Settings:
    """Give the last phase the additional steps. Its learning rate follows the schedule of a run of that length."""
    extended = settings.apply_overrides({"steps": steps})
    additional_steps = extended["steps"] - settings["steps"]
    if additional_steps < 0:
        raise InputError(f"--steps is the budget of the whole run, which is {settings['steps']:,} already. Give more.")
    if "target" in run.config:
        return extended
    method = get_method(run.config["method"])
    if reason := method.explain_fixed_budget(settings):
        raise InputError(f"{reason} Leave out --steps.")
    budget_name = f"{method.final_phase}.steps"
    return extended.apply_overrides({budget_name: settings[budget_name] + additional_steps})


def _load_family(run: Run, reference: FamilyLike | None) -> Family:
    """Return the stored family of `run`; or that of `reference`, which must have the same tasks and spaces."""
    if _needs_env(run):
        raise InputError(f"{run} was refined on an environment. Pass it again: feeler.resume(run, env=...).")
    if reference is None:
        return run.family()
    family = load_family(reference).pin_task(run.config["task"])
    stored = run.config["family"]
    if family.horizon != stored["horizon"]:
        raise InputError(
            f"The family's horizon is {family.horizon}, but that of {run} is {stored['horizon']}. "
            "Restore it, or train a new run."
        )
    declaration = describe_family(family)["declaration"]
    for key in ("parameters", "splits", "critic_only"):
        if declaration.get(key) != stored["declaration"].get(key):
            raise InputError(f"The family's {key} are not those of {run}. Restore them, or train a new run.")
    if run.read_action_space() == family.simulator_spaces.actions != family.spaces.actions:
        family = replace(family, actions=family.simulator_spaces.actions)  # a split widened the bounds in Feeler 0.3
    if run.checkpoints:
        check_compatibility(Run(run.path, run.checkpoints[-1]).spec, family)
    return family


def _load_initial_agent(run: Run, settings: Settings) -> tuple[Controller | None, Ledger]:
    """Return the controller and the steps that `run` inherited from another run, if any."""
    directory = run.path / START_DIRECTORY
    if not (directory / AGENT_SPEC_FILE).exists():
        return None, {}
    return load_controller(directory, run.encoder(settings["encoder.network"], directory)), read_ledger(directory)


def _create_phases(
    run: Run,
    settings: Settings,
    family: Family | None,
    env: gymnasium.Env | None,
    initial_controller: Controller | None,
    inherited: Ledger,
) -> list[Phase]:
    if "target" not in run.config:
        assert family is not None
        return create_remaining_phases(get_method(run.config["method"]), family, settings, inherited)
    if initial_controller is None:
        raise InputError(f"Resuming needs the initial agent in {run.path / START_DIRECTORY}. Restore it from a copy.")
    target = create_target(initial_controller.spec, run.config["target"], family, env, seed=None)
    return [create_refine_phase(target, initial_controller, settings)]


def _update_config(run: Run, settings: Settings, family: Family | None, is_new_family: bool) -> dict[str, Any]:
    config = run.config | {"settings": settings.to_document()}
    if family is None:
        return config
    config["files"] = compute_file_checksums(family, settings)
    if is_new_family:
        config["family"] = describe_family(family)
    else:
        config["files"]["family"] = run.config["files"].get("family", {})
    return config


def _find_saved_phase(run: Run, phases: list[Phase], saved: SavedTrainingState) -> int:
    """Return the index in `phases` of the phase in which `saved` was written."""
    names = [phase.name for phase in phases]
    if saved.progress["phase"] not in names:
        raise InputError(
            f"{run.path / CONFIG_FILE} defines the phases {names}, but {STATE_FILE} was saved in the "
            f"{saved.progress['phase']!r} phase. Restore both files from a copy."
        )
    return names.index(saved.progress["phase"])


def _load_phase_result(run: Run, phase_name: str, ledger: Ledger, settings: Settings) -> Controller:
    """Return the controller at the end of `phase_name`, which is the second to last phase in `ledger`."""
    completed = dict(list(ledger.items())[:-1])
    checkpoint = Run(run.path, count_steps(completed))
    if not checkpoint.agent_directory.is_dir():
        raise InputError(
            f"Resuming needs {checkpoint.agent_directory}, where the {phase_name} phase ended. Restore it."
        )
    return checkpoint.controller(checkpoint.encoder(settings["encoder.network"]))


def _restore_env_count(phase: Phase, saved: SavedTrainingState) -> Phase:
    """Keep the environment count of the saved state. A phase may derive its count from its budget, which can grow."""
    if not isinstance(phase, PolicyPhase):
        return phase
    env_count = saved.progress["cost"] // phase.algorithm.learner.rollout_steps
    return replace(phase, algorithm=phase.algorithm.replace_learner(envs=env_count))


def _check_extension(phase: Phase, saved: SavedTrainingState, total_steps: int) -> None:
    remaining_steps = phase.budget - sum(saved.progress["ledger"][phase.name].values())
    missing_steps = saved.progress["cost"] - remaining_steps
    if missing_steps > 0:
        raise InputError(
            f"--steps {total_steps:,} is too few for another iteration. Give {total_steps + missing_steps:,} or more."
        )
