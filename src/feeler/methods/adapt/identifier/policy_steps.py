"""Reusing the policy's last rollouts as experiments, if the budget allows few others."""

from collections.abc import Sequence

import jax
import numpy as np

from feeler.methods.adapt.identifier.experiments import Experiments
from feeler.methods.adapt.spec import AdaptSpec
from feeler.rollout.transition import Rollout, get_task_coordinates


def extract_experiments(spec: AdaptSpec, rollout: Rollout) -> Experiments:
    """Return the steps of `rollout`, whose extras are histories. `join_rollouts` finds the starts."""
    history = rollout.transitions.extras
    size = spec.observations.size
    no_starts = np.zeros(rollout.info.diverged.shape, bool)
    return Experiments(
        observation=history.observations[..., size : 2 * size],
        action=history.actions[..., : spec.actions.size],
        next_observation=history.observations[..., :size],
        task=get_task_coordinates(rollout.transitions, spec.varying_count),  # type: ignore[arg-type]
        episode_start=no_starts,
        trial_start=no_starts,
        diverged=rollout.info.diverged,
    )


def join_rollouts(rollouts: Sequence[Experiments], step_count: int) -> Experiments:
    """Cut consecutive `rollouts` into columns of `step_count` steps. A remainder at their start is dropped."""

    def cut_columns(*arrays: np.ndarray) -> np.ndarray:
        series = np.concatenate(arrays).swapaxes(0, 1)
        series = series.reshape(-1, *series.shape[2:])
        return series[len(series) % step_count :].reshape(-1, step_count, *series.shape[1:]).swapaxes(0, 1)

    columns = jax.tree.map(cut_columns, *rollouts)
    is_new_task = np.ones_like(columns.trial_start)
    is_new_task[1:] = (columns.task[1:] != columns.task[:-1]).any(axis=2)
    is_jump = np.ones_like(columns.trial_start)
    is_jump[1:] = (columns.observation[1:] != columns.next_observation[:-1]).any(axis=2)
    return columns._replace(episode_start=is_new_task | is_jump, trial_start=is_new_task)
