"""`feeler.render`: a GIF or an MP4 of an agent on several tasks side by side."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from feeler.agents.controller import EncoderFactory
from feeler.core.field_types import Int
from feeler.core.parameter_space import ParameterSpace
from feeler.core.schema import Schema, validate_document
from feeler.evaluation.compatibility import check_compatibility, check_same_spaces
from feeler.families.family import TEST_SPLIT
from feeler.families.loader import FamilyLike, load_family
from feeler.reports.rendering import FRAME_SECONDS, generate_frames, is_unsigned_video
from feeler.reports.video import encode_video
from feeler.runs.outputs import check_replaceable, write_output
from feeler.runs.run import Run
from feeler.simulators.rng import sample_seeds
from feeler.utils.errors import InputError

DEFAULT_TASK_COUNT = 4
MAX_TASK_COUNT = 16

type _Task = Mapping[str, float]


class _Options(Schema):
    tasks: Int = Field(ge=1, le=MAX_TASK_COUNT)
    seed: Int = Field(ge=0)


def render(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    task: Mapping[str, float] | Sequence[Mapping[str, float]] | None = None,
    tasks: int | None = None,
    split: str | None = None,
    seed: int = 0,
    family: FamilyLike | None = None,
    encoder: EncoderFactory | str | None = None,
) -> Path:
    """Render the probe and the first episode on several tasks side by side. No display is needed.

    Args:
        run: A run directory, or `RUN@STEP` for a checkpoint.
        out: The output file, which ends in `.gif` or `.mp4`.
        task: Parameter values to pin in every task, or a list with one such mapping for each task.
        tasks: The number of tasks, evenly spaced over `split`. The default is 4, or a refined agent's target alone.
        split: The split that the tasks come from. The default is `test`.
        seed: The seed of the tasks and the initial states.
        family: Another family with the same spaces.
        encoder: The agent's custom encoder, as a class or `file.py:Class`.

    Returns:
        The path of the video.

    Raises:
        InputError: An argument is invalid, `out` is a file that Feeler did not write, or it cannot be written.
    """
    path = Path(out)
    _check_output_path(path)
    stored_run = Run.open(run)
    controller = stored_run.agent(stored_run.encoder(encoder))
    if family is None:
        loaded_family = stored_run.family()
        check_same_spaces(controller.spec, loaded_family)
    else:
        loaded_family = load_family(family)
        check_compatibility(controller.spec, loaded_family)
    if not (task or split or family):  # a refined agent is shown on its target
        task = stored_run.config.get("target", {}).get("task")

    split_space = loaded_family.get_split(split or TEST_SPLIT)
    spaces = [loaded_family.pin_parameters(pinned, split_space) for pinned in _list_pinned_tasks(task, tasks)]
    if tasks is None:
        tasks = DEFAULT_TASK_COUNT if len(spaces) == 1 and spaces[0].varying_indices else len(spaces)
    options = validate_document(_Options, {"tasks": tasks, "seed": seed})
    rng = np.random.default_rng([options.seed, *b"render"])
    task_values = np.concatenate([_sample_stratified(space, options.tasks // len(spaces), rng) for space in spaces])
    seeds = sample_seeds(rng, len(task_values))

    frames = list(generate_frames(controller, loaded_family, ParameterSpace.create_hull(spaces), task_values, seeds))
    try:
        content = encode_video(frames, path.suffix.lower(), FRAME_SECONDS)
    except OSError as error:
        raise InputError(f"Cannot encode {path}: {error}. Check the free space in the temporary directory.") from None
    write_output(path, content, "--out")
    return path


def _check_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"Unknown video format of {path}. Give --out a name that ends in .gif or .mp4.")
    if not path.parent.is_dir():
        raise InputError(f"The directory {path.parent} does not exist. Create it, or choose another --out.")
    if not is_unsigned_video(path):
        check_replaceable(path, "--out")


def _list_pinned_tasks(task: _Task | Sequence[_Task] | None, task_count: int | None) -> list[_Task]:
    """Convert the `task` argument of `render` to a non-empty list, and check it against `task_count`."""
    if not task:
        return [{}]
    if isinstance(task, Mapping):
        return [task]
    for pinned in task:
        if list(pinned) != list(task[0]):
            raise InputError(
                f"One task pins {list(task[0])} and another pins {list(pinned)}. "
                "Give each task the same parameters, in the same order."
            )
    if len(task) > 1 and task_count not in (None, len(task)):
        raise InputError(f"--tasks is {task_count}, but --task gives {len(task)} tasks. Leave out --tasks.")
    return list(task)


def _sample_stratified(parameter_space: ParameterSpace, task_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return tasks with evenly spaced values: ascending for the first parameter, and shuffled for the others."""
    midpoints = (np.arange(task_count)[:, None] + 0.5) / task_count
    points = np.tile(midpoints, (1, len(parameter_space.varying_indices)))
    points[:, 1:] = rng.permuted(points[:, 1:], axis=0)
    return parameter_space.from_unit_cube(points)
