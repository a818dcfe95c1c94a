"""The settings of `posec`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import (
    Indices,
    Int,
    Number,
    StepCount,
)
from feeler.core.settings import Settings
from feeler.training.config import PretrainConfig, ProbeConfig, RandomProbeConfig


class POSECProbeConfig(ProbeConfig, RandomProbeConfig):
    """The calibration actions."""


class BasePolicyConfig(ConfigGroup):
    """Stage 1: the base policies."""

    prefix: ClassVar[str] = "base"

    steps: StepCount | None = Field(None, description="Budget of all base policies together; by default 35% of `steps`")
    policies: Int = Field(8, ge=2, le=1024, description="Base policies, each with a task of its own (M1)")


class WeightSearchConfig(ConfigGroup):
    """Stage 2: the search for mixture weights."""

    prefix: ClassVar[str] = "weights"

    steps: StepCount | None = Field(None, description="Budget of the weight search; by default 15% of `steps`")
    tasks: Int = Field(40, ge=2, le=1024, description="Tasks whose weights are searched (M2)")
    episodes: Int | None = Field(
        None, ge=1, le=1024, description="Episodes that score weights on a task; by default what the budget allows"
    )


class RegressionConfig(ConfigGroup):
    """Stage 3: the regression of the weights."""

    prefix: ClassVar[str] = "regression"

    features: Indices = Field((), description="Indices of the observations that the regression uses; all by default")
    probes: Int = Field(2, ge=1, le=1024, description="Calibrations of each searched task that it is fitted to")
    ridge: Number = Field(0.01, ge=1e-8, le=1e6, description="L2 penalty on the coefficients of standardized features")


class CalibrationConfig(ConfigGroup):
    """Stage 4: the search for calibration actions."""

    prefix: ClassVar[str] = "calibration"

    steps: StepCount | None = Field(
        None, description="Budget of the regression and the calibration search; by default the rest of `steps`"
    )
    tasks: Int = Field(20, ge=1, le=1024, description="Tasks that score a calibration (M3)")
    episodes: Int | None = Field(
        None, ge=1, le=1024, description="Episodes on each of them; by default what the budget allows"
    )


class SearchConfig(ConfigGroup):
    """The black-box optimizer of both searches."""

    prefix: ClassVar[str] = "search"

    optimizer: Literal["cma", "sracos"] = Field(
        "sracos", alias="optimiser", description="`sracos` or `cma`, for both of POSEC's searches"
    )
    population_size: Int = Field(
        12, alias="generation", ge=4, le=1024, description="Candidates that are scored together"
    )
    evaluations: Int = Field(250, ge=8, le=10**6, description="Candidates that a search's episodes are sized for")


@dataclass(frozen=True)
class POSECConfig:
    """All of POSEC's own settings."""

    pretrain: PretrainConfig
    probe: POSECProbeConfig
    base: BasePolicyConfig
    weights: WeightSearchConfig
    regression: RegressionConfig
    calibration: CalibrationConfig
    search: SearchConfig

    @classmethod
    def from_settings(cls, settings: Settings) -> POSECConfig:
        """Read the groups from `settings`."""
        return cls(
            settings.get_group(PretrainConfig),
            settings.get_group(POSECProbeConfig),
            settings.get_group(BasePolicyConfig),
            settings.get_group(WeightSearchConfig),
            settings.get_group(RegressionConfig),
            settings.get_group(CalibrationConfig),
            settings.get_group(SearchConfig),
        )


CONFIG_GROUPS = (
    PretrainConfig,
    POSECProbeConfig,
    BasePolicyConfig,
    WeightSearchConfig,
    RegressionConfig,
    CalibrationConfig,
    SearchConfig,
)
