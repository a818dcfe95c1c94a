"""Rejecting a run that would not fit in memory, before any is allocated."""

from collections.abc import Sequence
from itertools import pairwise

from feeler.agents.spec import AgentSpec
from feeler.algorithms.base import Algorithm
from feeler.families.family import Family
from feeler.networks.mlp import MAX_WEIGHT_COUNT
from feeler.utils.errors import InputError

MAX_BUFFER_BYTES = 8 * 2**30


def get_step_size(spec: AgentSpec) -> int:
    """Return the number of floats in the observation, the action and the change of one step of `spec`."""
    return 2 * spec.observations.size + spec.actions.size


def check_memory_limits(spec: AgentSpec, family: Family, algorithm: Algorithm) -> None:
    """Check the policy of `spec`, and the buffers that `algorithm` needs to train it on `family`.

    Raises:
        InputError: If one is over its limit.
    """
    step_size = get_step_size(spec)
    critic_size = len(family.parameter_space) + family.spaces.privileged_size
    input_size = step_size * max(spec.history_length, 1) + 2 * critic_size + spec.recurrent_size
    check_network_size("learner.hidden", [input_size, *algorithm.learner.hidden, step_size], spec.actor_count)
    transition_size = 2 * (step_size + critic_size) + 3 * step_size * spec.history_length
    transition_size += 6 * spec.recurrent_size + spec.actor_count
    for settings_description, byte_count in algorithm.estimate_memory(transition_size).items():
        check_buffer_size(settings_description, byte_count)


def check_network_size(setting_name: str, layer_sizes: Sequence[int], copy_count: int = 1) -> None:
    """Check `copy_count` MLPs with `layer_sizes`, which the setting `setting_name` determines.

    Raises:
        InputError: If they have more than `MAX_WEIGHT_COUNT` weights.
    """
    weight_count = copy_count * sum(inputs * outputs for inputs, outputs in pairwise(layer_sizes))
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(
            f"{setting_name} makes {weight_count:,} weights, over the limit of {MAX_WEIGHT_COUNT:,}. Lower it."
        )


def check_buffer_size(settings_description: str, byte_count: int) -> None:
    """Check a buffer of `byte_count` bytes, whose size the settings in `settings_description` determine.

    Raises:
        InputError: If it is over `MAX_BUFFER_BYTES`.
    """
    if byte_count > MAX_BUFFER_BYTES:
        raise InputError(
            f"An iteration would take {byte_count / 2**30:,.0f} GB, over the limit of {MAX_BUFFER_BYTES // 2**30}. "
            f"Lower {settings_description}."
        )
