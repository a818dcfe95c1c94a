"""The settings of `correlation`."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup


class CorrelationConfig(ConfigGroup):
    prefix: ClassVar[str] = "correlation"

    decay: float = Field(0.9, ge=0, le=1, description="Decay of the correlation at each step")
