"""Detection of friction ranges that the other geom of a contact overrides, in whole or in part."""

from collections.abc import Sequence

import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.contacts import list_friction_partners, list_paired_geoms
from feeler.simulators.mujoco.parameter_index import ParameterIndex
from feeler.utils.errors import InputError

SETTLING_SECONDS = 0.25
MAX_SETTLING_INTERVALS = 4
MAX_LISTED_GEOMS = 5

type FrictionRanges = dict[int, tuple[float, float]]
"""The minimum and maximum sliding friction, by geom index."""


def require_unmasked_friction(
    parameter_index: ParameterIndex, parameter: Parameter, declared: Sequence[Parameter]
) -> None:
    """Check that every value of a friction parameter determines the friction of some contact.

    Args:
        parameter_index: The model's parameters.
        parameter: The parameter to check. Other properties than friction pass, as does a fixed nominal value.
        declared: The family's parameters, which may vary the friction of the other geom of a contact.

    Raises:
        InputError: If part of the range is masked for every geom that `parameter` sets.
    """
    model = parameter_index.model
    ranges = _get_friction_ranges(parameter_index, [parameter])
    if model.nflex or all(low == high == model.geom_friction[geom, 0] for geom, (low, high) in ranges.items()):
        return
    other_ranges = _get_friction_ranges(parameter_index, declared)
    masking_geoms = {}
    for geom in ranges:
        if list_friction_partners(model, geom):
            masking_geoms[geom] = _find_masking_geoms(model, geom, ranges, other_ranges)
            if not masking_geoms[geom]:
                return
    if not masking_geoms:
        return
    geom = next(iter(masking_geoms))
    fixes = masking_geoms[geom]
    labels = [
        f"{parameter_index.get_label('geom', other)} ({_format_range(_get_range(model, other, other_ranges))})"
        for other in list(fixes)[:MAX_LISTED_GEOMS]
    ]
    raise InputError(
        f"{parameter.name} gives geom {parameter_index.get_label('geom', geom)} a friction of "
        f"{_format_range(ranges[geom])}, which is wholly or partly masked by {', '.join(labels)}. "
        f"{next(iter(fixes.values()))}"
    )


def _find_masking_geoms(
    model: mujoco.MjModel, geom: int, ranges: FrictionRanges, other_ranges: FrictionRanges
) -> dict[int, str]:
    """Return the geoms that mask `geom`, each with the cause and a fix. Empty if one of its contacts is unmasked."""
    pair_fix = "A <pair> has a separate friction. Remove that <pair> from the model."
    fixes = dict.fromkeys(list_paired_geoms(model, geom), pair_fix)
    partners = [*list_friction_partners(model, geom), *fixes]
    for other in partners:
        # Geoms of one tied parameter change together, so the contact follows the parameter whichever one applies.
        if other not in fixes and other not in ranges:
            fixes[other] = _explain_masking(model, geom, other, ranges[geom], _get_range(model, other, other_ranges))
    if not any(fixes.values()):
        return {}
    expected = {other: fixes.get(other, "") for other in _select_expected_partners(model, geom, partners)}
    return expected if all(expected.values()) else {}


def _explain_masking(
    model: mujoco.MjModel, geom: int, other: int, geom_range: tuple[float, float], other_range: tuple[float, float]
) -> str:
    """Return why `other` masks part of `geom_range` and a fix, or an empty string if it does not."""
    priority, other_priority = model.geom_priority[[geom, other]]
    low, high = geom_range
    other_low, other_high = other_range
    rule = model.opt.fricmix
    fix = f'vary the other geom\'s friction instead, or set priority="{other_priority + 1}" on this geom in the model.'
    if priority > other_priority:
        return ""
    if priority < other_priority:
        return f"A contact uses the friction of the geom with the higher priority. Either {fix}"
    if rule == mujoco.mjtFricMix.mjFRICMIX_MAX and low < other_low and not np.isclose(low, other_low):
        return f"A contact uses the larger friction of its two geoms. Keep it at {other_low:g} or more, {fix}"
    if rule == mujoco.mjtFricMix.mjFRICMIX_MIN and high > other_high and not np.isclose(high, other_high):
        return f'With fricmix="min", a contact uses the smaller friction. Keep it at {other_high:g} or less, {fix}'
    if rule == mujoco.mjtFricMix.mjFRICMIX_GEOMETRIC and other_high == 0:
        return f'With fricmix="geometric", a friction of 0 on either geom gives 0. Either {fix}'
    return ""


def _select_expected_partners(model: mujoco.MjModel, geom: int, partners: list[int]) -> list[int]:
    """Return, for each other kinematic tree, the `partners` that `geom` lands on, or all if it lands on none.

    Static geoms count as one tree. Self-collisions count only if `geom` can touch no other tree.
    """
    tree = np.where(model.body_weldid == 0, 0, model.body_rootid)[model.geom_bodyid]
    external = [other for other in partners if tree[other] != tree[geom]] or partners
    touched = _simulate_contacts(model, geom).intersection(external)
    touched_trees = {tree[other] for other in touched}
    return sorted(touched) + [other for other in external if tree[other] not in touched_trees]


def _simulate_contacts(model: mujoco.MjModel, geom: int) -> set[int]:
    """Return the first geoms that `geom` touches as the model settles from `qpos0` with zero controls."""
    data = mujoco.MjData(model)
    touched: set[int] = set()
    for _ in range(MAX_SETTLING_INTERVALS):
        for _ in range(max(1, round(SETTLING_SECONDS / model.opt.timestep))):
            mujoco.mj_step(model, data)
            pairs = data.contact.geom
            touched.update(pairs[(pairs == geom).any(axis=1)].ravel().tolist())
        if touched:
            break
    return touched - {geom}


def _get_friction_ranges(parameter_index: ParameterIndex, parameters: Sequence[Parameter]) -> FrictionRanges:
    ranges: FrictionRanges = {}
    for parameter in parameters:
        if not parameter.name.startswith("geom."):
            continue
        for target in parameter_index.find_targets(parameter.name, parameter.relative).values():
            if target.property == "friction":
                unit = parameter_index.get_target_value(target) if parameter.relative else 1.0
                bounds = (parameter.low * unit, parameter.high * unit, *ranges.get(target.id, ()))
                ranges[target.id] = min(bounds), max(bounds)
    return ranges


def _get_range(model: mujoco.MjModel, geom: int, ranges: FrictionRanges) -> tuple[float, float]:
    nominal = float(model.geom_friction[geom, 0])
    return ranges.get(geom, (nominal, nominal))


def _format_range(bounds: tuple[float, float]) -> str:
    low, high = bounds
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
