"""Turns the `neutral_action` key of a family file into a `NeutralAction`."""

from collections.abc import Iterator

import numpy as np

from feeler.core.neutral_action import NeutralAction, PoseReadout
from feeler.core.spaces import ActionSpace, DiscreteActionSpace
from feeler.families.schema import HOLD, NeutralActionSetting
from feeler.simulators.pose_readouts import PoseSamples, fit_readouts
from feeler.utils.errors import InputError


def validate_neutral_setting(setting: NeutralActionSetting | None, space: ActionSpace) -> None:
    """Check the length and the values of `setting`.

    Args:
        setting: The value of the `neutral_action` key.
        space: The action space.

    Raises:
        InputError: A list has the wrong length, or a number is not in `space`.
    """
    for index, entry in enumerate(_expand_setting(setting, space)):
        if not isinstance(entry, float):
            continue
        if isinstance(space, DiscreteActionSpace):
            last = space.first + space.count - 1
            if entry % 1 or not space.first <= entry <= last:
                raise InputError(f"neutral_action is {entry:g}. Use an integer from {space.first} to {last}.")
        elif not space.low[index] <= float(np.float32(entry)) <= space.high[index]:
            raise InputError(
                f"neutral_action is {entry:g} for action {index}, whose bounds are "
                f'[{space.low[index]:g}, {space.high[index]:g}]. Use a value within them, or "{HOLD}".'
            )


def parse_neutral_setting(setting: NeutralActionSetting | None, space: ActionSpace) -> NeutralAction:
    """Create the neutral action that `setting` declares, without start poses.

    Args:
        setting: The value of the `neutral_action` key.
        space: The action space. Values are clipped to it, because a pinned task can narrow it.

    Returns:
        The neutral action. Its value is the action nearest zero wherever `setting` has no number.
    """
    entries = _expand_setting(setting, space)
    numbers = np.array([[entry if isinstance(entry, float) else 0.0 for entry in entries]], np.float32)
    if isinstance(space, DiscreteActionSpace):
        values = (numbers - space.first).clip(0, space.count - 1)
    else:
        values = space.clip(numbers)
    return NeutralAction(values=tuple(values[0].tolist()), hold=tuple(entry == HOLD for entry in entries))


def add_start_poses(
    neutral_action: NeutralAction, starts: PoseSamples, other_poses: Iterator[PoseSamples], observation_size: int
) -> NeutralAction:
    """Set `values` and `readouts` for the holding actuators among `starts.actuators`.

    Args:
        neutral_action: The neutral action to update.
        starts: Samples at the first step of episodes.
        other_poses: Sets of samples at other poses, the preferred set first. They are consumed only until every
            holding actuator has a readout. A readout must also fit `starts`.
        observation_size: The number of leading observation columns that a deployed agent receives.

    Returns:
        The updated neutral action.
    """
    starts = starts.drop_nonfinite()
    if not len(starts.actions):
        return neutral_action
    values = list(neutral_action.values)
    holding = {int(actuator) for actuator in starts.actuators if neutral_action.hold[actuator]}
    for actuator, mean in zip(starts.actuators, starts.actions.mean(axis=0), strict=True):
        if actuator in holding:
            values[actuator] = float(mean)
    readouts: dict[int, PoseReadout] = {}
    while holding - readouts.keys() and (samples := next(other_poses, None)) is not None:
        readouts = fit_readouts(starts.concatenate(samples), observation_size) | readouts
    readouts = fit_readouts(starts, observation_size) | readouts
    added = tuple(readouts[actuator] for actuator in sorted(holding & readouts.keys()))
    return NeutralAction(values=tuple(values), hold=neutral_action.hold, readouts=neutral_action.readouts + added)


def _expand_setting(setting: NeutralActionSetting | None, space: ActionSpace) -> tuple[float | str | None, ...]:
    """Return one entry for each actuator."""
    actuator_count = 1 if isinstance(space, DiscreteActionSpace) else space.size
    if not isinstance(setting, tuple):
        return (setting,) * actuator_count
    if len(setting) != actuator_count:
        raise InputError(
            f"neutral_action has {len(setting)} entries, but the action has {actuator_count}. "
            f'Give {actuator_count}, or one number or "{HOLD}" for all.'
        )
    return setting
