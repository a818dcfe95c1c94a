"""Outliers among episode returns, from diverging simulations and glitches."""

import numpy as np

from feeler.networks.outliers import SAMPLE_COUNT, InlierRange, estimate_inlier_range


def estimate_return_range(returns: np.ndarray) -> InlierRange:
    """Estimate the inlier range of the last `SAMPLE_COUNT` of `returns`, of which up to half may be outliers."""
    recent = returns[-SAMPLE_COUNT:]
    padded = np.zeros((SAMPLE_COUNT, 1), np.float32)  # a fixed shape compiles once
    padded[: len(recent), 0] = recent
    inliers = estimate_inlier_range(padded, np.arange(SAMPLE_COUNT) < len(recent), 0.5)  # type: ignore[arg-type]
    return InlierRange(*(np.asarray(part).item() for part in inliers))


def replace_outliers(returns: np.ndarray, inliers: InlierRange) -> np.ndarray:
    """Clip `returns` to `inliers`. An extreme return becomes the median, so that no selector favors its task."""
    return np.where(inliers.is_extreme(returns), inliers.center, inliers.clip_values(returns))
