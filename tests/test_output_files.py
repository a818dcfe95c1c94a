"""Commands replace the files that Feeler wrote, and no others."""

from pathlib import Path
from unittest import mock

import jax
import onnx
import pytest
from PIL import Image

import feeler
from feeler.commands import export, render
from feeler.reports import rendering, video
from feeler.reports.html import write_page
from feeler.runs.run import is_user_file
from feeler.utils.file_io import write_atomic

SAVED_RUNS = Path(__file__).parent / "saved/format-2"
RUN = SAVED_RUNS / "history"
VIDEO_SUFFIXES = [".gif", ".mp4"]


def write_unsigned_video(path, frame):
    with mock.patch.object(video, "VIDEO_COMMENT", ""):
        path.write_bytes(video.encode_video([frame] * 12, path.suffix, 0.05))


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        (feeler.report, "out", "index.html"),
        (feeler.report, "out", "index.HTM"),
        (feeler.render, "out", "demo.gif"),
        (feeler.render, "out", "demo.mp4"),
        (feeler.export, "onnx", "model.onnx"),
    ],
)
def test_command_rejects_user_file(command, option, name, tmp_path):
    (tmp_path / name).write_text('<meta name="keywords" content="Feeler">')
    with pytest.raises(feeler.InputError, match=f"{name} exists and is not Feeler's"):
        command(RUN, **{option: tmp_path / name})


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
@pytest.mark.parametrize("color", ["white", (235, 235, 235), "black"])
def test_render_rejects_user_video_of_tile_size(suffix, color, tmp_path):
    path = tmp_path / f"demo{suffix}"
    write_unsigned_video(path, Image.new("RGB", (256, 224), color))
    with pytest.raises(feeler.InputError, match="is not Feeler's"):
        feeler.render(RUN, out=path)


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_render_replaces_video_of_earlier_release(suffix, tmp_path):
    path = tmp_path / f"video{suffix}"
    tile = rendering._draw_tile(Image.effect_noise((256, 192), 64), ["mass = 1"], "return -12.5")
    write_unsigned_video(path, rendering._arrange_tiles([tile] * 2))
    with mock.patch.object(render, "generate_frames", return_value=[Image.new("RGB", (16, 16))]):
        feeler.render(RUN, out=path)
    assert video.read_last_frame(path).size == (16, 16)


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_encoded_video_is_replaceable(suffix, tmp_path):
    path = tmp_path / f"video{suffix}"
    path.write_bytes(video.encode_video([Image.new("RGB", (16, 16))], suffix, 0.05))
    assert not is_user_file(path)


def test_report_page_is_replaceable(tmp_path):
    assert not is_user_file(write_page(tmp_path / "page.htm", "title", [], [], []))


@pytest.mark.parametrize("name", ["results.json", "results.csv", "runs.csv", "blind/seed-0/evaluation.json"])
def test_saved_study_file_is_replaceable(name):
    assert not is_user_file(SAVED_RUNS / "study" / name)


def test_user_results_with_seeds_key_are_not_replaceable(tmp_path):
    (tmp_path / "results.json").write_text('{"seeds": [1, 2]}')
    assert is_user_file(tmp_path / "results.json")


@pytest.mark.parametrize(("key", "expected"), [("feeler", False), ("author", True)])
def test_onnx_model_is_recognized_by_metadata(key, expected, tmp_path):
    model = onnx.ModelProto(producer_name="feeler")
    model.metadata_props.add(key=key, value='"0.3.0"')
    onnx.save(model, tmp_path / "model.onnx")
    assert is_user_file(tmp_path / "model.onnx") == expected


def test_atomic_write_keeps_user_partial_file(tmp_path):
    (tmp_path / "report.html.partial").write_text("draft")
    write_atomic(tmp_path / "report.html", b"page")
    assert (tmp_path / "report.html.partial").read_text() == "draft"


def test_export_verifies_on_cpu_device(tmp_path):
    devices = []
    with (
        mock.patch.object(export, "build_onnx_model", return_value=onnx.ModelProto()),
        mock.patch.object(export, "verify_onnx_model", lambda *_: devices.append(jax.config.jax_default_device)),
    ):
        feeler.export(RUN, onnx=tmp_path / "agent.onnx")
    assert devices == jax.devices("cpu")[:1]
