"""The interface of a reinforcement learning algorithm."""

import abc
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, PyTree

from feeler.algorithms.config import LearnerConfig
from feeler.core.config_group import ConfigGroup
from feeler.core.settings import Settings
from feeler.networks.actor import AbstractActor, Policy, clip_log_std
from feeler.rollout.transition import Transition
from feeler.utils.errors import InputError

TARGET_ITERATION_COUNT = 32
"""Default batch sizes shrink until a phase has this many iterations."""
MIN_ITERATION_COUNT = 2


class UpdateResult(NamedTuple):
    """The policy and the algorithm's state after an update, and scalars for the metrics log."""

    policy: Policy
    state: PyTree
    metrics: dict[str, Array]


class Trajectory(NamedTuple):
    """The consecutive steps of one environment, whose number varies between updates.

    Attributes:
        transitions: NumPy arrays of shape (steps, 1, ...).
        is_explored: Which steps had exploration noise. The actor learns only from those.
        max_step_count: The length to which it is padded, so that only the first update compiles.
    """

    transitions: Transition
    is_explored: np.ndarray
    max_step_count: int


@dataclass(frozen=True)
class Algorithm(abc.ABC):
    """Improves a policy from rollouts. Subclasses must be frozen dataclasses, since instances are static arguments.

    An iteration calls `prepare_batch` in one compiled program with the rollout, `sample_minibatches` on the host
    at the same time, and then `update`. Everything that changes is in the state, which checkpoints store.

    Attributes:
        config_type: The group of settings that only this algorithm reads.
        limits_kl: Whether an update limits its own KL divergence. If not, fine-tuning adapts the learning rate to
            the `kl` metric.
        learner: The settings that all algorithms read.
        config: An instance of `config_type`.
    """

    config_type: ClassVar[type[ConfigGroup]]
    limits_kl: ClassVar[bool] = False
    learner: LearnerConfig
    config: Any

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the algorithm with its values in `settings`."""
        return cls(settings.get_group(LearnerConfig), settings.get_group(cls.config_type))

    def replace_learner(self, **changes: object) -> Self:
        """Return a copy in which the fields of `learner` named in `changes` have those values."""
        return replace(self, learner=self.learner.model_copy(update=changes))

    def clip_action_std[Tree](self, tree: Tree) -> Tree:
        """Return `tree` with the exploration noise of every actor in it within `learner.max_std`."""
        max_std = self.learner.max_std
        return tree if max_std is None else clip_log_std(tree, maximum=math.log(max_std))

    def compute_env_count(self, budget: int) -> int:
        """Return `learner.envs`, reduced so that `budget` steps give `TARGET_ITERATION_COUNT` iterations."""
        return max(1, min(self.learner.envs, budget // (TARGET_ITERATION_COUNT * self.learner.rollout_steps)))

    @abc.abstractmethod
    def resolve_batch_sizes(
        self, phase: str, budget: int, override_names: Collection[str], actor_count: int = 1
    ) -> dict[str, int]:
        """Adapt the default batch sizes to a budget.

        Args:
            phase: The name of the phase, for messages.
            budget: Its number of steps.
            override_names: The settings that the user gave, which must not change.
            actor_count: The number of actors that share the environments equally.

        Returns:
            The new values, by dotted name.

        Raises:
            InputError: If the sizes are inconsistent, or too large for `budget`.
        """

    @abc.abstractmethod
    def estimate_memory(self, transition_size: int) -> dict[str, int]:
        """Return the bytes of each large buffer, by the settings that size it, given the floats in a transition."""

    @abc.abstractmethod
    def init_state(self, policy: Policy, critic_observation_size: int, rng: np.random.Generator) -> PyTree:
        """Return the initial state for `policy`, whose transitions have `critic_observation_size` critic inputs."""

    @abc.abstractmethod
    def sample_minibatches(
        self, actor: AbstractActor, step_count: int, env_count: int, rng: np.random.Generator
    ) -> PyTree:
        """Draw everything random in the update of `actor` on a rollout of `step_count` steps in `env_count` envs."""

    @abc.abstractmethod
    def prepare_batch(
        self, policy: Policy, state: PyTree, transitions: Transition, progress: Float[Array | np.float32, ""]
    ) -> PyTree:
        """Return all that `update` needs. It must be traceable. `progress` runs from 0 to 1 over the phase."""

    @abc.abstractmethod
    def update(self, batch: PyTree, minibatches: PyTree, learning_rate_scale: float = 1.0) -> UpdateResult:
        """Run the gradient steps.

        Args:
            batch: The result of `prepare_batch`.
            minibatches: The result of `sample_minibatches`.
            learning_rate_scale: The factor on the actor's step. With 0, only the critic learns.
        """

    def update_from_trajectory(
        self,
        policy: Policy,
        state: PyTree,
        trajectory: Trajectory,
        progress: float,
        learning_rate_scale: float,
        rng: np.random.Generator,
    ) -> UpdateResult:
        """Run a whole update on `trajectory`, for `refine(env=)`. See `prepare_batch` and `update` for the arguments.

        With a `learning_rate_scale` of 0, the actor's optimizer state does not change either.

        Raises:
            InputError: If the algorithm does not support this.
        """
        raise InputError(f"learner.algorithm = {self.learner.algorithm} cannot learn from env=. Choose another.")
