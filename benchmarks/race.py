"""Measure the wall time from a cold start to a target score, for Feeler and peer libraries. Use an idle machine.

    python benchmarks/race.py [pendulum] [hopper] [--only SBX ...] [--seed K]

Feeler's time is that of the whole `feeler train --no-report`, with the smallest of a few budgets that passes. Each peer
gets the same randomized family and that run's tuned learner settings, and is timed until it first passes. Its timeout
is four times Feeler's time. On the pendulum, a feedforward peer also runs with the last action and observation change.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import feeler
from feeler.evaluation.sampling import sample_trials
from feeler.reports.tables import format_number, print_table
from feeler.simulators.builtin.pendulum import Pendulum
from feeler.simulators.rng import BatchRNG

TARGETS = {"pendulum": {"short": 0.95, "medium": 0.90, "long": 0.60}, "hopper": {"test": 2000}}
BUDGETS = {"pendulum": ["900k", "1200k", "1600k", "2M", "3M"], "hopper": ["2500k", "4M", "6M"]}
PEERS = {
    "pendulum": [
        *((peer, use_history) for peer in ("Rejax", "SBX", "SB3") for use_history in (False, True)),
        ("RecurrentPPO", False),
    ],
    "hopper": [(peer, False) for peer in ("SBX", "SB3", "RecurrentPPO")],
}
EPISODE_COUNTS = {"pendulum": 512, "hopper": 256}
TIMEOUT_FACTOR = 4
UNCACHED_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}


def time_feeler(family_name, seed, output_directory):
    """Return the first run that passes (or else the last), its metrics by split, and its result."""
    targets = TARGETS[family_name]
    for steps in BUDGETS[family_name]:
        command = [sys.executable, "-m", "feeler", "train", family_name, "--steps", steps, "--seed", str(seed)]
        command += ["--quiet", "--no-report", "--out", output_directory / steps]
        start_time = time.perf_counter()
        subprocess.run(command, env=UNCACHED_ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        run = feeler.Run.open(output_directory / steps)
        splits = {}
        for split in targets:
            splits |= feeler.eval(run, split=split, episodes=EPISODE_COUNTS[family_name])["splits"]
        scores = {split: metrics.get("score", metrics["mean"]) for split, metrics in splits.items()}
        passed = all(scores[split] >= target for split, target in targets.items())
        if passed:
            break
    return run, splits, {"seconds": seconds, "steps": run.steps, "passed": passed, "scores": scores}


def describe_pendulum_trials(family, split, metrics):
    """Return the lengths and initial states that `feeler.eval` used, with the neutral and the optimal return."""
    trials = sample_trials(family, split, family.get_split(split), EPISODE_COUNTS["pendulum"], seed=0)
    initial_states = Pendulum().start(BatchRNG(trials.seeds, np.zeros_like(trials.seeds)))
    return {
        "lengths": trials.tasks[:, 0].tolist(),
        "initial_states": initial_states.tolist(),
        "idle": metrics["idle"],
        "optimum": metrics["optimum"],
    }


def time_peer(python, request):
    """Run peer_race.py on `request` with the interpreter `python`, and return its result."""
    process = subprocess.run(
        [python, Path(__file__).with_name("peer_race.py")],
        input=json.dumps(request | {"start_time": time.time()}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=UNCACHED_ENVIRONMENT,
    )
    return json.loads(process.stdout.splitlines()[-1])


def time_libraries(family_name, options, output_directory):
    """Yield the label and the result of Feeler, and then of each peer."""
    run, splits, result = time_feeler(family_name, options.seed, output_directory)
    yield "Feeler", result
    request = {
        "family": family_name,
        "seed": options.seed,
        "targets": TARGETS[family_name],
        "timeout": TIMEOUT_FACTOR * result["seconds"],
        "learner": run.config["settings"]["learner"],
    }
    if family_name == "pendulum":
        family = run.family()
        request["trials"] = {split: describe_pendulum_trials(family, split, splits[split]) for split in splits}
    for peer, use_history in PEERS[family_name]:
        if not options.only or peer in options.only:
            label = f"{peer}, with history" if use_history else peer
            yield label, time_peer(options.peers, request | {"peer": peer, "use_history": use_history})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(TARGETS))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the interpreter that has the peers")
    parser.add_argument("--only", nargs="*", help="a subset of the peers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    for family_name in options.families:
        with tempfile.TemporaryDirectory() as directory:
            for label, result in time_libraries(family_name, options, Path(directory)):
                outcome = "passed" if result["passed"] else "stopped"
                scores = " / ".join(map(format_number, result["scores"].values()))
                rows.append([family_name, label, outcome, f"{result['seconds']:.1f}", f"{result['steps']:,}", scores])
                print(*rows[-1], file=sys.stderr)
    print_table(["family", "library", "outcome", "seconds", "steps", "scores"], rows, text_columns=3)


if __name__ == "__main__":
    main()
