"""Fitting of the channel parameters, on logs that SciPy's filters and Gymnasium's pendulum produce."""

import gymnasium
import numpy as np
import pytest
from fitting_plants import Process, create_family, create_log, create_stairs, record_log
from scipy.signal import lfilter

from feeler.identification.fitting.fit import fit_family
from feeler.identification.fitting.quantization import measure_resolution

CHANNEL_RANGES = {
    "action.lag": (0.0, 0.4),
    "action.bias": (-0.5, 0.5),
    "action.deadband": (0.0, 0.5),
    "observation.quantization": (0.0, 0.1),
    "observation.noise": (0.0, 0.05),
}
TRUE_VALUES = {"action.lag": 0.15, "action.bias": -0.2, "action.deadband": 0.25, "observation.quantization": 0.03}


def record_perturbed_log(env, actions, period, delays):
    """Return a log of `env` with `TRUE_VALUES`, noise of 0.01, and the delay `delays` of each observation element."""
    decay = np.exp(-period / 0.15)
    shaped = np.sign(actions) * np.maximum(np.abs(actions) - 0.25, 0)
    applied = lfilter([1 - decay], [1, -decay], shaped, axis=0) - 0.2
    observations = record_log(env, applied.astype(np.float32)).observations
    rows = (np.arange(len(actions))[:, None] - delays).clip(min=0)
    noisy = create_log(np.take_along_axis(observations, rows, axis=0), actions, noise=0.01).observations
    return create_log(np.round(noisy / 0.03) * 0.03, actions)


def assert_recovered(result, expected):
    assert result.explains_data
    for parameter in result.parameters:
        assert parameter.is_identifiable, parameter.name
        tolerance = 0.2 if parameter.name == "observation.noise" else 0.04
        assert parameter.interval[0] <= parameter.value <= parameter.interval[1], parameter.name
        assert parameter.value == pytest.approx(expected[parameter.name], rel=tolerance), parameter.name


def test_process_from_reset():
    env = Process()
    env.noise = 0.0
    log = record_perturbed_log(env, create_stairs(0, 250, 10, -0.9, 1), 0.05, [4, 4, 4])
    ranges = CHANNEL_RANGES | {"observation.delay": (0, 6), "gain": (1, 4)}
    result = fit_family(create_family(ranges, gymnasium=Process, period=0.05), {"log": log})
    assert_recovered(result, TRUE_VALUES | {"observation.delay": 4, "gain": 2, "observation.noise": 0.01})


def test_pendulum_in_segments_with_a_delay_for_each_sensor():
    log = record_perturbed_log(gymnasium.make("Pendulum-v1"), create_stairs(1, 400, 5, -1.9, 2), 0.05, [3, 3, 0])
    ranges = CHANNEL_RANGES | {"observation.delay.*": (0, 4)}
    result = fit_family(create_family(ranges, jax="pendulum"), {"log": log})
    assert len(result.logs[0].segment_starts) > 1
    delays = {"observation.delay.0": 3, "observation.delay.1": 3, "observation.delay.2": 0}
    assert_recovered(result, TRUE_VALUES | delays | {"observation.noise": 0.01})


@pytest.mark.parametrize("resolution", [0.0, 2 * np.pi / 4096, 0.3])
def test_resolution_is_read_from_values_with_rounded_decimals(resolution):
    values = np.random.default_rng(0).normal(size=500)
    if resolution:
        values = (np.round(values / resolution) * resolution).round(5)
    assert measure_resolution(values) == pytest.approx(resolution, rel=1e-4)
