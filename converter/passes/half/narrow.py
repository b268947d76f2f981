"""Narrowing a model to float16: rules first, then its ranges, then a trial of its rounding."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.arithmetic import share_of, total_operations
from normfold.converter.passes.half.casts import drop_float_casts, fit_and_cast
from normfold.converter.passes.half.channel_graph import ChannelGraph, trace
from normfold.converter.passes.half.context import Narrowing
from normfold.converter.passes.half.estimate import NormMoments, estimate
from normfold.converter.passes.half.fallback import (
    cancellation_faults,
    cancelling_tensors,
    epsilon_faults,
    range_faults,
    subgraph_faults,
)
from normfold.converter.passes.half.front_ends import secure_front_ends
from normfold.converter.passes.half.layers import absorb_gemm_factors
from normfold.converter.passes.half.masks import soften_masks
from normfold.converter.passes.half.measure import sample_runs
from normfold.converter.passes.half.norms import norm_fault, respell_norm
from normfold.converter.passes.half.operands import (
    index_arithmetic,
    remember_float32_ops,
    touches_floats,
    why_not_half,
    with_inner_nodes,
)
from normfold.converter.passes.half.probes import (
    Feeds,
    Probes,
    check_feeds,
    make_probes,
)
from normfold.converter.passes.half.ranges import estimated_peaks, measured_peaks
from normfold.converter.passes.half.report import Fault, Faults, HalfReport, Repair
from normfold.converter.passes.half.rescale import rescale
from normfold.converter.passes.half.rescale_plan import plan_rescalings
from normfold.converter.passes.half.rules import phase_faults, rule_faults
from normfold.converter.passes.half.scales import input_scales
from normfold.converter.passes.half.scores import score_faults
from normfold.converter.passes.half.sensitivity import find_reference_sizes
from normfold.converter.passes.half.spelt_norms import join_spelt_norms
from normfold.converter.passes.half.trial import mend_rounding
from normfold.runtime.graph.dtypes import retype
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.source_names import remember_names, source_name

_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)

_REMOTE = 1024.0  # Where the inputs are this far from 1, noise of size 1 says nothing of ranges.


def narrow(model: ir.Model, given: Narrowing) -> HalfReport:
    """Make a folded model compute in float16. Its inputs and outputs keep their types."""
    graph, report = model.graph, HalfReport()
    interface = {
        value.name: value.dtype
        for value in (*graph.inputs, *graph.outputs)
        if value.dtype is not None and value.dtype in _OTHER_FLOATS
    }
    remember_names(model)
    remember_float32_ops(model)
    retype(model, dict.fromkeys(_OTHER_FLOATS, ir.DataType.FLOAT))
    drop_float_casts(model)
    absorb_gemm_factors(graph)
    report.repairs += join_spelt_norms(graph, [n for n in graph.all_nodes() if why_not_half(n)])
    front_ends, repairs = secure_front_ends(graph, given.clues.statistics)
    report.repairs += repairs
    make_names_unique(model)

    exact = index_arithmetic(graph)
    faults = {node: why for node in graph.all_nodes() if (why := why_not_half(node))}
    faults = rule_faults(trace(graph, exact.union(faults))) | front_ends | faults
    traced = trace(graph, exact.union(faults))
    probes = None
    if given.samples is None:
        scales = input_scales(traced, given.clues.statistics)
        by_name = {str(value.name): scale for value, scale in scales.items()}
        noise = check_feeds(model, given.sizes[0])
        probes = make_probes(model, noise, by_name, given.clues.preprocessings)
        found, operations = (
            estimate(traced, given.clues.statistics, scales),
            total_operations(graph),
        )
        covered = len(found.peaks) == len(traced.channels) and not (found.doubtful or scales)
        if covered and given.clues.statistics and not given.probe_count(operations):
            peaks, report.from_norms_alone = found.peaks, True
        else:
            feeds = _range_probes(probes, given, operations)
            peaks, report.warnings = estimated_peaks(model, traced, found, feeds)
    else:
        peaks = measured_peaks(model, traced, given.samples)
    usual = _usual_feeds(model, given, None if report.from_norms_alone else probes)
    faults = phase_faults(graph, peaks) | score_faults(model, peaks, usual) | faults
    untouchable = exact.union(faults)
    faults = _repair_ranges(traced, peaks, given.clues.statistics, untouchable, report) | faults
    del traced  # It holds the float32 weights, which casting frees one by one.
    make_names_unique(model)
    sensitive, warnings = mend_rounding(model, given, probes, exact.union(faults))
    faults |= sensitive
    report.warnings += warnings

    wide = with_inner_nodes(faults) - exact
    report.float32_ops = [
        source_name(n) for n in graph.all_nodes() if n in wide and touches_floats(n)
    ]
    report.float32_share = share_of(graph, wide)
    report.repairs += _describe(graph, {n: why for n, why in faults.items() if n in wide})
    report.repairs += fit_and_cast(model, wide | exact, interface)
    return report


def _usual_feeds(model: ir.Model, given: Narrowing, probes: Probes | None) -> Iterator[Feeds]:
    if given.samples is not None:
        yield from (batch.feeds for batch in sample_runs(model, given.samples, most=1))
    elif probes is not None and probes.noise:
        yield from map(probes.draw, itertools.count())


def _range_probes(probes: Probes, given: Narrowing, operations: int) -> Iterator[Feeds]:
    count = given.probe_count(operations)
    yield from probes.lifelike(max(count, 1))
    if not (count and probes.noise):
        return
    yield from (probes.draw(1, shapes) for shapes in given.sizes[1:])
    yield probes.silence()
    if all(1 / _REMOTE < scale < _REMOTE for scale in probes.scales.values()):
        yield from probes.noise


def _repair_ranges(
    traced: ChannelGraph,
    peaks: Peaks,
    statistics: NormMoments,
    untouchable: Collection[ir.Node],
    report: HalfReport,
) -> Faults:
    """Bring what can be into float16's range, and return the nodes that are left outside it."""
    graph = traced.graph
    report.repairs += soften_masks(graph, peaks)
    traced = _trace_again(traced, untouchable, peaks)
    cancelling = cancelling_tensors(traced, peaks, statistics)
    faults = cancellation_faults(traced, cancelling) | subgraph_faults(graph, statistics)

    references = find_reference_sizes(traced, peaks)
    if rescalings := plan_rescalings(traced, peaks, references):
        report.repairs += rescale(traced, rescalings, peaks)
    for node in graph.all_nodes():
        if node not in faults and node not in untouchable and (fault := norm_fault(node)):
            respell_norm(node)
            detail = f"{fault}: rewrote the norm with statistics that float16 holds"
            report.repairs.append(Repair(source_name(node), "norm", detail, "none"))
    if rescalings:
        traced = _trace_again(traced, untouchable, peaks)
        references = find_reference_sizes(traced, peaks)
    return (
        epsilon_faults(traced, peaks)
        | range_faults(traced, peaks, references)
        | faults
        | cancellation_faults(traced, cancelling)
    )


def _trace_again(
    stale: ChannelGraph, untouchable: Collection[ir.Node], peaks: Peaks
) -> ChannelGraph:
    """A new node can change which axis counts as the channels of the tensors after it."""
    traced = trace(stale.graph, untouchable)
    for value, channels in traced.channels.items():
        moved = stale.channels.get(value, channels) != channels
        if value in peaks and (moved or peaks[value].size != channels.size):
            peaks[value] = np.full(channels.size, peaks[value].max())
    return traced


def _describe(graph: ir.Graph, faults: Faults) -> list[Repair]:
    """One entry for all the nodes that share a reason."""
    groups: dict[Fault, list[str]] = {}
    for node in graph.all_nodes():
        if node in faults and touches_floats(node):
            groups.setdefault(faults[node], []).append(source_name(node))
    repairs = []
    for (reason, remedy), names in groups.items():
        count = "1 op" if len(names) == 1 else f"{len(names)} ops"
        repairs.append(Repair(names[0], "float32", reason, f"{count} in float32", remedy))
    return repairs
