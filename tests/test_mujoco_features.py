"""Model features that MuJoCo's batch or MJX would otherwise get wrong without an error."""

import jax
import mujoco
import numpy as np
import pytest

import feeler
from feeler.families.loader import load_family

MOTOR = '<motor joint="slide" ctrlrange="-1 1" {}/>'
MODEL_XML = """<mujoco>{header}<worldbody><geom type="plane" size="9 9 1"/>{bodies}
  <body pos="0 0 2"><joint name="slide" type="slide" axis="1 0 0" {joint}/><geom size=".1" mass="2" {geom}/></body>
</worldbody><actuator>{actuator}</actuator></mujoco>"""
BOXES = "".join(f'<body pos="{i} 1 .15"><freejoint/><geom type="box" size=".1 .1 .1"/></body>' for i in range(12))


@pytest.fixture
def create_family(tmp_path):
    def load_slider_family(field="qpos", **parts):
        class FieldObjective(feeler.Objective):
            horizon = 50
            frame_skip = 10

            def observe(self, world, memo):
                return getattr(world, field)

            def reward(self, world, memo, action):
                return world.qvel[:, 0]

        defaults = {"header": "", "bodies": "", "joint": "", "geom": "", "actuator": MOTOR.format("")}
        (tmp_path / "model.xml").write_text(MODEL_XML.format(**defaults | parts))
        return load_family({"mujoco": str(tmp_path / "model.xml"), "objective": FieldObjective})

    return load_slider_family


def simulate_max_action(family, step_count=20):
    env = feeler.make(family)
    env.reset(seed=0)
    return [env.step(env.action_space.high) for _ in range(step_count)][-1]


@pytest.mark.parametrize("memory", ["30K", "60K"])
def test_full_arena_raises(create_family, memory):
    with pytest.raises((feeler.InputError, feeler.SimulationError), match="<size memory>"):
        simulate_max_action(create_family(header=f'<size memory="{memory}"/>', bodies=BOXES))


def test_simulation_preserves_log_configuration(create_family):
    config = mujoco.MjLogConfig.get()
    config.logto_console = True
    config.set()
    simulate_max_action(create_family())
    assert mujoco.MjLogConfig.get().logto_console


def test_divergence_writes_no_log_file(create_family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_max_action(create_family(actuator=MOTOR.format('gear="1e14"')))
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


@pytest.mark.parametrize(("field", "advice"), [("energy", 'energy="enable"'), ("qfrc_inverse", "qfrc_actuator")])
def test_uncomputed_field_raises(create_family, field, advice):
    with pytest.raises(feeler.InputError, match=advice):
        create_family(field)


def test_energy_is_computed_with_flag(create_family):
    energy = simulate_max_action(create_family("energy", header='<option><flag energy="enable"/></option>'))[0]
    mass = 2
    height = 2
    speed = 0.5 * 0.4
    assert energy == pytest.approx([mass * 9.81 * height, mass * speed**2 / 2], rel=1e-4)


def test_sleep_flag_matches_mujoco(create_family, tmp_path):
    family = create_family(header='<option><flag sleep="enable"/></option>', bodies=BOXES)
    model = mujoco.MjModel.from_xml_path(str(tmp_path / "model.xml"))
    data = mujoco.MjData(model)
    data.ctrl[:] = 1
    mujoco.mj_step(model, data, 400)
    np.testing.assert_allclose(simulate_max_action(family, 40)[0], data.qpos, atol=1e-5)


def test_unlimited_control_error_names_its_actuator(create_family):
    actuators = '<pid name="first" joint="slide" posrange="-1 1"/><motor name="second" joint="slide" ctrlrange="0 1"/>'
    with pytest.raises(feeler.InputError, match=r"'vel' of the actuator first has no limits\. Give it a velrange"):
        create_family(actuator=actuators)


@pytest.mark.parametrize(
    ("parts", "feature"),
    [
        ({"actuator": MOTOR.format('delay="0.01" nsample="6"')}, "actuator's delay"),
        ({"header": '<sensor><jointpos joint="slide" delay="0.01" nsample="6"/></sensor>'}, "sensor's delay"),
        ({"actuator": MOTOR.format('damping="1"')}, "actuator's damping"),
        ({"actuator": MOTOR.format('armature="1"')}, "actuator's armature"),
        ({"joint": 'damping="1 2 3"'}, "polynomial damping"),
        ({"joint": 'stiffness="1 2 3"'}, "polynomial stiffness"),
        ({"geom": 'fluidshape="ellipsoid"'}, "ellipsoid"),
        ({"geom": 'surfacevel="1 0 0 0 0 0"'}, "surfacevel"),
    ],
)
def test_mjx_rejects_ignored_feature(create_family, parts, feature):
    family = create_family(**parts)
    with pytest.raises(feeler.InputError, match=f"MJX ignores .*{feature}"):
        family.backend.select_training_backend({"mujoco.backend": "mjx"})


def test_mjx_parity_check_rejects_unlisted_feature(create_family):
    family = create_family(header='<option actuatorgroupdisable="0"/>', geom='contype="0" conaffinity="0"')
    with jax.numpy_rank_promotion("allow"), pytest.raises(feeler.InputError, match="qvel differs"):
        family.backend.select_training_backend({"mujoco.backend": "mjx"})
