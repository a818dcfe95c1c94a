"""Termination of a worker process whose environment hangs."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

GRACE_SECONDS = 5
POLL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


def exit_with_parent(parent_pid: int) -> None:
    """End this process when the process `parent_pid` is no longer its parent."""
    if sys.platform == "linux":  # unlike the thread, this also ends native code that holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


class TerminationTimer:
    """Handles SIGINT and SIGTERM in a worker.

    The parent needs its workers to finish the iteration and save a checkpoint, so neither signal
    ends the worker by itself. After SIGTERM, a call that takes far longer than the earlier ones does.
    """

    def __init__(self) -> None:
        self._timeout_seconds = float(GRACE_SECONDS)
        self._is_terminating = False
        self._is_in_call = False
        self._lock = threading.Lock()
        # A Python handler does not run while the main thread is blocked in native code, so a thread reads the signals.
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # the environment's subprocesses would inherit SIG_IGN
        threading.Thread(target=self._wait_for_sigterm, args=(read_fd,), daemon=True).start()

    @contextlib.contextmanager
    def guard_call(self) -> Iterator[None]:
        """Apply the timeout to the block, if SIGTERM has arrived or arrives during it."""
        start_time = time.monotonic()
        self._is_in_call = True
        self._update_timer()
        try:
            yield
        finally:
            self._is_in_call = False
            self._update_timer()
            self._timeout_seconds = max(self._timeout_seconds, 3 * (time.monotonic() - start_time))

    def _wait_for_sigterm(self, read_fd: int) -> None:
        while os.read(read_fd, 1)[0] != signal.SIGTERM:
            pass
        self._is_terminating = True
        self._update_timer()

    def _update_timer(self) -> None:
        with self._lock:
            if self._is_terminating and self._is_in_call:  # it prints the line that hangs, then exits
                faulthandler.dump_traceback_later(self._timeout_seconds, exit=True)
            elif self._is_terminating:
                faulthandler.cancel_dump_traceback_later()
