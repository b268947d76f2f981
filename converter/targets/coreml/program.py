"""Building the MIL program of a graph, node by node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes, state
from normfold.converter.targets.coreml.control_flow import CONTROL_FLOW
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.converter.targets.coreml.mil import Unsupported, Var
from normfold.converter.targets.coreml.names import name_variables
from normfold.converter.targets.coreml.ops import activations
from normfold.converter.targets.coreml.ranks import Packed, is_high, lower_packed
from normfold.converter.targets.coreml.repack import repack
from normfold.converter.targets.coreml.validation import check_program, check_result
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import apple
from normfold.runtime.graph import values
from normfold.runtime.graph.features import Features
from normfold.runtime.graph.interface import ALIAS_KEY, TensorSpec, describe
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant
from normfold.runtime.graph.walk import captured, values_of

_NATIVE_NEURONS = ("silu", "gelu", "hard_swish", "hard_sigmoid", "relun", "relu", "softsign")
"""Neurons that exporters spell in several nodes, and that Core ML runs as one or two ops."""


@dataclass(frozen=True)
class Program:
    """`inputs` and `outputs` are the variables of the graph's own, in its order."""

    mil: Any
    inputs: list[Var]
    outputs: list[Var]
    renamed: dict[str, str]


def build_program(
    graph: ir.Graph,
    version: int,
    classifier: tuple[int, Sequence[str] | Sequence[int]] | None,
    pairs: Mapping[str, str],
    features: Features,
) -> Program:
    """`classifier` is the position of the output that holds the scores, and the class names.

    `pairs` are the inputs and outputs that become state.
    """
    language = mil.language()
    specs = [describe(value) for value in graph.inputs]
    placeholders = {
        f"input_{i}": state.placeholder(spec)
        if spec.name in pairs
        else _placeholder(spec, version, features)
        for i, spec in enumerate(specs)
    }
    with language.Function(placeholders, apple.coremltools().target(version)) as function:
        inputs = list(function.inputs.values())
        variables = {
            value: _received(state.read(x), spec, features)
            for value, x, spec in zip(graph.inputs, inputs, specs, strict=True)
        }
        _lower_graph(graph, variables)
        outputs: list[Var] = []
        for value in graph.outputs:
            x = _variable(value, variables)
            x = language.Builder.squeeze(x=x, axes=[0]) if value.name in features.unbatched else x
            x = mil.cast(x, np.float16) if value.name in features.halves else x
            outputs.append(_returned(x, outputs, version))
        state.write(graph, pairs, inputs, outputs)
        function.set_outputs(outputs)
        repack(graph, function)
    program = language.Program()
    program.add_function("main", function)
    passes = language.passes.pass_registry.PASS_REGISTRY
    passes["common::dead_code_elimination"](program)
    passes["nn_backend::handle_unused_inputs"](program)
    with function:  # Apple's serialiser looks for `classify` only in the last place.
        labels = [] if classifier is None else _classify(outputs, *classifier)
        if classifier is not None and graph.outputs[classifier[0]].name == features.dictionary:
            outputs[classifier[0]] = labels[1]  # An app knows the scores as the dictionary alone.
        seen = zip(graph.outputs, outputs, strict=True)
        shown = [*labels, *(x for value, x in seen if value.name not in pairs.values())]
        function.set_outputs(list(dict.fromkeys(shown)))

    interface = dict(zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True))
    names = features.label or "classLabel", features.dictionary or "classLabel_probs"
    wishes = {var: name for var, name in zip(labels, names, strict=False) if var not in interface}
    renamed = _name(function, interface, variables, wishes)
    function._input_dict = {var.name: var for var in inputs}  # It is keyed by the names of before.
    check_program(program)
    return Program(program, inputs, outputs, renamed)


def _name(
    function: Any,
    interface: dict[Var, ir.Value],
    variables: dict[ir.Value, Var],
    wishes: dict[Var, str],
) -> dict[str, str]:
    """Each tensor lends its name to one variable; inputs and outputs have the first claim."""
    originals: dict[Var, str] = {}
    used: set[str] = set()
    for var, value in (*interface.items(), *((var, value) for value, var in variables.items())):
        if isinstance(var, Packed) or var in originals or var in wishes or not value.name:
            continue
        if value.name not in used:
            originals[var] = value.name
            used.add(value.name)
            if (alias := value.metadata_props.get(ALIAS_KEY)) is not None:
                wishes[var] = alias  # An app may know the model by the names of its last file.
        elif var in interface:
            wishes[var] = f"{value.name}_output"
    return name_variables(function, originals, wishes, [value.name or "" for value in variables])


def _at_interface(held: np.dtype[Any], version: int) -> np.dtype[Any]:
    """Apps pass float32, int32 and, from iOS 16, float16."""
    passable = held.kind != "b" and (held != np.float16 or version >= mil.IOS16)
    return held if passable else np.dtype(np.float32)


def _placeholder(spec: TensorSpec, version: int, features: Features) -> Any:
    assert spec.shape is not None
    language = mil.language()
    shape = [size if isinstance(size, int) else language.get_new_symbol() for size in spec.shape]
    try:
        held = np.dtype(np.float32) if spec.image else mil.held_as(spec.dtype)
    except Unsupported as error:
        raise NormfoldError(f"Cannot write input '{spec.name}' to Core ML: {error}.") from error
    shape = shape[1:] if spec.name in features.unbatched else shape
    held = np.dtype(np.float16) if spec.name in features.halves else held
    return language.Builder.placeholder(shape or [1], mil.mil_type(_at_interface(held, version)))


