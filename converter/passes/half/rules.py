"""Values that are never float16, whatever a sample shows."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import GUARDS
from normfold.converter.passes.half.chains import (
    PLAIN,
    computed_floats,
    scalar,
    squared,
    summed_axes,
    summed_count,
    upstream,
)
from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.channel_maps import BOUNDED
from normfold.converter.passes.half.constants import float_constants
from normfold.converter.passes.half.operands import is_float, touches_floats
from normfold.converter.passes.half.report import Fault, Faults
from normfold.converter.passes.half.whole_numbers import whole_number_faults
from normfold.runtime.graph.float16 import SMALLEST, Peaks, holds_squares
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.ops import LINEAR, MOVES_DATA, SAMPLE_NORMS, VIEWS
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import extent, maker, op, origin, sizes

_SAFE_GUARD = 16 * SMALLEST  # Numbers that underflow beside this change the sum by 3% at most.
_VANISHING = ("Exp", "Sigmoid", "Softmax", "Softplus")  # Their results come close to zero.
_LARGE_PHASE = 64.0  # Float16 steps by a sixteenth of a radian from here on.
_WIDE_GRID = 256  # Float16 places a point in a picture this wide to a sixteenth of a pixel.
_MOST_AMPLIFICATION = 8.0  # Of rounding errors, by two matrices that nearly undo each other.
_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"}
_MEANS = {"AveragePool", "GlobalAveragePool", "ReduceMean"}


def rule_faults(traced: ChannelGraph) -> Faults:
    graph = traced.graph
    return (
        _grid_faults(graph)
        | _opposed_matrices(graph)
        | _differences_of_sums(graph)
        | _floor_faults(traced)
        | whole_number_faults(graph)
        | _growing_sums(graph)
        | phase_faults(graph, {})
    )


def phase_faults(graph: ir.Graph, peaks: Peaks) -> Faults:
    """A sine needs its phase to a fraction of a turn, however many turns it has made.

    Any phase that is accumulated, or comes from an input or a position, can make many.
    """
    faults: Faults = {}
    for node in graph.all_nodes():
        if op(node) not in ("Cos", "Sin", "Tan") or not (phases := computed_floats(node)):
            continue
        chain = upstream(phases, {*PLAIN, "CumSum", "Resize"})
        for product in {maker(x) for n in (node, *chain) for x in computed_floats(n)}:
            if product is not None and op(product) in ("Einsum", "Gemm", "MatMul"):
                before = upstream(computed_floats(product), PLAIN)
                chain += [product, *before] if _is_unbounded([product, *before]) else []
        large = phases[0] in peaks and peaks[phases[0]].max() > _LARGE_PHASE
        if large or _is_unbounded([node, *chain]):
            reason = f"the phase of '{source_name(node)}' can make many turns"
            faults |= dict.fromkeys([node, *chain], Fault(reason, "work the wave out in the app"))
    return faults


def _is_unbounded(chain: list[ir.Node]) -> bool:
    return any(
        op(node) in ("Cast", "CumSum")
        or any(x.is_graph_input() or op(maker(x)) == "Range" for x in computed_floats(node))
        for node in chain
    )


def _grid_faults(graph: ir.Graph) -> Faults:
    """The coordinates at which a large picture is sampled."""
    faults: Faults = {}
    for node in graph.all_nodes():
        if op(node) == "GridSample" and (grid := node.inputs[1]) is not None:
            sides = (sizes(node.inputs[0]) or (None,) * 3)[2:]
            if any(side is None or side > _WIDE_GRID for side in sides):
                reason = f"'{source_name(grid)}' holds coordinates in a large picture"
                fault = Fault(reason, f"sample a picture of at most {_WIDE_GRID} pixels a side")
                faults |= dict.fromkeys([node, *upstream([grid], {*PLAIN, "AffineGrid"})], fault)
    return faults


def _opposed_matrices(graph: ir.Graph) -> Faults:
    """Two stored matrices in a row whose product is far smaller than its terms, such as a basis
    and its inverse. Each result is then a difference of near-equal sums."""
    faults: Faults = {}
    for node in graph.all_nodes():
        if op(node) not in ("Gemm", "MatMul") or (second := read_linear(node)) is None:
            continue
        before = maker(origin(second.x, MOVES_DATA))
        first = read_linear(before) if before and op(before) in ("Gemm", "MatMul") else None
        if first is None or first.outputs != second.inputs:
            continue
        a, b = (layer.grouped(layer.weights())[0] for layer in (first, second))
        terms = np.linalg.norm(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=0))
        noise = np.random.default_rng(0).standard_normal((first.inputs, 16), np.float32)
        if terms > _MOST_AMPLIFICATION * np.linalg.norm(b @ (a @ noise)) / 4:
            reason = f"the weights of '{source_name(node)}' nearly undo those before them"
            fault = Fault(reason, "multiply the two matrices into one in the source")
            faults |= dict.fromkeys([node, first.node, *upstream([second.x], MOVES_DATA)], fault)
    return faults


def _differences_of_sums(graph: ir.Graph) -> Faults:
    """As in mean(x²) − mean(x)², |a|² − 2 a·b + |b|², and a window cut from a running sum."""
    faults: Faults = {}
    for node in graph.all_nodes():
        if op(node) not in ("Add", "Sub") or len(floats := computed_floats(node)) != 2:
            continue
        sides = [_back_to_sums(x) for x in floats]
        if not all(sides):
            continue
        chain = [node, *sides[0], *sides[1]]
        layers = [n for n in chain if op(n) in LINEAR]
        squares = [
            n
            for n in chain
            if op(n) == "ReduceSumSquare"
            or (op(n) in (*_SUMS, *_MEANS, "Conv") and squared(maker(n.inputs[0])))
        ]
        distance = squares and any(op(layer) != "Conv" for layer in layers)
        if not (distance or (op(node) == "Sub" and (squares or not layers))):
            continue
        for total in [n for n in chain if op(n) in (*_SUMS, *_MEANS) or n in squares]:
            product = maker(total.inputs[0])
            chain += [product] if product and op(product) in ("Mul", "Pow") else []
        chain += [user for user in node.outputs[0].consumers() if op(user) in ("Add", "Sub")]
        reason = f"'{source_name(node)}' is a difference of sums that may be nearly equal"
        faults |= dict.fromkeys(chain, Fault(reason, "subtract before summing, in the source"))
    return faults


def _back_to_sums(value: ir.Value, depth: int = 8) -> list[ir.Node]:
    """The nodes from some sums to a value that is only moved, scaled or added up from them."""
    node = value.producer()
    if node is None or not depth:
        return []
    if op(node) in (*_SUMS, *_MEANS, *LINEAR):
        return [node]
    if op(node) not in (*MOVES_DATA, "Add", "Div", "Mul", "Neg", "Pow"):
        return []
    branches = [_back_to_sums(x, depth - 1) for x in dict.fromkeys(computed_floats(node))]
    return [node, *(n for branch in branches for n in branch)] if branches and all(branches) else []


def _growing_sums(graph: ir.Graph) -> Faults:
    """A sum over an axis of open length stays float32 until something takes its size out again."""
    shapes = [sizes(value) or () for value in graph.inputs]
    open_rows = any(shape[:1] == (None,) for shape in shapes)
    open_sides = any(None in shape[1:] for shape in shapes)
    grown: dict[ir.Value, Fault] = {}
    faults: Faults = {}
    for node in graph.all_nodes():
        if not touches_floats(node):
            continue
        floats = computed_floats(node)
        if any(open_sides or (axis == 0 and open_rows) for axis in _open_axes(node)):
            reason = f"the sum '{source_name(node)}' grows with the input's size"
            faults[node] = Fault(reason, "fix the size with --shape, or take a mean in the source")
        elif inherited := [grown[x] for x in floats if x in grown]:
            faults[node] = inherited[0]
            if _takes_size_out(node):
                continue
        else:
            continue
        grown |= {value: faults[node] for value in node.outputs if is_float(value)}
    return faults


def has_growing_sums(graph: ir.Graph) -> bool:
    return any(op(node) in _SUMS and summed_count(node) is None for node in graph)


def _open_axes(node: ir.Node) -> list[int]:
    """The axes of open length that a node sums along. Attention's weights add up to 1."""
    floats = computed_floats(node)
    if op(node) in _SUMS and floats and not _is_weighted_mean(floats[0]):
        return [axis for axis in summed_axes(node) or () if extent(floats[0], axis) is None]
    if op(node) == "MatMul" and len(floats) == 2 and not any(map(_is_weighted_mean, floats)):
        a, b = floats
        known = sizes(a) is None or extent(a, -1) is not None or extent(b, -2) is not None
        return [] if known or _reads_heads(node) else [-1]
    return []


