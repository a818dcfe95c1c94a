"""The interface of a method."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from feeler.agents.spec import AgentSpec
from feeler.algorithms.registry import create_algorithm
from feeler.core.config_group import ConfigGroup
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.training.budgets import PhaseBudget
from feeler.training.config import PolicyConfig
from feeler.training.phase import Phase


class PhaseSpec(NamedTuple):
    """A phase before a method's final one, which `--from` can take from another run.

    Attributes:
        budget: Its default budget.
        fixed_settings: Prefixes of the settings that cannot change once it has run.
        has_result: Whether an agent with a given spec contains its result.
        explain_mismatch: Given such a spec, returns why its result cannot be used on a family, with the fix; or None.
        has_policy: Whether its checkpoints can act.
    """

    budget: PhaseBudget
    fixed_settings: tuple[str, ...]
    has_result: Callable[[AgentSpec], bool]
    explain_mismatch: Callable[[AgentSpec, Family], str | None] = lambda spec, family: None
    has_policy: bool = True


def resolve_policy_batch_sizes(
    settings: Settings, override_names: Collection[str], family: Family, phases: Collection[str]
) -> Settings:
    """Adapt the batch sizes to the budget of the `policy` phase. See `MethodDefinition.resolve_settings`."""
    sizes = create_algorithm(settings).resolve_batch_sizes("policy", settings["policy.steps"], override_names)
    return settings.apply_overrides(sizes)


@dataclass(frozen=True)
class MethodDefinition:
    """Everything that shared code knows about a method.

    The module `controller`, next to the one that holds the definition, lists the method's `CONTROLLER_TYPES`. Loading
    an agent imports only that module.

    Attributes:
        description: One line for `feeler list`.
        create_phases: Returns the phases for a family and resolved settings. It checks their memory limits.
        config_groups: The settings that it reads, other than those of the run, the algorithm and the selectors.
        reusable_phases: The phases before the final one, in order.
        final_phase: The phase that gets the remaining steps.
        resolve_settings: Given the settings with budgets, the names of the user's overrides, the family and the
            reusable phases that will run, returns the settings with default sizes adapted to those.
        selector_setting: The setting that `--selector` sets.
        defaults: Settings whose default differs for this method.
        high_step_cost_defaults: Further defaults, for simulators whose steps are expensive.
        gpu_minimums: Lower bounds on defaults, when the simulator runs on a GPU.
        observes_task: Whether its final agent is given the true task, so a test family needs the same parameters.
        explain_unused_setting: Returns why one of its settings has no effect given the others, with the fix; or None.
        explain_fixed_budget: Returns why a run with the given settings cannot be extended, as a sentence; or None.
    """

    description: str
    create_phases: Callable[[Family, Settings], list[Phase]]
    config_groups: tuple[type[ConfigGroup], ...] = (PolicyConfig,)
    reusable_phases: Mapping[str, PhaseSpec] = field(default_factory=dict)
    final_phase: str = "policy"
    resolve_settings: Callable[[Settings, Collection[str], Family, Collection[str]], Settings] = (
        resolve_policy_batch_sizes
    )
    selector_setting: str = "policy.selector"
    defaults: Mapping[str, object] = field(default_factory=dict)
    high_step_cost_defaults: Mapping[str, object] = field(default_factory=dict)
    gpu_minimums: Mapping[str, int] = field(default_factory=dict)
    observes_task: bool = False
    explain_unused_setting: Callable[[str, Settings], str | None] = lambda name, settings: None
    explain_fixed_budget: Callable[[Settings], str | None] = lambda settings: None
