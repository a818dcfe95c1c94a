"""The time traces that a report shows: a typical episode and the worst one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feeler.core.column_names import get_column_names
from feeler.core.loops import get_set_points
from feeler.core.spaces import DiscreteActionSpace
from feeler.evaluation.assessment import Assessment
from feeler.evaluation.trials import Policy, Trials, open_runner
from feeler.families.family import Family
from feeler.rollout.episodes import EpisodeTraces

MAX_OUTPUT_COUNT = 4
MAX_ACTION_COUNT = 3


def collect_example_episodes(
    family: Family, trials: Trials, assessed_policies: Sequence[tuple[Policy, Assessment]]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Select the trial with the median return, and the one with the lowest return, among the failures if there are any.

    Args:
        family: The family that was evaluated on.
        trials: The trials of the evaluation.
        assessed_policies: The agent, whose returns select the trials, and then the baseline if there is one. A policy
            whose assessment has no traces runs those trials again.

    Returns:
        The signals by episode, policy, signal and step; and a JSON object that describes the episodes and the signals.
    """
    _, agent = assessed_policies[0]
    failed = agent.episodes.metrics.failed
    indices = np.array([agent.returns.argsort()[len(failed) // 2], np.lexsort((agent.returns, ~failed))[0]])
    selected = trials.select_rows(indices)
    by_policy = []
    for policy, assessment in assessed_policies:
        traces = assessment.episodes.select_rows(indices).traces
        if traces is None:
            with open_runner(policy, family, selected) as runner:
                traces = runner.run_trials(selected, keep_traces=True).traces
        assert traces is not None
        signals = _extract_signals(family, traces)
        by_policy.append(np.stack([values for _, _, values in signals], axis=1))
    space = trials.parameter_space
    episodes = [
        {
            "task": {space.names[column]: float(trials.tasks[index, column]) for column in space.varying_indices},
            "return": float(agent.returns[index]),
            "failed": bool(failed[index]),
        }
        for index in indices
    ]
    return np.stack(by_policy, axis=1), {"episodes": episodes, "signals": [[kind, name] for kind, name, _ in signals]}


def _extract_signals(family: Family, traces: EpisodeTraces) -> list[tuple[str, str, np.ndarray]]:
    """Return the kind, the name and the values of each signal. A set point follows its output."""
    spaces = family.spaces
    observation_names, action_names = get_column_names(spaces.observations, spaces.actions)
    signals = []
    if loops := family.loops[:MAX_OUTPUT_COUNT]:
        set_points = np.where(
            np.isfinite(traces.rewards)[..., None], get_set_points(loops, traces.observations), np.nan
        )
        for index, loop in enumerate(loops):
            signals.append(("output", loop.name, traces.observations[..., loop.output]))
            signals.append(("set point", loop.name, set_points[..., index]))
    else:
        columns: list[np.ndarray] = []
        offset = 0
        for field in spaces.observations.fields:
            values = traces.observations[..., offset : offset + field.size]
            offset += field.size
            if field.categories:
                values = values @ (field.first + np.arange(field.size)[:, None])
            columns.extend(np.moveaxis(values, -1, 0))
        signals += [("output", *item) for item in zip(observation_names[:MAX_OUTPUT_COUNT], columns, strict=False)]
    space = family.simulator_spaces.actions
    actions = traces.actions + space.first if isinstance(space, DiscreteActionSpace) else space.clip(traces.actions)
    return signals + [
        ("action", name, actions[..., index]) for index, name in enumerate(action_names[:MAX_ACTION_COUNT])
    ]
