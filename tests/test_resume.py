"""A run that is killed, interrupted or extended resumes as if it had not stopped."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax_test_envs
import pytest

import feeler
from feeler.runs.writer import RunWriter, open_run_writer

EXAMPLES = Path(__file__).parents[1] / "examples"
SAVED_RUNS = Path(__file__).parent / "saved/format-2"
QUIET = {"progress": False, "report": False}
BASE_SETTINGS = {"learner.hidden": 16, "learner.rollout_steps": 16, "checkpoint_seconds": 0}
BLIND_OPTIONS = {"method": "blind", "steps": 4096, "settings": BASE_SETTINGS, **QUIET}
# A test suite that runs in the background passes an ignored SIGINT on to its subprocesses.
CLI_WITH_SIGINT = "import signal, feeler.cli; signal.signal(2, signal.default_int_handler); feeler.cli.main()"


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True, scope="module")
def disable_fsync():
    with mock.patch.object(os, "fsync"):
        yield


@contextlib.contextmanager
def kill_at_write(write_number):
    """Truncate the `write_number`-th file write and raise. Deletions then do nothing, as after SIGKILL."""
    write_bytes = Path.write_bytes
    counter = itertools.count(1)

    def write_or_kill(path, content):
        if next(counter) < write_number:
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        raise SimulatedKill

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_or_kill)
        yield


def run_with_kills(start_run, directory, write_interval):
    """Kill a run at every `write_interval`-th file write and resume it. Return the phases in which it was killed."""
    killed_phases = set()
    attempt = partial(start_run, out=directory)
    while True:
        with contextlib.suppress(SimulatedKill), kill_at_write(write_interval):
            attempt()
            return killed_phases
        killed_phases.add(feeler.Run(directory).metrics()[-1]["phase"])
        attempt = partial(feeler.resume, directory, **QUIET)


def assert_same_run(actual, expected):
    def read_metrics(run):
        return [row | {"seconds": 0} for row in run.metrics()]

    assert (actual.path / "agent.safetensors").read_bytes() == (expected.path / "agent.safetensors").read_bytes()
    assert read_metrics(actual) == read_metrics(expected)
    assert actual.tasks() == expected.tasks()
    assert actual.checkpoints == expected.checkpoints


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """An uninterrupted run with `BLIND_OPTIONS`. Tests must not change it."""
    return feeler.train("puck", out=tmp_path_factory.mktemp("resume") / "reference", **BLIND_OPTIONS)


@pytest.fixture
def run(reference_run, tmp_path):
    return feeler.Run(shutil.copytree(reference_run.path, tmp_path / "run"))


DELAYED_HOPPER = {
    "base": "hopper",
    "parameters": {"body.*.mass": {"scale": [0.5, 2]}, "action.delay": {"range": [0, 2]}},
}
EPI_SETTINGS = {
    "pretrain.steps": 200,
    "probe.steps": 1500,
    "probe.length": 2,
    "predictor.hidden": 16,
    "predictor.updates": 32,
    "policy.task_budget": 2,
}
POSEC_SETTINGS = {
    "policy.selector": "doraemon",
    "probe.length": 2,
    "base.policies": 4,
    "search.evaluations": 40,
    "search.generation": 4,
    "learner.rollout_steps": 64,
}
RMA_SETTINGS = {"policy.selector": f"{EXAMPLES}/own_parts/parts.py:Hardest", "policy.steps": 1024, "student.hidden": 8}


@pytest.mark.parametrize(
    ("method", "family", "steps", "settings", "phase_count"),
    [
        ("adapt", "puck", 4096, {"policy.selector": "gp-progress", "probe.length": 2, "belief.hidden": 8}, 1),
        ("lstm", "cartpole", 2048, {"policy.selector": "alp-gmm", "learner.algorithm": "trpo", "lstm.size": 8}, 1),
        ("epi", "puck", 3000, EPI_SETTINGS, 3),
        ("posec", "puck", 20_000, POSEC_SETTINGS, 4),
        ("rma", "puck", 2048, RMA_SETTINGS, 2),
        ("history", DELAYED_HOPPER, 2048, {"policy.selector": "adr"}, 1),
    ],
    ids=["adapt", "lstm", "epi", "posec", "rma", "history"],
)
@pytest.mark.slow("lstm", "history", "rma", "posec")
def test_run_killed_in_each_phase_matches_uninterrupted_run(method, family, steps, settings, phase_count, tmp_path):
    train = partial(feeler.train, family, method=method, steps=steps, settings=BASE_SETTINGS | settings, **QUIET)
    expected = train(out=tmp_path / "expected")
    assert len(run_with_kills(train, tmp_path / "killed", write_interval=31)) >= phase_count
    assert_same_run(feeler.Run.open(tmp_path / "killed"), expected)


def refine_source(source, out):
    return feeler.refine(source, task={"length": 7}, steps=1024, out=out, **QUIET)


def train_from_source(source, out):
    return feeler.train("pendulum", from_run=source, steps=7000, out=out, **QUIET)


@pytest.mark.parametrize("start_run", [refine_source, train_from_source])
def test_derived_run_resumes_after_source_is_deleted(start_run, pendulum_run, tmp_path):
    source = shutil.copytree(pendulum_run.path, tmp_path / "source")
    expected = start_run(source, tmp_path / "expected")

    def start_then_delete_source(out):
        try:
            start_run(source, out)
        finally:
            shutil.rmtree(source)

    assert run_with_kills(start_then_delete_source, tmp_path / "killed", write_interval=14)
    assert_same_run(feeler.Run.open(tmp_path / "killed"), expected)


def test_gymnasium_run_resumes_with_new_episodes(tmp_path):
    family = {"gymnasium": "CartPole-v1", "parameters": {"force_mag": {"range": [5, 15]}}}
    train = partial(feeler.train, family, **BLIND_OPTIONS | {"steps": 1024})
    expected = train(out=tmp_path / "expected")
    assert run_with_kills(train, tmp_path / "killed", write_interval=51)
    resumed = feeler.Run.open(tmp_path / "killed")
    assert resumed.ledger == expected.ledger
    assert resumed.checkpoints == expected.checkpoints
    before_kill = [feeler.Run(run.path, run.checkpoints[9]).controller() for run in (resumed, expected)]
    assert jax_test_envs.are_trees_equal(*before_kill)
    assert not jax_test_envs.are_trees_equal(resumed.controller(), expected.controller())


def wait_for_iterations(process, directory, iteration_count):
    while len(feeler.Run(directory).metrics()) < iteration_count and process.poll() is None:
        time.sleep(0.05)


def test_sigterm_saves_checkpoint_of_locked_run(run):
    """One subprocess shows the lock, the exit status and the message. SIGINT is tested within this process."""
    directory = run.path.rename(run.path.with_name("my run"))
    replacement = feeler.Run(directory / ".replacement")
    command = [sys.executable, "-c", CLI_WITH_SIGINT, "resume", directory, "--steps", "1e9"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_iterations(process, replacement.path, iteration_count=35)
            with pytest.raises(feeler.InputError, match="Another process"):
                feeler.resume(directory)
            process.send_signal(signal.SIGTERM)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 1
    assert f"feeler resume '{directory}'" in stderr
    assert replacement.checkpoints[-1] == replacement.metrics()[-1]["step"]


def test_run_lock_rejects_second_writer(run):
    with open_run_writer(run.path), pytest.raises(feeler.InputError, match="Another process"):
        feeler.train("puck", out=run.path, overwrite=True, **BLIND_OPTIONS)


def test_sigint_saves_checkpoint_after_current_iteration(tmp_path):
    log_row = RunWriter.log_to_tensorboard

    def interrupt_third_iteration(writer, row):
        log_row(writer, row)
        if row["iteration"] == 3:  # which gets no regular checkpoint
            signal.raise_signal(signal.SIGINT)

    options = BLIND_OPTIONS | {"settings": BASE_SETTINGS | {"checkpoint_seconds": 3600}}
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            mock.patch.object(RunWriter, "log_to_tensorboard", interrupt_third_iteration),
            pytest.raises(feeler.Interrupted, match="feeler resume"),
        ):
            feeler.train("puck", out=tmp_path / "run", **options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert feeler.Run(tmp_path / "run").checkpoints == [128, 256, 384]


def test_full_disk_keeps_last_checkpoint(reference_run, tmp_path):
    write_bytes = Path.write_bytes

    def fail_fifth_state_write(path, content):
        if path.name.startswith("state") and len(feeler.Run(path.parent).checkpoints) == 5:
            write_bytes(path, content[:9])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    with (
        mock.patch.object(Path, "write_bytes", fail_fifth_state_write),
        pytest.raises(feeler.SimulationError, match=r"No space left.*feeler resume"),
    ):
        feeler.train("puck", out=tmp_path / "run", **BLIND_OPTIONS)
    assert not list((tmp_path / "run").rglob("*partial"))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_same_run(feeler.resume(moved, **QUIET), reference_run)


def test_run_killed_before_config_write_can_be_trained_again(tmp_path):
    with mock.patch.object(RunWriter, "write_config", side_effect=SimulatedKill), pytest.raises(SimulatedKill):
        feeler.train("puck", out=tmp_path / "run", **BLIND_OPTIONS)
    assert feeler.train("puck", out=tmp_path / "run", **BLIND_OPTIONS).finished


def test_resume_leaves_finished_run_unchanged(run, reference_run, cli):
    assert cli("resume", "run")[:2] == (0, "run\n")
    assert run.metrics() == reference_run.metrics()


@pytest.mark.parametrize(("steps", "message"), [(100, "whole run"), (4100, "4,224 or more")])
def test_too_small_extension_is_rejected(steps, message, run, cli):
    status, _, stderr = cli("resume", run, "--steps", steps)
    assert status == 2
    assert message in stderr
    assert run.finished


def test_extension_of_fixed_budget_phase_is_rejected(tmp_path):
    directory = shutil.copytree(SAVED_RUNS / "posec", tmp_path / "run")
    config = json.loads((directory / "config.json").read_text())
    config["settings"]["probe"]["random"] = True
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(feeler.InputError, match="Leave out --steps"):
        feeler.resume(directory, steps="1M", **QUIET)


@pytest.fixture(scope="module")
def extended_run(reference_run):
    directory = shutil.copytree(reference_run.path, reference_run.path.with_name("extended"))
    return feeler.resume(directory, steps=8192, **QUIET)


def test_extension_reaches_new_budget(extended_run):
    assert extended_run.steps == extended_run.config["settings"]["steps"] == 8192


def test_extension_keeps_earlier_metrics(extended_run, reference_run):
    assert extended_run.metrics()[:32] == reference_run.metrics()


def test_extension_keeps_original_agent_as_checkpoint(extended_run, reference_run):
    assert jax_test_envs.are_trees_equal(
        feeler.Run.open(f"{extended_run}@4096").controller(), reference_run.controller()
    )


def test_extension_restarts_learning_rate_decay(extended_run):
    kl = [row["kl"] for row in extended_run.metrics()]
    assert sum(kl[32:36]) > 10 * sum(kl[30:32])
    assert sum(kl[32:36]) > 10 * sum(kl[-2:])


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-9], lambda content: content[:-1] + bytes([content[-1] ^ 1])],
    ids=["truncation", "bit_flip"],
)
def test_damaged_state_is_rejected_without_loss(damage, run):
    state_file = run.path / "state.safetensors"
    state_file.write_bytes(damage(state_file.read_bytes()))
    with pytest.raises(feeler.InputError, match="damaged"):
        feeler.resume(run, steps=9000)
    assert run.steps == 4096


def test_resume_without_state_file_preserves_checkpoints(run):
    for name in ("agent.json", "state.safetensors"):
        (run.path / name).unlink()
    with pytest.raises(feeler.InputError, match=r"has no state\.safetensors"):
        feeler.resume(run)
    assert run.checkpoints[-1] == 4096


def test_resume_records_checksum_of_moved_selector(tmp_path):
    original, moved = (shutil.copy(EXAMPLES / "own_parts/parts.py", tmp_path / name) for name in ("a.py", "b.py"))
    run = feeler.train("puck", selector=f"{original}:Hardest", out=tmp_path / "run", **BLIND_OPTIONS)
    resumed = feeler.resume(run, steps=4224, settings={"policy.selector": f"{moved}:Hardest"}, **QUIET)
    assert list(resumed.config["files"]["code"]) == [str(moved)]


@pytest.fixture(scope="module")
def reacher_run(tmp_path_factory):
    """A run of the reacher example, next to a copy of that example's files."""
    directory = shutil.copytree(EXAMPLES / "reacher", tmp_path_factory.mktemp("resume") / "reacher")
    return feeler.train(directory / "reacher.toml", out=directory / "run", **BLIND_OPTIONS | {"steps": 256})


