"""`adapt` and the other methods that infer the task from a history: learning, estimates and custom encoders."""

import runpy
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax_test_envs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeler
from feeler.agents.agent import Agent
from feeler.families.loader import load_family
from feeler.methods.adapt.estimator import FilterState
from feeler.methods.adapt.estimator_trainer import EstimatorTrainer
from feeler.methods.adapt.losses import run_filter
from feeler.methods.adapt.sequences import Sequences, TrialPrefixBuffer
from feeler.rollout.collector import RolloutCollector, RolloutConfig
from feeler.utils.pytree import merge_leading_axes

ROOT = Path(__file__).parents[1]
ESTIMATES_STUDY = runpy.run_path(str(ROOT / "studies/estimates.py"))
CUSTOM_PARTS_PATH = ROOT / "examples/own_parts/parts.py"
POLICY_SETTINGS = {"learner.hidden": "32,32"}
ESTIMATOR_SETTINGS = {"belief.hidden": "32,32"}
NO_IDENTIFIER = ESTIMATOR_SETTINGS | {"belief.steps": 0}
STUDENT_SETTINGS = {"student.hidden": "32,32", "student.window": 1}
PUCK_VARYING_COUNT = 2


def compute_mean_return(agent, **options):
    return feeler.eval(agent, split="test", baseline=False, margins=False, **options)["splits"]["test"]["mean"]


def train_on_hidden_sign(output_directory, env_name, method, settings):
    """Return the mean return, which is at most 4; at most 3.25 without a probe, and at most 1 without adaptation."""
    family = jax_test_envs.create_toy_family(env_name, 0.7, 1.5)
    settings = POLICY_SETTINGS | settings
    run = feeler.train(family, method=method, steps="100k", settings=settings, out=output_directory, progress=False)
    return compute_mean_return(run)


def test_probe_identifies_hidden_sign_before_task(tmp_path):
    assert train_on_hidden_sign(tmp_path, "HiddenSwitch", "adapt", NO_IDENTIFIER | {"probe.length": 2}) > 3.7


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        pytest.param("adapt", NO_IDENTIFIER | {"probe.reset": False}, id="adapt"),
        pytest.param("history", {"history.window": 1}, id="history"),
        pytest.param("rma", STUDENT_SETTINGS, id="rma"),
        pytest.param("osi", STUDENT_SETTINGS, id="osi"),
    ],
)
@pytest.mark.slow("osi", "history", "adapt")
def test_first_step_identifies_hidden_sign_without_probe(method, settings, tmp_path):
    assert 2.5 < train_on_hidden_sign(tmp_path, "HiddenSign", method, settings) < 3.4


PERTURBED_RANGES = {"x": [0.2, 2], "unused": [1, 2], "action.delay": [0, 2], "observation.noise": [0.02, 0.05]}
PERTURBED_FAMILY = {
    "jax": "Drifting",
    "parameters": {name: {"range": bounds, "check": False} for name, bounds in PERTURBED_RANGES.items()},
}


@pytest.fixture(scope="module")
def perturbed_run(tmp_path_factory):
    """A run on a family with delay, noise and an unidentifiable parameter."""
    settings = POLICY_SETTINGS | ESTIMATOR_SETTINGS | {"probe.length": 6, "learner.envs": 32, "learner.epochs": 2}
    output_directory = tmp_path_factory.mktemp("perturbed")
    return feeler.train(PERTURBED_FAMILY, steps="300k", settings=settings, out=output_directory, progress=False)


@pytest.fixture(scope="module")
def perturbed_statistics(perturbed_run):
    """Means over tasks of the estimates at the end of an episode, by statistic and parameter."""
    family = perturbed_run.family()
    tasks = family.parameter_space.sample_tasks(np.random.default_rng(0), 512)
    record = ESTIMATES_STUDY["record_run"](perturbed_run, family.parameter_space, tasks, family.horizon)
    statistics = {
        "error": np.abs(record.value - tasks),
        "coverage": (record.low <= tasks) & (tasks <= record.high),
        "width": record.high - record.low,
    }
    return {name: dict(zip(PERTURBED_RANGES, rows.mean(axis=0), strict=True)) for name, rows in statistics.items()}


@pytest.mark.parametrize(("parameter", "prior_error"), [("x", 0.45), ("action.delay", 0.67)])
def test_estimate_halves_prior_error_under_perturbations(perturbed_statistics, parameter, prior_error):
    assert perturbed_statistics["error"][parameter] < prior_error / 2


@pytest.mark.parametrize("parameter", ["x", "unused"])
def test_intervals_are_calibrated_under_perturbations(perturbed_statistics, parameter):
    assert 0.8 < perturbed_statistics["coverage"][parameter] < 0.98


def test_unidentifiable_parameter_keeps_wide_interval(perturbed_statistics):
    assert perturbed_statistics["width"]["unused"] > 0.75


def test_policy_halves_cost_of_zero_action_under_perturbations(perturbed_run):
    zero_action_return = compute_mean_return(lambda _: [0], family=PERTURBED_FAMILY, episodes=64)
    assert compute_mean_return(perturbed_run, episodes=64) > 0.5 * zero_action_return


