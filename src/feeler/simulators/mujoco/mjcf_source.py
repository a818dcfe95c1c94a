"""A compiled model with its MJCF specification, which defines how geoms contribute to body inertias."""

import math
import os
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from feeler.simulators.mujoco.geometry import SIZE_COUNTS
from feeler.utils.errors import InputError

_PACKAGE_SCHEME = "package://"


class Material(NamedTuple):
    """The mass properties of a geom. `density` applies if `mass` is None."""

    density: float
    mass: float | None


class MJCFSource:
    """Compiles `spec` to the attribute `model`.

    Raises:
        InputError: If MuJoCo cannot compile `spec`.
    """

    def __init__(self, spec: mujoco.MjSpec) -> None:
        self._spec = spec
        try:
            self.model = _compile_spec(spec)
        except ValueError as error:
            cause = _format_error(error)
            message = _explain_missing_package(spec, cause) or f"MuJoCo cannot compile the model: {cause}"
            raise InputError(message) from None

    @staticmethod
    def read_spec(path: Path) -> mujoco.MjSpec:
        """Parse the MJCF or URDF file at `path`, and resolve the URIs of its assets.

        Raises:
            InputError: If the file is missing or invalid.
        """
        if not path.is_file():
            raise InputError(f"There is no file {path}. Paths are relative to the family file.")
        try:
            spec = mujoco.MjSpec.from_file(str(path))
        except ValueError as error:
            raise InputError(f"MuJoCo cannot read {path}: {_format_error(error)}") from None
        for asset in _list_assets(spec):
            asset.file = resolve_uri(asset.file, path.absolute().parent)
        return spec

    def compile_model(self, reshaped_bodies: Iterable[int]) -> mujoco.MjModel:
        """Return the model without the `simple` optimization, which fixes the inertial frame, on `reshaped_bodies`."""
        simple_bodies = [body for body in reshaped_bodies if self.model.body_simple[body]]
        if not simple_bodies:
            return self.model
        spec = self._spec.copy()
        for body in simple_bodies:
            spec.bodies[body].simple = False
        return _compile_spec(spec)

    @cached_property
    def _mass_factor(self) -> float:
        """The factor that `settotalmass` applied. It is constant, so resizing one geom does not rescale the others."""
        if self._spec.compiler.settotalmass <= 0:
            return 1.0
        spec = self._spec.copy()
        spec.compiler.settotalmass = -1
        return self.model.body_mass.sum() / _compile_spec(spec).body_mass.sum()

    def has_geom_inertia(self, body: int) -> bool:
        """Test whether the inertia of `body` is computed from its geoms instead of an `<inertial>` element."""
        mode = self._spec.compiler.inertiafromgeom
        if mode == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO:
            return not self._spec.bodies[body].explicitinertial
        return mode == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE

    def get_material(self, geom_index: int) -> Material:
        """Return the mass properties of geom number `geom_index`, including the factor of `settotalmass`.

        Raises:
            InputError: If the geom has the inertia of a mesh or a shell.
        """
        geom = self._spec.geoms[geom_index]
        min_group, max_group = self._spec.compiler.inertiagrouprange
        has_explicit_mass = not math.isnan(geom.mass)
        is_massless = (geom.mass if has_explicit_mass else geom.density) == 0
        if is_massless or not min_group <= geom.group <= max_group:
            return Material(0.0, 0.0)
        if int(geom.type) not in SIZE_COUNTS or geom.typeinertia == mujoco.mjtGeomInertia.mjINERTIA_SHELL:
            raise InputError(
                f"The geom {geom.name or geom_index} would move or resize, but its mesh or shell inertia cannot be "
                "recomputed. Give its body an <inertial> element."
            )
        mass = geom.mass * self._mass_factor if has_explicit_mass else None
        return Material(geom.density * self._mass_factor, mass)


def explain_missing_actuators(model: mujoco.MjModel) -> str:
    """Build the error message for a model without actuators. Its advice also works for a URDF, which has none.

    Args:
        model: The compiled model.

    Returns:
        The message, with code that adds a motor to the first named hinge or slide joint.
    """
    message = "The model has no actuators, so there is nothing to control."
    is_scalar = np.isin(model.jnt_type, [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)])
    joints = [joint for joint in np.flatnonzero(is_scalar) if model.joint(joint).name]
    if not joints:
        return f"{message} Add an <actuator> element to its MJCF file, or call spec.add_actuator in edit(self, spec)."
    name = model.joint(joints[0]).name
    low, high = model.jnt_actfrcrange[joints[0]] if model.jnt_actfrclimited[joints[0]] else (-1, 1)
    return (
        f"{message} Import mujoco, and add a motor for each driven joint in the objective's edit(self, spec): "
        f"spec.add_actuator(target={name!r}, trntype=mujoco.mjtTrn.mjTRN_JOINT, ctrlrange=({low:g}, {high:g}))"
    )


def _list_assets(spec: mujoco.MjSpec) -> list[mujoco.MjsMesh | mujoco.MjsTexture | mujoco.MjsHField]:
    return [*spec.meshes, *spec.textures, *spec.hfields]


def resolve_uri(uri: str, model_directory: Path) -> str:
    """Return the local path of a `package://` or `file://` URI.

    An unresolved URI is returned unchanged, because the compiler discards a URDF's visual meshes without reading them.
    """
    if not uri.startswith(_PACKAGE_SCHEME):
        return uri.removeprefix("file://")
    package, _, relative_path = uri.removeprefix(_PACKAGE_SCHEME).partition("/")
    ancestors = [model_directory, *model_directory.resolve().parents]
    search_path = [*ancestors, *_split_path_variable("ROS_PACKAGE_PATH")]
    search_path += [prefix / "share" for prefix in _split_path_variable("AMENT_PREFIX_PATH")]
    roots = [root for directory in search_path for root in (directory, directory / package) if root.name == package]
    roots += ancestors[:3]  # the package's directory may have been renamed
    return next((str(root / relative_path) for root in roots if (root / relative_path).is_file()), uri)


def _split_path_variable(name: str) -> list[Path]:
    return [Path(entry).absolute() for entry in os.environ.get(name, "").split(os.pathsep) if entry]


def _explain_missing_package(spec: mujoco.MjSpec, cause: str) -> str | None:
    for asset in _list_assets(spec):
        package_path = asset.file.removeprefix(_PACKAGE_SCHEME)
        if asset.file.startswith(_PACKAGE_SCHEME) and package_path in cause:
            return (
                f"Cannot find {asset.file}. Add the directory that contains {package_path} to ROS_PACKAGE_PATH, "
                f"or copy the file to {Path(spec.modelfiledir, package_path)}."
            )
    return None


def _compile_spec(spec: mujoco.MjSpec) -> mujoco.MjModel:
    with warnings.catch_warnings():  # Gymnasium's HalfCheetah sets this deprecated attribute
        warnings.filterwarnings("ignore", "compiler attribute 'settotalmass'")
        return spec.compile()


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())
