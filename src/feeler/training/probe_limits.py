"""Converting the `probe.*` settings to the limits that an agent stores."""

import numpy as np

from feeler.agents.probe_limits import ProbeLimits
from feeler.core.field_types import UNLIMITED
from feeler.core.spaces import DiscreteActionSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.training.config import ProbeConfig
from feeler.utils.errors import InputError

LIMIT_SETTINGS = tuple(f"{ProbeConfig.prefix}.{name}" for name in ProbeLimits.model_fields)


def create_probe_limits(probe: ProbeConfig, spaces: SimulatorSpaces) -> ProbeLimits:
    """Return the limits in `probe`, with one value for each element of `spaces`.

    Raises:
        InputError: If a limit has the wrong length, allows no value, or applies to discrete actions.
    """
    limits = {}
    actions = spaces.actions
    if probe.action_low or probe.action_high or probe.action_rate:
        if isinstance(actions, DiscreteActionSpace):
            raise InputError("Discrete actions have no size to limit. Leave out probe.action_low, _high and _rate.")
        limits["action_low"] = np.maximum(_broadcast_limit(probe, "action_low", actions.size, -UNLIMITED), actions.low)
        limits["action_high"] = np.minimum(
            _broadcast_limit(probe, "action_high", actions.size, UNLIMITED), actions.high
        )
        _check_bounds("action", limits["action_low"], limits["action_high"])
    if probe.action_rate:
        limits["action_rate"] = _broadcast_limit(probe, "action_rate", actions.size, UNLIMITED)
        if min(probe.action_rate) < 0:
            raise InputError(
                f"probe.action_rate is negative: {min(probe.action_rate):g}. Give the largest change in one step."
            )
    if probe.observation_low or probe.observation_high:
        size = spaces.observations.size
        limits["observation_low"] = _broadcast_limit(probe, "observation_low", size, -UNLIMITED)
        limits["observation_high"] = _broadcast_limit(probe, "observation_high", size, UNLIMITED)
        _check_bounds("observation", limits["observation_low"], limits["observation_high"])
    return ProbeLimits(**{name: tuple(values.tolist()) for name, values in limits.items()})


def _broadcast_limit(probe: ProbeConfig, field_name: str, size: int, default: float) -> np.ndarray:
    values = getattr(probe, field_name) or (default,)
    if len(values) not in (1, size):
        raise InputError(f"probe.{field_name} has {len(values)} values. Give one for all, or {size}.")
    return np.resize(values, size)


def _check_bounds(kind: str, low: np.ndarray, high: np.ndarray) -> None:
    is_empty = low > high
    if is_empty.any():
        index = is_empty.argmax()
        raise InputError(
            f"probe.{kind}_low and _high leave {kind} {index} nothing, from {low[index]:g} to {high[index]:g}. "
            "Widen them."
        )