@pytest.fixture
def short_pendulum():
    return feeler.make("pendulum", {"length": 1.2})


@pytest.fixture
def adapted_agent(adapt_run, short_pendulum):
    """An agent that has probed `short_pendulum` and acted for 50 steps."""
    agent = feeler.load(adapt_run)
    observation = agent.probe(short_pendulum, seed=0)
    for _ in range(50):
        observation, *_ = short_pendulum.step(agent.act(observation))
    return agent


def test_initial_estimate_is_prior(adapt_run):
    estimate = feeler.load(adapt_run).estimate()
    assert estimate["parameters"]["length"]["interval"] == pytest.approx([0.775, 5.725])
    assert not estimate["parameters"]["length"]["identifiable"]
    assert not estimate["unfamiliar"]


def test_deployed_agent_estimates_length(adapted_agent):
    assert adapted_agent.estimate()["parameters"]["length"]["value"] == pytest.approx(1.2, abs=0.05)


def test_excited_parameter_is_identifiable(adapted_agent):
    assert adapted_agent.estimate()["parameters"]["length"]["identifiable"]


def test_reset_keeps_estimate_without_probing_again(adapted_agent, short_pendulum):
    expected = adapted_agent.estimate()
    adapted_agent.reset()
    adapted_agent.act(short_pendulum.reset()[0])
    assert adapted_agent.estimate() == expected
    assert not adapted_agent.probing


def test_forget_restores_prior(adapted_agent, adapt_run):
    adapted_agent.forget()
    assert adapted_agent.estimate() == feeler.load(adapt_run).estimate()


def test_estimate_rejects_other_methods():
    agent = Agent(jax_test_envs.create_untrained_controller(load_family("pendulum")))
    with pytest.raises(feeler.InputError, match="--method adapt"):
        agent.estimate()


@pytest.fixture(scope="module")
def prior_estimates():
    parameters = {"mass": {"scale": [0.1, 10], "log": True}, "length": {"range": [2, 2]}}
    family = load_family({"base": "pendulum", "parameters": parameters | {"action.delay": {"range": [0, 4]}}})
    return Agent(jax_test_envs.create_method_controller(family, "adapt")).estimate()["parameters"]


def test_log_scaled_parameter_is_estimated_as_factor(prior_estimates):
    assert prior_estimates["mass"]["factor"]
    assert prior_estimates["mass"]["interval"] == pytest.approx([10**-0.9, 10**0.9])


def test_pinned_parameter_has_exact_estimate(prior_estimates):
    assert prior_estimates["length"] == {"value": 2, "interval": [2, 2], "identifiable": True, "factor": False}


def test_delay_is_estimated_in_steps(prior_estimates):
    assert prior_estimates["action.delay"]["value"] == 2


@pytest.fixture(scope="module")
def puck_controller():
    return jax_test_envs.create_method_controller("puck", "adapt")


@jax.jit
def compute_filter_mean(estimator, evidence, log_forgetting_rate):
    rates = jax.numpy.full_like(estimator.log_forgetting_rates, log_forgetting_rate)
    estimator = eqx.tree_at(lambda tree: tree.log_forgetting_rates, estimator, rates)
    initial_state = jax.tree.map(lambda array: 0 * array[0], evidence)
    state, _ = jax.lax.scan(lambda state, step: (estimator.update_filter(state, step), None), initial_state, evidence)
    return state.mean


def sample_evidence(controller, seed):
    """Return 6 steps of random evidence, and their precision-weighted mean with the prior."""
    rng = np.random.default_rng(seed)
    shape = 6, 1, controller.spec.filter_size
    evidence = FilterState(rng.normal(size=shape), rng.lognormal(size=shape))
    return evidence, (evidence.mean * evidence.precision).sum(axis=0) / (1 + evidence.precision.sum(axis=0))


@given(seed=st.integers(0, 1000))
def test_filter_without_forgetting_computes_weighted_mean(puck_controller, seed):
    evidence, expected = sample_evidence(puck_controller, seed)
    np.testing.assert_allclose(compute_filter_mean(puck_controller.estimator, evidence, -40.0), expected, atol=1e-5)


def test_forgetting_changes_filter_mean(puck_controller):
    evidence, weighted_mean = sample_evidence(puck_controller, 0)
    assert not np.allclose(compute_filter_mean(puck_controller.estimator, evidence, 0.0), weighted_mean, atol=0.01)


class PuckRollout(NamedTuple):
    initial_state: FilterState
    sequences: Sequences
    next_features: np.ndarray


