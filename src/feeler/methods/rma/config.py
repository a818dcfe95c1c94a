"""The settings of `rma` and `osi`."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Int, LayerSizes, Rate, StepCount


class StudentConfig(ConfigGroup):
    """The student and its training phase."""

    prefix: ClassVar[str] = "student"

    steps: StepCount | None = Field(None, description="Budget of `rma`'s or `osi`'s regressor; by default the rest")
    window: Int = Field(8, ge=1, le=200, description="Transitions in the regressor's input, plus the longest delay")
    hidden: LayerSizes = Field((64, 64), description="Layer widths of the regressor")
    minibatch: Int = Field(256, ge=2, description="Samples in one of its gradient steps")
    learning_rate: Rate = Field(3e-3, description="Adam's initial step size for the regressor")
