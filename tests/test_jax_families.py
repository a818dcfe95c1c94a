"""The built-in JAX simulators, their random numbers, and parameter sampling."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import feeler
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.families.loader import load_family
from feeler.simulators.builtin.pendulum_optimum import compute_optimal_returns
from feeler.simulators.rng import BatchRNG
from feeler.simulators.vector_env import VectorEnv

SEEDS = np.arange(4000, dtype=np.uint32)
STEP_COUNTS = np.zeros(4000, np.int32)


def measure_pendulum_error(task, attributes):
    """Return the maximum one-step difference from Gymnasium's pendulum with `attributes`, over one episode."""
    env = feeler.make("pendulum", task=task)
    reference = gymnasium.make("Pendulum-v1")
    observation, _ = env.reset(seed=3)
    reference.reset(seed=0)
    vars(reference.unwrapped).update(attributes)
    rng = np.random.default_rng(0)
    max_error = 0
    for _ in range(200):
        reference.unwrapped.state = np.array([np.arctan2(observation[1], observation[0]), observation[2]], float)
        action = rng.uniform(-4, 4, 1).astype(np.float32)
        observation, reward, *done_flags, _ = env.step(action)
        expected_observation, expected_reward, *expected_done_flags, _ = reference.step(action)
        assert done_flags == expected_done_flags
        max_error = max(max_error, np.abs(observation - expected_observation).max(), abs(reward - expected_reward))
    assert done_flags == [False, True]
    return max_error


@pytest.mark.parametrize(
    ("task", "attributes"),
    [
        ({}, {}),
        ({"length": 3.1, "mass": 0.4, "gravity": 7, "max_torque": 3}, {"l": 3.1, "m": 0.4, "g": 7, "max_torque": 3}),
    ],
)
def test_pendulum_matches_gymnasium(task, attributes):
    assert measure_pendulum_error(task, attributes) < 2e-5


def test_pendulum_comparison_detects_wrong_length():
    assert measure_pendulum_error({"length": 1.01}, {}) > 1e-3


@pytest.mark.parametrize("task", [{}, {"length": 1.2, "pole_mass": 0.4, "cart_mass": 0.6, "force": 6}])
def test_cartpole_matches_gymnasium(task):
    env = feeler.make("cartpole", task=task)
    reference = gymnasium.make("CartPole-v1").unwrapped
    rng = np.random.default_rng(0)
    if task:
        reference.length, reference.masspole, reference.masscart, reference.force_mag = task.values()
        reference.total_mass = reference.masspole + reference.masscart
        reference.polemass_length = reference.masspole * reference.length
    for seed in range(5):
        reference.reset(seed=0)
        reference.state = env.reset(seed=seed)[0].astype(float)
        terminated = False
        while not terminated:
            action = int(rng.integers(2))
            observation, reward, terminated, truncated, _ = env.step(action)
            expected = reference.step(action)
            np.testing.assert_allclose(observation, expected[0], atol=1e-4)
            assert (reward, terminated, truncated) == expected[1:4]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["pendulum", "cartpole", "puck"])
def test_make_passes_gymnasium_env_checker(name):
    check_env(feeler.make(name), skip_render_check=True)


@pytest.mark.parametrize("name", ["pendulum", "cartpole", "puck"])
def test_initial_state_depends_on_seed(name):
    env = feeler.make(name)
    assert not np.array_equal(env.reset(seed=1)[0], env.reset(seed=2)[0])


@pytest.fixture(params=[(0.6, 0.2), (1.4, 0.45)])
def shoot_puck(request):
    mass, friction = request.param
    env = feeler.make("puck", task={"mass": mass, "friction": friction})
    return functools.partial(run_puck_episode, env, mass, friction)


def run_puck_episode(env, mass, friction, seed, impulse_factor=1.0, later_action=0.0):
    """Shoot with a multiple of the optimal impulse. Return the target, the return and the last observed position."""
    target = env.reset(seed=seed)[0][2]
    impulse = impulse_factor * mass * np.sqrt(2 * friction * 9.81 * target)
    steps = [env.step([action]) for action in [impulse] + [later_action] * 11]
    observations, rewards, terminated, _, _ = zip(*steps, strict=True)
    assert terminated == (False,) * 11 + (True,)
    return target, sum(rewards), observations[-1][0]


def test_optimal_impulse_stops_puck_on_target(shoot_puck):
    targets, returns, positions = np.array([shoot_puck(seed) for seed in range(50)]).T
    assert np.abs(returns).max() < 1e-5
    assert abs((positions - targets).mean()) < 0.015  # the sensor noise is 0.03 m


def test_later_puck_actions_have_no_effect(shoot_puck):
    assert shoot_puck(0, later_action=5.0) == shoot_puck(0)


