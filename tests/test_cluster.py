"""Studies on Ray. The cluster listens only on loopback, and makes no outbound connection."""

import json
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax_test_envs
import pytest
import ray
from ray.cluster_utils import Cluster

import feeler
from feeler.runs.run import REPLACEMENT_DIRECTORY
from feeler.studies.executors.ray import restrict_ray_to_loopback
from feeler.studies.executors.remote_job import unpack_remote_result

SIMULATOR = """
import pathlib, time, gymnasium, numpy as np
from dynamics import integrate

DIRECTORY = pathlib.Path(__file__).parent


class Plant(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.gain = 1.0
        self.goal = float((DIRECTORY / "goal.txt").read_text())
        marker = pathlib.Path(MARKER_DIRECTORY, get_node_id())
        if marker.exists():  # The test kills this node when the marker has content.
            marker.write_text(str(DIRECTORY))
            time.sleep(60)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        self.x = integrate(self.x, self.gain * action)
        return self.x, -float(abs(self.x[0] - self.goal)), False, False, {}


def get_node_id():
    import ray
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else "none"
"""
STUDY = """
family = "plant.toml"
steps = 512
seeds = 2
episodes = 4
files = ["*.txt"]
settings.learner = { hidden = [4], envs = 4, rollout_steps = 16, epochs = 1 }
[arms.blind]
"""
KILL_TIMEOUT_SECONDS = 120


class ClusterStudy(NamedTuple):
    path: Path
    results: dict
    killed_node_directory: str
    """The directory from which the killed node imported the simulator."""


@pytest.fixture(scope="module", autouse=True)
def skip_study_report():
    with mock.patch("feeler.studies.compare.write_report_after_training"):
        yield


def write_study(directory, marker_directory):
    files = {
        "plant.py": f"MARKER_DIRECTORY = {str(marker_directory)!r}\n{SIMULATOR}",
        "dynamics.py": "integrate = lambda x, u: x + 0.1 * u",
        "goal.txt": "0.5",
        "plant.toml": 'gymnasium = "plant.py:Plant"\nhorizon = 8\nparameters.gain = { range = [0.5, 2] }',
        "study.toml": STUDY,
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory / "study.toml"


def kill_node_when_busy(node, marker):
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while not marker.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    node.kill_all_processes(check_alive=False, allow_graceful=False)


def run_study_with_node_loss(path, marker_directory):
    """Run a study on two nodes, and kill the second during its first run."""
    with restrict_ray_to_loopback():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            assert cluster.address.startswith("127.0.0.1:")
            node = cluster.add_node(num_cpus=1)
            marker = marker_directory / node.node_id
            marker.touch()
            thread = threading.Thread(target=kill_node_when_busy, args=(node, marker), daemon=True)
            thread.start()
            results = feeler.compare(path, out=path.with_name("ray"), ray=cluster.address, progress=False)
            thread.join()
        finally:
            ray.shutdown()
            cluster.shutdown()
    return ClusterStudy(path, results, marker.read_text())


def test_study_with_lost_node_matches_local_study(tmp_path_factory, subtests):
    """It has subtests, because a shared fixture would start one cluster in each xdist worker."""
    marker_directory = tmp_path_factory.mktemp("markers")
    directory = tmp_path_factory.mktemp("study")
    study = run_study_with_node_loss(write_study(directory, marker_directory), marker_directory)
    local_arm = feeler.compare(study.path, out=directory / "local", progress=False)["arms"]["blind"]
    remote_arm = study.results["arms"]["blind"]

    with subtests.test("killed node used a copy of the user's files"):
        assert study.killed_node_directory.endswith(f"/files{directory}")
        shutil.rmtree(study.killed_node_directory.removesuffix(f"/files{directory}"), ignore_errors=True)
    with subtests.test("scores match"):
        assert remote_arm["splits"] == local_arm["splits"]
    with subtests.test("runs match"):
        for local_path, remote_path in zip(local_arm["runs"], remote_arm["runs"], strict=True):
            local_run = feeler.Run.open(local_path)
            remote_run = feeler.Run.open(remote_path)
            assert jax_test_envs.are_trees_equal(remote_run.controller(), local_run.controller())
            assert remote_run.checkpoints == local_run.checkpoints
            assert remote_run.config == local_run.config
    with subtests.test("results are saved"):
        assert json.loads((directory / "ray/results.json").read_text()) == study.results
    with subtests.test("complete study does not connect"), mock.patch.object(ray, "init") as init:
        assert feeler.compare(study.path, out=directory / "ray", ray="local", progress=False) == study.results
        init.assert_not_called()


@pytest.fixture
def replacement_config(tmp_path):
    """The config of an unfinished replacement of the run in `tmp_path`."""
    path = tmp_path / REPLACEMENT_DIRECTORY / "config.json"
    path.parent.mkdir()
    path.write_text("local")
    return path


def test_replacement_that_node_committed_is_deleted(tmp_path, replacement_config):
    unpack_remote_result(feeler.Run(tmp_path), {"agent.json": b"{}"})
    assert not replacement_config.parent.exists()


def test_unfinished_replacement_keeps_local_config(tmp_path, replacement_config):
    unpack_remote_result(feeler.Run(tmp_path), {f"{REPLACEMENT_DIRECTORY}/config.json": b"remote"})
    assert replacement_config.read_text() == "local"
