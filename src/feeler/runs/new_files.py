"""Creating output files that never replace an existing file: all of them, or none."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

from feeler.utils.errors import InputError
from feeler.utils.file_io import TEMPORARY_SUFFIX, sync_to_disk


def check_absent(path: Path, option: str) -> None:
    """Raise `InputError` if anything exists at `path`, even a broken link. `option` is the flag that sets `path`."""
    with _convert_os_errors(path, option), contextlib.suppress(FileNotFoundError):
        path.lstat()
        raise FileExistsError


@contextlib.contextmanager
def stage_file(path: Path, content: bytes, option: str) -> Iterator[Path]:
    """Write a temporary file in the directory of `path`, which is created if it is missing.

    Args:
        path: The output file. It is not touched.
        content: The complete file content.
        option: The command-line option that sets `path`, for the error message.

    Yields:
        The temporary file. It is deleted on exit, as are the created directories that are then empty.

    Raises:
        InputError: The write failed.
    """
    staged_path = path.with_name(f"{path.name[:48]}.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    missing_directories = [directory for directory in path.parents if not directory.exists()]
    try:
        with _convert_os_errors(path, option):
            if missing_directories:
                path.parent.mkdir(parents=True, exist_ok=True)
            staged_path.write_bytes(content)
        yield staged_path
    finally:
        with contextlib.suppress(OSError):
            staged_path.unlink(missing_ok=True)
            for directory in missing_directories:
                directory.rmdir()


def create_files(contents: Mapping[Path, bytes], option: str) -> None:
    """Create several files.

    Args:
        contents: The complete content of each file, by path.
        option: The command-line option that sets the paths, for the error message.

    Raises:
        InputError: A path exists or cannot be written. No file is then created or changed.
    """
    with contextlib.ExitStack() as staging, contextlib.ExitStack() as rollback:
        staged = {path: staging.enter_context(stage_file(path, content, option)) for path, content in contents.items()}
        for path, staged_path in staged.items():
            with _convert_os_errors(path, option):
                sync_to_disk(staged_path)
                path.touch(exist_ok=False)  # an exclusive create, which needs no hard links from the file system
                rollback.callback(path.unlink, missing_ok=True)
                staged_path.replace(path)
        rollback.pop_all()


@contextlib.contextmanager
def _convert_os_errors(path: Path, option: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise InputError(f"{path} exists and is not overwritten. Move it, or choose another {option}.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file with {option}.") from None
