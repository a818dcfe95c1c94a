"""Converts tasks to the arrays of a MuJoCo model."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.actuators import ACTUATOR_PROPERTIES, find_coefficients
from feeler.simulators.mujoco.geometry import (
    MassMoments,
    compute_rotation_matrix,
    compute_shape_moments,
    rotate_quaternion,
)
from feeler.simulators.mujoco.links import Link, find_link
from feeler.simulators.mujoco.mjcf_source import Material, MJCFSource
from feeler.simulators.mujoco.parameter_index import ParameterIndex, ParameterTarget, get_model_field
from feeler.utils.errors import InputError

_SCALED_FIELDS = {
    "mass": ("body_mass", "body_inertia"),
    "gain": ("actuator_gainprm", "actuator_biasprm"),
    "size": ("geom_size",),
}
"""The properties that scale all of an element's values in these fields by one factor."""
_PROPERTIES_WITHOUT_CONSTANTS = (
    *("friction", "damping", "frictionloss", "stiffness", "gain", *ACTUATOR_PROPERTIES),
    *("gravity", "wind", "viscosity", "density"),
)
"""The properties that `mj_setConst` does not read."""


class _Assignment(NamedTuple):
    """A column of the tasks, and one target that it sets."""

    column: int
    target: ParameterTarget
    relative: bool
    nominal: float


class _BatchedFields(dict[str, np.ndarray]):
    """The modified model fields, with one row per task. The first access copies a field from the nominal `model`."""

    def __init__(self, model: mujoco.MjModel, task_count: int) -> None:
        self.model = model
        self.task_count = task_count

    def __missing__(self, field: str) -> np.ndarray:
        self[field] = get_model_field(self.model, field)[None].repeat(self.task_count, axis=0)
        return self[field]


