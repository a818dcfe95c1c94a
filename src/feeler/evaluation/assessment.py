"""The metrics of a policy on some trials, beside those of a baseline on the same trials."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feeler.agents.controller import Controller
from feeler.core.loops import Loop
from feeler.core.neutral_action import NeutralAction
from feeler.evaluation.compatibility import check_compatibility
from feeler.evaluation.margins import measure_margins
from feeler.evaluation.open_loop import compute_diverged_return
from feeler.evaluation.statistics import (
    compute_cvar,
    compute_finite_mean,
    compute_mean_interval,
    compute_rate_difference_interval,
    compute_rate_interval,
)
from feeler.evaluation.trials import Episodes, Policy, Trials, open_runner
from feeler.families.family import Family
from feeler.rollout.collector import StateView
from feeler.utils.errors import SimulationError, prefix_input_errors

NEUTRAL_NAME = "doing nothing"

type SplitMetrics = dict[str, Any]
"""The JSON object that describes the episodes of one split."""


class Baseline(NamedTuple):
    """A policy to compare with, and the name that tables show."""

    name: str
    policy: Policy

    @classmethod
    def create_neutral(cls, family: Family) -> Baseline:
        """Return the baseline that holds the neutral action of `family`."""
        return cls(NEUTRAL_NAME, family.neutral_action)

    def check_family(self, family: Family) -> None:
        """Raise `InputError` if the baseline is an agent that cannot run on `family`."""
        if isinstance(self.policy, Controller):
            with prefix_input_errors(f"baseline {self.name}"):
                check_compatibility(self.policy.spec, family)


class Assessment(NamedTuple):
    """One policy's episodes and their summary.

    Attributes:
        returns: The return of each episode, or `diverged_return` where it diverged.
    """

    episodes: Episodes
    returns: np.ndarray
    metrics: SplitMetrics


@dataclass(frozen=True)
class Assessor:
    """Assesses policies on the same trials.

    Attributes:
        episode: Which episode after the probe is scored, counting from 1.
        has_margins: Whether to measure the delay and gain margins.
        keep_traces: Whether the episodes keep their traces.
        max_env_count: A further limit on the batch size.
    """

    family: Family
    trials: Trials
    episode: int = 1
    has_margins: bool = True
    keep_traces: bool = False
    max_env_count: int | None = None

    @cached_property
    def neutral_episodes(self) -> Episodes | None:
        """The episodes of the neutral action, or None if the simulator raises on it."""
        with (
            contextlib.suppress(SimulationError),
            open_runner(self.family.neutral_action, self.family, self.trials, 1, self.max_env_count) as runner,
        ):
            return runner.run_trials(self.trials, keep_traces=self.keep_traces)
        return None

    def assess_policy(self, policy: Policy, get_extras: StateView | None = None) -> Assessment:
        """Run and summarize `policy`. `get_extras` computes the results' `extras` from a controller's final state."""
        neutral = self.neutral_episodes if self.has_margins and not self.family.loops else None
        margins = None
        with open_runner(policy, self.family, self.trials, self.episode, self.max_env_count) as runner:
            runner = replace(runner, get_extras=get_extras)
            episodes = runner.run_trials(self.trials, keep_traces=self.keep_traces)
            if self.has_margins:
                with contextlib.suppress(SimulationError):  # A simulator may raise in states that only a test reaches.
                    margins = measure_margins(runner, self.trials, episodes, neutral)
        assessment = self._summarize_episodes(episodes)
        if self.has_margins:
            assessment.metrics["margins"] = margins
        return assessment

    def assess_baseline(self, baseline: Baseline) -> Assessment | None:
        """Run and summarize `baseline`. Return None if it is the neutral action, and the simulator raises on that."""
        if not isinstance(baseline.policy, NeutralAction):
            return self.assess_policy(baseline.policy)
        return None if self.neutral_episodes is None else self._summarize_episodes(self.neutral_episodes)

    def _summarize_episodes(self, episodes: Episodes) -> Assessment:
        """The statistics of returns and failures cover every episode, and the others those that did not diverge."""
        results = episodes.results
        returns = results.returns
        divergence_metrics = {}
        if results.diverged.any():
            diverged_return = compute_diverged_return(self.family, self.trials, float(results.min_rewards.min()))
            returns = np.where(results.diverged, diverged_return, returns)
            divergence_metrics["diverged_return"] = diverged_return
        valid = episodes.select_rows(~results.diverged)
        metrics: SplitMetrics = {
            "mean": float(returns.mean()),
            "interval": compute_mean_interval(returns),
            "worst10": compute_cvar(returns),
            "episodes": len(returns),
            "diverged": int(results.diverged.sum()),
            **divergence_metrics,
            "measures": {name: compute_finite_mean(values) for name, values in valid.results.measures.items()},
            "failure_rate": float(episodes.metrics.failed.mean()),
            "failure_interval": compute_rate_interval(episodes.metrics.failed),
            "goal_rate": float(episodes.metrics.reached_goal.mean()),
        }
        if valid.metrics.travel.shape[1]:
            travel = valid.metrics.travel[np.isfinite(valid.metrics.travel[:, 0])]
            metrics["travel"] = compute_finite_mean(travel.mean(axis=1))
            metrics["travel_by_actuator"] = [compute_finite_mean(values) for values in travel.T]
        if loops := self.family.loops:
            metrics["loops"] = {loop.name: _summarize_loop(valid, index) for index, loop in enumerate(loops)}
        return Assessment(episodes, returns, metrics)


def compare_assessments(agent: Assessment, baseline: Assessment, name: str, loops: tuple[Loop, ...]) -> SplitMetrics:
    """Compare two policies on the same trials.

    Args:
        agent: The policy that is being evaluated.
        baseline: The other one.
        name: The name of the baseline.
        loops: The family's loops.

    Returns:
        The baseline's metrics under `baseline`; and under `difference`, the agent's less the baseline's, each with a
        paired 95% interval. Those of the measures, travel and loops omit the trials in which either diverged.
    """
    is_valid = ~(agent.episodes.results.diverged | baseline.episodes.results.diverged)
    first, second = (assessment.episodes.select_rows(is_valid) for assessment in (agent, baseline))
    failures = agent.episodes.metrics.failed, baseline.episodes.metrics.failed
    difference: dict[str, Any] = {
        "mean": _summarize_differences(agent.returns - baseline.returns),
        "failure_rate": {
            "value": float(failures[0].mean() - failures[1].mean()),
            "interval": compute_rate_difference_interval(*failures),
        },
        "measures": {
            measure: _summarize_differences(values - second.results.measures[measure])
            for measure, values in first.results.measures.items()
            if agent.metrics["measures"][measure] is not None and baseline.metrics["measures"].get(measure) is not None
        },
    }
    if first.metrics.travel.shape[1]:
        travel = (first.metrics.travel - second.metrics.travel).mean(axis=1)
        difference["travel"] = _summarize_differences(travel[np.isfinite(travel)])
    if loops:
        errors = first.metrics.absolute_error - second.metrics.absolute_error
        offsets = first.metrics.responses[..., -1] - second.metrics.responses[..., -1]
        difference["loops"] = {
            loop.name: {
                "absolute_error": _summarize_differences(errors[:, index]),
                "offset": _summarize_differences(offsets[:, index]),
            }
            for index, loop in enumerate(loops)
        }
    return {"baseline": {"name": name, **baseline.metrics}, "difference": difference}


def _summarize_differences(differences: np.ndarray) -> dict[str, Any]:
    value = compute_finite_mean(differences)
    return {"value": value, "interval": None if value is None else compute_mean_interval(differences)}


def _summarize_loop(episodes: Episodes, loop_index: int) -> dict[str, float | None]:
    """Overshoot and settling time are medians, since a small step has a large ratio, and some episodes never settle."""
    overshoots, settling_steps, offsets = episodes.metrics.responses[:, loop_index].T
    has_step = ~np.isnan(overshoots)
    return {
        "absolute_error": compute_finite_mean(episodes.metrics.absolute_error[:, loop_index]),
        "overshoot": _compute_finite_median(overshoots[has_step]),
        "settling_steps": _compute_finite_median(settling_steps[has_step]),
        "settled_rate": compute_finite_mean(np.isfinite(settling_steps[has_step])),
        "offset": compute_finite_mean(offsets),
    }


def _compute_finite_median(values: np.ndarray) -> float | None:
    median = float(np.median(values)) if len(values) else np.nan
    return median if np.isfinite(median) else None
