"""Limits on a probe's actions and observations, and on the sizes of a run."""

from unittest import mock

import jax_test_envs
import numpy as np
import pytest
from rollout_helpers import collect_rollout

import feeler
from feeler.agents.agent import Agent
from feeler.commands.training_job import create_training_job
from feeler.families.loader import load_family

FAMILY = load_family({"base": "pendulum", "horizon": 20})
PROBE_LENGTH = 8
MAX_RATE = 0.3
MAX_SPEED = 1.2
ACTION_LIMITS = {"probe.action_low": -0.5, "probe.action_high": 1, "probe.action_rate": MAX_RATE}
SPEED_LIMITS = {"probe.observation_low": f"-inf,-inf,{-MAX_SPEED}", "probe.observation_high": f"inf,inf,{MAX_SPEED}"}
TASKS = np.linspace(0.5, 6, 6, dtype=np.float32)[:, None]


def create_agent(method, settings):
    return Agent(jax_test_envs.create_method_controller(FAMILY, method, **settings, **{"probe.length": PROBE_LENGTH}))


@pytest.fixture(scope="module", params=["adapt", "epi", "posec"])
def action_limited_agent(request):
    return create_agent(request.param, ACTION_LIMITS)


@pytest.fixture(scope="module")
def exploring_rollout(action_limited_agent):
    tasks = FAMILY.parameter_space.sample_tasks(np.random.default_rng(0), 32)
    return collect_rollout(FAMILY, action_limited_agent.controller, tasks, 32, 60, trained_stages=("probe", "task"))


def compute_action_changes(rollout):
    """Return the absolute change of action at each step. An episode starts from 0."""
    action = rollout.info.action[..., 0]
    previous_action = np.vstack([np.zeros_like(action[:1]), np.where(rollout.transitions.done, 0, action)[:-1]])
    return np.abs(action - previous_action)


def test_probe_actions_stay_within_bounds_in_training(exploring_rollout):
    actions = exploring_rollout.info.action[exploring_rollout.info.probing]
    assert actions.min() >= -0.5
    assert actions.max() <= 1


def test_probe_actions_obey_rate_limit_in_training(exploring_rollout):
    changes = compute_action_changes(exploring_rollout)[exploring_rollout.info.probing]
    assert changes.max() == pytest.approx(MAX_RATE, abs=1e-5)


def test_rate_limit_does_not_apply_to_task(exploring_rollout):
    assert compute_action_changes(exploring_rollout)[~exploring_rollout.info.probing].max() > 1


def test_deployed_rate_limit_starts_from_neutral_action(action_limited_agent):
    action_limited_agent.forget()
    assert abs(action_limited_agent.act([1, 0, 0])[0]) <= MAX_RATE + 1e-6


def test_deployed_rate_limit_counts_from_applied_action(action_limited_agent):
    action_limited_agent.forget()
    action_limited_agent.act([1, 0, 0])
    assert 1 - MAX_RATE - 1e-6 <= action_limited_agent.act([1, 0, 0], applied=[1])[0] <= 1


@pytest.fixture(scope="module", params=[("adapt", True), ("epi", True), ("epi", False)], ids=str)
def speed_limited_agent(request):
    method, reset = request.param
    return create_agent(method, SPEED_LIMITS | {"probe.reset": reset})


@pytest.mark.parametrize("on_host", [False, True])
def test_probe_takes_no_action_past_observation_limit(speed_limited_agent, on_host):
    controller = speed_limited_agent.controller
    transitions, info = collect_rollout(FAMILY, controller, TASKS, len(TASKS), 10, on_host=on_host, trained_stages=())
    speed = controller.feature_layout.select_part(transitions.features, "observation")[..., 2]
    assert np.abs(speed[info.probing]).max() <= MAX_SPEED


