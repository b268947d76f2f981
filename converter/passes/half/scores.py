"""Attention scores so large that rounding takes their differences, which are all a softmax reads.

A trial can miss this: on noise it hardly matters which token is attended to.
"""

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.chains import PLAIN, computed_floats, upstream
from normfold.converter.passes.half.measure import as_single
from normfold.converter.passes.half.report import Fault, Faults
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import op

_LARGE = 512.0  # From here on, one step of float16 changes an exponential by 65%.
_RUNS = 3


def score_faults(model: ir.Model, peaks: Peaks, usual: Iterable[Tensors]) -> Faults:
    """Scores count if they are large on each `usual` input, and not only at the worst."""
    paths = {
        path[0]: path
        for node in model.graph
        if op(node) == "Softmax"
        for path in _paths_to(node)
        if path[0].outputs[0] in peaks and peaks[path[0].outputs[0]].max() > _LARGE
    }
    if not paths:
        return {}
    names = {str(node.outputs[0].name) for path in paths.values() for node in path[:-1]}
    try:
        run = exact_runner(model, extra_outputs=sorted(names))
        results = (run(as_single(feeds)) for feeds in itertools.islice(usual, _RUNS))
        seen = [{name: np.abs(r[name]).max(initial=0) for name in names} for r in results]
    except NormfoldError:
        return {}
    faults: Faults = {}
    for product, (*steps, softmax) in paths.items():
        # The least on the way is what is left after a factor and before a mask.
        size = min((sizes[str(n.outputs[0].name)] for sizes in seen for n in steps), default=0)
        if size > _LARGE:
            before = upstream(computed_floats(product), PLAIN)
            layers = [node for node in _sources([product, *before]) if op(node) in LINEAR]
            reason = f"the scores of '{source_name(softmax)}' reach {size:.3g}"
            fault = Fault(reason, "centre that attention's keys in the source")
            faults |= dict.fromkeys([*layers, *before, *steps, softmax], fault)
    return faults


def _paths_to(softmax: ir.Node) -> list[list[ir.Node]]:
    """From each product of two computed tensors, through plain arithmetic."""
    chain = upstream(computed_floats(softmax), PLAIN)
    paths = [
        [node]
        for node in _sources([softmax, *chain])
        if op(node) in ("Einsum", "MatMul") and len(computed_floats(node)) == 2
    ]
    for path in paths:
        for step in path:
            path += [user for user in step.outputs[0].consumers() if user in set(chain) - {*path}]
    return [[*path, softmax] for path in paths]


def _sources(nodes: list[ir.Node]) -> list[ir.Node]:
    found = (x.producer() for node in nodes for x in computed_floats(node))
    return list(dict.fromkeys(filter(None, found)))
