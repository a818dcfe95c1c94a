"""Local minimization: Levenberg-Marquardt for the smooth variables, and scans for the stepwise ones."""

from typing import NamedTuple

import numpy as np

from feeler.identification.fitting.linearization import Linearization, NormalEquations
from feeler.identification.fitting.problem import Point, Problem
from feeler.identification.fitting.variables import to_coordinate, to_values
from feeler.simulators.wrappers.channels import OBSERVATION_DELAY, get_perturbation

SCAN_POINT_COUNT = 17
ZOOM_POINT_COUNT = 8
MAX_SCAN_ROUNDS = 8
_MAX_TRIAL_COUNT = 7


class Effort(NamedTuple):
    """The effort and the bounds of a minimization.

    Attributes:
        max_iterations: The maximum number of Jacobians between scans.
        tolerance: The relative decrease of the squared error below which an iteration is the last.
        max_scan_rounds: The maximum number of scans of each stepwise variable.
        is_confined: Whether the variables stay within their declared ranges.
    """

    max_iterations: int
    tolerance: float
    max_scan_rounds: int = MAX_SCAN_ROUNDS
    is_confined: bool = False


class ScanPoint(NamedTuple):
    """One value of a stepwise variable, with the smooth variables and the starts at their predicted optimum.

    Attributes:
        coordinates: The predicted optimum.
        starts: The predicted starts.
        cost: The predicted cost, up to a constant that the scan's points share.
    """

    coordinates: np.ndarray
    starts: np.ndarray
    cost: float


def minimize_cost(problem: Problem, point: Point, effort: Effort) -> Point:
    """Return a local minimum of `problem` near `point`, within `effort`."""
    point, linearization = _descend(problem, point, effort)
    for _ in range(effort.max_scan_rounds):
        previous_cost = point.cost
        for variable in np.flatnonzero(linearization.is_stepwise[problem.dataset.variables.owners]):
            scan = scan_variable(linearization, point, variable, effort.is_confined)
            best = min(scan, key=lambda item: item.cost)
            if best.cost < scan[0].cost - 0.5:
                moved = np.where(np.arange(len(point.coordinates)) == variable, best.coordinates, point.coordinates)
                trials = problem.evaluate_points(
                    np.array([best.coordinates, moved]), np.array([best.starts, point.starts])
                )
                trial, trial_linearization = _descend(problem, min(trials, key=lambda item: item.cost), effort)
                if trial.cost < point.cost:
                    point, linearization = trial, trial_linearization
        for shifted in _shift_observation_delays(problem, point, effort.is_confined):
            trial, trial_linearization = _descend(problem, shifted, effort)
            if trial.cost < point.cost:
                point, linearization = trial, trial_linearization
        if point.cost > previous_cost - 0.5:
            break
    return point


def _shift_observation_delays(problem: Problem, point: Point, is_confined: bool) -> list[Point]:
    """Return `point` with all observation delays one step shorter and longer, if there are several.

    A scan of one delay cannot correct an error that they share, because that changes their differences.
    """
    dataset = problem.dataset
    variables = dataset.variables
    delays = {
        variable: variables.parameters[owner]
        for variable, owner in enumerate(variables.owners)
        if get_perturbation(variables.parameters[owner].name) == OBSERVATION_DELAY and not dataset.is_frozen[variable]
    }
    if len(set(delays.values())) < 2:
        return []
    coordinates = np.tile(point.coordinates, (2, 1))
    for variable, parameter in delays.items():
        values = to_values(parameter, point.coordinates[variable]) + np.array([-1, 1])
        bounds = (parameter.low, parameter.high) if is_confined else variables.limits[variables.owners[variable]]
        coordinates[:, variable] = [to_coordinate(parameter, value) for value in values.clip(*bounds)]
    return problem.evaluate_points(coordinates, point.starts)


def _descend(problem: Problem, point: Point, effort: Effort) -> tuple[Point, Linearization]:
    """Run Levenberg-Marquardt, and return the result with the last linearization."""
    damping = 1e-4
    min_decrease = max(0.05, effort.tolerance * point.residuals.size)
    for _ in range(effort.max_iterations):
        linearization = Linearization(problem, point)
        products = linearization.compute_products(point.residuals)
        for _ in range(_MAX_TRIAL_COUNT):
            equations = linearization.eliminate_starts(products, damping)
            step = _solve_step(problem, point.coordinates, equations, damping, effort.is_confined)
            starts = problem.dataset.clip_starts(linearization.move_starts(equations, step))
            (trial,) = problem.evaluate_points(point.coordinates + step[None], starts)
            if trial.cost < point.cost + 1e-3:
                break
            damping = max(10 * damping, 1e-5)
        else:
            break
        if problem.dataset.profile.is_quantized:  # noise in the Jacobian shortens the step
            trial = _extrapolate_step(problem, point, trial, effort.is_confined)
        decrease = point.cost - trial.cost
        point = trial
        if decrease < min_decrease:
            break
        damping /= 10
    return point, linearization


