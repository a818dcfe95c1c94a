"""Sensitivity of the return to each parameter, and the region of the parameter space where it is lowest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeler.core.parameter_space import ParameterSpace

MIN_Z_SCORE = 5.0
"""Standard errors by which a region must be below the rest. It is high because hundreds of regions are tested."""
MIN_Z_SCORE_GAIN = 1.05
"""The factor by which another constraint must raise the z-score."""
MAX_CONSTRAINTS = 2
MIN_REGION_TRIALS = 8
SENSITIVITY_BIN_COUNT = 5
_THRESHOLD_QUANTILES = np.arange(1, 20) / 20


class Region(NamedTuple):
    """An axis-aligned part of a parameter space."""

    bounds: dict[str, tuple[float, float]]
    """The range of each constrained parameter, by name."""
    trial_fraction: float
    mean_return_inside: float
    mean_return_outside: float


class _Constraint(NamedTuple):
    name: str
    low: float
    high: float
    mask: np.ndarray
    """The trials that satisfy this constraint and all earlier ones."""


def compute_bin_indices(points: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the index of each of `points` among `bin_count` equal bins of the unit interval."""
    return (points * bin_count).astype(int).clip(0, bin_count - 1)


def rank_parameters(parameter_space: ParameterSpace, tasks: np.ndarray, returns: np.ndarray) -> list[int]:
    """Rank the varying parameters by the variance of the return that each explains.

    Args:
        parameter_space: The space of `tasks`.
        tasks: One row for each trial.
        returns: The return of each trial.

    Returns:
        Parameter indices, the most influential first.
    """
    scores = [_compute_between_bin_variation(points, returns) for points in parameter_space.to_unit_cube(tasks).T]
    return [parameter_space.varying_indices[axis] for axis in np.argsort(np.negative(scores), stable=True)]


def find_weakest_region(parameter_space: ParameterSpace, tasks: np.ndarray, returns: np.ndarray) -> Region | None:
    """Search greedily for the region whose mean return is most significantly below that of the rest.

    Args:
        parameter_space: The space of `tasks`.
        tasks: One row for each trial.
        returns: The return of each trial.

    Returns:
        A region with at most `MAX_CONSTRAINTS` constraints, or None if no region exceeds `MIN_Z_SCORE`.
    """
    mask = np.ones(len(returns), bool)
    bounds: dict[str, tuple[float, float]] = {}
    required_z_score = MIN_Z_SCORE
    for _ in range(MAX_CONSTRAINTS):
        candidates = list(_generate_constraints(parameter_space, tasks, mask))
        z_scores = [_compute_z_score(returns, candidate.mask) for candidate in candidates]
        if max(z_scores, default=0) <= required_z_score:
            break
        best = candidates[int(np.argmax(z_scores))]
        required_z_score = MIN_Z_SCORE_GAIN * max(z_scores)
        mask = best.mask
        low, high = bounds.get(best.name, (best.low, best.high))
        bounds[best.name] = max(low, best.low), min(high, best.high)
    if not bounds:
        return None
    return Region(bounds, mask.mean(), returns[mask].mean(), returns[~mask].mean())


def _compute_between_bin_variation(points: np.ndarray, returns: np.ndarray) -> float:
    """Return the between-group sum of squares of `returns`, grouped into bins of `points`."""
    bin_indices = compute_bin_indices(points, SENSITIVITY_BIN_COUNT)
    sums = np.bincount(bin_indices, returns - returns.mean(), SENSITIVITY_BIN_COUNT)
    counts = np.bincount(bin_indices, minlength=SENSITIVITY_BIN_COUNT)
    return float((sums**2 / counts.clip(1)).sum())


def _generate_constraints(
    parameter_space: ParameterSpace, tasks: np.ndarray, mask: np.ndarray
) -> Iterator[_Constraint]:
    for index in parameter_space.varying_indices:
        parameter = parameter_space.parameters[index]
        values = tasks[:, index]
        for threshold in np.quantile(values, _THRESHOLD_QUANTILES, method="lower"):
            for low, high in ((parameter.low, threshold), (threshold, parameter.high)):
                yield _Constraint(parameter.name, low, high, mask & (low <= values) & (values <= high))


def _compute_z_score(returns: np.ndarray, mask: np.ndarray) -> float:
    """Return the number of standard errors by which the mean of `returns[mask]` is below that of the rest."""
    inside_count = mask.sum()
    outside_count = len(returns) - inside_count
    if min(inside_count, outside_count) < MIN_REGION_TRIALS or not returns.std():
        return 0.0
    standard_error = returns.std() * (1 / inside_count + 1 / outside_count) ** 0.5
    return float((returns[~mask].mean() - returns[mask].mean()) / standard_error)
