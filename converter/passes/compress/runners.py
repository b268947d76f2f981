"""Sessions that are tuned for speed: what they compute only guides compression."""

from collections.abc import Collection, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner
from normfold.runtime.engines.emulation import widen
from normfold.runtime.engines.ort import exact_runner, open_session, session_options, session_runner
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.values import operands
from normfold.runtime.graph.walk import backward_slice
from normfold.runtime.training.tape import Tape


def backward_runner(
    model: ir.Model, tape: Tape, slope: ir.Value, outputs: Sequence[ir.Value]
) -> Runner:
    """Takes the model apart. The runner is fed the model's inputs and the tape's `slope`."""
    graph = model.graph
    graph.extend(tape.nodes)
    for value in {x for node in tape.nodes for x in operands(node) if x.const_value}:
        if not value.is_initializer():
            graph.register_initializer(value)
    graph.inputs.append(slope)
    graph.outputs[:] = outputs
    needed = set(backward_slice(list(graph), graph.outputs))
    graph.remove([node for node in graph if node not in needed], safe=True)
    make_names_unique(model)
    return _tuned(model)


def watching_runner(model: ir.Model, names: Collection[str]) -> Runner:
    """Gives the named tensors of the main graph, in float32, but for those that are inputs."""
    copy = model.clone()
    widen(copy)
    computed = [y for node in copy.graph for y in node.outputs if y.name in names]
    if not computed:
        return lambda feeds: {}
    copy.graph.outputs[:] = computed
    RemoveUnusedNodesPass()(copy)
    try:
        return _tuned(copy)
    except NormfoldError:
        return exact_runner(model, extra_outputs=list(names))


def _tuned(model: ir.Model) -> Runner:
    options = session_options(optimise=True)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return session_runner(open_session(model, optimise=True, options=options))
