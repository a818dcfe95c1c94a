"""Validation of logged values against the observation and action spaces."""

from collections.abc import Sequence

import numpy as np

from feeler.core.spaces import (
    MAX_ABS_OBSERVATION,
    MAX_ACTION_OVERSHOOT,
    ActionSpace,
    DiscreteActionSpace,
    ObservationSpace,
)
from feeler.identification.cells import find_ambiguous_comma, is_missing_marker
from feeler.identification.table import Table
from feeler.utils.errors import InputError


def extract_values(table: Table, names: Sequence[str], indices: Sequence[int]) -> np.ndarray:
    """Return the given columns as one matrix.

    Args:
        table: The data rows.
        names: The name of each column, for messages.
        indices: The index of each column.

    Returns:
        A matrix with a column per name, and NaN for each missing or non-finite value.

    Raises:
        InputError: A cell is text, a comma is ambiguous, or a column has no number.
    """
    if ambiguous := find_ambiguous_comma([table.cells[index] for index in indices]):
        row, column = ambiguous
        raise InputError(
            f"line {table.line_numbers[row]}: {names[column]} is {table.cells[indices[column]][row]!r}, where the "
            "comma may mark decimals or thousands. Save the numbers with a decimal point and no separators."
        )
    for name, index in zip(names, indices, strict=True):
        nan_rows = np.flatnonzero(np.isnan(table.values[index]))
        cells = table.cells[index][nan_rows].tolist()
        text = next((cell for cell in dict.fromkeys(cells) if not is_missing_marker(cell)), None)
        if text is not None:
            raise InputError(
                f"line {table.line_numbers[nan_rows[cells.index(text)]]}: {name} is {text[:40]!r}, expected a number. "
                "Correct it, or leave the cell blank to mark a missing value."
            )
        if len(nan_rows) == len(table.line_numbers):
            raise InputError(f"Column {index + 1} ({name}) has no number. Select another: --column {name}=HEADING")
    values = np.column_stack([table.values[index] for index in indices])
    values[np.abs(values) >= MAX_ABS_OBSERVATION] = np.nan
    return values


def encode_observations(space: ObservationSpace, values: np.ndarray, line_numbers: np.ndarray) -> np.ndarray:
    """Convert logged observations to flat vectors, in which discrete fields are one-hot.

    Args:
        space: The observation space.
        values: A finite row per step.
        line_numbers: The line of each row.

    Returns:
        A float32 matrix.

    Raises:
        InputError: A discrete value is not in its range.
    """
    boundaries = np.cumsum([field.raw_size for field in space.fields])
    parts = np.split(values, boundaries[:-1], axis=1)
    for index, field in enumerate(space.fields):
        if field.categories is not None:
            _require_categories(parts[index], field.first, field.categories, field.key or "observation", line_numbers)
            parts[index] = parts[index] == field.first + np.arange(field.categories)
    return np.hstack(parts, dtype=np.float32)


def clip_actions(space: ActionSpace, values: np.ndarray, line_numbers: np.ndarray, notes: list[str]) -> np.ndarray:
    """Clip actions that slightly exceed their bounds.

    Args:
        space: The action space.
        values: A row per logged action, with NaN where it is missing.
        line_numbers: The line of each row.
        notes: Receives a line if any action is clipped.

    Returns:
        `values`, within the bounds.

    Raises:
        InputError: An action exceeds a bound by over `MAX_ACTION_OVERSHOOT`, or is not a valid discrete action.
    """
    if isinstance(space, DiscreteActionSpace):
        _require_categories(values, space.first, space.count, "action", line_numbers)
        return values
    clipped = space.clip(values)
    excess = np.abs(values - clipped)
    ranges = np.subtract(space.high, space.low)
    rounding_error = 1e-6 * np.abs(clipped)
    is_invalid = excess > MAX_ACTION_OVERSHOOT * ranges + rounding_error
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise InputError(
            f"line {line_numbers[row]}: the action {values[row, column]:g} is outside the agent's bounds, "
            f"{space.low[column]:g} to {space.high[column]:g}. Log it in the simulator's units, as executed."
        )
    is_clipped = (excess > rounding_error).any(axis=1)
    if is_clipped.any():
        notes.append(
            f"Clipped the actions that exceed their bounds, by at most {np.nanmax(excess):.3g}: "
            f"{is_clipped.sum():,} in total, the first at line {line_numbers[is_clipped][0]}."
        )
    return clipped


def encode_actions(space: ActionSpace, values: np.ndarray) -> np.ndarray:
    """Convert the result of `clip_actions` to a batch of `space`. NaN becomes a valid placeholder."""
    if isinstance(space, DiscreteActionSpace):
        return np.nan_to_num(values[:, 0] - space.first).astype(np.int32)
    return space.clip(np.nan_to_num(values).astype(np.float32))


def _require_categories(values: np.ndarray, first: int, count: int, name: str, line_numbers: np.ndarray) -> None:
    column = values[:, 0]
    categories = first + np.arange(count)
    is_invalid = np.isfinite(column) & ~np.isin(column, categories)
    invalid_rows = np.flatnonzero(is_invalid)
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(
            f"line {line_numbers[row]}: {name} is {column[row]:g}. Use an integer in {first}..{first + count - 1}."
        )
