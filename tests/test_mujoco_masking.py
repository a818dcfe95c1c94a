"""Parameters whose effect MuJoCo would override: friction by the other geom, weight by gravity compensation."""

import mujoco
import numpy as np
import pytest

import feeler
from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.friction import require_unmasked_friction
from feeler.simulators.mujoco.parameter_index import ParameterIndex

PUCK_XML = """<mujoco><option fricmix="{rule}"/><worldbody>
  <geom name="table" type="plane" size="1 1 1" friction="{friction}" priority="{priority}"/>
  <body pos="0 0 .1"><freejoint/><geom name="puck" size=".1" friction=".3"/></body>
</worldbody>{extra}</mujoco>"""
LIFT_XML = """<mujoco><worldbody>
  <body name="load" gravcomp="1">
    <joint name="lift" type="slide"/><geom name="load" size=".1" density="{density}"/>
  </body>
</worldbody><actuator><motor joint="lift" ctrlrange="-1 1"/></actuator></mujoco>"""
FRICTION = Parameter("geom.puck.friction", 0.2, 0.8)


def load_puck(rule="max", friction=0.5, priority=0, extra=""):
    return ParameterIndex(
        mujoco.MjModel.from_xml_string(PUCK_XML.format(rule=rule, friction=friction, priority=priority, extra=extra))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"masked by table \(0.5\).*0.5 or more"),
        ({"rule": "min"}, "0.5 or less"),
        ({"rule": "geometric", "friction": 0}, "geometric"),
        ({"friction": 0.1, "priority": 1}, 'priority="2"'),
    ],
)
def test_masked_friction_range_raises_input_error(options, message):
    with pytest.raises(feeler.InputError, match=message):
        require_unmasked_friction(load_puck(**options), FRICTION, [FRICTION])


@pytest.mark.parametrize(
    "options", [{"friction": 0.2}, {"rule": "min", "friction": 0.8}, {"rule": "geometric"}, {"priority": -1}]
)
def test_unmasked_friction_range_is_accepted(options):
    require_unmasked_friction(load_puck(**options), FRICTION, [FRICTION])


def test_friction_is_accepted_if_other_geom_varies_over_same_range():
    require_unmasked_friction(load_puck(), FRICTION, [FRICTION, Parameter("geom.table.friction", 0.2, 0.8)])


def test_tied_friction_of_both_geoms_is_accepted():
    tied = Parameter("geom.*.friction", 0.1, 2, relative=True)
    require_unmasked_friction(load_puck(), tied, [tied])


def test_nominal_friction_is_accepted():
    require_unmasked_friction(load_puck(), Parameter(FRICTION.name, 0.3, 0.3), [])


class VelocityObjective(feeler.Objective):
    horizon = 5

    def observe(self, world, memo):
        return world.qvel

    def reward(self, world, memo, action):
        return world.time


@pytest.fixture
def lift_family(tmp_path):
    path = tmp_path / "lift.xml"
    path.write_text(LIFT_XML.format(density=2 / (4 / 3 * np.pi * 0.1**3)))  # 2 kg
    return {"mujoco": str(path), "objective": VelocityObjective}


@pytest.mark.parametrize(
    ("task", "mass", "gravity"),
    [({"body.load.mass": 3}, 3, 9.81), ({"geom.load.size": 0.2}, 16, 9.81), ({"gravity": 5}, 2, 5)],
)
def test_gravity_compensation_keeps_nominal_force(lift_family, task, mass, gravity):
    env = feeler.make(lift_family, task)
    env.reset(seed=0)
    speed = env.step(np.zeros(1))[0][0]
    assert speed / 0.002 == pytest.approx(2 * 9.81 / mass - gravity, rel=1e-5)


@pytest.mark.parametrize("task", [{"body.load.com.x": 0.1}, {"gravity.x": 1}, {"gravity": 0}])
def test_parameter_canceled_by_gravity_compensation_raises_input_error(lift_family, task):
    with pytest.raises(feeler.InputError, match="gravcomp"):
        feeler.make(lift_family, task)


@pytest.mark.parametrize(
    "family",
    [
        {"base": "hopper", "parameters": {"geom.floor.friction": {"range": [0.3, 3]}}},
        {"gymnasium": "Hopper-v5", "parameters": {"geom.foot_geom.friction": {"range": [0.5, 2]}}},
        {"base": "hopper", "splits": {"icy": {"geom.foot_geom.friction": {"range": [0.1, 0.3]}}}},
    ],
)
def test_check_rejects_masked_friction(family):
    with pytest.raises(feeler.InputError, match="masked by"):
        feeler.check(family)


def test_task_with_masked_friction_raises_input_error():
    with pytest.raises(feeler.InputError, match=r"masked by floor \(1\)"):
        feeler.make("hopper", {"geom.foot_geom.friction": 0.5})
