"""Lists and hashes the user's files that a simulator is built from, so that a later edit is detected."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from feeler.families.schema import FamilyConfig
from feeler.utils.source_files import collect_sources, is_library_file
from feeler.utils.user_code import get_loaded_sources, is_file_reference


def list_simulator_files(family_config: FamilyConfig) -> list[Path]:
    """Return the data files and the code files of the simulator of `family_config`."""
    definition = family_config.get_backend_definition()
    directory = family_config.base_directory
    return definition.list_data_files(directory) + list_code_files(definition.list_code_references(), directory)


def list_code_files(references: Iterable[object], directory: Path) -> list[Path]:
    """List the user's source files.

    Args:
        references: Values of the form `file.py:Name` or `module:Name`. Others are ignored.
        directory: The directory that relative paths start from.

    Returns:
        The file of each reference, and the user's files that it imports.
    """
    modules = _iterate_modules(references, directory)
    return list(dict.fromkeys(path for module in modules for path in _read_sources(module, directory)))


def checksum_loaded_code(references: Iterable[object], directory: Path) -> dict[str, str]:
    """Hash the user's code as it was loaded, even if a file has been edited since.

    Args:
        references: Values of the form `file.py:Name` or `module:Name`. Others are ignored.
        directory: The directory that relative paths start from.

    Returns:
        The checksum of each source file, by absolute path. Code that has not been loaded is read from disk.
    """
    sources: dict[Path, bytes] = {}
    for module in _iterate_modules(references, directory):
        sources |= get_loaded_sources(module) or _read_sources(module, directory)
    return {
        str(path.resolve()): _hash_contents(code) for path, code in sources.items() if not is_library_file(str(path))
    }


def compute_checksums(files: Iterable[Path]) -> dict[str, str]:
    """Return the checksum of each of `files`, by absolute path."""
    return {str(path.resolve()): _hash_file(path) for path in files}


def find_changed_files(recorded: Mapping[str, str]) -> list[str]:
    """Return the paths in `recorded` whose file exists and has a different checksum."""
    return [path for path, checksum in recorded.items() if Path(path).is_file() and _hash_file(Path(path)) != checksum]


def _iterate_modules(references: Iterable[object], directory: Path) -> Iterator[str]:
    """Yield the module name or file path of each reference."""
    for reference in references:
        if isinstance(reference, str) and ":" in reference:
            module = reference.rpartition(":")[0]
            yield str(directory / module) if is_file_reference(reference) else module


def _read_sources(module: str, directory: Path) -> dict[Path, bytes]:
    if module.endswith(".py"):
        file = module
    elif loaded_sources := get_loaded_sources(module):
        return {path: path.read_bytes() for path in loaded_sources if path.is_file()}
    else:
        file = getattr(sys.modules.get(module), "__file__", "")
    if not file or is_library_file(file):
        return {}
    return collect_sources(Path(file), [directory] if directory in Path(file).parents else [])


def _hash_file(path: Path) -> str:
    return _hash_contents(path.read_bytes())


def _hash_contents(contents: bytes) -> str:
    return hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()
