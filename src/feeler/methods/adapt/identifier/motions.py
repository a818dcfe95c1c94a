"""Random motions for identification experiments: the agent's own, test signals, and simple feedback loops."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.core.spaces import ActionSpace, DiscreteActionSpace

MOTION_PROBABILITIES = {
    "agent": 0.15,
    "disturbed agent": 0.08,
    "constant": 0.12,
    "stairs": 0.13,
    "square wave": 0.07,
    "chirp": 0.12,
    "noise": 0.03,
    "feedback": 0.15,
    "regulator": 0.15,
}
MIN_AMPLITUDE = 0.1
NEUTRAL_PROBABILITY = 0.5
"""How often a signal is centered on the neutral action."""
IDLE_PROBABILITY = 0.2
"""How often one of several actuators stays at its center."""


class Motion(NamedTuple):
    """A control law for each step, in the networks' units. `channel` and later fields have one column per action.

    Attributes:
        agent_weight: 1 where the agent's action is added, else 0.
        signal: The open-loop part.
        channel: The element of the standardized observation that is fed back.
        reference: Its set point.
        gain: The gain on its error.
        derivative_gain: The gain on its change.
        limit: The bound on the feedback. With a high gain, the loop is a relay.
    """

    agent_weight: Array | np.ndarray
    signal: Array | np.ndarray
    channel: Array | np.ndarray
    reference: Array | np.ndarray
    gain: Array | np.ndarray
    derivative_gain: Array | np.ndarray
    limit: Array | np.ndarray

    def compute_action(
        self,
        actions: ActionSpace,
        agent_action: Array,
        observation: Float[Array, "n observation"],
        change: Float[Array, "n observation"],
    ) -> Array:
        """Return one step's action in the system's units, given the standardized `observation` and its `change`."""
        error = jnp.take_along_axis(observation, self.channel, axis=1) - self.reference
        feedback = self.gain * error + self.derivative_gain * jnp.take_along_axis(change, self.channel, axis=1)
        sample = self.agent_weight * actions.encode(agent_action) + self.signal + feedback.clip(-self.limit, self.limit)
        return sample.argmax(axis=1) if isinstance(actions, DiscreteActionSpace) else actions.decode(sample)


def sample_motion(
    rng: np.random.Generator, step_count: int, neutral_action: Float[np.ndarray, " action"], zero: np.ndarray
) -> Motion:
    """Sample a motion of one system.

    Args:
        rng: The source of randomness.
        step_count: The number of steps.
        neutral_action: In the networks' units.
        zero: The standardized value of an observation of zeros, which is a common set point.

    Returns:
        The motion. Only `signal` has a time axis.
    """
    size = len(neutral_action)
    kind = rng.choice(list(MOTION_PROBABILITIES), p=list(MOTION_PROBABILITIES.values()))
    center = neutral_action if rng.random() < NEUTRAL_PROBABILITY else rng.uniform(-1, 1, size)
    amplitude = _sample_log_uniform(rng, MIN_AMPLITUDE, 2.0) * rng.uniform(0.5, 1, size)
    if size > 1:
        amplitude *= rng.random(size) > IDLE_PROBABILITY
    channel = rng.integers(len(zero), size=size)
    gain = np.zeros(size)
    derivative_gain = np.zeros(size)
    reference = rng.standard_normal(size)
    if kind == "regulator":
        center = neutral_action
        reference = zero[channel]
    if kind in ("feedback", "regulator"):
        gain = rng.choice([-1, 1], size) * _sample_log_uniform(rng, 0.5, 100.0)
        derivative_gain = gain * rng.choice([0, _sample_log_uniform(rng, 0.5, 20.0)])
    is_agent = kind.endswith("agent")
    if is_agent:
        center = np.zeros(size)
    signal = center + amplitude * _sample_waveform(rng, kind, step_count, size)
    limit = rng.uniform(0.2, 2, size)
    return Motion(np.array([float(is_agent)]), signal, channel, reference, gain, derivative_gain, limit)


def _sample_waveform(rng: np.random.Generator, kind: str, step_count: int, size: int) -> np.ndarray:
    """Return `size` signals of `kind` within about [-1, 1], by step."""
    time = np.arange(step_count)[:, None]
    period = _sample_log_uniform(rng, 4, max(8, 2 * step_count)) * rng.uniform(0.7, 1, size)
    phase = rng.random(size)
    match kind:
        case "stairs" | "disturbed agent":
            levels = rng.uniform(-1, 1, (step_count + 1, size))
            return np.take_along_axis(levels, (time / period * 2 + phase).astype(int), axis=0)
        case "square wave":
            return np.sign(np.sin(2 * np.pi * (time / period + phase)))
        case "chirp":
            final_period = _sample_log_uniform(rng, 4, max(8, step_count))
            periods = period * (final_period / period) ** (time / step_count)
            return np.sin(2 * np.pi * (np.cumsum(1 / periods, axis=0) + phase))
        case "noise":
            return rng.uniform(-1, 1, (step_count, size))
    return np.zeros((step_count, size))


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
