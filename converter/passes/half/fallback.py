"""The nodes that must stay float32 once rescaling has done what it can."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import constant_fault, holds_epsilon
from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.estimate import NormMoments
from normfold.converter.passes.half.operands import half_inputs, inner_nodes
from normfold.converter.passes.half.report import Fault, Faults
from normfold.converter.passes.half.sensitivity import ReferenceSizes, range_fault, weight_fault
from normfold.runtime.graph.float16 import Peaks, capacity, ceiling
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.ops import SAMPLE_NORMS
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import op

_MOST_CANCELLATION = 4e-3  # The relative error that one norm may add: four float16 steps.
_QUIET = 0.05  # Below this peak, float16's smallest epsilon changes a norm by a thousandth.
_SCALE_IT = "scale the source's numbers there towards 1"
_CENTRE_IT = "take the mean off earlier in the source"


def range_faults(traced: ChannelGraph, peaks: Peaks, references: ReferenceSizes) -> Faults:
    """A tensor that does not fit takes its producer and its readers with it, and no others."""
    faults: Faults = {}
    for value in traced.channels:
        if value not in peaks:
            continue
        if fault := range_fault(peaks[value], references[value], ceiling(value)):
            unstorable = range_fault(peaks[value], references[value], capacity(value))
            readers = _readers(value) if unstorable else []
            _keep_wide(
                faults,
                [value.producer(), *readers],
                Fault(f"'{source_name(value)}' {fault}", _SCALE_IT),
            )
    for node, layer in traced.layers.items():
        if fault := weight_fault(layer, peaks, references):
            faults.setdefault(node, Fault(fault, _SCALE_IT))
    for node in traced.graph.all_nodes():
        if fault := constant_fault(node):
            faults.setdefault(node, Fault(fault, _SCALE_IT))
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
        _keep_wide(faults, _readers(value), fault := Fault(reason, _CENTRE_IT))
        upstream = [value]
        for each in upstream:
            _keep_wide(faults, [producer := each.producer()], fault)
            maps = traced.maps.get(producer, []) if producer else []
            upstream += [mapping.source for mapping in maps if mapping.source not in upstream]
    return faults


def epsilon_faults(traced: ChannelGraph, peaks: Peaks) -> Faults:
    """Norms of numbers so small that an epsilon that float16 holds would change them."""
    faults: Faults = {}
    for node in traced.graph:
        if op(node) in SAMPLE_NORMS and (x := node.inputs[0]) in peaks:
            epsilon = read_epsilon(node)
            if not holds_epsilon(epsilon) and 0 < peaks[x].max() < _QUIET:
                reason = f"its epsilon of {epsilon:.3g} matters beside '{source_name(x)}'"
                faults[node] = Fault(reason, _SCALE_IT)
    return faults


def subgraph_faults(graph: ir.Graph, statistics: NormMoments) -> Faults:
    """Nothing is rescaled inside a branch or loop; where its norms see trouble, it stays whole."""
    faults: Faults = {}
    for node in graph:
        for value in (value for inner in inner_nodes(node) for value in inner.outputs):
            if (moments := statistics.get(value.name or "")) is None:
                continue
            peak = moments.peak().max(keepdims=True)
            if peak.any() and (fault := range_fault(peak, peak, ceiling(value))):
                faults.setdefault(node, Fault(f"'{source_name(value)}' {fault}", _SCALE_IT))
    return faults


def _readers(value: ir.Value) -> list[ir.Node]:
    return [user for user, slot in value.uses() if slot in half_inputs(user)]


def _keep_wide(faults: Faults, nodes: Sequence[ir.Node | None], fault: Fault) -> None:
    for node in nodes:
        if node is not None:
            faults.setdefault(node, fault)
