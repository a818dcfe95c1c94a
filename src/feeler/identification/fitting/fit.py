"""The entry point of fitting."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.families.family import Family
from feeler.identification.fitting.comparison import (
    compare_logs,
    judge_logs,
    list_notes,
    list_observation_names,
    require_replayable,
)
from feeler.identification.fitting.estimates import describe_noise, describe_parameter
from feeler.identification.fitting.model import ReplayModel
from feeler.identification.fitting.problem import Dataset
from feeler.identification.fitting.profile import profile_simulator
from feeler.identification.fitting.progress import ProgressReporter
from feeler.identification.fitting.quantization import describe_quantization
from feeler.identification.fitting.result import FitProgress, FitResult, ParameterFit
from feeler.identification.fitting.search import Search, Solution
from feeler.identification.fitting.uncertainty import estimate_uncertainty, widen_intervals
from feeler.identification.fitting.variables import is_noise_parameter, is_quantization_parameter
from feeler.identification.trajectory_csv import Trajectory
from feeler.utils.errors import InputError

MAX_PARAMETER_COUNT = 40
MAX_LOG_COUNT = 100
MAX_ROW_COUNT = 500_000
MIN_ROW_COUNT = 10
MAX_JACOBIAN_SIZE = 60_000_000
"""The limit on rows times observation elements times parameters and state elements. It bounds the memory at 3 GB."""


def fit_family(
    family: Family,
    logs: Mapping[str, Trajectory],
    held_out_logs: Mapping[str, Trajectory] | None = None,
    on_progress: Callable[[FitProgress], None] | None = None,
) -> FitResult:
    """Find the parameter values with which the family's simulator reproduces `logs`. The result is deterministic.

    Args:
        family: The family. Each parameter whose bounds differ is fitted, and the search starts within them.
        logs: The logs to fit, by name: from `read_trajectory`, with `family.spaces` and `family.period`.
        held_out_logs: Logs that are only compared with the fitted simulator, by name.
        on_progress: Called after each batch of simulations.

    Returns:
        The estimates, and each log beside its simulation.

    Raises:
        InputError: If no parameter varies, a limit is exceeded, or the simulator cannot start where a log starts.
    """
    _check_limits(family, logs, held_out_logs or {})
    reporter = ProgressReporter(on_progress)
    with contextlib.closing(ReplayModel(family)) as model:
        reporter.start_stage("testing the simulator", 0.0)
        profile = profile_simulator(model, list(logs.values()))
        dataset = Dataset(model, profile, logs, reporter.report_batch)
        held_out_dataset = Dataset(model, profile, held_out_logs, reporter.report_batch) if held_out_logs else None
        for item in filter(None, (dataset, held_out_dataset)):
            _check_size(item)
        search = Search(dataset, reporter.start_stage)
        solution = search.solve(np.full(len(dataset.variables), 0.5))
        require_replayable(solution)
        reporter.start_stage("computing intervals", 0.85, solution.point)
        parameters, correlations = _estimate_parameters(solution, search.solve_in_blocks(solution))
        log_fits = compare_logs(solution, logs, is_held_out=False)
        failures, differences = judge_logs(solution, list(logs))
        if held_out_logs and held_out_dataset:
            reporter.start_stage("simulating held-out logs", 0.92)
            held_out_solution = _solve_held_out(held_out_dataset, solution)
            log_fits += compare_logs(held_out_solution, held_out_logs, is_held_out=True)
            held_out_failures, held_out_differences = judge_logs(held_out_solution, list(held_out_logs))
            failures += held_out_failures
            differences += held_out_differences
        reporter.start_stage("done", 1.0)
        return FitResult(
            parameters=parameters,
            correlations=correlations,
            logs=tuple(log_fits),
            observation_names=list_observation_names(family),
            is_fitted_observation=profile.is_compared,
            explains_data=not failures,
            notes=(*failures, *differences, *list_notes(solution)),
            simulated_step_count=model.step_count,
        )


def _check_limits(family: Family, logs: Mapping[str, Trajectory], held_out_logs: Mapping[str, Trajectory]) -> None:
    parameter_count = len(family.parameter_space.varying_indices)
    if not parameter_count:
        raise InputError(f"No parameter of {family.name} varies, so there is nothing to fit. Give one a range.")
    if not logs:
        raise InputError("There is no log to fit. Pass at least one.")
    for name, log in (*logs.items(), *held_out_logs.items()):
        if len(log.observations) < MIN_ROW_COUNT:
            raise InputError(
                f"{name} has {len(log.observations)} rows. A fit needs at least {MIN_ROW_COUNT} in each log."
            )
    all_logs = [*logs.values(), *held_out_logs.values()]
    for subject, count, limit, remedy in (
        ("varying parameters", parameter_count, MAX_PARAMETER_COUNT, "Tie some, or give them equal bounds"),
        ("logs", len(all_logs), MAX_LOG_COUNT, "Pass fewer, or join them with an episode column"),
        ("rows", sum(len(log.observations) for log in all_logs), MAX_ROW_COUNT, "Pass a part of the logs"),
    ):
        if count > limit:
            raise InputError(f"The fit has {count:,} {subject}, over the limit of {limit:,}. {remedy}.")


def _check_size(dataset: Dataset) -> None:
    row_count, element_count = dataset.measured.shape
    unknown_count = len(dataset.variables.parameters) + len(dataset.start_scales)
    max_row_count = MAX_JACOBIAN_SIZE // (element_count * max(1, unknown_count))
    if row_count > max_row_count:
        raise InputError(
            f"The logs have {row_count:,} rows. With {element_count} observation elements and {unknown_count} "
            f"parameters and state elements, the limit is {max_row_count:,}. Pass a part of the logs."
        )


def _estimate_parameters(
    solution: Solution, block_solution: Solution | None
) -> tuple[tuple[ParameterFit, ...], np.ndarray]:
    """Return `FitResult.parameters` and `FitResult.correlations`."""
    problem, point = solution.problem, solution.point
    variables = problem.dataset.variables
    space = problem.dataset.model.family.parameter_space
    varying = [space.parameters[index] for index in space.varying_indices]
    uncertainty = estimate_uncertainty(problem, point)
    if block_solution is not None:
        block_uncertainty = estimate_uncertainty(block_solution.problem, block_solution.point)
        uncertainty = widen_intervals(uncertainty, point.coordinates, block_uncertainty)

    def describe_estimate(parameter: Parameter) -> ParameterFit:
        if is_noise_parameter(parameter):
            return describe_noise(problem, point, parameter)
        if is_quantization_parameter(parameter):
            return describe_quantization(problem.dataset, parameter)
        return describe_parameter(problem, point, uncertainty, variables.parameters.index(parameter))

    fits = tuple(map(describe_estimate, varying))
    searched = np.array([varying.index(parameter) for parameter in variables.parameters], int)
    membership = variables.owners == np.arange(len(searched))[:, None]
    sums = membership @ uncertainty.correlations @ membership.T
    correlations = np.eye(len(varying))
    correlations[np.ix_(searched, searched)] = (sums / np.sqrt(np.outer(np.diag(sums), np.diag(sums)))).clip(-1, 1)
    return fits, correlations


def _solve_held_out(dataset: Dataset, solution: Solution) -> Solution:
    """Fit only the starts and the per-log variables of `dataset`, with the shared variables of `solution`."""
    fitted = solution.problem.dataset
    dataset.is_frozen = ~dataset.variables.is_per_log
    dataset.is_rough = fitted.is_rough
    dataset.is_free_at_reset = fitted.is_free_at_reset.copy()
    coordinates = solution.point.coordinates[fitted.variables.indices[0]][dataset.variables.owners]
    return Search(dataset, lambda *_: None).solve(coordinates, solution.length)
