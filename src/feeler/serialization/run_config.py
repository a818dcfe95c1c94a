"""Reading a run's config.json."""

from pathlib import Path
from typing import Any

from feeler.serialization.documents import check_required_keys, read_document
from feeler.serialization.migrations import migrate_run_config

_REQUIRED_KEYS: dict[str, type] = {
    "method": str,
    "family.name": str,
    "family.horizon": int,
    "family.declaration": dict,
    "task": dict,
    "from": object,
    "chosen": list,
    **{f"settings.{name}": int for name in ("steps", "seed")},
    **{f"settings.learner.{name}": int for name in ("envs", "rollout_steps", "minibatch")},
}


def read_run_config(path: Path) -> dict[str, Any]:
    """Return the content of the config.json at `path`, in the current format.

    Raises:
        InputError: If it is damaged, or has a later format.
    """
    stored = read_document(path)
    check_required_keys(path, stored, _REQUIRED_KEYS)
    config = migrate_run_config(stored)
    check_required_keys(path, config, {"files": dict, **{f"settings.{name}": object for name in config["chosen"]}})
    if "target" in config:
        check_required_keys(path, config, {"target.task": object, "target.horizon": int})
    return config
