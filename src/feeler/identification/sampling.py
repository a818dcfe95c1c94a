"""The order and the spacing of a log's rows, from their times in any unit."""

from typing import NamedTuple

import numpy as np

from feeler.utils.errors import InputError

MAX_DRIFT = 2.0
DRIFT_WINDOW = 16
"""The sampling interval has changed if `DRIFT_WINDOW` rows deviate from it by over `MAX_DRIFT` intervals in total."""


class Sampling(NamedTuple):
    """The rows of a log on a uniform grid.

    Attributes:
        rows: The indices of the usable rows, oldest first.
        ticks: The grid index of each. It increases strictly, by more than 1 after dropped rows.
        episode_start: Whether each starts an episode.
        interval: The grid spacing in the unit of the times, or None if there are no times.
    """

    rows: np.ndarray
    ticks: np.ndarray
    episode_start: np.ndarray
    interval: float | None


def mark_starts(labels: np.ndarray) -> np.ndarray:
    """Return whether each element of `labels`, which are non-negative, starts a run of equal values."""
    return np.diff(labels, prepend=-1) != 0


def assume_uniform_sampling(episodes: np.ndarray) -> Sampling:
    """Return the sampling of a log with no clock, given the episode index of each row."""
    rows = np.arange(len(episodes))
    return Sampling(rows, rows, mark_starts(episodes), None)


def measure_sampling(times: np.ndarray, episodes: np.ndarray, line_numbers: np.ndarray, notes: list[str]) -> Sampling:
    """Order the rows by time, and find dropped rows, repeated rows and clock restarts.

    Args:
        times: The finite time of each row.
        episodes: The episode index of each row.
        line_numbers: The line of each row, for messages.
        notes: Receives a line for each correction.

    Returns:
        The sampling of the rows.

    Raises:
        InputError: The times are constant or unordered, or their interval changes.
    """
    rows = _order_rows(times, episodes, notes)
    line_numbers = line_numbers[rows]
    deltas = np.diff(times[rows])
    is_new_episode = np.diff(episodes[rows]) != 0
    is_restart = (deltas < 0) & ~is_new_episode
    if is_restart.any():
        line_number = line_numbers[1:][is_restart][0]
        if is_restart.sum() > max(1, len(rows) / 4):
            raise InputError(f"line {line_number}: the rows are not in order of time. Sort them, oldest first.")
        notes.append(
            f"Started a new episode where the clock moves backward: {is_restart.sum():,} in total, "
            f"the first at line {line_number}."
        )
    is_boundary = is_new_episode | is_restart
    deltas[is_boundary] = np.nan
    is_repeat = deltas[~is_boundary] == 0
    if np.mean(is_repeat) > 0.2:
        increments, interval, is_usable = _count_coarse_ticks(deltas, line_numbers, notes)
    else:
        increments, interval = _count_ticks(deltas, line_numbers)
        is_usable = _prepend_row(True, increments > 0)
        if not is_usable.all():
            notes.append(
                f"Ignored the rows that repeat a time: {np.sum(~is_usable):,} in total, "
                f"the first at line {line_numbers[~is_usable][0]}."
            )
    ticks = _prepend_row(0, increments.cumsum())
    segments = _prepend_row(0, is_boundary.cumsum())
    return Sampling(rows[is_usable], ticks[is_usable], mark_starts(segments[is_usable]), interval)


def _prepend_row(value: int, array: np.ndarray) -> np.ndarray:
    return np.insert(array, 0, value)


def _order_rows(times: np.ndarray, episodes: np.ndarray, notes: list[str]) -> np.ndarray:
    rows = np.arange(len(times))
    deltas = np.diff(times)[np.diff(episodes) == 0]
    if not deltas.any():
        raise InputError("The clock does not advance within an episode. Log it with more digits.")
    if np.sum(deltas < 0) > np.sum(deltas > 0):
        notes.append("Reversed the rows, which were newest first.")
        rows = rows[::-1]
        deltas = -deltas
    if (deltas < 0).any():
        # Sorting two runs of a restarted clock would interleave them, which creates short intervals.
        segments = mark_starts(episodes[rows]).cumsum()
        sorted_rows = rows[np.lexsort((times[rows], segments))]
        sorted_deltas = np.diff(times[sorted_rows])[np.diff(segments) == 0]
        threshold = 0.75 * float(np.quantile(deltas[deltas > 0], 0.25))
        is_shuffled = np.mean(deltas < 0) > 0.25 and (sorted_deltas > 0).all()
        short_count = (np.abs(deltas) < threshold).sum()
        if is_shuffled or (sorted_deltas < threshold).sum() <= short_count:
            notes.append("Sorted the rows by time.")
            return sorted_rows
    return rows


