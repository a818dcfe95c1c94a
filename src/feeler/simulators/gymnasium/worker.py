"""Asynchronous calls to a `Shard`, in this process or in a worker process.

A worker is a new interpreter, because forking a process that runs JAX is unsafe. It does not import
the user's main script, which therefore needs no `__main__` guard and may be a notebook.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle

from feeler.core.spaces import ActionSpace, ObservationSpace
from feeler.simulators.gymnasium.configurer import EnvSetup
from feeler.simulators.gymnasium.env_factory import activate_snapshots
from feeler.simulators.gymnasium.shard import Shard
from feeler.simulators.gymnasium.watchdog import GRACE_SECONDS, TerminationTimer, exit_with_parent
from feeler.utils.code_snapshot import CodeSnapshot
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.source_files import PinnedSourceFinder
from feeler.utils.user_code import UserExitError, wrap_user_errors

_SINGLE_THREAD_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# `sys.path` is received first, because importing Feeler may depend on it.
_BOOTSTRAP_CODE = (
    "import sys, pickle; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve_requests; serve_requests()"
)


class LocalShard(Shard):
    """A shard with the interface of `WorkerShard`. It defers each call, so that it runs in parallel with workers."""

    def send_call(self, method_name: str, *arguments: object) -> None:
        """Store a call of the `Shard` method `method_name` with `arguments`."""
        self._method_name = method_name
        self._arguments = arguments

    def receive_result(self) -> Any:
        """Run the stored call, and return its result."""
        return getattr(self, self._method_name)(*self._arguments)


class WorkerShard:
    """A `Shard` in a worker process, with the same arguments. The first `receive_result` waits until it is built."""

    def __init__(
        self, setup: EnvSetup, observation_space: ObservationSpace, action_space: ActionSpace, env_count: int
    ) -> None:
        snapshots = setup.factory.snapshots
        with activate_snapshots(snapshots):
            payload = cloudpickle.dumps((replace(setup, sources={}), observation_space, action_space, env_count))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _SINGLE_THREAD_VARIABLES,
        )
        self._write_message(sys.path)
        self._write_message((setup.sources, snapshots, payload))

    def send_call(self, method_name: str, *arguments: object) -> None:
        """Start a call of the `Shard` method `method_name` with `arguments`."""
        self._write_message((method_name, *arguments))

    def receive_result(self) -> Any:
        """Wait for the result of the last call.

        Raises:
            InputError: If the call raised one.
            SimulationError: If the call failed otherwise, or the process exited.
        """
        assert self._process.stdout is not None
        try:
            reply = pickle.load(self._process.stdout)
        except EOFError, pickle.UnpicklingError:
            raise SimulationError(
                f"A process that ran the environment exited with status {self._process.wait()}. "
                "Set FEELER_THREADS=1 to run it in this process."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _write_message(self, message: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `receive_result` reports the exit status
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def close(self) -> None:
        """Close the worker's input, and kill it unless it exits within `GRACE_SECONDS`."""
        try:
            self._process.communicate(timeout=GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def serve_requests() -> None:
    """Run a worker: execute the calls on stdin until it closes or the parent process exits."""
    exit_with_parent(int(sys.argv.pop()))
    timer = TerminationTimer()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output of the environment would corrupt the replies
    shard = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            reply = None
            try:
                with timer.guard_call():
                    if shard is None:
                        shard = _create_shard(*request)
                    else:
                        method_name, *arguments = request
                        reply = getattr(shard, method_name)(*arguments)
            except (InputError, SimulationError) as error:
                reply = _convert_error(error)
            replies.write(pickle.dumps(reply))
            replies.flush()
    if shard is not None:
        shard.close()


def _convert_error(error: Exception) -> Exception:
    """Return `error` as one of Feeler's base types, since a subclass may not be picklable."""
    error_type = next(base for base in (InputError, UserExitError, SimulationError) if isinstance(error, base))
    return error_type(str(error))


def _create_shard(sources: Mapping[Path, bytes | None], snapshots: list[CodeSnapshot], payload: bytes) -> Shard:
    """Unpickle the arguments of a `Shard` from `payload`, importing the same code as the parent process runs."""
    sys.meta_path.insert(0, PinnedSourceFinder(sources))
    with wrap_user_errors("Loading the environment", SimulationError), activate_snapshots(snapshots):
        arguments = pickle.loads(payload)
    return Shard(*arguments)
