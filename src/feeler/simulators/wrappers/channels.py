"""The parameters of the action and observation channels, and their arithmetic on NumPy or JAX arrays.

An action passes through delay, gain, dead band, clipping, lag, bias and clipping, in that order. An observation passes
through delay, noise, bias and quantization.
"""

import math
from collections.abc import Mapping

import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import ContinuousActionSpace
from feeler.simulators.rng import BatchArray, BatchRNG

DELAY = "action.delay"
GAIN = "action.gain"
DEADBAND = "action.deadband"
LAG = "action.lag"
ACTION_BIAS = "action.bias"
OBSERVATION_DELAY = "observation.delay"
NOISE = "observation.noise"
BIAS = "observation.bias"
QUANTIZATION = "observation.quantization"
ACTION_PERTURBATIONS = (DELAY, GAIN, DEADBAND, LAG, ACTION_BIAS)
OBSERVATION_PERTURBATIONS = (OBSERVATION_DELAY, NOISE, BIAS, QUANTIZATION)
NOMINAL_VALUES = {name: float(name == GAIN) for name in (*ACTION_PERTURBATIONS, *OBSERVATION_PERTURBATIONS)}
LAG_MEMORY = 2
"""The number of time constants for which an action is still considered to be in a lag's state."""
_MIN_LAG_STEPS = 1e-3
"""The decay per step of a lag this short underflows to exactly 0."""

type ChannelColumns = tuple[tuple[str, tuple[int, ...]], ...]
"""For each perturbation in use, the task column of each channel. The index after the last column means nominal."""
type ChannelValues = Mapping[str, BatchArray]
"""The value of each perturbation in use, by simulation and channel."""


def get_perturbation(name: str) -> str:
    """Return `name` without its channel: `action.gain` for `action.gain.1`."""
    return ".".join(name.split(".")[:2])


def is_channel_parameter(name: str) -> bool:
    """Return whether `name` is a perturbation of the action or the observation."""
    return get_perturbation(name) in NOMINAL_VALUES


def get_max_value(parameter_space: ParameterSpace, *perturbations: str) -> float:
    """Return the highest value of `perturbations` on any channel in `parameter_space`, or 0 if it has none."""
    bounds = (item.high for item in parameter_space.parameters if get_perturbation(item.name) in perturbations)
    return max(bounds, default=0.0)


def count_memory_steps(parameter_space: ParameterSpace, period: float | None) -> int:
    """Return the steps that an action may take to reach the observation through both delays and the lag."""
    lag_steps = LAG_MEMORY * get_max_value(parameter_space, LAG) / period if period else 0
    delay = get_max_value(parameter_space, DELAY) + get_max_value(parameter_space, OBSERVATION_DELAY)
    return math.ceil(round(delay + lag_steps, 6))


def get_channel_values(channel_columns: ChannelColumns, tasks: BatchArray) -> dict[str, BatchArray]:
    """Return the value in `tasks` of each perturbation of `channel_columns`, by simulation and channel."""
    xp = tasks.__array_namespace__()
    values = {}
    for perturbation, columns in channel_columns:
        nominal = xp.full((len(tasks), 1), NOMINAL_VALUES[perturbation])
        values[perturbation] = xp.concat([tasks, nominal], axis=1)[:, np.array(columns)]
    return values


def advance_queue(queue: BatchArray, newest: BatchArray, delays: BatchArray) -> tuple[BatchArray, BatchArray]:
    """Push `newest` onto `queue`, whose axes are simulation, age and channel.

    Returns:
        The new queue, and the value of each channel from `delays` steps ago.
    """
    xp = queue.__array_namespace__()
    history = xp.concat([newest.reshape(len(queue), 1, -1).astype(queue.dtype), queue], axis=1)
    delayed = xp.take_along_axis(history, delays.round().astype(int)[:, None], axis=1)
    return history[:, :-1], delayed.reshape(newest.shape)


def shape_action(space: ContinuousActionSpace, action: BatchArray, values: ChannelValues) -> BatchArray:
    """Apply the gain and the dead band in `values` to `action`, and clip it to `space` if there is either."""
    if GAIN in values:
        action = action * values[GAIN]
    if DEADBAND in values:
        xp = action.__array_namespace__()
        action = action - xp.clip(action - space.get_zero_action(1), -values[DEADBAND], values[DEADBAND])
    return space.clip(action) if GAIN in values or DEADBAND in values else action


def invert_shaping(space: ContinuousActionSpace, shaped: BatchArray, values: ChannelValues) -> BatchArray:
    """Return an action that `shape_action` maps to `shaped`. It may be outside `space`."""
    xp = shaped.__array_namespace__()
    if DEADBAND in values:
        shaped = shaped + xp.sign(shaped - space.get_zero_action(1)) * values[DEADBAND]
    return shaped / xp.where(values[GAIN] == 0, 1, values[GAIN]) if GAIN in values else shaped


def compute_decay(lags: BatchArray, period: float) -> BatchArray:
    """Return the share of its state that a lag with each time constant of `lags` keeps over `period` seconds."""
    xp = lags.__array_namespace__()
    return xp.exp(-1 / xp.maximum(lags / period, _MIN_LAG_STEPS))


def measure_observation(observation: BatchArray, values: ChannelValues, random: BatchRNG) -> BatchArray:
    """Apply the noise, the bias and the quantization in `values` to `observation`."""
    if NOISE in values:
        observation = observation + values[NOISE] * random.fork_stream().normal(observation.shape[1])
    observation = observation + values.get(BIAS, 0)
    if QUANTIZATION not in values:
        return observation
    xp = observation.__array_namespace__()
    is_quantized = values[QUANTIZATION] > 0
    resolution = xp.where(is_quantized, values[QUANTIZATION], 1)
    return xp.where(is_quantized, xp.round(observation / resolution) * resolution, observation)
