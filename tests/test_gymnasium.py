"""Families built on Gymnasium environments: parameters, spaces, horizons and training."""

import copy

import gymnasium
import gymnasium_test_envs as envs
import jax_test_envs
import numpy as np
import pytest
from gymnasium import spaces
from rollout_helpers import collect_rollout

import feeler
from feeler.agents.agent import Agent
from feeler.families.loader import load_family
from feeler.methods.registry import METHODS

PANEL_FAMILY = envs.create_family_config("gymnasium_test_envs:DictObservationEnv", "rate", critic_only=["secret"])


def run_episode(env, step_count=8):
    env.action_space.seed(0)
    observations = [env.reset(seed=1)[0]]
    observations += [env.step(env.action_space.sample())[0] for _ in range(step_count)]
    return np.array(observations)


def make_cartpole(**attributes):
    """Return CartPole with `attributes` set, and the values that its constructor derives from them updated."""
    env = gymnasium.make("CartPole-v1")
    cartpole = env.unwrapped
    vars(cartpole).update(attributes)
    cartpole.total_mass = cartpole.masspole + cartpole.masscart
    cartpole.polemass_length = cartpole.masspole * cartpole.length
    return env


@pytest.mark.parametrize("task", [{"force_mag": 4.0}, {"masscart": 3.0}, {"length": 1.5, "masspole": 0.8}])
@pytest.mark.parametrize("entry_point", ["CartPole-v1", envs.make_wrapped_cartpole])
def test_attribute_updates_values_derived_in_constructor(entry_point, task):
    actual = run_episode(feeler.make({"gymnasium": entry_point}, task))
    np.testing.assert_allclose(actual, run_episode(make_cartpole(**task)), atol=1e-6)
    assert np.abs(actual - run_episode(make_cartpole())).max() > 0.01


def test_attribute_override_leaves_class_unmodified():
    run_episode(feeler.make({"gymnasium": "CartPole-v1"}, {"length": 1.5}))
    assert vars(gymnasium.make("CartPole-v1").unwrapped)["length"] == 0.5


def test_constructor_argument_is_parameter():
    actual = run_episode(feeler.make({"gymnasium": "Pendulum-v1"}, {"g": 3}))
    np.testing.assert_allclose(actual, run_episode(gymnasium.make("Pendulum-v1", g=3.0)), atol=1e-6)


def test_setter_argument_is_scaled_from_its_default():
    family = envs.create_family_config(envs.Echo, setter=envs.set_power, parameters={"power": {"scale": [1, 4]}})
    np.testing.assert_array_equal(run_episode(feeler.make(family, {"power": 3})), 3 * run_episode(envs.Echo()))


def test_mujoco_parameters_match_batched_simulator():
    task = {"body.r_forearm_link.length": 0.45, "joint.r_shoulder_pan_joint.damping": 3.0, "gravity": 0.5}
    actual = run_episode(feeler.make({"gymnasium": "Pusher-v5"}, task), step_count=4)
    expected = run_episode(feeler.make("pusher", task), step_count=4)
    nominal = run_episode(gymnasium.make("Pusher-v5"), step_count=4)
    assert np.abs(actual - expected)[:, :17].max() < 0.01  # the initial states differ slightly
    assert np.abs(actual - nominal)[:, :17].max() > 0.1


@pytest.fixture(scope="module")
def varying_bounds_family():
    return load_family(envs.create_family_config(envs.VariableBounds, parameters={"limit": {"range": [1, 5]}}))


def test_action_bounds_cover_all_tasks(varying_bounds_family):
    assert varying_bounds_family.spaces.actions.high == (5, 5)


def test_action_is_clipped_to_bounds_of_each_task(varying_bounds_family):
    result = envs.step_batch(varying_bounds_family, tasks=[[1], [4]], action=5)
    assert result.observation.tolist() == [[1, 1], [4, 4]]


@pytest.mark.parametrize(("keys", "expected_length"), [({}, 5), ({"horizon": 8}, 8)])
def test_horizon_overrides_time_limit(keys, expected_length):
    env = feeler.make({"gymnasium": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5)} | keys)
    env.reset()
    truncated = [env.step([0])[3] for _ in range(expected_length)]
    assert truncated == [False] * (expected_length - 1) + [True]


def test_transition_stays_within_one_episode():
    family = load_family(
        envs.create_family_config(envs.StepCounter, parameters={"length": {"range": [2, 9], "whole": True}})
    )
    lengths = np.arange(2.0, 10)[:, None]
    transitions, step_info = collect_rollout(
        family, jax_test_envs.create_untrained_controller(family, probe=4), lengths, 8, 40
    )
    np.testing.assert_array_equal(
        transitions.next_features[..., :2], transitions.features[..., :2] + np.float32([0, 1])
    )
    completed = step_info.completed
    np.testing.assert_array_equal(step_info.episode_return[completed], step_info.task[completed][:, 0])


