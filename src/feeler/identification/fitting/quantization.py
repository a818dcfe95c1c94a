"""The resolution of a sensor, read from the spacing of its logged values."""

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.identification.fitting.problem import Dataset
from feeler.identification.fitting.result import ParameterFit
from feeler.identification.fitting.variables import is_quantization_parameter

MIN_LEVEL_COUNT = 6
GRID_TOLERANCE = 0.12
"""How far a gap between levels may be from a multiple of the resolution, in counts. A log rounds its decimals."""
MIN_GRID_SHARE = 0.95
RELATIVE_HALF_WIDTH = 1e-3


def measure_resolution(values: np.ndarray) -> float:
    """Return the spacing of the grid that `values` lie on: 0 if there is none, and NaN if too few of them differ."""
    gaps = np.diff(np.unique(values[np.isfinite(values)]))
    if len(gaps) + 1 < MIN_LEVEL_COUNT:
        return np.nan
    counts = np.round(gaps / gaps[gaps < 1.5 * gaps.min()].mean())
    resolution = gaps.sum() / counts.sum()
    is_on_grid = np.abs(gaps / resolution - counts) < GRID_TOLERANCE
    return float(resolution) if is_on_grid.mean() >= MIN_GRID_SHARE else 0.0


def _measure_resolutions(dataset: Dataset, parameter: Parameter) -> np.ndarray:
    """Return the resolution by log and compared element. It is NaN where `parameter` does not apply."""
    is_covered = dataset.model.find_covered_elements(parameter.name)[dataset.profile.is_compared]
    resolutions = [list(map(measure_resolution, dataset.measured[rows].T)) for rows in dataset.timeline.log_rows]
    return np.where(is_covered, resolutions, np.nan)


def measure_rounding_variances(dataset: Dataset) -> np.ndarray:
    """Return the variance that the declared quantization adds to each compared element of `dataset`."""
    variances = np.zeros(len(dataset.scales))
    for parameter in filter(is_quantization_parameter, dataset.model.family.parameter_space.parameters):
        if parameter.high > 0:
            resolutions = np.fmin.reduce(_measure_resolutions(dataset, parameter), axis=0)
            variances += np.nan_to_num(resolutions) ** 2 / 12
    return variances


def describe_quantization(dataset: Dataset, parameter: Parameter) -> ParameterFit:
    """Return the estimate of the quantization `parameter`. Its interval covers every log and element of `dataset`."""
    resolutions = _measure_resolutions(dataset, parameter)
    if np.isnan(resolutions).all():
        declared = parameter.low, parameter.high
        reason = f"{parameter.name} applies to no compared element that takes {MIN_LEVEL_COUNT} different values."
        return ParameterFit(parameter, sum(declared) / 2, declared, declared, False, note=reason)
    resolutions = resolutions.clip(min=parameter.low / 1000 if parameter.log else 0.0)
    value = float(np.nanmedian(resolutions))
    bounds = (
        float(np.nanmin(resolutions)) * (1 - RELATIVE_HALF_WIDTH),
        float(np.nanmax(resolutions)) * (1 + RELATIVE_HALF_WIDTH),
    )
    is_outside = bounds[1] < parameter.low or bounds[0] > parameter.high
    note = f"The logged values give {parameter.name} = {value:.3g}, outside its declared range." if is_outside else None
    per_log_values = None
    if parameter.name in dataset.model.family.per_log_names:
        per_log_values = tuple(np.nan_to_num(np.fmax.reduce(resolutions, axis=1), nan=value).tolist())
    return ParameterFit(parameter, value, bounds, bounds, True, is_outside, per_log_values, note)
