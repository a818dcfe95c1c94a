"""Conversion of dates and times of day to seconds."""

import math
import re
from datetime import UTC, datetime

import dateutil.parser
import numpy as np

SECONDS_PER_DAY = 86400
TIME_OF_DAY = re.compile(
    r"(?P<hours>\d{1,4}):(?P<minutes>\d\d)(?::(?P<seconds>\d\d))?(?P<fraction>[.,:]\d+)?\s*(?P<meridiem>[ap]m)?"
    r"(?:\s*(?P<offset>[-+]\d\d:?\d\d)(?![-\d]))?",
    re.IGNORECASE,
)


def parse_timestamps(cells: np.ndarray) -> tuple[np.ndarray, bool]:
    """Parse a column of dates with times, or of times alone.

    Args:
        cells: A string array.

    Returns:
        The times, with NaN for other cells, and whether they are known to be in seconds. `10:05` alone is 605, which
        may be minutes or seconds.
    """
    texts = np.strings.strip(cells).tolist()
    seconds = np.fromiter(map(_parse_iso, texts), np.float64, len(texts))
    if np.isfinite(seconds).mean() > 0.5:
        return seconds, True

    date_indices: dict[str, int] = {}
    row_dates = np.zeros(len(texts), np.intp)
    has_seconds = False
    for row, text in enumerate(texts):
        if match := TIME_OF_DAY.search(text):
            seconds[row] = _get_seconds(match)
            date = f"{text[: match.start()]} {text[match.end() :]}".strip(" ,T_-[]Z")
            row_dates[row] = date_indices.setdefault(date, len(date_indices))
            has_seconds = has_seconds or bool(match["seconds"] or match["fraction"] or match["meridiem"] or date)
    if any(date_indices):
        return seconds + _parse_dates(list(date_indices))[row_dates] * SECONDS_PER_DAY, True
    _unwrap_times(seconds)
    return (seconds, True) if has_seconds else (seconds / 60, False)


def _unwrap_times(seconds: np.ndarray) -> None:
    """Remove the jumps at midnight from the times of day `seconds`, in place."""
    rows = np.flatnonzero(np.isfinite(seconds))
    if not len(rows):
        return
    # A clock that displays only minutes and seconds wraps after an hour.
    period = 3600 if seconds[rows].max() < 3600 else SECONDS_PER_DAY
    deltas = np.diff(seconds[rows])
    magnitudes = np.abs(deltas)
    is_wrap = (magnitudes > 0.95 * period) & (magnitudes < period)
    wraps = -np.sign(deltas) * is_wrap
    seconds[rows[1:]] += period * wraps.cumsum()


def _parse_iso(text: str) -> float:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)).timestamp()


def _get_seconds(match: re.Match[str]) -> float:
    hours = int(match["hours"])
    minutes = int(match["minutes"])
    fraction = float("0." + match["fraction"][1:]) if match["fraction"] else 0.0
    if match["fraction"] and not match["seconds"]:
        return 60 * hours + minutes + fraction  # The format is MM:SS.f.
    if match["meridiem"]:
        hours = hours % 12 + 12 * (match["meridiem"].lower() == "pm")
    if offset := match["offset"]:
        hours -= int(offset[:3])
        minutes -= int(offset[0] + offset[-2:])
    return 3600 * hours + 60 * minutes + int(match["seconds"] or 0) + fraction


def _parse_dates(dates: list[str]) -> np.ndarray:
    """Return day numbers. Of day-first and month-first order, use the one that gives the shorter log."""
    month_first = np.array([_parse_date(date, day_first=False) for date in dates])
    day_first = np.array([_parse_date(date, day_first=True) for date in dates])
    days = day_first if _score_dates(day_first) < _score_dates(month_first) else month_first
    return days - np.nan_to_num(days[0])


def _score_dates(days: np.ndarray) -> tuple[int, float]:
    """Return the number of invalid dates, and the total number of days between consecutive dates."""
    deltas = np.diff(days)
    distances = np.abs(deltas)
    return int(np.isnan(days).sum()), float(np.nansum(distances))


def _parse_date(date: str, day_first: bool) -> float:
    if duration := re.fullmatch(r"(\d+) days?|", date):
        return float(duration[1] or 0)
    try:
        return dateutil.parser.parse(date, dayfirst=day_first, ignoretz=True).toordinal()
    except ValueError, OverflowError:
        return math.nan
