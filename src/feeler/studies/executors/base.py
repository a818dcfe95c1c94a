"""The interface of an executor."""

from typing import Protocol

from feeler.runs.run import STATE_FILE, Run
from feeler.studies.planning import PlannedRun
from feeler.utils.errors import InputError, SimulationError


class Executor(Protocol):
    """Trains the runs of a study that are unfinished, and evaluates them."""

    def submit_run(self, planned: PlannedRun) -> None:
        """Add `planned` to the queue. Its source, if it has one, has completed."""

    def wait_for_run(self) -> tuple[PlannedRun, str | None]:
        """Wait until a submitted run completes, and return it with its error message, or None if it succeeded."""

    def close(self) -> None:
        """Cancel the remaining runs and release resources."""


def format_error(error: BaseException) -> str:
    """Return the message of `error`, preceded by its type unless that is one of Feeler's."""
    return str(error) if isinstance(error, InputError | SimulationError) else f"{type(error).__name__}: {error}"


def is_resumable(run: Run) -> bool:
    """Return whether `run` has a saved training state. An unfinished run without one restarts from step 0."""
    return run.has_config and (run.path / STATE_FILE).exists()
