"""Fitting, against logs from Gymnasium's and MuJoCo's own simulators and against SciPy's least squares."""

import math

import fitting_plants as plants
import gymnasium
import mujoco
import numpy as np
import pytest
from fitting_plants import create_family, create_log, create_stairs, record_log
from scipy.optimize import least_squares
from scipy.signal import lfilter

import feeler
from feeler.families.loader import load_family
from feeler.families.schema import ParameterConfig
from feeler.identification.fitting.fit import fit_family
from feeler.identification.fitting.residuals import estimate_correlation_times
from feeler.identification.fitting.variables import find_limits
from feeler.identification.trajectory_csv import Trajectory
from feeler.utils.errors import InputError

PROCESS_RANGES = {"gain": (1, 4), "tau": (3, 20)}
ARM_XML = """<mujoco><option timestep="0.01"/><worldbody><body name="link">
<joint name="hinge" axis="0 1 0" damping="{damping}"/><geom type="capsule" fromto="0 0 0 0 0 -.4" size=".02" mass="1"/>
<site name="tip" pos="0 0 -.4"/></body></worldbody>
<actuator><motor joint="hinge" ctrlrange="-1 1"/></actuator></mujoco>"""


def fit_logs(family, *logs, **options):
    """Return the result, and its parameters by name."""
    result = fit_family(family, {f"log{index}": log for index, log in enumerate(logs)}, **options)
    return result, {parameter.name: parameter for parameter in result.parameters}


def record_pendulum(step_count=300, noise=0.01, seed=0, **values):
    return record_log(gymnasium.make("Pendulum-v1"), create_stairs(seed, step_count, 5, -2, 2), noise, seed, **values)


def record_process(seed=0, **values):
    return record_log(plants.Process(), create_stairs(seed, 200, 12, -1, 1), seed=seed, **values)


def select_rows(log, rows):
    gap_lengths = np.diff(rows, prepend=rows[0] - 1) - 1
    return Trajectory(log.observations[rows], log.actions[rows], rows == rows[0], gap_lengths, None, [])


@pytest.fixture(scope="module")
def pendulum():
    return load_family("pendulum")


def test_length_outside_the_declared_range_is_found_and_repeatable(pendulum):
    reports = []
    log = record_pendulum(l=8.0)
    result, fits = fit_logs(pendulum, log, on_progress=reports.append)
    length = fits["length"]
    assert 7.9 < length.training_range[0] < length.interval[0] < length.interval[1] < length.training_range[1] < 8.1
    assert length.is_outside_declared_range
    assert "outside" in length.note
    assert result.explains_data
    assert result.logs[0].rms_errors == pytest.approx(0.01, rel=0.15)
    fractions = [report.fraction for report in reports]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert fit_logs(pendulum, log)[1] == fits


@pytest.mark.slow
def test_intervals_contain_the_true_length_at_their_stated_rate(pendulum):
    lengths = np.random.default_rng(0).uniform(0.6, 6, 12)
    fits = [fit_logs(pendulum, record_pendulum(100, 0.03, seed, l=value))[1] for seed, value in enumerate(lengths)]
    low, high = np.transpose([fit["length"].interval for fit in fits])
    assert np.sum((low <= lengths) & (lengths <= high)) >= 9
    assert not ((low <= 1.1 * lengths) & (1.1 * lengths <= high)).any()


def test_estimate_and_interval_equal_those_of_least_squares():
    log = record_process()
    _, fits = fit_logs(create_family(PROCESS_RANGES, gymnasium=plants.Process), log)

    def compute_residuals(values):
        gain, tau = values
        return lfilter([0, 0, 0, 0, gain / tau], [1, 1 / tau - 1], log.actions[:, 0])[1:] - log.observations[1:, 0]

    expected = least_squares(compute_residuals, [2, 8])
    deviations = np.sqrt(np.diag(np.linalg.inv(expected.jac.T @ expected.jac)) * np.mean(expected.fun**2))
    for name, value, deviation in zip(PROCESS_RANGES, expected.x, deviations, strict=True):
        assert fits[name].value == pytest.approx(value, abs=0.05 * deviation)
        assert np.ptp(fits[name].interval) / 2 == pytest.approx(1.645 * deviation, rel=0.05)


def test_stepwise_and_inert_attributes_beside_a_random_set_point():
    family = create_family(PROCESS_RANGES | {"dead_time": (0, 10), "unused": (0, 2)}, gymnasium=plants.Process)
    result, fits = fit_logs(family, record_process(seed=5, dead_time=6.0))
    assert result.is_fitted_observation.tolist() == [True, False, False]
    assert fits["gain"].value == pytest.approx(2, rel=0.01)
    assert round(fits["dead_time"].value) == 6
    assert 5 < fits["dead_time"].interval[0] < 6 < fits["dead_time"].interval[1] < 7
    assert not fits["unused"].is_identifiable
    assert fits["unused"].training_range == (0, 2)


