"""Replay of actions in an MJCF model."""

from collections.abc import Callable

import numpy as np

from feeler.simulators.mujoco.objective import Objective, ObjectiveState, World
from feeler.simulators.mujoco.objective_evaluator import STATE_FIELDS
from feeler.simulators.mujoco.simulation import MujocoSimulation
from feeler.simulators.replay import NoiseFreeRNG, Replay, Replayer, pad_rows
from feeler.simulators.rng import BatchRNG

MAX_BATCH_SIZE = 256
MAX_RECORD_COUNT = 2**16
"""The number of physics steps, over all simulations, that one native rollout records."""


class MujocoReplayer(Replayer):
    """The state vector is `qpos`, `qvel` and `act`.

    A Python call per step dominates the time of a small batch. So if the first replay shows that a native rollout
    gives the same observations, later replays use one, and call the objective once for many steps.

    Args:
        create_simulation: Returns a simulation with the given batch size.
        observation_size: The length of the agent's observation.
    """

    difference_step = 1e-4

    def __init__(self, create_simulation: Callable[[int], MujocoSimulation], observation_size: int) -> None:
        self._create_simulation = create_simulation
        self._observation_size = observation_size
        self._simulations: dict[int, MujocoSimulation] = {}
        simulation = self._get_simulation(1)
        self.state_size = simulation.read_state_vectors().shape[1]
        has_constant_memo = type(simulation.evaluator.objective).update is Objective.update
        self._untested_lags = [0, 1] if has_constant_memo else []
        self._lag: int | None = None
        """The physics steps by which a rollout records derived fields late; None if rollouts are not used."""

    def _get_simulation(self, min_size: int) -> MujocoSimulation:
        size = 1 << (min_size - 1).bit_length()
        if size not in self._simulations:
            self._simulations[size] = self._create_simulation(size)
            self._simulations[size].pushes = None  # a log does not record when its system was pushed
        return self._simulations[size]

    def replay(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        count, step_count = actions.shape[:2]
        observations = np.empty((count, step_count, self._observation_size))
        recorded = np.empty((count, step_count + 1, self.state_size)) if record_states else None
        for first_row in range(0, count, MAX_BATCH_SIZE):
            rows = slice(first_row, first_row + MAX_BATCH_SIZE)
            batch = tasks[rows], states[rows], actions[rows], seeds[rows]
            if self._lag is not None and recorded is None:
                observations[rows] = self._roll_out(*batch, self._lag)
                continue
            observations[rows] = self._step_through(*batch, None if recorded is None else recorded[rows])
            while self._untested_lags and self._lag is None:
                lag = self._untested_lags.pop()
                is_equal = np.isclose(self._roll_out(*batch, lag), observations[rows], rtol=1e-6, equal_nan=True)
                self._lag = lag if is_equal.all(axis=(1, 2)).mean() > 0.75 else None
        return Replay(observations, recorded)

    def _start_batch(
        self, tasks: np.ndarray, states: np.ndarray, seeds: np.ndarray
    ) -> tuple[MujocoSimulation, ObjectiveState]:
        simulation = self._get_simulation(len(tasks))
        tasks, states, seeds = (pad_rows(array, simulation.size) for array in (tasks, states, seeds))
        zeros = np.zeros(simulation.size, np.int32)
        return simulation, simulation.reset(None, zeros == 0, tasks, BatchRNG(seeds, zeros), states)[0]

    def _step_through(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, recorded: np.ndarray | None
    ) -> np.ndarray:
        """Return the observations from one call of `step` per action, and write the states to `recorded`."""
        simulation, memo = self._start_batch(tasks, states, seeds)
        count, step_count = actions.shape[:2]
        tasks, actions, seeds = (pad_rows(array, simulation.size) for array in (tasks, actions, seeds))
        observations = np.empty((count, step_count, self._observation_size))
        diverged = np.zeros((count, 1), bool)
        if recorded is not None:
            recorded[:, 0] = simulation.read_state_vectors()[:count]
        for step in range(step_count):
            random = NoiseFreeRNG(seeds, np.full(simulation.size, step + 1))
            memo, result = simulation.step(memo, actions[:, step], tasks, random)
            diverged |= result.diverged[:count, None]
            observations[:, step] = np.where(diverged, np.nan, result.observation[:count, : self._observation_size])
            if recorded is not None:
                recorded[:, step + 1] = simulation.read_state_vectors()[:count]
        return observations

    def _roll_out(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, lag: int
    ) -> np.ndarray:
        """Return the observations from native rollouts, which run one physics step ahead to allow for `lag`."""
        simulation, memo = self._start_batch(tasks, states, seeds)
        count, step_count = actions.shape[:2]
        skip = simulation.evaluator.objective.frame_skip
        observations = np.empty((count, step_count, self._observation_size))
        records, _ = simulation.roll_out(actions[:, :1])
        chunk_length = max(1, MAX_RECORD_COUNT // (count * skip))
        for first in range(0, step_count, chunk_length):
            length = min(chunk_length, step_count - first)
            steps = (first + np.arange(1, length * skip + 1) // skip).clip(max=step_count - 1)
            new_records, diverged = simulation.roll_out(actions[:, steps])
            fields = {}
            for field, values in new_records.items():
                records[field] = np.concatenate([records[field][:, -1:], values], axis=1)
                offset = skip - 1 + (0 if field in STATE_FIELDS else lag)
                selected = records[field][:, offset::skip][:, :length]
                fields[field] = selected.reshape(count * length, *values.shape[2:])
            model = simulation.batch.model
            world = World(model, fields.__getitem__, count * length, model.opt.timestep * skip)
            repeated_memo = {name: values[:count].repeat(length, axis=0) for name, values in memo.items()}
            with np.errstate(over="ignore", invalid="ignore"):
                flat = simulation.evaluator.compute_observation(world, repeated_memo)[:, : self._observation_size]
            observations[:, first : first + length] = flat.reshape(count, length, -1)
            observations[diverged, first:] = np.nan
        return observations

    def close(self) -> None:
        self._simulations.clear()
