"""Merging the branches of a sum that start from one tensor into a single layer.

Each branch is a linear map followed by a scale and shift; the map may be a layer, an average
pool or the identity, and the first two may follow a 1×1 convolution. Their sum is one layer, whose
kernel is the sum of theirs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Reals, Refusal
from normfold.converter.passes.fold.commute import shape_of
from normfold.converter.passes.fold.footprints import (
    POINT,
    Footprint,
    add_kernel,
    read_taps,
    regrouped,
    union,
)
from normfold.converter.passes.fold.layers import FoldedLayer
from normfold.converter.passes.fold.scalers import insert_scaler
from normfold.converter.passes.fold.state import FoldState
from normfold.converter.passes.fold.terms import Branch, Term, flatten, is_sum, read_term
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.values import label, op

_MOST_TRIES = 16
"""Where not all branches of a tensor can merge, each tries this many groups of the others."""


def merge_branches(state: FoldState, graph: ir.Graph) -> int:
    """Merge what can be merged, and return how many branches fewer there are."""
    saved = 0
    seen: set[ir.Node] = set()
    for node in reversed(list(graph)):  # Outer sums first, so that each is taken whole.
        if node.graph is not None and node not in seen and is_sum(state, node):
            saved += _merge_sum(state, node, seen)
    return saved


def _merge_sum(state: FoldState, root: ir.Node, seen: set[ir.Node]) -> int:
    operands, sums = flatten(state, root)
    seen.update(sums)
    y = root.outputs[0]
    if y.dtype is None or not y.dtype.is_floating_point():
        return 0
    try:
        terms = [read_term(state, value, negative) for value, negative in operands]
    except Refusal:
        return 0
    by_source: dict[ir.Value, list[Term]] = {}
    for term in terms:
        by_source.setdefault(term.branches[0].source, []).append(term)
    results, saved = [], 0
    merged: set[int] = set()
    for family in by_source.values():
        for group in _mergeable_groups(state, family):
            branches = [branch for term in group for branch in term.branches]
            inner = [node for term in group for node in term.inner]
            try:
                results.append(_merge(state, root, branches, inner))
            except Refusal:
                continue
            merged.update(map(id, group))
            saved += len(branches) - 1
            state.notes.update(dict.fromkeys(inner, "merged with its parallel branches"))
    if results:
        total, *others = results
        rest = [(a.value, a.negative) for a in terms if id(a) not in merged]
        build = builder_before(root)
        build.inferring = True
        for value, negative in [(v, False) for v in others] + rest:
            total = build.op("Sub" if negative else "Add", total, value)
        total.shape = y.shape
        supersede(y, total)
    return saved


def _mergeable_groups(state: FoldState, family: list[Term]) -> list[list[Term]]:
    """Sets of terms that can each become one layer, for no more arithmetic."""

    def cost(group: Sequence[Term]) -> int | None:
        branches = [branch for term in group for branch in term.branches]
        if not any(branch.node for branch in branches):
            return 0
        try:
            return _merged_footprint(state, branches)[0].cost
        except Refusal:
            return None

    if len(family) == 1 or cost(family) is not None:
        groups = [family]
    else:
        groups = []
        for term in sorted(family, key=lambda term: -(cost([term]) or 0)):
            homes = (g for g in groups[:_MOST_TRIES] if cost([*g, term]) is not None)
            if (home := next(homes, None)) is None:
                groups.append([term])
            else:
                home.append(term)
    return [group for group in groups if sum(len(term.branches) for term in group) > 1]


def _merged_footprint(
    state: FoldState, branches: Sequence[Branch]
) -> tuple[Footprint, FoldedLayer]:
    """The footprint of the sum, and the layer that it is modelled on."""
    lead = next((state.layer(b.node) for b in branches if b.node and op(b.node) in LINEAR), None)
    if lead is None:
        raise Refusal("no branch is a layer")
    stages = [_stages(state, branch, lead) for branch in branches]
    sizes = shape_of(branches[0].source)[2:]
    whole = union(
        [_composed(parts) for parts in stages],
        [1] * len(sizes) if lead.node.op_type == "ConvTranspose" else sizes,
    )
    if whole.cost > sum(part.cost for parts in stages for part in parts):
        raise Refusal("one layer would take more arithmetic")
    return whole, lead


def _stages(state: FoldState, branch: Branch, lead: FoldedLayer) -> list[Footprint]:
    """The footprint of each of a branch's one or two maps."""
    node, kind = branch.node, lead.node.op_type
    before = [] if branch.first is None else _stages(state, branch.first, lead)
    if node is not None and op(node) in LINEAR:
        own = _footprint(state.layer(node), lead)
    elif kind == "ConvTranspose" or (node is not None and kind != "Conv"):
        raise Refusal("the branches are of different kinds")
    else:
        shape = shape_of(branch.source if node is None else node.inputs[0])
        windows = (POINT,) * (len(shape) - 2 if kind == "Conv" else 0)
        if node is not None:
            windows = read_taps(node, shape[2:])
        channels = lead.outputs
        own = Footprint(channels, channels, channels, windows)
    branch.affine.along(lead.out_axis, own.outputs)
    if branch.first and own.pads and _weights(state, branch.first, lead)[1].any():
        raise Refusal("the padding of the second layer would not get the bias of the first")
    return [*before, own]


