"""The built-in MuJoCo families, compared with Gymnasium and with analytic results."""

import gymnasium
import jax
import jax.numpy as jnp
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.families.loader import list_builtin_names, load_family
from feeler.simulators.mujoco.objective import World
from feeler.simulators.rng import BatchRNG

GYMNASIUM_IDS = {
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "half-cheetah": "HalfCheetah-v5",
    "ant": "Ant-v5",
    "pusher": "Pusher-v5",
}
GYMNASIUM_OPTIONS = {"ant": {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0}}
MUJOCO_FAMILIES = [*GYMNASIUM_IDS, "striker", "striker-epi", "thrower"]
# The positions in the observation of an arm family.
TIP = slice(14, 17)
BALL = slice(17, 20)
GOAL = slice(20, 23)
pytestmark = pytest.mark.filterwarnings("ignore:compiler attribute")


def make_gymnasium_env(name):
    return gymnasium.make(GYMNASIUM_IDS[name], **GYMNASIUM_OPTIONS.get(name, {}))


def start_vector_env(family, env_count=1, task=None, seed=0):
    parameter_space = family.get_single_task_space(task or {})
    tasks = np.tile(parameter_space.low, (env_count, 1))
    with family.open_vector_env(parameter_space, env_count) as vector_env:
        return vector_env, vector_env.start(tasks, np.arange(seed, seed + env_count, dtype=np.uint32))


def apply_actions(vector_env, state, actions):
    results = []
    for action in actions:
        state, result = vector_env.step(state, action)
        results.append(result)
    return state, results


def measure_max_error_from_gymnasium(name, task=None):
    """Return the largest difference in an observation, reward or episode-end flag over three episodes."""
    family = load_family(name)
    reference = make_gymnasium_env(name)
    errors = []
    for seed in range(3):
        vector_env, state = start_vector_env(family, task=task, seed=seed)
        reference.reset(seed=0)
        reference.unwrapped.set_state(vector_env.simulation.batch.qpos[0], vector_env.simulation.batch.qvel[0])
        errors.append(state.observation[0] - reference.unwrapped._get_obs())
        for action in family.spaces.actions.sample_actions(np.random.default_rng(seed), 100):
            state, result = vector_env.step(state, action[None])
            observation, reward, terminated, truncated, _ = reference.step(action)
            actual = np.hstack([result.observation[0], result.reward, result.terminated, result.truncated])
            errors.append(actual - np.hstack([observation, reward, terminated, truncated]))
            if terminated:
                break
    return np.abs(np.concatenate(errors)).max()


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_nominal_task_matches_gymnasium(name):
    assert measure_max_error_from_gymnasium(name) < 1e-5


def test_gymnasium_comparison_detects_one_percent_mass_change():
    assert measure_max_error_from_gymnasium("hopper", {"body.torso.mass": 1.01}) > 1e-3


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_limits_match_gymnasium(name):
    family = load_family(name)
    reference = make_gymnasium_env(name)
    assert family.horizon == reference.spec.max_episode_steps
    np.testing.assert_array_equal(feeler.make(family).action_space.high, reference.action_space.high)


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_initial_state_distribution_matches_gymnasium(name):
    reference = make_gymnasium_env(name)
    expected = np.array([reference.reset(seed=seed)[0] for seed in range(600)])
    _, state = start_vector_env(load_family(name), 600)
    actual = state.observation.astype(float)
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.15, atol=1e-6)
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.25 * expected.std(axis=0) + 1e-6).all()


@pytest.mark.parametrize("name", list_builtin_names())
def test_check_detects_effect_of_every_builtin_parameter(name):
    assert {parameter["effect"] for parameter in feeler.check(name)["parameters"].values()} == {"seen"}


@pytest.mark.parametrize("name", MUJOCO_FAMILIES)
def test_family_has_out_of_distribution_split(name):
    family = load_family(name)
    assert any((family.get_split(split).low >= family.parameter_space.high).any() for split in family.splits)


