"""Overwriting or extending a run never loses its agent, and a damaged run names the damaged file."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import feeler
from feeler.runs.run import Run
from feeler.runs.writer import RunWriter, open_run_writer
from feeler.serialization.agent import read_spec
from feeler.serialization.training_state import SavedTrainingState
from feeler.training.policy_phase import PolicyPhase

SAVED_RUNS = Path(__file__).parent / "saved/format-2"
NEW_LEDGER = {"policy": {"task": 32}}


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(SAVED_RUNS / "oracle", tmp_path / "run")


@pytest.fixture(scope="module")
def new_run():
    return Run(SAVED_RUNS / "history")


@pytest.fixture(scope="module")
def new_controller(new_run):
    return new_run.controller()


@pytest.fixture(autouse=True)
def disable_fsync():
    with mock.patch.object(os, "fsync"):
        yield


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def overwrite_run(directory, config, controller, finish=True):
    with open_run_writer(directory) as writer:
        writer.create_run(config, overwrite=True, start=None)
        writer.write_checkpoint(controller, {"phase": "policy", "ledger": NEW_LEDGER}, state=None)
        if finish:
            writer.finish_run(controller, NEW_LEDGER)


@contextlib.contextmanager
def kill_at_file_operation(index):
    """Fail every rename or deletion from the `index`-th on, so that no cleanup runs, as after SIGKILL."""
    counter = itertools.count()

    def wrap_operation(operation):
        def run_operation(path, *args, **kwargs):
            if path.name != ".lock" and path.exists() and next(counter) >= index:
                raise SimulatedKill
            return operation(path, *args, **kwargs)

        return run_operation

    with mock.patch.multiple(Path, replace=wrap_operation(Path.replace), unlink=wrap_operation(Path.unlink)):
        yield


def test_overwrite_leaves_consistent_agent_at_every_kill_point(tmp_path, new_run, new_controller):
    observed_runs = []
    for index in itertools.count():
        directory = shutil.copytree(SAVED_RUNS / "oracle", tmp_path / str(index))
        is_complete = False
        with contextlib.suppress(SimulatedKill), kill_at_file_operation(index):
            overwrite_run(directory, new_run.config, new_controller)
            is_complete = True
        run = Run.open(directory)
        observed_runs.append((run.config["method"], run.controller().spec.kind))
        if is_complete:
            break
    assert [key for key, _ in itertools.groupby(observed_runs)] == [
        ("oracle", Run(SAVED_RUNS / "oracle").spec.kind),
        ("history", new_run.spec.kind),
    ]


def test_unfinished_overwrite_modifies_no_existing_file(run_directory, new_run, new_controller):
    expected_files = read_files(run_directory)
    overwrite_run(run_directory, new_run.config, new_controller, finish=False)
    assert read_files(run_directory).items() >= expected_files.items()


def test_resume_completes_interrupted_commit(run_directory, new_run, new_controller):
    with (
        mock.patch("feeler.runs.files.copy_training_progress", side_effect=SimulatedKill),
        pytest.raises(SimulatedKill),
    ):
        overwrite_run(run_directory, new_run.config, new_controller)
    feeler.resume(run_directory)
    assert read_spec(run_directory) == new_run.spec


@pytest.mark.parametrize(
    "name", ["evaluation.json", "checkpoints/32/agent.onnx", "checkpoints/7/notes.txt", "config.json.partial"]
)
def test_overwrite_keeps_user_file(name, run_directory, new_run, new_controller):
    user_file = run_directory / name
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text('{"splits": {}}')
    overwrite_run(run_directory, new_run.config, new_controller)
    assert user_file.read_text() == '{"splits": {}}'


@pytest.fixture
def skip_simulator():
    """Restore the saved state without building a simulator, so that nothing is compiled."""
    with (
        mock.patch.multiple(
            PolicyPhase, init_state=mock.DEFAULT, to_checkpoint=mock.DEFAULT, from_checkpoint=mock.DEFAULT
        ),
        mock.patch.object(SavedTrainingState, "restore"),
    ):
        yield


@pytest.mark.usefixtures("skip_simulator")
@pytest.mark.parametrize("name", ["oracle", "unfinished-blind-grid"])
def test_failed_resume_keeps_config(name, tmp_path):
    directory = shutil.copytree(SAVED_RUNS / name, tmp_path / "run")
    with (
        mock.patch.object(PolicyPhase, "run_iteration", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        feeler.resume(directory, steps="1M", progress=False, report=False)
    assert Run(directory).config == Run(SAVED_RUNS / name).config


@pytest.mark.usefixtures("skip_simulator")
def test_failed_extension_leaves_files_unchanged(run_directory):
    expected_files = read_files(run_directory)
    with (
        mock.patch.object(PolicyPhase, "run_iteration", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        feeler.resume(run_directory, steps="1M", progress=False, report=False)
    assert read_files(run_directory) == expected_files


def test_killed_extension_of_student_phase_resumes_to_new_budget(tmp_path):
    directory = shutil.copytree(SAVED_RUNS / "rma", tmp_path / "run")
    config = Run(directory).config
    # The saved phase has the environment count that its budget allows. The extended budget allows one more.
    learner = config["settings"]["learner"]
    saved_count = SavedTrainingState(directory / "state.safetensors").progress["cost"] // learner["rollout_steps"]
    learner["envs"] = saved_count + 1
    (directory / "config.json").write_text(json.dumps(config))
    extra_steps = 32 * learner["rollout_steps"] * learner["envs"]
    expected_steps = Run(directory).steps + extra_steps
    with mock.patch.object(RunWriter, "finish_run", side_effect=SimulatedKill), pytest.raises(SimulatedKill):
        feeler.resume(directory, steps=expected_steps, progress=False, report=False)
    assert feeler.resume(directory, progress=False, report=False).steps == expected_steps


def test_saved_run_keeps_action_bounds_widened_by_split(tmp_path):
    directory = shutil.copytree(SAVED_RUNS / "al-epi", tmp_path / "run")
    config = Run(directory).config
    # The stored agent has the default max_torque of 2, which only the split reaches here.
    family_config = config["family"]["declaration"]
    family_config["parameters"]["max_torque"] = {"range": [0.5, 1.0]}
    family_config["splits"] = {"strong": {"max_torque": {"range": [1.5, 2.0]}}}
    (directory / "config.json").write_text(json.dumps(config))
    assert Run(directory).family().spaces.actions.high == (2.0,)


def test_rewind_drops_partial_row_of_truncated_log(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"ste')
    with open_run_writer(tmp_path) as writer:
        writer.rewind(3, {"metrics.jsonl": 36})
        writer.append_rows("metrics.jsonl", [{"step": 4}])
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 4}\n'


@pytest.mark.parametrize("log_name", ["metrics", "tasks"])
@pytest.mark.parametrize("line", [b'{"step": 3\n', b"\xff\x00\n", b"{}\n", b"7\n"])
def test_damaged_log_row_names_file(log_name, line, tmp_path):
    (tmp_path / f"{log_name}.jsonl").write_bytes(line)
    with pytest.raises(feeler.InputError, match=rf"{log_name}\.jsonl is damaged at line 1"):
        getattr(Run(tmp_path), log_name)()


@pytest.mark.parametrize(
    "key", ["method", "family", "family.declaration", "task", "files", "settings", "settings.policy.steps"]
)
def test_missing_config_key_names_file(key, run_directory):
    config = table = Run(run_directory).config
    *parents, name = key.split(".")
    for parent in parents:
        table = table[parent]
    del table[name]
    (run_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(feeler.InputError, match=rf"config\.json is damaged: the key '{key}"):
        feeler.resume(run_directory, steps="1M")
