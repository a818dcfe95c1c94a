"""Experiments on the simulator that show which of its observations and states a fit can use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feeler.core.spaces import DiscreteActionSpace
from feeler.identification.fitting.model import ReplayModel
from feeler.identification.trajectory_csv import Trajectory
from feeler.simulators.replay import Replay
from feeler.utils.errors import InputError, SimulationError

SAMPLE_COUNT = 32
STEP_COUNT_RANGE = (96, 320)
SHORT_STEP_COUNT = 32
SHORT_SAMPLE_COUNT = 8
MAX_RANDOM_SHARE = 0.1
"""An element is not compared if the seed causes more than this share of its variation."""
RESTART_TOLERANCE = 0.02


@dataclass(frozen=True)
class SimulatorProfile:
    """What the experiments showed. Masks are over the elements of the observation or of the state vector.

    Attributes:
        is_compared: The observation elements that tasks and actions determine.
        is_quantized: Whether a compared element is rounded to a grid.
        is_fitted_state: The continuous state elements that affect a compared element.
        is_random_at_reset: The state elements that depend on the seed of the reset.
        is_set_by_parameter: The state elements whose start value is the only effect of a parameter.
        clock_states: The start value and the increment per step of each element that counts time; NaN for the others.
        can_restart: Whether the state vector is the full state, so that a simulation can start within an episode.
        actions: The actions of `samples`.
        samples: Simulations from `reset` with different tasks, actions and seeds.
    """

    is_compared: np.ndarray
    is_quantized: bool
    is_fitted_state: np.ndarray
    is_random_at_reset: np.ndarray
    is_set_by_parameter: np.ndarray
    clock_states: np.ndarray
    can_restart: bool
    actions: np.ndarray
    samples: Replay


class _Experiment:
    """A baseline batch of simulations, and variations of it."""

    def __init__(self, model: ReplayModel, logs: Sequence[Trajectory]) -> None:
        rng = np.random.default_rng(0)
        self.model = model
        self.tasks = model.family.parameter_space.sample_tasks(rng, SAMPLE_COUNT)
        self.actions = _sample_actions(model, logs, rng)
        self.seeds = np.arange(SAMPLE_COUNT, dtype=np.uint32)
        self.reset_states = np.full((SAMPLE_COUNT, model.replayer.state_size), np.nan)
        self.baseline = model.simulate(self.tasks, self.reset_states, self.actions, self.seeds, True)
        assert self.baseline.states is not None
        self.states = self.baseline.states
        if not np.isfinite(self.baseline.observations[:, 0]).any():
            cause = model.replayer.last_error or "its observation is not finite"
            raise SimulationError(f"The simulator fails at its first step: {cause}")

    def simulate(self, rows: slice, steps: slice, **changes: np.ndarray) -> Replay:
        """Repeat `steps` of the baseline's `rows` with `changes` to the arguments of `ReplayModel.simulate`."""
        arguments = {"tasks": self.tasks, "states": self.reset_states, "actions": self.actions, "seeds": self.seeds}
        tasks, states, actions, seeds = (array[rows] for array in (arguments | changes).values())
        return self.model.simulate(tasks, states, actions[:, steps], seeds, True)


