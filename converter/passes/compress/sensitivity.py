"""How much an error in each output channel of each layer adds to the square of the loss.

That is the square of the gradient of a random projection of the outputs, summed over places.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.loss import Damage, judged_tensors
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress.matrices import Matrix
from normfold.converter.passes.compress.runners import backward_runner
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.values import fixed_shape, op
from normfold.runtime.graph.walk import backward_slice, values_of
from normfold.runtime.samples.batching import Batch
from normfold.runtime.training.gradients import GRADIENTS, differentiate
from normfold.runtime.training.tape import Grads, Tape, shape

_RUNS = 12


def find_sensitivities(
    model: ir.Model, matrices: Sequence[Matrix], runs: Sequence[Batch]
) -> list[Array | None]:
    """For each matrix, by output channel; None where no gradient reaches it."""
    some = list(runs[:_RUNS])
    some = [run for run in some if _shapes(run) == _shapes(some[0])]
    names = [str(node.outputs[0].name) for matrix in matrices for node in matrix.readers]
    axes = {str(x.node.outputs[0].name): x.out_axis for m in matrices for x in m.layers}
    try:
        squares = _squared_gradients(model, {name: axes.get(name, -1) for name in names}, some)
    except NormfoldError:
        squares = {}

    def total(matrix: Matrix) -> Array | None:
        found = np.zeros(matrix.outputs)
        for name in (str(node.outputs[0].name) for node in matrix.readers):
            if name in squares:  # Any row of a table may be the one that is looked up.
                found += squares[name] if name in axes else squares[name].mean() / len(found)
        return found if found.any() and np.isfinite(found).all() else None

    return list(map(total, matrices))


def _shapes(run: Batch) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in run.feeds.items()}


def _squared_gradients(
    model: ir.Model, axes: dict[str, int], runs: Sequence[Batch]
) -> dict[str, Array]:
    """Of the tensors in `axes`, summed over all but the axis given there."""
    parts = list(dict.fromkeys(name for names in judged_tensors(model).values() for name in names))
    model = model.clone()
    retype(model, TO_FLOAT32)
    canonicalise(model, _shapes(runs[0]))
    graph, values = model.graph, {value.name: value for value in values_of(model.graph)}
    ends = [values[name] for name in parts if name in values and _is_fixed(values[name])]
    starts = [values[name] for name in axes if name in values and _is_fixed(values[name])]
    if not (ends and starts):
        return {}
    sizes = _signal_sizes(model, [str(end.name) for end in ends], runs)

    b = Builder(graph, "#projection", inferring=True)
    joined = b.op("Concat", *(b.op("Reshape", end, [-1]) for end in ends), axis=0)
    slope = ir.val("#slope", ir.DataType.FLOAT, shape(joined))
    forward = backward_slice(list(graph), [joined])
    rules = {node: _no_gradient for node in forward if op(node) not in GRADIENTS}
    tape = differentiate(forward, starts, joined, slope, rules)
    results = {
        str(y.name): tape.op("Identity", tape.gradients[y], name=f"#{y.name}", like=y)
        for y in starts
        if y in tape.gradients
    }
    if not results:
        return {}
    run, rng = backward_runner(model, tape, slope, list(results.values())), np.random.default_rng(0)
    weights = np.repeat(1 / sizes, [np.prod(shape(end), dtype=int) for end in ends])
    squares: dict[str, Array] = {}
    for batch in runs:
        signs = (weights * rng.choice([-1, 1], len(weights))).astype(np.float32)
        gradients = run({**batch.feeds, "#slope": signs})
        for name in results:
            found = np.moveaxis(gradients[f"#{name}"], axes[name], 0)
            found = found.reshape(len(found), -1)
            squares[name] = squares.get(name, 0.0) + np.vecdot(found, found) / np.float64(len(runs))
    return squares


def _is_fixed(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and bool(fixed_shape(value))


def _signal_sizes(model: ir.Model, names: Sequence[str], runs: Sequence[Batch]) -> Array:
    """What the loss divides each tensor's difference by, for one run."""
    run, damage = exact_runner(model, extra_outputs=names), {name: Damage() for name in names}
    for batch in runs:
        tensors = run(batch.feeds)
        for name, sums in damage.items():
            sums.add(tensors[name], tensors[name], batch)
    return np.sqrt([(sums.signal or 1) / len(runs) for sums in damage.values()])


def _no_gradient(tape: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return (None,) * len(node.inputs)
