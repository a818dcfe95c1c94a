"""The logs as one sequence of control steps, divided into stretches whose actions are all known."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from feeler.identification.trajectory_csv import Trajectory
from feeler.utils.errors import InputError

MAX_SHORT_GAP = 5
"""The longest gap across which the action is interpolated although it changes, if the simulator cannot restart."""
MAX_STEADY_GAP = 50
"""The longest gap across which a nearly constant action is interpolated."""
OUTLIER_FACTOR = 10
"""An outlier differs from both neighbors by this multiple of the 95th percentile of the changes between rows."""
_STEADY_ROW_COUNT = 6
_STEADY_TOLERANCE = 0.02


@dataclass(frozen=True)
class Timeline:
    """Arrays with one row per step. A stretch ends with its episode, or at a gap that is not interpolated.

    Attributes:
        observations: The logged observations; NaN in an interpolated gap and for an outlier.
        actions: The action after each observation, with a column per element.
        log_indices: The log of each step.
        episode_steps: The number of steps since the start of the episode.
        stretches: The first and the last row of each stretch.
        log_rows: For each log, the row of each of its steps.
        guessed_action_count: The number of steps whose action was interpolated although it changed.
        outlier_count: The number of ignored rows.
    """

    observations: np.ndarray
    actions: np.ndarray
    log_indices: np.ndarray
    episode_steps: np.ndarray
    stretches: np.ndarray
    log_rows: list[np.ndarray]
    guessed_action_count: int
    outlier_count: int


def build_timeline(logs: Mapping[str, Trajectory], can_restart: bool, is_discrete: bool) -> Timeline:
    """Join `logs`.

    Args:
        logs: The logs, by name.
        can_restart: Whether the simulator can start after a gap.
        is_discrete: Whether the action is discrete.

    Returns:
        The timeline.

    Raises:
        InputError: If a log has a gap that can be neither interpolated nor skipped.
    """
    parts = []
    log_rows: list[np.ndarray] = []
    guessed_action_count = outlier_count = 0
    for log_index, (name, log) in enumerate(logs.items()):
        actions = log.actions.reshape(len(log.actions), -1).astype(float)
        has_action = np.append(~log.episode_start[1:] & (log.gap_lengths[1:] == 0), False)
        is_steady = _find_steady_gaps(log, actions, has_action)
        is_filled = is_steady if can_restart else is_steady | (log.gap_lengths <= MAX_SHORT_GAP)
        if not can_restart and not is_filled.all():
            row = np.flatnonzero(~is_filled)[0]
            raise InputError(
                f"{name} has a gap of {log.gap_lengths[row]:,} steps after {row:,} rows, and the simulator's state "
                "cannot be set after it. Pass the part before the gap, or give the environment a "
                "start_from_observation() method and start a new episode there."
            )
        guessed_action_count += int(log.gap_lengths[is_filled & ~is_steady].sum())
        rows = np.arange(len(actions)) + np.cumsum(log.gap_lengths * is_filled)
        all_rows = np.arange(rows[-1] + 1)
        observations = np.full((len(all_rows), log.observations.shape[1]), np.nan)
        is_outlier = _find_outliers(log.observations)
        outlier_count += int(is_outlier.sum())
        observations[rows[~is_outlier]] = log.observations[~is_outlier]
        filled = np.column_stack([np.interp(all_rows, rows[has_action], column) for column in actions[has_action].T])
        steps = np.interp(all_rows, rows, np.arange(len(rows)) + np.cumsum(log.gap_lengths)).round().astype(int)
        is_episode_start = np.isin(all_rows, rows[log.episode_start])
        steps -= np.maximum.accumulate(steps * is_episode_start)
        is_start = is_episode_start | np.isin(all_rows, rows[~is_filled])
        log_rows.append(rows + (log_rows[-1][-1] + 1 if log_rows else 0))
        parts.append((observations, filled.round() if is_discrete else filled, 0 * steps + log_index, steps, is_start))
    observations, actions, log_indices, episode_steps, is_start = map(np.concatenate, zip(*parts, strict=True))
    boundaries = [*np.flatnonzero(is_start), len(is_start)]
    stretches = np.array([(first, stop - 1) for first, stop in pairwise(boundaries) if stop - first > 1])
    return Timeline(
        observations, actions, log_indices, episode_steps, stretches, log_rows, guessed_action_count, outlier_count
    )


def _find_outliers(observations: np.ndarray) -> np.ndarray:
    """Return whether each row of `observations` has an element that is a spike of one row."""
    is_outlier = np.zeros(len(observations), bool)
    for changes in np.diff(observations, axis=0).T:
        if changes.any():
            is_jump = np.abs(changes) > OUTLIER_FACTOR * np.quantile(np.abs(changes[changes != 0]), 0.95)
            is_outlier[1:-1] |= is_jump[:-1] & is_jump[1:] & (changes[:-1] * changes[1:] < 0)
    return is_outlier


def _find_steady_gaps(log: Trajectory, actions: np.ndarray, has_action: np.ndarray) -> np.ndarray:
    """Return whether the action is nearly constant around the gap before each row; True where there is no gap."""
    tolerance = _STEADY_TOLERANCE * np.ptp(actions[has_action], axis=0)
    is_steady = log.gap_lengths == 0
    for row in np.flatnonzero(~is_steady & (log.gap_lengths <= MAX_STEADY_GAP)):
        window = slice(max(0, row - 1 - _STEADY_ROW_COUNT), row + _STEADY_ROW_COUNT)
        nearby = actions[window][has_action[window]]
        is_steady[row] = len(nearby) > _STEADY_ROW_COUNT and (np.ptp(nearby, axis=0) <= tolerance).all()
    return is_steady
