"""The settings of the built-in selectors. They are separate from the selectors, whose libraries import slowly."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Fraction, Int, Number, Rate, Scales, Weight
from feeler.core.schema import ObjectReference


class GridConfig(ConfigGroup):
    """The settings of `grid`."""

    prefix: ClassVar[str] = "grid"

    points: Int = Field(64, ge=2, le=65_536, description="Maximum number of tasks in the grid")


class GPConfig(ConfigGroup):
    """The Gaussian process of `gp-lcb` and `gp-progress`."""

    prefix: ClassVar[str] = "gp"
    code_fields: ClassVar[tuple[str, ...]] = ("kernel",)

    time_scale: Number | None = Field(
        None,
        ge=0.1,
        le=1e6,
        description="If set, observations decay over this many iterations instead of being dropped",
    )
    kernel: ObjectReference = Field("rbf", description="`rbf`, `matern32`, `matern52`, or your own as file.py:Name")
    length_scale: Number = Field(
        0.1, ge=1e-4, le=1e3, description="Length scale, as a fraction of the unit cube's diagonal"
    )
    length_scales: Scales = Field((), description="Or one for each parameter that varies, as a fraction of its range")
    fit: bool = Field(False, description="Fit a length scale to each parameter, starting from those")
    noise: Number = Field(0.1, ge=1e-3, le=1e3, description="Noise variance of the standardized returns")


class GPLCBConfig(GPConfig):
    """The settings that `gp-lcb` reads."""

    kappa: Weight = Field(2.0, description="Standard deviations between the mean and the lower bound")
    window: Int = Field(32, ge=2, le=1024, description="Number of recent observations that the GP keeps")


class ProgressConfig(ConfigGroup):
    """The settings of the selectors that follow learning progress."""

    prefix: ClassVar[str] = "progress"

    uniform: Fraction = Field(0.2, description="Fraction of uniform samples in `gp-progress` and `alp-gmm`")


class ADRConfig(ConfigGroup):
    """The settings of `adr`."""

    prefix: ClassVar[str] = "adr"

    high: Number | None = Field(
        None, description="Mean return at which a bound expands; by default from observed returns"
    )
    low: Number | None = Field(None, description="Mean return below which it shrinks; by default likewise")
    step: Rate = Field(0.05, description="How far it moves, as a fraction of the parameter's range")
    episodes: Int = Field(16, ge=1, le=100_000, description="Episodes on a bound for each update of it")


class DoraemonConfig(ConfigGroup):
    """The settings of `doraemon`."""

    prefix: ClassVar[str] = "doraemon"

    success: Number | None = Field(
        None, description="Return that counts as a success; by default from observed returns"
    )
    rate: Fraction = Field(0.5, description="Fraction of episodes that must succeed")
    max_kl: Rate = Field(0.05, description="KL divergence of one change of distribution, for each parameter")
