"""Sending a run and the user's files to a node without a shared file system, and receiving the result."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from feeler.commands.resume import resume
from feeler.families.checksums import list_simulator_files
from feeler.families.family import Family
from feeler.families.loader import build_family
from feeler.families.schema import FamilyConfig
from feeler.runs.files import delete_replacement
from feeler.runs.run import CHECKPOINTS_DIRECTORY, CONFIG_FILE, REPLACEMENT_DIRECTORY, STATE_FILE, Run
from feeler.runs.writer import LOCK_FILE, open_run_writer
from feeler.serialization.agent import AGENT_SPEC_FILE
from feeler.studies.executors.base import format_error
from feeler.studies.planning import read_run_settings
from feeler.studies.scoring import EvaluationSpec, report_write_errors
from feeler.utils.errors import InputError
from feeler.utils.file_io import write_atomic
from feeler.utils.threads import THREAD_COUNT_VARIABLE
from feeler.utils.user_code import is_file_reference

MAX_USER_FILE_BYTES = 2**30
REPLACEMENT_CONFIG_FILE = f"{REPLACEMENT_DIRECTORY}/{CONFIG_FILE}"

type FileContents = Mapping[str, bytes]
"""The contents of files, by path."""


class NamedFamilyConfig(NamedTuple):
    """What a node needs to build a family."""

    name: str
    config: FamilyConfig


class RemoteJobPayload(NamedTuple):
    """A run to finish and evaluate on a node.

    Attributes:
        version: The sender's version of Feeler.
        run_files: The run's files, by relative path. The run has already been created.
        family: The family to train on.
        test_family: The family to evaluate on.
        evaluation_fields: The fields of the `EvaluationSpec`, except `family`.
    """

    version: str
    run_files: FileContents
    family: NamedFamilyConfig
    test_family: NamedFamilyConfig
    evaluation_fields: dict[str, Any]


@dataclass(frozen=True)
class _FileMirror:
    """A directory on a node that holds copies of the user's files under their absolute paths."""

    root: Path

    def map_path(self, path: str) -> Path:
        return self.root.joinpath(*Path(path).parts[1:])

    def map_reference(self, reference: str) -> str:
        """Redirect an absolute path, or a `file.py:Name` with one, to its copy. Other references are unchanged."""
        path = reference.rpartition(":")[0] if is_file_reference(reference) else reference
        return str(self.map_path(reference)) if Path(path).is_absolute() else reference

    def build_family(self, family: NamedFamilyConfig) -> Family:
        if family.config.folder:
            self.map_path(family.config.folder).mkdir(parents=True, exist_ok=True)
        return build_family(family.name, family.config.map_paths(self.map_reference), family.name)


def read_user_files(families: Iterable[Family], other_paths: Iterable[Path]) -> FileContents:
    """Read the user's files that a node needs.

    Args:
        families: The families whose simulator files to read.
        other_paths: Further files.

    Returns:
        The contents by absolute path. Each file is listed both with and without symbolic links resolved.

    Raises:
        InputError: If their total size exceeds `MAX_USER_FILE_BYTES`.
    """
    paths = [*other_paths, *(path for family in families for path in list_simulator_files(family.config))]
    absolute_paths = {path.resolve() for path in paths} | {Path(os.path.normpath(path.absolute())) for path in paths}
    byte_count = sum(path.stat().st_size for path in absolute_paths)
    if byte_count > MAX_USER_FILE_BYTES:
        raise InputError(
            f"The study's files total {byte_count / 2**30:.1f} GB, and the limit is "
            f"{MAX_USER_FILE_BYTES / 2**30:g} GB. Install them on the nodes."
        )
    return {str(path): path.read_bytes() for path in absolute_paths}


