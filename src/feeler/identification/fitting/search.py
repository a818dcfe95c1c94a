"""The global search: several starting points on short segments, which then grow as far as the dynamics allow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeler.identification.fitting.linearization import Linearization
from feeler.identification.fitting.problem import ERROR_FLOOR, Dataset, Point, Problem
from feeler.identification.fitting.residuals import compute_rms, estimate_correlation_times, estimate_white_noise
from feeler.identification.fitting.solver import Effort, minimize_cost

FIRST_SEGMENT_LENGTH = 12
LENGTH_FACTOR = 4
MAX_GROWTH = 300.0
"""The largest factor by which a segment may amplify an error of its start."""
MAX_INEXACT_GROWTH = 30.0
"""The same limit for a model that is not exact. Shorter segments are more biased by unmodeled lag and friction."""
MAX_RELATIVE_ERROR = 0.25
"""The model explains a log if its error beyond noise is at most this share of the log's variation."""
MAX_EXACT_ERROR = 0.3
MAX_STABLE_GROWTH = 1.5
"""An error of the start has stopped growing if it grows by less than this after the first quarter of a segment."""
CANDIDATE_COUNT = 64
MIN_SEGMENT_COUNT = 8
SUBSET_ROW_COUNT = 2500
SUBSET_SEGMENT_COUNT = 48
RESTART_STEP_BUDGET = 2_500_000
"""The approximate number of steps that further starting points may take, if the first solution leaves an error."""
_CANDIDATE_EFFORT = Effort(max_iterations=8, tolerance=5e-3, max_scan_rounds=1, is_confined=True)
_STAGE_EFFORT = Effort(max_iterations=10, tolerance=5e-3, max_scan_rounds=2)
_COMPARISON_EFFORT = Effort(max_iterations=10, tolerance=1e-3, max_scan_rounds=0)
_FINAL_EFFORT = Effort(max_iterations=30, tolerance=5e-5)

type StageCallback = Callable[[str, float, Point | None], None]
"""Receives the name of the next stage, the completed share of the search, and the best point."""


class Solution(NamedTuple):
    """The result of a search.

    Attributes:
        problem: The problem with the final segments.
        point: Its minimum.
        length: The nominal length of the segments.
        is_start_released: Whether episodes start in a fitted state, because the state of `reset` contradicts the logs.
    """

    problem: Problem
    point: Point
    length: int
    is_start_released: bool = False


def measure_correlation_time(point: Point) -> float:
    """Return the longest autocorrelation time among the elements of the residuals of `point`, beyond rounding."""
    times = estimate_correlation_times(point.residuals)
    return float(np.where(compute_rms(point.residuals) > ERROR_FLOOR, times, 1).max())


def measure_variation(problem: Problem) -> np.ndarray:
    """Return the standard deviation of each element within the segments of `problem`, in the units of residuals."""
    sums = np.add.reduceat(np.nan_to_num(problem.measured), problem.offsets[:-1])
    counts = np.add.reduceat(np.isfinite(problem.measured).astype(int), problem.offsets[:-1])
    means = np.repeat(sums / counts.clip(min=1), problem.lengths, axis=0)
    return compute_rms(problem.measured - means) / problem.dataset.scales


def measure_relative_errors(problem: Problem, residuals: np.ndarray, variation: np.ndarray) -> np.ndarray:
    """Return the size of each element's `residuals` in `problem` beyond white noise, relative to `variation`."""
    noise = np.minimum(estimate_white_noise(residuals), estimate_white_noise(problem.measured) / problem.dataset.scales)
    excess = np.sqrt((compute_rms(residuals) ** 2 - noise**2).clip(min=0))
    excess *= (estimate_correlation_times(residuals) > 1) | (excess > noise)
    return excess / np.maximum(variation, np.maximum(3 * noise, 0.01))


def is_exact(problem: Problem, point: Point) -> bool:
    """Return whether the residuals of `point` are white, and small beside the variation within the segments."""
    is_small = compute_rms(point.residuals) < MAX_EXACT_ERROR * measure_variation(problem)
    return bool(is_small.any()) and measure_correlation_time(point) == 1


def count_undetermined_variables(solution: Solution) -> int:
    """Return how many variables of `solution`, frozen or not, have a standard error over a quarter of their range."""
    dataset = solution.problem.dataset
    is_frozen, dataset.is_frozen = dataset.is_frozen, np.zeros_like(dataset.is_frozen)
    linearization = Linearization(solution.problem, solution.point)
    dataset.is_frozen = is_frozen
    hessian = linearization.eliminate_starts(linearization.compute_products(solution.point.residuals)).hessian
    covariance = np.linalg.inv(hessian + np.diag(1 + 1e-12 * np.abs(np.diag(hessian))))
    return int(np.sum(np.diag(covariance) > 0.25**2))


