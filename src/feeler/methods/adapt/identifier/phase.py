"""The end of `adapt`'s phase: experiments with the trained policy and other motions, which train the identifier."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.families.family import Family
from feeler.methods.adapt.controller import AdaptController
from feeler.methods.adapt.identifier.experiments import Experiments, ExperimentSizes, run_experiments
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.policy_steps import join_rollouts
from feeler.methods.adapt.identifier.training import train_identifier
from feeler.methods.adapt.spec import AdaptSpec
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult, Phase
from feeler.training.policy_phase import PolicyPhase, PolicyPhaseState
from feeler.utils.errors import SimulationError
from feeler.utils.user_code import UserExitError

STEP_CATEGORY = "identification"


class IdentificationState(NamedTuple):
    """The state of an `IdentificationPhase`.

    Attributes:
        policy: The state of the policy's training, which an extension of the run continues.
        policy_steps: The steps spent on that.
        rollouts: The policy's last rollouts, if the experiments alone are too few.
        batches: The experiments so far. Both are dropped once the identifier is trained.
        identifier: The identifier, which has initial weights until `is_trained`, and after a failure.
        is_trained: Whether the experiments are complete, or have failed.
    """

    policy: PolicyPhaseState
    policy_steps: int
    rollouts: list[Experiments]
    batches: list[Experiments]
    identifier: Identifier
    is_trained: bool


@dataclass
class IdentificationPhase(Phase):
    """Runs `policy_phase` to the end of its budget, and then trains the identifier.

    Both are one phase of the run, so that a longer budget continues the policy. The identifier does not depend on the
    policy, and is kept then.

    Attributes:
        policy_phase: Trains an `AdaptController`.
        family: The simulator, with its full horizon.
        spec: The spec of the final agent.
        sizes: The size of the experiments.
        target_steps: The policy's last rollouts are added to the experiments, up to this total.
    """

    policy_phase: PolicyPhase
    family: Family
    spec: AdaptSpec
    sizes: ExperimentSizes
    target_steps: int

    def __post_init__(self) -> None:
        self.name = self.policy_phase.name
        self.budget = self.policy_phase.budget + self.sizes.total_steps
        self.parameter_space = self.policy_phase.parameter_space
        self.resources = self.policy_phase.resources

    @cached_property
    def _env(self) -> VectorEnv:
        return self.resources.enter_context(self.family.open_vector_env(self.parameter_space, self.sizes.env_count))

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> IdentificationState:
        policy_state = self.policy_phase.init_state(previous, rng)
        return IdentificationState(policy_state, 0, [], [], Identifier.create(self.spec, rng), is_trained=False)

    def _is_experiment_next(self, state: IdentificationState) -> bool:
        next_steps = self.policy_phase.get_max_iteration_steps(state.policy)
        return not state.is_trained and state.policy_steps + next_steps > self.policy_phase.budget

    def get_max_iteration_steps(self, state: IdentificationState) -> int:
        if self._is_experiment_next(state):
            return self.sizes.batch_steps
        return self.policy_phase.get_max_iteration_steps(state.policy)

    def run_iteration(
        self, state: IdentificationState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[IdentificationState, IterationResult]:
        if not self._is_experiment_next(state):
            policy_state, result = self.policy_phase.run_iteration(state.policy, state.policy_steps, rng)
            policy_steps = state.policy_steps + sum(result.steps.values())
            is_needed = self.budget - policy_steps < self.target_steps and not state.is_trained
            if result.records is not None and is_needed:
                state = state._replace(rollouts=[*state.rollouts, jax.device_get(result.records)])
            return state._replace(policy=policy_state, policy_steps=policy_steps), result
        batch_count = 1
        metrics: dict[str, float] = {}
        try:
            batch = run_experiments(self._env, state.policy.controller, self.family, self.sizes.step_count, rng)
            batches = [*state.batches, batch]
            if len(batches) < self.sizes.batch_count:
                state = state._replace(batches=batches)
            else:
                identifier, metrics = self._train_identifier(batches, state.rollouts, rng)
                state = state._replace(rollouts=[], batches=[], identifier=identifier, is_trained=True)
        except UserExitError:
            raise
        except (SimulationError, np.linalg.LinAlgError, MemoryError) as error:
            # A resumed run would repeat the same experiments, and so could never save its policy.
            warnings.warn(
                "The identifier could not be trained, so the agent's estimates hold only on its own motion. "
                f"The policy is not affected. The cause: {error!r}",
                RuntimeWarning,
                stacklevel=1,
            )
            batch_count = self.sizes.batch_count - len(state.batches)  # the policy must not get their budget
            state = state._replace(rollouts=[], batches=[], is_trained=True)
        # Random motions may make a simulator diverge where the policy does not. That is no reason to stop the run.
        no_tasks = np.empty((0, len(self.parameter_space)))
        steps = {STEP_CATEGORY: batch_count * self.sizes.batch_steps}
        return state, IterationResult(steps, metrics, no_tasks, np.empty(0), no_tasks, 0)

    def _train_identifier(
        self, batches: list[Experiments], rollouts: list[Experiments], rng: np.random.Generator
    ) -> tuple[Identifier, dict[str, float]]:
        reused = []
        if rollouts:
            max_column_count = self.target_steps // self.sizes.step_count  # one rollout can exceed the memory limit
            columns = join_rollouts(rollouts, self.sizes.step_count)
            reused.append(jax.tree.map(lambda array: array[:, :max_column_count], columns))
        experiments = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *batches, *reused)
        return train_identifier(self.spec, experiments, self.sizes.batch_count * self.sizes.env_count, rng)

    def get_controller(self, state: IdentificationState) -> Controller:
        controller = self.policy_phase.get_controller(state.policy)
        assert isinstance(controller, AdaptController)
        if not state.identifier.is_fitted:
            return controller
        return replace(controller, spec=self.spec, ood_detector=None, identifier=state.identifier)

    def get_selector_diagnostics(self, state: IdentificationState) -> Mapping[str, object] | None:
        return self.policy_phase.get_selector_diagnostics(state.policy)

    def to_checkpoint(self, state: IdentificationState) -> IdentificationState:
        return state._replace(policy=self.policy_phase.to_checkpoint(state.policy))

    def from_checkpoint(self, saved: IdentificationState, rng: np.random.Generator) -> IdentificationState:
        return saved._replace(
            policy=self.policy_phase.from_checkpoint(saved.policy, rng),
            rollouts=[Experiments(*rollout) for rollout in saved.rollouts],
            batches=[Experiments(*batch) for batch in saved.batches],
        )
