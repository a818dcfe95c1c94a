"""An agent's action bounds come from the training ranges."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import feeler
from feeler.core.spaces import ContinuousActionSpace
from feeler.families.loader import load_family

STRONG_PENDULUM = {"base": "pendulum", "splits": {"strong": {"max_torque": {"range": [10, 15]}}}}


class Echo(gymnasium.Env):
    def __init__(self, limit=1.0, size=1):
        self.action_space = gymnasium.spaces.Box(-limit, limit, (size,))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}

    def step(self, action):
        return action, 0.0, False, False, {}


def create_echo_family(split):
    return {"gymnasium": Echo, "horizon": 5, "parameters": {"limit": {"range": [1, 2]}}, "splits": {"other": split}}


@pytest.mark.parametrize("family", [STRONG_PENDULUM, create_echo_family({"limit": {"range": [10, 15]}})])
def test_split_does_not_widen_action_bounds(family):
    assert load_family(family).spaces.actions.high == (2,)


def test_split_that_changes_action_size_raises():
    with pytest.raises(feeler.InputError, match="sizes"):
        load_family(create_echo_family({"size": {"range": [2, 3], "whole": True}}))


def test_check_accepts_limit_that_varies_only_in_split():
    family = {"gymnasium": Echo, "horizon": 5, "splits": {"strong": {"limit": {"range": [10, 15]}}}}
    assert feeler.check(family)["actions"] == 1


def test_stored_bounds_override_training_ranges():
    stored = ContinuousActionSpace.from_bounds([-15], [15])
    assert replace(load_family(STRONG_PENDULUM), actions=stored).spaces.actions == stored
