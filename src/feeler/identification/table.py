"""The data rows of a CSV file, as strings."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from feeler.identification.cells import is_comment, is_missing_marker, is_number, parse_numbers
from feeler.identification.layout import WHITESPACE, Layout, split_lines
from feeler.utils.errors import InputError

_FORMAT_ROW_COUNT = 20
"""The number of rows that must agree on a number format before a shorter last cell counts as truncated."""


class Table(NamedTuple):
    """Selected columns of a file.

    Attributes:
        cells: A string array for each column index.
        values: The same columns as numbers, with NaN for other cells.
        line_numbers: The line of each row, counting from 1.
    """

    cells: dict[int, np.ndarray]
    values: dict[int, np.ndarray]
    line_numbers: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> Table:
        """Return the table with only `rows`, in that order."""
        cells = {index: column[rows] for index, column in self.cells.items()}
        values = {index: column[rows] for index, column in self.values.items()}
        return Table(cells, values, self.line_numbers[rows])


def read_table(
    lines: list[str], layout: Layout, value_indices: Sequence[int], text_indices: Iterable[int], notes: list[str]
) -> Table:
    """Read the data rows, without blank lines, comments, units or repeated headers.

    Args:
        lines: All lines of the file, with their line ends.
        layout: The structure of the file.
        value_indices: The columns of the observations and actions.
        text_indices: Other columns to read.
        notes: Receives a line if the last row is truncated.

    Returns:
        The selected columns. A truncated cell is blank.

    Raises:
        InputError: A row has more cells than the header.
    """
    indices = list(dict.fromkeys([*value_indices, *text_indices]))
    line_numbers: list[int] = []
    rows = map(operator.itemgetter(*indices), _iterate_rows(lines, layout, line_numbers, notes))
    flat_cells: np.ndarray = np.fromiter(chain.from_iterable(rows), np.dtypes.StringDType())
    matrix = flat_cells.reshape(-1, len(indices))
    cells = dict(zip(indices, matrix.T, strict=True))
    values = {index: parse_numbers(column) for index, column in cells.items()}
    table = Table(cells, values, np.array(line_numbers))

    is_data = np.zeros(len(line_numbers), bool)
    for index in value_indices:
        is_data |= np.isfinite(table.values[index])
    follows_data = np.logical_or.accumulate(is_data)
    for row in np.flatnonzero(~is_data & follows_data):
        is_data[row] = _is_missing_row(matrix[row].tolist(), len(value_indices))
    return table if is_data.all() else table.select_rows(is_data)


def _is_missing_row(cells: list[str], value_count: int) -> bool:
    """Return whether a row without values is a step with no data, and not a line of text."""
    if not any(cell.strip() for cell in cells):
        return False
    return all(map(is_missing_marker, cells[:value_count])) or any(map(is_number, cells[value_count:]))


def _iterate_rows(lines: list[str], layout: Layout, line_numbers: list[int], notes: list[str]) -> Iterator[list[str]]:
    """Yield rows of at least the header's width, and append the line number of each to `line_numbers`."""
    width = len(layout.header.headings)
    last_line_number = next((index + 1 for index in reversed(range(len(lines))) if lines[index].strip()), 0)
    reader = split_lines(lines[layout.preamble_line_count : last_line_number], layout.delimiter)
    for cells in reader:
        line_number = layout.preamble_line_count + reader.line_num
        if not cells or ("#" in cells[0] and is_comment(cells[0])):
            continue
        if line_number == last_line_number and _is_truncated(cells, lines, line_number, layout):
            notes.append(f"Line {line_number} is truncated: ignored its last cell, {cells[-1][:30]!r}.")
            cells[-1] = ""
        elif len(cells) != width:
            if not any(map(is_number, cells)):
                continue
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"line {line_number} has more cells than the header: {len(cells)}, expected {width}. "
                    "Quote the cells that contain the delimiter, or delete the line."
                )
            if layout.delimiter == WHITESPACE and line_number != last_line_number:
                cells = ["nan"] * width  # The position of the blank cell is unknown.
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        line_numbers.append(line_number)
        yield cells


def _is_truncated(cells: list[str], lines: list[str], line_number: int, layout: Layout) -> bool:
    """Return whether the last row has fewer cells than the rows before it, or ends within a number."""
    start = max(line_number - 1 - _FORMAT_ROW_COUNT, layout.preamble_line_count)
    previous_rows = [row for row in split_lines(lines[start : line_number - 1], layout.delimiter) if row]
    if not previous_rows:
        return False
    is_terminated = lines[line_number - 1].endswith("\n")
    if len(cells) < min(map(len, previous_rows)):
        return not is_terminated or _has_fewer_decimals(cells, previous_rows) or not is_number(cells[-1])
    if is_terminated or len(cells) > min(map(len, previous_rows)):
        return False
    if is_number(previous_rows[-1][len(cells) - 1]) and not is_number(cells[-1]):
        return not is_missing_marker(cells[-1])
    return len(previous_rows) == _FORMAT_ROW_COUNT and _has_fewer_decimals(cells, previous_rows)


def _has_fewer_decimals(cells: list[str], previous_rows: list[list[str]]) -> bool:
    def count_decimals(cell: str) -> int:
        return len(cell.strip().replace(",", ".").partition(".")[2])

    return count_decimals(cells[-1]) < min(count_decimals(row[len(cells) - 1]) for row in previous_rows)
