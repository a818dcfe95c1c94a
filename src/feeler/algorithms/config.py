"""The settings that all algorithms share."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Activation, Fraction, Int, LayerSizes, Number, Rate, Weight


class LearnerConfig(ConfigGroup):
    """Batch sizes, networks and the optimizer."""

    prefix: ClassVar[str] = "learner"

    algorithm: str = Field("ppo", description="The reinforcement learning algorithm: `ppo` or `trpo`")
    envs: Int = Field(256, ge=1, le=65_536, description="Number of parallel environments")
    rollout_steps: Int = Field(64, ge=1, le=16_384, description="Steps of each environment between updates")
    minibatch: Int = Field(1024, ge=2, description="Samples in one gradient step")
    epochs: Int = Field(4, ge=1, le=1000, description="Passes over each rollout")
    hidden: LayerSizes = Field((64, 64), description="Layer widths of the policy and the critic")
    activation: Activation = Field("relu", description="`relu`, `tanh` or `silu`")
    learning_rate: Rate = Field(2e-3, description="Adam's initial step size; it anneals linearly to 0")
    discount: Fraction = Field(0.99, description="Discount per step")
    last_discount: Fraction | None = Field(None, description="If set, the discount moves linearly to this over a phase")
    gae_lambda: Fraction = Field(0.95, description="Lambda of the advantage estimate")
    entropy: Weight = Field(0.01, description="Weight of the entropy bonus")
    max_grad_norm: Number = Field(0.5, gt=0, description="Limit on each network's gradient norm")
    initial_log_std: Number = Field(
        -0.5,
        alias="log_spread",
        ge=-10,
        le=2,
        description="Initial log standard deviation of actions scaled to [-1, 1]",
    )
    max_std: Number | None = Field(
        None,
        alias="max_spread",
        ge=1e-4,
        le=10,
        description="Cap on the exploration noise's standard deviation, in the same units",
    )


class KLTargetConfig(ConfigGroup):
    """The size of an update, for TRPO and for fine-tuning."""

    prefix: ClassVar[str] = "learner"

    max_kl: Rate = Field(
        0.01, description="Mean KL divergence of an update: TRPO's limit, and PPO's target on a trained policy"
    )
