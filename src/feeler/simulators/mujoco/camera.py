"""Renders MuJoCo simulations by ray casting, which needs no display or graphics library."""

import mujoco
import numpy as np
from mujoco.batch import Batch
from PIL import Image

_SKY_COLOR = np.array([0.93, 0.95, 0.97])
_FLOOR_BRIGHTNESS = 0.86
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1)
_LIGHT_DIRECTION = np.array([0.3, -0.5, 0.81])
_HALF_FOV_TANGENT = 0.27
"""The tangent of half the vertical field of view."""
_DISTANCE_IN_RADII = 4.0
"""The distance from the camera to its target, in radii of the scene."""
_VISIBLE_GROUPS = np.array([1, 1, 1, 0, 0, 0])


class Camera:
    """Views each simulation of `batch` along +y at one common zoom, and tracks those that leave the frame's center."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tracked_geoms = _select_tracked_geoms(batch.model)
        low, high = self._compute_bounds()
        self._targets = (low + high) / 2
        extent = (high - low).max(axis=0)
        self._radius = 0.68 * float(extent.max()) or 1.0
        is_planar = extent[1] < 0.3 * max(extent[0], extent[2])
        pitch = np.radians(8 if is_planar else 40)
        self._forward = np.array([0, np.cos(pitch), -np.sin(pitch)])
        self._up = np.array([0, np.sin(pitch), np.cos(pitch)])
        self._is_floor = batch.model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        self._colors = _get_geom_colors(batch.model)
        self._colors[self._is_floor] = _FLOOR_BRIGHTNESS

    def _compute_bounds(self) -> np.ndarray:
        """Return the low and the high corners of the tracked geoms, with shape (2, simulations, 3)."""
        bounds = np.zeros((2, self._batch.nsim, 3))
        if not self._tracked_geoms.any():
            return bounds
        for index in range(self._batch.nsim):
            model = self._batch.get_model(index)
            data = self._batch.get_data(index)
            mujoco.mj_kinematics(model, data)
            half_extents = np.einsum("gij,gj->gi", np.abs(data.geom_xmat.reshape(-1, 3, 3)), model.geom_aabb[:, 3:])
            corners = np.nan_to_num([data.geom_xpos - half_extents, data.geom_xpos + half_extents])
            corners = corners[:, self._tracked_geoms].reshape(-1, 3)
            bounds[:, index] = corners.min(axis=0), corners.max(axis=0)
        return bounds

    def render_frames(self, width: int, height: int) -> list[Image.Image]:
        """Return an image of `width` x `height` pixels for each simulation."""
        centers = self._compute_bounds().mean(axis=0)
        deadband = 0.35 * self._radius
        self._targets = self._targets.clip(centers - deadband, centers + deadband)
        x, y = np.meshgrid(np.linspace(-1, 1, width) * width / height, np.linspace(1, -1, height))
        offsets = x.reshape(-1, 1) * np.array([1, 0, 0]) + y.reshape(-1, 1) * self._up
        colors = self._cast_rays(self._forward + _HALF_FOV_TANGENT * offsets)
        frames = (255 * colors.clip(0, 1)).astype(np.uint8).reshape(-1, height, width, 3)
        return [Image.fromarray(frame) for frame in frames]

    def _cast_rays(self, directions: np.ndarray) -> np.ndarray:
        """Return the RGB color in each of `directions`, with shape (simulations, rays, 3)."""
        camera_distance = _DISTANCE_IN_RADII * self._radius
        origins = (self._targets - camera_distance * self._forward)[:, None]
        distances, geoms, normals = self._batch.ray(origins, directions, _VISIBLE_GROUPS, normal=True)
        brightness = 0.55 + 0.5 * np.abs(normals @ _LIGHT_DIRECTION)
        hit_points = origins[..., :2] + distances[..., None] * directions[:, :2]
        checkerboard = np.floor(hit_points / (0.5 * self._radius) + 0.3).sum(axis=2) % 2
        brightness -= 0.08 * self._is_floor[geoms] * checkerboard
        fog = np.where(geoms < 0, 1, (distances / camera_distance - 1.3).clip(0, 1.5) / 1.5)[..., None]
        return (1 - fog) * self._colors[geoms] * brightness[..., None] + fog * _SKY_COLOR


def _select_tracked_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask of the visible, finite geoms that can move, or of all visible, finite geoms if none can."""
    is_visible = (model.geom_rbound > 0) & (_VISIBLE_GROUPS[model.geom_group.clip(0, 5)] > 0)
    is_movable = (model.body_weldid[model.geom_bodyid] > 0) | (model.body_mocapid[model.geom_bodyid] >= 0)
    is_tracked = is_visible & is_movable
    return is_tracked if is_tracked.any() else is_visible


def _get_geom_colors(model: mujoco.MjModel) -> np.ndarray:
    uses_material = (model.geom_matid >= 0) & (model.geom_rgba == _DEFAULT_RGBA).all(axis=1)
    colors = model.geom_rgba[:, :3].copy()
    colors[uses_material] = model.mat_rgba[model.geom_matid[uses_material], :3]
    return colors
