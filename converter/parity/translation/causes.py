"""The likely reason why one piece of the candidate differs from that piece of the reference."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.results import Divergence
from normfold.converter.parity.translation.pieces import Pieces
from normfold.converter.parity.translation.steps import Piece, Run, is_float, is_numeric
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.float16 import LARGEST, SMALLEST, SMALLEST_NORMAL
from normfold.runtime.graph.norms import ROLES, read_epsilon
from normfold.runtime.graph.ops import LINEAR, MOVES_DATA, VIEWS
from normfold.runtime.graph.values import label, origin

_NORM = "BatchNormalization"
_EXPLAINED = 0.15  # The share of a difference that a fit may leave over.
_ENOUGH = 16  # Values in each channel, for such a fit.
_ANOTHER = "the same input gives another result"
# Folding and changes of layout add and remove these, so that they say nothing by being there.
_INCIDENTAL = LINEAR | MOVES_DATA | {_NORM, "Add", "Cast", "Div", "Mul", "Sub"}
# Attributes that mean the same in every opset and layout.
_SETTINGS = frozenset(
    "alpha beta coordinate_transformation_mode dilations epsilon mode nearest_mode pads".split()
)

Blame = tuple[ir.Node, str, str]
"""A node of the reference, the cause, and the detail."""


@dataclass
class Evidence:
    """The nodes of the piece in each model, last first, given the same inputs.

    `expected` holds the reference's tensors in the piece and `seen` the candidate's result in the
    reference's terms, run by run. `actual` holds the candidate's own tensors in the first run.
    """

    nodes: list[ir.Node]
    twins: list[ir.Node]
    tensor: str
    expected: list[Tensors] = field(default_factory=list)
    seen: list[Array] = field(default_factory=list)
    actual: Tensors = field(default_factory=dict)


def diagnose(value: ir.Value, runs: Iterable[Pieces]) -> Divergence:
    """Why the piece that ends at `value` differs in the first of the runs; the others may help."""
    runs = iter(runs)
    pieces = next(runs)
    piece, local_error = pieces.piece(value), pieces.outcomes[value].error
    twin = pieces.twin(piece)
    evidence = Evidence(_nodes(pieces.run, piece), _nodes(pieces.actual, twin), str(value.name))
    if not evidence.nodes:
        name = str(value.name)
        return Divergence(name, "", name, [name], "different weights", _ANOTHER, local_error)
    evidence.actual = _tensors(pieces.actual, twin)
    for run in itertools.chain([pieces], runs):
        alike = value in run.pairs and run.piece(value).sources == piece.sources
        if alike and run.run.read(value).shape[1:2] == pieces.run.read(value).shape[1:2]:
            evidence.expected.append(_tensors(run.run, run.piece(value)))
            evidence.seen.append(run.run.read(value))
        if sum(math.prod(seen.shape[:1] + seen.shape[2:]) for seen in evidence.seen) >= _ENOUGH:
            break
    half = pieces.standard.half
    node, cause, detail = (
        _out_of_range(evidence, half)
        or _added_op(evidence)
        or _stored_norm(evidence, half)
        or _folded_norm(evidence)
        or _other_op(evidence)
        or _other(evidence)
    )
    names = [label(node) for node in reversed(evidence.nodes)]
    return Divergence(label(node), node.op_type, evidence.tensor, names, cause, detail, local_error)


def _nodes(run: Run, piece: Piece) -> list[ir.Node]:
    steps = run.active(piece) or piece.steps
    real = [step for step in steps if step.op == step.node.op_type]
    return [step.node for step in reversed(real or steps)]


def _tensors(run: Run, piece: Piece) -> dict[str, Array]:
    arrays = ((v, a) for v, a in run.retrace(piece) if v in run.activations or v is piece.result)
    return {str(value.name): array for value, array in arrays if is_numeric(array)}


def _stored(value: ir.Value | None) -> Array | None:
    """A parameter, also where an exporter put it behind an Identity, Cast or Transpose."""
    source = origin(value, (*VIEWS, "Cast"))
    tensor = None if source is None else ir.convenience.get_const_tensor(source)
    if tensor is None or not tensor.dtype.is_floating_point():
        return None
    return tensor.numpy().astype(np.float64)


def _parameters(node: ir.Node) -> Iterator[Array]:
    return (array for array in map(_stored, node.inputs) if array is not None and array.size)


def _main(evidence: Evidence) -> ir.Node:
    """The node that a piece is best known by: its linear layer, else one with parameters."""
    return max(
        evidence.nodes, key=lambda n: (n.op_type in LINEAR, any(True for _ in _parameters(n)))
    )


def _out_of_range(evidence: Evidence, half: bool) -> Blame | None:
    expected, seen = evidence.expected[0][evidence.tensor], evidence.seen[0]
    producer, peak = evidence.nodes[0], np.abs(expected).max()
    infinite = any(not np.isfinite(array).all() for array in evidence.actual.values())
    if not half:
        broken = infinite and not np.isfinite(seen).all()
        return (_main(evidence), "not finite", "it gives NaN or infinity") if broken else None
    lost = any(np.isinf(a).any() for node in evidence.twins for a in _parameters(node))
    for node in reversed(evidence.nodes):
        top = max((np.abs(a).max() for a in _parameters(node)), default=0)
        if lost and top > LARGEST:
            return node, "overflow", f"a parameter is {top:.3g}, and float16 ends at 65504"
    if infinite and peak > LARGEST:
        return producer, "overflow", f"its values reach {peak:.3g}, and float16 ends at 65504"
    if np.sqrt(np.mean(np.square(expected, dtype=np.float64))) < SMALLEST_NORMAL and peak > 0:
        return producer, "underflow", f"its values are at most {peak:.3g}, too small for float16"
    for node in reversed(evidence.nodes):
        if node.op_type == _NORM and (variance := _stored(node.inputs[4])) is not None:
            least = variance.min() + read_epsilon(node)
            if least < SMALLEST_NORMAL / 8 and any(
                twin.op_type == _NORM for twin in evidence.twins
            ):
                return node, "underflow", f"variance plus epsilon is {least:.3g} in one channel"
    for twin in (twin for twin in evidence.twins if twin.op_type in (*LINEAR, "Mul")):
        weight = next(_parameters(twin), None)
        if weight is not None and np.abs(weight).max() < SMALLEST_NORMAL / 8 and peak > 0:
            return _main(evidence), "underflow", "its weights are too small for float16"
    if infinite or lost:
        return _main(evidence), "overflow", "a weight or partial result passes float16's 65504"
    return None


def _statistics(norm: ir.Node) -> list[Array] | None:
    """Gamma, beta, mean and variance."""
    arrays = [array.ravel() for array in map(_stored, norm.inputs[1:]) if array is not None]
    return arrays if len(arrays) == 4 else None


def _layer_before(norm: ir.Node, evidence: Evidence) -> ir.Node | None:
    layer = norm.inputs[0].producer() if norm.inputs[0] is not None else None
    return (
        layer if layer is not None and layer in evidence.nodes and layer.op_type in LINEAR else None
    )


def _stored_norm(evidence: Evidence, half: bool) -> Blame | None:
    """Where both models still hold the norm, their parameters say what differs."""
    norms, twins = (
        [n for n in side if n.op_type == _NORM] for side in (evidence.nodes, evidence.twins)
    )
    if len(norms) != 1 or len(twins) != 1:
        return None
    ours, theirs = _statistics(norms[0]), _statistics(twins[0])
    if ours is None or theirs is None or ours[0].shape != theirs[0].shape:
        return None
    rtol, atol = (2e-3, 1e-7) if half else (1e-5, 0)
    differ = [~np.isclose(b, a, rtol, atol) for a, b in zip(ours, theirs, strict=True)]
    for slots, cause in (((2, 3), "different statistics"), ((0, 1), "different weights")):
        names = [ROLES[slot] for slot in slots if differ[slot].any()]
        if names:
            count = np.count_nonzero(differ[slots[0]] | differ[slots[1]])
            verb = "differ" if len(names) > 1 else "differs"
            what = f"its {' and '.join(names)} {verb} in {count} of {len(ours[0])} channels"
            return norms[0], cause, what
    if not np.isclose(read_epsilon(twins[0]), read_epsilon(norms[0]), rtol, 0):
        return (
            norms[0],
            "epsilon",
            f"it is {read_epsilon(twins[0]):.3g}, not {read_epsilon(norms[0]):.3g}",
        )
    return None


def _by_channel(arrays: list[Array]) -> Array:
    rows = [np.moveaxis(array, 1, 0).reshape(array.shape[1], -1) for array in arrays]
    return np.concatenate(rows, axis=1, dtype=np.float64)


def _folded_norm(evidence: Evidence) -> Blame | None:
    """A fault in a folded norm leaves a difference that is, in each channel, a·z + b of its
    output z."""
    results = [run[evidence.tensor] for run in evidence.expected]
    if results[0].ndim < 2:
        return None
    result = _by_channel(results)
    difference = _by_channel(evidence.seen) - result
    # A fused ReLU hides the norm's negative results.
    visible = (result != 0) & (result + difference != 0)
    fits = []
    for norm in (node for node in evidence.nodes if node.op_type == _NORM):
        outputs = [run[str(norm.outputs[0].name)] for run in evidence.expected]
        if outputs[0].shape != results[0].shape or result.shape[1] < 3:
            continue
        z, count = _by_channel(outputs), np.maximum(visible.sum(axis=1), 1)
        means = [np.sum(visible * array, axis=1) / count for array in (z, difference)]
        dz, dd = (visible * (a - m[:, None]) for a, m in zip((z, difference), means, strict=True))
        a = np.nan_to_num(np.sum(dz * dd, axis=1) / np.sum(dz * dz, axis=1), posinf=0, neginf=0)
        left = np.linalg.norm(dd - a[:, None] * dz) / np.linalg.norm(visible * difference)
        if left < _EXPLAINED:
            fits.append((left, norm, a, means[1] - a * means[0]))
    if not fits:
        return None
    return _read_fit(evidence, *min(fits, key=lambda fit: fit[0])[1:])


def _read_fit(evidence: Evidence, norm: ir.Node, a: Array, b: Array) -> Blame:
    """The candidate's norm gives (1 + a)·z + b. Which fault does that?"""

    def explains(model: Array, data: Array) -> bool:
        return bool(np.linalg.norm(data - model) <= _EXPLAINED * np.linalg.norm(data))

    if (statistics := _statistics(norm)) is not None:
        gamma, beta, mean, variance = statistics
        spread = variance + read_epsilon(norm)
        both = np.concatenate([a, b])
        # Another epsilon scales each channel about beta, by an amount that its variance sets.
        weight = np.abs(gamma) * (a != 0)
        added = (spread / (1 + a) ** 2 - spread)[np.argmax(weight / spread)]
        gain = np.sqrt(spread / (spread + added)) - 1
        if explains(weight * gain, weight * a) and explains(np.concatenate([a, -a * beta]), both):
            found = max(read_epsilon(norm) + added, 0)
            return norm, "epsilon", f"it acts like {found:.2g}, not {read_epsilon(norm):.3g}"
        # Scaled filters leave the folded bias as it was.
        if (layer := _layer_before(norm, evidence)) is not None:
            bias = _stored(layer.inputs[2]) if len(layer.inputs) > 2 else None
            own = 0 if bias is None else bias.ravel()
            centring = gamma * (own - mean) / np.sqrt(spread)
            scaled = -a * (beta + centring)
            # Its rivals: a wrong variance alone, and statistics that have lost their mean as well.
            guesses = (scaled, -a * beta, scaled - centring)
            misfits = [np.linalg.norm(b - guess) for guess in guesses]
            if misfits[0] < min(misfits[1:]) / 3 and explains(np.concatenate([a, scaled]), both):
                return layer, "different weights", "its filters are scaled"
    size = np.hypot(a, b)
    count = np.count_nonzero(size > size.max() / 20)
    detail = (
        f"its scale or shift differs in {count} of {len(a)} channels; once folded, mean and "
        "variance cannot be told from gamma and beta"
    )
    return norm, "different statistics", detail


