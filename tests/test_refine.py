"""`feeler.refine` on a task and on an environment. test_refine_real_time.py covers the safety of the latter."""

import json
import shutil

import gymnasium
import jax
import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.commands.training_job import create_training_job
from feeler.runs.writer import open_run_writer

TARGET = {"mass": 1.6, "friction": 0.45}  # outside the training ranges
QUIET = {"progress": False, "report": False}
PUCK_HORIZON = 12
PUCK_HALF_ACTION_RANGE = 2.5
MAX_STD = 0.02
ENV_STEPS = 1000
# Runs with these options share their compiled programs.
SHORT_REFINEMENT = {"steps": 256, "settings": {"learner.learning_rate": 1e-12}, **QUIET}


class RecordingEnv:
    """Has only `reset()` and `step()`, and records every call."""

    def __init__(self):
        self.env = feeler.make("puck", TARGET)
        self.steps = []
        self.episode_starts = []

    def reset(self):
        self.episode_starts.append(len(self.steps))
        self.observation, info = self.env.reset(seed=len(self.episode_starts))
        return self.observation, info

    def step(self, action):
        self.steps.append((self.observation, action))
        self.observation, *rest = self.env.step(action)
        return self.observation, *rest


def evaluate_on_target(run):
    return feeler.eval(run, task=TARGET, episodes=16, score=False, baseline=False, margins=False)["splits"]["task"][
        "mean"
    ]


def read_files(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def save_run(directory, config, controller):
    with open_run_writer(directory) as writer:
        writer.create_run(config, overwrite=False, start=None)
        writer.finish_run(controller, {})
    return directory


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("refine") / "source"
    settings = {"learner.hidden": 16, "learner.rollout_steps": 16}
    return feeler.train("puck", method="blind", steps="30k", settings=settings, out=directory, **QUIET)


@pytest.fixture(scope="module")
def original_files(source):
    return read_files(source)


@pytest.fixture(scope="module")
def refined(source, original_files):
    return feeler.refine(source, task=TARGET, steps="100k", out=source.path.with_name("refined"), **QUIET)


def test_refinement_improves_target_return(source, refined):
    assert evaluate_on_target(refined) > 0.3 * evaluate_on_target(source)  # returns are negative


@pytest.mark.usefixtures("refined")
def test_refinement_leaves_source_unchanged(source, original_files):
    assert read_files(source) == original_files


def test_ledger_counts_only_refinement(refined):
    assert list(refined.ledger) == ["refine"]
    assert refined.metrics()[-1]["step"] == refined.steps <= 100_000


def test_config_records_source(source, refined):
    assert refined.config["from"] == str(source)


def test_refinement_trains_only_on_target(refined):
    assert all(row["task"] == TARGET for row in refined.tasks())


def test_every_iteration_logs_return(refined):
    assert all("return" in row for row in refined.metrics())


def test_actor_is_frozen_during_critic_warmup(source, refined):
    early = feeler.Run(refined.path, refined.checkpoints[1]).controller()
    assert jax_test_envs.are_trees_equal(early.policy.actor, source.controller().policy.actor)


@pytest.fixture(scope="module")
def barely_refined(source):
    return feeler.refine(source, task=TARGET, out=source.path.with_name("barely_refined"), **SHORT_REFINEMENT)


def test_evaluation_adds_target_to_source_splits(source, barely_refined):
    before, after = (feeler.eval(run, episodes=16, score=False)["splits"] for run in (source, barely_refined))
    assert after.keys() - before.keys() == {"target"}
    assert after["test"]["mean"] == pytest.approx(before["test"]["mean"], rel=0.02)
    assert after["target"]["mean"] == pytest.approx(evaluate_on_target(barely_refined), rel=0.02)


def test_second_refinement_defaults_to_nominal_parameters(barely_refined, cli):
    status, stdout, _ = cli("refine", barely_refined, "--task", "mass=1.2", "--steps", 256, "--out", "second")
    assert status == 0
    assert feeler.Run.open(stdout.strip()).config["target"]["task"] == {"mass": 1.2, "friction": 0.3}


@pytest.mark.parametrize(
    "create_controller", [jax_test_envs.create_posec_controller, jax_test_envs.create_recurrent_controller]
)
def test_every_actor_weight_is_trained(create_controller, source, tmp_path):
    original = create_controller(source.family())
    directory = save_run(tmp_path / "source", source.config, original)
    trained = feeler.refine(directory, task=TARGET, steps=1024, out=tmp_path / "run", **QUIET).controller()
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, original.policy.actor, trained.policy.actor)))


def test_trpo_updates_discrete_mixture(tmp_path):
    family = jax_test_envs.create_toy_family("HiddenSwitch")
    config = create_training_job(family, "blind", {}, {}, None).config | {"chosen": [], "files": {}}
    directory = save_run(tmp_path / "source", config, jax_test_envs.create_posec_controller(family))
    settings = {"learner.algorithm": "trpo"}
    run = feeler.refine(directory, task={"x": 1.2}, steps=1024, settings=settings, out=tmp_path / "run", **QUIET)
    assert max(row["kl"] for row in run.metrics()) > 1e-4


