"""`feeler.check`, and the error messages for invalid families."""

import json
from pathlib import Path

import gymnasium_test_envs as envs
import pytest

import feeler
from feeler.families import validation
from feeler.families.loader import load_family


class StateObjective(feeler.Objective):
    horizon = 1000

    def observe(self, world, memo):
        return world.xp.concat([world.qpos, world.qvel], axis=1)

    def reward(self, world, memo, action):
        return world.time


def declare_family(base, name, **bounds):
    return {"base" if base.islower() else "gymnasium": base, "parameters": {name: bounds}}


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (envs.create_family_config(envs.Echo, "strength", "unused"), "unused changes nothing"),
        (envs.create_family_config(envs.Overwriting, "strength"), r"after reset\(\), which overwrites it"),
        (envs.create_family_config(envs.Echo, splits={"far": {"unused": {"range": [3, 3]}}}), "unused changes nothing"),
        (envs.create_family_config(envs.Unseeded), "two different episodes"),
        (envs.create_family_config(envs.Echo, "power", setter=envs.multiply_strength), "not multiply"),
        (envs.create_family_config(envs.NotANumber), "not finite"),
        (envs.create_family_config(envs.NaNOnReset), "not finite"),
        (envs.create_family_config(envs.LateNaNReward, horizon=100), "not finite"),
        (envs.create_family_config(envs.SharedConfig, "config.power"), "share an object"),
        (envs.create_family_config(envs.SharedConfig, "fixed.power"), "Write a setter"),
        (envs.create_family_config(envs.Derived, "strength"), "while its class is defined"),
        (declare_family("hopper", "body.torso.com.y", range=[0, 0.1]), "planar"),
        (declare_family("hopper", "geom.floor.size.*", scale=[1, 2]), "matches nothing"),
        (envs.create_family_config(envs.FourTupleStep), r"step\(\) must return"),
        (envs.create_family_config(envs.WrongObservationShape), r"shape \(2,\)"),
        (declare_family("hopper", "geom.floor.friction", range=[0.3, 1.2]), r"masked by .*foot_geom \(2\)"),
        (declare_family("Hopper-v5", "geom.floor.friction", range=[0.3, 1.2]), r"masked by .*foot_geom \(2\)"),
        (declare_family("hopper", "wind.x", range=[0, 5]), "set density or viscosity"),
        (declare_family("pusher", "geom.table.friction", range=[0.5, 2]), "frictionless"),
        (declare_family("pusher", "body.goal.mass", scale=[1, 9]), "Nothing can touch"),
        (declare_family("cartpole", "action.delay.1", range=[0, 1]), "Did you mean 'action.delay'"),
        (declare_family("CartPole-v1", "action.gain", range=[0.5, 1]), "no size to scale"),
    ],
)
def test_invalid_family_raises(family, message, monkeypatch):
    monkeypatch.setattr(validation, "EFFECT_SEARCH_STEPS", (12, 60))  # a longer search finds no effect either
    with pytest.raises(feeler.InputError, match=message):
        feeler.check(family)


