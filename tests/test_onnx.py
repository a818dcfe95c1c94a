"""Exported ONNX models against the agents that they were traced from."""

import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import gymnasium_test_envs
import jax
import jax_test_envs
import numpy as np
import onnxruntime
import pytest

import feeler
from feeler.agents.agent import Agent
from feeler.commands import export
from feeler.core.spaces import DiscreteActionSpace
from feeler.exporters.inference_step import get_input_specs
from feeler.families.loader import load_family

EXAMPLES = Path(__file__).parents[1] / "examples"
PROBE_LIMITS = {
    "probe.action_high": 1,
    "probe.action_rate": 0.4,
    "probe.observation_high": "inf,inf,1.2",
    "probe.length": 5,
}
METHODS = ["adapt", "epi", "posec", "history", "lstm", "rma", "blind"]
"""One for each controller class."""
RUN_WITHOUT_FEELER = """
import runpy, sys
sys.modules.update(feeler=None, jax=None, gymnasium=None)
sys.argv.pop(0)
runpy.run_path(sys.argv[0])
"""
ROW = 1
"""The batch row of the system under test. Row 0 is another system, which must not affect it."""


def flatten_observation(observation, fields):
    parts = [np.ravel(observation if field.key is None else observation[field.key]) for field in fields]
    return np.hstack(parts, dtype=np.float32)


def create_inputs(controller):
    inputs = {name: np.zeros((2, *spec.shape), spec.dtype) for name, spec in get_input_specs(controller).items()}
    inputs["episode_start"][:] = True
    return inputs


def assert_outputs_match(outputs, agent, action):
    spec = agent.controller.spec
    np.testing.assert_allclose(outputs["action"][ROW], action, atol=1e-5, rtol=0)
    assert outputs["action"].dtype == (np.int32 if isinstance(spec.actions, DiscreteActionSpace) else np.float32)
    assert outputs["wants_reset"][ROW] == agent.wants_reset
    assert outputs["probing"][ROW] == agent.probing
    assert not outputs["fault"][ROW]
    if spec.estimated_parameters is not None:
        expected = [parameter["value"] for parameter in agent.estimate()["parameters"].values()]
        np.testing.assert_allclose(outputs["estimate"][ROW], expected, atol=1e-4)


def assert_model_matches_agent(path, agent, env):
    """Step the model at `path` beside `agent` through the probe and two episodes, and return its last inputs."""
    session = onnxruntime.InferenceSession(path)
    output_names = [port.name for port in session.get_outputs()]
    inputs = create_inputs(agent.controller)
    agent.forget()
    observation, _ = env.reset(seed=0)
    episode_count = 0
    while episode_count < 2:
        inputs["observation"][ROW] = flatten_observation(observation, agent.controller.spec.observations.fields)
        outputs = dict(zip(output_names, session.run(output_names, inputs), strict=True))
        action = agent.act(observation)
        assert_outputs_match(outputs, agent, action)
        inputs["memory"] = outputs["next_memory"]
        inputs["applied"][ROW] = action
        needs_reset = agent.wants_reset
        if not needs_reset:
            observation, _, terminated, truncated, _ = env.step(action)
            needs_reset = terminated or truncated
            episode_count += needs_reset
        inputs["episode_start"][:] = needs_reset
        if needs_reset:
            observation, _ = env.reset()
            agent.reset()
    return inputs


def assert_export_matches_agent(family, method, directory, **settings):
    agent = Agent(jax_test_envs.create_method_controller(family, method, **settings))
    path = feeler.export(agent, onnx=directory / "agent.onnx")
    assert_model_matches_agent(path, agent, feeler.make(family))


@pytest.fixture(scope="module")
def pendulum():
    return load_family({"base": "pendulum", "horizon": 30})


@pytest.fixture(scope="module")
def discrete_family():
    return load_family(
        gymnasium_test_envs.create_family_config(
            "gymnasium_test_envs:DictObservationEnv", "rate", critic_only=["secret"]
        )
    )


@pytest.fixture(scope="module")
def feedforward_agent(pendulum):
    return Agent(jax_test_envs.create_untrained_controller(pendulum))


@pytest.fixture(scope="module")
def feedforward_model(feedforward_agent, tmp_path_factory):
    """Exported with 64-bit JAX enabled, as under `JAX_ENABLE_X64=1`."""
    with jax.enable_x64(True):
        return feeler.export(feedforward_agent, onnx=tmp_path_factory.mktemp("feedforward") / "agent.onnx")


