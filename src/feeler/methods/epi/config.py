"""The settings of `epi` and `al-epi`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Fraction, Indices, Int, LayerSizes, Rate, StepCount, Weight
from feeler.core.settings import Settings
from feeler.selectors.base import SelectorReference
from feeler.training.config import (
    CustomEncoderConfig,
    EmbeddingConfig,
    PretrainConfig,
    ProbeConfig,
    ProbeRewardConfig,
    RandomProbeConfig,
)


class BehaviorPolicyConfig(PretrainConfig):
    """The pretrained policy that collects the predictors' data."""

    random_actions: Fraction = Field(0.2, description="Fraction of its actions that are replaced by random ones")


class EPIProbeConfig(ProbeConfig, ProbeRewardConfig, RandomProbeConfig):
    """The probe and its training phase."""

    code_fields: ClassVar[tuple[str, ...]] = ("selector",)

    steps: StepCount | None = Field(None, description="Budget of probe training; by default 3% of `steps`")
    selector: SelectorReference = Field("gp-lcb", description="Chooses the probe's tasks")
    hidden: LayerSizes = Field((32, 32), description="Layer widths of the probe policy")
    learning_rate: Rate = Field(1e-3, description="Adam's initial step size for the probe policy")
    tasks: Int = Field(1, ge=1, le=1024, description="Tasks in one iteration")
    trials: Int = Field(64, ge=2, le=1024, description="Probes of each task in one iteration")
    transitions: Literal["online", "vine"] = Field("online", description="How the predictors' data is collected")


class EPIEncoderConfig(CustomEncoderConfig, EmbeddingConfig):
    """The encoder of the probe's trajectory."""

    hidden: LayerSizes = Field((32, 32), description="Layer widths of the encoder")
    separation: Weight = Field(3.0, description="Weight of the separation loss")
    bins: Int = Field(16, ge=1, le=1000, description="Bins per parameter, for the separation loss")


class PredictorConfig(ConfigGroup):
    """The two forward models and their data."""

    prefix: ClassVar[str] = "predictor"

    hidden: LayerSizes = Field((128, 128, 128, 128), description="Layer widths of both predictors")
    transitions: Int = Field(512, ge=5, le=16_384, description="Transitions kept per task; a fifth is held out")
    targets: Indices = Field((), description="Observation elements whose change is predicted, by index; all by default")
    rates: bool = Field(False, description="Give the predictors the last change too, where velocities are not observed")
    buffer: Int = Field(256, ge=1, le=4096, description="Tasks kept for replay")
    updates: Int = Field(3000, ge=1, le=10**8, description="Total gradient steps on the encoder and predictors")
    learning_rate: Rate = Field(4e-3, description="Adam's initial step size for the encoder and predictors")


@dataclass(frozen=True)
class EPIConfig:
    """All of EPI's own settings."""

    pretrain: BehaviorPolicyConfig
    probe: EPIProbeConfig
    encoder: EPIEncoderConfig
    predictor: PredictorConfig

    @classmethod
    def from_settings(cls, settings: Settings) -> EPIConfig:
        """Read the groups from `settings`."""
        return cls(
            settings.get_group(BehaviorPolicyConfig),
            settings.get_group(EPIProbeConfig),
            settings.get_group(EPIEncoderConfig),
            settings.get_group(PredictorConfig),
        )

    @property
    def uses_vine(self) -> bool:
        """Whether the predictors' transitions are replayed from snapshots, instead of collected online."""
        return self.probe.transitions == "vine"

    @property
    def buffer_row_count(self) -> int:
        """The capacity of the task buffer. It holds at least one iteration's tasks."""
        return max(self.predictor.buffer, self.probe.tasks)


CONFIG_GROUPS = (BehaviorPolicyConfig, EPIProbeConfig, EPIEncoderConfig, PredictorConfig)
