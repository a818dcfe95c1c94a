"""Compare POSEC with other ways to weight its base policies.

    python studies/posec_weights.py DIR [SEED ...]        (the output directory of `feeler compare`)

All are evaluated on the same 32 new tasks, with 16 initial states each. The best single policy is selected on those
episodes, which biases its return upward. The per-task weights are searched on other initial states.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import feeler
from feeler.evaluation.statistics import compute_mean_interval
from feeler.methods.posec.config import SearchConfig
from feeler.methods.posec.optimizers import BlackBoxSearch
from feeler.methods.posec.scoring import score_candidates
from feeler.methods.posec.weights_phase import to_weights
from feeler.reports.tables import format_interval, format_number, print_table
from feeler.simulators.rng import sample_seeds

TASK_COUNT = 32
EPISODES_PER_TASK = 16
SEARCH_EPISODES_PER_TASK = 3
GENERATION_COUNT = 12


def search_task_weights(family, mixture, tasks, rng):
    """Search for the best weights of the base policies in `mixture`, separately for each of `tasks`."""
    config = SearchConfig()
    policy_count = mixture.weights.shape[1]
    searches = [BlackBoxSearch(config, policy_count, rng) for _ in tasks]
    seeds = sample_seeds(rng, TASK_COUNT, SEARCH_EPISODES_PER_TASK)
    with family.open_vector_env(family.parameter_space, config.population_size * seeds.size) as vector_env:
        for _ in range(GENERATION_COUNT):
            points = np.stack([search.ask(rng) for search in searches], axis=1)
            candidates = replace(mixture, weights=to_weights(points).reshape(-1, policy_count))
            returns = score_candidates(vector_env, candidates, tasks, seeds).returns
            for search, task_returns in zip(searches, returns.T, strict=True):
                search.tell(task_returns, rng)
    return to_weights(np.stack([search.best for search in searches]))


def evaluate_weightings(run):
    """Return the mean return on each task, by weighting of the base policies of `run`."""
    family = run.family()
    rng = np.random.default_rng(list(b"posec_weights"))
    tasks = family.parameter_space.sample_tasks(rng, TASK_COUNT)
    seeds = sample_seeds(rng, TASK_COUNT, EPISODES_PER_TASK)
    mixture = feeler.Run.open(f"{run}@base").controller()
    task_weights = search_task_weights(family, mixture, tasks, rng)
    with family.open_vector_env(family.parameter_space, seeds.size) as vector_env:

        def compute_returns(controller):
            return score_candidates(vector_env, controller, tasks, seeds).returns[0]

        one_hot_weights = np.eye(mixture.weights.shape[1], dtype=np.float32)
        single_returns = [compute_returns(replace(mixture, weights=weights[None])) for weights in one_hot_weights]
        return {
            "posec": compute_returns(run.controller()),
            "best single base policy": max(single_returns, key=np.mean),
            "equal weights": compute_returns(mixture),
            "each task's searched weights": compute_returns(replace(mixture, weights=task_weights)),
        }


def main():
    arm_directory = Path(sys.argv[1], "posec")
    paths = [arm_directory / f"seed-{seed}" for seed in sys.argv[2:]] or sorted(arm_directory.glob("seed-*"))
    run_returns = [evaluate_weightings(feeler.Run.open(path)) for path in paths]
    rows = []
    for label in run_returns[0]:
        returns = np.array([returns_by_label[label] for returns_by_label in run_returns])
        differences = np.array([returns_by_label["posec"] for returns_by_label in run_returns]) - returns
        # The differences are paired by seed, or by task if there is only one seed.
        samples = differences.mean(axis=1) if len(run_returns) > 1 else differences[0]
        interval = format_interval(compute_mean_interval(samples))
        rows.append([label, format_number(returns.mean()), format_number(samples.mean()), interval])
    print_table(["agent", "mean return", "POSEC's advantage", "95% interval"], rows)


if __name__ == "__main__":
    main()
