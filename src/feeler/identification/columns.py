"""Assignment of Feeler's column names to the columns of a CSV header."""

import difflib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from feeler.core.column_names import OPTIONAL_NAMES, TIME, normalize_heading, split_unit
from feeler.utils.errors import MAX_CHOICES_SHOWN, InputError, UnknownNameError

NO_COLUMN = "none"
"""As the heading of an optional name, disables the detection of its column."""

TIME_WORD = re.compile(
    r"(date|up|run|wall|sim|unix)?time|t|ts|(time)?stamp|date|clock|elapsed|utc|zeit|temps|tiempo|"
    r"sec|secs|(milli)?seconds|millis|micros|minutes|hours"
)
_COUNTDOWN_WORDS = "remaining", "left", "until"


def split_words(heading: str) -> list[str]:
    """Split `heading` into lower-case words and numbers, at punctuation and at camel-case boundaries."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())


def is_time_heading(heading: str) -> bool:
    """Return whether `heading` suggests a clock, as `t`, `time_s` and `simTime` do but `T1` does not."""
    words = split_words(split_unit(heading)[0])
    if any(word.isdigit() or word in _COUNTDOWN_WORDS for word in words):
        return False
    return any(map(TIME_WORD.fullmatch, words))


def format_option(headings: Mapping[str, str]) -> str:
    """Return the `--column` option that assigns `headings` to their names, quoted for a shell."""
    return "--column " + " ".join(shlex.quote(f"{name}={heading}") for name, heading in headings.items())


class Header:
    """The headings of a file, indexed for lookup.

    Args:
        headings: One heading per column. They are all empty for a file with no header.
    """

    def __init__(self, headings: Sequence[str]) -> None:
        self.headings = list(headings)
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._normalized: dict[str, list[int]] = defaultdict(list)
        for index, heading in enumerate(headings):
            self._exact[heading].append(index)
            if key := normalize_heading(heading):
                self._normalized[key].append(index)

    def find_heading(self, heading: str) -> list[int]:
        """Return the indices of the columns that match `heading`, exactly if any does."""
        key = normalize_heading(heading)
        return self._exact.get(heading) or [*self._normalized.get(key, ()), *self._normalized.get(f"{key}.0", ())]

    def find_reference(self, reference: str) -> list[int]:
        """Return the indices for `reference`, which is a heading or else a column number that counts from 1."""
        key = normalize_heading(reference)
        is_position = key.isdecimal() and 1 <= int(key) <= len(self.headings)
        return self.find_heading(reference) or ([int(key) - 1] if is_position else [])

    def get_reference(self, index: int) -> str:
        """Return the heading of column `index` if it is unique, or else the column number."""
        heading = self.headings[index]
        return heading if heading and len(self._exact[heading]) == 1 else str(index + 1)


def resolve_names(columns: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """Convert the keys of `columns` to Feeler's spelling.

    Args:
        columns: The user's heading or column number for any name.
        names: The required names.

    Returns:
        `columns`, keyed by members of `names` or `OPTIONAL_NAMES`.

    Raises:
        InputError: A key is not a known name.
    """
    known = Header([*names, *OPTIONAL_NAMES])
    resolved = {}
    for name, value in columns.items():
        heading = str(value)
        indices = known.find_heading(name)
        if len(indices) == 1:
            resolved[known.headings[indices[0]]] = heading
        elif heading in known.headings:
            raise InputError(f"Unknown column {name!r}. Feeler's name comes first: {format_option({heading: name})}")
        else:
            raise UnknownNameError("column", name, known.headings)
    return resolved


def assign_columns(header: Header, names: Sequence[str], columns: Mapping[str, str]) -> dict[str, int]:
    """Find the column of each name.

    Args:
        header: The file's header.
        names: The required names.
        columns: The result of `resolve_names`.

    Returns:
        The column index of each required name, and of each optional name that has a column.

    Raises:
        InputError: A name matches no column or several, or two names match one column.
    """
    assigned: dict[str, int] = {}
    owners: dict[int, str] = {}
    missing = []
    optional_names = sorted(OPTIONAL_NAMES, key=lambda name: name not in columns)
    for name in (*names, *optional_names):
        is_required = name not in OPTIONAL_NAMES or columns.get(name, NO_COLUMN) != NO_COLUMN
        indices = header.find_reference(columns[name]) if name in columns else header.find_heading(name)
        if not is_required:
            indices = [index for index in indices if index not in owners]
        if len(indices) > 1:
            raise InputError(
                f"Columns {indices[0] + 1} and {indices[1] + 1} could both be {name}. "
                f"Select one, for example {format_option({name: header.get_reference(indices[0])})}"
            )
        if indices:
            owner = owners.setdefault(indices[0], name)
            assigned[name] = indices[0]
            if owner != name:
                raise InputError(
                    f"Column {header.get_reference(indices[0])} would be both {owner} and {name}. "
                    f"Give each its own: {format_option({owner: 'HEADING', name: 'HEADING'})}"
                )
        elif is_required:
            missing.append(name)
    if missing:
        raise InputError(_describe_missing(header, names, columns, assigned, missing))
    return assigned


def _describe_missing(
    header: Header, names: Sequence[str], columns: Mapping[str, str], assigned: Mapping[str, int], missing: list[str]
) -> str:
    width = len(header.headings)
    if width < len(names):
        return (
            f"Expected at least {len(names)} columns ({_join_truncated(names)}), found {width}. Log each of them, "
            "with commas, semicolons, tabs, bars or spaces between cells."
        )
    if any(header.headings):
        requested = (f"{columns[name]!r} (for {name})" if name in columns else name for name in missing)
        cause = f"No heading matches {_join_truncated(requested)}. The headings are {_join_truncated(header.headings)}."
    else:
        cause = f"The file has no header. Add one, or give column numbers from 1 to {width}."
    suggestions = _suggest_columns(header, names, columns, assigned, missing)
    placeholder = "HEADING" if any(header.headings) else "NUMBER"
    if len(suggestions) < len(missing):
        return f"{cause} Add {format_option(dict.fromkeys(missing, placeholder) | suggestions)}"
    return f"{cause} If this assignment is right, add {format_option(suggestions)}"


def _suggest_columns(
    header: Header, names: Sequence[str], columns: Mapping[str, str], assigned: Mapping[str, int], missing: list[str]
) -> dict[str, str]:
    """Suggest columns by numbering from 1, then by order if the counts agree, or else by spelling."""
    suggested: dict[str, int] = {}
    for stem in [name.removesuffix(".0") for name in missing if name.endswith(".0")]:
        group = [name for name in names if name.rpartition(".")[0] == stem]
        shifted = [header.find_heading(f"{stem}.{number + 1}") for number in range(len(group))]
        if all(shifted):
            suggested |= {name: indices[0] for name, indices in zip(group, shifted, strict=True)}
    used = {*assigned.values(), *suggested.values()}
    unused = [index for index in range(len(header.headings)) if index not in used]
    remaining = [name for name in missing if name not in suggested]
    if TIME not in remaining:
        unused = [index for index in unused if not is_time_heading(header.headings[index])]
    if not any(header.headings) and len(unused) == len(remaining) + 1 and unused[0] == 0 and TIME not in columns:
        remaining.insert(0, TIME)
    if len(remaining) <= MAX_CHOICES_SHOWN:
        for name in remaining.copy():
            candidates = {normalize_heading(header.headings[index]): index for index in unused}
            query = normalize_heading(columns.get(name, name))
            matches = difflib.get_close_matches(query, candidates, n=1, cutoff=0.75)
            if matches and (name in columns or re.findall(r"\d+", name) == re.findall(r"\d+", matches[0])):
                suggested[name] = candidates[matches[0]]
                unused.remove(suggested[name])
                remaining.remove(name)
    if len(unused) == len(remaining):
        suggested |= dict(zip(remaining, unused, strict=True))
    return {name: header.get_reference(index) for name, index in suggested.items()}


def _join_truncated(items: Iterable[str]) -> str:
    listing = list(items)
    return ", ".join(listing[:MAX_CHOICES_SHOWN]) + ", ..." * (len(listing) > MAX_CHOICES_SHOWN)
