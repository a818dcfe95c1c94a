"""The user's Python source files: which files one imports, and which bytes a loaded module was compiled from."""

import ast
import contextlib
import re
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

type SourceReader = Callable[[Path], bytes | None]

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_]\w*")
_PYC_HEADER = struct.Struct("<4xIII")  # PEP 552: flags, source mtime, source size
_loaded_sources: dict[int, tuple[ModuleSpec, bytes | None]] = {}
"""By the `id` of a module's spec, which `importlib.reload` replaces."""


def is_library_file(filename: str) -> bool:
    """Test whether `filename` belongs to Python, an installed package or Feeler."""
    return filename.startswith((sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])))


def read_source(path: Path) -> bytes | None:
    """Return the contents of `path`, or None if it is not a file."""
    return path.read_bytes() if path.is_file() else None


def get_source_path(spec: ModuleSpec | None) -> Path | None:
    """Return the `.py` file of `spec`, or None if it has none or the file is a library's."""
    origin = getattr(spec, "origin", None)
    if not isinstance(origin, str) or not origin.endswith(".py") or is_library_file(origin):
        return None
    return Path(origin).resolve()


def get_module_spec(module: object) -> ModuleSpec | None:
    """Return the spec of an entry of `sys.modules`, without triggering the import of a lazy module."""
    if not issubclass(type(module), ModuleType):
        return None
    return object.__getattribute__(module, "__dict__").get("__spec__")


def collect_sources(root: Path, directories: Sequence[Path], read: SourceReader = read_source) -> dict[Path, bytes]:
    """Collect `root` and the files that it imports, transitively.

    Args:
        root: A Python file.
        directories: Where absolute imports are looked up, in addition to the importing file's directory.
        read: Returns the contents of a file, or None if it does not exist.

    Returns:
        The contents of each file, by path.
    """
    sources: dict[Path, bytes] = {}
    pending = [root]
    while pending:
        path = pending.pop()
        if path not in sources and (source := read(path)) is not None:
            sources[path] = source
            pending += _list_import_candidates(path, source, directories)
    return sources


def _list_import_candidates(path: Path, source: bytes, directories: Sequence[Path]) -> Iterator[Path]:
    with contextlib.suppress(SyntaxError, ValueError):
        for name, level in _list_imports(ast.parse(source)):
            parts = [part for part in name.split(".") if part]
            roots = path.parents[level - 1 : level] if level else {path.parent, *directories}
            for directory in roots:
                for count in range(1, len(parts) + 1):
                    yield directory.joinpath(*parts[: count - 1], f"{parts[count - 1]}.py")
                    yield directory.joinpath(*parts[:count], "__init__.py")


def _list_imports(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield the dotted name and relative level of import statements, `import_module` calls and entry points."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, 0) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from ((f"{module or ''}.{alias.name}", level) for alias in aliases)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name, 0
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                yield entry_point[1], 0


def get_loaded_source(spec: ModuleSpec) -> bytes | None:
    """Return the bytes that the module of `spec` was compiled from.

    Args:
        spec: The spec of an imported module that has a source file.

    Returns:
        The file's contents when Feeler first inspected the module, or None if it had been edited since the import.
    """
    if isinstance(spec.loader, PinnedSourceLoader):
        return spec.loader.source
    if id(spec) not in _loaded_sources:
        path = Path(spec.origin or "")
        source = read_source(path)
        is_unknown = source is None or _is_bytecode_stale(path, Path(spec.cached or ""))
        _loaded_sources[id(spec)] = spec, None if is_unknown else source
    return _loaded_sources[id(spec)][1]


def _is_bytecode_stale(path: Path, bytecode_path: Path) -> bool:
    """Test whether `path` differs from the version that its import cached in `bytecode_path`."""
    bytecode = read_source(bytecode_path) or b""
    if len(bytecode) < _PYC_HEADER.size or sys.dont_write_bytecode:
        return False
    flags, mtime, size = _PYC_HEADER.unpack_from(bytecode)
    status = path.stat()
    return flags == 0 and (mtime, size) != (int(status.st_mtime) % 2**32, status.st_size)


def collect_loaded_sources() -> dict[Path, bytes | None]:
    """Return `get_loaded_source` of each of the user's modules in `sys.modules`, by path."""
    specs = (get_module_spec(module) for module in list(sys.modules.values()))
    return {path: get_loaded_source(spec) for spec in specs if spec and (path := get_source_path(spec))}


class PinnedSourceLoader(SourceFileLoader):
    """Compiles `source` instead of the file at `path` or its bytecode cache."""

    def __init__(self, name: str, path: Path, source: bytes | None) -> None:
        super().__init__(name, str(path))
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        if self.source is None:
            raise ImportError(f"{self.path} was edited after it was imported.")
        return compile(self.source, self.path, "exec", dont_inherit=True)


class PinnedSourceFinder:
    """A `sys.meta_path` finder with which a worker imports the same bytes as its parent process did."""

    def __init__(self, sources: Mapping[Path, bytes | None]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        source_path = get_source_path(spec)
        if spec and source_path and source_path in self._sources:
            spec.loader = PinnedSourceLoader(name, source_path, self._sources[source_path])
        return spec
