"""Merging the branches of a sum that start from one tensor into a single layer.

Each branch is a linear map followed by a scale and shift; the map may be a layer, an average
pool or the identity. Their sum is one layer, whose kernel is the sum of theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.edits import insert, op, supersede
from normfold.converter.fold.affine import Affine, Reals, Refusal
from normfold.converter.fold.carry import shape_of
from normfold.converter.fold.kernels import POINT, Footprint, add_kernel, read_windows, union
from normfold.converter.fold.layers import LAYERS, Layer
from normfold.converter.fold.quantised import Quantised
from normfold.converter.fold.state import State, only_reader
from normfold.converter.fold.steps import pending_step
from normfold.runtime.graphs import label

_DEEPEST = 32
_MOST_TRIES = 16
"""Where not all branches of a tensor can merge, each tries this many groups of the others."""


@dataclass(frozen=True)
class Branch:
    """affine(node(source)), where no node means the identity."""

    source: ir.Value
    node: ir.Node | None
    affine: Affine


@dataclass(frozen=True)
class Addend:
    """One signed operand of a sum, as branches of one source. `inner` holds all its nodes."""

    value: ir.Value
    negative: bool
    branches: list[Branch]
    inner: list[ir.Node]


def merge_branches(state: State, graph: ir.Graph) -> int:
    """Merge what can be merged, and return how many branches fewer there are."""
    saved = 0
    seen: set[ir.Node] = set()
    for node in reversed(list(graph)):  # Outer sums first, so that each is taken whole.
        if node.graph is not None and node not in seen and _is_sum(state, node):
            saved += _merge_sum(state, node, seen)
    return saved


def _is_sum(state: State, node: ir.Node | None) -> bool:
    return op(node) in ("Add", "Sub", "Sum") and node not in state.steps


def _private(value: ir.Value) -> ir.Node | None:
    """The producer of a tensor, if it can go with the tensor's only reader."""
    return value.producer() if only_reader(value) else None


def _flatten(state: State, root: ir.Node) -> tuple[list[tuple[ir.Value, bool]], list[ir.Node]]:
    """The operands of nested sums, each with whether it is subtracted; and those sums."""
    operands, sums = [], []
    stack = [(root.outputs[0], False)]
    while stack:
        value, negative = stack.pop()
        node = _private(value) if sums else root
        if node is not None and _is_sum(state, node):
            sums.append(node)
            signs = (
                [negative, not negative] if node.op_type == "Sub" else [negative] * len(node.inputs)
            )
            stack += reversed([(v, sign) for v, sign in zip(node.inputs, signs, strict=True) if v])
        else:
            operands.append((value, negative))
    return operands, sums


def _addend(state: State, value: ir.Value, negative: bool, depth: int = 0) -> Addend:
    rank, node = len(shape_of(value)), _private(value)
    sign = Affine.of(-1.0 if negative else 1.0, 0.0, rank)
    itself = Addend(value, negative, [Branch(value, None, sign)], [])
    if node is None or depth > _DEEPEST:
        return itself
    if (step := state.steps.get(node)) is not None:
        below, after = _addend(state, step.x, False, depth + 1), step.affine.then(sign)
        first, *rest = below.branches  # The shift is added once, and the scale goes to all.
        branches = [replace(first, affine=first.affine.then(after))]
        branches += [replace(b, affine=b.affine.then(after.without_shift())) for b in rest]
        return Addend(value, negative, branches, [node, *below.inner])
    if _is_sum(state, node):
        operands, sums = _flatten(state, node)
        parts = [_addend(state, v, minus != negative, depth + 4) for v, minus in operands]
        branches = [branch for part in parts for branch in part.branches]
        if len({branch.source for branch in branches}) > 1:
            return itself
        return Addend(value, negative, branches, sums + [n for part in parts for n in part.inner])
    if (source := _source(state, node)) is None:
        return itself
    return Addend(value, negative, [Branch(source, node, sign)], [node])


