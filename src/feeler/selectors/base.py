"""The interface of a selector, and functions that several selectors share."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import PyTree
from pydantic import BeforeValidator

from feeler.core.schema import ObjectReference
from feeler.utils.errors import UnknownNameError
from feeler.utils.user_code import import_object

type SelectorDiagnostics = dict[str, object]
"""The contents of a checkpoint's `selector.json`."""


class Selector(Protocol):
    """Chooses training tasks, as points of the unit cube. It runs on the host, between rollouts.

    A selector is immutable. Everything that it learns is in its state, a tree of arrays that checkpoints store.
    """

    def start(self, dimensions: int, rng: np.random.Generator) -> PyTree:
        """Return the initial state for a unit cube with `dimensions` axes, using `rng` for any random draws."""

    def select(self, state: PyTree, count: int, rng: np.random.Generator) -> np.ndarray:
        """Choose the next tasks.

        Args:
            state: The current state.
            count: The maximum number of points. Fewer are repeated to fill the task pool.
            rng: The source of all random draws.

        Returns:
            Between 1 and `count` points, one in each row.
        """

    def update(self, state: PyTree, points: np.ndarray, returns: np.ndarray) -> PyTree:
        """Record the trials that ended since the last call. There may be none.

        Args:
            state: The current state.
            points: The task of each trial, one in each row.
            returns: The return of each trial. All are finite.

        Returns:
            The next state.
        """


@runtime_checkable
class SupportsDiagnostics(Protocol):
    """A selector whose model the report plots."""

    def compute_diagnostics(self, state: PyTree) -> SelectorDiagnostics | None:
        """Return the data to plot for `state`, or None if there are too few observations."""


def _convert_instance_to_factory(value: object) -> object:
    if isinstance(value, type) or not hasattr(value, "select"):
        return value
    return functools.update_wrapper(lambda: value, type(value), updated=())


SelectorReference = Annotated[ObjectReference, BeforeValidator(_convert_instance_to_factory)]
"""The type of a setting that takes a selector: a built-in name, `file.py:Class`, a class or an instance."""


def import_custom_object(
    kind: str, reference: str | Callable[[], Any], builtin_names: Iterable[str]
) -> Callable[[], Any]:
    """Return the user's class or function.

    Args:
        kind: The type of object, for the error message, such as "selector".
        reference: `file.py:Name`, `module:Name`, or the object itself.
        builtin_names: The names to suggest if `reference` has none of those forms.

    Raises:
        InputError: If `reference` is an unknown name, or cannot be imported.
    """
    if not isinstance(reference, str):
        return reference
    if ":" not in reference:
        raise UnknownNameError(kind, reference, builtin_names)
    return import_object(reference)


def get_selector_diagnostics(selector: Selector, state: PyTree) -> SelectorDiagnostics | None:
    """Return the report's data on `selector` in `state`, or None if it provides none."""
    return selector.compute_diagnostics(state) if isinstance(selector, SupportsDiagnostics) else None


def average_by_task(tasks: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `tasks`, in order of first appearance, and the mean of `returns` for each."""
    if tasks.size == 0:
        return tasks[:1], returns.mean(keepdims=True) if len(returns) else returns
    _, first_indices, groups = np.unique(tasks, axis=0, return_index=True, return_inverse=True)
    means = np.bincount(groups.ravel(), returns) / np.bincount(groups.ravel())
    order = first_indices.argsort()
    return tasks[first_indices[order]], means[order]


def find_nearest_rows(references: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return, for each row of `points`, the index of the nearest row of `references`."""
    return ((references**2).sum(axis=1)[None] - 2 * points @ references.T).argmin(axis=1)


def mix_with_uniform(points: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Replace each row of `points`, with `probability`, by a uniform sample of the unit cube from `rng`."""
    return np.where(rng.random((len(points), 1)) < probability, rng.random(points.shape), points)