def pack_remote_job(run: Run, family: Family, evaluation_spec: EvaluationSpec) -> RemoteJobPayload:
    """Create the payload that finishes `run` on `family`, and evaluates it according to `evaluation_spec`."""
    return RemoteJobPayload(
        version=version("feeler"),
        run_files=_read_run_files(run),
        family=NamedFamilyConfig(family.name, family.config),
        test_family=NamedFamilyConfig(evaluation_spec.family.name, evaluation_spec.family.config),
        evaluation_fields={name: value for name, value in evaluation_spec._asdict().items() if name != "family"},
    )


def run_remote_job(payload: RemoteJobPayload, user_files: FileContents) -> tuple[FileContents, str | None]:
    """Finish and evaluate a run in a temporary directory. This is called on the node.

    Args:
        payload: The output of `pack_remote_job`.
        user_files: The output of `read_user_files`.

    Returns:
        The run's files, which are empty if the job did not start; and the error message, or None if it succeeded.
    """
    node_version = version("feeler")
    if node_version != payload.version:
        return {}, f"A node has Feeler {node_version}, and this machine {payload.version}. Install the same on each."
    os.environ[THREAD_COUNT_VARIABLE] = "1"
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = Run(Path(temporary_directory, "run"))
        mirror = _FileMirror(Path(temporary_directory, "files"))
        contents = {mirror.map_path(name): content for name, content in user_files.items()}
        contents |= {run.path / name: content for name, content in payload.run_files.items()}
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        try:
            _complete_run(run, payload, mirror)
        except Exception as error:
            return _read_run_files(run), format_error(error).replace(str(mirror.root), "")
        return _read_run_files(run), None


def unpack_remote_result(run: Run, run_files: FileContents) -> None:
    """Write the files that a node returned, in the order of training, so that an interruption leaves a valid run.

    Args:
        run: The local run. Its config is kept, because the node's copy has the node's paths.
        run_files: The files from `run_remote_job`.

    Raises:
        InputError: If a path is outside the run, or another process is writing the run.
        SimulationError: If a file cannot be written.
    """
    if not run_files:
        return
    with open_run_writer(run.path), report_write_errors(run.path):
        for step in run.checkpoints:
            if f"{CHECKPOINTS_DIRECTORY}/{step}/{AGENT_SPEC_FILE}" not in run_files:
                shutil.rmtree(run.path / CHECKPOINTS_DIRECTORY / str(step))
        for name in sorted(run_files.keys() - {CONFIG_FILE, REPLACEMENT_CONFIG_FILE}, key=_get_write_order):
            path = run.path / name
            if not path.resolve().is_relative_to(run.path.resolve()):
                raise InputError(f"A node returned {name}, which is outside the run. Use a cluster that you trust.")
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(path, run_files[name])
        if REPLACEMENT_CONFIG_FILE not in run_files:  # If one was sent, the node has committed it.
            delete_replacement(run.path)


def _complete_run(run: Run, payload: RemoteJobPayload, mirror: _FileMirror) -> None:
    family = mirror.build_family(payload.family)
    test_family = mirror.build_family(payload.test_family)
    settings = read_run_settings(run)
    code_settings = {
        name: mirror.map_reference(settings[name]) for name in settings.code_names if ":" in (settings[name] or "")
    }
    if not run.finished:
        resume(run, family=family, settings=code_settings, progress=False, report=False)
    EvaluationSpec(test_family, **payload.evaluation_fields).evaluate_run(run, code_settings.get("encoder.network"))


def _get_write_order(name: str) -> int:
    """A spec file marks an agent as complete, the state refers to checkpoints, and the final agent ends the run."""
    name = name.removeprefix(f"{REPLACEMENT_DIRECTORY}/")
    return {STATE_FILE: 2, AGENT_SPEC_FILE: 3}.get(name, int(name.endswith(f"/{AGENT_SPEC_FILE}")))


def _read_run_files(run: Run) -> FileContents:
    paths = (path for path in run.path.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path.relative_to(run.path).as_posix(): path.read_bytes() for path in paths}