def _is_weighted_mean(value: ir.Value) -> bool:
    """Whether a tensor holds a softmax's weights, or numbers times them."""
    chain = upstream([value], {*MOVES_DATA, "Mul", "Where"})
    sources = [value, *(x for node in chain for x in computed_floats(node))]
    return any(op(maker(x)) == "Softmax" for x in sources)


def _reads_heads(node: ir.Node) -> bool:
    """Attention's scores sum over a head, whose size inference often loses in a Reshape."""
    reached = list(node.outputs)
    for value in reached:
        for user in value.consumers():
            if op(user) == "Softmax":
                return True
            if op(user) in (*VIEWS, "Add", "Div", "Mul", "Where") and len(reached) < 8:
                reached += user.outputs
    return False


def _takes_size_out(node: ir.Node) -> bool:
    if op(node) in ("Div", "Mul"):
        other = node.inputs[1] if op(node) == "Div" else None
        divided = [x for x in computed_floats(node) if op(maker(x)) in ("Div", "Pow", "Reciprocal")]
        return other in computed_floats(node) or (len(computed_floats(node)) == 2 and bool(divided))
    return op(node) in (*BOUNDED, *SAMPLE_NORMS, "Log", "LogSoftmax", "LpNormalization")


def _floor_faults(traced: ChannelGraph) -> Faults:
    """A logarithm reads numbers far below the peak, as in log(softmax(x)) or a silent spectrum, and
    so does a root under a floor that float16 cannot hold.

    Unless a larger floor hides them, they stay float32 from where they are made.
    """
    faults: Faults = {}
    for sink in traced.graph:
        power = scalar(sink.inputs[1]) if op(sink) == "Pow" else None
        if op(sink) not in ("Log", "Sqrt") and (power is None or power >= 1):
            continue
        chain, floored, vanishing = [sink], False, False
        for node in chain:
            if op(node) in (*_VANISHING, "ReduceL2", "ReduceSumSquare") or squared(node):
                vanishing = True
                continue
            if (guard := _guard(node)) >= _SAFE_GUARD:
                floored = vanishing = False
                break
            floored |= guard > 0
            sources = (x.producer() for x in node.inputs if x in traced.channels)
            chain += [
                s for s in sources if s and s not in chain and _keeps_small_numbers(traced, s)
            ]
        if floored or (vanishing and op(sink) == "Log"):
            what = "logarithm" if op(sink) == "Log" else "root"
            reason = f"'{source_name(sink)}' takes the {what} of numbers that vanish"
            faults |= dict.fromkeys(chain, Fault(reason, "give it a floor of at least 1e-6"))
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
