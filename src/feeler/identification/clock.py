"""Selection of a log's clock column, its unit, and its relation to the control period."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from feeler.identification.cells import is_missing_marker
from feeler.identification.columns import (
    NO_COLUMN,
    TIME,
    TIME_WORD,
    format_option,
    is_time_heading,
    split_unit,
    split_words,
)
from feeler.identification.layout import Layout
from feeler.identification.table import Table
from feeler.identification.timestamps import SECONDS_PER_DAY, TIME_OF_DAY, parse_timestamps
from feeler.utils.errors import InputError

PERIOD_TOLERANCE = 0.1
"""The largest relative difference between the control period and the sampling interval."""
MULTIPLE_TOLERANCE = 0.025
"""The same for a multiple of the sampling interval. It is smaller because some multiple is always near."""
STEPS = "steps"
SECONDS_PER_UNIT = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600, "days": SECONDS_PER_DAY}
_UNIT_SPELLINGS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us usec micros microsecond microseconds \N{GREEK SMALL LETTER MU}s",
    "ns": "ns nsec nanos nanosecond nanoseconds",
    "min": "min mins minute minutes",
    "h": "h hr hrs hour hours",
    "days": "d day days",
    STEPS: "step steps timestep timesteps",
}
_UNITS = {spelling: unit for unit, spellings in _UNIT_SPELLINGS.items() for spelling in spellings.split()}
_DEFAULT_UNITS = "s", "ms", "us", "ns"
_NO_CLOCK_ADVICE = f"if each row is one control step, add {format_option({TIME: NO_COLUMN})}"


class Clock(NamedTuple):
    """A column of times.

    Attributes:
        index: The column index.
        reference: Its heading or number, for messages.
        times: The time of each row, with NaN where it is missing.
        unit: A key of `SECONDS_PER_UNIT`, `STEPS`, or None if the file does not state it.
        is_confirmed: False if only its position and its uniform steps suggest that it is a clock.
    """

    column_index: int
    reference: str
    times: np.ndarray
    unit: str | None
    is_confirmed: bool = True


def find_clock_candidates(layout: Layout, assigned: Mapping[str, int], columns: Mapping[str, str]) -> list[int]:
    """Return the indices of the columns that may be the clock.

    Args:
        layout: The structure of the file.
        assigned: The column index of each name.
        columns: The user's heading for any name.

    Returns:
        The column that the user named. Otherwise, each unassigned column that has a heading or a first cell like a
        clock's, and the first column.
    """
    if TIME in columns:
        return [assigned[TIME]] if TIME in assigned else []
    used = {index for name, index in assigned.items() if name != TIME}
    dates = {index for index, cell in enumerate(layout.first_row) if TIME_OF_DAY.search(cell)}
    return [
        index
        for index, heading in enumerate(layout.header.headings)
        if index not in used
        and (index == 0 or index in dates or is_time_heading(heading) or _find_unit(heading, is_clock=False))
    ]


def select_clock(
    table: Table, layout: Layout, candidates: Collection[int], named_index: int | None, requested: str | None
) -> Clock | None:
    """Select the clock among `candidates`.

    Args:
        table: The data rows.
        layout: The structure of the file.
        candidates: The result of `find_clock_candidates`.
        named_index: The column that is headed `time` or that the user named, if any.
        requested: The user's heading for the clock, which may end with a unit in brackets.

    Returns:
        The clock, or None if the log has none.

    Raises:
        InputError: The named column does not hold times, or several columns are clocks with different rates.
    """
    if named_index is not None:
        clock = _read_clock(table, layout, named_index, requested)
        if np.isfinite(clock.times).sum() >= 2:
            return clock
    ranked: dict[int, list[Clock]] = {}
    for index in candidates:
        clock = _read_clock(table, layout, index, None)
        rank = _rank_clock(clock, layout.header.headings[index])
        if rank is not None:
            ranked.setdefault(rank, []).append(clock)
    if not ranked:
        for index in candidates:
            heading = layout.header.headings[index]
            if index == named_index or (_is_clock_heading(heading) and "date" not in split_words(heading)):
                _require_times(table, _read_clock(table, layout, index, requested))
        return None
    clocks = ranked[min(ranked)]
    durations = [_get_duration(clock) for clock in clocks]
    if max(durations) > (1 + PERIOD_TOLERANCE) * min(durations):
        options = " or ".join(format_option({TIME: clock.reference}) for clock in clocks)
        raise InputError(f"The log has {len(clocks)} clocks that run at different rates. Select one: {options}")
    return max(clocks, key=_count_changes)


def _count_changes(clock: Clock) -> int:
    deltas = np.diff(clock.times)
    return int(np.count_nonzero(deltas))


def _require_times(table: Table, clock: Clock) -> None:
    """Raise `InputError` if the column of `clock` has text but no time."""
    if np.isfinite(clock.times).any():
        return
    text = next((cell for cell in table.cells[clock.column_index] if not is_missing_marker(cell)), None)
    if text is not None:
        raise InputError(
            f"Column {clock.reference} has {text[:40]!r}, expected a number or a date such as 2025-03-01 10:00:00. "
            f"Convert it, or, {_NO_CLOCK_ADVICE}"
        )


def _is_clock_heading(heading: str) -> bool:
    """Return whether `heading` has only words for time. `t` alone is excluded: it may be a temperature."""
    words = split_words(split_unit(heading)[0])
    return is_time_heading(heading) and words != ["t"] and all(TIME_WORD.fullmatch(w) or w in _UNITS for w in words)


def _find_unit(text: str, is_clock: bool) -> str | None:
    """Return the time unit in `text`. Unless `is_clock`, it must be all of `text` or all of its brackets."""
    if is_clock:
        words = split_words(text)[::-1]
    else:
        stem, unit = split_unit(text.casefold())
        words = [unit, stem] if len(stem) > 1 else [unit]
    return next((_UNITS[word] for word in words if word in _UNITS), None)


def _read_clock(table: Table, layout: Layout, index: int, requested: str | None) -> Clock:
    reference = layout.header.get_reference(index)
    times = table.values[index].copy()
    times[np.isinf(times)] = np.nan
    if np.isnan(times).mean() > 0.5:
        timestamps, is_seconds = parse_timestamps(table.cells[index])
        if np.isfinite(timestamps).sum() > np.isfinite(times).sum():
            times = timestamps
            if is_seconds:
                return Clock(index, reference, times, "s")
    heading = layout.header.headings[index]
    unit_cell = layout.units[index] if index < len(layout.units) else ""
    is_clock = bool(requested) or (is_time_heading(heading) and heading != "T")
    sources = split_unit(requested or "")[1], heading, f"({unit_cell.strip(' ()[]')})"
    unit = next(filter(None, (_find_unit(source, is_clock) for source in sources)), None)
    deltas = np.diff(times)
    if not is_clock and unit is None and np.median(deltas) == 1:
        return Clock(index, reference, times, STEPS, is_confirmed=False)
    return Clock(index, reference, times, unit, is_confirmed=is_clock or unit is not None)


def _rank_clock(clock: Clock, heading: str) -> int | None:
    """Return the priority of a detected clock, lowest first, or None if it is not a clock."""
    deltas = _compute_deltas(clock)
    changes = deltas[deltas != 0]
    # A column of dates alone changes too rarely to measure a rate.
    if not len(changes) or len(changes) < min(3, len(deltas)):
        return None
    ratios = changes / np.quantile(changes, 0.5, method="lower")
    is_strict = len(changes) == len(deltas)
    if not clock.is_confirmed:
        is_uniform = np.abs(ratios - 1) < 0.02
        return 3 if is_strict and len(deltas) >= 8 and is_uniform.mean() >= 0.8 else None
    if np.mean(ratios > 0) < 0.75 and not _is_clock_heading(heading):
        return None
    if clock.unit == STEPS:
        return 2 if is_strict else None
    return 0 if clock.unit else 1


def _compute_deltas(clock: Clock) -> np.ndarray:
    """Return the differences between consecutive known times."""
    known_times = clock.times[np.isfinite(clock.times)]
    return np.diff(known_times)


def _get_duration(clock: Clock) -> float:
    """Return the elapsed time without pauses and restarts, in seconds if the unit is known."""
    deltas: np.ndarray = np.abs(_compute_deltas(clock))
    median = float(np.median(deltas[deltas > 0]))
    duration = float(deltas[deltas < 10 * median].sum())
    return duration * SECONDS_PER_UNIT.get(clock.unit or "", 1)


def match_period(clock: Clock, interval: float, period: float | None, notes: list[str]) -> tuple[int, float | None]:
    """Relate the sampling interval to the control period.

    Args:
        clock: The log's clock.
        interval: The time between rows, in the unit of `clock`.
        period: The control period in seconds, or None to take each row as one step.
        notes: Receives a line that states the clock and its rate.

    Returns:
        The number of rows per control step, and the measured seconds per control step if that is known.

    Raises:
        InputError: The unit is ambiguous, or `period` is not an integer multiple of `interval`.
    """
    unit = clock.unit or (_infer_unit(clock, interval, period) if period else None)
    if unit == STEPS and abs(interval - 1) > MULTIPLE_TOLERANCE:
        raise InputError(
            f"Column {clock.reference} advances by {interval:g} steps per row, expected 1. "
            f"Log every step, or, {_NO_CLOCK_ADVICE}"
        )
    if unit is None or unit == STEPS:
        notes.append(f"Column {clock.reference} advances by {interval:g} per row: took each row as one control step.")
        return 1, period
    seconds = interval * SECONDS_PER_UNIT[unit]
    description = f"Column {clock.reference}, read in {unit}, has rows {seconds:.4g} s apart"
    if not period:
        notes.append(f"{description}. The family states no period to check this against.")
        return 1, seconds
    stride = _get_stride(seconds, period)
    if stride is None:
        unit_advice = f" If the unit is not {unit}, state it: {_format_unit_option(clock, 'UNIT')}"
        raise InputError(
            f"{description}, which does not divide the control period of {period:g} s. Log at "
            f"{1 / period:g} Hz or an integer multiple of it, or train on a simulator with steps of {seconds:.4g} s."
            + ("" if clock.unit else unit_advice)
        )
    notes.append(f"{description}, for a control period of {period:g} s.")
    return stride, period if math.isclose(stride * seconds, period, rel_tol=1e-3) else stride * seconds


def _format_unit_option(clock: Clock, unit: str) -> str:
    return format_option({TIME: f"{split_unit(clock.reference)[0]} ({unit})"})


def _get_stride(seconds: float, period: float) -> int | None:
    stride = max(round(period / seconds), 1)
    tolerance = PERIOD_TOLERANCE if stride == 1 else MULTIPLE_TOLERANCE
    return stride if abs(stride * seconds / period - 1) < tolerance else None


def _infer_unit(clock: Clock, interval: float, period: float) -> str:
    """Return the unit of a clock that does not state one, if only one is plausible."""
    start = abs(float(np.nanmin(clock.times)))
    for unit in _DEFAULT_UNITS:
        is_unix_time = 1e9 < start * SECONDS_PER_UNIT[unit] < 4e9 and interval * SECONDS_PER_UNIT[unit] > 1e-5
        if is_unix_time and (unit != "s" or interval < 1e5):
            return unit
    strides = {unit: _get_stride(interval * seconds, period) for unit, seconds in SECONDS_PER_UNIT.items()}
    for unit in _DEFAULT_UNITS:
        if strides[unit] == 1:
            return unit
    if not clock.is_confirmed:
        raise InputError(
            f"Column {clock.reference} advances by {interval:g} per row, and the control period is {period:g} s. "
            f"If it is the clock, add {format_option({TIME: clock.reference})} or, {_NO_CLOCK_ADVICE}"
        )
    plausible = [unit for unit, stride in strides.items() if stride and stride < len(clock.times)]
    if abs(interval - 1) < MULTIPLE_TOLERANCE:
        plausible.insert(0, STEPS)
    if plausible in ([], ["s"]):
        return "s"
    options = " or ".join(_format_unit_option(clock, unit) for unit in plausible)
    seconds_hint = "" if strides["s"] else f" If it is in seconds, log at {1 / period:g} Hz instead."
    raise InputError(
        f"The unit of column {clock.reference} is ambiguous: it advances by {interval:g} per row, and the control "
        f"period is {period:g} s.{seconds_hint} To state the unit, add {options}"
    )
