"""The selectors, by name. Each is imported when it is used, since their libraries import slowly."""

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeler.core.config_group import ConfigGroup
from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.base import Selector, import_custom_object
from feeler.selectors.config import ADRConfig, DoraemonConfig, GPConfig, GPLCBConfig, GridConfig, ProgressConfig
from feeler.selectors.custom import CustomSelectorAdapter
from feeler.utils.user_code import wrap_user_errors


class SelectorDefinition(NamedTuple):
    """A built-in selector.

    Attributes:
        description: One line for `feeler list`.
        reference: Its class, as `module:name` within this package. It has a class method `create(settings, family)`.
        config_groups: The settings that it reads.
    """

    description: str
    reference: str
    config_groups: tuple[type[ConfigGroup], ...] = ()


SELECTORS = {
    "uniform": SelectorDefinition("Uniform samples from the parameter ranges", "uniform:UniformSelector"),
    "grid": SelectorDefinition("A fixed grid of tasks, as in EPI", "grid:GridSelector", (GridConfig,)),
    "gp-lcb": SelectorDefinition(
        "The task with the lowest confidence bound on its return, as in AL-EPI", "gp_lcb:GPLCBSelector", (GPLCBConfig,)
    ),
    "gp-progress": SelectorDefinition(
        "Tasks in proportion to how fast their return is changing, smoothed by a GP",
        "gp_progress:GPProgressSelector",
        (GPConfig, ProgressConfig),
    ),
    "alp-gmm": SelectorDefinition(
        "Samples from a Gaussian mixture fitted to learning progress", "alp_gmm:ALPGMMSelector", (ProgressConfig,)
    ),
    "adr": SelectorDefinition(
        "Ranges that grow from the nominal task while their bounds are solved", "adr:ADRSelector", (ADRConfig,)
    ),
    "doraemon": SelectorDefinition(
        "The widest Beta distributions on which half the episodes succeed",
        "doraemon:DoraemonSelector",
        (DoraemonConfig,),
    ),
}


def create_selector(reference: str | Callable[[], Selector], settings: Settings, family: Family) -> Selector:
    """Create a selector, and run it once so that an error in its settings or its code is raised early.

    Args:
        reference: The name of a built-in selector, `file.py:Class`, or a class.
        settings: The run's settings.
        family: The family whose tasks it selects.

    Raises:
        InputError: If the selector is unknown, or fails.
    """
    selector: Selector
    if isinstance(reference, str) and reference in SELECTORS:
        selector = pkgutil.resolve_name(f"{__package__}.{SELECTORS[reference].reference}").create(settings, family)
    else:
        with wrap_user_errors("Creating the selector"):
            selector = CustomSelectorAdapter(import_custom_object("selector", reference, SELECTORS)())
    rng = np.random.default_rng(0)
    state = selector.start(len(family.parameter_space.varying_indices), rng)
    if isinstance(selector, CustomSelectorAdapter):
        selector.update(state, selector.select(state, 2, rng)[:0], np.zeros(0))
    return selector
