"""Putting the chosen powers of two into a graph. Float32 results stay the same, bit for bit."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.channel_maps import scaled_slots
from normfold.converter.passes.half.constants import replace_constant
from normfold.converter.passes.half.layers import rescale_layer
from normfold.converter.passes.half.report import Repair
from normfold.converter.passes.half.rescale_plan import Rescaling
from normfold.runtime.base.types import Array
from normfold.runtime.graph import lineage
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.ops import SAMPLE_NORMS
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import constant


def rescale(traced: ChannelGraph, rescalings: list[Rescaling], peaks: Peaks) -> list[Repair]:
    """Apply the rescalings and bring `peaks` up to date. `traced` is stale afterwards."""
    powers = {value: own for rescaling in rescalings for value, own in rescaling.powers.items()}

    def power_of(value: ir.Value) -> Array:
        return powers.get(value, np.zeros(traced.channels[value].size, np.int32))

    repairs = [_describe(traced, rescaling) for rescaling in rescalings]
    for layer in traced.layers.values():
        if layer.source in powers or layer.target in powers:
            rescale_layer(layer, power_of(layer.source), power_of(layer.target))
    for node in traced.graph:
        if node in traced.maps and (y := node.outputs[0]) in powers:
            for slot in scaled_slots(node):
                if (array := constant(node.inputs[slot])) is not None and array.any():
                    with np.errstate(over="ignore"):  # A bound of 3e38 means "none".
                        scaled = np.ldexp(array, traced.channels[y].spread(powers[y]))
                    replace_constant(node, slot, scaled)
        elif (
            node.op_type in SAMPLE_NORMS
            and (node, 0) in traced.tolerant
            and (x := node.inputs[0]) in powers
        ):
            epsilon = read_epsilon(node) * 4.0 ** int(powers[x][0])
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
    for value, own in powers.items():
        _rescale_tensor(traced, value, own, peaks)
    return repairs


def _rescale_tensor(traced: ChannelGraph, value: ir.Value, powers: Array, peaks: Peaks) -> None:
    factor = np.ldexp(1.0, traced.channels[value].spread(powers))
    strict = traced.strict_uses(value)
    tolerant = [use for use in value.uses() if tuple(use) in traced.tolerant]
    plain = scaled = value
    if not traced.can_make(value):
        scaled = _multiply(value, factor, tolerant, "scale")
    elif traced.is_pinned(value):
        plain = _multiply(value, 1 / factor, strict, "unscale")
        plain.metadata_props.update(value.metadata_props)
        plain.doc_string = value.doc_string
        for position, output in enumerate(traced.graph.outputs):
            if output is value:
                traced.graph.outputs[position] = plain
    lineage.mark_rescaled(scaled, factor)
    if plain is not scaled and plain.name == scaled.name:  # Folding had renamed it already.
        scaled.name = f"{scaled.name}.scaled"
    if value in peaks:
        peaks[plain] = peaks[value]
        peaks[scaled] = np.ldexp(peaks[plain], powers)


def _multiply(
    value: ir.Value, factor: Array, uses: Sequence[tuple[ir.Node, int]], role: str
) -> ir.Value:
    """A Mul of the value for the given uses. Its result starts out under the value's name."""
    name = f"{value.name}.{role}"
    result = builder_after(value).op(
        "Mul", value, np.asarray(factor, np.float32), name=name, like=value
    )
    lineage.takes_over(result, value)
    for user, slot in uses:
        user.replace_input_with(slot, result)
    return result


def _describe(traced: ChannelGraph, rescaling: Rescaling) -> Repair:
    first, count = next(iter(rescaling.powers)), len(rescaling.powers)
    moved = np.concatenate(list(rescaling.powers.values()))
    low, high = moved[moved != 0].min(), moved[moved != 0].max()
    factor = f"2^{low}" if low == high else f"2^{low} to 2^{high}"
    where = "it" if count == 1 and first is rescaling.culprit else f"'{source_name(first)}'"
    where += f" and the {count - 1} tensors linked to it" if count > 2 else ""
    where += " and the next tensor" if count == 2 else ""
    by_channel = ", channel by channel" if np.ptp(moved) else ""
    added = sum(traced.is_pinned(value) for value in rescaling.powers)
    return Repair(
        source_name(first.producer() or first.consumers()[0]),
        "rescaled",
        f"{rescaling.cause}: scaled {where} by {factor}{by_channel}",
        f"{added} more Mul" if added else "none",
    )
