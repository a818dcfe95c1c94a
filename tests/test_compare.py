"""`feeler compare`: validating, training, evaluating and continuing a study."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import feeler
from feeler.commands.evaluate import EPISODE_COUNT_BY_STEP_COST
from feeler.studies.config import read_study, resolve_study
from feeler.studies.planning import StudyPlan
from feeler.training.policy_phase import PolicyPhase

NARROW_FAMILY = """
base = "puck"
parameters = { mass = { range = [0.9, 1.1] }, friction = { range = [0.2, 0.4] } }
settings.learner = { hidden = [8], envs = 8, rollout_steps = 16 }
"""
STUDY = """
family = "narrow.toml"
test_family = "puck"
steps = 256
seeds = [0, 5]
episodes = 16
splits = ["test"]
settings.learner.hidden = [8]
settings.lstm.size = 8

[arms.oracle]
seeds = [0]

[arms."../Blind [bold]"]
method = "blind"
sweep = { "steps" = [256, "384"] }
"""
SWEEP_LABELS = ["../Blind [bold] steps=256", "../Blind [bold] steps=384"]
DEPENDENT_STUDY = """
family = "narrow.toml"
test_family = "puck"
steps = "4k"
seeds = 2
episodes = 16
splits = ["test"]
threshold = -0.9
settings.student.hidden = 8

[arms.osi]

[arms.dependent]
method = "osi"
after = "osi"
"""


def write_study(directory, text=STUDY):
    (directory / "narrow.toml").write_text(NARROW_FAMILY)
    (directory / "study.toml").write_text(text)
    return directory / "study.toml"


def run_study(directory, **options):
    return feeler.compare(directory / "study.toml", out=directory / "out", progress=False, **options)


def plan_study(directory):
    return StudyPlan(read_study(directory / "study.toml"), directory, directory / "out")


def read_results(directory):
    return json.loads((directory / "out/results.json").read_text())


def read_log_timestamps(directory):
    return {path.parent: path.stat().st_mtime_ns for path in directory.glob("out/*/*/metrics.jsonl")}


@pytest.fixture(scope="module", autouse=True)
def write_report():
    """Replaces the study's report, which test_report.py covers."""
    with mock.patch("feeler.studies.compare.write_report_after_training") as replacement:
        yield replacement


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_study(directory)
    run_study(directory)
    shutil.copytree(directory / "out", directory / "backup")
    return directory


@pytest.fixture
def directory(trained_directory):
    """The directory of a finished study, restored to its state after training."""
    write_study(trained_directory)
    shutil.rmtree(trained_directory / "out")
    shutil.copytree(trained_directory / "backup", trained_directory / "out")
    return trained_directory


@pytest.fixture
def arm(directory):
    return read_results(directory)["arms"][SWEEP_LABELS[1]]


@pytest.fixture
def runs(arm):
    return [feeler.Run.open(path) for path in arm["runs"]]


def test_sweep_creates_one_arm_per_value(directory):
    arms = read_results(directory)["arms"]
    assert list(arms) == ["oracle", *SWEEP_LABELS]
    assert [arms[label]["steps"] for label in SWEEP_LABELS] == [256, 384]


def test_swept_step_count_is_reported_as_integer(arm):
    assert arm["sweep"] == {"steps": 384}


def test_each_seed_has_one_run(runs):
    assert [run.config["settings"]["seed"] for run in runs] == [0, 5]


def test_label_cannot_escape_output_directory(directory, runs):
    assert runs[0].path.resolve().parent.parent == directory / "out"


def test_scores_match_eval_on_test_family(arm, runs):
    results = [feeler.eval(run, family="puck", split="test", episodes=16, score=False) for run in runs]
    assert arm["splits"]["test"]["by_seed"] == [result["splits"]["test"]["mean"] for result in results]


def test_interval_is_student_interval_over_seeds(arm):
    means = arm["splits"]["test"]["by_seed"]
    expected = stats.t.interval(0.95, 1, np.mean(means), stats.sem(means))
    assert arm["splits"]["test"]["interval"] == pytest.approx(expected)


def test_runs_table_has_mean_of_each_seed(directory, arm):
    rows = csv.DictReader((directory / "out/runs.csv").read_text("utf-8-sig").splitlines())
    means = [float(row["mean"]) for row in rows if row["arm"] == SWEEP_LABELS[1]]
    assert means == arm["splits"]["test"]["by_seed"]


