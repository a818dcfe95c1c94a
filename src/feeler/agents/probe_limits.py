"""The limits of a probe. Training and deployment both apply them with these functions."""

import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.core.schema import Schema


class ProbeLimits(Schema):
    """Bounds in the system's units, for each actuator or observation element. An empty tuple sets no limit."""

    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_rate: tuple[float, ...] = ()
    observation_low: tuple[float, ...] = ()
    observation_high: tuple[float, ...] = ()

    def limit_action(self, sample: Float[Array, "n actions"], last_action: Float[Array, "n actions"]) -> Array:
        """Map `sample` from [-1, 1] to the bounds, and limit its change from `last_action`.

        The bounds take precedence over the rate, so a first action may jump into them.
        """
        low = _to_row(self.action_low)
        high = _to_row(self.action_high)
        action = (sample * ((high - low) / 2) + (high + low) / 2).clip(low, high)
        if self.action_rate:
            rate = _to_row(self.action_rate)
            action = action.clip(last_action - rate, last_action + rate).clip(low, high)
        return action

    def clip_action(self, action: Float[Array, "n actions"]) -> Array:
        """Clip `action`, which is in the system's units, to the bounds."""
        return action.clip(_to_row(self.action_low), _to_row(self.action_high))

    def is_breached(self, observation: Float[Array, "n observation"]) -> Bool[Array, " n"]:
        """Return the rows of `observation`, a NumPy or JAX array, that have an element out of bounds."""
        limited = observation[:, : len(self.observation_low)]
        return ((limited < _to_row(self.observation_low)) | (limited > _to_row(self.observation_high))).any(axis=1)


def _to_row(values: tuple[float, ...]) -> np.ndarray:
    return np.array([values], np.float32)
