"""Reserves stdout for a command's result. All other output, including that of user code, goes to stderr."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from feeler.utils.terminal import escape_controls

_result_stream: ContextVar[TextIO] = ContextVar("result_stream")


@contextlib.contextmanager
def reserve_stdout() -> Iterator[None]:
    """Redirect stdout to stderr, for all output except that of `print_result`.

    The process's stdout is redirected by file descriptor, which covers C code and child processes. It is never
    restored, because C buffers and `atexit` handlers write after the command has ended. If the caller has replaced
    `sys.stdout`, only that object is redirected, and it is restored.
    """
    with contextlib.ExitStack() as stack:
        stream: TextIO = sys.stdout
        if sys.stdout is sys.__stdout__:
            stream.flush()
            descriptor = os.dup(stream.fileno())
            os.dup2(sys.stderr.fileno(), stream.fileno())
            stream = stack.enter_context(
                os.fdopen(descriptor, "w", encoding=stream.encoding, errors="backslashreplace")
            )
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(_result_stream.set(stream))
        yield


def print_result(result: object, end: str = "\n") -> None:
    """Print `result` and `end` to the stdout that `reserve_stdout` reserved, with control characters escaped."""
    print(escape_controls(str(result)), end=end, file=_result_stream.get(), flush=True)


@contextlib.contextmanager
def capture_result() -> Iterator[None]:
    """Pass what the block prints to `print_result`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        yield
    print_result(output.getvalue(), end="")
