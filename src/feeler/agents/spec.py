"""The specification of an agent: everything except its weights."""

from typing import Literal

from jaxtyping import Array, Bool, Float
from pydantic import Field

from feeler.agents.probe_limits import ProbeLimits
from feeler.core.field_types import Activation, LayerSizes
from feeler.core.loops import Loop
from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.schema import Schema
from feeler.core.spaces import ActionSpace, ObservationSpace


class ProbeSpec(Schema):
    """The probe that precedes the task.

    Attributes:
        length: The number of actions.
        reset: Whether the system is reset between the probe and the task.
        limits: Bounds on the probe's actions and on the observations during it.
    """

    length: int
    reset: bool
    limits: ProbeLimits = ProbeLimits()

    def is_breached(self, observation: Float[Array, "n observation"]) -> Bool[Array, " n"] | None:
        """Return which rows of a NumPy or JAX batch abort the probe, or None if observations have no limits."""
        return self.limits.is_breached(observation) if self.limits.observation_low else None


class TrackingSpec(Schema):
    """A policy in velocity form.

    Attributes:
        loops: The outputs and their set points.
        step_scale: The change of the action for an output of 1, as a fraction of half of its range.
        change_count: The number of recent changes of the observation that are fed back.
        move_penalty: The weight of the action's change in the training loss.
    """

    loops: tuple[Loop, ...]
    step_scale: float
    change_count: int
    move_penalty: float


class AgentSpec(Schema):
    """What all agents specify. Each controller type has a subclass, which adds its fields and a default `kind`.

    Shared code uses only the members of this class.

    Attributes:
        kind: Identifies the subclass in `agent.json`.
        observations: The observation space.
        actions: The action space.
        neutral_action: What "do nothing" means for the system.
        hidden: The layer widths of the policy.
        activation: The policy's activation function.
        period: Seconds between two actions, if the family states that.
        probe: The probe, if the agent has one.
        true_parameters: The space in which the true task is appended to each observation. It is empty except for an
            oracle or a teacher.
        history_length: The number of past transitions in the controller's state.
        encoder: The name of the user's encoder class. It is displayed, and never imported.
        tracking: Set if the policy outputs the change of the action.
        action_rate: The maximum change of each element of the task's action in one step, or nothing for no limit.
    """

    kind: str
    observations: ObservationSpace
    actions: ActionSpace
    neutral_action: NeutralAction
    hidden: LayerSizes
    activation: Activation
    period: float | None = None
    probe: ProbeSpec | None = None
    true_parameters: tuple[Parameter, ...] = ()
    history_length: int = Field(0, ge=0, le=1000)
    encoder: str | None = None
    tracking: TrackingSpec | None = None
    action_rate: tuple[float, ...] = ()

    @property
    def input_size(self) -> int:
        """The size of what `Controller.record_observation` takes."""
        return self.observations.size + len(ParameterSpace(self.true_parameters).varying_indices)

    @property
    def probe_step_count(self) -> int:
        """The maximum number of steps before the task's first episode starts."""
        return self.probe.length if self.probe and self.probe.reset else 0

    @property
    def estimated_parameters(self) -> tuple[Parameter, ...] | None:
        """The parameters that the agent estimates, with their training ranges; None if it gives no estimates."""
        return None

    @property
    def context_kind(self) -> Literal["embedding", "mixture_weights"]:
        """What `Controller.get_context` returns."""
        return "embedding"

    @property
    def actor_count(self) -> int:
        """The number of MLPs with layers `hidden` in the policy."""
        return 1

    @property
    def recurrent_size(self) -> int:
        """The number of recurrent units in the policy."""
        return 0

    def get_initial_action(self, observation: Float[Array, "n observation"]) -> Array:
        """Return the neutral action for a batch of first observations. It may have one row, which broadcasts."""
        return self.neutral_action.get_initial_action(self.actions, observation)
