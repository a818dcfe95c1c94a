"""The phase that every method has: reinforcement learning of the policy that does the task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from feeler.agents.controller import Controller, ControllerState
from feeler.algorithms.base import Algorithm
from feeler.core.parameter_space import ParameterSpace
from feeler.families.family import Family
from feeler.rollout.collector import CollectorState, RolloutCollector, RolloutConfig
from feeler.rollout.transition import Rollout, RolloutRandomness, StepInfo
from feeler.selectors.base import Selector, get_selector_diagnostics
from feeler.simulators.rng import sample_seeds
from feeler.training.auxiliary import AuxiliaryTrainer
from feeler.training.phase import IterationResult, Phase
from feeler.utils.jit import jit_static
from feeler.utils.threads import run_concurrently

HOST_RESET_GROUPS = 8
MAX_LEARNING_RATE_GROWTH = 1.5

type ControllerBuilder = Callable[[Controller | None, np.random.Generator], Controller]
"""Creates the controller that a phase starts with, given the result of the previous phase."""


class FineTuneSchedule(NamedTuple):
    """The schedule for a trained policy, which a new critic or a full step would degrade.

    Attributes:
        warmup_fraction: The fraction of the phase in which only the critic learns.
        initial_learning_rate_scale: The first factor on the actor's step.
        target_kl: The KL divergence of an update toward which that factor adapts. It anneals to 0.
    """

    warmup_fraction: float
    initial_learning_rate_scale: float
    target_kl: float


class PolicyPhaseState(NamedTuple):
    """The state of a `PolicyPhase`. `learning_rate_scale` is the factor on the actor's step."""

    controller: Controller
    algorithm_state: PyTree
    collector_state: CollectorState
    selector_state: PyTree
    learning_rate_scale: float
    auxiliary_state: PyTree = None


