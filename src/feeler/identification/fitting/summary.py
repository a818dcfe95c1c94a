"""The result of a fit as the JSON document that `feeler.fit` returns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feeler.families.family import Family
from feeler.identification.fitting.family_file import find_obsolete_splits, narrow_parameter
from feeler.identification.fitting.result import CONFIDENCE, FitResult, LogFit, ParameterFit
from feeler.identification.fitting.variables import is_noise_parameter
from feeler.identification.trajectory_csv import Trajectory

MIN_REPORTED_CORRELATION = 0.9
MIN_NOISY_ERROR = 1e-3


def summarize_fit(family: Family, result: FitResult, trajectories: Mapping[str, Trajectory]) -> dict[str, Any]:
    """Convert the `result` of fitting `family` to plain values. `trajectories` has each log as it was read, by name."""
    error = _compute_relative_error(result, [log for log in result.logs if not log.is_held_out])
    notes = list(result.notes)
    if (error or 0) > MIN_NOISY_ERROR and not any(map(is_noise_parameter, family.parameter_space.parameters)):
        notes.append(
            "The family declares no observation.noise. Unless its simulator adds noise, declare that parameter and "
            "fit again, or a trained agent may flag the real sensors as unfamiliar."
        )
    return {
        "family": family.name,
        "parameters": {estimate.name: _summarize_parameter(estimate, result.logs) for estimate in result.parameters},
        "confidence": CONFIDENCE,
        "explains_data": bool(result.explains_data),
        "error": error,
        "holdout_error": _compute_relative_error(result, [log for log in result.logs if log.is_held_out]),
        "logs": {log.name: _summarize_log(result, log, trajectories[log.name]) for log in result.logs},
        "correlated": _list_correlated_pairs(result),
        "removed_splits": find_obsolete_splits(family, result.parameters),
        "notes": notes,
        "simulated_steps": int(result.simulated_step_count),
    }


def _summarize_parameter(estimate: ParameterFit, logs: Sequence[LogFit]) -> dict[str, Any]:
    declared, narrowed = estimate.declared, narrow_parameter(estimate)
    number_type = int if declared.integer else float
    per_log = {log.name: value for log, value in zip(logs, estimate.per_log_values or (), strict=False)}
    per_log |= {log.name: log.per_log_values[estimate.name] for log in logs if estimate.name in log.per_log_values}
    return {
        "value": number_type(estimate.value),
        "interval": [float(bound) for bound in estimate.interval],
        "identifiable": bool(estimate.is_identifiable),
        "factor": declared.relative,
        "declared_range": [declared.low, declared.high],
        "outside_declared_range": bool(estimate.is_outside_declared_range),
        "training_range": [narrowed.low, narrowed.high],
        "per_log": {name: number_type(value) for name, value in per_log.items()} or None,
        "note": estimate.note,
    }


def _summarize_log(result: FitResult, log: LogFit, trajectory: Trajectory) -> dict[str, Any]:
    observations = {
        result.observation_names[index]: {
            "rms_error": _convert_finite(log.rms_errors[index]),
            "error": _convert_finite(log.relative_errors[index]),
        }
        for index in np.flatnonzero(result.is_fitted_observation)
    }
    return {
        "holdout": bool(log.is_held_out),
        "steps": len(log.steps),
        "episodes": int(trajectory.episode_start.sum()),
        "segments": len(log.segment_starts),
        "period": log.period,
        "error": _compute_relative_error(result, [log]),
        "observations": observations,
        "notes": list(trajectory.notes),
    }


def _compute_relative_error(result: FitResult, logs: Sequence[LogFit]) -> float | None:
    """Return the root mean square of the relative errors of `logs`, over the fitted observations that vary."""
    errors = np.ravel([log.relative_errors[result.is_fitted_observation] for log in logs])
    errors = errors[~np.isnan(errors)].tolist()
    return _convert_finite(math.hypot(*errors) / math.sqrt(len(errors))) if errors else None


def _list_correlated_pairs(result: FitResult) -> list[dict[str, Any]]:
    """Return the pairs whose correlation is at least `MIN_REPORTED_CORRELATION` in magnitude, strongest first."""
    pairs = np.argwhere(np.triu(np.abs(result.correlations), 1) >= MIN_REPORTED_CORRELATION).tolist()
    return [
        {
            "parameters": [result.parameters[row].name, result.parameters[column].name],
            "correlation": float(result.correlations[row, column]),
        }
        for row, column in sorted(pairs, key=lambda pair: -abs(result.correlations[*pair]))
    ]


def _convert_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
