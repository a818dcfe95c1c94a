"""Feeler's exception and warning types."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MAX_CHOICES_SHOWN = 40


class InputError(ValueError):
    """The user's input is invalid. The message states the cause and the fix. The CLI exits with status 2."""


class SimulationError(RuntimeError):
    """Training or evaluation cannot continue. The CLI exits with status 1."""


class StudyError(SimulationError):
    """Some runs of a study failed.

    Attributes:
        results: The study's results, with the metrics of the completed runs and the `failed` list.
    """

    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results
        failures = results["failed"]
        causes = "".join(f"\n  {run['arm']}, seed {run['seed']}: {run['error']}" for run in failures)
        super().__init__(
            f"{len(failures)} of the runs failed. The completed runs are saved: repeat the command to retry these."
            + causes
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StudyError, (self.results,)


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped training. The message gives the resume command. The CLI exits with status 1."""


class ChangedFileWarning(UserWarning):
    """A file that a run was trained with has been modified since."""


class UnknownNameError(InputError):
    """`name` is not one of `choices`. The message suggests the most similar choice.

    Args:
        kind: What the name refers to, such as "parameter".
        name: The unknown name.
        choices: The valid names.
    """

    def __init__(self, kind: str, name: object, choices: Iterable[str]) -> None:
        self.kind = kind
        self.name = name
        self.choices = list(choices)
        if self.choices:
            super().__init__(f"Unknown {kind} {name!r}. {_format_suggestion(str(name).lower(), self.choices)}")
        else:
            super().__init__(f"Unknown {kind} {name!r}: there are none to choose from.")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UnknownNameError, (self.kind, self.name, self.choices)


def _format_suggestion(query: str, choices: Sequence[str]) -> str:
    def compute_rank(choice: str) -> tuple[bool, float]:
        # Indices identify unnamed elements, so they rank after names unless `query` is an index.
        return choice.isdigit() != query.isdigit(), -_compute_similarity(query, choice.lower())

    ranked = sorted(choices, key=compute_rank)
    shown = set(ranked[:MAX_CHOICES_SHOWN])
    listing = ", ".join(sorted((choice for choice in choices if choice in shown), key=str.isdigit))
    if omitted_count := len(set(choices) - shown):
        listing += f", and {omitted_count:,} more"
    return f"Did you mean {ranked[0]!r}? The choices are: {listing}."


def _compute_similarity(query: str, choice: str) -> float:
    # The prefix bonus favors abbreviations ("l" for "length"), which have a low fraction of matching characters.
    return difflib.SequenceMatcher(None, query, choice).ratio() + 0.3 * choice.startswith(query)


@contextlib.contextmanager
def prefix_input_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, such as a path or a key, to the message of an `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None
