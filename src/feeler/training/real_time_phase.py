"""The policy phase for one environment that runs in real time, such as a machine."""

import gc
import math
import signal
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import equinox as eqx
import numpy as np
from jaxtyping import Array, PyTree

from feeler.agents.controller import Controller
from feeler.algorithms.base import Trajectory
from feeler.families.target_env import TargetBackend, TargetEnvironment
from feeler.networks.actor import clip_log_std, map_log_std
from feeler.networks.distributions import sample_noise
from feeler.rollout.collector import CollectorState, RolloutConfig
from feeler.rollout.packing import PackedTree
from feeler.training.exploration import Exploration
from feeler.training.phase import IterationResult
from feeler.training.policy_phase import PolicyPhase, PolicyPhaseState
from feeler.training.real_time_trial import create_trial_state, run_trial
from feeler.utils.errors import SimulationError

DRY_RUN_STEPS = 3
DRY_RUN_ITERATIONS = 3
"""The iterations after the first take the arrays that an update produces, and explore."""


@dataclass
class RealTimePhase(PolicyPhase):
    """Runs whole trials, and updates between them while the environment has the neutral action.

    An iteration has at least `learner.rollout_steps` steps, unless the budget ends. Nothing compiles after the first
    reset. The state's `auxiliary_state` is None before the first iteration, and then the fields of an `Exploration`.
    """

    defer_interrupts = False
    _is_prepared: bool = field(default=False, init=False)
    _pending_error: BaseException | None = field(default=None, init=False)
    """Raised by the next `run_iteration`, so that the steps of the failed one are counted and checkpointed first."""

    def get_max_iteration_steps(self, state: PolicyPhaseState) -> int:
        """Return the minimum number of steps, since an iteration is truncated where the budget ends."""
        return 1 if self._pending_error is None else 0

    def run_iteration(
        self, state: PolicyPhaseState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[PolicyPhaseState, IterationResult]:
        if self._pending_error is not None:
            raise self._pending_error
        if not self._is_prepared:
            self._prepare_process(state)
        environment = self._environment
        first_step = environment.step_count
        last_step = first_step + self.budget - spent_steps
        records: list[PackedTree] = []
        metrics: Mapping[str, Array] = {}
        try:
            state, metrics = self._run_iteration(environment, state, spent_steps, records, rng)
        except BaseException as error:
            status = _stop_after_error(environment, environment.step_count < last_step)
            if isinstance(error, SimulationError):
                error.args = (f"{error}\n{status} To continue, call feeler.resume(run, env=...).",)
            if environment.step_count == first_step or not isinstance(error, SimulationError | KeyboardInterrupt):
                raise
            self._pending_error = error
        return state, _summarize_records(records, environment.step_count - first_step, metrics)

    def _start_trials(self, controller: Controller, selector_state: PyTree, rng: np.random.Generator) -> CollectorState:
        """Return a placeholder with the layout of a saved state. No trial spans two iterations."""
        observation = np.zeros((1, controller.spec.observations.size), np.float32)
        env_state: PyTree = None
        return CollectorState(env_state, create_trial_state(controller, observation, 1))

    @property
    def _environment(self) -> TargetEnvironment:
        assert isinstance(self.family.backend, TargetBackend)
        return self.family.backend.environment

    @cached_property
    def _initial_controller(self) -> Controller:
        return self.build_controller(None, np.random.default_rng(0))

    @cached_property
    def _max_step_count(self) -> int:
        """The maximum number of steps in an iteration."""
        trial_steps = self._initial_controller.spec.probe_step_count + self.episodes * self.family.horizon
        # The first iteration only fits the critic, so a trial that could use the whole budget is truncated.
        limit = self.budget if trial_steps < self.budget else self.budget // 2
        return min(self.algorithm.learner.rollout_steps - 1 + trial_steps, limit)

    def _prepare_process(self, state: PolicyPhaseState) -> None:
        """Compile and import all that an iteration uses, by running it on a stub."""
        stub = self._environment.create_stub()
        rng = np.random.default_rng(0)
        for _ in range(DRY_RUN_ITERATIONS):
            state, _ = self._run_iteration(stub, state, self.budget - DRY_RUN_STEPS, [], rng)
        # A full garbage collection of JAX's objects takes longer than a control period.
        gc.freeze()
        self.resources.callback(gc.unfreeze)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self.resources.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        self._is_prepared = True

    def _run_iteration(
        self,
        environment: TargetEnvironment,
        state: PolicyPhaseState,
        spent_steps: int,
        records: list[PackedTree],
        rng: np.random.Generator,
    ) -> tuple[PolicyPhaseState, Mapping[str, Array]]:
        actions = state.controller.spec.actions
        max_steps = min(self._max_step_count, self.budget - spent_steps)
        exploration = Exploration(*(state.auxiliary_state or ()))
        is_adaptive = self.algorithm.learner.max_std is None
        is_baseline = is_adaptive and (state.auxiliary_state is None or self._is_critic_warmup(spent_steps))
        if is_baseline:
            noise = np.zeros((max_steps, actions.size), np.float32)
        elif is_adaptive:
            noise = exploration.sample_noise(actions, rng, max_steps)
            state = state._replace(controller=self._set_noise_scale(state.controller, exploration.scale))
        else:
            noise = sample_noise(actions, rng, max_steps)

        self._run_trials(environment, state.controller, noise, records)
        rollout = PackedTree.stack(records).unpack()
        if is_adaptive:
            update_exploration = exploration.update_baseline if is_baseline else exploration.update_scale
            state = state._replace(auxiliary_state=tuple(update_exploration(actions, rollout)))
        trajectory = Trajectory(rollout.transitions, noise[: len(records)].any(axis=1), self._max_step_count)
        return self._update_networks(state, trajectory, spent_steps, rng)

    def _run_trials(
        self, environment: TargetEnvironment, controller: Controller, noise: np.ndarray, records: list[PackedTree]
    ) -> None:
        """Append one iteration's steps to `records`, at most one for each row of `noise`, and stop `environment`."""
        config = RolloutConfig(
            self.parameter_space, self.episodes, critic_sees_policy_state=self.critic_sees_policy_state
        )
        while len(records) < min(self.algorithm.learner.rollout_steps, len(noise)):
            run_trial(environment, config, controller, noise[len(records) :], records)
        if not environment.is_idle():
            environment.stop()

    def _set_noise_scale(self, controller: Controller, scale: float) -> Controller:
        """Return `controller` with the initial controller's standard deviations, capped at `scale`."""
        capped = clip_log_std(self._initial_controller.policy.actor, maximum=math.log(scale))
        actor = map_log_std(lambda current, replacement: replacement, controller.policy.actor, capped)
        return eqx.tree_at(lambda tree: tree.policy.actor, controller, actor)

    def _update_networks(
        self, state: PolicyPhaseState, trajectory: Trajectory, spent_steps: int, rng: np.random.Generator
    ) -> tuple[PolicyPhaseState, Mapping[str, Array]]:
        progress = spent_steps / self.budget
        has_actor_samples = (trajectory.is_explored & trajectory.transitions.loss_mask[:, 0]).any()
        updates_actor = has_actor_samples and not self._is_critic_warmup(spent_steps)
        scale = state.learning_rate_scale if updates_actor else 0
        updated = self.algorithm.update_from_trajectory(
            state.controller.policy, state.algorithm_state, trajectory, progress, scale, rng
        )
        if updates_actor:
            state = self._adapt_learning_rate(state, updated.metrics, progress)
        controller = eqx.tree_at(lambda tree: tree.policy, state.controller, updated.policy)
        return state._replace(controller=controller, algorithm_state=updated.state), updated.metrics


def _stop_after_error(environment: TargetEnvironment, has_budget: bool) -> str:
    """Send the neutral action, and return a message on the result. The last step of the budget is neutral already."""
    try:
        if has_budget and environment.stop():
            return "The neutral action was sent."
    except SimulationError as stop_error:
        return f"The neutral action also failed, so the machine may still hold its last action: {stop_error}."
    return "The environment was not stepped again."


def _summarize_records(records: list[PackedTree], step_count: int, metrics: Mapping[str, Array]) -> IterationResult:
    returns = np.zeros(0)
    probe_steps = 0
    if records:
        step_info = PackedTree.stack(records).unpack().info
        returns = step_info.episode_return[step_info.completed].astype(float)
        probe_steps = int(step_info.probing.sum())
    steps = {"task": step_count - probe_steps} | ({"probing": probe_steps} if probe_steps else {})
    return IterationResult(
        steps, metrics, np.zeros((len(returns), 0)), returns, np.zeros((0, 0)), completed_episode_count=len(returns)
    )
