"""`feeler.eval`: evaluate an agent on each split of a family."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from feeler.agents.controller import Controller, EncoderFactory
from feeler.commands.policy_resolution import PolicyLike, resolve_baseline, resolve_policy
from feeler.core.field_types import Int
from feeler.core.parameter_space import ParameterSpace
from feeler.core.schema import Schema, validate_document
from feeler.evaluation.assessment import Assessor, Baseline, SplitMetrics, compare_assessments
from feeler.evaluation.compatibility import check_compatibility, check_same_spaces
from feeler.evaluation.sampling import sample_trials
from feeler.evaluation.statistics import compute_ratio_interval
from feeler.families.family import TEST_SPLIT, Family
from feeler.families.loader import FamilyLike, load_family
from feeler.rollout.episodes import TrialResults
from feeler.runs.provenance import describe_family
from feeler.runs.run import Run
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.jit import clear_jit_cache_if_full

EPISODE_COUNT_BY_STEP_COST = {"low": 1024, "high": 256}
MIN_RELATIVE_GAIN = 1e-4
"""The normalized score is undefined if the optimum exceeds the neutral action's return by less than this fraction."""


class AllDivergedError(SimulationError):
    """Every episode of a split diverged.

    Attributes:
        result: What `evaluate` would have returned.
        split: The name of the split.
    """

    def __init__(self, result: dict[str, Any], split: str) -> None:
        self.result = result
        self.split = split
        super().__init__(
            f"Every episode diverged in split {split!r}. Narrow the split, or shorten the simulator's time step."
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return AllDivergedError, (self.result, self.split)


class _EvaluationOptions(Schema):
    episodes: Int = Field(ge=1, le=1_000_000)
    episode: Int = Field(ge=1, le=1000)
    seed: Int = Field(ge=0)


def evaluate(
    agent: PolicyLike,
    *,
    family: FamilyLike | None = None,
    split: str | None = None,
    task: Mapping[str, float] | None = None,
    episodes: int | None = None,
    episode: int = 1,
    seed: int = 0,
    score: bool = True,
    encoder: str | EncoderFactory | None = None,
    baseline: PolicyLike | Literal[False] | None = None,
    margins: bool = True,
) -> dict[str, Any]:
    """Evaluate an agent. An episode that diverges counts as `diverged_return`: the lowest reward at every step.

    Args:
        agent: A run directory, a loaded agent, any callable from an observation to an action, a class whose instances
            are such callables, or `file.py:Name`.
        family: The family to evaluate on. By default it is the run's.
        split: The name of one split. By default all are evaluated.
        task: Parameter values to pin.
        episodes: The number of trials per split.
        episode: Which episode after the probe is scored, counting from 1.
        seed: Determines the tasks and initial states, which are the same for every agent and independent of training.
        score: Whether to compare with the optimal return, if the simulator has a solver for it.
        encoder: The run's encoder class or `file.py:Class`, if that has moved.
        baseline: What to compare with on the same trials, in any form of `agent`. By default it is the neutral action.
            False omits the comparison.
        margins: Whether to measure the delay and gain margins, on the test split or the one that is selected.

    Returns:
        `{"family": name, "period": seconds, "splits": {name: metrics}}`.

    Raises:
        InputError: If an argument is invalid, or the agent is incompatible with the family.
        SimulationError: If the simulator fails, or every episode of a split diverges.
    """
    policy, run = resolve_policy(agent, encoder)
    test_family = _resolve_family(family, run)
    if episodes is None:
        episodes = get_default_episode_count(test_family)
    options = validate_document(_EvaluationOptions, {"episodes": episodes, "episode": episode, "seed": seed})
    parameter_spaces = _select_splits(test_family, split, task)
    target_task = run and run.config.get("target", {}).get("task")
    if target_task and not (split or task or family):
        parameter_spaces["target"] = test_family.pin_parameters(target_task)
    if isinstance(policy, Controller):
        if family is None:
            check_same_spaces(policy.spec, test_family)
        else:
            check_compatibility(policy.spec, _pin_training_task(test_family, run))
    reference = None
    if baseline is not False:
        reference = Baseline.create_neutral(test_family) if baseline is None else resolve_baseline(baseline)
        reference.check_family(test_family)

    clear_jit_cache_if_full()
    splits = {}
    for name, parameter_space in parameter_spaces.items():
        trials = sample_trials(test_family, name, parameter_space, options.episodes, options.seed)
        assessor = Assessor(test_family, trials, options.episode, has_margins=margins and name == (split or TEST_SPLIT))
        # The user's baseline runs first, so that an error in it appears at once.
        reference_assessment = reference and assessor.assess_baseline(reference)
        assessment = assessor.assess_policy(policy)
        metrics = assessment.metrics
        if score:
            metrics |= _compute_normalized_score(assessor, assessment.episodes.results)
        if reference and reference_assessment:
            metrics |= compare_assessments(assessment, reference_assessment, reference.name, test_family.loops)
        splits["task" if task else name] = metrics
    result = {"family": test_family.name, "period": test_family.period, "splits": splits}
    for name, metrics in splits.items():
        if metrics["diverged"] == metrics["episodes"]:
            raise AllDivergedError(result, name)
    return result


def get_default_episode_count(family: Family) -> int:
    """Return the default number of episodes per split of `family`."""
    return EPISODE_COUNT_BY_STEP_COST[family.backend.step_cost]


def _resolve_family(family: FamilyLike | None, run: Run | None) -> Family:
    if family is not None:
        return load_family(family)
    if run is None:
        raise InputError("This agent does not come from a run, so its family is unknown. Pass family=.")
    return run.family()


def _select_splits(family: Family, split: str | None, task: Mapping[str, float] | None) -> dict[str, ParameterSpace]:
    """Return the parameter space of each split to evaluate, with `task` pinned."""
    names = family.split_names
    if split or task:
        names = [split or TEST_SPLIT]
    return {name: family.pin_parameters(task or {}, family.get_split(name)) for name in names}


def _pin_training_task(family: Family, run: Run | None) -> Family:
    """If `family` has the run's declaration, pin the run's `task` in it, since that can widen the action bounds."""
    if run is None or describe_family(family)["declaration"] != run.config["family"]["declaration"]:
        return family
    return family.pin_task(run.config["task"]) if run.config["task"] else family


def _compute_normalized_score(assessor: Assessor, results: TrialResults) -> SplitMetrics:
    """Return (return - neutral) / (optimum - neutral) on the same trials, or no metrics if that is undefined."""
    family, trials = assessor.family, assessor.trials
    solver = family.backend.optimum
    if solver is None or results.diverged.any():
        return {}
    if not solver.can_solve(trials.parameter_space, trials.tasks, family.horizon):
        return {}
    optimal_returns = solver.compute_returns(trials.parameter_space, trials.tasks, trials.seeds, family.horizon)
    neutral = assessor.neutral_episodes and assessor.neutral_episodes.results
    if neutral is None or neutral.diverged.any():
        return {}
    gains = results.returns - neutral.returns
    optimal_gains = optimal_returns - neutral.returns
    if optimal_gains.mean() <= MIN_RELATIVE_GAIN * np.abs(neutral.returns).mean():
        return {}
    return {
        "score": float(gains.mean() / optimal_gains.mean()),
        "score_interval": compute_ratio_interval(gains, optimal_gains),
        "optimum": float(optimal_returns.mean()),
        "idle": float(neutral.returns.mean()),
    }
