"""What each episode's trace shows: failure, actuator travel, and the quality of tracking."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feeler.core.loops import Loop, compute_errors, get_set_points
from feeler.core.spaces import ActionSpace, ContinuousActionSpace
from feeler.rollout.episodes import EpisodeTraces

SETTLING_BAND = 0.05
"""The half-width of the settling band, as a fraction of the step."""
NOISE_BAND = 4
"""An error within this many standard deviations of the noise is neither an overshoot nor unsettled."""
MIN_STEP_TO_NOISE = 10
MIN_SEGMENT_LENGTH = 10
FINAL_FRACTION = 0.2
"""The part at the end of a segment that gives the offset, and that a settled error must spend within the band."""
MAX_NOISE_LAG = 8
MAD_TO_STANDARD_DEVIATION = 1.4826
ROUNDING_ERROR = 1e-6


class StepResponse(NamedTuple):
    """The response of one loop in one episode. `overshoot` and `settling_steps` are NaN if it has no step.

    Attributes:
        overshoot: As a fraction of the step.
        settling_steps: Infinite if the error does not settle.
        offset: The magnitude of the mean error at the end.
    """

    overshoot: float
    settling_steps: float
    offset: float


class EpisodeMetrics(NamedTuple):
    """Arrays with one row per episode.

    Attributes:
        failed: Whether it diverged, or was terminated before the horizon other than at a goal.
        reached_goal: Whether it was terminated before the horizon at a goal.
        travel: By continuous actuator, the mean absolute change per step. NaN for an episode of one step.
        absolute_error: By loop, the mean absolute error per step.
        responses: By loop, the fields of `StepResponse`.
    """

    failed: np.ndarray
    reached_goal: np.ndarray
    travel: np.ndarray
    absolute_error: np.ndarray
    responses: np.ndarray


def compute_episode_metrics(
    traces: EpisodeTraces, diverged: np.ndarray, actions: ActionSpace, loops: Sequence[Loop]
) -> EpisodeMetrics:
    """Return the metrics of `traces`, of which some `diverged`, for a family with `actions` and `loops`."""
    lengths = traces.lengths
    count, horizon = traces.rewards.shape
    ended_early = traces.terminated & (lengths < horizon)
    reached_goal = np.zeros(count, bool)
    for index in np.flatnonzero(ended_early):
        reached_goal[index] = is_goal_termination(traces.rewards[index, : lengths[index]])

    travel = np.zeros((count, 0))
    if isinstance(actions, ContinuousActionSpace):
        changes = np.abs(np.diff(actions.clip(traces.actions), axis=1))
        travel = np.nansum(changes, axis=1, dtype=float) / np.where(lengths > 1, lengths - 1, np.nan)[:, None]

    absolute_error = np.zeros((count, 0))
    responses = np.full((count, len(loops), len(StepResponse._fields)), np.nan)
    if loops:
        errors = compute_errors(loops, traces.observations).astype(float)
        set_points = get_set_points(loops, traces.observations).astype(float)
        absolute_error = np.nansum(np.abs(errors), axis=1) / lengths[:, None]
        for index in np.flatnonzero(~diverged):
            for loop_index in range(len(loops)):
                series = np.s_[index, : lengths[index], loop_index]
                responses[index, loop_index] = measure_step_response(errors[series], set_points[series])
    return EpisodeMetrics(diverged | (ended_early & ~reached_goal), reached_goal, travel, absolute_error, responses)


def is_goal_termination(rewards: np.ndarray) -> bool:
    """Return whether the `rewards` of a terminated episode show a goal. No simulator interface states that.

    They do if the last is a bonus, above 0 and twice every earlier one; or if the steps had a cost, and the last cost
    no more than their average.
    """
    earlier, last = rewards[:-1].astype(float), rewards[-1]
    if last > 2 * earlier.max(initial=0):
        return True
    return bool(len(earlier) and earlier.mean() < 0 and last >= earlier.mean() * (1 + ROUNDING_ERROR))


def measure_step_response(errors: np.ndarray, set_points: np.ndarray) -> StepResponse:
    """Measure one loop's response to the largest step of an episode, and its final offset.

    The jumps of the set point divide the episode into segments. The step of the first is the initial error.

    Args:
        errors: The set point less the output, at each step.
        set_points: The set point at each step.

    Returns:
        The response. The offset is from the last segment that has at least half the length of the longest.
    """
    resolution = ROUNDING_ERROR * max(np.abs(set_points).max(), np.abs(errors).max())
    changes = np.diff(set_points)
    typical_change = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(changes)) if len(changes) else 0.0
    jumps = np.flatnonzero(np.abs(changes) > 2 * NOISE_BAND * typical_change + resolution)
    segments = np.split(errors, jumps + 1)
    lengths = np.array([len(segment) for segment in segments])
    last_segment = segments[np.flatnonzero(2 * lengths >= lengths.max())[-1]]
    offset = abs(last_segment[-_count_final_steps(last_segment) :].mean())

    steps = np.where(lengths >= MIN_SEGMENT_LENGTH, [errors[0], *changes[jumps]], 0)
    largest = np.abs(steps).argmax()
    noise = _estimate_noise(errors) + resolution
    if abs(steps[largest]) <= MIN_STEP_TO_NOISE * noise:
        return StepResponse(np.nan, np.nan, offset)
    relative_errors = segments[largest] / steps[largest]
    noise_band = NOISE_BAND * noise / abs(steps[largest])
    peak = -relative_errors.min()
    settling_steps = np.flatnonzero(np.abs(relative_errors) > max(SETTLING_BAND, noise_band)).max(initial=-1) + 1
    has_settled = settling_steps <= len(relative_errors) - _count_final_steps(relative_errors)
    return StepResponse(peak if peak > noise_band else 0.0, settling_steps if has_settled else np.inf, offset)


def _count_final_steps(segment: np.ndarray) -> int:
    return max(1, round(FINAL_FRACTION * len(segment)))


def _estimate_noise(values: np.ndarray) -> float:
    """Return the standard deviation of the white noise in `values`, from the median of their second differences.

    The lowest estimate over several lags is taken, since a fast limit cycle cancels at its period and noise does not.
    """
    lags = np.arange(1, min(MAX_NOISE_LAG, len(values) // 4) + 1)[:, None]
    if not len(lags):
        return 0.0
    centers = np.arange(len(lags), len(values) - len(lags))
    differences = values[centers - lags] - 2 * values[centers] + values[centers + lags]
    return float(MAD_TO_STANDARD_DEVIATION * np.median(np.abs(differences), axis=1).min() / 6**0.5)
