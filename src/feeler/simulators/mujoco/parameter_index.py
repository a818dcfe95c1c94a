"""The parameters of a MuJoCo model: name resolution, nominal values and validation."""

import fnmatch
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter, is_pattern
from feeler.simulators.mujoco.actuators import (
    ACTUATOR_PROPERTIES,
    MISSING_PROPERTY_REASONS,
    find_coefficients,
    get_property_value,
)
from feeler.simulators.mujoco.contacts import can_collide, explain_unused_friction
from feeler.simulators.mujoco.geometry import SIZE_COUNTS
from feeler.simulators.mujoco.links import UndefinedLengthError, find_link
from feeler.utils.errors import InputError, UnknownNameError

_AXES = ("x", "y", "z")
_COUNT_ATTRIBUTES = {"body": "nbody", "geom": "ngeom", "joint": "njnt", "actuator": "nactuator", "tendon": "ntendon"}
"""The `MjModel` attribute with the number of elements, by element kind."""
_DOF_FIELDS = {"damping": "dof_damping", "armature": "dof_armature", "frictionloss": "dof_frictionloss"}
_PROPERTIES = {
    "body": ["mass", "length", *(f"com.{axis}" for axis in _AXES), "push"],
    "geom": ["friction", "size", "size.0", "size.1", "size.2"],
    "joint": [*_DOF_FIELDS, "stiffness"],
    "actuator": ["gain", *ACTUATOR_PROPERTIES],
    "tendon": ["stiffness", "damping"],
}
_COMPONENTS = {"com": _AXES, "size": ("0", "1", "2")}
_GAIN = mujoco.mjtGain
_SCALABLE_GAINS = (_GAIN.mjGAIN_FIXED, _GAIN.mjGAIN_AFFINE, _GAIN.mjGAIN_SO3, _GAIN.mjGAIN_PID)
_POSITIVE_PROPERTIES = ("mass", "length", "size", "kp", "forcerange", "timeconst")
_SIGNED_PROPERTIES = ("com.", "wind.", "gravity.", "gain")


class ValueLocation(NamedTuple):
    """A model field, and the NumPy index of a value in it."""

    field: str
    subscripts: tuple[int | np.ndarray, ...] = ()


_GLOBAL_LOCATIONS = {
    "gravity": ValueLocation("opt.gravity", (2,)),
    "viscosity": ValueLocation("opt.viscosity"),
    "density": ValueLocation("opt.density"),
    **{
        f"{name}.{axis}": ValueLocation(f"opt.{name}", (index,))
        for name in ("gravity", "wind")
        for index, axis in enumerate(_AXES)
    },
}


class ParameterTarget(NamedTuple):
    """One property of one model element. A tied parameter sets several."""

    kind: str
    """`body`, `geom`, `joint`, `actuator` or `tendon`. It is empty for a global property."""
    id: int
    property: str


def get_model_field(model: mujoco.MjModel, field: str) -> np.ndarray:
    """Return the array `field` of `model`. A name that starts with `opt.` is a field of `model.opt`."""
    owner = model.opt if field.startswith("opt.") else model
    return np.asarray(getattr(owner, field.removeprefix("opt.")))


