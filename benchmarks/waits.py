"""Measure the wall time of each command, on small and large families. Use an idle machine (Linux).

    python benchmarks/waits.py [commands] [methods] [scaling] [start]

`commands` measures every command on each family; `methods`, each phase of each method; `scaling`, jobs at their usual
size and at ten times that; `start`, the time to the end of the first update, without and with JAX's cache.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import feeler
from feeler.reports.tables import print_table

ANT_PARAMETERS = (
    "body.*.mass",
    "joint.hip_*.damping",
    "joint.ankle_*.damping",
    "joint.hip_*.armature",
    "joint.ankle_*.armature",
    "gravity",
)
UNCACHED_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
_directory_names = (f"run-{index}" for index in itertools.count())


class ResourceUsage(NamedTuple):
    """The wall time and the peak memory of a process."""

    seconds: float
    gigabytes: float


class PhaseSpeed(NamedTuple):
    """The duration of a phase's first iteration, which compiles, and the speed of its other iterations."""

    first_iteration_seconds: float
    steps_per_second: float


def format_parameters(names):
    """Return a `[parameters]` table that scales each of `names`."""
    return "[parameters]\n" + "".join(f'"{name}" = {{ scale = [0.5, 2] }}\n' for name in names)


def format_springs_family(mass_count, step_seconds=0.0):
    """Return a family file for `Springs`, whose observation size is twice `mass_count`."""
    return (
        f'gymnasium = "{Path(__file__).with_name("systems.py")}:Springs"\nhorizon = 50\n'
        f"arguments = {{ mass_count = {mass_count}, step_seconds = {step_seconds} }}\n"
        + format_parameters(["stiffness", "damping"])
    )


FAMILIES = {
    "pendulum": ('base = "pendulum"', 600_000),
    "hopper": ('base = "hopper"', 80_000),
    "ant, 30 parameters": ('base = "ant"\nhorizon = 100\n' + format_parameters(ANT_PARAMETERS), 50_000),
    "Python, 300 observations": (format_springs_family(150), 80_000),
    "Python, 1 ms a step": (format_springs_family(4, 0.001), 25_000),
}
"""A family file, and a budget of a few default iterations."""


def measure_python(*arguments):
    """Run the interpreter with `arguments`, and return its `ResourceUsage`."""
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=UNCACHED_ENVIRONMENT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return ResourceUsage(time.perf_counter() - start_time, usage.ru_maxrss / 2**20)


def measure_command(name, *arguments):
    """Run `feeler name` with `arguments`, and return its `ResourceUsage`."""
    flags = ["--quiet", "--no-report"] if name in ("train", "refine") else []
    return measure_python("-m", "feeler", name, *arguments, *flags)


def read_phase_speeds(run_directory):
    """Return the `PhaseSpeed` of each phase of a run, by name."""
    speeds = {}
    phase_start_seconds = 0
    for phase, group in itertools.groupby(feeler.Run.open(run_directory).metrics(), lambda row: row["phase"]):
        rows = list(group)
        rate = (rows[-1]["step"] - rows[0]["step"]) / (rows[-1]["seconds"] - rows[0]["seconds"]) if rows[1:] else 0
        speeds[phase] = PhaseSpeed(rows[0]["seconds"] - phase_start_seconds, rate)
        phase_start_seconds = rows[-1]["seconds"]
    return speeds


def write_random_log(run_directory, row_count):
    """Write log.csv, with `row_count` random observations and actions for the family of a run."""
    spaces = feeler.Run.open(run_directory).family().spaces
    header = [f"observation.{index}" for index in range(spaces.observations.size)]
    header += [f"action.{index}" for index in range(spaces.actions.size)]
    values = np.random.default_rng(0).uniform(-0.3, 0.3, (row_count, len(header)))
    np.savetxt("log.csv", values, "%.5f", ",", header=",".join(header), comments="")


