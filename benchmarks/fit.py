"""Measure the time and the error of `feeler fit`, beside mujoco.sysid. Use an idle machine.

    python benchmarks/fit.py [arm-gentle] [arm-violent] [jax] [python] [--seeds N] [--peers PYTHON]

arm: seven parameters of fit_arm.xml from 2,000 noisy rows. Each seed draws the true values, the torques and the noise,
and every tool reads the same log. Gentle torques swing the arm; violent ones can turn it over, which is chaotic.
jax and python: ten parameters and 10,000 rows, on the built-in pendulum and on a plain Python environment.

A time is that of a whole process, with its imports and without a compilation cache. Feeler's includes writing the
family file and the page.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import mujoco
import mujoco.rollout
import numpy as np
import peer_fit
import tomlkit

import feeler
from feeler.reports.tables import print_table

DIRECTORY = Path(__file__).resolve().parent
UNCACHED_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
ARM_ROW_COUNT = 2000
LONG_ROW_COUNT = 10_000
SEGMENT_ROWS = 100
ARM_AMPLITUDES = {"arm-gentle": 0.25, "arm-violent": 1.0}


class LongCase(NamedTuple):
    """A family with ten parameters, and how its log is recorded."""

    simulator: dict
    parameters: dict
    """The lower bound, the upper bound and the true value, by name."""
    action_bounds: tuple
    hold_steps: int
    noise: float


LONG_CASES = {
    "jax": LongCase(
        {"jax": "pendulum", "period": 0.05},
        {
            "length": (0.5, 6.0, 2.3),
            "mass": (0.5, 2.0, 1.4),
            "gravity": (8.0, 12.0, 9.8),
            "max_torque": (1.0, 2.0, 1.5),
            "action.delay": (0, 4, 2),
            "action.gain": (0.5, 1.0, 0.9),
            "observation.bias.0": (-0.1, 0.1, 0.03),
            "observation.bias.1": (-0.1, 0.1, -0.05),
            "observation.bias.2": (-0.2, 0.2, 0.1),
            "observation.noise": (0.0, 0.05, 0.01),
        },
        action_bounds=([-2], [2]),
        hold_steps=10,
        noise=0.0,  # observation.noise adds it
    ),
    "python": LongCase(
        {"gymnasium": f"{DIRECTORY / 'fit_systems.py'}:Heaters", "period": 1.0},
        {
            "gain.0": (30.0, 100.0, 72.0),
            "gain.1": (20.0, 70.0, 33.0),
            "time_constant.0": (80.0, 260.0, 190.0),
            "time_constant.1": (80.0, 260.0, 110.0),
            "sensor_lag.0": (5.0, 35.0, 12.0),
            "sensor_lag.1": (5.0, 35.0, 24.0),
            "coupling": (0.1, 0.6, 0.22),
            "convection": (0.001, 0.02, 0.008),
            "ambient": (17.0, 26.0, 23.0),
            "action.delay": (0, 8, 3),
        },
        action_bounds=([0, 0], [1, 1]),
        hold_steps=150,
        noise=0.05,
    ),
}


def write_family(path, simulator, ranges):
    parameters = {name: {"range": list(bounds[:2])} for name, bounds in ranges.items()}
    path.write_text(tomlkit.dumps(simulator | {"parameters": parameters}))
    return path


def write_log(path, period, observations, actions):
    names = [f"observation.{index}" for index in range(observations.shape[1])]
    names += ["action"] if actions.shape[1] == 1 else [f"action.{index}" for index in range(actions.shape[1])]
    rows = np.column_stack([period * np.arange(len(actions)), observations, actions])
    np.savetxt(path, rows, "%.6f", ",", header=",".join(["time", *names]), comments="")
    return path


def sample_actions(rng, low, high, row_count, hold_steps):
    return rng.uniform(low, high, (row_count // hold_steps + 1, len(low))).repeat(hold_steps, axis=0)[:row_count]


def record_arm_log(path, amplitude, seed):
    """Write a log of the arm from MuJoCo alone, and return the true values."""
    rng = np.random.default_rng(seed)
    true_values = {name: rng.uniform(*bounds) for name, bounds in peer_fit.RANGES.items()}
    spec = mujoco.MjSpec.from_file(str(peer_fit.MODEL_PATH))
    for name, value in true_values.items():
        peer_fit.set_parameter(spec, name, value)
    model = spec.compile()
    actions = sample_actions(rng, [-amplitude] * 3, [amplitude] * 3, ARM_ROW_COUNT, 25)
    initial_state = np.zeros(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS))
    _, sensors = mujoco.rollout.rollout(model, mujoco.MjData(model), initial_state, actions)
    noise = rng.normal(0, [0.005] * 3 + [0.05] * 3, sensors[0].shape)
    write_log(path, model.opt.timestep, sensors[0] + noise, actions)
    return true_values


def record_long_log(path, family_path, case, seed):
    """Write a log of the `LongCase` from its own simulator, and return the true values."""
    rng = np.random.default_rng(seed)
    true_values = {name: values[2] for name, values in case.parameters.items()}
    actions = sample_actions(rng, *case.action_bounds, LONG_ROW_COUNT, case.hold_steps)
    with feeler.make(family_path, task=true_values) as env:
        observations = np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions[:-1])])
    write_log(path, case.simulator["period"], observations + rng.normal(0, case.noise, observations.shape), actions)
    return true_values


def create_fit_command(family_path, log_path):
    options = ["--log", log_path, "--out", log_path.with_suffix(".toml"), "--json", "--quiet"]
    return [sys.executable, "-m", "feeler", "fit", family_path, *options]


def measure_command(command, true_values):
    """Run a fit. Return its times, and the relative error and the coverage of each identifiable parameter."""
    start_time, start_cpu = time.perf_counter(), sum(os.times()[2:4])
    process = subprocess.run(command, env=UNCACHED_ENVIRONMENT, check=True, stdout=subprocess.PIPE)
    result = {"seconds": time.perf_counter() - start_time, "cpu_seconds": sum(os.times()[2:4]) - start_cpu}
    estimates = json.loads(process.stdout)["parameters"]
    pairs = [(true_values[name], item) for name, item in estimates.items() if item.get("identifiable", True)]
    return result | {
        "errors": [abs(estimate["value"] / true_value - 1) for true_value, estimate in pairs],
        "covered": [estimate["interval"][0] <= true_value <= estimate["interval"][1] for true_value, estimate in pairs],
    }


def measure_arm(directory, seed, name, peer_python):
    simulator = {"mujoco": str(peer_fit.MODEL_PATH.resolve()), "objective": f"{DIRECTORY / 'fit_systems.py'}:Arm"}
    family_path = write_family(directory / "arm.toml", simulator, peer_fit.RANGES)
    log_path = directory / f"{name}-{seed}.csv"
    true_values = record_arm_log(log_path, ARM_AMPLITUDES[name], seed)
    peer_command = [peer_python, DIRECTORY / "peer_fit.py", log_path]
    commands = {
        "feeler fit": create_fit_command(family_path, log_path),
        "mujoco.sysid, the whole log": peer_command,
        f"mujoco.sysid, segments of {SEGMENT_ROWS} rows": [*peer_command, str(SEGMENT_ROWS)],
    }
    return {tool: measure_command(command, true_values) for tool, command in commands.items()}


def measure_long_log(directory, seed, name):
    case = LONG_CASES[name]
    simulator = case.simulator | {"horizon": LONG_ROW_COUNT}
    family_path = write_family(directory / f"{name}.toml", simulator, case.parameters)
    log_path = directory / f"{name}-{seed}.csv"
    true_values = record_long_log(log_path, family_path, case, seed)
    return {"feeler fit": measure_command(create_fit_command(family_path, log_path), true_values)}


def format_results(results):
    errors, covered = (np.concatenate([result[key] for result in results]) for key in ("errors", "covered"))
    times = [f"{np.median([result[key] for result in results]):.1f}" for key in ("seconds", "cpu_seconds")]
    return [*times, f"{np.median(errors):.2%}", f"{errors.max():.2%}", f"{covered.sum()} of {len(covered)}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=[*ARM_AMPLITUDES, *LONG_CASES])
    parser.add_argument("--seeds", type=int, help="3 for the arm, and 1 for the other cases, by default")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the interpreter that has the peers")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for case in arguments.cases or [*ARM_AMPLITUDES, *LONG_CASES]:
            if case in ARM_AMPLITUDES:
                runs = [
                    measure_arm(Path(directory), seed, case, arguments.peers) for seed in range(arguments.seeds or 3)
                ]
            else:
                runs = [measure_long_log(Path(directory), seed, case) for seed in range(arguments.seeds or 1)]
            rows += [[case, tool, *format_results([run[tool] for run in runs])] for tool in runs[0]]
    header = ["case", "tool", "seconds", "CPU seconds", "median error", "worst error", "in the 90% interval"]
    print_table(header, rows, text_columns=2)


if __name__ == "__main__":
    main()
