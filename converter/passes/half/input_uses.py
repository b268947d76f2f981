"""What a graph does with an input, which says what the input holds."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.operands import casts_to_integer, half_inputs, is_float
from normfold.runtime.base.types import Array
from normfold.runtime.graph.ops import COMPARISONS, MOVES_DATA
from normfold.runtime.graph.values import constant, extent, is_constant, op, operands

_PASSING = MOVES_DATA | {"Add", "Cast", "Clip", "Div", "Floor", "Mul", "Round", "Sub"}
_HIDING = -1e3  # A factor below this turns flags into an attention mask.


@dataclass
class InputUses:
    """`tables` are the Gather nodes that look the input up. `landmarks` are the constants that it
    is compared with, and `offsets` those that are taken from it, before anything has changed it.
    An input that `counts` becomes an index or a size."""

    tables: list[ir.Node] = field(default_factory=list)
    landmarks: list[Array] = field(default_factory=list)
    offsets: list[Array] = field(default_factory=list)
    mask: bool = False
    counts: bool = False

    @property
    def rows(self) -> int | None:
        """Of its shortest table."""
        lengths = (extent(n.inputs[0], n.attributes.get_int("axis", 0)) for n in self.tables)
        return min(filter(None, lengths), default=None)


def input_uses(start: ir.Value) -> InputUses:
    """Follow an input for as long as only constants join it."""
    uses, reached, unchanged = InputUses(), [start], {start}
    for value in reached:
        for node, slot in value.uses():
            kind = op(node)
            arrays = (constant(x) for x in node.inputs if x is not value and kind != "Gather")
            other = next((a for a in arrays if a is not None and a.size), None)
            if value in unchanged and other is not None:
                uses.landmarks += [other] if kind in COMPARISONS else []
                uses.offsets += [other] if kind == "Sub" and slot == 0 else []
            if kind == "Gather" and slot == 1:
                uses.tables += [node] if value in unchanged else []
                uses.counts = True
            elif _makes_a_mask(node, other):
                uses.mask = True
            elif is_float(value) and (
                kind in ("OneHot", "Resize") and slot not in half_inputs(node)
            ):
                uses.counts = True
            elif kind in _PASSING and (slot == 0 or kind not in MOVES_DATA - {"Concat"}):
                alone = kind in MOVES_DATA or all(
                    x is value or is_constant(x) for x in operands(node)
                )
                if alone:
                    uses.counts |= casts_to_integer(node) and is_float(value)
                    reached += [y for y in node.outputs if y not in reached]
                if value in unchanged and (kind in MOVES_DATA or kind == "Cast"):
                    unchanged.update(node.outputs)
            elif kind == "Range":
                uses.counts = True
    return uses


def _makes_a_mask(node: ir.Node, other: Array | None) -> bool:
    if op(node) == "Cast":
        return node.outputs[0].dtype == ir.DataType.BOOL
    return (
        op(node) == "Mul"
        and other is not None
        and other.size == 1
        and bool(np.all(other < _HIDING))
    )
