"""Statistics of a series with one column per observation element, and NaN for missing values."""

import numpy as np
import scipy.fft


def compute_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of the finite `values` in each column, or 0 if there is none."""
    is_finite = np.isfinite(values)
    return np.where(is_finite, values, 0).sum(axis=0) / is_finite.sum(axis=0).clip(min=1)


def compute_rms(values: np.ndarray) -> np.ndarray:
    """Return the root mean square of the finite `values` in each column."""
    return np.sqrt(compute_mean(values**2))


def compute_deviation(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the finite `values` in each column."""
    return compute_rms(values - compute_mean(values))


def estimate_white_noise(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the white noise on the otherwise smooth columns of `values`."""
    differences = np.diff(values, 2, axis=0)
    is_jump = np.abs(differences) > 5 * compute_rms(differences)
    return compute_rms(np.where(is_jump, np.nan, differences)) / np.sqrt(6)


def estimate_correlation_times(residuals: np.ndarray) -> np.ndarray:
    """Return the integrated autocorrelation time of each column of `residuals`, in rows. It is 1 for white noise.

    The sum stops at the first pair of lags whose sum is not significantly positive (Geyer, 1992).
    """
    row_count = len(residuals)
    size = scipy.fft.next_fast_len(2 * row_count, real=True)
    spectrum = np.abs(scipy.fft.rfft(np.nan_to_num(residuals), size, axis=0)) ** 2
    covariances = scipy.fft.irfft(spectrum, size, axis=0)[:row_count]
    correlations = covariances[1:] / covariances[0].clip(min=1e-300)
    pairs = correlations[:-1:2] + correlations[1::2]
    is_positive = np.logical_and.accumulate(pairs > 0, axis=0)
    is_significant = correlations[:8].sum(axis=0) > 3.5 * np.sqrt(8 / row_count)
    is_significant |= correlations[0] > 3.5 / np.sqrt(row_count)
    return 1 + 2 * (pairs * is_positive).sum(axis=0) * is_significant
