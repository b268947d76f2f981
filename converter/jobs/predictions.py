"""The class that a model picks for each sample, or for each of a sample's pixels or tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import Session, stream
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.ops import LINEAR, VIEWS
from normfold.runtime.graph.values import maker, op, origin
from normfold.runtime.samples.batching import Plan

NO_ANSWER = -1
"""Stands for scores with a NaN among them."""

_UNBOUNDED = LINEAR | {"Add", "BatchNormalization", "Sub"}


@dataclass(frozen=True)
class Answers:
    """How an output names a class. A sample's part of it has `sizes`, without any of 1.

    The classes' scores lie along `axis`. With no axis, it holds one score for a yes or a no, which
    is a `logit` or a probability, or else the classes' numbers, and then `classes` is None.
    """

    output: str
    sizes: tuple[int, ...]
    axis: int | None
    classes: int | None
    logit: bool = False

    @property
    def places(self) -> tuple[int, ...]:
        """The shape of one sample's answer."""
        return tuple(size for axis, size in enumerate(self.sizes) if axis != self.axis)

    def picked(self, outputs: Tensors) -> Array:
        y = outputs[self.output].reshape(-1, *self.sizes)
        if self.classes is None:
            return y.astype(np.int64)
        if self.axis is not None:
            return np.where(np.isnan(y).any(self.axis + 1), NO_ANSWER, y.argmax(self.axis + 1))
        if not self.logit and ((y < 0) | (y > 1)).any():
            raise NormfoldError(f"Output '{self.output}' is neither a logit nor a probability.")
        return np.where(np.isnan(y), NO_ANSWER, y > (0 if self.logit else 0.5))


def logit_outputs(model: ir.Model) -> set[str]:
    """The outputs that a linear layer makes, with nothing to squash them."""
    ends = {str(value.name): origin(value, (*VIEWS, "Cast")) for value in model.graph.outputs}
    return {name for name, value in ends.items() if op(maker(value)) in _UNBOUNDED}


def predict(
    session: Session,
    runs: Plan,
    logits: set[str],
    target: Sequence[str],
    label: tuple[int, ...] | None,
    classes: int | None,
) -> tuple[Answers, Iterator[Array]]:
    """How the model answers, and each sample's answer. Only the first run is made at once.

    `target` lists the outputs that may be meant, `label` is the shape of a sample's label, and
    `classes` how many names there are. Outputs that fit equally well must pick the same classes.
    """
    results = stream(session, runs)
    first, count = next(results), min(max(runs.size, 1), runs.count)
    found = [a for n in target for a in _answers(n, first[n], count, n in logits, label, classes)]
    if not found:
        shapes = "; ".join(f"'{n}' is {format_shape(first[n].shape)}" for n in target)
        fitting = "" if label is None else f" that fit labels of shape {format_shape(label)}"
        raise NormfoldError(f"No output holds scores of classes{fitting}: {shapes}.")
    found = [answers for answers in found if answers.classes == classes] or found
    found = [answers for answers in found if not answers.places] or found
    found.sort(key=lambda answers: answers.classes is None)

    def each() -> Iterator[Array]:
        for outputs in itertools.chain([first], results):
            picked = found[0].picked(outputs)
            for rival in found[1:]:
                if not np.array_equal(rival.picked(outputs), picked):
                    raise NormfoldError(
                        f"Outputs '{found[0].output}' and '{rival.output}' pick different classes. "
                        "Say which one to score with --target."
                    )
            yield from picked

    return found[0], each()


def _answers(
    name: str, y: Array, count: int, logit: bool, label: tuple[int, ...] | None, classes: int | None
) -> Iterator[Answers]:
    """The way, if there is one, in which an output for `count` samples could name classes."""
    if y.dtype.kind not in "biuf" or not y.size or (count > 1 and y.shape[:1] != (count,)):
        return
    sizes = tuple(size for size in y.shape[count > 1 :] if size != 1)
    if y.dtype.kind != "f":
        yield from [Answers(name, sizes, None, None)] * (label in (None, sizes))
    elif not sizes or (label == sizes and len(sizes) > 1 and 1 in y.shape[1:]):
        yield from [Answers(name, sizes, None, 2, logit)] * (label in (None, sizes))
    else:
        # Pictures have their classes first or last, and fewer of them than pixels a side.
        last = len(sizes) - 1
        axes = [last, 0] if last < 2 else sorted((0, last), key=sizes.__getitem__)
        axes.sort(key=lambda axis: sizes[axis] != classes)
        options = (Answers(name, sizes, axis, sizes[axis]) for axis in axes)
        yield from [a for a in options if label in (None, sizes, a.places)][:1]
