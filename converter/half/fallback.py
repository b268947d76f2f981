"""The nodes that must stay float32 once rescaling has done what it can."""

import numpy as np
import onnx_ir as ir

from normfold.converter.half.constants import constant_fault
from normfold.converter.half.estimate import Statistics
from normfold.converter.half.flow import Flow
from normfold.converter.half.limits import LARGEST, Peaks, ceiling
from normfold.converter.half.needs import Needs, range_fault, weight_fault
from normfold.converter.half.operands import half_inputs, inner_nodes

Faults = dict[ir.Node, str]
"""Nodes to keep in float32, each with the reason."""

_BLUR = 4e-3


def range_faults(flow: Flow, peaks: Peaks, needs: Needs) -> Faults:
    """A tensor that does not fit takes its producer and its readers with it, and no others."""
    faults: Faults = {}
    for value in flow.channels:
        if value not in peaks:
            continue
        if fault := range_fault(peaks[value], needs[value], ceiling(value)):
            readers = _readers(value) if range_fault(peaks[value], needs[value], LARGEST) else []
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
    """Such a tensor must be float32 from the layer that adds its mean to the one that removes it."""
    faults: Faults = {}
    for value, reason in reasons.items():
        _blame(faults, _readers(value), reason)
        upstream = [value]
        for each in upstream:
            _blame(faults, [producer := each.producer()], reason)
            links = flow.links.get(producer, []) if producer else []
            upstream += [link.source for link in links if link.source not in upstream]
    return faults


def subgraph_faults(graph: ir.Graph, statistics: Statistics) -> Faults:
    """Nothing is rescaled inside a branch or a loop; where its norms see trouble, it stays whole."""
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