def test_failed_check_creates_no_run_directory(tmp_path):
    with pytest.raises(feeler.InputError, match="unused changes nothing"):
        feeler.train(envs.create_family_config(envs.Echo, "unused"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "family",
    [
        declare_family("pusher", "body.object.mass", range=[0.1, 2]),
        declare_family("Pusher-v5", "body.object.mass", range=[0.1, 2]),
        declare_family("hopper", "geom.floor.friction", range=[2.1, 3]),
        declare_family("CartPole-v1", "x_threshold", range=[0.1, 3]),
        envs.create_family_config(envs.Echo, parameters={"unused": {"range": [0, 1], "check": False}}),
    ],
)
def test_rarely_reached_parameter_passes(family):
    assert feeler.check(family)["parameters"].keys() == family["parameters"].keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": lambda *_: 1.0}, r"reward\(\) gave shape \(\)"),
        ({"observe": lambda self, world, memo: world.qpos[0]}, r"observe\(\) gave shape \(6,\)"),
        ({"observe": lambda self, world, memo: world.body("toros")}, "Did you mean 'torso'"),
        ({"reward": lambda self, world, *_: world.qvell}, "Did you mean 'qvel'"),
        ({"reward": lambda self, world, memo, action: memo["goal"]}, r"KeyError: 'goal' \(.*test_check.py, line"),
        ({"update": lambda self, world, *_: {"time": world.time}}, r"begin\(\) did not"),
        ({"start": lambda self, world, _: {"qpose": world.qpos}}, "Did you mean 'qpos'"),
        ({"reward": lambda self, world, *_: world.subtree_linvel[:, 1, 0]}, "Add a sensor"),
        ({"frame_skip": 0}, "frame_skip is 0"),
    ],
)
def test_invalid_objective_raises(changes, message):
    with pytest.raises(feeler.InputError, match=message):
        feeler.check({"base": "hopper", "objective": type("Faulty", (StateObjective,), changes)})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"body.torso.mass" = { scale = [2, 1] }', "reversed; write [1, 2]"),
        ('"body.torso.mass" = { scale = [1, inf] }', "finite"),
        ('"body.torso.mass" = { scale = [nan, 1] }', "finite"),
        ('"body.torso.mass" = { scale = [0, 1] }', "above 0"),
        ('"body.torso.mass" = { range = [-1, 1] }', "above 0"),
        ('"body.torso.mass" = { scal = [1, 2] }', "Did you mean 'parameters.body.torso.mass.scale'"),
        ('"body.torso.mass" = { scale = [1, 2], range = [1, 2] }', "either"),
        ('"body.torso.mass" = { scale = [1, 2, 3] }', "2 items"),
        ('"body.torso.mass" = { scale = ["1,5", 2] }', "number"),
        ('"body.torso.mass" = [1, 2]', "{ range = [low, high] }"),
        ('"body.torso.mass" = { scale = [1, 2], tied = true }', "wildcard"),
        ('"joint.*.damping" = { range = [0, 2], log = true }', "above 0"),
        ('"body.x*.mass" = { scale = [1, 2] }', "torso, thigh, leg, foot"),
        ('"action.delay" = { range = [0, 0.02] }', "whole numbers"),
        ('"action.dealy" = { range = [0, 2] }', "Did you mean 'action.delay'"),
        ('"observation.noise" = { scale = [1, 2] }', "Use range"),
        ('"observation.noise.11" = { range = [0, 1] }', "observation.noise.10"),
    ],
)
def test_invalid_parameter_exits_2_with_its_location(cli, line, message):
    Path("mine.toml").write_text(f'base = "hopper"\n[parameters]\n{line}')
    status, _, stderr = cli("check", "mine.toml")
    assert status == 2
    assert message in stderr
    assert "mine.toml" in stderr
    assert line.split('"')[1] in stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "hopper"\n[parameter]', "Did you mean 'parameters'"),
        ('base = "hopper"\n[splits.a]\ngravity = { scael = [1, 2] }', "Did you mean 'splits.a.gravity.scale'"),
        ('base = "hoper"', "Did you mean 'hopper'"),
        ('base = "hopper"\ngymnasium = "Hopper-v5"', "Name one simulator"),
        ('base = "pendulum"\nsetter = "a.py:b"', "does not apply"),
        ('base = "pendulum"\n[settings]\nlearner.env = 3', "Did you mean 'learner.envs'"),
        ('base = "pendulum"\n[splits.test]\nlength = { range = [1, 2] }', "Rename it"),
        ('base = "pendulum"\n[splits.far]\nlength = { scale = [1, 2] }', "Use range here"),
        ('mujoco = "robot.xml"', "needs an objective"),
        ('base = "hopper"\nmujoco = "robot.xml"', "no file"),
        ("base = hopper", "not valid TOML"),
    ],
)
def test_invalid_file_exits_2_with_its_path(cli, text, message):
    Path("mine.toml").write_text(text)
    status, _, stderr = cli("check", "mine.toml")
    assert status == 2
    assert message in stderr
    assert "mine.toml" in stderr


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffbase = "hopper"\r\n[parameters]\r\n"body.torso.mass" = { scale = [1, 2] }\r\n',
        'base = "hopper"\n[parameters]\nbody.torso.mass = { scale = [1.0, 2e0] }',
        'base = "hopper"\n[parameters.body.torso.mass]\nscale = [1, 2]',
    ],
)
def test_equivalent_toml_syntax_gives_same_parameters(cli, text):
    Path("mine.toml").write_text(text, encoding="utf-8", newline="")
    parameters = json.loads(cli("check", "mine.toml", "--json")[1])["parameters"]
    assert {name: entry["scale"] for name, entry in parameters.items()} == {"body.torso.mass": [1, 2]}