def test_delay_noise_and_confounded_parameters_with_gaps():
    ranges = {"length": (0.5, 6), "mass": (0.5, 2), "action.gain": (0.5, 1), "action.delay": (0, 2)}
    family = create_family(ranges | {"observation.noise": (0, 0.1)}, jax="pendulum")
    log = select_rows(record_pendulum(500, 0.02, delay=3, l=1.3, m=1.5), np.r_[:200, 230:500])
    result, fits = fit_logs(family, log)
    assert fits["action.delay"].interval == (3, 3)
    assert fits["length"].value == pytest.approx(1.3, rel=0.005)
    assert fits["observation.noise"].value == pytest.approx(0.02, rel=0.1)
    assert [fit.name for fit in result.parameters if not fit.is_identifiable] == ["mass", "action.gain"]
    assert fits["mass"].training_range == (0.5, 2)
    assert result.correlations[1, 2] > 0.99
    assert 200 in result.logs[0].segment_starts
    assert result.logs[0].steps[200] == 230


def test_puck_starts_at_rest_so_the_shot_shows_its_mass():
    mass, deceleration, impulse = 1.2, 0.3 * 9.81, 2.0
    times = np.minimum(0.1 * np.arange(12), impulse / mass / deceleration)
    speeds = (impulse / mass - deceleration * times) * (times > 0)
    positions = impulse / mass * times - deceleration * times**2 / 2
    log = create_log(np.column_stack([positions, speeds, np.ones(12), times == 0]), np.full((12, 1), impulse))
    _, fits = fit_logs(load_family("puck"), log)
    assert (fits["mass"].value, fits["friction"].value) == pytest.approx((1.2, 0.3), rel=1e-3)


def test_unstable_system_in_closed_loop():
    env = gymnasium.make("CartPole-v1").unwrapped
    env.length, env.polemass_length = 0.7, 0.07
    observations, actions = [env.reset(seed=0)[0]], []
    for dither in np.random.default_rng(0).normal(0, 0.3, 400):
        actions.append(int(observations[-1] @ [0.1, 0.3, 8, 2] + dither > 0))
        observations.append(env.step(actions[-1])[0])
    log = create_log(np.array(observations[:-1]), np.array(actions), 0.005)
    result, fits = fit_logs(create_family({"length": (0.2, 1.5)}, jax="cartpole"), log)
    assert fits["length"].value == pytest.approx(0.7, rel=0.01)
    assert len(result.logs[0].segment_starts) > 4
    _, fits = fit_logs(load_family("cartpole"), log)  # scaling both masses and the force changes nothing
    assert [name for name, fit in fits.items() if fit.is_identifiable] == ["length"]
    assert fits["pole_mass"].training_range == (0.05, 0.5)


@pytest.mark.parametrize("values", [{"delay": 4}, {"l": 3.0, "m": -1.0}])
def test_wrong_model_is_reported(pendulum, values):
    result, _ = fit_logs(pendulum, record_pendulum(**values))
    assert not result.explains_data
    assert "does not explain log0" in result.notes[0]


def test_held_out_log_does_not_change_the_fit(pendulum):
    log = record_pendulum(l=3.0)
    same, fits = fit_logs(pendulum, log, held_out_logs={"other": record_pendulum(seed=1, l=3.0)})
    different, other_fits = fit_logs(pendulum, log, held_out_logs={"other": record_pendulum(seed=1, l=5.0)})
    assert fits == other_fits
    assert same.logs[1].is_held_out
    assert same.logs[1].rms_errors.max() < 0.012
    assert same.explains_data
    assert not different.explains_data


def test_outliers_are_ignored_and_a_motionless_log_identifies_nothing(pendulum):
    log = record_pendulum(l=3.0)
    log.observations[[50, 200], 2] = 40
    result, fits = fit_logs(pendulum, log)
    assert result.explains_data
    assert fits["length"].value == pytest.approx(3, rel=0.002)
    _, fits = fit_logs(pendulum, create_log(np.tile([-1.0, 0, 0], (200, 1)), np.zeros((200, 1)), 0.01))
    assert not fits["length"].is_identifiable


def test_interval_covers_the_differences_between_logs():
    family = create_family(PROCESS_RANGES, gymnasium=plants.Process)
    _, equal = fit_logs(family, *(record_process(seed) for seed in range(3)))
    _, different = fit_logs(family, *(record_process(seed, gain=gain) for seed, gain in enumerate((1.9, 2.0, 2.1))))
    assert np.ptp(equal["gain"].interval) < 0.02
    assert 1.6 < different["gain"].interval[0] < 1.9
    assert 2.1 < different["gain"].interval[1] < 2.4


