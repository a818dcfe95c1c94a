"""An agent as pure functions of a state. Training, evaluation, deployment and export all use the same ones."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from feeler.agents.gaps import Gap
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.core.spaces import ContinuousActionSpace
from feeler.networks.actor import Policy, PolicyState
from feeler.networks.distributions import Distribution
from feeler.utils.pytree import tree_where

COVERAGE = 0.9
"""The probability that the interval of an estimate holds the true value."""

type ControllerState = PyTree
"""A tree of float arrays with a leading batch axis. All zeros mean a new system."""
type EncoderFactory = Callable[[int, int, int, PRNGKeyArray], eqx.Module]
"""The user's `EncoderNetwork` class."""


class Estimates(NamedTuple):
    """Every parameter of the training space, in the user's units, with the bounds of its 90% interval."""

    value: Float[Array, "n parameters"]
    low: Float[Array, "n parameters"]
    high: Float[Array, "n parameters"]
    unfamiliar: Bool[Array, " n"]


class Controller(eqx.Module):
    """An agent's networks, with the functions that run them on a batch of systems.

    One step is `record_observation`, `get_distribution`, `decode_action` and `record_action`.

    Attributes:
        spec_type: The subclass of `AgentSpec` that describes this type of controller.
        spec: Everything except the weights.
        policy: Maps the features to an action distribution.
    """

    spec_type: ClassVar[type[AgentSpec]]
    spec: eqx.AbstractVar[AgentSpec]
    policy: eqx.AbstractVar[Policy]

    @classmethod
    @abc.abstractmethod
    def create(
        cls, spec: Any, rng: np.random.Generator, log_std: float = 0.0, encoder_factory: EncoderFactory | None = None
    ) -> Self:
        """Create an untrained controller.

        Args:
            spec: An instance of `spec_type`.
            rng: Initializes the weights.
            log_std: The initial log standard deviation of continuous actions.
            encoder_factory: The user's encoder class, if `spec.encoder` is set.
        """

    @property
    @abc.abstractmethod
    def feature_layout(self) -> FeatureLayout:
        """The parts of `get_features`. One is named `observation`, and starts with the flat observation."""

    @abc.abstractmethod
    def init_state(self, batch_size: int) -> ControllerState:
        """Return the state of `batch_size` new systems."""

    @abc.abstractmethod
    def record_observation(
        self, state: ControllerState, observation: Float[Array, "n observation"], episode_start: Bool[Array, " n"]
    ) -> ControllerState:
        """Return the state after `observation`, which is an episode's first where `episode_start` is set."""

    @abc.abstractmethod
    def record_action(self, state: ControllerState, action: Array) -> ControllerState:
        """Return the state after `action` was executed. It is in the system's units."""

    @abc.abstractmethod
    def get_features(self, state: ControllerState) -> Float[Array, "n features"]:
        """Return the input of `policy`."""

    def get_policy_state(self, state: ControllerState) -> PolicyState:
        """Return what `policy` takes besides the features."""
        return None

    def get_distribution(self, state: ControllerState) -> Distribution:
        """Return the distribution of the next action, in the networks' units."""
        return self.policy(self.get_features(state), self.get_policy_state(state))

    def decode_action(self, state: ControllerState, sample: Array, last_action: Array | None = None) -> Array:
        """Convert a sample of `get_distribution` to an action in the system's units.

        Args:
            state: The state that the sample was drawn in.
            sample: The sample.
            last_action: The action from which a change counts; by default the one in `state`.

        Returns:
            An action within the bounds and, during the probe, within its limits.
        """
        spec = self.spec
        limits = spec.probe.limits if spec.probe and spec.probe.limits.action_low else None
        if limits is None and spec.tracking is None and not spec.action_rate:
            return spec.actions.decode(sample)
        if last_action is None:
            last_action = self.get_last_action(state)
        if spec.tracking is None:
            action = spec.actions.decode(sample)
        else:
            action = spec.actions.decode(spec.actions.encode(last_action) + spec.tracking.step_scale * sample)
        if limits is not None:
            action = tree_where(self.is_probing(state), limits.limit_action(sample, last_action), action)
        if spec.action_rate:
            assert isinstance(spec.actions, ContinuousActionSpace)
            rate = np.array([spec.action_rate], np.float32)
            limited = spec.actions.clip(action.clip(last_action - rate, last_action + rate))
            # The probe's own bounds take precedence, as they do over its own rate.
            action = (
                limited if limits is None else tree_where(self.is_probing(state), limits.clip_action(limited), limited)
            )
        return action

    def get_last_action(self, state: ControllerState) -> Array:
        """Return the last action in the system's units, or the neutral one. It is needed for limits and tracking."""
        raise NotImplementedError

    def update_deployed_state(
        self, state: ControllerState, observation: Array, applied: Array, episode_start: Bool[Array, " n"], gap: Gap
    ) -> ControllerState:
        """Record the action `applied` and the `observation` that followed, as a deployed agent receives them.

        At an episode's start, `applied` belongs to no transition. Subclasses repair their state after a `gap`.
        """
        state = tree_where(episode_start, state, self.record_action(state, applied))
        return self.record_observation(state, observation, episode_start)

    def is_probing(self, state: ControllerState) -> Bool[Array, " n"]:
        """Return where the probe is in progress."""
        return jnp.zeros(_get_batch_size(state), bool)

    def wants_reset(self, state: ControllerState) -> Bool[Array, " n"]:
        """Return where the probe has taken its last action, and the system must be reset after it."""
        return jnp.zeros(_get_batch_size(state), bool)

    def get_context(self, state: ControllerState) -> Float[Array, "n context"]:
        """Return what has been inferred about the task, for the report. `spec.context_kind` says what it is."""
        return jnp.zeros((_get_batch_size(state), 0))

    def get_estimates(self, state: ControllerState) -> Estimates | None:
        """Return the estimates of `spec.estimated_parameters`, or None if the controller makes none."""
        return None


def create_zero_state(*shape: int) -> Array:
    """Return float32 zeros of `shape` for an initial state. They are a NumPy array, so nothing is compiled."""
    return np.zeros(shape, np.float32)  # type: ignore[return-value]


def _get_batch_size(state: ControllerState) -> int:
    return jax.tree.leaves(state)[0].shape[0]
