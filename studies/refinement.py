"""Measure the return against the steps spent on one target task, from four initial agents.

    python studies/refinement.py DIR [SEED ...]        (the output directory of a posec-FAMILY study)

Each seed has a different target task, and every checkpoint is evaluated on the same initial states. The runs and their
curves are saved in DIR/refinement, and are reused.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import feeler
from feeler.runs.writer import open_run_writer

SCRATCH_STEPS = 2_000_000
REFINE_STEPS = 400_000
EPISODE_COUNT = 64
EVALUATION_STEPS = (0, 100_000, 200_000, 400_000, 1_000_000, 2_000_000)


def extract_base_policy(run, output_directory):
    """Save the first base policy of a POSEC run, which was trained on a random task, as a separate run."""
    mixture = feeler.Run.open(f"{run}@base").controller()
    one_hot_weights = np.eye(1, mixture.weights.shape[1], dtype=np.float32)
    with open_run_writer(output_directory) as writer:
        writer.create_run(run.config, overwrite=True, start=None)
        writer.finish_run(replace(mixture, weights=one_hot_weights), {})
    return feeler.Run(output_directory)


def evaluate_checkpoints(run, task, initial_run):
    """Return pairs of steps and mean return, for the last checkpoint at or before each of `EVALUATION_STEPS`."""
    steps = {max((step for step in run.checkpoints if step <= limit), default=0) for limit in EVALUATION_STEPS}
    curve = []
    for step in sorted(steps):
        agent = f"{run}@{step}" if step else initial_run
        if agent is not None:
            curve.append([step, feeler.eval(agent, task=task, episodes=EPISODE_COUNT)["splits"]["task"]["mean"]])
    return curve


def compute_curves(study_directory, seed):
    """Train on the target task of `seed` from each initial agent, and return the curves by label."""
    output_directory = study_directory / "refinement"
    posec_run = feeler.Run.open(study_directory / f"posec/seed-{seed}")
    family = posec_run.family()
    values = family.parameter_space.sample_tasks(np.random.default_rng([seed, *b"refinement"]), 1)[0]
    task = dict(zip(family.parameter_space.names, values.tolist(), strict=True))
    initial_runs = {
        "posec": posec_run,
        "lstm": feeler.Run.open(study_directory / f"lstm/seed-{seed}"),
        "one base policy": extract_base_policy(posec_run, output_directory / f"base-{seed}"),
        "scratch": None,
    }
    curves = {}
    for label, initial_run in initial_runs.items():
        run = feeler.Run(output_directory / f"{label}-{seed}")
        options = {"task": task, "out": run.path, "seed": seed, "overwrite": True, "progress": False, "report": False}
        if not run.finished:
            if initial_run is None:
                feeler.train(family, method="blind", steps=SCRATCH_STEPS, **options)
            else:
                feeler.refine(initial_run, steps=REFINE_STEPS, **options)
        curves[label] = evaluate_checkpoints(run, task, initial_run)
    return curves


def main():
    study_directory = Path(sys.argv[1])
    seeds = sys.argv[2:] or [path.name.removeprefix("seed-") for path in sorted(study_directory.glob("posec/seed-*"))]
    for seed in seeds:
        path = study_directory / f"refinement/seed-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(compute_curves(study_directory, int(seed))))
        curves = json.loads(path.read_text())
        print(f"seed {seed}:", {label: round(curve[-1][1], 1) for label, curve in curves.items()})


if __name__ == "__main__":
    main()
