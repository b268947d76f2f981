"""Front ends that take the input's scale out: a logarithm, a ratio, or a norm over the sample.

Nothing after one shows how large the input was, so it is fed any scale: units, bytes, 16-bit sound
and silence. Up to that point the model must hold for them all.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import holds_epsilon
from normfold.converter.passes.half.chains import computed_floats, scalar, squared, upstream
from normfold.converter.passes.half.channel_maps import scaled_slots
from normfold.converter.passes.half.constants import float_constants, replace_constant
from normfold.converter.passes.half.estimate import NormMoments
from normfold.converter.passes.half.input_uses import input_uses
from normfold.converter.passes.half.operands import is_float
from normfold.converter.passes.half.report import Fault, Faults, Repair
from normfold.runtime.graph import lineage, ops
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.float16 import ACCUMULATOR_LIMIT, LARGEST, SMALLEST
from normfold.runtime.graph.interface import IMAGE_KEY, describe
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant, op, operand, operands
from normfold.runtime.samples.pixels import picture_channels

_SOUND, _BYTES = 32768.0, 255.0
_MOST_LAYERS = 3  # A filter, a transform and a bank of bands. More than that is a network.
_CREST = 4.0  # How many deviations a sum of full-scale numbers reaches.
_FLOOR = 1e-3  # A constant up to this size guards a root or a logarithm, and sets no scale.
_IN_THE_APP = "run that front end in the app, and convert the rest"

_STEADY = {
    *ops.MOVES_DATA,
    *"Abs AveragePool GlobalAveragePool MaxPool Neg ReduceMean Resize".split(),
}
"""These make no number larger than the largest that they are given."""
_RECTIFIERS = ("LeakyRelu", "Relu")
_JOINS = ("Add", "Clip", "Max", "Min", "Sub", "Sum")
_GROWING = {
    *(ops.REDUCTIONS - {"ReduceLogSum", "ReduceLogSumExp"}),
    *ops.GLOBAL_POOLS,
    *"CumSum DFT Einsum MatMul Mul Pow Sqrt STFT".split(),
}
_SCALE_FREE = {
    *ops.SAMPLE_NORMS,
    "Log",
    "LpNormalization",
    "MeanVarianceNormalization",
    "ReduceLogSum",
}


@dataclass(frozen=True)
class _Path:
    """How a tensor follows from the inputs. `gain` is its deviation over theirs, and is infinite
    where it is no multiple of it. It is `shifted` once a bias has been added."""

    layers: int = 0
    gain: float = 1.0
    shifted: bool = False


def secure_front_ends(graph: ir.Graph, statistics: NormMoments) -> tuple[Faults, list[Repair]]:
    """Scale a front end down where that is enough, and return those that must be float32."""
    paths, sinks = _trace_paths(graph, statistics)
    faults = _magnitude_faults(paths)
    repairs = []
    for sink in sinks:
        nodes = _leading_to(sink, paths)
        if op(sink) in ops.SAMPLE_NORMS and (kept := _keep_half(sink, nodes, paths)) is not None:
            repairs += kept
            continue
        reason = f"'{source_name(sink)}' takes the input's scale out, so any scale may reach it"
        fault = Fault(reason, _IN_THE_APP)
        faults |= dict.fromkeys([*nodes, sink, *_products_with(sink)], fault)
    return faults, repairs


def _magnitude_faults(paths: dict[ir.Value, _Path]) -> Faults:
    """The root of re² + im², for a spectrum or a gradient of the input.

    Squares span twice the octaves: float16 loses those of numbers below 0.008 or above 255.
    """
    faults: Faults = {}
    for value, path in paths.items():
        root = value.producer()
        if root is None or op(root) != "Sqrt" or not path.layers:
            continue
        chain = upstream(operands(root), {*ops.MOVES_DATA, "Add", "ReduceSum", "Sum"})
        sources = (x.producer() for node in (root, *chain) for x in computed_floats(node))
        if squares := [node for node in sources if node is not None and squared(node)]:
            reason = f"'{source_name(root)}' takes a magnitude of input that may be faint or loud"
            faults |= dict.fromkeys([*squares, *chain, root], Fault(reason, _IN_THE_APP))
    return faults


def _keep_half(
    norm: ir.Node, nodes: list[ir.Node], paths: dict[ir.Value, _Path]
) -> list[Repair] | None:
    """The repairs that let a norm and the nodes before it be float16; None if there are none."""
    path, epsilon = paths[operands(norm)[0]], read_epsilon(norm)
    starts = {x for n in (*nodes, norm) for x in n.inputs if x in paths and x.is_graph_input()}
    picture = any(picture_channels(describe(x)) for x in starts)
    stem = picture and path.shifted  # The first layer of a network that takes units or bytes.
    growth = path.gain * (_CREST if path.layers else 1)
    limit = ACCUMULATOR_LIMIT if path.layers else LARGEST
    if (_BYTES if stem else _SOUND) * growth <= limit and epsilon and holds_epsilon(epsilon):
        return []
    # The strongest factor under which float16 still holds the epsilon, and exactly.
    factor = math.sqrt(SMALLEST / epsilon) if epsilon else math.inf
    sealed = _is_sealed(nodes, norm)
    if (
        sealed
        and starts
        and factor < 1
        and (_BYTES if picture else _SOUND) * growth * factor <= limit
    ):
        return [_scale_down(starts, nodes, norm, factor)]
    # Where its tensors go round the norm too, the network after it sees their scale.
    return [] if stem or (path.layers and not sealed) else None


def _trace_paths(
    graph: ir.Graph, statistics: NormMoments
) -> tuple[dict[ir.Value, _Path], list[ir.Node]]:
    """The tensors that grow with the inputs, and the nodes at which that ends."""
    signals = {
        x for x in graph.inputs if IMAGE_KEY not in x.metadata_props and not input_uses(x).mask
    }
    paths = {value: _Path() for value in signals if is_float(value)}
    sinks = []
    for node in graph.all_nodes():
        floats, y = computed_floats(node), node.outputs[0]
        if op(node) == "Cast" and node.inputs[0] in signals and is_float(y):
            paths[y] = _Path()
        elif _takes_scale_out(node, paths):
            sinks.append(node)
        elif floats and all(x in paths for x in floats) and y.name not in statistics:
            path = _through(node, [paths[x] for x in floats])
            paths |= {value: path for value in node.outputs if path and is_float(value)}
    return paths, sinks


def _takes_scale_out(node: ir.Node, paths: dict[ir.Value, _Path]) -> bool:
    if op(node) == "Div":
        return node.inputs[1] in paths
    return (op(node) in _SCALE_FREE or _inverts(node)) and node.inputs[0] in paths


def _inverts(node: ir.Node) -> bool:
    if op(node) == "Div":
        return constant(node.inputs[0]) is not None
    return op(node) == "Reciprocal" or (op(node) == "Pow" and (scalar(node.inputs[1]) or 0) < 0)


def _through(node: ir.Node, given: list[_Path]) -> _Path | None:
    kind = op(node)
    path = _Path(
        max(p.layers for p in given), max(p.gain for p in given), any(p.shifted for p in given)
    )
    arrays = [np.abs(array) for _, array in float_constants(node)] if kind not in ops.LINEAR else []
    if (layer := read_linear(node)) is not None:
        if path.shifted or path.layers == _MOST_LAYERS or (bias := layer.bias()) is None:
            return None
        weights = layer.grouped(layer.weights()).reshape(layer.outputs, -1) * layer.alpha
        deviation = np.linalg.norm(weights, axis=1).max()
        gain = max(deviation, np.abs(weights.sum(axis=1)).max() / _CREST)
        return _Path(path.layers + 1, path.gain * float(gain), bool(bias.any()))
    if kind in _STEADY:
        return path
    if kind in _RECTIFIERS and not path.shifted:  # A further layer would make it a network.
        return replace(path, layers=_MOST_LAYERS if path.layers else 0)
    if kind in ("Div", "Mul") and arrays:
        with np.errstate(divide="ignore"):
            factor = arrays[0].max() if kind == "Mul" else 1 / arrays[0].min()
        return replace(path, gain=path.gain * float(factor))
    if kind in _JOINS:
        top = arrays[0] if kind == "Min" and arrays else constant(operand(node, 2))
        if kind in ("Clip", "Min") and top is not None and top.max() < _SOUND:
            return None
        shifted = path.shifted or any(_FLOOR < array.max() < _SOUND for array in arrays)
        return _Path(path.layers, sum(p.gain for p in given), shifted)
    return replace(path, gain=math.inf) if kind in _GROWING else None


def _leading_to(sink: ir.Node, paths: dict[ir.Value, _Path]) -> list[ir.Node]:
    found: dict[ir.Node, None] = {}
    stack = [sink]
    while stack:
        sources = (x.producer() for x in stack.pop().inputs if x in paths)
        fresh = [node for node in sources if node is not None and node not in found]
        found |= dict.fromkeys(fresh)
        stack += fresh
    return list(found)


def _is_sealed(nodes: list[ir.Node], sink: ir.Node) -> bool:
    """Whether only the sink reads what the nodes make."""
    return all(
        not value.is_graph_output()
        and all(u in nodes or u is sink or op(u) in ops.SIZE_READERS for u in value.consumers())
        for node in nodes
        for value in node.outputs
    )


def _products_with(sink: ir.Node) -> list[ir.Node]:
    """An inverse is only half of a ratio: the product that completes it belongs to it."""
    found = []
    reached = [sink] if _inverts(sink) else []
    for node in reached:
        for user in (user for value in node.outputs for user in value.consumers()):
            if op(user) in (*ops.MOVES_DATA, "Mul", "Sqrt") and user not in found:
                found.append(user)
                floats = set(computed_floats(user))
                reached += [user] if len(floats) == 1 else []
                found += upstream(floats, ops.MOVES_DATA)
    return found


def _scale_down(
    starts: set[ir.Value], nodes: list[ir.Node], norm: ir.Node, factor: float
) -> Repair:
    """Put a factor on the inputs and on every constant that is added, for the norm to take out."""
    slots = {node: scaled_slots(node) for node in nodes}
    for start in sorted(starts, key=lambda value: str(value.name)):
        uses = [(user, slot) for user, slot in start.uses() if user in nodes or user is norm]
        scaled = builder_after(start).op(
            "Mul", start, factor, name=f"{start.name}.quieter", like=start
        )
        lineage.mark_replaced(scaled)
        for user, slot in uses:
            user.replace_input_with(slot, scaled)
    for node in nodes:
        for slot, array in float_constants(node):
            if slot in slots[node] or (op(node) in ops.LINEAR and slot == 2):
                replace_constant(node, slot, array * factor)
        for value in filter(is_float, node.outputs):
            lineage.mark_rescaled(value, factor)
    norm.attributes["epsilon"] = ir.AttrFloat32("epsilon", SMALLEST)
    detail = f"it takes any scale out, so its input is scaled by {factor:.3g} to hold loud ones too"
    return Repair(source_name(norm), "rescaled", detail, f"{len(starts)} more Mul")