@pytest.mark.parametrize(("gain", "is_explained"), [(1.8, True), (1.4, False)])
def test_small_difference_between_runs_is_not_a_wrong_model(gain, is_explained):
    actions = create_stairs(1, 100, 12, 0.6, 1)
    log = record_log(plants.Process(), actions, gain=gain)
    family = create_family(PROCESS_RANGES, gymnasium=plants.Process)
    result, _ = fit_logs(family, record_process(), held_out_logs={"other": log})
    assert result.explains_data == is_explained
    assert ("differs between runs" in result.notes[0]) == is_explained


class Oven(gymnasium.Env):
    """A first-order lag that starts at the ambient temperature. Its sensor rounds to `resolution`, unless that is 0."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    gain, tau, ambient, resolution = 30.0, 15.0, 21.0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.ambient
        return self.observe(), {}

    def step(self, action):
        self.temperature += (self.ambient + self.gain * float(action[0]) - self.temperature) / self.tau
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        error = math.remainder(self.temperature, self.resolution) if self.resolution else 0
        return np.array([self.temperature - error], np.float32)


class RoundingOven(Oven):
    resolution = 0.3


OVEN_RANGES = {"gain": (15, 50), "tau": (5, 40), "ambient": (15, 28)}


def test_step_tests_keep_the_start_at_rest_that_identifies_the_gain():
    logs = [
        record_log(Oven(), np.ones((80, 1), np.float32), 0.05, seed, gain=gain)
        for seed, gain in enumerate((28.0, 30.0, 32.0, 33.0))
    ]
    family = create_family(OVEN_RANGES, ("ambient",), gymnasium=Oven)
    result, fits = fit_logs(family, *logs[:3], held_out_logs={"other": logs[3]})
    assert fits["gain"].is_identifiable
    assert 22 < fits["gain"].interval[0] < 28 < 32 < fits["gain"].interval[1] < 38
    assert result.logs[3].rms_errors[0] > 0.3  # a fitted start would hide the other gain


@pytest.mark.parametrize("env_type", [Oven, RoundingOven])
def test_noise_free_rounded_log_gives_intervals_that_contain_the_true_values(env_type):
    log = record_log(env_type(), create_stairs(0, 150, 30, 0, 1), resolution=env_type.resolution or 0.001)
    _, fits = fit_logs(create_family(OVEN_RANGES, gymnasium=env_type), log)
    for name, fit in fits.items():
        expected = getattr(Oven, name)
        assert fit.value == pytest.approx(expected, rel=0.02)
        assert fit.interval[0] < expected < fit.interval[1]
        assert np.ptp(fit.training_range) > 0.0019 * expected


def test_wide_interval_stays_near_the_declared_range():
    log = record_log(Oven(), create_stairs(0, 60, 10, 0, 1), noise=13.0, tau=4.0)
    _, fits = fit_logs(create_family({"tau": (3, 40)}, gymnasium=Oven), log)
    assert fits["tau"].is_identifiable
    assert fits["tau"].training_range[0] == pytest.approx(min(3, fits["tau"].value) / 2)


def test_per_log_values_with_a_random_reset_and_hidden_state():
    family = create_family({"gain": (0.3, 1), "room": (17, 26)}, ("room",), gymnasium=plants.Heater)
    logs = [
        record_log(plants.Heater(), create_stairs(seed, 200, 50, 0, 100, 2), 0.02, seed + 100, room=room)
        for seed, room in enumerate((19.0, 23.0, 25.0))
    ]
    result, fits = fit_logs(family, *logs[:2], held_out_logs={"third": logs[2]})
    assert fits["gain"].value == pytest.approx(0.6, rel=0.005)
    assert fits["room"].per_log_values == pytest.approx((19, 23), abs=0.1)
    assert result.logs[2].per_log_values["room"] == pytest.approx(25, abs=0.1)


def test_initial_state_parameter_is_fitted_through_reset():
    family = create_family({"pump": (0.01, 0.15), "upper_start": (2, 10)}, ("upper_start",), gymnasium=plants.Tanks)
    _, fits = fit_logs(family, record_log(plants.Tanks(), create_stairs(0, 200, 40, 0.5, 5), 0.01, upper_start=3.0))
    assert fits["upper_start"].value == pytest.approx(3, abs=0.05)


@pytest.mark.slow
def test_log_that_starts_in_motion_overrides_a_fixed_reset():
    log = select_rows(record_log(plants.Axis(), create_stairs(0, 700, 150, 1, 4), 1e-6), np.arange(300, 700))
    result, fits = fit_logs(create_family({"mass": (40, 200)}, gymnasium=plants.Axis), log)
    assert fits["mass"].value == pytest.approx(95, rel=0.005)
    assert any("do not start in the state" in note for note in result.notes)


class OpaqueLag(gymnasium.Env):
    """A first-order lag whose state is a string, which Feeler cannot set."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    tau = 30.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.text = repr(self.np_random.uniform(-3, 3))
        return np.array([float(self.text)]), {}

    def step(self, action):
        self.text = repr(float(self.text) + (float(action[0]) - float(self.text)) / self.tau)
        return np.array([float(self.text)]), 0.0, False, False, {}


