"""Whole numbers that may pass 2048, beyond which float16 skips some: indices, ids and counts."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.chains import PLAIN, computed_floats, summed_count, upstream
from normfold.converter.passes.half.input_uses import input_uses
from normfold.converter.passes.half.operands import casts_to_integer, is_float, touches_floats
from normfold.converter.passes.half.report import Fault, Faults
from normfold.runtime.base.types import Array
from normfold.runtime.graph.ops import COMPARISONS, MOVES_DATA, SELECTIONS
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant, extent, op, operands, sizes

LAST_WHOLE = 2048
_SINGLE_WHOLE = 2**24  # A constant beyond float32's own whole numbers is a mask or a bound.
_REMEDY = "do that arithmetic on integers, or in the app"

Bounds = dict[ir.Value, float]
"""The largest magnitude of each integer tensor, and of each float one that is made of integers."""


def whole_number_faults(graph: ir.Graph) -> Faults:
    return _made_of_integers(graph) | _becoming_integers(graph)


def _made_of_integers(graph: ir.Graph) -> Faults:
    """Large integers stay exact through all arithmetic among themselves, and into the next op."""
    bounds = {value: _input_bound(value) for value in graph.inputs if not is_float(value)}
    exact: dict[ir.Value, Fault] = {}
    faults: Faults = {}
    for node in graph.all_nodes():
        floats = computed_floats(node)
        for value in node.outputs:
            if (bound := _bound(node, value, bounds)) is not None:
                bounds[value] = bound
        y = node.outputs[0]
        inherited = [
            exact[x] for x in floats if x in exact and (y in bounds or bounds[x] > LAST_WHOLE)
        ]
        if inherited and touches_floats(node):
            faults[node] = inherited[0]
        elif is_float(y) and bounds.get(y, 0) > LAST_WHOLE:
            faults[node] = Fault(
                f"'{source_name(y)}' holds whole numbers that may pass 2048", _REMEDY
            )
        elif op(node) == "Equal" and floats and any(_is_large(constant(x)) for x in node.inputs):
            fault = Fault(f"'{source_name(node)}' tells whole numbers above 2048 apart", _REMEDY)
            faults |= dict.fromkeys([node, *upstream(floats, PLAIN)], fault)
        if node in faults:
            exact |= {value: faults[node] for value in node.outputs if value in bounds}
    return faults


def _becoming_integers(graph: ir.Graph) -> Faults:
    """Floats on their way into a wide integer, or from an input into a rounding or a remainder."""
    faults: Faults = {}
    for node in graph.all_nodes():
        kind = node.outputs[0].dtype
        indexes = casts_to_integer(node) and kind is not None and kind.itemsize > 1
        if not (floats := computed_floats(node)):
            continue
        if indexes or op(node) in ("Ceil", "Floor", "Mod", "Round"):
            chain = [node, *upstream(floats, PLAIN)]
            if indexes or _starts_at_inputs(chain):
                fault = Fault(
                    f"'{source_name(node)}' makes whole numbers that may pass 2048", _REMEDY
                )
                faults |= dict.fromkeys(chain, fault)
    for node in faults.copy():  # What is worked out from a rounded input is whole too.
        if op(node) in ("Ceil", "Floor", "Mod", "Round"):
            _follow_exactly(node, faults)
    return faults


def _starts_at_inputs(chain: list[ir.Node]) -> bool:
    return all(x.producer() in (None, *chain) for node in chain for x in computed_floats(node))


def _follow_exactly(start: ir.Node, faults: Faults) -> None:
    reached = [start]
    for node in reached:
        for user in (user for value in node.outputs for user in value.consumers()):
            sources = [x.producer() for x in computed_floats(user)]
            if (
                op(user) in PLAIN
                and user not in reached
                and all(s is None or s in faults for s in sources)
            ):
                faults.setdefault(user, faults[start])
                reached.append(user)


def _is_large(array: Array | None) -> bool:
    """Whether a constant holds whole numbers that float16 would change."""
    if array is None or array.dtype.kind != "f" or not array.size:
        return False
    if not LAST_WHOLE < max(array.max(), -array.min()) <= _SINGLE_WHOLE or (array % 1).any():
        return False
    with np.errstate(over="ignore"):
        return bool((array.astype(np.float16) != array).any())


def _input_bound(value: ir.Value) -> float:
    uses = input_uses(value)
    return 1.0 if uses.mask else min(_type_bound(value), uses.rows or math.inf)


def _type_bound(value: ir.Value) -> float:
    if value.dtype == ir.DataType.BOOL:
        return 1.0
    small = value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth <= 16
    return 2.0**value.dtype.bitwidth if value.dtype and small else math.inf


def _bound(node: ir.Node, value: ir.Value, bounds: Bounds) -> float | None:
    """None for a float tensor that is not made of integers and constants alone."""
    kind = op(node)
    if not is_float(value):
        if kind in ("ArgMax", "ArgMin", "TopK"):
            axis = node.attributes.get_int("axis", -1 if kind == "TopK" else 0)
            return extent(node.inputs[0], axis) or math.inf
        if kind in ("NonZero", "Shape"):
            return max((size or math.inf for size in sizes(node.inputs[0]) or [None]), default=0)
        found = None if kind in COMPARISONS else _from_operands(node, bounds)
        return min(_type_bound(value), math.inf if found is None else found)
    if kind == "Gather" and _is_large(table := constant(node.inputs[0])) and table is not None:
        return float(np.abs(table).max())
    return _from_operands(node, bounds)


def _from_operands(node: ir.Node, bounds: Bounds) -> float | None:
    kind, given = op(node), operands(node)
    if kind not in (*PLAIN, "CumSum", "Range", "ReduceMax", "ReduceMin", "ReduceSum"):
        return None
    if kind in (*SELECTIONS, "CumSum", "Pad", "Trilu") or str(kind).startswith("Reduce"):
        given = given[:1]
    elif kind == "Where":
        given = given[1:]
    arrays = {x: array for x in given if (array := constant(x)) is not None}
    computed = [x for x in given if x not in arrays]
    if not computed or not all(x in bounds for x in computed):
        return None
    largest = max(bounds[x] for x in computed)
    own = [float(np.abs(arrays[x]).max(initial=0)) if x in arrays else bounds[x] for x in given]
    if kind in ("CumSum", "ReduceSum"):
        return largest * (summed_count(node) or math.inf)
    if largest <= 1 and arrays and (kind not in MOVES_DATA) and max(own) > LAST_WHOLE:
        return None  # Flags that choose a constant, as in a mask, count nothing.
    if kind == "Sub" and max(own) <= 1:  # As in 1 − flags.
        return 1.0
    if kind in ("Add", "Sub", "Sum"):
        return sum(own)
    if kind == "Mul":
        return math.prod(own) if all(own) else 0.0
    if kind == "Div" and given[1] in arrays:
        return own[0] / (float(np.abs(arrays[given[1]], dtype=float).min(initial=math.inf)) or 1.0)
    if kind in ("Div", "Clip", "Min"):
        return largest
    return own[1] if kind == "Mod" else max(own)
