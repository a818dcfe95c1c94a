"""The identifier of `adapt`: its parts against independent answers, and its estimates on other motions."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax_test_envs
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import feeler
from feeler.algorithms.soap import minimize_loss
from feeler.commands.training_job import create_training_job
from feeler.methods.adapt.identifier import phase
from feeler.methods.adapt.identifier.calibration import _find_margin_offset
from feeler.methods.adapt.identifier.experiments import MIN_EXPERIMENT_STEPS, Experiments, ExperimentSizes
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.latent_filter import LatentFilter, LatentFilterState
from feeler.methods.adapt.identifier.model import Prediction, ResidualMLP
from feeler.methods.adapt.identifier.policy_steps import join_rollouts
from feeler.methods.adapt.identifier.readout import Quantiles
from feeler.methods.adapt.identifier.regressors import TIME_CONSTANTS, RegressorBank
from feeler.methods.adapt.identifier.training import train_identifier
from feeler.utils.errors import Interrupted, SimulationError

STUDY = runpy.run_path(str(Path(__file__).parents[1] / "studies/estimates.py"))
QUIET = {"progress": False, "report": False}
LATENT_SIZE = 3
STEP_COUNT = 40


@jax.jit
def run_filter(sensitivities, changes, error_correlation):
    """Return the state after transitions of shape (steps, outputs, ...), with a fixed noise scale of 1."""
    zeros = np.zeros(changes.shape[1], np.float32)
    latent_filter = LatentFilter(zeros, zeros, zeros + error_correlation, zeros, np.float32(1e9))

    def update_state(state, step):
        prediction = Prediction(zeros[None], step[0][None], 1 + zeros[None], 1 + zeros[None])
        return latent_filter.update_state(state, prediction, step[1][None])._replace(log_level=zeros[None]), None

    return jax.lax.scan(update_state, LatentFilterState.create(1, LATENT_SIZE, len(zeros)), (sensitivities, changes))[0]


def sample_regression(seed, output_count):
    """Return sensitivities and changes, and the exact posterior's mean and covariance."""
    rng = np.random.default_rng(seed)
    sensitivities = 3 * rng.standard_normal((STEP_COUNT, output_count, LATENT_SIZE))
    changes = sensitivities @ rng.standard_normal(LATENT_SIZE) + rng.standard_normal((STEP_COUNT, output_count))
    rows = sensitivities.reshape(-1, LATENT_SIZE)
    covariance = np.linalg.inv(np.eye(LATENT_SIZE) + rows.T @ rows)
    return sensitivities, changes, covariance @ rows.T @ changes.ravel(), covariance


def get_covariance(state):
    root = np.asarray(state.covariance_root[0], float)
    return root @ root.T


@given(st.integers(0, 1000))
def test_filter_of_one_output_equals_batch_least_squares(seed):
    sensitivities, changes, mean, covariance = sample_regression(seed, 1)
    state = run_filter(sensitivities, changes, 0.0)
    np.testing.assert_allclose(state.mean[0], mean, atol=1e-4)
    np.testing.assert_allclose(get_covariance(state), covariance, atol=1e-6)


@given(st.integers(0, 1000))
def test_filter_of_several_outputs_never_overstates_information(seed):
    sensitivities, changes, _, covariance = sample_regression(seed, 4)
    ratios = scipy.linalg.eigvalsh(get_covariance(run_filter(sensitivities, changes, 0.0)), covariance)
    assert 0.999 < ratios.min() <= ratios.max() < 1.5


@pytest.mark.parametrize(("error_correlation", "is_narrowed"), [(0.5, False), (0.0, True)])
def test_repeated_transition_narrows_posterior_only_without_dead_zone(error_correlation, is_narrowed):
    state = run_filter(np.ones((STEP_COUNT, 1, LATENT_SIZE)), np.ones((STEP_COUNT, 1)), error_correlation)
    assert (np.linalg.eigvalsh(get_covariance(state)).min() < 0.1) == is_narrowed


def test_regressors_contain_first_order_filters():
    signal = np.append(0, np.random.default_rng(0).standard_normal(5)).astype(np.float32)
    bank = RegressorBank(output_size=1, action_size=1, action_lag_count=2)
    state = bank.init_state(1)
    for index, value in enumerate(signal):
        state = bank.push_observation(state, value.reshape(1, 1), jax.numpy.array([index == 0]))
    filtered = [scipy.signal.lfilter([1 / tau], [1, 1 / tau - 1], signal)[-1] for tau in TIME_CONSTANTS]
    np.testing.assert_allclose(state.observations[0], [*signal[:-4:-1], *filtered], atol=1e-6)


def test_folded_affine_maps_preserve_network_function():
    rng = np.random.default_rng(0)
    network = jax_test_envs.perturb_weights(ResidualMLP.create([3, 4, 2], rng), rng)
    inputs, center, before, after = (rng.standard_normal(shape) for shape in ((5, 3), 3, (3, 3), (2, 2)))
    expected = np.asarray(network((inputs - center) @ before)) @ after
    np.testing.assert_allclose(network.prepend_affine(center, before).append_linear(after)(inputs), expected, atol=1e-4)


