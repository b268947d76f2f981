"""Refusing the nodes that a format cannot hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import label

_EXAMPLES = 3


def refuse_nodes(
    title: str,
    nodes: Iterable[ir.Node],
    obstacle: Callable[[ir.Node], str | None],
    advice: str = "",
) -> None:
    """Raise one error that lists every node with an obstacle, by op. `title` names the format."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes:
        if (why := obstacle(node)) is not None:
            found[qualified_op(node), why].append(f"'{label(node)}'")
    if not found:
        return
    lines = []
    for (op, why), names in sorted(found.items()):
        more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
        lines.append(f"  {op} ({', '.join(names[:_EXAMPLES])}{more}): {why}")
    raise NormfoldError(
        f"Cannot write these nodes to {title}:\n" + "\n".join(lines) + "\n"
        "Convert to .onnx, which keeps them as they are, or export the network without them."
        + advice
    )


def qualified_op(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type
