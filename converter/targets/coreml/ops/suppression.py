"""NonMaxSuppression inside a program. A detector for Vision is a pipeline instead."""

import itertools

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.sizes import fixed_size, sliced

# For each class, where neither the node nor a fixed number of boxes sets a lower limit. Apple's
# converter uses the same number, since the op crashes on a huge one.
_MOST_KEPT = 10_000


def non_max_suppression(
    node: ir.Node, boxes: Var, scores: Var, most: Var = None, overlap: Var = None, least: Var = None
) -> Var:
    """Rows of (sample, class, box), for those that are kept.

    Each sample and class has an op of its own: Core ML gives a box only its best class, and Apple
    tests no batch. Low scores are dropped afterwards, which keeps the same boxes, because Core ML
    has no threshold from iOS 17, and before that returns one box even where none passes.
    """
    limit = min(0 if most is None else mil.integers(most)[0], sizes.known(boxes)[1] or _MOST_KEPT)
    if limit < 1:
        raise Unsupported("its output is empty, and Core ML has no empty tensors")
    if not node.attributes.get_int("center_point_box", 0):
        one, other = mb.split(x=boxes, num_splits=2, axis=2)
        extent = mb.sub(x=other, y=one)
        boxes = mb.concat(
            values=[mb.add(x=one, y=mb.mul(x=extent, y=0.5)), mb.abs(x=extent)], axis=2
        )
    lists = list(itertools.product(range(fixed_size(scores, 0)), range(fixed_size(scores, 1))))
    threshold = 0.0 if overlap is None else float(np.ravel(overlap.val)[0])
    found = []
    for sample, kind in lists:
        own = {0: slice(sample, sample + 1)}
        ranked = sliced(scores, {**own, 1: slice(kind, kind + 1)})
        found.append(_best(sliced(boxes, own), ranked, limit, threshold, least))
    indices, best = (
        mb.concat(values=list(parts), axis=0) if len(parts) > 1 else parts[0]
        for parts in zip(*found, strict=True)
    )
    kept = mb.greater(x=indices, y=-1)
    if least is not None:
        kept = mb.logical_and(x=kept, y=mb.greater(x=best, y=sizes.reshape(least, [1])))
    places = sizes.reshape(mb.non_zero(x=mil.cast(kept, np.int32)), [-1])
    owners = np.repeat(np.array(lists, np.int32), limit, axis=0)
    rows = mb.concat(values=[owners, sizes.unsqueeze(indices, [1])], axis=1)
    return mb.gather(x=rows, indices=places, axis=0)


def _best(boxes: Var, scores: Var, limit: int, overlap: float, least: Var) -> tuple[Var, Var]:
    """For boxes [1, B, 4] and scores [1, 1, B]: `limit` indices padded with −1, and scores."""
    arguments = {"iou_threshold": mil.scalar(overlap, scores), "max_boxes": limit}
    if mil.version() >= mil.IOS17:
        boxes = sizes.swap(boxes, 1, 2)
    else:
        scores, lowest = sizes.swap(scores, 1, 2), np.finfo(mil.dtype(scores)).min
        given = least is not None and least.val is not None
        arguments["score_threshold"] = np.ravel(least.val)[0] if given else lowest
    _, best, indices, *_ = mb.non_maximum_suppression(boxes=boxes, scores=scores, **arguments)
    return sizes.reshape(indices, [limit]), sizes.reshape(best, [limit])