def test_calibration_covers_parameter_whose_median_is_wrong():
    rng = np.random.default_rng(0)
    task = rng.uniform(-1, 1, (4000, 2))
    median = np.stack([task[:, 0] + 0.03 * rng.standard_normal(len(task)), np.ones(len(task))], axis=1)
    quantiles = Quantiles(median, np.full((len(task), 4), -4.0))
    offset, raw_coverage = _find_margin_offset(quantiles, task)
    low, high = quantiles.widen_margins(np.tile(offset, 2)).compute_bounds()
    assert raw_coverage < 0.3
    np.testing.assert_allclose(((low <= task) & (task <= high)).mean(axis=0), 0.91, atol=0.04)
    assert (high - low)[:, 0].max() < 0.15


def compute_squared_error(weights, inputs, targets):
    return ((inputs @ weights - targets) ** 2).mean()


def test_soap_solves_ill_conditioned_least_squares():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((6, 6))).Q
    inputs = (rng.standard_normal((256, 6)) * np.geomspace(1, 1e-2, 6) @ rotation).astype(np.float32)
    expected = rng.standard_normal((6, 2), np.float32)
    minibatches = rng.integers(256, size=(600, 64))
    weights, _ = minimize_loss(compute_squared_error, 0 * expected, (inputs, inputs @ expected), minibatches, 0.05)
    np.testing.assert_allclose(weights, expected, atol=0.02)


@given(st.integers(MIN_EXPERIMENT_STEPS, 10**7), st.integers(1, 10**5), st.integers(1, 4096))
def test_experiments_use_most_of_their_budget(budget, horizon, max_env_count):
    sizes = ExperimentSizes.create(budget, horizon, max_env_count)
    assert budget / 2 < sizes.total_steps <= budget
    assert sizes.env_count <= max_env_count


def test_joined_rollouts_restart_at_each_discontinuity():
    observation = np.array([[0, 1, 2, 9], [20, 21, 22, 23]], np.float32).T[:, :, None]
    task = np.array([[0, 0, 0, 0], [1, 1, 2, 2]], np.float32).T[:, :, None]
    flags = np.zeros((4, 2), bool)
    rollout = Experiments(observation, observation, observation + 1, task, flags, flags, flags)
    joined = join_rollouts(
        [jax.tree.map(lambda array, rows=rows: array[rows], rollout) for rows in ([0, 1], [2, 3])], 8
    )
    assert np.flatnonzero(joined.episode_start).tolist() == [0, 3, 4, 6]
    assert np.flatnonzero(joined.trial_start).tolist() == [0, 4, 6]


@pytest.mark.parametrize(
    ("family", "expected"),
    [("pendulum", (0, 1)), ({"gymnasium": "Pendulum-v1", "parameters": {"l": {"range": [1, 2]}}}, (3, 6))],
    ids=["known state", "unknown simulator"],
)
def test_policy_sees_past_unless_state_is_known_to_be_observed(family, expected):
    spec = create_training_job(family, "adapt", {}, {}, None).phases[0].spec
    assert (spec.change_count, spec.action_count) == expected


def measure_motion(run, motion, step_count):
    """Return the coverage, the median width in meters, and the flagged fraction."""
    family = run.family()
    rng = np.random.default_rng(0)
    tasks = family.parameter_space.sample_tasks(rng, STUDY["TASK_COUNT"])
    driver = STUDY["create_drivers"](family, rng)[motion]
    options = {"is_hanging": motion == "still", "decimals": 3 if motion == "3 decimals" else None}
    record = STUDY["record_run"](run, family.parameter_space, tasks, step_count, driver, **options)
    coverage = ((record.low <= tasks) & (tasks <= record.high)).mean()
    return coverage, np.median(record.high - record.low), record.unfamiliar.any(axis=0).mean()


@pytest.mark.parametrize("motion", ["own", "3 decimals", "relay", "chirp"])
def test_estimate_is_trustworthy_on_informative_motion(adapt_run, motion):
    coverage, width, flagged_fraction = measure_motion(adapt_run, motion, 200)
    assert coverage > 0.8
    assert width < 0.2
    assert flagged_fraction <= 0.05


def test_settled_tail_keeps_estimate(adapt_run):
    coverage, width, flagged_fraction = measure_motion(adapt_run, "closed loop", 1000)
    assert coverage > 0.8
    assert width < 0.2
    assert flagged_fraction <= 0.05


def test_system_at_rest_keeps_prior(adapt_run):
    coverage, width, _ = measure_motion(adapt_run, "still", 200)
    assert 0.85 <= coverage <= 0.95
    assert width > 4.5


def test_checkpoint_without_identifier_is_overconfident_at_rest(adapt_run):
    checkpoint = feeler.Run(adapt_run.path, adapt_run.checkpoints[-2])
    assert checkpoint.spec.identifier is None
    assert measure_motion(checkpoint, "still", 200)[0] < 0.7


