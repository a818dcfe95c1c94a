"""The schema of a family file."""

import math
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pydantic

from feeler.core.schema import Schema
from feeler.simulators.definition import BackendDefinition
from feeler.simulators.registry import load_definitions
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError

StrictFloat = Annotated[float, pydantic.Field(strict=True)]
StrictBool = Annotated[bool, pydantic.Field(strict=True)]
HOLD = "hold"
NeutralActionSetting = float | Literal["hold"] | tuple[float | Literal["hold"], ...]


def _normalize_neutral_action(value: object) -> object:
    """Flatten nested lists and arrays. Validating here gives one error message for the whole union."""
    if value is None:
        return None
    entries = np.array(value, object)
    for entry in entries.flat:
        if not _is_finite_number(entry) and not (isinstance(entry, str) and entry == HOLD):
            raise ValueError(f'expected "{HOLD}", a finite number, or a list with one of those for each action')
    return tuple(entries.flat) if entries.ndim else entries.item()


def _normalize_track_table(table: object) -> object:
    """Flatten the nested tables that TOML makes of an unquoted `observation.0`, and check the set points."""
    if not isinstance(table, dict):
        return table
    flat_table = flatten_dict(table)
    for name, target in flat_table.items():
        if not isinstance(target, str) and not _is_finite_number(target):
            raise ValueError(f"the set point of {name} is {target!r}; give an observation element's name, or a number")
    return flat_table


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _join_dotted_names(table: Any) -> Any:
    """Flatten the nested tables that TOML makes of an unquoted dotted name, as in `body.torso.mass = ...`."""
    if not isinstance(table, dict):
        return table
    flat_table: dict[str, object] = {}
    for name, value in table.items():
        entries = {name: value}
        if isinstance(value, dict) and value and all(isinstance(child, dict) for child in value.values()):
            entries = {f"{name}.{suffix}": child for suffix, child in _join_dotted_names(value).items()}
        if duplicates := flat_table.keys() & entries.keys():
            raise ValueError(f"{min(duplicates)} is declared twice")
        flat_table |= entries
    return flat_table


class ParameterConfig(Schema):
    """The declaration of one parameter, or of the parameters that a wildcard matches.

    Attributes:
        range: The bounds of the value.
        scale: The bounds of a factor on the nominal value. Exactly one of `range` and `scale` is set.
        log: Whether to sample log-uniformly.
        whole: Whether the values are integers.
        tied: Whether all matches of the wildcard share one value.
        check: Whether `feeler check` requires the parameter to have an effect.
        per_log: Whether `feeler fit` estimates a separate value for each log.
    """

    range: tuple[StrictFloat, StrictFloat] | None = None
    scale: tuple[StrictFloat, StrictFloat] | None = None
    log: StrictBool = False
    whole: StrictBool = False
    tied: StrictBool = False
    check: StrictBool = True
    per_log: Annotated[StrictBool, pydantic.Field(exclude_if=lambda value: not value)] = False  # keeps checksums valid

    @property
    def bounds(self) -> tuple[float, float]:
        """Whichever of `range` and `scale` is set."""
        bounds = self.range or self.scale
        assert bounds is not None
        return bounds

    @pydantic.model_validator(mode="before")
    @classmethod
    def _validate_type(cls, value: object) -> object:
        if not isinstance(value, dict | ParameterConfig):
            raise ValueError("write { range = [low, high] } for values, or { scale = [low, high] } for factors")
        return value

    @pydantic.model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if (self.range is None) == (self.scale is None):
            raise ValueError("give either range = [low, high] or scale = [low, high]")
        low, high = self.bounds
        if low > high:
            raise ValueError(f"the bounds are reversed; write [{high:g}, {low:g}]")
        if self.log and low <= 0:
            raise ValueError("log = true needs a lower bound above 0")
        if self.whole and (self.scale or low % 1 or high % 1):
            raise ValueError("whole = true needs a range whose bounds are whole numbers")
        return self


ParameterTable = Annotated[dict[str, ParameterConfig], pydantic.BeforeValidator(_join_dotted_names)]


def _create_simulator_schema() -> type[Schema]:
    """Create a schema with `base`, the key that selects each kind of simulator, and the other keys of all kinds."""
    definitions = load_definitions()
    fields = {kind: definition.model_fields[kind] for kind, definition in definitions.items()}
    for definition in definitions.values():
        fields |= definition.model_fields
    annotated: dict[str, Any] = {name: (field.annotation, field) for name, field in fields.items()}
    return pydantic.create_model("SimulatorKeys", __base__=Schema, base=(str | None, None), **annotated)


if TYPE_CHECKING:
    SimulatorKeys = Schema
else:
    SimulatorKeys = _create_simulator_schema()


class FamilyConfig(SimulatorKeys):
    """A family file: these keys, and those of every registered `BackendDefinition`, in one flat table."""

    base: str | None = None
    folder: str | None = None
    """The directory that relative paths start from. It defaults to the family file's directory."""
    description: str = ""
    horizon: Annotated[int, pydantic.Field(strict=True, ge=1, le=100_000)] | None = None
    period: Annotated[StrictFloat, pydantic.Field(gt=0)] | None = None
    neutral_action: Annotated[
        NeutralActionSetting | None,
        pydantic.BeforeValidator(_normalize_neutral_action),
        pydantic.Field(exclude_if=lambda value: value is None),  # keeps the stored scores of earlier studies valid
    ] = None
    track: Annotated[
        dict[str, str | float],
        pydantic.BeforeValidator(_normalize_track_table),
        pydantic.Field(exclude_if=lambda value: not value),  # likewise
    ] = {}
    parameters: ParameterTable = {}
    splits: dict[str, ParameterTable] = {}
    settings: dict[str, Any] = {}

    @property
    def base_directory(self) -> Path:
        """The directory that relative paths start from."""
        return Path(self.folder or "")

    def get_backend_kind(self) -> str:
        """Return the key that selects the simulator. Raises `InputError` unless exactly one such key is set."""
        definitions = load_definitions()
        kinds = [kind for kind in definitions if getattr(self, kind) is not None]
        if len(kinds) == 1:
            return kinds[0]
        examples = ['base = "hopper"', *filter(None, (definition.example for definition in definitions.values()))]
        raise InputError(f"Name one simulator: {', '.join(examples[:-1])}, or {examples[-1]}.")

    def get_backend_definition(self) -> BackendDefinition:
        """Return the keys of the selected kind of simulator.

        Raises:
            InputError: If no kind or several are selected, or a key of another kind is set.
        """
        kind = self.get_backend_kind()
        definition = load_definitions()[kind]
        for key in sorted(SimulatorKeys.model_fields.keys() - definition.model_fields.keys() - {"base"}):
            if getattr(self, key) != SimulatorKeys.model_fields[key].default:
                raise InputError(f"{key} does not apply to a {kind} simulator. Remove it.")
        return definition.model_construct(**{key: getattr(self, key) for key in definition.model_fields})

    def map_paths(self, function: Callable[[str], str]) -> Self:
        """Return a copy with `function` applied to `folder` and to each path in the simulator's keys."""
        changes = self.get_backend_definition().map_paths(function)
        if self.folder:
            changes["folder"] = function(self.folder)
        return self.model_copy(update=changes)
