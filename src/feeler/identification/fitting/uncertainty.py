"""Intervals for the variables that allow for correlated residuals and for differences between logs.

White residuals give the Gauss-Newton covariance. Correlated residuals give the largest of that covariance times their
autocorrelation time, a block jackknife, and a bound on the bias. The spread between the logs' own estimates is added as
a random effect.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from feeler.identification.fitting.linearization import QUANTIZED_STEP, Linearization, NormalEquations
from feeler.identification.fitting.problem import Point, Problem
from feeler.identification.fitting.residuals import compute_rms, estimate_white_noise
from feeler.identification.fitting.result import CONFIDENCE
from feeler.identification.fitting.search import measure_correlation_time
from feeler.identification.fitting.solver import Effort, minimize_cost, scan_variable

BLOCK_COUNT = 8
NULL_EIGENVALUE = 1e-7
"""A combination of variables has no effect if its eigenvalue in the Hessian with unit diagonal is below this."""
WEAK_EIGENVALUE = 1e-3
"""A smaller eigenvalue may be an error of the finite differences, as at a saturation, and is checked for that."""
MAX_LINEAR_HALF_WIDTH = 0.05
"""A wider interval rests on a weak signal, and is checked by fitting with the variable fixed outside it."""
MAX_PRIOR_SHARE = 0.9
"""If more of a variance comes from the prior, other parameters' declared ranges bound it, and not the logs."""
MAX_WIDENING = 3.0
HETEROGENEITY_LEVEL = 0.01
"""The significance level at which logs with white residuals count as different."""


class Uncertainty(NamedTuple):
    """The uncertainty of each variable, in coordinates.

    Attributes:
        intervals: The lower and upper bound, without the differences between logs.
        log_spreads: The half-width that the differences between logs add, in quadrature.
        has_effect: Whether changing the variable alone changes the simulation.
        is_confounded: Whether changes of other variables or of the starts can cancel its effect.
        correlations: The correlation matrix.
    """

    intervals: np.ndarray
    log_spreads: np.ndarray
    has_effect: np.ndarray
    is_confounded: np.ndarray
    correlations: np.ndarray


def compute_quantile(degrees_of_freedom: float) -> float:
    """Return the half-width of an interval in standard errors, from Student's t distribution."""
    return float(special.stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))


def compute_free_share(problem: Problem) -> float:
    """Return the share of the measured values of `problem` that is left after fitting variables and start states."""
    dataset = problem.dataset
    unknown_count = len(dataset.variables) + problem.is_free[:, : dataset.state_count].sum()
    return max(0.02, 1 - unknown_count / (problem.value_count * len(dataset.scales)))


def estimate_uncertainty(problem: Problem, point: Point) -> Uncertainty:
    """Return the uncertainty of `point`, the minimum of `problem`."""
    variables = problem.dataset.variables
    linearization = Linearization(problem, point, is_central=True)
    products = linearization.compute_products(point.residuals)
    equations = linearization.eliminate_starts(products)
    correlation_time = measure_correlation_time(point)
    is_correlated = correlation_time > 1
    # The fit absorbs part of a correlated error, in proportion to the unknowns per independent value.
    value_count = problem.value_count * len(problem.dataset.scales)
    absorbed_share = len(variables.parameters) * correlation_time / value_count
    inflation = correlation_time / compute_free_share(problem) / max(1 / 3, 1 - is_correlated * absorbed_share)
    if is_correlated:
        inflation = max(inflation, _compute_bias_inflation(problem, point))
    prior = np.diag(0.25 / (1 + (point.coordinates - 0.5) ** 2))

    raw_diagonal = np.zeros(len(variables))
    segment_diagonals = np.diagonal(products, axis1=1, axis2=2)[:, : len(variables.parameters)]
    np.add.at(raw_diagonal, variables.indices[problem.log_indices], segment_diagonals)
    hessian, is_confounded = _remove_null_space(linearization, equations, raw_diagonal)
    covariance = np.linalg.inv(hessian / inflation + prior)
    variances = np.diag(covariance).clip(min=1e-300)
    is_bounded_by_prior = np.diag(covariance @ prior @ covariance) > MAX_PRIOR_SHARE * variances
    is_confounded |= is_bounded_by_prior & (variances > MAX_LINEAR_HALF_WIDTH**2) & (raw_diagonal > 0)
    correlations = (covariance / np.sqrt(variances) / np.sqrt(variances)[:, None]).clip(-1, 1)
    quantile = compute_quantile(max(1, value_count * compute_free_share(problem)))
    if is_correlated:
        variances = np.maximum(variances, _compute_jackknife_variances(linearization, equations, prior * inflation))
        quantile = compute_quantile(BLOCK_COUNT - 1)
    half_widths = quantile * np.sqrt(variances)
    if problem.dataset.profile.is_quantized:  # the search resolves no smaller changes
        half_widths = np.maximum(half_widths, variables.compute_difference_steps(point.coordinates, QUANTIZED_STEP / 2))
    intervals = point.coordinates[:, None] + half_widths[:, None] * [-1, 1]

    has_effect = raw_diagonal > 0
    is_stepwise = linearization.is_stepwise[variables.owners]
    is_wide = (half_widths > MAX_LINEAR_HALF_WIDTH) & (half_widths < 0.5) & ~is_stepwise & ~variables.is_per_log
    for variable in np.flatnonzero(is_wide & (not is_correlated)):
        intervals[variable] = _verify_interval(problem, point, variable, intervals[variable], quantile**2 * inflation)
    for variable in np.flatnonzero(is_stepwise):
        bounds, has_effect[variable] = _scan_interval(linearization, variable, quantile**2 * inflation)
        intervals[variable] = bounds[variable]
        widened = bounds + half_widths[:, None] * [-1, 1]
        intervals[~is_stepwise, 0] = np.minimum(intervals, widened)[~is_stepwise, 0]
        intervals[~is_stepwise, 1] = np.maximum(intervals, widened)[~is_stepwise, 1]
    log_spreads = _estimate_log_spreads(linearization, products, prior, inflation, is_correlated)
    return Uncertainty(intervals, log_spreads, has_effect, is_confounded, correlations)


