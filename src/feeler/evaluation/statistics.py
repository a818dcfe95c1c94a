"""Summary statistics and confidence intervals of returns."""

import math
from collections.abc import Callable

import numpy as np

RESAMPLE_COUNT = 4000
NORMAL_QUANTILE = 1.959964


def compute_mean_interval(values: np.ndarray) -> list[float] | None:
    """Return Student's 95% interval for the mean of `values`, or None if there is only one."""
    if len(values) < 2:
        return None
    return _compute_student_interval(values.mean(), values.std() / len(values) ** 0.5, len(values))


def compute_ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> list[float] | None:
    """Return the 95% interval for the ratio of the means of paired values, by the delta method; None for one pair."""
    ratio = numerators.mean() / denominators.mean()
    return compute_mean_interval(ratio + (numerators - ratio * denominators) / denominators.mean())


def compute_rate_interval(outcomes: np.ndarray) -> list[float]:
    """Return Wilson's 95% interval for the probability of the boolean `outcomes`. It has a width even at 0 or 1."""
    rate = outcomes.mean()
    correction = NORMAL_QUANTILE**2 / len(outcomes)
    half_width = (correction * rate * (1 - rate) + correction**2 / 4) ** 0.5
    bounds = (rate + correction / 2 + np.array([-half_width, half_width])) / (1 + correction)
    return bounds.round(12).clip(0, 1).tolist()


def compute_rate_difference_interval(first: np.ndarray, second: np.ndarray) -> list[float]:
    """Return Bonett and Price's 95% interval for the probability of `first` less that of the paired `second`."""
    count = len(first) + 2
    only_first = ((first & ~second).sum() + 1) / count
    only_second = ((second & ~first).sum() + 1) / count
    difference = only_first - only_second
    half_width = NORMAL_QUANTILE * ((only_first + only_second - difference**2) / count) ** 0.5
    return [float(max(difference - half_width, -1)), float(min(difference + half_width, 1))]


def compute_finite_mean(values: np.ndarray) -> float | None:
    """Return the mean of `values`, or None if it is undefined or not finite, since JSON cannot represent that."""
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None


def compute_cvar(values: np.ndarray) -> float:
    """Return the conditional value at risk: the mean of the lowest 10% of `values`, with the count rounded up."""
    return float(np.sort(values)[: math.ceil(len(values) / 10)].mean())


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean of the middle half of `values` along `axis`. A value on a quartile has a fractional weight."""
    count = values.shape[axis]
    weights = np.diff(np.arange(count + 1).clip(count / 4, 3 * count / 4))
    return np.average(np.sort(values, axis), axis, weights)


def compute_bootstrap_interval(values: np.ndarray, statistic: Callable[..., np.ndarray]) -> list[float] | None:
    """Compute Student's 95% interval from the bootstrap standard error of a statistic.

    A percentile interval would have a coverage of only 75% for three values.

    Args:
        values: The sample.
        statistic: A reduction that accepts the keyword `axis`.

    Returns:
        The bounds, or None if there is only one value or a value is not finite.
    """
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    resamples = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, len(values)))
    return _compute_student_interval(float(statistic(values)), statistic(resamples, axis=1).std(), len(values))


def find_first_crossing(steps: np.ndarray, returns: np.ndarray, threshold: float) -> float:
    """Return the step count at which the linear interpolation of `returns` first reaches `threshold`, or infinity."""
    is_reached = returns >= threshold
    if not is_reached.any():
        return np.inf
    index = int(is_reached.argmax())
    segment = slice(max(index - 1, 0), index + 1)
    return float(np.interp(threshold, returns[segment], steps[segment]))


def _compute_student_interval(center: float, plug_in_error: float, count: int) -> list[float]:
    """`plug_in_error` is a standard error without Bessel's correction."""
    from scipy.special import stdtrit  # slow to import

    half_width = stdtrit(count - 1, 0.975) * plug_in_error * (count / (count - 1)) ** 0.5
    return [float(center - half_width), float(center + half_width)]
