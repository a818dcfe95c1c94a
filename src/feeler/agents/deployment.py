"""One step of a deployed agent. `Agent`, the exporters and log replay all use these functions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import Controller, ControllerState
from feeler.agents.gaps import Gap
from feeler.core.spaces import DiscreteActionSpace
from feeler.utils.pytree import tree_where

MAX_PROBE_LENGTHS = 3
"""An interrupted probe continues until it has taken this many times its length, so that it always ends."""
MAX_DISCARDED_TRANSITIONS = 4
"""After a gap, evidence is discarded until this many of the newest transitions (or all stored ones) are measured."""


class DeployedState(NamedTuple):
    """The controller's state and the bookkeeping around it. All zeros mean a new system.

    Attributes:
        controller_state: The controller's own state.
        observation: The last valid observation.
        last_action: The last action, in the system's units; a discrete one as its index.
        has_action: 1 once `last_action` is known.
        in_episode: 1 once the current episode has had a valid observation.
        missed_steps: Consecutive steps without a valid observation.
        imputed_steps: Valid steps that remain until transitions count as evidence again.
        probe_steps: Valid steps taken during the probe, over all its restarts.
        reset_pending: 1 if the first observation of an episode aborted the probe, until the next episode.
    """

    controller_state: ControllerState
    observation: Float[Array, "n observation"]
    last_action: Float[Array, "n ..."]
    has_action: Float[Array, " n"]
    in_episode: Float[Array, " n"]
    missed_steps: Float[Array, " n"]
    imputed_steps: Float[Array, " n"]
    probe_steps: Float[Array, " n"]
    reset_pending: Float[Array, " n"]


class InferenceOutput(NamedTuple):
    """The result of `run_inference_step`."""

    action: Array
    state: DeployedState
    probing: Bool[Array, " n"]
    wants_reset: Bool[Array, " n"]


def init_deployed_state(controller: Controller, batch_size: int) -> DeployedState:
    """Return the state of `batch_size` new systems."""
    spec = controller.spec
    observation = np.zeros((batch_size, spec.input_size), np.float32)
    last_action = np.zeros(spec.actions.get_zero_action(batch_size).shape, np.float32)
    counters = [np.zeros(batch_size, np.float32) for _ in DeployedState._fields[3:]]
    return DeployedState(controller.init_state(batch_size), observation, last_action, *counters)  # type: ignore[arg-type]


def update_deployed_state(
    controller: Controller,
    state: DeployedState,
    observation: Float[Array, "n observation"],
    applied: Array,
    episode_start: Bool[Array, " n"],
    missing: Bool[Array, " n"],
    has_applied: Bool[Array, " n"] | None = None,
) -> DeployedState:
    """Record the last action and the observation that followed it.

    Args:
        controller: The agent's controller.
        state: The state after the previous step.
        observation: Flat observations. Rows where `missing` is set are ignored.
        applied: The last action as it was executed.
        episode_start: Whether the system was reset before this observation.
        missing: Whether this step has no valid observation.
        has_applied: Where `applied` is valid; by default everywhere except at an episode's start. Elsewhere the
            agent's own last action is used, or the neutral action at an episode's start.

    Returns:
        The next state.
    """
    spec = controller.spec
    starts = episode_start | (state.in_episode == 0)
    observation = tree_where(missing, state.observation, observation)
    has_applied = ~episode_start if has_applied is None else has_applied
    last_action = tree_where(has_applied, applied, _infer_last_action(controller, state, observation, starts, missing))

    missed_steps = jnp.where(starts, 0, state.missed_steps)
    imputed_steps = jnp.where(starts, 0, jnp.maximum(state.imputed_steps - 1, 0))
    imputed_steps = jnp.where(missing, min(spec.history_length, MAX_DISCARDED_TRANSITIONS) + 1, imputed_steps)
    was_probing = controller.is_probing(state.controller_state)
    probe_length = spec.probe.length if spec.probe else 0
    continues_probe = was_probing & (state.probe_steps < MAX_PROBE_LENGTHS * probe_length)
    gap = Gap(missing, missed_steps, imputed_steps > 0, continues_probe)
    updated = controller.update_deployed_state(state.controller_state, observation, last_action, starts, gap)

    awaits_start = starts & missing
    reset_pending = jnp.where(starts, 0, state.reset_pending)
    if spec.probe and spec.probe_step_count and (breached := spec.probe.is_breached(observation)) is not None:
        reset_pending = jnp.where(starts & ~missing & continues_probe & breached, 1, reset_pending)
    return DeployedState(
        controller_state=tree_where(awaits_start, state.controller_state, updated),
        observation=observation,
        last_action=last_action.astype(np.float32),
        has_action=jnp.ones_like(state.has_action),
        in_episode=(~awaits_start).astype(np.float32),
        missed_steps=jnp.where(missing, missed_steps + 1, 0),
        imputed_steps=imputed_steps,
        probe_steps=state.probe_steps + (was_probing & ~missing).astype(np.float32),
        reset_pending=reset_pending,
    )


def run_inference_step(
    controller: Controller,
    state: DeployedState,
    observation: Float[Array, "n observation"],
    applied: Array,
    episode_start: Bool[Array, " n"],
    missing: Bool[Array, " n"],
    has_applied: Bool[Array, " n"] | None = None,
) -> InferenceOutput:
    """Update the state as `update_deployed_state` does, with the same arguments, and compute the next action.

    Returns:
        The action, the next state and the probe's flags. The action is the neutral one where the observation is
        missing or a reset is requested.
    """
    spec = controller.spec
    state = update_deployed_state(controller, state, observation, applied, episode_start, missing, has_applied)
    controller_state = state.controller_state
    last_action = _get_last_action(controller, state)
    wants_reset = (controller.wants_reset(controller_state) | (state.reset_pending > 0)) & ~missing
    action = controller.decode_action(
        controller_state, controller.get_distribution(controller_state).mode(), last_action
    )
    neutral_action = spec.neutral_action.get_action(spec.actions, last_action)
    action = tree_where(wants_reset | missing, neutral_action, action)
    state = state._replace(last_action=tree_where(missing, last_action, action).astype(np.float32))
    return InferenceOutput(action, state, controller.is_probing(controller_state), wants_reset)


def _get_last_action(controller: Controller, state: DeployedState) -> Array:
    is_discrete = isinstance(controller.spec.actions, DiscreteActionSpace)
    return state.last_action.astype(np.int32) if is_discrete else state.last_action


def _infer_last_action(
    controller: Controller, state: DeployedState, observation: Array, starts: Array, missing: Array
) -> Array:
    space = controller.spec.actions
    neutral = controller.spec.neutral_action
    stored = tree_where(state.has_action > 0, _get_last_action(controller, state), neutral.get_values(space, 1))
    return tree_where(starts & ~missing, neutral.get_initial_action(space, observation), stored)
