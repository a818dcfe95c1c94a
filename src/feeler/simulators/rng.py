"""Counter-based random numbers for a batch of simulations, with one stream per simulation."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type BatchArray = Any
"""An array with one row per simulation: NumPy on the host and JAX under `jax.jit`. Their stubs share no array type."""

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


class BatchRNG:
    """Generates samples that depend only on each simulation's seed, its step count and the order of the calls.

    Each sample is a hash of those three. NumPy and JAX therefore generate the same numbers, a simulation's samples
    do not depend on the rest of the batch, and a snapshot has no generator state to store.
    """

    def __init__(self, seeds: BatchArray, steps: BatchArray, stream: int = 0) -> None:
        self.seeds = seeds
        self._steps = steps
        self._counter = stream << 30

    def select_rows(self, rows: BatchArray) -> BatchRNG:
        """Return a generator for the simulations in `rows`."""
        return BatchRNG(self.seeds[rows], self._steps[rows])

    def fork_stream(self, stream: int = 1) -> BatchRNG:
        """Return the independent generator `stream`, from 1 to 3, whose use does not change the simulator's samples."""
        return BatchRNG(self.seeds, self._steps, stream)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: int | None = None) -> BatchArray:
        """Sample from a uniform distribution.

        Args:
            low: The lower bound: a number, or `size` numbers.
            high: The upper bound: a number, or `size` numbers.
            size: The number of samples per simulation. It defaults to the length of the bounds.

        Returns:
            Independent samples of shape (simulations, size).
        """
        lows, highs = np.atleast_2d(low, high)
        size = max(lows.shape[1], highs.shape[1]) if size is None else size
        key = _mix_bits(_mix_bits(self.seeds) + self._steps.astype(np.uint32) * _GOLDEN_RATIO)
        counters = np.arange(self._counter + 1, self._counter + 1 + size, dtype=np.uint32)
        self._counter += size
        bits = _mix_bits(key[:, None] ^ _mix_bits(counters * _GOLDEN_RATIO)[None])
        fractions = ((bits >> 9).astype(np.float32) + 0.5) / 2**23  # exact in float32, and never 0 or 1
        return lows + (highs - lows) * fractions

    def normal(self, size: int = 1) -> BatchArray:
        """Return standard normal samples of shape (simulations, `size`)."""
        xp = self.seeds.__array_namespace__()
        radius = xp.sqrt(-2 * xp.log(self.uniform(size=size)))
        return radius * xp.cos(self.uniform(0.0, 2 * math.pi, size))


def sample_seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Sample episode seeds of the given `shape` from `rng`."""
    return rng.integers(2**32, size=shape, dtype=np.uint32)


def _mix_bits(bits: BatchArray) -> BatchArray:
    """Apply MurmurHash3's 32-bit finalizer, a bijection in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
