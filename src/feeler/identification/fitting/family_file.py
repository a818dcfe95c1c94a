"""The family file that a fit writes: the user's own, with the ranges replaced by the uncertainty that remains."""

import difflib
import math
import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from pathlib import Path
from typing import Any, Self, cast

import tomlkit
from pydantic_core import PydanticSerializationError
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from feeler.core.parameter_space import Parameter, is_pattern
from feeler.families.family import Family
from feeler.families.loader import BUILTIN_DIRECTORY, build_family, list_builtin_names, read_family_config
from feeler.identification.fitting.result import ParameterFit
from feeler.runs.new_files import stage_file
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError
from feeler.utils.terminal import escape_line
from feeler.utils.user_code import is_file_reference

MIN_CHECKED_WIDTH = 0.1
"""A range under this fraction of its declared width gets `check = false`. The fit has shown that the parameter has an
effect, but across so narrow a range the effect may be below the tolerance of `feeler check`."""

type TomlTable = MutableMapping[str, Any]


@dataclass(frozen=True)
class FamilyFileEditor:
    """Derives family files from the declaration of a family.

    Attributes:
        family: The family as declared.
        source_text: The text of its file; empty if it was declared in Python.
        source_directory: The directory that the paths in its settings are relative to.
        output_path: Where the derived file will be. Its paths are relative to that directory.
    """

    family: Family
    source_text: str
    source_directory: Path
    output_path: Path

    @classmethod
    def create(cls, family: Family, output_path: Path) -> Self:
        """Read the file of `family` now, so that an edit during the fit has no effect."""
        if family.file_checksums:
            source_path = Path(family.source)
        elif family.source in list_builtin_names():
            source_path = BUILTIN_DIRECTORY / f"{family.source}.toml"
        else:
            return cls(family, "", Path.cwd(), output_path)
        return cls(family, source_path.read_text("utf-8-sig"), source_path.parent, output_path)

    def render_file(self, estimates: Sequence[ParameterFit], header_lines: Sequence[str]) -> bytes:
        """Return the content of the derived file, after loading it from the output directory as a test.

        Args:
            estimates: The parameters whose ranges are replaced.
            header_lines: The text of the comments at the top.

        Returns:
            The content. Each source line that was changed or removed remains as a comment.

        Raises:
            InputError: If the family cannot be expressed as a file, or the output directory is not writable.
        """
        try:
            document = tomlkit.parse(self.source_text.rstrip("\n") + "\n")
            self._add_missing_keys(document)
            self._relocate_paths(document)
            self._replace_ranges(document, {estimate.name: estimate for estimate in estimates})
            _remove_splits(document, find_obsolete_splits(self.family, estimates))
        except (TOMLKitError, PydanticSerializationError) as error:
            raise InputError(
                f"{self.family.source} cannot be written as TOML: {error}. Declare it in a family file, or omit out."
            ) from None
        header = [f"# {escape_line(line)}".rstrip() for line in header_lines]
        body = "\n".join(_retain_removed_lines(self.source_text, tomlkit.dumps(document)))
        content = "\n".join([*header, "", body.strip("\n"), ""]).encode()
        self._verify_content(content, estimates)
        return content

    def _add_missing_keys(self, document: TomlTable) -> None:
        """Add what `base` or a Python declaration defines. A file that keeps `base` cannot omit the base's splits."""
        if self.source_text and document.pop("base", None) is None:
            return
        declaration = self.family.config.model_dump(mode="json", exclude_defaults=True)
        parameters = declaration.pop("parameters", {})
        splits = declaration.pop("splits", {})
        settings = flatten_dict(declaration.pop("settings", {}))
        for key, value in declaration.items():
            if key not in document:
                document[key] = value
        if "parameters" not in document:
            document["parameters"] = _create_parameter_table(parameters)
        for name, split in splits.items():
            if name not in document.get("splits", {}):
                _add_entry(document, "splits", name, _create_parameter_table(split))
        declared_settings = flatten_dict(document.get("settings", {}))
        for name, value in settings.items():
            if name not in declared_settings:
                _add_entry(document, "settings", name, value)

    def _relocate_paths(self, document: TomlTable) -> None:
        """Make the relative paths of `document` name the same files from the output directory."""
        output_directory = self.output_path.parent.resolve()
        folder = self.family.config.folder
        is_absolute = bool(self.source_text) and Path(document.get("folder", "")).is_absolute()
        if folder and not is_absolute:
            relocated = _format_path(Path(folder), output_directory)
            if relocated == ".":
                document.pop("folder", None)
            elif relocated != document.get("folder"):
                document["folder"] = relocated
        for table, key in _list_file_references(document.get("settings", {})):
            if not Path(table[key]).is_absolute():
                table[key] = _format_path(self.source_directory / table[key], output_directory)

    def _replace_ranges(self, document: TomlTable, estimates: Mapping[str, ParameterFit]) -> None:
        """Set the range of each of `estimates`. A wildcard that is not tied becomes one entry per match."""
        declared = self.family.config.parameters
        for name, keys in list(_list_declarations(document["parameters"])):
            config = declared[name]
            matches = [name]
            if is_pattern(name) and not config.tied:
                expanded = self.family.backend.expand_wildcard(name, config.scale is not None)
                matches = [match for match in expanded if match == name or match not in declared]
            if not any(match in estimates for match in matches):
                continue
            parent = _get_nested(document["parameters"], keys[:-1])
            declaration = parent[keys[-1]]
            options = declaration.unwrap()
            if matches != [name]:
                _remove_nested(document, ("parameters", *keys))
                for match in matches:
                    changes = _get_changed_options(estimates[match]) if match in estimates else {}
                    _add_entry(document, "parameters", match, _create_inline_table(options | changes))
            elif (changes := _get_changed_options(estimates[name])) and isinstance(declaration, InlineTable):
                parent[keys[-1]] = _create_inline_table(options | changes)
            else:
                declaration.update(changes)

    def _verify_content(self, content: bytes, estimates: Sequence[ParameterFit]) -> None:
        with stage_file(self.output_path, content, "--out") as staged_path:
            config = read_family_config(staged_path)
            loaded = build_family(self.output_path.stem, config, f"{self.output_path} would not load")
        expected = self.family.parameter_space.replace_parameters(map(narrow_parameter, estimates))
        if set(loaded.parameter_space.parameters) != set(expected.parameters):
            raise InputError(
                f"{self.family.source}: its [parameters] cannot be rewritten. "
                "Declare each on one line, as name = { range = [low, high] }."
            )