def test_critic_only_key_is_hidden_from_actor():
    family = load_family(PANEL_FAMILY)
    transitions, _ = collect_rollout(
        family, jax_test_envs.create_untrained_controller(family), np.array([[0.75]]), 1, 2
    )
    assert transitions.features.shape[-1] == 5
    assert transitions.critic_observation[0, 0].tolist() == [0.25, 0.75]


@pytest.fixture(scope="module")
def panel_observations():
    space = copy.deepcopy(envs.DictObservationEnv.observation_space)
    space.seed(0)
    return [space.sample() for _ in range(30)]


def compute_actions(agent, observations):
    agent.reset()
    return [agent.act(observation) for observation in observations]


# The excluded methods share their controller with an included one.
@pytest.mark.parametrize("method", sorted(set(METHODS) - {"al-epi", "nominal", "osi"}))
@pytest.mark.slow("epi", "posec", "rma", "lstm", "oracle", "history", "blind")
def test_method_learns_discrete_actions_from_dict_observations(method, panel_observations, tmp_path):
    settings = {"learner.hidden": "32,32"} | ({"predictor.hidden": "32,32"} if method == "epi" else {})
    run = feeler.train(
        PANEL_FAMILY, method=method, steps=20_000, settings=settings, out=tmp_path / "run", progress=False
    )
    assert "vine" not in run.ledger.get("probe", {})  # it needs snapshots
    result = feeler.eval(run, episodes=32, baseline=False, margins=False)
    assert result["splits"]["test"]["mean"] > -6  # the action 0 has a return of -10

    agent = feeler.load(run, task={"rate": 1} if method == "oracle" else None)
    agent.probe(envs.DictObservationEnv(), seed=0)
    assert {-1, 1} <= set(compute_actions(agent, panel_observations)) <= {-1, 0, 1}


@pytest.fixture(scope="module")
def panel_agent():
    return Agent(jax_test_envs.create_untrained_controller(load_family(PANEL_FAMILY)))


def test_discrete_action_is_python_int(panel_agent, panel_observations):
    assert set(map(type, compute_actions(panel_agent, panel_observations))) == {int}


@pytest.mark.parametrize(
    "transform",
    [
        lambda observation: dict(reversed(observation.items())),
        lambda observation: observation | {"secret": np.nan},
        lambda observation: {"mode": observation["mode"], "level": observation["level"]},
    ],
    ids=["reordered keys", "invalid critic key", "missing critic key"],
)
def test_action_depends_only_on_actor_keys(transform, panel_agent, panel_observations):
    expected = compute_actions(panel_agent, panel_observations)
    assert len(set(expected)) > 1
    assert compute_actions(panel_agent, map(transform, panel_observations)) == expected


def test_missing_observation_key_raises(panel_agent, panel_observations):
    with pytest.raises(feeler.InputError, match="no key 'mode'"):
        panel_agent.act({"level": panel_observations[0]["level"]})


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (envs.create_echo_family(action_space=spaces.MultiDiscrete([2, 2])), "action space MultiDiscrete"),
        (envs.create_echo_family(action_space=spaces.Box(-np.inf, np.inf, (2,))), "has no bounds"),
        (envs.create_echo_family(observation_space=spaces.Tuple([spaces.Discrete(2)])), "not supported"),
        (envs.create_echo_family(observation_space=spaces.Box(0, 1, (96, 96, 3))), "not images"),
        ({"gymnasium": envs.Echo}, "Add horizon"),
        ({"gymnasium": "Acrobat-v1"}, "Did you mean 'Acrobot-v1'"),
        ({"gymnasium": "gymnasium_test_envs:Eco"}, "Echo"),
        ({"gymnasium": "nowhere:Thing-v0"}, "No module named 'nowhere'"),
        (envs.create_family_config(envs.make_wrapped_cartpole, "forcemag"), "Did you mean 'force_mag'"),
        (envs.create_family_config(envs.DictObservationEnv, critic_only=["secrets"]), "Did you mean 'secret'"),
        (envs.create_family_config(envs.Echo, settings={"probe.transitions": "vin"}), "Did you mean 'vine'"),
        (envs.create_family_config(envs.Echo, arguments={"size": 1}), "TypeError"),
        (envs.create_family_config(envs.Echo, "action_space"), "not a number"),
    ],
)
def test_invalid_family_raises_before_creating_run_directory(family, message, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train(family, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
