"""Setting a parameter must give the same physics as compiling a model with that value."""

import itertools

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeler
from feeler.families.loader import load_family
from feeler.simulators.mujoco.backend import resolve_model_path


class StateObjective(feeler.Objective):
    horizon = 1000

    def observe(self, world, memo):
        return world.xp.concat([world.qpos, world.qvel], axis=1)

    def reward(self, world, memo, action):
        return world.time


def read_gymnasium_xml(file_name):
    return resolve_model_path(f"gymnasium:{file_name}", None).read_text()


def load_xml_family(path, xml, parameters):
    path.write_text(xml)
    return load_family({"mujoco": str(path), "objective": StateObjective, "parameters": parameters})


def sample_controls(model, step_count):
    return np.random.default_rng(0).uniform(*model.actuator_ctrlrange.T, (step_count, model.nu))


def start_vector_env(family, tasks):
    with family.open_vector_env(family.parameter_space, len(tasks)) as vector_env:
        return vector_env, vector_env.start(np.array(tasks, float), np.zeros(len(tasks), np.uint32))


def simulate_tasks(family, tasks, step_count=50):
    """Return the final `qpos` and `qvel` of each task, in float64."""
    vector_env, state = start_vector_env(family, tasks)
    batch = vector_env.simulation.batch
    for control in sample_controls(batch.model, step_count):
        state, _ = vector_env.step(state, np.tile(control, (len(tasks), 1)))
    return np.hstack([batch.qpos, batch.qvel])


def simulate_xml(xml, step_count=50):
    """Return the final `qpos` and `qvel` of the model `xml` in plain MuJoCo."""
    model = mujoco.MjModel.from_xml_string(xml)
    data = mujoco.MjData(model)
    for control in sample_controls(model, step_count):
        data.ctrl = control
        mujoco.mj_step(model, data)
    return np.concatenate([data.qpos, data.qvel])


def replace_substrings(xml, *replacements):
    """`replacements` alternates between an old string and its new string."""
    for old, new in itertools.batched(replacements, 2, strict=True):
        assert old in xml, old
        xml = xml.replace(old, new)
    return xml


def test_mass_applies_only_to_its_environment(tmp_path):
    xml = read_gymnasium_xml("hopper.xml")
    family = load_xml_family(tmp_path / "model.xml", xml, {"body.torso.mass": {"scale": [0.5, 2.5]}})
    nominal = simulate_xml(xml, 200)
    doubled = simulate_xml(replace_substrings(xml, 'name="torso_geom"', 'name="torso_geom" density="2000"'), 200)
    assert np.abs(doubled - nominal).max() > 1e-2
    actual = simulate_tasks(family, [[1], [2], [1]], 200)
    np.testing.assert_allclose(actual, [nominal, doubled, nominal], atol=1e-8, rtol=0)


ROBOT_XML = """
<mujoco>
  <option gravity="0 0 -9.81" wind="0 0 0" density="30" viscosity="0.01" timestep="0.004"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1" friction="0.01"/>
    <body name="arm" pos="0 0 0.6">
      <joint name="shoulder" axis="0 1 0" damping="0.1" armature="0.02" stiffness="1.5" frictionloss="0.03"/>
      <geom name="upper" type="capsule" fromto="0 0 0 0.3 0 0.4" size="0.03"/>
      <geom name="motor" type="cylinder" size="0.05 0.02" pos="0 0.05 0" euler="70 0 0" mass="0.4"/>
      <geom name="knob" type="ellipsoid" size="0.02 0.03 0.04" pos="0.3 0.05 0.4" euler="10 20 30"/>
      <body name="forearm" pos="0.3 0 0.4">
        <joint name="elbow" axis="1 0 1" damping="0.25"/>
        <geom name="slat" type="box" size="0.01 0.1 0.02" pos="0 0.1 0"/>
        <body name="hand" pos="0 0.22 0"><geom name="palm" size="0.035"/></body>
      </body>
    </body>
    <body name="puck" pos="1 0 0.045" euler="0 25 0">
      <freejoint name="loose"/>
      <inertial pos="0 0 0" mass="0.5" diaginertia="0.001 0.002 0.002"/>
      <geom name="puck" type="box" size="0.05 0.04 0.02" friction="0.6"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" ctrlrange="-1 1" gear="3"/>
    <position name="servo" joint="elbow" ctrlrange="-1 1" kp="2" kv="0.1"/>
  </actuator>
</mujoco>
"""


