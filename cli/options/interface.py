"""The flags that shape a Core ML package for an app."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from normfold.converter.passes.interface.options import (
    SPECIFICATION_VERSIONS,
    CoreMLOptions,
    ImageInput,
    SizeRange,
)

_SIZE = r"\d{1,10}"


def _named_sizes(text: str, pattern: str, example: str) -> tuple[str, list[list[int]]]:
    """The name in `NAME=SIZES`, and the numbers in each size."""
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in re.split("[,xX×]", sizes)]
    if not all(re.fullmatch(pattern, part) for part in parts):
        raise click.BadParameter(f"'{text}' is not a shape such as {example}.")
    return name, [list(map(int, part.split(".."))) for part in parts]


def _shape(text: str) -> tuple[str, list[int]]:
    name, sizes = _named_sizes(text, _SIZE, "1,3,224,224")
    return name, [size for [size] in sizes]


def _range(text: str) -> tuple[str, list[list[int]]]:
    return _named_sizes(text, rf"{_SIZE}(\.\.{_SIZE}){{0,2}}", "1,3,64..512,64..224..512")


_OPTIONS = (
    click.option(
        "--image",
        is_flag=True,
        help="Core ML: take an image, with --scale, --mean, --std and --bgr built in.",
    ),
    click.option(
        "--image-input",
        multiple=True,
        metavar="NAME",
        help="Core ML: the same for the named input, in a model with several.",
    ),
    click.option(
        "--classes",
        type=click.Path(path_type=Path),
        help="Core ML: make a classifier, from a file with one class name a line.",
    ),
    click.option(
        "--enumerate",
        "enumerated",
        type=_shape,
        multiple=True,
        metavar="[NAME=]1,3,H,W",
        help="Core ML: a shape that the input may take. Repeat it; the first is the default.",
    ),
    click.option(
        "--range",
        "ranges",
        type=_range,
        multiple=True,
        metavar="[NAME=]1,3,LOW..HIGH,...",
        help="Core ML: sizes that may vary, each LOW..HIGH or LOW..DEFAULT..HIGH.",
    ),
    click.option(
        "--minimum-os",
        type=click.Choice(list(SPECIFICATION_VERSIONS), case_sensitive=False),
        default=CoreMLOptions.minimum_os,
        metavar="OS",
        help="Core ML: the oldest OS to run on: iOS15 to iOS18, iOS26, macOS12 to macOS15 or "
        f"macOS26.  [default: {CoreMLOptions.minimum_os}]",
    ),
)


def _image(flags: Any) -> ImageInput:
    """From the flags of `sample_options`, so that samples and package are prepared alike."""
    given = {key: flags[key] for key in ("scale", "mean", "std") if flags.get(key) is not None}
    return ImageInput(**given, color="BGR" if flags.get("bgr") else "RGB")


def coreml_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets `coreml: CoreMLOptions`."""

    @functools.wraps(command)
    def gathered(
        *, image: bool, image_input: tuple[str, ...], classes: Path | None, minimum_os: str,
        enumerated: tuple[tuple[str, list[int]], ...],
        ranges: tuple[tuple[str, list[list[int]]], ...], **arguments: Any,
    ) -> None:  # fmt: skip
        names = None
        if classes is not None:
            from normfold.runtime.samples.class_names import read_class_names

            names = read_class_names(classes)
        if len(dict(ranges)) < len(ranges):
            raise click.UsageError("Give --range once for each input.")
        flags = click.get_current_context().params
        options = CoreMLOptions(
            images={name: _image(flags) for name in image_input or [""] * image},
            classes=names,
            enumerated={name: [s for n, s in enumerated if n == name] for name, _ in enumerated},
            ranges={
                name: [SizeRange(ends[0], ends[-1], *ends[1:-1]) for ends in sizes]
                for name, sizes in ranges
            },
            minimum_os=minimum_os,
        )
        command(coreml=options, **arguments)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    return gathered
