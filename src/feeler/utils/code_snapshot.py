"""Imports of the user's code that are isolated by directory and unaffected by later edits.

`sys.modules` holds one module for each name, but two simulators may each have a `units.py`, and a
file may be edited while its earlier version is still in use. A snapshot owns the modules of one
version of one directory, and puts them in `sys.modules` whenever its code imports something.
"""

import builtins
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from feeler.utils.source_files import (
    PinnedSourceLoader,
    collect_sources,
    get_loaded_source,
    get_module_spec,
    get_source_path,
    is_library_file,
    read_source,
)

_latest_snapshots: dict[tuple[Path, ...], CodeSnapshot] = {}
_subdirectory_names: set[str] = set()
"""Top-level modules that a snapshot's code imported from a subdirectory that it added to `sys.path`."""


def get_snapshot(directories: tuple[Path, ...]) -> CodeSnapshot:
    """Return a snapshot that matches the files on disk: the latest one, or a new one if a file was edited.

    Args:
        directories: Absolute paths in which top-level modules are looked up, in order.

    Returns:
        The snapshot. The same one is returned until a file changes, so a module is executed once.
    """
    importlib.invalidate_caches()
    snapshot = _latest_snapshots.get(directories)
    if snapshot is None or any(read_source(path) != source for path, source in snapshot.sources.items()):
        snapshot = CodeSnapshot(directories, adopts_modules=snapshot is None)
        _latest_snapshots[directories] = snapshot
    return snapshot