class ParameterIndex:
    """Resolves parameter names such as `body.torso.mass` against `model`, which holds the nominal values."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model

    @staticmethod
    def is_parameter_name(name: str) -> bool:
        """Test whether `name` has the form of a MuJoCo parameter."""
        return name in _GLOBAL_LOCATIONS or name.partition(".")[0] in (*_COUNT_ATTRIBUTES, "wind", "gravity")

    def get_label(self, kind: str, index: int) -> str:
        """Return the name of element `index` of `kind`, else its joint's name for an actuator, else `index`."""
        model = self.model
        name = getattr(model, kind)(index).name
        if not name and kind == "actuator" and _drives_joint(model, index):
            joint = model.actuator_trnid[index, 0]
            if (model.actuator_trnid[:, 0] == joint).sum() == 1:
                name = model.joint(joint).name
        return name or str(index)

    @cached_property
    def _element_ids(self) -> dict[str, dict[str, int]]:
        """The index of each element except the world body, by kind and label."""
        ids = {
            kind: {self.get_label(kind, index): index for index in range(getattr(self.model, attribute))}
            for kind, attribute in _COUNT_ATTRIBUTES.items()
        }
        ids["body"] = {label: index for label, index in ids["body"].items() if index > 0}
        return ids

    def find_targets(self, name: str, relative: bool) -> dict[str, ParameterTarget]:
        """Resolve a parameter name. A pattern skips the matches that cannot vary or that have no effect.

        Args:
            name: A full name or a pattern.
            relative: Whether the parameter is a factor on the nominal value.

        Returns:
            At least one target, by full name.

        Raises:
            InputError: If `name` is unknown, or all of its matches are skipped.
        """
        kind, _, path = name.partition(".")
        if kind not in _COUNT_ATTRIBUTES:
            return _find_global_targets(name)
        stem, _, suffix = path.rpartition(".")
        components = fnmatch.filter(_COMPONENTS.get(stem.rpartition(".")[2], ()), suffix) if is_pattern(suffix) else []
        targets: dict[str, ParameterTarget] = {}
        for expanded_path in [f"{stem}.{component}" for component in components] or [path]:
            targets |= self._match_elements(kind, expanded_path, relative, always_filter=bool(components))
        if not targets:
            raise InputError(f"{name} matches nothing that can vary. Name a single {kind} to get the reason.")
        return targets

    def _match_elements(self, kind: str, path: str, relative: bool, always_filter: bool) -> dict[str, ParameterTarget]:
        ids = self._element_ids[kind]
        property_name = self._parse_property(kind, path)
        pattern = path.removesuffix(f".{property_name}")
        labels = [pattern] if pattern in ids else fnmatch.filter(ids, pattern)
        if not labels:
            raise UnknownNameError(kind, pattern, ids)
        targets = {
            f"{kind}.{label}.{property_name}": ParameterTarget(kind, ids[label], property_name) for label in labels
        }
        if pattern in ids and not always_filter:
            return targets
        return {name: target for name, target in targets.items() if self._is_wildcard_candidate(target, relative)}

    def _parse_property(self, kind: str, path: str) -> str:
        for property_name in _PROPERTIES[kind]:
            if path.endswith(f".{property_name}"):
                return property_name
        labels = (label for label in self._element_ids[kind] if path == label or path.startswith(f"{label}."))
        label = next(labels, path.partition(".")[0])
        choices = [f"{kind}.{label}.{property_name}" for property_name in _PROPERTIES[kind]]
        raise UnknownNameError(f"{kind} parameter", f"{kind}.{path}", choices)

    def _is_wildcard_candidate(self, target: ParameterTarget, relative: bool) -> bool:
        if target.kind == "joint" and self.model.jnt_type[target.id] == int(mujoco.mjtJoint.mjJNT_FREE):
            return False  # damping on a free joint is drag against the world frame
        return not self._explain_invalid_target(target, relative) and not self.explain_inert_target(target)

    def locate_value(self, target: ParameterTarget) -> ValueLocation:
        """Return where the model stores the value of `target`, which is not a length, a push or a servo's."""
        kind, index, property_name = target
        if not kind:
            return _GLOBAL_LOCATIONS[property_name]
        if kind == "tendon":
            return ValueLocation(f"tendon_{property_name}", (index,))
        if property_name in _DOF_FIELDS:
            return ValueLocation(_DOF_FIELDS[property_name], (np.flatnonzero(self.model.dof_jntid == index),))
        if property_name.startswith("com."):
            return ValueLocation("body_ipos", (index, _AXES.index(property_name[-1])))
        if property_name.startswith("size"):
            return ValueLocation("geom_size", (index, _parse_size_index(property_name)))
        if property_name == "gain" and self.model.actuator_gaintype[index] == _GAIN.mjGAIN_PID:
            return ValueLocation("actuator_biasprm", (index, 1))  # this is -kp; gainprm stores ki
        return {
            "mass": ValueLocation("body_mass", (index,)),
            "stiffness": ValueLocation("jnt_stiffness", (index,)),
            "friction": ValueLocation("geom_friction", (index, 0)),
            "gain": ValueLocation("actuator_gainprm", (index, 0)),
        }[property_name]

    def get_target_value(self, target: ParameterTarget) -> float:
        """Return the nominal value of `target`. It is 0 for a length that cannot vary."""
        if target.property == "length":
            return 0.0 if self._explain_invalid_length(target.id) else find_link(self.model, target.id).length
        if target.property == "push":
            return 0.0
        if target.property in ACTUATOR_PROPERTIES:
            return get_property_value(self.model, target.id, target.property)
        field, subscripts = self.locate_value(target)
        value = float(get_model_field(self.model, field)[subscripts].flat[0])
        is_negated = target.property == "gravity" or field == "actuator_biasprm"  # `gravity` is positive downward
        return -value + 0.0 if is_negated else value

    def get_nominal_value(self, name: str) -> float | None:
        """Return the nominal value of the parameter `name`, or None if its targets have different values."""
        values = {self.get_target_value(target) for target in self.find_targets(name, False).values()}
        return values.pop() if len(values) == 1 else None

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        """Return `parameter` after checking it.

        Raises:
            InputError: If one of its targets is unknown or cannot vary, or its range is not physical.
        """
        for name, target in self.find_targets(parameter.name, parameter.relative).items():
            if reason := self._explain_invalid_target(target, parameter.relative):
                raise InputError(f"{name} {reason}")
            if parameter.low <= 0 and target.property.startswith(_POSITIVE_PROPERTIES):
                raise InputError(f"{name} cannot be {parameter.low:g}. Keep it above 0.")
            if parameter.low < 0 and not target.property.startswith(_SIGNED_PROPERTIES):
                raise InputError(f"{name} cannot be {parameter.low:g}. Keep it 0 or more.")
            if target.property.startswith("gravity"):
                self._require_compensable_gravity(name, target, parameter)
        return parameter

    def _require_compensable_gravity(self, name: str, target: ParameterTarget, parameter: Parameter) -> None:
        """`body_gravcomp` is a factor on gravity, so it gives the nominal force only for nonzero vertical gravity."""
        model = self.model
        nominal = 1.0 if parameter.relative else self.get_target_value(target)
        if not (model.body_gravcomp.any() and model.opt.gravity.any()) or parameter.low == parameter.high == nominal:
            return
        if name in ("gravity.x", "gravity.y") or model.opt.gravity[:2].any() or parameter.low <= 0 <= parameter.high:
            body = self.get_label("body", int(np.flatnonzero(model.body_gravcomp)[0]))
            raise InputError(
                f"{name} cannot be {parameter.low:g} to {parameter.high:g}: the gravcomp of body {body} would follow "
                "the true gravity, which a robot does not know. Keep gravity vertical and nonzero, or remove gravcomp."
            )

    def require_distinct(self, parameters: Sequence[Parameter]) -> None:
        """Raise `InputError` if two of `parameters` set the same value of the model."""
        owners: dict[ParameterTarget, str] = {}
        for parameter in parameters:
            for name, target in self.find_targets(parameter.name, parameter.relative).items():
                for modified in self._list_modified_targets(target):
                    owner = owners.setdefault(modified, parameter.name)
                    if owner != parameter.name:
                        raise InputError(f"{owner} and {parameter.name} both set {name}. Remove one of them.")

    def _list_modified_targets(self, target: ParameterTarget) -> list[ParameterTarget]:
        if target.property == "gravity.z":
            return [target._replace(property="gravity")]
        if target.property == "gain":
            return [target, target._replace(property="kp"), target._replace(property="kv")]
        if target.property != "length":
            return [target]
        segments = find_link(self.model, target.id).segments
        return [target, *(ParameterTarget("geom", segment.geom, f"size.{segment.size_index}") for segment in segments)]

    def _explain_invalid_target(self, target: ParameterTarget, relative: bool) -> str | None:
        """Return why `target` cannot be a parameter, as a phrase that follows its name, or None if it can."""
        model = self.model
        _, index, property_name = target
        if property_name.startswith("size") and (reason := _explain_invalid_size(model, index, property_name)):
            return reason
        if property_name == "length" and (reason := self._explain_invalid_length(index)):
            return reason
        if property_name == "mass" and model.body_mass[index] == 0:
            return "cannot vary: the body has no mass. Give it one in the model."
        if property_name.startswith("com.") and model.body_gravcomp[index] and model.opt.gravity.any():
            return (
                f"cannot vary: gravcomp = {model.body_gravcomp[index]:g} acts at the true center of mass, which a "
                "robot does not know. Remove gravcomp from the body, or vary the mass of an offset child body."
            )
        if property_name == "gain":
            has_scalable_type = int(model.actuator_gaintype[index]) in _SCALABLE_GAINS
            if not (has_scalable_type and self.get_target_value(target)):
                return "cannot vary: only nonzero fixed, affine, <pid> and <orientation> gains scale. Use action.gain."
        if property_name in ACTUATOR_PROPERTIES and not find_coefficients(model, index, property_name):
            return f"cannot vary: {MISSING_PROPERTY_REASONS[property_name]}"
        if relative and self.get_target_value(target) == 0:
            return "is nominally 0, so a factor has no effect. Use range instead of scale."
        return None

    def _explain_invalid_length(self, body: int) -> str | None:
        try:
            find_link(self.model, body)
        except UndefinedLengthError as error:
            return f"cannot vary: {error}"
        if body in _list_anchored_bodies(self.model):
            return "cannot vary: a connect or weld is anchored in the body's frame. Anchor it at sites, which move."
        return None

    def explain_inert_target(self, target: ParameterTarget) -> str | None:
        """Return why the model's structure prevents `target` from affecting the motion, or None if it does not."""
        model = self.model
        kind, index, property_name = target
        if property_name == "friction":
            return explain_unused_friction(model, index)
        if kind == "geom" and model.body_weldid[model.geom_bodyid[index]] == 0 and not can_collide(model, index):
            return "The geom collides with nothing."
        if kind == "body" and property_name != "length" and not model.body_dofnum[model.body_weldid[index]]:
            return "The body is fixed to the world."
        return None