def _received(x: Var, spec: TensorSpec, features: Features) -> Var:
    if spec.name in features.unbatched:
        x = mil.language().Builder.expand_dims(x=x, axes=[0])
    return mil.cast(x if spec.shape else sizes.reshape(x, []), mil.held_as(spec.dtype))


def _returned(x: Var, earlier: list[Var], version: int) -> Var:
    """An output needs an op and a variable of its own, an axis, and a type that apps can take."""
    x = mil.cast(x if x.rank else sizes.reshape(x, [1]), _at_interface(mil.dtype(x), version))
    if (
        x.op is None
        or x.op.op_type == "read_state"
        or x.val is not None
        or any(x is other for other in earlier)
    ):
        return mil.language().Builder.identity(x=x)
    return x


def _classify(outputs: list[Var], index: int, classes: Sequence[str] | Sequence[int]) -> list[Var]:
    language = mil.language()
    outputs[index] = mil.cast(outputs[index], np.float32)
    labels = [name if isinstance(name, str) else np.int64(name) for name in classes]
    listed = language.Builder.const(val=language.mil_list(labels))
    return list(language.Builder.classify(probabilities=outputs[index], classes=listed))


def _variable(value: ir.Value, variables: dict[ir.Value, Var]) -> Var:
    if value not in variables:
        array = constant(value)
        if array is None:
            raise NormfoldError(f"Nothing in the model computes '{value.name}'.")
        held = mil.held_as(array.dtype)
        if held == np.int32 and not np.can_cast(array.dtype, held):
            array = array.clip(np.iinfo(held).min, np.iinfo(held).max)
        array = np.asarray(array, held)
        variables[value] = (
            Packed(mil.const(array.ravel()), list(array.shape))
            if is_high(value)
            else mil.const(array)
        )
    return variables[value]


def _lower_graph(graph: ir.Graph, variables: dict[ir.Value, Var]) -> None:
    done: set[ir.Node] = set()
    for node in graph:
        if node in done:
            continue
        try:
            results = _lower_neuron(node, variables, done) or _lower_node(node, variables)
            for value, var in results.items():
                if not isinstance(var, Packed):
                    check_result(value, var)
        # The builder has no exception of its own for what it refuses.
        except (Unsupported, AssertionError, LookupError, NotImplementedError, ValueError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise NormfoldError(
                f"Cannot write {node.op_type} node '{source_name(node)}' to Core ML: {reason}. "
                "Convert to .onnx, which keeps the node as it is."
            ) from error
        variables.update(results)


def _lower_body(variables: dict[ir.Value, Var], body: ir.Graph, given: Sequence[Var]) -> list[Var]:
    """A loop whose shapes change is built twice, and the first build's variables are then stale."""
    for graph in (body, *body.subgraphs()):
        for value in values_of(graph):
            variables.pop(value, None)
    variables.update(zip(body.inputs, given, strict=True))
    _lower_graph(body, variables)
    return [_variable(value, variables) for value in body.outputs]


def _lower_neuron(
    node: ir.Node, variables: dict[ir.Value, Var], done: set[ir.Node]
) -> dict[ir.Value, Var]:
    for x in node.inputs:
        var = variables.get(x) if x is not None else None
        if x is None or var is None or isinstance(var, Packed) or not mil.is_float(var):
            continue
        match = match_neuron(x, only_reader=False)
        if match is None or len(match.nodes) == 1 or node not in match.nodes:
            continue
        if any(other.graph is not node.graph for other in match.nodes):
            continue
        if match.neuron.name in _NATIVE_NEURONS:
            done.update(match.nodes)
            return {match.output: activations.apply(match.neuron, var)}
    return {}


def _lower_node(node: ir.Node, variables: dict[ir.Value, Var]) -> dict[ir.Value, Var]:
    if all(map(_is_dropped, node.outputs)):
        return {}
    given = [value for value in node.inputs if node.op_type != "Concat" or not _is_dropped(value)]
    if node.inputs and not given:
        raise Unsupported("its output is empty, and Core ML has no empty tensors")
    inputs = [None if value is None else _variable(value, variables) for value in given]
    if node.op_type in CONTROL_FLOW:
        for value in captured(node):  # A constant that a block made would be seen by no other.
            _variable(value, variables)
        made = CONTROL_FLOW[node.op_type](node, *inputs, lower=partial(_lower_body, variables))
        return dict(zip(node.outputs, made, strict=True))
    high = any(map(is_high, node.outputs)) or any(isinstance(x, Packed) for x in inputs)
    results = (lower_packed if high else LOWERINGS[node.op_type].lower)(node, *inputs)
    pairs = zip(node.outputs, results if isinstance(results, list) else [results], strict=False)
    return {value: var for value, var in pairs if not _is_dropped(value)}


def _is_dropped(value: ir.Value | None) -> bool:
    """Whether a tensor has no readers, or is empty and ends in Concats, as a roll by 0 does."""
    if value is None or value.is_graph_output():
        return False
    empty = 0 in (values.sizes(value) or ())
    return all(
        empty and (user.op_type == "Concat" or all(map(_is_dropped, user.outputs)))
        for user in value.consumers()
    )