@pytest.mark.parametrize(("name", "expected"), [("length", ["short", "medium", "long", "test"]), ("mass", ["test"])])
def test_base_splits_are_inherited_only_if_their_parameters_vary(name, expected):
    assert load_family(declare_family("pendulum", name, range=[1, 2])).split_names == expected


BENCH_XML = """<mujoco><worldbody>
  <geom name="table" type="plane" size="9 9 1" friction="0.1"/>
  <body name="cube" pos="5 0 0.1">
    <freejoint name="loose"/><geom name="cube" type="box" size=".1 .1 .1" friction="0.3"/>
  </body>
  <body name="arm" pos="0 0 1">
    <joint name="j" axis="0 1 0"/><geom name="finger" type="capsule" fromto="0 0 0 .3 0 0" size=".02" friction="2"/>
  </body>
</worldbody><actuator><motor joint="j" ctrlrange="-1 1"/></actuator>{extra_xml}</mujoco>"""
CUBE_FRICTION = {"geom.cube.friction": {"range": [0.3, 1]}}
ARM_LENGTH = {"body.arm.length": {"scale": [1, 2]}}


@pytest.fixture
def load_bench(tmp_path):
    def load(parameters, extra_xml=""):
        path = tmp_path / "bench.xml"
        path.write_text(BENCH_XML.format(extra_xml=extra_xml))
        return load_family({"mujoco": str(path), "objective": StateObjective, "parameters": parameters})

    return load


def test_friction_is_compared_with_supporting_geom(load_bench):
    """The finger's friction would mask the cube's, but the cube rests on the table."""
    family = load_bench(CUBE_FRICTION)
    assert family.backend.explain_missing_effect(family.parameter_space.parameters[0]) is None


def test_friction_overridden_by_contact_pair_raises(load_bench):
    pair = '<contact><pair geom1="cube" geom2="table"/><exclude body1="cube" body2="arm"/></contact>'
    with pytest.raises(feeler.InputError, match="only through a <pair>"):
        feeler.check(load_bench(CUBE_FRICTION, pair))


def test_length_of_body_with_equality_anchor_raises(load_bench):
    with pytest.raises(feeler.InputError, match="Anchor it at sites"):
        load_bench(ARM_LENGTH, '<equality><connect body1="arm" body2="cube" anchor=".3 0 0"/></equality>')


def test_length_conflicting_with_geom_size_raises(load_bench):
    with pytest.raises(feeler.InputError, match="both set"):
        feeler.check(load_bench(ARM_LENGTH | {"geom.finger.size.1": {"scale": [1, 2]}}))


def test_joint_wildcard_skips_free_joints(load_bench):
    assert load_bench({"joint.*.damping": {"range": [0, 1]}}).parameter_space.names == ("joint.j.damping",)


def test_field_read_only_by_reward_is_deterministic_from_first_step():
    objective = type("Smooth", (StateObjective,), {"reward": lambda self, world, *_: world.qacc[:, 2]})
    assert feeler.check({"base": "hopper", "objective": objective, "parameters": {}})["observations"] == 12