@pytest.mark.parametrize("name", MUJOCO_FAMILIES)
def test_compiled_objective_matches_numpy(name):
    family = load_family(name)
    vector_env, state = start_vector_env(family, 3)
    objective = family.backend.inner.objective
    host_world = vector_env.simulation.create_world(np.arange(3))
    fields = {field: getattr(host_world, field) for field in ("qpos", "qvel", "xpos", "site_xpos", "mocap_pos")}
    action = np.ones((3, family.spaces.actions.size))

    def call_all_methods(fields, seeds, xp):
        world = World(host_world.model, fields.__getitem__, 3, host_world.dt, xp)
        random = BatchRNG(seeds, 0 * seeds)
        start_fields = objective.start(world, random)
        memo = objective.begin(world, random)
        memo = {**memo, **objective.update(world, memo, random)}
        outputs = [method(world, memo) for method in (objective.observe, objective.ended, objective.measures)]
        return jax.tree.leaves([start_fields, memo, objective.reward(world, memo, action), outputs])

    compiled_outputs = jax.jit(call_all_methods, static_argnums=2)(fields, state.seeds, jnp)
    for actual, expected in zip(compiled_outputs, call_all_methods(fields, state.seeds, np), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["hopper", "striker", "thrower"])
def test_restored_snapshot_reproduces_steps(name):
    family = load_family(name)
    vector_env, state = start_vector_env(family, 4, {"action.delay": 2, "observation.noise": 0.01})
    actions = family.spaces.actions.sample_actions(np.random.default_rng(0), 40, 4)
    state, _ = apply_actions(vector_env, state, actions[:20])
    snapshot = vector_env.take_snapshot(state)
    state, expected = apply_actions(vector_env, state, actions[20:])
    vector_env.reset(state, np.ones(4, bool), 1.1 * state.tasks.clip(max=1.5), state.seeds + 9)
    _, actual = apply_actions(vector_env, vector_env.restore_snapshot(snapshot, snapshot.tasks), actions[20:])
    assert jax_test_envs.are_trees_equal(actual, expected)


@pytest.fixture(params=[(0.4, 0.291), (0.2, 0.1), (0.6, 0.5)])
def arm_lengths(request):
    return request.param


@pytest.fixture
def thrower_env(arm_lengths):
    family = load_family("thrower")
    return feeler.make(family, dict(zip(family.parameter_space.names, arm_lengths, strict=True)))


def test_thrower_tip_position_follows_arm_lengths(thrower_env, arm_lengths):
    upper_arm_length, forearm_length = arm_lengths
    radius = forearm_length + 0.03
    observation, _ = thrower_env.reset(seed=0)
    expected = [0.1 + upper_arm_length, -0.6 - radius * np.sin(0.392), radius * np.cos(0.392)]
    assert observation[TIP] == pytest.approx(expected, abs=1e-5)


def test_thrower_keeps_ball_at_zero_torque(thrower_env):
    thrower_env.reset(seed=0)
    for _ in range(100):
        observation, *_ = thrower_env.step(np.zeros(7))
    assert np.linalg.norm(observation[BALL] - observation[TIP]) < 0.2
    assert observation[BALL][2] > -0.2


def simulate_moving_ball(name, compute_velocity, step_count, task=None):
    """Return rewards and observations at zero torque, with the ball started at `compute_velocity(goal - ball)`."""
    vector_env, state = start_vector_env(load_family(name), task=task)
    goal_offset = state.observation[0, GOAL] - state.observation[0, BALL]
    vector_env.simulation.batch.qvel[0, [8, 7]] = compute_velocity(goal_offset[:2])
    _, results = apply_actions(vector_env, state, np.zeros((step_count, 1, 7)))
    return np.hstack([result.reward for result in results]), np.vstack([result.observation for result in results])


@pytest.fixture(scope="module")
def striker_episode():
    return simulate_moving_ball("striker", lambda goal_offset: 3 * goal_offset, 60)


def test_striker_reward_uses_minimum_goal_distance(striker_episode):
    rewards, observations = striker_episode
    goal_distances = np.linalg.norm(observations[:, BALL] - observations[:, GOAL], axis=1)
    tip_distances = np.linalg.norm(observations[:, BALL] - observations[:, TIP], axis=1)
    assert tip_distances.min() > 0.1
    np.testing.assert_allclose(rewards, -3 * np.minimum.accumulate(goal_distances) - 0.5 * tip_distances, atol=1e-5)


def test_striker_fence_stops_ball(striker_episode):
    _, observations = striker_episode
    # Without the fence, the ball would overshoot the goal by half of its initial distance.
    assert np.linalg.norm(observations[-1, BALL] - observations[-1, GOAL]) < 0.15


