"""Writing each spelt-out neuron in its own ONNX form, which is the one that runs fastest."""

import onnx_ir as ir

from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.neurons import NEURONS

_WORTH_IT = ("gelu", "hard_sigmoid", "hard_swish", "relu", "relun", "silu")
"""The others are one op amid scales and shifts, which folding deals with."""


def respell_neurons(graph: ir.Graph) -> None:
    for x in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        # ONNX Runtime lacks most of these ops in other types.
        if x.graph is None or x.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            continue
        match = match_neuron(x, only_reader=False)
        if match is None or (neuron := match.neuron).name not in _WORTH_IT:
            continue
        form = NEURONS[neuron.name].onnx(*neuron.coefficients())
        if [step.op for step in form] != [node.op_type for node in match.nodes]:
            supersede(match.output, neuron.to_onnx(builder_before(match.nodes[-1]), x))