def _likeliest_branch(evidence: Evidence) -> ir.Node | None:
    """Of merged branches, the layer whose norm best explains how large each channel's error is:
    a fault in a layer's weights comes out multiplied by that norm's scale."""
    results = [run[evidence.tensor] for run in evidence.expected]
    if results[0].ndim < 2:
        return None
    sizes = np.linalg.norm(_by_channel(evidence.seen) - _by_channel(results), axis=1)
    fits = {}
    for norm in (node for node in evidence.nodes if node.op_type == _NORM):
        layer, statistics = _layer_before(norm, evidence), _statistics(norm)
        if layer is not None and statistics is not None and statistics[0].shape == sizes.shape:
            scale = np.abs(statistics[0]) / np.sqrt(statistics[3] + read_epsilon(norm))
            fits[layer] = np.nan_to_num(scale @ sizes / np.linalg.norm(scale))
    return max(fits, key=fits.__getitem__) if len(fits) > 1 else None


def _added_op(evidence: Evidence) -> Blame | None:
    """The candidate computes the reference's result, and then goes on."""
    expected = evidence.expected[0][evidence.tensor].ravel().astype(np.float64)
    after: list[str] = []
    for twin in evidence.twins:
        array = evidence.actual.get(str(twin.outputs[0].name))
        same = array is not None and array.size == expected.size
        if (
            after
            and array is not None
            and same
            and np.linalg.norm(array.ravel() - expected) < 5e-3 * np.linalg.norm(expected)
        ):
            return (
                evidence.nodes[0],
                "different operation",
                f"the candidate adds {_listed(after)} after it",
            )
        if twin.op_type not in (*VIEWS, "Cast"):
            if twin.op_type in _INCIDENTAL:
                break
            after.insert(0, twin.op_type)
    return None


