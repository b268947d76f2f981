"""Folding away every norm that can go exactly, and saying why the others stay."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile

import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Refusal
from normfold.converter.passes.fold.branches import merge_branches
from normfold.converter.passes.fold.idioms import is_idiom
from normfold.converter.passes.fold.layers import Layer
from normfold.converter.passes.fold.moves import (
    Change,
    Remove,
    apply,
    plan_backward,
    plan_forward,
    plan_scale_forward,
)
from normfold.converter.passes.fold.report import FoldReport, NormFate
from normfold.converter.passes.fold.respell import respell_neurons
from normfold.converter.passes.fold.state import State, only_reader
from normfold.converter.passes.fold.steps import Step, pending_step, read_step
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.norms import norm_warnings, read_epsilon, stored_vectors
from normfold.runtime.graph.values import label, op

_MOST_ROUNDS = 8
"""One move can clear the way for another, but real models settle in two or three rounds."""


@dataclass(frozen=True)
class _Norm:
    nodes: list[ir.Node]
    name: str
    neuron: str | None
    spelling: str
    warnings: list[str]


def fold(model: ir.Model, *, keep_norms: bool = False) -> FoldReport:
    """Fold a model in canonical form, in place. Faulty norm parameters raise NormfoldError."""
    state, graphs = State(), list(model.graphs())
    norms: list[_Norm] = []
    for graph in graphs:
        respell_neurons(graph)
        for node in graph:
            if isinstance(step := read_step(node), str):
                state.notes[node] = step
            elif step is not None and not is_idiom(step):
                state.steps[node] = step
                state.notes[node] = "asked to keep it"
        norms += _find_norms(state, graph)
    merged = 0
    for graph in () if keep_norms else graphs:
        merged += _fold_graph(state, graph)
    stays = {node for node in state.notes if node.graph is not None} - state.biases
    for graph in () if keep_norms else graphs:
        for run in _runs(state, graph):
            _shorten(state, run)
    state.write()
    make_names_unique(model)

    fates = []
    for norm in norms:
        left = [node for node in norm.nodes if node in stays]
        reason = state.notes[(left or norm.nodes)[-1]]
        fates.append(
            NormFate(norm.name, not left, reason, norm.neuron, norm.spelling, norm.warnings)
        )
    return FoldReport(fates, merged)


def _runs(state: State, graph: ir.Graph) -> list[list[Step]]:
    """The steps of a graph, grouped where each is the only reader of the one before."""
    runs: dict[ir.Value, list[Step]] = {}
    for step in state.steps_of(graph):
        run = runs.pop(step.x, []) if only_reader(step.x) else []
        run.append(step)
        runs[step.y] = run
    return list(runs.values())


def _is_spelt_norm(steps: list[Step]) -> bool:
    """Arithmetic counts as a norm if it scales channels unequally."""
    return any(step.affine.without_shift().axes for step in steps)


def _find_norms(state: State, graph: ir.Graph) -> list[_Norm]:
    found: dict[ir.Node, _Norm] = {}
    for run in _runs(state, graph):
        neuron = _neuron_after(run[-1].y)
        spelt: list[Step] = []
        for step in [*run, None]:
            if step is not None and step.statistics is None:
                spelt.append(step)
                continue
            if _is_spelt_norm(spelt):
                nodes = [s.node for s in spelt]
                spelling = ", ".join(node.op_type for node in nodes)
                name = label(next(s.node for s in spelt if _is_spelt_norm([s])))
                found[nodes[0]] = _Norm(nodes, name, neuron, spelling, [])
            spelt = []
            if step is not None and step.statistics is not None:
                node = step.node
                doubts = list(norm_warnings(stored_vectors(node), read_epsilon(node)))
                found[node] = _Norm([node], label(node), neuron, node.op_type, doubts)
    for node in graph:
        if op(node) == "BatchNormalization" and node not in found:
            found[node] = _Norm(
                [node], label(node), _neuron_after(node.outputs[0]), node.op_type, []
            )
    return [found[node] for node in graph if node in found]


def _neuron_after(value: ir.Value) -> str | None:
    match = match_neuron(value)
    return None if match is None else str(match.neuron)


def _fold_graph(state: State, graph: ir.Graph) -> int:
    """Merge and move until nothing changes, and return how many branches were merged away."""
    merged = 0
    for _ in range(_MOST_ROUNDS):
        size = len(graph)
        merged += (saved := merge_branches(state, graph))
        for step in state.steps_of(graph):
            state.biases.discard(step.node)
            try:
                changes = plan_backward(state, step)
            except Refusal as refusal:
                state.notes[step.node] = f"backward, {refusal}"
                continue
            if _is_bias(state, step, changes):
                state.biases.add(step.node)
                state.notes[step.node] = "into the MatMul before it"
            else:
                apply(state, changes, forward=False)
        for step in state.steps_of(reversed(graph)):
            if step.node not in state.biases:
                try:
                    apply(state, plan_forward(state, step), forward=True)
                except Refusal as refusal:
                    state.notes[step.node] += f"; forward, {refusal}"
        if len(graph) == size and not saved:
            break
    return merged


def _is_bias(state: State, step: Step, changes: list[Change]) -> bool:
    """An Add that only a MatMul could take is already that layer's bias, and as cheap."""
    return (
        step.statistics is None
        and not step.affine.scales
        and sum(isinstance(change, Remove) for change in changes) == 1
        and any(
            isinstance(change, Layer)
            and change.node.op_type == "MatMul"
            and not state.layer(change.node).offset.any()
            for change in changes
        )
    )


def _shorten(state: State, run: list[Step]) -> None:
    """Respell arithmetic that stays as one Add and, if need be, one Mul, if that is fewer nodes."""
    run = list(takewhile(lambda step: step.statistics is None, run))
    if len(run) < 2:
        return
    affine = reduce(Affine.then, (step.affine for step in run))
    if affine.scale.size > max(step.affine.scale.size for step in run):
        return
    changes: list[Change] = []
    with suppress(Refusal):
        changes, affine = plan_scale_forward(state, run[-1], affine)
    if len(run) > affine.scales + affine.shifts:
        with suppress(Refusal):
            whole = pending_step(run[-1].node, run[0].x, affine, label(run[0].node))
            apply(state, changes, forward=True)
            state.steps[whole.node] = whole
            supersede(run[-1].y, whole.y)
