"""What a run records about the family and the code that it was trained with."""

from pathlib import Path
from typing import Any

from feeler.core.settings import Settings
from feeler.families.checksums import checksum_loaded_code
from feeler.families.family import Family


def describe_family(family: Family) -> dict[str, Any]:
    """Return the `family` entry of a run's config: the name, the horizon and the declaration."""
    family_config = family.config.model_dump(mode="json", exclude_defaults=True)
    return {"name": family.name, "horizon": family.horizon, "declaration": family_config}


def compute_file_checksums(family: Family, settings: Settings) -> dict[str, dict[str, str]]:
    """Return the `files` entry of a run's config.

    Args:
        family: Gives the checksums of the family file and of the simulator's files, from when it was loaded.
        settings: May name the user's selector, encoder or kernel.

    Returns:
        Checksums by absolute path, under the keys `family`, `simulator` and `code`.
    """
    return {
        "family": dict(family.file_checksums),
        "simulator": dict(family.simulator_checksums),
        "code": checksum_loaded_code((settings[name] for name in settings.code_names), Path()),
    }
