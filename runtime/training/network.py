"""A model made ready to run forward and backward on batches of one size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import attribute, operands
from normfold.runtime.graph.walk import backward_slice
from normfold.runtime.training.chunks import stack_runs
from normfold.runtime.training.convolution.layers import FusedConv, fuse_convolutions
from normfold.runtime.training.convolution.max_pool import FusedPool
from normfold.runtime.training.dataset import Dataset
from normfold.runtime.training.executor import Call, Executor, Phase
from normfold.runtime.training.gradients import differentiate
from normfold.runtime.training.norms import Chooser, FusedNorm
from normfold.runtime.training.parameters import is_norm
from normfold.runtime.training.rules.layout import ROW_FACTORS
from normfold.runtime.training.tape import Rule, shape


@dataclass(frozen=True)
class Embeddings:
    """Options of lookup tables, by the name of the weight."""

    padding_index: Mapping[str, int] = field(default_factory=dict)
    scale_by_frequency: Collection[str] = ()


class Network:
    """`model` is a float32 working copy for one run, in which the `parameters` are inputs.

    With `trainable`, its one output can be differentiated; without, it runs as far as its last
    norm. `state` holds every parameter, the `weights` that get `gradients` before the statistics,
    and `parameters` and `named_gradients` are views by name.
    """

    def __init__(
        self,
        model: ir.Model,
        parameters: Mapping[str, Array],
        data: Dataset,
        batch_size: int,
        *,
        trainable: bool,
        embeddings: Embeddings | None = None,
    ) -> None:
        graph, self.batch_size, self._data = model.graph, batch_size, data
        values = {str(value.name): value for value in graph.inputs}
        self._inputs = {name: values[name] for name in data.rows}
        runs = batch_size // data.per_run
        chunks = runs // stack_runs(graph, list(self._inputs.values()), runs)

        norms = [n for n in graph if is_norm(n) and operands(n)[1].name in parameters]
        statistics = {value.name for node in norms for value in operands(node)[3:]}
        names = sorted((n for n in parameters if values[n].uses()), key=statistics.__contains__)
        arrays = {name: parameters[name] for name in names}
        self.state = np.zeros(sum(array.size for array in arrays.values()), np.float32)
        self.parameters = split_like(self.state, arrays)
        for name, view in self.parameters.items():
            view[...] = arrays[name]
        weights = {name: array for name, array in arrays.items() if name not in statistics}
        self.weights = self.state[: sum(array.size for array in weights.values())]
        self.gradients = np.zeros_like(self.weights)
        self.named_gradients = split_like(self.gradients, weights)

        if not trainable:
            graph.outputs.clear()  # A norm whose result is an output could not take in its neuron.
        fused = {n: FusedNorm(n, chunks, self.parameters, self.named_gradients) for n in norms}
        self.norms = list(fused.values())
        self._calls = {node: Call(norm.forward) for node, norm in fused.items()}
        self._shared = {values[n]: a for n, a in (self.parameters | data.common).items()}
        self._totals: dict[ir.Value, Array] = {}
        self._lookups: list[tuple[list[ir.Value], Array, Array]] = []
        self._padding_rows: list[Array] = []

        self._output = graph.outputs[0] if trainable else None
        ends = list(graph.outputs) if trainable else [node.outputs[0] for node in norms]
        nodes, inputs = backward_slice(list(graph), ends), list(self._inputs.values())
        convolutions = fuse_convolutions(nodes, chunks, self._shared, self.named_gradients)
        self._calls |= {node: layer.forward() for node, layer in convolutions.items()}
        if self._output is None:
            phases = [Phase(inputs, nodes, [])]
        else:
            self._scale_rows(values, embeddings or Embeddings())
            self._dy = ir.val("normfold.dy", ir.DataType.FLOAT, shape(self._output))
            layers: dict[ir.Node, FusedNorm | FusedConv | FusedPool] = {**fused, **convolutions}
            rules = {node: partial(layer.rule, self._calls) for node, layer in layers.items()}
            backward = self._differentiate(nodes, rules, [values[name] for name in weights])
            indices = [v for lookups, _, _ in self._lookups for v in lookups]
            phases = [Phase(inputs, nodes, [*ends, *indices]), Phase([self._dy], backward, [])]
        self._executor = Executor(
            phases, graph.opset_imports, chunks, self._calls, self._shared, self._totals
        )

    def require_variance(self, samples: int, remedy: str) -> None:
        """Refuse to take statistics from batches of so few samples that they have no variance."""
        for norm in self.norms:
            if norm.layout.per_channel * min(samples, self.batch_size) < 2 * self.batch_size:
                raise NormfoldError(
                    f"Norm '{norm.name}' sees one value a channel in a batch, which has no "
                    f"variance. Give more samples in larger batches, or {remedy}."
                )

    def forward(self, indices: Array, choose: Chooser) -> None:
        """Run these samples as a batch. `choose` gives each norm its statistics."""
        for norm in self.norms:
            norm.choose = choose
        self._data.read_into(indices, {n: self._executor[v] for n, v in self._inputs.items()})
        self._executor.run(0)

    @property
    def output(self) -> Array:
        """[sample, value] after `forward`, until `backward`."""
        assert self._output is not None
        return self._executor[self._output].reshape(self.batch_size, -1)

    def backward(self, dy: Array) -> None:
        """Fill `gradients`, given the gradient of the output."""
        for lookups, rows, factors in self._lookups:
            picked = np.concatenate([self._executor[value].ravel() for value in lookups])
            factors[...] = rows / np.bincount(picked % len(rows), minlength=len(rows)).clip(1)
        self._executor[self._dy].reshape(dy.shape)[...] = dy
        self._executor.run(1)

    def update(self, step: Callable[[Array, Array], None]) -> None:
        """Let `step` change the weights by their gradients. Padding rows stay as they are."""
        kept = [row.copy() for row in self._padding_rows]
        step(self.weights, self.gradients)
        for row, values in zip(self._padding_rows, kept, strict=True):
            row[...] = values

    def _differentiate(
        self, nodes: Sequence[ir.Node], rules: Mapping[ir.Node, Rule], weights: list[ir.Value]
    ) -> list[ir.Node]:
        assert self._output is not None
        tape = differentiate(nodes, weights, self._output, self._dy, rules)
        order = list(tape.nodes)
        for weight in filter(tape.gradients.__contains__, weights):
            # Summed where it is made, a gradient is never held once for each chunk.
            maker = tape.gradients[weight].producer()
            total = tape.op("Identity", tape.gradients[weight], like=weight)
            order.insert(0 if maker is None else order.index(maker) + 1, tape.nodes[-1])
            self._totals[total] = self.named_gradients[str(weight.name)]
        results = [*self._totals, *(node.outputs[0] for node in order if node in self._calls)]
        if not results:
            raise NormfoldError(
                f"Nothing can be trained: no gradient flows from output '{self._output.name}' "
                "to a weight. Pick an output with logits by --target."
            )
        return backward_slice(order, results)

    def _scale_rows(self, values: Mapping[str, ir.Value], embeddings: Embeddings) -> None:
        """Counts span the whole batch, so they reach each chunk as a shared vector of factors."""
        tables = {
            name: [n for n in values[name].consumers() if _looks_up(n, values[name])]
            for name in self.named_gradients
        }
        for name in dict.fromkeys([*embeddings.padding_index, *embeddings.scale_by_frequency]):
            if not tables.get(name):
                known = ", ".join(f"'{name}'" for name, nodes in tables.items() if nodes)
                raise NormfoldError(
                    f"'{name}' is not an embedding that is being trained; "
                    + (f"those are {known}." if known else "there is none (is params 'all'?).")
                )
            table = self.parameters[name]
            rows = np.ones(len(table), np.float32)
            if (padding := embeddings.padding_index.get(name)) is not None:
                if not -len(table) <= padding < len(table):
                    raise NormfoldError(f"'{name}' has {len(table)} rows, so no row {padding}.")
                rows[padding] = 0
                self._padding_rows.append(table[padding, ...])
            factors = ir.val(f"normfold.factors.{name}", ir.DataType.FLOAT, rows.shape)
            self._shared[factors] = rows.copy()
            for node in tables[name]:
                node.meta[ROW_FACTORS] = factors
            if name in embeddings.scale_by_frequency:
                indices = [operands(node)[1] for node in tables[name]]
                if any(v.const_value is not None or v in self._shared for v in indices):
                    raise NormfoldError(f"The lookups of '{name}' do not depend on the samples.")
                self._lookups.append((indices, rows, self._shared[factors]))


def _looks_up(node: ir.Node, table: ir.Value) -> bool:
    return node.op_type == "Gather" and node.inputs[0] is table and not attribute(node, "axis", 0)


def split_like(flat: Array, like: Mapping[str, Array]) -> dict[str, Array]:
    """Views of consecutive parts of a vector, with the names and shapes of other arrays."""
    ends = np.cumsum([array.size for array in like.values()], dtype=int)
    pairs = zip(like.items(), ends, strict=True)
    return {name: flat[end - a.size : end].reshape(a.shape) for (name, a), end in pairs}