def _sample_actions(model: ReplayModel, logs: Sequence[Trajectory], rng: np.random.Generator) -> np.ndarray:
    """Return random stairs in the even rows, and windows of the logged actions in the odd rows."""
    step_count = int(np.clip(model.family.horizon, *STEP_COUNT_RANGE))
    logged = np.concatenate([log.actions.reshape(len(log.actions), -1) for log in logs]).astype(float)
    actions = logged[(rng.integers(len(logged), size=(SAMPLE_COUNT, 1)) + np.arange(step_count)) % len(logged)]
    space = model.family.spaces.actions
    shape = actions[::2].shape
    if isinstance(space, DiscreteActionSpace):
        levels = rng.integers(space.count, size=shape)
    else:
        levels = rng.uniform(space.low, space.high, shape)
    actions[::2] = levels[:, np.arange(step_count) // 4]
    return actions


def _compute_rms(values: np.ndarray, axis: int | tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Return the root mean square of the finite `values`, or 0 where there is none."""
    is_finite = np.abs(values) < 1e100
    return np.sqrt((np.where(is_finite, values, 0) ** 2).sum(axis) / is_finite.sum(axis).clip(min=1))


def profile_simulator(model: ReplayModel, logs: Sequence[Trajectory]) -> SimulatorProfile:
    """Run the experiments on `model`, with actions like those of `logs`.

    Raises:
        InputError: If no observation element depends on the parameters or the actions.
        SimulationError: If no simulation completes a step.
    """
    experiment = _Experiment(model, logs)
    observations, states = experiment.baseline.observations, experiment.states
    few, everything = slice(SHORT_SAMPLE_COUNT), slice(None)

    def measure_change(**changes: np.ndarray) -> np.ndarray:
        return _compute_rms(experiment.simulate(few, everything, **changes).observations - observations[few])

    task_effects = measure_change(tasks=experiment.tasks[::-1])
    effects = np.hypot(task_effects, measure_change(actions=experiment.actions[::-1]))
    if not effects.any():
        raise InputError(
            "No element of the observation depends on the parameters or the actions. Run feeler check on the family."
        )
    if not task_effects.any():  # only delays and lags vary, and they act wherever the actions do
        task_effects = effects
    clock_states = _find_clocks(states)
    is_continuous = (np.nan_to_num(states, posinf=0, neginf=0) % 1 != 0).any(axis=(0, 1)) & np.isnan(clock_states[0])
    is_written = is_continuous | ~np.isnan(clock_states[0])
    start_states = np.where(is_written, states[:, 0], np.nan)
    other_seeds = experiment.seeds + SAMPLE_COUNT
    seed_effects = measure_change(states=start_states, seeds=other_seeds)
    state_effects = _measure_state_effects(experiment, is_continuous)

    is_compared = effects > 0
    is_log_varying = np.any([np.ptp(log.observations, axis=0) > 0 for log in logs], axis=0)
    is_set_point = state_effects[:, ~is_compared & is_log_varying].any(axis=1)
    for is_excluded in (seed_effects > MAX_RANDOM_SHARE * effects, state_effects[is_set_point].any(axis=0)):
        if task_effects[is_compared & ~is_excluded].any():
            is_compared &= ~is_excluded

    is_fitted_state = state_effects[:, is_compared].any(axis=1)
    reseeded = experiment.simulate(everything, slice(1), seeds=other_seeds).states
    assert reseeded is not None
    is_restored = is_fitted_state | ~np.isnan(clock_states[0])
    return SimulatorProfile(
        is_compared=is_compared,
        is_quantized=_is_quantized(observations[..., is_compared & (task_effects > 0)]),
        is_fitted_state=is_fitted_state,
        is_random_at_reset=_compute_rms(reseeded[:, 0] - states[:, 0], 0) > 0,
        is_set_by_parameter=_find_parameter_states(experiment, is_restored, is_compared),
        clock_states=clock_states,
        can_restart=bool(is_fitted_state.any()) and _test_restart(experiment, is_restored, is_compared),
        actions=experiment.actions,
        samples=experiment.baseline,
    )


def _is_quantized(observations: np.ndarray) -> bool:
    """Return whether the values of some element of `observations` lie on a grid of more than a few points."""
    for column in observations.T:
        gaps = np.diff(np.unique(column[np.isfinite(column)]))
        if len(gaps) > 4 and np.median(gaps) < 1.1 * gaps.min():
            return True
    return False


def _find_clocks(states: np.ndarray) -> np.ndarray:
    """Return `SimulatorProfile.clock_states`."""
    start, increment = states[0, 0], states[0, 1] - states[0, 0]
    errors = states - start - increment * np.arange(states.shape[1])[:, None]
    is_clock = _compute_rms(errors) < 1e-3 * np.abs(increment)
    return np.where(is_clock, [start, increment], np.nan)


def _measure_state_effects(experiment: _Experiment, is_continuous: np.ndarray) -> np.ndarray:
    """Return whether each continuous state element affects each observation element."""
    few, steps = slice(SHORT_SAMPLE_COUNT), slice(STEP_COUNT_RANGE[0])
    states = experiment.states[:, SHORT_STEP_COUNT // 4]
    scales = _compute_rms(experiment.states[:, :SHORT_STEP_COUNT] - states[::-1, None])
    reference = experiment.simulate(few, steps, states=states).observations
    effects = np.zeros((len(scales), reference.shape[2]), bool)
    for index in np.flatnonzero(is_continuous):
        changed = experiment.simulate(few, steps, states=states + 0.1 * scales * (np.arange(len(scales)) == index))
        effects[index] = _compute_rms(changed.observations - reference) > 0
    return effects


def _find_parameter_states(experiment: _Experiment, is_restored: np.ndarray, is_compared: np.ndarray) -> np.ndarray:
    """Return `SimulatorProfile.is_set_by_parameter`."""
    result = np.zeros(len(is_restored), bool)
    if not experiment.model.replayer.prefers_reset:
        return result
    few, steps = slice(SHORT_SAMPLE_COUNT), slice(SHORT_STEP_COUNT)
    start_states = np.where(is_restored, experiment.states[:, 0], np.nan)
    reference = experiment.simulate(few, steps, states=start_states).observations
    for column in experiment.model.family.parameter_space.varying_indices:
        tasks = experiment.tasks.copy()
        tasks[:, column] = tasks[::-1, column]
        changed_states = experiment.simulate(few, slice(1), tasks=tasks).states
        assert changed_states is not None
        is_changed = _compute_rms(changed_states[:, 0] - experiment.states[few, 0], 0) > 0
        if is_changed.any():
            changed = experiment.simulate(few, steps, tasks=tasks, states=start_states).observations
            result |= is_changed & ~_compute_rms(changed - reference)[is_compared].any()
    return result


def _test_restart(experiment: _Experiment, is_restored: np.ndarray, is_compared: np.ndarray) -> bool:
    """Return whether a simulation that starts from a recorded state vector continues as the original did."""
    start = SHORT_STEP_COUNT
    steps = slice(start, 2 * start)
    states = np.where(is_restored, experiment.states[:, start], np.nan)
    expected = experiment.baseline.observations[:, steps, is_compared]
    actual, reseeded = (
        experiment.simulate(slice(None), steps, states=states, seeds=seeds).observations[..., is_compared]
        for seeds in (experiment.seeds, experiment.seeds + SAMPLE_COUNT)
    )
    tolerance = RESTART_TOLERANCE * _compute_rms(expected - expected[:, :1], 1) + 2 * _compute_rms(actual - reseeded, 1)
    is_equal = (_compute_rms(actual - expected, 1) <= tolerance + 1e-6 * _compute_rms(expected, 1)).all(axis=1)
    return bool(is_equal.mean() > 0.85)
