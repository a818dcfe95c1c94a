"""Training a run: reproducibility, its directory, checkpoints, `--from`, and evaluation."""

import itertools
import os
import shutil
import subprocess
import sys
from unittest import mock

import jax_test_envs
import numpy as np
import pytest

import feeler
from feeler.evaluation.statistics import compute_cvar, compute_mean_interval, compute_ratio_interval
from feeler.runs import training_loop
from feeler.runs.writer import RunWriter

QUIET = {"progress": False, "report": False}
# Runs with these options share their compiled programs. An iteration has 100 steps.
TINY_SETTINGS = {"learner.hidden": 8, "learner.envs": 4, "learner.rollout_steps": 25}
TINY_OPTIONS = {"method": "blind", "steps": 2000, "settings": TINY_SETTINGS, **QUIET}
EPI_SETTINGS = {"predictor.hidden": "32,32", "learner.hidden": "32,32"}
EPI_OPTIONS = {"method": "al-epi", "steps": 10_000, "settings": EPI_SETTINGS, **QUIET}


def train_puck(directory, **options):
    return feeler.train("puck", out=directory, **TINY_OPTIONS | options)


def assert_same_training(actual, expected):
    assert jax_test_envs.are_trees_equal(actual.controller(), expected.controller())
    assert actual.tasks() == expected.tasks()


@pytest.fixture(scope="module")
def puck_run(tmp_path_factory):
    return train_puck(tmp_path_factory.mktemp("runs") / "puck")


def test_seed_reproduces_run_despite_other_random_draws(puck_run, tmp_path):
    write_checkpoint = RunWriter.write_checkpoint

    def write_checkpoint_then_evaluate(writer, *arguments):
        write_checkpoint(writer, *arguments)
        np.random.seed(len(feeler.Run(writer.path).checkpoints))
        feeler.eval(puck_run, split="slippery", episodes=30)

    with mock.patch.object(RunWriter, "write_checkpoint", write_checkpoint_then_evaluate):
        repeated = train_puck(tmp_path / "run")
    assert_same_training(repeated, puck_run)


def test_other_seed_gives_other_run(puck_run, tmp_path):
    other = train_puck(tmp_path / "run", seed=1)
    assert not jax_test_envs.are_trees_equal(other.controller(), puck_run.controller())
    assert other.tasks() != puck_run.tasks()


def test_thread_count_does_not_change_run(tmp_path):
    arguments = ["train", "pendulum", "--method", "blind", "--steps", "10k", "--set", "learner.envs=48", "--no-report"]
    for thread_count in "12":
        command = [sys.executable, "-m", "feeler", *arguments, "--out", tmp_path / thread_count]
        subprocess.run(command, env=os.environ | {"PJRT_NPROC": thread_count}, check=True, capture_output=True)
    assert_same_training(feeler.Run.open(tmp_path / "1"), feeler.Run.open(tmp_path / "2"))


def test_ledger_lists_phases_within_budget(pendulum_run):
    assert list(pendulum_run.ledger) == ["pretrain", "probe", "policy"]
    assert 95_000 < pendulum_run.steps <= 100_000


def test_logged_steps_increase_to_ledger_total(pendulum_run):
    steps = [row["step"] for row in pendulum_run.metrics()]
    assert all(earlier < later for earlier, later in itertools.pairwise(steps))
    assert steps[-1] == pendulum_run.steps == pendulum_run.checkpoints[-1]


def test_config_stores_resolved_settings(pendulum_run):
    settings = pendulum_run.config["settings"]
    assert settings["probe"]["steps"] == 3000
    assert settings["learner"]["hidden"] == [32, 32]


def test_task_log_covers_every_phase(pendulum_run):
    assert {row["phase"] for row in pendulum_run.tasks()} == set(pendulum_run.ledger)


def test_logged_tasks_are_within_training_range(pendulum_run):
    assert all(0.5 <= row["task"]["length"] <= 6 for row in pendulum_run.tasks())


