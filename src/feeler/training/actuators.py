"""The parts of an agent's spec that say how its actuators move: the velocity form, and the rate limit."""

import numpy as np

from feeler.agents.spec import TrackingSpec
from feeler.core.settings import Settings
from feeler.core.spaces import DiscreteActionSpace
from feeler.families.family import Family
from feeler.training.config import ActuatorConfig
from feeler.utils.errors import InputError

TRACKING_DEFAULTS = {"probe.reset": False, "history.window": 10, "learner.entropy": 0.0}
"""Settings for a family with `[track]`. A running process cannot be reset for a probe."""
TRACKING_WINDOW = 10
CHANGE_INPUT_COUNT = 40
"""Past changes of the observation are fed back up to this many values, and for at least two steps."""
STEP_SCALE_HORIZONS = 6.0
STEP_SCALE_RANGE = (0.01, 0.2)
"""A policy output of 1 moves the action by `STEP_SCALE_HORIZONS / horizon` of half its range, within these bounds."""


def create_actuator_fields(family: Family, settings: Settings, history_length: int) -> dict[str, object]:
    """Return the fields `tracking` and `action_rate` of the spec of an agent with `history_length`.

    Raises:
        InputError: If the rate is invalid for the actions of `family`.
    """
    config = settings.get_group(ActuatorConfig)
    return {"tracking": _create_tracking_spec(family, config, history_length), "action_rate": _get_rate(family, config)}


def _create_tracking_spec(family: Family, config: ActuatorConfig, history_length: int) -> TrackingSpec | None:
    if not family.loops:
        return None
    return TrackingSpec(
        loops=family.loops,
        step_scale=float(np.clip(STEP_SCALE_HORIZONS / family.horizon, *STEP_SCALE_RANGE)),
        change_count=min(max(CHANGE_INPUT_COUNT // family.spaces.observations.size, 2), history_length),
        move_penalty=config.move_penalty,
    )


def _get_rate(family: Family, config: ActuatorConfig) -> tuple[float, ...]:
    rate = config.action_rate
    actions = family.spaces.actions
    if not rate:
        return ()
    if isinstance(actions, DiscreteActionSpace):
        raise InputError("Discrete actions have no size to limit. Leave out policy.action_rate.")
    if len(rate) not in (1, actions.size):
        raise InputError(f"policy.action_rate has {len(rate)} values. Give one for all, or {actions.size}.")
    if min(rate) <= 0:
        raise InputError(f"policy.action_rate is {min(rate):g}. Give the largest change in one step, which is above 0.")
    return tuple(np.resize(rate, actions.size).tolist())