def test_puck_distance_is_quadratic_in_impulse(shoot_puck):
    target, episode_return, _ = shoot_puck(0, impulse_factor=1.1)
    assert episode_return == pytest.approx(-0.21 * target, rel=1e-4)


def test_pendulum_optimum_matches_independent_solution():
    """A separate implementation gave -125 for four short rods on this grid of initial states."""
    angles, speeds = np.meshgrid((np.arange(64) + 0.5) / 64 * 2 * np.pi - np.pi, np.linspace(-1, 1, 16))
    starts = np.stack([angles.ravel(), speeds.ravel()], axis=1)
    nominal = {"mass": 1.0, "gravity": 10.0, "max_torque": 2.0}
    lengths = np.linspace(0.5, 1.3, 4).tolist()
    returns = [compute_optimal_returns(nominal | {"length": length}, starts, 200) for length in lengths]
    assert np.mean(returns) == pytest.approx(-125, abs=1.5)


@pytest.fixture(scope="module")
def replayed_observations():
    """The observations of a step, and of its replay from a snapshot with more friction in the second environment."""
    family = load_family("puck")
    tasks = np.array([[1.0, 0.3]] * 2, np.float32)
    other_tasks = np.array([[1, 0.3], [1, 0.4]], np.float32)
    action = np.full((2, 1), 3.0, np.float32)

    def take_snapshot_after_shot(vector_env):
        state, _ = vector_env.step(vector_env.start(tasks, np.array([1, 2], np.uint32)), action)
        return vector_env.take_snapshot(state)

    with family.open_vector_env(family.parameter_space, 2) as vector_env:
        snapshot = vector_env.compile(take_snapshot_after_shot)(vector_env)
        step = functools.partial(vector_env.compile(VectorEnv.step), vector_env)
        _, original = step(snapshot, action)
        _, replayed = step(vector_env.restore_snapshot(snapshot, other_tasks), action)
    return np.asarray(original.observation), np.asarray(replayed.observation)


def test_snapshot_replays_exactly_with_sensor_noise(replayed_observations):
    original, replayed = replayed_observations
    assert np.array_equal(replayed[0], original[0])


def test_snapshot_replays_under_another_task(replayed_observations):
    original, replayed = replayed_observations
    assert replayed[1, 1] - original[1, 1] == pytest.approx(-0.1 * 9.81 * 0.1, abs=1e-5)


@pytest.fixture(scope="module")
def uniform_samples():
    """Two samples from one call, one from the next call, and one from the next step."""
    random = BatchRNG(SEEDS, STEP_COUNTS)
    return np.hstack([random.uniform(size=2), random.uniform(), BatchRNG(SEEDS, STEP_COUNTS + 1).uniform()])


def test_uniform_samples_pass_kolmogorov_smirnov_test(uniform_samples):
    assert min(stats.kstest(column, "uniform").pvalue for column in uniform_samples.T) > 1e-3


def test_uniform_samples_are_uncorrelated(uniform_samples):
    with_adjacent_seeds = np.hstack([uniform_samples, np.roll(uniform_samples, 1, axis=0)])
    assert np.abs(np.corrcoef(with_adjacent_seeds.T) - np.eye(8)).max() < 0.06


def test_normal_samples_pass_kolmogorov_smirnov_test():
    assert stats.kstest(BatchRNG(SEEDS, STEP_COUNTS).normal(2).ravel(), "norm").pvalue > 1e-3


def test_jax_samples_equal_numpy_samples(uniform_samples):
    jax_samples = jax.jit(lambda seeds: BatchRNG(seeds, jnp.zeros(3, int)).uniform(size=2))(SEEDS[5:8])
    assert np.array_equal(jax_samples, uniform_samples[5:8, :2])


@given(st.floats(0.01, 100), st.floats(1.01, 100), st.booleans(), st.floats(0, 1))
def test_unit_cube_mapping_round_trips_within_bounds(low, ratio, log, point):
    parameter_space = ParameterSpace((Parameter("pinned", 2, 2), Parameter("free", low, low * ratio, log=log)))
    task = parameter_space.from_unit_cube(np.array([[point]]))
    assert task[0, 0] == 2
    assert low <= task[0, 1] <= low * ratio
    assert parameter_space.to_unit_cube(task) == pytest.approx(point, abs=1e-9)


def test_integer_parameter_is_sampled_uniformly():
    tasks = ParameterSpace((Parameter("delay", 0, 3, integer=True),)).sample_tasks(np.random.default_rng(0), 4000)
    values, counts = np.unique(tasks, return_counts=True)
    assert values.tolist() == [0, 1, 2, 3]
    assert counts.min() > 900
