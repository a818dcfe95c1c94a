"""Calibrating the identifier's intervals and its alarm, on transitions that it was not trained on."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import COVERAGE
from feeler.methods.adapt.identifier.dataset import Dataset, subsample_rows
from feeler.methods.adapt.identifier.identifier import Evidence, Identifier
from feeler.methods.adapt.identifier.latent_basis import ModelAnalysis
from feeler.methods.adapt.identifier.readout import PRIOR_OFFSET, Quantiles
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes, tree_where

CALIBRATION_COVERAGE = 0.91
"""The coverage over all training motions. It is above 90%, since that of any one motion scatters about it."""
MAX_EXTRA_COVERAGE = 0.02
NARROW_COVERAGE = 0.88
MIN_COVERAGE = 0.8
"""If the widest intervals of a parameter cover less, its median is wrong, and only its prior is reported."""
MARGIN_OFFSETS = np.concatenate([np.arange(-10, 13) / 25, np.arange(0.5, 3.1, 0.25)])
THRESHOLD_QUANTILE = 0.985
MIN_THRESHOLD = 24.0
MIN_MONITORED_FRACTION = 0.01
MIN_LATENT_DISTANCE = 4.0
LATENT_DISTANCE_FACTOR = 1.5
"""The factor on the held-out trials' quantile of that distance, since they are few and short."""


def calibrate_identifier(identifier: Identifier, analysis: ModelAnalysis, dataset: Dataset) -> tuple[Identifier, float]:
    """Set the margins by split conformal prediction, and the alarm's thresholds.

    Args:
        identifier: The trained identifier.
        analysis: Describes its model.
        dataset: Transitions that it was not trained on.

    Returns:
        The calibrated identifier, and the coverage before calibration.
    """
    quantiles, cusum, distances = jax.device_get(_replay_dataset(identifier, dataset))
    rows = subsample_rows(np.flatnonzero(dataset.is_valid))
    quantiles = jax.tree.map(lambda array: merge_leading_axes(array)[rows], quantiles)
    offset, coverage = _find_margin_offset(quantiles, merge_leading_axes(dataset.task)[rows])

    # An output that no task affects, such as a set point, may do anything.
    is_monitored = analysis.task_scale >= MIN_MONITORED_FRACTION * analysis.task_scale.max()
    maxima = _compute_trial_maxima(cusum, dataset.trial_start) * is_monitored
    # Each output has its own scale. A common factor on those then sets the rate of false alarms.
    threshold = np.maximum(np.quantile(maxima, THRESHOLD_QUANTILE, axis=0), MIN_THRESHOLD)
    threshold *= max(1, np.quantile((maxima / threshold).max(axis=1), THRESHOLD_QUANTILE))
    threshold = np.where(is_monitored, threshold, np.finfo(np.float32).max)
    distance = np.quantile(_compute_trial_maxima(distances[:, :, None], dataset.trial_start), THRESHOLD_QUANTILE)
    calibrated = replace(
        identifier,
        margin_offset=np.tile(offset, 2).astype(np.float32),
        cusum_threshold=threshold.astype(np.float32),
        max_latent_distance=np.array(max(LATENT_DISTANCE_FACTOR * distance, MIN_LATENT_DISTANCE), np.float32),
    )
    return calibrated, coverage


def _find_margin_offset(quantiles: Quantiles, task: Float[np.ndarray, "rows varying"]) -> tuple[np.ndarray, float]:
    """Return each parameter's smallest offset that covers `task` often enough, and the coverage without it.

    The narrowest third of the intervals has its own target. A model's errors matter most there, as after a long run.
    """
    low, high = quantiles.compute_bounds()
    is_narrow = high - low <= np.quantile(high - low, 1 / 3, axis=0)

    def measure_coverage(offset: float) -> np.ndarray:
        low, high = quantiles.widen_margins(np.full(2 * task.shape[1], offset, np.float32)).compute_bounds()
        is_covered = (low <= task) & (task <= high)
        return np.stack([is_covered.mean(axis=0), is_covered.mean(axis=0, where=is_narrow)])

    coverages = np.stack([measure_coverage(offset) for offset in MARGIN_OFFSETS])
    uncalibrated = measure_coverage(0)[0]
    # The further the readout is from calibrated, the more does the coverage differ between motions.
    target = CALIBRATION_COVERAGE + np.clip((COVERAGE - uncalibrated) / 2, 0, MAX_EXTRA_COVERAGE)
    target = np.stack([target, np.full_like(target, NARROW_COVERAGE)])
    # A parameter that is seldom identified cannot reach that, since no interval becomes wider than the prior's.
    target = np.minimum(target, coverages[-1] - 0.02)
    offset = MARGIN_OFFSETS[(coverages >= target).all(axis=1).argmax(axis=0)]
    return np.where(coverages[-1, 0] < MIN_COVERAGE, PRIOR_OFFSET, offset), float(uncalibrated.mean())


@jit
def _replay_dataset(identifier: Identifier, dataset: Dataset) -> tuple[Quantiles, Array, Array]:
    """Return the quantiles, the CUSUM statistic and the latent distance after each step, with no alarm."""
    prior = identifier.init_state(dataset.task.shape[1]).evidence

    def run_step(evidence: Evidence, step: Dataset) -> tuple[Evidence, tuple[Quantiles, Array, Array]]:
        evidence = tree_where(step.filter_start, prior, evidence)
        updated = identifier.update_evidence(evidence, step.regressors, step.change)
        evidence = tree_where(step.is_valid, updated, evidence)
        return evidence, (evidence.quantiles, evidence.cusum, evidence.latent_distance)

    return jax.lax.scan(run_step, prior, dataset)[1]


def _compute_trial_maxima(
    values: Float[np.ndarray, "time n size"], trial_start: Bool[np.ndarray, "time n"]
) -> np.ndarray:
    return np.maximum.reduceat(merge_leading_axes(values.swapaxes(0, 1)), np.flatnonzero(trial_start.T), axis=0)
