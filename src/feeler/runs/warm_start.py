"""`--from`: reusing a method's earlier phases from another run."""

from collections.abc import Mapping
from dataclasses import replace

from feeler.core.schema import get_reference_name
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition
from feeler.runs.run import Ledger, Run, count_steps
from feeler.training.probe_limits import LIMIT_SETTINGS
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError
from feeler.utils.file_io import PathLike


def find_source_checkpoint(from_run: PathLike, method: MethodDefinition, family: Family) -> tuple[Run, Ledger]:
    """Find the checkpoint at which the reusable phases of a run end.

    Args:
        from_run: A run or one of its checkpoints.
        method: The method of the new run.
        family: The family of the new run.

    Returns:
        The checkpoint, and the steps of the phases that it supplies.

    Raises:
        InputError: If it has no phase that `method` can reuse on `family`.
    """
    source = Run.open(from_run)
    ledger = {name: steps for name, steps in source.ledger.items() if name in method.reusable_phases}
    if count_steps(ledger) in source.checkpoints:
        source = replace(source, step=count_steps(ledger))
    spec = source.spec
    phases = [method.reusable_phases[name] for name in ledger]
    if not phases or not phases[-1].has_result(spec):
        raise InputError(f"{from_run} has no earlier phase that this method can use. Leave out --from.")
    if spec.observations != family.spaces.observations or spec.actions != family.spaces.actions:
        raise InputError(f"{from_run} was trained with other observations or actions. Use a run of this family.")
    for phase in phases:
        if reason := phase.explain_mismatch(spec, family):
            raise InputError(f"{from_run} {reason}")
    if spec.true_parameters and spec.true_parameters != family.parameter_space.parameters:
        raise InputError(f"{from_run} takes the true parameters as input, in other ranges. Use a run of this family.")
    return source, ledger


def inherit_overrides(source: Run, overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the user's overrides for `source`, updated with `overrides`.

    The seed is not inherited. If `overrides` contain a budget, no budget is inherited.
    """
    names = [name for name in source.config["chosen"] if name != "seed"]
    if any(map(_is_budget, overrides)):
        names = [name for name in names if not _is_budget(name)]
    source_values = flatten_dict(source.config["settings"])
    return {name: source_values[name] for name in names} | dict(overrides)


def inherit_settings(
    settings: Settings, overrides: Mapping[str, object], method: MethodDefinition, source: Run, inherited: Ledger
) -> Settings:
    """Copy the settings that the inherited phases have fixed.

    Args:
        settings: The settings of the new run.
        overrides: Those that the user gave.
        method: The method of the new run.
        source: The run that supplies the phases.
        inherited: The steps of those phases.

    Returns:
        `settings`, with the values in `source` for the fixed ones.

    Raises:
        InputError: If that would change one of `overrides`, or a safety limit.
    """
    prefixes = tuple(prefix for phase in inherited for prefix in method.reusable_phases[phase].fixed_settings)
    source_values = flatten_dict(source.config["settings"])
    fixed = {name: value for name, value in source_values.items() if name.startswith(prefixes)}
    for name in settings.code_names:
        # A class that was passed in Python may not be importable by its stored name.
        if callable(settings[name]) and get_reference_name(settings[name]) == fixed.get(name):
            del fixed[name]
    merged = settings.apply_overrides(fixed)
    active_limits = [name for name in LIMIT_SETTINGS if settings[name]]  # these may come from the family file
    for name in (*overrides, *active_limits):
        if merged[name] != settings[name]:
            raise InputError(
                f"{name} is {merged[name]!r} in {source}, whose earlier phases are reused unchanged. Leave it out."
            )
    return merged


def _is_budget(setting_name: str) -> bool:
    return setting_name.rpartition(".")[2] == "steps"
