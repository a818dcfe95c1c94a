"""Video frames of an agent on several tasks: a grid with one labeled tile for each task."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feeler.agents.controller import Controller
from feeler.core.parameter_space import ParameterSpace
from feeler.families.family import Family
from feeler.reports.video import read_last_frame
from feeler.rollout.collector import UNLIMITED_STEPS, RolloutCollector, RolloutConfig
from feeler.rollout.episodes import run_chunk
from feeler.rollout.transition import RolloutRandomness
from feeler.runs.run import is_user_file

IMAGE_WIDTH = 256
IMAGE_HEIGHT = 192
LINE_HEIGHT = 16
TEXT_MARGIN = 6
MAX_COLUMNS = 4
MAX_CAPTION_LINES = 8

FRAME_SECONDS = 0.05
MAX_EPISODE_FRAMES = 200
PROBE_FRAME_COUNT = 20
FINAL_FRAME_COUNT = 12

MAX_PLOTTED_OBSERVATIONS = 6
MAX_PLOTTED_STEPS = 100

PROBE_LABEL = "PROBE"
PROBE_COLOR = "#d55e00"
TEXT_COLOR = "#1d2329"
MAX_LABEL_ERROR = 6
"""The mean absolute error, in 8-bit levels, that GIF or H.264 compression can leave in a label."""
_FONT = ImageFont.load_default(13)


def generate_frames(
    controller: Controller, family: Family, parameter_space: ParameterSpace, tasks: np.ndarray, seeds: np.ndarray
) -> Iterator[Image.Image]:
    """Run the probe and the first episode on each task, and draw them.

    The episode plays in real time if the period is known, or faster if that would exceed `MAX_EPISODE_FRAMES`.
    The probe is slowed down to about `PROBE_FRAME_COUNT` frames.

    Args:
        controller: The agent.
        family: The simulator family.
        parameter_space: A space that contains `tasks`. Its varying parameters are shown in the captions.
        tasks: One row for each tile.
        seeds: The initial-state seed of each task.

    Yields:
        Frames of `FRAME_SECONDS` each.
    """
    spec = controller.spec
    task_count = len(tasks)
    task_pool = tasks.astype(np.float32)
    stride = _compute_frame_stride(family)
    probe_length = spec.probe.length if spec.probe else 0
    zero_noise = np.zeros((1, task_count, spec.actions.size), np.float32)
    randomness = RolloutRandomness(zero_noise, seeds[None] + np.uint32(1))
    captions = [_format_caption(parameter_space, task) for task in tasks]
    tiles = [Image.new("RGB", (0, 0))] * task_count
    done = np.zeros(task_count, bool)
    returns = np.zeros(task_count)
    history: deque[np.ndarray] = deque(maxlen=MAX_PLOTTED_STEPS)
    with family.open_vector_env(parameter_space, task_count) as vector_env:
        collector = RolloutCollector(vector_env, RolloutConfig(ParameterSpace(()), episodes=UNLIMITED_STEPS))
        collector_state = collector.start_trials(controller, task_pool, seeds)
        step = 0
        while not done.all():
            step += 1
            env_state = collector_state.env_state
            history.append(np.asarray(env_state.observation)[:, : spec.observations.size])
            images = None
            if step <= probe_length + 1 or step % stride == 0:
                images = vector_env.simulation.render_frames(
                    env_state.simulation_state, np.asarray(env_state.tasks), IMAGE_WIDTH, IMAGE_HEIGHT
                )
                if images is None:
                    images = [_plot_observations(observations) for observations in np.stack(history, axis=1)]
            chunk = run_chunk(collector, controller, collector_state, task_pool, randomness)
            collector_state = chunk.state
            step_info = jax.tree.map(lambda array: array[0], chunk.info)
            returns = np.where(done, returns, step_info.episode_return)
            if images is not None:
                for index in np.flatnonzero(~done):
                    label = PROBE_LABEL if step_info.probing[index] else _format_return(returns[index])
                    tiles[index] = _draw_tile(images[index], captions[index], label)
                repeat_count = max(1, PROBE_FRAME_COUNT // probe_length) if step_info.probing.any() else 1
                yield from [_arrange_tiles(tiles)] * repeat_count
            done |= step_info.completed
    for tile, episode_return in zip(tiles, returns, strict=True):
        _draw_label(tile, _format_return(episode_return))
    yield from [_arrange_tiles(tiles)] * FINAL_FRAME_COUNT


def is_unsigned_video(path: Path) -> bool:
    """Return whether `path` is a video of Feeler 0.3 or earlier, which wrote no signature.

    Such a video is recognized by its tile width and by the return label in its last frame.
    """
    if not (path.is_file() and is_user_file(path)):
        return False
    try:
        frame = read_last_frame(path)
    except OSError:
        return False
    if frame.width not in range(IMAGE_WIDTH, IMAGE_WIDTH * MAX_COLUMNS + 1, IMAGE_WIDTH):
        return False
    expected_label = Image.new("RGB", (int(_FONT.getlength("return ")) + TEXT_MARGIN, LINE_HEIGHT))
    _draw_label(expected_label, "return")
    actual_label = frame.crop((0, 0, *expected_label.size))
    error = np.abs(np.asarray(actual_label, float) - np.asarray(expected_label, float)).mean()
    return bool(error < MAX_LABEL_ERROR)


def _compute_frame_stride(family: Family) -> int:
    """Return the number of simulator steps between two frames of the episode."""
    real_time_stride = round(FRAME_SECONDS / (family.period or FRAME_SECONDS))
    return max(real_time_stride, math.ceil(family.horizon / MAX_EPISODE_FRAMES))


def _format_return(episode_return: float) -> str:
    return f"return {episode_return:.4g}"


def _format_caption(parameter_space: ParameterSpace, task: np.ndarray) -> list[str]:
    lines = []
    for index in parameter_space.varying_indices or range(len(parameter_space)):
        parameter = parameter_space.parameters[index]
        lines.append(f"{parameter.name[-32:]} {'x' if parameter.relative else '='} {task[index]:.3g}")
    if len(lines) <= MAX_CAPTION_LINES:
        return lines
    shown_count = MAX_CAPTION_LINES - 1
    return [*lines[:shown_count], f"and {len(lines) - shown_count} more"]


def _plot_observations(observations: np.ndarray) -> Image.Image:
    """Plot the first observation elements over time, each on its own scale, for a simulator that cannot render."""
    image = Image.new("RGB", (IMAGE_WIDTH, IMAGE_HEIGHT), "#f4f6f8")
    draw = ImageDraw.Draw(image)
    series = observations.T[:MAX_PLOTTED_OBSERVATIONS]
    row_height = IMAGE_HEIGHT / len(series)
    x = np.linspace(24, IMAGE_WIDTH - TEXT_MARGIN, len(observations))
    for row, values in enumerate(series):
        y = row_height * (row + 0.85 - 0.7 * (values - values.min()) / (np.ptp(values) or 1))
        draw.line(list(zip(x.tolist(), y.tolist(), strict=True)), "#0072b2", 2)
        draw.text((TEXT_MARGIN, row_height * (row + 0.5)), str(row), "#55606b", anchor="lm")
    return image


def _draw_tile(image: Image.Image, caption: Sequence[str], label: str) -> Image.Image:
    """Return `image` with `label` above it and the lines of `caption` below it."""
    tile = Image.new("RGB", (IMAGE_WIDTH, IMAGE_HEIGHT + LINE_HEIGHT * (len(caption) + 1)), "white")
    tile.paste(image, ((IMAGE_WIDTH - image.width) // 2, LINE_HEIGHT + (IMAGE_HEIGHT - image.height) // 2))
    draw = ImageDraw.Draw(tile)
    for row, line in enumerate(caption, start=1):
        draw.text((TEXT_MARGIN, IMAGE_HEIGHT + LINE_HEIGHT * row), line, TEXT_COLOR, _FONT)
    border = (0, LINE_HEIGHT, IMAGE_WIDTH - 1, LINE_HEIGHT + IMAGE_HEIGHT - 1)
    if label == PROBE_LABEL:
        draw.rectangle(border, outline=PROBE_COLOR, width=3)
    else:
        draw.rectangle(border, outline="white", width=1)
    _draw_label(tile, label)
    return tile


def _draw_label(tile: Image.Image, label: str) -> None:
    is_probing = label == PROBE_LABEL
    draw = ImageDraw.Draw(tile)
    draw.rectangle((0, 0, IMAGE_WIDTH - 1, LINE_HEIGHT - 1), PROBE_COLOR if is_probing else "white")
    draw.text((TEXT_MARGIN, 0), label, "white" if is_probing else TEXT_COLOR, _FONT)


def _arrange_tiles(tiles: Sequence[Image.Image]) -> Image.Image:
    width, height = tiles[0].size
    column_count = min(len(tiles), MAX_COLUMNS)
    row_count = math.ceil(len(tiles) / column_count)
    frame = Image.new("RGB", (column_count * width, row_count * height), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        frame.paste(tile, (column * width, row * height))
    return frame
