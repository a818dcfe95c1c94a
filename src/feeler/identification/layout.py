"""Detection of a CSV file's delimiter, header and first data row."""

import csv
import re
from _csv import Reader
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from feeler.identification.cells import is_comment, is_missing_marker, is_number
from feeler.identification.columns import Header
from feeler.utils.errors import InputError

SAMPLE_LINE_COUNT = 120
WHITESPACE = " "
DELIMITERS = ",;\t|" + WHITESPACE
_SCORED_ROW_COUNT = 10
_TOKEN_WITH_SPACES = re.compile(
    r'"[^"]*"|(?P<date>\d+[-/.]\w+[-/.]\d+ \d+:\S+(?: [AP]M\b)?)|(?P<heading>(?<!\S)[^\W\d]\S* [(\[][^)\]]*[)\]])'
)


class Layout(NamedTuple):
    """The structure of a file.

    Attributes:
        delimiter: The character between cells.
        header: The headings.
        units: The row of units under the header, or an empty list.
        preamble_line_count: The number of lines up to and including the header.
        first_row: The cells of the first data row.
    """

    delimiter: str
    header: Header
    units: list[str]
    preamble_line_count: int
    first_row: list[str]


def split_lines(lines: Iterable[str], delimiter: str) -> Reader:
    """Return a `csv.reader` over `lines`. For `WHITESPACE`, a date or a heading with a unit stays one cell."""
    if delimiter == WHITESPACE:
        lines = map(_quote_tokens, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _quote_tokens(line: str) -> str:
    line = line.strip().replace("\t", WHITESPACE)
    if ":" in line or "(" in line or "[" in line:
        return _TOKEN_WITH_SPACES.sub(lambda match: f'"{match[0]}"' if match.lastgroup else match[0], line)
    return line


def detect_layout(lines: Sequence[str], headings: Sequence[str]) -> Layout:
    """Find the first line that has all of `headings`, or else the most plausible header or none.

    Args:
        lines: The first lines of the file.
        headings: The expected headings.

    Returns:
        The layout of the file.

    Raises:
        InputError: The file has no data, or its space-separated header does not align with its rows.
    """
    candidates = []
    for delimiter in DELIMITERS:
        rows = [next(split_lines([line], delimiter), []) for line in lines]
        layout = _detect_header(lines, rows, delimiter, headings)
        if _count_matches(layout.header, headings) == len(headings):
            break
        number_count = sum(is_number(cell) for row in rows[-_SCORED_ROW_COUNT:] for cell in row)
        candidates.append((number_count, layout))
    else:
        layout = max(candidates, key=lambda candidate: candidate[0])[1]
    if not layout.header.headings:
        raise InputError(f"Found no header or row of numbers in the first {len(lines)} lines. Pass a CSV table.")
    heading_count = len(layout.header.headings)
    if layout.delimiter == WHITESPACE and layout.first_row and len(layout.first_row) != heading_count:
        raise InputError(
            f"line {layout.preamble_line_count}: found {heading_count} space-separated headings for "
            f"{len(layout.first_row)} cells. Write each heading as one word, or separate the cells with commas."
        )
    return layout


def _detect_header(lines: Sequence[str], rows: list[list[str]], delimiter: str, headings: Sequence[str]) -> Layout:
    widths = [_get_width(row) for row in rows]
    data_indices = [index for index, row in enumerate(rows) if _is_data_row(row)]
    data_width = max((widths[index] for index in data_indices[-_SCORED_ROW_COUNT:]), default=0)
    first_data_index = next((index for index in data_indices if widths[index] == data_width), len(rows))
    best_score = (0, False)
    header = Header([""] * data_width)
    preamble_line_count = first_data_index
    # A header may contain numbers, so rows up to the first data row are candidates if they also contain text.
    excluded = {index for index in data_indices if index > first_data_index or all(map(is_number, rows[index]))}
    for index in sorted(set(range(len(rows))) - excluded):
        candidate = Header(_split_header(lines[index], delimiter, data_width))
        is_aligned = index < first_data_index and _get_width(candidate.headings) >= max(data_width, 1)
        match_count = _count_matches(candidate, headings)
        score = (match_count, len(candidate.headings) == data_width)
        is_first = not any(header.headings)
        if (is_aligned or match_count == len(headings)) and (is_first or score > best_score):
            best_score = score
            header = candidate
            preamble_line_count = index + 1
    first_index = next((index for index in data_indices if index >= preamble_line_count), len(rows))
    units = next((row for row in rows[preamble_line_count:first_index] if any(row)), [])
    first_row = rows[first_index] if first_index < len(rows) else []
    return Layout(delimiter, header, units, preamble_line_count, first_row)


def _split_header(line: str, delimiter: str, data_width: int) -> list[str]:
    """Split a header, which `numpy.savetxt` and MATLAB write as a comment."""
    line = re.sub(r"^\s*(#+|%|//) *(?=[\w\"])", "", line)
    aligned_headings = re.split(r"\s{2,}", line.strip())
    if delimiter == WHITESPACE and len(aligned_headings) == data_width:
        return [heading.strip('"') for heading in aligned_headings]
    return [cell.strip() for cell in next(split_lines([line], delimiter), [])]


def _is_data_row(row: list[str]) -> bool:
    """Return whether `row` is numbers, other than a comment or the default header of pandas: `0,1,2`."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if not cells or is_comment(cells[0]) or (len(cells) > 2 and cells == list(map(str, range(len(cells))))):
        return False
    number_count = sum(map(is_number, cells))
    return number_count > 1 or all(is_number(cell) or is_missing_marker(cell) for cell in cells)


def _get_width(row: Sequence[str]) -> int:
    """Return the number of cells without trailing blank ones."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index].strip()), 0)


def _count_matches(header: Header, headings: Sequence[str]) -> int:
    return sum(bool(header.find_heading(heading)) for heading in headings)
