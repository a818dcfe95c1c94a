"""Calibrating the intervals and the detector's threshold, on steps that the estimator has not yet been trained on."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from feeler.agents.controller import COVERAGE, create_zero_state
from feeler.agents.encoder import Encoder
from feeler.methods.adapt.estimator import LaplacePosterior
from feeler.methods.adapt.ood_detector import MIN_THRESHOLD, OODDetector
from feeler.methods.adapt.sequences import Sequences, compute_ring_indices
from feeler.utils.pytree import merge_leading_axes

INTERVAL_LEARNING_RATE = 0.7
TRIAL_HISTORY_SIZE = 256
THRESHOLD_QUANTILE = 0.99
THRESHOLD_MARGIN = 1.5
EXCLUDED_TRIAL = -1.0
"""The `max_cusum` of a trial with an out-of-range observation. It should be detected, not raise the threshold."""


class ThresholdCalibrationState(NamedTuple):
    """The CUSUM statistics of the calibration environments.

    Attributes:
        cusum: The current statistic, which does not saturate here.
        max_cusum: Its maximum over each trial in progress.
        max_cusum_history: A ring buffer of that maximum for the latest complete trials.
        trial_count: The buffer's write counter.
    """

    cusum: Float[Array, "n observation"]
    max_cusum: Float[Array, " n"]
    max_cusum_history: Float[Array, " trials"]
    trial_count: Int[Array, ""]

    @classmethod
    def create(cls, env_count: int, observation_size: int) -> ThresholdCalibrationState:
        """Return the initial state of `env_count` environments with observations of `observation_size`."""
        return cls(
            cusum=create_zero_state(env_count, observation_size),
            max_cusum=create_zero_state(env_count),
            max_cusum_history=create_zero_state(TRIAL_HISTORY_SIZE),
            trial_count=create_zero_state().astype(np.int32),
        )

    def compute_threshold(self) -> np.float32:
        """Return `THRESHOLD_MARGIN` times the `THRESHOLD_QUANTILE` of the history, and at least `MIN_THRESHOLD`."""
        maxima = np.asarray(self.max_cusum_history)[: max(1, int(self.trial_count))]
        maxima = maxima[maxima != EXCLUDED_TRIAL]
        quantile = np.quantile(maxima, THRESHOLD_QUANTILE) if len(maxima) else 0
        return np.float32(max(MIN_THRESHOLD, THRESHOLD_MARGIN * quantile))


def calibrate_detector(
    ood_detector: OODDetector,
    state: ThresholdCalibrationState,
    encoder: Encoder,
    sequences: Sequences,
    next_posterior: LaplacePosterior,
) -> tuple[OODDetector, ThresholdCalibrationState, Array]:
    """Update the intervals by adaptive conformal inference (Gibbs and Candes 2021), and record the CUSUM maxima.

    Args:
        ood_detector: The detector to calibrate.
        state: The statistics before `sequences`.
        encoder: Normalizes the histories.
        sequences: A rollout of the calibration environments.
        next_posterior: The posterior after each of its steps.

    Returns:
        The detector with a new `interval_scale`, the new statistics, and the mean coverage of the old intervals.
    """
    weight = sequences.weight[:, :, None]
    error = jnp.abs(sequences.true_parameters - next_posterior.loc)
    is_covered = error <= ood_detector.interval_scale[None, None] * next_posterior.scale
    excess_coverage = ((is_covered - COVERAGE) * weight).sum(axis=(0, 1)) / jnp.maximum(weight.sum(), 1)
    interval_scale = ood_detector.interval_scale * jnp.exp(-INTERVAL_LEARNING_RATE * excess_coverage)
    ood_detector = eqx.tree_at(lambda detector: detector.interval_scale, ood_detector, interval_scale)
    state = _record_cusum_maxima(ood_detector, state, encoder, sequences)
    return ood_detector, state, COVERAGE + excess_coverage.sum() / max(len(excess_coverage), 1)


def _record_cusum_maxima(
    ood_detector: OODDetector, state: ThresholdCalibrationState, encoder: Encoder, sequences: Sequences
) -> ThresholdCalibrationState:
    unsaturated_detector = eqx.tree_at(lambda detector: detector.threshold, ood_detector, jnp.inf)
    shape = sequences.trial_done.shape
    histories = jax.tree.map(merge_leading_axes, sequences.histories)
    inputs = encoder.normalize_inputs(histories)
    is_out_of_range = encoder.is_out_of_range(histories).reshape(shape)
    residuals, _ = ood_detector.compute_residuals(inputs, merge_leading_axes(sequences.posterior))
    residuals = sequences.weight[:, :, None] * residuals.reshape(*shape, -1)

    def record_step(carry: tuple[Array, Array], step: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        cusum, max_cusum = carry
        step_residuals, trial_done, is_outlier = step
        cusum = unsaturated_detector.update_cusum(cusum, step_residuals)
        is_excluded = is_outlier | (max_cusum == EXCLUDED_TRIAL)
        max_cusum = jnp.where(is_excluded, EXCLUDED_TRIAL, jnp.maximum(max_cusum, cusum.max(axis=1)))
        carry = jnp.where(trial_done[:, None], 0, cusum), jnp.where(trial_done, 0, max_cusum)
        return carry, max_cusum

    steps = residuals, sequences.trial_done, is_out_of_range
    final_carry, maxima = jax.lax.scan(record_step, (state.cusum, state.max_cusum), steps)
    indices, trial_count = compute_ring_indices(state.trial_count, sequences.trial_done.ravel(), TRIAL_HISTORY_SIZE)
    history = state.max_cusum_history.at[indices].set(maxima.ravel(), mode="drop")
    return ThresholdCalibrationState(*final_carry, history, trial_count)
