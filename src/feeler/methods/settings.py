"""Composing the settings of all registered components, and finding those that one run reads."""

from collections.abc import Collection, Iterable

from feeler.algorithms.config import LearnerConfig
from feeler.algorithms.registry import ALGORITHMS, get_algorithm_type
from feeler.core.config_group import ConfigGroup
from feeler.core.settings import Settings
from feeler.methods.registry import METHODS, get_method
from feeler.selectors.registry import SELECTORS
from feeler.simulators.registry import list_config_groups
from feeler.training.config import RunConfig
from feeler.utils.errors import InputError


def create_default_settings() -> Settings:
    """Return every setting of every component, with its general default."""
    groups: list[type[ConfigGroup]] = [
        RunConfig,
        LearnerConfig,
        *(get_algorithm_type(name).config_type for name in ALGORITHMS),
    ]
    groups += list_config_groups()
    groups += [group for name in METHODS for group in get_method(name).config_groups]
    groups += [group for selector in SELECTORS.values() for group in selector.config_groups]
    return Settings.create(groups)


def list_used_settings(method_name: str, settings: Settings) -> set[str]:
    """Return the names that the method `method_name` declares, with the algorithm and the selectors in `settings`."""
    method_groups = get_method(method_name).config_groups
    algorithm_group = get_algorithm_type(settings["learner.algorithm"]).config_type
    groups: list[type[ConfigGroup]] = [RunConfig, LearnerConfig, algorithm_group, *list_config_groups(), *method_groups]
    selected = [settings[name] for name in _collect_names(method_groups) if name.endswith(".selector")]
    groups += [group for name, selector in SELECTORS.items() if name in selected for group in selector.config_groups]
    return _collect_names(groups)


def check_settings_used(names: Collection[str], method_name: str, settings: Settings) -> None:
    """Check that a run of the method `method_name` with `settings` reads each of the settings `names`.

    Raises:
        InputError: If one has no effect.
    """
    used_names = list_used_settings(method_name, settings)
    for name in names:
        if name in used_names:
            reason = get_method(method_name).explain_unused_setting(name, settings)
        else:
            reason = _explain_undeclared_setting(name, method_name, settings)
        if reason:
            raise InputError(f"{name} has no effect: {reason}")


def _explain_undeclared_setting(name: str, method_name: str, settings: Settings) -> str:
    if readers := [other for other in ALGORITHMS if name in get_algorithm_type(other).config_type.get_setting_names()]:
        return (
            f"learner.algorithm is {settings['learner.algorithm']}. Remove it, or set learner.algorithm={readers[0]}."
        )
    if readers := [other for other, selector in SELECTORS.items() if name in _collect_names(selector.config_groups)]:
        return f"only the selector {' or '.join(readers)} reads it. Remove it, or add --selector {readers[0]}."
    readers = [other for other in METHODS if name in _collect_names(get_method(other).config_groups)]
    return f"the method {method_name} does not read it. Remove it, or use --method {' or '.join(readers)}."


def _collect_names(groups: Iterable[type[ConfigGroup]]) -> set[str]:
    return {name for group in groups for name in group.get_setting_names()}
