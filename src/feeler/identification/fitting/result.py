"""The result of fitting a family to logs. Values are in the units of the family file: factors for `scale`."""

from dataclasses import dataclass

import numpy as np

from feeler.core.parameter_space import Parameter

CONFIDENCE = 0.9


@dataclass(frozen=True)
class ParameterFit:
    """The estimate of one parameter whose declared bounds differ.

    Attributes:
        declared: The parameter as the family declares it, with wildcards expanded unless it is tied.
        value: The best value; for a per-log parameter, the mean over the fitted logs. An integer parameter's is whole.
        interval: The interval that contains the true value with probability `CONFIDENCE`.
        training_range: The range to train on. It contains `interval`, and the simulator accepts all of it.
        is_identifiable: Whether the logs determine the value. If not, `interval` contains the declared range.
        is_outside_declared_range: Whether the search passed a declared bound, and the best value is beyond it.
        per_log_values: The value for each fitted log, in order, if it is declared with `per_log = true`.
        note: A sentence that says why it is not identifiable, or that it is outside its range or at a limit.
    """

    declared: Parameter
    value: float
    interval: tuple[float, float]
    training_range: tuple[float, float]
    is_identifiable: bool
    is_outside_declared_range: bool = False
    per_log_values: tuple[float, ...] | None = None
    note: str | None = None

    @property
    def name(self) -> str:
        """The parameter's name."""
        return self.declared.name


@dataclass(frozen=True)
class LogFit:
    """One log beside its simulation with the fitted values.

    Attributes:
        name: The log's name.
        is_held_out: Whether it was excluded from the fit. Its start states and per-log values are still fitted to it.
        steps: The control step of each row, counted from the first row. It includes the steps missing in gaps.
        period: The seconds per step, if known.
        actions: The logged actions, with a row per step and a column per action element.
        measured: The logged observations, with a column for each of `FitResult.observation_names`.
        simulated: The simulated observations, of the same shape. It is NaN in rows that were not simulated.
        segment_starts: The rows at which the simulation restarts. It runs freely between them.
        rms_errors: The root mean square of `measured - simulated`, per observation element.
        relative_errors: `rms_errors` divided by the standard deviation of `measured`; NaN for a constant element.
        per_log_values: The values of the per-log parameters for this log, by name.
    """

    name: str
    is_held_out: bool
    steps: np.ndarray
    period: float | None
    actions: np.ndarray
    measured: np.ndarray
    simulated: np.ndarray
    segment_starts: np.ndarray
    rms_errors: np.ndarray
    relative_errors: np.ndarray
    per_log_values: dict[str, float]


@dataclass(frozen=True)
class FitResult:
    """The outcome of a fit.

    Attributes:
        parameters: The estimates, in the family's order. Parameters with equal bounds are omitted.
        correlations: The correlation matrix of the estimates, in the order of `parameters`. It is finite.
        logs: The fitted logs, followed by the held-out logs.
        observation_names: The column name of each element of the flat observation.
        is_fitted_observation: Whether each element was compared. A set point or other exogenous element is not.
        explains_data: Whether the simulation reproduces the logs. If not, a note says where it fails.
        notes: Sentences for the user about the whole fit. They do not repeat the notes of parameters or of the reader.
        simulated_step_count: The number of simulator steps that the fit took.
    """

    parameters: tuple[ParameterFit, ...]
    correlations: np.ndarray
    logs: tuple[LogFit, ...]
    observation_names: tuple[str, ...]
    is_fitted_observation: np.ndarray
    explains_data: bool
    notes: tuple[str, ...]
    simulated_step_count: int


@dataclass(frozen=True)
class FitProgress:
    """The state of a running fit.

    Attributes:
        stage: A short description of the current stage, such as `searching`.
        fraction: An estimate of the completed share of the work, from 0 to 1. It never decreases.
        relative_error: The lowest simulation error so far, relative to the logs' standard deviation, if known.
    """

    stage: str
    fraction: float
    relative_error: float | None = None
