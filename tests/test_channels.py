"""Action delay and gain, and observation noise and bias."""

import gymnasium_test_envs
import jax
import numpy as np
import pytest

import feeler
from feeler.families.loader import load_family

ECHO = gymnasium_test_envs.create_family_config(gymnasium_test_envs.Echo)
DICT_OBSERVATION_FAMILY = gymnasium_test_envs.create_family_config(
    gymnasium_test_envs.DictObservationEnv, critic_only=["secret"]
)
ALL_PERTURBATIONS = {
    "action.delay": {"range": [0, 2]},
    "action.gain": {"range": [0.5, 1]},
    "observation.noise": {"range": [0, 0.1]},
    "observation.bias.*": {"range": [-0.1, 0.1]},
}


def collect_observations(env, actions):
    env.reset(seed=0)
    return np.array([env.step(action)[0] for action in actions])


@pytest.fixture(
    scope="module",
    params=[("pendulum", 1, 0), ("pendulum", 1, 3), ("pusher", 7, 1), (ECHO, 2, 2), ("cartpole", None, 2)],
)
def impulse_response(request):
    """The delay, and the observations of three consecutive episodes: without, with and without an impulse."""
    family, action_size, delay = request.param
    zero, impulse = (np.zeros(action_size), np.ones(action_size)) if action_size else (0, 1)
    env = feeler.make(family, {"action.delay": delay})
    episodes = [[zero] * 6, [zero, impulse, zero, zero, impulse, impulse], [zero] * 6]
    return delay, *(collect_observations(env, actions) for actions in episodes)


def test_impulse_takes_effect_after_delay(impulse_response):
    delay, baseline, response, _ = impulse_response
    assert np.flatnonzero((baseline != response).any(axis=1))[0] == 1 + delay


def test_reset_clears_delay_queue(impulse_response):
    _, baseline, _, after_reset = impulse_response
    assert np.array_equal(after_reset, baseline)


def test_delay_queues_are_independent_between_environments():
    family = load_family(ECHO | {"parameters": {"action.delay": {"range": [0, 3]}}})
    tasks = np.array([[0.0], [1], [2], [2]])
    seeds = np.zeros(4, np.uint32)
    with family.open_vector_env(family.parameter_space, 4) as vector_env:
        state, result = vector_env.step(vector_env.start(tasks, seeds), np.ones((4, 2), np.float32))
        observations = [result.observation[:, 0]]
        state = vector_env.reset(state, np.arange(4) == 3, tasks, seeds)
        for _ in range(3):
            state, result = vector_env.step(state, np.zeros((4, 2), np.float32))
            observations.append(result.observation[:, 0])
    assert np.array_equal(observations, np.diag([1, 1, 1, 0]))


def test_perturbations_apply_per_channel():
    task = {"action.gain": 0.5, "action.gain.1": 3, "action.delay.1": 1, "observation.bias.0": 10}
    observations = collect_observations(feeler.make(ECHO, task), [[1, 0.5], [2, 1], [0, 0]])
    assert observations.tolist() == [[10.5, 0], [11, 1.5], [10, 2]]  # the last is clipped to the action bounds


@pytest.fixture(scope="module")
def observation_error():
    actions = np.zeros((200, 1))
    noisy = collect_observations(feeler.make("pendulum", {"observation.noise.2": 0.3}), actions)
    return noisy - collect_observations(feeler.make("pendulum"), actions)


def test_noise_does_not_affect_dynamics(observation_error):
    assert np.abs(observation_error[:, :2]).max() < 1e-4


def test_noise_has_declared_standard_deviation(observation_error):
    assert observation_error[:, 2].std() == pytest.approx(0.3, rel=0.15)


def test_noise_is_uncorrelated_between_steps(observation_error):
    assert abs(np.corrcoef(observation_error[1:, 2], observation_error[:-1, 2])[0, 1]) < 0.2


@pytest.fixture(scope="module")
def panel_bias():
    unbiased, _ = feeler.make(DICT_OBSERVATION_FAMILY).reset(seed=0)
    biased, _ = feeler.make(DICT_OBSERVATION_FAMILY, {"observation.bias": 1, "observation.bias.level.1": 5}).reset(
        seed=0
    )
    return {key: np.ravel(biased[key] - unbiased[key]) for key in unbiased}


def test_dict_channels_are_addressed_by_key(panel_bias):
    assert panel_bias["level"] == pytest.approx([1, 5])


@pytest.mark.parametrize("key", ["mode", "secret"], ids=["discrete", "critic_only"])
def test_bias_skips_field(panel_bias, key):
    assert not panel_bias[key].any()


def test_wildcard_expands_to_continuous_agent_channels():
    family = load_family(DICT_OBSERVATION_FAMILY | {"parameters": {"observation.noise.*": {"range": [0, 1]}}})
    assert family.parameter_space.names == ("observation.noise.level.0", "observation.noise.level.1")


def test_cartpole_gain_scales_force():
    actual = collect_observations(feeler.make("cartpole", {"action.gain": 0.5}), [1, 1, 0])
    expected = collect_observations(feeler.make("cartpole", {"force": 5}), [1, 1, 0])
    assert np.array_equal(actual, expected)


@pytest.fixture(scope="module")
def perturbed_family():
    return load_family({"base": "pendulum", "parameters": ALL_PERTURBATIONS})


@pytest.fixture(scope="module")
def perturbed_tasks(perturbed_family):
    return perturbed_family.parameter_space.sample_tasks(np.random.default_rng(0), 32).astype(np.float32)


def test_all_perturbations_run_in_compiled_loop(perturbed_family, perturbed_tasks):
    seeds = np.arange(32, dtype=np.uint32)

    def run_episodes(vector_env, tasks):
        def step(state, action):
            state, result = vector_env.step(state, action)
            return vector_env.reset(state, result.truncated, tasks, seeds), result

        return jax.lax.scan(step, vector_env.start(tasks, seeds), np.ones((4, 32, 1), np.float32))[1]

    with perturbed_family.open_vector_env(perturbed_family.parameter_space, 32) as vector_env:
        assert not vector_env.compile(run_episodes)(vector_env, perturbed_tasks).diverged.any()


def test_sampled_delays_are_integers(perturbed_tasks):
    assert set(perturbed_tasks[:, 0]) == {0, 1, 2}


def test_perturbed_task_has_no_optimal_return(perturbed_family, perturbed_tasks):
    assert not perturbed_family.backend.optimum.can_solve(perturbed_family.parameter_space, perturbed_tasks[:1], 200)
