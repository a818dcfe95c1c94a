"""The built-in MuJoCo objectives by id. Runs store the id, so the classes can be moved or renamed."""

import pkgutil
from typing import TYPE_CHECKING

from feeler.utils.errors import UnknownNameError

if TYPE_CHECKING:
    from feeler.simulators.mujoco.objective import Objective

BUILTIN_OBJECTIVES = {
    "builtin:hopper": "locomotion:Hopper",
    "builtin:walker2d": "locomotion:Walker2d",
    "builtin:half-cheetah": "locomotion:HalfCheetah",
    "builtin:ant": "locomotion:Ant",
    "builtin:pusher": "arms:Pusher",
    "builtin:striker": "arms:Striker",
    "builtin:striker-epi": "arms:StrikerEPI",
    "builtin:thrower": "arms:Thrower",
}


def is_builtin_objective(reference: object) -> bool:
    """Return whether `reference` has the form `builtin:id`."""
    return isinstance(reference, str) and reference.startswith("builtin:")


def load_builtin_objective(reference: str) -> type[Objective]:
    """Import the class that `reference` names. Raises `UnknownNameError` if it is not in `BUILTIN_OBJECTIVES`."""
    if reference not in BUILTIN_OBJECTIVES:
        raise UnknownNameError("built-in objective", reference, BUILTIN_OBJECTIVES)
    return pkgutil.resolve_name(f"feeler.simulators.builtin.{BUILTIN_OBJECTIVES[reference]}")