@pytest.mark.parametrize(
    ("name", "kind", "value", "replacements"),
    [
        ("body.hand.mass", "range", 0.9, ('size="0.035"', 'size="0.035" mass="0.9"')),
        ("body.puck.com.x", "range", 0.03, ('<inertial pos="0 0 0"', '<inertial pos="0.03 0 0"')),
        ("body.arm.length", "range", 1.0, ("0.3 0 0.4", "0.6 0 0.8", "0.3 0.05 0.4", "0.6 0.05 0.8")),
        ("body.forearm.length", "scale", 2, ('0.1 0.02" pos="0 0.1 0"', '0.2 0.02" pos="0 0.2 0"', "0.22", "0.44")),
        ("geom.palm.size", "range", 0.07, ('size="0.035"', 'size="0.07"')),
        ("geom.knob.size", "scale", 2, ("0.02 0.03 0.04", "0.04 0.06 0.08")),
        ("geom.motor.size.1", "range", 0.2, ('size="0.05 0.02"', 'size="0.05 0.2"')),
        ("geom.upper.size.0", "scale", 2, ('size="0.03"', 'size="0.06"')),
        ("geom.puck.size.0", "range", 0.06, ("0.05 0.04 0.02", "0.06 0.04 0.02")),
        ("geom.puck.friction", "range", 0.02, ('friction="0.6"', 'friction="0.02"')),
        ("joint.shoulder.damping", "scale", 9, ('damping="0.1"', 'damping="0.9"')),
        ("joint.loose.damping", "range", 0.3, ('<freejoint name="loose"', '<joint type="free" damping="0.3"')),
        ("joint.shoulder.armature", "range", 0.5, ('armature="0.02"', 'armature="0.5"')),
        ("joint.shoulder.stiffness", "scale", 4, ('stiffness="1.5"', 'stiffness="6"')),
        ("joint.shoulder.frictionloss", "range", 0.7, ('frictionloss="0.03"', 'frictionloss="0.7"')),
        ("joint.elbow.frictionloss", "range", 0.2, ('damping="0.25"', 'damping="0.25" frictionloss="0.2"')),
        ("actuator.shoulder.gain", "scale", 2, ('gear="3"', 'gear="6"')),
        ("actuator.servo.gain", "range", 6, ('kp="2" kv="0.1"', 'kp="6" kv="0.3"')),
        ("gravity", "range", 3.7, ("-9.81", "-3.7")),
        ("gravity.x", "range", 2, ("0 0 -9.81", "2 0 -9.81")),
        ("wind.y", "range", -4, ('wind="0 0 0"', 'wind="0 -4 0"')),
        ("viscosity", "scale", 50, ('viscosity="0.01"', 'viscosity="0.5"')),
        ("density", "range", 900, ('density="30"', 'density="900"')),
    ],
)
def test_parameter_matches_recompiled_model(tmp_path, name, kind, value, replacements):
    family = load_xml_family(tmp_path / "model.xml", ROBOT_XML, {name: {kind: [value, value]}})
    expected = simulate_xml(replace_substrings(ROBOT_XML, *replacements), 80)
    assert np.abs(expected - simulate_xml(ROBOT_XML, 80)).max() > 1e-4
    np.testing.assert_allclose(simulate_tasks(family, [[value]], 80)[0], expected, atol=2e-6)