def test_report_is_written_for_output_directory(directory, write_report):
    write_report.reset_mock()
    run_study(directory)
    assert write_report.call_args.args[0] == directory / "out"


def test_cli_table_shows_every_label(cli, directory):
    status, table, _ = cli("compare", directory / "study.toml", "--out", directory / "out")
    assert status == 0
    assert all(label in table for label in ["oracle", *SWEEP_LABELS])


def test_repeated_study_resumes_only_unfinished_run(directory, arm, runs, capsys):
    (runs[1].path / "agent.json").unlink()
    results = feeler.compare(directory / "study.toml", out=directory / "out")
    assert capsys.readouterr().err.count(", seed ") == 1
    assert results["arms"][SWEEP_LABELS[1]]["splits"] == arm["splits"]


def test_rescoring_finished_run_does_not_resume_it(directory, runs):
    (runs[0].path / "evaluation.json").unlink()
    with mock.patch("feeler.studies.executors.local.resume") as resume:
        run_study(directory)
    resume.assert_not_called()


def test_changed_setting_is_rejected(directory):
    write_study(directory, STUDY.replace("hidden = [8]", "hidden = [4]"))
    with pytest.raises(feeler.InputError, match=r"learner\.hidden = \[8\], but .* \[4\]\. Relabel the arm"):
        plan_study(directory)


def test_changed_setting_of_other_method_is_accepted(directory):
    timestamps = read_log_timestamps(directory)
    write_study(directory, STUDY.replace("lstm.size = 8", "lstm.size = 4"))
    run_study(directory)
    assert read_log_timestamps(directory) == timestamps


def test_user_evaluation_file_is_not_replaced(directory, runs):
    path = runs[0].path / "evaluation.json"
    path.write_text('{"notes": []}')
    with pytest.raises(feeler.InputError, match=r"evaluation\.json is not Feeler's"):
        run_study(directory)
    assert path.read_text() == '{"notes": []}'


def test_format_2_study_is_accepted():
    directory = Path(__file__).parent / "saved/format-2/study"
    plan = StudyPlan(read_study(directory / "study.toml"), directory, directory)
    assert [planned.run.finished for planned in plan.planned_runs] == [True, True]


def test_format_2_study_rejects_changed_setting():
    directory = Path(__file__).parent / "saved/format-2/study"
    study = read_study(directory / "study.toml")
    changed = study.model_copy(update={"settings": study.settings | {"learner.discount": 0.5}})
    with pytest.raises(feeler.InputError, match=r"learner\.discount"):
        StudyPlan(changed, directory, directory)


def test_methods_option_creates_one_arm_per_method(cli, monkeypatch):
    monkeypatch.setitem(EPISODE_COUNT_BY_STEP_COST, "low", 16)
    Path("narrow.toml").write_text(NARROW_FAMILY)
    options = ["--methods", "blind,oracle", "--seeds", 1, "--steps", 256, "--out", "out", "--json"]
    status, stdout, _ = cli("compare", "narrow.toml", *options)
    assert status == 0
    assert [arm["method"] for arm in json.loads(stdout)["arms"].values()] == ["blind", "oracle"]


def test_options_override_values_of_arms(tmp_path):
    study, _ = resolve_study(str(write_study(tmp_path)), None, {"seeds": 2, "steps": "1k", "threshold": None})
    assert {(arm.steps, *arm.seeds) for arm in study.arms.values()} == {(1000, 0, 1)}


@pytest.fixture(scope="module")
def failed_directory(tmp_path_factory):
    """A study in which seed 0 of the source arm raised an exception during training."""
    directory = tmp_path_factory.mktemp("failed")
    write_study(directory, DEPENDENT_STUDY)
    run_iteration = PolicyPhase.run_iteration

    def fail_in_first_run(phase, state, spent_steps, rng):
        if spent_steps > 1000 and not (directory / "out/osi/seed-1").exists():
            raise ZeroDivisionError("injected")
        return run_iteration(phase, state, spent_steps, rng)

    with mock.patch.object(PolicyPhase, "run_iteration", fail_in_first_run), pytest.raises(feeler.StudyError):
        run_study(directory)
    return directory


