"""Giving two models that draw random numbers the same draws."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph import ops
from normfold.runtime.graph.values import op

_NOISE = ops.RANDOM - {"Bernoulli", "Multinomial"}  # Those two depend on their input's numbers.
_DEFAULTS = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0}


@dataclass(frozen=True)
class SharedDraws:
    """Copies of two models that take their noise as inputs, which `draw` makes for a run."""

    reference: ir.Model
    candidate: ir.Model
    draw: Callable[[Tensors], dict[str, Array]]


def may_draw(model: ir.Model) -> bool:
    return any(op(node) in ops.RANDOM or op(node) == "Dropout" for node in model.graph.all_nodes())


def share_draws(reference: ir.Model, candidate: ir.Model) -> SharedDraws | None:
    """None unless both main graphs draw from the same distributions, in the same order."""
    wanted = [_distribution(node) for node in _drawing(reference)]
    if not wanted or wanted != [_distribution(node) for node in _drawing(candidate)]:
        return None
    seeded = reference.clone()
    for seed, node in enumerate(_drawing(seeded), start=1):
        node.attributes["seed"] = ir.AttrFloat32("seed", seed)
    names = [str(node.outputs[0].name) for node in _drawing(seeded)]
    run = exact_runner(seeded, extra_outputs=names)

    def draw(feeds: Tensors) -> dict[str, Array]:
        results = run(feeds)
        return {f"#draw.{at}": results[name].astype("float32") for at, name in enumerate(names)}

    return SharedDraws(_fed(reference), _fed(candidate), draw)


def _drawing(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if op(node) in _NOISE]


def _distribution(node: ir.Node) -> tuple[str, list[float]]:
    settings = [node.attributes.get_float(key, default) for key, default in _DEFAULTS.items()]
    return node.op_type.removesuffix("Like"), settings


def _fed(model: ir.Model) -> ir.Model:
    model = model.clone()
    for at, node in enumerate(_drawing(model)):
        given = ir.Value(name=f"#draw.{at}", type=ir.TensorType(ir.DataType.FLOAT))
        model.graph.inputs.append(given)
        kind = node.attributes.get_int("dtype", int(node.outputs[0].dtype or ir.DataType.FLOAT))
        node.op_type = "Cast"
        node.attributes.clear()
        node.attributes["to"] = ir.AttrInt64("to", kind)
        node.resize_inputs(1)
        node.replace_input_with(0, given)
    return model
