"""One norm of a checkpoint, with a neuron after it, as a model."""

import difflib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from normfold.converter.sources.checkpoints import StoredNorm, read_stored_norm
from normfold.converter.sources.layer_export import norm_model
from normfold.converter.sources.norm_names import NormKeys, find_norms
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.stored import Checkpoint, unwrapped
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.weights import BatchNormWeights


def single_norm(
    checkpoint: Checkpoint, options: ImportOptions, shapes: Mapping[str, Sequence[int]]
) -> tuple[ir.Model, list[str]]:
    """The model, and notes on where its settings came from."""
    norms = find_norms(checkpoint)
    if options.layer is None:
        raise _no_graph(checkpoint, norms)
    norm, arrays = read_stored_norm(checkpoint, _pick(options.layer, norms, checkpoint))
    if norm.faults:
        raise NormfoldError(
            f"Norm '{norm.name}' of '{checkpoint.path}' cannot be used: {'; '.join(norm.faults)}."
        )
    if len(shapes) != 1:
        raise NormfoldError(
            f"A checkpoint does not say what shape '{norm.name}' takes. Give one: --shape "
            f"1,{norm.channels},H,W for images, or --shape N,{norm.channels} for a matrix."
        )
    (shape,) = shapes.values()
    check_shape("--shape", shape, MAX_INPUT_ELEMENTS)
    axis = _channel_axis(norm, shape) if options.axis is None else options.axis

    if options.epsilon is not None:
        epsilon, origin = options.epsilon, "as given"
    elif norm.epsilon_stored:
        epsilon, origin = norm.epsilon, "from the file"
    else:
        epsilon = norm.epsilon
        origin = f"the {norm.framework} default, since the file stores none; --epsilon sets another"
    weights = BatchNormWeights(norm.channels, epsilon=epsilon, label=norm.name)
    weights.assign(**arrays)
    neuron = _neuron(options.neuron, checkpoint)
    absent = " or ".join(role for role in ("gamma", "beta") if role not in arrays)
    notes = [
        *checkpoint.notes,
        f"Norm '{norm.name}': {norm.channels} channels on axis {axis}, "
        + (f"no {absent}, " if absent else "")
        + f"neuron {neuron}.",
        f"Epsilon is {epsilon:g}, {origin}.",
        *(f"Norm '{norm.name}' looks odd: {warning}." for warning in norm.warnings),
    ]
    return norm_model(weights, neuron, shape, axis), notes


def _no_graph(checkpoint: Checkpoint, norms: list[NormKeys]) -> NormfoldError:
    path = checkpoint.path
    ways = [
        f"put its weights into a graph (normfold convert MODEL.onnx --weights {path} -o OUT)",
        "export the whole model to .onnx or .pt2 and convert that",
    ]
    if norms:
        ways.insert(
            0,
            f"write one norm (--layer {norms[0].name} --neuron relu --shape ...; "
            f"`normfold inspect` lists all {len(norms)})",
        )
    return NormfoldError(
        f"'{path}' is a checkpoint: it has weights but no graph. You can {', or '.join(ways)}."
    )


def _pick(wanted: str, norms: list[NormKeys], checkpoint: Checkpoint) -> NormKeys:
    """By its whole name, or by an ending that only one norm has."""
    if not norms:
        raise NormfoldError(f"'{checkpoint.path}' has no batch norms.")
    names = {norm.name: norm for norm in norms}
    for name in (wanted, unwrapped(wanted)):
        if name in names:
            return names[name]
    endings = [name for name in names if name.endswith((f".{wanted}", f"/{wanted}"))]
    if len(endings) == 1:
        return names[endings[0]]
    near = endings[:3] or difflib.get_close_matches(wanted, names, cutoff=0)
    raise NormfoldError(
        f"'{checkpoint.path}' has {'more than one' if endings else 'no'} batch norm named "
        f"'{wanted}'. Did you mean {' or '.join(repr(name) for name in near)}? "
        f"`normfold inspect` lists all {len(names)}."
    )


def _channel_axis(norm: StoredNorm, shape: Sequence[int]) -> int:
    """The norm's own axis, unless the shape is plainly in another layout."""
    for axis in (norm.axis + len(shape) if norm.axis < 0 else norm.axis, 1, len(shape) - 1):
        if 0 <= axis < len(shape) and shape[axis] == norm.channels:
            return axis
    raise NormfoldError(
        f"'{norm.name}' has {norm.channels} channels, but the shape {format_shape(shape)} has "
        "that size neither on axis 1 nor on its last."
    )


def _neuron(given: str | Neuron | None, checkpoint: Checkpoint) -> Neuron:
    """Read `NAME:a=X,b=Y` or `NAME:X,Y`. A value may name a tensor, such as PReLU's slopes."""
    if not isinstance(given, str):
        return given or Neuron()
    name, _, text = given.partition(":")
    parameters: dict[str, float | Array] = {}
    for place, item in enumerate(text.split(",") if text else ()):
        key, _, value = (part.strip() for part in item.rpartition("="))
        key = key or "abc"[place : place + 1]
        if key not in ("a", "b", "c") or key in parameters:
            raise NormfoldError(
                f"Cannot read the neuron '{given}'. Its parameters are a, b and c, each given "
                "once: relun:a=0,b=6."
            )
        try:
            known = value in checkpoint.tensors
            parameters[key] = checkpoint.array(value) if known else float(value)
        except ValueError:
            raise NormfoldError(
                f"'{value}' in the neuron '{given}' is neither a number nor a tensor of "
                f"'{checkpoint.path}'."
            ) from None
    return Neuron(name.strip(), **parameters)  # type: ignore[arg-type]
