"""The neutral action: what "do nothing" means for a system."""

import numpy as np

from feeler.core.schema import Schema
from feeler.core.spaces import ActionSpace, AnyArray, DiscreteActionSpace


class PoseReadout(Schema):
    """Computes, from an observation, the action that keeps one actuator at its current pose.

    The action is `offset + gain * x`. `x` is the flat observation's element `column`; or, if `cosine_column` is
    set, the angle in (-pi, pi] whose sine is that element and whose cosine is element `cosine_column`.
    """

    actuator: int
    column: int
    cosine_column: int | None = None
    gain: float = 1.0
    offset: float = 0.0


class NeutralAction(Schema):
    """The action for the initial delay queue, for the start of rate limits, and after a fault.

    It has one entry for each actuator. A discrete action counts as one actuator, with an index from 0 as its value.

    Attributes:
        values: The constant action. For an actuator that holds, the action that keeps the mean start pose.
        hold: Whether the actuator repeats the last applied action instead of `values`.
        readouts: The holding actuators whose start pose can be computed from the first observation.
    """

    values: tuple[float, ...]
    hold: tuple[bool, ...]
    readouts: tuple[PoseReadout, ...] = ()

    @classmethod
    def create_constant(cls, action: np.ndarray) -> NeutralAction:
        """Create a neutral action that is always `action`, given as one row of a batch."""
        values = np.ravel(action).astype(float).tolist()
        return cls(values=tuple(values), hold=(False,) * len(values))

    def get_values(self, space: ActionSpace, batch_size: int) -> np.ndarray:
        """Return `values` as a batch of `batch_size` actions of `space`."""
        if isinstance(space, DiscreteActionSpace):
            return np.full(batch_size, self.values[0], np.int32)
        return np.tile(np.array(self.values, np.float32), (batch_size, 1))

    def get_initial_action(self, space: ActionSpace, observation: AnyArray) -> AnyArray:
        """Return the neutral action at the start of an episode, before any action has been applied.

        Args:
            space: The action space.
            observation: A NumPy or JAX batch of flat first observations.

        Returns:
            A batch of actions. Without `readouts` it has one row, which broadcasts.
        """
        values = self.get_values(space, 1)
        if not self.readouts or isinstance(space, DiscreteActionSpace):
            return values
        xp = observation.__array_namespace__()
        action = values
        for readout in self.readouts:
            pose = observation[:, readout.column]
            if readout.cosine_column is not None:
                pose = xp.atan2(pose, observation[:, readout.cosine_column])
            is_actuator = np.arange(space.size)[None] == readout.actuator
            action = xp.where(is_actuator, readout.offset + readout.gain * pose[:, None], action)
        return space.clip(action)

    def get_action(self, space: ActionSpace, last_action: AnyArray) -> AnyArray:
        """Return the neutral action that follows `last_action`, a NumPy or JAX batch of actions of `space`."""
        xp = last_action.__array_namespace__()
        hold = np.array(self.hold) if isinstance(space, DiscreteActionSpace) else np.array([self.hold])
        action = xp.where(hold, last_action, self.get_values(space, 1))
        return action if isinstance(space, DiscreteActionSpace) else space.clip(action)
