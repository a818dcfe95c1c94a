"""The interface of one training phase."""

import abc
import contextlib
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from feeler.agents.controller import Controller
from feeler.core.parameter_space import ParameterSpace


class IterationResult(NamedTuple):
    """What one iteration contributes to the ledger and the logs.

    Attributes:
        steps: The number of simulator steps, by category.
        metrics: Scalars for the metrics log.
        tasks: The task of each trial that completed.
        returns: The return of each of those trials.
        diverged: The task of each episode that diverged.
        completed_episode_count: The number of episodes that ended without diverging.
        measures: The means of the simulator's measures, by their declared names.
        records: Data for a phase that wraps this one. It is not logged.
    """

    steps: Mapping[str, int]
    metrics: Mapping[str, Array | float]
    tasks: np.ndarray
    returns: np.ndarray
    diverged: np.ndarray
    completed_episode_count: int
    measures: Mapping[str, float] = MappingProxyType({})
    records: PyTree = None


class Phase(abc.ABC):
    """One stage of training, which passes a controller to the next. Everything that changes is in its state.

    Attributes:
        name: Identifies it in the ledger and the logs, and seeds its random generators.
        budget: The maximum number of simulator steps.
        parameter_space: The space of the tasks in its results.
        defer_interrupts: Whether a signal may wait until the iteration ends. On a real machine it may not.
    """

    name: str
    budget: int
    parameter_space: ParameterSpace
    defer_interrupts: bool = True

    @cached_property
    def resources(self) -> contextlib.ExitStack:
        """The resources that are released when the phase ends."""
        return contextlib.ExitStack()

    @abc.abstractmethod
    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> PyTree:
        """Return the initial state, given the controller of the `previous` phase, if any."""

    @abc.abstractmethod
    def get_max_iteration_steps(self, state: PyTree) -> int:
        """Return the maximum number of simulator steps in the iteration that follows `state`."""

    @abc.abstractmethod
    def run_iteration(
        self, state: PyTree, spent_steps: int, rng: np.random.Generator
    ) -> tuple[PyTree, IterationResult]:
        """Run one iteration.

        Args:
            state: The state after the previous iteration.
            spent_steps: The part of `budget` that earlier iterations have used.
            rng: The generator for this iteration only.

        Returns:
            The new state, and the iteration's result.
        """

    @abc.abstractmethod
    def get_controller(self, state: PyTree) -> Controller:
        """Return the controller in `state`, in the form in which it is saved."""

    def get_selector_diagnostics(self, state: PyTree) -> Mapping[str, object] | None:
        """Return the selector's diagnostics in `state` for the report, or None if there are none."""
        return None

    def to_checkpoint(self, state: PyTree) -> PyTree:
        """Return `state` as a storable tree, including the internal state of its simulators."""
        return state

    def from_checkpoint(self, saved: PyTree, rng: np.random.Generator) -> PyTree:
        """Return the state that `to_checkpoint` converted to `saved`. `rng` initializes what it could not store."""
        return saved

    def abort_iteration(self) -> None:
        """Release the environment after `run_iteration` raised `SimulationError` or `KeyboardInterrupt`.

        It is called only if `defer_interrupts` is false, before the last completed iteration is checkpointed, so that
        a real machine does not hold its last action during the write. Writing a checkpoint must still work afterwards.
        """
        self.resources.close()
