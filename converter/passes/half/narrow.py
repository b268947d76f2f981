"""Narrowing a model to float16: learn its ranges, repair what can be, keep the rest in float32."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.metric import FLOAT16_TOLERANCE
from normfold.converter.passes.half.bounds import fit_constants
from normfold.converter.passes.half.casts import cast_to_half, drop_float_casts
from normfold.converter.passes.half.channel_graph import ChannelGraph, trace
from normfold.converter.passes.half.estimate import NormMoments
from normfold.converter.passes.half.fallback import (
    Faults,
    cancellation_faults,
    cancelling_tensors,
    logarithm_faults,
    range_faults,
    subgraph_faults,
)
from normfold.converter.passes.half.layers import absorb_gemm_factors
from normfold.converter.passes.half.masks import soften_masks
from normfold.converter.passes.half.measure import sample_runs
from normfold.converter.passes.half.norms import norm_fault, respell_norm
from normfold.converter.passes.half.operands import (
    half_inputs,
    half_outputs,
    index_arithmetic,
    inner_nodes,
    remember_float32_ops,
    touches_floats,
    why_not_half,
)
from normfold.converter.passes.half.ranges import estimated_peaks, measured_peaks
from normfold.converter.passes.half.report import HalfReport, Repair
from normfold.converter.passes.half.rescale import rescale
from normfold.converter.passes.half.rescale_plan import plan_rescalings
from normfold.converter.passes.half.rounding import find_sensitive
from normfold.converter.passes.half.sensitivity import find_reference_sizes
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner, Samples
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.dtypes import retype
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.source_names import remember_names, source_name
from normfold.runtime.graph.walk import subgraphs
from normfold.runtime.samples.batching import Batch
from normfold.runtime.samples.generated import generate

_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


Emulate = Callable[[ir.Model], Runner]


def _as_onnx(model: ir.Model) -> Runner:
    return exact_runner(model, rounding=True)


def narrow(
    model: ir.Model,
    samples: Samples | None,
    statistics: NormMoments,
    as_saved: Emulate | None = None,
) -> HalfReport:
    """Make a folded model compute in float16. Its inputs and outputs keep their types.

    `statistics` is what `norm_statistics` found before folding. `as_saved` runs a float16 model as
    its file will, for a format that rounds in other places than ONNX does.
    """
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
    exact = index_arithmetic(graph)
    faults = {node: why for node in graph.all_nodes() if (why := why_not_half(node))}
    faults |= _repair_ranges(model, samples, statistics, exact.union(faults), report)
    make_names_unique(model)
    faults |= _mend_rounding(model, samples, exact.union(faults), as_saved, report)

    wide = _with_inner_nodes(faults) - exact
    report.float32_ops = [
        source_name(n) for n in graph.all_nodes() if n in wide and touches_floats(n)
    ]
    report.repairs += _describe(graph, {n: why for n, why in faults.items() if n in wide})
    report.repairs += _fit_and_cast(model, wide | exact, interface)
    return report


def _repair_ranges(
    model: ir.Model,
    samples: Samples | None,
    statistics: NormMoments,
    untouchable: Collection[ir.Node],
    report: HalfReport,
) -> Faults:
    """Bring what can be into float16's range, and return the nodes that are left outside it."""
    graph = model.graph
    traced = trace(graph, untouchable)
    if samples is None:
        peaks, report.warnings = estimated_peaks(model, traced, statistics)
    else:
        peaks = measured_peaks(model, traced, samples)
    if masks := soften_masks(graph, peaks):
        report.repairs += masks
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
        range_faults(traced, peaks, references)
        | faults
        | cancellation_faults(traced, cancelling)
        | logarithm_faults(traced)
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


def _mend_rounding(
    model: ir.Model,
    samples: Samples | None,
    wide: Collection[ir.Node],
    as_saved: Emulate | None,
    report: HalfReport,
) -> Faults:
    """Try the float16 model on the samples, and keep in float32 the ops that spoil it."""
    graph = model.graph
    batches: Iterable[Batch]
    if samples is not None:
        reference, batches = exact_runner(model), sample_runs(model, samples)
    elif any(map(subgraphs, graph)):  # Nothing inside a branch or loop has been looked at yet.
        try:
            reference = exact_runner(model)
        except NormfoldError:
            return {}
        batches = [Batch(feeds, 1, 0) for feeds in generate(input_specs(model), reference)]
    else:
        return {}
    if not all(isinstance(value.type, ir.TensorType) for value in graph.outputs):
        return {}

    def build(emulate: Emulate, kept: Collection[ir.Node]) -> Runner:
        trial, chosen = model.clone(), _with_inner_nodes([*wide, *kept])
        pairs = zip(graph.all_nodes(), trial.graph.all_nodes(), strict=True)
        _fit_and_cast(trial, {copy for node, copy in pairs if node in chosen}, {})
        return emulate(trial)

    nodes = [
        node
        for node in graph
        if node not in wide and (half_inputs(node) or half_outputs(node) or subgraphs(node))
    ]
    quick = partial(build, _as_onnx)
    saved = quick if as_saved is None else partial(build, as_saved)
    found = find_sensitive(nodes, reference, batches, saved, quick)
    if found.after > FLOAT16_TOLERANCE and samples is not None:
        report.warnings.append(
            f"Rounding to float16 changes the outputs by {found.after:.1e}, and no small set of "
            "ops is to blame; convert with --precision fp32."
        )
    reason = f"rounding put the outputs off by {found.before:.1e}, now {found.after:.1e}"
    return dict.fromkeys(found.nodes, reason)


def _with_inner_nodes(nodes: Collection[ir.Node]) -> set[ir.Node]:
    return {*nodes, *(inner for node in nodes for inner in inner_nodes(node))}


def _fit_and_cast(
    model: ir.Model, wide: Collection[ir.Node], interface: Mapping[str | None, ir.DataType]
) -> list[Repair]:
    nodes = [node for node in model.graph.all_nodes() if node not in wide]
    repairs = [repair for node in nodes for repair in fit_constants(node)]
    cast_to_half(model, wide, interface)
    return repairs


def _describe(graph: ir.Graph, faults: Faults) -> list[Repair]:
    """One entry for all the nodes that share a reason."""
    groups: dict[str, list[str]] = {}
    for node in graph.all_nodes():
        if node in faults and touches_floats(node):
            groups.setdefault(faults[node], []).append(source_name(node))
    repairs = []
    for reason, names in groups.items():
        count = "1 op" if len(names) == 1 else f"{len(names)} ops"
        repairs.append(Repair(names[0], "float32", reason, f"{count} in float32"))
    return repairs
