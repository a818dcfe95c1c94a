"""Static analysis of which geoms of a MuJoCo model can collide."""

import mujoco
import numpy as np

_CONTACT_DISABLE_FLAGS = int(mujoco.mjtDisableBit.mjDSBL_CONTACT) | int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)


def list_paired_geoms(model: mujoco.MjModel, geom: int) -> list[int]:
    """Return the geoms that share a `<pair>` element with `geom`."""
    return [*model.pair_geom1[model.pair_geom2 == geom].tolist(), *model.pair_geom2[model.pair_geom1 == geom].tolist()]


def list_collision_partners(model: mujoco.MjModel, geom: int) -> list[int]:
    """Return the geoms that `geom` can collide with, except through a `<pair>`, which has separate properties."""
    weld = model.body_weldid[model.geom_bodyid]
    parent_weld = model.body_weldid[model.body_parentid[weld]]
    shared_bits = model.geom_contype[geom] & model.geom_conaffinity
    shared_bits |= model.geom_contype & model.geom_conaffinity[geom]
    is_adjacent = ((parent_weld == weld[geom]) | (weld == parent_weld[geom])) & (weld != 0) & (weld[geom] != 0)
    bodies = np.sort([model.geom_bodyid, np.full(model.ngeom, model.geom_bodyid[geom])], axis=0)
    is_excluded = np.isin((bodies[0] << 16) + bodies[1], model.exclude_signature)
    is_excluded[list_paired_geoms(model, geom)] = True
    return np.flatnonzero((shared_bits != 0) & (weld != weld[geom]) & ~is_adjacent & ~is_excluded).tolist()


def list_friction_partners(model: mujoco.MjModel, geom: int) -> list[int]:
    """Return the collision partners of `geom` whose contacts with it have friction (condim above 1)."""

    def get_contact_dimension(other: int) -> int:
        _, condim = max((model.geom_priority[index], model.geom_condim[index]) for index in (geom, other))
        return int(condim)

    return [other for other in list_collision_partners(model, geom) if get_contact_dimension(other) > 1]


def can_collide(model: mujoco.MjModel, geom: int) -> bool:
    """Test whether `geom` has a collision partner or is in a `<pair>`."""
    return bool(list_collision_partners(model, geom) or list_paired_geoms(model, geom))


def explain_unused_friction(model: mujoco.MjModel, geom: int) -> str | None:
    """Return why no contact uses the friction of `geom`, or None if a contact may use it."""
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_OVERRIDE:
        return 'With <flag override="enable">, every contact uses o_friction. Remove that flag.'
    if model.opt.disableflags & _CONTACT_DISABLE_FLAGS:
        return 'The model disables contacts. Remove contact="disable" and constraint="disable" from its <flag>.'
    if not can_collide(model, geom):
        return "The geom collides with nothing."
    if not list_collision_partners(model, geom):
        return "The geom collides only through a <pair>, which has a separate friction. Remove that pair."
    if not list_friction_partners(model, geom):
        return "The geom's contacts are frictionless. Set condim to 3 or more."
    return None
