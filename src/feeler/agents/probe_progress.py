"""The probe's state machine, which every probing controller uses."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import create_zero_state
from feeler.agents.spec import ProbeSpec


class ProbeProgress(NamedTuple):
    """How far the probe of each system has come. Methods take the `probe`, or None for an agent without one.

    A probe ends at the observation after its last action, at an observation past its limits, or at the start of
    another episode.

    Attributes:
        step_count: The number of actions that the probe has taken.
        is_over: 1 once the probe has ended.
        is_restarted: 1 once an episode has started after the probe's first action.
    """

    step_count: Float[Array, " n"]
    is_over: Float[Array, " n"]
    is_restarted: Float[Array, " n"]

    @classmethod
    def create(cls, batch_size: int) -> ProbeProgress:
        """Return the progress of `batch_size` new systems."""
        return cls(*(create_zero_state(batch_size) for _ in cls._fields))

    def is_probing(self, probe: ProbeSpec | None) -> Bool[Array, " n"]:
        """Return where the probe is in progress."""
        return (self.is_over == 0) & (probe is not None)

    def wants_reset(self, probe: ProbeSpec | None) -> Bool[Array, " n"]:
        """Return where the probe has taken its last action, and the system must be reset after it."""
        if probe is None or not probe.reset:
            return jnp.zeros_like(self.is_over, bool)
        has_last_action = self.step_count >= jnp.where(self.is_over > 0, 1, probe.length)
        return has_last_action & (self.is_restarted == 0)

    def record_action(self, probe: ProbeSpec | None) -> ProbeProgress:
        """Return the progress after one more action."""
        return self._replace(step_count=self.step_count + self.is_probing(probe).astype(float))

    def record_observation(
        self, probe: ProbeSpec | None, observation: Float[Array, "n observation"], episode_start: Bool[Array, " n"]
    ) -> ProbeProgress:
        """Return the progress after `observation`, which is an episode's first where `episode_start` is set."""
        if probe is None:
            return self
        is_restarted = (self.is_restarted > 0) | (episode_start & (self.step_count > 0))
        is_over = (self.is_over > 0) | is_restarted | (self.step_count >= probe.length)
        is_breached = probe.is_breached(observation)
        if is_breached is not None:
            is_over |= is_breached
        return ProbeProgress(self.step_count, is_over.astype(float), is_restarted.astype(float))