class CodeSnapshot:
    """One version of the Python files in `directories`. It can be pickled, with their contents."""

    def __init__(self, directories: tuple[Path, ...], adopts_modules: bool = False) -> None:
        """With `adopts_modules`, unedited modules that the user's script has imported are not executed again."""
        self.directories = directories
        self.sources: dict[Path, bytes] = {}
        self.modules: dict[str, ModuleType] = {}
        self.builtins = vars(builtins) | {"__import__": self._run_import}
        self._adopts_modules = adopts_modules
        self._local_names: set[str] = set()
        self._id = uuid.uuid4()

    def __reduce__(self) -> tuple[Callable[..., CodeSnapshot], tuple[object, ...]]:
        return _restore_snapshot, (self._id, self.directories, (*self.sources.items(),), frozenset(self._local_names))

    def read_source(self, path: Path) -> bytes | None:
        """Return the contents that `path` had when it was first read, or None if it is not a file."""
        if path not in self.sources and (source := read_source(path)) is not None:
            self.sources[path] = source
        return self.sources.get(path)

    def add_file(self, root: Path) -> None:
        """Read `root` and all that it imports, including modules that a function imports only when it is called."""
        paths = {*collect_sources(root, self.directories, self.read_source)}
        for directory in self.directories:
            paths.update(directory.glob("*.py"), directory.glob("*/__init__.py"))
            relative_paths = (path.relative_to(directory) for path in paths if path.is_relative_to(directory))
            names = {path.parts[0].removesuffix(".py") for path in relative_paths} - self._local_names
            self._local_names.update(name for name in names if _is_user_module_name(name))

    def load_file(self, path: Path) -> ModuleType:
        """Execute the file at `path`, once, as a module whose name is derived from its path and contents."""
        digest = hashlib.sha256(bytes(path) + self.sources[path]).hexdigest()
        name = f"{path.stem}_{digest[:12]}"
        with self.activate():
            if name not in self.modules:
                spec = self._create_spec(name, path)
                module = importlib.util.module_from_spec(spec)
                sys.modules[name] = module
                assert spec.loader is not None
                spec.loader.exec_module(module)
        return self.modules[name]

    def import_module(self, name: str) -> ModuleType:
        """Import the module `name` from this snapshot."""
        with self.activate():
            return importlib.import_module(name)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Resolve imports from this snapshot inside the block."""
        if sys.meta_path[0] is self:
            yield
            return
        displaced = self._install_modules()
        module_count = len(sys.modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if len(sys.modules) != module_count:  # namespace packages and extension modules bypass the loader
                self.modules |= _select_modules(self._local_names)
            for name, module in displaced.items():
                if name not in sys.modules or self._is_foreign(module):
                    sys.modules[name] = module

    def _install_modules(self) -> dict[str, ModuleType]:
        """Put this snapshot's modules in `sys.modules`, and return the modules that had their names."""
        names = {*self._local_names, *_subdirectory_names, *self.modules}
        if all(sys.modules.get(name) is self.modules.get(name) for name in names):
            return {}
        imported = _select_modules(names)
        displaced = {name: module for name, module in imported.items() if module is not self.modules.get(name)}
        if self._adopts_modules:
            self._adopt_modules(displaced)
        for name in displaced:
            del sys.modules[name]
        sys.modules.update(self.modules)
        return displaced

    def _adopt_modules(self, modules: Mapping[str, ModuleType]) -> None:
        """Adopt those of `modules` that were imported from `directories`, unless any of them was edited."""
        adopted: dict[str, ModuleType] = {}
        for name, module in modules.items():
            spec = get_module_spec(module)
            if spec is None or name in self.modules or isinstance(spec.loader, _SnapshotLoader):
                continue
            locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
            if not locations or not all(self._is_location_of(name, Path(location)) for location in locations):
                continue
            path = get_source_path(spec)
            if path and get_loaded_source(spec) != self.read_source(path):
                return
            adopted[name] = module
        self.modules |= adopted

    def _is_location_of(self, name: str, location: Path) -> bool:
        """Test whether `location` is where the module `name` is in one of `directories`."""
        location = location.resolve()
        stem = location.parent if location.stem == "__init__" else location.with_name(location.name.partition(".")[0])
        return any(stem == directory.joinpath(*name.split(".")).resolve() for directory in self.directories)

    def _is_foreign(self, module: ModuleType) -> bool:
        """Test whether the user's script imported `module` from another directory, so it keeps its name."""
        spec = get_module_spec(module)
        if spec is None or spec.origin is None or isinstance(spec.loader, _SnapshotLoader):
            return False
        return not self._is_location_of(spec.name, Path(spec.origin))

    def _run_import(self, *arguments: Any, **keywords: Any) -> ModuleType:
        """The `__import__` of this snapshot's modules."""
        with self.activate():
            return builtins.__import__(*arguments, **keywords)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Implement `importlib.abc.MetaPathFinder`."""
        top_level_name = name.partition(".")[0]
        if top_level_name in self._local_names:
            for stem in (directory.joinpath(*name.split(".")) for directory in self.directories):
                for candidate in (stem / "__init__.py", stem.with_suffix(".py")):
                    if self.read_source(candidate) is not None:
                        return self._create_spec(name, candidate)
            return None
        source_path = get_source_path(PathFinder.find_spec(name, path))
        if source_path is None or not source_path.is_relative_to(self.directories[0]):
            return None
        _subdirectory_names.add(top_level_name)
        return self._create_spec(name, source_path)

    def _create_spec(self, name: str, path: Path) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(name, path, loader=_SnapshotLoader(name, path, self))
        assert spec is not None
        return spec


class _SnapshotLoader(PinnedSourceLoader):
    def __init__(self, name: str, path: Path, snapshot: CodeSnapshot) -> None:
        super().__init__(name, path, snapshot.read_source(path))
        self._snapshot = snapshot

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._snapshot.builtins
        self._snapshot.modules[self.name] = module
        try:
            super().exec_module(module)
        except BaseException:
            del self._snapshot.modules[self.name]
            raise


@functools.cache
def _restore_snapshot(
    snapshot_id: uuid.UUID,
    directories: tuple[Path, ...],
    sources: tuple[tuple[Path, bytes], ...],
    local_names: frozenset[str],
) -> CodeSnapshot:
    """Unpickle a snapshot. The cache makes all pickles of one `snapshot_id` give one object."""
    snapshot = CodeSnapshot(directories)
    snapshot.sources.update(sources)
    snapshot._local_names.update(local_names)
    return snapshot


def _select_modules(names: set[str]) -> dict[str, ModuleType]:
    """Return the entries of `sys.modules` for `names` and their submodules."""
    entries = list(sys.modules.items())
    return {name: module for name, module in entries if name in names or name.partition(".")[0] in names}


def _is_user_module_name(name: str) -> bool:
    """Test whether a file may provide the top-level module `name`. Installed packages take precedence."""
    if not name.isidentifier() or name.startswith("__") or name in sys.stdlib_module_names:
        return False
    specs = (get_module_spec(sys.modules.get(name)), PathFinder.find_spec(name))
    locations = (path for spec in specs if spec for path in spec.submodule_search_locations or [spec.origin or ""])
    return not any(map(is_library_file, locations))
