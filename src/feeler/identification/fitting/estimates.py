"""Conversion of a solution and its uncertainty to an estimate for each parameter."""

import math

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.identification.fitting.problem import Point, Problem
from feeler.identification.fitting.quantization import measure_rounding_variances
from feeler.identification.fitting.residuals import compute_rms, estimate_correlation_times, estimate_white_noise
from feeler.identification.fitting.result import ParameterFit
from feeler.identification.fitting.uncertainty import Uncertainty, compute_free_share, compute_quantile
from feeler.identification.fitting.variables import to_coordinate, to_values

TRAINING_MARGIN = 1.5
"""The factor from the half-width of an interval to that of the range to train on."""
MAX_IDENTIFIABLE_WIDTH = 0.8
"""An interval that covers more than this share of the declared range identifies nothing."""
MIN_CONFOUNDING_CORRELATION = 0.9
MIN_RELATIVE_HALF_WIDTH = 2e-4
"""The least half-width of an interval, as a share of the value. Rounding errors in a log are not independent."""
MIN_TRAINING_HALF_WIDTH = 1e-3
MAX_OVERSHOOT = 0.1
"""How far uncertainty alone may take a range past a declared bound, as a share of the declared range."""


def describe_parameter(problem: Problem, point: Point, uncertainty: Uncertainty, index: int) -> ParameterFit:
    """Return the estimate of the searched parameter `index`, from the minimum `point` and its `uncertainty`."""
    variables = problem.dataset.variables
    parameter = variables.parameters[index]
    members = np.flatnonzero(variables.owners == index)
    coordinates = point.coordinates[members]
    center = coordinates.mean()
    intervals = uncertainty.intervals[members]
    overlaps = np.ptp(intervals.clip(0, 1), axis=1)
    is_determined = (overlaps <= MAX_IDENTIFIABLE_WIDTH) & ~uncertainty.is_confounded[members]
    is_identifiable = bool((is_determined & uncertainty.has_effect[members]).all())

    half_widths = np.array([center - intervals.min(), intervals.max() - center])
    half_widths = np.hypot(half_widths, uncertainty.log_spreads[members[0]])
    if len(members) > 1:  # another log would have another value
        spread = compute_quantile(max(len(members) - 1, 3)) * coordinates.std(ddof=1)
        half_widths = np.maximum(half_widths, spread)
    margin = TRAINING_MARGIN if is_identifiable and not parameter.integer else 1

    def to_bounds(factor: float, min_half_width: float) -> tuple[float, float]:
        floor = abs(to_coordinate(parameter, value * (1 + min_half_width)) - to_coordinate(parameter, value))
        bounds = center + np.maximum(factor * half_widths, floor) * [-1, 1]
        bounds = bounds.clip(*_find_plausible_bounds(parameter, coordinates))
        if not is_identifiable:  # the logs give no reason to go past the declared range, except to reach the value
            bounds = np.array([min(0, coordinates.min()), max(1, coordinates.max())])
        bounds = bounds.clip(variables.lower[members[0]], variables.upper[members[0]])
        low, high = to_values(parameter, bounds).clip(*variables.limits[index]).tolist()
        return (low, high) if is_identifiable else (min(low, parameter.low), max(high, parameter.high))

    values = to_values(parameter, coordinates).clip(*variables.limits[index])
    value = float(values.mean().round() if parameter.integer else values.mean())
    is_outside = bool((values < parameter.low).any() or (values > parameter.high).any())
    note = _describe_range(parameter, values, variables.limits[index])
    if not is_identifiable:
        note = _explain_unidentifiable(problem, uncertainty, index)
    per_log_values = tuple(values.tolist()) if variables.is_per_log[members[0]] else None
    interval, training_range = to_bounds(1, MIN_RELATIVE_HALF_WIDTH), to_bounds(margin, MIN_TRAINING_HALF_WIDTH)
    return ParameterFit(parameter, value, interval, training_range, is_identifiable, is_outside, per_log_values, note)


def _find_plausible_bounds(parameter: Parameter, coordinates: np.ndarray) -> tuple[float, float]:
    """Return the coordinates that a range around the estimates `coordinates` must not pass.

    A symmetric interval can reach values that neither the logs nor the declaration support, such as a mass near 0.
    """
    low = -np.inf if coordinates.min() < 0 else -MAX_OVERSHOOT
    high = np.inf if coordinates.max() > 1 else 1 + MAX_OVERSHOOT
    if parameter.low > 0:
        smallest = min(parameter.low, float(to_values(parameter, coordinates.min())))
        low = max(low, to_coordinate(parameter, smallest / 2))
    return low, high


