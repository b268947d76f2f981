"""The flags of every command that writes a model. They arrive as the keywords of `Settings`."""

from typing import Any

import click

from normfold.cli.options.common import (
    PATH,
    named_option,
    option_group,
    parse_sizes,
    shape_option,
    verdict_options,
)
from normfold.cli.options.interface import interface_options
from normfold.cli.options.samples import sample_options
from normfold.cli.show.terminal import json_option
from normfold.converter.passes.interface.options import SizeRange


def _pin(text: str) -> tuple[str, list[float]]:
    name, _, value = text.rpartition("=")
    try:
        numbers = [_number(part.strip().lower()) for part in value.strip("[]() ").split(",")]
    except ValueError:
        numbers = []
    if not (name and numbers):
        raise click.BadParameter(f"'{text}' is not a name and numbers, such as sr=16000.")
    return name, numbers


def _number(text: str) -> float:
    """Whole numbers stay exact."""
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _size(text: str) -> tuple[str, int | SizeRange]:
    name, [ends, *more] = parse_sizes(text, "sequence=128 or sequence=1..512", ranged=True)
    if more or not name:
        raise click.BadParameter(f"'{text}' is not a name and one size, such as sequence=128.")
    return name, ends[0] if len(ends) == 1 else SizeRange(ends[0], ends[-1], *ends[1:-1])


def _image_output(text: str) -> tuple[str, tuple[float, float] | None]:
    if "=" not in text:
        return text, None
    name, _, ends = text.rpartition("=")
    black, _, white = ends.partition("..")
    return name, (float(black), float(white))


output_options = option_group(
    click.option(
        "-o",
        "--output",
        "outputs",
        type=PATH,
        multiple=True,
        required=True,
        help="An .onnx file, .mlpackage or .aimodel to write. May be repeated.",
    ),
    shape_option("Fix an input's sizes in the saved model."),
    named_option(
        "--pin",
        type=_pin,
        metavar="NAME=VALUE",
        help="Freeze an input at a number, or numbers with commas. May be repeated.",
    ),
    named_option(
        "--size",
        type=_size,
        metavar="DIM=N|LOW..HIGH",
        help="Set a named dimension, in all inputs that have it.",
    ),
    named_option("--rename", metavar="OLD=NEW", help="Rename an input or output."),
    named_option(
        "--meta",
        metavar="KEY=VALUE",
        help="Set the author, license, version or description, or any other metadata.",
    ),
    click.option("--softmax", is_flag=True, help="Turn the class scores into probabilities."),
    named_option(
        "--image-output",
        "image_outputs",
        type=_image_output,
        metavar="NAME[=BLACK..WHITE]",
        help="Give this output as an image or, if it scores classes, as a mask.",
    ),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16"]),
        help="[default: fp16 for Core ML and Core AI, the source's for ONNX]",
    ),
    click.option(
        "--bits",
        type=int,
        metavar="2|3|4|6|8",
        help="Compress the weights to about so many bits each, and measure the loss.",
    ),
    click.option(
        "--max-size",
        metavar="SIZE",
        help="Compress until the file fits, such as in 5MB, at the least loss.",
    ),
    click.option("--int8", is_flag=True, help="Quantise weights and activations to 8 bits."),
    click.option("--keep-norms", is_flag=True, help="Do not fold."),
    click.option(
        "--no-check",
        "check",
        flag_value=False,
        default=True,
        help="Do not compare the saved file with the source.",
    ),
    verdict_options,
    sample_options,
    interface_options,
    json_option,
)


def _require_inputs(flags: dict[str, Any]) -> None:
    if flags["inputs"] is None:
        raise click.UsageError("Missing option '--inputs'.")


tuning_options = option_group(
    click.argument("source", metavar="MODEL", type=PATH),
    output_options,
    click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True),
    click.option(
        "--seed", type=click.IntRange(0), default=0, help="Decides the order of the samples."
    ),
    gather=_require_inputs,
)
