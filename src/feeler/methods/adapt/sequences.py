"""The estimator's training data: segments of a rollout, and a buffer of the first steps of recent trials."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from feeler.agents.controller import create_zero_state
from feeler.agents.history_buffer import HistoryBuffer

MIN_PREFIX_CAPACITY = 64
"""The smallest `TrialPrefixBuffer`. It is also the maximum number of prefixes that one rollout adds."""
MAX_PREFIX_CAPACITY = 1024
TARGET_PREFIX_BYTES = 2**26


class Sequences(NamedTuple):
    """Consecutive steps of several environments. All arrays have leading axes of time and environment.

    Attributes:
        histories: The history after each step.
        posterior: The concatenated posterior before each step.
        true_parameters: The task, scaled to [-1, 1].
        trial_done: Whether the trial ended at this step.
        weight: The step's weight in the losses.
    """

    histories: HistoryBuffer
    posterior: Float[Array, "time n posterior"]
    true_parameters: Float[Array, "time n varying"]
    trial_done: Bool[Array, "time n"]
    weight: Float[Array, "time n"]

    def select_steps(self, time_index: slice | Array, env_index: slice | Array) -> Sequences:
        """Return every array indexed by `[time_index, env_index]`."""
        return jax.tree.map(lambda array: array[time_index, env_index], self)


class TrialPrefixBuffer(NamedTuple):
    """A ring buffer of the first steps of trials.

    Those steps often carry all the information about the task, but are a small fraction of a rollout.

    Attributes:
        sequences: The prefixes, along the environment axis. Unused entries have weight 0.
        count: The write counter of `compute_ring_indices`.
    """

    sequences: Sequences
    count: Int[Array, ""]  # type: ignore[assignment]

    @classmethod
    def create(cls, history: HistoryBuffer, varying_count: int, length: int) -> TrialPrefixBuffer:
        """Create an empty buffer.

        Args:
            history: A history with one row, which gives the shapes.
            varying_count: The number of estimated parameters.
            length: The number of steps in a prefix.
        """
        step = Sequences(
            histories=history,
            posterior=create_zero_state(1, 2 * varying_count),
            true_parameters=create_zero_state(1, varying_count),
            trial_done=create_zero_state(1).astype(bool),
            weight=create_zero_state(1),
        )
        prefix_bytes = 4 * length * sum(array.size for array in jax.tree.leaves(step))
        capacity = min(max(TARGET_PREFIX_BYTES // prefix_bytes, MIN_PREFIX_CAPACITY), MAX_PREFIX_CAPACITY)
        sequences = jax.tree.map(lambda array: np.zeros((length, capacity, *array.shape[1:]), array.dtype), step)
        return cls(sequences, create_zero_state().astype(np.int32))

    def add_sequences(self, rollout: Sequences) -> TrialPrefixBuffer:
        """Return the buffer with the first complete prefix of each environment in `rollout` added."""
        length, capacity = self.sequences.trial_done.shape
        if len(rollout.trial_done) <= length:
            return self
        precedes_prefix = rollout.trial_done[:-length]
        has_prefix = precedes_prefix.any(axis=0)
        (env_indices,) = jnp.nonzero(has_prefix, size=MIN_PREFIX_CAPACITY)
        start_steps = 1 + precedes_prefix.argmax(axis=0)[env_indices]
        prefixes = rollout.select_steps(start_steps[None] + np.arange(length)[:, None], env_indices[None])
        is_valid = jnp.arange(MIN_PREFIX_CAPACITY) < has_prefix.sum()
        indices, count = compute_ring_indices(self.count, is_valid, capacity)
        sequences = jax.tree.map(lambda old, new: old.at[:, indices].set(new, mode="drop"), self.sequences, prefixes)
        return TrialPrefixBuffer(sequences, count)

    def sample_sequences(self, uniform_samples: Float[Array, " n"]) -> Sequences:
        """Return one prefix for each of `uniform_samples`, which are in [0, 1).

        While there are fewer than `MIN_PREFIX_CAPACITY`, some samples are empty, so that those few are not overfitted.
        """
        capacity = self.sequences.trial_done.shape[1]
        indices = (uniform_samples * self.count.clip(MIN_PREFIX_CAPACITY, capacity)).astype(int)
        return self.sequences.select_steps(slice(None), indices)


def compute_ring_indices(count: Array, mask: Bool[Array, " n"], capacity: int) -> tuple[Int[Array, " n"], Array]:
    """Allocate entries of a ring buffer.

    Args:
        count: The number of entries written so far, less a multiple of `capacity` once the buffer is full.
        mask: The candidates to write.
        capacity: The size of the buffer.

    Returns:
        The index of each candidate, which is `capacity` for those not written; and the new count.
    """
    rank = mask.cumsum() - 1
    indices = jnp.where(mask & (rank < capacity), (count + rank) % capacity, capacity)
    count += jnp.minimum(mask.sum(), capacity)
    # Subtracting `capacity` keeps the write position and prevents an overflow.
    return indices, jnp.where(count >= 2 * capacity, count - capacity, count)
