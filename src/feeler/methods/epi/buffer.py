"""The replay buffer of tasks. The separation loss needs several tasks, and an iteration may have only one."""

from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.probing_controller import Trajectory
from feeler.methods.epi.transitions import PredictorData
from feeler.rollout.transition import HostOrDeviceArray

MINIBATCH_TASK_COUNT = 32
PROBES_PER_TASK = 4
TRANSITIONS_PER_PROBE = 4


class PredictorBatch(NamedTuple):
    """Minibatches for the encoder and the predictors, with the leading axes (minibatches, probes).

    Attributes:
        trajectories: The probes.
        transitions: For each probe, `TRANSITIONS_PER_PROBE` transitions of its task.
        bins: The bin of each probe's task.
    """

    trajectories: Trajectory
    transitions: PredictorData
    bins: HostOrDeviceArray


class TaskBuffer(NamedTuple):
    """One row for each task. The arrays are modified in place.

    Attributes:
        points: The tasks, in the unit cube.
        last_visit: The iteration of each row's last visit; 0 for an empty row.
        bins: An identifier of the grid cell that holds each task, for the separation loss.
        trajectories: The probes of the last visit.
        transitions: The predictors' data.
    """

    points: np.ndarray
    last_visit: np.ndarray
    bins: np.ndarray
    trajectories: Trajectory
    transitions: PredictorData

    @classmethod
    def create(
        cls, row_count: int, dimensions: int, trajectories: Trajectory, transitions: PredictorData
    ) -> TaskBuffer:
        """Create an empty buffer.

        Args:
            row_count: The capacity, in tasks.
            dimensions: The number of varying parameters.
            trajectories: Gives the shapes of one row's probes.
            transitions: Gives the shapes of one row's transitions.
        """
        contents = jax.tree.map(lambda row: np.zeros((row_count, *row.shape), np.float32), (trajectories, transitions))
        points = np.zeros((row_count, dimensions))
        return cls(points, np.zeros(row_count, int), np.zeros(row_count, np.int32), *contents)

    @property
    def training_count(self) -> int:
        """The number of each task's transitions that are trained on. The last fifth is held out."""
        transition_count = self.transitions.weight.shape[1]
        return transition_count - transition_count // 5

    def find_row(self, point: np.ndarray) -> int | None:
        """Return the row that holds `point`, or None."""
        rows = np.flatnonzero((self.points == point).all(axis=1) & (self.last_visit > 0))
        return int(rows[0]) if len(rows) else None

    def allocate_rows(self, points: np.ndarray, bins_per_axis: int) -> list[int]:
        """Record a visit to each task, and assign a row to each new one.

        Args:
            points: One task in each row, in the unit cube.
            bins_per_axis: The resolution of the grid that defines `bins`.

        Returns:
            The row of each point.
        """
        iteration = self.last_visit.max() + 1
        self.last_visit[[row for row in map(self.find_row, points) if row is not None]] = iteration
        rows = []
        for point in points:
            row = self.find_row(point)
            if row is None:
                row = self._choose_row_to_replace(iteration)
                self.points[row] = point
                self.last_visit[row] = iteration
            rows.append(row)
        cells = np.minimum(self.points * bins_per_axis, bins_per_axis - 1).astype(int)
        self.bins[:] = np.unique(cells, axis=0, return_inverse=True)[1].ravel() if cells.size else 0
        return rows

    def store_trajectories(self, rows: list[int], trajectories: Trajectory) -> None:
        """Write `trajectories`, an equal number of consecutive probes for each of `rows`."""
        for stored, new in zip(self.trajectories, trajectories, strict=True):
            stored[rows] = new.reshape(len(rows), -1, *new.shape[1:])  # type: ignore[index]

    def store_transitions(self, rows: int | list[int], transitions: PredictorData) -> None:
        """Write `transitions` to one row, or along their first axis to several `rows`."""
        for stored, new in zip(self.transitions, transitions, strict=True):
            stored[rows] = new

    def sample_minibatches(self, count: int, rng: np.random.Generator) -> PredictorBatch:
        """Sample `count` minibatches from `rng`. Every bin that holds a task is equally likely."""
        weights = (self.last_visit > 0) / np.maximum(self._count_tasks_in_bin(), 1)
        rows = rng.choice(len(weights), (count, MINIBATCH_TASK_COUNT), p=weights / weights.sum())
        rows = rows.repeat(PROBES_PER_TASK, axis=1)
        probe_indices = rng.integers(self.trajectories.step_count.shape[1], size=rows.shape)
        transition_indices = rng.integers(self.training_count, size=(*rows.shape, TRANSITIONS_PER_PROBE))
        return PredictorBatch(
            Trajectory(*(part[rows, probe_indices] for part in self.trajectories)),
            PredictorData(*(part[rows[:, :, None], transition_indices] for part in self.transitions)),
            self.bins[rows],
        )

    def get_held_out(self, rows: list[int]) -> PredictorData:
        """Return the transitions of `rows` that `sample_minibatches` never returns."""
        return PredictorData(*(part[rows, self.training_count :] for part in self.transitions))

    def _choose_row_to_replace(self, iteration: int) -> int:
        """Return an empty row, or else the oldest row of the fullest bin that was not visited in `iteration`.

        A selector that concentrates on one region therefore cannot evict the rest of the parameter space.
        """
        priority = np.where(self.last_visit == iteration, -1, self._count_tasks_in_bin())
        priority = np.where(self.last_visit == 0, np.inf, priority)
        return int(np.lexsort((self.last_visit, -priority))[0])

    def _count_tasks_in_bin(self) -> np.ndarray:
        """Return, for each row, the number of tasks in its bin."""
        return np.bincount(self.bins, self.last_visit > 0)[self.bins]
