"""The verdict on a compressed file whose pieces differ from its source's.

Its compression is undone, and it is checked again. If it then agrees, compression was the whole
cause. If not, the second check names the fault that compression hid.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.compare import compare
from normfold.converter.parity.comparison import Comparison, Subject
from normfold.converter.parity.results import Divergence, Parity
from normfold.converter.parity.translation.inputs import Inputs
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.canonical.qlinear import respell_quantised
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.half.casts import drop_float_casts
from normfold.converter.passes.half.measure import as_single
from normfold.converter.pipeline.decompress.stored import expanded_product, stored_arrays
from normfold.converter.pipeline.decompress.undo import (
    Restored,
    find_compressed,
    lift_activations,
    restore_biases,
)
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.session import session_of
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.dynamic_quantisation import is_dynamically_quantised
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.quantised import dequantise_table
from normfold.runtime.graph.respelling import CONTRIB, respell_all
from normfold.runtime.graph.rounded_activations import rounded_activations
from normfold.runtime.graph.source_names import remember_names, source_name
from normfold.runtime.graph.values import op

_FITTED = 0.03  # The tolerance where factors were fitted to rounded weights, and so are not exact.
_TELLING = 1024  # Fewer weights may not use all the values that they could.
_PIXELS = 255.0
_ADVICE = (
    "To judge the loss, score both with `normfold evaluate`, or give --inputs and the --tolerance "
    "that you accept."
)


@dataclass(frozen=True)
class _Undone:
    model: ir.Model
    arrays: list[Restored]
    activations: str | None

    def __str__(self) -> str:
        counted = [each for each in self.arrays if 0 < (each.how.levels or 0) <= 256]
        telling = [each for each in counted if each.numbers.size >= _TELLING] or counted
        bits = sorted({max((each.how.levels or 1) - 1, 1).bit_length() for each in telling})
        pruned = [each.how.pruned for each in self.arrays if each.how.pruned]
        clauses = []
        if bits:
            width = str(bits[0]) if len(bits) == 1 else f"{bits[0]} to {bits[-1]}"
            clauses.append(f"weights are rounded to {width} bits")
        if pruned:
            clauses.append(f"{np.mean(pruned):.0%} of the weights are pruned")
        return " and ".join(clauses + list(filter(None, [self.activations])))


def with_compression_named(c: Comparison, parity: Parity) -> Parity:
    """`parity` is the verdict on `c`. With a tolerance, the user accepts a loss that precision
    is left to judge."""
    if parity.questions["translation"] != "failed":
        return parity
    try:
        with np.errstate(all="ignore"):
            if (undone := _undo(c)) is None or not str(undone):
                return parity
        fitted = any(each.fitted for each in undone.arrays)
        run = exact_runner(undone.model)
        session = session_of(c.candidate.model, lambda feeds: run(as_single(feeds)), parity.engine)
        candidate = Subject(undone.model, session)
        limits = {"": _FITTED} if fitted else {}
        again = compare(replace(c, candidate=candidate, tolerances=limits, layers=False))
    except NormfoldError:
        return parity
    answer, reason = again.questions["translation"], again.reasons["translation"]
    reason += f", to within {_FITTED:.0%}" if fitted and answer == "passed" else ""
    notes, layers, first = list(parity.notes), parity.layers, None
    if answer == "failed":
        notes.append(f"The candidate's {undone}, but that does not explain this difference.")
        layers, first = again.layers, again.first_divergence
    elif c.tolerances:
        reason, layers = f"with its compression undone, {reason}", []
    else:
        first = _first_difference(undone, parity.first_divergence)
        answer, reason = "failed", f"the candidate is compressed; with that undone, {reason}"
        notes.append(_ADVICE)
    questions = parity.questions | {
        "interface": again.questions["interface"],
        "translation": answer,
    }
    reasons = parity.reasons | {"interface": again.reasons["interface"], "translation": reason}
    answers = set(questions.values())
    return replace(
        parity,
        passed=answers == {"passed"} if c.strict else "failed" not in answers,
        notes=notes,
        layers=layers,
        first_divergence=first,
        questions=questions,
        reasons=reasons,
    )


def _first_difference(undone: _Undone, found: Divergence | None) -> Divergence:
    detail = f"its {undone}"
    if found is not None:
        return replace(found, cause="compression", detail=detail)
    node = undone.arrays[0].original.node if undone.arrays else undone.model.graph[0]
    name, tensor = source_name(node), source_name(node.outputs[0])
    return Divergence(name, node.op_type, tensor, [name], "compression", detail, math.nan)


def _plain(model: ir.Model) -> ir.Model:
    """A copy in which all quantised weights and activations are spelt one way."""
    respell_all(model := model.clone(), {(CONTRIB, "MatMulNBits"): expanded_product})
    canonicalise(model)
    remember_names(model)
    if respell_quantised(model):
        canonicalise(model)  # For the types of what was respelt.
    retype(model, TO_FLOAT32)
    drop_float_casts(model)
    for node in list(model.graph.all_nodes()):
        if op(node) == "DequantizeLinear":
            dequantise_table(node)
    return model


def _undo(c: Comparison) -> _Undone | None:
    source, model, activations = _plain(c.reference.model), _plain(c.candidate.model), None
    if is_dynamically_quantised(c.candidate.model):
        activations = "activations are rounded as it runs"
    if not rounded_activations(source.graph) and lift_activations(model.graph, source.graph):
        activations = "activations are rounded to fixed grids"
    fold(folded := source.clone(), keep_norms=False)
    originals = stored_arrays(source.graph) + stored_arrays(folded.graph)
    arrays = find_compressed(model.graph, originals)
    if activations is None and any(each.fitted for each in arrays):
        fold(model, keep_norms=False)  # A palette's scales may stand behind its layer.
        arrays = find_compressed(model.graph, originals)
    if not (arrays or activations):
        return None
    make_names_unique(model)
    restore_biases(arrays, _input_sizes(c, model, arrays))
    for each in arrays:
        each.stored.write(each.numbers)
    make_names_unique(model)
    return _Undone(model, arrays, activations)


def _input_sizes(c: Comparison, model: ir.Model, arrays: list[Restored]) -> dict[ir.Node, float]:
    """Without samples, the first layer may be one that takes pixels."""
    layers, inputs = [each.stored.layer for each in arrays if each.stored.layer], Inputs(c)
    if (stimulus := next(itertools.chain(inputs.samples(1), inputs.generated()), None)) is None:
        return {}
    run = exact_runner(model, extra_outputs=[str(layer.x.name) for layer in layers])
    tensors = {**stimulus.candidate, **run(as_single(stimulus.candidate))}
    sizes = {
        layer.node: float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))
        for layer in layers
        if (x := tensors.get(str(layer.x.name))) is not None
    }
    for layer in layers:
        if stimulus.generated and layer.x.is_graph_input():
            sizes[layer.node] = _PIXELS
    return sizes
