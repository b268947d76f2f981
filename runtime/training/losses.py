"""Losses, and the labels that each accepts."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.ops import VIEWS
from normfold.runtime.graph.values import attribute, operands
from normfold.runtime.training.tape import shape

LossName = Literal["cross-entropy", "squared-error"]

_SUM_TOLERANCE = 1e-2
_LEAST_PROBABILITY = 1e-20


@dataclass(frozen=True)
class Head:
    """What made probabilities of the logits: a sigmoid, or a softmax over so many `classes`,
    which lie `stride` elements apart. No reshape changes either number."""

    classes: int | None = None
    stride: int = 1
    sigmoid: bool = False

    def lies_along(self, sizes: tuple[int, ...], axis: int) -> bool:
        return (self.classes, self.stride) == (sizes[axis], math.prod(sizes[axis + 1 :]))


def expose_logits(output: ir.Value) -> Head:
    """Take a final softmax or sigmoid out of the graph, and the logarithm of one too."""
    after: list[ir.Node] = []
    node = output.producer()
    while node is not None and node.op_type in VIEWS | {"Cast", "Log"}:
        after.insert(0, node)
        node = operands(node)[0].producer()
    if node is None or node.op_type not in ("LogSoftmax", "Sigmoid", "Softmax"):
        return Head()
    head = Head(sigmoid=True) if node.op_type == "Sigmoid" else _softmax_head(node, after)
    for skipped in (node, *(later for later in after if later.op_type == "Log")):
        skipped.op_type = "Identity"
        skipped.attributes.clear()
    return head


def _softmax_head(softmax: ir.Node, after: list[ir.Node]) -> Head:
    def along(node: ir.Node, axis: int) -> Head:
        sizes = shape(node.outputs[0])[axis:]
        return Head(sizes[0], math.prod(sizes[1:]))

    head = along(softmax, attribute(softmax, "axis", -1))
    for node in (node for node in after if node.op_type == "Transpose"):
        sizes = shape(node.inputs[0])
        order = attribute(node, "perm", range(len(sizes))[::-1])
        places = (place for place, axis in enumerate(order) if head.lies_along(sizes, axis))
        head = next((along(node, place) for place in places), Head(head.classes, stride=0))
    return head


@dataclass(frozen=True)
class Score:
    """One value for each sample. `accuracy` is None where labels are not classes."""

    loss: Array
    accuracy: Array | None


@dataclass(frozen=True)
class Loss:
    """A sample's output has the given `sizes`, with its classes along `axis`, if it has any.

    Labels are class numbers if `indexed`, and otherwise have the output's sizes.
    """

    kind: Literal["softmax", "sigmoid", "squares"]
    sizes: tuple[int, ...]
    axis: int | None
    indexed: bool
    weight: float

    def fault(self, labels: Array) -> tuple[int, str] | None:
        """The first of these samples whose label cannot be used, and why."""
        flat = labels.reshape(len(labels), -1).astype(np.float64)
        if self.indexed:
            classes = self.sizes[self.axis or 0]
            bad = ~((flat >= 0) & (flat < classes) & (flat == np.floor(flat)))
            rule = f"the model's {classes} classes are the whole numbers from 0 to {classes - 1}"
        elif self.kind == "squares":
            bad, rule = ~np.isfinite(flat), "targets must be finite"
        else:
            bad = ~((flat >= 0) & (flat <= 1))
            rule = "cross-entropy takes probabilities; for other targets use --loss squared-error"
        if bad.any():
            return int(bad.any(1).argmax()), f"holds {flat[bad][0]:g}, but {rule}"
        if self.kind == "softmax" and not self.indexed:
            sums = flat.reshape(-1, *self.sizes).sum(1 + (self.axis or 0)).reshape(len(flat), -1)
            if (bad := abs(sums - 1) > _SUM_TOLERANCE).any():
                return int(bad.any(1).argmax()), f"sums to {sums[bad][0]:g} over the classes, not 1"
        return None

    def __call__(self, output: Array, labels: Array) -> tuple[Score, Array]:
        """The score, and the gradient of the batch's mean loss by the output."""
        count, axis = len(output), 1 + (self.axis or 0)
        y = output.reshape(count, *self.sizes)
        if self.indexed:
            classes = np.arange(y.shape[axis]).reshape(-1, *[1] * (y.ndim - axis - 1))
            labels = labels.reshape(*y.shape[:axis], 1, *y.shape[axis + 1 :]) == classes
        target = labels.reshape(y.shape).astype(np.float32)

        hits = None if self.axis is None else y.argmax(axis) == target.argmax(axis)
        if self.kind == "softmax" and _are_probabilities(y, axis):
            # A softmax that was spelt out, averaged or resized could not be taken off.
            y = np.maximum(y, _LEAST_PROBABILITY)
            terms, slope = -(target * np.log(y)).sum(axis), -target / y
        elif self.kind == "softmax":
            shifted = y - y.max(axis, keepdims=True)
            log_p = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
            # A class that the model masks with −∞ costs nothing unless it is the target.
            terms = -np.where(target > 0, target * log_p, 0).sum(axis)
            slope = np.exp(log_p) * target.sum(axis, keepdims=True) - target
        elif self.kind == "sigmoid":
            terms = np.logaddexp(0, y) - target * y
            slope = np.exp(-np.logaddexp(0, -y)) - target
            hits = (y > 0) == (target > 0.5) if hits is None else hits
        else:
            gap: Array = y - target
            terms, slope = np.square(gap), 2 * gap
        loss = self.weight * terms.reshape(count, -1).mean(1, np.float64)
        accuracy = None if hits is None else hits.reshape(count, -1).mean(1)
        return Score(loss, accuracy), slope * np.float32(self.weight / terms.size)


def _are_probabilities(y: Array, axis: int) -> bool:
    return bool(y.min() >= 0 and (abs(y.sum(axis) - 1) < 1e-4).all())


def choose_loss(
    name: LossName, weight: float, head: Head, output: tuple[int, ...], label: Array
) -> Loss:
    """The loss that fits one sample's output shape and its label. Axes of size 1 do not count."""
    sizes = tuple(size for size in output if size != 1)
    label = label.squeeze()
    kind: Literal["softmax", "sigmoid", "squares"] = "softmax"
    if name == "squared-error":
        kind = "squares"
    elif head.sigmoid or not sizes or (len(sizes) > 1 and output[0] == 1 and label.shape == sizes):
        kind = "sigmoid" if head.classes is None else kind  # One logit is a yes or a no.
    axes = [
        axis
        for axis in dict.fromkeys([0, len(sizes) - 1, *range(len(sizes))] if sizes else [])
        if head.classes is None or head.lies_along(sizes, axis)
    ]
    if head.classes is not None and not axes:
        raise NormfoldError(
            f"The final softmax over {head.classes} values matches no axis of the output, "
            f"{format_shape(output)}. Use --loss squared-error."
        )
    if label.shape == sizes or (kind != "softmax" and label.shape == (math.prod(sizes),)):
        if kind != "softmax":
            return Loss(kind, sizes, None, False, weight)
        ones = (axis for axis in axes if (abs(label.sum(axis) - 1) <= _SUM_TOLERANCE).all())
        return Loss(kind, sizes, next(ones, axes[0]), False, weight)
    for axis in axes:
        if label.shape == sizes[:axis] + sizes[axis + 1 :]:
            return Loss(kind, sizes, axis, True, weight)
    raise NormfoldError(
        f"A sample's output has shape {format_shape(output)} and its label "
        f"{format_shape(label.shape)}. Give class numbers, or targets of the output's shape."
    )
