"""EPI's finite set of training tasks."""

import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.config import GridConfig

MIN_LEVEL_COUNT = 3
SPARSE_LEVEL_COUNT = 5


@dataclass(frozen=True)
class GridSelector:
    """Cycles through a regular grid of at most `max_point_count` tasks, corners included. Its state is the grid.

    If that leaves a parameter fewer than `MIN_LEVEL_COUNT` levels, the tasks are a fixed random subset of a grid with
    `SPARSE_LEVEL_COUNT` levels.
    """

    max_point_count: int

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe."""
        return cls(settings.get_group(GridConfig).points)

    def start(self, dimensions: int, rng: np.random.Generator) -> np.ndarray:
        level_count = int(self.max_point_count ** (1 / max(dimensions, 1)) + 1e-9)
        if level_count >= MIN_LEVEL_COUNT or dimensions <= 1:
            return np.array(list(itertools.product(np.linspace(0, 1, level_count), repeat=dimensions)))
        levels = rng.integers(SPARSE_LEVEL_COUNT, size=(self.max_point_count, dimensions))
        return np.unique(levels, axis=0) / (SPARSE_LEVEL_COUNT - 1)

    def select(self, state: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` points from consecutive random permutations of the grid."""
        pass_count = math.ceil(count / len(state))
        indices = np.tile(np.arange(len(state)), (pass_count, 1))
        return state[rng.permuted(indices, axis=1).ravel()[:count]]

    def update(self, state: np.ndarray, points: np.ndarray, returns: np.ndarray) -> np.ndarray:
        return state