def narrow_parameter(estimate: ParameterFit) -> Parameter:
    """Return the parameter of `estimate` with its training range, rounded outward by at most 1% of the width."""
    declared = estimate.declared
    low, high = map(float, estimate.training_range)
    if declared.integer:
        low, high = math.floor(low), math.ceil(high)
    elif high > low:
        # A declared bound may be the simulator's limit, so it is not rounded.
        width = high - low
        low = low if low == declared.low else _round_bound(low, width, ROUND_FLOOR)
        high = high if high == declared.high else _round_bound(high, width, ROUND_CEILING)
    return replace(declared, low=low, high=high, log=declared.log and low > 0)


def find_obsolete_splits(family: Family, estimates: Sequence[ParameterFit]) -> list[str]:
    """Return the splits of `family` that set an identifiable parameter of `estimates` outside its new range."""
    narrowed = {estimate.name: narrow_parameter(estimate) for estimate in estimates if estimate.is_identifiable}
    return [
        split_name
        for split_name, parameters in family.splits.items()
        if any(
            item.name in narrowed and (item.low < narrowed[item.name].low or item.high > narrowed[item.name].high)
            for item in parameters
        )
    ]


def _round_bound(bound: float, width: float, rounding: str) -> float:
    """Round to the third significant digit of `width`, or of `bound` if that is smaller, so that the sign is kept."""
    exponent = math.floor(math.log10(min(width, abs(bound) or width))) - 2
    return float(Decimal(repr(bound)).quantize(Decimal(1).scaleb(exponent), rounding))