@contextlib.contextmanager
def edit_file(path):
    original = path.read_bytes()
    path.write_bytes(original + b"\n")
    try:
        yield
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize(("name", "expected_status"), [("reach.py", 2), ("reacher.xml", 2), ("reacher.toml", 0)])
@pytest.mark.parametrize("command", ["eval --episodes 2 --split test", "resume --steps 512 --no-report"])
def test_changed_family_file_is_reported(command, name, expected_status, reacher_run, cli, tmp_path):
    directory = shutil.copytree(reacher_run.path, tmp_path / "run")
    with edit_file(reacher_run.path.with_name(name)):
        status, _, stderr = cli(*command.split(), directory)
    assert f"{name} has changed" in stderr
    assert status == expected_status


@pytest.mark.parametrize("name", ["reach.py", "reacher.xml", "reacher.toml"])
def test_resume_with_family_accepts_changed_file(name, reacher_run, cli, tmp_path):
    directory = shutil.copytree(reacher_run.path, tmp_path / "run")
    family_file = reacher_run.path.with_name("reacher.toml")
    with edit_file(reacher_run.path.with_name(name)):
        status, _, stderr = cli("resume", directory, "--steps", 512, "--family", family_file, "--quiet", "--no-report")
        resumed = feeler.Run.open(directory)
        assert not any(map(resumed.find_changed_files, resumed.config["files"]))
    assert (status, stderr) == (0, "")
