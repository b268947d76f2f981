"""Folding away every norm that can go exactly, and saying why the others stay."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, takewhile

import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Refusal
from normfold.converter.passes.fold.branches import merge_branches
from normfold.converter.passes.fold.idioms import is_idiom
from normfold.converter.passes.fold.layers import FoldedLayer
from normfold.converter.passes.fold.report import FoldReport, NormFate
from normfold.converter.passes.fold.respell import respell_neurons
from normfold.converter.passes.fold.scalers import Scaler, insert_scaler, read_scaler
from normfold.converter.passes.fold.search import (
    Change,
    Remove,
    apply,
    plan_backward,
    plan_forward,
    plan_scale_forward,
)
from normfold.converter.passes.fold.state import FoldState, only_reader
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.norms import norm_warnings
from normfold.runtime.graph.source_names import remember_names, source_name
from normfold.runtime.graph.values import label, op

_MOST_ROUNDS = 8
"""One fold can clear the way for another, but real models settle in two or three rounds."""


@dataclass(frozen=True)
class _SourceNorm:
    nodes: list[ir.Node]
    name: str
    neuron: str | None
    warnings: list[str]


def fold(model: ir.Model, *, keep_norms: bool = False) -> FoldReport:
    """Fold a model in canonical form, in place. Faulty norm parameters raise NormfoldError."""
    remember_names(model)
    state, graphs = FoldState(), list(model.graphs())
    norms: list[_SourceNorm] = []
    for graph in graphs:
        respell_neurons(graph)
        for node in graph:
            if isinstance(scaler := read_scaler(node), str):
                state.notes[node] = scaler
            elif scaler is not None and not is_idiom(scaler):
                state.scalers[node] = scaler
                state.notes[node] = "asked to keep it"
        norms += _find_norms(state, graph)
    merged = 0
    for graph in () if keep_norms else graphs:
        merged += _fold_graph(state, graph)
    stays = {node for node in state.notes if node.graph is not None} - state.biases
    for graph in () if keep_norms else graphs:
        for chain in _chains(state, graph):
            _shorten(state, chain)
    state.write()
    make_names_unique(model)

    fates = []
    for norm in norms:
        left = [node for node in norm.nodes if node in stays]
        reason = state.notes[(left or norm.nodes)[-1]]
        spelling = ", ".join(node.op_type for node in norm.nodes)
        fates.append(NormFate(norm.name, not left, reason, norm.neuron, spelling, norm.warnings))
    return FoldReport(fates, merged)


def _chains(state: FoldState, graph: ir.Graph) -> list[list[Scaler]]:
    """The scalers of a graph, grouped where each is the only reader of the one before."""
    chains: dict[ir.Value, list[Scaler]] = {}
    for scaler in state.scalers_of(graph):
        chain = chains.pop(scaler.x, []) if only_reader(scaler.x) else []
        chain.append(scaler)
        chains[scaler.y] = chain
    return list(chains.values())


def _find_norms(state: FoldState, graph: ir.Graph) -> list[_SourceNorm]:
    found: dict[ir.Node, _SourceNorm] = {}
    for chain in _chains(state, graph):
        neuron = _neuron_after(chain[-1].y)
        for scaler in chain:
            if (stats := scaler.statistics) is not None:
                doubts = list(norm_warnings(stats._asdict(), stats.epsilon))
                found[scaler.node] = _SourceNorm([scaler.node], label(scaler.node), neuron, doubts)
        for is_arithmetic, run in groupby(chain, lambda scaler: scaler.statistics is None):
            nodes = [scaler.node for scaler in run]
            # Arithmetic counts as a norm if it scales channels unequally.
            unequal = (node for node in nodes if state.scalers[node].affine.without_shift().axes)
            if is_arithmetic and (first := next(unequal, None)) is not None:
                found[nodes[0]] = _SourceNorm(nodes, source_name(first), neuron, [])
    for node in graph:
        if op(node) == "BatchNormalization" and node not in found:
            found[node] = _SourceNorm([node], label(node), _neuron_after(node.outputs[0]), [])
    return [found[node] for node in graph if node in found]


def _neuron_after(value: ir.Value) -> str | None:
    match = match_neuron(value)
    return None if match is None else str(match.neuron)


def _fold_graph(state: FoldState, graph: ir.Graph) -> int:
    """Merge and fold until nothing changes, and return how many branches were merged away."""
    merged = 0
    for _ in range(_MOST_ROUNDS):
        size = len(graph)
        merged += (saved := merge_branches(state, graph))
        for scaler in state.scalers_of(graph):
            state.biases.discard(scaler.node)
            try:
                changes = plan_backward(state, scaler)
            except Refusal as refusal:
                state.notes[scaler.node] = f"backward, {refusal}"
                continue
            if _is_bias(state, scaler, changes):
                state.biases.add(scaler.node)
                state.notes[scaler.node] = "into the MatMul before it"
            else:
                apply(state, changes, forward=False)
        for scaler in state.scalers_of(reversed(graph)):
            if scaler.node not in state.biases:
                try:
                    apply(state, plan_forward(state, scaler), forward=True)
                except Refusal as refusal:
                    state.notes[scaler.node] += f"; forward, {refusal}"
        if len(graph) == size and not saved:
            break
    return merged


def _is_bias(state: FoldState, scaler: Scaler, changes: list[Change]) -> bool:
    """An Add that only a MatMul could take is already that layer's bias, and as cheap."""
    return (
        scaler.statistics is None
        and not scaler.affine.scales
        and sum(isinstance(change, Remove) for change in changes) == 1
        and any(
            isinstance(change, FoldedLayer)
            and change.node.op_type == "MatMul"
            and not state.layer(change.node).offset.any()
            for change in changes
        )
    )


def _shorten(state: FoldState, chain: list[Scaler]) -> None:
    """Respell arithmetic that stays as one Add and, if need be, one Mul, if that is fewer nodes."""
    chain = list(takewhile(lambda scaler: scaler.statistics is None, chain))
    if len(chain) < 2:
        return
    affine = reduce(Affine.then, (scaler.affine for scaler in chain))
    if affine.scale.size > max(scaler.affine.scale.size for scaler in chain):
        return
    changes: list[Change] = []
    with suppress(Refusal):
        changes, affine = plan_scale_forward(state, chain[-1], affine)
    if len(chain) > affine.scales + affine.shifts:
        with suppress(Refusal):
            whole = insert_scaler(chain[-1].node, chain[0].x, affine, label(chain[0].node))
            apply(state, changes, forward=True)
            state.scalers[whole.node] = whole
            supersede(chain[-1].y, whole.y)
