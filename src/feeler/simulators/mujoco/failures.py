"""How MuJoCo reports a failed step. Gymnasium workers import this module, so it must not import JAX."""

import re

import mujoco

from feeler.utils.errors import SimulationError

ARENA_FULL_WARNINGS = slice(int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL) + 1)
"""The indices of the warnings after which MuJoCo continues without some contacts or constraints."""
INSTABILITY_WARNINGS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)
"""The indices of the warnings after which MuJoCo resets the simulation."""


def is_memory_error(message: str) -> bool:
    """Test whether `message`, from a MuJoCo error, reports that the arena is too small."""
    return re.search("out of memory|arena", message) is not None


def create_memory_error(arena_bytes: int) -> SimulationError:
    """Return the error for an overflow of an arena of `arena_bytes`, with the fix."""
    return SimulationError(
        f"MuJoCo's {arena_bytes:,} bytes of memory cannot store all contacts and constraints, so bodies would pass "
        f'through each other. Increase <size memory> in the model, to <size memory="{16 + arena_bytes // 2**18}M"/> '
        "for example, and remove njmax, nconmax and nstack from <size>."
    )
