"""A parameter of a Gymnasium environment takes effect, or is rejected with the cause."""

import copy
import functools
import types

import gymnasium_test_envs as envs
import mujoco
import numpy as np
import pytest
from gymnasium import spaces

import feeler
from feeler.families.loader import load_family

XML = """<mujoco><option gravity="0 0 0" timestep="0.01"/><worldbody><body name="cart">
<joint name="rail" type="slide"/><geom size=".1" mass="1"/></body></worldbody>
<actuator><motor joint="rail"/></actuator></mujoco>"""


class Cart(envs.Echo):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)

    def get_model(self):
        return self.model

    def reset(self, *, seed=None, options=None):
        self.data = mujoco.MjData(self.get_model())
        return np.zeros(2), {}

    def step(self, action):
        self.data.ctrl[:] = action
        mujoco.mj_step(self.get_model(), self.data)
        return np.r_[self.data.qacc, self.data.qvel], 0.0, False, False, {}


class NestedCart(Cart):
    def __init__(self):
        self.physics = types.SimpleNamespace(model=mujoco.MjModel.from_xml_string(XML))

    def get_model(self):
        return self.physics.model


class ReloadingCart(Cart):
    def reset(self, *, seed=None, options=None):
        self.__init__()
        return super().reset()


class CopyingCart(Cart):
    def __init__(self):
        super().__init__()
        self._stepped_model = copy.copy(self.model)

    def get_model(self):
        return self._stepped_model


class ReplacingObject(envs.Echo):
    def __init__(self):
        self.config = envs.Config()

    def reset(self, *, seed=None, options=None):
        observation = np.full(2, self.config.power)
        self.config = envs.Config()
        return observation, {}


class CachedProperty(envs.Echo):
    @functools.cached_property
    def gain(self):
        return 2 * self.strength

    def step(self, action):
        return np.array([self.strength, self.gain]), 0.0, False, False, {}


class LazyAttribute(envs.Echo):
    gain = None

    def step(self, action):
        self.gain = self.gain or 2 * self.strength
        return np.array([self.strength, self.gain]), 0.0, False, False, {}


class LocalVariable(envs.Echo):
    def __init__(self):
        strength = 1.0
        self.strength = strength
        self.gain = 2 * strength


class Containers(envs.Echo):
    shared = {"drag": 1.0}

    def __init__(self, options={"drag": 1.0}):  # noqa: B006
        self.config = {"motor": {"drag": 1.0}}
        self.matrix = np.ones((2, 2), int)
        self.pair = (1.0, 1.0)
        self.masses = np.ones(2)
        self.cached = self.masses.sum() + options["drag"]

    def step(self, action):
        total = self.shared["drag"] + self.config["motor"]["drag"] + self.matrix.sum() + sum(self.pair) + self.cached
        return np.array([total, 0]), 0.0, False, False, {}


def observe_step(env_type, task):
    with feeler.make(envs.create_family_config(env_type), task) as env:
        env.reset(seed=0)
        return env.step(np.ones(env.action_space.shape))[0]


@pytest.mark.parametrize(
    ("env_type", "name", "message"),
    [
        (ReloadingCart, "body.cart.mass", r"reset\(\) reloads the MuJoCo model"),
        (CopyingCart, "body.cart.mass", "does not step the MuJoCo model"),
        (ReplacingObject, "config.power", r"is 1.0 after reset\(\)"),
        (LazyAttribute, "strength", "caches a value"),
        (LocalVariable, "strength", "self.gain would keep its nominal value"),
    ],
)
def test_lost_parameter_is_rejected_with_cause(env_type, name, message):
    with pytest.raises(feeler.InputError, match=message):
        feeler.check(envs.create_family_config(env_type, name))


def test_cached_property_follows_current_task():
    family = load_family(envs.create_family_config(CachedProperty, "strength"))
    with family.open_vector_env(family.parameter_space, 1) as vector_env:
        for strength in (0.5, 1.5):
            state = vector_env.start(np.array([[strength]]), np.zeros(1, np.uint32))
            assert vector_env.step(state, np.zeros((1, 2), np.float32))[1].observation[0, 1] == 2 * strength


def test_nested_model_takes_mujoco_parameter():
    assert observe_step(NestedCart, {"body.cart.mass": 4.0})[0] == pytest.approx(1 / 4)


@pytest.mark.parametrize(
    "name", ["shared.drag", "config.motor.drag", "matrix.0.1", "pair.1", "masses.0", "options.drag"]
)
def test_container_element_takes_value(name):
    assert observe_step(Containers, {name: 1.5})[0] == 11.5
    assert observe_step(Containers, {})[0] == 11


def test_pattern_matches_container_elements():
    family = load_family(envs.create_family_config(Containers, "masses.?"))
    assert family.parameter_space.names == ("masses.0", "masses.1")


def test_constructor_annotations_are_not_evaluated():
    class Annotated(envs.Echo):
        def __init__(self, scale: ImportedForTypeChecking = 1.0):
            self.strength = scale

    assert observe_step(Annotated, {"scale": 3})[0] == 3
