"""A list that a Loop appends to, and that is joined afterwards, as the rows that a Loop stacks.

PyTorch exports `outputs.append(h)` followed by `torch.stack(outputs)` or `torch.cat(outputs)` so.
"""

import onnx_ir as ir

from normfold.converter.passes.canonical.loops import body_of
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import discard, supersede
from normfold.runtime.graph.values import fixed_shape, maker, op, operand, use_count


def appended_list(node: ir.Node) -> int | None:
    """The place of such a list among the values that a Loop carries."""
    body = body_of(node)
    for slot, start in enumerate(node.inputs[2:]):
        given, result, joined = body.inputs[slot + 2], body.outputs[slot + 1], node.outputs[slot]
        insert = maker(result)
        if op(maker(start)) != "SequenceEmpty" or insert is None or op(insert) != "SequenceInsert":
            continue
        appends = insert.inputs[0] is given and operand(insert, 2) is None
        private = use_count(given) == 1 and not use_count(result) and not joined.is_graph_output()
        is_joined = all(op(reader) == "ConcatFromSequence" for reader in joined.consumers())
        if appends and private and is_joined and fixed_shape(insert.inputs[1]) is not None:
            return slot
    return None


def stack_list(node: ir.Node, slot: int) -> None:
    body, b = body_of(node), builder_before(node)
    insert = body.outputs.pop(slot + 1).producer()
    assert insert is not None
    row = insert.inputs[1]
    assert row is not None
    shape = fixed_shape(row) or ()
    body.append(copy := ir.node("Identity", [row], outputs=[ir.val(f"{row.name}.row")]))
    body.outputs.append(copy.outputs[0])
    discard(insert.outputs)
    body.inputs.pop(slot + 2)
    del node.attributes["body"]
    inputs = [value for at, value in enumerate(node.inputs) if at != slot + 2]
    results = [ir.val(f"{node.outputs[0].name}.{at}") for at in range(len(node.outputs))]
    *others, rows = results
    b.node("Loop", inputs, results, node.name, body=body)
    for reader in node.outputs[slot].consumers():
        supersede(reader.outputs[0], _joined(reader, rows, shape))
    kept = [value for at, value in enumerate(node.outputs) if at != slot]
    for old, new in zip(kept, others, strict=True):
        supersede(old, new)


def _joined(reader: ir.Node, rows: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    b, stacks = builder_before(reader), reader.attributes.get_int("new_axis", 0)
    axis = reader.attributes["axis"].as_int() % max(len(shape) + stacks, 1)
    order = list(range(1, len(shape) + 1))
    order.insert(axis, 0)
    moved = b.op("Transpose", rows, perm=order)
    return moved if stacks else b.op("Reshape", moved, [*shape[:axis], -1, *shape[axis + 1 :]])
