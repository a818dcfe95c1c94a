"""Worker processes that step Gymnasium environments."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium_test_envs as envs
import numpy as np
import pytest

import feeler
from feeler.families.loader import load_family


@pytest.fixture(autouse=True)
def allow_two_processes(monkeypatch):
    monkeypatch.setenv("FEELER_THREADS", "2")


def step_slow_envs(strengths, env_type=envs.Slow):
    """Return the process id and a random number from each environment."""
    family = load_family(envs.create_family_config(env_type, "strength"))
    return envs.step_batch(family, tasks=np.array(strengths)[:, None]).observation


@pytest.fixture(scope="module")
def parallel_observations():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FEELER_THREADS", "2")
        return step_slow_envs([1] * 4)


def test_slow_environment_uses_worker(parallel_observations):
    assert len(set(parallel_observations[:, 0])) == 2


def test_worker_exits_when_batch_closes(parallel_observations):
    with pytest.raises(ProcessLookupError):
        os.kill(int(parallel_observations[-1, 0]), 0)


def test_single_process_gives_same_results(parallel_observations, monkeypatch):
    monkeypatch.setenv("FEELER_THREADS", "1")
    process_ids, samples = step_slow_envs([1] * 4).T
    assert set(process_ids) == {os.getpid()}
    np.testing.assert_array_equal(samples, parallel_observations[:, 1])


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (envs.divide_by_zero, r"ZeroDivisionError: .*gymnasium_test_envs.py, line"),
        (lambda: sys.exit(0), r"called sys.exit\(0\)"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
    ids=["exception", "sys.exit", "crash"],
)
def test_failure_in_worker_raises_simulation_error(fail, message):
    parent_pid = os.getpid()

    class FailingInWorker(envs.Slow):
        def step(self, action):
            return super().step(action) if os.getpid() == parent_pid else fail()

    with pytest.raises(feeler.SimulationError, match=message):
        step_slow_envs([1, 1], FailingInWorker)


def test_unpicklable_class_runs_in_one_process():
    class Unpicklable(envs.Slow):
        handle = ctypes.pointer(ctypes.c_int())

    assert step_slow_envs([1, 1], Unpicklable)[:, 0].tolist() == [os.getpid()] * 2


UNGUARDED_SCRIPT = """
import os, sys, time
import gymnasium, gymnasium_test_envs, mujoco, numpy as np
from feeler.families.loader import load_family

print("main script")

class Local(gymnasium_test_envs.Echo):
    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string("<mujoco/>")
        self.data = mujoco.MjData(self.model)

    def step(self, action):
        time.sleep(0.001)
        return np.array([os.getpid(), "jax" in sys.modules]), 0, False, False, {}

gymnasium.register("Local-v0", Local, max_episode_steps=5)
family = load_family({"gymnasium": "Local-v0", "parameters": {"gravity": {"scale": [1, 2]}}})
with family.open_vector_env(family.parameter_space, 2) as vector_env:
    state = vector_env.start(np.ones((2, 1)), np.zeros(2, np.uint32))
    for _ in range(2):
        state, result = vector_env.step(state, np.zeros((2, 2)))
print(result.observation[1, 0] != os.getpid(), result.observation[1, 1])
"""


def test_worker_imports_neither_main_script_nor_jax():
    command = [sys.executable, "-c", UNGUARDED_SCRIPT]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.stdout == "main script\nTrue 0.0\n", result.stderr
    assert "main script" not in result.stderr


HANGING_SCRIPT = """
import os, time
import gymnasium_test_envs, numpy as np
from feeler.core.spaces import DiscreteActionSpace, ObservationSpace
from feeler.simulators.gymnasium.configurer import EnvSetup
from feeler.simulators.gymnasium.env_factory import EnvFactory
from feeler.simulators.gymnasium.worker import WorkerShard

class Hanging(gymnasium_test_envs.Echo):
    def reset(self, **_):
        print(os.getpid(), flush=True)
        time.sleep(60)

setup = EnvSetup(EnvFactory(Hanging, {}), (), None, {})
worker = WorkerShard(setup, ObservationSpace.create_vector(2), DiscreteActionSpace(count=2), 1)
worker.receive_result()
worker.send_call("reset", np.arange(1), np.zeros((1, 0)), np.arange(1))
worker.receive_result()
"""


@pytest.mark.parametrize("target", ["parent", "worker"])
def test_hung_worker_exits_after_sigterm(target):
    command = [sys.executable, "-c", HANGING_SCRIPT]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE) as parent:
        worker_pid = int(parent.stderr.readline())
        os.kill(parent.pid if target == "parent" else worker_pid, signal.SIGTERM)
        start_time = time.monotonic()
        parent.stderr.read()  # returns when both processes have exited
    assert time.monotonic() - start_time < 30
