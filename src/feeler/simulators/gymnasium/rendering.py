"""Headless rendering of one Gymnasium environment."""

import os
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from PIL import Image, ImageOps

if TYPE_CHECKING:
    from feeler.simulators.mujoco.camera import Camera


class EnvRenderer:
    """Renders `env` with Feeler's ray caster if it has a MuJoCo model, or else with its `render` method."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env: Any = env.unwrapped
        self._camera: Camera | None = None

    def render_frame(self, width: int, height: int) -> Image.Image | None:
        """Return an image of at most `width` by `height` pixels, or None if the environment cannot be rendered."""
        env = self._env
        if type(getattr(env, "model", None)).__name__ == "MjModel" and hasattr(env, "data"):
            return self._render_model(width, height)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return None
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        env.render_mode = "rgb_array"
        try:
            pixels = np.asarray(env.render(), np.uint8)
            return ImageOps.contain(Image.fromarray(pixels), (width, height))
        except Exception:  # for example, pygame is missing, or the constructor needs `render_mode`
            return None

    def _render_model(self, width: int, height: int) -> Image.Image:
        from mujoco.batch import Batch

        from feeler.simulators.mujoco.camera import Camera

        if self._camera is None:
            self._batch = Batch(self._env.model, 1, nthread=1)
        for field in ("qpos", "mocap_pos", "mocap_quat"):
            self._batch.bind(field)[0] = getattr(self._env.data, field)
        self._camera = self._camera or Camera(self._batch)
        return self._camera.render_frames(width, height)[0]
