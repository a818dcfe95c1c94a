"""Size-limited reads and atomic writes of TOML and JSON documents."""

import json
import os
import secrets
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feeler.utils.errors import InputError

PathLike = str | os.PathLike[str]

MAX_DOCUMENT_BYTES = 2**26
TEMPORARY_SUFFIX = ".feeler-partial"


def check_file_size(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> Path:
    """Return `path`. Raises `InputError` if the file has more than `limit` bytes."""
    size = path.stat().st_size
    if size > limit:
        raise InputError(f"{path} has {size:,} bytes, over the limit of {limit // 2**20:,} MB. Check the path.")
    return path


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raises `InputError` if it is unreadable, too large or invalid."""
    try:
        return tomllib.loads(check_file_size(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def write_json(path: Path, document: Mapping[str, object]) -> None:
    """Write `document` to `path` atomically, as indented JSON."""
    write_atomic(path, (json.dumps(document, indent=2) + "\n").encode())


def write_atomic(path: Path, content: bytes) -> None:
    """Write `content` to `path` so that readers see the old or the new contents, even after a power failure."""
    # The random part avoids collisions with user files and concurrent writers. The name is truncated to fit NAME_MAX.
    temporary_path = path.with_name(f"{path.name[:48]}.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        temporary_path.write_bytes(content)
        sync_to_disk(temporary_path).replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> Path:
    """Flush the file, or the directory entries, at `path` with `fsync`, and return `path`."""
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return path