def _composed(stages: Sequence[Footprint]) -> Footprint:
    return stages[0] if len(stages) == 1 else stages[1].after(stages[0])


def _footprint(layer: FoldedLayer, lead: FoldedLayer) -> Footprint:
    node, taps = layer.node, layer.taps
    kinds = {node.op_type, lead.node.op_type}
    if (len(kinds) > 1 and kinds != {"Gemm", "MatMul"}) or layer.out_axis != lead.out_axis:
        raise Refusal("the branches are of different kinds")
    windows = read_taps(node, shape_of(layer.x)[2:], taps) if "Conv" in kinds else ()
    if "ConvTranspose" in kinds:
        if taps != lead.taps or dict(node.attributes) != dict(lead.node.attributes):
            raise Refusal("the branches differ in their windows")
        windows = tuple(replace(POINT, offsets=range(count)) for count in taps)
    return Footprint(layer.groups, layer.inputs, layer.outputs, windows)


def _merge(
    state: FoldState, root: ir.Node, branches: list[Branch], inner: list[ir.Node]
) -> ir.Value:
    """The sum of the branches, as a new node before `root`."""
    source = branches[0].source
    scalers = [state.scalers[node] for node in inner if node in state.scalers]
    if not any(branch.node for branch in branches):
        scale = sum(np.asarray(branch.affine.scale) for branch in branches)
        shift = sum(np.asarray(branch.affine.shift) for branch in branches)
        affine = Affine.of(scale, shift, branches[0].affine.rank)
        scaler = insert_scaler(root, source, affine, f"{label(root)}.merged")
        convolution = (
            any(s.statistics or s.as_convolution for s in scalers)
            and affine.rank > 2
            and affine.axes in ([], [1])
            and isinstance(shape_of(source)[1], int)
            and source.dtype != ir.DataType.DOUBLE  # ONNX Runtime has no such convolution.
        )
        state.scalers[scaler.node] = replace(scaler, as_convolution=convolution)
        return scaler.y

    whole, lead = _merged_footprint(state, branches)
    total, bias = whole.zeros(), np.zeros(whole.outputs)
    for branch in branches:
        kernel, offset = _weights(state, branch, lead)
        add_kernel(total, whole, kernel, _composed(_stages(state, branch, lead)))
        bias += offset
    stored = total.swapaxes(1, 2) if lead.transposed else total
    stored = np.ascontiguousarray(stored).reshape(-1, *stored.shape[2:])
    layer = replace(
        lead,
        merged=stored,
        shape=stored.shape,
        groups=whole.groups,
        rows=np.ones(whole.outputs),
        columns=np.ones(whole.inputs),
        offset=bias,
    )
    layer.require_fit(large_inputs=False)
    for branch in branches if any(scaler.large_inputs for scaler in scalers) else ():
        if branch.node and op(branch.node) in LINEAR:
            state.layer(branch.node).followed_by(branch.affine).require_fit(large_inputs=True)
    old = lead.node
    attributes = whole.attributes() if old.op_type == "Conv" else dict(old.attributes)
    inputs = list(old.inputs[:2])
    inputs[lead.slot] = source
    name, like = f"{label(old)}.merged", old.outputs[0]
    y = builder_before(root).op(old.op_type, *inputs, name=name, like=like, **attributes)
    node = y.producer()
    assert node is not None
    node.name = old.name
    state.layers[node] = replace(layer, node=node)
    return y


def _weights(state: FoldState, branch: Branch, lead: FoldedLayer) -> tuple[Reals, Reals]:
    """A branch's kernel, as (group, output, input, *taps), and its bias."""
    *before, own = _stages(state, branch, lead)
    if branch.node is not None and op(branch.node) in LINEAR:
        layer = state.layer(branch.node).followed_by(branch.affine)
        kernel, bias = layer.kernel(), layer.offset
    else:
        scale, bias = branch.affine.along(lead.out_axis, own.outputs)
        mean = np.ones(own.taps) / math.prod(own.taps)
        kernel = np.multiply.outer(scale.reshape(-1, 1, 1), mean)
    if branch.first is None:
        return kernel, bias
    groups = own.after(before[0]).groups
    point, offset = _weights(state, branch.first, lead)
    point, kernel = regrouped(point, before[0], groups), regrouped(kernel, own, groups)
    summed = kernel.reshape(*kernel.shape[:3], -1).sum(axis=3)
    bias = bias + (summed @ offset.reshape(groups, -1, 1)).ravel()
    matrix = point.reshape(point.shape[:3])
    return np.einsum("gom...,gmi->goi...", kernel, matrix, optimize=True), bias
