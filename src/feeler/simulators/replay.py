"""The interface for replaying given actions from given states, which fitting uses."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

from feeler.simulators.rng import BatchArray, BatchRNG


class Replay(NamedTuple):
    """The result of a batch of replays. Values are NaN from the step at which a simulation diverges or raises.

    Attributes:
        observations: The agent's observation after each action, of shape (simulations, steps, elements).
        states: If recorded, the start state and the state after each action: (simulations, steps + 1, state size).
    """

    observations: np.ndarray
    states: np.ndarray | None = None


class Replayer(abc.ABC):
    """Runs open-loop simulations, without Gaussian noise and ignoring terminations and time limits.

    Attributes:
        state_size: The length of the state vector. The vector may omit part of the simulator's state.
        prefers_reset: Whether an episode starts in the state of `reset`, as far as that is not random.
        is_compiled: Whether a step costs nanoseconds instead of microseconds.
        difference_step: A relative step for finite differences that suits the simulator's precision.
        last_error: The message of the last exception that ended a simulation.
    """

    state_size: int
    prefers_reset: bool = False
    is_compiled: ClassVar[bool] = False
    difference_step: ClassVar[float] = 1e-3
    last_error: str | None = None

    @abc.abstractmethod
    def replay(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        """Reset each simulation, overwrite its state, and apply its actions.

        Args:
            tasks: The parameter values, one row per simulation.
            states: The start states. A NaN element keeps the value that the reset gives it.
            actions: Of shape (simulations, steps, action elements). A discrete action is one element: its index.
            seeds: The seed of each reset.
            record_states: Whether to return the states too.

        Returns:
            The observations, and the states if `record_states` is true.
        """

    def close(self) -> None:  # noqa: B027
        """Release the simulator's resources."""


class NoiseFreeRNG(BatchRNG):
    """A generator whose normal samples are 0."""

    def normal(self, size: int = 1) -> BatchArray:
        return self.seeds.__array_namespace__().zeros((len(self.seeds), size))


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return `array` extended to `row_count` rows by repeating its last row."""
    return array[np.arange(row_count).clip(max=len(array) - 1)]