@pytest.fixture(scope="module")
def retried_directory(failed_directory, tmp_path_factory):
    directory = shutil.copytree(failed_directory, tmp_path_factory.mktemp("retried"), dirs_exist_ok=True)
    run_study(directory)
    return directory


def test_failed_run_is_listed_with_its_error(failed_directory):
    failure = read_results(failed_directory)["failed"][0]
    assert (failure["arm"], failure["seed"], failure["error"]) == ("osi", 0, "ZeroDivisionError: injected")


def test_run_fails_if_its_source_failed(failed_directory):
    failure = read_results(failed_directory)["failed"][1]
    assert (failure["arm"], failure["seed"]) == ("dependent", 0)
    assert failure["error"].startswith("Its source run")


def test_failure_keeps_results_of_other_seeds(failed_directory):
    assert [arm["seeds"] for arm in read_results(failed_directory)["arms"].values()] == [[1], [1]]


def test_report_shows_failure(failed_directory, tmp_path):
    feeler.report(failed_directory / "out", out=tmp_path / "report.html")
    assert "injected" in (tmp_path / "report.html").read_text("utf-8")


def test_cli_prints_partial_results_after_failure(cli, failed_directory, monkeypatch):
    shutil.copytree(failed_directory, "copy")
    monkeypatch.setattr(PolicyPhase, "run_iteration", mock.Mock(side_effect=ZeroDivisionError("injected")))
    status, table, stderr = cli("compare", "copy/study.toml", "--out", "copy/out")
    assert status == 1
    assert "steps to threshold" in table
    assert "osi, seed 0: ZeroDivisionError: injected" in stderr


def test_retry_completes_failed_runs(retried_directory):
    assert [arm["seeds"] for arm in read_results(retried_directory)["arms"].values()] == [[0, 1], [0, 1]]


def test_curve_excludes_teacher_checkpoints(retried_directory):
    first_steps, _ = read_results(retried_directory)["arms"]["osi"]["curves"][0][0]
    assert first_steps > feeler.Run.open(retried_directory / "out/osi/seed-0@policy").steps


def test_curve_matches_eval_of_checkpoint(retried_directory):
    steps, mean_return = read_results(retried_directory)["arms"]["osi"]["curves"][0][0]
    checkpoint = retried_directory / f"out/osi/seed-0@{steps}"
    result = feeler.eval(checkpoint, family="puck", split="test", episodes=16, score=False)
    assert mean_return == result["splits"]["test"]["mean"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('method = "blind"', 'method = "blnd"', "Did you mean 'blind'"),
        ('method = "blind"', 'metod = "blind"', "Did you mean 'arms.../Blind [bold].method'"),
        ("[arms.oracle]", "[arms.orakle]", "Did you mean 'oracle'"),
        ('"steps" = [256, "384"]', '"learner.epochs" = [1, 0]', "learner.epochs = 0"),
        ('[256, "384"]', "[256, 256]", "share the directory"),
        ('[256, "384"]', "256", "List the values"),
        ("[0, 5]", "[5, 5]", "lists 5 more than once"),
        ('method = "blind"', 'method = "epi"\nafter = "oracle"', "no run with seed 5"),
        ('["test"]', '["haevy"]', "Did you mean 'heavy'"),
        ('test_family = "puck"', 'test_family = "pendulum"', "not those of pendulum"),
        ('test_family = "puck"', 'files = ["data/*.csv"]', "matches no file"),
        ("seeds = [0]", "settings.lstm.size = 4", "arm 'oracle': lstm.size has no effect"),
        ('"steps" = [256, "384"]', '"lstm.size" = [4, 8]', "lstm.size has no effect"),
    ],
)
def test_invalid_study_is_rejected_before_training(cli, tmp_path, old, new, message):
    status, _, stderr = cli("compare", write_study(tmp_path, STUDY.replace(old, new)), "--out", "out")
    assert status == 2
    assert message in stderr
    assert "study.toml" in stderr
    assert not Path("out").exists()


def test_oracle_rejects_test_family_with_other_parameter_order(tmp_path):
    write_study(tmp_path, STUDY.replace('test_family = "puck"', 'test_family = "reordered.toml"'))
    (tmp_path / "reordered.toml").write_text('jax = "puck"\nparameters.friction = { range = [0.2, 0.4] }')
    with pytest.raises(feeler.InputError, match="arm 'oracle': test_family: Parameter mismatch"):
        plan_study(tmp_path)
