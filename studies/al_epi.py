"""Quantify the claims of the AL-EPI thesis: python studies/al_epi.py RUNS

RUNS contains the output directories of the studies al-epi and al-epi-budget.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import feeler
from feeler.evaluation.statistics import compute_mean_interval
from feeler.reports.tables import format_interval, format_number, print_table

SMOOTHING_WINDOW = 10
RESAMPLE_COUNT = 4000
MIN_PROBE_STEPS = 7500
"""The smallest budget that every arm has."""
SPLITS = ("short", "medium", "long", "test")
BASELINES = {
    "epi": ("epi", ()),
    "epi, without Vine's steps": ("epi", ("anchors", "vine")),
    "uniform tasks": ("uniform tasks", ()),
}
"""By row heading: the arm's label, and the ledger entries that are not counted."""


class BudgetSweep(NamedTuple):
    """The log of each budget's phase-1 steps, and the returns by budget and seed."""

    log_steps: np.ndarray
    returns: np.ndarray


def read_arms(study_directory):
    """Return the arms in a study's results, by label."""
    return json.loads((study_directory / "results.json").read_text())["arms"]


def list_runs(study_directory, arm):
    """Return the runs of `arm`, relative to `study_directory` because the study may have moved."""
    return [feeler.Run(study_directory.joinpath(*Path(path).parts[-2:])) for path in arm["runs"]]


def count_iterations_to_converge(run):
    """Return the first iteration at which the smoothed training return has made 95% of its total improvement."""
    rows = [row for row in run.metrics() if "return" in row]
    kernel = np.ones(SMOOTHING_WINDOW) / SMOOTHING_WINDOW
    smoothed = np.convolve([row["return"] for row in rows], kernel, mode="valid")
    threshold = smoothed[0] + 0.95 * (smoothed.max() - smoothed[0])
    return rows[np.argmax(smoothed >= threshold) + SMOOTHING_WINDOW - 1]["iteration"]


def read_budget_sweep(study_directory, label, split, excluded_uses=()):
    """Read the sweep of the arm `label` on `split`, without counting the ledger entries `excluded_uses`."""
    steps = []
    returns = []
    for arm in read_arms(study_directory).values():
        if arm["stem"] == label and arm["sweep"]["probe.steps"] >= MIN_PROBE_STEPS:
            ledger = list_runs(study_directory, arm)[0].ledger["probe"]
            steps.append(sum(count for use, count in ledger.items() if use not in excluded_uses))
            returns.append(arm["splits"][split]["by_seed"])
    return BudgetSweep(np.log(steps), np.array(returns))


def compute_step_ratio(sweep, baseline, seed_indices):
    """Return how many times more phase-1 steps `baseline` needs than `sweep` for the same return.

    The return is fitted as linear in the log of the steps, with one slope for both. The log of the ratio is the
    horizontal distance between the two lines.
    """
    log_steps = np.concatenate([sweep.log_steps, baseline.log_steps])
    mean_returns = np.concatenate([sweep.returns, baseline.returns])[:, seed_indices].mean(axis=1)
    is_in_sweep = np.arange(len(log_steps)) < len(sweep.log_steps)
    design = np.column_stack([log_steps, is_in_sweep, np.ones(len(log_steps))])
    slope, offset, _ = np.linalg.lstsq(design, mean_returns)[0]
    return np.exp(np.clip(offset / slope, -20, 20))


def format_step_ratio(sweep, baseline):
    """Format `compute_step_ratio` with its 95% bootstrap interval over seeds."""
    seed_count = sweep.returns.shape[1]
    resamples = np.random.default_rng(0).integers(seed_count, size=(RESAMPLE_COUNT, seed_count))
    log_error = np.log([compute_step_ratio(sweep, baseline, indices) for indices in resamples]).std()
    half_width = stats.t.ppf(0.975, seed_count - 1) * log_error * (seed_count / (seed_count - 1)) ** 0.5
    ratio = compute_step_ratio(sweep, baseline, np.arange(seed_count))
    return f"{ratio:.2f} [{ratio / np.exp(half_width):.2f}, {ratio * np.exp(half_width):.2f}]"


def print_convergence_table(study_directory):
    """Print the iterations to converge for each pendulum length of the study al-epi-budget."""
    rows = []
    for label, arm in read_arms(study_directory).items():
        counts = np.array([count_iterations_to_converge(run) for run in list_runs(study_directory, arm)])
        rows.append([label, format_number(counts.mean()), format_interval(compute_mean_interval(counts))])
    print_table(["length", "iterations", "95% interval"], rows)


def print_step_ratio_table(study_directory):
    """Print the step ratio of each baseline to AL-EPI in the study al-epi."""
    rows = []
    for heading, (label, excluded_uses) in BASELINES.items():
        row = [heading]
        for split in SPLITS:
            sweep = read_budget_sweep(study_directory, "al-epi", split)
            row.append(format_step_ratio(sweep, read_budget_sweep(study_directory, label, split, excluded_uses)))
        rows.append(row)
    print_table(["al-epi's saving over", *SPLITS], rows)


if __name__ == "__main__":
    print_convergence_table(Path(sys.argv[1], "al-epi-budget"))
    print_step_ratio_table(Path(sys.argv[1], "al-epi"))
