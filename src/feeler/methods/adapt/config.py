"""The settings of `adapt`."""

from typing import ClassVar

from pydantic import Field

from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Fraction, Int, LayerSizes, Rate, StepCount


class EstimatorConfig(ConfigGroup):
    """The policy's estimator, and the identifier."""

    prefix: ClassVar[str] = "belief"

    steps: StepCount | None = Field(
        None, description="Part of the policy's budget that trains the identifier; by default 10%, up to 600,000"
    )
    window: Int = Field(2, ge=1, le=200, description="Transitions in each step's evidence, plus the longest delay")
    history: Int | None = Field(
        None, ge=0, le=200, description="Past changes of the observation that the policy sees; by default up to 3"
    )
    actions: Int | None = Field(
        None, ge=1, le=200, description="Past actions that the policy sees, plus the longest delay; by default up to 9"
    )
    size: Int | None = Field(
        None, ge=1, le=1024, description="Size of the filter state; by default twice the parameter count, 12 to 256"
    )
    hidden: LayerSizes = Field((48, 48), description="Layer widths of the estimator's and the identifier's networks")
    updates: Int = Field(8, ge=1, le=1000, description="Gradient steps of the estimator after each rollout")
    minibatch: Int = Field(512, ge=1, le=2**20, description="Samples in one gradient step, as sequences of 32")
    learning_rate: Rate = Field(1e-2, description="Adam's initial step size for the estimator")
    state_swap_probability: Fraction = Field(
        0.25, alias="swaps", description="Fraction of sequences that start as if the system had just changed"
    )


HIGH_STEP_COST_DEFAULTS = {
    "belief.hidden": (64, 64),
    "belief.minibatch": 1024,
    "belief.updates": 16,
    "belief.learning_rate": 3e-3,
}
GPU_MINIMUMS = {"belief.updates": 16, "belief.minibatch": 1024}
