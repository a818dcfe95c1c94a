"""Import of the user's classes and functions by name, and conversion of the exceptions that they raise."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from feeler.utils.code_snapshot import CodeSnapshot, get_snapshot
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, SimulationError, UnknownNameError
from feeler.utils.source_files import collect_sources, get_source_path, is_library_file

SHARED_STATE_MESSAGE = (
    "Setting one environment's task changed another's episode, so they share an object: a default "
    "argument, a global or one of `arguments`. Give each environment its own copy in the constructor."
)
_family_directory: Path | None = None
"""The directory of the family that was loaded last."""
_loaded_modules: dict[str, UserModule] = {}
"""The version of each module that was loaded last, by module name or absolute path."""


class UserExitError(SimulationError):
    """The user's code called `sys.exit()`."""


@dataclass(frozen=True)
class UserModule:
    """A module as it was when `locate` was called. A copy in another process loads the same code."""

    name: str
    """The dotted name, or the absolute path of a file."""
    path: Path | None = None
    snapshot: CodeSnapshot | None = None
    """None for an installed module."""

    @classmethod
    def locate(cls, name: str) -> UserModule:
        """Find a module and read its source files.

        Args:
            name: A dotted module name, or the path of a `.py` file.

        Returns:
            The module, not yet executed.

        Raises:
            InputError: If `name` is the path of a missing file.
        """
        if name.endswith(".py"):
            if not Path(name).is_file():
                raise InputError(f"There is no file {name}. A path in a file is relative to that file.")
            path = _resolve_directory(Path(name))
            name = str(path)
            directory = path.parent
        elif location := _find_module_file(name):
            directory, path = location
        else:
            return cls(name)
        _append_to_path(directory)
        directories: tuple[Path, ...] = (directory,)
        if _family_directory and _family_directory in directory.parents:
            directories += (_family_directory,)
        snapshot = get_snapshot(directories)
        snapshot.add_file(path)
        _loaded_modules[name] = cls(name, path, snapshot)
        return _loaded_modules[name]

    def load(self) -> ModuleType:
        """Import the module. Raises `InputError` with the line that failed."""
        with wrap_user_errors(f"Importing {self.name}"):
            if self.snapshot is None:
                return importlib.import_module(self.name)
            if self.name.endswith(".py"):
                return self.snapshot.load_file(Path(self.name))
            return self.snapshot.import_module(self.name)

    def get_callable(self, name: str) -> Callable[..., Any]:
        """Return the class or function `name`. Raises `InputError` if the module has none."""
        module = self.load()
        if not callable(getattr(module, name, None)):
            choices = [
                key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
            ]
            raise UnknownNameError(f"class or function in {self.name}", name, choices)
        return getattr(module, name)


def is_file_reference(reference: str) -> bool:
    """Test whether `reference` has the form `file.py:Name`."""
    return reference.rpartition(":")[0].endswith(".py")


def resolve_relative_paths(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return `settings` by dotted name, with the path of each `file.py:Name` resolved against `directory`."""
    return {
        name: str((directory / value).resolve()) if isinstance(value, str) and is_file_reference(value) else value
        for name, value in flatten_dict(settings).items()
    }


def split_reference(reference: str) -> tuple[str, str]:
    """Split `module:Name` into its two parts. Raises `InputError` if it has another form."""
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name.isidentifier():
        raise InputError(f"{reference!r} does not name a class or function. Write it as file.py:Name.")
    return module_name, name


def import_object(reference: str) -> Any:
    """Import the current version of `path/to/file.py:Name` or `package.module:Name`, or raise `InputError`."""
    module_name, name = split_reference(reference)
    return UserModule.locate(module_name).get_callable(name)


def get_loaded_sources(name: str) -> dict[Path, bytes] | None:
    """Return the source files of a module as they were when it was last loaded.

    Args:
        name: A dotted module name, or the path of a `.py` file.

    Returns:
        The contents of its file and of the user's files that it imports; None if it was not loaded, or is installed.
    """
    module = _loaded_modules.get(str(_resolve_directory(Path(name))) if name.endswith(".py") else name)
    if module is None or module.path is None or module.snapshot is None:
        return None
    return collect_sources(module.path, module.snapshot.directories, module.snapshot.sources.get)


def _resolve_directory(path: Path) -> Path:
    """Make `path` absolute. If the file is a symbolic link, its imports are still looked up beside the link."""
    return path.parent.resolve() / path.name


def _find_module_file(name: str) -> tuple[Path, Path] | None:
    """Return the import root and the file of the module `name`, or None if it is not one of the user's files."""
    parts = name.split(".")
    if not all(map(str.isidentifier, parts)) or parts[0] in {"__main__", *sys.stdlib_module_names}:
        return None
    directories = [_family_directory] if _family_directory else []
    with contextlib.suppress(ValueError):  # a module that was created in memory has no spec
        spec = importlib.util.find_spec(parts[0])
        if spec and spec.origin and get_source_path(spec) is None:
            return None
        if spec:
            locations = spec.submodule_search_locations or [spec.origin or ""]
            directories += [Path(location).parent.resolve() for location in locations if not is_library_file(location)]
    for directory in directories:
        stem = directory.joinpath(*parts)
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return directory, path
    return None


def add_to_import_path(directory: Path) -> None:
    """Make the modules in `directory` importable. Installed packages take precedence."""
    global _family_directory
    _family_directory = directory.resolve()
    _append_to_path(directory)


def _append_to_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


@contextlib.contextmanager
def wrap_user_errors(subject: str, error_type: type[Exception] = InputError) -> Iterator[None]:
    """Convert an exception from the user's code to one whose message gives the file and line that raised it.

    Args:
        subject: The start of the message, such as "The environment".
        error_type: The type to raise. `InputError` and `SimulationError` propagate unchanged.

    Raises:
        UserExitError: If the block raises `SystemExit`.
    """
    try:
        yield
    except InputError, SimulationError:
        raise
    except SystemExit as error:
        argument = "" if error.code is None else repr(error.code)
        raise UserExitError(
            f"{subject} called sys.exit({argument}) ({_format_location(error)}). "
            'Remove the call, or guard script code with `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise error_type(f"{subject} raised {type(error).__name__}: {error} ({_format_location(error)})") from error


def _format_location(error: BaseException) -> str:
    """Return the file and line of the innermost frame that is in the user's code."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    user_frames = [frame for frame in frames if not is_library_file(frame.filename)] or frames
    return f"{user_frames[-1].filename}, line {user_frames[-1].lineno}"
