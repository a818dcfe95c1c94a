"""Wrappers, return values, lifetimes and MuJoCo failures of Gymnasium environments."""

import sys

import gymnasium
import gymnasium_test_envs as envs
import mujoco
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import feeler
from feeler.families.loader import load_family


@pytest.mark.parametrize(
    ("wrap", "horizon", "period"),
    [
        (lambda env: wrappers.RepeatAction(env, 4), 50, 0.2),
        (lambda env: wrappers.MaxAndSkipObservation(env, 3), 67, 0.15),
        (lambda env: wrappers.TimeLimit(wrappers.RepeatAction(env, 2), 30), 30, 0.1),
    ],
)
def test_frame_skip_scales_timing(wrap, horizon, period):
    family = load_family({"gymnasium": lambda: wrap(gymnasium.make("Pendulum-v1"))})
    assert family.horizon == horizon
    assert family.period == pytest.approx(period)


def test_registered_wrapper_sees_time_limit(monkeypatch):
    additional_wrappers = (wrappers.TimeAwareObservation.wrapper_spec(),)
    spec = gymnasium.envs.registration.EnvSpec("Timed-v0", envs.Echo, max_episode_steps=7)
    spec.additional_wrappers = additional_wrappers
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert load_family({"gymnasium": spec.id}).horizon == 7


def test_none_does_not_end_episode():
    family = load_family(envs.create_echo_family(step=lambda self, action: (action, 0.0, None, None, {})))
    result = envs.step_batch(family)
    assert not (result.terminated | result.truncated).any()


@pytest.mark.parametrize(
    ("observation", "reward"), [(np.ma.array([1.0, 2.0], mask=[0, 1]), 0.0), (np.ones(2), np.ma.array([1.0], mask=[1]))]
)
def test_masked_element_counts_as_missing(observation, reward):
    family = load_family(envs.create_echo_family(step=lambda *_: (observation, reward, False, False, {})))
    assert envs.step_batch(family).diverged.all()


def test_float64_bounds_round_inward():
    space = spaces.Box(-0.1, 0.1, (2,), np.float64)
    actions = load_family(envs.create_echo_family(action_space=space)).spaces.actions
    assert space.contains(np.array([actions.low[0], actions.high[0]]))


def test_split_does_not_widen_action_bounds():
    splits = {"strong": {"max_torque": {"range": [10, 15]}}}
    assert load_family({"gymnasium": "Pendulum-v1", "splits": splits}).spaces.actions.high == (2,)


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_exit_in_environment_raises_simulation_error(method):
    with pytest.raises(feeler.SimulationError, match=r"called sys.exit\(0\)"):
        feeler.check(envs.create_echo_family(**{method: lambda *_, **__: sys.exit(0)}))


def test_single_threaded_check_opens_one_environment_at_a_time(monkeypatch):
    monkeypatch.setenv("FEELER_THREADS", "1")
    open_envs = set()

    class Exclusive(envs.Echo):
        def __init__(self, offset=1.0):
            assert not open_envs
            open_envs.add(self)
            self.offset = offset

        def step(self, action):
            return self.strength * action + self.offset, 0.0, False, False, {}

        def close(self):
            open_envs.discard(self)

    feeler.check(envs.create_family_config(Exclusive, "strength", "offset"))
    assert not open_envs


def test_single_threaded_batch_rejects_shared_parameter(monkeypatch):
    monkeypatch.setenv("FEELER_THREADS", "1")
    family = load_family(envs.create_family_config(envs.SharedConfig, "config.power"))
    with pytest.raises(feeler.InputError, match="share an object"), family.open_vector_env(family.parameter_space, 2):
        pass


class BoxesOnFloor(envs.Echo):
    def __init__(self, memory):
        box = '<body pos="{} 0 0.09"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
        bodies = "".join(box.format(index) for index in range(12))
        world = f'<worldbody><geom type="plane" size="20 20 1"/>{bodies}</worldbody>'
        self.model = mujoco.MjModel.from_xml_string(f'<mujoco><size memory="{memory}"/>{world}</mujoco>')
        self.data = mujoco.MjData(self.model)

    def step(self, action):
        self.data.qvel[0] = 1e12 * action[0]
        mujoco.mj_step(self.model, self.data)
        return super().step(action)


@pytest.fixture
def step_boxes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log to the working directory

    def step_with_memory(memory, action=0):
        return envs.step_batch(
            load_family(envs.create_family_config(BoxesOnFloor, arguments={"memory": memory})), action=action
        )

    return step_with_memory


@pytest.mark.parametrize("memory", ["30K", "60K"])
def test_full_mujoco_arena_raises(memory, step_boxes):
    with pytest.raises(feeler.SimulationError, match="<size memory>"):
        step_boxes(memory)


@pytest.mark.parametrize(("action", "expected"), [(0, False), (1, True)])
def test_mujoco_instability_sets_diverged(action, expected, step_boxes):
    assert step_boxes("1M", action).diverged.tolist() == [expected]
