"""Observation and action spaces. Simulators and agents share them, and each agent stores its own."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feeler.core.schema import Schema
from feeler.utils.errors import InputError

type AnyArray = Any
"""A NumPy or JAX array. The two have no common static type, and this module must not import JAX."""
type Observation = np.ndarray | np.int64 | dict[str | None, np.ndarray | np.int64]
"""An observation in Gymnasium's format."""

MAX_ABS_OBSERVATION = 1e15
"""The square of a larger value overflows float32 statistics, so such a value is treated as non-finite."""
MAX_ACTION_OVERSHOOT = 0.05
"""The fraction of its range by which a measured action may exceed a bound. More indicates a fault or other units."""


def convert_to_float32(value: Any) -> np.ndarray:
    """Convert numbers to an array in which masked elements are NaN, and values too large for float32 are infinite.

    Raises:
        TypeError, ValueError: If `value` is not numeric.
    """
    if type(value) is np.ndarray and value.dtype == np.float32:
        return value
    with np.errstate(over="ignore"):
        if np.ma.isMaskedArray(value) or (isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value))):
            return np.ma.filled(np.ma.asarray(value, np.float32), np.nan)
        return np.asarray(value, np.float32)


class ObservationField(Schema):
    """One component of an observation.

    Attributes:
        key: Its key, or None if the observation is not a dictionary.
        shape: The shape of its value.
        categories: The number of values of a discrete component, which is flattened to a one-hot vector.
        first: The lowest value of a discrete component.
    """

    key: str | None = None
    shape: tuple[int, ...]
    categories: int | None = None
    first: int = 0

    @property
    def size(self) -> int:
        """The number of elements after flattening."""
        return self.categories or math.prod(self.shape)

    @property
    def raw_size(self) -> int:
        """The number of elements before one-hot encoding."""
        return 1 if self.categories else self.size

    def flatten(self, observation: object) -> np.ndarray:
        """Return this component of `observation` as a float32 vector.

        Raises:
            InputError: If it is missing, is not numeric, has the wrong shape, or is not a valid category.
        """
        if self.key is not None:
            if not isinstance(observation, Mapping) or self.key not in observation:
                raise InputError(f"The observation has no key {self.key!r}. Pass a dictionary that has it.")
            observation = observation[self.key]
        try:
            value = convert_to_float32(observation)
        except TypeError, ValueError:
            raise InputError(f"The observation {observation!r} is not numeric. Pass shape {self.shape}.") from None
        if value.size != math.prod(self.shape) or (value.ndim > 1 and value.shape != self.shape):
            suffix = "" if self.key is None else f"'s {self.key!r}"
            raise InputError(f"The observation{suffix} has shape {value.shape}. Pass one of shape {self.shape}.")
        if self.categories is None:
            return value.reshape(-1)
        one_hot = np.arange(self.categories) + self.first == value.item()
        if not one_hot.any():
            last = self.first + self.categories - 1
            raise InputError(f"The observation {value.item():g} is not an integer in {self.first}..{last}.")
        return one_hot.astype(np.float32)

    def unflatten(self, flat: np.ndarray) -> np.ndarray | np.int64:
        """Convert the vector `flat` back to an array of `shape`, or to a category."""
        return flat.reshape(self.shape) if self.categories is None else np.int64(self.first + flat.argmax())


class ObservationSpace(Schema):
    """The fields of an observation, in the order in which they are concatenated."""

    fields: tuple[ObservationField, ...] = ()

    @classmethod
    def create_vector(cls, size: int) -> ObservationSpace:
        """Return the space of vectors with `size` elements."""
        return cls(fields=(ObservationField(shape=(size,)),))

    @property
    def size(self) -> int:
        """The length of a flat observation."""
        return sum(field.size for field in self.fields)

    def flatten(self, observation: object) -> np.ndarray:
        """Return `observation` as a float32 vector. Raises `InputError` if it does not match the fields."""
        parts = [field.flatten(observation) for field in self.fields]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def unflatten(self, flat: np.ndarray) -> Observation:
        """Convert the vector `flat` back to Gymnasium's format."""
        boundaries = np.cumsum([field.size for field in self.fields])
        parts = np.split(flat, boundaries)[:-1]
        values = {field.key: field.unflatten(part) for field, part in zip(self.fields, parts, strict=True)}
        return values.get(None, values)


