"""Default return thresholds, for selectors whose papers set them by hand."""

from typing import NamedTuple

import numpy as np

from feeler.networks.outliers import InlierRange
from feeler.selectors.return_outliers import estimate_return_range

MIN_BATCH_SIZE = 32


class ReturnQuantileTracker(NamedTuple):
    """Tracks the range of the returns so far, in batches of at least `MIN_BATCH_SIZE`.

    Attributes:
        pending: The returns of the incomplete batch.
        low_quantile: The lowest first decile of any batch.
        high_quantile: The highest ninth decile of any batch.
    """

    pending: np.ndarray = np.zeros(0)
    low_quantile: float = np.inf
    high_quantile: float = -np.inf

    def add_returns(self, returns: np.ndarray) -> ReturnQuantileTracker:
        """Return the tracker after `returns`. Extreme outliers do not count."""
        pending = np.concatenate([self.pending, returns])
        if len(pending) < MIN_BATCH_SIZE:
            return self._replace(pending=pending)
        is_extreme = estimate_return_range(pending).is_extreme(pending)
        low, high = np.quantile(pending[~is_extreme], [0.1, 0.9])
        return ReturnQuantileTracker(
            pending[:0], min(self.low_quantile, float(low)), max(self.high_quantile, float(high))
        )

    def clip_extremes(self, returns: np.ndarray) -> np.ndarray:
        """Replace each extreme value in `returns` with `low_quantile` or `high_quantile`, whichever is nearer."""
        if self.high_quantile <= self.low_quantile:
            return returns
        inliers = InlierRange((self.low_quantile + self.high_quantile) / 2, self.high_quantile - self.low_quantile)
        return np.where(inliers.is_extreme(returns), returns.clip(self.low_quantile, self.high_quantile), returns)

    def get_threshold(self, fraction: float, override: float | None) -> float:
        """Return a threshold on returns.

        Args:
            fraction: Its position between `low_quantile`, at 0, and `high_quantile`, at 1.
            override: The user's threshold, which takes precedence.

        Returns:
            The threshold. Without `override` it is NaN until the first batch is complete.
        """
        if override is not None:
            return override
        if self.high_quantile < self.low_quantile:
            return np.nan
        return self.low_quantile + fraction * (self.high_quantile - self.low_quantile)
