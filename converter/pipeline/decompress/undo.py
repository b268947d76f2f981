"""Putting the source's numbers back wherever a file holds a compression of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.matrices import bias_site
from normfold.converter.passes.half.constants import set_input
from normfold.converter.pipeline.decompress.rounding import (
    Compressing,
    explain,
    is_same,
    rescaled_to_fit,
)
from normfold.converter.pipeline.decompress.stored import StoredArray, stored_arrays, stored_numbers
from normfold.runtime.base.types import Array
from normfold.runtime.graph import lineage
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.linear import Linear
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.rounded_activations import RoundedActivation, rounded_activations
from normfold.runtime.graph.values import constant, maker, op, operand

_TRIED = 3  # Of the source's arrays of one shape, the most alike.
_GLANCE = 16  # Rows that say which those are.
# A corrected bias has moved by the weights' error times the mean input. In units of that error
# times the input's root mean square:
_BIAS_MARGIN, _BIAS_ROW_MARGIN = 4.0, 15.0


@dataclass(frozen=True)
class Restored:
    """An array of the file, which was `original` or, if `fitted`, that with other factors."""

    stored: StoredArray
    original: StoredArray
    how: Compressing
    fitted: bool
    numbers: Array
    gain: Array
    """The factor on the original's bias."""

    @property
    def error(self) -> float:
        size = np.linalg.norm(self.numbers) or 1
        return float(np.linalg.norm(self.stored.matrix - self.numbers) / size)


def find_compressed(
    graph: ir.Graph, originals: Sequence[StoredArray], factors: Mapping[str, Array]
) -> list[Restored]:
    """`factors` are those that the file says it has put on its tensors' channels."""
    by_shape = defaultdict(list)
    for original in originals:
        by_shape[original.matrix.shape].append(original)
    found: list[Restored] = []
    for stored in stored_arrays(graph):
        options = sorted(by_shape[stored.matrix.shape], key=lambda x: -_likeness(stored, x))
        if not any(is_same(stored.matrix, x.matrix) for x in options):
            explanations = _explanations(stored, options[:_TRIED], factors)
            found += filter(None, [next(explanations, None)])
    shown = any(each.how.levels or each.how.pruned for each in found)
    return found if shown else []


def _likeness(a: StoredArray, b: StoredArray) -> float:
    """By signs, which no factor on a channel changes, unless for a whole row."""
    step = max(len(a.matrix) // _GLANCE, 1)
    signs = np.sign(a.matrix[::step]) * np.sign(b.matrix[::step])
    by_row = float(np.abs(signs.mean(axis=1)).mean())
    if a.layer is not None and a.matrix.shape[1] >= _GLANCE:
        return by_row
    ours, theirs = a.matrix.ravel().astype(np.float64), b.matrix.ravel().astype(np.float64)
    distance = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)
    return by_row + 1 / (1 + float(distance))


def _equalising(layer: Linear | None, factors: Mapping[str, Array]) -> tuple[Array, Array]:
    """The factors on a layer's bias, and on its matrix."""
    ones = np.ones(1, np.float32)
    if layer is None:
        return ones, ones
    taken, given = (factors.get(str(v.name), ones) for v in (layer.x, layer.node.outputs[0]))
    if taken.size not in (1, layer.inputs) or given.size not in (1, layer.outputs):
        return ones, ones
    taken, given = np.resize(taken, layer.inputs), np.resize(given, layer.outputs)
    ratios = given.reshape(layer.groups, -1, 1) / taken.reshape(layer.groups, 1, -1)
    taps = math.prod(layer.shape[2:])
    return given, np.repeat(ratios.reshape(layer.outputs, -1).astype(np.float32), taps, axis=1)


def _explanations(
    stored: StoredArray, options: Sequence[StoredArray], factors: Mapping[str, Array]
) -> Iterator[Restored]:
    gain, ratios = _equalising(stored.layer, factors)
    for levels in itertools.chain(stored.grids(), [None]):
        for original in options:
            numbers = original.matrix * ratios
            if (how := explain(stored.matrix, levels, numbers)) is not None:
                yield Restored(stored, original, how, False, numbers, gain)
    if (layer := stored.layer) is None:
        return
    for levels in stored.grids():
        for original in options:
            inputs = layer.inputs // layer.groups
            numbers = rescaled_to_fit(stored.matrix, original.matrix, layer.groups, inputs)
            if (how := explain(stored.matrix, levels, numbers)) is not None:
                yield Restored(stored, original, how, True, numbers, gain)