def _get_changed_options(estimate: ParameterFit) -> dict[str, Any]:
    """Return the keys of a parameter's declaration that `estimate` changes, with their new values."""
    declared, narrowed = estimate.declared, narrow_parameter(estimate)
    if narrowed == declared:
        return {}
    changes: dict[str, Any] = {"scale" if declared.relative else "range": [narrowed.low, narrowed.high]}
    if declared.log and not narrowed.log:
        changes["log"] = False
    if 0 < narrowed.high - narrowed.low < MIN_CHECKED_WIDTH * (declared.high - declared.low):
        changes["check"] = False
    return changes


def _remove_splits(document: TomlTable, split_names: Sequence[str]) -> None:
    for split_name in split_names:
        _remove_nested(document, ("splits", split_name))


def _list_declarations(table: TomlTable, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each parameter's name and its keys. TOML makes nested tables of an unquoted dotted name."""
    for key, value in table.items():
        keys = (*prefix, key)
        if all(isinstance(child, Mapping) for child in value.values()):
            yield from _list_declarations(value, keys)
        else:
            yield ".".join(keys), keys


def _list_file_references(table: TomlTable) -> Iterator[tuple[TomlTable, str]]:
    """Yield the table and the key of each `file.py:Name` in the nested `table`."""
    for key, value in list(table.items()):
        if isinstance(value, MutableMapping):
            yield from _list_file_references(value)
        elif isinstance(value, str) and is_file_reference(value):
            yield table, key


def _get_nested(table: TomlTable, keys: Sequence[str]) -> Any:
    return _get_nested(table[keys[0]], keys[1:]) if keys else table


def _remove_nested(document: TomlTable, keys: Sequence[str]) -> None:
    """Remove the entry at `keys`, with each enclosing table that has no other entry."""
    while len(keys) > 1 and len(_get_nested(document, keys[:-1])) == 1:
        keys = keys[:-1]
    del _get_nested(document, keys[:-1])[keys[-1]]


def _add_entry(document: TomlTable, table_name: str, key: str, value: Any) -> None:
    if table_name not in document:
        document[table_name] = tomlkit.table()
    if isinstance(document[table_name], InlineTable) and isinstance(value, Mapping):
        value = _create_inline_table(value)
    document[table_name][key] = value


def _create_inline_table(entries: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(entries)
    return cast(InlineTable, tomlkit.value(f"{{ {table.as_string()[1:-1]} }}"))  # spaces inside the braces


def _create_parameter_table(declarations: Mapping[str, Mapping[str, Any]]) -> TomlTable:
    table = tomlkit.table()
    table.update({name: _create_inline_table(options) for name, options in declarations.items()})
    return table


def _format_path(path: Path, directory: Path) -> str:
    """Return `path` relative to the resolved `directory`, or absolute if they have only the root in common."""
    path = path.resolve()
    if path.parts[:2] != directory.parts[:2]:
        return path.as_posix()
    return Path(os.path.relpath(path, directory)).as_posix()


def _retain_removed_lines(source_text: str, edited_text: str) -> Iterator[str]:
    """Yield the lines of `edited_text`, and as comments the lines of `source_text` that it lacks."""
    source_lines, edited_lines = source_text.split("\n"), edited_text.split("\n")
    matcher = difflib.SequenceMatcher(None, source_lines, edited_lines, autojunk=False)
    for operation, source_start, source_end, edited_start, edited_end in matcher.get_opcodes():
        if operation != "equal":
            for line in source_lines[source_start:source_end]:
                yield line if not line.strip() or line.lstrip().startswith("#") else f"# {line}"
        yield from edited_lines[edited_start:edited_end]
