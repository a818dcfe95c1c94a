"""Batched inertia of resized shapes. Compiling a model for each task would be too slow."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

SPHERE = int(mujoco.mjtGeom.mjGEOM_SPHERE)
CAPSULE = int(mujoco.mjtGeom.mjGEOM_CAPSULE)
CYLINDER = int(mujoco.mjtGeom.mjGEOM_CYLINDER)
ELLIPSOID = int(mujoco.mjtGeom.mjGEOM_ELLIPSOID)
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
SIZE_COUNTS = {SPHERE: 1, CAPSULE: 2, CYLINDER: 2, ELLIPSOID: 3, BOX: 3}
"""The number of used `geom_size` elements, for each geom type that can be resized."""


def compute_rotation_matrix(quaternion: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 matrix of the unit `quaternion`."""
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)


def rotate_quaternion(quaternion: np.ndarray, start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Apply to `quaternion` the shortest rotation from `start` to each row of `ends`.

    Args:
        quaternion: The initial orientation.
        start: A unit vector.
        ends: Unit vectors, with shape (count, 3). None may be opposite to `start`.

    Returns:
        Unit quaternions, with shape (count, 4).
    """
    quaternions = np.column_stack([1 + ends @ start, np.cross(start, ends)])
    for row in quaternions:
        mujoco.mju_mulQuat(row, row.copy(), quaternion)
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)


def compute_shape_moments(geom_type: int, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integrate over a batch of shapes.

    Args:
        geom_type: A key of `SIZE_COUNTS`.
        sizes: Rows of `geom_size`, with shape (count, 3).

    Returns:
        The volumes, and the means of x^2, y^2 and z^2 over each shape.
    """
    if geom_type == BOX:
        return 8 * sizes.prod(axis=1), sizes**2 / 3
    if geom_type in (SPHERE, ELLIPSOID):
        radii = sizes[:, [0, 0, 0]] if geom_type == SPHERE else sizes
        return 4 / 3 * math.pi * radii.prod(axis=1), radii**2 / 5
    radius = sizes[:, 0]
    half_length = sizes[:, 1]
    cylinder_volume = 2 * math.pi * radius**2 * half_length
    cap_volume = 4 / 3 * math.pi * radius**3 * (geom_type == CAPSULE)
    volume = cylinder_volume + cap_volume
    radial_moment = (cylinder_volume / 4 + cap_volume / 5) * radius**2
    cap_moment = cap_volume * (radius**2 / 5 + 0.75 * half_length * radius + half_length**2)
    axial_moment = cylinder_volume * half_length**2 / 3 + cap_moment
    return volume, np.stack([radial_moment, radial_moment, axial_moment], axis=1) / volume[:, None]


class MassMoments(NamedTuple):
    """The integrals of 1, x and x x' over a batch of mass distributions, in the body frame. They are additive."""

    mass: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray

    @classmethod
    def from_central_moments(cls, mass: np.ndarray, center: np.ndarray, covariance: np.ndarray) -> MassMoments:
        """Return the moments of `mass` with the mean position `center` and the position covariance `covariance`."""
        second_moment = mass[:, None, None] * (covariance + center[:, :, None] * center[:, None])
        return cls(mass, mass[:, None] * center, second_moment)

    @classmethod
    def from_body(cls, model: mujoco.MjModel, body: int) -> MassMoments:
        """Return the moments of `body` in `model`, as a batch of one."""
        mass = model.body_mass[body]
        inertia = model.body_inertia[body]
        axes = compute_rotation_matrix(model.body_iquat[body])
        covariance = axes * (inertia.sum() / 2 - inertia) @ axes.T / mass
        return cls.from_central_moments(np.array([mass]), model.body_ipos[body][None], covariance[None])

    def add_part(self, part: MassMoments, sign: int = 1) -> MassMoments:
        """Return the moments with `part` added, or removed if `sign` is -1."""
        return MassMoments(*(moment + sign * part_moment for moment, part_moment in zip(self, part, strict=True)))

    def compute_central_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the center of mass and the position covariance."""
        center = self.first_moment / self.mass[:, None]
        return center, self.second_moment / self.mass[:, None, None] - center[:, :, None] * center[:, None]

    def scale_along_axis(self, root: np.ndarray, axis: np.ndarray, factor: np.ndarray) -> MassMoments:
        """Return the moments after scaling by `factor` along `axis` about `root`, at constant density."""
        center, covariance = self.compute_central_moments()
        scaling = np.eye(3) + (factor - 1)[:, None, None] * np.outer(axis, axis)
        center = root + (scaling @ (center - root)[:, :, None])[:, :, 0]
        return MassMoments.from_central_moments(self.mass * factor, center, scaling @ covariance @ scaling)

    def compute_body_fields(self) -> dict[str, np.ndarray]:
        """Return the inertial `MjModel` fields of a body with these moments."""
        center, covariance = self.compute_central_moments()
        variances, axes = np.linalg.eigh(covariance)
        axes[:, :, 2] *= np.linalg.det(axes)[:, None]  # turns a reflection into a rotation
        quaternions = np.empty((len(axes), 4))
        for quaternion, matrix in zip(quaternions, axes, strict=True):
            mujoco.mju_mat2Quat(quaternion, matrix.ravel())
        inertia = self.mass[:, None] * (variances.sum(axis=1, keepdims=True) - variances)
        return {"body_mass": self.mass, "body_ipos": center, "body_iquat": quaternions, "body_inertia": inertia}
