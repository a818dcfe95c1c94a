"""Kill runs at random times, resume them, and compare with uninterrupted runs: python studies/kills.py DIR"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import feeler

COMMON_OPTIONS = "--set learner.hidden=16 checkpoint_seconds=0.1"
METHOD_OPTIONS = {
    "adapt": "pendulum-wide --selector gp-progress --steps 300k --set belief.hidden=16",
    "al-epi": "pendulum --steps 200k --set predictor.updates=200 predictor.hidden=16",
    "epi": "puck --steps 200k --set predictor.updates=200 predictor.hidden=16",
    "posec": "puck --steps 400k --set base.policies=4",
    "lstm": "cartpole --selector alp-gmm --steps 300k --set lstm.size=8",
    "rma": "pendulum --selector doraemon --steps 300k",
    "osi": "puck --steps 300k",
    "history": "hopper --selector adr --steps 30k",
    "blind": "pusher --steps 40k",
    "oracle": "striker-epi --steps 40k",
}
KILLS_PER_RUN = 5


def start_command(*arguments):
    """Start `feeler` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", "feeler", *map(str, arguments), "--quiet", "--no-report"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def start_training(method, output_directory):
    """Start training `method` in a subprocess."""
    options = f"{METHOD_OPTIONS[method]} {COMMON_OPTIONS}".split()
    return start_command("train", *options, "--method", method, "--out", output_directory)


def train_with_kills(method, output_directory, row_indices, rng):
    """Kill and resume a run shortly after it logs each of `row_indices`. Return the number of live processes killed."""
    process = start_training(method, output_directory)
    kill_count = 0
    for row_index in row_indices:
        while len(feeler.Run(output_directory).metrics()) <= row_index and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        kill_count += process.poll() is None
        process.kill()
        process.wait()
        process = start_command("resume", output_directory)
    assert process.wait() == 0
    return kill_count


def read_weights(run_directory):
    """Return the content of a run's weights file."""
    return (run_directory / "agent.safetensors").read_bytes()


def main():
    output_directory = Path(sys.argv[1])
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(output_directory / "compiled")
    rng = random.Random(0)
    kill_count = 0
    mismatch_count = 0
    for method in METHOD_OPTIONS:
        reference_directory = output_directory / method / "uninterrupted"
        resumed_directory = output_directory / method / "resumed"
        assert start_training(method, reference_directory).wait() == 0
        rows = feeler.Run(reference_directory).metrics()
        row_indices = sorted(rng.sample(range(len(rows) - 4), KILLS_PER_RUN))
        kill_count += train_with_kills(method, resumed_directory, row_indices, rng)
        is_identical = read_weights(reference_directory) == read_weights(resumed_directory)
        mismatch_count += not is_identical
        phases = ", ".join(rows[index]["phase"] for index in row_indices)
        print(f"{method}: killed in {phases}; {'identical' if is_identical else 'DIFFERENT'} weights", flush=True)
    print(f"{kill_count} kills; {mismatch_count} of {len(METHOD_OPTIONS)} runs differ.")
    sys.exit(bool(mismatch_count))


if __name__ == "__main__":
    main()
