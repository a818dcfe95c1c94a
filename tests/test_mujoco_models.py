"""Loading users' models: multi-input actuators, URDF files and name patterns."""

import mujoco
import numpy as np
import pytest

from feeler import InputError
from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.mjcf_source import MJCFSource, explain_missing_actuators
from feeler.simulators.mujoco.model_fields import ModelFields
from feeler.simulators.mujoco.parameter_index import ParameterIndex

SERVOS = """<mujoco><worldbody>
  <body><joint name="hinge"/><geom size=".1"/></body><body><joint name="ball" type="ball"/><geom size=".1"/></body>
</worldbody><actuator>
  <pid joint="hinge" kp="{0}" kv="{1}" ki="{2}"/><orientation joint="ball" kp="{3}" kv="{4}"/>
</actuator></mujoco>"""
URDF = """<robot name="arm"><link name="base"/>
  <link name="link">
    <visual><geometry><mesh filename="package://absent/visual.dae"/></geometry></visual>
    <collision><geometry><mesh filename="package://parts/meshes/link.obj"/></geometry></collision>
  </link>
  <joint name="shoulder" type="revolute">
    <parent link="base"/><child link="link"/><limit lower="-1" upper="1" effort="7" velocity="1"/>
  </joint>
</robot>"""
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.mark.parametrize("field", ["actuator_gainprm", "actuator_biasprm"])
def test_multi_input_actuator_gain_matches_recompiled_model(field):
    parameter_index = ParameterIndex(mujoco.MjModel.from_xml_string(SERVOS.format(4, 2, 1, 10, 3)))
    names = ("actuator.hinge.gain", "actuator.ball.gain")
    parameters = [parameter_index.validate_parameter(Parameter(name, 1, 50)) for name in names]
    rows = ModelFields(parameter_index, None, parameters)(np.array([[8.0, 30.0]]))
    expected = mujoco.MjModel.from_xml_string(SERVOS.format(8, 4, 2, 30, 9))
    np.testing.assert_allclose(rows[field][0], getattr(expected, field))


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def urdf_path(tmp_path):
    return write_file(tmp_path / "workspace/robot/urdf/arm.urdf", URDF)


@pytest.mark.parametrize(
    "package_directory",
    ["workspace/robot", "workspace/parts", "workspace/robot/urdf/parts", "ros/parts", "ament/share/parts"],
)
def test_package_uri_is_resolved(urdf_path, tmp_path, monkeypatch, package_directory):
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "ros"))
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path / "ament"))
    write_file(tmp_path / package_directory / "meshes/link.obj", TETRAHEDRON)
    assert MJCFSource(MJCFSource.read_spec(urdf_path)).model.nmeshvert == 4


def test_missing_package_error_names_uri(urdf_path):
    with pytest.raises(InputError, match=r"Cannot find package://parts/meshes/link\.obj.*ROS_PACKAGE_PATH"):
        MJCFSource(MJCFSource.read_spec(urdf_path))


def test_missing_actuator_advice_adds_motor_with_effort_limit(urdf_path):
    write_file(urdf_path.parent / "parts/meshes/link.obj", TETRAHEDRON)
    code = explain_missing_actuators(MJCFSource(MJCFSource.read_spec(urdf_path)).model).rpartition(": ")[2]
    spec = MJCFSource.read_spec(urdf_path)
    exec(code, {"spec": spec, "mujoco": mujoco})
    assert MJCFSource(spec).model.actuator_ctrlrange.tolist() == [[-7, 7]]


@pytest.fixture(scope="module")
def geom_parameter_index():
    named = "".join(f'<geom name="{name}" type="box" size="1 1 1"/>' for name in ("FL", "FR", "RL", "toe[0]", "toe0"))
    unnamed = 50 * '<geom size="1"/>'
    return ParameterIndex(
        mujoco.MjModel.from_xml_string(f"<mujoco><worldbody><body><joint/>{unnamed}{named}</body></worldbody></mujoco>")
    )


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("geom.F?.size", ["geom.FL.size", "geom.FR.size"]),
        ("geom.[FR]L.size", ["geom.FL.size", "geom.RL.size"]),
        ("geom.FL.size.[02]", ["geom.FL.size.0", "geom.FL.size.2"]),
        ("geom.toe[0].size", ["geom.toe[0].size"]),
    ],
)
def test_pattern_matches_expected_names(geom_parameter_index, pattern, expected):
    assert list(geom_parameter_index.find_targets(pattern, True)) == expected


def test_unknown_name_error_lists_names_before_indices(geom_parameter_index):
    with pytest.raises(InputError, match="The choices are: FL, FR, RL, "):
        geom_parameter_index.find_targets("geom.foot.size", True)
