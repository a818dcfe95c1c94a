"""Named parts of a flat feature vector, so that no code computes offsets."""

from dataclasses import dataclass

from jaxtyping import Array, Float


@dataclass(frozen=True)
class FeatureLayout:
    """The names and sizes of the parts that are concatenated along the last axis, in order."""

    sizes: tuple[tuple[str, int], ...]

    @classmethod
    def create(cls, **sizes: int) -> FeatureLayout:
        """Create a layout whose parts have the names, sizes and order of the keyword arguments."""
        return cls(tuple(sizes.items()))

    @property
    def size(self) -> int:
        """The total number of features."""
        return sum(size for _, size in self.sizes)

    def get_slice(self, name: str) -> slice:
        """Return the columns of the part `name`.

        Raises:
            KeyError: If there is no such part.
        """
        start = 0
        for part_name, size in self.sizes:
            if part_name == name:
                return slice(start, start + size)
            start += size
        raise KeyError(name)

    def select_part(self, features: Float[Array, "... features"], name: str) -> Float[Array, "... part"]:
        """Return the part `name` of `features`."""
        return features[..., self.get_slice(name)]

    def concatenate_parts(self, **parts: Float[Array, "n part"]) -> Float[Array, "n features"]:
        """Concatenate `parts` in the layout's order.

        Raises:
            ValueError: If their names or sizes differ from the layout's.
        """
        sizes = {name: part.shape[-1] for name, part in parts.items()}
        if sizes != dict(self.sizes):
            raise ValueError(f"Expected feature sizes {dict(self.sizes)}, got {sizes}.")
        ordered = [parts[name] for name, _ in self.sizes]
        return ordered[0].__array_namespace__().concat(ordered, axis=-1)