@pytest.fixture(scope="module")
def arm_family(tmp_path_factory):
    parameters = load_family("pusher").config.parameters
    return load_xml_family(
        tmp_path_factory.mktemp("arm") / "model.xml", read_gymnasium_xml("pusher_v5.xml"), parameters
    )


@settings(max_examples=8)
@given(st.floats(0.2, 0.6), st.floats(0.1, 0.5))
def test_arm_lengths_match_recompiled_model(arm_family, upper_arm_length, forearm_length):
    xml = read_gymnasium_xml("pusher_v5.xml")
    # A new length may equal an old one, so each is written with a suffix that no later replacement matches.
    for old, new in [(0.4, upper_arm_length), (0.291, forearm_length), (0.321, forearm_length + 0.03)]:
        xml = replace_substrings(xml, f'{old} 0 0"', f'{new} 0 0.0"')
    actual = simulate_tasks(arm_family, [[upper_arm_length, forearm_length]])[0]
    np.testing.assert_allclose(actual, simulate_xml(xml), atol=1e-7)


def test_explicit_inertia_scales_like_uniform_density(tmp_path):
    geom = '<geom name="slat" type="box" size="0.01 0.1 0.02" pos="0 0.1 0"/>'
    inertia = " ".join(str(0.16 / 3 * x) for x in (0.1**2 + 0.02**2, 0.01**2 + 0.02**2, 0.01**2 + 0.1**2))
    xml = replace_substrings(ROBOT_XML, geom, f'{geom}<inertial pos="0 0.1 0" mass="0.16" diaginertia="{inertia}"/>')
    parameters = {"body.forearm.length": {"scale": [1, 2]}}
    actual = simulate_tasks(load_xml_family(tmp_path / "explicit.xml", xml, parameters), [[1.7]])
    expected = simulate_tasks(load_xml_family(tmp_path / "uniform.xml", ROBOT_XML, parameters), [[1.7]])
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_resizing_changes_only_one_body_mass_under_settotalmass():
    family = load_family({"base": "half-cheetah", "parameters": {"geom.head.size": {"scale": [1, 2]}}})
    vector_env, _ = start_vector_env(family, [[1], [2]])
    nominal_masses, resized_masses = vector_env.simulation.batch.expand("body_mass")
    head_volume = np.pi * 0.046**2 * (0.3 + 4 / 3 * 0.046)
    torso_volume = head_volume + np.pi * 0.046**2 * (1 + 4 / 3 * 0.046)
    assert nominal_masses.sum() == pytest.approx(14)
    np.testing.assert_array_equal(resized_masses[2:], nominal_masses[2:])
    assert resized_masses[1] / nominal_masses[1] == pytest.approx(1 + 7 * head_volume / torso_volume)


PLATFORM_XML = """
<mujoco><worldbody>
  <geom name="platform" type="box" size="0.02 0.02 0.01"/>
  <geom size="0.01" pos="3 0 0"/>
  <body pos="0.15 0 0.3"><freejoint/><geom size="0.03"/></body>
  <body pos="2 0 0"><joint name="j"/><geom size="0.01" pos="0.1 0 0"/></body>
</worldbody><actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>
"""


def test_resized_static_geom_collides_at_new_size(tmp_path):
    family = load_xml_family(tmp_path / "model.xml", PLATFORM_XML, {"geom.platform.size.0": {"range": [0.02, 0.25]}})
    ball_heights = simulate_tasks(family, [[0.02], [0.25]], 500)[:, 2]
    assert ball_heights[0] < -1
    assert ball_heights[1] == pytest.approx(0.04, abs=1e-3)


def test_factors_do_not_accumulate_over_resets():
    family = load_family({"base": "hopper", "parameters": {"body.torso.mass": {"scale": [0.5, 2]}}})
    nominal_mass = family.backend.get_nominal_value("body.torso.mass")
    vector_env, state = start_vector_env(family, [[1]])
    batch = vector_env.simulation.batch
    for factor in [*np.random.default_rng(0).uniform(0.5, 2, 100), 1.0]:
        state = vector_env.reset(state, np.ones(1, bool), np.array([[factor]]), state.seeds)
        assert batch.expand("body_mass")[0, 1] == factor * nominal_mass
    np.testing.assert_array_equal(batch.get_model(0).body_inertia, batch.model.body_inertia)


