"""Videos of agents, and the simulators' images."""

from unittest import mock

import gymnasium_test_envs
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import feeler
from feeler.commands import render
from feeler.families.loader import load_family
from feeler.reports.rendering import FRAME_SECONDS
from feeler.reports.video import encode_video

ORANGE = (213, 94, 0)
BLUE = (0, 114, 178)


class RenderingEnv(gymnasium_test_envs.Echo):
    metadata = {"render_modes": ["rgb_array"]}

    def render(self):
        return np.full((10, 10, 3), BLUE, np.uint8) if self.render_mode == "rgb_array" else None


def compute_color_mask(image, color):
    return np.abs(np.asarray(image.convert("RGB"), np.int16) - np.int16(color)).max(axis=2) < 25


def count_geom_pixels(image):
    pixels = np.asarray(image, int)
    return (pixels[..., 0] > pixels[..., 2] + 30).sum()


def render_initial_state(source, task=None):
    """Return the image of the first state of the family `source`, or None if its simulator cannot render."""
    family = load_family(source)
    parameter_space = family.get_single_task_space(task or {})
    tasks = parameter_space.low[None]
    with family.open_vector_env(parameter_space, 1) as vector_env:
        state = vector_env.start(tasks, np.zeros(1, np.uint32))
        images = vector_env.simulation.render_frames(state.simulation_state, tasks, 128, 96)
    return None if images is None else images[0]


def render_frames(run, directory, **options):
    """Return the frames that `feeler.render` would encode."""
    with mock.patch.object(render, "encode_video", return_value=b"") as encoder:
        feeler.render(run, out=directory / "video.gif", **options)
    return encoder.call_args.args[0]


@pytest.fixture(scope="module")
def frames(adapt_run, tmp_path_factory):
    return render_frames(adapt_run, tmp_path_factory.mktemp("video"), task=[{"length": 2}, {"length": 4}])


@pytest.fixture(scope="module")
def gif_frames(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("gif") / "video.gif"
    path.write_bytes(encode_video(frames, ".gif", FRAME_SECONDS))
    with Image.open(path) as gif:
        return [frame.copy() for frame in ImageSequence.Iterator(gif)]


@pytest.fixture
def generate_frames():
    with mock.patch.object(render, "generate_frames", return_value=[Image.new("RGB", (16, 16))]) as generator:
        yield generator


def test_gif_marks_only_probe_frames(gif_frames):
    marked_indices = [index for index, frame in enumerate(gif_frames) if compute_color_mask(frame, ORANGE).any()]
    assert marked_indices == list(range(10))
    assert len(gif_frames) > 100


def test_gif_shows_each_task(gif_frames):
    short_rod, long_rod = np.split(compute_color_mask(gif_frames[-1], BLUE), 2, axis=1)
    assert long_rod.sum() / short_rod.sum() == pytest.approx(2, rel=0.25)


def test_mp4_plays_in_real_time(cli, adapt_run, frames, generate_frames):
    generate_frames.return_value = frames
    assert cli("render", adapt_run, "--out", "video.mp4")[:2] == (0, "video.mp4\n")
    assert 10 < imageio_ffmpeg.count_frames_and_secs("video.mp4")[1] < 12


@pytest.mark.parametrize(
    ("arguments", "expected_lengths"), [(["--task", "length=2", "length=4"], [2, 4]), (["--tasks", 2], [1.875, 4.625])]
)
def test_options_select_tasks(cli, adapt_run, generate_frames, arguments, expected_lengths):
    cli("render", adapt_run, *arguments, "--out", "video.gif")
    assert generate_frames.call_args.args[3][:, 0] == pytest.approx(expected_lengths)


@pytest.mark.usefixtures("generate_frames")
@pytest.mark.parametrize(("family", "is_checked"), [(None, False), ("pendulum", True)])
def test_only_explicit_family_gets_full_compatibility_check(adapt_run, tmp_path, family, is_checked):
    with mock.patch.object(render, "check_compatibility") as check_compatibility:
        feeler.render(adapt_run, out=tmp_path / "video.gif", family=family)
    assert check_compatibility.called == is_checked


@pytest.fixture(scope="module")
def hopper_pixel_count():
    return count_geom_pixels(render_initial_state("hopper", {"geom.torso_geom.size.0": 0.05}))


def test_mujoco_image_reflects_task(hopper_pixel_count):
    thick_torso = render_initial_state("hopper", {"geom.torso_geom.size.0": 0.15})
    assert 200 < hopper_pixel_count < 0.8 * count_geom_pixels(thick_torso)


def test_gymnasium_mujoco_image_matches_native_image(hopper_pixel_count):
    image = render_initial_state({"gymnasium": "Hopper-v5"})
    assert count_geom_pixels(image) == pytest.approx(hopper_pixel_count, rel=0.1)


@pytest.mark.parametrize("family", ["puck", "cartpole", {"gymnasium": RenderingEnv, "horizon": 5}])
def test_simulator_renders_image(family):
    assert compute_color_mask(render_initial_state(family), BLUE).any()


def test_env_without_render_mode_has_no_image():
    assert render_initial_state({"gymnasium": gymnasium_test_envs.Echo, "horizon": 5}) is None


def test_render_falls_back_to_observation_plot(adapt_run, monkeypatch, tmp_path):
    monkeypatch.setattr("feeler.simulators.builtin.pendulum.Pendulum.draw_strokes", lambda *_: [])
    monkeypatch.setattr("feeler.reports.rendering.MAX_EPISODE_FRAMES", 4)
    last_frame = render_frames(adapt_run, tmp_path, tasks=2)[-1]
    assert compute_color_mask(last_frame, BLUE).any(axis=0).mean() > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out video.avi", ".gif or .mp4"),
        ("--out missing/video.gif", "missing does not exist"),
        ("--out video.gif --tasks 99", "16"),
        ("--out video.gif --task lenght=2", "Did you mean 'length'"),
        ("--out video.gif --task length=1 length=2 length=3 mass=1 mass=2", "each of 3"),
        ("--out video.gif --task length=1 length=2 --tasks 3", "--task gives 2 tasks"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, adapt_run, arguments, message):
    status, _, stderr = cli("render", adapt_run, *arguments.split())
    assert status == 2
    assert message in stderr
