"""The flags that shape a Core ML package for an app."""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import PATH, named_option, option_group, parse_shape, parse_sizes
from normfold.converter.passes.interface.options import (
    DEFAULT_OS,
    DETECTORS,
    SPECIFICATION_VERSIONS,
    CoreMLOptions,
    ImageInput,
    SizeRange,
)


def _range(text: str) -> tuple[str, list[SizeRange]]:
    name, sizes = parse_sizes(text, "1,3,64..512,64..224..512", ranged=True)
    return name, [SizeRange(ends[0], ends[-1], *ends[1:-1]) for ends in sizes]


def _state(text: str) -> tuple[str, str]:
    name, _, output = text.partition("=")
    if not (name and output):
        raise click.BadParameter(f"'{text}' is not an input and an output, such as state=stateN.")
    return name, output


def _gather(flags: dict[str, Any]) -> None:
    """An image input is built from the flags of `sample_options`, so that both mean the same."""
    given = click.get_current_context().params
    scaling = {key: given[key] for key in ("scale", "mean", "std") if given[key] is not None}
    images = list(flags.pop("image_input"))
    if flags.pop("image") and not images:
        images = [""]
    if (classes := flags.pop("classes")) is not None:
        from normfold.runtime.base.files import check_output
        from normfold.runtime.samples.class_names import read_class_names

        for output in filter(Path.is_file, flags["outputs"]):
            check_output(output, [classes])
        classes = read_class_names(classes)
    shapes = flags.pop("enumerated")
    flags["coreml"] = CoreMLOptions(
        images={
            name: ImageInput(**scaling, color="BGR" if given["bgr"] else "RGB") for name in images
        },
        classes=classes,
        enumerated={name: [s for n, s in shapes if n == name] for name, _ in shapes},
        ranges=flags.pop("ranges"),
        minimum_os=flags.pop("minimum_os"),
        detector=flags.pop("detector"),
        iou_threshold=flags.pop("iou_threshold"),
        confidence_threshold=flags.pop("confidence_threshold"),
        state=flags.pop("state"),
    )


interface_options = option_group(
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
        type=PATH,
        help="Core ML: make a classifier, from a file with one class name a line.",
    ),
    click.option(
        "--detector",
        type=click.Choice(DETECTORS, case_sensitive=False),
        help="Core ML: make a detector of --classes for Vision, from a network of this family. "
        "Implies --image.",
    ),
    click.option(
        "--iou-threshold",
        type=float,
        metavar="X",
        help="Core ML: the most that a detector's boxes may overlap.  [default: 0.45]",
    ),
    click.option(
        "--confidence-threshold",
        type=float,
        metavar="X",
        help="Core ML: the least score of a detector's boxes.  [default: 0.25]",
    ),
    click.option(
        "--enumerate",
        "enumerated",
        type=parse_shape,
        multiple=True,
        metavar="[NAME=]1,3,H,W",
        help="Core ML: a shape that the input may take. Repeat it; the first is the default.",
    ),
    named_option(
        "--range",
        "ranges",
        type=_range,
        metavar="[NAME=]1,3,LOW..HIGH,...",
        help="Core ML: sizes that may vary, each LOW..HIGH or LOW..DEFAULT..HIGH.",
    ),
    named_option(
        "--state",
        type=_state,
        metavar="INPUT=OUTPUT",
        help="Core ML: keep this output as state, and feed it to the input in the next prediction. "
        "May be repeated. Needs iOS18.",
    ),
    click.option(
        "--minimum-os",
        type=click.Choice(list(SPECIFICATION_VERSIONS), case_sensitive=False),
        metavar="OS",
        help="Core ML: the oldest OS to run on: iOS15 to iOS18, iOS26, macOS12 to macOS15 or "
        f"macOS26.  [default: a source package's, else {DEFAULT_OS}]",
    ),
    gather=_gather,
)
