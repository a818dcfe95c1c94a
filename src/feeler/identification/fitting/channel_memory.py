"""The delays and the lag of a replay, which depend on logged rows before a segment."""

import numpy as np

from feeler.identification.fitting.model import ReplayModel
from feeler.identification.fitting.profile import SimulatorProfile
from feeler.identification.fitting.timeline import Timeline
from feeler.simulators.wrappers.channels import (
    DEADBAND,
    DELAY,
    GAIN,
    LAG,
    OBSERVATION_DELAY,
    compute_decay,
)


class ChannelMemory:
    """Aligns a batch of simulations with the rows of `timeline`.

    With delayed observations, a simulation starts before its segment, but not before its episode: by the shortest
    delay plus `ReplayModel.get_delay_spread`. A search over one delay then keeps the meaning of the fitted start.

    Args:
        model: The simulator.
        timeline: The logs.
        profile: The simulator's profile.
        tasks: The task of each simulation.
        segments: The first and the last row of each simulation's segment.
        stretch_firsts: The first row of each simulation's stretch.

    Attributes:
        start_steps: The step of its episode at which each simulation starts.
    """

    def __init__(
        self,
        model: ReplayModel,
        timeline: Timeline,
        profile: SimulatorProfile,
        tasks: np.ndarray,
        segments: np.ndarray,
        stretch_firsts: np.ndarray,
    ) -> None:
        self._model = model
        self._timeline = timeline
        self._tasks = tasks
        self._segments = segments
        self._stretch_firsts = stretch_firsts[:, None, None]
        self._values = model.get_channel_values(tasks)
        self._length = int(np.ptp(segments, axis=1).max())
        delays = self._values.get(OBSERVATION_DELAY, np.zeros((len(tasks), len(profile.is_compared))))
        delays = delays[:, : len(profile.is_compared)].round().astype(int)
        episode_steps = timeline.episode_steps[segments[:, 0]]
        compared_delays = delays[:, profile.is_compared]
        lead_steps = compared_delays.min(axis=1) + model.get_delay_spread(profile.is_compared)
        self._lead_steps = np.minimum(np.maximum(lead_steps, compared_delays.max(axis=1)), episode_steps)
        self._output_offsets = (self._lead_steps[:, None] - delays) * profile.is_compared
        self.start_steps = episode_steps - self._lead_steps

    def gather_actions(self, previous_actions: np.ndarray) -> np.ndarray:
        """Return the actions for `ReplayModel.simulate_shaped`.

        Args:
            previous_actions: The constant action before the stretch, of shape (simulations, 1, elements). It is read
                only if `ReplayModel.has_memory`.
        """
        logged = self._timeline.actions
        steps = np.arange(self._length + max(0, self._output_offsets.max()))
        rows = np.minimum(self._segments[:, :1] - self._lead_steps[:, None] + steps, self._segments[:, 1:] - 1)
        if not self._model.has_memory:
            return self._model.shape_actions(self._tasks, logged[rows])
        delays = self._values.get(DELAY, np.zeros((len(rows), logged.shape[1])))
        rows = rows[..., None] - delays.round().astype(int)[:, None]
        initial = self._model.shape_actions(self._tasks, previous_actions)
        stretch_rows = np.maximum(rows, self._stretch_firsts)
        if LAG in self._values:
            actions = self._filter_actions(stretch_rows, initial)
        else:
            actions = self._model.shape_actions(self._tasks, logged[stretch_rows, np.arange(logged.shape[1])])
        return np.where(rows < self._stretch_firsts, initial, actions)

    def _filter_actions(self, rows: np.ndarray, initial: np.ndarray) -> np.ndarray:
        """Return the output of the lag at `rows`, if it is `initial` before each stretch.

        The lag is linear. So simulations with the same values share one pass over the timeline, and each then adds
        the decay of the difference between its own state and that of the pass at its stretch.
        """
        from scipy.signal import lfilter  # its import takes longer than a small fit

        assert self._model.family.period is not None
        decays = compute_decay(self._values[LAG], self._model.family.period)
        keys = np.hstack([self._values[name] for name in (LAG, GAIN, DEADBAND) if name in self._values])
        _, groups = np.unique(keys, axis=0, return_inverse=True)
        channels = np.arange(rows.shape[2])
        result = np.empty(rows.shape)
        for group in range(groups.max() + 1):
            members = np.flatnonzero(groups == group)
            member_rows, firsts, decay = rows[members], self._stretch_firsts[members], decays[members[0]]
            origin = firsts.min()
            logged = self._timeline.actions[None, origin : member_rows.max() + 1]
            shaped = self._model.shape_actions(self._tasks[members[:1]], logged)[0]
            states = np.zeros((len(shaped) + 1, len(channels)))  # before each row, and after the last
            for channel in channels:
                states[1:, channel] = lfilter([1 - decay[channel]], [1, -decay[channel]], shaped[:, channel])
            transients = (initial[members] - states[firsts - origin, channels]) * decay ** (member_rows - firsts + 1)
            result[members] = states[member_rows - origin + 1, channels] + transients
        return result

    def delay_observations(self, simulated: np.ndarray) -> np.ndarray:
        """Return the observation for each row of the segment but the first, from those `simulated`."""
        if not self._output_offsets.any():
            return simulated
        steps = np.arange(self._length)[:, None] + self._output_offsets[:, None]
        # Until an episode's first step arrives, the sensor repeats its first observation.
        first_observations = self._timeline.observations[self._stretch_firsts[:, 0]]
        return np.where(steps < 0, first_observations, np.take_along_axis(simulated, steps.clip(min=0), axis=1))
