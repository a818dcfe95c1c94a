"""Finds holding actions numerically, for a simulator whose actuators are not known to be position servos."""

from collections.abc import Iterator

import numpy as np

from feeler.core.neutral_action import NeutralAction
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace
from feeler.simulators.pose_readouts import PoseSamples
from feeler.simulators.vector_env import VectorEnv

EPISODE_COUNT = 16
_DRIFT_STEPS = 2
_BISECTION_STEPS = 20
_SETTLING_STEPS = 100


def search_holding_actions(
    vector_env: VectorEnv, tasks: np.ndarray, actuators: np.ndarray, neutral_action: NeutralAction
) -> Iterator[PoseSamples]:
    """Search for the actions under which the first observation of an episode changes least.

    Args:
        vector_env: `EPISODE_COUNT` simulations.
        tasks: One task for each simulation.
        actuators: The indices of the actuators to search over.
        neutral_action: Gives the action of the other actuators.

    Yields:
        Samples at the start poses; then, for continuous actions, at the steady states of constant actions.
    """
    space = vector_env.spaces.actions
    start, _ = _simulate(vector_env, tasks, neutral_action.get_values(space, EPISODE_COUNT), 0)
    if isinstance(space, DiscreteActionSpace):
        drifts = [
            _measure_drift(vector_env, tasks, np.full(EPISODE_COUNT, action, np.int32)) for action in range(space.count)
        ]
        best_action = np.argmin([np.square(drift).sum() for drift in drifts])
        yield PoseSamples(actuators, start, np.full((EPISODE_COUNT, 1), best_action))
        return
    initial_action = np.broadcast_to(neutral_action.get_initial_action(space, start), (EPISODE_COUNT, space.size))
    yield from _search_continuous(vector_env, space, tasks, actuators, initial_action, start)


def _search_continuous(
    vector_env: VectorEnv,
    space: ContinuousActionSpace,
    tasks: np.ndarray,
    actuators: np.ndarray,
    initial_action: np.ndarray,
    start: np.ndarray,
) -> Iterator[PoseSamples]:
    def create_action(values: np.ndarray) -> np.ndarray:
        action = initial_action.astype(np.float32)
        action[:, actuators] = values
        return action

    def measure_drift(values: np.ndarray) -> np.ndarray:
        return _measure_drift(vector_env, tasks, create_action(values))

    low, high = np.array([space.low, space.high])[:, actuators]
    center = (low + high) / 2
    extremes = np.array(
        [
            [measure_drift(np.where(is_varied, bound, center)) for bound in (low, high)]
            for is_varied in np.eye(len(actuators), dtype=bool)
        ]
    )
    # An element that starts at 0 and is then constant repeats the last action. It does not measure the pose.
    is_pose = start.any(axis=0) | np.diff(extremes, axis=3).any(axis=(0, 1, 2, 3))
    jacobian = ((extremes[:, 1] - extremes[:, 0]) * is_pose).reshape(len(actuators), EPISODE_COUNT, -1)
    inverse = np.linalg.pinv(jacobian.transpose(1, 2, 0))

    # Bisection on the sign of the least-squares error also converges where an actuator's speed saturates.
    values = np.tile(center, (EPISODE_COUNT, 1))
    for iteration in range(_BISECTION_STEPS):
        error = np.matvec(inverse, measure_drift(values).reshape(EPISODE_COUNT, -1))
        values -= np.sign(error) * (high - low) / 2 ** (iteration + 2)
    has_effect = jacobian.any(axis=2).T
    yield PoseSamples(actuators, start * is_pose, np.where(has_effect, values, initial_action[:, actuators]))

    values = np.random.default_rng(0).uniform((low + center) / 2, (center + high) / 2, values.shape)
    _, observations = _simulate(vector_env, tasks, create_action(values), _SETTLING_STEPS)
    yield PoseSamples(actuators, observations[-1] * is_pose, values)


def _measure_drift(vector_env: VectorEnv, tasks: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Return the change of the observation since the start, by simulation, step and observation element."""
    start, observations = _simulate(vector_env, tasks, action, _DRIFT_STEPS)
    return np.stack(observations, axis=1) - start[:, None]


def _simulate(
    vector_env: VectorEnv, tasks: np.ndarray, action: np.ndarray, step_count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the first observation and the next `step_count`. The last one repeats after any episode has ended."""
    state = vector_env.compile(VectorEnv.start)(vector_env, tasks, np.arange(EPISODE_COUNT, dtype=np.uint32))
    start = np.array(state.observation, float)
    observations = []
    has_ended = False
    for _ in range(step_count):
        if not has_ended:
            state, result = vector_env.compile(VectorEnv.step)(vector_env, state, action)
            has_ended = bool(np.any(result.terminated | result.truncated))
        observations.append(np.array(state.observation, float))
    return start, observations