def _listed(ops: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(ops))


def _other_op(evidence: Evidence) -> Blame | None:
    """One side has an op that the other lacks, or gives it other settings."""
    ours, theirs = (
        [
            node
            for node in reversed(nodes)
            if node.op_type not in _INCIDENTAL
            and (node is nodes[0] or is_float(tensors.get(str(node.outputs[0].name))))
        ]
        for nodes, tensors in (
            (evidence.nodes, evidence.expected[0]),
            (evidence.twins, evidence.actual),
        )
    )
    lost = [node for node in ours if all(node.op_type != twin.op_type for twin in theirs)]
    new = [twin.op_type for twin in theirs if all(node.op_type != twin.op_type for node in ours)]
    # One op may be spelt as several, and then the weights before it are the likelier cause.
    respelt = new and len(evidence.nodes) > 1 and evidence.twins[0].op_type in ("Mul", "Div")
    if respelt:
        return None
    if lost:
        instead = f"has {_listed(new)} in its place" if new else "does not compute it"
        return lost[0], "different operation", f"the candidate {instead}"
    if new:
        return _main(evidence), "different operation", f"the candidate adds {_listed(new)}"
    for node in reversed(evidence.nodes):
        nodes, twins = (
            [n for n in side if n.op_type == node.op_type]
            for side in (evidence.nodes, evidence.twins)
        )
        if len(nodes) == len(twins) == 1 and (changed := _changed_setting(node, twins[0])):
            name, detail = changed
            return node, "epsilon" if name == "epsilon" else "different operation", detail
    return None


def _changed_setting(node: ir.Node, twin: ir.Node) -> tuple[str, str] | None:
    for name in sorted(_SETTINGS & node.attributes.keys() & twin.attributes.keys()):
        ours, theirs = node.attributes[name].value, twin.attributes[name].value
        if isinstance(ours, float):
            if not math.isclose(ours, theirs, rel_tol=2e-3, abs_tol=SMALLEST):
                return name, f"its {name} is {theirs:.3g}, not {ours:.3g}"
        elif np.shape(ours) == np.shape(theirs) and ours != theirs:
            return name, f"the candidate has {name} = {theirs}, not {ours}"
    return None


def _other(evidence: Evidence) -> Blame:
    node = _likeliest_branch(evidence) or _main(evidence)
    if node.op_type == _NORM:
        return node, "different statistics", _ANOTHER
    looked_up = any(
        _stored(origin(value, ("Gather", "Slice"))) is not None for value in node.inputs
    )
    if node.op_type in LINEAR or looked_up:
        return node, "different weights", _ANOTHER
    return node, "different operation", f"it has no weights, yet {_ANOTHER}"
