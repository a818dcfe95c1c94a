"""An episode that diverges never improves a score or a rank."""

from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.core.neutral_action import NeutralAction
from feeler.evaluation.open_loop import evaluate_neutral_action
from feeler.evaluation.report_data import collect_report_data
from feeler.evaluation.sampling import sample_trials
from feeler.methods.posec.scoring import score_candidates
from feeler.reports.run_page import _describe_returns
from feeler.reports.training_figures import compute_learning_curve
from feeler.simulators.builtin.jax_backends import JAX_BACKENDS
from feeler.simulators.jax.backend import JaxBackend


class Overheating(jax_test_envs.ToyDynamics):
    """The reward is action - 1 for 5 steps. The third step diverges if x > 1 and the action is above 0.5."""

    def step(self, state, action, values):
        diverges = (state[:, 0] >= 2) & (values["x"] > 1) & (action[:, 0] > 0.5)
        return jnp.where(diverges[:, None], jnp.nan, state + 1), action[:, 0] - 1, jnp.zeros(len(state), bool)


BACKEND = JaxBackend(Overheating())
MIN_RETURN = 5 * (-1 - 1)


@pytest.fixture
def family(monkeypatch):
    monkeypatch.setitem(JAX_BACKENDS, "Overheating", BACKEND)
    return jax_test_envs.create_toy_family("Overheating", 0.9, 1.9)


def evaluate_constant_action(family, action):
    return feeler.eval(lambda _: [action], family=family, episodes=32)["splits"]["test"]


def create_constant_controller(family, action):
    controller = jax_test_envs.create_untrained_controller(family)
    network = jax.tree.map(jnp.zeros_like, controller.policy.actor.network)
    network = eqx.tree_at(lambda node: node.biases[-1], network, network.biases[-1] + action)
    return eqx.tree_at(lambda node: node.policy.actor.network, controller, network)


def test_diverging_controller_scores_below_safe_controller(family):
    assert evaluate_constant_action(family, 1.0)["mean"] < evaluate_constant_action(family, -0.5)["mean"]


def test_diverged_episode_counts_as_lowest_reward_at_every_step(family):
    metrics = evaluate_constant_action(family, 1.0)
    assert metrics["mean"] == pytest.approx(MIN_RETURN * metrics["diverged"] / 32)


def test_eval_raises_if_every_episode_diverges(family):
    with pytest.raises(feeler.SimulationError, match="Every episode diverged"):
        feeler.eval(lambda _: [1.0], family=family, task={"x": 1.5}, episodes=2)


def test_report_mean_includes_diverged_episodes(family):
    report_data = collect_report_data(SimpleNamespace(steps=1000), create_constant_controller(family, 1.0), family, 32)
    expected = MIN_RETURN * len(report_data.diverged) / 32
    assert f"mean return is {expected:.3f}" in " ".join(_describe_returns(family.parameter_space, report_data))


def test_posec_ranks_diverged_generation_below_safe_generation(family):
    tasks = np.full((1, 1), 1.5)
    seeds = np.arange(32, dtype=np.uint32)[None]
    with family.open_vector_env(family.parameter_space, 32) as vector_env:
        diverged = score_candidates(vector_env, create_constant_controller(family, 1.0), tasks, seeds)
        safe = score_candidates(vector_env, create_constant_controller(family, -1.0), tasks, seeds)
    assert diverged.returns.item() < safe.returns.item()


def test_training_curve_does_not_rise_when_episodes_diverge():
    rows = [
        {"step": 1, "return": -50.0, "episodes": 10, "diverged": 0},
        {"step": 2, "return": -10.0, "episodes": 1, "diverged": 9},
    ]
    assert compute_learning_curve(rows)[1].tolist() == [-50, -46]


def test_neutral_baseline_applies_neutral_action(family):
    vars(family)["neutral_action"] = NeutralAction(values=(0.25,), hold=(False,))
    returns = evaluate_neutral_action(family, sample_trials(family, "test", family.parameter_space, 32, seed=0)).returns
    assert returns == pytest.approx(5 * (0.25 - 1))
