"""The number of threads that Feeler may use, and concurrent execution of two calls."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from feeler.utils.errors import InputError

THREAD_COUNT_VARIABLE = "FEELER_THREADS"
MAX_THREAD_COUNT = 1024
_executor = ThreadPoolExecutor(thread_name_prefix="feeler")


def get_thread_count() -> int:
    """Return the value of `FEELER_THREADS`, or else the number of CPUs available to this process.

    Raises:
        InputError: If the variable is not an integer from 1 to `MAX_THREAD_COUNT`.
    """
    value = os.environ.get(THREAD_COUNT_VARIABLE)
    if not value:
        return os.process_cpu_count() or 1
    if not value.isdecimal() or not 1 <= int(value) <= MAX_THREAD_COUNT:
        raise InputError(
            f"{THREAD_COUNT_VARIABLE}={value} is not valid. "
            f"Set it to an integer from 1 to {MAX_THREAD_COUNT}, or unset it."
        )
    return int(value)


def run_concurrently[A, B](first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call `first` and `second` on separate threads, if more than one is allowed, and return both results.

    This speeds up compiled functions: they release the GIL, and XLA runs the loops within one of them sequentially.
    """
    if get_thread_count() == 1:
        return first(), second()
    future = _executor.submit(second)
    return first(), future.result()
