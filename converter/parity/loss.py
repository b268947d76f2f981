"""The loss of compression: how far the outputs move, against how much they say.

For each judged tensor it is ‖difference‖₂ over the norm of the reference's signal, both over all
samples. The signal is what varies from sample to sample: an offset that all share, such as a
detector's anchors, would hide any damage. So would the one that a sample's class scores share.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.choices import Choices
from normfold.converter.parity.metric import squeezed
from normfold.converter.parity.parts import joined_from
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.ops import VIEWS
from normfold.runtime.graph.values import is_constant, maker, op, origin
from normfold.runtime.graph.walk import values_of
from normfold.runtime.samples.batching import Batch

SCORES_LIMIT, OTHER_LIMIT = 0.5, 0.3
"""For one vector a sample, of which the order or direction counts, and for anything else."""

_SQUASHING = ("HardSigmoid", "LogSoftmax", "Sigmoid", "Softmax")
_FEWEST_SCORES = 8  # Fewer numbers are more likely measurements than scores.
_LEAST_SIGNAL = 0.1  # Of the whole norm. Samples that are all alike have none.


@dataclass(frozen=True)
class OutputLoss:
    """`part` is the tensor within the model that was judged, if that is not the output itself."""

    name: str
    passed: bool
    loss: float
    limit: float
    top1_agreement: float | None = None
    part: str | None = None

    def __str__(self) -> str:
        part = "" if self.part is None else f" in '{self.part}'"
        return f"'{self.name}' loses {self.loss:.2g}{part}, and the limit is {self.limit:.2g}"


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def judged_tensors(model: ir.Model) -> dict[str, list[str]]:
    """For each output, the tensors that it is judged by.

    They are the quantities that it joins, each before any squashing. Labels and lists are judged
    by the numbers that they were chosen by, since a choice hides how near it was.
    """
    values, choices = {v.name: v for v in values_of(model.graph)}, Choices(model, rounding=False)
    found = {}
    for output in model.graph.outputs:
        starts, name = [output], str(output.name)
        if name in choices.lists or (name in choices.outputs and not _is_float(output)):
            starts = [values[operand] for operand in choices.first_operands(output)] or starts
        leaves = [leaf for start in starts for leaf in joined_from(start)[1]]
        parts = (
            (_unsquashed(leaf) for leaf in leaves) if len(leaves) > 1 else map(_unsquashed, starts)
        )
        computed = (part for part in parts if maker(part) and not is_constant(part))
        found[name] = list(dict.fromkeys(str(part.name) for part in computed))
    return found


def _unsquashed(value: ir.Value) -> ir.Value:
    node = maker(origin(value, VIEWS | {"Slice", "Split"}))
    return (node.inputs[0] or value) if node is not None and op(node) in _SQUASHING else value


@dataclass
class Damage:
    """One tensor's sums of squares so far. Those that are `centred` lack each sample's mean."""

    samples: int = 0
    difference: float = 0.0
    whole: float = 0.0
    centred_difference: float = 0.0
    centred: float = 0.0
    scores: bool = True
    agreeing: int = 0
    total: Array | None = field(default=None, repr=False)
    """The sum over the samples; None once they have differed in shape."""

    def add(self, actual: Array, expected: Array, batch: Batch) -> None:
        if actual.shape != expected.shape:
            self.difference = math.inf
        if actual.shape != expected.shape or not expected.size or expected.dtype.kind in "OSU":
            return
        batched = batch.size > 0 and expected.shape[:1] == (batch.size,)
        sizes = squeezed(expected.shape[batched:])
        self.scores &= len(sizes) == 1 and sizes[0] >= _FEWEST_SCORES
        rows = batch.size if batched else 1
        c, r = (x.reshape(rows, -1)[: batch.count].astype(np.float64) for x in (actual, expected))
        sound = np.isfinite(r)  # A mask's -inf, or the source's own NaN, is no loss.
        c, r = np.where(sound, c, 0), np.where(sound, r, 0)
        self.difference += float(np.square(c - r).sum())
        self.whole += float(np.square(r).sum())
        self.centred_difference += float((c - r).var(axis=1).sum()) * r.shape[1]
        self.centred += float(r.var(axis=1).sum()) * r.shape[1]
        self.agreeing += int((c.argmax(axis=1) == r.argmax(axis=1)).sum())
        total = self.total if self.samples else np.zeros(r.shape[1])
        self.total = (
            total + r.sum(axis=0) if total is not None and len(total) == r.shape[1] else None
        )
        self.samples += len(r)

    @property
    def signal(self) -> float:
        """The sum of squares of what the reference says."""
        count, total, whole = self.samples, self.total, self.whole
        if self.scores:
            whole = self.centred
            total = None if total is None else total - total.mean()
        signal = self.centred or whole
        if total is not None and count > 1:
            signal = (whole - float(total @ total) / count) * count / (count - 1)
            signal = whole if total.size * (count - 1) < _FEWEST_SCORES else signal
        return max(signal, _LEAST_SIGNAL**2 * whole)

    @property
    def loss(self) -> float:
        """Infinite where the candidate gives NaN, infinity or another shape."""
        if not 0 < self.difference < math.inf:
            return 0.0 if self.difference == 0 else math.inf
        difference = self.centred_difference if self.scores else self.difference
        return math.sqrt(max(difference / (self.signal or 1), self.difference / (self.whole or 1)))

    @property
    def usual_limit(self) -> float:
        return SCORES_LIMIT if self.scores else OTHER_LIMIT


def measure_loss(
    reference: ir.Model,
    candidate: ir.Model,
    batches: Iterable[Batch],
    tolerances: Mapping[str, float],
) -> list[OutputLoss]:
    """Each output's loss, in its worst part. The two graphs name their tensors alike."""
    judged = judged_tensors(reference)
    shared = {value.name for value in values_of(candidate.graph)}
    judged = {name: parts if shared >= {*parts} else [name] for name, parts in judged.items()}
    damage = {part: Damage() for parts in judged.values() for part in parts}
    ours, theirs = (exact_runner(m, extra_outputs=list(damage)) for m in (reference, candidate))
    for batch in batches:
        expected = ours(batch.feeds)
        try:
            actual = theirs(batch.feeds)
        except NormfoldError:  # A size that depends on the numbers has changed.
            actual = {name: np.full(array.shape, np.nan) for name, array in expected.items()}
        with np.errstate(all="ignore"):
            for name, sums in damage.items():
                sums.add(actual[name], expected[name], batch)

    def verdict(name: str, part: str) -> OutputLoss:
        sums = damage[part]
        limit = tolerances.get(name, tolerances.get("", sums.usual_limit))
        top1 = sums.agreeing / sums.samples if sums.scores and sums.samples else None
        inner = None if part == name else part
        return OutputLoss(name, sums.loss <= limit, sums.loss, limit, top1, inner)

    return [
        max((verdict(name, part) for part in parts), key=lambda o: (not o.passed, o.loss))
        for name, parts in judged.items()
        if parts
    ]
