"""Reduction of a log's rows to one row per control step."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feeler.identification.sampling import Sampling, mark_starts


class Steps(NamedTuple):
    """The control steps that have an observation.

    Attributes:
        rows: The row of each observation.
        actions: The action that followed it, with NaN where that is unknown.
        episode_start: Whether it is the first of its episode.
        step_indices: Its index in control steps. Within an episode, this increases by more than 1 at a gap.
    """

    rows: np.ndarray
    actions: np.ndarray
    episode_start: np.ndarray
    step_indices: np.ndarray


def resample_steps(
    sampling: Sampling, stride: int, is_observed: np.ndarray, actions: np.ndarray, is_discrete: bool, notes: list[str]
) -> Steps:
    """Take one observation per control step, with the mean action over that step. No value is interpolated.

    Args:
        sampling: The order and the spacing of the rows.
        stride: The number of rows per control step.
        is_observed: Whether each row of the log has a complete observation.
        actions: The action of each row of the log, with NaN where it is missing.
        is_discrete: Whether actions are categories. They have no mean, so one that varies within a step is unknown.
        notes: Receives a line for each correction.

    Returns:
        The control steps.
    """
    is_observed = is_observed[sampling.rows]
    actions = actions[sampling.rows]
    ticks = sampling.ticks
    if stride > 1:
        ticks = _align_ticks(sampling, stride, is_observed, actions)
        notes.append(f"Used one observation in every {stride} rows.")
    step_indices, offsets = np.divmod(ticks, stride)
    is_selected = is_observed & (offsets == 0)
    if stride > 1:
        actions = _average_actions(actions, step_indices, is_discrete, notes)
    episodes = np.cumsum(sampling.episode_start)[is_selected]
    episode_start = mark_starts(episodes)
    return Steps(sampling.rows[is_selected], actions[is_selected], episode_start, step_indices[is_selected])


def _align_ticks(sampling: Sampling, stride: int, is_observed: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Shift the ticks of each episode so that its control steps start at multiples of `stride`."""
    differences = np.diff(actions, axis=0)
    is_change = np.zeros(len(actions), bool)
    is_change[1:] = (np.abs(differences) > 0).any(axis=1)
    is_change &= np.diff(sampling.ticks, prepend=0) == 1
    is_change &= ~sampling.episode_start
    aligned = np.empty_like(sampling.ticks)
    origin = 0
    starts: list[int] = np.flatnonzero(sampling.episode_start).tolist()
    for start, end in pairwise([*starts, len(aligned)]):
        ticks = sampling.ticks[start:end] - sampling.ticks[start]
        phase = _find_phase(ticks % stride, is_observed[start:end], is_change[start:end])
        aligned[start:end] = origin + stride + ticks - phase
        origin = (aligned[end - 1] // stride + 1) * stride
    return aligned


def _find_phase(phases: np.ndarray, is_observed: np.ndarray, is_change: np.ndarray) -> int:
    """Return the phase at which most actions change, or else the first phase that has observations."""
    observation_counts = np.bincount(phases, is_observed)
    change_counts = np.bincount(phases, is_change)
    is_eligible = 2 * observation_counts > observation_counts.max()
    is_control_instant = is_eligible & (2 * change_counts > change_counts.sum())
    has_held_actions = change_counts.max() > 1.5 * change_counts.mean()
    is_candidate = is_control_instant if is_control_instant.any() and has_held_actions else is_eligible
    return int(is_candidate.argmax())


def _average_actions(actions: np.ndarray, step_indices: np.ndarray, is_discrete: bool, notes: list[str]) -> np.ndarray:
    """Return, for each row, the mean of the known actions in its control step."""
    is_first = mark_starts(step_indices)
    starts = np.flatnonzero(is_first)
    maxima = np.fmax.reduceat(actions, starts)
    varies = maxima > np.fmin.reduceat(actions, starts)
    known_counts = np.add.reduceat(np.isfinite(actions), starts, dtype=np.int64)
    sums = np.add.reduceat(np.nan_to_num(actions), starts)
    means = sums / np.maximum(known_counts, 1)
    if varies.any():
        treatment = "Ignored the transition" if is_discrete else "Averaged the action"
        notes.append(
            f"{treatment} where the action varies within a control step: "
            f"{varies.any(axis=1).sum():,} of {len(starts):,} steps."
        )
    step_actions = np.where(varies, np.nan if is_discrete else means, maxima)
    return step_actions[is_first.cumsum() - 1]
