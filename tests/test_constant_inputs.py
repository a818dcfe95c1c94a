"""An input that never varied in training has no effect on the agent."""

from functools import partial

import jax
import jax_test_envs
import numpy as np
import pytest

from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.ppo import PPO, PPOConfig
from feeler.commands.training_job import create_training_job
from feeler.core.spaces import ContinuousActionSpace
from feeler.families.loader import load_family
from feeler.networks.actor import Actor, Policy
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.transition import Transition


def fit_normalizer(values):
    column = np.float32(values).reshape(-1, 1)
    return jax.jit(RunningNormalizer.update)(RunningNormalizer.create(1), column, np.ones(len(column), np.float32))


@pytest.mark.parametrize("value", [24.0, 0.0, -0.1, 101325.3])
def test_constant_input_normalizes_to_zero(value):
    assert fit_normalizer([value] * 100)(np.float32([[value - 0.05]])) == 0


def test_rounding_error_does_not_count_as_variation():
    angle = np.linspace(0, 6, 100, dtype=np.float32)
    assert fit_normalizer(np.cos(angle) ** 2 + np.sin(angle) ** 2)(np.float32([[0.95]])) == 0


@pytest.mark.parametrize(("mean", "std"), [(101325, 1), (0, 1e-7)])
def test_small_variation_is_kept(mean, std):
    normalizer = fit_normalizer([mean - std, mean + std] * 50)
    assert normalizer(np.float32([[mean + std]])) > 0.4


def test_constant_input_has_no_effect_when_refinement_changes_it():
    rng = np.random.default_rng(0)
    algorithm = PPO(LearnerConfig(hidden=(4,)), PPOConfig())
    actor = Actor.create(1, ContinuousActionSpace.from_bounds([-1], [1]), (4,), "tanh", 0.0, rng)
    policy = Policy(fit_normalizer([24.0] * 100), actor)
    features = np.full((2, 2, 1), 23.95, np.float32)
    zeros = np.zeros((2, 2), np.float32)
    done = np.zeros((2, 2), bool)
    transitions = Transition(*[features] * 5, log_prob=zeros, reward=zeros, terminated=done, done=done, loss_mask=~done)
    updated = algorithm.prepare_batch(policy, algorithm.init_state(policy, 1, rng), transitions, 0.0).policy
    assert updated(features[0]).mean.tolist() == policy(np.full_like(features[0], 24)).mean.tolist()


def create_teacher(method, family):
    rng = np.random.default_rng(0)
    job = create_training_job(family, method, jax_test_envs.TINY_SETTINGS | {"steps": "200k"}, {}, None)
    return jax_test_envs.perturb_weights(job.phases[0].build_controller(None, rng), rng)


@pytest.mark.parametrize(
    "create_controller",
    [
        pytest.param(jax_test_envs.create_recurrent_controller, id="lstm"),
        pytest.param(partial(create_teacher, "rma"), id="rma"),
        pytest.param(partial(create_teacher, "osi"), id="osi"),
        pytest.param(jax_test_envs.create_posec_controller, id="posec"),
    ],
)
def test_zeroed_input_does_not_change_action(create_controller):
    controller = create_controller(load_family("pendulum"))
    policy_state = jax.tree.map(np.ones_like, controller.get_policy_state(controller.init_state(2)))
    mask = np.arange(len(controller.policy.normalizer.mean)) % 2 == 0
    features = np.float32([mask, 5 * mask]) + np.float32(1)
    compute_actions = jax.jit(lambda actor: actor.zero_input_weights(mask)(features, policy_state).mean)
    actions = compute_actions(controller.policy.actor)
    np.testing.assert_allclose(actions[0], actions[1], atol=1e-6)
