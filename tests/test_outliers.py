"""Scales ignore diverging simulations and glitches, but keep rare signals."""

from dataclasses import replace

import jax
import jax_test_envs
import numpy as np
import pytest

from feeler.agents.history_buffer import HistoryBuffer
from feeler.agents.probing_controller import Trajectory
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.ppo import PPO, PPOConfig
from feeler.core.spaces import ContinuousActionSpace
from feeler.families.loader import load_family
from feeler.methods.adapt.calibration import ThresholdCalibrationState, calibrate_detector
from feeler.methods.adapt.estimator import LaplacePosterior
from feeler.methods.adapt.sequences import Sequences
from feeler.methods.epi.reward import combine_probe_rewards
from feeler.methods.posec.regression_phase import fit_ridge
from feeler.networks.actor import Policy
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.transition import Transition
from feeler.selectors.alp_gmm import ALPGMMSelector
from feeler.selectors.config import GPConfig
from feeler.selectors.gp import GaussianProcessModel, GPDataset
from feeler.selectors.gp_progress import GPProgressSelector
from feeler.selectors.return_quantiles import ReturnQuantileTracker

STEP_COUNT = 64
ENV_COUNT = 128
SHAPE = STEP_COUNT, ENV_COUNT
ALGORITHM = PPO(LearnerConfig(hidden=(4,)), PPOConfig())
update_normalizer = jax.jit(RunningNormalizer.update)


def sample_normal(seed=0):
    return np.random.default_rng(seed).standard_normal(SHAPE, np.float32)


def sample_mask(probability, seed=1):
    return np.random.default_rng(seed).random(SHAPE) < probability


def add_divergence(values):
    """Make 4 of the 128 environments grow exponentially."""
    values = values.copy()
    values[:, ::32] = 1.6 ** np.arange(STEP_COUNT)[:, None]
    return values


def add_glitches(values):
    values = values.copy()
    values[[20, 50], [3, 77]] = 32767
    return values


def fit_normalizer(*batches):
    normalizer = RunningNormalizer.create(1)
    for batch in batches:
        column = np.float32(batch).reshape(-1, 1)
        normalizer = update_normalizer(normalizer, column, np.ones(len(column), np.float32))
    return normalizer


def prepare_batch(observation, reward, terminated=None):
    """Return PPO's first batch for a rollout with the scalar `observation` after each step."""
    rng = np.random.default_rng(0)
    policy = Policy.create(1, ContinuousActionSpace.from_bounds([-1], [1]), (4,), "relu", 0.0, rng)
    terminated = np.zeros(SHAPE, bool) if terminated is None else terminated
    zeros = np.zeros((*SHAPE, 1), np.float32)
    transitions = Transition(
        features=np.roll(observation, 1, axis=0)[..., None],
        next_features=observation[..., None],
        critic_observation=zeros,
        next_critic_observation=zeros,
        sample=zeros,
        log_prob=zeros[..., 0],
        reward=reward,
        terminated=terminated,
        done=terminated,
        loss_mask=np.ones(SHAPE, bool),
    )
    return ALGORITHM.prepare_batch(policy, ALGORITHM.init_state(policy, 1, rng), transitions, 0.0)


@pytest.mark.parametrize("corrupt", [add_divergence, add_glitches])
@pytest.mark.parametrize("clean_batch_count", [0, 2])
def test_normalizer_ignores_outliers(corrupt, clean_batch_count):
    batches = [sample_normal(seed) for seed in range(clean_batch_count)]
    assert fit_normalizer(*batches, corrupt(sample_normal())).std[0] == pytest.approx(1, rel=0.15)


def test_normalizer_ignores_batch_of_only_outliers():
    assert fit_normalizer(sample_normal(), 1e9 * sample_normal(1)).std[0] == pytest.approx(1, rel=0.35)


def test_glitches_do_not_erase_rare_flag():
    flag = np.float32(sample_mask(0.002))
    assert fit_normalizer(add_glitches(flag)).std[0] == pytest.approx(flag.std(), rel=0.01)


@pytest.mark.parametrize(
    "batches",
    [
        pytest.param([sample_mask(0.001, seed) for seed in range(3)], id="rare_flag"),
        pytest.param([np.zeros(SHAPE), sample_mask(0.001)], id="flag_absent_from_first_batch"),
        pytest.param([300 * np.abs(sample_normal()) * sample_mask(0.03)], id="contact_force"),
        pytest.param([sample_normal() * np.where(sample_mask(0.05), 1, 1e-7)], id="solver_noise_at_rest"),
        pytest.param([sample_normal() * np.geomspace(0.01, 1, ENV_COUNT)], id="heavy_tails"),
        pytest.param([scale * sample_normal() for scale in (0.01, 1, 50)], id="widening"),
        pytest.param([sample_normal(), sample_normal() * np.where(sample_mask(0.02), 1, 1e-3)], id="converging"),
    ],
)
def test_normalizer_keeps_legitimate_signal(batches):
    assert np.sqrt(fit_normalizer(*batches).variance[0]) == pytest.approx(np.std(batches), rel=0.02)


@pytest.mark.parametrize(
    ("corrupt", "corrupt_observation"), [(add_divergence, True), (add_glitches, True), (add_glitches, False)]
)
def test_outlier_rewards_do_not_change_return_scale(corrupt, corrupt_observation):
    clean = sample_normal()
    corrupted = corrupt(clean)
    expected = prepare_batch(clean, -(clean**2)).state.critic.return_normalizer.std
    prepared = prepare_batch(corrupted if corrupt_observation else clean, -(corrupted**2))
    np.testing.assert_allclose(prepared.state.critic.return_normalizer.std, expected, rtol=0.1)


