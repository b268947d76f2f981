"""The runs that a comparison is made of: the user's samples, or generated ones."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.interfaces import Interfaces, in_layout_of
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import plan_runs
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.shape_limits import usual_shapes
from normfold.runtime.graph.shapes import Shapes, with_sizes
from normfold.runtime.samples.batching import Batch, fixed_rows, plan
from normfold.runtime.samples.generated import generate


@dataclass(frozen=True)
class Trial:
    """One run of both models, on samples `first` to `first + count`; `size` is as in a Batch.

    `expected` has the reference's outputs, if they are known already.
    """

    reference: dict[str, Array]
    candidate: dict[str, Array]
    first: int
    count: int
    size: int
    expected: Tensors | None = None


@dataclass(frozen=True)
class Trials:
    """Made one at a time, so that memory does not grow with the number of samples."""

    interfaces: Interfaces
    generated: bool
    samples: int
    firsts: Sequence[int]
    batch: Callable[[int], Batch]
    failure: str | None = None
    """What the reference said, if it ran on none of the generated inputs."""
    expected: Sequence[Tensors] = ()

    def __len__(self) -> int:
        return len(self.firsts)

    def __getitem__(self, index: int) -> Trial:
        batch = self.batch(index)
        feeds = self.interfaces.feeds(batch.feeds)
        expected = self.expected[index] if self.expected else None
        return Trial(*feeds, self.firsts[index], batch.count, batch.size, expected)

    def index_of(self, sample: int) -> int:
        """The run that holds a sample."""
        return bisect.bisect_right(self.firsts, sample) - 1

    def __iter__(self) -> Iterator[Trial]:
        return (self[index] for index in range(len(self)))


def _to_generate(
    spec: TensorSpec, other: TensorSpec | None, chosen: Shapes, usual: tuple[Shapes, Shapes]
) -> TensorSpec:
    """The reference's input, with the sizes that the user, else either model, asks for."""
    spec = with_sizes(spec, chosen.get(spec.name))
    if other is None:
        return with_sizes(spec, usual[0].get(spec.name))
    spec = with_sizes(spec, in_layout_of(spec, with_sizes(other, usual[1].get(other.name))))
    return replace(with_sizes(spec, usual[0].get(spec.name)), image=spec.image or other.image)


def make_trials(comparison: Comparison, size: int | None = None) -> Trials:
    """`size` is the rows a run, where that is free."""
    reference, candidate, samples = comparison.reference, comparison.candidate, comparison.samples
    interfaces, shapes = comparison.interfaces, comparison.shapes
    session = reference.session
    if samples is not None:
        fixed = (
            fixed_rows(other) if len(other.shape or ()) == len(spec.shape or ()) else 1
            for spec, other in interfaces.inputs
            if other is not None and spec.shape and fixed_rows(spec) is None
        )
        rows = next(filter(None, fixed), None)
        runs = plan_runs(session, samples, rows or size)
        if rows and runs.size > rows:  # Its rows affect each other, so both must see the same ones.
            runs = plan(session.inputs, samples, rows)
        firsts = range(0, runs.count, max(runs.size, 1))
        return Trials(interfaces, False, runs.count, firsts, runs.batch)

    outcomes: list[str | None] = []
    tried: list[tuple[Tensors, Tensors]] = []

    def attempt(feeds: Tensors) -> Tensors:
        try:
            outputs = session.run(interfaces.feeds(feeds)[0])
        except NormfoldError as error:
            outcomes.append(str(error).rstrip("."))
            raise
        outcomes.append(None)
        tried.append((feeds, outputs))
        return outputs

    batches: list[Batch] = []
    expected: list[Tensors] = []
    usual = usual_shapes(reference.model), usual_shapes(candidate.model)
    for chosen in shapes or [{}]:
        specs = [_to_generate(spec, other, chosen, usual) for spec, other in interfaces.inputs]
        for feeds in generate(specs, attempt):
            batches.append(replace(plan(session.inputs, feeds, None).batch(0), feeds=feeds))
            expected.append(next(outputs for given, outputs in tried if given is feeds))
    counts = [batch.count for batch in batches]
    starts = [sum(counts[:index]) for index in range(len(counts))]
    failure = None
    if outcomes and all(outcomes):
        failure = f"The reference does not run on generated inputs. {outcomes[0]}"
    return Trials(interfaces, True, sum(counts), starts, batches.__getitem__, failure, expected)
