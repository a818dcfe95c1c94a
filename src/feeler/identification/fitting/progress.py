"""Progress reports of a fit, whose number of simulations is not known in advance."""

from collections.abc import Callable
from dataclasses import replace

from feeler.identification.fitting.problem import Point
from feeler.identification.fitting.residuals import compute_rms
from feeler.identification.fitting.result import FitProgress

_SHARE_PER_BATCH = 0.02
_MAX_STAGE_SHARE = 0.15


class ProgressReporter:
    """Calls `callback`, if there is one, with a fraction that never decreases."""

    def __init__(self, callback: Callable[[FitProgress], None] | None) -> None:
        self._callback = callback
        self._progress = FitProgress("starting", 0.0)
        self._stage_end = 0.0

    def start_stage(self, stage: str, fraction: float, point: Point | None = None) -> None:
        """Report that `stage` starts with `fraction` of the work done, and with `point` as the best so far."""
        error = self._progress.relative_error if point is None else float(compute_rms(point.residuals).mean())
        self._progress = FitProgress(stage, max(float(fraction), self._progress.fraction), error)
        self._stage_end = max(self._progress.fraction, min(0.99, fraction + _MAX_STAGE_SHARE))
        self.report_batch()

    def report_batch(self) -> None:
        """Report that a batch of simulations has finished."""
        fraction = self._progress.fraction
        self._progress = replace(self._progress, fraction=fraction + _SHARE_PER_BATCH * (self._stage_end - fraction))
        if self._callback is not None:
            self._callback(self._progress)
