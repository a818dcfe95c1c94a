"""Comparison of a solution's simulation with the logs, and the conclusions from it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feeler.core.column_names import get_column_names
from feeler.families.family import Family
from feeler.identification.fitting.problem import ERROR_FLOOR, Point, Problem
from feeler.identification.fitting.residuals import compute_deviation, compute_rms, estimate_white_noise
from feeler.identification.fitting.result import LogFit
from feeler.identification.fitting.search import (
    MAX_RELATIVE_ERROR,
    Solution,
    has_wrong_start,
    measure_correlation_time,
    measure_relative_errors,
    measure_variation,
)
from feeler.identification.fitting.solver import Effort, minimize_cost
from feeler.identification.fitting.variables import to_values
from feeler.identification.trajectory_csv import Trajectory
from feeler.utils.errors import InputError

FULL_ERROR_LENGTH = 128
"""A wrong model has less time to deviate in segments shorter than this, so the limit on their error is lower."""
MAX_RUN_DIFFERENCE = 0.15
"""The relative change of the parameters that counts as a difference between runs, and not as a wrong model."""
MAX_SEED_EFFECT = 0.05


def list_observation_names(family: Family) -> tuple[str, ...]:
    """Return a name for each element of the flat observation of `family`. A category is `NAME=VALUE`."""
    columns = iter(get_column_names(family.spaces.observations, family.spaces.actions)[0])
    names: list[str] = []
    for field in family.spaces.observations.fields:
        if field.categories:
            column = next(columns)
            names += [f"{column}={field.first + index}" for index in range(field.categories)]
        else:
            names += [next(columns) for _ in range(field.size)]
    return tuple(names)


def compare_logs(solution: Solution, logs: Mapping[str, Trajectory], is_held_out: bool) -> list[LogFit]:
    """Return each of `logs` beside its simulation in `solution`, marked with `is_held_out`."""
    problem, point = solution.problem, solution.point
    dataset = problem.dataset
    variables = dataset.variables
    is_compared = dataset.profile.is_compared
    simulated = np.full(dataset.timeline.observations.shape, np.nan)
    simulated[problem.rows] = problem.simulate(point.coordinates[None], point.starts[None])[0]
    simulated = np.where(is_compared, simulated, dataset.timeline.observations)
    errors = np.full(simulated.shape, np.nan)
    errors[np.ix_(problem.rows, is_compared)] = point.residuals * dataset.scales
    fits = []
    for (name, log), rows, indices in zip(logs.items(), dataset.timeline.log_rows, variables.indices, strict=True):
        measured = log.observations.astype(float)
        rms_errors = compute_rms(errors[rows])
        deviations = compute_deviation(measured)
        per_log_values = {
            parameter.name: float(to_values(parameter, point.coordinates[index]))
            for parameter, index in zip(variables.parameters, indices, strict=True)
            if variables.is_per_log[index]
        }
        fit = LogFit(
            name=name,
            is_held_out=is_held_out,
            steps=np.arange(len(rows)) + np.cumsum(log.gap_lengths),
            period=log.period,
            actions=log.actions.reshape(len(rows), -1),
            measured=measured,
            simulated=np.where(np.isfinite(simulated[rows]), simulated[rows], np.nan),
            segment_starts=np.flatnonzero(np.isin(rows, problem.first_rows)),
            rms_errors=rms_errors,
            relative_errors=rms_errors / np.where(deviations > 0, deviations, np.nan),
            per_log_values=per_log_values,
        )
        fits.append(fit)
    return fits


def judge_logs(solution: Solution, log_names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a sentence for each of the logs `log_names` that `solution` does not reproduce.

    Returns:
        The sentences on the logs that the model does not explain, and on those that it does with other values.
    """
    problem, point = solution.problem, solution.point
    dataset = problem.dataset
    names = np.array(list_observation_names(dataset.model.family))[dataset.profile.is_compared]
    row_logs = dataset.timeline.log_indices[problem.rows]
    max_error = MAX_RELATIVE_ERROR
    failures, differences = [], []
    if len(problem.segments) > len(dataset.timeline.stretches):
        max_error *= min(1, np.sqrt(solution.length / FULL_ERROR_LENGTH))
        if not dataset.is_frozen.any() and _is_better_without_actions(solution):
            failures.append(
                f"The model does not explain {', '.join(log_names)}: its error is lower with a constant action than "
                "with the logged one. Check the action's sign, units and column, or declare action.delay."
            )
    overall_variation = measure_variation(problem)
    for log_index, log_name in enumerate(log_names):
        is_member = problem.log_indices == log_index
        log_problem = Problem(dataset, problem.segments[is_member])
        # An element that one log hardly excites is judged by its variation in all logs.
        variation = np.maximum(measure_variation(log_problem), overall_variation)
        errors = measure_relative_errors(log_problem, point.residuals[row_logs == log_index], variation)
        if errors.max() <= max_error:
            continue
        finding = f"the error of {names[errors.argmax()]} is {errors.max():.0%} of its variation"
        if errors.max() <= 2 * max_error:
            residuals = _refit_nearby(log_problem, point.coordinates, point.starts[is_member])
            if measure_relative_errors(log_problem, residuals, variation).max() <= 0.7 * max_error:
                differences.append(
                    f"In {log_name} {finding}. Values within {MAX_RUN_DIFFERENCE:.0%} of the estimates explain it, so "
                    "the system differs between runs. Fit all logs together, and the new ranges allow for that."
                )
                continue
        failures.append(
            f"The model does not explain {log_name}: {finding}. Check the units, the signs and the columns, or add "
            "what the model lacks, such as action.delay."
        )
    return failures, differences


