"""Attention masks: huge negative constants that only serve to zero an exponential."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.constants import float_constants, replace_constant
from normfold.converter.passes.half.operands import is_float
from normfold.converter.passes.half.report import Repair
from normfold.runtime.base.types import Array
from normfold.runtime.graph import lineage
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.ops import SELECTIONS
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant

MASK = 1e4
"""As good as infinity beside scores up to `_LARGEST_SCORE`, and several can still be added up."""

SCORE_LIMIT = "normfold.score_limit"
"""In the `meta` of scores: how large they may get while a softened mask still hides them."""

_LARGEST_SCORE = 1e3  # A tenth of the mask, so that a hidden score stays far below any other.
_EXPONENTIALS = ("Softmax", "Sigmoid", "Exp")
_KEEP_MASKS = {"Add", "Concat", "Max", "Min", "Trilu", "Where", *SELECTIONS}


def soften_masks(graph: ir.Graph, peaks: Peaks) -> list[Repair]:
    """Shrink every mask to a size that float16 holds, and the peaks of the masked tensors too."""
    masks = [
        (node, slot, array, path)
        for node in graph.all_nodes()
        if node.op_type in (*_KEEP_MASKS, "Mul") and not node.domain
        for slot, array in float_constants(node)
        if _is_mask(node, slot, array) and (path := _path_to_exponentials(node.outputs[0]))
    ]
    masked = {value for *_, path in masks for value in path}
    repairs = []
    for node, slot, array, path in masks:
        scores = {x for value in path if (user := value.producer()) for x in user.inputs} - masked
        if any(x in peaks and peaks[x].max() > _LARGEST_SCORE for x in scores):
            continue
        for x in peaks.keys() & scores:
            x.meta[SCORE_LIMIT] = MASK / 2
        replace_constant(node, slot, np.maximum(array, -MASK))
        for value in path:
            lineage.mark_replaced(value)
            if value in peaks:
                peaks[value] = np.full_like(peaks[value], MASK + _LARGEST_SCORE)
        detail = f"a mask of {array.min():.3g} became {-MASK:.0f}, which hides as much"
        repairs.append(Repair(source_name(node), "mask", detail, "none"))
    return repairs


def _is_mask(node: ir.Node, slot: int, array: Array) -> bool:
    hidden = array < -2 * MASK
    if not hidden.any() or np.abs(array[~hidden]).max(initial=0) > _LARGEST_SCORE:
        return False
    if node.op_type == "Mul":
        return array.size == 1 and _holds_flags(node.inputs[1 - slot])
    # Scores that are all moved down alike, or by different amounts, are not being hidden.
    return (node.op_type != "Add" or not hidden.all()) and array[hidden].max() == array.min()


def _holds_flags(value: ir.Value | None) -> bool:
    """Whether a tensor is spelt as zeros and ones: a cast of booleans, or 1 - mask."""
    if value is None or (node := value.producer()) is None:
        return False
    if node.op_type == "Sub":
        return (one := constant(node.inputs[0])) is not None and bool((one == 1).all())
    return node.op_type == "Cast" or (node.op_type in SELECTIONS and _holds_flags(node.inputs[0]))


def _path_to_exponentials(start: ir.Value) -> list[ir.Value]:
    """The tensors that hold the mask; none unless every way from `start` ends in an exponential."""
    path = [start]
    for value in path:
        if value.is_graph_output() or not is_float(value):
            return []
        for user in value.consumers():
            if user.op_type in _KEEP_MASKS:
                path += [result for result in user.outputs if result not in path]
            elif user.op_type not in (*_EXPONENTIALS, "Shape"):
                return []
    return path