@pytest.fixture(scope="module")
def wildcard_family():
    parameters = {
        "body.*.mass": {"scale": [1, 2]},
        "body.leg.mass": {"range": [1, 9]},
        "joint.*.damping": {"scale": [1, 3], "tied": True},
    }
    return load_family({"base": "hopper", "parameters": parameters})


@pytest.fixture(scope="module")
def wildcard_model(wildcard_family):
    vector_env, _ = start_vector_env(wildcard_family, [[1, 2, 1, 7, 3]])
    return vector_env.simulation.batch.get_model(0)


def test_wildcard_expands_unless_tied(wildcard_family):
    expected = ("body.torso.mass", "body.thigh.mass", "body.foot.mass", "body.leg.mass", "joint.*.damping")
    assert wildcard_family.parameter_space.names == expected


def test_tied_parameter_scales_every_match(wildcard_model):
    assert wildcard_model.dof_damping.tolist() == [0, 0, 0, 3, 3, 3]


def test_full_name_overrides_wildcard(wildcard_family, wildcard_model):
    nominal_thigh_mass = wildcard_family.backend.get_nominal_value("body.thigh.mass")
    assert wildcard_model.body_mass[2:4].tolist() == pytest.approx([2 * nominal_thigh_mass, 7])


def test_wildcard_pins_every_match(wildcard_family):
    assert wildcard_family.pin_parameters({"body.t*.mass": 1.5}).low[:3].tolist() == [1.5, 1.5, 1]


def write_robot_family(directory, parameter_name):
    """Write a family whose model has an include and a mesh to `directory`/robot, and return its relative path."""
    files = {
        "parts/tip.obj": "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
        "motors.xml": '<mujoco><actuator><motor joint="j" ctrlrange="0 3"/></actuator></mujoco>',
        "robot.xml": (
            '<mujoco><include file="motors.xml"/><asset><mesh name="tip" file="parts/tip.obj"/></asset><worldbody>'
            '<body name="lever"><joint name="j" axis="0 1 0"/><geom name="tip" type="mesh" mesh="tip"/></body>'
            "</worldbody></mujoco>"
        ),
        "task.py": f"from {__name__} import StateObjective\n",
        "family.toml": (
            'mujoco = "robot.xml"\nobjective = "task.py:StateObjective"\n'
            f'[parameters]\n"{parameter_name}".scale = [1, 2]'
        ),
    }
    (directory / "robot/parts").mkdir(parents=True)
    for name, text in files.items():
        (directory / "robot" / name).write_text(text)
    return "robot/family.toml"


def test_check_accepts_model_with_external_files(cli, tmp_path):
    status, stdout, _ = cli("check", write_robot_family(tmp_path, "body.lever.mass"))
    assert status == 0
    assert "1 continuous action" in stdout


def test_action_limits_come_from_included_file(tmp_path):
    assert feeler.make(tmp_path / write_robot_family(tmp_path, "body.lever.mass")).action_space.high == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("body.levre.mass", "Unknown body 'levre'. Did you mean 'lever'? The choices are: lever."),
        ("body.lever.weight", "body.lever.mass"),
        ("geom.tip.size", "geom.tip.size cannot vary: the geom is a mesh"),
        ("body.lever.length", "no capsule, cylinder or box"),
        ("joint.j.damping", "nominally 0"),
    ],
)
def test_check_reports_invalid_parameter(cli, tmp_path, name, message):
    status, _, stderr = cli("check", write_robot_family(tmp_path, name))
    assert status == 2
    assert message in stderr
    assert "family.toml" in stderr
