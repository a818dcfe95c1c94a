"""The parts of the on-policy algorithms against independent references, and PPO as a whole."""

import equinox as eqx
import jax
import jax_test_envs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollout_helpers import collect_rollout
from scipy import special, stats

import feeler
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.critic import Critic
from feeler.algorithms.gae import compute_gae
from feeler.algorithms.ppo import PPO, PPOConfig
from feeler.commands.training_job import create_training_job
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace
from feeler.families.loader import load_family
from feeler.methods.baselines.recurrent_actor import RecurrentActor
from feeler.methods.posec.mixture import ActorEnsemble
from feeler.networks.actor import Actor
from feeler.networks.distributions import Categorical, Gaussian, sample_noise
from feeler.networks.normalizer import RunningNormalizer

ACTOR = Actor.create(1, ContinuousActionSpace.from_bounds([-1], [1]), (2,), "tanh", 0.0, np.random.default_rng(0))
LOGITS = np.float32([1, 0, -1])
COMPILATION_EVENTS = ("backend_compile_duration", "jaxpr_trace_duration")


def test_gae_matches_manual_calculation():
    """The discount and lambda are 0.5. Step 1 is a timeout, and step 3 a termination."""
    reward = np.array([1.0, 2, 3, 4, 5])
    value = np.array([1.0, 2, 4, 2, 1])
    next_value = np.array([2.0, 6, 2, 99, 4])
    terminated = np.array([0, 0, 0, 1, 0], bool)
    done = np.array([0, 1, 0, 1, 0], bool)
    # TD errors: 1+1-1 = 1, 2+3-2 = 3, 3+1-4 = 0, 4-2 = 2, 5+2-1 = 6
    expected = [1 + 3 / 4, 3, 0 + 2 / 4, 2, 6]
    assert compute_gae(reward, value, next_value, terminated, done, 0.5, 0.5).tolist() == expected
    assert compute_gae(reward, value, next_value, done, done, 0.5, 0.5).tolist() != expected


