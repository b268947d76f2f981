"""Pairing the intermediate tensors of two models: by name, then by value, then by place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.metric import squeezed
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph import lineage

_SKETCH = 1024  # Elements of a tensor that stand for it when looking for its twin.
_CLOSE = 0.1
_REACH = 12  # How many nodes past the paired tensors a counterpart is looked for.
_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Pair:
    """candidate = scale * reference + shift. A `guessed` pair has no name to vouch for it."""

    reference: str
    candidate: str
    link: lineage.Lineage | None = None
    guessed: bool = False

    def to_reference(self, candidate: Array, fallback: Array) -> Array:
        """The candidate's tensor in the reference's terms; `fallback` fills in a scale of 0."""
        if self.link is not None:
            scale = self.link.scale
            with np.errstate(all="ignore"):
                undone = (candidate - self.link.shift) / scale
                candidate = np.where(scale == 0, fallback.reshape(candidate.shape), undone)
        return candidate.reshape(fallback.shape).astype(fallback.dtype, copy=False)


def sources(node: ir.Node) -> Iterator[ir.Value]:
    """The values whose numbers a node reads, those that its subgraphs capture included."""
    if node.op_type not in _SHAPE_READERS:
        yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph().all_nodes():
                yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)


def activations(graph: ir.Graph) -> dict[str, ir.Value]:
    """The tensors that depend on the numbers of an input, in order, by name."""
    live = {value for value in graph.inputs if not value.is_initializer()}
    found = {}
    for node in graph:
        if not live.isdisjoint(sources(node)):
            live.update(node.outputs)
            found.update({value.name: value for value in node.outputs if value.name})
    return found


def segment(value: ir.Value, paired: Mapping[str, object]) -> tuple[list[ir.Node], set[str]]:
    """The nodes that compute a value from paired tensors, last first, and those tensors."""
    nodes: dict[ir.Node, None] = {}
    frontier, pending = set(), [value]
    for current in pending:
        if current is not value and current.name in paired:
            frontier.add(str(current.name))
        elif (node := current.producer()) is not None and node not in nodes:
            nodes[node] = None
            pending.extend(sources(node))
    return list(nodes), frontier


def floats(tensors: Tensors, names: Iterable[str]) -> dict[str, Array]:
    arrays = ((name, tensors.get(name)) for name in names)
    return {n: a for n, a in arrays if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.size}


@cache
def _picks(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SKETCH), replace=False)


def _sketch(array: Array) -> Array:
    return array.flat[_picks(array.size)].astype(np.float64)


def _distance(candidate: Array, references: Array) -> Array:
    """From one sketch to each of several; infinite where that says nothing."""
    with np.errstate(all="ignore"):
        ratio = np.linalg.norm(references - candidate, axis=-1) / np.linalg.norm(
            references, axis=-1
        )
    return np.where(np.isnan(ratio), np.inf, ratio)


def _op(value: ir.Value) -> str:
    return node.op_type if (node := value.producer()) is not None else ""


def pair_tensors(
    reference: ir.Model,
    candidate: ir.Model,
    expected: Tensors,
    actual: Tensors,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
) -> list[Pair]:
    """Pairs in the reference's order, from all tensors of one run of each model.

    `inputs` and `outputs` map the candidate's names to the reference's.
    """
    ours, theirs = activations(reference.graph), activations(candidate.graph)
    expected, actual = floats(expected, ours), floats(actual, theirs)
    links = lineage.recorded(candidate)
    named = _by_name(expected, actual, links or {}, lineage.recorded(reference) or {})
    pairs = {c: Pair(r, c) for c, r in outputs.items() if _alike(expected.get(r), actual.get(c))}

    def take(found: Iterable[Pair]) -> None:
        taken = {pair.reference for pair in pairs.values()}
        for pair in found:
            if pair.candidate not in pairs and pair.reference not in taken:
                pairs[pair.candidate] = pair
                taken.add(pair.reference)

    if links is not None and 2 * len(named) > sum(not _is_cast(theirs[n]) for n in actual):
        take(named)  # Our own names never lie.
    else:
        take(_by_value(expected, actual, named, ours, theirs))
        take(named)
        known = {**inputs, **{name: pair.reference for name, pair in pairs.items()}}
        starts = {str(value.name): value for value in reference.graph.inputs}
        take(_by_place(expected, actual, known, starts | ours, theirs))
    order = {name: index for index, name in enumerate(ours)}
    return sorted(pairs.values(), key=lambda pair: order[pair.reference])


def _is_cast(value: ir.Value) -> bool:
    """Whether a tensor goes into or comes out of a change of precision, which has no source."""
    return _op(value) == "Cast" or [node.op_type for node in value.consumers()] == ["Cast"]


def _alike(a: Array | None, b: Array | None) -> bool:
    return a is not None and b is not None and squeezed(a.shape) == squeezed(b.shape)


def _by_name(
    expected: Tensors,
    actual: Tensors,
    links: Mapping[str, lineage.Lineage],
    reference_links: Mapping[str, lineage.Lineage],
) -> list[Pair]:
    pairs = []
    for name, array in actual.items():
        link = links.get(name)
        source = name if link is None else link.source
        # Two conversions of one source may have changed a tensor each in their own way.
        changed = source in reference_links or (lineage.is_replacement(source) and reference_links)
        if not changed and _alike(expected.get(source), array) and _broadcasts(link, array):
            pairs.append(Pair(source, name, link))
    return pairs


def _broadcasts(link: lineage.Lineage | None, array: Array) -> bool:
    if link is None:
        return True
    try:
        return np.broadcast_shapes(link.scale.shape, link.shift.shape, array.shape) == array.shape
    except ValueError:
        return False


def _by_value(
    expected: Tensors,
    actual: Tensors,
    named: list[Pair],
    ours: Mapping[str, ir.Value],
    theirs: Mapping[str, ir.Value],
) -> list[Pair]:
    """Tensors that hold nearly the same numbers, the closest first.

    A namesake wins unless another is clearly closer: other tools give a folded convolution the
    name of its old output.
    """
    groups = defaultdict(list)
    for name, array in expected.items():
        groups[squeezed(array.shape)].append(name)
    sketches = {shape: np.stack([_sketch(expected[n]) for n in g]) for shape, g in groups.items()}
    namesakes = {pair.candidate: pair for pair in named}
    scored = []
    for name, array in actual.items():
        shape, namesake = squeezed(array.shape), namesakes.get(name)
        if shape not in groups:
            continue
        distances = _distance(_sketch(array), sketches[shape])
        if namesake is not None:
            twin = expected[namesake.reference]
            own = float(_distance(_sketch(namesake.to_reference(array, twin)), _sketch(twin)))
            if own <= 4 * distances.min() + 1e-6 or distances.min() > _CLOSE:
                scored.append((-1.0, namesake))
                continue
        for index in np.flatnonzero(distances <= min(_CLOSE, 2 * distances.min() + 1e-7)):
            other = groups[shape][index]
            handicap = 1.0 if _op(ours[other]) == _op(theirs[name]) else 1.5
            scored.append(((distances[index] + 1e-7) * handicap, Pair(other, name, guessed=True)))
    return [pair for _, pair in sorted(scored, key=lambda item: item[0])]


def _by_place(
    expected: Tensors,
    actual: Tensors,
    known: dict[str, str],
    ours: Mapping[str, ir.Value],
    theirs: Mapping[str, ir.Value],
) -> Iterator[Pair]:
    """Past a divergence no values agree: pair the same op on the same paired tensors."""
    taken = dict.fromkeys(known.values())
    for name, array in actual.items():
        if name in known:
            continue
        twin, op = theirs[name], _op(theirs[name])
        steps, before = segment(twin, known)
        frontier = {known[source] for source in before}
        options = []
        for value in _downstream([ours[n] for n in sorted(frontier) if n in ours], taken):
            if _op(value) != op or not _alike(expected.get(str(value.name)), array):
                continue
            nodes, reached = segment(value, taken)
            if (
                reached == frontier
                and (other := _through_norm(value, twin, taken).name) in expected
            ):
                repeats = [sum(node.op_type == op for node in side) for side in (nodes, steps)]
                distance = float(_distance(_sketch(array), _sketch(expected[str(other)])))
                options.append((abs(repeats[0] - repeats[1]), distance, str(other)))
        if options:
            best = min(options)[2]
            known[name], taken[best] = best, None
            yield Pair(best, name, guessed=True)


def _downstream(values: list[ir.Value], taken: Mapping[str, object]) -> list[ir.Value]:
    found: dict[ir.Value, None] = {}
    for _ in range(_REACH):
        after = (out for value in values for node in value.consumers() for out in node.outputs)
        values = [v for v in dict.fromkeys(after) if v.name not in taken and v not in found]
        found.update(dict.fromkeys(values))
    return list(found)


def _through_norm(value: ir.Value, twin: ir.Value, taken: Mapping[str, object]) -> ir.Value:
    """The norm's output, where a norm follows in the reference and is gone in the candidate."""
    readers = [[node.op_type for node in v.consumers()] for v in (value, twin)]
    if readers[0] == ["BatchNormalization"] and "BatchNormalization" not in readers[1]:
        normalised = value.consumers()[0].outputs[0]
        return value if normalised.name in taken else normalised
    return value
