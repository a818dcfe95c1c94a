"""A deployed agent under missing observations, resets during the probe, and a neutral action that holds."""

import functools
from unittest import mock

import jax
import jax_test_envs
import numpy as np
import onnxruntime
import pytest

import feeler
from feeler.agents.agent import Agent
from feeler.agents.flat_state import unflatten_state
from feeler.exporters.onnx import build_onnx_model
from feeler.families.loader import load_family

PENDULUM = load_family({"base": "pendulum", "horizon": 20})
LIMITS = {"probe.action_low": -0.5, "probe.action_high": 0.5, "probe.observation_high": "inf,inf,4", "probe.length": 6}
SERVO_RATE = 0.05
SERVO_TOLERANCE = SERVO_RATE + 1e-4
SERVO_MODEL = """
<mujoco>
  <option gravity="0 0 0" integrator="implicitfast"/>
  <worldbody>
    <body name="arm"><joint name="pivot" axis="0 0 1"/><geom type="capsule" size=".03" fromto="0 0 0 .4 0 0"/></body>
  </worldbody>
  <actuator><position joint="pivot" kp="40" kv="2" ctrlrange="-3 3"/></actuator>
</mujoco>
"""


class ServoObjective(feeler.Objective):
    horizon = 20

    def start(self, world, random):
        return {"qpos": world.qpos + 2.0}

    def observe(self, world, objective_state):
        return world.qpos

    def reward(self, world, objective_state, action):
        return -abs(world.qpos[:, 0])


@functools.cache
def get_limited_agent(method):
    return Agent(jax_test_envs.create_method_controller(PENDULUM, method, **LIMITS))


@functools.cache
def get_history_agent():
    return Agent(jax_test_envs.create_method_controller(PENDULUM, "history"))


@pytest.fixture(scope="module")
def servo_agent(tmp_path_factory):
    model = tmp_path_factory.mktemp("servo") / "servo.xml"
    model.write_text(SERVO_MODEL)
    family = {"mujoco": str(model), "objective": ServoObjective, "parameters": {"body.arm.mass": {"scale": [1, 2.0]}}}
    return Agent(
        jax_test_envs.create_method_controller(load_family(family), "adapt", **{"probe.action_rate": SERVO_RATE})
    )


@pytest.fixture(scope="module")
def servo_session(servo_agent):
    return onnxruntime.InferenceSession(build_onnx_model(servo_agent.controller).SerializeToString())


def run_onnx_steps(session, *steps):
    """Run a new system through (observation, applied, episode_start) steps. Returns the last outputs by name."""
    names = [port.name for port in session.get_outputs()]
    state = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32)
    for observation, applied, episode_start in steps:
        inputs = {"observation": np.float32([[observation]]), "applied": np.float32([[applied]])}
        inputs |= {"memory": state, "episode_start": np.array([episode_start])}
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        state = outputs["next_memory"]
    return {name: value[0] for name, value in outputs.items()}


def reject_observation(agent, observation=(np.nan, 0, 0), applied=None):
    with pytest.raises(feeler.InputError, match="observation"):
        agent.act(observation, applied)


@pytest.mark.parametrize("pose", [2.0, -1.0])
def test_servo_rate_limit_starts_from_observed_pose(servo_agent, pose):
    servo_agent.forget()
    assert servo_agent.act([pose])[0] == pytest.approx(pose, abs=SERVO_TOLERANCE)


def test_servo_rate_limit_starts_from_first_applied_action(servo_agent):
    servo_agent.forget()
    assert servo_agent.act([2.0], applied=[1.0])[0] == pytest.approx(1.0, abs=SERVO_TOLERANCE)


def test_servo_holds_when_reset_is_requested(servo_agent):
    servo_agent.forget()
    actions = [servo_agent.act([2.0])[0] for _ in range(jax_test_envs.TINY_SETTINGS["probe.length"] + 1)]
    assert servo_agent.wants_reset
    assert actions[-1] == actions[-2]


def test_onnx_servo_ignores_zero_placeholder_for_applied(servo_session):
    assert run_onnx_steps(servo_session, (-1.0, 0.0, True))["action"][0] == pytest.approx(-1.0, abs=SERVO_TOLERANCE)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(2.0, 0.0, True), (np.nan, 1.7, False)], 1.7),
        ([(-1.0, 0.0, True), (-1.0, np.nan, False)], -1.0),
        ([(-1.0, 0.0, True), (-1.0, 50.0, False)], -1.0),
        ([(np.nan, 0.0, True)], 2.0),
    ],
    ids=["observation", "applied", "applied out of bounds", "first step"],
)
def test_onnx_servo_holds_on_fault(servo_session, steps, expected):
    outputs = run_onnx_steps(servo_session, *steps)
    assert outputs["fault"]
    assert outputs["action"][0] == pytest.approx(expected, abs=SERVO_TOLERANCE)


def test_onnx_gap_matches_agent(servo_agent, servo_session):
    outputs = run_onnx_steps(servo_session, (2.0, 0.0, True), (np.nan, 2.0, False), (2.2, 2.0, False))
    servo_agent.forget()
    servo_agent.act([2.0])
    reject_observation(servo_agent, [np.nan], applied=[2.0])
    servo_agent.act([2.2], applied=[2.0])
    np.testing.assert_allclose(outputs["next_memory"], servo_agent._state, atol=1e-5)


