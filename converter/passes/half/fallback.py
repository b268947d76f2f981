"""The nodes that must stay float32 once rescaling has done what it can."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import GUARDS, constant_fault
from normfold.converter.passes.half.constants import float_constants
from normfold.converter.passes.half.estimate import Statistics
from normfold.converter.passes.half.flow import Flow
from normfold.converter.passes.half.operands import half_inputs, inner_nodes
from normfold.converter.passes.half.sensitivity import Needs, range_fault, weight_fault
from normfold.runtime.graph.float16 import SMALLEST, Peaks, capacity, ceiling, holds_squares
from normfold.runtime.graph.values import label, op

Faults = dict[ir.Node, str]
"""Nodes to keep in float32, each with the reason."""

_BLUR = 4e-3
_SAFE_GUARD = 16 * SMALLEST
_VANISHING = ("Exp", "Sigmoid", "Softmax", "Softplus")


def range_faults(flow: Flow, peaks: Peaks, needs: Needs) -> Faults:
    """A tensor that does not fit takes its producer and its readers with it, and no others."""
    faults: Faults = {}
    for value in flow.channels:
        if value not in peaks:
            continue
        if fault := range_fault(peaks[value], needs[value], ceiling(value)):
            unstorable = range_fault(peaks[value], needs[value], capacity(value))
            readers = _readers(value) if unstorable else []
            _blame(faults, [value.producer(), *readers], f"'{value.name}' {fault}")
    for node, layer in flow.layers.items():
        if fault := weight_fault(layer, peaks, needs):
            faults.setdefault(node, fault)
    for node in flow.graph.all_nodes():
        if fault := constant_fault(node):
            faults.setdefault(node, fault)
    return faults


def blurred(flow: Flow, peaks: Peaks, statistics: Statistics) -> dict[ir.Value, str]:
    """Tensors whose deviations would drown in the rounding of their means."""
    return {
        value: f"'{value.name}' varies too little beside its mean of {largest:.3g}"
        for value in flow.channels
        if (moments := statistics.get(value.name or "")) and moments.blur > _BLUR
        for largest in [np.abs(moments.mean).max()]
        if value not in peaks or peaks[value].max() > largest / 2
    }


def blur_faults(flow: Flow, reasons: dict[ir.Value, str]) -> Faults:
    """Such a tensor is float32 from the layer that adds its mean to the one that removes it."""
    faults: Faults = {}
    for value, reason in reasons.items():
        _blame(faults, _readers(value), reason)
        upstream = [value]
        for each in upstream:
            _blame(faults, [producer := each.producer()], reason)
            links = flow.links.get(producer, []) if producer else []
            upstream += [link.source for link in links if link.source not in upstream]
    return faults


def logarithm_faults(flow: Flow) -> Faults:
    """A logarithm reads numbers far below the peak, as in log(softmax(x)) or a silent spectrum.

    Unless an epsilon that float16 holds hides them, they stay float32 from where they are made.
    """
    faults: Faults = {}
    for log in (node for node in flow.graph if op(node) == "Log"):
        chain, small = [log], False
        for node in chain:
            if op(node) in _VANISHING or (
                op(node) in ("Mul", "Pow") and holds_squares(node.outputs[0])
            ):
                small = True
                continue
            if (guard := _guard(node)) >= _SAFE_GUARD:
                small = False
                break
            small |= guard > 0
            sources = (x.producer() for x in node.inputs if x in flow.channels)
            chain += [s for s in sources if s and s not in chain and _keeps_small_numbers(flow, s)]
        if small:
            _blame(faults, chain, f"'{label(log)}' takes the logarithm of numbers that vanish")
    return faults


def _guard(node: ir.Node) -> float:
    """The positive number that a node adds, or lets nothing fall below; otherwise 0."""
    if op(node) not in GUARDS:
        return 0.0
    bounds = [a for slot, a in float_constants(node) if slot < 2]  # A Clip's third is its top.
    return max((float(array.min()) for array in bounds), default=0.0)


def _keeps_small_numbers(flow: Flow, node: ir.Node) -> bool:
    """Whether a node's small results are precise. Those of a sum with both signs are not."""
    if (layer := flow.layers.get(node)) is not None:
        return bool(layer.weights.min() >= 0)
    if op(node) in (*_VANISHING, "Sqrt") or holds_squares(node.outputs[0]):
        return True
    return node in flow.links and op(node) not in ("Abs", "Relu", "Sub")


def subgraph_faults(graph: ir.Graph, statistics: Statistics) -> Faults:
    """Nothing is rescaled inside a branch or loop; where its norms see trouble, it stays whole."""
    faults: Faults = {}
    for node in graph:
        for value in (value for inner in inner_nodes(node) for value in inner.outputs):
            if (moments := statistics.get(value.name or "")) is None:
                continue
            peak = moments.peak().max(keepdims=True)
            if peak.any() and (fault := range_fault(peak, peak, ceiling(value))):
                faults.setdefault(node, f"'{value.name}' {fault}")
    return faults


def _readers(value: ir.Value) -> list[ir.Node]:
    return [user for user, slot in value.uses() if slot in half_inputs(user)]


def _blame(faults: Faults, nodes: list[ir.Node | None] | list[ir.Node], reason: str) -> None:
    for node in nodes:
        if node is not None:
            faults.setdefault(node, reason)
