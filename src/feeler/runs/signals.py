"""Deferring SIGINT and SIGTERM until a checkpoint can be written."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_STDERR_DESCRIPTOR = 2


@contextlib.contextmanager
def defer_signals() -> Iterator[threading.Event]:
    """Defer the first SIGINT or SIGTERM. A second one has its default effect, and custom handlers are not replaced.

    Yields:
        An event that the first signal sets.
    """
    received = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    replaced_handlers = {
        number: handler
        for number, handler in _DEFAULT_HANDLERS.items()
        if is_main_thread and signal.getsignal(number) == handler
    }

    def restore_handlers() -> None:
        for number, handler in replaced_handlers.items():
            signal.signal(number, handler)

    def handle_signal(number: int, frame: FrameType | None) -> None:
        received.set()
        restore_handlers()
        with contextlib.suppress(OSError):
            os.write(_STDERR_DESCRIPTOR, b"\nSaving after this iteration. Interrupt again to stop at once.\n")

    for number in replaced_handlers:
        signal.signal(number, handle_signal)
    try:
        yield received
    finally:
        restore_handlers()
