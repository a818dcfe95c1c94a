"""Servo and tendon parameters against recompiled models, and pushes and applied forces against momentum."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from test_mujoco_parameters import StateObjective, load_xml_family, simulate_tasks, simulate_xml

import feeler
from feeler.families.loader import load_family
from feeler.simulators.vector_env import VectorEnv
from feeler.utils.errors import InputError

ARM_XML = """<mujoco><option integrator="{integrator}"/><worldbody><body name="link"><joint name="elbow" axis="0 1 0"/>
<geom type="capsule" size=".02" fromto="0 0 0 .3 0 0" mass=".5"/></body></worldbody>
<tendon><fixed name="cord" {tendon}><joint joint="elbow" coef="1"/></fixed></tendon>
<actuator><{actuator} joint="elbow"/></actuator></mujoco>"""
POSITION = 'position ctrlrange="-2 2"'
SLED_XML = """<mujoco><option gravity="0 0 0" timestep=".01"/><worldbody>
<body name="base"><freejoint/><geom size=".1" mass="2" contype="0"/>
<body name="load" pos=".3 0 .2"><joint name="hinge"/><geom size=".1" pos=".1 0 0" mass="1" contype="0"/></body></body>
</worldbody><actuator><motor joint="hinge" ctrlrange="-1 1"/></actuator></mujoco>"""
SLIDER_XML = """<mujoco><option timestep=".01"/><worldbody>
<body name="cart"><joint name="rail" type="slide" axis="1 0 0"/>
<geom size=".1" mass="2"/></body></worldbody><tendon><fixed name="cord"><joint joint="rail" coef="1"/></fixed></tendon>
<actuator>{actuator}</actuator></mujoco>"""
MOTOR = '<motor joint="rail" ctrlrange="-1 1" gear="0"/>'
SERVO = '<position joint="rail" ctrlrange="-1 1" kp="20" forcerange="-3 3" timeconst=".05"/>'


class Drift(StateObjective):
    frame_skip = 2
    push_interval = 0.1


class Thruster(Drift):
    """Applies a force of 4 N times the previous action."""

    def update(self, world, memo, random):
        return {"xfrc_applied": world.body_forces({"cart": world.action * np.array([[4.0, 0, 0]])})}


def load_model_family(directory, xml, objective, ranges):
    (directory / "model.xml").write_text(xml)
    parameters = {name: {"range": bounds} for name, bounds in ranges.items()}
    return load_family({"mujoco": str(directory / "model.xml"), "objective": objective, "parameters": parameters})


def run_steps(vector_env, state, actions):
    observations = []
    for action in actions:
        state, result = vector_env.compile(VectorEnv.step)(vector_env, state, action)
        observations.append(result.observation)
    return state, np.array(observations)


@pytest.mark.parametrize(
    ("name", "actuator", "tendon", "nominal", "value"),
    [
        ("actuator.elbow.kp", POSITION + ' kp="{}" kv="1.5"', "", 50, 20),
        ("actuator.elbow.kv", POSITION + ' kp="50" kv="{}"', "", 1.5, 0.5),
        ("actuator.elbow.kv", POSITION + ' kp="50" kv="{}"', "", 0, 0.5),
        ("actuator.elbow.kv", 'velocity ctrlrange="-2 2" kv="{}"', "", 1.5, 0.5),
        ("actuator.elbow.kv", 'damper ctrlrange="0 2" kv="{}"', "", 1.5, 0.5),
        ("actuator.elbow.kp", 'pid posrange="-2 2" velrange="-1 1" kp="{}" kv="1" ki="9"', "", 50, 20),
        ("actuator.elbow.kv", 'pid posrange="-2 2" velrange="-1 1" kp="9" kv="{}" ki="9"', "", 1.5, 0.5),
        ("actuator.elbow.forcerange", POSITION + ' kp="50" kv="1" forcerange="-{0} {0}"', "", 3, 1),
        ("actuator.elbow.forcerange", POSITION + ' kp="50" forcerange="-{} 0"', "", 3, 1),
        ("actuator.elbow.timeconst", POSITION + ' kp="50" timeconst="{}"', "", 0.1, 0.02),
        ("tendon.cord.stiffness", POSITION, 'stiffness="{}" damping=".1"', 0, 5),
        ("tendon.cord.damping", POSITION, 'stiffness="2" damping="{}"', 0, 0.3),
    ],
)
def test_parameter_matches_recompiled_model(tmp_path, name, actuator, tendon, nominal, value):
    template = ARM_XML.format(integrator="implicitfast", actuator=actuator, tendon=tendon)
    expected = [simulate_xml(template.format(number)) for number in (nominal, value)]
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    for key, unit in {"range": 1, "scale": nominal}.items():
        if unit:
            tasks = np.array([nominal, value]) / unit
            family = load_xml_family(tmp_path / "arm.xml", template.format(nominal), {name: {key: sorted(tasks)}})
            assert family.backend.get_nominal_value(name) == nominal
            np.testing.assert_allclose(simulate_tasks(family, tasks[:, None]), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("actuator", "names", "message"),
    [
        (MOTOR, ["actuator.rail.kp"], "servos have it"),
        (MOTOR, ["actuator.rail.forcerange"], "no force limit"),
        (MOTOR, ["actuator.rail.timeconst"], "action.lag"),
        (SERVO, ["actuator.rail.gain", "actuator.rail.kv"], "both set"),
    ],
)
def test_invalid_actuator_parameter_is_rejected(tmp_path, actuator, names, message):
    with pytest.raises(InputError, match=message):
        feeler.check(
            load_model_family(tmp_path, SLIDER_XML.format(actuator=actuator), Drift, dict.fromkeys(names, (1, 2)))
        )


def test_servo_keeps_its_start_pose_through_gain_dead_band_and_lag(tmp_path):
    class Offset(Drift):
        def start(self, world, random):
            return {"qpos": world.pose({"rail": 0.4})}

    family = load_model_family(tmp_path, SLIDER_XML.format(actuator=SERVO), Offset, {})
    env = feeler.make(family, {"action.gain": 2, "action.deadband": 0.1, "action.lag": 0.2, "action.delay": 3})
    env.reset(seed=0)
    speeds = [abs(env.step(np.ones(1))[0][1]) for _ in range(4)]
    assert max(speeds[:3]) < 1e-6 < speeds[3]


def test_push_changes_a_free_robots_velocity_by_its_size(tmp_path):
    family = load_model_family(tmp_path, SLED_XML, Drift, {"body.base.push": [0, 1], "body.load.mass": [1, 3]})
    tasks = np.array([[0.7, 3], [0.7, 1], [0.7, 1], [0, 1]])
    actions = np.zeros((300, 4, 1))
    with family.open_vector_env(family.parameter_space, 4) as vector_env:
        state, _ = run_steps(vector_env, vector_env.start(tasks, np.array([0, 0, 1, 0], np.uint32)), actions[:5])
        snapshot = vector_env.take_snapshot(state)
        _, observations = run_steps(vector_env, state, actions)
        _, repeated = run_steps(vector_env, vector_env.restore_snapshot(snapshot, tasks), actions[:40])
    np.testing.assert_array_equal(repeated, observations[:40])
    changes = np.diff(observations[..., 8:], axis=0)
    sizes = np.linalg.norm(changes[..., :2], axis=2)
    is_pushed = sizes > 0.01
    np.testing.assert_allclose(sizes, 0.7 * is_pushed, atol=1e-4)
    assert np.abs(changes[..., 2:]).max() < 1e-4
    assert is_pushed.mean(axis=0) == pytest.approx([0.2, 0.2, 0.2, 0], abs=0.06)
    assert np.abs(changes[is_pushed][:, :2].mean(axis=0)).max() < 0.15
    assert (is_pushed[:, 0] == is_pushed[:, 1]).all()
    assert (is_pushed[:, 1] != is_pushed[:, 2]).any()


def test_push_is_refused_in_a_gymnasium_environment():
    with pytest.raises(InputError, match=r"body\.cart\.push needs a model that Feeler steps"):
        load_family({"gymnasium": "InvertedPendulum-v5", "parameters": {"body.cart.push": {"range": [0, 1]}}})


def test_force_from_update_acts_in_the_next_step_and_survives_a_snapshot_but_not_a_reset(tmp_path):
    family = load_model_family(tmp_path, SLIDER_XML.format(actuator=MOTOR), Thruster, {})
    tasks, seeds = np.zeros((2, 0)), np.zeros(2, np.uint32)
    with family.open_vector_env(family.parameter_space, 2) as vector_env:
        state, first = run_steps(vector_env, vector_env.start(tasks, seeds), np.full((1, 2, 1), 0.5))
        snapshot = vector_env.take_snapshot(state)
        run_steps(vector_env, state, -np.ones((1, 2, 1)))
        state = vector_env.reset(vector_env.restore_snapshot(snapshot, tasks), np.array([False, True]), tasks, seeds)
        _, later = run_steps(vector_env, state, np.zeros((2, 2, 1)))
    assert not first.any()
    np.testing.assert_allclose(later[..., 1], [[0.02, 0], [0.02, 0]], atol=1e-7)  # 2 N on 2 kg for 0.02 s


def test_force_of_the_wrong_shape_is_rejected(tmp_path):
    class WrongShape(Drift):
        def update(self, world, memo, random):
            return {"xfrc_applied": world.action}

    with pytest.raises(InputError, match=r"shape of world\.xfrc_applied"):
        load_model_family(tmp_path, SLIDER_XML.format(actuator=MOTOR), WrongShape, {})


@pytest.mark.slow
def test_mjx_matches_mujoco(tmp_path):
    ranges = {
        "body.cart.push": [0.1, 0.3],
        "body.cart.mass": [1, 3],
        "actuator.rail.kp": [10, 30],
        "actuator.rail.kv": [0, 5],
        "actuator.rail.forcerange": [1, 5],
        "actuator.rail.timeconst": [0.02, 0.1],
        "tendon.cord.stiffness": [0, 20],
        "tendon.cord.damping": [0, 5],
        "action.lag": [0, 0.1],
        "action.deadband": [0, 0.1],
        "observation.delay": [0, 2],
    }
    family = load_model_family(tmp_path, SLIDER_XML.format(actuator=SERVO), Thruster, ranges)
    rng = np.random.default_rng(0)
    tasks = family.parameter_space.sample_tasks(rng, 4).astype(np.float32)
    actions = family.spaces.actions.sample_actions(rng, 40, 4)
    results = []
    with jax.numpy_rank_promotion("allow"):  # MJX relies on it
        for backend in (family.backend, family.backend.select_training_backend({"mujoco.backend": "mjx"})):
            with replace(family, backend=backend).open_vector_env(family.parameter_space, 4) as vector_env:
                state = vector_env.compile(VectorEnv.start)(vector_env, tasks, np.arange(4, dtype=np.uint32))
                results.append(run_steps(vector_env, state, actions)[1])
    np.testing.assert_allclose(*results, atol=1e-4)


def test_mjx_refuses_a_kv_that_it_would_integrate_differently(tmp_path):
    from feeler.simulators.mujoco.mjx import MjxSimulation

    xml = ARM_XML.format(integrator="implicitfast", actuator=POSITION + ' forcerange="-1 1"', tendon="")
    family = load_model_family(tmp_path, xml, Drift, {"actuator.elbow.kv": [0, 1]})
    host = family.backend.create_simulation(family.parameter_space, 1, family.spaces)
    with pytest.raises(InputError, match="MJX damps the actuator elbow"):
        MjxSimulation(host, family.parameter_space)