def test_deployed_probe_aborts_at_same_step_as_in_training(speed_limited_agent):
    agent = speed_limited_agent
    seeds = np.arange(len(TASKS), dtype=np.uint32)
    transitions, info = collect_rollout(FAMILY, agent.controller, TASKS, len(TASKS), 10, seeds=seeds, trained_stages=())
    step_counts = info.probing.sum(axis=0)
    assert step_counts.min() < 5
    assert step_counts.max() == PROBE_LENGTH
    for index, step_count in enumerate(step_counts):
        env = mock.Mock(wraps=feeler.make(FAMILY, {"length": TASKS[index, 0]}))
        agent.probe(env, seed=index)
        assert env.step.call_count == step_count
        assert transitions.done[step_count - 1, index] == agent.controller.spec.probe.reset
        assert agent.probe_aborted or step_count == PROBE_LENGTH


def test_first_observation_past_limit_aborts_probe(speed_limited_agent):
    agent = speed_limited_agent
    agent.forget()
    agent.act([1, 0, 5])
    assert agent.probe_aborted
    assert not agent.probing
    assert agent.wants_reset == agent.controller.spec.probe.reset


def test_aborted_probe_does_not_restart_within_limits(speed_limited_agent):
    env = mock.Mock(**{"reset.return_value": ([1, 0, 5], {})})
    speed_limited_agent.probe(env)
    speed_limited_agent.act([1, 0, 0])
    assert not speed_limited_agent.probing


def test_from_run_rejects_dropping_limits_of_family(pendulum_run):
    family = {"base": "pendulum", "settings": {"probe.action_high": 0.1}}
    with pytest.raises(feeler.InputError, match=r"probe\.action_high is \(\)"):
        create_training_job(family, "al-epi", {}, {}, pendulum_run)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("pendulum", {"probe.action_low": "1,2"}, "has 2 values"),
        ("pendulum", {"probe.action_low": 3}, "from 3 to 2"),
        ("pendulum", {"probe.action_rate": -1}, "negative"),
        ("pendulum", {"probe.observation_low": "nan"}, "finite"),
        ("cartpole", {"probe.action_rate": 1}, "Discrete"),
    ],
)
def test_invalid_probe_limit_is_rejected(family, settings, message):
    with pytest.raises(feeler.InputError, match=message):
        create_training_job(family, "adapt", settings, {}, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner.hidden": [4096] * 8}, "weights, over the limit"),
        ({"learner.envs": 65536, "belief.window": 200, "steps": "1e9"}, "GB, over the limit"),
    ],
)
def test_size_over_memory_limit_is_rejected(settings, message):
    with pytest.raises(feeler.InputError, match=message):
        create_training_job("pendulum", "adapt", settings, {}, None)


@pytest.mark.parametrize(
    ("family", "period"),
    [("hopper", 0.008), ({"gymnasium": "CartPole-v1"}, 0.02), ({"base": "puck", "period": 0.5}, 0.5)],
)
def test_agent_has_control_period_of_family(family, period):
    assert Agent(jax_test_envs.create_method_controller(family, "blind")).period == period


@pytest.fixture(scope="module", params=["adapt", "lstm"])
def unlimited_agent(request):
    return Agent(jax_test_envs.create_method_controller(FAMILY, request.param, **{"probe.reset": False}))


def test_actions_stay_within_bounds_for_extreme_observations(unlimited_agent):
    rng = np.random.default_rng(0)
    unlimited_agent.forget()
    for _ in range(200):
        observation = rng.normal(size=3) * 10.0 ** rng.integers(-20, 14)
        assert abs(unlimited_agent.act(observation, applied=[2])[0]) <= 2


@pytest.mark.parametrize(("observation", "applied"), [([1e38, 0, 0], None), ([1, 0, 0], [np.nan]), ([1, 0, 0], "full")])
def test_act_rejects_invalid_input(unlimited_agent, observation, applied):
    unlimited_agent.forget()
    with pytest.raises(feeler.InputError):
        unlimited_agent.act(observation, applied)
