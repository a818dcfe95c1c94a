"""Resolving the settings of a run from defaults and overrides."""

import os
from collections.abc import Mapping
from pathlib import Path

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.methods.base import MethodDefinition
from feeler.methods.settings import create_default_settings
from feeler.runs.run import CONFIG_FILE, Run
from feeler.training.actuators import TRACKING_DEFAULTS
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import prefix_input_errors
from feeler.utils.file_io import PathLike, read_toml
from feeler.utils.jit import has_accelerator
from feeler.utils.user_code import resolve_relative_paths

GPU_MINIMUMS = {"learner.envs": 1024, "learner.minibatch": 2048}
GPU_ROLLOUT_STEPS = 64


def read_overrides(
    config: PathLike | None, settings: Mapping[str, object] | None, flags: Mapping[str, object]
) -> dict[str, object]:
    """Collect the settings that the user gave for one run.

    Args:
        config: A TOML file of settings.
        settings: Settings that take precedence over that file.
        flags: Settings that take precedence over both, unless they are None.

    Returns:
        The values by dotted name, with absolute paths in references to code.

    Raises:
        InputError: If `config` cannot be read, or has an invalid setting.
    """
    overrides = {}
    if config is not None:
        overrides = resolve_relative_paths(read_toml(Path(config)), Path(config).parent)
        with prefix_input_errors(os.fspath(config)):
            create_default_settings().apply_overrides(overrides)
    given = flatten_dict(settings or {}) | {name: value for name, value in flags.items() if value is not None}
    return overrides | resolve_relative_paths(given, Path())


def read_run_settings(run: Run) -> Settings:
    """Return the settings that `run` has stored.

    Raises:
        InputError: If one is unknown or invalid.
    """
    with prefix_input_errors(str(run.path / CONFIG_FILE)):
        return create_default_settings().apply_overrides(run.config["settings"])


def merge_settings(method: MethodDefinition, family: Family, overrides: Mapping[str, object]) -> Settings:
    """Apply, weakest first, the defaults of the back end, `method`, `[track]`, a GPU and `family`, and `overrides`.

    Raises:
        InputError: If a setting is unknown or invalid.
    """
    settings = create_default_settings().apply_overrides(family.backend.defaults).apply_overrides(method.defaults)
    if family.backend.step_cost == "high":
        settings = settings.apply_overrides(method.high_step_cost_defaults)
    if family.loops:
        settings = settings.apply_overrides(TRACKING_DEFAULTS)
    family_settings = flatten_dict(family.config.settings)
    with prefix_input_errors(f"{family.source}: settings"):
        with_family = settings.apply_overrides(family_settings)
    if has_accelerator() and "learner.envs" not in family_settings:
        backend = family.backend.select_training_backend(with_family.apply_overrides(overrides))
        if backend.is_jittable:
            # A GPU's time depends on the number of sequential steps and hardly on their width, so batches are wider.
            minimums = {**GPU_MINIMUMS, **method.gpu_minimums}
            settings = settings.apply_overrides({name: max(settings[name], value) for name, value in minimums.items()})
            steps = backend.gpu_step_factor * settings["steps"]
            settings = settings.apply_overrides({"steps": steps, "learner.rollout_steps": GPU_ROLLOUT_STEPS})
    return settings.apply_overrides(family_settings).apply_overrides(overrides)
