"""Resolution of collisions between a simulator's metric names and Feeler's."""

from collections.abc import Collection, Mapping

PREFIX = "measure_"


def rename_collisions[T](metrics: Mapping[str, T], reserved_names: Collection[str]) -> dict[str, T]:
    """Prefix each metric whose name is reserved, so that it can share a row with Feeler's values.

    Args:
        metrics: Values by the name that the simulator gave them.
        reserved_names: The names of Feeler's values in the row.

    Returns:
        `metrics` in the same order. A reserved name gets `PREFIX`, repeated until the name is unique.
    """
    renamed: dict[str, T] = {}
    for name, value in metrics.items():
        key = name
        while key in reserved_names or key in renamed or (key != name and key in metrics):
            key = PREFIX + key
        renamed[key] = value
    return renamed
