"""Deleting and copying the files of a run by name, so that user files in its directory are never touched."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from feeler.runs.run import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    EVALUATION_FILE,
    LEDGER_FILE,
    METRICS_FILE,
    REPLACEMENT_DIRECTORY,
    REPORT_DATA_FILE,
    REPORT_FILE,
    SELECTOR_FILE,
    START_DIRECTORY,
    STATE_FILE,
    TASKS_FILE,
    is_user_file,
)
from feeler.runs.tensorboard_logger import EVENTS_FILE_PATTERN
from feeler.serialization.agent import AGENT_SPEC_FILE, AGENT_WEIGHTS_FILE
from feeler.utils.file_io import TEMPORARY_SUFFIX, sync_to_disk, write_atomic

_AGENT_FILES = (AGENT_SPEC_FILE, AGENT_WEIGHTS_FILE, LEDGER_FILE)
"""In deletion order: a directory holds an agent only while `AGENT_SPEC_FILE` exists."""
_CHECKPOINT_FILES = (*_AGENT_FILES, SELECTOR_FILE)


def delete_agent(directory: Path) -> None:
    """Delete the final agent of the run in `directory`, and the temporary files of interrupted writes."""
    _delete_files(directory, _AGENT_FILES)


def delete_derived_files(directory: Path) -> None:
    """Delete the report data, evaluation and report, which describe the final agent of the run in `directory`."""
    (directory / REPORT_DATA_FILE).unlink(missing_ok=True)
    for name in (EVALUATION_FILE, REPORT_FILE):
        if not is_user_file(directory / name):
            (directory / name).unlink(missing_ok=True)


def delete_checkpoints(directory: Path, after_step: int) -> None:
    """Delete the complete and incomplete checkpoints in `directory` whose step is greater than `after_step`."""
    for checkpoint_directory in _list_checkpoint_directories(directory):
        if int(checkpoint_directory.name) > after_step:
            _delete_subdirectory(checkpoint_directory)


def clear_run(directory: Path) -> None:
    """Delete every file of the run in `directory` except its config."""
    delete_agent(directory)
    delete_derived_files(directory)
    for path in _list_training_files(directory):
        path.unlink(missing_ok=True)
    delete_checkpoints(directory, after_step=-1)
    _delete_subdirectory(directory / START_DIRECTORY)


def copy_training_progress(source: Path, destination: Path) -> None:
    """Copy the state, logs, checkpoints and initial agent of the run in `source`, but not its config or final agent."""
    subdirectories = [source / START_DIRECTORY, *_list_checkpoint_directories(source)]
    agent_paths = [subdirectory / name for subdirectory in subdirectories for name in _CHECKPOINT_FILES]
    for path in filter(Path.is_file, [*agent_paths, *_list_training_files(source)]):
        _copy_file(path, destination / path.relative_to(source))


def commit_replacement(directory: Path) -> None:
    """Replace the run in `directory` by its complete replacement.

    The replacement stays intact until the last step, so after a crash it is still readable and this can be repeated.
    """
    replacement = directory / REPLACEMENT_DIRECTORY
    clear_run(directory)
    copy_training_progress(replacement, directory)
    for name in (CONFIG_FILE, *reversed(_AGENT_FILES)):
        _copy_file(replacement / name, directory / name)
    delete_replacement(directory)


def delete_replacement(directory: Path) -> None:
    """Delete the replacement of the run in `directory`, if any. Without its config, readers ignore what remains."""
    replacement = directory / REPLACEMENT_DIRECTORY
    if replacement.exists():
        (replacement / CONFIG_FILE).unlink(missing_ok=True)
        sync_to_disk(replacement)
        shutil.rmtree(replacement)


def _list_checkpoint_directories(directory: Path) -> list[Path]:
    return [path for path in (directory / CHECKPOINTS_DIRECTORY).glob("*/") if path.name.isdecimal()]


def _list_training_files(directory: Path) -> list[Path]:
    return [
        directory / STATE_FILE,
        directory / METRICS_FILE,
        directory / TASKS_FILE,
        *directory.glob(EVENTS_FILE_PATTERN.format("*")),
    ]


def _delete_files(directory: Path, names: Iterable[str]) -> None:
    for path in [*(directory / name for name in names), *directory.glob(f"*{TEMPORARY_SUFFIX}")]:
        path.unlink(missing_ok=True)


def _delete_subdirectory(directory: Path) -> None:
    if directory.is_dir():
        _delete_files(directory, _CHECKPOINT_FILES)
        with contextlib.suppress(OSError):  # it still holds user files
            directory.rmdir()


def _copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(destination, source.read_bytes())
    sync_to_disk(destination.parent.parent)