def _describe_range(parameter: Parameter, values: np.ndarray, limits: tuple[float, float]) -> str | None:
    outside = values[(values < parameter.low) | (values > parameter.high)]
    for limit in limits:
        if limit != 0 and np.isclose(values, limit, rtol=1e-3, atol=0).any():
            return f"{parameter.name} stopped at {limit:.4g}, the limit of the search. Check the model and the units."
    if not len(outside):
        return None
    return (
        f"The best value of {parameter.name}, {outside[0]:.4g}, is outside its declared range "
        f"[{parameter.low:g}, {parameter.high:g}], so the search went past that range."
    )


def _explain_unidentifiable(problem: Problem, uncertainty: Uncertainty, index: int) -> str:
    variables = problem.dataset.variables
    name = variables.parameters[index].name
    is_member = variables.owners == index
    if not uncertainty.has_effect[is_member].all():
        return f"{name} has no effect on the simulation of {'some' if is_member.sum() > 1 else 'these'} logs."
    is_partner = (np.abs(uncertainty.correlations[is_member]) > MIN_CONFOUNDING_CORRELATION).any(axis=0)
    if uncertainty.is_confounded[is_member].any() and not (is_partner & ~is_member).any():
        is_partner = uncertainty.is_confounded
    partners = [variables.parameters[owner].name for owner in np.unique(variables.owners[is_partner & ~is_member])]
    if partners:
        return f"The logs determine only a combination of {name} with {', '.join(partners)}. Fix one of them."
    return f"The effect of {name} on these logs is too small, or too like that of the start state, to narrow its range."


def describe_noise(problem: Problem, point: Point, parameter: Parameter) -> ParameterFit:
    """Return the estimate of the sensor noise `parameter`, from the residuals of `point`, the minimum of `problem`."""
    dataset = problem.dataset
    is_covered = dataset.model.find_covered_elements(parameter.name)[dataset.profile.is_compared]
    if not is_covered.any():
        declared = parameter.low, parameter.high
        reason = f"{parameter.name} applies to no observation element that is compared."
        return ParameterFit(parameter, sum(declared) / 2, declared, declared, False, note=reason)
    row_logs = dataset.timeline.log_indices[problem.rows]
    levels, counts = [], []
    for log_index in np.unique(row_logs):
        residuals = (point.residuals * dataset.scales)[row_logs == log_index][:, is_covered]
        is_white = estimate_correlation_times(residuals) == 1
        total = compute_rms(residuals) / math.sqrt(compute_free_share(problem))
        levels.append(np.where(is_white, total, np.minimum(total, estimate_white_noise(residuals))))
        counts.append(np.isfinite(residuals).sum(axis=0) * np.where(is_white, compute_free_share(problem), 0.5))
    variances, weights = np.square(levels), np.maximum(counts, 0.5)
    total_level = math.sqrt(np.average(variances, weights=weights))
    errors = np.sqrt(variances / (2 * weights))
    is_uniform = (np.abs(np.sqrt(variances) - total_level) <= 4 * errors).all()

    rounding_variances = measure_rounding_variances(dataset)[is_covered]

    def remove_rounding(level: float, rounding_variance: float) -> float:
        return math.sqrt(max(max(level, 0) ** 2 - rounding_variance, 0))

    def to_bounds(factor: float) -> tuple[float, float]:
        quantile = factor * compute_quantile(weights.sum())
        if is_uniform:
            half_width = quantile * total_level / math.sqrt(2 * weights.sum())
            low, high = total_level - half_width, total_level + half_width
        else:
            low, high = np.min(levels - quantile * errors), np.max(levels + quantile * errors)
        low, high = remove_rounding(low, rounding_variances.max()), remove_rounding(high, rounding_variances.min())
        lowest = parameter.low / 1000 if parameter.log else 0.0
        return max(float(low), lowest), max(float(high), lowest)

    value = float(np.clip(remove_rounding(total_level, rounding_variances.mean()), *to_bounds(1)))
    is_outside = not parameter.low <= value <= parameter.high
    note = f"The residuals give {parameter.name} = {value:.3g}, outside its declared range." if is_outside else None
    per_log_values = None
    if parameter.name in dataset.model.family.per_log_names:
        log_levels = np.sqrt(np.average(variances, axis=1, weights=weights))
        per_log_values = tuple(remove_rounding(level, rounding_variances.mean()) for level in log_levels)
    return ParameterFit(
        parameter, value, to_bounds(1), to_bounds(TRAINING_MARGIN), True, is_outside, per_log_values, note
    )
