"""The per-task budget of the AL-EPI thesis, section 5.2."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from feeler.selectors.base import Selector, SelectorDiagnostics, get_selector_diagnostics

MAX_ATTEMPTS = 8
CANDIDATE_COUNT = 256


class TaskBudgetState(NamedTuple):
    """The state of a `TaskBudgetSelector`.

    Attributes:
        inner: The state of the wrapped selector.
        visited: Every task so far. The last row is the current one.
        iterations: The number of iterations spent on the current task.
        seed: Seeds the choice of the next task, since `update` has no generator.
    """

    inner: PyTree
    visited: np.ndarray
    iterations: int
    seed: int


@dataclass(frozen=True)
class TaskBudgetSelector:
    """Returns one task of `selector` for `iterations_per_task` iterations, and then never again.

    If `selector` proposes only visited tasks, the next one is a uniform sample.
    """

    selector: Selector
    iterations_per_task: int

    def start(self, dimensions: int, rng: np.random.Generator) -> TaskBudgetState:
        inner = self.selector.start(dimensions, rng)
        return self._start_next_task(TaskBudgetState(inner, np.empty((0, dimensions)), 0, int(rng.integers(2**32))))

    def select(self, state: TaskBudgetState, count: int, rng: np.random.Generator) -> np.ndarray:
        return state.visited[-1:]

    def update(self, state: TaskBudgetState, points: np.ndarray, returns: np.ndarray) -> TaskBudgetState:
        inner = self.selector.update(state.inner, points, returns)
        state = state._replace(inner=inner, iterations=state.iterations + 1)
        return self._start_next_task(state) if state.iterations >= self.iterations_per_task else state

    def compute_diagnostics(self, state: TaskBudgetState) -> SelectorDiagnostics | None:
        """Return the diagnostics of the wrapped selector in `state`."""
        return get_selector_diagnostics(self.selector, state.inner)

    def _start_next_task(self, state: TaskBudgetState) -> TaskBudgetState:
        return state._replace(visited=np.vstack([state.visited, self._find_unvisited_point(state)]), iterations=0)

    def _find_unvisited_point(self, state: TaskBudgetState) -> np.ndarray:
        rng = np.random.default_rng([state.seed, len(state.visited)])
        fallback = rng.random(state.visited.shape[1])
        for _ in range(MAX_ATTEMPTS):
            for point in self.selector.select(state.inner, CANDIDATE_COUNT, rng):
                if not (state.visited == point).all(axis=1).any():
                    return point
        return fallback
