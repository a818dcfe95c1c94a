"""Control loops: the outputs that follow set points, as a family's `[track]` table declares them."""

from collections.abc import Mapping, Sequence

from feeler.core.column_names import get_column_names
from feeler.core.schema import Schema
from feeler.core.spaces import ActionSpace, AnyArray, DiscreteActionSpace, ObservationSpace
from feeler.utils.errors import InputError, UnknownNameError


class Loop(Schema):
    """One output and its set point.

    Attributes:
        name: The output's name in the family file.
        output: Its index in the flat observation.
        set_point: The index of its set point, or None if that is `constant`.
        constant: The set point, if it is not observed.
    """

    name: str
    output: int
    set_point: int | None = None
    constant: float = 0.0


def parse_loops(
    table: Mapping[str, str | float], observations: ObservationSpace, actions: ActionSpace
) -> tuple[Loop, ...]:
    """Return the loops of a `[track]` table.

    Raises:
        InputError: If a name is unknown or used twice, or `actions` cannot hold all outputs at their set points.
    """
    if not table:
        return ()
    if isinstance(actions, DiscreteActionSpace):
        raise InputError("Integral action needs continuous actions, and these are discrete. Remove [track].")
    if len(table) > actions.size:
        raise InputError(
            f"There are {len(table)} tracked outputs and {actions.size} actuators, which cannot hold them all at their "
            "set points. Track fewer outputs."
        )
    indices = _index_continuous_elements(observations, actions)

    def find_index(name: str) -> int:
        if name not in indices:
            raise UnknownNameError("observation element", name, indices)
        return indices[name]

    loops = tuple(
        Loop(name=name, output=find_index(name), set_point=find_index(target))
        if isinstance(target, str)
        else Loop(name=name, output=find_index(name), constant=target)
        for name, target in table.items()
    )
    outputs = [loop.output for loop in loops]
    for loop in loops:
        if outputs.count(loop.output) > 1 or loop.set_point in outputs:
            raise InputError(f"{loop.name} is tracked twice, or follows a tracked output. Give each its own set point.")
    return loops


def _index_continuous_elements(observations: ObservationSpace, actions: ActionSpace) -> dict[str, int]:
    """Return the flat index of each element by its column name. A scalar also has the name with the index 0."""
    names = iter(get_column_names(observations, actions)[0])
    indices: dict[str, int] = {}
    offset = 0
    for field in observations.fields:
        field_names = [next(names) for _ in range(field.raw_size)]
        if field.categories is None:
            indices |= {name: offset + index for index, name in enumerate(field_names)}
            if field.size == 1:
                indices[f"{field_names[0]}.0"] = offset
        offset += field.size
    return indices


def get_set_points(loops: Sequence[Loop], observation: AnyArray) -> AnyArray:
    """Return the set point of each of `loops`, along the last axis of the flat `observation`."""
    xp = observation.__array_namespace__()
    columns = [
        xp.full_like(observation[..., 0], loop.constant) if loop.set_point is None else observation[..., loop.set_point]
        for loop in loops
    ]
    return xp.stack(columns, axis=-1)


def compute_errors(loops: Sequence[Loop], observation: AnyArray) -> AnyArray:
    """Return each set point less its output, along the last axis of the flat `observation`."""
    outputs = observation.__array_namespace__().stack([observation[..., loop.output] for loop in loops], axis=-1)
    return get_set_points(loops, observation) - outputs
