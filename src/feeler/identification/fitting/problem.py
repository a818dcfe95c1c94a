"""The least-squares problem: segments of the logs, each simulated from its own start."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feeler.core.spaces import DiscreteActionSpace
from feeler.identification.fitting.channel_memory import ChannelMemory
from feeler.identification.fitting.model import ReplayModel
from feeler.identification.fitting.profile import SimulatorProfile
from feeler.identification.fitting.residuals import compute_deviation
from feeler.identification.fitting.state_guess import guess_states
from feeler.identification.fitting.timeline import build_timeline
from feeler.identification.fitting.variables import Variables
from feeler.identification.trajectory_csv import Trajectory

MAX_RESIDUAL = 1e3
"""The residual of a diverged simulation, in standard deviations of the logged element."""
ERROR_FLOOR = 1e-4
"""Errors below this share of the logged standard deviation are rounding errors."""
START_PRIOR_DEVIATION = 3.0
_MAX_BATCH_VALUES = 2**23


class Dataset:
    """Logs prepared for fitting.

    A start is the fitted state elements, followed by the action before the stretch if there is a delay or a lag.

    Args:
        model: The simulator.
        profile: The simulator's profile.
        logs: The logs, by name.
        on_batch: Called after each batch of simulations.

    Attributes:
        measured: The compared elements of the observations.
        scales: The standard deviation of each compared element.
        start_guesses: The guess of the start at each row.
        start_scales: The typical variation of each element of a start.
        is_free_at_reset: The elements of a start that are fitted at the start of an episode. `reset` sets the others.
        is_frozen: The variables that keep their value.
        is_rough: Whether derivatives need long central differences, because the simulation has small jumps.
        prior_weight: The factor on the weak prior that keeps undetermined variables near their declared range.
    """

    def __init__(
        self,
        model: ReplayModel,
        profile: SimulatorProfile,
        logs: Mapping[str, Trajectory],
        on_batch: Callable[[], None],
    ) -> None:
        self.model = model
        self.profile = profile
        self.on_batch = on_batch
        self.timeline = build_timeline(logs, profile.can_restart, model.is_discrete)
        self.variables = Variables(model.family, len(logs))
        self.is_frozen = np.zeros(len(self.variables), bool)
        self.is_rough = False
        self.prior_weight = 1.0
        self.measured = self.timeline.observations[:, profile.is_compared]
        scales = np.maximum(compute_deviation(self.measured), 2e-3 * np.nanmax(np.abs(self.measured), axis=0))
        self.scales = np.where(scales > 0, scales, 1)
        self.start_guesses, self.start_scales = guess_states(profile, self.timeline)
        lead_steps = np.minimum(model.get_delay_spread(profile.is_compared), self.timeline.episode_steps)
        self.start_guesses = self.start_guesses[(np.arange(len(lead_steps)) - lead_steps).clip(min=0)]
        self.state_count = len(self.start_scales)
        is_free = profile.is_random_at_reset | (not model.replayer.prefers_reset)
        self.is_free_at_reset = is_free[profile.is_fitted_state]
        if model.has_memory:
            self._add_previous_actions()

    def _add_previous_actions(self) -> None:
        actions = self.timeline.actions
        neutral = self.model.family.neutral_action
        is_held = np.array(neutral.hold) | (self.timeline.episode_steps > 0)[:, None]
        self.start_guesses = np.hstack([self.start_guesses, np.where(is_held, actions, neutral.values)])
        self.start_scales = np.append(self.start_scales, np.abs(actions).max(axis=0).clip(min=1e-6))
        self.is_free_at_reset = np.append(self.is_free_at_reset, np.ones(actions.shape[1], bool))

    def clip_starts(self, starts: np.ndarray) -> np.ndarray:
        """Return `starts` with the previous actions within the action bounds."""
        space = self.model.family.spaces.actions
        if not self.model.has_memory or isinstance(space, DiscreteActionSpace):
            return starts
        return np.hstack([starts[:, : self.state_count], starts[:, self.state_count :].clip(space.low, space.high)])

    def split_segments(self, length: int) -> np.ndarray:
        """Return the first and last row of segments of about `length` steps. Each starts where the previous ends."""
        segments: list[tuple[int, int]] = []
        for first, last in self.timeline.stretches:
            segments += pairwise([first, *range(first + length, last - length // 2, length), last])
        return np.array(segments)


class Point(NamedTuple):
    """A candidate solution.

    Attributes:
        coordinates: The value of each variable.
        starts: The start of each segment.
        residuals: Simulated minus measured values, in units of `Dataset.scales`; NaN where nothing was measured.
        cost: Minus twice the log posterior, for Gaussian noise of unknown size in each element.
    """

    coordinates: np.ndarray
    starts: np.ndarray
    residuals: np.ndarray
    cost: float


class Problem:
    """The simulation error of `dataset` on `segments`, a matrix with the first and the last row of each.

    Attributes:
        rows: The row of the timeline of each residual. A segment has a residual for each row but its first.
        offsets: The index of each segment's first residual, followed by the number of residuals.
        log_indices: The log of each segment.
        is_free: Whether each element of each segment's start is fitted.
        value_count: The number of measured rows.
    """

    def __init__(self, dataset: Dataset, segments: np.ndarray) -> None:
        timeline = dataset.timeline
        self.dataset = dataset
        self.segments = segments
        self.first_rows = segments[:, 0]
        self.lengths = segments[:, 1] - self.first_rows
        self.offsets = np.append(0, np.cumsum(self.lengths))
        self.rows = np.arange(self.offsets[-1]) + np.repeat(self.first_rows + 1 - self.offsets[:-1], self.lengths)
        self.log_indices = timeline.log_indices[self.first_rows]
        stretch_firsts = timeline.stretches[:, 0]
        self._stretch_firsts = stretch_firsts[np.searchsorted(stretch_firsts, self.first_rows, "right") - 1]
        self.is_episode_start = timeline.episode_steps[self.first_rows] == 0
        self.is_free = dataset.is_free_at_reset | ~self.is_episode_start[:, None]
        self.is_free[:, dataset.state_count :] &= not dataset.model.is_discrete
        self.start_guesses = dataset.start_guesses[self.first_rows]
        self.start_guesses[:, dataset.state_count :] = dataset.start_guesses[
            self._stretch_firsts, dataset.state_count :
        ]
        self.measured = dataset.measured[self.rows]
        self.value_count = int(np.isfinite(self.measured[:, 0]).sum())
        # Segments of similar length share a batch.
        buckets = np.ceil(np.log(self.lengths) / np.log(1.1))
        self._groups = [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]

    def simulate(self, coordinates: np.ndarray, starts: np.ndarray, seed: int = 0) -> np.ndarray:
        """Return the observations for each candidate: a row of `coordinates` with a matrix of `starts`."""
        dataset = self.dataset
        profile = dataset.profile
        candidate_count = len(coordinates)
        all_tasks = dataset.variables.to_tasks(coordinates)
        fitted_states = np.where(self.is_free, starts, np.nan)[..., : dataset.state_count]
        result = np.empty((candidate_count, len(self.rows), len(profile.is_compared)))
        for group in self._groups:
            count = candidate_count * len(group)
            steps = np.arange(self.lengths[group].max())
            tasks = all_tasks[:, self.log_indices[group]].reshape(count, -1)
            members = np.tile(group, candidate_count)
            memory = ChannelMemory(
                dataset.model, dataset.timeline, profile, tasks, self.segments[members], self._stretch_firsts[members]
            )
            actions = memory.gather_actions(starts[:, group, dataset.state_count :].reshape(count, 1, -1))
            states = profile.clock_states[0] + profile.clock_states[1] * memory.start_steps[:, None]
            states[:, profile.is_fitted_state] = fitted_states[:, group].reshape(count, dataset.state_count)
            replay = dataset.model.simulate_shaped(tasks, states, actions, np.full(count, seed, np.uint32))
            is_inside = steps < self.lengths[group, None]
            observations = memory.delay_observations(replay.observations)
            observations = observations.reshape(candidate_count, len(group), len(steps), -1)
            result[:, (self.offsets[group, None] + steps)[is_inside]] = observations[:, is_inside]
        dataset.on_batch()
        return result

    def compute_residuals(self, coordinates: np.ndarray, starts: np.ndarray, seed: int = 0) -> np.ndarray:
        """Return `Point.residuals` for each candidate of `simulate`."""
        is_compared = self.dataset.profile.is_compared
        batch_size = max(1, _MAX_BATCH_VALUES // (len(self.rows) * len(is_compared)))
        residuals = np.empty((len(coordinates), *self.measured.shape))
        for first in range(0, len(coordinates), batch_size):
            batch = slice(first, first + batch_size)
            simulated = self.simulate(coordinates[batch], starts[batch], seed)[..., is_compared]
            simulated = np.where(np.abs(simulated) < 1e100, simulated, 1e100)
            residuals[batch] = ((simulated - self.measured) / self.dataset.scales).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
        return residuals

    def evaluate_points(self, coordinates: np.ndarray, starts: np.ndarray) -> list[Point]:
        """Return a point for each row of `coordinates`. `starts` has a matrix for each, or one for all."""
        starts = np.broadcast_to(starts, (len(coordinates), *self.is_free.shape))
        candidates = zip(coordinates, starts, self.compute_residuals(coordinates, starts), strict=True)
        return [Point(*candidate, self._compute_cost(*candidate)) for candidate in candidates]

    def compute_variances(self, residuals: np.ndarray) -> np.ndarray:
        """Return the mean square of each column of `residuals`, plus the square of `ERROR_FLOOR`."""
        return np.nansum(residuals**2, axis=0) / self.value_count + ERROR_FLOOR**2

    def normalize_starts(self, starts: np.ndarray) -> np.ndarray:
        """Return the distance of `starts` from their guesses, in standard deviations of their prior."""
        return (starts - self.start_guesses) / (START_PRIOR_DEVIATION * self.dataset.start_scales) * self.is_free

    def _compute_cost(self, coordinates: np.ndarray, starts: np.ndarray, residuals: np.ndarray) -> float:
        prior_cost = self.dataset.prior_weight * np.log1p((coordinates - 0.5) ** 2).sum()
        prior_cost += np.sum(self.normalize_starts(starts) ** 2)
        return float(self.value_count * np.log(self.compute_variances(residuals)).sum() + prior_cost)