class OpaqueLagWithHook(OpaqueLag):
    def start_from_observation(self, observation):
        self.text = repr(float(observation[0]))


def test_state_that_cannot_be_set_needs_the_hook():
    log = record_log(OpaqueLag(), create_stairs(0, 100, 20, -1, 1), 0.005, seed=4, tau=25.0)
    with pytest.raises(InputError, match="start_from_observation"):
        fit_logs(create_family({"tau": (10, 50)}, gymnasium=OpaqueLag), log)
    _, fits = fit_logs(create_family({"tau": (10, 50)}, gymnasium=OpaqueLagWithHook), log)
    assert fits["tau"].value == pytest.approx(25, rel=0.01)


def test_random_disturbances_are_refused():
    class DisturbedProcess(plants.Process):
        def __init__(self):
            super().__init__()
            self.disturbance = 2.0

    with pytest.raises(InputError, match="random disturbances"):
        fit_logs(create_family(PROCESS_RANGES, gymnasium=DisturbedProcess), record_process())


class TipPosition(feeler.Objective):
    frame_skip = 2

    def observe(self, world, memo):
        return world.site("tip")[:, :1]

    def reward(self, world, memo, action):
        return world.qpos[:, 0]


def test_mjcf_model_with_a_hidden_velocity(tmp_path):
    model = mujoco.MjModel.from_xml_string(ARM_XML.format(damping=0.08))
    data = mujoco.MjData(model)
    data.qpos[0], data.qvel[0] = 0.3, 2.0
    actions, observations = create_stairs(0, 150, 15, -0.5, 0.5), []
    for action in actions:
        mujoco.mj_forward(model, data)
        observations.append(data.site_xpos[0, :1].copy())
        data.ctrl[:] = action
        mujoco.mj_step(model, data, 2)
    (tmp_path / "arm.xml").write_text(ARM_XML.format(damping=0.05))
    family = create_family(
        {"joint.hinge.damping": (0.01, 0.2)}, mujoco=str(tmp_path / "arm.xml"), objective=TipPosition
    )
    result, fits = fit_logs(family, create_log(np.array(observations), actions, 0.001))
    assert fits["joint.hinge.damping"].value == pytest.approx(0.08, rel=0.01)
    assert result.logs[0].rms_errors[0] < 0.0012


@pytest.mark.slow
def test_gymnasium_pendulum_needs_no_hook():
    family = create_family({"l": (0.5, 6), "m": (0.5, 2)}, gymnasium="Pendulum-v1")
    _, fits = fit_logs(family, record_pendulum(seed=3, l=1.3, m=1.2))
    assert (fits["l"].value, fits["m"].value) == pytest.approx((1.3, 1.2), rel=0.01)


def test_limits_keep_the_sign_and_what_the_simulator_accepts():
    family = create_family({"length": (1, 2), "action.delay": (1, 2), "observation.bias": (-1, 1)}, jax="pendulum")
    length, delay, bias = (find_limits(family, parameter) for parameter in family.parameter_space.parameters)
    assert 0 < length[0] < 0.01
    assert delay == (0, 500)
    assert bias[0] < -100


def test_invalid_requests_are_refused(pendulum):
    with pytest.raises(InputError, match="nothing to fit"):
        fit_logs(pendulum.pin_task({"length": 1}), record_pendulum(20))
    with pytest.raises(InputError, match="log0 has 3 rows"):
        fit_logs(pendulum, record_pendulum(3))
    with pytest.raises(InputError, match="101 logs"):
        fit_logs(pendulum, *[record_pendulum(20)] * 101)


@pytest.mark.parametrize("pole", [0.0, 0.5, 0.9])
def test_correlation_time_of_an_autoregressive_series(pole):
    series = lfilter([1], [1, -pole], np.random.default_rng(0).normal(size=(50_000, 1)), axis=0)
    assert estimate_correlation_times(series)[0] == pytest.approx((1 + pole) / (1 - pole), rel=0.15)


def test_per_log_is_serialized_only_when_set():
    assert "per_log" not in ParameterConfig(range=(0.0, 1.0)).model_dump()
    assert ParameterConfig(range=(0.0, 1.0), per_log=True).model_dump()["per_log"]
