"""Automatic domain randomization (OpenAI 2019)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.config import ADRConfig
from feeler.selectors.nominal import compute_nominal_point
from feeler.selectors.return_quantiles import ReturnQuantileTracker

EXPAND_FRACTION = 0.5
"""The default of `adr.high`, as a fraction of the range of returns."""
SHRINK_FRACTION = 0.25
"""The default of `adr.low`, likewise."""
BOUNDARY_PROBABILITY = 0.5
BOUNDARY_TOLERANCE = 1e-5


class ADRState(NamedTuple):
    """The state of an `ADRSelector`. Each array has a row for the lower bounds and one for the upper bounds.

    Attributes:
        bounds: The current ranges, in the unit cube.
        totals: The sum of the returns on each bound since its last evaluation.
        counts: The number of those returns.
        return_quantiles: Provides the default thresholds.
    """

    bounds: np.ndarray
    totals: np.ndarray
    counts: np.ndarray
    return_quantiles: ReturnQuantileTracker


@dataclass(frozen=True)
class ADRSelector:
    """Expands each range from `nominal_point` while the mean return on its bound is high, and shrinks it if low."""

    config: ADRConfig
    parameter_space: ParameterSpace
    nominal_point: np.ndarray

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe for `family`."""
        return cls(settings.get_group(ADRConfig), family.parameter_space, compute_nominal_point(family))

    def start(self, dimensions: int, rng: np.random.Generator) -> ADRState:
        zeros = np.zeros((2, dimensions))
        return ADRState(np.stack([self.nominal_point] * 2), zeros, zeros, ReturnQuantileTracker())

    def select(self, state: ADRState, count: int, rng: np.random.Generator) -> np.ndarray:
        dimensions = len(self.nominal_point)
        points = rng.uniform(state.bounds[0], state.bounds[1], (count, dimensions))
        if dimensions:
            rows = np.flatnonzero(rng.random(count) < BOUNDARY_PROBABILITY)
            sides = rng.integers(2, size=len(rows))
            axes = rng.integers(dimensions, size=len(rows))
            points[rows, axes] = state.bounds[sides, axes]
        return points

    def update(self, state: ADRState, points: np.ndarray, returns: np.ndarray) -> ADRState:
        config = self.config
        quantiles = state.return_quantiles.add_returns(returns)
        # `points` come from tasks, in which integer parameters were rounded.
        rounded_bounds = self.parameter_space.to_unit_cube(self.parameter_space.from_unit_cube(state.bounds))
        is_on_bound = np.abs(points[:, None] - rounded_bounds[None]) < BOUNDARY_TOLERANCE
        totals = state.totals + np.tensordot(quantiles.clip_extremes(returns), is_on_bound, 1)
        counts = state.counts + is_on_bound.sum(axis=0)
        is_complete = counts >= config.episodes
        mean_returns = totals / np.maximum(counts, 1)
        is_solved = mean_returns >= quantiles.get_threshold(EXPAND_FRACTION, config.high)
        is_failed = mean_returns < quantiles.get_threshold(SHRINK_FRACTION, config.low)
        outward_step = config.step * np.array([[-1], [1]])
        low, high = state.bounds + outward_step * is_complete * np.where(is_solved, 1, -1 * is_failed)
        bounds = np.stack([low.clip(0, self.nominal_point), high.clip(self.nominal_point, 1)])
        return ADRState(bounds, totals * ~is_complete, counts * ~is_complete, quantiles)