def _find_global_targets(name: str) -> dict[str, ParameterTarget]:
    if matches := fnmatch.filter(_GLOBAL_LOCATIONS, name):
        return {match: ParameterTarget("", 0, match) for match in matches}
    patterns = [f"{kind}.*.{property_name}" for kind, names in _PROPERTIES.items() for property_name in names]
    raise UnknownNameError("parameter", name, [*_GLOBAL_LOCATIONS, *patterns])


def _parse_size_index(property_name: str) -> int:
    return int(property_name.partition(".")[2] or 0)


def _explain_invalid_size(model: mujoco.MjModel, geom: int, property_name: str) -> str | None:
    geom_type = int(model.geom_type[geom])
    shape = mujoco.mjtGeom(geom_type).name.removeprefix("mjGEOM_").lower()
    if geom_type not in SIZE_COUNTS:
        return f"cannot vary: the geom is a {shape}. Only spheres, capsules, cylinders, ellipsoids and boxes resize."
    if _parse_size_index(property_name) >= SIZE_COUNTS[geom_type]:
        return f"does not exist: the maximum size index of a {shape} is {SIZE_COUNTS[geom_type] - 1}."
    return None


def _drives_joint(model: mujoco.MjModel, actuator: int) -> bool:
    transmission = model.actuator_trntype[actuator]
    drives_ball_joint = transmission == mujoco.mjtTrn.mjTRN_SO3 and model.actuator_trnid[actuator, 1] < 0
    return bool(drives_ball_joint or transmission == mujoco.mjtTrn.mjTRN_JOINT)


def _list_anchored_bodies(model: mujoco.MjModel) -> list[int]:
    """Return the bodies in whose frame a connect or weld constraint is anchored."""
    is_anchored = np.isin(model.eq_type, [int(mujoco.mjtEq.mjEQ_CONNECT), int(mujoco.mjtEq.mjEQ_WELD)])
    is_anchored &= model.eq_objtype == mujoco.mjtObj.mjOBJ_BODY
    return [*model.eq_obj1id[is_anchored], *model.eq_obj2id[is_anchored]]
