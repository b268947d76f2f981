"""`--inputs`, and the flags that say how images become numbers."""

from typing import Any

import click

from normfold.cli.options.common import PATH, option_group, parse_sizes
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


def _size(text: str) -> int | tuple[int, ...]:
    name, sizes = parse_sizes(text, "256 or 224,224")
    if name or len(sizes) > 2:
        raise click.BadParameter(f"'{text}' is not a size, such as 256 or 224,224.")
    return sizes[0][0] if len(sizes) == 1 else (sizes[0][0], sizes[1][0])


def _gather(flags: dict[str, Any]) -> None:
    names = ("resize", "scale", "mean", "std", "bgr")
    flags["images"] = ImageOptions(**{name: flags.pop(name) for name in names})


sample_options = option_group(
    click.option(
        "--inputs",
        type=PATH,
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
    gather=_gather,
)
