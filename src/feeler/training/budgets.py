"""Dividing a run's steps among its phases."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from feeler.algorithms.base import MIN_ITERATION_COUNT
from feeler.core.settings import Settings
from feeler.utils.errors import InputError


class PhaseBudget(NamedTuple):
    """The default budget of a phase.

    Attributes:
        fraction: Its fraction of the run's steps.
        is_optional: Whether a budget of 0 skips the phase. It is then skipped if its default is too small.
    """

    fraction: float
    is_optional: bool = False


def divide_budget(
    settings: Settings,
    phases: Mapping[str, PhaseBudget],
    final_phase: str,
    override_names: Collection[str],
    inherited_steps: int,
) -> Settings:
    """Give each phase a budget, in the setting `PHASE.steps`.

    Args:
        settings: The settings, in which a budget may be None.
        phases: The phases that will run before the final one.
        final_phase: The phase that gets the remaining steps.
        override_names: The settings that the user gave.
        inherited_steps: The steps that another run spent on earlier phases. They count too.

    Returns:
        `settings` with every budget set, and `steps` their sum.

    Raises:
        InputError: If the budgets exceed `steps`, or one is too small.
    """
    total = settings["steps"]
    min_steps = MIN_ITERATION_COUNT * settings["learner.rollout_steps"]
    budgets = {}
    for phase, default in phases.items():
        name = f"{phase}.steps"
        steps = int(default.fraction * total) if settings[name] is None else settings[name]
        if default.is_optional and 0 < steps < min_steps:
            if settings[name] is not None:
                raise InputError(
                    f"{name} = {steps} is too small to learn from. Set it to 0, or to {min_steps} or more."
                )
            steps = 0
        budgets[name] = steps
    earlier_steps = inherited_steps + sum(budgets.values())
    final_steps = settings[f"{final_phase}.steps"]
    if final_steps is None:
        final_steps = total - earlier_steps
        if final_steps <= 0 < earlier_steps:
            raise InputError(
                f"The phases before the {final_phase} take {earlier_steps:,} steps of {total:,}. Raise --steps."
            )
    summed_steps = earlier_steps + final_steps
    if "steps" in override_names and summed_steps > total:
        raise InputError(f"The phases add up to {summed_steps:,} steps, over {total:,}. Raise --steps.")
    return settings.apply_overrides({**budgets, f"{final_phase}.steps": final_steps, "steps": summed_steps})