def test_epi_striker_ball_stops_at_analytic_distance():
    task = {"body.ball.mass": 2, "joint.ball_*.damping": 0.3}
    _, observations = simulate_moving_ball("striker-epi", lambda _: (0, 0.5), 200, task)
    assert observations[-1, BALL][1] + 0.3 == pytest.approx(0.5 * (2 * 0.157 + 0.1) / 0.3, rel=0.01)


def test_epi_striker_goal_is_fixed():
    _, state = start_vector_env(load_family("striker-epi"), 2)
    assert state.observation[:, GOAL][:, :2].tolist() == [[0, 1], [0, 1]]


def test_thrower_reward_uses_landing_point():
    vector_env, state = start_vector_env(load_family("thrower"))
    vector_env.simulation.batch.qpos[0, 7:10] = 1.5, 0, 0
    vector_env.simulation.batch.qvel[0, 7:9] = 1, 0
    _, results = apply_actions(vector_env, state, np.ones((30, 1, 7)))
    observation = results[-1].observation[0]
    landing_point = np.array([1.5 + 0.24, 0])  # the ball falls 0.25 m in 0.226 s, and the next step detects that
    assert observation[BALL][0] > 2.5
    expected = -np.linalg.norm(landing_point - observation[GOAL][:2]) - 0.014
    assert results[-1].reward[0] == pytest.approx(expected, abs=0.02)


@pytest.fixture
def unstable_hopper():
    """A vector environment and its state, in which environment 5 diverges at the next step."""
    vector_env, state = start_vector_env(load_family("hopper"), 16)
    vector_env.simulation.batch.qvel[5] = 1e30
    return vector_env, state


def test_diverged_env_is_truncated_with_previous_observation(unstable_hopper):
    vector_env, state = unstable_hopper
    _, result = vector_env.step(state, np.zeros((16, 3)))
    assert np.flatnonzero(result.diverged).tolist() == [5]
    assert np.flatnonzero(result.truncated).tolist() == [5]
    np.testing.assert_array_equal(result.observation[5], state.observation[5])


def test_divergence_prints_nothing(unstable_hopper, capfd):
    vector_env, state = unstable_hopper
    vector_env.step(state, np.zeros((16, 3)))
    assert capfd.readouterr().out == ""


def test_reset_clears_divergence(unstable_hopper):
    vector_env, state = unstable_hopper
    state, result = vector_env.step(state, np.zeros((16, 3)))
    state = vector_env.reset(state, result.truncated, state.tasks, state.seeds)
    _, result = vector_env.step(state, np.zeros((16, 3)))
    assert not result.diverged.any()


def test_rollout_is_independent_of_thread_count(monkeypatch):
    family = load_family("hopper")
    rng = np.random.default_rng(0)
    actions = family.spaces.actions.sample_actions(rng, 60, 8)
    new_tasks = family.parameter_space.sample_tasks(rng, 8)
    rollouts = []
    for thread_count in (1, 2):
        monkeypatch.setenv("FEELER_THREADS", str(thread_count))
        with family.open_vector_env(family.parameter_space, 8) as vector_env:
            assert vector_env.simulation.batch.nthread == thread_count
            state = vector_env.start(new_tasks[::-1], np.arange(8, dtype=np.uint32))
            state, _ = apply_actions(vector_env, state, actions[:20])
            state = vector_env.reset(state, np.arange(8) % 2 == 0, new_tasks, state.seeds + 8)
            rollouts.append(apply_actions(vector_env, state, actions[20:]))
    assert jax_test_envs.are_trees_equal(*rollouts)


@pytest.fixture(scope="module")
def hopper_epi_run(tmp_path_factory):
    settings = {"learner.hidden": 16, "learner.rollout_steps": 16, "probe.length": 2}
    settings |= {"predictor.hidden": 16, "predictor.updates": 16}
    output_directory = tmp_path_factory.mktemp("hopper") / "run"
    return feeler.train("hopper", method="epi", steps=6000, settings=settings, out=output_directory, progress=False)


def test_epi_collects_vine_transitions_from_snapshots(hopper_epi_run):
    assert hopper_epi_run.ledger["probe"]["vine"] > 0


def test_evaluation_reports_objective_metrics(hopper_epi_run):
    assert feeler.eval(hopper_epi_run, split="heavy", episodes=4)["splits"]["heavy"]["measures"].keys() == {"distance"}
