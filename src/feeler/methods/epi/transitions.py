"""The predictors' data: transitions of a behavior policy, collected online or replayed from snapshots (Vine)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.core.feature_layout import FeatureLayout
from feeler.methods.epi.config import EPIConfig
from feeler.methods.epi.sizes import TransitionLayout
from feeler.rollout.collector import UNLIMITED_STEPS, CollectorState, RolloutCollector
from feeler.rollout.transition import HostOrDeviceArray, Rollout, Transition
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import EnvState, VectorEnv
from feeler.utils.errors import InputError


class PredictorData(NamedTuple):
    """Transitions, with any leading axes.

    Attributes:
        inputs: The features in `TransitionCollector.input_layout`.
        change: The next observation minus the current one, at `predictor.targets`.
        weight: 0 where the simulation diverged, and 1 elsewhere.
    """

    inputs: HostOrDeviceArray
    change: HostOrDeviceArray
    weight: HostOrDeviceArray


class VineSnapshots(NamedTuple):
    """The simulator states and actions that Vine replays on every task, with the change in the preceding step."""

    snapshot: EnvState
    action: HostOrDeviceArray
    last_change: HostOrDeviceArray


@dataclass(frozen=True)
class TransitionCollector:
    """Collects `predictor.transitions` transitions for a task.

    Raises:
        InputError: If `predictor.targets` has an index outside the observation.
    """

    config: EPIConfig
    spaces: SimulatorSpaces
    layout: TransitionLayout

    def __post_init__(self) -> None:
        max_target = max(self.config.predictor.targets, default=0)
        size = self.spaces.observations.size
        if max_target >= size:
            raise InputError(
                f"predictor.targets has {max_target}, but the observation has size {size}. Use indices below {size}."
            )

    @property
    def input_layout(self) -> FeatureLayout:
        """The layout of `PredictorData.inputs`. `last_change` is empty unless `predictor.rates` is set."""
        size = self.spaces.observations.size
        return FeatureLayout.create(
            observation=size, action=self.spaces.actions.size, last_change=size if self.config.predictor.rates else 0
        )

    def create_template(self) -> PredictorData:
        """Return placeholder data with the shapes of one task's transitions."""
        count = self.config.predictor.transitions
        zeros = np.zeros((count, self.spaces.observations.size), np.float32)
        return self._build_data(zeros, zeros, self.spaces.actions.get_zero_action(count), zeros, np.zeros(count))

    def collect_online(
        self, collector: RolloutCollector, behavior: Controller, tasks: np.ndarray, rng: np.random.Generator
    ) -> PredictorData:
        """Run the behavior policy on each task.

        Args:
            collector: Has `layout.env_count` environments for each task.
            behavior: The behavior policy.
            tasks: One task in each row.
            rng: The source of all random draws.

        Returns:
            Shuffled transitions, with the leading axes (tasks, transitions).
        """
        env_tasks = np.repeat(tasks, self.layout.env_count, axis=0).astype(np.float32)
        collector = collector.replace_config(episodes=UNLIMITED_STEPS)
        state = collector.start_trials(behavior, env_tasks, sample_seeds(rng, len(env_tasks)))
        _, rollout = self._run_behavior(collector, behavior, state, env_tasks, self.layout.transitions_per_env, rng)
        steps = rollout.transitions
        last_change = np.concatenate([np.zeros_like(steps.features[:1]), _compute_carried_change(steps)[:-1]])
        by_step = self._build_data(
            steps.features, last_change, rollout.info.action, steps.next_features, steps.loss_mask
        )
        by_task = [part.swapaxes(0, 1).reshape(len(tasks), -1, *part.shape[2:]) for part in by_step]
        indices = self._sample_indices(rng)
        return PredictorData(*(part[:, indices] for part in by_task))

    def collect_snapshots(
        self, collector: RolloutCollector, behavior: Controller, rng: np.random.Generator
    ) -> VineSnapshots:
        """Run the behavior policy on uniformly sampled tasks.

        Args:
            collector: Has `layout.env_count` environments.
            behavior: The behavior policy.
            rng: The source of all random draws.

        Returns:
            Shuffled snapshots, taken every `layout.stride` steps.
        """
        env_count = self.layout.env_count

        def sample_tasks() -> np.ndarray:
            return collector.config.parameter_space.sample_tasks(rng, env_count).astype(np.float32)

        state = collector.start_trials(behavior, sample_tasks(), sample_seeds(rng, env_count))
        last_change = np.zeros((env_count, self.spaces.observations.size), np.float32)
        batches = []
        for _ in range(self.layout.transitions_per_env):
            snapshot = jax.tree.map(np.array, collector.env.take_snapshot(state.env_state))
            state, rollout = self._run_behavior(collector, behavior, state, sample_tasks(), self.layout.stride, rng)
            batches.append(VineSnapshots(snapshot, rollout.info.action[0], last_change))
            last_change = _compute_carried_change(rollout.transitions)[-1]
        indices = self._sample_indices(rng)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[indices], *batches)

    def replay_snapshots(self, vector_env: VectorEnv, snapshots: VineSnapshots, task: np.ndarray) -> PredictorData:
        """Take one step from each snapshot. The inputs are the same for all tasks, so they do not reveal the task.

        Args:
            vector_env: Has one environment for each snapshot.
            snapshots: The result of `collect_snapshots`.
            task: The parameters to simulate.

        Returns:
            One transition for each snapshot.
        """
        tasks = np.tile(task.astype(np.float32), (len(snapshots.action), 1))
        next_output, diverged = map(np.asarray, vector_env.compile(_step_from_snapshots)(vector_env, snapshots, tasks))
        output_layout = FeatureLayout.create(
            observation=self.spaces.observations.size, privileged=self.spaces.privileged_size
        )
        columns = output_layout.get_slice("observation")
        observation = snapshots.snapshot.observation[:, columns]
        return self._build_data(
            observation, snapshots.last_change, snapshots.action, next_output[:, columns], ~diverged
        )

    def _sample_indices(self, rng: np.random.Generator) -> np.ndarray:
        collected_count = self.layout.env_count * self.layout.transitions_per_env
        return rng.permutation(collected_count)[: self.config.predictor.transitions]

    def _run_behavior(
        self,
        collector: RolloutCollector,
        behavior: Controller,
        state: CollectorState,
        task_pool: np.ndarray,
        step_count: int,
        rng: np.random.Generator,
    ) -> tuple[CollectorState, Rollout]:
        """Collect a rollout as NumPy arrays, with a fraction `pretrain.random_actions` of random actions."""
        shape = step_count, len(task_pool)
        random_actions = self.spaces.actions.sample_actions(rng, *shape)
        randomness = collector.sample_randomness(rng, step_count)
        is_random = rng.random(shape) < self.config.pretrain.random_actions
        randomness = randomness._replace(overridden=is_random, override=random_actions)
        state, rollout = collector.collect_rollout(behavior, state, task_pool, randomness)
        return state, jax.tree.map(np.asarray, rollout)

    def _build_data(
        self,
        observation: HostOrDeviceArray,
        last_change: HostOrDeviceArray,
        action: HostOrDeviceArray,
        next_observation: HostOrDeviceArray,
        is_valid: HostOrDeviceArray,
    ) -> PredictorData:
        predictor = self.config.predictor
        inputs = self.input_layout.concatenate_parts(
            observation=observation,
            action=self.spaces.actions.encode(action),
            last_change=last_change if predictor.rates else last_change[..., :0],
        )
        change = (next_observation - observation)[..., list(predictor.targets) or slice(None)]
        return PredictorData(inputs, change, is_valid.astype(np.float32))


def _compute_carried_change(transitions: Transition) -> HostOrDeviceArray:
    """Return the `last_change` of the step after each of `transitions`. It is 0 at the start of an episode."""
    return (transitions.next_features - transitions.features) * ~transitions.done[..., None]


def _step_from_snapshots(
    vector_env: VectorEnv, snapshots: VineSnapshots, tasks: HostOrDeviceArray
) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    _, result = vector_env.step(vector_env.restore_snapshot(snapshots.snapshot, tasks), snapshots.action)
    return result.observation, result.diverged
