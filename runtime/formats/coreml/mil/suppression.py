"""The reading of MIL's `non_maximum_suppression`, as Apple's tests define it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.limits import MAX_NODES, check_limit, check_shape
from normfold.runtime.formats.coreml.builder import Decoder, fixed, sizes
from normfold.runtime.graph.builder import Tensor

_BOXES_LAST = 7  # The opset of iOS 17, which also drops the score threshold and the count.
_LOWEST = float(np.finfo(np.float32).min)


def non_maximum_suppression(
    b: Decoder,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_boxes: int,
    score_threshold: float = _LOWEST,
    per_class_suppression: bool = False,
) -> Sequence[Tensor]:
    """The kept boxes and scores padded with zeros, their indices padded with −1, and their count.

    A box counts with its best class alone. Where none passes the threshold, the best is kept.
    """
    order = [0, 2, 1] if b.opset >= _BOXES_LAST else [0, 1, 2]
    boxes, scores = b.transpose(boxes, order), b.transpose(scores, order)
    (batch,) = fixed(sizes(scores)[:1])
    check_limit("A suppression", batch, "samples", MAX_NODES)
    check_shape("Its result", [batch, max_boxes, 4])
    limits = [max_boxes], *np.array([[iou_threshold], [score_threshold]], np.float32)
    samples = []
    for sample in range(batch):
        own = [b.op("Gather", x, np.array(sample)) for x in (boxes, scores)]
        kept = _kept(b, own[0], own[1], limits, per_class_suppression)
        filled = b.op("Concat", kept, np.full(max_boxes, -1), axis=0)
        indices = b.op("Reshape", b.op("Slice", filled, [0], [max_boxes]), [max_boxes])
        # Index −1 finds the row of zeros that is added.
        rows = [b.op("Gather", b.op("Pad", x, [0, 0, 1, 0]), indices) for x in own]
        count = b.op("ReduceSum", b.cast(b.op("Greater", indices, -1), np.int32), keepdims=0)
        samples.append([*rows, b.cast(indices, np.int32), count])
    kept_boxes, kept_scores, *rest = (
        b.op("Concat", *(b.unsqueeze(x, [0]) for x in parts), axis=0)
        for parts in zip(*samples, strict=True)
    )
    results = [b.transpose(kept_boxes, order), b.transpose(kept_scores, order), *rest]
    return results[:3] if b.opset >= _BOXES_LAST else results


def _kept(
    b: Decoder, boxes: Tensor, scores: Tensor, limits: Sequence[Any], by_class: bool
) -> Tensor:
    """The indices of one sample's boxes, the best first."""
    boxes, scores = b.cast(boxes, np.float32), b.cast(scores, np.float32)
    best = b.op("ReduceMax", scores, [1], keepdims=0)
    ranked = b.unsqueeze(best, [0])
    if by_class:
        classes = np.arange(*fixed(sizes(scores)[1:]))[:, None]
        own = b.op("Equal", b.op("ArgMax", scores, axis=1, keepdims=0), classes)
        ranked = b.op("Where", own, ranked, -np.inf)
    operands = b.unsqueeze(boxes, [0]), b.unsqueeze(ranked, [0]), *limits
    rows = b.op("NonMaxSuppression", *operands, center_point_box=1)
    kept = b.op("Gather", rows, np.array(2), axis=1)
    if by_class:
        _, order = b.ops("TopK", 2, b.op("Gather", best, kept), b.op("Shape", kept))
        kept = b.op("Gather", kept, order)
    with_best = b.op("Concat", kept, b.op("ArgMax", best), axis=0)
    return b.op("Slice", with_best, [0], b.op("Max", b.op("Shape", kept), [1]))