def refine_on_env(source, env, directory):
    return feeler.refine(source, env=env, steps=ENV_STEPS, max_spread=MAX_STD, out=directory, **QUIET)


@pytest.fixture(scope="module")
def recorded_env(source):
    env = RecordingEnv()
    env.run = refine_on_env(source, env, source.path.with_name("refined_on_env"))
    return env


def test_ledger_counts_every_env_step(recorded_env):
    assert len(recorded_env.steps) == recorded_env.run.steps <= ENV_STEPS


def test_env_episodes_have_training_horizon(recorded_env):
    assert set(np.diff(recorded_env.episode_starts)) == {PUCK_HORIZON}


def test_max_spread_limits_exploration_noise(recorded_env, source):
    agent = feeler.load(source)
    noise = [action - agent.act(observation) for observation, action in recorded_env.steps[: 6 * PUCK_HORIZON]]
    explored = np.reshape(noise, (6, PUCK_HORIZON))[:, :-1]  # an episode's last action is the neutral one
    assert np.std(explored) / PUCK_HALF_ACTION_RANGE == pytest.approx(MAX_STD, rel=0.25)


def test_max_spread_limits_saved_std(recorded_env):
    assert np.exp(recorded_env.run.controller().policy.actor.log_std[0]) <= MAX_STD + 1e-5


def test_actions_are_clipped_to_env_bounds(source, tmp_path):
    env = RecordingEnv()
    env.action_space = gymnasium.spaces.Box(0.1, 0.4, (1,), np.float64)
    refine_on_env(source, env, tmp_path / "run")
    assert all(env.action_space.contains(action) for _, action in env.steps)


def test_only_policy_of_probing_agent_is_trained(pendulum_run, tmp_path):
    env = gymnasium.make("Pendulum-v1")
    run = feeler.refine(pendulum_run, env=env, steps=512, horizon=50, seed=1, out=tmp_path / "run", **QUIET)
    original = pendulum_run.controller()
    trained = run.controller()
    assert run.ledger["refine"]["probing"] > 0
    assert jax_test_envs.are_trees_equal((original.probe, original.encoder), (trained.probe, trained.encoder))
    assert not jax_test_envs.are_trees_equal(original.policy.actor, trained.policy.actor)


def test_horizon_shorter_than_probe_is_rejected(pendulum_run, tmp_path):
    with pytest.raises(feeler.InputError, match="horizon of 10 or more"):
        feeler.refine(pendulum_run, env=gymnasium.make("Pendulum-v1"), horizon=9, out=tmp_path / "run")


def test_env_with_disjoint_action_bounds_is_rejected(source, tmp_path):
    env = RecordingEnv()
    env.action_space = gymnasium.spaces.Box(50, 60, (1,))
    with pytest.raises(feeler.InputError, match="action_space"):
        feeler.refine(source, env=env, out=tmp_path / "run")


def test_env_with_other_observations_is_rejected_before_reset(source, tmp_path):
    env = gymnasium.make("Pendulum-v1")
    with pytest.raises(feeler.InputError, match="observation_space"):
        feeler.refine(source, env=env, out=tmp_path / "run")
    assert not env.get_wrapper_attr("has_reset")
    assert not (tmp_path / "run").exists()


def test_stored_family_with_other_spaces_is_rejected(source, tmp_path):
    directory = shutil.copytree(source.path, tmp_path / "source")
    other_family = create_training_job("pendulum", "blind", {}, {}, None).config["family"]
    (directory / "config.json").write_text(json.dumps(source.config | {"family": other_family}))
    with pytest.raises(feeler.InputError, match="pendulum"):
        feeler.refine(directory, task={"length": 1}, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out new", "Name one target"),
        ("--task mas=1 --out new", "Did you mean 'mass'"),
        ("--task mass=0 --out new", "above 0"),
        ("--task mass=1 --steps 10 --out new", "Raise --steps"),
        ("--task mass=1 --max-spread 0 --out new", "max_spread"),
        ("--task mass=1 --set probe.length=3 --out new", "was fixed"),
        ("--task mass=1 --set learner.hidden=3 --out new", "was fixed"),
        ("--task mass=1 --set learner.cg_steps=3 --out new", "has no effect"),
        ("--task length=1 --family pendulum --out new", "pendulum"),
        ("--task mass=1 --overwrite --out {run}", "never modified"),
    ],
)
def test_invalid_input_exits_2_without_writing(source, original_files, cli, tmp_path, arguments, message):
    status, _, stderr = cli("refine", source, *arguments.format(run=source).split())
    assert status == 2
    assert message in stderr
    assert read_files(source) == original_files
    assert not list(tmp_path.iterdir())
