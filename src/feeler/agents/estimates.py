"""An agent's estimates, as the API returns them."""

from typing import Any

import numpy as np

from feeler.agents.controller import Estimates
from feeler.agents.spec import AgentSpec
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.utils.errors import InputError

MAX_IDENTIFIED_WIDTH = 0.6
"""A parameter is identified if its interval spans at most this fraction of its training range."""


def check_has_estimator(spec: AgentSpec) -> None:
    """Check that the agent of `spec` estimates its system's parameters.

    Raises:
        InputError: If it does not.
    """
    if spec.estimated_parameters is None:
        raise InputError("This agent does not estimate its system's parameters. Train one with --method adapt.")


def format_estimates(spec: AgentSpec, estimates: Estimates | None) -> dict[str, Any]:
    """Return the first row of `estimates` as the dictionary of `Agent.estimate`."""
    assert spec.estimated_parameters is not None
    assert estimates is not None
    values, lows, highs, unfamiliar = (np.asarray(part)[0].tolist() for part in estimates)
    parameters = {
        parameter.name: {
            "value": value,
            "interval": [low, high],
            "identifiable": _is_identified(parameter, low, high),
            "factor": parameter.relative,
        }
        for parameter, value, low, high in zip(spec.estimated_parameters, values, lows, highs, strict=True)
    }
    return {"parameters": parameters, "unfamiliar": unfamiliar}


def _is_identified(parameter: Parameter, low: float, high: float) -> bool:
    """Return whether the interval from `low` to `high` is clearly narrower than the range of `parameter`."""
    coordinates = ParameterSpace((parameter,)).to_unit_cube(
        np.array([[parameter.low], [low], [high], [parameter.high]])
    )
    return bool((coordinates[2] - coordinates[1] <= MAX_IDENTIFIED_WIDTH * (coordinates[3] - coordinates[0])).all())