def _compute_bias_inflation(problem: Problem, point: Point) -> float:
    """Return the factor on the covariance at which each log's error beyond noise has `BLOCK_COUNT` independent values.

    A model error repeats whenever the motion does, so it does not average out however short its autocorrelation is.
    """
    variances = problem.compute_variances(point.residuals)
    excess_shares = (compute_rms(point.residuals) ** 2 - estimate_white_noise(point.residuals) ** 2) / variances
    log_count = len(problem.dataset.variables.indices)
    return float(excess_shares.clip(min=0).mean() * problem.value_count / (BLOCK_COUNT * log_count))


def widen_intervals(uncertainty: Uncertainty, center: np.ndarray, other: Uncertainty) -> Uncertainty:
    """Extend the intervals of `uncertainty`, around `center`, toward those of `other`, a less efficient estimate."""
    limits = center[:, None] + MAX_WIDENING * (uncertainty.intervals - center[:, None])
    low = other.intervals[:, 0].clip(limits[:, 0], uncertainty.intervals[:, 0])
    high = other.intervals[:, 1].clip(uncertainty.intervals[:, 1], limits[:, 1])
    return uncertainty._replace(intervals=np.column_stack([low, high]))


def _remove_null_space(
    linearization: Linearization, equations: NormalEquations, raw_diagonal: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian without the eigenvalues that are numerical errors, and the variables that these involve."""
    hessian = equations.hessian
    is_kept = np.diag(hessian) > 0.1 * NULL_EIGENVALUE * raw_diagonal
    scales = np.sqrt(np.where(is_kept, np.diag(hessian), 1))
    eigenvalues, vectors = np.linalg.eigh(hessian * np.outer(is_kept / scales, is_kept / scales))
    is_null = eigenvalues < NULL_EIGENVALUE
    is_weak = ~is_null & (eigenvalues < WEAK_EIGENVALUE)
    if is_weak.any():
        errors = _measure_difference_errors(linearization, equations, vectors[:, is_weak].T / scales)
        is_null[is_weak] = eigenvalues[is_weak] < 4 * errors
    is_confounded = ((vectors[:, is_null] ** 2).sum(axis=1) > 1e-3) & (raw_diagonal > 0)
    basis = vectors[:, ~is_null] * scales[:, None]
    return basis * eigenvalues[~is_null] @ basis.T, is_confounded


def _measure_difference_errors(
    linearization: Linearization, equations: NormalEquations, directions: np.ndarray
) -> np.ndarray:
    """Return the squared change of the derivative along each of `directions` when the difference step triples."""
    other = Linearization(linearization.problem, linearization.point, is_central=True, step_factor=3)
    other_equations = other.eliminate_starts(other.compute_products(other.point.residuals))

    def compute_disagreement(step: np.ndarray) -> np.ndarray:
        return linearization.predict_residuals(equations, step) - other.predict_residuals(other_equations, step)

    offset = compute_disagreement(0 * directions[0])
    return np.array([np.nansum(((compute_disagreement(step) - offset) * other.weights) ** 2) for step in directions])


def _compute_jackknife_variances(
    linearization: Linearization, equations: NormalEquations, prior: np.ndarray
) -> np.ndarray:
    """Delete one part of every log at a time.

    The sandwich estimator is biased low and the plain jackknife high, so the products of their terms are summed.
    """
    problem = linearization.problem
    row_logs = problem.dataset.timeline.log_indices[problem.rows]
    first_rows = np.searchsorted(row_logs, row_logs)
    blocks = (np.arange(len(row_logs)) - first_rows) * BLOCK_COUNT // np.bincount(row_logs)[row_logs]
    variances = np.zeros(len(prior))
    for block in range(BLOCK_COUNT):
        products = linearization.compute_products(linearization.point.residuals, blocks != block)
        remainder = linearization.eliminate_starts(products)
        change = remainder.gradient - equations.gradient
        sandwich, jackknife = (_solve_regularized(item.hessian, prior, change) for item in (equations, remainder))
        variances += np.abs(sandwich * jackknife)
    return variances


def _solve_regularized(hessian: np.ndarray, prior: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    return np.linalg.solve(hessian + prior + np.diag(0.01 * NULL_EIGENVALUE * np.abs(np.diag(hessian))), right_side)


def _verify_interval(
    problem: Problem, point: Point, variable: int, interval: np.ndarray, threshold: float
) -> np.ndarray:
    """Return `interval`, extended to the declared range if the cost rises far less than a parabola beyond it."""
    dataset = problem.dataset
    center = point.coordinates[variable]
    dataset.is_frozen[variable] = True
    costs = []
    for target in center + 3 * (interval - center):
        if dataset.variables.lower[variable] < target < dataset.variables.upper[variable]:
            coordinates = np.where(dataset.is_frozen, target, point.coordinates)
            (start,) = problem.evaluate_points(coordinates[None], point.starts)
            costs.append(minimize_cost(problem, start, Effort(6, 0, max_scan_rounds=0)).cost)
    dataset.is_frozen[variable] = False
    is_flat = min(costs, default=np.inf) - point.cost < 3 * threshold  # a parabola rises by 9 times the threshold
    return np.array([min(0, interval[0]), max(1, interval[1])]) if is_flat else interval


def _scan_interval(linearization: Linearization, variable: int, threshold: float) -> tuple[np.ndarray, bool]:
    """Return the bounds of all variables over the plausible values of a stepwise one, and whether it has an effect."""
    variables = linearization.problem.dataset.variables
    scan = scan_variable(linearization, linearization.point, variable, is_confined=False)
    costs = np.array([item.cost for item in scan])
    coordinates = np.array([item.coordinates for item in scan])
    coordinates += linearization.point.coordinates - coordinates[0]
    is_plausible = costs <= costs[0] + threshold
    bounds = np.column_stack([coordinates[is_plausible].min(axis=0), coordinates[is_plausible].max(axis=0)])
    if not variables.is_integer[variables.owners[variable]]:  # a step lies somewhere before the next rejected value
        values = coordinates[:, variable]
        low, high = bounds[variable]
        bounds[variable] = max(values[values < low], default=low), min(values[values > high], default=high)
    return bounds, bool(np.ptp(costs) > 1e-6)


def _estimate_log_spreads(
    linearization: Linearization, products: np.ndarray, prior: np.ndarray, inflation: float, is_correlated: bool
) -> np.ndarray:
    """Return `Uncertainty.log_spreads`, from the variance between logs of DerSimonian and Laird (1986)."""
    problem = linearization.problem
    variables = problem.dataset.variables
    log_count = len(variables.indices)
    if log_count < 2:
        return np.zeros(len(variables))
    shifts, variances = np.zeros((2, log_count, len(variables)))
    for log_index in range(log_count):
        is_member = problem.log_indices == log_index
        equations = linearization.eliminate_starts(products * is_member[:, None, None])
        inverse = _solve_regularized(equations.hessian, prior * inflation, np.eye(len(variables)))
        shifts[log_index] = -inverse @ equations.gradient
        # A difference between logs leaves a correlated residual, so the log's noise is measured after its own fit.
        rows = np.repeat(is_member, problem.lengths)
        residuals = linearization.predict_residuals(equations, shifts[log_index])[rows]
        own_point = linearization.point._replace(residuals=residuals)
        variance = np.mean(
            problem.compute_variances(residuals * np.sqrt(len(rows) / rows.sum())) * linearization.weights**2
        )
        own_inflation = variance * measure_correlation_time(own_point) / compute_free_share(problem)
        variances[log_index] = own_inflation * np.diag(
            _solve_regularized(equations.hessian, prior * own_inflation, np.eye(len(variables)))
        )
    weights = 1 / variances.clip(min=1e-30)
    total = weights.sum(axis=0)
    squares = (weights * (shifts - (weights * shifts).sum(axis=0) / total) ** 2).sum(axis=0)
    excess = (squares - (log_count - 1)).clip(min=0) / (total - (weights**2).sum(axis=0) / total).clip(min=1e-9)
    is_different = is_correlated | (special.chdtrc(log_count - 1, squares) < HETEROGENEITY_LEVEL)
    half_widths = compute_quantile(max(log_count - 1, 3)) * np.sqrt(excess * (1 + 1 / log_count))
    return half_widths * (is_different & ~variables.is_per_log)
