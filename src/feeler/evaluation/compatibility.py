"""Checks that an agent can run on a family other than the one that it was trained on."""

import math

import numpy as np

from feeler.agents.spec import AgentSpec
from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace
from feeler.families.family import Family
from feeler.utils.errors import InputError

RELATIVE_TOLERANCE = 1e-5
"""Absorbs the float32 rounding of action bounds and periods."""


def check_compatibility(spec: AgentSpec, family: Family) -> None:
    """Check that the agent's spaces, action bounds and period are valid in `family`.

    Args:
        spec: The agent's spec.
        family: The family to run the agent on. Its bounds may be wider than the agent's.

    Raises:
        InputError: If the spaces differ, the agent can command an action that `family` does not have, or both state
            a period and the periods differ.
    """
    check_same_spaces(spec, family)
    _check_discrete_actions(spec, family)
    _check_action_bounds(spec, family)
    period = spec.period
    if period and family.period and not math.isclose(period, family.period, rel_tol=RELATIVE_TOLERANCE):
        raise InputError(
            f"Period mismatch: the agent acts every {period:g} s, but family {family.name!r} steps every "
            f"{family.period:g} s. Use a family that steps every {period:g} s, or train an agent on this one."
        )


def check_same_spaces(spec: AgentSpec, family: Family) -> None:
    """Check only the structure of the spaces, which is enough for the family that a run has stored.

    Args:
        spec: The agent's spec.
        family: The family to run the agent on.

    Raises:
        InputError: If the observations, the type or size of the actions, or an oracle's parameters differ.
    """
    spaces = family.spaces
    has_same_actions = type(spec.actions) is type(spaces.actions) and spec.actions.size == spaces.actions.size
    if spec.observations != spaces.observations or not has_same_actions:
        raise InputError(
            f"Space mismatch: the agent's observations or actions are not those of {family.name}. The agent has "
            f"observation size {spec.observations.size} and action size {spec.actions.size}, and the family has "
            f"{spaces.observations.size} and {spaces.actions.size}. Use a family with the agent's spaces."
        )
    _check_true_parameters(spec, family)


def _check_true_parameters(spec: AgentSpec, family: Family) -> None:
    family_keys = [(parameter.name, parameter.relative) for parameter in family.parameter_space.parameters]
    for index in ParameterSpace(spec.true_parameters).varying_indices:
        parameter = spec.true_parameters[index]
        if index >= len(family_keys) or family_keys[index] != (parameter.name, parameter.relative):
            raise InputError(
                f"Parameter mismatch: the oracle reads {parameter.name!r}, declared with "
                f"{'scale' if parameter.relative else 'range'}, as parameter {index + 1}, but family {family.name!r} "
                "does not have it there. Use a family that lists the oracle's training parameters in the same order."
            )


def _check_discrete_actions(spec: AgentSpec, family: Family) -> None:
    agent_space = spec.actions
    family_space = family.spaces.actions
    if not (isinstance(agent_space, DiscreteActionSpace) and isinstance(family_space, DiscreteActionSpace)):
        return
    if agent_space != family_space:
        raise InputError(
            f"Action mismatch: the agent's discrete actions start at {agent_space.first}, but those of family "
            f"{family.name!r} start at {family_space.first}. Use a family with the agent's actions, or train an agent "
            "on this one."
        )


def _check_action_bounds(spec: AgentSpec, family: Family) -> None:
    agent_space = spec.actions
    family_space = family.spaces.actions
    if not (isinstance(agent_space, ContinuousActionSpace) and isinstance(family_space, ContinuousActionSpace)):
        return
    tolerance = RELATIVE_TOLERANCE * np.abs([agent_space.low, agent_space.high]).max(axis=0)
    excess = np.maximum(
        np.subtract(family_space.low, agent_space.low), np.subtract(agent_space.high, family_space.high)
    )
    if (excess <= tolerance).all():
        return
    # An agent saved by Feeler 0.3 or earlier has the widest bounds over its family's splits.
    if agent_space == family.simulator_spaces.actions:
        return
    index = int(np.argmax(excess > tolerance))
    raise InputError(
        f"Action bounds mismatch: the agent commands action {index} from {agent_space.low[index]:g} to "
        f"{agent_space.high[index]:g}, but family {family.name!r} accepts only {family_space.low[index]:g} to "
        f"{family_space.high[index]:g}. Use a family with bounds at least as wide, or train an agent on this one."
    )
