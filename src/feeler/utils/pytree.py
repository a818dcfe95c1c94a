"""Operations on trees of arrays that work alike for NumPy and JAX."""

import abc
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from feeler.utils.jit import has_accelerator

BLOCK_SIZE = 512


class Restorable(abc.ABC):
    """An object in a training state that is not a tree, but can be rebuilt from one."""

    @abc.abstractmethod
    def to_checkpoint(self) -> PyTree:
        """Return the tree to store."""

    @abc.abstractmethod
    def load_checkpoint(self, saved: PyTree) -> None:
        """Bring a newly created object to the state in which `to_checkpoint` returned `saved`."""


def check_storable(tree: PyTree) -> None:
    """Check that a checkpoint can hold `tree`.

    Raises:
        TypeError: If it has anything but numeric arrays, numbers, strings, None and containers of those.
    """
    if type(tree) is dict:
        check_storable(list(tree.items()))
    elif isinstance(tree, Restorable):
        check_storable(tree.to_checkpoint())
    elif isinstance(tree, np.ndarray | np.generic | jax.Array):
        if np.asarray(tree).dtype.kind not in "biuf":
            raise TypeError(f"an array of {tree.dtype}")
    elif not (tree is None or isinstance(tree, bool | int | float | str)):
        if jax.tree_util.all_leaves([tree]):
            raise TypeError(f"a {type(tree).__name__}")
        for child in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree):
            check_storable(child)


def tree_where(mask: Any, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Return the rows of `if_true` where `mask` is set, and those of `if_false` elsewhere."""
    xp = mask.__array_namespace__()
    return jax.tree.map(lambda a, b: xp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), if_true, if_false)


def merge_leading_axes(array: Any) -> Any:
    """Return `array` with its first two axes, such as steps and environments, merged."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def map_in_blocks(function: Callable[[Array], Array], rows: Array) -> Array:
    """Return `function(rows)`. A CPU takes a block of rows at a time, so that intermediate values stay in its cache."""
    size = math.gcd(len(rows), BLOCK_SIZE)
    if size < BLOCK_SIZE // 4 or len(rows) <= 2 * BLOCK_SIZE or has_accelerator():
        return function(rows)
    return merge_leading_axes(jax.lax.map(function, rows.reshape(-1, size, *rows.shape[1:])))