def _count_ticks(deltas: np.ndarray, line_numbers: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the number of intervals between consecutive rows, and the interval. NaN in `deltas` counts as one."""
    positive = deltas[deltas > 0]
    interval = float(np.quantile(positive, 0.5, method="lower"))
    # A low quantile finds the interval when most rows follow a dropped row.
    shortest = float(np.quantile(positive, 0.25, method="lower"))
    multiples = positive / shortest
    remainders = multiples - multiples.round()
    is_multiple = np.abs(remainders) < 0.1
    if is_multiple.mean() > 0.9 and multiples.max() > 2.5:
        interval = shortest
    for _ in range(2):
        increments = _round_ratios(np.nan_to_num(deltas / interval, nan=1.0))
        interval = float(np.nanmean(deltas[increments == 1]))
    errors: np.ndarray = np.nan_to_num(deltas / interval - increments)
    errors[increments > 1] = 0
    window_sums = np.convolve(errors, np.ones(DRIFT_WINDOW))
    drift = np.abs(window_sums[: len(errors)])
    if drift.max() > MAX_DRIFT:
        end = int(np.argmax(drift > MAX_DRIFT))
        raise InputError(
            f"line {line_numbers[end + 1]}: the time between rows changes near here, to {deltas[end]:g} from a mean "
            f"of {interval:g}. Pass a part of the log that has one sampling rate."
        )
    return increments, interval


def _round_ratios(ratios: np.ndarray) -> np.ndarray:
    """Round each time difference, in intervals, to a tick count. It is 0 for a repeated row."""
    increments = ratios.round().clip(min=1).astype(np.int64)
    increments[ratios < 0.25] = 0
    # A late timestamp lengthens one interval and shortens the adjacent one; a dropped row does not.
    padded = np.pad(ratios, 1, constant_values=1.0)
    has_short_neighbor = np.minimum(padded[:-2], padded[2:]) < 0.9
    increments[(ratios > 1) & (ratios < 1.75) & has_short_neighbor] = 1
    return increments


def _count_coarse_ticks(
    deltas: np.ndarray, line_numbers: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, float, np.ndarray]:
    """As `_count_ticks`, where several rows share each time. Also return which rows are usable."""
    resolution = float(np.median(deltas[deltas > 0]))
    group_starts = np.flatnonzero(deltas != 0) + 1
    counts = np.diff(group_starts, prepend=0, append=len(deltas) + 1)
    is_adjacent = np.pad(deltas[group_starts - 1] < 1.5 * resolution, 1)
    is_interior = is_adjacent[:-1] & is_adjacent[1:]
    if not is_interior.any():
        raise InputError("The clock is too coarse to measure the sampling rate. Log it with more digits.")
    expected_count = np.quantile(counts[is_interior], 0.5, method="lower")
    # Jitter moves a row to an adjacent group. Any other shortfall is a dropped row, at an unknown position.
    padded = np.pad(counts, 1)
    neighbor_counts = np.maximum(padded[:-2], padded[2:])
    neighbor_excess = (neighbor_counts - expected_count).clip(0)
    is_incomplete = is_interior & (counts + neighbor_excess < expected_count)
    if expected_count < 5:  # At 2.4 rows per time, groups of 2 and 3 are both complete.
        is_incomplete &= counts < expected_count - 1
    is_usable = np.repeat(~is_incomplete, counts)
    if is_incomplete.any():
        notes.append(
            f"Ignored the rows that share a time with a dropped row: {np.sum(~is_usable):,} in total, "
            f"the first at line {line_numbers[~is_usable][0]}."
        )
    is_single_step = (deltas > 0) & (deltas < 1.5 * resolution)
    mean_count = counts[is_interior & ~is_incomplete].mean()
    interval = float(deltas[is_single_step].mean() / mean_count)
    gap_increments = np.rint((deltas - resolution) / interval) + 1
    increments = np.where(deltas > 1.5 * resolution, gap_increments, 1)
    return increments.astype(np.int64), interval, is_usable
