"""`body.NAME.length` is the distance from the joint to the child or end site."""

import mujoco
import numpy as np
import pytest

from feeler import InputError
from feeler.core.parameter_space import Parameter
from feeler.families.loader import load_family
from feeler.simulators.mujoco.mjcf_source import MJCFSource
from feeler.simulators.mujoco.model_fields import ModelFields
from feeler.simulators.mujoco.parameter_index import ParameterIndex

LENGTH_PARAMETER = "body.link.length"
ROD = '<geom type="capsule" size=".02" fromto="0 0 0 0 0 -.4"/>'
INERTIAL = '<inertial pos="0 0 -.2" mass="1" diaginertia=".01 .01 .001"/>'
MOTOR = '<geom type="cylinder" size=".04 .02" euler="90 0 0"/>'
SHORT_ROD = '<geom type="capsule" size=".03" fromto="0 0 -.03 0 0 -.37"/>'


def make_child(position, name="end"):
    return f'<body pos="{position}"><joint/><geom size=".01"/><site name="{name}"/></body>'


def make_bent_link(factor):
    knee, ankle, foot = (f"{x} 0 {z * factor}" for x, z in ((0.05, -0.22), (0.01, -0.37), (0, -0.4)))
    return (
        f'<geom type="capsule" size=".01" fromto="0 0 0 {knee}"/><geom size=".02" pos="{foot}"/>'
        f'<geom type="cylinder" size=".01" fromto="{knee} {ankle}"/><site name="end" pos="{foot}"/>'
    )


def compile_link(contents):
    xml = f'<mujoco><worldbody><body name="link"><joint axis="0 1 0"/>{contents}</body></worldbody></mujoco>'
    return MJCFSource(mujoco.MjSpec.from_string(xml))


def compute_data(source, length=None):
    model = source.model
    if length is not None:
        fields = ModelFields(ParameterIndex(model), source, [Parameter(LENGTH_PARAMETER, length, length)])
        model = source.compile_model(fields.reshaped_bodies)
        for field, values in fields(np.array([[length]])).items():
            setattr(model, field, values[0])
        mujoco.mj_setConst(model, mujoco.MjData(model))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return data


@pytest.mark.parametrize("length", [0.1, 0.4, 0.55])
@pytest.mark.parametrize(
    "contents",
    [
        make_bent_link(1),
        INERTIAL + make_bent_link(1),
        SHORT_ROD + make_child("0 0 -.4"),
        SHORT_ROD + '<site name="imu" pos=".02 0 -.25"/><site name="end" pos="0 0 -.4"/>',
        SHORT_ROD + '<body pos=".1 0 -.1"><geom size=".01"/></body>' + make_child("0 0 -.4"),
        INERTIAL + MOTOR + make_child("0 0 -.4"),
        '<geom type="box" size=".02 .02 .3" pos="0 0 -.1"/>' + make_child("0 0 -.4"),
    ],
    ids=["bent", "bent-inertial", "short-geom", "two-sites", "welded-camera", "motor-only", "counterweight"],
)
def test_link_end_is_at_requested_distance(contents, length):
    data = compute_data(compile_link(contents), length)
    np.testing.assert_allclose(data.site("end").xpos, [0, 0, -length], atol=1e-12)


@pytest.mark.parametrize("field", ["geom_xpos", "cinert", "qacc"])
def test_stretched_bent_link_matches_recompiled_model(field):
    actual = compute_data(compile_link(make_bent_link(1)), 0.6)
    expected = compute_data(compile_link(make_bent_link(1.5)))
    np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-7)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (ROD + make_child(".1 0 -.4") + make_child("-.1 0 -.4", "other"), "could end at body 2 or body 3"),
        (ROD + '<site name="a" pos=".03 0 -.4"/><site name="b" pos="-.03 0 -.4"/>', "site a or site b"),
        (ROD + make_child(".1 0 0"), "another direction"),
        (make_bent_link(1).partition("<site")[0], "Add a <site>"),
        ('<geom type="capsule" size=".02" fromto="0 0 -.2 0 0 -.4"/>', "Add a <site>"),
    ],
)
def test_ambiguous_length_raises_input_error(contents, message):
    with pytest.raises(InputError, match=message):
        ParameterIndex(compile_link(contents).model).validate_parameter(Parameter(LENGTH_PARAMETER, 0.3, 0.5))


def test_mid_link_site_does_not_define_length():
    model = compile_link(ROD + '<site pos="0 0 -.2"/>').model
    assert ParameterIndex(model).get_nominal_value(LENGTH_PARAMETER) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("family", "body", "expected"),
    [
        ("pusher", "r_forearm_link", 0.291),
        ("thrower", "r_forearm_link", 0.291),
        ("striker", "r_upper_arm_link", 0.4),
        ("hopper", "torso", 0.4),
        ("hopper", "foot", 0.39),
        ("half-cheetah", "torso", 1.0),
    ],
)
def test_builtin_nominal_length_is_unchanged(family, body, expected):
    assert load_family(family).backend.get_nominal_value(f"body.{body}.length") == pytest.approx(expected)
