"""The `feeler` command: its entry point, error messages and exit status."""

import gc
import sys
import warnings
from typing import TextIO

from feeler.cli.commands import app
from feeler.cli.key_value_options import expand_repeated_options
from feeler.utils.errors import ChangedFileWarning, InputError, SimulationError
from feeler.utils.terminal import escape_controls, print_message


def main() -> None:
    """Run the command in `sys.argv`. The exit status is 2 for invalid input, and 1 for a failed simulation."""
    gc.set_threshold(50_000)  # importing and tracing allocate many objects and free few
    try:
        with warnings.catch_warnings():
            _install_warning_handler()
            app(expand_repeated_options(sys.argv[1:]), prog_name="feeler")
    except (InputError, SimulationError) as error:
        print_message(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _install_warning_handler() -> None:
    """Escape control characters in warnings, and print a `ChangedFileWarning` without its source location."""
    default_handler = warnings.showwarning

    def show_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if category is ChangedFileWarning:
            print_message(f"Note: {message}")
        else:
            default_handler(escape_controls(str(message)), category, filename, lineno, file, line)

    warnings.showwarning = show_warning