class ContinuousActionSpace(Schema):
    """Bounded real actions. A batch has one flat action per row, and networks use values normalized to [-1, 1]."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]

    @classmethod
    def from_bounds(cls, low: ArrayLike, high: ArrayLike) -> ContinuousActionSpace:
        """Return the space between the arrays `low` and `high`, rounded to float32."""
        low = np.asarray(low, np.float32)
        high = np.asarray(high, np.float32)
        return cls(low=tuple(low.ravel().tolist()), high=tuple(high.ravel().tolist()), shape=low.shape)

    @property
    def size(self) -> int:
        """The length of a flat action."""
        return len(self.low)

    def _get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([self.low], np.float32), np.array([self.high], np.float32)

    def decode(self, sample: AnyArray) -> AnyArray:
        """Convert the normalized batch `sample` to actions within the bounds."""
        low, high = self._get_bounds()
        return self.clip(sample * ((high - low) / 2) + (high + low) / 2)

    def clip(self, action: AnyArray) -> AnyArray:
        """Clip the batch `action` to the bounds."""
        return action.clip(*self._get_bounds())

    def encode(self, action: AnyArray) -> AnyArray:
        """Normalize the batch `action`, so that the bounds map to -1 and 1."""
        low, high = self._get_bounds()
        return (action - (high + low) / 2) / np.where(high > low, (high - low) / 2, np.float32(1))

    def is_executable(self, action: AnyArray) -> AnyArray:
        """Return, for each row of `action`, whether it is within `MAX_ACTION_OVERSHOOT` of the bounds."""
        low, high = self._get_bounds()
        margin = MAX_ACTION_OVERSHOOT * (high - low) + 1e-6 * np.abs(high)
        return ((action >= low - margin) & (action <= high + margin)).all(axis=1)

    def get_zero_action(self, count: int) -> np.ndarray:
        """Return a batch of `count` copies of the action nearest to zero."""
        return self.clip(np.zeros((count, self.size), np.float32))

    def sample_actions(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Sample flat actions uniformly with `rng`, with `shape` as the leading axes."""
        return rng.uniform(self.low, self.high, (*shape, self.size)).astype(np.float32)

    def flatten(self, action: object) -> np.ndarray:
        """Return `action` as a float32 vector. Raises `InputError` unless it has `size` finite elements."""
        try:
            value = convert_to_float32(action).reshape(-1)
        except TypeError, ValueError:
            value = np.zeros(0, np.float32)
        if value.size != self.size or not np.abs(value).max() < MAX_ABS_OBSERVATION:
            raise InputError(f"The action {action!r} is not valid. Pass finite numbers of shape {self.shape}.")
        return value

    def unflatten(self, flat: np.ndarray) -> np.ndarray:
        """Return a copy of `flat` with the space's shape."""
        return np.array(flat).reshape(self.shape)


class DiscreteActionSpace(Schema):
    """One of `count` actions. Batches contain indices from 0, and the user's actions are numbered from `first`."""

    count: int
    first: int = 0

    @property
    def size(self) -> int:
        """The length of a one-hot action."""
        return self.count

    def decode(self, sample: AnyArray) -> AnyArray:
        """Return the batch `sample` unchanged: networks sample indices directly."""
        return sample

    def encode(self, action: AnyArray) -> AnyArray:
        """Convert the indices `action` to one-hot vectors."""
        choices = np.arange(self.count, dtype=np.int32).reshape((1,) * action.ndim + (-1,))
        return (action[..., None] == choices).astype(np.float32)

    def get_zero_action(self, count: int) -> np.ndarray:
        """Return a batch of `count` copies of index 0."""
        return np.zeros(count, np.int32)

    def sample_actions(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Sample an array of indices of `shape` uniformly with `rng`."""
        return rng.integers(self.count, size=shape, dtype=np.int32)

    def flatten(self, action: ArrayLike) -> np.ndarray:
        """Return the index of the user's `action`. Raises `InputError` if it is not in the space."""
        choices = range(self.first, self.first + self.count)
        if np.size(action) != 1 or np.ma.is_masked(action) or np.asarray(action).item() not in choices:
            raise InputError(f"The action {action!r} is not valid. Pass one of {list(choices)}.")
        return np.asarray(np.asarray(action).item() - self.first, np.int32)

    def unflatten(self, flat: np.ndarray) -> int:
        """Convert the index `flat` to the user's action."""
        return int(flat) + self.first


ActionSpace = ContinuousActionSpace | DiscreteActionSpace
