"""`cond` as If and `while_loop` as Loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.formats.coreml.builder import Decoder, dtype, sizes
from normfold.runtime.formats.coreml.mil.values import tensor_type
from normfold.runtime.graph.builder import Tensor

ReadBlock = Callable[[Any, Sequence[Tensor]], list[Tensor]]
"""Reads a block into the builder's current graph, from its inputs to its outputs."""


def cond(b: Decoder, op: Any, read: ReadBlock, pred: list[Tensor]) -> list[ir.Value]:
    (condition,), arms = pred, {}
    for name, block in zip(("then_branch", "else_branch"), op.blocks, strict=True):
        with _subgraph(b, name, []) as arms[name]:
            _return(b, read(block, []), op.outputs)
    results = b.ops("If", len(op.outputs), condition, **arms)
    return _declared(results, op)


def while_loop(b: Decoder, op: Any, read: ReadBlock, loop_vars: list[Tensor]) -> list[ir.Value]:
    """ONNX has no block for the condition, so it is read before the loop and after each step."""
    test, step = op.blocks

    def goes_on(held: Sequence[Tensor]) -> Tensor:
        (answer,) = read(test, held)
        return b.reshape(answer, [])

    counters = [
        ir.val(b.unique(f"{b.scope}/step"), ir.DataType.INT64, []),
        ir.val(b.unique(f"{b.scope}/go"), ir.DataType.BOOL, []),
    ]
    carried = []
    for given in step.inputs:
        kind, shape = tensor_type(given.type)
        carried.append(ir.val(b.unique(given.name), ir.DataType.from_numpy(kind), list(shape)))
    starts = [_like(b, x, value) for x, value in zip(loop_vars, carried, strict=True)]
    first = goes_on(starts)
    with _subgraph(b, "body", [*counters, *carried]) as body:
        results = [_like(b, x, v) for x, v in zip(read(step, carried), carried, strict=True)]
        _return(b, [goes_on(results), *results], [None, *op.outputs])
    return _declared(b.ops("Loop", len(op.outputs), None, first, *starts, body=body), op)


@contextmanager
def _subgraph(b: Decoder, name: str, inputs: Sequence[ir.Value]) -> Iterator[ir.Graph]:
    outer, b.graph = b.graph, ir.Graph(inputs, [], nodes=[], name=name)
    try:
        yield b.graph
    finally:
        b.graph = outer


def _like(b: Decoder, x: Tensor, carried: ir.Value) -> Tensor:
    """MIL does not always tell a scalar from a vector of one number."""
    if dtype(x) != dtype(carried):
        raise ValueError(f"it carries {dtype(x)} as {dtype(carried)}")
    if {sizes(x), sizes(carried)} == {(), (1,)}:
        return b.reshape(x, [1] * len(sizes(carried)))
    return x


def _return(b: Decoder, results: Sequence[Tensor], declared: Sequence[Any]) -> None:
    """A subgraph returns only what it makes, and each value once."""
    if len(results) != len(declared):
        raise ValueError(f"a block returns {len(results)} values, not {len(declared)}")
    for x in results:
        if isinstance(x, np.ndarray) or x.producer() is None or x.graph is not b.graph:
            x = b.op("Identity", x)
        b.graph.outputs.append(b.op("Identity", x) if x.is_graph_output() else x)


def _declared(results: list[ir.Value], op: Any) -> list[ir.Value]:
    """The results, with the file's types and shapes where inference found none."""
    for value, output in zip(results, op.outputs, strict=True):
        kind, shape = tensor_type(output.type)
        value.type = value.type or ir.TensorType(ir.DataType.from_numpy(kind))
        value.shape = ir.Shape(shape) if value.shape is None else value.shape
    return results


CONTROL_FLOW: dict[str, Callable[..., list[ir.Value]]] = {"cond": cond, "while_loop": while_loop}
