"""Measure the steps per second of Feeler, peer libraries and the bare simulator in one run. Use an idle machine.

    make benchmark
    python benchmarks/throughput.py --peers .venv-peers/bin/python [CASE ...]

All train separate 64-64 tanh actor and critic networks with PPO, on rollouts of 8,192 steps, in minibatches of 1,024
for 4 epochs; a recurrent actor has 64 LSTM units before them. Compilation is excluded. Feeler trains on the randomized
family, with its logs and checkpoints; the peers train on the nominal environment. If a peer has several layouts, the
fastest counts. POSEC's searches have their default sizes. Each value is the median of interleaved repeats.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import feeler
from feeler.reports.tables import print_table

ENV_COUNT = 256
ROLLOUT_SIZE = 8192
LEARNER_SETTINGS = {
    "envs": ENV_COUNT,
    "rollout_steps": ROLLOUT_SIZE // ENV_COUNT,
    "minibatch": 1024,
    "epochs": 4,
    "activation": "tanh",
}
POSEC_SETTINGS = {
    "pretrain.steps": 0,
    "base.steps": 20_000,
    "weights.steps": 300_000,
    "calibration.steps": 340_000,
    "search.evaluations": 80,
}
ACROBOT = {"gymnasium": "Acrobot-v1", "parameters": {"LINK_MASS_*": {"scale": [0.5, 2]}}}
SWIMMER = {"gymnasium": "Swimmer-v5", "parameters": {"body.*.mass": {"scale": [0.5, 2]}}}
PEER_LAYOUTS = {
    "SBX": [("sbx", 128), ("sbx-subprocess", 8)],
    "Rejax": [("rejax", 128), ("rejax", 512)],
    "RecurrentPPO": [("recurrent", 32), ("recurrent", 256)],
}
"""The variants in peer_throughput.py and the environment counts to try."""
RANDOM_EPISODE_LENGTHS = {"hopper": 25, "pusher": 100}


class Case(NamedTuple):
    """Feeler's family, settings and method; the peers' Gymnasium id; and the peers, or "bare" for the simulator."""

    family: str | dict
    settings: dict
    env_id: str
    baselines: tuple[str, ...] = ("SBX",)
    method: str = "blind"


def create_ppo_settings(steps):
    """Return `LEARNER_SETTINGS` with a budget of `steps`."""
    return {"steps": steps, "learner": LEARNER_SETTINGS}


CASES = {
    "pendulum": Case("pendulum", create_ppo_settings(2_000_000), "Pendulum-v1", ("SBX", "Rejax")),
    "hopper": Case("hopper", create_ppo_settings(200_000), "Hopper-v5", ("SBX", "bare")),
    "pusher": Case("pusher", create_ppo_settings(300_000), "Pusher-v5", ("SBX", "bare")),
    "acrobot": Case(ACROBOT, create_ppo_settings(300_000), "Acrobot-v1"),
    "swimmer": Case(SWIMMER, create_ppo_settings(150_000), "Swimmer-v5"),
    "lstm": Case("pendulum", create_ppo_settings(500_000), "Pendulum-v1", ("RecurrentPPO",), "lstm"),
    "posec": Case("pusher", POSEC_SETTINGS, "Pusher-v5", ("bare",), "posec"),
}


def measure_feeler(case_name):
    """Return the steps per second of each benchmarked phase, and the peak memory in gigabytes."""
    case = CASES[case_name]
    with tempfile.TemporaryDirectory() as directory:
        options = {"method": case.method, "settings": case.settings, "progress": False, "report": False}
        metrics = feeler.train(case.family, out=directory, **options).metrics()
    rates = {}
    for phase in ("policy", "weights", "calibration"):
        # The identifier's experiments end the policy phase, and update no policy.
        if rows := [row for row in metrics if row["phase"] == phase and ("kl" in row or phase != "policy")]:
            label = case_name if phase == "policy" else f"{case_name}, {phase} search"
            rates[label] = (rows[-1]["step"] - rows[1]["step"]) / (rows[-1]["seconds"] - rows[1]["seconds"])
    kilobytes = sum(resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return rates, kilobytes / 2**20


def measure_bare_simulator(family_name, seconds):
    """Return the steps per second of `mujoco.batch` under random actions, with a random policy's episode length."""
    from mujoco.batch import Batch

    from feeler.families.loader import load_family

    backend = load_family(family_name).backend.inner
    model = backend.source.model
    batch = Batch(model, ENV_COUNT)
    episode_length = RANDOM_EPISODE_LENGTHS[family_name]
    actions = np.random.default_rng(0).uniform(*model.actuator_ctrlrange.T, (episode_length, ENV_COUNT, model.nu))
    start_time = time.perf_counter()
    step_count = 0
    while time.perf_counter() - start_time < seconds:
        batch.reset()
        for action in actions:
            batch.ctrl = action
            batch.step(nstep=backend.objective.frame_skip)
        step_count += episode_length * ENV_COUNT
    return step_count / (time.perf_counter() - start_time)


def run_subprocess(*command):
    """Run `command`, and parse the last line of its output as JSON."""
    process = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def measure_peer(layouts, env_id, options):
    """Return the fastest of `layouts` on `env_id`, and its steps per second."""
    script = Path(__file__).with_name("peer_throughput.py")
    rates = {
        (variant, env_count): run_subprocess(options.peers, script, variant, env_id, env_count, options.seconds)
        for variant, env_count in layouts
    }
    return max(rates, key=rates.get), max(rates.values())


def measure_case(case_name, options):
    """Yield a table row for each of the case's phases and baselines."""
    case = CASES[case_name]
    layouts = dict(PEER_LAYOUTS)
    feeler_rates = []
    peak_gigabytes = 0
    baseline_rates = {baseline: [] for baseline in case.baselines}
    for _ in range(options.repeats):
        rates_by_label, gigabytes = run_subprocess(sys.executable, __file__, "--alone", case_name)
        feeler_rates.append(rates_by_label)
        peak_gigabytes = max(peak_gigabytes, gigabytes)
        for baseline in case.baselines:
            if baseline == "bare":
                rate = measure_bare_simulator(case.family, options.seconds)
            else:
                fastest_layout, rate = measure_peer(layouts[baseline], case.env_id, options)
                layouts[baseline] = [fastest_layout]  # Later repeats measure only this layout.
            baseline_rates[baseline].append(rate)
    for label in feeler_rates[0]:
        rate = median(rates_by_label[label] for rates_by_label in feeler_rates)
        for baseline in case.baselines:
            baseline_rate = median(baseline_rates[baseline])
            ratio = rate / baseline_rate
            yield [label, baseline, f"{rate:,.0f}", f"{baseline_rate:,.0f}", f"{ratio:.2f}", f"{peak_gigabytes:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the interpreter that has the peers")
    parser.add_argument("--seconds", type=float, default=3, help="the duration of each measurement of a peer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", choices=CASES, help="measure only Feeler, and print its rates and gigabytes")
    options = parser.parse_args()
    if options.alone:
        print(json.dumps(measure_feeler(options.alone)))
        return
    rows = [row for case_name in options.cases or CASES for row in measure_case(case_name, options)]
    print_table(["case", "baseline", "Feeler's steps/s", "baseline's", "ratio", "Feeler's GB"], rows, text_columns=2)


if __name__ == "__main__":
    main()