def _source(state: State, node: ir.Node) -> ir.Value | None:
    """The input of a node that is a linear map with plain, constant weights."""
    if op(node) == "AveragePool":
        attributes = node.attributes
        unpadded = not any(attributes.get_ints("pads", ()))
        unpadded &= not attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
        uniform = unpadded or attributes.get_int("count_include_pad", 0)
        return node.inputs[0] if uniform and not attributes.get_int("ceil_mode", 0) else None
    if op(node) not in LAYERS:
        return None
    try:
        layer = state.layer(node)
    except Refusal:
        return None
    plain = not isinstance(layer.stored, Quantised) and layer.bias.ndim == 1
    return layer.x if plain and layer.in_axis == layer.out_axis else None


def _merge_sum(state: State, root: ir.Node, seen: set[ir.Node]) -> int:
    operands, sums = _flatten(state, root)
    seen.update(sums)
    y = root.outputs[0]
    if y.dtype is None or not y.dtype.is_floating_point():
        return 0
    try:
        addends = [_addend(state, value, negative) for value, negative in operands]
    except Refusal:
        return 0
    by_source: dict[ir.Value, list[Addend]] = {}
    for addend in addends:
        by_source.setdefault(addend.branches[0].source, []).append(addend)
    results, merged, saved = [], set(), 0
    for family in by_source.values():
        for group in _groups(state, family):
            branches = [branch for addend in group for branch in addend.branches]
            inner = [node for addend in group for node in addend.inner]
            try:
                results.append(_merge(state, root, branches, inner))
            except Refusal:
                continue
            merged.update(map(id, group))
            saved += len(branches) - 1
            state.notes.update(dict.fromkeys(inner, "merged with its parallel branches"))
    if results:
        total, *others = results
        rest = [(a.value, a.negative) for a in addends if id(a) not in merged]
        for index, (value, negative) in enumerate([(v, False) for v in others] + rest):
            name = f"{label(root)}.sum.{index}"
            shape = _broadcast_shape(total, value)
            total = insert(root, "Sub" if negative else "Add", [total, value], name, like=y)
            total.shape = shape
        total.shape = y.shape
        supersede(y, total)
    return saved


def _broadcast_shape(a: ir.Value, b: ir.Value) -> ir.Shape:
    rank = max(len(shape_of(a)), len(shape_of(b)))
    one, other = ([1] * (rank - len(shape_of(v))) + list(shape_of(v)) for v in (a, b))
    pairs = zip(one, other, strict=True)
    return ir.Shape([q if p == 1 else p if q == 1 or p == q else None for p, q in pairs])


def _groups(state: State, family: list[Addend]) -> list[list[Addend]]:
    """Sets of addends that can each become one layer, for no more arithmetic."""

    def cost(group: Sequence[Addend]) -> int | None:
        branches = [branch for addend in group for branch in addend.branches]
        if not any(branch.node for branch in branches):
            return 0
        try:
            return _footprints(state, branches)[0].cost
        except Refusal:
            return None

    if len(family) == 1 or cost(family) is not None:
        groups = [family]
    else:
        groups = []
        for addend in sorted(family, key=lambda addend: -(cost([addend]) or 0)):
            homes = (g for g in groups[:_MOST_TRIES] if cost([*g, addend]) is not None)
            if (home := next(homes, None)) is None:
                groups.append([addend])
            else:
                home.append(addend)
    return [group for group in groups if sum(len(addend.branches) for addend in group) > 1]


def _footprints(
    state: State, branches: Sequence[Branch]
) -> tuple[Footprint, list[Footprint], Layer]:
    """Those of the sum and of each branch, and the layer that the sum is modelled on."""
    layers = {b.node: state.layer(b.node) for b in branches if b.node and op(b.node) in LAYERS}
    if not layers:
        raise Refusal("no branch is a layer")
    lead = next(iter(layers.values()))
    kind, channels, shape = lead.node.op_type, len(lead.columns), shape_of(lead.x)
    parts = []
    for branch in branches:
        node = branch.node
        if node is None or node.op_type == "AveragePool":
            if kind == "ConvTranspose" or (node is not None and kind != "Conv"):
                raise Refusal("the branches are of different kinds")
            windows = (POINT,) * (len(shape) - 2 if kind == "Conv" else 0)
            if node is not None:
                windows = read_windows(node, node.attributes["kernel_shape"].as_ints(), shape[2:])
            parts.append(Footprint(channels, channels, channels, windows))
        else:
            parts.append(_footprint(layers[node], lead))
        branch.affine.along(lead.out_axis, parts[-1].outputs)
    return union(parts, [1] * len(shape) if kind == "ConvTranspose" else shape[2:]), parts, lead


