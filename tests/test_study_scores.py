"""A study's cached scores, its failures, and measures that are named like Feeler's values."""

import csv
import errno
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import feeler
from feeler.reports import tables
from feeler.training.phase import IterationResult
from feeler.training.policy_phase import PolicyPhase

MODEL = """<mujoco><worldbody><body name="cart"><joint name="slide" type="slide" axis="1 0 0"/><geom size="0.1"/></body>
</worldbody><actuator><motor joint="slide" ctrlrange="-1 1"/></actuator></mujoco>"""
OBJECTIVE = """
from pathlib import Path

import feeler


class Slide(feeler.Objective):
    horizon = 4

    def observe(self, world, memo):
        return world.qvel

    def reward(self, world, memo, action):
        return world.qvel[:, 0] + float(Path(__file__).with_name("reward.txt").read_text())

    def measures(self, world, memo):
        names = "mean", "step", "seconds", "return", "diverged", "measure_step", "distance"
        return {name: 0 * world.qvel[:, 0] + 700 + index for index, name in enumerate(names)}
"""
FAMILY = 'mujoco = "cart.xml"\nobjective = "slide.py:Slide"\n[parameters]\n"body.cart.mass" = { range = [1, 2] }'
STUDY = """
family = "train/cart.toml"
test_family = "test/cart.toml"
steps = 256
seeds = 1
episodes = 4
settings = { learner.hidden = 4, learner.envs = 8, learner.rollout_steps = 16 }
[arms.blind]
"""


def run_study(directory, **options):
    with mock.patch("feeler.studies.compare.write_report_after_training"):
        results = feeler.compare(directory / "study.toml", out=directory / "out", progress=False, **options)
    return get_test_metrics(results)


def get_test_metrics(results):
    return results["arms"]["blind"]["splits"]["test"]


def write_family(directory, model=MODEL, reward="-1"):
    directory.mkdir(exist_ok=True)
    for name, text in {"cart.xml": model, "slide.py": OBJECTIVE, "cart.toml": FAMILY, "reward.txt": reward}.items():
        (directory / name).write_text(text)


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_family(directory / "train")
    write_family(directory / "test")
    (directory / "study.toml").write_text(STUDY)
    run_study(directory)
    shutil.copytree(directory / "out", directory / "backup")
    return directory


@pytest.fixture
def study(trained_study):
    """The directory of a finished study, restored to its state after training."""
    write_family(trained_study / "test")
    shutil.rmtree(trained_study / "out")
    shutil.copytree(trained_study / "backup", trained_study / "out")
    return trained_study


@pytest.fixture
def results(study):
    return json.loads((study / "out/results.json").read_text())


def test_unchanged_simulator_reuses_scores(study):
    path = study / "out/blind/seed-0/evaluation.json"
    modification_time = path.stat().st_mtime_ns
    run_study(study)
    assert path.stat().st_mtime_ns == modification_time


def test_edited_test_model_is_scored_again(study, results):
    write_family(study / "test", model=MODEL.replace("<mujoco>", '<mujoco><option gravity="-500 0 0"/>'))
    speed_change = -500 * 0.002 * (1 + 2 + 3 + 4)
    assert run_study(study)["mean"] == pytest.approx(get_test_metrics(results)["mean"] + speed_change, abs=0.1)


def test_edited_data_file_is_scored_again(study, results):
    write_family(study / "test", reward="-11")
    assert run_study(study)["mean"] == pytest.approx(get_test_metrics(results)["mean"] - 40)


def test_test_family_with_narrower_bounds_is_rejected(study):
    write_family(study / "test", model=MODEL.replace("-1 1", "-0.5 0.5"))
    with pytest.raises(feeler.InputError, match="test_family: Action bounds mismatch"):
        run_study(study)


@pytest.mark.parametrize("command", [feeler.eval, feeler.report])
def test_family_with_other_period_is_rejected(study, command):
    write_family(study / "test", model=MODEL.replace("<mujoco>", '<mujoco><option timestep="0.01"/>'))
    with pytest.raises(feeler.InputError, match="Period mismatch"):
        command(study / "out/blind/seed-0", family=study / "test/cart.toml")


@pytest.mark.parametrize("text", ['"mean"', '"simulator"', "}"])
def test_damaged_evaluation_file_is_scored_again(study, results, text):
    path = study / "out/blind/seed-0/evaluation.json"
    path.write_text(path.read_text().replace(text, '"damaged"'))
    assert run_study(study) == get_test_metrics(results)


def test_missing_metrics_log_does_not_stop_study(study, results):
    (study / "out/blind/seed-0/metrics.jsonl").unlink()
    assert run_study(study) == get_test_metrics(results)


def test_report_names_damaged_results_file(study, results):
    del get_test_metrics(results)["worst10"]
    (study / "out/results.json").write_text(json.dumps(results))
    with pytest.raises(feeler.InputError, match=r"results\.json is damaged: .*worst10"):
        feeler.report(study / "out")


@pytest.mark.parametrize("name", ["results.json", "runs.csv"])
def test_full_disk_error_names_file(study, monkeypatch, name):
    write_bytes = Path.write_bytes

    def write_to_full_disk(path, content):
        if name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    with pytest.raises(feeler.SimulationError, match=f"{name}: No space left"):
        run_study(study)


def test_seed_whose_training_diverged_lowers_arm_mean(study, results, monkeypatch):
    def run_diverging_iteration(phase, state, spent_steps, rng):
        tasks = phase.parameter_space.sample_tasks(rng, 100)
        return state, IterationResult({"task": 128}, {}, tasks[:0], tasks[:0, 0], tasks, 0)

    monkeypatch.setattr(PolicyPhase, "run_iteration", run_diverging_iteration)
    with pytest.raises(feeler.StudyError) as error:
        run_study(study, seeds=2, threshold=-100)
    metrics = get_test_metrics(error.value.results)
    assert metrics["mean"] < get_test_metrics(results)["mean"]


def test_measure_does_not_replace_step_in_metrics_row(study):
    assert [row["step"] for row in feeler.Run.open(study / "out/blind/seed-0").metrics()] == [128, 256]


def test_metrics_row_prefixes_only_colliding_measures(study):
    row = feeler.Run.open(study / "out/blind/seed-0").metrics()[-1]
    assert {name: value for name, value in row.items() if value in range(700, 707)} == {
        "mean": 700,
        "measure_measure_step": 701,
        "measure_seconds": 702,
        "measure_return": 703,
        "measure_diverged": 704,
        "measure_step": 705,
        "distance": 706,
    }


def test_measure_does_not_replace_mean_in_table(results):
    row = tables.build_comparison_rows(results)["cart", "test"][0]
    assert (row["mean"], row["measure_mean"]) == (f"{get_test_metrics(results)['mean']:.3f}", "700.0")


def test_measure_does_not_replace_mean_in_csv(study, results):
    (row,) = csv.DictReader((study / "out/results.csv").read_text("utf-8-sig").splitlines())
    assert (float(row["mean"]), row["measure_mean"]) == (get_test_metrics(results)["mean"], "700.0")


def test_info_keeps_measure_named_diverged(study):
    with feeler.make(study / "train/cart.toml") as env:
        env.reset(seed=0)
        info = env.step([0])[-1]
    assert (info["diverged"], info["measure_diverged"]) == (False, 704)


def test_callable_reports_declared_measure_names(study, results):
    metrics = feeler.eval(lambda _: [0], family=study / "train/cart.toml", episodes=2)["splits"]["test"]
    assert metrics["measures"] == get_test_metrics(results)["measures"]
