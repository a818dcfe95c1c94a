"""The neutral action of a family, and the delay queue that it fills."""

from dataclasses import replace

import gymnasium
import jax
import mujoco
import numpy as np
import pytest

import feeler
from feeler.families.loader import load_family
from feeler.simulators.vector_env import VectorEnv

START_ANGLE = 1.5
POSITION = '<position joint="elbow" kp="50" kv="1.5" ctrlrange="-2.5 2.5" {}/>'
SERVO = POSITION.format("")
MOTOR = '<motor joint="elbow" ctrlrange="-1 1"/>'
DELAY = {"action.delay": {"range": [0, 3]}}


def create_xml(actuators, joint_type="hinge"):
    return f"""<mujoco><option gravity="0 0 0" integrator="implicitfast"/><worldbody><body>
      <joint name="elbow" type="{joint_type}" axis="0 1 0"/><geom size=".1" pos=".3 0 0" mass="0.5"/>
    </body></worldbody><actuator>{actuators}</actuator></mujoco>"""


class FixedStart(feeler.Objective):
    horizon = 50
    frame_skip = 10

    def start(self, world, random):
        return {"qpos": world.qpos + START_ANGLE}

    def observe(self, world, memo):
        return world.qpos

    def reward(self, world, memo, action):
        return world.qvel[:, 0]


class HiddenRandomStart(FixedStart):
    def start(self, world, random):
        return {"qpos": random.uniform(-2, 2)}

    def observe(self, world, memo):
        return world.qvel


class SineCosine(FixedStart):
    def observe(self, world, memo):
        return np.hstack([world.qvel, np.cos(world.qpos), np.sin(world.qpos)])


class GoalFromPose(FixedStart):
    def begin(self, world, random):
        return {"goal": world.qpos + 0.3}

    def observe(self, world, memo):
        return np.hstack([memo["goal"], np.degrees(world.qpos) - 90])


class BallStart(FixedStart):
    def start(self, world, random):
        return {"qpos": np.array([0.8, 0, 0.6, 0])}


@pytest.fixture
def create_family(tmp_path):
    def create(actuators=SERVO, objective=FixedStart, joint_type="hinge", **keys):
        (tmp_path / "arm.xml").write_text(create_xml(actuators, joint_type))
        return load_family({"mujoco": str(tmp_path / "arm.xml"), "objective": objective, "parameters": DELAY} | keys)

    return create


def measure_motion_during_delay(family, task=None):
    env = feeler.make(family, {"action.delay": 3} | (task or {}))
    start, _ = env.reset(seed=1)
    return max(np.abs(env.step(env.action_space.high)[0] - start).max() for _ in range(3))


def get_initial_action(family, observation):
    return family.neutral_action.get_initial_action(family.spaces.actions, np.array([observation]))[0]


@pytest.mark.parametrize(
    "actuator",
    [
        SERVO,
        POSITION.format('gear="0.5"'),
        POSITION.format('timeconst="0.05"'),
        POSITION.format('delay="0.01" nsample="6"'),
        '<general joint="elbow" gainprm="2" biastype="affine" biasprm="10 -50 -1" ctrlrange="0 255"/>',
        '<intvelocity joint="elbow" kp="50" actrange="-3 3" ctrlrange="-1 1"/>',
        '<pid joint="elbow" kp="50" slewmax="3" posrange="-2 2" velrange="-1 1"/>',
        '<dcmotor joint="elbow" motorconst="1" resistance="1" input="pos" controller="9 0 0 3" ctrlrange="-2 2"/>',
    ],
)
def test_servo_keeps_start_pose_during_delay(create_family, actuator):
    assert measure_motion_during_delay(create_family(actuator)) < 1e-5


@pytest.mark.parametrize("chart", ["expmap", "quat"])
def test_orientation_servo_keeps_start_pose_during_delay(create_family, chart):
    actuator = f'<orientation joint="elbow" kp="5" input="{chart}" ctrlrange="-2 2"/>'
    assert measure_motion_during_delay(create_family(actuator, BallStart, "ball")) < 1e-5


def test_servo_keeps_unobserved_start_pose_during_delay(create_family):
    assert measure_motion_during_delay(create_family(objective=HiddenRandomStart)) < 1e-4


def test_action_gain_does_not_move_servo_during_delay(create_family):
    assert measure_motion_during_delay(create_family(), {"action.gain": 0.5}) < 1e-5


def test_mjx_delay_queue_contains_start_pose(create_family):
    family = create_family(objective=HiddenRandomStart)
    with jax.numpy_rank_promotion("allow"):
        family = replace(family, backend=family.backend.select_training_backend({"mujoco.backend": "mjx"}))
        with family.open_vector_env(family.parameter_space, 2) as vector_env:
            state = vector_env.compile(VectorEnv.start)(vector_env, np.full((2, 1), 3.0), np.arange(2, dtype=np.uint32))
    inner, queue = state.simulation_state
    np.testing.assert_allclose(queue[:, :, 0], np.tile(inner.data["qpos"], 3), atol=1e-6)


