"""A batch of Gymnasium environments, partitioned between this process and workers."""

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from feeler.simulators.base import BatchedSimulation, SimulatorSpaces, StepResult
from feeler.simulators.gymnasium.configurer import EnvSetup
from feeler.simulators.gymnasium.worker import LocalShard, WorkerShard
from feeler.simulators.rng import BatchRNG

if TYPE_CHECKING:
    from PIL.Image import Image


class GymnasiumSimulation(BatchedSimulation):
    """Each episode is seeded, so the results do not depend on the number of processes.

    Args:
        setup: How to build and configure the environments.
        spaces: The agent's spaces.
        env_count: The batch size.
        process_count: The number of shards. The first runs in this process.
    """

    is_jittable = False

    def __init__(self, setup: EnvSetup, spaces: SimulatorSpaces, env_count: int, process_count: int) -> None:
        self._observation_shape = env_count, spaces.all_observations.size
        self._shards: list[LocalShard | WorkerShard] = []
        self._shard_rows = np.array_split(np.arange(env_count), process_count)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                self._start_workers(setup, spaces)
            except Exception:  # pickling runs arbitrary code, so it can raise any type
                # An environment that cannot be sent to another process, or built there, still runs in this one.
                self.close()
                self._shard_rows = [np.arange(env_count)]
            local_shard = LocalShard(setup, spaces.all_observations, spaces.actions, len(self._shard_rows[0]))
            self._shards.insert(0, local_shard)
            on_error.pop_all()

    def _start_workers(self, setup: EnvSetup, spaces: SimulatorSpaces) -> None:
        for rows in self._shard_rows[1:]:
            self._shards.append(WorkerShard(setup, spaces.all_observations, spaces.actions, len(rows)))
        for worker in self._shards:
            worker.receive_result()

    def reset(self, state: object, mask: np.ndarray, tasks: np.ndarray, random: BatchRNG) -> tuple[object, np.ndarray]:
        pending = []
        for shard, shard_rows in zip(self._shards, self._shard_rows, strict=True):
            rows = shard_rows[mask[shard_rows]]
            if len(rows):
                shard.send_call("reset", rows - shard_rows[0], tasks[rows].astype(float), random.seeds[rows])
                pending.append((shard, rows))
        observations = np.zeros(self._observation_shape)
        for shard, rows in pending:
            observations[rows] = shard.receive_result()
        return (), observations

    def step(self, state: object, action: np.ndarray, tasks: np.ndarray, random: BatchRNG) -> tuple[object, StepResult]:
        for shard, rows in zip(self._shards, self._shard_rows, strict=True):
            shard.send_call("step", action[rows])
        results = [shard.receive_result() for shard in self._shards]
        observations = np.concatenate([result[0] for result in results])
        signals = np.concatenate([result[1] for result in results])
        terminated, truncated, diverged = signals[:, 1:].T != 0
        return (), StepResult(observations, signals[:, 0], terminated, truncated, diverged, {})

    def render_frames(self, state: object, tasks: np.ndarray, width: int, height: int) -> list[Image] | None:
        for shard in self._shards:
            shard.send_call("render_frames", width, height)
        frames = [frame for shard in self._shards for frame in shard.receive_result()]
        return frames if all(frames) else None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for shard in self._shards:
                stack.callback(shard.close)
            self._shards = []
