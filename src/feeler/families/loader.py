"""Creates a `Family` from a built-in name, a family file, or a dictionary with the keys of a family file."""

import fnmatch
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from feeler.core.parameter_space import Parameter, ParameterSpace, is_pattern
from feeler.core.schema import validate_document
from feeler.families.checksums import checksum_loaded_code, compute_checksums
from feeler.families.family import TEST_SPLIT, Family
from feeler.families.neutral_setting import validate_neutral_setting
from feeler.families.schema import FamilyConfig, ParameterConfig
from feeler.simulators.base import SimulatorBackend
from feeler.simulators.registry import load_definitions
from feeler.simulators.wrappers.io_perturbation import IOPerturbationWrapper
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, UnknownNameError, prefix_input_errors
from feeler.utils.file_io import read_toml
from feeler.utils.user_code import add_to_import_path, resolve_relative_paths

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"
MAX_PARAMETER_COUNT = 1000
FamilyLike = str | os.PathLike[str] | Mapping[str, Any] | Family


def list_builtin_names() -> list[str]:
    """Return the sorted names of the built-in families."""
    return sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.toml"))


def load_family(family: FamilyLike) -> Family:
    """Load a family.

    Args:
        family: A built-in name, the path of a family file, a dictionary with its keys, or a loaded family.

    Returns:
        The family.

    Raises:
        InputError: If the name is unknown or the declaration is invalid.
    """
    if isinstance(family, Family):
        return family
    if isinstance(family, Mapping):
        with prefix_input_errors("The family"):
            family_config = _parse_family_config(family, Path.cwd())
        return build_family("family", family_config, "The family")
    path = _find_family_file(os.fspath(family))
    family_config = read_family_config(path)
    file_checksums = compute_checksums([] if path.parent == BUILTIN_DIRECTORY else [path])
    return replace(build_family(path.stem, family_config, os.fspath(family)), file_checksums=file_checksums)


def _find_family_file(name: str) -> Path:
    if name in list_builtin_names():
        return BUILTIN_DIRECTORY / f"{name}.toml"
    path = Path(name)
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    raise InputError(f"{UnknownNameError('family', name, list_builtin_names())} Or give the path of a family file.")


def read_family_config(path: Path) -> FamilyConfig:
    """Read the family file at `path` and merge its `base` into it. Raises `InputError` if it is invalid."""
    document = read_toml(path)
    with prefix_input_errors(str(path)):
        return _parse_family_config(document, None if path.parent == BUILTIN_DIRECTORY else path.parent)


def _parse_family_config(document: Mapping[str, object], directory: Path | None) -> FamilyConfig:
    """Return a self-contained config: `base` is merged, and paths no longer depend on `directory`."""
    family_config = validate_document(FamilyConfig, document)
    overrides = {key: getattr(family_config, key) for key in family_config.model_fields_set - {"base"}}
    if directory is not None:
        overrides |= _resolve_paths(family_config, directory)
    if family_config.base is None:
        return family_config.model_copy(update=overrides)
    return _merge_base(family_config.base, overrides)


def _resolve_paths(family_config: FamilyConfig, directory: Path) -> dict[str, object]:
    """Return absolute versions of `folder` and `settings`, each only if the config has a path that depends on it."""
    overrides: dict[str, object] = {}
    definitions = load_definitions().values()
    path_keys = {key for definition in definitions for key in (*definition.path_keys, *definition.code_keys)}
    if family_config.model_fields_set & path_keys:
        overrides["folder"] = str((directory / family_config.base_directory).resolve())
    settings = resolve_relative_paths(family_config.settings, directory)
    if settings != flatten_dict(family_config.settings):
        overrides["settings"] = settings
    return overrides


def _merge_base(base_name: str, overrides: dict[str, Any]) -> FamilyConfig:
    if base_name not in list_builtin_names():
        raise UnknownNameError("base", base_name, list_builtin_names())
    base = read_family_config(BUILTIN_DIRECTORY / f"{base_name}.toml")
    parameters = overrides.get("parameters", base.parameters)
    inherited_splits = {name: split for name, split in base.splits.items() if _is_split_applicable(split, parameters)}
    merged_tables = {
        "splits": inherited_splits | overrides.get("splits", {}),
        "settings": flatten_dict(base.settings) | flatten_dict(overrides.get("settings", {})),
    }
    return base.model_copy(update=overrides | merged_tables)


