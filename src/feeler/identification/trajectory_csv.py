"""Reading a real system's CSV log as a trajectory with one row per control step."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feeler.core.column_names import EPISODE, TIME, get_column_names
from feeler.core.spaces import ActionSpace, DiscreteActionSpace, ObservationSpace
from feeler.identification.cells import is_missing_marker
from feeler.identification.clock import Clock, find_clock_candidates, match_period, select_clock
from feeler.identification.columns import assign_columns, resolve_names
from feeler.identification.layout import SAMPLE_LINE_COUNT, detect_layout
from feeler.identification.resampling import Steps, resample_steps
from feeler.identification.sampling import Sampling, assume_uniform_sampling, measure_sampling
from feeler.identification.table import Table, read_table
from feeler.identification.values import clip_actions, encode_actions, encode_observations, extract_values
from feeler.utils.errors import InputError

MAX_FILE_BYTES = 2**27


class Trajectory(NamedTuple):
    """Logged control steps, oldest first.

    Attributes:
        observations: A finite, flat observation per step.
        actions: The action executed after each observation. Before an episode start or a gap, it may be a placeholder.
        episode_start: Whether the step is the first of its episode.
        gap_lengths: The number of missing steps before each step, within its episode. A missing action counts as one.
        period: The seconds per step: measured by the log's clock, or else the expected period.
        notes: Sentences that state how the log was interpreted and corrected.
    """

    observations: np.ndarray
    actions: np.ndarray
    episode_start: np.ndarray
    gap_lengths: np.ndarray
    period: float | None
    notes: list[str]


def read_trajectory(
    path: Path, observations: ObservationSpace, actions: ActionSpace, period: float | None, columns: Mapping[str, str]
) -> Trajectory:
    """Read a CSV log in which each row has an observation and the action executed after it.

    Args:
        path: A UTF-8 file.
        observations: The observation space.
        actions: The action space.
        period: The control period in seconds, or None to take each row as one step.
        columns: The heading or column number for any of Feeler's column names. Other columns are ignored.

    Returns:
        The trajectory at the control period.

    Raises:
        InputError: The file is unreadable or ambiguous, does not match the spaces or `period`, or has no transition.
    """
    observation_names, action_names = get_column_names(observations, actions)
    names = [*observation_names, *action_names]
    notes: list[str] = []
    table, assigned, clock = _read_columns(path, names, resolve_names(columns, names), notes)
    values = extract_values(table, names, [assigned[name] for name in names])
    observation_values, action_values = np.split(values, [len(observation_names)], axis=1)

    episodes = _index_episodes(table, assigned.get(EPISODE))
    if clock is None:
        notes.append("The log has no clock: took each row as one control step.")
        sampling = assume_uniform_sampling(episodes)
        stride = 1
    else:
        sampling = measure_sampling(_fill_times(clock.times), episodes, table.line_numbers, notes)
        assert sampling.interval is not None
        stride, period = match_period(clock, sampling.interval, period, notes)

    action_values[_get_final_rows(sampling)] = np.nan  # No observation follows these actions.
    action_values = clip_actions(actions, action_values, table.line_numbers, notes)
    is_observed = np.isfinite(observation_values).all(axis=1)
    steps = resample_steps(
        sampling, stride, is_observed, action_values, isinstance(actions, DiscreteActionSpace), notes
    )
    line_numbers = table.line_numbers[steps.rows]
    if not is_observed.all():
        notes.append(
            f"Ignored the rows with a missing observation: {np.sum(~is_observed):,} in total, "
            f"the first at line {table.line_numbers[~is_observed][0]}."
        )
    return Trajectory(
        observations=encode_observations(observations, observation_values[steps.rows], line_numbers),
        actions=encode_actions(actions, steps.actions),
        episode_start=steps.episode_start,
        gap_lengths=_measure_gaps(steps, line_numbers, notes),
        period=period,
        notes=notes,
    )


def _read_columns(
    path: Path, names: list[str], columns: Mapping[str, str], notes: list[str]
) -> tuple[Table, dict[str, int], Clock | None]:
    """Return the data rows, the column index of each name, and the clock."""
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"The file has {size:,} bytes, over the limit of {MAX_FILE_BYTES // 2**20} MB. Pass its latest part."
            )
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        layout = detect_layout(lines[:SAMPLE_LINE_COUNT], [columns.get(name, name) for name in names])
        assigned = assign_columns(layout.header, names, columns)
        candidates = find_clock_candidates(layout, assigned, columns)
        table = read_table(lines, layout, [assigned[name] for name in names], [*assigned.values(), *candidates], notes)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError, csv.Error:
        raise InputError("The file is not CSV in UTF-8. Save it as 'CSV UTF-8'.") from None
    if len(table.line_numbers) < 2:
        raise InputError(f"The log has no transition: expected at least 2 data rows, found {len(table.line_numbers)}.")
    clock = select_clock(table, layout, candidates, assigned.get(TIME), columns.get(TIME))
    if clock is not None:
        table, clock = _drop_summary_rows(table, clock, notes)
    return table, assigned, clock


def _drop_summary_rows(table: Table, clock: Clock, notes: list[str]) -> tuple[Table, Clock]:
    """Drop rows that have text such as `Total` instead of a time."""
    untimed_rows: list[int] = np.flatnonzero(np.isnan(clock.times)).tolist()
    text_rows = [row for row in untimed_rows if not is_missing_marker(table.cells[clock.column_index][row])]
    if not text_rows:
        return table, clock
    notes.append(
        f"Ignored the rows whose time is text: {len(text_rows):,} in total, the first at line "
        f"{table.line_numbers[text_rows[0]]} ({table.cells[clock.column_index][text_rows[0]][:30]!r})."
    )
    rows = np.delete(np.arange(len(clock.times)), text_rows)
    return table.select_rows(rows), clock._replace(times=clock.times[rows])


def _fill_times(times: np.ndarray) -> np.ndarray:
    """Give each row with no time an evenly spaced one, relative to the first known time."""
    known_rows = np.flatnonzero(np.isfinite(times))
    known_times = times[known_rows] - times[known_rows[0]]
    rows = np.arange(len(times))
    slopes = np.diff(known_times) / np.diff(known_rows)
    slope = float(np.median(slopes))
    rows_outside = rows - rows.clip(known_rows[0], known_rows[-1])
    return np.interp(rows, known_rows, known_times) + slope * rows_outside


def _index_episodes(table: Table, column_index: int | None) -> np.ndarray:
    """Return each row's episode index. A blank label continues the episode, as in a spreadsheet's merged cells."""
    is_start = np.zeros(len(table.line_numbers), bool)
    if column_index is not None:
        labels = np.strings.strip(table.cells[column_index])
        is_labeled = labels != ""
        is_labeled[0] = True
        labeled_rows = np.flatnonzero(is_labeled)
        is_start[labeled_rows[1:]] = labels[labeled_rows[1:]] != labels[labeled_rows[:-1]]
    if is_start[1:].all():
        raise InputError(
            f"Each row has its own {EPISODE}, so there is no transition. Give an episode's rows one label."
        )
    return np.cumsum(is_start)


def _get_final_rows(sampling: Sampling) -> np.ndarray:
    return sampling.rows[np.append(sampling.episode_start[1:], True)]


def _measure_gaps(steps: Steps, line_numbers: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return `Trajectory.gap_lengths`."""
    has_action = np.isfinite(steps.actions[:-1]).all(axis=1)
    is_complete = (np.diff(steps.step_indices) == 1) & has_action
    continues = ~steps.episode_start[1:]
    if not (is_complete & continues).any():
        raise InputError(
            "The log has no transition: no two consecutive control steps have complete observations and an action "
            "between them. Log every value at each control step."
        )
    after_gap = np.insert(continues & ~is_complete, 0, False)
    if after_gap.any():
        notes.append(
            f"Skipped the gaps from dropped rows or missing values: {after_gap.sum():,} in total, "
            f"the first before line {line_numbers[after_gap][0]}."
        )
    skipped_counts = np.diff(steps.step_indices, prepend=0) - 1
    return np.where(after_gap, skipped_counts.clip(min=1), 0)
