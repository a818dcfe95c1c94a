"""Domain randomization: uniform samples of the parameter space."""

from typing import Self

import numpy as np

from feeler.core.settings import Settings
from feeler.families.family import Family


class UniformSelector:
    """Samples every task independently. Its state is the number of dimensions."""

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector. It depends on neither `settings` nor `family`."""
        return cls()

    def start(self, dimensions: int, rng: np.random.Generator) -> int:
        return dimensions

    def select(self, state: int, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((count, state))

    def update(self, state: int, points: np.ndarray, returns: np.ndarray) -> int:
        return state
