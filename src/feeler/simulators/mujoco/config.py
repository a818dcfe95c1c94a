"""The settings of the MuJoCo back end. This module does not import MuJoCo."""

from typing import ClassVar, Literal

from pydantic import Field

from feeler.core.config_group import ConfigGroup


class MujocoConfig(ConfigGroup):
    """Where a MuJoCo family runs during training."""

    prefix: ClassVar[str] = "mujoco"

    backend: Literal["cpu", "mjx"] = Field("cpu", description="`mjx` trains a MuJoCo family compiled, for a GPU")
