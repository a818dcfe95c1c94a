"""Action lag, bias and dead band, and observation delay and quantization, against closed forms and SciPy."""

import gymnasium_test_envs
import jax
import numpy as np
import pytest
from scipy.signal import lfilter

import feeler
from feeler.families.loader import load_family
from feeler.methods.adapt.defaults import is_noisy, observes_state
from feeler.training.builders import get_history_delay
from feeler.utils.errors import InputError

PERIOD = 0.1
ECHO = gymnasium_test_envs.create_family_config(gymnasium_test_envs.Echo, period=PERIOD)
RANGES = {
    "action.delay.*": [0, 2],
    "action.gain.*": [0.5, 1.5],
    "action.deadband.*": [0, 0.5],
    "action.lag.*": [0, 0.5],
    "action.bias.*": [-0.5, 0.5],
    "observation.delay.*": [0, 3],
    "observation.bias.*": [-1, 1],
    "observation.quantization.*": [0, 0.2],
}


def load_with_ranges(config, ranges):
    return load_family(config | {"parameters": {name: {"range": bounds} for name, bounds in ranges.items()}})


def collect_observations(env, actions):
    return np.array([env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)])


def compute_echo_response(task, channel, actions, neutral):
    """Return the observations of one channel of `Echo`, by the order in the manual."""
    delay, gain, deadband, lag, bias, sensor_delay, offset, count = (
        task[name.replace("*", str(channel))] for name in RANGES
    )
    signal = gain * np.concatenate([np.full(1 + int(delay), neutral), actions])[: len(actions) + 1]
    signal = (np.sign(signal) * np.maximum(np.abs(signal) - deadband, 0)).clip(-2, 2)
    decay = np.exp(-PERIOD / lag)
    signal = lfilter([1 - decay], [1, -decay], signal[1:], zi=[decay * signal[0]])[0]
    signal = np.concatenate([np.zeros(1 + int(sensor_delay)), (signal + bias).clip(-2, 2)])[: len(actions) + 1]
    return np.round((signal + offset) / count) * count


def test_random_tasks_follow_the_documented_order_and_forget_the_previous_episode():
    family = load_with_ranges(ECHO | {"neutral_action": [0.7, -1]}, RANGES)
    space = family.parameter_space
    rng = np.random.default_rng(0)
    tasks = space.sample_tasks(rng, 8)
    actions = rng.uniform(-2, 2, (15, 8, 2)).astype(np.float32)
    seeds = np.zeros(8, np.uint32)
    is_reset = np.arange(8) > 0
    with family.open_vector_env(space, 8) as vector_env:
        state, _ = vector_env.step(vector_env.start(tasks[::-1], seeds), actions[-1])
        state = vector_env.reset(state, is_reset, tasks, seeds)
        observations = [state.observation]
        for action in actions:
            state, result = vector_env.step(state, action)
            observations.append(result.observation)
    for row, channel in np.ndindex(8, 2):
        task = dict(zip(space.names, tasks[row], strict=True))
        expected = compute_echo_response(task, channel, actions[:, row, channel], [0.7, -1][channel])
        assert np.allclose(np.array(observations)[:, row, channel], expected, atol=1e-5) == is_reset[row]


def test_lag_reaches_63_percent_after_one_time_constant_and_other_channels_are_unchanged():
    observations = collect_observations(feeler.make(ECHO, {"action.lag.0": 0.5}), np.ones((5, 2)))
    assert observations[-1, 0] == pytest.approx(1 - np.exp(-1))
    assert (observations[1:, 1] == 1).all()


def test_quantization_follows_noise():
    task = {"observation.noise": 1, "observation.quantization.0": 0.25}
    observations = collect_observations(feeler.make(ECHO, task), np.zeros((10, 2)))
    assert (observations % 0.25 == 0).all(axis=0).tolist() == [True, False]
    assert observations[:, 0].any()


def test_observation_delay_does_not_hide_divergence():
    env = feeler.make(ECHO, {"observation.delay": 3, "strength": 1e30})
    env.reset(seed=0)
    assert env.step(np.ones(2))[4]["diverged"]


def test_compiled_simulation_matches_the_filtered_plain_one_and_restores_snapshots():
    family = load_with_ranges({"base": "pendulum"}, {"action.lag": [0, 0.2], "observation.delay": [0, 2]})
    actions = np.random.default_rng(0).uniform(-2, 2, (12, 1)).astype(np.float32)
    decay = np.exp(-family.period / 0.2)
    filtered = lfilter([1 - decay], [1, -decay], actions, axis=0).astype(np.float32)
    tasks = np.array([[0.2, 2], [0, 0]], np.float32)

    def run_episodes(vector_env, actions):
        def step(state, action):
            state = vector_env.restore_snapshot(vector_env.take_snapshot(state), tasks)
            return vector_env.step(state, action)[0]._replace(tasks=state.tasks), state.observation

        return jax.lax.scan(step, vector_env.start(tasks, np.zeros(2, np.uint32)), actions)[1]

    tasks = jax.numpy.asarray(tasks)
    with family.open_vector_env(family.parameter_space, 2) as vector_env:
        observations = np.asarray(vector_env.compile(run_episodes)(vector_env, np.stack([actions, filtered], axis=1)))
    np.testing.assert_allclose(observations[:, 0], observations[(np.arange(12) - 2).clip(min=0), 1], atol=1e-5)


def test_check_sees_each_parameter_in_training_ranges_and_splits():
    ranges = {name.removesuffix(".*"): {"range": bounds} for name, bounds in RANGES.items()}
    split = {"action.lag": ranges.pop("action.lag")}
    parameters = feeler.check(ECHO | {"parameters": ranges, "splits": {"slow": split}})["parameters"]
    assert {parameter["effect"] for parameter in parameters.values()} == {"seen"}


@pytest.mark.parametrize(
    ("config", "name", "bounds", "message"),
    [
        (ECHO | {"period": None}, "action.lag", [0, 1], "Set period"),
        (ECHO, "action.lag", [-1, 1], "0 or more"),
        (ECHO, "action.deadband.1", [-1, 1], "0 or more"),
        (ECHO, "observation.quantization", [-1, 1], "0 or more"),
        (ECHO, "observation.delay", [0, 1.5], "whole numbers"),
        (ECHO, "observation.delay", [0, 501], "up to 500"),
        ({"base": "cartpole"}, "action.bias", [0, 1], "continuous action"),
    ],
)
def test_invalid_parameter_is_rejected(config, name, bounds, message):
    with pytest.raises(InputError, match=message):
        load_with_ranges(config, {name: bounds})


def test_agent_defaults_cover_delays_lag_and_quantization():
    ranges = {"action.delay": [0, 1], "observation.delay.0": [0, 3], "action.lag": [0, 0.1]}
    family = load_with_ranges({"base": "pendulum"}, ranges)
    assert get_history_delay(family) == 1 + 3 + 4  # two time constants at 20 Hz
    assert (observes_state(family), is_noisy(family)) == (False, False)
    family = load_with_ranges({"base": "pendulum"}, {"observation.quantization": [0, 0.1]})
    assert (observes_state(family), is_noisy(family)) == (True, True)