def _footprint(layer: Layer, lead: Layer) -> Footprint:
    node, taps = layer.node, layer.taps
    kinds = {node.op_type, lead.node.op_type}
    if (len(kinds) > 1 and kinds != {"Gemm", "MatMul"}) or layer.out_axis != lead.out_axis:
        raise Refusal("the branches are of different kinds")
    windows = read_windows(node, taps, shape_of(layer.x)[2:]) if "Conv" in kinds else ()
    if "ConvTranspose" in kinds:
        if taps != lead.taps or dict(node.attributes) != dict(lead.node.attributes):
            raise Refusal("the branches differ in their windows")
        windows = tuple(replace(POINT, offsets=range(count)) for count in taps)
    return Footprint(layer.groups, len(layer.columns), len(layer.rows), windows)


def _merge(state: State, root: ir.Node, branches: list[Branch], inner: list[ir.Node]) -> ir.Value:
    """The sum of the branches, as a new node before `root`."""
    source = branches[0].source
    steps = [state.steps[node] for node in inner if node in state.steps]
    if not any(branch.node for branch in branches):
        scale = sum(np.asarray(branch.affine.scale) for branch in branches)
        shift = sum(np.asarray(branch.affine.shift) for branch in branches)
        affine = Affine.of(scale, shift, branches[0].affine.rank)
        step = pending_step(root, source, affine, f"{label(root)}.merged")
        convolution = (
            any(s.statistics or s.as_convolution for s in steps)
            and affine.rank > 2
            and affine.axes in ([], [1])
            and isinstance(shape_of(source)[1], int)
            and source.dtype != ir.DataType.DOUBLE  # ONNX Runtime has no such convolution.
        )
        state.steps[step.node] = replace(step, as_convolution=convolution)
        return step.y

    whole, parts, lead = _footprints(state, branches)
    taps = [len(window.offsets) for window in whole.windows]
    total = np.zeros(
        (whole.groups, whole.outputs // whole.groups, whole.inputs // whole.groups, *taps)
    )
    bias = np.zeros(whole.outputs)
    for branch, part in zip(branches, parts, strict=True):
        kernel, offset = _kernel(state, branch, part, lead.out_axis)
        add_kernel(total, whole, kernel, part)
        bias += offset
    stored = total.swapaxes(1, 2) if lead.transposed else total
    layer = replace(
        lead,
        stored=np.ascontiguousarray(stored).reshape(-1, *stored.shape[2:]),
        groups=whole.groups,
        rows=np.ones(whole.outputs),
        columns=np.ones(whole.inputs),
        bias=bias,
    )
    layer.require_fit(shrinks=False)
    for branch in branches:
        if branch.node and op(branch.node) in LAYERS and any(step.shrinks for step in steps):
            state.layer(branch.node).followed_by(branch.affine).require_fit(shrinks=True)
    old = lead.node
    attributes = whole.attributes() if old.op_type == "Conv" else old.attributes
    y = insert(
        root, old.op_type, old.inputs[:2], f"{label(old)}.merged", attributes, old.outputs[0]
    )
    node = y.producer()
    assert node is not None
    node.name = old.name
    state.layers[node] = replace(layer, node=node)
    return y


def _kernel(state: State, branch: Branch, part: Footprint, axis: int) -> tuple[Reals, Reals]:
    """A branch's weights, as (group, output, input, *taps), and its bias."""
    if branch.node is not None and op(branch.node) in LAYERS:
        layer = state.layer(branch.node).followed_by(branch.affine)
        return layer.kernel(), layer.bias
    scale, shift = branch.affine.along(axis, part.outputs)
    mean = np.full([len(window.offsets) for window in part.windows], 1 / part.cost)
    return np.multiply.outer(scale.reshape(-1, 1, 1), mean), shift
