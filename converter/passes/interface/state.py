"""Making Core ML state of pairs of an input and an output."""

from collections.abc import Sequence

import onnx_ir as ir

from normfold.converter.passes.interface.options import STATE_OS, CoreMLOptions
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import Builder, builder_after
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.inference import set_type
from normfold.runtime.graph.interface import TensorSpec, input_specs, output_specs, shape_fits
from normfold.runtime.graph.state import mark_state, state_pairs

_HALF = ir.DataType.FLOAT16


def choose_state(model: ir.Model, options: CoreMLOptions) -> None:
    """Record the pairs, before anything else asks which outputs an app will see."""
    inputs, outputs = input_specs(model), output_specs(model)
    pairs = state_pairs(model) | {
        _named(name, inputs, "input"): _named(output, outputs, "output")
        for name, output in options.state.items()
    }
    if pairs and (len(pairs) == len(inputs) or len(set(pairs.values())) == len(outputs)):
        raise NormfoldError(
            "Core ML needs an input and an output beside the state; leave one pair out of --state."
        )
    mark_state(model, pairs)


def _named(name: str, specs: Sequence[TensorSpec], kind: str) -> str:
    known = {spec.alias: spec.name for spec in specs} | {spec.name: spec.name for spec in specs}
    if name not in known:
        names = ", ".join(f"'{spec.name}'" for spec in specs)
        raise NormfoldError(f"--state names '{name}', but the model's {kind}s are {names}.")
    return known[name]


def fit_state(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Once the shapes are settled, make the pairs float16, as Core ML needs. Returns notes."""
    if not (pairs := state_pairs(model)):
        return []
    graph = model.graph
    inputs = {spec.name: spec for spec in input_specs(model)}
    outputs = {spec.name: spec for spec in output_specs(model)}
    for name, output in pairs.items():
        _check_pair(inputs[name], outputs[output])
    for value in graph.inputs:
        if value.name in pairs:
            _take_half(value)
    for slot, value in enumerate(graph.outputs):
        if value.name in pairs.values():
            graph.outputs[slot] = _give_half(value)
    make_names_unique(model)
    note = f"Kept between predictions as float16 state: {', '.join(map(repr, pairs))}."
    if options.minimum_os is None:
        note += f" State raises the minimum OS to {STATE_OS} (macOS15)."
    return [note]


def _check_pair(held: TensorSpec, following: TensorSpec) -> None:
    if held.image is not None or "f" not in (held.dtype.kind, following.dtype.kind):
        problem = (
            "Core ML's state is an array of float16, so it cannot be an image or hold integers"
        )
    elif not held.is_static:
        problem = f"Core ML's state has a fixed shape. Give --shape {held.name}=SIZES"
    elif held.dtype != following.dtype or not shape_fits(
        [size for size in held.shape or () if isinstance(size, int)], following.shape
    ):
        problem = "the output must have the input's type and shape"
    else:
        return
    raise NormfoldError(f"Cannot make state of {held} and {following}: {problem}.")


def _take_half(value: ir.Value) -> None:
    readers = list(value.uses())
    wide = builder_after(value).op(
        "Cast", value, name=f"{value.name}.float", like=value, to=value.dtype
    )
    for node, slot in readers:
        node.replace_input_with(slot, wide)
    set_type(value, ir.TensorType(_HALF), value.shape)


def _give_half(value: ir.Value) -> ir.Value:
    assert value.graph is not None
    name, value.name = value.name, f"{value.name}.float"
    half = Builder(value.graph).op("Cast", value, name=name, to=_HALF)
    set_type(half, ir.TensorType(_HALF), value.shape)
    half.metadata_props.update(value.metadata_props)
    return half


def expose_state(model: ir.Model) -> list[str]:
    """For a format that has no state. Returns notes."""
    pairs = state_pairs(model)
    mark_state(model, {})
    return [
        f"Only a package has state. Elsewhere, feed '{name}' zeros, and then the last '{output}'."
        for name, output in pairs.items()
    ]
