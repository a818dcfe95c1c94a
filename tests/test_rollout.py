"""The rollout collector: task assignment, episode boundaries, bootstrapping and divergence."""

import jax
import jax_test_envs
import numpy as np
import pytest
from rollout_helpers import collect_rollout, run_collector

import feeler
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.ppo import PPO, PPOConfig
from feeler.families.loader import load_family
from feeler.training.policy_phase import PolicyPhase


class RecordingSelector:
    """Selects other episode lengths at each call. Its state is the list of all results that it received."""

    def start(self, dimensions, rng):
        return ()

    def select(self, state, count, rng):
        return (np.arange(8)[:, None] * 3 + len(state)) % 11 / 10

    def update(self, state, points, returns):
        return (*state, (points, returns))


def test_return_is_credited_to_task_of_its_episode():
    family = jax_test_envs.create_toy_family("Countdown", 2, 12)
    phase = PolicyPhase(
        name="policy",
        budget=10**4,
        family=family,
        parameter_space=family.parameter_space,
        algorithm=PPO(LearnerConfig(envs=8, rollout_steps=5, minibatch=20, hidden=(8,)), PPOConfig()),
        selector=RecordingSelector(),
        build_controller=lambda *_: jax_test_envs.create_untrained_controller(family),
    )
    rng = np.random.default_rng(0)
    state = phase.init_state(None, rng)
    for _ in range(30):  # most episodes outlast a rollout, and therefore their task pool
        state, _ = phase.run_iteration(state, 0, rng)
    points, returns = map(np.concatenate, zip(*state.selector_state, strict=True))
    lengths = 2 + 10 * points[:, 0]
    assert len(returns) > 100
    assert len(np.unique(lengths.round())) == 11
    np.testing.assert_allclose(returns, lengths**2, rtol=1e-5)


def test_environments_cycle_through_task_pool():
    family = jax_test_envs.create_toy_family("Countdown", 1, 6)
    info = collect_rollout(
        family, jax_test_envs.create_untrained_controller(family), np.arange(1.0, 7)[:, None], 2, 30
    ).info
    first_tasks, second_tasks = (info.task[info.completed[:, index], index, 0].tolist() for index in range(2))
    assert first_tasks[:6] == [1, 1, 3, 5, 1, 3]
    assert second_tasks[:5] == [2, 2, 4, 6, 2]


@pytest.fixture(scope="module")
def two_episode_rollout():
    """Its first trial has a probe of 2 steps, then two episodes of 5 steps."""
    family = jax_test_envs.create_toy_family("Countdown", 4, 6)
    controller = jax_test_envs.create_untrained_controller(family, probe=2)
    return collect_rollout(family, controller, np.array([[5.0], [4.0]]), 1, 26, episodes=2)


def test_probe_runs_once_per_trial(two_episode_rollout):
    assert two_episode_rollout.info.probing[:14, 0].tolist() == [True] * 2 + [False] * 10 + [True] * 2


def test_trial_keeps_task_across_episodes(two_episode_rollout):
    assert np.flatnonzero(two_episode_rollout.transitions.done[:12, 0]).tolist() == [1, 6, 11]


def test_episode_return_excludes_probe_rewards(two_episode_rollout):
    info = two_episode_rollout.info
    assert info.episode_return[info.completed].tolist()[:2] == [25, 25]


def test_loss_mask_excludes_probe_steps(two_episode_rollout):
    assert np.array_equal(two_episode_rollout.transitions.loss_mask, ~two_episode_rollout.info.probing)


def test_embedding_lasts_exactly_one_trial(two_episode_rollout):
    embedding = two_episode_rollout.transitions.features[:, 0, 2:]
    assert embedding[2].any()
    assert (embedding[2:12] == embedding[2]).all()
    assert not embedding[12].any()


@pytest.fixture(scope="module")
def timeout_step():
    """The transition and the info of a pendulum episode's last step, after which the task changes from 1 to 5."""
    family = load_family({"base": "pendulum", "horizon": 20})
    rollout = collect_rollout(
        family, jax_test_envs.create_untrained_controller(family, probe=3), np.array([[1.0], [5.0]]), 1, 50
    )
    index = np.flatnonzero(rollout.info.completed[:, 0])[1]
    assert rollout.info.task[index : index + 2].ravel().tolist() == [1, 5]
    return jax.tree.map(lambda array: array[index, 0], rollout)


def test_timeout_is_not_termination(timeout_step):
    assert timeout_step.transitions.done
    assert not timeout_step.transitions.terminated