@given(st.integers(0, 1000), st.floats(0.1, 1))
def test_gae_with_lambda_one_is_discounted_return_minus_value(seed, discount):
    rng = np.random.default_rng(seed)
    reward = rng.normal(size=6)
    values = rng.normal(size=7)
    done = np.arange(6) == 5
    advantage = jax.jit(compute_gae)(reward, values[:-1], values[1:], done, done, discount, 1.0)[0]
    assert advantage == pytest.approx(reward @ discount ** np.arange(6) - values[0], abs=1e-4)


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1.0, 1e5]))
def test_normalizer_matches_statistics_of_all_batches(seed, scale):
    rng = np.random.default_rng(seed)
    batches = (scale * rng.normal(3, 1, (3, 20, 2))).astype(np.float32)
    masks = rng.random((3, 20)) < 0.7
    normalizer = RunningNormalizer.create(2)
    for batch, mask in zip(batches, masks, strict=True):
        normalizer = jax.jit(RunningNormalizer.update)(normalizer, batch, mask.astype(np.float32))
    np.testing.assert_allclose(normalizer.mean, batches[masks].mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(normalizer.variance, batches[masks].var(axis=0), rtol=1e-3)


@pytest.mark.parametrize("done_probability", [0, 0.02, 1])
def test_value_pairs_match_separate_evaluation(done_probability):
    rng = np.random.default_rng(0)
    critic = Critic.create(2, 1, (8,), "tanh", rng)
    critic = critic.update_return_statistics(np.float32([1, 3]), np.ones(2, np.float32))
    inputs, final_inputs = rng.normal(size=(2, 1280, 3)).astype(np.float32)
    done = rng.random((1280, 1)) < done_probability
    next_inputs = np.where(done, final_inputs, np.concatenate([inputs[32:], final_inputs[:32]]))
    actual = jax.jit(Critic.compute_value_pairs, static_argnums=3)(critic, inputs, next_inputs, 32)
    expected = [2 + critic.network(rows)[:, 0] for rows in (inputs, next_inputs)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_gaussian_matches_scipy():
    mean, log_std, sample = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
    reference = stats.norm(mean, np.exp(log_std))
    gaussian = Gaussian(mean, log_std)
    np.testing.assert_allclose(gaussian.log_prob(sample), reference.logpdf(sample).sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(gaussian.entropy(), reference.entropy().sum(axis=1), rtol=1e-4)


def test_categorical_matches_scipy():
    probabilities = special.softmax(LOGITS)
    categorical = Categorical(np.tile(LOGITS, (3, 1)))
    np.testing.assert_allclose(categorical.log_prob(np.arange(3)), np.log(probabilities), rtol=1e-4)
    np.testing.assert_allclose(categorical.entropy(), stats.entropy(probabilities), rtol=1e-4)


def test_categorical_sample_frequencies_match_probabilities():
    count = 20_000
    noise = sample_noise(DiscreteActionSpace(count=3), np.random.default_rng(0), count)
    samples = Categorical(np.tile(LOGITS, (count, 1))).sample(noise)
    np.testing.assert_allclose(np.bincount(samples) / count, special.softmax(LOGITS), atol=0.01)


@pytest.mark.parametrize(
    ("family_name", "create_controller"),
    [
        pytest.param("pendulum", jax_test_envs.create_untrained_controller, id="feedforward"),
        pytest.param("cartpole", lambda family: jax_test_envs.create_untrained_controller(family, probe=3), id="epi"),
        pytest.param("cartpole", jax_test_envs.create_recurrent_controller, id="lstm"),
        pytest.param(
            "puck", lambda family: jax_test_envs.create_recurrent_controller(family, True), id="lstm_persistent"
        ),
        pytest.param("pendulum", jax_test_envs.create_posec_controller, id="posec"),
    ],
)
def test_probability_ratio_is_one_until_actor_changes(family_name, create_controller):
    family = load_family(family_name)
    rng = np.random.default_rng(0)
    controller = create_controller(family)
    rollout = collect_rollout(family, controller, family.parameter_space.sample_tasks(rng, 8), 8, 64, episodes=2)
    transitions = jax.tree.map(lambda array: array[32:], rollout.transitions)  # starts in the middle of episodes

    algorithm = PPO(LearnerConfig(minibatch=64, hidden=(8,), rollout_steps=32), PPOConfig())
    state = algorithm.init_state(controller.policy, len(family.parameter_space), rng)
    # With a count of 0, the rollout would only initialize the normalizers.
    state = eqx.tree_at(lambda tree: tree.critic.observation_normalizer.count, state, np.float32(1))
    batch = algorithm.prepare_batch(controller.policy, state, transitions, 0.0)
    minibatches = algorithm.sample_minibatches(controller.policy.actor, 32, 8, rng)
    assert algorithm.update(batch, minibatches, learning_rate_scale=0).metrics["kl"] < 1e-7
    assert algorithm.update(batch, minibatches, learning_rate_scale=1).metrics["kl"] > 1e-6


def sample_epoch(actor, step_count, env_count, minibatch_size):
    """Return one epoch of minibatches, after checking that it has most rows of the rollout and none twice."""
    algorithm = PPO(LearnerConfig(minibatch=minibatch_size, epochs=1), PPOConfig())
    indices = algorithm.sample_minibatches(actor, step_count, env_count, np.random.default_rng(0))
    assert len(np.unique(indices)) == indices.size > step_count * env_count / 2
    return indices


@given(st.integers(1, 6), st.integers(1, 16), st.integers(2, 40))
def test_epoch_does_not_repeat_rows(step_count, env_count, minibatch_size):
    sample_epoch(ACTOR, step_count, env_count, minibatch_size)


@given(st.integers(1, 6), st.integers(1, 16), st.integers(2, 40))
def test_recurrent_minibatch_has_whole_sequences(step_count, env_count, minibatch_size):
    indices = sample_epoch(RecurrentActor(None, None, None), step_count, env_count, minibatch_size)
    assert (np.diff(indices.reshape(len(indices), step_count, -1), axis=1) == env_count).all()


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 4), st.integers(2, 40))
def test_ensemble_minibatch_has_one_block_per_member(step_count, member_count, envs_per_member, minibatch_size):
    ensemble = ActorEnsemble(jax.tree.map(lambda leaf: np.stack([leaf] * member_count), ACTOR))
    env_count = member_count * envs_per_member
    indices = sample_epoch(ensemble, step_count, env_count, minibatch_size)
    member_indices = indices.reshape(len(indices), member_count, -1) % env_count // envs_per_member
    assert (member_indices == np.arange(member_count)[:, None]).all()


def train_critic_value(family_name):
    """Return the learned value of the only observation, for a reward of 1 at each step and a discount of 0.9."""
    settings = {"steps": 60_000, "learner.discount": 0.9, "learner.hidden": "16", "learner.envs": 8}
    (phase,) = create_training_job(jax_test_envs.create_toy_family(family_name), "blind", settings, {}, None).phases
    rng = np.random.default_rng(0)
    state = phase.init_state(None, rng)
    for spent_steps in range(0, phase.budget, phase.get_max_iteration_steps(state)):
        state, _ = phase.run_iteration(state, spent_steps, rng)
    critic = state.algorithm_state.critic
    features = state.controller.policy.normalizer(np.zeros((1, 1), np.float32))
    return float(critic(critic.build_inputs(features, np.full((1, 1), 0.5, np.float32)))[0])


def test_timeout_is_bootstrapped():
    assert train_critic_value("ConstantReward") == pytest.approx(10, abs=0.3)


def test_termination_is_not_bootstrapped():
    assert 2 < train_critic_value("TerminatingConstantReward") < 4.1


@pytest.mark.slow
def test_ppo_learns_discrete_actions(tmp_path):
    def evaluate_mean_return(checkpoint):
        return feeler.eval(checkpoint, split="test", episodes=64, baseline=False, margins=False)["splits"]["test"][
            "mean"
        ]

    run = feeler.train("cartpole", method="blind", steps="600k", out=tmp_path / "run", progress=False)
    assert evaluate_mean_return(run) > 450
    assert evaluate_mean_return(f"{run}@{run.checkpoints[0]}") < 200


@pytest.fixture
def compilations():
    """A list that receives an entry whenever JAX traces or compiles a function."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith(COMPILATION_EVENTS):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_compilation_listener_records_new_function(compilations):
    jax.jit(lambda value: value + 1)(0)
    assert compilations


@pytest.mark.parametrize(("method", "selector"), [("blind", "gp-lcb"), ("al-epi", "gp-lcb"), ("epi", "uniform")])
@pytest.mark.slow("epi-uniform")
def test_new_tasks_do_not_recompile(method, selector, compilations):
    settings = jax_test_envs.SMALL_SETTINGS | {"steps": "100k", "policy.selector": selector, "probe.selector": selector}
    rng = np.random.default_rng(0)
    controller = None
    for phase in create_training_job("pendulum", method, settings, {}, None).phases:
        state = phase.init_state(controller, rng)
        for iteration in range(8):
            if iteration == 2:
                compilations.clear()
            state, _ = phase.run_iteration(state, iteration * phase.budget // 16, rng)
        assert not compilations, phase.name
        controller = phase.get_controller(state)
