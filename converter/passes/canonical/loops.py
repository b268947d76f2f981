"""Loops, for a target that wants known shapes and straight code.

A Loop's body takes (step, go on, carried...) and returns (go on, carried..., rows...). The node
takes (most steps, go on, carried...), and returns the carried values and the stacked rows.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.bodies import hoist_constants, replace_results, splice
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder, builder_before
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.inference import common_shape, rank_only, set_type
from normfold.runtime.graph.ops import RANDOM
from normfold.runtime.graph.values import (
    IR_VERSION,
    add_constant,
    constant,
    is_constant,
    op,
    operand,
    operands,
    origin,
    rank,
)
from normfold.runtime.graph.walk import backward_slice, reads, subgraphs, values_of

MOST_STEPS = 64
MOST_NODES = 4096
"""Of one unrolled loop. The time that a device takes to compile a model grows with its ops."""

_GUESSES = 3  # A size seldom takes more rounds than this to show that it changes.
_INT64, _BOOL = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)


def body_of(node: ir.Node) -> ir.Graph:
    return node.attributes["body"].as_graph()


def is_loop(node: ir.Node) -> bool:
    """Whether a node is a Loop whose inputs and outputs match its body's."""
    if op(node) != "Loop" or None in node.inputs[2:]:
        return False
    body = body_of(node)
    counts = (
        len(body.inputs) == max(len(node.inputs), 2) and len(body.outputs) == len(node.outputs) + 1
    )
    return counts and len(body.outputs) >= len(body.inputs) - 1


def _starts(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[2:] if value is not None]


def settle_shapes(node: ir.Node, infer: Callable[[ir.Graph], None] | None) -> None:
    """Give the body's inputs the sizes that no step changes. `infer` sweeps a copy of the body;
    without it, they get only their ranks.

    By induction: a size holds if the first step gets it, and a step that gets it hands it on.
    """
    body, starts = body_of(node), _starts(node)
    for value, kind in zip(body.inputs, (_INT64, _BOOL), strict=False):
        set_type(value, kind, ir.Shape([1] * (rank(value) or 0)))
    shapes = [value.shape for value in starts]
    for _ in range(_GUESSES):
        for value, start, shape in zip(body.inputs[2:], starts, shapes, strict=True):
            set_type(value, start.type, shape)
        if infer is None:
            break
        trial = body.clone(allow_outer_scope_values=True)
        infer(trial)
        found = [common_shape(a, b.shape) for a, b in zip(shapes, trial.outputs[1:], strict=False)]
        _detach(trial)
        if found == shapes:
            return
        shapes = [
            rank_only(old) if new is None else new for new, old in zip(found, shapes, strict=True)
        ]
    for value in body.inputs[2:]:
        value.shape = rank_only(value.shape)


def _detach(copy: ir.Graph) -> None:
    """Stop a copy of a body from counting as a reader of outer values."""
    for node in list(copy.all_nodes()):
        node.resize_inputs(0)


def shape_results(node: ir.Node, steps: int | None) -> None:
    body, starts = body_of(node), _starts(node)
    for slot, (value, result) in enumerate(zip(node.outputs, body.outputs[1:], strict=True)):
        if slot < len(starts):
            shape = common_shape(starts[slot].shape, result.shape)
        else:
            shape = None if result.shape is None else ir.Shape([steps, *result.shape])
        set_type(value, result.type, value.shape if shape is None else shape)


def count_steps(node: ir.Node, opset: int) -> int | None:
    """How often the body runs, if no input can change that.

    As in ONNX Runtime, the body may stop a loop that was given no condition.
    """
    body, most, first = body_of(node), operand(node, 0), operand(node, 1)
    if any(value is not None and not is_constant(value) for value in (most, first)):
        return None
    limit = None if (array := constant(most)) is None else max(int(array.flat[0]), 0)
    if (go := constant(first)) is not None and not go.all():
        return 0
    again = origin(body.outputs[0], ("Identity",))
    if again is body.inputs[1] or ((always := constant(again)) is not None and always.all()):
        return limit
    return _count_by_running(node, limit, opset)


def _count_by_running(node: ir.Node, limit: int | None, opset: int) -> int | None:
    """Run the part of the body that decides when to stop, as a counter does."""
    body = body_of(node)
    following = dict(zip(body.inputs[1:], body.outputs, strict=False))
    carried: list[ir.Value] = [body.inputs[1]]
    while True:
        results = [following[value] for value in carried]
        nodes = backward_slice(list(body), results)
        read = {*results, *(value for inner in nodes for value in reads(inner))}
        if not (more := [value for value in following if value in read and value not in carried]):
            break
        carried += more
    starts = dict(zip(body.inputs[2:], map(constant, node.inputs[2:]), strict=True))
    held = [np.ones([1] * (rank(carried[0]) or 0), bool), *(starts[v] for v in carried[1:])]
    outer = [value for value in read if value.graph is not body]
    if (
        any(array is None for array in held)
        or not all(map(is_constant, outer))
        or any(op(inner) in RANDOM or subgraphs(inner) for inner in nodes)
    ):
        return None
    model = _as_model([body.inputs[0], *carried], nodes, results, opset)
    names = [str(value.name) for value in model.graph.inputs]
    arrays: list[Array] = [array for array in held if array is not None]
    try:
        run = exact_runner(model)
        for step in range(MOST_STEPS + 1):
            if step == limit or not arrays[0].all():
                return step
            number = np.full([1] * (rank(body.inputs[0]) or 0), step, np.int64)
            arrays = list(run(dict(zip(names, [number, *arrays], strict=True))).values())
    except NormfoldError:
        pass  # The loop stays, and fails when it runs.
    return None


