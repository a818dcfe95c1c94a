"""The settings that several methods share."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Int, Limits, Number, StepCount, Weight
from feeler.core.schema import ObjectReference
from feeler.selectors.base import SelectorReference


class RunConfig(ConfigGroup):
    """The settings of a whole run."""

    steps: StepCount = Field(10_000_000, description="Budget of the whole run, all phases together")
    seed: Int = Field(0, ge=0, lt=2**63, description="Seed of every random number in the run")
    checkpoint_seconds: Number = Field(60, ge=0, le=86_400, description="Maximum time between two checkpoints")


class TaskSelectionConfig(ConfigGroup):
    """The tasks and episodes that a policy trains on."""

    prefix: ClassVar[str] = "policy"
    code_fields: ClassVar[tuple[str, ...]] = ("selector",)

    selector: SelectorReference = Field("uniform", description="Selects the task policy's tasks")
    horizon: Int | None = Field(
        None, ge=1, description="Truncate training episodes at this many steps, to weight their starts more"
    )
    task_budget: Int | None = Field(
        None, ge=1, description="Train on one task at a time, for this many iterations without revisiting it"
    )


class PolicyConfig(TaskSelectionConfig):
    """The phase that trains the task policy."""

    steps: StepCount | None = Field(
        None, description="Budget of the task policy; by default the rest, or 90% in `rma` and `osi`"
    )
    episodes: Int = Field(1, ge=1, le=1000, description="Episodes in a trial")


class ActuatorConfig(ConfigGroup):
    """How the task policy may move its actuators."""

    prefix: ClassVar[str] = "policy"

    action_rate: Limits = Field((), description="Maximum change of the action in one step: one number, or one for each")
    move_penalty: Weight = Field(0.1, description="With `[track]`, the weight of actuator travel against the reward")


class PretrainConfig(ConfigGroup):
    """The phase that trains a first policy without adaptation."""

    prefix: ClassVar[str] = "pretrain"

    steps: StepCount | None = Field(
        None, description="Budget of the first, blind policy; by default 3% of `steps`, or 35% in POSEC"
    )


class ProbeConfig(ConfigGroup):
    """The probe's length and limits."""

    prefix: ClassVar[str] = "probe"

    length: Int = Field(10, ge=1, le=200, description="Actions in a probe")
    reset: bool = Field(True, description="Reset the system between the probe and the task")
    action_low: Limits = Field((), description="Minimum action of the probe: one number, or one for each actuator")
    action_high: Limits = Field((), description="Maximum action of the probe, in the same form")
    action_rate: Limits = Field((), description="Maximum change of the probe's action in one step")
    observation_low: Limits = Field(
        (), description="An observation below this aborts the probe: one number, or one per element"
    )
    observation_high: Limits = Field((), description="An observation above this aborts the probe")


class ProbeRewardConfig(ConfigGroup):
    """The reward of a probe that is trained by reinforcement learning."""

    prefix: ClassVar[str] = "probe"

    task_weight: Weight = Field(0.1, description="Weight of the task's reward beside the information gain")


class RandomProbeConfig(ConfigGroup):
    """The ablation of a learned probe."""

    prefix: ClassVar[str] = "probe"

    random: bool = Field(False, description="Probe with random actions, to measure what learning adds")


class CustomEncoderConfig(ConfigGroup):
    """The user's encoder network."""

    prefix: ClassVar[str] = "encoder"
    code_fields: ClassVar[tuple[str, ...]] = ("network",)

    network: ObjectReference | None = Field(
        None, description="Your own network for the method's encoder, as file.py:Class"
    )


class EmbeddingConfig(ConfigGroup):
    """The output of an encoder."""

    prefix: ClassVar[str] = "encoder"

    size: Int = Field(8, ge=1, le=256, description="Length of the embedding")
