"""What a quantised reference is compared as, where the candidate computes in floats."""

from dataclasses import replace

import onnx_ir as ir

from normfold.converter.parity.comparison import Comparison, Subject
from normfold.runtime.engines.session import exact_session
from normfold.runtime.graph.dynamic_quantisation import is_dynamically_quantised, respell_dynamic
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.respelling import respell
from normfold.runtime.graph.static_quantisation import AS_QDQ, may_overflow
from normfold.runtime.graph.values import label

_DYNAMIC = (
    "The reference quantises its activations as it runs and the candidate does not, so it is "
    "compared as its 8-bit weights with float activations. Its own outputs differ from those by "
    "the noise of that rounding."
)
_OVERFLOW = (
    "The reference's 32-bit sums can wrap around in {} of its layers, first in '{}'. The "
    "candidate's cannot, so those layers are compared as if they did not."
)


def with_float_arithmetic(c: Comparison) -> tuple[Comparison, list[str]]:
    """The comparison to make, and what the user must be told about it."""
    ours, theirs = c.reference.model, c.candidate.model
    dynamic = is_dynamically_quantised(ours) and not is_dynamically_quantised(theirs)
    wraps = _overflowing(ours) and not _overflowing(theirs)
    if not (dynamic or wraps):
        return c, []
    model = ours.clone()
    notes = [_DYNAMIC] if dynamic and respell_dynamic(model) else []
    if wraps:
        layers = _overflowing(model)
        notes.append(_OVERFLOW.format(len(layers), label(layers[0])))
        for node in layers:
            respell(node, AS_QDQ[node.domain, node.op_type])
        make_names_unique(model)
    return replace(c, reference=Subject(model, exact_session(model, rounding=False))), notes


def _overflowing(model: ir.Model) -> list[ir.Node]:
    return [
        node for node in model.graph if (node.domain, node.op_type) in AS_QDQ and may_overflow(node)
    ]
