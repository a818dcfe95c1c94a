"""The schema of a study file: labeled arms, each trained with several seeds."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from feeler.core.field_types import Int, Number, StepCount
from feeler.core.schema import Schema, validate_document
from feeler.families.loader import list_builtin_names, load_family
from feeler.methods.registry import get_method
from feeler.methods.settings import create_default_settings
from feeler.utils.dicts import flatten_dict
from feeler.utils.errors import InputError, UnknownNameError, prefix_input_errors
from feeler.utils.file_io import read_toml
from feeler.utils.user_code import resolve_relative_paths

MAX_RUN_COUNT = 10_000
MAX_DIRECTORY_NAME_LENGTH = 200


def _expand_seed_count(seeds: object) -> object:
    return list(range(min(seeds, MAX_RUN_COUNT + 1))) if type(seeds) is int else seeds


Seeds = Annotated[list[Int], Field(min_length=1), BeforeValidator(_expand_seed_count)]


class ArmConfig(Schema):
    """One table under `arms`."""

    seeds: Seeds | None = None
    family: str | None = None
    method: str | None = None
    selector: str | None = None
    steps: StepCount | None = None
    settings: dict[str, Any] = {}
    task: dict[str, Any] = {}
    sweep: dict[str, Any] = {}
    after: str | None = None


class StudyConfig(Schema):
    """A study file. `family`, `steps`, `seeds` and `settings` are defaults for the arms."""

    family: str | None = None
    steps: StepCount | None = None
    settings: dict[str, Any] = {}
    seeds: Seeds = [0, 1, 2]
    episodes: Int | None = Field(None, ge=1, le=1_000_000)
    splits: list[str] | None = Field(None, min_length=1)
    test_family: str | None = None
    threshold: Number | None = None
    curves: bool = False
    files: list[str] = []
    arms: dict[str, ArmConfig] = Field(min_length=1)


class Arm(NamedTuple):
    """An arm with the study's defaults applied. Each combination of a sweep's values is one arm.

    Attributes:
        label: `base_label`, followed by the values in `sweep`.
        base_label: The label in the study file.
        sweep: This arm's value of each swept setting.
        family: The built-in name or the path of the family to train on.
        test_family: Likewise, for the family to evaluate on.
        method: The name of the method.
        settings: The overrides of the study and of the arm, by dotted name.
        arm_setting_names: The names in `settings` that the arm sets. The others may be meant for other arms' methods.
        task: The parameters that are pinned in training.
        source_label: An earlier arm, whose run with the same seed supplies the earlier phases.
        source_phase: The last phase to take from that run; empty for all reusable phases.
        seeds: The seed of each run.
    """

    label: str
    base_label: str
    sweep: dict[str, object]
    family: str
    test_family: str
    method: str
    settings: dict[str, object]
    arm_setting_names: list[str]
    task: dict[str, float]
    source_label: str | None
    source_phase: str
    seeds: list[int]

    @property
    def directory_name(self) -> str:
        """The subdirectory of the study's output directory that holds this arm's runs."""
        return re.sub(r"[^\w.=+-]+", "-", self.label.lower()).strip("-.")[:MAX_DIRECTORY_NAME_LENGTH] or "arm"


def read_study(path: Path) -> StudyConfig:
    """Read the study file at `path`. Raises `InputError` if it is unreadable or invalid."""
    document = read_toml(path)
    with prefix_input_errors(str(path)):
        return validate_document(StudyConfig, document)


def resolve_study(
    study: str, methods: Sequence[str] | None, overrides: Mapping[str, object]
) -> tuple[StudyConfig, Path]:
    """Create a study from the arguments of `compare`.

    Args:
        study: The path of a study file; or, with `methods`, a family.
        methods: The method of each arm, or None for a study file.
        overrides: Values for `steps`, `seeds` and `threshold`. Those that are not None replace the file's.

    Returns:
        The study, and the directory that its paths are relative to.

    Raises:
        InputError: If the file, the family, a method or an override is invalid.
    """
    document: dict[str, Any]
    if methods is not None:
        for method in methods:
            get_method(method)
        load_family(study)
        document = {"family": study, "arms": {method: {} for method in methods}}
        base_directory = Path()
    elif Path(study).suffix or Path(study).exists():
        document = read_study(Path(study)).model_dump()
        base_directory = Path(study).parent
    else:
        raise InputError(f"{study} is not a study file. To compare on a family, add --methods a,b.")
    for arm in document["arms"].values():
        arm |= _drop_none({"steps": overrides["steps"], "seeds": overrides["seeds"]})
    return validate_document(StudyConfig, document | _drop_none(overrides)), base_directory


def list_arms(study: StudyConfig, base_directory: Path) -> list[Arm]:
    """List the arms of a study, with each sweep expanded.

    Args:
        study: The study.
        base_directory: The directory that its paths are relative to.

    Raises:
        InputError: If an arm is invalid, two arms would share a directory, or there are too many runs.
    """
    arms: list[Arm] = []
    for label in study.arms:
        with prefix_input_errors(f"arms.{label}"):
            expanded_arms = _expand_arm(study, label, base_directory)
            _check_source_arm(expanded_arms[0], arms)
        arms += expanded_arms
    _check_seeds(arms)
    _check_distinct_directories(arms)
    return arms


def _expand_arm(study: StudyConfig, label: str, base_directory: Path) -> list[Arm]:
    config = study.arms[label]
    family = config.family or study.family
    if family is None:
        raise InputError('No family is named. Add family = "..." here or at the top of the file.')
    method = config.method or label  # With a default method, a misspelled label would train that one without an error.
    study_settings = _drop_none({"steps": study.steps}) | flatten_dict(study.settings)
    arm_settings = flatten_dict(config.settings)
    arm_settings |= _drop_none({"steps": config.steps, get_method(method).selector_setting: config.selector})
    sweep = flatten_dict(config.sweep)
    if "seed" in study_settings | arm_settings | sweep:
        raise InputError("seed is not a setting in a study. List the seeds in seeds = [...] at the top of the file.")
    source_label, _, source_phase = (config.after or "").partition("@")
    return [
        Arm(
            label=" ".join([label, *(f"{name}={value}" for name, value in point.items())]),
            base_label=label,
            sweep={name: _parse_sweep_value(name, value) for name, value in point.items()},
            family=_resolve_family(family, base_directory),
            test_family=_resolve_family(study.test_family or family, base_directory),
            method=method,
            settings=resolve_relative_paths(study_settings | arm_settings | point, base_directory),
            arm_setting_names=list(flatten_dict(arm_settings | point)),
            task=flatten_dict(config.task),
            source_label=None if config.after is None else source_label,
            source_phase=source_phase,
            seeds=config.seeds or study.seeds,
        )
        for point in _iterate_sweep_points(sweep)
    ]


def _iterate_sweep_points(sweep: Mapping[str, Any]) -> Iterator[dict[str, object]]:
    """Yield each combination of values. It stops after enough for the study to exceed `MAX_RUN_COUNT`."""
    for name, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{name} = {values!r} is not valid. List the values to try, as [1, 2].")
    for combination in itertools.islice(itertools.product(*sweep.values()), MAX_RUN_COUNT + 1):
        yield dict(zip(sweep, combination, strict=True))


def _parse_sweep_value(name: str, value: object) -> object:
    """Convert a step count such as "2M" to an integer, so that it can be plotted."""
    return create_default_settings().apply_overrides({name: value})[name] if name.endswith("steps") else value


def _resolve_family(name: str, base_directory: Path) -> str:
    return name if name in list_builtin_names() else str(base_directory / name)


def _check_source_arm(arm: Arm, earlier_arms: Sequence[Arm]) -> None:
    if arm.source_label is None:
        return
    seeds_by_label = {earlier_arm.label: earlier_arm.seeds for earlier_arm in earlier_arms}
    if arm.source_label not in seeds_by_label:
        raise UnknownNameError("earlier arm", arm.source_label, seeds_by_label)
    if missing_seeds := set(arm.seeds) - set(seeds_by_label[arm.source_label]):
        raise InputError(
            f"after = {arm.source_label!r}, but that arm has no run with seed {min(missing_seeds)}. "
            "List only that arm's seeds."
        )


def _check_seeds(arms: Sequence[Arm]) -> None:
    for arm in arms:
        seed, count = Counter(arm.seeds).most_common(1)[0]
        if count > 1:
            raise InputError(f"seeds lists {seed} more than once. List each seed once.")
    if sum(len(arm.seeds) for arm in arms) > MAX_RUN_COUNT:
        raise InputError(f"The study has over {MAX_RUN_COUNT:,} runs. Split it.")


def _check_distinct_directories(arms: Sequence[Arm]) -> None:
    name, count = Counter(arm.directory_name for arm in arms).most_common(1)[0]
    if count > 1:
        labels = [arm.label for arm in arms if arm.directory_name == name]
        raise InputError(f"The arms {labels} would share the directory {name}. Give them more distinct labels.")


def _drop_none(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}
