"""A tree of small arrays as one array. Each array that enters or leaves compiled code costs microseconds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from feeler.rollout.transition import HostOrDeviceArray

_WORD_DTYPES = {"f": np.float32, "i": np.int32, "u": np.uint32}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedTree:
    """The bits of all leaves, concatenated as 32-bit words.

    Attributes:
        leaf_types: The shape and the `dtype.kind` of each leaf.
    """

    words: HostOrDeviceArray
    structure: PyTreeDef = field(metadata={"static": True})
    leaf_types: tuple[tuple[tuple[int, ...], str], ...] = field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: PyTree) -> PackedTree:
        """Pack `tree`, whose leaves are all NumPy arrays or all JAX arrays."""
        leaves, structure = jax.tree.flatten(tree)
        words = leaves[0].__array_namespace__().concat([_convert_to_words(leaf) for leaf in leaves])
        return cls(words, structure, tuple((leaf.shape, leaf.dtype.kind) for leaf in leaves))

    @classmethod
    def stack(cls, parts: Sequence[PackedTree]) -> PackedTree:
        """Stack `parts`, so that they unpack to NumPy arrays with a new first axis."""
        return cls(np.stack([part.words for part in parts]), parts[0].structure, parts[0].leaf_types)

    def unpack(self) -> PyTree:
        """Return the tree, with the array type of `words`."""
        return self._split_words(self.words)

    def unpack_to_numpy(self) -> PyTree:
        """Return the tree, with NumPy arrays."""
        return self._split_words(np.asarray(self.words))

    def _split_words(self, words: HostOrDeviceArray) -> PyTree:
        leaves = []
        start = 0
        for shape, kind in self.leaf_types:
            end = start + math.prod(shape)
            part = words[..., start:end].reshape((*words.shape[:-1], *shape))
            leaves.append(part != 0 if kind == "b" else part.view(_WORD_DTYPES[kind]))
            start = end
        return self.structure.unflatten(leaves)


def _convert_to_words(leaf: HostOrDeviceArray) -> HostOrDeviceArray:
    flat = leaf.reshape(-1)
    kind = leaf.dtype.kind
    return flat.astype(np.int32) if kind == "b" else flat.astype(_WORD_DTYPES[kind]).view(np.int32)
