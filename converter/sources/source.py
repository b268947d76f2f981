"""Whatever `convert` is given, as an IR model."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.sources.checkpoints import is_checkpoint, read_checkpoint
from normfold.converter.sources.hub import is_hub_model, load_classifier
from normfold.converter.sources.layer_export import layer_model
from normfold.converter.sources.new_weights import put_weights
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.single_norm import single_norm
from normfold.converter.sources.torch_model import import_module, import_pt2
from normfold.converter.sources.transforms import read_recipe
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.interface import mark_classes, mark_recipe
from normfold.runtime.graph.opaque import require_graph
from normfold.runtime.graph.shapes import Shapes
from normfold.runtime.layer.layer import BatchNorm

# An option that the source has no use for is refused: passing over it would hide a mistake.
_USES = {
    **dict.fromkeys(("layer", "neuron", "epsilon", "axis"), "a checkpoint"),
    "weights": "a model file",
    "example_inputs": "a PyTorch module",
}


@dataclass(frozen=True)
class Source:
    """`reference` runs the source in its own framework, where it has one. `files` are those that
    were read, where that is not just the path given."""

    model: ir.Model
    notes: list[str] = field(default_factory=list)
    reference: Callable[[Tensors], dict[str, Array]] | None = None
    files: list[Path] = field(default_factory=list)


def open_source(
    source: Any, options: ImportOptions, shapes: Shapes, opaque: bool = False
) -> Source:
    """`source` is a path, an `nn.Module`, an `ExportedProgram` or a `BatchNorm`.

    A file whose graph cannot be read is refused, unless `opaque` allows it.
    """
    kind, opener = _kind(source)
    for name, use in _USES.items():
        if getattr(options, name) is not None and use != kind:
            flag = name if name == "example_inputs" else f"--{name}"
            what = f"'{source}'" if isinstance(source, str | os.PathLike) else "the source"
            raise NormfoldError(f"{flag} is for {use}, but {what} is {kind}.")
    if options.partial and options.weights is None:
        raise NormfoldError("--partial is for --weights, which is not given.")
    opened = opener(source, options, shapes)
    if not opaque:
        require_graph(opened.model, source)
    return opened


def _kind(source: Any) -> tuple[str, Callable[[Any, ImportOptions, Shapes], Source]]:
    if isinstance(source, str | os.PathLike):
        if is_hub_model(source):
            return "a model from the hub", _open_hub_model
        if Path(source).suffix.lower() == ".pt2":
            return "a torch.export program", _open_pt2
        if is_checkpoint(source):
            return "a checkpoint", _open_checkpoint
        return "a model file", _open_model
    if isinstance(source, BatchNorm):
        return "a BatchNorm layer", _open_layer
    torch = sys.modules.get("torch")  # Whoever has a module has imported it.
    if torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        return "a PyTorch module", _open_module
    raise NormfoldError(
        f"The source must be a path, an nn.Module or a BatchNorm, not {type(source).__name__}."
    )


def _open_model(path: Any, options: ImportOptions, shapes: Shapes) -> Source:
    model = read_model(path)
    if options.weights is None:
        return Source(model)
    return Source(model, put_weights(model, read_checkpoint(options.weights), options.partial))


def _open_checkpoint(path: Any, options: ImportOptions, shapes: Shapes) -> Source:
    return Source(*single_norm(read_checkpoint(path), options, shapes))


def _open_pt2(path: Any, options: ImportOptions, shapes: Shapes) -> Source:
    model, reference = import_pt2(Path(path), options.trust)
    return Source(model, reference=reference)


def _open_module(module: Any, options: ImportOptions, shapes: Shapes) -> Source:
    model, reference = import_module(
        module, options.example_inputs, shapes or options.usual_shapes, options.free_axes
    )
    return Source(model, reference=reference)


def _open_hub_model(source: Any, options: ImportOptions, shapes: Shapes) -> Source:
    found = load_classifier(source)
    recipe, sizes = read_recipe(found.transform)
    shape = tuple(next(iter((shapes or options.usual_shapes).values()), (1, *sizes)))
    check_shape("The input", shape, MAX_INPUT_ELEMENTS)
    example = np.zeros(shape, np.float32)
    model, reference = import_module(found.module, example, {}, options.free_axes)
    mark_recipe(model, recipe.zoomed(shape[-2] / sizes[-2], shape[-1] / sizes[-1]))
    notes = []
    if found.classes is None:
        notes.append("The model's config has no class names; give them with --classes.")
    else:
        mark_classes(model, found.classes)
    return Source(model, notes, reference, found.files)


def _open_layer(layer: BatchNorm, options: ImportOptions, shapes: Shapes) -> Source:
    model = layer_model(layer, next(iter(shapes.values()), None))
    return Source(model, reference=lambda feeds: {"y": layer(feeds["x"])})
