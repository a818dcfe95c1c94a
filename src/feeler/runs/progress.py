"""Training progress on stderr: bars on an interactive terminal, and plain lines in a file or a pipe."""

import time
from types import TracebackType
from typing import Self

from rich import progress as rich_progress
from rich.console import Console

from feeler.utils.terminal import print_message

LINE_INTERVAL_SECONDS = 10.0
LINES_PER_PHASE = 10
"""A phase prints a line each time it completes this fraction of its budget, or after `LINE_INTERVAL_SECONDS`."""


class ProgressDisplay:
    """A context manager that shows the progress of one phase at a time. It shows nothing unless `enabled`."""

    def __init__(self, enabled: bool) -> None:
        console = Console(stderr=True)
        self._shows_bars = enabled and console.is_interactive
        self._prints_lines = enabled and not console.is_interactive
        self._bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description:<11}"),
            rich_progress.BarColumn(),
            rich_progress.TextColumn("{task.fields[note]}"),
            rich_progress.TimeElapsedColumn(),
            console=console,
        )
        self._last_line_time = 0.0
        self._last_line_index = -1

    def __enter__(self) -> Self:
        if self._shows_bars:
            self._bars.start()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._shows_bars:
            self._bars.stop()

    def start_phase(self, name: str, budget: int) -> None:
        """Begin to show the phase `name`, which may take `budget` steps."""
        self._bars.add_task(name, total=budget, note="compiling")
        self._last_line_index = -1
        self._print_line()

    def update_phase(self, step_count: int, note: str, is_last: bool) -> None:
        """Show that the current phase has taken `step_count` steps. `is_last` marks its final iteration."""
        task = self._bars.tasks[-1]
        self._bars.update(task.id, total=step_count if is_last else None, completed=step_count, note=note)
        line_index = int(LINES_PER_PHASE * task.percentage / 100)
        if line_index > self._last_line_index or time.monotonic() - self._last_line_time >= LINE_INTERVAL_SECONDS:
            self._last_line_index = line_index
            self._print_line()

    def _print_line(self) -> None:
        self._last_line_time = time.monotonic()
        if self._prints_lines:
            task = self._bars.tasks[-1]
            print_message(
                f"{task.description:<11} {task.percentage:3.0f}% {task.fields['note']} ({task.elapsed:.0f} s)"
            )