def restore_biases(restored: Sequence[Restored], sizes: dict[ir.Node, float]) -> None:
    """Undo the correction of biases, where most layers show one that their rounding explains.

    `sizes` has the root mean square of each layer's input.
    """
    moves = []
    for each in restored:
        layer, original = each.stored.layer, each.original.layer
        if each.fitted or layer is None or original is None or layer.node not in sizes:
            continue
        site, ours, theirs = bias_site(layer), _bias(layer), _bias(original)
        if site is None or operand(*site) is None or ours is None or theirs is None:
            continue
        theirs = theirs * each.gain
        step = 0.0 if (q := read_quantised(operand(*site))) is None else np.abs(q.scale)
        moved = np.abs(ours - theirs) > step + 2.0**-10 * np.abs(theirs)
        room = np.linalg.norm(each.stored.matrix - each.numbers, axis=1) * sizes[layer.node]
        change = np.abs(ours - theirs) * moved
        sound = np.linalg.norm(change) <= _BIAS_MARGIN * np.linalg.norm(room)
        sound &= (change <= _BIAS_ROW_MARGIN * room + room.mean()).all()
        moves.append((site, theirs, bool(moved.mean() > 0.25), bool(sound), bool(moved.any())))
    correcting = 2 * sum(move[2] for move in moves) > max(len(moves), 2)
    for (node, slot), bias, _, sound, any_moved in moves:
        if not any_moved or (correcting and sound):
            old = node.inputs[slot]
            assert old is not None and old.dtype is not None and old.shape is not None
            array = bias.astype(old.dtype.numpy()).reshape(old.shape.numpy())
            set_input(node, slot, builder_before(node).constant(array))


def _bias(layer: Linear) -> Array | None:
    if (site := bias_site(layer)) is None or site[0].attributes.get_float("beta", 1.0) != 1:
        return None
    given = operand(*site)
    bias = np.zeros(layer.outputs) if given is None else stored_numbers(given)
    return (
        bias.ravel().astype(np.float64) if bias is not None and bias.size == layer.outputs else None
    )


def lift_activations(model: ir.Model, source: ir.Graph) -> int:
    """Take the rounding off activations, and say off how many.

    A quantiser may have left out a ReLU or a Clip, whose work the ends of its grid then do.
    """
    makers = {value.name: node for node in source.all_nodes() for value in node.outputs}
    found, known = rounded_activations(model.graph), {*makers, *(lineage.recorded(model) or ())}
    kept = any(op(maker(each.quantiser.inputs[0])) in ("Clip", "Relu") for each in found)
    for each in found:
        x, name = each.quantiser.inputs[0], each.dequantisers[0].outputs[0].name
        each.lift(*(bounds := _bounds_left_out(each, makers, kept)))
        if x is not None and x.producer() and not bounds and len(each.codes) == 1:
            x.name = name if name in known and x.name not in known else x.name  # Names pair them.
    return len(found)


def _bounds_left_out(
    rounded: RoundedActivation, makers: dict[str | None, ir.Node], kept: bool
) -> tuple[float, ...]:
    x = rounded.quantiser.inputs[0]
    assert x is not None
    if op(maker(x)) in ("Clip", "Relu"):
        return ()
    codes = str(rounded.codes[0].name).removesuffix("_quantized")  # ONNX Runtime's name for them.
    if (twin := makers.get(x.name) or makers.get(codes)) is None:
        unsigned = rounded.low == 0 and op(maker(x)) in (*LINEAR, "Add")
        return (0.0,) if unsigned and not kept else ()
    if op(twin) not in ("Clip", "Relu") and len(after := twin.outputs[0].consumers()) == 1:
        twin = after[0]
    ends = [constant(operand(twin, slot)) for slot in (1, 2)] if op(twin) == "Clip" else []
    if op(twin) != "Relu" and not (ends and all(end is not None for end in ends)):
        return ()
    low, high = (float(np.asarray(end).item()) for end in ends) if ends else (0.0, np.inf)
    slack = (rounded.high - rounded.low) / 255
    return (low, high) if low - slack <= rounded.low and rounded.high <= high + slack else ()
