"""The data of a run's report: the agent's returns, probe actions and estimates on new tasks."""

import contextlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import Controller, ControllerState
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.evaluation.assessment import Assessment, Assessor, Baseline, compare_assessments
from feeler.evaluation.example_episodes import collect_example_episodes
from feeler.evaluation.sampling import sample_trials
from feeler.evaluation.trials import Policy, get_max_trace_count
from feeler.families.family import TEST_SPLIT, Family
from feeler.runs.run import REPORT_DATA_FILE, Run
from feeler.serialization.report_data import StoredReportData, read_report_data, write_report_data

MIN_TRIAL_COUNT = 8
MAX_TRIAL_COUNT = 2048
MAX_PROBE_COUNT = 48
BUDGET_FRACTION_BY_STEP_COST = {"low": 0.1, "high": 0.03}
"""The default number of evaluation steps, as a fraction of the run's training steps."""
ESTIMATE_PART_COUNT = 3
"""An estimate has a value, a lower bound and an upper bound."""


class ReportData(NamedTuple):
    """The trials that a report shows. The first three fields have one row per trial that did not diverge.

    Attributes:
        tasks: The parameter values.
        returns: The return of the scored episode.
        inferred: At the end of the episode, the estimates followed by their lower and their upper bounds; or the
            agent's context, if it makes no estimates.
        probes: The probe's actions in the first few trials, by trial, step and actuator. NaN after the probe ends.
        diverged: The tasks of the trials that diverged.
        diverged_returns: The return that each of those trials is assigned.
        examples: The signals of a typical and of the worst episode, by episode, policy, signal and step.
        summary: The `metrics` of `feeler.eval`, the `period`, and the description of the `examples`. Both this and
            `examples` are None in the cache of an earlier version.
    """

    tasks: np.ndarray
    returns: np.ndarray
    inferred: np.ndarray
    probes: np.ndarray
    diverged: np.ndarray
    diverged_returns: np.ndarray
    examples: np.ndarray | None = None
    summary: dict[str, Any] | None = None

    def get_all_trials(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tasks and the returns of all trials, including those that diverged."""
        return np.concatenate([self.tasks, self.diverged]), np.concatenate([self.returns, self.diverged_returns])


def collect_report_data(
    run: Run, controller: Controller, family: Family, episodes: int | None = None, baseline: Baseline | None = None
) -> ReportData:
    """Evaluate an agent on new tasks from the training ranges of a family.

    Args:
        run: The agent's run.
        controller: The agent.
        family: The family to evaluate on.
        episodes: The number of trials. By default they take a small fraction of the run's training steps.
        baseline: What to compare with. By default it is the neutral action.

    Returns:
        The trials. Estimates are in the columns of `family`, with NaN for parameters that the agent does not estimate.
    """
    trial_count = episodes or _get_default_trial_count(run, family)
    trials = sample_trials(family, TEST_SPLIT, family.parameter_space, trial_count, seed=0)
    max_env_count = None if family.backend.is_jittable else run.config["settings"]["learner"]["envs"]
    keep_traces = trial_count <= get_max_trace_count(family)
    assessor = Assessor(family, trials, keep_traces=keep_traces, max_env_count=max_env_count)
    baseline = baseline or Baseline.create_neutral(family)
    baseline.check_family(family)
    baseline_assessment = assessor.assess_baseline(baseline)
    assessment = assessor.assess_policy(controller, _get_inferred)
    metrics = assessment.metrics
    assessed_policies: list[tuple[Policy, Assessment]] = [(controller, assessment)]
    if baseline_assessment is not None:
        metrics |= compare_assessments(assessment, baseline_assessment, baseline.name, family.loops)
        assessed_policies.append((baseline.policy, baseline_assessment))
    examples, description = collect_example_episodes(family, trials, assessed_policies)

    results = assessment.episodes.results
    inferred = results.extras
    if controller.spec.estimated_parameters is not None:
        inferred = _align_estimates(inferred, controller.spec.estimated_parameters, family.parameter_space)
    is_valid = ~results.diverged
    arrays = {
        "tasks": trials.tasks[is_valid],
        "returns": results.returns[is_valid],
        "inferred": inferred[is_valid],
        "probes": results.probes[is_valid][:MAX_PROBE_COUNT],
        "diverged": trials.tasks[results.diverged],
        "diverged_returns": assessment.returns[results.diverged],
        "examples": examples,
    }
    return ReportData(
        **{name: np.ascontiguousarray(array, float) for name, array in arrays.items()},
        summary={"metrics": metrics, "period": family.period, "examples": description},
    )


def save_report_data(run: Run, parameter_space: ParameterSpace, report_data: ReportData) -> None:
    """Cache `report_data`, whose tasks are from `parameter_space`, in `run`, unless that is read-only."""
    arrays = {name: value for name, value in report_data._asdict().items() if isinstance(value, np.ndarray)}
    with contextlib.suppress(OSError):
        write_report_data(run.path / REPORT_DATA_FILE, StoredReportData(parameter_space, arrays, report_data.summary))


def load_report_data(run: Run) -> tuple[ParameterSpace, ReportData] | None:
    """Return what `save_report_data` cached in `run`, or None if that is missing or incomplete."""
    stored = read_report_data(run.path / REPORT_DATA_FILE)
    if stored is None:
        return None
    parameter_space, arrays, summary = stored
    expected_names = set(ReportData._fields) - ({"summary"} if summary else {"summary", "examples"})
    if arrays.keys() != expected_names or len(arrays["diverged"]) != len(arrays["diverged_returns"]):
        return None
    return parameter_space, ReportData(**arrays, summary=summary)


def _get_default_trial_count(run: Run, family: Family) -> int:
    step_budget = BUDGET_FRACTION_BY_STEP_COST[family.backend.step_cost] * run.steps
    return int(np.clip(step_budget / family.horizon, MIN_TRIAL_COUNT, MAX_TRIAL_COUNT))


def _get_inferred(controller: Controller, state: ControllerState) -> Array:
    estimates = controller.get_estimates(state)
    if estimates is None:
        return controller.get_context(state)
    return jnp.concatenate([estimates.value, estimates.low, estimates.high], axis=1)


def _align_estimates(
    inferred: np.ndarray, estimated_parameters: tuple[Parameter, ...], parameter_space: ParameterSpace
) -> np.ndarray:
    """Reorder estimates of `estimated_parameters` into the columns of `parameter_space`, with NaN where missing."""
    trial_count = len(inferred)
    indices = {(parameter.name, parameter.relative): index for index, parameter in enumerate(estimated_parameters)}
    parts = inferred.reshape(trial_count, ESTIMATE_PART_COUNT, len(indices))
    padded_parts = np.pad(parts, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
    columns = [indices.get((parameter.name, parameter.relative), -1) for parameter in parameter_space.parameters]
    return padded_parts[:, :, columns].reshape(trial_count, ESTIMATE_PART_COUNT * len(columns))
