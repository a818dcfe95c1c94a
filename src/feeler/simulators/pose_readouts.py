"""Finds the observation elements from which an actuator's holding action can be computed.

The holding action of an actuator is the action that keeps it at its current pose.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeler.core.neutral_action import PoseReadout

MAX_RESIDUAL = 0.05
"""The largest accepted RMS error of a readout, as a fraction of the standard deviation of the holding action."""
MIN_SAMPLE_COUNT = 8
_MIN_SCALE = 1e-4
"""A column counts as constant if its standard deviation is below this fraction of its largest magnitude."""
_MAX_SINE_COSINE_CORRELATION = -0.98


class PoseSamples(NamedTuple):
    """Observations, each with the holding action of its pose.

    Attributes:
        actuators: The indices of the actuators that the samples describe.
        observations: Flat observations, one row per sample.
        actions: Holding actions, one row per sample and one column per entry of `actuators`.
    """

    actuators: np.ndarray
    observations: np.ndarray
    actions: np.ndarray

    def concatenate(self, other: PoseSamples) -> PoseSamples:
        """Return these samples followed by `other`, which has the same `actuators`."""
        observations = np.concatenate([self.observations, other.observations])
        return PoseSamples(self.actuators, observations, np.concatenate([self.actions, other.actions]))

    def drop_nonfinite(self) -> PoseSamples:
        """Return the samples whose observation and action are finite."""
        is_finite = np.isfinite(np.hstack([self.observations, self.actions])).all(axis=1)
        return PoseSamples(self.actuators, self.observations[is_finite], self.actions[is_finite])


def fit_readouts(samples: PoseSamples, observation_size: int) -> dict[int, PoseReadout]:
    """Fit each actuator's holding action to one observation element, or to the angle of a sine/cosine pair.

    Args:
        samples: The data to fit.
        observation_size: The number of leading observation columns that a deployed agent receives.

    Returns:
        The best readout by actuator index, for the actuators that have one within `MAX_RESIDUAL`.
    """
    samples = samples.drop_nonfinite()
    if len(samples.actions) < MIN_SAMPLE_COUNT:
        return {}
    candidates = dict(_iterate_candidates(samples.observations[:, :observation_size].astype(float)))
    if not candidates:
        return {}
    poses = np.column_stack(list(candidates.values()))
    readouts = {}
    for index in _find_varying_columns(samples.actions):
        action = samples.actions[:, index]
        correlations = _standardize_columns(action) @ _standardize_columns(poses) / len(action)
        residuals = np.sqrt(np.maximum(1 - correlations**2, 0))
        # Of equally good candidates, such as `position` and `goal - position`, prefer a positive gain.
        best = np.lexsort((correlations < 0, residuals.round(3)))[0]
        if residuals[best] > MAX_RESIDUAL:
            continue
        # The pose is the dependent variable, so that sensor noise does not bias the slope.
        slope, intercept = np.polyfit(action, poses[:, best], 1)
        column, cosine_column = list(candidates)[best]
        actuator = int(samples.actuators[index])
        readouts[actuator] = PoseReadout(
            actuator=actuator, column=column, cosine_column=cosine_column, gain=1 / slope, offset=-intercept / slope
        )
    return readouts


def _iterate_candidates(observations: np.ndarray) -> Iterator[tuple[tuple[int, int | None], np.ndarray]]:
    """Yield `(column, cosine_column)` with the pose that it gives for each sample."""
    for column in _find_varying_columns(observations):
        yield (column, None), observations[:, column]
    columns = _find_varying_columns(observations**2)
    squares = _standardize_columns(observations[:, columns] ** 2)
    correlations = squares.T @ squares / len(squares)
    for first, second in np.argwhere(correlations < _MAX_SINE_COSINE_CORRELATION):
        sine, cosine = columns[first], columns[second]
        yield (sine, cosine), np.atan2(observations[:, sine], observations[:, cosine])


def _find_varying_columns(values: np.ndarray) -> list[int]:
    return np.flatnonzero(values.std(axis=0) > _MIN_SCALE * np.abs(values).max(axis=0)).tolist()


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / values.std(axis=0)