@dataclass
class PolicyPhase(Phase):
    """Selects tasks, collects rollouts and logs episodes. `algorithm` does the learning.

    Attributes:
        family: The simulator.
        algorithm: Updates the policy, and sets the size of a rollout.
        selector: Chooses the tasks within `parameter_space`.
        build_controller: Creates the initial controller.
        episodes: The number of episodes in a trial.
        fine_tune_schedule: Set if the initial policy is trained already.
        critic_sees_policy_state: Whether the critic's input includes the policy state.
        finalize_controller: Converts the controller in training to one that can be saved.
        auxiliary_trainer: Trains other models on the same rollouts.
    """

    name: str
    budget: int
    family: Family
    parameter_space: ParameterSpace
    algorithm: Algorithm
    selector: Selector
    build_controller: ControllerBuilder
    episodes: int = 1
    fine_tune_schedule: FineTuneSchedule | None = None
    critic_sees_policy_state: bool = False
    finalize_controller: Callable[[Controller], Controller] | None = None
    auxiliary_trainer: AuxiliaryTrainer | None = None

    @cached_property
    def collector(self) -> RolloutCollector:
        """The rollout collector. Its environments are open until the phase ends."""
        env_count = self.algorithm.learner.envs
        vector_env = self.resources.enter_context(self.family.open_vector_env(self.parameter_space, env_count))
        options = self.auxiliary_trainer.rollout_options if self.auxiliary_trainer else {}
        config = RolloutConfig(
            self.parameter_space, self.episodes, critic_sees_policy_state=self.critic_sees_policy_state, **options
        )
        return RolloutCollector(vector_env, config)

    @property
    def task_pool_size(self) -> int:
        """Enough tasks for a new one in every trial of a rollout, even if episodes end well before the horizon."""
        learner = self.algorithm.learner
        return learner.envs * min(learner.rollout_steps, 8 + 2 * learner.rollout_steps // self.family.horizon)

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> PolicyPhaseState:
        controller = self.algorithm.clip_action_std(self.build_controller(previous, rng))
        auxiliary_state = None
        if self.auxiliary_trainer:
            controller, auxiliary_state = self.auxiliary_trainer.init_state(controller, rng)
        task_size = len(self.parameter_space.varying_indices)
        critic_observation_size = task_size + self.family.spaces.privileged_size
        policy_state = controller.get_policy_state(controller.init_state(1)) if self.critic_sees_policy_state else None
        if policy_state is not None:
            critic_observation_size += policy_state.shape[1]
        algorithm_state = self.algorithm.init_state(controller.policy, critic_observation_size, rng)
        selector_state = self.selector.start(task_size, rng)
        collector_state = self._start_trials(controller, selector_state, rng)
        scale = 1.0
        if self.fine_tune_schedule and not self.algorithm.limits_kl:
            scale = self.fine_tune_schedule.initial_learning_rate_scale
        return PolicyPhaseState(controller, algorithm_state, collector_state, selector_state, scale, auxiliary_state)

    def _start_trials(self, controller: Controller, selector_state: PyTree, rng: np.random.Generator) -> CollectorState:
        """Start trials that are truncated at different steps, so that a batch covers all parts of an episode."""
        env_count = self.algorithm.learner.envs
        trial_steps = self.episodes * self.family.horizon + controller.spec.probe_step_count
        truncation_steps = rng.integers(1, trial_steps + 1, env_count, dtype=np.int32)
        if not self.family.backend.is_jittable:
            # A host simulator's cost is per reset call, so environments reset in groups. Step 0 is never reached.
            groups = np.arange(env_count, dtype=np.int32) % HOST_RESET_GROUPS
            truncation_steps = groups * trial_steps // HOST_RESET_GROUPS
        tasks = self._select_tasks(selector_state, env_count, rng)
        return self.collector.start_trials(controller, tasks, sample_seeds(rng, env_count), truncation_steps)

    def to_checkpoint(self, state: PolicyPhaseState) -> PolicyPhaseState:
        snapshot: PyTree = None
        if self.family.backend.supports_snapshots:
            snapshot = self.collector.env.take_snapshot(state.collector_state.env_state)
        return state._replace(collector_state=state.collector_state._replace(env_state=snapshot))

    def from_checkpoint(self, saved: PolicyPhaseState, rng: np.random.Generator) -> PolicyPhaseState:
        """A simulator without snapshots starts new trials."""
        snapshot = saved.collector_state.env_state
        if snapshot is None:
            return saved._replace(collector_state=self._start_trials(saved.controller, saved.selector_state, rng))
        env_state = self.collector.env.restore_snapshot(snapshot, snapshot.tasks)
        return saved._replace(collector_state=saved.collector_state._replace(env_state=env_state))

    def get_max_iteration_steps(self, state: PolicyPhaseState) -> int:
        return self.algorithm.learner.envs * self.algorithm.learner.rollout_steps

    def run_iteration(
        self, state: PolicyPhaseState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[PolicyPhaseState, IterationResult]:
        learner = self.algorithm.learner
        progress = spent_steps / self.budget
        inputs = self._sample_rollout_inputs(state, progress, rng)
        # The compiled program takes arrays only, and the selector's state may be anything.
        array_state = _ArrayState(state.controller, state.algorithm_state, state.collector_state, state.auxiliary_state)
        collect = self.collector.env.compile(_collect_batch)
        actor = state.controller.policy.actor
        collected, minibatches = run_concurrently(
            lambda: collect(_Components(self.collector, self.algorithm, self.auxiliary_trainer), array_state, inputs),
            lambda: jax.device_put(self.algorithm.sample_minibatches(actor, learner.rollout_steps, learner.envs, rng)),
        )
        state = state._replace(**collected.state._asdict())
        metrics = collected.metrics
        if collected.batch is not None:
            is_warmup = self._is_critic_warmup(spent_steps)
            updated = self.algorithm.update(collected.batch, minibatches, 0 if is_warmup else state.learning_rate_scale)
            metrics = metrics | updated.metrics
            controller = eqx.tree_at(lambda tree: tree.policy, state.controller, updated.policy)
            state = state._replace(controller=controller, algorithm_state=updated.state)
            if not is_warmup:
                state = self._adapt_learning_rate(state, metrics, progress)
        result = _summarize_rollout(jax.tree.map(np.asarray, collected.info), metrics)
        result = result._replace(records=collected.records)
        points = self.parameter_space.to_unit_cube(result.tasks)
        return state._replace(selector_state=self.selector.update(state.selector_state, points, result.returns)), result

    def _sample_rollout_inputs(
        self, state: PolicyPhaseState, progress: float, rng: np.random.Generator
    ) -> _RolloutInputs:
        task_pool = self._select_tasks(state.selector_state, self.task_pool_size, rng)
        randomness = self.collector.sample_randomness(rng, self.algorithm.learner.rollout_steps)
        auxiliary_randomness = None
        if self.auxiliary_trainer:
            task_pool, randomness, auxiliary_randomness = self.auxiliary_trainer.prepare_rollout(
                task_pool, randomness, rng
            )
        return _RolloutInputs(task_pool, randomness, auxiliary_randomness, np.float32(progress))

    def _is_critic_warmup(self, spent_steps: int) -> bool:
        if self.fine_tune_schedule is None:
            return False
        # The first rollout only sets the normalizers, so even a short phase gives the critic a second one.
        two_rollouts = 2 * self.algorithm.learner.envs * self.algorithm.learner.rollout_steps
        warmup_steps = self.fine_tune_schedule.warmup_fraction * self.budget
        return spent_steps < max(warmup_steps, min(two_rollouts, self.budget / 4))

    def _adapt_learning_rate(
        self, state: PolicyPhaseState, metrics: Mapping[str, Array], progress: float
    ) -> PolicyPhaseState:
        if self.fine_tune_schedule is None or self.algorithm.limits_kl:
            return state
        target_kl = self.fine_tune_schedule.target_kl * (1 - progress)
        measured_kl = max(float(metrics["kl"]), 1e-12)
        factor = float(np.clip((target_kl / measured_kl) ** 0.5, 0.5, MAX_LEARNING_RATE_GROWTH))
        return state._replace(learning_rate_scale=min(1.0, state.learning_rate_scale * factor))

    def get_selector_diagnostics(self, state: PolicyPhaseState) -> Mapping[str, object] | None:
        return get_selector_diagnostics(self.selector, state.selector_state)

    def get_controller(self, state: PolicyPhaseState) -> Controller:
        controller = state.controller
        if self.auxiliary_trainer:
            controller = self.auxiliary_trainer.finalize_controller(controller, state.auxiliary_state)
        return self.finalize_controller(controller) if self.finalize_controller else controller

    def _select_tasks(self, selector_state: PyTree, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return exactly `count` tasks, so that a new pool never recompiles."""
        tasks = self.parameter_space.from_unit_cube(self.selector.select(selector_state, count, rng))
        return tasks[np.arange(count) % len(tasks)].astype(np.float32)


def _summarize_rollout(info: StepInfo, metrics: Mapping[str, Array]) -> IterationResult:
    is_scored = info.completed & ~info.diverged
    returns = info.episode_return[is_scored].astype(float)
    probe_steps = int(info.probing.sum())
    steps = {"task": info.probing.size - probe_steps} | ({"probing": probe_steps} if probe_steps else {})
    measures = {name: values[is_scored].mean() for name, values in info.metrics.items() if len(returns)}
    tasks = info.task[is_scored].astype(float)
    return IterationResult(steps, metrics, tasks, returns, info.task[info.diverged], len(returns), measures)


class _Components(NamedTuple):
    collector: RolloutCollector
    algorithm: Algorithm
    auxiliary_trainer: AuxiliaryTrainer | None


class _ArrayState(NamedTuple):
    controller: Controller
    algorithm_state: PyTree
    collector_state: CollectorState
    auxiliary_state: PyTree


class _RolloutInputs(NamedTuple):
    task_pool: np.ndarray
    randomness: RolloutRandomness
    auxiliary_randomness: PyTree
    progress: np.float32


class _CollectedBatch(NamedTuple):
    state: _ArrayState
    batch: PyTree
    metrics: dict[str, Array]
    info: StepInfo
    records: PyTree


def _collect_batch(components: _Components, state: _ArrayState, inputs: _RolloutInputs) -> _CollectedBatch:
    """Collect a rollout and process it. On a jittable simulator this is one compiled program."""
    collector = components.collector
    collector_state, rollout = collector.collect_rollout(
        state.controller, state.collector_state, inputs.task_pool, inputs.randomness
    )
    initial_state = state.collector_state.trials.controller_state if components.auxiliary_trainer else None
    # The collector is not a static argument here, since a host simulator's would recompile the program for each run.
    constants = components.algorithm, components.auxiliary_trainer, bool(collector.config.trained_stages)
    controller, auxiliary_state, batch, metrics, records = _process_rollout(
        constants,
        state._replace(collector_state=None),  # type: ignore[arg-type]
        initial_state,
        rollout,
        inputs.auxiliary_randomness,
        inputs.progress,
    )
    state = state._replace(controller=controller, collector_state=collector_state, auxiliary_state=auxiliary_state)
    return _CollectedBatch(state, batch, metrics, rollout.info, records)


@jit_static
def _process_rollout(
    constants: tuple[Algorithm, AuxiliaryTrainer | None, bool],
    state: _ArrayState,
    initial_state: ControllerState,
    rollout: Rollout,
    auxiliary_randomness: PyTree,
    progress: Array,
) -> tuple[Controller, PyTree, PyTree, dict[str, Array], PyTree]:
    algorithm, auxiliary_trainer, trains_policy = constants
    controller = state.controller
    auxiliary_state = state.auxiliary_state
    transitions = rollout.transitions
    metrics: dict[str, Array] = {}
    records = None
    if auxiliary_trainer is not None:
        controller, auxiliary_state, transitions, metrics, records = auxiliary_trainer.update_models(
            controller, auxiliary_state, auxiliary_randomness, initial_state, rollout, progress
        )
    batch = None
    if trains_policy:
        batch = algorithm.prepare_batch(controller.policy, state.algorithm_state, transitions, progress)
    return controller, auxiliary_state, batch, metrics, records
