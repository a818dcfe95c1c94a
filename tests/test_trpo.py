"""TRPO's step against dense linear algebra and SciPy, and its use by the methods."""

import jax
import jax.numpy as jnp
import jax_test_envs
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import feeler
from feeler.algorithms.batch import RolloutBatch
from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.trpo import TRPO, TRPOConfig
from feeler.core.spaces import ContinuousActionSpace, DiscreteActionSpace
from feeler.networks.actor import Actor
from feeler.networks.distributions import Categorical, Gaussian, sample_noise

ROW_COUNT = 128
MAX_KL = 1e-3
DAMPING = TRPOConfig().damping
MIN_RETURNS = {"epi": 3.5, "lstm": 2, "posec": 3.5}
"""On `HiddenSwitch`, the best return is 4 with a probe, 3 with memory only, and 0 with neither."""

take_natural_step = jax.jit(TRPO.take_natural_step, static_argnums=0)


@pytest.fixture(
    params=[ContinuousActionSpace.from_bounds([-1, -1], [1, 1]), DiscreteActionSpace(count=3)],
    ids=["continuous", "discrete"],
)
def action_space(request):
    return request.param


def create_problem(action_space, seed=0):
    """Return a random actor, and a batch of its samples with random advantages."""
    rng = np.random.default_rng(seed)
    actor = jax_test_envs.perturb_weights(Actor.create(2, action_space, (3,), "tanh", -0.5, rng), rng)
    features = rng.standard_normal((ROW_COUNT, 2), np.float32)
    advantage = rng.standard_normal(ROW_COUNT, np.float32)
    distribution = actor(features)
    sample = distribution.sample(sample_noise(action_space, rng, ROW_COUNT))
    weight = (rng.random(ROW_COUNT) < 0.9).astype(np.float32)
    return actor, RolloutBatch(features, None, sample, distribution.log_prob(sample), advantage, weight)


def update_actor(actor, batch, max_kl, **config):
    algorithm = TRPO(LearnerConfig(entropy=0), TRPOConfig(**config))
    return take_natural_step(algorithm, actor, batch, np.arange(ROW_COUNT).reshape(4, -1), max_kl)


def compute_reference_kl(old, new):
    """Return KL(old || new) for each row, from SciPy's distributions."""
    if isinstance(old, Categorical):
        probabilities = [special.softmax(np.float64(distribution.logits), axis=1) for distribution in (old, new)]
        return stats.entropy(*probabilities, axis=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    old_normal = stats.norm(np.float64(old.mean), np.exp(np.float64(old.log_std)))
    new_normal = stats.norm(np.float64(new.mean), np.exp(np.float64(new.log_std)))
    points = old_normal.mean() + old_normal.std() * nodes[:, None, None]
    return np.tensordot(weights / weights.sum(), old_normal.logpdf(points) - new_normal.logpdf(points), 1).sum(axis=1)


def compute_output_geometry(distribution, sample):
    """Return each row's Fisher matrix and score with respect to the parameters of `distribution`."""
    if isinstance(distribution, Gaussian):
        precision = np.exp(-2 * np.float64(distribution.log_std))
        error = np.float64(sample - distribution.mean)
        fisher = np.hstack([precision, np.full_like(precision, 2)])[:, :, None] * np.eye(4)
        return fisher, np.hstack([error * precision, error**2 * precision - 1])
    probabilities = special.softmax(np.float64(distribution.logits), axis=1)
    return probabilities[:, :, None] * (np.eye(3) - probabilities[:, None]), np.eye(3)[sample] - probabilities


def compute_dense_step(actor, batch):
    """Return the natural step for `MAX_KL`, from the full Fisher matrix J' F J of the weights."""
    weights, unflatten = ravel_pytree(actor)
    compute_jacobian = jax.jit(jax.jacfwd(lambda flat: jnp.hstack(unflatten(flat)(batch.features))))
    jacobian = np.float64(compute_jacobian(weights))
    output_fisher, scores = compute_output_geometry(actor(batch.features), batch.sample)
    row_weight = np.float64(batch.weight / batch.weight.sum())
    fisher = np.einsum("n,nia,nij,njb->ab", row_weight, jacobian, output_fisher, jacobian)
    gradient = np.einsum("n,ni,nia->a", row_weight * batch.advantage, scores, jacobian)
    direction = np.linalg.solve(fisher + DAMPING * np.eye(len(weights)), gradient)
    return direction * np.sqrt(2 * MAX_KL / (direction @ gradient))


def test_conjugate_gradient_converges_to_dense_solution(action_space):
    actor, batch = create_problem(action_space)
    expected = compute_dense_step(actor, batch)

    def compute_relative_error(cg_steps):
        updated, _ = update_actor(actor, batch, MAX_KL, cg_steps=cg_steps)
        step = ravel_pytree(updated)[0] - ravel_pytree(actor)[0]
        return np.linalg.norm(step - expected) / np.linalg.norm(expected)

    assert compute_relative_error(cg_steps=50) < 2e-3
    assert compute_relative_error(cg_steps=1) > 0.05  # the plain gradient


def test_step_improves_surrogate_within_kl_limit(action_space):
    kl_fractions = []
    for seed, max_kl in enumerate([1e-3, 0.01, 0.1, 0.3, 1.0, 1.0, 1.0]):
        actor, batch = create_problem(action_space, seed)
        updated, metrics = update_actor(actor, batch, max_kl, damping=1e-3)
        distribution = updated(batch.features)
        kl = np.average(compute_reference_kl(actor(batch.features), distribution), weights=batch.weight)
        assert 0 < kl <= max_kl * 1.001
        assert metrics["kl"] == pytest.approx(kl, rel=0.01)
        ratio = np.exp(distribution.log_prob(batch.sample) - batch.log_prob)
        assert np.average((ratio - 1) * batch.advantage, weights=batch.weight) > 0
        kl_fractions.append(kl / max_kl)
    assert min(kl_fractions) < 0.6, "no case exercised the line search"


def test_zero_advantage_leaves_actor_unchanged(action_space):
    actor, batch = create_problem(action_space)
    updated, _ = update_actor(actor, batch._replace(advantage=0 * batch.advantage), 1.0, damping=1e-3)
    assert jax_test_envs.are_trees_equal(updated, actor)


@pytest.fixture(scope="module", params=MIN_RETURNS)
def trpo_run(request, tmp_path_factory):
    method = request.param
    settings = jax_test_envs.select_used_settings(method, jax_test_envs.TINY_SETTINGS | {"learner.algorithm": "trpo"})
    family = jax_test_envs.create_toy_family("HiddenSwitch")
    out = tmp_path_factory.mktemp(method) / "run"
    return feeler.train(family, method=method, steps="150k", settings=settings, out=out, progress=False)


@pytest.mark.slow("epi", "posec")
def test_method_learns_with_trpo(trpo_run):
    result = feeler.eval(trpo_run, episodes=256, baseline=False, margins=False)
    assert result["splits"]["test"]["mean"] > MIN_RETURNS[trpo_run.config["method"]]


@pytest.mark.slow("epi", "posec")
def test_logged_kl_is_within_limit(trpo_run):
    assert 0.002 < max(row.get("kl", 0) for row in trpo_run.metrics()) <= 0.01
