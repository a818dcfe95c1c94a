"""Compares MJX with MuJoCo on the CPU. Each MJX program takes seconds to compile, so the tests share them."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import mujoco
import numpy as np
import pytest

import feeler
from feeler.commands import training_job
from feeler.families.loader import load_family
from feeler.simulators.builtin.locomotion import Hopper
from feeler.simulators.mujoco import mjx_support
from feeler.simulators.mujoco.mjx import MjxSimulation
from feeler.simulators.vector_env import VectorEnv

MJX_SETTINGS = {"mujoco.backend": "mjx"}
ENV_COUNT = 4
TOLERANCE = 2e-3
REACHER_DIRECTORY = Path(__file__).parents[1] / "examples/reacher"
HOPPER_PARAMETERS = {
    "body.*.mass": {"scale": [0.5, 2.5]},
    "body.leg.length": {"scale": [0.9, 1.0]},
    "geom.foot_geom.friction": {"range": [1.4, 2.6]},
    "joint.thigh_joint.frictionloss": {"range": [0, 5]},
    "viscosity": {"range": [0, 2]},
    "gravity": {"range": [8, 12]},
    "action.delay": {"range": [0, 2]},
}
SERVO_XML = """<mujoco><option integrator="{integrator}"/><worldbody>
  <body name="rotor"><joint name="hinge" {joint}/><geom size=".1"/></body>
