"""`normfold run`"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from normfold.cli.options.common import PATH, device_option
from normfold.cli.options.samples import sample_options
from normfold.cli.show.terminal import count, emit_json, json_option, progress, say
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.samples.options import ImageOptions

if TYPE_CHECKING:
    from normfold.runtime.base.types import Array, Tensors

_MOST_SAMPLES = 10


@click.command("run")
@click.argument("model", type=PATH)
@sample_options
@click.option("-o", "--output", type=PATH, help="Save the outputs, by name, in this .npz file.")
@click.option("--classes", type=PATH, help="A file of class names, one a line.")
@click.option(
    "--top", type=click.IntRange(0), default=3, show_default=True, help="Classes to show a sample."
)
@device_option
@json_option
def command(
    model: Path,
    inputs: Path | None,
    images: ImageOptions,
    output: Path | None,
    classes: Path | None,
    top: int,
    device: str,
    as_json: bool,
) -> None:
    """Run an ONNX or Core ML model on any number of samples."""
    from normfold.runtime.base.files import check_output
    from normfold.runtime.engines.session import load
    from normfold.runtime.graph.interface import format_shape
    from normfold.runtime.samples.batching import plan
    from normfold.runtime.samples.class_names import read_class_names
    from normfold.runtime.samples.read import read_samples, row_names

    if inputs is None:
        raise click.MissingParameter(param_hint="'--inputs'", param_type="option")
    if output is not None:
        if output.suffix.lower() != ".npz":
            raise NormfoldError(f"Cannot write {output}: the name must end in .npz.")
        check_output(output, [model, inputs, classes])
    names = None if classes is None else read_class_names(classes)
    session = load(model, device)
    samples = read_samples(inputs, session.inputs, images)
    with progress("Running") as advance:
        outputs = session.run(samples, advance)
    total = plan(session.inputs, samples, None).count

    known = names or session.classes
    scores = _class_scores(outputs, total, known)
    if scores is None and names is not None:
        shapes = ", ".join(f"'{n}' is {format_shape(a.shape)}" for n, a in outputs.items())
        raise NormfoldError(
            f"{classes} has {len(names)} class names, which fit no output: {shapes}."
        )
    if output is not None:
        _save(output, outputs)
    shown = total if as_json else _MOST_SAMPLES
    ranking = [] if scores is None else _ranking(scores[:shown], top, known, row_names(samples))

    if as_json:
        described = {name: {"shape": a.shape, "dtype": a.dtype.name} for name, a in outputs.items()}
        facts = {"engine": session.engine, "emulated": session.emulated, "samples": total}
        emit_json({**facts, "outputs": described, "top": ranking, "saved": output})
        return
    say(f"Ran {count(total, 'sample')} ({session.engine})")
    for name, array in outputs.items():
        say(f"  {name}: {array.dtype} {format_shape(array.shape)}{_span(array)}")
    for row in ranking:
        best = (
            f"{c['name'] or 'class ' + str(c['index'])} ({c['score']:.4g})" for c in row["classes"]
        )
        say(f"{row['file'] or 'Sample ' + str(row['sample'])}: {', '.join(best)}")
    if ranking and total > len(ranking):
        say(f"and {total - len(ranking):,} more, which --json lists")
    if output is not None:
        say(f"Wrote {output}")


def _span(array: "Array") -> str:
    if array.dtype.kind not in "fiu" or not array.size:
        return ""
    return f", from {array.min():.4g} to {array.max():.4g}"


def _class_scores(
    outputs: "Tensors", samples: int, names: Sequence[object] | None
) -> "Array | None":
    """The first output that is one score a class for each sample."""
    for array in outputs.values():
        width = array.size // samples
        vector = array.dtype.kind == "f" and width > 1 and width * samples == array.size
        if vector and width in array.shape and (names is None or len(names) == width):
            return array.reshape(samples, width)
    return None


def _ranking(
    scores: "Array", top: int, names: Sequence[object] | None, files: Sequence[str] | None
) -> list[dict[str, Any]]:
    return [
        {
            "sample": sample,
            "file": files[sample] if files else None,
            "classes": [
                {"index": int(i), "name": str(names[i]) if names else None, "score": float(row[i])}
                for i in (-row).argsort(kind="stable")[:top]
            ],
        }
        for sample, row in enumerate(scores if top else [])
    ]


def _save(path: Path, outputs: "Tensors") -> None:
    import numpy as np

    from normfold.runtime.base.files import staged

    # Not numpy.savez, which takes names as keywords and so fails on an output called "file".
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.hasobject else array)
