"""One emulation in which each node's rounding can be switched off from run to run.

A search tries hundreds of choices of float32 ops. Building a model for each would cost many times
as much as running it.
"""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.bounds import fit_constants
from normfold.converter.passes.half.operands import half_inputs, half_outputs
from normfold.converter.passes.half.rehearsal import Candidate
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder, builder_after, builder_before
from normfold.runtime.graph.edits import make_names_unique

_SWITCH = "#rounds.{}"


class Switchboard:
    """For a float32 model without branches or loops, in which `nodes` would be float16."""

    def __init__(self, model: ir.Model, nodes: Sequence[ir.Node]) -> None:
        copy = model.clone()
        twins = dict(zip(model.graph, copy.graph, strict=True))
        self._switches = {node: _SWITCH.format(at) for at, node in enumerate(nodes)}
        rounded: dict[ir.Value, ir.Value] = {}
        for node, name in self._switches.items():
            twin, switch = twins[node], ir.val(name, ir.DataType.BOOL, ())
            copy.graph.inputs.append(switch)
            fit_constants(twin)
            for slot in half_inputs(twin):
                x = twin.inputs[slot]
                assert x is not None
                b = builder_before(twin)
                if x not in rounded:
                    rounded[x] = _round(b, x)
                twin.replace_input_with(slot, b.op("Where", switch, rounded[x], x, like=x))
            for y in [twin.outputs[slot] for slot in half_outputs(twin)]:
                if not y.name:  # An optional output that is left out.
                    continue
                b, uses = builder_after(y), y.uses()
                near = _round(b, y)
                chosen = b.op("Where", switch, near, y, like=y)
                rounded[chosen] = near
                for user, slot in uses:
                    user.replace_input_with(slot, chosen)
                if y.is_graph_output():
                    chosen.name, y.name = y.name, chosen.name
                    copy.graph.outputs[:] = [chosen if v is y else v for v in copy.graph.outputs]
        make_names_unique(copy)
        self._run = exact_runner(copy, rounding=True)

    def __call__(self, kept: Collection[ir.Node]) -> Candidate:
        """The emulation with these nodes in float32."""
        switches = {name: np.array(node not in kept) for node, name in self._switches.items()}
        return Candidate(None, lambda feeds: self._run({**feeds, **switches}))


def _round(b: Builder, x: ir.Value) -> ir.Value:
    """The emulation turns this into a float32 tensor that holds the rounded numbers."""
    half = b.op("Cast", x, to=ir.DataType.FLOAT16)
    half.type = ir.TensorType(ir.DataType.FLOAT16)
    return half
