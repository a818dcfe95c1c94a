"""Runs that a release saved must open whole, and act and resume as they did with that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from saved.make import record_actions

import feeler
from feeler.serialization.documents import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"
COMPARABLE_ROW_COUNTS = {"format-2/unfinished-al-epi": 3}
"""That run's next iteration has an outlier, which its release included in the normalizers."""


def list_runs(file_name):
    return sorted(str(path.parent.relative_to(SAVED)) for path in SAVED.glob(f"format-*/*/{file_name}"))


def read_json(path):
    return json.loads(path.read_text())


def open_latest_agent(path):
    run = feeler.Run.open(path)
    return run if run.finished else feeler.Run(path, run.checkpoints[-1])


@pytest.mark.parametrize("number", range(1, FORMAT_VERSION + 1))
def test_every_format_has_saved_runs(number):
    assert list(SAVED.glob(f"format-{number}/*/agent.json"))


@pytest.mark.parametrize("name", list_runs("actions.json"))
def test_saved_agent_acts_as_recorded(name):
    actions = record_actions(open_latest_agent(SAVED / name))
    np.testing.assert_allclose(actions, read_json(SAVED / name / "actions.json"), atol=1e-5)


@pytest.mark.parametrize("name", list_runs("config.json"))
def test_saved_run_opens_whole(name):
    run = feeler.Run.open(SAVED / name)
    family = run.family()
    assert run.metrics()[-1]["step"] >= open_latest_agent(run.path).steps
    assert run.config["format"] == FORMAT_VERSION
    for step in run.checkpoints:
        assert feeler.Run(run.path, step).controller().spec.actions == family.spaces.actions


@pytest.mark.parametrize("name", list_runs("resumed.json"))
def test_unfinished_run_resumes_as_with_its_release(name, tmp_path):
    """The metrics of the next iterations depend on every stored field, so they differ if two are swapped."""
    expected = read_json(SAVED / name / "resumed.json")
    path = shutil.copytree(SAVED / name, tmp_path / "run")
    checkpoint_steps = open_latest_agent(path).steps
    run = feeler.resume(path, progress=False)
    assert run.steps == expected["steps"]
    rows = [row for row in run.metrics() if row["step"] > checkpoint_steps]
    expected_rows = expected["metrics"][: COMPARABLE_ROW_COUNTS.get(name)]
    for row, expected_row in zip(rows[: len(expected_rows)], expected_rows, strict=True):
        assert row["phase"] == expected_row.pop("phase")
        assert {key: row[key] for key in expected_row} == pytest.approx(expected_row, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("name", ["format-2/refined", "format-2/hopper", "format-2/posec", "format-3/hopper"])
def test_finished_run_extends(name, tmp_path):
    before = feeler.Run.open(SAVED / name)
    budget = 2 * before.config["settings"]["steps"]
    after = feeler.resume(shutil.copytree(before.path, tmp_path / "run"), steps=budget, progress=False)
    assert after.steps > before.steps
    assert after.metrics()[: len(before.metrics())] == before.metrics()


@pytest.mark.parametrize("name", ["format-1/posec", "format-2/hopper"])
def test_saved_run_reports(name, tmp_path):
    page = feeler.report(shutil.copytree(SAVED / name, tmp_path / "run"), episodes=4)
    assert "<img" in page.read_text()


def test_saved_study_is_not_retrained(tmp_path):
    path = shutil.copytree(SAVED / "format-2/study", tmp_path / "study")
    results = feeler.compare(path / "study.toml", out=path, progress=False)
    assert results["arms"].keys() == {"adapt", "blind"}
    for weights in SAVED.glob("format-2/study/*/seed-0/agent.safetensors"):
        assert (path / weights.relative_to(SAVED / "format-2/study")).read_bytes() == weights.read_bytes()


def test_format_1_run_cannot_be_extended(tmp_path):
    path = shutil.copytree(SAVED / "format-1/lstm", tmp_path / "run")
    with pytest.raises(feeler.InputError, match="feeler refine"):
        feeler.resume(path, steps="1M")
    assert feeler.resume(path).finished
