"""`--inputs`, and the flags that say how images become numbers."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from normfold.runtime.samples.options import ImageOptions


def parse_numbers(text: str) -> tuple[float, ...]:
    """Numbers or fractions with commas between them, as in `0.5,1/255` or `[0.5, 0.5]`."""
    parts = (part.partition("/") for part in text.strip("[]() ").split(","))
    try:
        return tuple(float(top) / float(bottom if bar else 1) for top, bar, bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise click.BadParameter(f"'{text}' is not a number, or numbers with commas.") from None


def _number(text: str) -> float:
    if len(numbers := parse_numbers(text)) != 1:
        raise click.BadParameter(f"'{text}' is not one number, such as 0.5 or 1/255.")
    return numbers[0]


def _size(text: str) -> int | tuple[int, int]:
    if (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[,xX×]\s*(\d{1,9})\s*)?", text)) is None:
        raise click.BadParameter(f"'{text}' is not a size, such as 256 or 224,224.")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


_OPTIONS = (
    click.option(
        "--inputs",
        type=click.Path(path_type=Path),
        help="Samples: a .npz, a .npy, an image, or a folder of them.",
    ),
    click.option(
        "--resize",
        type=_size,
        metavar="H,W|SIDE",
        help="Resize images to H,W, or their shorter side to SIDE, then crop the centre.  "
        "[default: stretch to the model's size]",
    ),
    click.option(
        "--scale",
        type=_number,
        metavar="X",
        help="Multiply pixels by this.  [default: 1/255 for images]",
    ),
    click.option("--mean", type=parse_numbers, metavar="R,G,B", help="Then subtract this."),
    click.option("--std", type=parse_numbers, metavar="R,G,B", help="Then divide by this."),
    click.option("--bgr", is_flag=True, help="Feed images as blue, green, red, like OpenCV."),
)


def sample_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets `inputs: Path | None` and `images: ImageOptions`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in ("resize", "scale", "mean", "std", "bgr")}
        command(images=ImageOptions(**flags), **arguments)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    return gathered
