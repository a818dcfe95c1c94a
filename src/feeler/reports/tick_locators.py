"""Tick locators whose labels fit. Matplotlib's assume short labels, and leave a narrow logarithmic axis without any."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axis import XAxis
from matplotlib.ticker import MaxNLocator

MIN_TICK_COUNT = 3
MAX_BIN_COUNT = 7
CHARACTER_WIDTH = 0.64
LABEL_GAP = 0.7
LINE_PITCH = 1.6
"""These three are in units of the font size."""
LOG_MANTISSAS = ((1, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
ROUND_STEPS = (1, 2, 2.5, 5, 10)


class FittedLocator(MaxNLocator):
    """Selects the densest round ticks whose labels do not overlap, on a linear or a logarithmic axis."""

    def __init__(self, is_log: bool = False) -> None:
        super().__init__(MAX_BIN_COUNT, steps=ROUND_STEPS)
        self._is_log = is_log
        self._options: dict[str, Any] = {"nbins": MAX_BIN_COUNT, "steps": ROUND_STEPS}

    def set_params(self, **options: Any) -> None:
        """Set options of `MaxNLocator`, as `Axes.locator_params` does. `nbins` is an upper limit."""
        super().set_params(**options)
        self._options = getattr(self, "_options", {}) | options
        self._cache: dict[object, np.ndarray] = {}

    def nonsingular(self, low: float, high: float) -> tuple[float, float]:
        if self._is_log and 0 < low == high:
            return low / 2, high * 2
        return super().nonsingular(low, high)

    def tick_values(self, low: float, high: float) -> Any:
        axis: Any = self.axis
        key = low, high, tuple(axis.axes.bbox.size)
        if key not in self._cache:  # One figure asks for the same ticks dozens of times.
            self._cache[key] = self._select_ticks(min(low, high), max(low, high))
        return self._cache[key]

    def _select_ticks(self, low: float, high: float) -> np.ndarray:
        linear_candidates = _select_visible(self._generate_linear_ticks(low, high), low, high)
        if self._is_log and low > 0:
            candidates = [*_select_visible(_generate_log_ticks(low, high), low, high), *linear_candidates]
            usable = [ticks for ticks in candidates if len(ticks) <= MAX_BIN_COUNT + 1 and self._do_labels_fit(ticks)]
            return max(usable, key=lambda ticks: min(len(ticks), MIN_TICK_COUNT), default=np.array([low, high]))
        for ticks in linear_candidates:
            if self._do_labels_fit(ticks):
                return ticks
        return ticks[[0, -1]]

    def _generate_linear_ticks(self, low: float, high: float) -> Iterator[np.ndarray]:
        for bin_count in range(self._options["nbins"], 0, -1):
            yield np.asarray(MaxNLocator(**self._options | {"nbins": bin_count}).tick_values(low, high))

    def _do_labels_fit(self, ticks: np.ndarray) -> bool:
        axis: Any = self.axis
        if len(ticks) < 2:
            return True
        scale = np.log if self._is_log else np.asarray
        is_horizontal = isinstance(axis, XAxis)
        length = axis.axes.bbox.width if is_horizontal else axis.axes.bbox.height
        font_size = matplotlib.rcParams["font.size"] * axis.figure.dpi / 72
        distances = np.diff(scale(ticks)) / np.ptp(scale(axis.get_view_interval())) * length / font_size
        if not is_horizontal:
            return bool((distances >= LINE_PITCH).all())
        widths = CHARACTER_WIDTH * np.array([len(label) for label in axis.get_major_formatter().format_ticks(ticks)])
        return bool((distances >= (widths[1:] + widths[:-1]) / 2 + LABEL_GAP).all())


def _generate_log_ticks(low: float, high: float) -> Iterator[np.ndarray]:
    decades = 10.0 ** np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for mantissas in LOG_MANTISSAS:
        yield np.outer(decades, mantissas).ravel()
    for stride in range(2, len(decades)):
        yield decades[1::stride]


def _select_visible(candidates: Iterable[np.ndarray], low: float, high: float) -> Iterator[np.ndarray]:
    for ticks in candidates:
        yield ticks[(ticks >= low - 1e-12 * abs(low)) & (ticks <= high + 1e-12 * abs(high))]
