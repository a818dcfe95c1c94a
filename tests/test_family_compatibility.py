"""An agent runs only on a family whose actions and period are valid for it."""

import jax_test_envs
import pytest

import feeler
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace
from feeler.evaluation.compatibility import check_compatibility
from feeler.families.loader import load_family


def create_spec(family="pendulum", **changes):
    return jax_test_envs.create_untrained_controller(load_family(family)).spec.model_copy(update=changes)


def create_pendulum(max_torque, **keys):
    return load_family({"base": "pendulum", "parameters": {"max_torque": {"range": [max_torque] * 2}}, **keys})


def test_narrower_action_bounds_are_rejected():
    with pytest.raises(feeler.InputError, match=r"from -2 to 2, but .* accepts only -0\.5 to 0\.5"):
        check_compatibility(create_spec(), create_pendulum(0.5))


def test_wider_action_bounds_are_accepted():
    check_compatibility(create_spec(), create_pendulum(3))


def test_bounds_that_differ_by_rounding_are_accepted():
    check_compatibility(
        create_spec(actions=ContinuousActionSpace.from_bounds([-2.000001], [2.000001])), create_pendulum(2)
    )


def test_saved_bounds_of_widest_split_are_accepted():
    family = create_pendulum(2, splits={"strong": {"max_torque": {"range": [15, 15]}}})
    check_compatibility(create_spec(actions=ContinuousActionSpace.from_bounds([-15], [15])), family)


def test_other_discrete_choices_are_rejected():
    spec = create_spec("cartpole", actions=DiscreteActionSpace(count=2, first=1))
    with pytest.raises(feeler.InputError, match=r"start at 1, but .* start at 0"):
        check_compatibility(spec, load_family("cartpole"))


def test_other_period_is_rejected():
    with pytest.raises(feeler.InputError, match=r"every 0\.01 s, but .* every 0\.05 s"):
        check_compatibility(create_spec(period=0.01), load_family("pendulum"))


def test_agent_without_period_is_accepted():
    check_compatibility(create_spec(period=None), load_family("pendulum"))