class Search:
    """A search on `dataset`, which reports its stages to `on_stage`."""

    def __init__(self, dataset: Dataset, on_stage: StageCallback) -> None:
        self._dataset = dataset
        self._on_stage = on_stage
        self._full_length = int(np.ptp(dataset.timeline.stretches, axis=1).max())
        self._fitted_starts = dataset.start_guesses.copy()
        self._subset_factor = 2 if dataset.model.replayer.is_compiled else 1

    def solve(self, coordinates: np.ndarray, min_length: int = 0) -> Solution:
        """Run the search.

        Args:
            coordinates: The values of the frozen variables.
            min_length: The segments grow at least to this length, and then as far as the dynamics allow.

        Returns:
            The solution.
        """
        dataset = self._dataset
        solution = self._solve_stages(coordinates, min_length)
        is_releasable = ~dataset.profile.is_set_by_parameter[dataset.profile.is_fitted_state]
        is_free_at_reset = dataset.is_free_at_reset.copy()
        has_start_error = has_wrong_start(solution)
        is_inexact = has_start_error or measure_correlation_time(solution.point) > 1
        if not is_inexact or is_free_at_reset[: dataset.state_count][is_releasable].all():
            return solution
        dataset.is_free_at_reset[: dataset.state_count] |= is_releasable
        if has_start_error:
            released = self._solve_stages(coordinates, min_length)
        else:
            problem = Problem(dataset, solution.problem.segments)
            point = self._minimize(problem, solution.point.coordinates, _STAGE_EFFORT)
            released = solution._replace(problem=problem, point=point)
        error_ratios = compute_rms(released.point.residuals) / compute_rms(solution.point.residuals).clip(ERROR_FLOOR)
        if error_ratios.min() < (0.9 if has_start_error else 0.5) and not _is_release_harmful(solution, released):
            point = minimize_cost(released.problem, released.point, _FINAL_EFFORT)
            return released._replace(point=point, is_start_released=True)
        dataset.is_free_at_reset = is_free_at_reset
        return solution

    def solve_in_blocks(self, solution: Solution) -> Solution | None:
        """Repeat the fit with about `MIN_SEGMENT_COUNT` segments, if `solution` has fewer and correlated residuals.

        A model error accumulates along a segment, so the parts of one segment are not independent evidence.
        """
        dataset = self._dataset
        length = len(solution.problem.rows) // MIN_SEGMENT_COUNT
        is_applicable = dataset.profile.can_restart and length >= FIRST_SEGMENT_LENGTH * LENGTH_FACTOR
        is_applicable &= len(solution.problem.segments) <= MIN_SEGMENT_COUNT / 2
        if not is_applicable or measure_correlation_time(solution.point) == 1:
            return None
        problem = Problem(dataset, dataset.split_segments(length))
        effort = _STAGE_EFFORT._replace(max_scan_rounds=0)
        return Solution(problem, self._minimize(problem, solution.point.coordinates, effort), length)

    def _solve_stages(self, coordinates: np.ndarray, min_length: int) -> Solution:
        dataset = self._dataset
        dataset.prior_weight = 1.0
        length = self._full_length
        if dataset.profile.can_restart:
            # A segment needs several values for each element of its start.
            length = FIRST_SEGMENT_LENGTH
            while length * len(dataset.scales) < 3 * dataset.state_count:
                length *= LENGTH_FACTOR
        self._on_stage("searching", 0.0, None)
        problem = self._create_subset_problem(length)
        point = self._try_starting_points(problem, self._sample_candidates(coordinates, 0), 3)
        point = self._minimize(problem, point.coordinates, _STAGE_EFFORT)
        if length < self._full_length and is_exact(problem, point):
            problem, point, length, _ = self._skip_stages(Solution(problem, point, length))
        has_restarted = False
        earlier_coordinates = []
        while length < self._full_length:
            self._on_stage("lengthening segments", 0.15 + 0.3 * math.log(length, self._full_length), point)
            next_length = min(length * LENGTH_FACTOR, self._full_length)
            if not has_restarted and next_length > 2 * self._subset_factor * SUBSET_ROW_COUNT:
                point, has_restarted = self._restart_search(problem, point), True  # longer segments cost too much
            longer = self._lengthen_segments(Solution(problem, point, length), is_forced=length < min_length)
            if longer is None:
                break
            earlier_coordinates.append(point.coordinates)
            problem, point, length, _ = longer
        self._on_stage("trying other starting points", 0.45, point)
        point = self._try_long_differences(problem, point)
        if not has_restarted:
            point = self._restart_search(problem, point)
        elif self._is_improvable(point):  # a model error adds minima as the segments grow
            others = [self._minimize(problem, item, _COMPARISON_EFFORT) for item in earlier_coordinates[-3:-1]]
            point = min([point, *others], key=lambda item: item.cost)
            self._store_starts(problem, point)
        self._on_stage("refining", 0.7, point)
        problem = Problem(dataset, dataset.split_segments(length))
        if len(problem.rows) > len(point.residuals):
            point = self._minimize(problem, point.coordinates, _STAGE_EFFORT._replace(max_scan_rounds=0))
        dataset.prior_weight = measure_correlation_time(point)
        return Solution(problem, self._minimize(problem, point.coordinates, _FINAL_EFFORT), length)

    def _is_improvable(self, point: Point) -> bool:
        return measure_correlation_time(point) > 1 and not self._dataset.is_frozen.all()

    def _restart_search(self, problem: Problem, point: Point) -> Point:
        """Return the best of `point` and of the minima from new starting points, if `point` leaves more than noise."""
        if not self._is_improvable(point):
            return point
        dataset = self._dataset
        steps_per_start = 25 * len(problem.rows) * (len(dataset.variables.parameters) + 3) * (1 + dataset.is_rough)
        start_count = int(np.clip(RESTART_STEP_BUDGET // steps_per_start, 1, 8))
        other = self._try_starting_points(problem, self._sample_candidates(point.coordinates, 1), start_count)
        point = min(point, minimize_cost(problem, other, _STAGE_EFFORT), key=lambda item: item.cost)
        self._store_starts(problem, point)
        return point

    def _try_long_differences(self, problem: Problem, point: Point) -> Point:
        """Minimize with short and then with long differences, and keep the long ones if they get further."""
        dataset = self._dataset
        if dataset.is_rough or dataset.profile.is_quantized or not self._is_improvable(point):
            return point
        point = minimize_cost(problem, point, _COMPARISON_EFFORT)
        dataset.is_rough = True
        other = minimize_cost(problem, point, _COMPARISON_EFFORT)
        dataset.is_rough = other.cost < point.cost - _STAGE_EFFORT.tolerance * point.residuals.size
        return other

    def _skip_stages(self, current: Solution) -> Solution:
        """Return the solution with whole episodes if they are stable and leave only noise, and otherwise `current`."""
        if not self._is_stable(current.point.coordinates):
            return current
        saved_starts = self._fitted_starts.copy()
        problem = self._create_subset_problem(self._full_length)
        point = self._minimize(problem, current.point.coordinates, _STAGE_EFFORT._replace(max_iterations=4))
        if is_exact(problem, point):
            return Solution(problem, point, self._full_length)
        self._fitted_starts = saved_starts
        return current

    def _lengthen_segments(self, current: Solution, is_forced: bool) -> Solution | None:
        """Return the solution with longer segments; None if they amplify errors too much and `is_forced` is false."""
        length = current.length * LENGTH_FACTOR
        problem = self._create_subset_problem(length)
        total_growth, late_growth = self._measure_growth(problem, current.point.coordinates)
        if total_growth > MAX_GROWTH and not is_forced:
            return None
        saved_starts = self._fitted_starts.copy()
        point = self._minimize(problem, current.point.coordinates, _STAGE_EFFORT)
        previous_variances = current.problem.compute_variances(current.point.residuals)
        has_doubled = (problem.compute_variances(point.residuals) > 2 * previous_variances).any()
        error = measure_relative_errors(problem, point.residuals, measure_variation(problem)).max()
        is_unstable = late_growth > 1.25 * LENGTH_FACTOR and (total_growth > MAX_INEXACT_GROWTH or error > 0.15)
        is_drifting = late_growth > MAX_STABLE_GROWTH and error > 0.2
        if has_doubled and (is_unstable or is_drifting) and not is_forced and not self._is_stable(point.coordinates):
            self._fitted_starts = saved_starts
            return None
        return Solution(problem, point, length)

    def _is_stable(self, coordinates: np.ndarray) -> bool:
        """Return whether an error of the start stops growing within whole episodes, as it does after a lag."""
        total_growth, late_growth = self._measure_growth(self._create_subset_problem(self._full_length), coordinates)
        return total_growth < MAX_GROWTH and late_growth < MAX_STABLE_GROWTH

    def _measure_growth(self, problem: Problem, coordinates: np.ndarray) -> tuple[float, float]:
        """Return the amplification of an error of the start: since the first steps, and since the first quarter."""
        is_free = problem.is_free.copy()
        problem.is_free[:, : self._dataset.state_count] = True
        starts = self._fitted_starts[problem.first_rows]
        directions = np.random.default_rng(0).choice([-1, 1], starts.shape) * self._dataset.start_scales
        step = 0.03 if self._dataset.profile.is_quantized else 0.3 * self._dataset.model.replayer.difference_step
        residuals = problem.compute_residuals(
            np.tile(coordinates, (2, 1)), np.array([starts, starts + step * directions])
        )
        problem.is_free = is_free
        errors = np.linalg.norm(np.nan_to_num(residuals[1] - residuals[0]), axis=1) + 0.01 * step
        growths = [
            (part.max() / part[:FIRST_SEGMENT_LENGTH].max(), part.max() / part[: 1 + len(part) // LENGTH_FACTOR].max())
            for part in np.split(errors, problem.offsets[1:-1])
        ]
        total_growth, late_growth = np.quantile(growths, 0.9, axis=0)
        return total_growth, late_growth

    def _create_subset_problem(self, length: int) -> Problem:
        """Return a problem with evenly spaced segments of `length` steps, if all would exceed the subset's size."""
        segments = self._dataset.split_segments(length)
        log_indices = self._dataset.timeline.log_indices[segments[:, 0]]
        row_count = self._subset_factor * min(SUBSET_ROW_COUNT, SUBSET_SEGMENT_COUNT * length)
        share = row_count / np.ptp(segments, axis=1).sum()
        if share < 0.75:
            groups = [segments[log_indices == index] for index in np.unique(log_indices)]
            segments = np.concatenate(
                [
                    group[np.linspace(0, len(group) - 1, int(np.ceil(share * len(group)))).astype(int)]
                    for group in groups
                ]
            )
        return Problem(self._dataset, segments)

    def _sample_candidates(self, coordinates: np.ndarray, seed: int) -> np.ndarray:
        variables = self._dataset.variables
        if self._dataset.is_frozen.all():
            return coordinates[None]
        strata = np.tile((np.arange(CANDIDATE_COUNT)[:, None] + 0.5) / CANDIDATE_COUNT, len(variables.parameters))
        samples = np.random.default_rng(seed).permuted(strata, axis=0)[:, variables.owners]  # a Latin hypercube
        samples[0] = 0.5
        return np.where(self._dataset.is_frozen, coordinates, samples)

    def _try_starting_points(self, problem: Problem, candidates: np.ndarray, start_count: int) -> Point:
        """Minimize from the best `start_count` of `candidates`, until one leaves only noise, and return the best."""
        points = sorted(problem.evaluate_points(candidates, problem.start_guesses), key=lambda item: item.cost)
        effort = _CANDIDATE_EFFORT._replace(is_confined=not self._dataset.is_frozen.any())
        if problem.lengths.max() > FIRST_SEGMENT_LENGTH * LENGTH_FACTOR:
            effort = effort._replace(max_iterations=16)
        minima = []
        for point in points[:start_count]:
            minima.append(minimize_cost(problem, point, effort))
            if is_exact(problem, minima[-1]):
                break
        best = min(minima, key=lambda item: item.cost)
        self._store_starts(problem, best)
        return best

    def _minimize(self, problem: Problem, coordinates: np.ndarray, effort: Effort) -> Point:
        """Minimize from `coordinates`, with each segment's fitted or guessed start, whichever has the lower error."""
        options = np.array([self._fitted_starts[problem.first_rows], problem.start_guesses])
        options[0, :, self._dataset.state_count :] = np.where(
            np.isin(problem.first_rows, self._dataset.timeline.stretches[:, 0])[:, None], options[0], options[1]
        )[:, self._dataset.state_count :]
        residuals = problem.compute_residuals(np.tile(coordinates, (2, 1)), options)
        errors = np.add.reduceat(np.nansum(residuals**2, axis=2), problem.offsets[:-1], axis=1)
        starts = options[errors.argmin(axis=0), np.arange(errors.shape[1])]
        point = minimize_cost(problem, problem.evaluate_points(coordinates[None], starts)[0], effort)
        self._store_starts(problem, point)
        return point

    def _store_starts(self, problem: Problem, point: Point) -> None:
        self._fitted_starts[problem.first_rows] = point.starts


def _is_release_harmful(solution: Solution, released: Solution) -> bool:
    """Return whether `solution` explains the logs, and the fitted starts of `released` hide a parameter's effect.

    In a step test, only the start at rest separates the gain from the ambient value.
    """
    problem = solution.problem
    errors = measure_relative_errors(problem, solution.point.residuals, measure_variation(problem))
    if errors.max() > MAX_RELATIVE_ERROR:
        return False
    return count_undetermined_variables(released) > count_undetermined_variables(solution)


def has_wrong_start(solution: Solution) -> bool:
    """Return whether the first simulated step of some episode of `solution` is far from the log."""
    problem = solution.problem
    first_residuals = solution.point.residuals[problem.offsets[:-1][problem.is_episode_start]]
    return bool((np.abs(first_residuals) > 5 * estimate_white_noise(solution.point.residuals) + 0.05).any())