</worldbody><actuator><position joint="hinge" kp="10" kv="{kv}" ctrlrange="-1 1" {actuator}/></actuator></mujoco>"""
FORCE_LIMIT = 'forcerange="-.1 .1"'


@pytest.fixture(autouse=True, scope="module")
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # MJX relies on it
        yield


class MemoObservingHopper(Hopper):
    """Observes the values of a memo whose keys are not sorted."""

    def edit(self, spec):
        super().edit(spec)
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_EULER  # RK4 compiles the forward pass four times

    def observe(self, world, memo):
        return world.xp.concat([super().observe(world, memo), world.xp.stack(list(memo.values()), axis=1)], axis=1)

    def begin(self, world, random):
        return {"unsorted": world.qpos[:, 1], **super().begin(world, random)}


class PositionObjective(feeler.Objective):
    horizon = 50

    def observe(self, world, memo):
        return world.qpos

    def reward(self, world, memo, action):
        return world.qpos[:, 0]


class NumpyObjective(PositionObjective):
    def observe(self, world, memo):
        return np.cos(world.qpos)


def format_servo_xml(integrator="implicitfast", joint="", actuator="", kv=0.1):
    return SERVO_XML.format(integrator=integrator, joint=joint, actuator=actuator, kv=kv)


def load_servo_family(directory, **options):
    path = directory / "servo.xml"
    path.write_text(format_servo_xml(**options))
    parameters = {"body.rotor.mass": {"scale": [1, 2]}}
    return load_family({"mujoco": str(path), "objective": PositionObjective, "parameters": parameters})


def convert_to_mjx(family):
    return replace(family, backend=family.backend.select_training_backend(MJX_SETTINGS))


def collect_rollout(family, step_count=50, reset_step=10):
    """Roll out random actions. Half of the environments reset to a new task before step number `reset_step`."""
    rng = np.random.default_rng(0)
    seeds = np.arange(ENV_COUNT, dtype=np.uint32)
    tasks = family.parameter_space.sample_tasks(rng, 2 * ENV_COUNT).astype(np.float32)
    rows = []
    with family.open_vector_env(family.parameter_space, ENV_COUNT) as vector_env:
        state = vector_env.compile(VectorEnv.start)(vector_env, tasks[:ENV_COUNT], seeds)
        for step, action in enumerate(0.2 * family.spaces.actions.sample_actions(rng, step_count, ENV_COUNT)):
            if reset_step is not None:  # an all-false mask must leave the state unchanged
                mask = (seeds < ENV_COUNT // 2) & (step == reset_step)
                state = vector_env.compile(VectorEnv.reset)(vector_env, state, mask, tasks[ENV_COUNT:], seeds + 4)
            state, result = vector_env.compile(VectorEnv.step)(vector_env, state, action)
            rows.append(np.column_stack([result.observation, result.reward, result.terminated]))
    return SimpleNamespace(results=np.array(rows), vector_env=vector_env, state=state)


@pytest.fixture(scope="module")
def hopper_family():
    return load_family({"base": "hopper", "objective": MemoObservingHopper, "parameters": HOPPER_PARAMETERS})


@pytest.fixture(scope="module")
def hopper_mjx_rollout(hopper_family):
    with mock.patch("feeler.simulators.mujoco.mjx.require_parity"):  # the rollout is the stricter comparison
        return collect_rollout(convert_to_mjx(hopper_family))


def test_mjx_rollout_with_contacts_matches_mujoco(hopper_family, hopper_mjx_rollout):
    assert hopper_mjx_rollout.vector_env.is_jittable
    np.testing.assert_allclose(hopper_mjx_rollout.results, collect_rollout(hopper_family).results, atol=TOLERANCE)


def test_rollout_tolerance_detects_stale_derived_constants(hopper_family, hopper_mjx_rollout):
    vector_env = hopper_mjx_rollout.vector_env
    state = hopper_mjx_rollout.state
    mjx_state, delay_queue = state.simulation_state
    nominal_model = hopper_family.backend.inner.source.model
    stale_constants = {
        field: 0 * mjx_state.model[field] + getattr(nominal_model, field)[None]
        for field in ("body_invweight0", "dof_invweight0")
    }
    stale_mjx_state = mjx_state._replace(model=mjx_state.model | stale_constants)
    stale_state = state._replace(simulation_state=(stale_mjx_state, delay_queue))
    action = hopper_family.spaces.actions.get_zero_action(ENV_COUNT)
    _, expected = vector_env.compile(VectorEnv.step)(vector_env, state, action)
    _, actual = vector_env.compile(VectorEnv.step)(vector_env, stale_state, action)
    assert np.abs(actual.observation - expected.observation).max() > TOLERANCE


def test_mjx_uses_float32_when_x64_is_enabled(tmp_path):
    family = load_servo_family(tmp_path, integrator="RK4")
    with jax.enable_x64(True):
        rollout = collect_rollout(convert_to_mjx(family), reset_step=None)
    assert np.dtype(np.float64) not in {leaf.dtype for leaf in jax.tree.leaves(rollout.state)}
    np.testing.assert_allclose(rollout.results, collect_rollout(family, reset_step=None).results, atol=1e-5)


@pytest.mark.parametrize("options", [{"actuator": FORCE_LIMIT}, {"joint": 'actuatorfrcrange="-.1 .1"'}])
def test_implicitfast_with_force_limited_damped_servo_is_rejected(tmp_path, options):
    with pytest.raises(feeler.InputError, match=r'actuator hinge .*integrator="Euler"'):
        convert_to_mjx(load_servo_family(tmp_path, **options))


@pytest.mark.parametrize(
    "options", [{}, {"actuator": FORCE_LIMIT, "kv": 0}, {"actuator": FORCE_LIMIT, "integrator": "Euler"}]
)
def test_correctly_integrated_servo_is_accepted(options):
    mjx_support.require_supported_features(mujoco.MjModel.from_xml_string(format_servo_xml(**options)))


def test_parity_check_uses_implicit_integrator():
    model = mujoco.MjModel.from_xml_string(format_servo_xml(actuator=FORCE_LIMIT, kv=1))
    with pytest.raises(feeler.InputError, match="qvel differs"):
        mjx_support.require_parity(model, [])


def spy_on_mjx_step():
    return mock.patch.object(MjxSimulation, "step", autospec=True, side_effect=MjxSimulation.step)


def test_only_training_runs_on_mjx(tmp_path):
    settings = {"learner.hidden": 8, "learner.envs": 8, "learner.rollout_steps": 32, "learner.epochs": 1} | MJX_SETTINGS
    with spy_on_mjx_step() as training_step:
        family = REACHER_DIRECTORY / "reacher.toml"
        run = feeler.train(family, method="blind", steps=1024, settings=settings, out=tmp_path / "run", progress=False)
    with spy_on_mjx_step() as evaluation_step:
        mean_return = feeler.eval(run, split="test", episodes=8, baseline=False, margins=False)["splits"]["test"][
            "mean"
        ]
    training_step.assert_called()
    evaluation_step.assert_not_called()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.controller()))
    assert np.isfinite(mean_return)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("puck", "Only a family with"),
        ({"mujoco": str(REACHER_DIRECTORY / "reacher.xml"), "objective": NumpyObjective}, "world.xp"),
    ],
)
def test_unsupported_family_is_rejected_before_run_is_created(family, message, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train(family, settings=MJX_SETTINGS, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("has_accelerator", "family", "overrides", "expected"),
    [
        (False, "pendulum", {}, 256),
        (True, "pendulum", {}, 1024),
        (True, "pendulum", {"learner.envs": 32}, 32),
        (True, {"base": "pendulum", "settings": {"learner.envs": 16}}, {}, 16),
        (True, "hopper", {}, 64),
    ],
)
def test_gpu_raises_only_default_env_count_of_jittable_family(
    monkeypatch, has_accelerator, family, overrides, expected
):
    monkeypatch.setattr("feeler.commands.settings_resolution.has_accelerator", lambda: has_accelerator)
    assert training_job.create_training_job(family, "blind", overrides, {}, None).settings["learner.envs"] == expected
