"""Renders the JAX simulators from line segments."""

from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw

GRAY = "#9aa5b0"
BLUE = "#0072b2"
GREEN = "#009e73"
_BACKGROUND_COLOR = "#f4f6f8"
_SUPERSAMPLING_FACTOR = 3


class Stroke(NamedTuple):
    """A line segment with round caps. Points are complex numbers: the image's center is 0, and its top is 1j."""

    start: complex
    end: complex
    radius: float
    color: str


def render_strokes(strokes: Iterable[Stroke], width: int, height: int) -> Image.Image:
    """Return an antialiased image of `strokes`, of `width` by `height` pixels."""
    image = Image.new("RGB", (_SUPERSAMPLING_FACTOR * width, _SUPERSAMPLING_FACTOR * height), _BACKGROUND_COLOR)
    scale = image.height / 2
    canvas = ImageDraw.Draw(image)
    for start, end, radius, color in strokes:
        pixels = [(image.width / 2 + scale * point.real, scale * (1 - point.imag)) for point in (start, end)]
        canvas.line(pixels, color, round(2 * scale * radius))
        for pixel in pixels:
            canvas.circle(pixel, scale * radius, color)
    return image.reduce(_SUPERSAMPLING_FACTOR)
