"""POSEC: the mixture, the regression, the searches, and the reuse of its phases."""

import shutil
from dataclasses import replace

import jax
import jax_test_envs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import linalg, special

import feeler
from feeler.agents.probing_controller import Trajectory
from feeler.commands.training_job import create_training_job
from feeler.families.loader import load_family
from feeler.methods.posec.config import SearchConfig
from feeler.methods.posec.mixture import MixtureController
from feeler.methods.posec.optimizers import BlackBoxSearch
from feeler.methods.posec.regression_phase import fit_ridge
from feeler.methods.posec.scoring import score_candidates

POLICY_COUNT = 6
SETTINGS = {
    "steps": "600k",
    "learner.hidden": 16,
    "learner.rollout_steps": 12,
    "base.policies": POLICY_COUNT,
    "search.evaluations": 60,
}
PUCK_HORIZON = 12
PROBE_LENGTH = 5
STUDY = """
family = "puck"
steps = "30k"
seeds = 1
splits = ["test"]
episodes = 8
settings = { learner.hidden = 4, base.policies = 2, pretrain.steps = 0, search.optimiser = "cma" }

[arms.posec]

[arms.random]
method = "posec"
after = "posec"
settings = { probe.random = true }
"""
parametrize_optimizers = pytest.mark.parametrize("optimizer", ["cma", "sracos"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("posec") / "run"
    return feeler.train("puck", method="posec", settings=SETTINGS, out=output_directory, progress=False)


def compute_mean_return(agent):
    return feeler.eval(agent, family="puck", split="test", episodes=512, baseline=False, margins=False)["splits"][
        "test"
    ]["mean"]


def get_trained_phases(run):
    return {row["phase"] for row in run.metrics()}


def test_ledger_lists_phases_in_order(run):
    assert list(run.ledger) == ["pretrain", "base", "weights", "regression", "calibration"]


def test_run_uses_most_of_its_budget(run):
    assert 560_000 < run.steps <= 600_000


@pytest.mark.parametrize(
    ("phase", "trial_steps"), [("weights", PUCK_HORIZON), ("calibration", PROBE_LENGTH + PUCK_HORIZON)]
)
def test_ledger_counts_every_search_step(run, phase, trial_steps):
    settings = run.config["settings"]
    generation_count = sum(row["phase"] == phase for row in run.metrics())
    env_count = settings["search"]["generation"] * settings[phase]["tasks"] * settings[phase]["episodes"]
    assert run.ledger[phase]["search"] == generation_count * env_count * trial_steps


def test_calibration_outperforms_earlier_phases(run):
    # Returns are negative, so the factor requires a 40% smaller cost.
    best_earlier_return = max(compute_mean_return(f"{run}@{phase}") for phase in ("pretrain", "base"))
    assert compute_mean_return(run) > 0.6 * best_earlier_return


def test_each_base_policy_solves_its_task(run):
    mixture = feeler.Run.open(f"{run}@base").controller()
    tasks = [row["task"] for row in run.tasks() if row["phase"] == "base"]
    expected = sorted({task["mass"] * np.sqrt(2 * task["friction"] * 9.81) for task in tasks})
    assert np.ptp(expected) > 1
    one_hot_weights = np.eye(POLICY_COUNT, dtype=np.float32)[:, None]
    impulses = [feeler.Agent(replace(mixture, weights=weights)).act([0, 0, 1, 1])[0] for weights in one_hot_weights]
    assert sorted(impulses) == pytest.approx(expected, abs=0.2)


@pytest.fixture(scope="module")
def calibration_returns(run):
    """The returns of a generation of equal candidates, except that candidate 1 never moves the puck."""
    phase = create_training_job("puck", "posec", SETTINGS, {}, run).phases[-1]
    state = phase.init_state(run.controller(), np.random.default_rng(0))
    points = np.full((SearchConfig().population_size, PROBE_LENGTH), 0.7)
    points[1, 0] = 0
    with phase.resources:
        _, scores = phase.evaluate_candidates(state, points)
    return scores.returns.mean(axis=1)


def test_uninformative_calibration_scores_lower(calibration_returns):
    assert calibration_returns[0] > calibration_returns[1] + 0.1


def test_equal_candidates_have_equal_scores(calibration_returns):
    assert calibration_returns[2:] == pytest.approx(calibration_returns[0], abs=1e-6)


def run_episode(controller, env, task, seed):
    agent = feeler.Agent(controller)
    env.task = task
    observation = agent.probe(env, seed=int(seed))
    episode_return = 0
    truncated = False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(agent.act(observation))
        episode_return += reward
    return episode_return


def test_scores_match_separately_run_episodes():
    family = load_family("pendulum")
    posec = jax_test_envs.create_posec_controller(family)
    weights = np.random.default_rng(0).dirichlet([1] * 3, 2).astype(np.float32)
    mixture = MixtureController(
        posec.spec.model_copy(update={"probe": None}), posec.policy, posec.search_result, weights
    )
    tasks = np.array([[4.0], [5.0]])
    seeds = np.arange(4, dtype=np.uint32).reshape(2, 2)
    with family.open_vector_env(family.parameter_space, 8) as vector_env:
        scores = score_candidates(vector_env, mixture, tasks, seeds)

    env = feeler.make("pendulum")
    returns = np.zeros((2, 2, 2))
    for candidate, task, episode in np.ndindex(returns.shape):
        controller = replace(mixture, weights=weights[[candidate]])
        returns[candidate, task, episode] = run_episode(controller, env, tasks[task], seeds[task, episode])
    expected = returns.mean(axis=2)
    assert np.abs(expected[0] - expected[1]).min() > 1
    np.testing.assert_allclose(scores.returns, expected, rtol=1e-3)
    assert scores.steps == 8 * family.horizon


@jax.jit
def predict_weights(regression, observations):
    return regression(Trajectory(observations, None, None))


@pytest.fixture(scope="module")
def random_regression():
    return jax_test_envs.create_posec_controller(load_family("puck")).encoder


@given(observations=arrays(np.float32, (3, 16), elements=st.floats(width=32, allow_nan=False)))
def test_predicted_weights_lie_on_simplex(random_regression, observations):
    weights = np.asarray(predict_weights(random_regression, observations))
    assert (weights >= 0).all()
    assert weights.sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_regression_matches_ridge_least_squares():
    rng = np.random.default_rng(0)
    features = rng.normal(50, 3, (2, 30, 4))
    weights = rng.dirichlet([20] * 3, 30)
    features[:, :, 3] = 7
    regression = fit_ridge(features, weights, 0.1, (0, 1, 2, 3))
    features[:, :, 3] = 9  # a feature that was constant must be ignored
    predictions = np.asarray(predict_weights(regression, features.reshape(60, 4))).reshape(2, 30, 3)

    penalty_rows = (0.1 * 30) ** 0.5 * np.eye(3, 4)
    for inputs, prediction in zip(features[:, :, :3], predictions, strict=True):
        design = np.column_stack([(inputs - inputs.mean(axis=0)) / inputs.std(axis=0), np.ones(30)])
        solution = linalg.lstsq(np.vstack([design, penalty_rows]), np.vstack([weights, np.zeros((3, 3))]))[0]
        np.testing.assert_allclose(prediction, design @ solution, atol=1e-5)


@jax.jit
def compute_actor_outputs(actor, features, weights):
    """Return the means or logits of the mixture `actor`, and those of each member."""
    member_outputs = jax.vmap(lambda member: member.network(features)[0])(actor.members)
    return actor(features, weights)[0], member_outputs


@pytest.mark.parametrize(
    ("family_name", "transform"),
    [("pendulum", np.asarray), ("cartpole", lambda logits: special.softmax(logits, axis=1))],
    ids=["means", "probabilities"],
)
def test_mixture_is_weighted_mean_of_members(family_name, transform):
    family = load_family(family_name)
    features = np.ones((1, family.spaces.observations.size), np.float32)
    weights = np.float32([[0.5, 0.3, 0.2]])
    actor = jax_test_envs.create_posec_controller(family).policy.actor
    output, member_outputs = compute_actor_outputs(actor, features, weights)
    np.testing.assert_allclose(transform(output), weights @ transform(member_outputs), atol=1e-6)


def run_search(optimizer, dimension_count, seed, generation_count):
    """Maximize a function whose optimum is 0.8 in every dimension. Return the search, and all its candidates."""
    rng = np.random.default_rng(seed)
    search = BlackBoxSearch(SearchConfig(optimiser=optimizer), dimension_count, rng)
    generations = []
    for _ in range(generation_count):
        generations.append(search.ask(rng))
        search.tell(-np.abs(generations[-1] - 0.8).sum(axis=1), rng)
    return search, np.array(generations)


@parametrize_optimizers
@pytest.mark.parametrize("dimension_count", [1, 4])
def test_search_finds_maximum_within_unit_cube(optimizer, dimension_count):
    search, points = run_search(optimizer, dimension_count, seed=0, generation_count=60)
    assert points.shape == (60, 12, dimension_count)
    assert 0 <= points.min() <= points.max() <= 1
    assert search.best == pytest.approx(0.8, abs=0.03)


@parametrize_optimizers
def test_seed_determines_search(optimizer):
    first, repeated, other = (run_search(optimizer, 4, seed, generation_count=5)[1] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@parametrize_optimizers
def test_search_has_no_side_effects(optimizer, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(5)
    run_search(optimizer, 1, seed=0, generation_count=60)
    assert np.random.random() == np.random.RandomState(5).random()
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@parametrize_optimizers
def test_search_continues_with_constant_scores(optimizer):
    rng = np.random.default_rng(0)
    search = BlackBoxSearch(SearchConfig(optimiser=optimizer, generation=4), 2, rng)
    for _ in range(100):
        assert np.isfinite(search.ask(rng)).all()
        search.tell(np.zeros(4), rng)


@pytest.fixture(scope="module")
def derived_run(run, tmp_path_factory):
    settings = {"probe.length": 1, "probe.random": True}
    output_directory = tmp_path_factory.mktemp("derived") / "run"
    return feeler.train("puck", steps="600k", settings=settings, from_run=run, out=output_directory, progress=False)


def test_from_run_reuses_earlier_results(run, derived_run):
    source = run.controller()
    derived = derived_run.controller()
    assert jax_test_envs.are_trees_equal((derived.policy, derived.search_result), (source.policy, source.search_result))


def test_from_run_applies_new_probe_length(derived_run):
    assert derived_run.spec.probe.length == 1


def test_from_run_trains_only_remaining_phases(derived_run):
    assert get_trained_phases(derived_run) == {"regression"}


def test_from_run_inherits_ledger(run, derived_run):
    assert derived_run.ledger["base"] == run.ledger["base"]


def test_from_base_checkpoint_repeats_weight_search(run):
    job = create_training_job("puck", "posec", {"weights.tasks": 5}, {"mass": 1}, f"{run}@base")
    assert [phase.name for phase in job.phases] == ["weights", "regression", "calibration"]


def test_from_run_rejects_weights_of_other_ranges(run):
    with pytest.raises(feeler.InputError, match="other ranges"):
        create_training_job("puck", "posec", {}, {"mass": 1}, run)


def test_from_run_rejects_other_policy_count(run):
    with pytest.raises(feeler.InputError, match=r"base\.policies is 6"):
        create_training_job("puck", "posec", {"base.policies": 3}, {}, run)


def test_from_run_inherits_settings_that_are_not_overridden(run):
    settings = create_training_job("puck", "posec", {"probe.length": 3}, {}, run).settings
    assert settings["steps"] == 600_000
    assert settings["search.evaluations"] == 60
    assert settings["probe.length"] == 3


def test_from_run_adds_phase_budget_to_inherited_steps(run):
    settings = create_training_job("puck", "posec", {"calibration.steps": "1M"}, {}, run).settings
    assert settings["steps"] > 1_400_000


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The directory of a finished `STUDY`, and its results by arm."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "study.toml").write_text(STUDY)
    return directory, feeler.compare(directory / "study.toml", out=directory / "results", progress=False)["arms"]


@pytest.mark.slow
def test_study_arm_starts_from_earlier_arm(study):
    _, arms = study
    source = feeler.Run.open(arms["posec"]["runs"][0])
    derived = feeler.Run.open(arms["random"]["runs"][0])
    assert jax_test_envs.are_trees_equal(source.controller().search_result, derived.controller().search_result)
    assert get_trained_phases(derived) == {"regression"}


@pytest.mark.slow
def test_moved_study_does_not_retrain_dependent_arm(study, tmp_path):
    directory, arms = study
    moved_directory = shutil.move(directory / "results", tmp_path / "results")
    try:
        moved_arms = feeler.compare(directory / "study.toml", out=moved_directory, progress=False)["arms"]
    finally:
        shutil.move(moved_directory, directory / "results")
    assert moved_arms["random"]["seconds"] == arms["random"]["seconds"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("search.optimiser=sracs", "Did you mean 'sracos'"),
        ("regression.features=4", "Use indices below 4"),
        ("learner.envs=20", "multiple of 8"),
        ("weights.steps=100", "weights search has 100 steps"),
        ("calibration.steps=100", "calibration search has 100 steps"),
        ("probe.length=13", "12 or less"),
        ("weights.tasks=1000 weights.episodes=10 steps=1e9", "over 65,536 simulations"),
    ],
)
def test_invalid_settings_exit_with_status_2(cli, settings, message):
    status, _, stderr = cli("train", "puck", "--method", "posec", "--set", *settings.split())
    assert status == 2
    assert message in stderr