@pytest.fixture
def existing_directory(pendulum_run, tmp_path):
    return shutil.copytree(pendulum_run.path, tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"), [({}, "--overwrite"), ({"overwrite": True, "settings": {"learner.envs": 0}}, "envs = 0")]
)
def test_rejected_training_keeps_existing_run(options, message, existing_directory, pendulum_run):
    with pytest.raises(feeler.InputError, match=message):
        train_puck(existing_directory, **options)
    assert_same_training(feeler.Run.open(existing_directory), pendulum_run)


def test_overwrite_replaces_only_run_files(existing_directory, puck_run):
    (existing_directory / "notes.txt").write_text("user content")
    run = train_puck(existing_directory, overwrite=True)
    assert max(run.checkpoints) == 2000
    assert len(run.metrics()) == len(puck_run.metrics())
    assert (existing_directory / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_overwrite_rejects_directory_of_other_tool(name, tmp_path):
    (tmp_path / name).write_text('{"format": 1, "lr": 0.1}')
    with pytest.raises(feeler.InputError, match="is not a run"):
        train_puck(tmp_path, overwrite=True)


@pytest.mark.parametrize("command", ["load", "eval"])
def test_checkpoint_without_policy_is_rejected(command, pendulum_run):
    with pytest.raises(feeler.InputError, match="no policy yet"):
        getattr(feeler, command)(f"{pendulum_run}@probe")


def test_phase_name_selects_its_last_checkpoint(pendulum_run):
    assert feeler.Run.open(f"{pendulum_run}@policy").step == pendulum_run.steps


def test_unfinished_run_error_names_loadable_checkpoint(tmp_path):
    interrupt_fifth_call = [None] * 4 + [KeyboardInterrupt]
    with (
        mock.patch.object(RunWriter, "log_to_tensorboard", side_effect=interrupt_fifth_call),
        pytest.raises(KeyboardInterrupt),
    ):
        train_puck(tmp_path / "run")
    with pytest.raises(feeler.InputError, match="run@400"):
        feeler.load(tmp_path / "run")
    assert feeler.load(f"{tmp_path}/run@400").controller.spec.actions.size == 1


@pytest.fixture(scope="module")
def probe_checkpoint(pendulum_run):
    """A checkpoint from before the end of the probe phase."""
    step = [row["step"] for row in pendulum_run.metrics() if row["phase"] == "probe"][1]
    return feeler.Run.open(f"{pendulum_run}@{step}")


@pytest.fixture(scope="module")
def derived_run(probe_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "derived"
    return feeler.train("pendulum", from_run=probe_checkpoint, out=directory, **EPI_OPTIONS | {"steps": 7000})


def test_from_reuses_networks_of_checkpoint(derived_run, probe_checkpoint, pendulum_run):
    derived = derived_run.controller()
    source = probe_checkpoint.controller()
    assert jax_test_envs.are_trees_equal((derived.probe, derived.encoder), (source.probe, source.encoder))
    assert not jax_test_envs.are_trees_equal(derived.encoder, pendulum_run.controller().encoder)


def test_from_skips_inherited_phases(derived_run):
    assert derived_run.metrics()[0]["phase"] == "policy"


def test_from_counts_inherited_steps(derived_run, probe_checkpoint):
    assert derived_run.ledger["probe"] == probe_checkpoint.ledger["probe"]
    assert 6650 < derived_run.steps <= 7000


@pytest.mark.parametrize(
    ("options", "message"),
    [({"settings": {"probe.length": 5}}, "probe.length is 10"), ({"method": "blind"}, "no earlier phase")],
)
def test_from_rejects_incompatible_options(options, message, probe_checkpoint, tmp_path):
    with pytest.raises(feeler.InputError, match=message):
        feeler.train("pendulum", from_run=probe_checkpoint, out=tmp_path / "run", **EPI_OPTIONS | options)


def test_pinned_run_trains_on_one_task(tmp_path):
    task = {"length": 2, "mass": 0.5}
    options = EPI_OPTIONS | {"settings": EPI_SETTINGS | {"pretrain.steps": 0}}
    run = feeler.train("pendulum", task=task, out=tmp_path / "run", **options)
    assert all(row["task"] == task for row in run.tasks())


def test_nominal_run_trains_on_one_task_of_full_family(tmp_path):
    run = train_puck(tmp_path / "run", method="nominal")
    assert {row["task"]["friction"] for row in run.tasks()} == {0.3}
    assert run.family().parameter_space.varying_indices == [0, 1]


def test_task_budget_trains_on_one_task_at_a_time(tmp_path):
    run = train_puck(tmp_path / "run", settings=TINY_SETTINGS | {"policy.task_budget": 5})
    masses = [row["task"]["mass"] for row in run.tasks()]
    assert len(set(masses)) == len(list(itertools.groupby(masses))) == 4


def evaluate_slippery(agent, **options):
    return feeler.eval(agent, family="puck", split="slippery", episodes=30, **options)["splits"]["slippery"]


def test_callable_is_evaluated_on_same_episodes_as_agent(puck_run):
    agent = feeler.load(puck_run)
    batched = evaluate_slippery(agent)
    sequential = evaluate_slippery(agent.act)
    for metric in ("mean", "worst10", "interval", "score"):
        assert sequential[metric] == pytest.approx(batched[metric], abs=1e-4)


def test_evaluation_seed_changes_episodes(puck_run):
    assert evaluate_slippery(puck_run, seed=1)["mean"] != evaluate_slippery(puck_run)["mean"]


def test_neutral_policy_scores_zero():
    result = feeler.eval(lambda _: [0], family="pendulum", task={"length": 2}, episodes=8)["splits"]["task"]
    assert result["score"] == pytest.approx(0, abs=1e-3)
    assert result["optimum"] > result["mean"] + 100


def test_optimal_policy_scores_one():
    def compute_optimal_action(observation):
        return [1.2 * np.sqrt(2 * 0.2 * 9.81 * observation[2])]

    result = feeler.eval(compute_optimal_action, family="puck", task={"mass": 1.2, "friction": 0.2}, episodes=8)
    assert result["splits"]["task"]["score"] == pytest.approx(1, abs=1e-4)


def test_mean_interval_coverage_is_95_percent():
    rng = np.random.default_rng(0)
    intervals = [compute_mean_interval(rng.normal(3, 2, 4)) for _ in range(2000)]
    assert np.mean([low < 3 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def test_ratio_interval_coverage_is_95_percent():
    rng = np.random.default_rng(0)
    denominators = rng.uniform(1, 5, (2000, 200))
    numerators = 0.7 * denominators + rng.normal(size=denominators.shape)
    intervals = map(compute_ratio_interval, numerators, denominators, strict=True)
    assert np.mean([low < 0.7 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def test_single_sample_has_no_interval():
    assert compute_mean_interval(np.ones(1)) is None


def test_cvar_is_mean_of_worst_tenth():
    assert compute_cvar(np.random.default_rng(0).permutation(20)) == 0.5


def test_training_checks_jit_cache_size(tmp_path):
    with mock.patch.object(training_loop, "clear_jit_cache_if_full") as clear_cache:
        train_puck(tmp_path / "run")
    clear_cache.assert_called_once()


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory mappings is specific to Linux")
def test_clearing_full_jit_cache_releases_memory_mappings():
    script = """
from pathlib import Path
import numpy as np
from feeler.utils import jit

def count_mappings():
    return Path("/proc/self/maps").read_text().count("\\n")

compiled = jit.jit(lambda x: x * x)
compiled(np.ones(1))
baseline = count_mappings()
for size in range(2, 22):
    compiled(np.ones(size))
jit.clear_jit_cache_if_full()
count_below_limit = count_mappings() - baseline
jit.MAX_MEMORY_MAPPINGS = baseline
jit.clear_jit_cache_if_full()
print(count_below_limit, count_mappings() - baseline)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    count_below_limit, count_after_clearing = map(int, result.stdout.split())
    assert count_below_limit > 20
    assert count_after_clearing < count_below_limit / 2
