"""Validates a family by running episodes on it, and tests whether each parameter has an effect."""

from typing import Any, NamedTuple

import jax
import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import DiscreteActionSpace
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.simulators.base import StepResult
from feeler.simulators.rng import BatchArray, sample_seeds
from feeler.simulators.vector_env import EnvState, VectorEnv
from feeler.utils.errors import InputError, SimulationError, prefix_input_errors
from feeler.utils.threads import get_thread_count
from feeler.utils.user_code import SHARED_STATE_MESSAGE, UserExitError, wrap_user_errors

EPISODE_COUNT = 8
EFFECT_SEARCH_STEPS = (12, 60, 250, 250, 250, 1000)
"""The step count of each round of the search for a parameter's effect. Most effects appear in the first round."""
MAX_FINITENESS_STEPS = 200
MAX_DIVERGED_FRACTION = 0.75
"""Training tolerates some diverged episodes, and stops by itself if most diverge."""
RELATIVE_TOLERANCE = 1e-6
_DETERMINISM_STEPS = 25


class Trace(NamedTuple):
    """The results of a batch of episodes.

    Attributes:
        outputs: The observation, reward and termination flag, by step and episode. The first row is from the reset.
        diverged: Whether each episode diverged.
    """

    outputs: np.ndarray
    diverged: np.ndarray


def check_family(family: FamilyLike) -> dict[str, Any]:
    """Check that a family can be trained on.

    The spaces must be supported, values must be finite, an episode must depend only on its task, seed and actions,
    and each parameter must have an effect.

    Args:
        family: A built-in name, the path of a family file, a dictionary with its keys, or a loaded family.

    Returns:
        The sizes of the spaces, the horizon, and each parameter's range, nominal value and effect.

    Raises:
        InputError: If a check fails.
    """
    family = load_family(family)
    with prefix_input_errors(family.source):
        for parameters in (family.parameter_space.parameters, *family.splits.values()):
            family.check_unmasked(parameters)
    widest_space = family.get_widest_space()
    with prefix_input_errors(family.source), wrap_user_errors("The simulator"):
        try:
            effects = _run_checks(family, widest_space)
        except UserExitError:
            raise
        except SimulationError as error:
            raise InputError(str(error)) from None
    return _summarize_family(family, effects)


def _summarize_family(family: Family, effects: dict[str, str]) -> dict[str, Any]:
    spaces = family.spaces
    return {
        "family": family.name,
        "observations": spaces.observations.size,
        "critic_only": spaces.privileged_size,
        "actions": spaces.actions.size,
        "discrete": isinstance(spaces.actions, DiscreteActionSpace),
        "horizon": family.horizon,
        "snapshots": family.backend.supports_snapshots,
        "parameters": {
            parameter.name: {
                "scale" if parameter.relative else "range": [parameter.low, parameter.high],
                "nominal": family.backend.get_nominal_value(parameter.name),
                "effect": effects.get(parameter.name, "pinned"),
            }
            for parameter in family.parameter_space.parameters
        },
    }


def _run_checks(family: Family, widest_space: ParameterSpace) -> dict[str, str]:
    """Run episodes whose tasks have the columns of `widest_space`, and return the effect of each varying parameter."""
    training_space = widest_space.replace_parameters(family.parameter_space.parameters)
    wraps_external_envs = family.config.get_backend_definition().wraps_external_envs
    # These two steps may build environments themselves, so they run before the batch is opened.
    diagnoses = {
        column: family.backend.explain_missing_effect(widest_space.parameters[column])
        for column in widest_space.varying_indices
        if widest_space.names[column] not in family.unchecked_names
    }
    has_stale_cache = wraps_external_envs and _depends_on_previous_task(family, widest_space, training_space)
    env_count = 1 if wraps_external_envs and get_thread_count() == 1 else EPISODE_COUNT
    effects = {widest_space.names[column]: "not checked" for column in widest_space.varying_indices}
    with family.open_vector_env(widest_space, env_count) as vector_env:
        _check_finiteness(vector_env, training_space)
        _check_determinism(vector_env, training_space)
        if has_stale_cache:
            raise InputError(
                "An episode depends on the task that the environment had before, so it caches a value derived from "
                "a parameter: in a cached_property, an lru_cache or a lazily set attribute. Compute that value in "
                "reset(), or make the parameter a constructor argument."
            )
        for column, diagnosis in diagnoses.items():
            effect = _find_effect(vector_env, widest_space, training_space, column, diagnosis)
            effects[widest_space.names[column]] = effect
    return effects


def _depends_on_previous_task(family: Family, widest_space: ParameterSpace, training_space: ParameterSpace) -> bool:
    """Test whether an episode on a new environment differs from the same episode after another task."""
    if not widest_space.varying_indices:
        return False
    points = np.array([[0.1], [0.9]]).repeat(len(training_space.varying_indices), axis=1)
    previous_task, task = training_space.from_unit_cube(points)
    last_traces = []
    for history in ([task], [task, task], [previous_task, task]):
        with family.open_vector_env(widest_space, 1) as vector_env:
            traces = [_record_trace(vector_env, row[None], 0, EFFECT_SEARCH_STEPS[1]) for row in history]
        last_traces.append(traces[-1].outputs)
    initial, after_same_task, after_other_task = last_traces
    return _are_different(initial, after_other_task) and not _are_different(initial, after_same_task)