def _extrapolate_step(problem: Problem, origin: Point, target: Point, is_confined: bool) -> Point:
    """Return the best of `target` and of several multiples of the step from `origin` to it."""
    variables = problem.dataset.variables
    factors = np.array([[2], [4], [8]])
    coordinates = origin.coordinates + factors * (target.coordinates - origin.coordinates)
    coordinates = coordinates.clip(*((0, 1) if is_confined else (variables.lower, variables.upper)))
    starts = origin.starts + factors[..., None] * (target.starts - origin.starts)
    return min(target, *problem.evaluate_points(coordinates, starts), key=lambda item: item.cost)


def _solve_step(
    problem: Problem, coordinates: np.ndarray, equations: NormalEquations, damping: float, is_confined: bool
) -> np.ndarray:
    """Return the damped Gauss-Newton step, in which a variable that would pass a bound stops at it."""
    variables = problem.dataset.variables
    offsets = coordinates - 0.5
    curvatures = problem.dataset.prior_weight / (1 + offsets**2)
    diagonal = np.diag(equations.hessian)
    hessian = equations.hessian + np.diag(curvatures + (damping + 1e-12) * np.abs(diagonal))
    gradient = equations.gradient + curvatures * offsets
    lower, upper = (0.0, 1.0) if is_confined else (variables.lower, variables.upper)
    # Outside the declared range a step covers only part of the distance to a limit, where a model is often singular.
    lowest = np.minimum(0, np.maximum(lower, np.minimum(0, (coordinates + lower) / 2 - 0.02)) - coordinates)
    highest = np.maximum(0, np.minimum(upper, 1.5 + 2 * np.abs(offsets)) - coordinates)
    step = np.zeros(len(coordinates))
    is_moving = diagonal != 0
    while is_moving.any():
        right_side = gradient[is_moving] + hessian[np.ix_(is_moving, ~is_moving)] @ step[~is_moving]
        step[is_moving] = -np.linalg.solve(hessian[np.ix_(is_moving, is_moving)], right_side)
        bounded = step.clip(lowest, highest)
        shares = np.divide(bounded, step, out=np.ones(len(step)), where=bounded != step)
        if shares.min() == 1:
            break
        first_blocked = shares.argmin()
        step[first_blocked] = bounded[first_blocked]
        is_moving[first_blocked] = False
    return step


def scan_variable(linearization: Linearization, point: Point, variable: int, is_confined: bool) -> list[ScanPoint]:
    """Try values of a stepwise variable on a grid, and then on finer grids around the best.

    Args:
        linearization: Predicts the response of the other variables.
        point: The current point, at or near that of `linearization`.
        variable: The index of the variable.
        is_confined: Whether to stay within the declared range.

    Returns:
        The tried values. The first is the current one.
    """
    problem = linearization.problem
    variables = problem.dataset.variables
    parameter = variables.parameters[variables.owners[variable]]
    current = point.coordinates[variable]
    low, high = (0.0, 1.0) if is_confined else (min(0, current - 0.25), max(1, current + 0.25))
    grid = np.linspace(low, high, SCAN_POINT_COUNT)
    spacing = grid[1] - grid[0]
    if parameter.integer and not is_confined:
        neighbors = to_values(parameter, current) + np.array([-1, 1])
        grid = np.append(
            grid, [to_coordinate(parameter, max(value, 1) if parameter.log else value) for value in neighbors]
        )
    scan = [_predict_optimum(linearization, point, is_confined)]
    tried = {float(to_values(parameter, current))}
    for _ in range(3):
        grid = grid.clip(*((0, 1) if is_confined else (variables.lower[variable], variables.upper[variable])))
        values = sorted(set(to_values(parameter, grid).tolist()) - tried)
        if not values:
            break
        tried.update(values)
        coordinates = np.tile(point.coordinates, (len(values), 1))
        coordinates[:, variable] = [to_coordinate(parameter, value) for value in values]
        trials = problem.evaluate_points(coordinates, point.starts)
        scan += [_predict_optimum(linearization, trial, is_confined) for trial in trials]
        costs = np.array([item.cost for item in scan])
        if np.mean(costs < costs.min() + 1e-6) > 0.2 and not parameter.integer:
            break
        grid = scan[costs.argmin()].coordinates[variable] + np.linspace(-spacing, spacing, ZOOM_POINT_COUNT + 2)[1:-1]
        spacing = grid[1] - grid[0]
    return scan


def _predict_optimum(linearization: Linearization, point: Point, is_confined: bool) -> ScanPoint:
    problem = linearization.problem
    products = linearization.compute_products(point.residuals)
    equations = linearization.eliminate_starts(products)
    step = _solve_step(problem, point.coordinates, equations, 1e-6, is_confined)
    squares = products[:, -1, -1].sum() - equations.start_reduction
    squares += np.sum(problem.normalize_starts(linearization.point.starts) ** 2)
    squares += step @ (2 * equations.gradient + equations.hessian @ step)
    size = problem.value_count * point.residuals.shape[1]
    floor = problem.value_count * np.sum(problem.compute_variances(0 * point.residuals) * linearization.weights**2)
    starts = linearization.move_starts(equations, step) + point.starts - linearization.point.starts
    return ScanPoint(point.coordinates + step, starts, float(size * np.log(max(squares, 0) + floor)))
