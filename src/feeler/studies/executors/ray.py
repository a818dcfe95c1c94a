"""Executing the runs of a study as Ray tasks, with one core each."""

import contextlib
import logging
import os
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING
from unittest import mock

from feeler.families.checksums import list_code_files
from feeler.methods.settings import create_default_settings
from feeler.runs.writer import open_run_writer
from feeler.studies.executors.base import format_error, is_resumable
from feeler.studies.executors.remote_job import pack_remote_job, read_user_files, run_remote_job, unpack_remote_result
from feeler.studies.planning import PlannedRun, StudyPlan, read_run_settings
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.jit import has_accelerator
from feeler.utils.terminal import print_message

if TYPE_CHECKING:
    from ray import ObjectRef

LOCAL_ADDRESS = "local"
MAX_RETRIES = 3
MAX_WAITING_TASKS = 16
"""The number of tasks that are submitted beyond the cluster's CPU count. Their payloads are held in memory."""


@contextlib.contextmanager
def restrict_ray_to_loopback() -> Iterator[None]:
    """Make a Ray instance that starts in this block listen only on loopback, and make no outbound connection.

    Its API server is not started, because it queries cloud metadata addresses even with usage statistics disabled.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        warnings.catch_warnings(),
    ):
        # JAX warns about fork, but Ray's child processes call exec immediately.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
        yield


class RayExecutor:
    """An `Executor` on a Ray cluster. If a node is lost, its run restarts on another from the state that was sent.

    Args:
        plan: The study.
        address: The cluster's address, or `LOCAL_ADDRESS` to start one. It is ignored if Ray is already initialized.
        progress: Whether to print a line for each completed run.

    Raises:
        InputError: If Ray is not installed, the cluster is unreachable, or the user's files are too large to send.
    """

    def __init__(self, plan: StudyPlan, address: str, progress: bool) -> None:
        ray = _import_ray()
        user_files = read_user_files(plan.families.values(), [*plan.data_files, *_list_study_code_files(plan)])
        self._ray = ray
        self._plan = plan
        self._progress = progress
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect_to_cluster(ray, address)
        self._has_gpus = "GPU" in ray.cluster_resources()
        # A worker process keeps the user's modules and its GPU memory, so with either it is not reused. 0 is unlimited.
        max_calls = 1 if user_files or self._has_gpus else 0
        self._remote_function = ray.remote(max_retries=MAX_RETRIES, max_calls=max_calls)(run_remote_job)
        self._user_files = ray.put(user_files)
        self._queue: deque[PlannedRun] = deque()
        self._running: dict[ObjectRef, PlannedRun] = {}

    def submit_run(self, planned: PlannedRun) -> None:
        self._queue.append(planned)

    def wait_for_run(self) -> tuple[PlannedRun, str | None]:
        try:
            planned, error = self._fill_cluster() or self._wait_for_task()
        except Exception as cluster_error:
            planned = self._queue.popleft() if self._queue else self._running.popitem()[1]
            error = f"The cluster was lost. {format_error(cluster_error)}"
        if self._progress:
            print_message(f"{planned}: done" if error is None else f"{planned}: failed. {error}")
        return planned, error

    def close(self) -> None:
        for task in self._running:
            self._ray.cancel(task, force=True)
        if self._owns_connection:
            self._ray.shutdown()

    def _fill_cluster(self) -> tuple[PlannedRun, str] | None:
        """Start queued runs up to the cluster's capacity. If one fails to start, return it with its error message."""
        while self._queue and len(self._running) < self._ray.cluster_resources().get("CPU", 0) + MAX_WAITING_TASKS:
            planned = self._queue.popleft()
            try:
                self._start_task(planned)
            except Exception as error:
                return planned, format_error(error)
        return None

    def _wait_for_task(self) -> tuple[PlannedRun, str | None]:
        ready_tasks, _ = self._ray.wait(list(self._running))
        planned = self._running.pop(ready_tasks[0])
        try:
            self._receive_result(planned, ready_tasks[0])
        except Exception as error:
            return planned, format_error(error)
        return planned, None

    def _start_task(self, planned: PlannedRun) -> None:
        if not (planned.run.finished or is_resumable(planned.run)):
            with open_run_writer(planned.run.path) as writer:
                self._plan.create_job(planned).create_run(writer, overwrite=True)
        family = self._plan.families[planned.arm.family]
        payload = pack_remote_job(planned.run, family, self._plan.get_evaluation_spec(planned.arm))
        remote_function = self._remote_function.options(num_cpus=1, **self._get_gpu_options(planned))
        self._running[remote_function.remote(payload, self._user_files)] = planned

    def _get_gpu_options(self, planned: PlannedRun) -> dict[str, object]:
        """A run gets a GPU if it would use one on this machine, where its batch sizes were resolved."""
        if not self._has_gpus:
            return {}
        backend = self._plan.families[planned.arm.family].backend
        if has_accelerator() and backend.select_training_backend(read_run_settings(planned.run)).is_jittable:
            return {"num_gpus": 1}
        return {"runtime_env": {"env_vars": {"JAX_PLATFORMS": "cpu"}}}

    def _receive_result(self, planned: PlannedRun, task: ObjectRef) -> None:
        run_files, error = self._ray.get(task)
        unpack_remote_result(planned.run, run_files)
        if error is not None:
            raise SimulationError(error)
        self._plan.get_evaluation_spec(planned.arm).update_cache_key(planned.run)


def _import_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise InputError('--ray needs an extra. In Feeler\'s directory, run: pip install ".[ray]"') from None
    return ray


def _connect_to_cluster(ray: ModuleType, address: str) -> None:
    try:
        with restrict_ray_to_loopback() if address == LOCAL_ADDRESS else contextlib.nullcontext():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error} Check the address, or use --ray local.") from None


def _list_study_code_files(plan: StudyPlan) -> list[Path]:
    """List the source files that the settings of the arms and of the families refer to."""
    tables = [arm.settings for arm in plan.arms]
    tables += [flatten_dict(family.config.settings) for family in plan.families.values()]
    code_names = create_default_settings().code_names
    return list_code_files([table.get(name) for table in tables for name in code_names], Path())
