"""`[track]` and `policy.action_rate`: properties that hold for any weights, and learning against a PI controller."""

import runpy
from pathlib import Path

import equinox as eqx
import jax_test_envs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_onnx import assert_model_matches_agent

import feeler
from feeler.agents.agent import Agent
from feeler.core.loops import compute_errors
from feeler.families.loader import load_family

ROOT = Path(__file__).parents[1]
FAMILY_PATH = ROOT / "examples/process/process.toml"
RATE = 0.25


@pytest.fixture(scope="module")
def family():
    return load_family(FAMILY_PATH)


@pytest.fixture(scope="module")
def agent(family):
    """A tracking agent with random weights."""
    return Agent(jax_test_envs.create_method_controller(family, "adapt"))


@pytest.fixture(scope="module")
def limited_agent(family):
    """A `history` agent whose gains are all positive."""
    controller = jax_test_envs.create_method_controller(family, "history", **{"policy.action_rate": RATE})
    gains = np.full(controller.policy.actor.deviation_size, 0.02, np.float32)
    gains[0] = 0.2
    return Agent(eqx.tree_at(lambda tree: tree.policy.actor.gains.network.biases[-1], controller, gains))


def compute_actions(agent, observations, applied):
    """Return the actions for `observations`, after taking over from `applied`."""
    agent.forget()
    first = agent.act(observations[0], applied=[applied])
    return np.ravel([first, *map(agent.act, observations[1:])])


def sample_observations(seed):
    """Multiples of 1/64, so that float32 holds them exactly at any operating point."""
    return np.random.default_rng(seed).integers(-8, 8, (30, 2)) / 64


@given(st.integers(-50, 250), st.integers(0, 100))
def test_rest_at_set_point_is_equilibrium(agent, temperature, valve):
    actions = compute_actions(agent, np.full((15, 2), temperature), valve)
    np.testing.assert_allclose(actions, valve, atol=1e-4)


def test_constant_error_keeps_moving_action(agent):
    actions = compute_actions(agent, np.tile([60.0, 60.1], (40, 1)), 50)
    assert np.abs(np.diff(actions[-10:])).min() > 1e-4


@given(st.integers(0, 100), st.integers(1, 100))
def test_actions_do_not_depend_on_operating_point(agent, seed, shift):
    observations = sample_observations(seed)
    expected = compute_actions(agent, observations + 60, 50)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(compute_actions(agent, observations + 60 + shift, 40) + 10, expected, atol=0.01)


def test_saturated_action_does_not_wind_up(limited_agent):
    """The response to a reversed error is the same after a short saturation as after a long one."""
    responses = []
    for step_count in (30, 300):
        observations = [[60, 61]] * step_count + [[60, 59]] * 15
        actions = compute_actions(limited_agent, np.array(observations, float), 99.5)
        assert actions[step_count - 1] == 100
        responses.append(actions[step_count:])
    assert responses[0].min() < 100
    np.testing.assert_allclose(*responses, atol=1e-4)


@given(st.integers(0, 100))
def test_action_rate_limits_every_change(limited_agent, seed):
    actions = compute_actions(limited_agent, 60 + 100 * sample_observations(seed), 30)
    assert np.abs(np.diff(actions, prepend=30)).max() == pytest.approx(RATE, abs=1e-4)


def test_action_rate_applies_without_tracking():
    settings = {"policy.action_rate": 0.01, "probe.reset": False}
    agent = Agent(jax_test_envs.create_method_controller(load_family("pendulum"), "adapt", **settings))
    actions = compute_actions(agent, np.random.default_rng(0).standard_normal((20, 3)), 1.5)
    assert np.abs(np.diff(actions, prepend=1.5)).max() == pytest.approx(0.01, abs=1e-6)


@pytest.mark.slow
def test_exported_model_matches_tracking_agent(limited_agent, tmp_path):
    path = feeler.export(limited_agent, onnx=tmp_path / "agent.onnx")
    assert_model_matches_agent(path, limited_agent, feeler.make(FAMILY_PATH))


def test_example_pi_beats_constant_valve():
    def compute_mean_return(controller):
        options = {"family": FAMILY_PATH, "split": "test", "episodes": 8, "baseline": False, "margins": False}
        return feeler.eval(controller, score=False, **options)["splits"]["test"]["mean"]

    assert compute_mean_return(f"{FAMILY_PATH.parent}/pi.py:PI") > 0.5 * compute_mean_return(lambda _: [50.0])


def test_unquoted_name_and_constant_set_point_are_accepted():
    loops = load_family({"base": "pendulum", "track": {"observation": {"2": 1.5}}}).loops
    assert compute_errors(loops, np.array([[0.0, 0.0, 0.5]])).tolist() == [[1.0]]


@pytest.mark.parametrize(
    ("base", "table", "message"),
    [
        ("pendulum", {"observation.3": 0}, "observation.2"),
        ("pendulum", {"observation.0": "observation.0"}, "own set point"),
        ("pendulum", {"observation.0": 0, "observation.1": 0}, "2 tracked outputs and 1 actuators"),
        ("pendulum", {"observation.0": True}, "or a number"),
        ("cartpole", {"observation.0": 0}, "discrete"),
    ],
)
def test_invalid_table_is_rejected(base, table, message):
    with pytest.raises(feeler.InputError, match=message):
        load_family({"base": base, "track": table})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "blind"}, "--method adapt or history"),
        ({"settings": {"probe.reset": True}}, "has no probe"),
        ({"settings": {"policy.action_rate": "1,2"}}, "has 2 values"),
        ({"settings": {"policy.action_rate": 0}}, "above 0"),
    ],
)
def test_unsupported_training_is_rejected(family, options, message, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train(family, out=tmp_path / "run", **options)


@pytest.mark.slow
def test_agent_beats_nominal_pi(tmp_path):
    study = runpy.run_path(str(ROOT / "studies/process.py"))
    settings = {"belief.steps": 0}
    feeler.train(FAMILY_PATH, steps="1M", settings=settings, out=tmp_path / "run", progress=False, report=False)
    error, shifted_error, travel, offset = study["measure_run"]("exchanger", tmp_path / "run", 0).mean(axis=0)
    pi_error, _, pi_travel, _ = study["measure_best_pi"]("exchanger", is_nominal=True)[1].mean(axis=0)
    assert error < 0.9 * pi_error
    assert shifted_error == pytest.approx(error, rel=0.01)
    assert travel < 1.5 * pi_travel
    assert offset < 0.01