@pytest.mark.parametrize("method", ["adapt", "epi", "posec"])
def test_probe_limits_continue_after_reset(method):
    agent = get_limited_agent(method)
    agent.forget()
    agent.act([1, 0, 0])
    agent.act([1, 0, 1])
    agent.reset()
    action = agent.act([0, 1, -3])
    assert agent.probing
    assert abs(action[0]) <= 0.5


@pytest.mark.parametrize("method", ["adapt", "epi"])
def test_probe_ends_despite_repeated_resets(method):
    agent = get_limited_agent(method)
    agent.forget()
    for _ in range(3 * LIMITS["probe.length"]):
        agent.reset()
        agent.act([1, 0, 0])
        if not agent.wants_reset:
            agent.act([1, 0, 1])
    assert not agent.probing


@pytest.mark.parametrize("method", ["adapt", "epi", "posec"])
@pytest.mark.parametrize("earlier_step_count", [0, 2])
def test_observation_past_limit_after_reset_aborts_probe(method, earlier_step_count):
    agent = get_limited_agent(method)
    agent.forget()
    for _ in range(earlier_step_count):
        agent.act([1, 0, 0])
    agent.reset()
    action = agent.act([1, 0, 5])
    assert action[0] == 0
    assert agent.wants_reset
    assert agent.probe_aborted
    agent.reset()
    agent.act([1, 0, 0])
    assert not agent.probing
    assert not agent.wants_reset


@pytest.mark.parametrize("method", ["adapt", "epi"])
def test_outage_does_not_consume_probe(method):
    agent = get_limited_agent(method)
    agent.forget()
    agent.act([1, 0, 0])
    for _ in range(20):
        reject_observation(agent)
    agent.act([1, 0, 0])
    assert agent.probing


@pytest.mark.parametrize(
    "invalid",
    [[1, np.nan, 0], np.ma.array([1, 0, 9], mask=[0, 0, 1]), [1, 0], "up", {"angle": 1}, None],
    ids=repr,
)
def test_rejected_observation_is_interpolated(invalid):
    agent = get_history_agent()
    agent.forget()
    expected = [agent.act([1, 0, speed], applied=[0.3]) for speed in (0.0, 1.0, 2.0)][-1]
    agent.forget()
    agent.act([1, 0, 0.0])
    reject_observation(agent, invalid, applied=[0.3])
    assert agent.act([1, 0, 2.0], applied=[0.3]) == pytest.approx(expected, abs=1e-6)


def test_gap_in_probe_trajectory_is_interpolated():
    agent = get_limited_agent("epi")
    agent.forget()
    agent.act([1, 0, 0.0])
    reject_observation(agent)
    agent.act([1, 0, 2.0])
    trajectory = unflatten_state(agent.controller, agent._state[None]).controller_state.trajectory
    np.testing.assert_allclose(trajectory.observations[0, 2:9:3], [0, 1, 2])


def test_estimate_stays_calibrated_with_dropped_observations(adapt_run):
    agent = feeler.load(adapt_run)
    rng = np.random.default_rng(0)
    env = feeler.make("pendulum", {"length": 1.0})
    covered = []
    for seed, length in enumerate(np.linspace(0.7, 5.8, 24)):
        env.task = np.array([length])
        observation = agent.probe(env, seed=seed)
        for step in range(60):
            if step and rng.random() < 0.2:
                reject_observation(agent)
            else:
                action = agent.act(observation)
            observation, *_ = env.step(action)
        low, high = agent.estimate()["parameters"]["length"]["interval"]
        covered.append(low <= length <= high)
    assert np.mean(covered) >= 0.75


@pytest.mark.parametrize("applied", [[2.5], [-100.0], np.ma.array([1.0], mask=[1])], ids=repr)
def test_invalid_applied_action_is_rejected(applied):
    with pytest.raises(feeler.InputError, match="action"):
        get_history_agent().act([1, 0, 0], applied=applied)


def test_applied_action_slightly_past_bound_is_accepted():
    assert abs(get_history_agent().act([1, 0, 0], applied=[2.05])[0]) <= 2


def test_64_bit_mode_gives_32_bit_agent(tmp_path):
    settings = {"learner.hidden": 4, "learner.envs": 4, "learner.rollout_steps": 4, "belief.hidden": 4}
    jax.config.update("jax_enable_x64", True)
    try:
        run = feeler.train("puck", steps=64, settings=settings, out=tmp_path / "run", progress=False, report=False)
        agent = feeler.load(run)
        action = agent.act(agent.probe(feeler.make("puck"), seed=0))
        assert jax.numpy.ones(1).dtype == np.float64
    finally:
        jax.config.update("jax_enable_x64", False)
    agent = feeler.load(run)
    assert action == agent.act(agent.probe(feeler.make("puck"), seed=0))


def test_probe_sends_neutral_action_before_raising_on_invalid_observation():
    env = mock.Mock()
    env.reset.return_value = np.float32([1, 0, 0.3]), {}
    env.step.return_value = np.float32([np.nan, 0, 0]), 0.0, False, False, {}
    with pytest.raises(feeler.InputError, match="not finite"):
        get_limited_agent("adapt").probe(env)
    probe_action, last_action = (call.args[0] for call in env.step.call_args_list)
    assert probe_action != 0
    assert last_action == 0
