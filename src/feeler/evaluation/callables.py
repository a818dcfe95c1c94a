"""Running the user's Python controllers, and the neutral action, in a loop on the host."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from feeler.core.neutral_action import NeutralAction
from feeler.core.spaces import ActionSpace
from feeler.rollout.episodes import OBSERVATION_METRIC, EpisodeTraces, TrialResults
from feeler.simulators.vector_env import VectorEnv
from feeler.utils.user_code import wrap_user_errors

type PolicyFunction = Callable[..., Any]
"""Maps a Gymnasium observation to an action; or is a class whose instances do."""
type _BatchPolicy = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps the flat observations of the running episodes, and their indices in the batch, to actions."""


@dataclass(frozen=True)
class CallablePolicy:
    """A Python controller, with the way in which each trial gets a fresh state.

    Attributes:
        create_instance: Returns the callable for one trial.
        is_shared: Whether that is always the same object, so that trials must run one after another.
        subject: If set, exceptions of the user's code become an `InputError` whose message starts with it.
    """

    create_instance: Callable[[], PolicyFunction]
    is_shared: bool
    subject: str | None = None

    @classmethod
    def create(cls, policy: PolicyFunction, subject: str | None = None) -> CallablePolicy:
        """Instantiate `policy` if it is a class. Copy it if it is an object with neither `reset` nor `forget`."""
        if isinstance(policy, type):
            return cls(policy, False, subject)
        is_function = inspect.isfunction(policy) or inspect.isbuiltin(policy) or hasattr(policy, "__wrapped__")
        if not (is_function or hasattr(policy, "reset") or hasattr(policy, "forget")):
            with contextlib.suppress(Exception):  # Copying runs arbitrary code, and fails for native handles.
                initial = copy.deepcopy(policy)
                return cls(lambda: copy.deepcopy(initial), False, subject)
        return cls(lambda: policy, True, subject)

    def convert_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the user's code runs."""
        return wrap_user_errors(self.subject) if self.subject else contextlib.nullcontext()


def run_callable_batch(
    env: VectorEnv, policy: CallablePolicy, actions: ActionSpace, tasks: np.ndarray, seeds: np.ndarray, episode: int
) -> tuple[TrialResults, EpisodeTraces]:
    """Run one trial in each environment.

    Args:
        env: The environments. There is only one if `policy.is_shared`.
        policy: The controller. Its `forget()` is called before each trial, and its `reset()` before each episode. An
            instance with neither method is replaced before each episode.
        actions: The space of its actions.
        tasks: The task of each trial.
        seeds: The seed of each trial's episodes.
        episode: The episode that is scored, from 1.

    Returns:
        The results and the traces of that episode.
    """
    observations = env.spaces.observations
    instances: list[PolicyFunction] = []

    def select_actions(flat_observations: np.ndarray, indices: np.ndarray) -> np.ndarray:
        inputs = [observations.unflatten(row) for row in flat_observations]
        with policy.convert_errors():
            return np.array(
                [actions.flatten(instances[index](row)) for index, row in zip(indices, inputs, strict=True)]
            )

    for _ in range(episode):
        with policy.convert_errors():
            if not (instances and (hasattr(instances[0], "reset") or hasattr(instances[0], "forget"))):
                instances = [policy.create_instance() for _ in tasks]
                _call_hook(instances, "forget")
            _call_hook(instances, "reset")
        outputs = _run_episodes(env, select_actions, tasks, seeds)
    return outputs


def run_neutral_batch(
    env: VectorEnv, neutral_action: NeutralAction, actions: ActionSpace, tasks: np.ndarray, seeds: np.ndarray
) -> tuple[TrialResults, EpisodeTraces]:
    """Run one episode of `tasks` and `seeds` in each environment of `env`, holding `neutral_action` of `actions`."""
    held: np.ndarray | None = None

    def select_actions(flat_observations: np.ndarray, indices: np.ndarray) -> np.ndarray:
        nonlocal held
        if held is None:
            initial = neutral_action.get_initial_action(actions, flat_observations)
            held = np.broadcast_to(initial, (len(indices), *initial.shape[1:]))
        return held[indices]

    return _run_episodes(env, select_actions, tasks, seeds)


def _call_hook(instances: list[PolicyFunction], name: str) -> None:
    for instance in instances:
        if hasattr(instance, name):
            getattr(instance, name)()


def _run_episodes(
    env: VectorEnv, select_actions: _BatchPolicy, tasks: np.ndarray, seeds: np.ndarray
) -> tuple[TrialResults, EpisodeTraces]:
    """An environment whose episode has ended repeats its last action, and its steps are ignored."""
    count = env.env_count
    traces = EpisodeTraces.allocate(env)
    diverged = np.zeros(count, bool)
    measures: dict[str, np.ndarray] = {}
    action = env.spaces.actions.get_zero_action(count)
    is_running = np.ones(count, bool)
    step_env = env.compile(VectorEnv.step)
    state = env.compile(VectorEnv.start)(env, tasks, seeds)
    for step in range(env.horizon):
        indices = np.flatnonzero(is_running)
        observation = np.asarray(state.observation)[indices, : env.spaces.observations.size]
        traces.observations[indices, step] = observation
        action = action.copy()
        action[indices] = select_actions(observation, indices)
        state, result = step_env(env, state, action)
        result = jax.tree.map(np.asarray, result)
        traces.actions[indices, step] = action.reshape(count, -1)[indices]
        traces.rewards[indices, step] = result.reward[indices]
        traces.lengths[indices] += 1
        is_done = result.terminated | result.truncated
        if (has_ended := is_done & is_running).any():
            traces.terminated[has_ended] = result.terminated[has_ended]
            diverged[has_ended] = result.diverged[has_ended]
            for name, values in result.metrics.items():
                if name != OBSERVATION_METRIC:
                    measures.setdefault(name, np.zeros(count))[has_ended] = values[has_ended]
            is_running &= ~is_done
            if not is_running.any():
                break
        if not env.is_jittable:  # A host simulator need not accept a step after the end of its episode.
            state = env.reset(state, is_done, tasks, seeds)
    rewards = np.nan_to_num(traces.rewards)
    return TrialResults(rewards.sum(axis=1, dtype=float), diverged, measures, rewards.min(axis=1, initial=0)), traces