class ModelFields:
    """A function from tasks to the model fields that they modify.

    Sizes and lengths apply first, and update the inertias. Then `mass` and `com` apply to the result.
    Gravity compensation keeps its nominal force, because a robot does not know its true weight.

    Args:
        parameter_index: The parameters of the nominal model.
        source: The model's MJCF. Only sizes and lengths need it.
        parameters: The columns of a task.

    Attributes:
        derives_constants: Whether `mj_setConst` must run after the fields are written.
        reshaped_bodies: The bodies whose inertial frame may move.

    Raises:
        InputError: If two parameters set the same value, or a size or a length cannot update an inertia.
    """

    def __init__(
        self, parameter_index: ParameterIndex, source: MJCFSource | None, parameters: Sequence[Parameter]
    ) -> None:
        parameter_index.require_distinct(parameters)
        self.parameters = parameters
        self._model = parameter_index.model
        self._assignments = [
            _Assignment(column, target, parameter.relative, parameter_index.get_target_value(target))
            for column, parameter in enumerate(parameters)
            for target in parameter_index.find_targets(parameter.name, parameter.relative).values()
            if target.property != "push"
        ]
        targets = [assignment.target for assignment in self._assignments]
        self._links = {
            target.id: find_link(self._model, target.id) for target in targets if target.property == "length"
        }
        self._locations = {
            target: parameter_index.locate_value(target)
            for target in targets
            if target.property not in ("length", *ACTUATOR_PROPERTIES)
        }
        self.derives_constants = not all(
            target.property.startswith(_PROPERTIES_WITHOUT_CONSTANTS) for target in targets
        )
        self.reshaped_bodies = {target.id for target in targets if target.property.startswith("com")}
        self._explicit_moments: dict[int, MassMoments] = {}
        """The moments of the resized bodies that have an `<inertial>` element."""
        self._fixed_moments: dict[int, MassMoments] = {}
        """The moments of the other resized bodies, without their geoms in `_materials`."""
        self._materials: dict[int, Material] = {}

        geoms = {target.id for target in targets if target.property.startswith("size")}
        for link in self._links.values():
            geoms.update(segment.geom for segment in link.segments)
            geoms.update(link.distal_elements["geom_pos"])
        if geoms or self._links:
            if source is None:
                raise InputError("Sizes and lengths need the model's MJCF file, and this environment names none.")
            self._decompose_inertias(source, sorted(geoms))

    def _decompose_inertias(self, source: MJCFSource, modified_geoms: list[int]) -> None:
        model = self._model
        resized_bodies = (*model.geom_bodyid[modified_geoms], *self._links)
        bodies = {int(body) for body in resized_bodies if body and model.body_mass[body] > 0}
        self.reshaped_bodies |= bodies
        for body in bodies:
            if not source.has_geom_inertia(body):
                self._explicit_moments[body] = MassMoments.from_body(model, body)
        for geom in modified_geoms:
            body = int(model.geom_bodyid[geom])
            if body in bodies and body not in self._explicit_moments:
                self._materials[geom] = source.get_material(geom)
                body_moments = self._fixed_moments.get(body) or MassMoments.from_body(model, body)
                geom_moments = self._compute_geom_moments(geom, _BatchedFields(model, 1))
                self._fixed_moments[body] = body_moments.add_part(geom_moments, sign=-1)

    def __call__(self, tasks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the model fields that `tasks` modify, by name, with one row per task."""
        fields = _BatchedFields(self._model, len(tasks))
        self._apply_geometry(fields, tasks)
        for assignment in self._assignments:
            if not assignment.target.property.startswith(("size", "length")):
                self._assign_values(fields, assignment, tasks[:, assignment.column])
        if self._model.body_gravcomp.any():
            _keep_nominal_compensation(fields)
        return fields

    def _apply_geometry(self, fields: _BatchedFields, tasks: np.ndarray) -> None:
        """Apply the sizes and the lengths, and update the inertias of their bodies."""
        moments = dict(self._fixed_moments)
        # `size` scales every dimension, so it precedes the assignments to single dimensions.
        for assignment in sorted(self._assignments, key=lambda assignment: assignment.target.property != "size"):
            target = assignment.target
            values = tasks[:, assignment.column]
            if target.property.startswith("size"):
                self._assign_values(fields, assignment, values)
            elif target.property == "length":
                link = self._links[target.id]
                lengths = values * (assignment.nominal if assignment.relative else 1)
                _set_link_length(fields, link, lengths)
                if target.id in self._explicit_moments:
                    nominal = self._explicit_moments[target.id]
                    moments[target.id] = nominal.scale_along_axis(link.root, link.axis, lengths / link.length)
        for geom in self._materials:
            body = int(self._model.geom_bodyid[geom])
            moments[body] = moments[body].add_part(self._compute_geom_moments(geom, fields))
        for body, body_moments in moments.items():
            for field, values in body_moments.compute_body_fields().items():
                fields[field][:, body] = values

    def _assign_values(self, fields: _BatchedFields, assignment: _Assignment, values: np.ndarray) -> None:
        target = assignment.target
        if target.property in ACTUATOR_PROPERTIES:
            values = values * (assignment.nominal if assignment.relative else 1)
            for field, element, factor in find_coefficients(self._model, target.id, target.property):
                fields[field][:, target.id, element] = factor * values
            return
        field, subscripts = self._locations[target]
        index = (slice(None), *subscripts)
        if target.property in _SCALED_FIELDS:
            current = assignment.nominal if target.property == "gain" else fields[field][index]
            factors = values if assignment.relative else values / current
            for scaled_field in _SCALED_FIELDS[target.property]:
                rows = fields[scaled_field][:, target.id]
                rows *= factors[:, None] if rows.ndim == 2 else factors
            return
        if field.startswith("dof_"):
            values = values[:, None]
        if assignment.relative:
            fields[field][index] *= values
        else:
            fields[field][index] = -values if target.property == "gravity" else values

    def _compute_geom_moments(self, geom: int, fields: _BatchedFields) -> MassMoments:
        model = self._model
        material = self._materials[geom]
        center = fields.get("geom_pos", model.geom_pos[None])[:, geom]
        if material.mass == 0:
            return MassMoments.from_central_moments(np.zeros(fields.task_count), center, np.zeros((1, 3, 3)))
        volume, variances = compute_shape_moments(int(model.geom_type[geom]), fields["geom_size"][:, geom])
        mass = volume * material.density if material.mass is None else np.full(fields.task_count, material.mass)
        quaternions = fields.get("geom_quat", model.geom_quat[None])[:, geom]
        axes = np.stack([compute_rotation_matrix(quaternion) for quaternion in quaternions])
        return MassMoments.from_central_moments(mass, center, (axes * variances[:, None]) @ axes.mT)


def _set_link_length(fields: _BatchedFields, link: Link, lengths: np.ndarray) -> None:
    extension = (lengths - link.length)[:, None] * link.axis
    for segment in link.segments:
        start_fraction, end_fraction = link.project_points(segment.endpoints).clip(0, 1)
        half_vectors = segment.half_length * segment.direction + extension * (end_fraction - start_fraction) / 2
        half_lengths = np.linalg.norm(half_vectors, axis=1)
        fields["geom_size"][:, segment.geom, segment.size_index] = half_lengths
        fields["geom_pos"][:, segment.geom] += extension * (start_fraction + end_fraction) / 2
        if np.linalg.norm(np.cross(segment.direction, link.axis)) > 1e-9:
            nominal = fields.model.geom_quat[segment.geom]
            directions = half_vectors / half_lengths[:, None]
            fields["geom_quat"][:, segment.geom] = rotate_quaternion(nominal, segment.direction, directions)
    for field, elements in link.distal_elements.items():
        if elements:
            fields[field][:, elements] += extension[:, None]


def _keep_nominal_compensation(fields: _BatchedFields) -> None:
    """MuJoCo's force is `body_gravcomp` times the true weight, so scale it by nominal weight / true weight."""
    model = fields.model
    if "body_mass" in fields:
        bodies = np.flatnonzero(model.body_gravcomp * model.body_mass)
        fields["body_gravcomp"][:, bodies] *= model.body_mass[bodies] / fields["body_mass"][:, bodies]
    if "opt.gravity" in fields:
        gravity = fields["opt.gravity"][:, 2:]
        ratio = np.divide(model.opt.gravity[2], gravity, out=np.ones_like(gravity), where=gravity != 0)
        fields["body_gravcomp"] *= ratio
