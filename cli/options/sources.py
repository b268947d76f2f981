"""The flags of `convert` for checkpoints and PyTorch models."""

import click

from normfold.cli.options.common import PATH, option_group

import_options = option_group(
    click.option("--layer", metavar="NAME", help="Write this one norm of a checkpoint."),
    click.option(
        "--neuron",
        metavar="NAME[:a=X,...]",
        help="The neuron after that norm, such as relu or relun:a=0,b=6.  [default: none]",
    ),
    click.option(
        "--epsilon",
        type=float,
        help="That norm's epsilon.  [default: the file's, else its framework's]",
    ),
    click.option(
        "--axis",
        type=int,
        help="The axis of --shape with its channels.  [default: the file's, else 1 or the last]",
    ),
    click.option(
        "--weights", type=PATH, help="A checkpoint whose weights replace those in the model."
    ),
    click.option(
        "--partial",
        is_flag=True,
        help="Let the layers that --weights lacks keep their old weights.",
    ),
    click.option("--trust", is_flag=True, help="Load a .pt2 file, although that can run its code."),
)