def measure_family_commands(family_name):
    """Run every command on one of `FAMILIES`, and return its column of the table, by row heading."""
    family_text, steps = FAMILIES[family_name]
    Path("family.toml").write_text(family_text)
    run = next(_directory_names)
    size_options = [] if family_name == "pendulum" else ["--set", "learner.envs=64"]
    usages = {"check": measure_command("check", "family.toml")}
    usages["train"] = measure_command("train", "family.toml", "--steps", steps, "--out", run, *size_options)
    write_random_log(run, 10_000)
    command_options = {
        "eval": ["--split", "test"],
        "refine": ["--task", "action.gain=1", "--steps", 8192, "--out", next(_directory_names)],
        "estimate": ["--log", "log.csv"],
        "export": ["--onnx", "agent.onnx"],
        "report": [],
        "render": ["--out", "video.gif"],
    }
    for name, options in command_options.items():
        usages[name] = measure_command(name, run, *options)
    usages["load"] = measure_python("-c", f"import feeler; feeler.load('{run}')")
    return {f"{name}, s": f"{usage.seconds:.1f}" for name, usage in usages.items()} | {
        "training's steps/s": f"{read_phase_speeds(run)['policy'].steps_per_second:,.0f}",
        "training's GB": f"{usages['train'].gigabytes:.2f}",
    }


def benchmark_commands():
    """Print the wall time of every command on each family."""
    columns = {}
    for name in FAMILIES:
        columns[name] = measure_family_commands(name)
        print(name, columns[name], file=sys.stderr)
    rows = [[heading, *(column[heading] for column in columns.values())] for heading in columns["pendulum"]]
    print_table(["", *columns], rows)


def benchmark_methods():
    """Print the speed of each phase of each method."""
    rows = []
    for method in feeler.list()["methods"]:
        run = next(_directory_names)
        measure_command("train", "pendulum", "--method", method, "--steps", "1M", "--out", run)
        for phase, speed in read_phase_speeds(run).items():
            rows.append([method, phase, f"{speed.first_iteration_seconds:.1f}", f"{speed.steps_per_second:,.0f}"])
    print_table(["method", "phase", "first iteration, s", "then steps/s"], rows, text_columns=2)


def benchmark_scaling():
    """Print the wall time and the memory of several jobs, at two sizes."""

    def measure_training(family, steps, env_count):
        options = ["--steps", steps, "--out", next(_directory_names), "--set", f"learner.envs={env_count}"]
        return measure_command("train", family, *options)

    def scale_env_count(factor):
        return measure_training("pendulum", 50_000 * factor, 256 * factor)

    def scale_observation_size(factor):
        Path("family.toml").write_text(format_springs_family(15 * factor))
        return measure_training("family.toml", 50_000, 64)

    def scale_episode_count(factor):
        return measure_command("eval", "base", "--split", "test", "--episodes", 4096 * factor)

    def scale_log_length(factor):
        write_random_log("base", 100_000 * factor)
        return measure_command("estimate", "base", "--log", "log.csv")

    measure_command("train", "pendulum", "--steps", "200k", "--out", "base")
    jobs = {
        "256 environments, 3 rollouts": scale_env_count,
        "30 observations": scale_observation_size,
        "4,096 episodes of eval": scale_episode_count,
        "a log of 100,000 rows": scale_log_length,
    }
    rows = [[name, *(f"{value:.2f}" for factor in (1, 10) for value in job(factor))] for name, job in jobs.items()]
    print_table(["job", "s", "GB", "ten times: s", "GB"], rows)


def measure_first_update(family, method, environment):
    """Return the seconds from starting `feeler train`, with the variables `environment`, to its first logged row."""
    run = Path(next(_directory_names))
    command = [sys.executable, "-m", "feeler", "train", family, "--method", method, "--quiet", "--out", run]
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=environment) as process:
        while not (run / "metrics.jsonl").exists() and process.poll() is None:
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        process.kill()
    return seconds


def benchmark_start():
    """Print the time to the first update, with an empty and with a filled compilation cache."""
    rows = []
    for family, method in (("pendulum", "adapt"), ("pendulum", "blind"), ("hopper", "adapt")):
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(next(_directory_names)).resolve())}
        rows.append([family, method, *(f"{measure_first_update(family, method, environment):.1f}" for _ in range(2))])
    print_table(["family", "method", "cold, s", "cached, s"], rows, text_columns=2)


BENCHMARKS = {
    "commands": benchmark_commands,
    "methods": benchmark_methods,
    "scaling": benchmark_scaling,
    "start": benchmark_start,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for benchmark_name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[benchmark_name]()
