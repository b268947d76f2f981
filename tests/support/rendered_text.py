"""Rendered text, as the three PaddleOCR models take it: channels first, in [-1, 1]."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = [
    "Batch norm is a scale and a shift",
    "The quick brown fox jumps 42 times",
    "Invoice 2031-07: total due $1,980.55",
    "Fold it into the convolution before it",
    "Pack my box with five dozen jugs",
    "Half precision ends at 65504",
]


def render(lines, height, width, size):
    image = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for row, line in enumerate(lines):
        draw.text((8, 6 + row * size * 2), line, fill="black", font=font)
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def paddle_inputs():
    return {
        "det": render(LINES, 320, 480, 24),
        "rec": np.concatenate([render([line[:18]], 48, 320, 32) for line in LINES[:2]]),
        "cls": np.concatenate([render([line[:11]], 48, 192, 32) for line in LINES[:2]]),
    }
