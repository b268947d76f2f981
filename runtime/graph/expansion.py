"""Refusing a small graph that asks for a tensor beyond the limits, before anything allocates it."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.limits import MAX_RANK, check_shape
from normfold.runtime.graph.ops import RESHAPES
from normfold.runtime.graph.values import constant, label, op, operands, sizes

Numbers = Sequence[Any]

EXPANDING: dict[str | None, Callable[..., Numbers]] = {
    # op: its result's sizes, last first, from its first input's and the numbers in its inputs
    "ConstantOfShape": lambda given, wanted: wanted[::-1],
    "Expand": lambda given, _, wanted: [*map(max, zip_longest(given, wanted[::-1], fillvalue=1))],
    "Range": lambda given, start, end, step: [math.ceil((end[0] - start[0]) / step[0])],
    "Tile": lambda given, _, times: [*map(math.prod, zip_longest(given, times[::-1], fillvalue=1))],
}

_SIZE_ARITHMETIC: dict[str | None, Callable[..., Any]] = {
    **dict.fromkeys((*RESHAPES, "Cast", "Identity"), lambda x, *_: x),
    "Add": np.add,
    "Concat": lambda *parts: np.concatenate(parts),
    "Mul": np.multiply,
    "Sub": np.subtract,
}


def check_result_size(node: ir.Node, shape: Sequence[object]) -> None:
    check_shape(f"The result of {node.op_type} node '{label(node)}'", shape)


def check_expansions(graph: ir.Graph) -> None:
    """Check each op of `EXPANDING` whose sizes follow from constants. An unknown size counts as 1.

    This runs on every file that is read, so it follows only the plainest arithmetic. Canonical
    form, which knows all shapes, checks again.
    """
    if not any(op(node) in EXPANDING for node in graph.all_nodes()):
        return
    numbers: dict[ir.Value, Numbers] = {}
    shapes: dict[ir.Value, Numbers] = {}

    def listed(value: ir.Value) -> Numbers | None:
        tensor = ir.convenience.get_const_tensor(value)
        array = constant(value) if tensor is not None and tensor.size <= MAX_RANK else None
        return numbers.get(value) if array is None else array.ravel().tolist()

    for node in graph.all_nodes():
        kind, inputs = op(node), operands(node)
        try:
            if kind in EXPANDING:
                x = inputs[0]
                stated = None if x.producer() else sizes(x)  # Those of inner tensors may be stale.
                given = shapes.get(x) or [size or 1 for size in stated or ()][::-1]
                found = EXPANDING[kind](given, *map(listed, inputs))
                shapes[node.outputs[0]] = found = [max(int(size), 1) for size in found]
                check_result_size(node, found)
            elif kind in _SIZE_ARITHMETIC and None not in (lists := [*map(listed, inputs)]):
                with np.errstate(all="ignore"):
                    result = _SIZE_ARITHMETIC[kind](*(np.array(x, np.float64) for x in lists))
                if len(result) <= MAX_RANK:
                    numbers[node.outputs[0]] = result.tolist()
        except (ArithmeticError, LookupError, TypeError, ValueError):
            continue  # A size is only known at run time, or the node is malformed.
