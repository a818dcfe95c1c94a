"""The Jacobian of a problem, and its normal equations with the segments' starts eliminated."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feeler.identification.fitting.problem import MAX_RESIDUAL, START_PRIOR_DEVIATION, Point, Problem

QUANTIZED_STEP = 0.1
"""The relative difference step for a simulator that rounds its observations."""
ROUGH_STEP = 0.01
"""The relative difference step for a simulator with small jumps, such as those of Coulomb friction."""


class NormalEquations(NamedTuple):
    """Half the Hessian and half the gradient of the cost, with the starts at their optimum, without the prior.

    Attributes:
        hessian: The Gauss-Newton matrix over the variables.
        gradient: The gradient over the variables.
        start_solutions: For each segment, minus the change of its normalized start: a column per unit change of each
            parameter, and one for no change.
        start_reduction: The decrease of the weighted sum of squares from optimizing only the starts.
    """

    hessian: np.ndarray
    gradient: np.ndarray
    start_solutions: np.ndarray
    start_reduction: float


class Linearization:
    """Finite differences at `point`. Segments are independent, so one simulation perturbs an element of every start.

    Args:
        problem: The problem.
        point: The point.
        is_central: Whether to use central differences, which cost twice as much.
        step_factor: The factor on the difference steps.

    Attributes:
        jacobian: The residuals' derivatives by each parameter's coordinate, then by each normalized start element.
        weights: The reciprocal of each element's residual standard deviation.
        is_stepwise: Whether each parameter is an integer or has no effect on one side of its value.
    """

    def __init__(self, problem: Problem, point: Point, is_central: bool = False, step_factor: float = 1.0) -> None:
        dataset = problem.dataset
        variables = dataset.variables
        self.problem = problem
        self.point = point
        self.parameter_count = len(variables.parameters)
        self.weights = problem.compute_variances(point.residuals) ** -0.5
        self.jacobian = np.zeros((*point.residuals.shape, self.parameter_count + problem.is_free.shape[1]))
        is_frozen = dataset.is_frozen[variables.indices[0]]
        columns = np.flatnonzero(np.append(~variables.is_integer & ~is_frozen, problem.is_free.any(axis=0)))
        relative_step = ROUGH_STEP if dataset.is_rough else dataset.model.replayer.difference_step
        relative_step = step_factor * (QUANTIZED_STEP if dataset.profile.is_quantized else relative_step)
        is_central |= dataset.profile.is_quantized or dataset.is_rough
        self.is_stepwise = ~is_frozen
        if not len(columns):
            return
        sides = [self._compute_differences(columns, sign * relative_step) for sign in (1, -1)[: 1 + is_central]]
        has_effect = np.all([side.any(axis=(1, 2)) for side in sides], axis=0)
        self.jacobian[..., columns] = np.moveaxis(sum(sides) * (has_effect / len(sides))[:, None, None], 0, -1)
        self.is_stepwise &= ~self.jacobian[..., : self.parameter_count].any(axis=(0, 1))

    def _compute_differences(self, columns: np.ndarray, relative_step: float) -> np.ndarray:
        """Return the difference quotient of the residuals for each of `columns`. A step past a limit reverses."""
        problem, point = self.problem, self.point
        variables = problem.dataset.variables
        steps = variables.compute_difference_steps(point.coordinates, relative_step)
        targets = point.coordinates + steps
        steps = np.where((targets > variables.upper) | (targets < variables.lower), -steps, steps)
        coordinates = point.coordinates + steps * (variables.owners == columns[:, None])
        start_step = 0.3 * relative_step
        is_perturbed = np.arange(problem.is_free.shape[1]) + self.parameter_count == columns[:, None, None]
        starts = point.starts + start_step * problem.dataset.start_scales * (is_perturbed & problem.is_free)
        residuals = problem.compute_residuals(coordinates, starts)
        is_valid = (np.abs(residuals) < MAX_RESIDUAL) & (np.abs(point.residuals) < MAX_RESIDUAL)
        differences = np.where(is_valid, residuals - point.residuals, 0)
        row_logs = problem.dataset.timeline.log_indices[problem.rows]
        for column, difference in zip(columns, differences, strict=True):
            is_parameter = column < self.parameter_count
            difference /= (
                steps[variables.indices[row_logs, column], None] if is_parameter else start_step / START_PRIOR_DEVIATION
            )
        return differences

    def compute_products(self, residuals: np.ndarray, row_mask: np.ndarray | None = None) -> np.ndarray:
        """Return each segment's Gram matrix of the weighted Jacobian and `residuals`, over the rows in `row_mask`."""
        matrix = np.concatenate([self.jacobian, np.nan_to_num(residuals)[..., None]], axis=2) * self.weights[:, None]
        if row_mask is not None:
            matrix[~row_mask] = 0
        blocks = (matrix[first:stop].reshape(-1, matrix.shape[2]) for first, stop in pairwise(self.problem.offsets))
        return np.array([block.T @ block for block in blocks])

    def eliminate_starts(self, products: np.ndarray, damping: float = 0.0) -> NormalEquations:
        """Reduce the result of `compute_products` by Schur complements, with Marquardt's `damping` on the starts."""
        problem = self.problem
        count = self.parameter_count
        kept = [*range(count), -1]
        start_block = products[:, count:-1, count:-1]
        identity = np.eye(start_block.shape[1])
        has_effect = np.diagonal(start_block, axis1=1, axis2=2) > 0
        start_block = (start_block + identity) * (1 + (damping + 1e-12) * identity)
        cross = products[:, count:-1][..., kept]
        # The prior must not move a saturated element: its zero derivative does not hold over the distance.
        cross[..., -1] += problem.normalize_starts(self.point.starts) * has_effect
        solutions = np.linalg.solve(start_block, cross)
        reductions = cross.swapaxes(1, 2) @ solutions
        reduced = products[:, kept][..., kept] - reductions
        size = len(problem.dataset.variables)
        indices = problem.dataset.variables.indices[problem.log_indices]
        hessian, gradient = np.zeros((size, size)), np.zeros(size)
        np.add.at(hessian, (indices[:, :, None], indices[:, None]), reduced[:, :-1, :-1])
        np.add.at(gradient, indices, reduced[:, :-1, -1])
        return NormalEquations(hessian, gradient, solutions, float(reductions[:, -1, -1].sum()))

    def move_starts(self, equations: NormalEquations, step: np.ndarray) -> np.ndarray:
        """Return the starts that are optimal under `equations` after the variables move by `step`."""
        dataset = self.problem.dataset
        steps = step[dataset.variables.indices[self.problem.log_indices]]
        changes = (equations.start_solutions[..., :-1] @ steps[..., None])[..., 0] + equations.start_solutions[..., -1]
        return self.point.starts - changes * START_PRIOR_DEVIATION * dataset.start_scales * self.problem.is_free

    def predict_residuals(self, equations: NormalEquations, step: np.ndarray) -> np.ndarray:
        """Return the residuals after the variables move by `step`, with the starts optimal under `equations`."""
        problem = self.problem
        start_steps = problem.normalize_starts(self.move_starts(equations, step))
        start_steps -= problem.normalize_starts(self.point.starts)
        steps = np.hstack([step[problem.dataset.variables.indices[problem.log_indices]], start_steps])
        return self.point.residuals + np.einsum("rec,rc->re", self.jacobian, np.repeat(steps, problem.lengths, axis=0))
