"""Writing a run, in an order that leaves it consistent wherever the process is killed.

A run that is overwritten, or extended after it has finished, is not modified during training. The new run trains in the
`REPLACEMENT_DIRECTORY` subdirectory and is copied over the existing one when it is complete.
"""

import contextlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from jaxtyping import PyTree

from feeler.agents.controller import Controller
from feeler.runs.files import (
    clear_run,
    commit_replacement,
    copy_training_progress,
    delete_agent,
    delete_checkpoints,
    delete_derived_files,
    delete_replacement,
)
from feeler.runs.run import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    LEDGER_FILE,
    METRICS_FILE,
    REPLACEMENT_DIRECTORY,
    SELECTOR_FILE,
    START_DIRECTORY,
    STATE_FILE,
    TASKS_FILE,
    Ledger,
    Run,
    count_steps,
    has_complete_replacement,
)
from feeler.runs.tensorboard_logger import TensorBoardLogger
from feeler.serialization.agent import save_controller
from feeler.serialization.documents import FORMAT_VERSION, read_document
from feeler.serialization.training_state import write_training_state
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.file_io import sync_to_disk, write_json
from feeler.utils.threads import get_thread_count

LOCK_FILE = ".lock"
CREATION_MARKER_FILE = ".beginning"
"""Marks a run that is being created and has no config yet, so that the same command can be repeated after a crash."""


def check_output_directory(path: Path, overwrite: bool) -> None:
    """Check that a new run can be written in `path`.

    Args:
        path: The output directory. It may be missing, empty, or a run.
        overwrite: Whether an existing run may be replaced.

    Raises:
        InputError: If it contains anything else, or a run that may not be replaced.
    """
    get_thread_count()  # rejects an invalid thread count before anything is replaced
    if not path.exists() or (path.is_dir() and all(entry.name == LOCK_FILE for entry in path.iterdir())):
        return
    if (path / CREATION_MARKER_FILE).exists() and not (path / CONFIG_FILE).exists():
        return
    if not _is_feeler_run(path):
        raise InputError(f"{path} exists and is not a run. Choose a new or empty directory for --out.")
    if not overwrite:
        is_finished = Run(path).finished and not Run(path / REPLACEMENT_DIRECTORY).has_config
        hint = "" if is_finished else f" To continue it: {_format_resume_command(path)}"
        raise InputError(f"{path} already holds a run. Choose another --out, or pass --overwrite to replace it.{hint}")


def _is_feeler_run(path: Path) -> bool:
    try:
        return "feeler" in read_document(path / CONFIG_FILE).get("machine", {})
    except InputError:
        return False


def _format_resume_command(path: Path) -> str:
    return f"feeler resume {shlex.quote(str(path))}"