def test_bootstrap_uses_embedding_of_ended_episode(timeout_step):
    transition = timeout_step.transitions
    assert transition.features[3:].any()
    assert np.array_equal(transition.next_features[3:], transition.features[3:])


def test_bootstrap_uses_task_of_ended_episode(timeout_step):
    transition = timeout_step.transitions
    assert np.array_equal(transition.next_critic_observation, transition.critic_observation)


def test_bootstrap_uses_final_observation_of_ended_episode(timeout_step):
    _, sine, speed = timeout_step.transitions.features[:3]
    torque = timeout_step.info.action[0]
    expected_speed = np.clip(speed + 0.05 * (15 * sine + 3 * torque), -8, 8)
    assert timeout_step.transitions.next_features[2] == pytest.approx(expected_speed, abs=1e-4)


@pytest.fixture(scope="module", params=[True, False], ids=["reset", "no_reset"])
def short_episode_result(request):
    """The final state and the rollout of episodes of 2 to 9 steps, with a probe of 4 steps."""
    family = jax_test_envs.create_toy_family("Countdown", 2, 9)
    controller = jax_test_envs.create_untrained_controller(family, 4, request.param)
    lengths = np.arange(2.0, 10)[:, None]
    return {
        episodes: run_collector(family, controller, lengths, 8, step_count, episodes=episodes)
        for episodes, step_count in [(1, 40), (99, 12)]
    }


def test_transition_does_not_span_episodes(short_episode_result):
    _, rollout = short_episode_result[1]
    transitions = rollout.transitions
    observations = transitions.features[..., :2]
    assert np.array_equal(transitions.next_features[..., :2], observations + np.float32([1, 0]))
    assert (observations[1:, :, 0][transitions.done[:-1]] == 0).all()


def test_probe_does_not_span_episodes(short_episode_result):
    state, _ = short_episode_result[99]
    trajectory = jax.tree.map(np.asarray, state.trials.controller_state.trajectory)
    assert trajectory.step_count.tolist() == [2, 3, 4, 4, 4, 4, 4, 4]
    for step_count, row in zip(trajectory.step_count.astype(int), trajectory.observations, strict=True):
        step_indices, episode_ids = row.reshape(5, 2)[: step_count + 1].T
        assert step_indices.tolist() == list(range(step_count + 1))
        assert len(set(episode_ids)) == 1


def test_host_rollout_matches_compiled_rollout():
    family = load_family("puck")
    controller = jax_test_envs.create_untrained_controller(family, probe=3)
    tasks = family.parameter_space.sample_tasks(np.random.default_rng(0), 16)
    expected = collect_rollout(family, controller, tasks, 4, 35)
    actual = collect_rollout(family, controller, tasks, 4, 35, on_host=True)
    jax.tree.map(lambda host, compiled: np.testing.assert_allclose(host, compiled, atol=2e-4), actual, expected)


@pytest.fixture(scope="module", params=["blind", pytest.param("al-epi", marks=pytest.mark.slow)])
def rarely_diverging_run(request, tmp_path_factory):
    """A run on a family in which 6% of the tasks diverge."""
    probe_settings = {"probe.length": 4, "probe.selector": "uniform", "probe.tasks": 8, "probe.trials": 4}
    settings = jax_test_envs.select_used_settings(request.param, jax_test_envs.SMALL_SETTINGS | probe_settings)
    family = jax_test_envs.create_toy_family("DivergingDynamics", 0.1, 1.06)
    out = tmp_path_factory.mktemp("diverging") / "run"
    return feeler.train(family, method=request.param, steps="100k", settings=settings, out=out, progress=False)


def test_diverged_tasks_are_logged(rarely_diverging_run):
    assert min(row["task"]["x"] for row in rarely_diverging_run.tasks() if row.get("diverged")) > 1


def test_rare_divergence_keeps_weights_finite(rarely_diverging_run):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rarely_diverging_run.controller()))


def test_evaluation_accounts_for_diverged_episodes(rarely_diverging_run):
    scores = feeler.eval(rarely_diverging_run, episodes=500)["splits"]["test"]
    assert 10 < scores["diverged"] < 60
    assert scores["mean"] == pytest.approx(15 * (1 - scores["diverged"] / 500), abs=0.3)


def test_training_stops_when_most_episodes_diverge(tmp_path):
    family = jax_test_envs.create_toy_family("DivergingDynamics", 0.7, 1.6)
    with pytest.raises(feeler.SimulationError, match=r"Most episodes diverge, the latest at x=1\."):
        feeler.train(family, method="blind", steps="50k", out=tmp_path / "run")
