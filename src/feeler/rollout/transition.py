"""The inputs and outputs of a rollout. Arrays have the leading axes (steps, environments)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from feeler.networks.actor import PolicyState

type HostOrDeviceArray = Any
"""A NumPy array outside compiled code, and a JAX array inside it."""


class RolloutRandomness(NamedTuple):
    """Everything random in a rollout.

    Attributes:
        noise: The exploration noise.
        seeds: The seed of the next episode, if one starts after the step.
        overridden: Where `override` is executed instead of the agent's action, if anywhere.
        override: Actions in the system's units.
    """

    noise: HostOrDeviceArray
    seeds: HostOrDeviceArray
    overridden: HostOrDeviceArray | None = None
    override: HostOrDeviceArray | None = None


class Transition(NamedTuple):
    """What an algorithm learns from. The `next_*` fields belong to the same episode, even at its end.

    Attributes:
        critic_observation: What only the critic is given. See `build_critic_observation`.
        sample: The action, in the networks' units and before clipping.
        done: Whether the episode ended, by termination or by a timeout.
        loss_mask: Whether the step is learned from.
        policy_state: What the policy took besides the features.
        extras: The result of `RolloutConfig.get_extras` after the step.
        trial_done: Whether the trial ended.
        skip_baseline: Marks episodes whose rewards already have a baseline subtracted. The critic ignores them.
    """

    features: Array
    next_features: Array
    critic_observation: Array
    next_critic_observation: Array
    sample: Array
    log_prob: Array
    reward: Array
    terminated: Array
    done: Array
    loss_mask: Array
    policy_state: PolicyState = None
    extras: PyTree = None
    trial_done: HostOrDeviceArray = None
    skip_baseline: Array | None = None


class StepInfo(NamedTuple):
    """What happened at each step, for selectors, logs and evaluation.

    Attributes:
        completed: Whether an episode of the task ended, with `episode_return` and the simulator's `metrics`.
    """

    task: HostOrDeviceArray
    action: HostOrDeviceArray
    probing: HostOrDeviceArray
    completed: HostOrDeviceArray
    episode_return: HostOrDeviceArray
    diverged: HostOrDeviceArray
    metrics: Mapping[str, HostOrDeviceArray]


class Rollout(NamedTuple):
    """The steps of a batch of environments."""

    transitions: Transition
    info: StepInfo


def build_critic_observation(task_coordinates: Array, privileged: Array, policy_state: PolicyState) -> Array:
    """Concatenate the task in the unit cube, the privileged observation and `policy_state`, unless that is None."""
    optional_parts = [] if policy_state is None else [policy_state]
    return jnp.concatenate([task_coordinates, privileged, *optional_parts], axis=1)


def get_task_coordinates(transitions: Transition, task_size: int) -> Float[Array, "... task"]:
    """Return the task of each of the `transitions` in the unit cube, which has `task_size` dimensions."""
    return transitions.critic_observation[..., :task_size]