@contextlib.contextmanager
def open_run_writer(path: Path) -> Iterator[RunWriter]:
    """Lock the run directory `path`, creating it if needed. The system releases the lock if the process is killed.

    Yields:
        The only writer of the run.

    Raises:
        InputError: If another process has the lock, or `path` is not writable.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK_FILE)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or stop it first.") from None
    except OSError as error:
        raise InputError(f"Cannot write a run in {path}: {error.strerror}. Choose another directory.") from None
    try:
        with contextlib.closing(RunWriter(path)) as writer:
            writer.commit_replacement()  # completes a commit that a killed process began
            yield writer
    finally:
        lock.release()


class RunWriter:
    """Writes the files of a run. Its methods raise `SimulationError` if a write fails.

    Attributes:
        path: The run's directory.
        resume_command: The command that error messages suggest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resume_command = _format_resume_command(path)
        self._directory = path
        """Where training writes: `path` or its replacement."""
        self._tensorboard: TensorBoardLogger | None = None
        self._has_checkpointed = False

    def close(self) -> None:
        """Close the TensorBoard event file."""
        if self._tensorboard is not None:
            with contextlib.suppress(OSError):
                self._tensorboard.close()
            self._tensorboard = None

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Fix that, and repeat the command."
            if Run(self._directory).has_config or has_complete_replacement(self.path):
                remedy = f"The last checkpoint is intact. Fix that, and continue with: {self.resume_command}"
            raise SimulationError(f"Cannot write in {self.path}: {error.strerror}. {remedy}") from None

    def create_run(self, config: Mapping[str, Any], overwrite: bool, start: tuple[Controller, Ledger] | None) -> None:
        """Write a new run as it is before its first step.

        Args:
            config: The content of its config, without the format and the machine.
            overwrite: Whether an existing run may be replaced.
            start: The controller and the steps that it inherits. They are copied, so it can resume without the source.

        Raises:
            InputError: If `check_output_directory` rejects `path`.
        """
        check_output_directory(self.path, overwrite)
        # Gradients differ in their last bits with the number of threads, so exact reproduction needs it.
        thread_count = int(os.environ.get("PJRT_NPROC", 0)) or os.cpu_count()
        machine = {"feeler": version("feeler"), "jax": version("jax"), "threads": thread_count}
        with self._report_write_errors():
            delete_replacement(self.path)
            if Run(self.path).has_config and Run(self.path).has_training_progress:
                self._start_replacement()
            (self._directory / CREATION_MARKER_FILE).touch()
            (self._directory / CONFIG_FILE).unlink(missing_ok=True)
            clear_run(self._directory)
            if start is not None:
                _write_agent(self._directory / START_DIRECTORY, *start)
            self.write_config({**config, "machine": machine})
            (self._directory / CREATION_MARKER_FILE).unlink()

    @contextlib.contextmanager
    def resume_run(self) -> Iterator[Run]:
        """Select the run to resume, and undo the resume if the block raises an error before its first checkpoint.

        Yields:
            The unfinished replacement if there is one, or else the run at `path`.
        """
        if Run(self.path / REPLACEMENT_DIRECTORY).has_config:
            self._directory = self.path / REPLACEMENT_DIRECTORY
        run = Run(self._directory)
        original_config = read_document(run.path / CONFIG_FILE)
        try:
            yield run
        except Exception:
            if not self._has_checkpointed:
                self._undo_resume(run, original_config)
            raise

    def _undo_resume(self, run: Run, original_config: Mapping[str, Any]) -> None:
        self.close()
        with contextlib.suppress(OSError, InputError):  # the error that caused the undo is the one to report
            if self._directory != run.path:
                delete_replacement(self.path)
            elif read_document(run.path / CONFIG_FILE) != original_config:
                write_json(run.path / CONFIG_FILE, original_config)

    def _start_replacement(self) -> None:
        self._directory = self.path / REPLACEMENT_DIRECTORY
        delete_replacement(self.path)
        self._directory.mkdir()
        sync_to_disk(self.path)

    def commit_replacement(self) -> None:
        """Copy the replacement over the run at `path`, if it is complete.

        Raises:
            SimulationError: A write failed. The replacement is intact, and readers of `path` use it.
        """
        if has_complete_replacement(self.path):
            with self._report_write_errors():
                commit_replacement(self.path)
            self._directory = self.path

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Replace the run's config by `config`, in the current format."""
        with self._report_write_errors():
            write_json(self._directory / CONFIG_FILE, {**config, "format": FORMAT_VERSION})

    def rewind(self, step_count: int, log_sizes: Mapping[str, int]) -> None:
        """Delete what was written after the state at `step_count`, when the logs had `log_sizes` bytes.

        A finished run is not modified: it is copied into a replacement, which becomes resumable after `write_config`.
        """
        with self._report_write_errors():
            if Run(self._directory).finished:
                self._start_replacement()
                copy_training_progress(self.path, self._directory)
            delete_agent(self._directory)
            delete_derived_files(self._directory)
            delete_checkpoints(self._directory, after_step=step_count)
            for name in (METRICS_FILE, TASKS_FILE):
                _truncate_log(self._directory / name, log_sizes.get(name, 0))

    def append_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append `rows` to the JSON Lines log `name`."""
        with self._report_write_errors(), (self._directory / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def log_to_tensorboard(self, row: Mapping[str, Any]) -> None:
        """Write `row`, a row of the metrics log, as TensorBoard scalars."""
        with self._report_write_errors():
            self._tensorboard = self._tensorboard or TensorBoardLogger(self._directory, row["step"])
            self._tensorboard.write_row(row)

    def write_checkpoint(
        self,
        controller: Controller,
        progress: Mapping[str, Any],
        state: PyTree,
        selector_diagnostics: Mapping[str, object] | None = None,
    ) -> None:
        """Write a checkpoint. The state is written last, so that everything it refers to exists.

        Args:
            controller: The agent, which is kept permanently.
            progress: The training loop's counters, with at least `phase` and `ledger`.
            state: The phase's state, which replaces that of the previous checkpoint.
            selector_diagnostics: Data for the report, if any.
        """
        ledger = progress["ledger"]
        checkpoint_directory = self._directory / CHECKPOINTS_DIRECTORY / str(count_steps(ledger))
        with self._report_write_errors():
            checkpoint_directory.mkdir(parents=True, exist_ok=True)
            if selector_diagnostics:
                write_json(
                    checkpoint_directory / SELECTOR_FILE,
                    {"format": FORMAT_VERSION, "phase": progress["phase"], **selector_diagnostics},
                )
            _write_agent(checkpoint_directory, controller, ledger)
            sync_to_disk(checkpoint_directory.parent)
            log_sizes = {name: _sync_log(self._directory / name) for name in (METRICS_FILE, TASKS_FILE)}
            write_training_state(self._directory / STATE_FILE, {**progress, "lengths": log_sizes}, state)
        self._has_checkpointed = True

    def finish_run(self, controller: Controller, ledger: Ledger) -> None:
        """Write `controller` and `ledger` as the final agent, and commit the replacement if there is one."""
        self.close()
        with self._report_write_errors():
            delete_derived_files(self.path)
            _write_agent(self._directory, controller, ledger)
        self.commit_replacement()


def _truncate_log(path: Path, max_length: int) -> None:
    """Keep the complete lines within `max_length` bytes. The file may be shorter than the state recorded."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n", 0, max_length) + 1)


def _sync_log(path: Path) -> int:
    """Flush the log to disk and return its size in bytes. A log that was deleted during training is recreated."""
    path.touch()
    return sync_to_disk(path).stat().st_size


def _write_agent(directory: Path, controller: Controller, ledger: Ledger) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / LEDGER_FILE, {"format": FORMAT_VERSION, "steps": ledger})
    save_controller(controller, directory)