def test_only_position_servos_hold_by_default(create_family):
    assert create_family(MOTOR + SERVO).neutral_action.hold == (False, True)


def test_holding_value_is_mean_start_pose(create_family):
    assert create_family().neutral_action.values == pytest.approx((START_ANGLE,))


@pytest.mark.parametrize(
    ("objective", "observation"),
    [
        (FixedStart, [-0.7]),
        (SineCosine, [0, np.cos(-0.7), np.sin(-0.7)]),
        (GoalFromPose, [2.0, np.degrees(-0.7) - 90]),
    ],
)
def test_initial_action_keeps_pose_that_training_never_starts_from(create_family, objective, observation):
    assert get_initial_action(create_family(objective=objective), observation) == pytest.approx([-0.7], abs=1e-4)


def test_unobserved_pose_has_no_readout(create_family):
    assert create_family(objective=HiddenRandomStart).neutral_action.readouts == ()


def test_declared_list_overrides_servo_default(create_family):
    neutral_action = create_family(SERVO + SERVO, neutral_action=[0.25, "hold"]).neutral_action
    assert (neutral_action.values, neutral_action.hold) == ((0.25, START_ANGLE), (False, True))


class MujocoArm(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, is_incremental=False):
        self.model = mujoco.MjModel.from_xml_string(create_xml(SERVO))
        self.data = mujoco.MjData(self.model)
        self.is_incremental = is_incremental

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = START_ANGLE
        return np.array([0, START_ANGLE]), {}

    def step(self, action):
        self.data.ctrl[:] = 2 * action + self.is_incremental * self.data.qpos
        mujoco.mj_step(self.model, self.data, 10)
        return np.concatenate([action, self.data.qpos]), 0.0, False, False, {}


def test_gymnasium_mujoco_servo_holds_by_default():
    family = load_family({"gymnasium": MujocoArm, "horizon": 9})
    assert get_initial_action(family, [0.9, -0.7]) == pytest.approx([-0.35], abs=1e-4)


def test_incremental_gymnasium_action_does_not_hold():
    family = load_family({"gymnasium": MujocoArm, "horizon": 9, "arguments": {"is_incremental": True}})
    assert family.neutral_action.hold == (False,)


class Valve(gymnasium.Env):
    """The opening follows the action at a limited speed. The observation is the last action and the opening in %."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.opening = 0.8
        return np.array([0, 100 * self.opening]), {}

    def step(self, action):
        self.opening += np.clip(0.5 * (action[0] - self.opening), -0.02, 0.02)
        return np.array([action[0], 100 * self.opening]), 0.0, False, False, {}


class Stepper(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, first=-1):
        self.action_space = gymnasium.spaces.Discrete(3, start=first)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.array([action], float), 0.0, False, False, {}


def test_declared_hold_finds_start_keeping_action():
    family = load_family({"gymnasium": Valve, "horizon": 60, "neutral_action": "hold"})
    assert family.neutral_action.values == pytest.approx((0.8,), abs=1e-4)


def test_declared_hold_reads_pose_from_observation():
    family = load_family({"gymnasium": Valve, "horizon": 60, "neutral_action": "hold"})
    assert get_initial_action(family, [0, 30]) == pytest.approx([0.3], abs=1e-3)


@pytest.mark.parametrize(
    ("environment", "keys", "expected"),
    [
        (Valve, {"neutral_action": 0.25}, 0.25),
        (Valve, {}, 0),
        (Stepper, {}, 0),
        (Stepper, {"neutral_action": -1}, -1),
        (Stepper, {"neutral_action": "hold", "arguments": {"first": -2}}, 0),
    ],
)
def test_delay_queue_contains_neutral_action(environment, keys, expected):
    env = feeler.make({"gymnasium": environment, "horizon": 9} | keys, {"action.delay": 1})
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0][0] == expected


@pytest.mark.parametrize(
    ("base", "setting", "message"),
    [
        ("pendulum", 2.5, r"neutral_action is 2.5 for action 0, whose bounds are \[-2, 2\]"),
        ("pendulum", [0, 0], "neutral_action has 2 entries, but the action has 1"),
        ("pendulum", "keep", "neutral_action = 'keep' is not valid: expected \"hold\""),
        ("pendulum", True, "neutral_action = True is not valid"),
        ("pendulum", float("nan"), "neutral_action = nan is not valid"),
        ("cartpole", 0.5, "Use an integer from 0 to 1"),
        ("cartpole", 2, "Use an integer from 0 to 1"),
    ],
)
def test_invalid_neutral_action_raises(base, setting, message):
    with pytest.raises(feeler.InputError, match=message):
        load_family({"base": base, "neutral_action": setting})