def _is_split_applicable(split: Mapping[str, ParameterConfig], parameters: Mapping[str, ParameterConfig]) -> bool:
    """Return whether each parameter of `split` varies in `parameters`, untied and in the same units."""
    for name, split_config in split.items():
        matches = (config for pattern, config in parameters.items() if fnmatch.fnmatchcase(name, pattern))
        config = parameters.get(name) or next(matches, None)
        if config is None or config.tied or bool(config.scale) != bool(split_config.scale):
            return False
    return True


def build_family(name: str, family_config: FamilyConfig, source: str) -> Family:
    """Create the simulator of `family_config` and validate the parameters against it.

    Args:
        name: The family's name.
        family_config: A config without `base`.
        source: The prefix of error messages, usually the file's path.

    Returns:
        The family.

    Raises:
        InputError: If the simulator, a parameter, a split or a space is invalid.
    """
    with prefix_input_errors(source):
        backend, simulator_checksums = _load_backend(family_config)
        training_table = _expand_parameters(backend, family_config.parameters, "parameters")
        split_tables = {
            split_name: _expand_parameters(backend, table, f"splits.{split_name}")
            for split_name, table in family_config.splits.items()
        }
        parameter_space = ParameterSpace(tuple(training_table))
        splits = {split_name: tuple(table) for split_name, table in split_tables.items()}
        _validate_splits(parameter_space, splits)
        horizon = family_config.horizon or backend.horizon
        if horizon is None:
            raise InputError("The simulator has no time limit. Add horizon = <steps in an episode>.")
        unchecked_names = frozenset(
            parameter.name
            for table in (training_table, *split_tables.values())
            for parameter, config in table.items()
            if not config.check
        )
        family = Family(
            name,
            source,
            family_config,
            backend,
            parameter_space,
            splits,
            horizon,
            unchecked_names,
            simulator_checksums,
            per_log_names=frozenset(parameter.name for parameter, config in training_table.items() if config.per_log),
        )
        family.simulator_spaces  # noqa: B018  an unsupported space raises here, with `source` as the prefix
        family.loops  # noqa: B018  likewise
        validate_neutral_setting(family_config.neutral_action, family.spaces.actions)
    return family


def _load_backend(family_config: FamilyConfig) -> tuple[SimulatorBackend, dict[str, str]]:
    """Return the back end, and the checksums of the versions of the user's files that it was created from."""
    definition = family_config.get_backend_definition()
    directory = family_config.base_directory
    if family_config.folder:
        add_to_import_path(directory)
    kind = family_config.get_backend_kind()
    backend = IOPerturbationWrapper(definition.create_backend(directory), kind, family_config.period)
    checksums = compute_checksums(definition.list_data_files(directory))
    return backend, checksums | checksum_loaded_code(definition.list_code_references(), directory)


def _expand_parameters(
    backend: SimulatorBackend, table: Mapping[str, ParameterConfig], table_name: str
) -> dict[Parameter, ParameterConfig]:
    """Expand the wildcards of `table`. An exact name takes precedence over a wildcard that matches it."""
    entries: dict[str, tuple[Parameter, ParameterConfig]] = {}
    for key, config in table.items():
        with prefix_input_errors(f"{table_name}.{key}"):
            if config.tied and not is_pattern(key):
                raise InputError("tied = true joins the matches of a wildcard, and this name has none. Remove it.")
            is_relative = config.scale is not None
            names = backend.expand_wildcard(key, is_relative) if is_pattern(key) and not config.tied else [key]
            for name in names:
                if name != key and name in table:
                    continue
                if name in entries:
                    raise InputError(f"Two wildcards match {name}. Narrow one of them.")
                parameter = Parameter(name, *config.bounds, is_relative, config.log, config.whole)
                entries[name] = backend.validate_parameter(parameter), config
    if len(entries) > MAX_PARAMETER_COUNT:
        raise InputError(
            f"{table_name} has {len(entries):,} parameters, over the limit of {MAX_PARAMETER_COUNT:,}. Tie some."
        )
    return dict(entries.values())


def _validate_splits(parameter_space: ParameterSpace, splits: Mapping[str, tuple[Parameter, ...]]) -> None:
    """Reject the reserved split name, and a parameter that is declared with both `range` and `scale`."""
    if TEST_SPLIT in splits:
        raise InputError(f"splits.{TEST_SPLIT}: that name means new samples from the training ranges. Rename it.")
    is_relative = {parameter.name: parameter.relative for parameter in parameter_space.parameters}
    for split_name, parameters in splits.items():
        for parameter in parameters:
            if is_relative.setdefault(parameter.name, parameter.relative) != parameter.relative:
                key = "scale" if is_relative[parameter.name] else "range"
                raise InputError(f"splits.{split_name}.{parameter.name}: it is declared with {key}. Use {key} here.")
