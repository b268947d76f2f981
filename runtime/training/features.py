"""Computing one tensor of a model for many samples, once, for a new head to be fitted to."""

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.cores import cores
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress
from normfold.runtime.graph.walk import backward_slice
from normfold.runtime.training.chunks import stack_runs
from normfold.runtime.training.dataset import Dataset, batches
from normfold.runtime.training.executor import Executor, Phase
from normfold.runtime.training.workers import MAX_WORKERS

_RUNS_A_WORKER = 4
"""A larger batch would be no faster, and the last one is filled with samples already done."""


class OverflowingError(NormfoldError):
    """The features of a sample are not finite."""


def compute_rows(
    model: ir.Model, data: Dataset, indices: Array, batch_size: int, progress: Progress | None
) -> Array:
    """The one output of a working copy for these samples, as [sample, value]."""
    enough = _RUNS_A_WORKER * min(cores(), MAX_WORKERS)
    graph, size = model.graph, data.batch_size(min(batch_size, enough), len(indices))
    values = {str(value.name): value for value in graph.inputs}
    inputs, runs = [values[name] for name in data.rows], size // data.per_run
    chunks = runs // stack_runs(graph, inputs, runs)
    phase = Phase(inputs, backward_slice(list(graph), graph.outputs), list(graph.outputs))
    shared = {values[name]: array for name, array in data.common.items()}
    executor = Executor([phase], graph.opset_imports, chunks, {}, shared, {})
    result = executor[graph.outputs[0]].reshape(size, -1)
    rows, done = np.empty((len(indices), result.shape[1]), np.float32), 0
    for batch in batches(indices, size):
        data.read_into(batch.indices, {name: executor[values[name]] for name in data.rows})
        executor.run(0)
        if not (sound := np.isfinite(result).all(1)).all():
            raise OverflowingError(
                f"The features of {data.name(batch.indices[sound.argmin()])} are not finite. "
                "Check that the samples are scaled as the model expects."
            )
        rows[done : done + batch.fresh] = result[: batch.fresh]
        done += batch.fresh
        if progress is not None:
            progress(done, len(indices))
    return rows
