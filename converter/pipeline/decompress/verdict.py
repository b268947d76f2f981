"""The verdict on a compressed file whose pieces differ from its source's.

Its compression is undone, and it is checked again. If it then agrees, compression was the whole
cause. If not, the second check names the fault that compression hid.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.comparison import Comparison, Subject
from normfold.converter.parity.results import Divergence, Finding
from normfold.converter.parity.translation.check import check_translation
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
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.session import session_of
from normfold.runtime.graph import lineage
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.dynamic_quantisation import is_dynamically_quantised
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.quantised import dequantise_table
from normfold.runtime.graph.respelling import CONTRIB, respell_all
from normfold.runtime.graph.rounded_activations import rounded_activations
from normfold.runtime.graph.source_names import remember_names, source_name
from normfold.runtime.graph.values import op, weights

_FITTED = 0.03  # The tolerance where factors were fitted to rounded weights, and so are not exact.
_TELLING = 1024  # Fewer weights may not use all the values that they could.
_GROSS = 3e-3  # Of a matrix. No 16-bit float rounds so coarsely.
_OF_QUANTISERS = ("Dequantize", "Quantize", "QLinear", "NBits")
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

    @property
    def is_gross(self) -> bool:
        return bool(self.activations) or any(each.error > _GROSS for each in self.arrays)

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


def check_allowing_for_compression(c: Comparison, precision: Finding) -> Finding:
    """The translation question. With a tolerance the user accepts a loss, which precision judges.

    A file that is plainly compressed is undone first, since each of its pieces would differ, and
    be widened in vain.
    """
    early = not c.layers and _looks_compressed(c.candidate.model)
    undone, found = _undo(c) if early else None, None
    if undone is None or not undone.is_gross:
        if (found := check_translation(c, precision)).answer != "failed":
            return found
        if (undone := undone if early else _undo(c)) is None:
            return found

    fitted, limits = any(each.fitted for each in undone.arrays), dict(c.tolerances)
    if fitted:
        limits = {name: max(limit, _FITTED) for name, limit in ({"": 0.0} | limits).items()}
    run = exact_runner(undone.model)
    session = session_of(c.candidate.model, lambda feeds: run(as_single(feeds)), "")
    restored = replace(c, candidate=Subject(undone.model, session), tolerances=limits, layers=False)
    again = check_translation(restored, Finding("passed", ""))
    if again.answer == "failed":
        note = f"The candidate's {undone}, but that does not explain this difference."
        return replace(again, notes=[*again.notes, note])
    reason = again.reason + f", to within {_FITTED:.0%}" * (fitted and again.answer == "passed")
    layers = found.layers if found is not None and c.layers else []
    if c.tolerances:
        return replace(again, reason=f"with its compression undone, {reason}", layers=layers)
    reason = f"the candidate is compressed; with that undone, {reason}"
    first = _first_difference(undone, c.reference.model)
    return Finding("failed", reason, notes=[_ADVICE], layers=layers, first_divergence=first)


def _looks_compressed(model: ir.Model) -> bool:
    if any(word in node.op_type for node in model.graph.all_nodes() for word in _OF_QUANTISERS):
        return True
    large = (t for t in weights(model) if t.size >= _TELLING and t.dtype.is_floating_point())
    starts = (tensor.numpy().flat[:_TELLING] for tensor in large)
    return any(1 < len(np.unique(start)) < 0.7 * _TELLING for start in starts)


def _first_difference(undone: _Undone, source: ir.Model) -> Divergence:
    nodes = [each.original.node for each in undone.arrays]
    node = next(iter(nodes or [n for n in source.graph if op(n) in LINEAR] or source.graph))
    name, tensor = source_name(node), source_name(node.outputs[0])
    error = undone.arrays[0].error if nodes else math.nan
    return Divergence(name, node.op_type, tensor, [name], "compression", f"its {undone}", error)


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
    try:
        with np.errstate(all="ignore"):
            undone = _restore(c)
    except (NormfoldError, ValueError):  # A record that is not about this source.
        return None
    return undone if undone is not None and str(undone) else None


def _restore(c: Comparison) -> _Undone | None:
    source, model, activations = _plain(c.reference.model), _plain(c.candidate.model), None
    if is_dynamically_quantised(c.candidate.model) > is_dynamically_quantised(c.reference.model):
        activations = "activations are rounded as it runs"
    if not rounded_activations(source.graph) and lift_activations(model, source.graph):
        activations = "activations are rounded to fixed grids"
    fold(folded := source.clone(), keep_norms=False)
    originals = stored_arrays(source.graph) + stored_arrays(folded.graph)
    arrays = find_compressed(model.graph, originals, _recorded_factors(model, folded))
    if activations is None and any(each.fitted for each in arrays):
        fold(model, keep_norms=False)  # A palette's scales may stand behind its layer.
        arrays = find_compressed(model.graph, originals, _recorded_factors(model, folded))
    if not (arrays or activations):
        return None
    make_names_unique(model)
    restore_biases(arrays, _input_sizes(c, model, arrays))
    for each in arrays:
        each.stored.write(each.numbers)
    make_names_unique(model)
    return _Undone(model, arrays, activations)


def _recorded_factors(model: ir.Model, folded: ir.Model) -> dict[str, Array]:
    """What equalising and narrowing have put on the tensors of one of our files, after folding."""
    lineage.record(folded)
    before = {link.source: link.scale for link in (lineage.recorded(folded) or {}).values()}
    links = lineage.recorded(model) or {}
    return {name: np.ravel(x.scale / before.get(x.source, 1)) for name, x in links.items()}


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
