"""Validation of the user's selector."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import PyTree

from feeler.selectors.base import Selector
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.pytree import check_storable
from feeler.utils.user_code import wrap_user_errors

BOUND_TOLERANCE = 1e-6

type CustomSelectorState = tuple[int, PyTree]
"""The number of dimensions, and the state of the user's selector."""


@dataclass(frozen=True)
class CustomSelectorAdapter:
    """Wraps the user's `selector`, and raises `InputError` if it violates the `Selector` contract."""

    selector: Selector

    def start(self, dimensions: int, rng: np.random.Generator) -> CustomSelectorState:
        with wrap_user_errors("The selector's start"):
            inner_state = self.selector.start(dimensions, rng)
            _check_state(inner_state)
        return dimensions, inner_state

    def select(self, state: CustomSelectorState, count: int, rng: np.random.Generator) -> np.ndarray:
        dimensions, inner_state = state
        with wrap_user_errors("The selector's select"):
            points = np.array(self.selector.select(inner_state, count, rng), float)
        if points.ndim != 2 or not len(points) or points.shape[1] != dimensions:
            raise InputError(
                f"The selector's select returned shape {points.shape}. "
                f"Return 1 to {count} rows of {dimensions} numbers."
            )
        is_valid = (points >= -BOUND_TOLERANCE) & (points <= 1 + BOUND_TOLERANCE)
        if not is_valid.all():
            raise InputError(
                f"The selector's select returned {points[~is_valid][0]:g}, which is outside the unit cube. "
                "Return coordinates from 0 to 1, not parameter values."
            )
        return points[:count].clip(0, 1)

    def update(self, state: CustomSelectorState, points: np.ndarray, returns: np.ndarray) -> CustomSelectorState:
        dimensions, inner_state = state
        with wrap_user_errors("The selector's update", SimulationError):
            updated = self.selector.update(inner_state, points, returns)
        if updated is None and inner_state is not None:
            raise InputError("The selector's update returned None. Return its next state.")
        _check_state(updated)
        return dimensions, updated


def _check_state(state: PyTree) -> None:
    try:
        check_storable(state)
    except TypeError as error:
        raise InputError(
            f"The selector's state holds {error}, which a checkpoint cannot store. "
            "Use only arrays and numbers, in dictionaries, lists or tuples."
        ) from None