@pytest.fixture(scope="module")
def puck_rollout(puck_controller):
    """20 steps of 4 environments. The first trials of environments 0 and 1 end after 3 and 9 steps."""
    family = load_family("puck")
    rng = np.random.default_rng(0)
    tasks = family.parameter_space.sample_tasks(rng, 4).astype(np.float32)
    config = RolloutConfig(family.parameter_space, **EstimatorTrainer.rollout_options)
    with family.open_vector_env(family.parameter_space, 4) as vector_env:
        collector = RolloutCollector(vector_env, config)
        state = collector.start_trials(puck_controller, tasks, np.arange(4, dtype=np.uint32), np.int32([3, 9, 30, 30]))
        _, rollout = collector.collect_rollout(
            puck_controller, state, tasks[::-1], collector.sample_randomness(rng, 20)
        )
    transitions, info = jax.device_get(rollout)
    posterior = puck_controller.feature_layout.select_part(transitions.features, "posterior")
    weight = transitions.loss_mask.astype(np.float32)
    sequences = Sequences(transitions.extras, posterior, info.task, transitions.trial_done, weight)
    return PuckRollout(state.trials.controller_state.filter_state, sequences, transitions.next_features)


def test_training_filter_reproduces_rollout_posterior(puck_controller, puck_rollout):
    @jax.jit
    def replay_filter(estimator, initial_state, sequences):
        inputs = estimator.encoder.normalize_inputs(jax.tree.map(merge_leading_axes, sequences.histories))
        inputs = inputs.reshape(*sequences.trial_done.shape, -1)
        return run_filter(estimator, initial_state, inputs, sequences.trial_done, PUCK_VARYING_COUNT)

    posterior = replay_filter(puck_controller.estimator, puck_rollout.initial_state, puck_rollout.sequences)
    expected = puck_controller.get_posterior(merge_leading_axes(puck_rollout.next_features))
    np.testing.assert_allclose(posterior.log_scale_reduction, expected.log_scale_reduction, atol=1e-3)


@pytest.fixture(scope="module")
def prefix_buffer(puck_controller, puck_rollout):
    empty_buffer = TrialPrefixBuffer.create(puck_controller.init_state(1).history, PUCK_VARYING_COUNT, length=8)
    return jax.device_get(jax.jit(TrialPrefixBuffer.add_sequences)(empty_buffer, puck_rollout.sequences))


def test_prefix_buffer_stores_only_complete_prefixes(prefix_buffer):
    assert prefix_buffer.count == 2
    assert not prefix_buffer.sequences.weight[:, 2:].any()


def test_prefix_starts_at_first_step_of_trial(prefix_buffer, puck_rollout):
    prefixes = prefix_buffer.sequences
    np.testing.assert_array_equal(prefixes.true_parameters[:, 1], puck_rollout.sequences.true_parameters[9:17, 1])
    assert not prefixes.posterior[0].any()
    assert prefixes.posterior[1, :2].all()


CUSTOM_ENCODER_SETTINGS = {
    "adapt": {"belief.hidden": 8},
    "epi": {"predictor.hidden": 16, "predictor.updates": 16},
}


@pytest.fixture(scope="module", params=CUSTOM_ENCODER_SETTINGS)
def custom_encoder_run(request, tmp_path_factory):
    method = request.param
    settings = {"learner.hidden": 16, "learner.rollout_steps": 16, "probe.length": 2}
    settings |= CUSTOM_ENCODER_SETTINGS[method] | {"encoder.network": f"{CUSTOM_PARTS_PATH}:Pooling"}
    output_directory = tmp_path_factory.mktemp(method)
    return feeler.train("puck", method=method, steps="20k", settings=settings, out=output_directory, progress=False)


@pytest.mark.slow("epi")
def test_load_requires_custom_encoder(custom_encoder_run):
    with pytest.raises(feeler.InputError, match=r"encoder.*Pooling"):
        feeler.load(custom_encoder_run)


@pytest.mark.parametrize("custom_encoder_run", ["adapt"], indirect=True)
def test_agent_loaded_with_custom_encoder_matches_run(custom_encoder_run):
    agent = feeler.load(custom_encoder_run, encoder=runpy.run_path(str(CUSTOM_PARTS_PATH))["Pooling"])
    assert feeler.eval(agent, split="test", episodes=8) == feeler.eval(custom_encoder_run, split="test", episodes=8)


@pytest.mark.slow("epi")
def test_custom_encoder_is_trained(custom_encoder_run):
    def load_network(checkpoint):
        controller = checkpoint.controller(custom_encoder_run.encoder())
        return getattr(controller, "estimator", controller).encoder.network

    checkpoints = (feeler.Run(custom_encoder_run.path, step) for step in custom_encoder_run.checkpoints)
    first_checkpoint = next(checkpoint for checkpoint in checkpoints if checkpoint.spec.encoder)
    assert not jax_test_envs.are_trees_equal(load_network(first_checkpoint), load_network(custom_encoder_run))


class WrongShapeEncoder(eqx.Module):
    weight: jax.Array

    def __init__(self, steps, width, outputs, key):
        self.weight = jax.numpy.ones(width)

    def __call__(self, transitions):
        return transitions @ self.weight[:, None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder.network": WrongShapeEncoder}, "returns shape"),
        ({"probe.steps": 9}, "al-epi"),
        ({"belief.steps": 100}, "at least 4,096"),
        ({"belief.steps": "1M", "steps": "1M"}, "at most 500,000"),
    ],
    ids=["encoder shape", "setting of another method", "too few experiments", "too many experiments"],
)
def test_invalid_setting_is_rejected_before_writing(settings, message, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train("puck", settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