@pytest.mark.parametrize("corrupt", [add_divergence, add_glitches])
def test_outlier_rewards_do_not_change_other_advantages(corrupt):
    clean = sample_normal()
    corrupted = corrupt(clean)
    expected = prepare_batch(clean, -(clean**2)).actor_batch.advantage.reshape(SHAPE)
    actual = prepare_batch(corrupted, -(corrupted**2)).actor_batch.advantage.reshape(SHAPE)
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], atol=0.1)


@pytest.mark.parametrize(("magnitude", "terminal"), [(-1e6, True), (-1000, False), (1000, False)])
def test_rare_designed_reward_is_not_clipped(magnitude, terminal):
    event = sample_mask(0.001)
    reward = np.float32(np.where(event, magnitude, 0.01 * sample_normal()))
    prepared = prepare_batch(sample_normal(), reward, event & terminal)
    returns = np.zeros((STEP_COUNT + 1, ENV_COUNT))
    for step in reversed(range(STEP_COUNT)):
        decay = ALGORITHM.learner.discount * ALGORITHM.learner.gae_lambda * ~(event[step] & terminal)
        returns[step] = reward[step] + decay * returns[step + 1]
    assert prepared.state.critic.return_normalizer.mean[0] == pytest.approx(returns[:-1].mean(), rel=1e-3)


def test_diverging_probe_does_not_change_other_epi_rewards():
    reward = sample_normal()
    loss_mask = np.ones(SHAPE, bool)
    transitions = Transition(*[None] * 6, add_divergence(reward), terminated=~loss_mask, done=None, loss_mask=loss_mask)
    gain = np.zeros(ENV_COUNT, np.float32)
    combined, _ = jax.jit(combine_probe_rewards)(transitions, gain, RunningNormalizer.create(2), 1.0)
    np.testing.assert_allclose(combined.reward[:, 1], reward[:, 1] / reward.sum(axis=0).std(), rtol=0.1)


def create_diverging_sequences(controller):
    """Return one whole trial for each environment. All values are 0, except the observations of 4 environments."""
    flat_histories = controller.init_state(STEP_COUNT * ENV_COUNT).history
    histories = HistoryBuffer(*(part.reshape(*SHAPE, *part.shape[1:]) for part in flat_histories))
    histories.step_count[:] = 1
    histories.observations[:, ::32, 0] = 1e9
    true_parameters = np.zeros((*SHAPE, controller.spec.varying_count), np.float32)
    trial_done = np.zeros(SHAPE, bool)
    trial_done[-1] = True
    return Sequences(histories, np.tile(true_parameters, 2), true_parameters, trial_done, np.ones(SHAPE, np.float32))


def test_diverging_trials_do_not_raise_ood_threshold():
    controller = jax_test_envs.create_method_controller(load_family("pendulum"), "adapt")
    sequences = create_diverging_sequences(controller)
    encoder = controller.estimator.encoder
    # A normalizer with a count of 0 has no range.
    normalizers = tuple(replace(normalizer, count=normalizer.count + 1) for normalizer in encoder.normalizers)
    encoder = replace(encoder, normalizers=normalizers)
    posterior = LaplacePosterior(*np.split(sequences.posterior, 2, axis=-1))
    state = ThresholdCalibrationState.create(ENV_COUNT, controller.spec.input_size)
    _, state, _ = jax.jit(calibrate_detector)(controller.ood_detector, state, encoder, sequences, posterior)
    assert state.compute_threshold() == controller.ood_detector.threshold


def test_outlier_does_not_flatten_posec_regression():
    features = np.linspace(-1, 1, 400)
    weights = np.stack([0.5 + 0.4 * features, 0.5 - 0.4 * features], axis=1)
    features[200] = 32767
    regression = fit_ridge(features[None, :, None], weights, 1e-3, (0,))
    assert regression(Trajectory(np.float32([[1]]), None, None))[0, 0] == pytest.approx(0.9, abs=0.1)


def test_outlier_return_does_not_flatten_gp_dataset():
    returns = np.append(np.linspace(-2, -1, 31), -1e20)
    dataset = GPDataset.create(32, 1).add_observations(np.zeros((32, 1)), returns).standardize_returns()
    assert dataset.returns[:-1].std() == pytest.approx(1, rel=0.05)


def test_outlier_returns_do_not_set_success_threshold():
    returns = np.append(np.linspace(-2, -1, 28), [-1e20] * 4)
    assert ReturnQuantileTracker().add_returns(returns).get_threshold(0.5, None) == pytest.approx(-1.5)


def test_outlier_return_is_not_learning_progress():
    selector = ALPGMMSelector(0.2)
    points = np.linspace(0, 1, 32)[:, None]
    returns = np.linspace(-2, -1, 32)
    state = selector.update(selector.start(1, np.random.default_rng(0)), points, returns)
    assert selector.update(state, points[:1], np.array([-1e20])).trials[-1, -1] <= 1


def test_outlier_return_does_not_enter_progress_moments():
    selector = GPProgressSelector(GaussianProcessModel.create(GPConfig()), 0.2)
    rng = np.random.default_rng(0)
    state = selector.update(selector.start(1, rng), rng.random((32, 1)), np.append(np.linspace(-2, -1, 31), -1e20))
    assert state.moments[0, 1].sum() / 32 == pytest.approx(-1.5, rel=0.01)
