"""The probe phase. EPI and AL-EPI differ only in its selector, its batch sizes and its source of transitions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from feeler.agents.controller import Controller
from feeler.agents.probing_controller import Trajectory
from feeler.algorithms.base import Algorithm
from feeler.families.family import Family
from feeler.methods.epi.buffer import TaskBuffer
from feeler.methods.epi.config import EPIConfig
from feeler.methods.epi.controller import EPIController
from feeler.methods.epi.predictors import Predictors, create_predictors, update_predictors
from feeler.methods.epi.reward import REWARD_PART_COUNT, ProbeRewards, compute_probe_rewards
from feeler.methods.epi.sizes import compute_transition_layout
from feeler.methods.epi.transitions import TransitionCollector, VineSnapshots
from feeler.networks.actor import Policy
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.collector import UNLIMITED_STEPS, RolloutCollector, RolloutConfig
from feeler.rollout.transition import Rollout, Transition
from feeler.selectors.base import Selector, get_selector_diagnostics
from feeler.simulators.rng import sample_seeds
from feeler.training.phase import IterationResult, Phase
from feeler.training.policy_phase import ControllerBuilder

UPDATES_PER_CALL = 16
"""The number of minibatches in each call of `update_predictors`. It is fixed, so that the call compiles once."""


class ProbePhaseState(NamedTuple):
    """The state of a `ProbePhase`.

    Attributes:
        behavior_controller: Collects the predictors' transitions, which never come from the probe.
        algorithm_state: None for a random probe.
        vine_snapshots: None until the first iteration, or if transitions are collected online.
        points: The next iteration's tasks, in the unit cube.
        shared_seeds: The initial states on which every task is scored, so that the selector compares only the tasks.
    """

    controller: EPIController
    behavior_controller: Controller
    algorithm_state: PyTree
    predictors: Predictors
    reward_normalizer: RunningNormalizer
    buffer: TaskBuffer
    vine_snapshots: VineSnapshots | None
    selector_state: PyTree
    points: np.ndarray
    shared_seeds: np.ndarray


@dataclass
class ProbePhase(Phase):
    """Trains the probe policy, the encoder and the predictors together.

    Attributes:
        family: The simulator.
        config: EPI's settings.
        algorithm: Updates the probe policy.
        selector: Chooses the tasks.
        build_controller: Creates the initial `EPIController`.
        build_behavior_controller: Creates an untrained behavior policy, if no phase precedes this one.
    """

    budget: int
    family: Family
    config: EPIConfig
    algorithm: Algorithm
    selector: Selector
    build_controller: ControllerBuilder
    build_behavior_controller: ControllerBuilder
    name: str = "probe"
    transition_collector: TransitionCollector = field(init=False)
    _collectors: dict[int, RolloutCollector] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.parameter_space = self.family.parameter_space
        layout = compute_transition_layout(self.config, self.family.horizon)
        self.transition_collector = TransitionCollector(self.config, self.family.spaces, layout)

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> ProbePhaseState:
        config = self.config
        task_size = len(self.parameter_space.varying_indices)
        controller = self.algorithm.clip_action_std(self.build_controller(None, rng))
        assert isinstance(controller, EPIController)
        algorithm_state = None
        if isinstance(controller.probe, Policy):
            critic_observation_size = task_size + self.family.spaces.privileged_size
            algorithm_state = self.algorithm.init_state(controller.probe, critic_observation_size, rng)
        selector_state = self.selector.start(task_size, rng)
        behavior_controller = previous or self.build_behavior_controller(None, rng)
        transitions = self.transition_collector.create_template()
        predictors = create_predictors(
            controller.encoder, transitions.inputs.shape[1], transitions.change.shape[1], config.predictor.hidden, rng
        )
        trajectories = controller.init_state(config.probe.trials).trajectory
        return ProbePhaseState(
            controller=controller,
            behavior_controller=behavior_controller,
            algorithm_state=algorithm_state,
            predictors=predictors,
            reward_normalizer=RunningNormalizer.create(REWARD_PART_COUNT),
            buffer=TaskBuffer.create(config.buffer_row_count, task_size, trajectories, transitions),
            vine_snapshots=None,
            selector_state=selector_state,
            points=self._select_points(selector_state, rng),
            shared_seeds=sample_seeds(rng, max(1, config.probe.trials // 4)),
        )

    def get_max_iteration_steps(self, state: ProbePhaseState) -> int:
        return sum(self._count_steps(state).values())

    def run_iteration(
        self, state: ProbePhaseState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[ProbePhaseState, IterationResult]:
        steps = self._count_steps(state)
        tasks = self.parameter_space.from_unit_cube(state.points)
        new_task_indices = _find_new_tasks(state)
        rows = state.buffer.allocate_rows(state.points, self.config.encoder.bins)
        if self.config.uses_vine:
            state = self._replay_transitions(state, {rows[index]: tasks[index] for index in new_task_indices}, rng)
        else:
            self._collect_online_transitions(state, tasks, rows, rng)
        trajectories, rollout = self._run_probes(state, tasks, rng)
        state.buffer.store_trajectories(rows, trajectories)

        # The probes are rewarded before the encoder has trained on them, as those of a new system would be.
        rewards = self._compute_rewards(state, rows, trajectories, rollout.transitions)
        progress = spent_steps / self.budget
        state, probe_metrics = self._update_probe(state, rewards.transitions, progress, rng)
        next_progress = (spent_steps + sum(steps.values())) / self.budget
        state, separation_loss = self._update_predictors(state, progress, next_progress, rng)
        metrics = rewards.metrics | probe_metrics | {"separation": separation_loss}

        diverged = np.asarray(rollout.info.diverged).any(axis=0).reshape(len(tasks), -1)
        trial_returns = np.asarray(rewards.transitions.reward).sum(axis=0).reshape(len(tasks), -1)
        shared_count = len(state.shared_seeds)
        is_scored = ~diverged[:, :shared_count].any(axis=1)
        returns = trial_returns[is_scored, :shared_count].mean(axis=1)
        # The first iteration's returns are excluded, since the predictors' normalizers were still empty.
        reported = slice(None) if spent_steps else slice(0)
        state = self._update_selector(state, state.points[is_scored][reported], returns[reported], rng)
        diverged_tasks = tasks[np.nonzero(diverged)[0]]
        result = IterationResult(steps, metrics, tasks[is_scored], returns, diverged_tasks, int((~diverged).sum()))
        return state._replace(reward_normalizer=rewards.normalizer), result

    def get_selector_diagnostics(self, state: ProbePhaseState) -> Mapping[str, object] | None:
        return get_selector_diagnostics(self.selector, state.selector_state)

    def get_controller(self, state: ProbePhaseState) -> Controller:
        return state.controller

    def _get_collector(self, env_count: int) -> RolloutCollector:
        """Return the collector with `env_count` environments. They are open from its first use until the phase ends."""
        if env_count not in self._collectors:
            vector_env = self.resources.enter_context(self.family.open_vector_env(self.parameter_space, env_count))
            self._collectors[env_count] = RolloutCollector(vector_env, RolloutConfig(self.parameter_space))
        return self._collectors[env_count]

    def _select_points(self, selector_state: PyTree, rng: np.random.Generator) -> np.ndarray:
        count = self.config.probe.tasks
        points = self.selector.select(selector_state, count, rng)
        return points[np.arange(count) % len(points)]

    def _update_selector(
        self, state: ProbePhaseState, points: np.ndarray, returns: np.ndarray, rng: np.random.Generator
    ) -> ProbePhaseState:
        selector_state = self.selector.update(state.selector_state, points, returns.astype(float))
        return state._replace(selector_state=selector_state, points=self._select_points(selector_state, rng))

    def _count_steps(self, state: ProbePhaseState) -> dict[str, int]:
        """Return the next iteration's simulator steps, by the ledger's category."""
        probe = self.config.probe
        probing_steps = probe.tasks * probe.trials * probe.length
        collection_steps = self.transition_collector.layout.step_count
        if not self.config.uses_vine:
            return {"probing": probing_steps, "transitions": probe.tasks * collection_steps}
        return {
            "probing": probing_steps,
            "anchors": collection_steps if state.vine_snapshots is None else 0,
            "vine": len(_find_new_tasks(state)) * self.config.predictor.transitions,
        }

    def _collect_online_transitions(
        self, state: ProbePhaseState, tasks: np.ndarray, rows: list[int], rng: np.random.Generator
    ) -> None:
        collector = self._get_collector(len(tasks) * self.transition_collector.layout.env_count)
        transitions = self.transition_collector.collect_online(collector, state.behavior_controller, tasks, rng)
        state.buffer.store_transitions(rows, transitions)

    def _replay_transitions(
        self, state: ProbePhaseState, tasks_by_row: Mapping[int, np.ndarray], rng: np.random.Generator
    ) -> ProbePhaseState:
        snapshots = state.vine_snapshots
        if snapshots is None:
            collector = self._get_collector(self.transition_collector.layout.env_count)
            snapshots = self.transition_collector.collect_snapshots(collector, state.behavior_controller, rng)
        for row, task in tasks_by_row.items():
            vector_env = self._get_collector(len(snapshots.action)).env
            state.buffer.store_transitions(row, self.transition_collector.replay_snapshots(vector_env, snapshots, task))
        return state._replace(vine_snapshots=snapshots)

    def _run_probes(
        self, state: ProbePhaseState, tasks: np.ndarray, rng: np.random.Generator
    ) -> tuple[Trajectory, Rollout]:
        probe = self.config.probe
        env_tasks = np.repeat(tasks, probe.trials, axis=0).astype(np.float32)
        seeds = sample_seeds(rng, len(tasks), probe.trials)
        seeds[:, : len(state.shared_seeds)] = state.shared_seeds
        collector = self._get_collector(len(env_tasks)).replace_config(
            episodes=UNLIMITED_STEPS, trained_stages=("probe",), get_features=EPIController.get_probe_features
        )
        collector_state = collector.start_trials(state.controller, env_tasks, seeds.ravel())
        randomness = collector.sample_randomness(rng, probe.length)
        collector_state, rollout = collector.collect_rollout(state.controller, collector_state, env_tasks, randomness)
        return jax.tree.map(np.asarray, collector_state.trials.controller_state.trajectory), rollout

    def _compute_rewards(
        self, state: ProbePhaseState, rows: list[int], trajectories: Trajectory, transitions: Transition
    ) -> ProbeRewards:
        # A termination at the horizon is the normal end of an episode, so it does not forfeit the gain.
        is_before_horizon = np.arange(1, self.config.probe.length + 1)[:, None] < self.family.horizon
        return compute_probe_rewards(
            self.config.probe.task_weight,
            state.predictors,
            state.controller.encoder,
            state.reward_normalizer,
            trajectories,
            state.buffer.get_held_out(rows),
            transitions._replace(terminated=np.asarray(transitions.terminated) & is_before_horizon),
        )

    def _update_probe(
        self, state: ProbePhaseState, transitions: Transition, progress: float, rng: np.random.Generator
    ) -> tuple[ProbePhaseState, dict[str, Array]]:
        probe = state.controller.probe
        if not isinstance(probe, Policy):
            return state, {}
        step_count, env_count = transitions.reward.shape
        minibatches = self.algorithm.sample_minibatches(probe.actor, step_count, env_count, rng)
        batch = self.algorithm.prepare_batch(probe, state.algorithm_state, transitions, np.float32(progress))
        updated = self.algorithm.update(batch, minibatches)
        controller = replace(state.controller, probe=updated.policy)
        return state._replace(controller=controller, algorithm_state=updated.state), updated.metrics

    def _update_predictors(
        self, state: ProbePhaseState, progress: float, next_progress: float, rng: np.random.Generator
    ) -> tuple[ProbePhaseState, Array | float]:
        """Run the gradient steps due between `progress` and `next_progress`. Also returns the separation loss."""
        config = self.config.predictor
        predictors = state.predictors
        encoder = state.controller.encoder
        first_update = int(progress * config.updates)
        end_update = int(next_progress * config.updates)
        separation_loss: Array | float = np.nan
        # Before any step is due, a call with 0 steps still initializes the normalizers.
        for update_index in range(first_update, max(end_update, 1), UPDATES_PER_CALL):
            predictors, encoder, separation_loss = update_predictors(
                predictors,
                encoder,
                state.buffer.sample_minibatches(UPDATES_PER_CALL, rng),
                step_count=min(UPDATES_PER_CALL, end_update - update_index),
                learning_rate=config.learning_rate * (1 - update_index / config.updates),
                separation_weight=self.config.encoder.separation,
            )
        controller = replace(state.controller, encoder=encoder)
        return state._replace(controller=controller, predictors=predictors), separation_loss


def _find_new_tasks(state: ProbePhaseState) -> list[int]:
    """Return the index of the first occurrence of each of `state.points` that is not in the buffer."""
    first_indices: dict[bytes, int] = {}
    for index, point in enumerate(state.points):
        first_indices.setdefault(point.tobytes(), index)
    return [index for index in first_indices.values() if state.buffer.find_row(state.points[index]) is None]
