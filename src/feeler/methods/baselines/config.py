"""The settings of the baselines."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Int


class HistoryConfig(ConfigGroup):
    """The settings of `history`."""

    prefix: ClassVar[str] = "history"

    window: Int = Field(4, ge=1, le=200, description="Transitions that `history` sees; more if a delay needs it")


class LSTMConfig(ConfigGroup):
    """The settings of `lstm`."""

    prefix: ClassVar[str] = "lstm"

    size: Int = Field(64, ge=1, le=1024, description="Units of the recurrent layer")