def _as_model(
    inputs: Sequence[ir.Value], nodes: Sequence[ir.Node], results: Sequence[ir.Value], opset: int
) -> ir.Model:
    """A copy of some nodes that read only these inputs and constants."""
    copies = {value: ir.val(f"x{at}", value.dtype) for at, value in enumerate(inputs)}
    graph = ir.Graph([*copies.values()], [], nodes=[], opset_imports={"": opset}, name="part")

    def copy(value: ir.Value) -> ir.Value:
        if value not in copies:
            copies[value] = add_constant(graph, "constant", np.asarray(constant(value)))
        return copies[value]

    b = Builder(graph, "part")
    for node in nodes:
        made = [ir.val(value.name and b.unique("y")) for value in node.outputs]
        given = [value and copy(value) for value in node.inputs]
        graph.append(
            ir.node(node.op_type, given, node.attributes, domain=node.domain, outputs=made)
        )
        copies.update(zip(node.outputs, made, strict=True))
    graph.outputs.extend([b.op("Identity", copy(value)) for value in results])
    model = ir.Model(graph, ir_version=IR_VERSION)
    make_names_unique(model)
    return model


def is_short(node: ir.Node, steps: int) -> bool:
    """Whether a loop is worth unrolling. With no steps it could have no rows to stack."""
    body = body_of(node)
    if not steps:
        return len(node.outputs) == len(_starts(node))
    return steps <= MOST_STEPS and steps * len(list(body.all_nodes())) <= MOST_NODES


def unroll(node: ir.Node, steps: int) -> None:
    """Put one copy of the body a step in the loop's place. The copies share their weights."""
    body, b, carried = body_of(node), builder_before(node), _starts(node)
    hoist_constants(body, node)
    counter, flag = ([1] * (rank(value) or 0) for value in body.inputs[:2])
    rows = []
    for step in range(steps):
        copy = body.clone(allow_outer_scope_values=True)
        for graph in (copy, *copy.subgraphs()):
            items: list[ir.Node | ir.Value] = [*graph, *values_of(graph)]
            for item in items:
                item.name = item.name and f"{item.name}.step{step}"
        given = [np.full(counter, step, np.int64), np.ones(flag, bool)]
        results = splice(copy, node, [*map(b.constant, given), *carried])[1:]
        carried = results[: len(carried)]
        rows.append([b.op("Unsqueeze", row, [0]) for row in results[len(carried) :]])
    stacked = [b.op("Concat", *column, axis=0) for column in zip(*rows, strict=True)]
    replace_results(node, [*carried, *stacked])


def scan_as_loop(node: ir.Node) -> None:
    """A Scan of opset 9 or later is a Loop that looks up one slice of each sequence a step."""
    body, given, b = body_of(node), operands(node), builder_before(node)
    count = node.attributes["num_scan_inputs"].as_int()
    states = len(given) - count
    if not 0 <= states < len(given) == len(body.inputs) or len(body.outputs) != len(node.outputs):
        return

    def listed(name: str) -> list[int]:
        return [*node.attributes.get_ints(name, ()), *[0] * (count + len(node.outputs))]

    axes, places = listed("scan_input_axes"), listed("scan_output_axes")
    ranks = [rank(value) for value in body.outputs[states:]]
    if any(place and found is None for place, found in zip(places, ranks, strict=False)):
        return
    shape = b.op("Shape", given[states])
    length = b.op("Gather", shape, np.array(axes[0], np.int64))
    step = ir.val(f"{b.scope}.step", ir.DataType.INT64, [])
    go = ir.val(f"{b.scope}.go", ir.DataType.BOOL, [])
    slices = body.inputs[states:]
    inner = Builder(body, f"{b.scope}.body", next(iter(body), None))
    for value, x, axis, back in zip(
        slices, given[states:], axes, listed("scan_input_directions"), strict=False
    ):
        index = (
            inner.op("Sub", inner.op("Sub", length, step), np.array(1, np.int64)) if back else step
        )
        picked = inner.op("Gather", x, index, name=value.name, axis=axis)
        value.replace_all_uses_with(picked, replace_graph_outputs=True)
    body.inputs[:] = [step, go, *body.inputs[:states]]
    body.outputs.insert(0, inner.op("Identity", go))
    del node.attributes["body"]
    results = [ir.val(f"{value.name}.loop") for value in node.outputs]
    b.node("Loop", [length, np.array(True), *given[:states]], results, node.name, body=body)
    for slot, (found, place, back) in enumerate(
        zip(ranks, places, listed("scan_output_directions"), strict=False), start=states
    ):
        if back:
            results[slot] = b.op("Slice", results[slot], [-1], [-(2**31)], [0], [-1])
        if place and found is not None:
            order = list(range(1, found + 1))
            order.insert(place % (found + 1), 0)
            results[slot] = b.op("Transpose", results[slot], perm=order)
    replace_results(node, results)
