"""The interface for training other models on a policy's rollouts."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from feeler.agents.controller import Controller, ControllerState
from feeler.rollout.transition import Rollout, RolloutRandomness, Transition


class AuxiliaryOutput(NamedTuple):
    """The result of `AuxiliaryTrainer.update_models`.

    Attributes:
        controller: The controller with its updated models.
        state: The trainer's new state.
        transitions: The transitions from which the policy learns. Their rewards and masks may have been modified.
        metrics: Scalars for the metrics log.
        records: Arrays that are passed on as `IterationResult.records`.
    """

    controller: Controller
    state: PyTree
    transitions: Transition
    metrics: dict[str, Array]
    records: PyTree = None


class AuxiliaryTrainer(abc.ABC):
    """Trains auxiliary models, such as an estimator, on the policy's rollouts.

    Subclasses must be frozen dataclasses, because instances are static `jax.jit` arguments. Controllers are typed as
    `PyTree` here, since each subclass accepts only its method's controller type.

    Attributes:
        rollout_options: The fields of `RolloutConfig` that it needs.
    """

    rollout_options: ClassVar[Mapping[str, Any]]

    @abc.abstractmethod
    def init_state(self, controller: PyTree, rng: np.random.Generator) -> tuple[Controller, PyTree]:
        """Return the controller to train, which is derived from `controller`, and the trainer's initial state."""

    @abc.abstractmethod
    def prepare_rollout(
        self, task_pool: np.ndarray, randomness: RolloutRandomness, rng: np.random.Generator
    ) -> tuple[np.ndarray, RolloutRandomness, PyTree]:
        """Adjust the inputs of a rollout on the host.

        Args:
            task_pool: The tasks for the trials that start during the rollout.
            randomness: The rollout's random draws.
            rng: The iteration's generator.

        Returns:
            The adjusted `task_pool` and `randomness`, and the random draws for `update_models`.
        """

    @abc.abstractmethod
    def update_models(
        self,
        controller: PyTree,
        state: PyTree,
        randomness: PyTree,
        initial_state: ControllerState,
        rollout: Rollout,
        progress: Array,
    ) -> AuxiliaryOutput:
        """Train on one rollout. It must be traceable.

        Args:
            controller: The controller that collected `rollout`.
            state: The trainer's state.
            randomness: The random draws from `prepare_rollout`.
            initial_state: The controller's state at the start of `rollout`.
            rollout: The rollout.
            progress: The fraction of the phase's budget that has been spent.
        """

    def finalize_controller(self, controller: PyTree, state: PyTree) -> Controller:
        """Return `controller` in the form in which it is saved, given the trainer's `state`."""
        return controller
