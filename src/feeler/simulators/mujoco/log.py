"""Suppresses MuJoCo's log during Feeler's own calls.

Feeler reports a divergence or a full arena itself. MuJoCo would also print it and write `MUJOCO_LOG.TXT`.
"""

import threading

import mujoco


class _LogSuppressor:
    """A context manager. The log configuration is global, so the last thread to exit restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._user_config = mujoco.MjLogConfig.get()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._user_config = mujoco.MjLogConfig.get()
                config = mujoco.MjLogConfig.get()
                config.logto_console = config.logto_file = False
                config.set()
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._user_config.set()


suppressed_log = _LogSuppressor()
