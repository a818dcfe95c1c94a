"""CMA-ES and SRACOS behind one ask-and-tell interface, which searches the unit cube a generation at a time."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from feeler.methods.posec.config import SearchConfig
from feeler.utils.pytree import Restorable

CMA_INITIAL_STD = 0.3


class _Optimizer(Protocol):
    def ask(self) -> np.ndarray | None:
        """Return the next generation with one candidate in each row, or None after convergence."""

    def tell(self, costs: list[float]) -> None:
        """Record the `costs` of the last generation."""


class BlackBoxSearch(Restorable):
    """Maximizes a score over the unit cube, and restarts its optimizer whenever that converges.

    The libraries' objects cannot be stored, so a checkpoint is restored by replaying the seeds and the scores.

    Attributes:
        best: The best point so far.
        best_score: Its score.
    """

    def __init__(self, config: SearchConfig, dimension_count: int, rng: np.random.Generator) -> None:
        self.best = np.full(dimension_count, 0.5)
        self.best_score = -np.inf
        self._config = config
        self._points = np.empty((0, dimension_count))
        self._seeds: list[int] = []
        self._scores: list[np.ndarray] = []
        with _seed_global_rng(_sample_seed(rng)):
            self._optimizer = self._create_optimizer()

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        """Return the next generation with one candidate in each row, seeded from `rng`."""
        return self._sample_generation(_sample_seed(rng))

    def tell(self, scores: np.ndarray, rng: np.random.Generator) -> None:
        """Record the `scores` of the last generation. `rng` seeds the optimizer's update."""
        self._record_scores(scores, _sample_seed(rng))

    def to_checkpoint(self) -> tuple[np.ndarray, np.ndarray]:
        return np.reshape(self._seeds, (-1, 2)), np.array(self._scores)

    def load_checkpoint(self, saved: tuple[np.ndarray, np.ndarray]) -> None:
        seed_pairs, score_rows = saved
        for (ask_seed, tell_seed), scores in zip(seed_pairs.tolist(), score_rows, strict=True):
            self._sample_generation(ask_seed)
            self._record_scores(scores, tell_seed)

    def _create_optimizer(self) -> _Optimizer:
        return _OPTIMIZER_TYPES[self._config.optimizer](len(self.best), self._config.population_size)

    def _sample_generation(self, seed: int) -> np.ndarray:
        self._seeds.append(seed)
        with _seed_global_rng(seed):
            points = self._optimizer.ask()
            if points is None:
                self._optimizer = self._create_optimizer()
                points = self._optimizer.ask()
        assert points is not None
        self._points = points
        return points.copy()

    def _record_scores(self, scores: np.ndarray, seed: int) -> None:
        self._seeds.append(seed)
        self._scores.append(scores)
        if scores.max() > self.best_score:
            self.best = self._points[scores.argmax()]
            self.best_score = scores.max()
        with _seed_global_rng(seed):
            self._optimizer.tell((-scores).tolist())


def _sample_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


@contextlib.contextmanager
def _seed_global_rng(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, which both libraries use, and restore it afterward. Warnings are suppressed."""
    previous_state = np.random.get_state()
    np.random.seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        np.random.set_state(previous_state)


class _CMA:
    def __init__(self, dimension_count: int, population_size: int) -> None:
        import cma

        self._dimension_count = dimension_count
        # The library does not support one dimension, so a second one is added and ignored.
        initial_mean = np.full(max(2, dimension_count), 0.5)
        options = {"popsize": population_size, "bounds": [0, 1], "seed": np.nan, "verbose": -9, "signals_filename": ""}
        self._strategy = cma.CMAEvolutionStrategy(initial_mean, CMA_INITIAL_STD, options)

    def ask(self) -> np.ndarray | None:
        if self._strategy.stop():
            return None
        self._solutions = self._strategy.ask()
        return np.array(self._solutions, float)[:, : self._dimension_count]

    def tell(self, costs: list[float]) -> None:
        self._strategy.tell(self._solutions, costs)


class _SRACOS:
    """The first generation is the optimizer's initial training set."""

    def __init__(self, dimension_count: int, population_size: int) -> None:
        from zoopt import Dimension, Parameter
        from zoopt.algos.opt_algorithms.racos.sracos import SRacosTune

        parameter = Parameter()
        parameter.set_train_size(population_size)
        parameter.set_positive_size(1 if population_size < 12 else 2)
        unit_cube = Dimension(dimension_count, [[0.0, 1.0]] * dimension_count, [True] * dimension_count)
        self._tuner = SRacosTune(unit_cube, parameter, parallel_num=population_size)
        self._population_size = population_size
        self._is_first_generation = True

    def ask(self) -> np.ndarray | None:
        self._solutions = [self._tuner.suggest() for _ in range(self._population_size)]
        if self._is_first_generation:
            self._is_first_generation = False
            self._tuner.suggest()  # returns no solution, and completes the training set
        # After convergence, the library returns a string instead of a solution.
        if any(isinstance(solution, str) for solution in self._solutions):
            return None
        return np.array([solution.get_x() for solution in self._solutions], float)

    def tell(self, costs: list[float]) -> None:
        for solution, cost in zip(self._solutions, costs, strict=True):
            self._tuner.complete(solution, cost)


_OPTIMIZER_TYPES: dict[str, Callable[[int, int], _Optimizer]] = {"cma": _CMA, "sracos": _SRACOS}
