"""Cutting any number of samples into runs that a model accepts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows, Samples
from normfold.runtime.graph.interface import TensorSpec, format_shape, shape_fits


@dataclass(frozen=True)
class Batch:
    """One run. Its first `count` rows are samples; any further ones, up to `size`, are padding.

    `size` is 0 where the inputs have no batch axis, and the run is one sample.
    """

    feeds: dict[str, Array]
    count: int
    size: int


@dataclass(frozen=True)
class Plan:
    """`steps` gives the rows of each input in one run, or says that it has no batch axis and goes
    in one `stacked` entry at a time, or `whole` each time."""

    samples: Samples
    steps: dict[str, int | Literal["stacked", "whole"]]
    count: int
    size: int
    padded: bool

    def __len__(self) -> int:
        return -(-self.count // max(self.size, 1))

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(index) for index in range(len(self)))

    def batch(self, index: int) -> Batch:
        feeds = {}
        for name, step in self.steps.items():
            rows = self.samples[name]
            if step == "whole":
                array = rows[...]
            elif step == "stacked":
                array = rows[index : index + 1][0]
            else:
                array = rows[index * step : (index + 1) * step]
                if self.padded and len(array) < step:
                    array = array[np.arange(step) % len(array)]
            feeds[name] = np.asarray(array, order="C")
        count = min(self.size, self.count - index * self.size) or 1
        return Batch(feeds, count, self.size if self.padded or not self.size else count)


def fixed_rows(spec: TensorSpec) -> int | None:
    return spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else None


def _stacked(spec: TensorSpec, rows: Rows) -> bool:
    return spec.shape is not None and len(rows.shape) == len(spec.shape) + 1


def _one_vector(spec: TensorSpec, rows: Rows) -> bool:
    """Its numbers are one sample's, as in the many Core ML models that have no batch axis."""
    return len(rows.shape) == 1 and rows.shape[0] > 1 and tuple(spec.shape or ()) == rows.shape


def plan(specs: Sequence[TensorSpec], samples: Samples, size: int | None) -> Plan:
    """A fixed batch size rules. A dynamic one takes `size` rows a run, or all if that is None."""
    listed = [spec for spec in specs if samples[spec.name].shape]
    if all(_one_vector(spec, samples[spec.name]) for spec in listed):
        return Plan(samples, {spec.name: "whole" for spec in specs}, 1, 0, False)
    lengths = {spec.name: samples[spec.name].shape[0] for spec in listed}

    def runs(spec: TensorSpec) -> float:
        step = 1 if _stacked(spec, samples[spec.name]) else fixed_rows(spec)
        return lengths[spec.name] / step if step else 1

    # The input that needs the most runs, or else has the most data, sets the pace.
    misfits = [spec for spec in listed if not shape_fits(samples[spec.name].shape, spec.shape)]
    if misfits:
        leader = max(misfits, key=runs)
    else:
        leader = max(listed, key=lambda spec: np.prod(samples[spec.name].shape))
    count, step = lengths[leader.name], fixed_rows(leader)
    if count == 0:
        raise NormfoldError(f"Input '{leader.name}' has no samples.")
    if _stacked(leader, samples[leader.name]):
        step = 0
    elif step is None:
        tied = any(fixed_rows(spec) == count for spec in listed)
        flat = len(samples[leader.name].shape) == 1
        step = count if size is None or tied or flat else min(size, count)
    result = Plan(samples, {}, count, step, fixed_rows(leader) is not None)

    for spec in specs:
        rows, own = samples[spec.name], fixed_rows(spec)
        length = lengths.get(spec.name)
        if _stacked(spec, rows) and length == len(result):
            result.steps[spec.name] = "stacked"
        elif not _stacked(spec, rows) and length == count and own in (None, step):
            result.steps[spec.name] = step or 1
        elif not _stacked(spec, rows) and own and length == own * len(result):
            result.steps[spec.name] = own
        elif shape_fits(rows.shape, spec.shape):
            result.steps[spec.name] = "whole"
        else:
            raise NormfoldError(
                f"The inputs hold different numbers of samples: '{leader.name}' has {count}, but "
                f"'{spec.name}' has shape {format_shape(rows.shape)}."
            )
    return result


def plan_steps(specs: Sequence[TensorSpec], samples: Samples) -> Plan:
    """Runs for a model with state. A free first axis is not cut, and a fixed one never padded."""
    runs = plan(specs, samples, None)
    if runs.count % max(runs.size, 1):
        raise NormfoldError(
            f"The model has state, and takes {runs.size} rows a step, so give a multiple of "
            f"{runs.size}, not {runs.count}: padding would end up in the state."
        )
    return runs