def _refit_nearby(problem: Problem, coordinates: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the residuals of `problem` at the best values within `MAX_RUN_DIFFERENCE` of `coordinates`."""
    dataset = copy.copy(problem.dataset)
    dataset.is_frozen = np.zeros_like(dataset.is_frozen)
    dataset.variables = dataset.variables.restrict_bounds(coordinates, MAX_RUN_DIFFERENCE)
    return _refit(Problem(dataset, problem.segments), coordinates, starts).residuals


def _is_better_without_actions(solution: Solution) -> bool:
    """Return whether a constant action clearly lowers the cost of `solution`. Short segments can hide a wrong sign."""
    problem, point = solution.problem, solution.point
    if problem.dataset.model.is_discrete or measure_correlation_time(point) == 1:
        return False
    dataset = copy.copy(problem.dataset)
    actions = dataset.timeline.actions
    dataset.timeline = replace(dataset.timeline, actions=np.broadcast_to(actions.mean(axis=0), actions.shape))
    other = _refit(Problem(dataset, problem.segments), point.coordinates, point.starts)
    return other.cost < point.cost - 0.2 * point.residuals.size


def _refit(problem: Problem, coordinates: np.ndarray, starts: np.ndarray) -> Point:
    (point,) = problem.evaluate_points(coordinates[None], starts)
    return minimize_cost(problem, point, Effort(max_iterations=6, tolerance=5e-3, max_scan_rounds=0))


def require_replayable(solution: Solution) -> None:
    """Raise `InputError` if `solution` depends on the simulator's random numbers, or cannot start as the logs do."""
    problem, point = solution.problem, solution.point
    dataset = problem.dataset
    reseeded = problem.compute_residuals(point.coordinates[None], point.starts[None], seed=1)[0]
    seed_effects = compute_rms(reseeded - point.residuals)
    if (seed_effects > np.maximum(MAX_SEED_EFFECT, 0.7 * compute_rms(point.residuals))).any():
        raise InputError(
            f"The simulation changes by {seed_effects.max():.0%} of the logs' standard deviation with its seed, so a "
            "log cannot be replayed. Turn off the simulator's random disturbances for the fit. If reset() is random, "
            "give the environment a start_from_observation(observation) method that sets its whole state."
        )
    first_errors = np.abs(point.residuals[problem.offsets[:-1][problem.is_episode_start]])
    if not dataset.state_count and has_wrong_start(solution) and first_errors.max() > MAX_RELATIVE_ERROR:
        raise InputError(
            f"The first step after reset() differs from the log by {first_errors.max():.2g} standard deviations, and "
            "the environment's state is not in numeric attributes. Give it a start_from_observation(observation) "
            "method, or declare its initial state as parameters with per_log = true."
        )


def list_notes(solution: Solution) -> list[str]:
    """Return the sentences that state how `solution` was obtained and how to read it."""
    problem, point = solution.problem, solution.point
    dataset = problem.dataset
    is_compared = dataset.profile.is_compared
    names = np.array(list_observation_names(dataset.model.family))
    notes = []
    if not is_compared.all():
        notes.append(f"Did not compare {', '.join(names[~is_compared])}: parameters and actions do not determine them.")
    if len(problem.segments) > len(dataset.timeline.stretches):
        notes.append(f"Restarted the simulation every {solution.length:,} steps, because it amplifies errors.")
    if solution.is_start_released:
        notes.append("The logs do not start in the state that reset() gives, so their start states were fitted.")
    if dataset.profile.is_quantized:
        notes.append("The simulator rounds its observations, which widens the intervals. Turn that off for the fit.")
    if dataset.timeline.outlier_count:
        notes.append(f"Ignored {dataset.timeline.outlier_count:,} rows that are far from both of their neighbors.")
    if dataset.timeline.guessed_action_count:
        notes.append(f"Interpolated the action in {dataset.timeline.guessed_action_count:,} missing steps.")
    if measure_correlation_time(point) > 1:
        ratios = compute_rms(point.residuals) / estimate_white_noise(point.residuals).clip(min=ERROR_FLOOR)
        notes.append(
            f"The residuals are correlated, and those of {names[is_compared][ratios.argmax()]} are {ratios.max():.3g} "
            "times its noise: the model is not exact, and the intervals are widened for that."
        )
    return notes
