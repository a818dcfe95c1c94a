"""The inference step that every exporter traces."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import Controller
from feeler.agents.deployment import run_inference_step
from feeler.agents.flat_state import flatten_state, get_flat_state_size, unflatten_state
from feeler.agents.spec import AgentSpec
from feeler.core.spaces import MAX_ABS_OBSERVATION, DiscreteActionSpace, ObservationSpace

type InferenceStep = Callable[[Array, Array, Array, Array], tuple[Array, ...]]


class InputSpec(NamedTuple):
    """An input of the inference step."""

    shape: tuple[int, ...]
    """Without the leading batch axis."""
    dtype: type[np.generic]


def get_input_specs(controller: Controller) -> dict[str, InputSpec]:
    """Return the inputs of the inference step of `controller` by name, in argument order."""
    spec = controller.spec
    is_discrete = isinstance(spec.actions, DiscreteActionSpace)
    return {
        "observation": InputSpec((sum(field.raw_size for field in spec.observations.fields),), np.float32),
        "applied": InputSpec((), np.int32) if is_discrete else InputSpec((spec.actions.size,), np.float32),
        "memory": InputSpec((get_flat_state_size(controller),), np.float32),
        "episode_start": InputSpec((), np.bool_),
    }


def get_output_names(spec: AgentSpec) -> list[str]:
    """Return the names of the outputs of the inference step of an agent with `spec`, in order."""
    names = ["action", "next_memory", "wants_reset", "probing", "fault"]
    if spec.estimated_parameters is not None:
        names += ["estimate", "estimate_low", "estimate_high", "unfamiliar"]
    return names


def create_inference_step(controller: Controller) -> InferenceStep:
    """Create the batched equivalent of `Agent.act`.

    An exported graph cannot raise. On an input that `Agent.act` rejects, the step sets `fault`, returns the neutral
    action and records a gap.

    Args:
        controller: The agent.

    Returns:
        A pure function from the inputs of `get_input_specs` to the outputs of `get_output_names`.
    """
    spec = controller.spec
    actions = spec.actions
    action_offset = actions.first if isinstance(actions, DiscreteActionSpace) else 0

    def run_step(raw_observation: Array, applied: Array, flat_state: Array, episode_start: Array) -> tuple[Array, ...]:
        observation = _encode_one_hot(spec.observations, raw_observation)
        state = unflatten_state(controller, flat_state)
        if isinstance(actions, DiscreteActionSpace):
            applied -= action_offset
            is_valid = (applied >= 0) & (applied < actions.count)
            is_placeholder = episode_start
        else:
            is_valid = actions.is_executable(applied)
            # A new system's `applied` is zeros if none is known. After a reset it predates that reset.
            is_zero = (applied == 0).all(axis=1)
            is_placeholder = episode_start & (is_zero | (state.has_action > 0))
        fault = ~(_is_finite(observation) & (is_valid | is_placeholder))
        has_applied = is_valid & ~is_placeholder
        output = run_inference_step(controller, state, observation, applied, episode_start, fault, has_applied)
        action = output.action + action_offset if action_offset else output.action
        estimates = controller.get_estimates(output.state.controller_state) or ()
        return action, flatten_state(output.state), output.wants_reset, output.probing, fault, *estimates

    return run_step


def _is_finite(observation: Array) -> Array:
    return jnp.abs(observation).sum(axis=1) < MAX_ABS_OBSERVATION


def _encode_one_hot(space: ObservationSpace, raw_observation: Array) -> Array:
    """One-hot encode the discrete fields. A value that is not a category becomes NaN, which sets `fault`."""
    if not any(field.categories for field in space.fields):
        return raw_observation
    parts = []
    start = 0
    for field in space.fields:
        part = raw_observation[:, start : start + field.raw_size]
        start += field.raw_size
        if field.categories:
            one_hot = (part == field.first + np.arange(field.categories, dtype=np.float32)[None]).astype(float)
            part = one_hot / one_hot.sum(axis=1, keepdims=True)
        parts.append(part)
    return jnp.concatenate(parts, axis=1)
