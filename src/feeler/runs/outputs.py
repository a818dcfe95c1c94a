"""Writing a report, video or ONNX model to a path that the user chose."""

from pathlib import Path

from feeler.runs.run import is_user_file
from feeler.utils.errors import InputError
from feeler.utils.file_io import write_atomic


def check_replaceable(path: Path, option: str) -> None:
    """Check that writing `path` destroys no user file.

    Args:
        path: The output file.
        option: The command-line option that sets `path`, for the error message.

    Raises:
        InputError: `path` exists and Feeler did not write it.
    """
    if is_user_file(path):
        raise InputError(f"{path} exists and is not Feeler's. Move it, or choose another file with {option}.")


def write_output(path: Path, content: bytes, option: str) -> None:
    """Write `content` to `path` atomically, creating its parent directories.

    Args:
        path: The output file, which the caller has checked with `check_replaceable`.
        content: The complete file content.
        option: The command-line option that sets `path`, for the error message.

    Raises:
        InputError: The write failed. An existing file is unchanged.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file with {option}.") from None