@pytest.fixture(scope="module")
def negated_agent(feedforward_agent):
    controller = feedforward_agent.controller
    return Agent(eqx.tree_at(lambda tree: tree.policy.actor.network.weights[-1], controller, replace_fn=np.negative))


@pytest.fixture(scope="module")
def trained_model(adapt_run, tmp_path_factory):
    return feeler.export(adapt_run, onnx=tmp_path_factory.mktemp("trained") / "agent.onnx")


@pytest.mark.parametrize("method", [method for method in METHODS if method != "blind"])  # see `feedforward_model`
@pytest.mark.slow("adapt")  # see `test_trained_model_updates_state`
def test_model_matches_agent_with_continuous_actions(pendulum, method, tmp_path):
    assert_export_matches_agent(pendulum, method, tmp_path, **PROBE_LIMITS)


@pytest.mark.parametrize("method", METHODS)
def test_model_matches_agent_with_discrete_spaces(discrete_family, method, tmp_path):
    assert_export_matches_agent(discrete_family, method, tmp_path)


def test_model_matches_agent_with_custom_encoder_on_random_probe(tmp_path):
    settings = {"encoder.network": f"{EXAMPLES}/own_parts/parts.py:Pooling", "probe.random": True}
    assert_export_matches_agent(load_family("puck"), "epi", tmp_path, **settings)


def test_model_matches_agent_without_varying_parameters(pendulum, tmp_path):
    assert_export_matches_agent(pendulum.pin_task({"length": 2}), "adapt", tmp_path)


def test_model_exported_under_x64_matches_agent(feedforward_model, feedforward_agent, pendulum):
    assert_model_matches_agent(feedforward_model, feedforward_agent, feeler.make(pendulum))


def test_comparison_detects_different_weights(feedforward_model, negated_agent, pendulum):
    with pytest.raises(AssertionError):
        assert_model_matches_agent(feedforward_model, negated_agent, feeler.make(pendulum))


@pytest.fixture(scope="module")
def last_inputs(trained_model, adapt_run):
    return assert_model_matches_agent(trained_model, feeler.load(adapt_run), feeler.make("pendulum", {"length": 3}))


def test_trained_model_updates_state(last_inputs):
    assert last_inputs["memory"][ROW].any()


def test_nan_observation_sets_fault(trained_model, last_inputs):
    observation = last_inputs["observation"].copy()
    observation[ROW, 2] = np.nan
    session = onnxruntime.InferenceSession(trained_model)
    action, fault = session.run(["action", "fault"], last_inputs | {"observation": observation})
    assert fault.tolist() == [False, True]
    assert action[ROW] == 0


def test_metadata_has_period(trained_model):
    metadata = onnxruntime.InferenceSession(trained_model).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["period"]) == 0.05


def test_example_loop_runs_with_only_onnxruntime(trained_model):
    command = [sys.executable, "-c", RUN_WITHOUT_FEELER, EXAMPLES / "onnx_loop.py", trained_model]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(stdout.split("length: ")[1].split()[0]) == pytest.approx(2, abs=0.5)


def test_export_command_prints_path(cli, adapt_run, trained_model, monkeypatch):
    monkeypatch.setattr(export, "_serialize_model", lambda _: trained_model.read_bytes())
    monkeypatch.setattr(export, "verify_onnx_model", lambda *_: None)
    assert cli("export", adapt_run, "--onnx", "out/agent.onnx")[:2] == (0, "out/agent.onnx\n")
    assert Path("out/agent.onnx").is_file()


def test_export_rejects_oracle(pendulum, tmp_path):
    with pytest.raises(feeler.InputError, match="true task as input"):
        feeler.export(Agent(jax_test_envs.create_method_controller(pendulum, "oracle")), onnx=tmp_path / "agent.onnx")


def test_export_rejects_existing_file_of_other_type(feedforward_agent, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    with pytest.raises(feeler.InputError, match="not an ONNX file"):
        feeler.export(feedforward_agent, onnx=tmp_path / "notes.txt")


def test_export_does_not_write_mismatching_model(feedforward_model, negated_agent, monkeypatch, tmp_path):
    monkeypatch.setattr(export, "_serialize_model", lambda _: feedforward_model.read_bytes())
    with pytest.raises(feeler.SimulationError, match="action differs"):
        feeler.export(negated_agent, onnx=tmp_path / "agent.onnx")
    assert not (tmp_path / "agent.onnx").exists()
