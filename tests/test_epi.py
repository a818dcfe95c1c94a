"""EPI and AL-EPI: learning, losses, the predictors' data and step accounting."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax_test_envs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeler
from feeler.agents.probing_controller import Trajectory
from feeler.commands.training_job import create_training_job
from feeler.families.loader import load_family
from feeler.methods.epi.buffer import TaskBuffer
from feeler.methods.epi.controller import RandomProbe
from feeler.methods.epi.predictors import compute_separation_loss
from feeler.methods.epi.probe_phase import ProbePhase, ProbePhaseState
from feeler.methods.epi.reward import combine_probe_rewards
from feeler.methods.epi.transitions import PredictorData
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.collector import RolloutCollector, RolloutConfig
from feeler.rollout.transition import Transition
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult

SMALL_LEARNER = {"learner.hidden": "32,32"}
SMALL_NETWORKS = SMALL_LEARNER | {"predictor.hidden": "32,32"}
SIGN_PROBE = SMALL_NETWORKS | {"probe.length": 3, "probe.steps": "30k", "predictor.updates": 400}
TINY_PROBE = SMALL_NETWORKS | {"pretrain.steps": 0, "probe.steps": "20k", "probe.trials": 8}
TINY_PROBE |= {"predictor.transitions": 40}


def train_on_hidden_sign(directory, env_name, method, settings):
    """Return the mean test return after training. The maximum is 4."""
    family = jax_test_envs.create_toy_family(env_name)
    run = feeler.train(family, method=method, steps="200k", settings=settings, out=directory / "run", progress=False)
    return feeler.eval(run, baseline=False, margins=False)["splits"]["test"]["mean"]


@pytest.mark.parametrize(("env_name", "method"), [("HiddenSign", "al-epi"), ("HiddenSwitch", "epi")])
@pytest.mark.slow("HiddenSwitch-epi")
def test_probe_identifies_hidden_sign(env_name, method, tmp_path):
    assert train_on_hidden_sign(tmp_path, env_name, method, SIGN_PROBE) > 3.7


@pytest.mark.parametrize(("method", "low", "high"), [("oracle", 3.7, 4), ("blind", -4, 1.5), ("nominal", -4, 0.5)])
@pytest.mark.slow("nominal--4-0.5")
def test_only_oracle_baseline_solves_hidden_sign(method, low, high, tmp_path):
    assert low < train_on_hidden_sign(tmp_path, "HiddenSign", method, SMALL_LEARNER) <= high


@pytest.mark.slow
def test_probe_without_reset_counts_toward_return(tmp_path):
    # The probe takes two of the four steps.
    settings = SIGN_PROBE | {"probe.reset": False, "probe.length": 2}
    assert 1.5 < train_on_hidden_sign(tmp_path, "HiddenSign", "epi", settings) < 3.2


class ProbePhaseRun(NamedTuple):
    phase: ProbePhase
    state: ProbePhaseState
    last_result: IterationResult | None

    @property
    def filled_rows(self):
        return self.state.buffer.last_visit > 0

    @property
    def transitions(self):
        return PredictorData(*(part[self.filled_rows] for part in self.state.buffer.transitions))


def create_probe_phase(method, family="pendulum", overrides=None):
    return create_training_job(family, method, TINY_PROBE | (overrides or {}), {}, None).phases[0]


def run_probe_phase(method, iteration_count, family="pendulum", overrides=None):
    phase = create_probe_phase(method, family, overrides)
    rng = np.random.default_rng(0)
    result = None
    with phase.resources:
        state = phase.init_state(None, rng)
        for iteration in range(iteration_count):
            state, result = phase.run_iteration(state, iteration * phase.get_max_iteration_steps(state), rng)
    return ProbePhaseRun(phase, state, result)


@functools.cache
def get_pendulum_run(method):
    """Return a shared run, which tests must not modify."""
    return run_probe_phase(method, 5)


def test_random_probe_actions_are_uniform_across_trials():
    _, state, _ = run_probe_phase("epi", 0, "puck", {"probe.random": True})
    controller = state.controller
    env = feeler.make("puck")
    observations = np.stack([env.reset(seed=seed)[0] for seed in range(400)])

    @jax.jit
    def compute_first_actions(state, observations, episode_start):
        state = controller.record_observation(state, observations, episode_start)
        noise = np.zeros((len(observations), controller.spec.actions.size), np.float32)
        return controller.decode_action(state, controller.get_distribution(state).sample(noise))

    actions = compute_first_actions(controller.init_state(400), observations, np.ones(400, bool))
    assert np.histogram(actions[:, 0], 5, (0, 5))[0].min() > 50


def test_random_probe_trains_without_policy_updates():
    _, state, result = run_probe_phase("al-epi", 2, overrides={"probe.random": True})
    assert isinstance(state.controller.probe, RandomProbe)
    assert set(result.metrics) == {"error_plain", "error_informed", "gain", "separation"}


def test_probe_algorithm_inherits_only_limits_from_learner():
    overrides = {"learner.algorithm": "trpo", "learner.max_kl": 0.03, "learner.max_spread": 0.2, "learner.epochs": 9}
    algorithm = create_probe_phase("al-epi", overrides=overrides).algorithm
    assert algorithm.config.max_kl == 0.03
    assert algorithm.learner.max_std == 0.2
    assert algorithm.learner.epochs == 4


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([0.02, 0.3]))
def test_separation_loss_matches_formula(seed, bin_count, scale):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(0, scale, (12, 4)).astype(np.float32)
    bins = 7 * rng.integers(bin_count, size=12)
    groups = [embeddings[bins == label] for label in np.unique(bins)]
    distances = [np.linalg.norm(a.mean(0) - b.mean(0)) / 2 for a, b in itertools.permutations(groups, 2)]
    between_bins = np.mean([max(0, 0.1 - distance) for distance in distances] or [0])
    within_bins = np.mean([np.maximum(0, group.std(0) - 0.1) for group in groups])
    assert compute_separation_loss(embeddings, bins) == pytest.approx(between_bins + within_bins, abs=1e-5)


@pytest.mark.parametrize(("reward_unit", "gain_unit"), [(1, 1), (1e3, 1e-4)])
def test_standardized_gain_is_added_at_last_step_unless_terminated(reward_unit, gain_unit):
    is_probing = np.array([[1, 1, 1], [1, 1, 1], [1, 1, 0]], bool)
    terminated = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0]], bool)
    task_reward = np.float32([[1, 2, 0], [1, 2, 1], [1, 2, 50]])
    gain = np.float32([3, 6, 9])
    transitions = Transition(*[None] * 6, reward_unit * task_reward, terminated, None, is_probing)
    actual, _ = combine_probe_rewards(transitions, gain_unit * gain, RunningNormalizer.create(2), 0.5)
    expected = 0.5 * task_reward * is_probing / np.std([3, 6, 1])
    expected[2] += np.array([3, 6, 0]) / np.std([3, 6, 0])
    np.testing.assert_allclose(actual.reward, expected, rtol=1e-3)


def test_probe_that_terminates_at_horizon_keeps_gain():
    run = run_probe_phase("al-epi", 4, "puck", {"probe.length": 12, "probe.task_weight": 0})
    assert run.last_result.returns.max() > 0


@pytest.mark.parametrize("method", ["epi", "al-epi"])
def test_transitions_follow_dynamics_of_their_task(method):
    run = get_pendulum_run(method)
    length = run.phase.parameter_space.from_unit_cube(run.state.buffer.points[run.filled_rows])
    _, sin, velocity, action = np.moveaxis(run.transitions.inputs, 2, 0)
    expected = np.clip(velocity + 0.05 * (15 / length * sin + 6 * action / length**2), -8, 8) - velocity
    np.testing.assert_allclose(run.transitions.change[..., 2], expected, atol=1e-4)


@pytest.mark.parametrize(("method", "uses_vine"), [("epi", True), ("al-epi", False)])
def test_only_vine_shares_inputs_between_tasks(method, uses_vine):
    inputs = get_pendulum_run(method).transitions.inputs
    assert len(inputs) >= 3
    assert (inputs == inputs[0]).all() == uses_vine


@pytest.fixture(scope="module", params=["epi", "al-epi"])
def countdown_transitions(request):
    """Transitions whose first observation element counts the steps, with rates and one target."""
    overrides = {"predictor.rates": True, "predictor.targets": [0], "probe.length": 2}
    phase = create_probe_phase(request.param, jax_test_envs.create_toy_family("Countdown", 3, 5), overrides)
    rng = np.random.default_rng(0)
    behavior = phase.build_behavior_controller(None, rng)
    source = phase.transition_collector
    space = phase.parameter_space
    tasks = space.sample_tasks(rng, 1)
    with phase.family.open_vector_env(space, source.layout.env_count) as vector_env:
        collector = RolloutCollector(vector_env, RolloutConfig(space))
        if not phase.config.uses_vine:
            return source.collect_online(collector, behavior, tasks, rng)
        snapshots = source.collect_snapshots(collector, behavior, rng)
    with phase.family.open_vector_env(space, len(snapshots.action)) as vector_env:
        return source.replay_snapshots(vector_env, snapshots, tasks[0])


def test_targets_select_predicted_elements(countdown_transitions):
    assert countdown_transitions.change.shape[-1] == 1
    assert (countdown_transitions.change == 1).all()


def test_last_change_is_zero_only_at_episode_start(countdown_transitions):
    step_index, _, _, last_change, _ = np.moveaxis(countdown_transitions.inputs, -1, 0)
    np.testing.assert_array_equal(last_change, step_index > 0)


def test_al_epi_reports_one_task_to_selector_per_iteration():
    _, state, result = get_pendulum_run("al-epi")
    assert len(result.tasks) == 1
    assert state.selector_state.dataset.returns[-1] == pytest.approx(result.returns[0])


def test_only_scored_trials_share_initial_states():
    run = get_pendulum_run("al-epi")
    initial_observations = run.state.buffer.trajectories.observations[run.filled_rows][:, :, :3]
    assert (initial_observations[:, :2] == initial_observations[0, :2]).all()
    assert (initial_observations[1, 2:] != initial_observations[0, 2:]).all()


def create_buffer(row_count):
    trajectories = Trajectory(np.zeros((8, 2)), np.zeros((8, 1)), np.zeros(8))
    transitions = PredictorData(np.zeros((40, 2)), np.zeros((40, 1)), np.zeros(40))
    return TaskBuffer.create(row_count, 1, trajectories, transitions)


def test_minibatches_exclude_held_out_transitions():
    buffer = create_buffer(4)
    rows = buffer.allocate_rows(np.array([[0.1], [0.9]]), bins_per_axis=5)
    buffer.transitions.change[:, 32:] = np.nan
    assert np.isfinite(buffer.sample_minibatches(50, np.random.default_rng(0)).transitions.change).all()
    assert np.isnan(buffer.get_held_out(rows).change).all()


def test_tasks_in_one_bin_do_not_evict_other_bins():
    buffer = create_buffer(6)
    for point in [0.5, 0.9, *np.linspace(0, 0.1, 20)]:
        buffer.allocate_rows(np.array([[point]]), bins_per_axis=5)
    assert sorted(buffer.points[:, 0])[-3:] == [0.1, 0.5, 0.9]


def test_oversized_buffer_is_rejected():
    overrides = {"predictor.buffer": 4096, "predictor.transitions": 16_384, "probe.trials": 1024, "probe.length": 100}
    with pytest.raises(feeler.InputError, match=r"replay buffer would take 12\.7 GB"):
        create_probe_phase("al-epi", overrides=overrides | {"probe.steps": "1M"})


@pytest.mark.parametrize(
    ("method", "categories"), [("epi", {"probing", "anchors", "vine"}), ("al-epi", {"probing", "transitions"})]
)
@pytest.mark.slow("epi-categories0")
def test_ledger_matches_simulator_step_count(method, categories, monkeypatch, tmp_path):
    family = load_family("puck")
    create_simulation = family.backend.create_simulation
    step = VectorEnv.step
    step_counts = []

    def count_step(vector_env, *arguments):
        step_counts.append(vector_env.env_count)
        return step(vector_env, *arguments)

    # On the host, every step is a Python call that can be counted.
    monkeypatch.setattr(
        family.backend,
        "create_simulation",
        lambda *arguments: jax_test_envs.HostSimulation(create_simulation(*arguments)),
    )
    monkeypatch.setattr(VectorEnv, "step", count_step)
    overrides = SMALL_NETWORKS | {"steps": 4000, "probe.steps": 1500, "pretrain.steps": 200, "learner.envs": 16}
    # `feeler.train` would also check the family, whose steps are not training.
    job = create_training_job(family, method, overrides, {}, None)
    run = job.run_training(tmp_path / "run", overwrite=False, progress=False)
    assert 3000 < run.steps == sum(step_counts) <= 4000
    assert set(run.ledger["probe"]) == categories
    assert set(run.ledger["policy"]) == {"probing", "task"}
