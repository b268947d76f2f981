"""The nodes that must stay float32 once rescaling has done what it can."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import GUARDS, constant_fault
from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.constants import float_constants
from normfold.converter.passes.half.estimate import NormMoments
from normfold.converter.passes.half.operands import half_inputs, inner_nodes
from normfold.converter.passes.half.sensitivity import ReferenceSizes, range_fault, weight_fault
from normfold.runtime.graph.float16 import SMALLEST, Peaks, capacity, ceiling, holds_squares
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import op

Faults = dict[ir.Node, str]
"""Nodes to keep in float32, each with the reason."""

_MOST_CANCELLATION = 4e-3  # The relative error that one norm may add: four float16 steps.
_SAFE_GUARD = 16 * SMALLEST  # Numbers that underflow beside this change the sum by 3% at most.
_VANISHING = ("Exp", "Sigmoid", "Softmax", "Softplus")  # Their results come close to zero.


def range_faults(traced: ChannelGraph, peaks: Peaks, references: ReferenceSizes) -> Faults:
    """A tensor that does not fit takes its producer and its readers with it, and no others."""
    faults: Faults = {}
    for value in traced.channels:
        if value not in peaks:
            continue
        if fault := range_fault(peaks[value], references[value], ceiling(value)):
            unstorable = range_fault(peaks[value], references[value], capacity(value))
            readers = _readers(value) if unstorable else []
            _keep_wide(faults, [value.producer(), *readers], f"'{source_name(value)}' {fault}")
    for node, layer in traced.layers.items():
        if fault := weight_fault(layer, peaks, references):
            faults.setdefault(node, fault)
    for node in traced.graph.all_nodes():
        if fault := constant_fault(node):
            faults.setdefault(node, fault)
    return faults


def cancelling_tensors(
    traced: ChannelGraph, peaks: Peaks, statistics: NormMoments
) -> dict[ir.Value, str]:
    """Tensors whose deviations would drown in the rounding of their means."""
    reasons = {}
    for value in traced.channels:
        moments = statistics.get(value.name or "")
        if moments is None or not moments.cancellation > _MOST_CANCELLATION:
            continue
        mean = np.abs(moments.mean).max()
        if value not in peaks or peaks[value].max() > mean / 2:  # Else the data belie the norm.
            reasons[value] = (
                f"'{source_name(value)}' varies too little beside its mean of {mean:.3g}"
            )
    return reasons


def cancellation_faults(traced: ChannelGraph, reasons: dict[ir.Value, str]) -> Faults:
    """Such a tensor is float32 from the layer that adds its mean to the one that removes it."""
    faults: Faults = {}
    for value, reason in reasons.items():
        _keep_wide(faults, _readers(value), reason)
        upstream = [value]
        for each in upstream:
            _keep_wide(faults, [producer := each.producer()], reason)
            maps = traced.maps.get(producer, []) if producer else []
            upstream += [mapping.source for mapping in maps if mapping.source not in upstream]
    return faults


def logarithm_faults(traced: ChannelGraph) -> Faults:
    """A logarithm reads numbers far below the peak, as in log(softmax(x)) or a silent spectrum.

    Unless an epsilon that float16 holds hides them, they stay float32 from where they are made.
    """
    faults: Faults = {}
    for log in (node for node in traced.graph if op(node) == "Log"):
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
            sources = (x.producer() for x in node.inputs if x in traced.channels)
            chain += [
                s for s in sources if s and s not in chain and _keeps_small_numbers(traced, s)
            ]
        if small:
            _keep_wide(
                faults, chain, f"'{source_name(log)}' takes the logarithm of numbers that vanish"
            )
    return faults


def _guard(node: ir.Node) -> float:
    """The positive number that a node adds, or lets nothing fall below; otherwise 0."""
    if op(node) not in GUARDS:
        return 0.0
    bounds = [a for slot, a in float_constants(node) if slot < 2]  # A Clip's third is its top.
    return max((float(array.min()) for array in bounds), default=0.0)


def _keeps_small_numbers(traced: ChannelGraph, node: ir.Node) -> bool:
    """Whether a node's small results are precise. Those of a sum with both signs are not."""
    if (layer := traced.layers.get(node)) is not None:
        return bool(layer.weights.min() >= 0)
    if op(node) in (*_VANISHING, "Sqrt") or holds_squares(node.outputs[0]):
        return True
    return node in traced.maps and op(node) not in ("Abs", "Relu", "Sub")


def subgraph_faults(graph: ir.Graph, statistics: NormMoments) -> Faults:
    """Nothing is rescaled inside a branch or loop; where its norms see trouble, it stays whole."""
    faults: Faults = {}
    for node in graph:
        for value in (value for inner in inner_nodes(node) for value in inner.outputs):
            if (moments := statistics.get(value.name or "")) is None:
                continue
            peak = moments.peak().max(keepdims=True)
            if peak.any() and (fault := range_fault(peak, peak, ceiling(value))):
                faults.setdefault(node, f"'{source_name(value)}' {fault}")
    return faults


def _readers(value: ir.Value) -> list[ir.Node]:
    return [user for user, slot in value.uses() if slot in half_inputs(user)]


def _keep_wide(faults: Faults, nodes: Sequence[ir.Node | None], reason: str) -> None:
    for node in nodes:
        if node is not None:
            faults.setdefault(node, reason)
