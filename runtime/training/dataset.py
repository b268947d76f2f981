"""Samples in shuffled batches of one size, read from disk as they are needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Samples
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.samples.batching import plan
from normfold.runtime.samples.read import row_names

_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Minibatch:
    """The first `fresh` samples are new. The rest fill a short last batch with earlier ones."""

    indices: Array
    fresh: int


def batches(order: Array, size: int) -> Iterator[Minibatch]:
    for start in range(0, len(order), size):
        indices = order.take(range(start, start + size), mode="wrap")
        yield Minibatch(indices, min(size, len(order) - start))


class Dataset:
    """One run of the model takes `per_run` samples, as inputs of the given `shapes`.

    Inputs that are the same for every sample are `common`.
    """

    def __init__(self, specs: Sequence[TensorSpec], samples: Samples) -> None:
        runs = plan(specs, samples, 1)
        self.count, self.per_run = runs.count, max(runs.size, 1)
        self.first_run = runs.batch(0).feeds
        self.shapes = {name: array.shape for name, array in self.first_run.items()}
        self.common = {n: self.first_run[n] for n, step in runs.steps.items() if step == "whole"}
        self.rows = {name: samples[name] for name in runs.steps if name not in self.common}
        for name, rows in self.rows.items():
            if rows.shape[0] != self.count:
                raise NormfoldError(
                    f"Input '{name}' has {rows.shape[0]} rows for {self.count} samples. "
                    "Give each input one row a sample."
                )

    def batch_size(self, wanted: int, available: int) -> int:
        """The nearest that is a whole number of runs."""
        return -(-min(wanted, available) // self.per_run) * self.per_run

    def read(self, indices: Array) -> dict[str, Array]:
        feeds = {name: np.asarray(rows[indices]) for name, rows in self.rows.items()}
        for name, array in feeds.items():  # The reader refuses NaN and +∞, but not −∞.
            if not (sound := np.isfinite(array).reshape(len(array), -1).all(1)).all():
                culprit = self.name(indices[sound.argmin()])
                raise NormfoldError(f"Input '{name}' is not finite in {culprit}.")
        return feeds

    def read_into(self, indices: Array, arrays: Mapping[str, Array]) -> None:
        """Fill an array for each input, a few samples at a time: reading makes several copies."""
        step = max(len(indices) * _READ_BYTES // max(sum(a.nbytes for a in arrays.values()), 1), 1)
        for start in range(0, len(indices), step):
            for name, part in self.read(indices[start : start + step]).items():
                arrays[name].reshape(len(indices), *part.shape[1:])[start : start + step] = part

    def name(self, index: int) -> str:
        files = row_names(self.rows)
        return f"sample {index}" + (f" ('{files[index]}')" if files else "")
