"""Aggregating the scores of a study's runs over seeds."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feeler.evaluation.assessment import SplitMetrics
from feeler.evaluation.statistics import (
    compute_bootstrap_interval,
    compute_interquartile_mean,
    compute_mean_interval,
    find_first_crossing,
)
from feeler.runs.training_loop import DIVERGENCE_MESSAGE
from feeler.serialization.documents import FORMAT_VERSION
from feeler.studies.planning import PlannedRun, StudyPlan
from feeler.studies.scoring import Scores
from feeler.utils.errors import InputError


def summarize_study(plan: StudyPlan, failures: Mapping[Path, str]) -> dict[str, Any]:
    """Summarize each arm that has a finished run, over its finished seeds and those whose training diverged.

    Args:
        plan: The study. Each of its runs has either saved scores or an entry in `failures`.
        failures: The error message of each failed run, by directory.

    Returns:
        The content of `results.json`.
    """
    runs_by_label: dict[str, list[PlannedRun]] = {}
    failed = []
    for planned in plan.planned_runs:
        error = failures.get(planned.run.path)
        if error is not None:
            failed.append({"arm": planned.arm.label, "seed": planned.seed, "run": str(planned.run), "error": error})
        if error is None or error.startswith(DIVERGENCE_MESSAGE):
            runs_by_label.setdefault(planned.arm.label, []).append(planned)
    arms = {}
    for label, counted_runs in runs_by_label.items():
        if finished_runs := [planned for planned in counted_runs if planned.run.path not in failures]:
            arms[label] = _summarize_arm(plan, counted_runs, finished_runs)
    return {
        "format": FORMAT_VERSION,
        "seeds": plan.study.seeds,
        "threshold": plan.study.threshold,
        "arms": arms,
        "failed": failed,
    }


def _summarize_arm(
    plan: StudyPlan, counted_runs: Sequence[PlannedRun], finished_runs: Sequence[PlannedRun]
) -> dict[str, Any]:
    arm = counted_runs[0].arm
    run_scores = _collect_scores(plan, counted_runs, finished_runs)
    splits = {
        name: _aggregate_seeds([scores["splits"][name] for scores in run_scores]) for name in run_scores[0]["splits"]
    }
    summary = {
        "family": plan.get_family_label(arm),
        "method": arm.method,
        "stem": arm.base_label,
        "sweep": arm.sweep,
        "seeds": [planned.seed for planned in counted_runs],
        "runs": [str(planned.run) for planned in counted_runs],
        "steps": max(planned.run.steps for planned in finished_runs),
        "seconds": _compute_mean_seconds(finished_runs),
        "splits": splits,
    }
    curve_split = plan.get_evaluation_spec(arm).curve_split
    if curve_split is None:
        return summary
    curves = [scores["curve"] for scores in run_scores]
    if plan.study.threshold is not None:
        splits[curve_split] |= _compute_steps_to_threshold(plan.study.threshold, curves)
    return summary | {"curves": curves}


def _collect_scores(
    plan: StudyPlan, counted_runs: Sequence[PlannedRun], finished_runs: Sequence[PlannedRun]
) -> list[Scores]:
    """Return the scores of each of `counted_runs`. Those that are not in `finished_runs` diverged in training."""
    scores_by_seed = {}
    for planned in finished_runs:
        scores = plan.load_cached_scores(planned)
        assert scores is not None
        scores_by_seed[planned.seed] = scores
    if len(finished_runs) == len(counted_runs):
        return list(scores_by_seed.values())
    evaluation_spec = plan.get_evaluation_spec(counted_runs[0].arm)
    diverged_scores = evaluation_spec.create_diverged_scores(list(scores_by_seed.values()))
    return [scores_by_seed.get(planned.seed, diverged_scores) for planned in counted_runs]


def _compute_mean_seconds(planned_runs: Sequence[PlannedRun]) -> float | None:
    """Average the training time over the runs whose metrics log is readable. No score depends on that log."""
    seconds = []
    for planned in planned_runs:
        with contextlib.suppress(InputError):
            seconds += [row["seconds"] for row in planned.run.metrics()[-1:]]
    return float(np.mean(seconds)) if seconds else None


def _aggregate_seeds(seed_metrics: Sequence[SplitMetrics]) -> SplitMetrics:
    """Aggregate the metrics of one split over seeds. With a single seed, the intervals are None."""

    def stack_values(key: str) -> np.ndarray:
        return np.array([metrics[key] for metrics in seed_metrics], float)

    means = stack_values("mean")
    cvars = stack_values("worst10")
    aggregate = {
        "mean": float(means.mean()),
        "interval": compute_mean_interval(means),
        "iqm": float(compute_interquartile_mean(means)),
        "iqm_bootstrap": compute_bootstrap_interval(means, compute_interquartile_mean),
        "by_seed": means.tolist(),
        "worst10": float(cvars.mean()),
        "worst10_bootstrap": compute_bootstrap_interval(cvars, np.mean),
        "worst10_by_seed": cvars.tolist(),
        "episodes": int(stack_values("episodes").sum()),
        "diverged": int(stack_values("diverged").sum()),
        "measures": _average_measures(seed_metrics),
    }
    if diverged_returns := [metrics["diverged_return"] for metrics in seed_metrics if "diverged_return" in metrics]:
        aggregate["diverged_return"] = min(diverged_returns)
    if all("score" in metrics and "optimum" in metrics for metrics in seed_metrics):
        normalized_scores = stack_values("score")
        aggregate |= {
            "score": float(normalized_scores.mean()),
            "score_interval": compute_mean_interval(normalized_scores),
            "score_by_seed": normalized_scores.tolist(),
            "optimum": seed_metrics[0]["optimum"],
        }
    return aggregate


def _average_measures(seed_metrics: Sequence[SplitMetrics]) -> dict[str, float | None]:
    """Average each measure over the seeds that have a value. A seed whose episodes all diverged has none."""
    averages: dict[str, float | None] = {}
    for name in dict.fromkeys(name for metrics in seed_metrics for name in metrics["measures"]):
        values = [metrics["measures"].get(name) for metrics in seed_metrics]
        defined_values = [value for value in values if value is not None]
        averages[name] = float(np.mean(defined_values)) if defined_values else None
    return averages


def _compute_steps_to_threshold(threshold: float, curves: Sequence[list[list[float]]]) -> SplitMetrics:
    """A seed that never reaches `threshold` counts as infinite in the median, and is reported as None."""
    crossings = np.array(
        [find_first_crossing(steps, returns, threshold) for steps, returns in map(np.transpose, curves)]
    )
    interval = compute_bootstrap_interval(crossings, np.median)
    return {
        "steps_to_threshold": _round_step_count(float(np.median(crossings))),
        "steps_to_threshold_bootstrap": interval and [_round_step_count(bound) for bound in interval],
        "steps_to_threshold_by_seed": [_round_step_count(crossing) for crossing in crossings],
    }


def _round_step_count(steps: float) -> int | None:
    return max(round(steps), 0) if np.isfinite(steps) else None
