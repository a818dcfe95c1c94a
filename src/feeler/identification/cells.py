"""Conversion of CSV cells to numbers."""

import math
import re

import numpy as np

BLOCK_SIZE = 4096
_MISSING_MARKER = re.compile(r"|-+|\?|#.*|[-+]?(nan|inf|infinity)|<?n/?a>?|nat|null|none", re.IGNORECASE)
_COMMENT = re.compile(r"(?!#N/A|#[A-Z/0]+[!?]$)[#%]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_ASCII_PUNCTUATION = str.maketrans(
    "\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH FULL STOP}", "--+."
)
"""`float` accepts any Unicode digit, but only ASCII signs and points."""
_BOOLEANS = {"true": 1.0, "false": 0.0}


def parse_number(cell: str) -> float:
    """Return the value of `cell`, with a comma read as a decimal mark, or NaN if it is not a number."""
    text = cell.replace(",", ".")
    try:
        return float(text if text.isascii() else text.translate(_ASCII_PUNCTUATION))
    except ValueError:
        return _BOOLEANS.get(cell.strip().lower(), math.nan)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a finite number."""
    return math.isfinite(parse_number(cell))


def is_missing_marker(cell: str) -> bool:
    """Return whether `cell` is blank or marks a missing value, as `NaN`, `null` and `#N/A` do."""
    return _MISSING_MARKER.fullmatch(cell.strip()) is not None


def is_comment(cell: str) -> bool:
    """Return whether a row that starts with `cell` is a comment. A spreadsheet error such as `#DIV/0!` is not."""
    return _COMMENT.match(cell) is not None


def parse_numbers(cells: np.ndarray) -> np.ndarray:
    """Apply `parse_number` to a string array, with NumPy's faster cast for each block that it can convert.

    Args:
        cells: One column of strings.

    Returns:
        A float64 array of the same length.
    """
    values = np.empty(len(cells))
    for start in range(0, len(cells), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        try:
            values[block] = cells[block].astype(np.float64)
        except ValueError:
            values[block] = [parse_number(cell) for cell in cells[block].tolist()]
    return values


def find_ambiguous_comma(columns: list[np.ndarray]) -> tuple[int, int] | None:
    """Find a comma that may separate thousands.

    Commas are decimal marks only if no cell has a point and at least one cell cannot be read as thousands.

    Args:
        columns: String arrays of equal length.

    Returns:
        The row index and the column index of the first such cell, or None.
    """
    comma_rows = [_find_rows(column, ",") for column in columns]
    first = min(((int(rows[0]), index) for index, rows in enumerate(comma_rows) if len(rows)), default=None)
    if first is None or any(len(_find_rows(column, ".")) for column in columns):
        return first
    comma_cells = (column[row] for column, rows in zip(columns, comma_rows, strict=True) for row in rows)
    return first if all(_THOUSANDS.fullmatch(cell.strip()) for cell in comma_cells) else None


def _find_rows(column: np.ndarray, substring: str) -> np.ndarray:
    """Return the indices of the cells of `column` that contain `substring`."""
    positions = np.strings.find(column, substring)
    return np.flatnonzero(positions >= 0)
