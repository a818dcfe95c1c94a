"""Encoding and decoding the frames of a GIF or an MP4."""

import io
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import imageio_ffmpeg
from PIL import Image

from feeler.runs.run import VIDEO_COMMENT


def encode_video(frames: Sequence[Image.Image], suffix: str, frame_seconds: float) -> bytes:
    """Encode a video with the comment by which `is_user_file` recognizes Feeler's output.

    Args:
        frames: RGB images of one size.
        suffix: `.gif` or `.mp4`.
        frame_seconds: The duration of each frame.

    Returns:
        The file's content.

    Raises:
        OSError: ffmpeg failed, or its temporary file could not be written.
    """
    return _encode_gif(frames, frame_seconds) if suffix == ".gif" else _encode_mp4(frames, frame_seconds)


def _encode_gif(frames: Sequence[Image.Image], frame_seconds: float) -> bytes:
    first, *rest = (frame.quantize(128, Image.Quantize.FASTOCTREE) for frame in frames)
    buffer = io.BytesIO()
    duration = 1000 * frame_seconds
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, comment=VIDEO_COMMENT)
    return buffer.getvalue()


def _encode_mp4(frames: Sequence[Image.Image], frame_seconds: float) -> bytes:
    """Run ffmpeg directly, because imageio's writer forks, which is unsafe once JAX has started threads."""
    width, height = frames[0].size
    input_options = f"-v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {1 / frame_seconds} -i -".split()
    # faststart moves the metadata to the start of the file, where `is_user_file` searches for the comment.
    output_options = ["-pix_fmt", "yuv420p", "-metadata", f"comment={VIDEO_COMMENT}", "-movflags", "+faststart"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "video.mp4")
        _run_ffmpeg([*input_options, *output_options, str(path)], b"".join(frame.tobytes() for frame in frames))
        return path.read_bytes()


def read_last_frame(path: Path) -> Image.Image:
    """Decode the last frame of a GIF, or a frame from the last half second of an MP4.

    Args:
        path: A file whose suffix is `.gif` or `.mp4`.

    Returns:
        The frame in RGB.

    Raises:
        OSError: The file is unreadable, or is not in the format that its suffix names.
    """
    input_options = "-f gif" if path.suffix.lower() == ".gif" else "-f mp4 -sseof -0.5"
    with tempfile.TemporaryDirectory() as directory:
        frame_path = Path(directory, "frame.bmp")
        output_options = ["-fps_mode", "passthrough", "-update", "1", str(frame_path)]
        _run_ffmpeg(["-v", "error", *input_options.split(), "-i", str(path.absolute()), *output_options], b"")
        with Image.open(frame_path) as frame:
            return frame.convert("RGB")


def _run_ffmpeg(arguments: Sequence[str], standard_input: bytes) -> None:
    process = subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *arguments], input=standard_input, capture_output=True)
    if process.returncode:
        raise OSError(process.stderr.decode(errors="replace").strip())
