"""`feeler.refine`: fine-tune a saved agent on one target."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium

from feeler.agents.controller import Controller, EncoderFactory
from feeler.agents.spec import AgentSpec
from feeler.algorithms.base import TARGET_ITERATION_COUNT
from feeler.algorithms.config import KLTargetConfig, LearnerConfig
from feeler.algorithms.registry import create_algorithm, get_algorithm_type
from feeler.commands.report import write_report_after_training
from feeler.commands.settings_resolution import read_overrides, read_run_settings
from feeler.core.schema import validate_document
from feeler.core.settings import Settings
from feeler.core.spaces import DiscreteActionSpace
from feeler.evaluation.compatibility import check_compatibility
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.families.schema import FamilyConfig
from feeler.families.target_env import TargetBackend, create_target_family
from feeler.runs.provenance import compute_file_checksums, describe_family
from feeler.runs.run import Run
from feeler.runs.training_loop import run_phases
from feeler.runs.writer import check_output_directory, open_run_writer
from feeler.selectors.uniform import UniformSelector
from feeler.simulators.base import SimulatorSpaces
from feeler.training.config import RunConfig
from feeler.training.memory_limits import check_memory_limits
from feeler.training.policy_phase import FineTuneSchedule, PolicyPhase
from feeler.training.real_time_phase import RealTimePhase
from feeler.utils.errors import InputError
from feeler.utils.file_io import PathLike

PHASE_NAME = "refine"
DEFAULTS = {
    "steps": 200_000,
    "seed": 0,
    "learner.envs": 32,
    "learner.rollout_steps": 64,
    "learner.minibatch": 256,
    "learner.entropy": 0.0,
    # An untrained critic underestimates delayed rewards. Higher `epochs` and `learning_rate` fit it faster, and a
    # higher `gae_lambda` reduces its bias on the advantages.
    "learner.epochs": 8,
    "learner.learning_rate": 3e-3,
    "learner.gae_lambda": 0.98,
}
WARMUP_FRACTION = 0.15
INITIAL_LEARNING_RATE_SCALE = 0.01
MIN_ENV_ROLLOUT_STEPS = 64
MAX_ENV_ROLLOUT_STEPS = 2048
_NETWORK_SETTINGS = ("learner.hidden", "learner.activation", "learner.log_spread")


def refine(
    run: PathLike,
    *,
    out: PathLike,
    task: Mapping[str, float] | None = None,
    env: gymnasium.Env | None = None,
    steps: int | float | str | None = None,
    seed: int | None = None,
    max_spread: float | None = None,
    family: FamilyLike | None = None,
    horizon: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    encoder: EncoderFactory | str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """Fine-tune the policy of a run on one target, which is `task` or `env`. The probe and the encoder are frozen.

    Args:
        run: The run or checkpoint to start from. It is not modified.
        out: The directory of the new run.
        task: Parameter values in the run's family, or in `family`. Omitted parameters are nominal.
        env: One environment with Gymnasium's `reset()` and `step()`.
        steps: The budget.
        seed: The seed of every random draw, and of the first reset of `env`.
        max_spread: The maximum standard deviation of the exploration noise, as a fraction of half the action range.
        family: The family of `task`, if it is not the run's.
        horizon: The maximum length of an episode of `env`. The default is its time limit, or else that in training.
        config: A TOML file of settings.
        settings: Settings by dotted name, which override `config`.
        encoder: The agent's custom encoder, if it has moved or was defined in Python.
        overwrite: Whether to replace an existing run in `out`.
        progress: Whether to show progress on stderr.
        report: Whether to write the page that `feeler.report` writes.

    Returns:
        The new run.

    Raises:
        InputError: If an argument is invalid. Nothing has been written, and `env` has not been called.
        SimulationError: If the target fails, training diverges, or a write fails.
        Interrupted: If a signal stops training. The run can be resumed.
    """
    if bool(task) == (env is not None):
        raise InputError("Name one target: --task name=value, or from Python env=.")
    if task and horizon is not None:
        raise InputError("A task's episodes end at its family's horizon. Leave out horizon=.")
    source = Run.open(run)
    output_directory = Path(out)
    if output_directory.resolve().is_relative_to(source.path.resolve()):
        raise InputError(f"{out} is in the run that is being refined, which is never modified. Choose another --out.")
    controller = source.agent(source.encoder(encoder))
    overrides = read_overrides(config, settings, {"steps": steps, "seed": seed, "learner.max_spread": max_spread})
    resolved = _resolve_settings(source, controller.spec, overrides, is_single_env=env is not None)

    run_config = {key: source.config[key] for key in ("method", "family", "task")}
    task_family = None
    if task:
        task_family = source.family() if family is None else load_family(family)
        run_config["target"] = _describe_task_target(task_family, task)
    else:
        run_config["target"] = _describe_env_target(env, horizon, source)
    run_config["files"] = source.config.get("files", {})
    if task_family is not None and family is not None:
        checksums = compute_file_checksums(task_family, resolved)
        run_config |= {"family": describe_family(task_family), "task": {}, "files": checksums}
    run_config |= {"from": os.fspath(source), "settings": resolved.to_document(), "chosen": sorted(overrides)}

    reset_seed = resolved["seed"] if "seed" in overrides else None
    target = create_target(controller.spec, run_config["target"], task_family, env, reset_seed)
    _check_probe_length(controller.spec, target.horizon)
    check_output_directory(output_directory, overwrite)
    check_memory_limits(controller.spec, target, create_algorithm(resolved))
    with open_run_writer(output_directory) as writer:
        if env is not None:
            writer.resume_command = f"feeler.resume({os.fspath(out)!r}, env=...)"
        writer.create_run(run_config, overwrite, (controller, {}))
        run_phases(writer, [create_refine_phase(target, controller, resolved)], resolved, controller, {}, progress)
    if report:
        write_report_after_training(Run(output_directory), task_family, encoder, progress)
    return Run(output_directory)


def create_refine_phase(target: Family, controller: Controller, settings: Settings) -> PolicyPhase:
    """Return the phase that fine-tunes `controller` on `target` with `settings`."""
    phase_type = RealTimePhase if isinstance(target.backend, TargetBackend) else PolicyPhase
    return phase_type(
        name=PHASE_NAME,
        budget=settings["steps"],
        family=target,
        parameter_space=target.parameter_space,
        algorithm=create_algorithm(settings),
        selector=UniformSelector(),
        build_controller=lambda previous, rng: controller,
        episodes=settings["policy.episodes"],
        fine_tune_schedule=FineTuneSchedule(WARMUP_FRACTION, INITIAL_LEARNING_RATE_SCALE, settings["learner.max_kl"]),
        critic_sees_policy_state=True,
    )


def create_target(
    spec: AgentSpec, target: Mapping[str, Any], family: Family | None, env: gymnasium.Env | None, seed: int | None
) -> Family:
    """Create the single-task family on which an agent is refined.

    Args:
        spec: The agent's spec.
        target: The `target` entry of the run's config.
        family: The family of the target task, or None if the target is `env`.
        env: The target environment, if `family` is None.
        seed: The seed of the first reset of `env`, if any.

    Returns:
        The family.

    Raises:
        InputError: If the agent cannot run on the target.
    """
    if family is not None:
        check_compatibility(spec, family)
        return replace(family, parameter_space=family.get_single_task_space(target["task"]))
    if spec.true_parameters:
        raise InputError(
            "An oracle takes the true parameters as input, which are unknown for an environment. Refine another agent."
        )
    validate_document(FamilyConfig, {"horizon": target["horizon"]})
    spaces = SimulatorSpaces(spec.observations, spec.actions)
    return create_target_family(env, spaces, spec.neutral_action, target["horizon"], seed)


def _describe_task_target(family: Family, task: Mapping[str, float]) -> dict[str, object]:
    values = {parameter.name: parameter.low for parameter in family.get_single_task_space(task).parameters}
    return {"task": values, "horizon": family.horizon}


def _describe_env_target(env: gymnasium.Env | None, horizon: int | None, source: Run) -> dict[str, object]:
    if horizon is None:
        time_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        horizon = time_limit or source.config["family"]["horizon"]
    return {"task": None, "horizon": horizon}


def _check_probe_length(spec: AgentSpec, horizon: int) -> None:
    if spec.probe is None:
        return
    min_horizon = spec.probe.length + (not spec.probe.reset)
    if horizon < min_horizon:
        raise InputError(f"The agent's probe does not fit in {horizon} steps. Use a horizon of {min_horizon} or more.")


def _resolve_settings(source: Run, spec: AgentSpec, overrides: Mapping[str, object], is_single_env: bool) -> Settings:
    """Apply `DEFAULTS` and `overrides` to the settings of `source`, and adapt the batch sizes to the budget."""
    settings = read_run_settings(source).apply_overrides(DEFAULTS)
    final_discount = settings["learner.last_discount"]
    if final_discount is not None:
        settings = settings.apply_overrides({"learner.discount": final_discount, "learner.last_discount": None})
    settings = settings.apply_overrides(overrides)
    _check_overrides(overrides, settings, spec)
    if is_single_env:
        if "learner.envs" in overrides and settings["learner.envs"] != 1:
            raise InputError(f"learner.envs = {settings['learner.envs']}, but env= is one environment. Leave it out.")
        rollout_steps = min(MAX_ENV_ROLLOUT_STEPS, settings["steps"] // TARGET_ITERATION_COUNT)
        defaults = {
            "learner.envs": 1,
            "learner.rollout_steps": max(MIN_ENV_ROLLOUT_STEPS, rollout_steps),
            "learner.max_spread": None,
        }
        settings = settings.apply_overrides({**defaults, **overrides})
    batch_sizes = create_algorithm(settings).resolve_batch_sizes(PHASE_NAME, settings["steps"], overrides)
    return settings.apply_overrides(batch_sizes)


def _check_overrides(names: Collection[str], settings: Settings, spec: AgentSpec) -> None:
    """Raise `InputError` unless refining an agent with `spec` reads each of the settings `names`."""
    algorithm_name = settings["learner.algorithm"]
    groups = RunConfig, LearnerConfig, KLTargetConfig, get_algorithm_type(algorithm_name).config_type
    used_names = {name for group in groups for name in group.get_setting_names()}
    for name in names:
        if name.startswith("learner.") and name not in used_names:
            raise InputError(f"{name} has no effect: learner.algorithm is {algorithm_name}. Remove it.")
        if name in _NETWORK_SETTINGS or name not in used_names:
            raise InputError(f"{name} was fixed when the agent was trained. Leave it out.")
    if "learner.max_spread" in names and isinstance(spec.actions, DiscreteActionSpace):
        raise InputError("Discrete actions have no standard deviation to limit. Leave out max_spread.")
