"""Telling the results of a float16 model from what an overflow leaves behind.

An overflow need not end as infinity or NaN: x / inf is 0. So wherever one is possible, the model is
run again in float32, with a watch on every tensor that the file holds in float16.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.float16 import ACCUMULATING, ACCUMULATOR_LIMIT, LARGEST
from normfold.runtime.graph.ops import MOVES_DATA
from normfold.runtime.graph.safe_inputs import SafeInputs, format_range
from normfold.runtime.graph.values import op
from normfold.runtime.graph.walk import subgraphs

_NO_LARGER = MOVES_DATA | set("Abs Constant MaxPool Neg Relu Sigmoid Softmax Tanh Where".split())
_SPOILT = 0.02  # Of a number's own size plus the median's: the limit of the precision check.


def overflow_limits(graph: ir.Graph, on_device: bool) -> dict[ir.Value, float]:
    """The limit of each float16 tensor that can be larger than all that it is made from.

    `on_device`, sums of products have the Neural Engine's lower one.
    """
    return {
        value: ACCUMULATOR_LIMIT if on_device and op(node) in ACCUMULATING else LARGEST
        for node in graph
        if op(node) not in _NO_LARGER
        for value in node.outputs
        if value.name and value.type == ir.TensorType(ir.DataType.FLOAT16)
    }


class Watch:
    """Runs a model in float32, and sees how near some of its tensors come to their limits."""

    def __init__(self, model: ir.Model, limits: Mapping[ir.Value, float]) -> None:
        self.blind = any(map(subgraphs, model.graph))
        """Whether the model has branches or loops, whose inside is not watched."""
        named = {value.name: limit for value, limit in limits.items()}
        copy = model.clone()
        b = Builder(copy.graph)
        self._ends: dict[str, float] = {}
        for value in [v for node in copy.graph for v in node.outputs if v.name in named]:
            for kind in ("ReduceMax", "ReduceMin"):
                end = b.move_after(value).op(kind, value, name=f"{value.name}#{kind}", keepdims=0)
                end.type = value.type
                copy.graph.outputs.append(end)
                self._ends[str(end.name)] = named[value.name]
        self._run = exact_runner(copy)

    def run(self, feeds: Tensors) -> tuple[dict[str, Array], float]:
        """The outputs, and the largest share of its limit that a tensor takes.

        What is infinite in float32 too, such as a mask, is passed over.
        """
        outputs = self._run(feeds)
        shares = np.array([abs(outputs.pop(name)) / limit for name, limit in self._ends.items()])
        return outputs, float(shares[np.isfinite(shares)].max(initial=0))


def loses_numbers(actual: Tensors, exact: Tensors) -> bool:
    """Whether an output is NaN or infinite where float32 gives a number."""
    for name in actual.keys() & exact.keys():
        if _is_float(a := actual[name]) and _is_float(e := exact[name]):
            expected = np.isfinite(e) if a.shape == e.shape else np.isfinite(e).all()
            if (expected & ~np.isfinite(a)).any():
                return True
    return False


def _is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def differs(actual: Tensors, exact: Tensors) -> bool:
    """Whether some output is further from float32's than rounding would put it."""
    for name in actual.keys() & exact.keys():
        a, e = actual[name], exact[name]
        if not _is_float(e) or a.shape != e.shape:
            if not np.array_equal(a, e):
                return True
        elif (finite := np.isfinite(e)).any():
            sizes = np.abs(e[finite])
            usual = np.median(sizes[sizes > 0]) if sizes.any() else 0
            if not (np.abs(a[finite] - e[finite]) <= _SPOILT * (sizes + usual)).all():
                return True
    return False


def refusing_overflow(
    execute: Runner, ranges: SafeInputs, read: Callable[[], ir.Model], on_device: bool
) -> Runner:
    """`execute`, but it raises rather than return outputs that an overflow has spoilt.

    A run with inputs inside `ranges` and finite outputs costs one pass over each. Any other is
    repeated in float32, on the model that `read` returns.
    """
    infinite_by_design: set[str] = set()

    @functools.cache
    def watch() -> Watch | None:
        try:
            model = read()
            return Watch(model, overflow_limits(model.graph, on_device))
        except NormfoldError:  # Its graph cannot be read back, or only its own engine runs it.
            return None

    def run(feeds: Tensors) -> dict[str, Array]:
        outputs = execute(feeds)
        outside = [
            name
            for name, (low, high) in ranges.items()
            if (x := feeds.get(name)) is not None and x.size
            if not low <= float(x.min()) <= float(x.max()) <= high
        ]
        odd = [
            name
            for name, y in outputs.items()
            if name not in infinite_by_design and _is_float(y) and not np.isfinite(y).all()
        ]
        if not (outside or odd):
            return outputs
        if (again := watch()) is None:
            spoilt = bool(outside and odd)
        else:
            exact, share = again.run(feeds)
            suspect = share > 1 or (again.blind and bool(outside))
            spoilt = loses_numbers(outputs, exact) or (suspect and differs(outputs, exact))
        if spoilt:
            raise NormfoldError(_overflow_message(feeds, ranges, outside))
        if not outside:
            infinite_by_design.update(n for n in odd if not np.isnan(outputs[n]).any())
        return outputs

    return run


def _overflow_message(feeds: Tensors, ranges: SafeInputs, outside: Sequence[str]) -> str:
    found = []
    for name in outside or [name for name, x in feeds.items() if _is_float(x) and x.size]:
        span = format_range([float(feeds[name].min()), float(feeds[name].max())])
        safe = f", and its safe range is {format_range(ranges[name])}" if name in ranges else ""
        found.append(f" Input '{name}' runs from {span}{safe}.")
    return (
        f"Float16 overflowed on these inputs, so there is no result.{''.join(found)} Scale the "
        "inputs as in training, or convert again with such samples as --inputs, or with "
        "--precision fp32."
    )