@pytest.fixture(scope="module")
def pendulum_results(adapt_run):
    return STUDY["measure_pendulum"](adapt_run, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["12 m flagged", "dropped by a delay, flagged"])
def test_other_system_is_detected(pendulum_results, name):
    assert len(pendulum_results[name]) > 10
    assert pendulum_results[name].mean() > 0.85


def test_latent_distance_alone_detects_length_outside_range(adapt_run):
    controller = adapt_run.agent()
    identifier = replace(controller.identifier, cusum_threshold=np.inf * controller.identifier.cusum_threshold)
    run = mock.Mock(agent=lambda: replace(controller, identifier=identifier), family=adapt_run.family)
    space = adapt_run.family().parameter_space
    tasks = space.sample_tasks(np.random.default_rng(0), STUDY["TASK_COUNT"])
    tasks[::2, 0] = 12
    is_flagged = STUDY["record_run"](run, space, tasks, 200).unfamiliar.any(axis=0)
    assert is_flagged[::2].mean() > 0.8
    assert is_flagged[1::2].mean() <= 0.05


def test_changed_length_is_followed(pendulum_results):
    assert pendulum_results["change at step 20 followed"].mean() > 0.75


def test_ledger_counts_experiments_within_budget(adapt_run):
    assert adapt_run.ledger["policy"]["identification"] > 0.09 * 600_000
    assert adapt_run.steps <= 600_000


def record_training_data(spec, experiments, random_count, rng):
    """Stands in for `train_identifier`. Its result depends on all of the data."""
    checksum = sum(float(np.sum(array, dtype=float)) for array in experiments)
    identifier = Identifier.create(spec, rng)
    identifier = replace(identifier, change_scale=1 + identifier.change_scale)
    return identifier, {"checksum": checksum, "columns": experiments.task.shape[1]}


@pytest.fixture(scope="module")
def train_tiny_run():
    settings = jax_test_envs.select_used_settings("adapt", jax_test_envs.TINY_SETTINGS)
    settings |= {"belief.steps": MIN_EXPERIMENT_STEPS, "learner.envs": 32, "checkpoint_seconds": 0}
    with mock.patch.object(phase, "train_identifier", record_training_data):
        yield lambda out: feeler.train("puck", steps=9000, settings=settings, out=out, **QUIET)


@pytest.fixture(scope="module")
def tiny_run(train_tiny_run, tmp_path_factory):
    return train_tiny_run(tmp_path_factory.mktemp("tiny") / "run")


def read_last_metrics(run):
    return json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])


def test_small_budget_reuses_policy_rollouts(tiny_run):
    assert read_last_metrics(tiny_run)["columns"] == tiny_run.steps // 64


def test_run_interrupted_between_experiments_resumes_exactly(train_tiny_run, tiny_run, tmp_path):
    batches = iter([phase.run_experiments, mock.Mock(side_effect=KeyboardInterrupt)])
    interruption = mock.patch.object(phase, "run_experiments", lambda *arguments: next(batches)(*arguments))
    with interruption, pytest.raises(Interrupted):
        train_tiny_run(tmp_path / "run")
    resumed = feeler.resume(tmp_path / "run", **QUIET)
    assert read_last_metrics(resumed)["checksum"] == read_last_metrics(tiny_run)["checksum"]
    assert jax_test_envs.are_trees_equal(resumed.agent(), tiny_run.agent())


def test_longer_budget_continues_policy_with_same_identifier(tiny_run, tmp_path):
    extended = feeler.resume(shutil.copytree(tiny_run.path, tmp_path / "run"), steps=11_000, **QUIET)
    assert 11_000 - 512 < extended.steps <= 11_000
    assert extended.ledger["policy"]["identification"] == MIN_EXPERIMENT_STEPS
    assert jax_test_envs.are_trees_equal(extended.agent().identifier, tiny_run.agent().identifier)
    assert not jax_test_envs.are_trees_equal(extended.agent().policy, tiny_run.agent().policy)


@pytest.mark.parametrize("function_name", ["run_experiments", "train_identifier"])
def test_failed_identifier_keeps_policy(train_tiny_run, tiny_run, tmp_path, function_name):
    failure = mock.patch.object(phase, function_name, side_effect=SimulationError("out of range"))
    with failure, pytest.warns(RuntimeWarning, match="out of range"):
        run = train_tiny_run(tmp_path / "run")
    assert run.finished
    assert run.spec.identifier is None
    assert run.ledger == tiny_run.ledger
    assert jax_test_envs.are_trees_equal(run.agent().policy, tiny_run.agent().policy)


def test_diverged_experiments_are_rejected(tiny_run):
    values, flags = np.zeros((64, 64, 1), np.float32), np.ones((64, 64), bool)
    experiments = Experiments(values, values, values, values, flags, flags, flags)
    with pytest.raises(SimulationError, match="diverged"):
        train_identifier(tiny_run.spec, experiments, 64, np.random.default_rng(0))