def _check_finiteness(vector_env: VectorEnv, training_space: ParameterSpace) -> None:
    tasks = _sample_stratified_tasks(training_space, 0)
    diverged = _record_trace(vector_env, tasks, 0, min(vector_env.horizon, MAX_FINITENESS_STEPS)).diverged
    if diverged.mean() > MAX_DIVERGED_FRACTION:
        task = training_space.format_task(tasks[diverged][0]) or "its nominal task"
        raise InputError(
            f"The simulator gives values that are not finite, or diverges, at {task}. "
            "Fix its observation and reward, narrow the ranges, or shorten its time step."
        )


def _check_determinism(vector_env: VectorEnv, training_space: ParameterSpace) -> None:
    """Check that an episode depends neither on earlier episodes nor on the other environments of the batch."""
    tasks = _sample_stratified_tasks(training_space, 0)
    other_tasks = _sample_stratified_tasks(training_space, 1)
    half = EPISODE_COUNT // 2
    mixed_tasks = np.concatenate([tasks[:half], other_tasks[half:]])
    expected = _record_trace(vector_env, tasks, 0, _DETERMINISM_STEPS).outputs
    mixed = _record_trace(vector_env, mixed_tasks, 0, _DETERMINISM_STEPS).outputs
    _record_trace(vector_env, other_tasks, 1, 3)
    if _are_different(expected, _record_trace(vector_env, tasks, 0, _DETERMINISM_STEPS).outputs):
        raise InputError(
            "The same task, seed and actions gave two different episodes. Draw random numbers only from "
            "self.np_random, after super().reset(seed=seed); clear all state in reset(); and have a setter "
            "assign values, not multiply the current ones."
        )
    if _are_different(expected[:, :half], mixed[:, :half]):
        raise InputError(SHARED_STATE_MESSAGE)


def _find_effect(
    vector_env: VectorEnv,
    widest_space: ParameterSpace,
    training_space: ParameterSpace,
    column: int,
    diagnosis: str | None,
) -> str:
    """Describe the effect of the parameter in `column`. Raises `InputError` with `diagnosis` if it has none."""
    parameter = widest_space.parameters[column]
    # The upper bound and an interior point, because the two bounds may be equivalent, as 0 and 2 pi are.
    other_values = ParameterSpace((parameter,)).from_unit_cube(np.resize([1, 0.6], (EPISODE_COUNT, 1)))[:, 0]
    for seed, step_count in enumerate(EFFECT_SEARCH_STEPS if diagnosis else EFFECT_SEARCH_STEPS[:2]):
        tasks = _sample_stratified_tasks(training_space, seed)
        tasks[:, column] = parameter.low
        other_tasks = tasks.copy()
        other_tasks[:, column] = other_values
        outputs = _record_trace(vector_env, tasks, seed, step_count).outputs
        if _are_different(outputs, _record_trace(vector_env, other_tasks, seed, step_count).outputs):
            return "seen"
    if diagnosis is None:
        return "in the physics, but random actions did not reach it"
    raise InputError(
        f"{parameter.name} changes nothing between {parameter.low:g} and {parameter.high:g}. {diagnosis} "
        "If it matters only where random actions never go, add check = false to it."
    )


def _sample_stratified_tasks(parameter_space: ParameterSpace, seed: int) -> np.ndarray:
    """Sample a Latin hypercube. Importing `scipy.stats.qmc` would take longer than most checks."""
    rng = np.random.default_rng(seed)
    strata = np.tile(np.arange(EPISODE_COUNT)[:, None], (1, len(parameter_space.varying_indices)))
    strata = rng.permuted(strata, axis=0)
    return parameter_space.from_unit_cube((strata + rng.random(strata.shape)) / EPISODE_COUNT)


def _record_trace(vector_env: VectorEnv, tasks: np.ndarray, seed: int, step_count: int) -> Trace:
    """Run random actions. Episodes repeat each action 1 to 32 times, since repeated actions explore further."""
    rng = np.random.default_rng(seed)
    episodes = np.arange(len(tasks))
    action_indices = np.arange(step_count)[:, None] // 2 ** (episodes % 6)
    actions = vector_env.spaces.actions.sample_actions(rng, step_count, len(tasks))[action_indices, episodes]
    seeds = sample_seeds(rng, step_count + 1, len(tasks))
    batches = (slice(start, start + vector_env.env_count) for start in range(0, len(tasks), vector_env.env_count))
    traces = [_record_batch(vector_env, tasks[rows], actions[:, rows], seeds[:, rows]) for rows in batches]
    outputs, diverged = zip(*traces, strict=True)
    return Trace(np.concatenate(outputs, axis=1), np.concatenate(diverged))


def _record_batch(vector_env: VectorEnv, tasks: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Trace:
    state = vector_env.compile(VectorEnv.start)(vector_env, tasks, seeds[-1])
    outputs = [np.pad(state.observation, [(0, 0), (0, 2)])]
    diverged = []
    for action, reset_seeds in zip(actions, seeds[:-1], strict=True):
        state, result = vector_env.compile(_step_with_autoreset)(vector_env, state, action, reset_seeds)
        result = jax.tree.map(np.asarray, result)
        outputs.append(np.column_stack([result.observation, result.reward, result.terminated]))
        diverged.append(result.diverged)
    return Trace(np.stack(outputs), np.any(diverged, axis=0))


def _step_with_autoreset(
    vector_env: VectorEnv, state: EnvState, action: BatchArray, seeds: BatchArray
) -> tuple[EnvState, StepResult]:
    state, result = vector_env.step(state, action)
    return vector_env.reset(state, result.terminated | result.truncated, state.tasks, seeds), result


def _are_different(first: np.ndarray, second: np.ndarray) -> bool:
    scale = np.maximum(np.abs(first), np.abs(second)).max(axis=(0, 1))
    return bool((np.abs(first - second) > RELATIVE_TOLERANCE * scale + 1e-12).any())
