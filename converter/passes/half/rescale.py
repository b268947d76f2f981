"""Putting the chosen powers of two into a graph. Float32 results stay the same, bit for bit."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_maps import carried_slots
from normfold.converter.passes.half.constants import replace_constant
from normfold.converter.passes.half.flow import Flow
from normfold.converter.passes.half.layers import rescale_layer
from normfold.converter.passes.half.regions import Region
from normfold.converter.passes.half.report import Repair
from normfold.runtime.base.types import Array
from normfold.runtime.graph import lineage
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.ops import SAMPLE_NORMS
from normfold.runtime.graph.values import constant, label


def rescale(flow: Flow, regions: list[Region], peaks: Peaks) -> list[Repair]:
    """Apply the regions and bring `peaks` up to date. The flow is stale afterwards."""
    powers = {value: own for region in regions for value, own in region.powers.items()}

    def power_of(value: ir.Value) -> Array:
        return powers.get(value, np.zeros(flow.channels[value].size, np.int32))

    repairs = [_describe(flow, region) for region in regions]
    for layer in flow.layers.values():
        if layer.source in powers or layer.target in powers:
            rescale_layer(layer, power_of(layer.source), power_of(layer.target))
    for node in flow.graph:
        if node in flow.links and (y := node.outputs[0]) in powers:
            for slot in carried_slots(node):
                if (array := constant(node.inputs[slot])) is not None and array.any():
                    with np.errstate(over="ignore"):  # A bound of 3e38 means "none".
                        scaled = np.ldexp(array, flow.channels[y].spread(powers[y]))
                    replace_constant(node, slot, scaled)
        elif (
            node.op_type in SAMPLE_NORMS
            and (node, 0) in flow.tolerant
            and (x := node.inputs[0]) in powers
        ):
            epsilon = read_epsilon(node) * 4.0 ** int(powers[x][0])
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
    for value, own in powers.items():
        _rescale_tensor(flow, value, own, peaks)
    return repairs


def _rescale_tensor(flow: Flow, value: ir.Value, powers: Array, peaks: Peaks) -> None:
    factor = np.ldexp(1.0, flow.channels[value].spread(powers))
    strict = flow.strict_uses(value)
    tolerant = [use for use in value.uses() if tuple(use) in flow.tolerant]
    plain = scaled = value
    if not flow.can_make(value):
        scaled = _multiply(value, factor, tolerant, "scale")
    elif flow.is_pinned(value):
        plain = _multiply(value, 1 / factor, strict, "unscale")
        plain.metadata_props.update(value.metadata_props)
        plain.doc_string = value.doc_string
        for position, output in enumerate(flow.graph.outputs):
            if output is value:
                flow.graph.outputs[position] = plain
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


def _describe(flow: Flow, region: Region) -> Repair:
    first, count = next(iter(region.powers)), len(region.powers)
    moved = np.concatenate(list(region.powers.values()))
    low, high = moved[moved != 0].min(), moved[moved != 0].max()
    factor = f"2^{low}" if low == high else f"2^{low} to 2^{high}"
    where = "it" if count == 1 and first.name and first.name in region.cause else f"'{first.name}'"
    where += f" and the {count - 1} tensors linked to it" if count > 2 else ""
    where += " and the next tensor" if count == 2 else ""
    by_channel = ", channel by channel" if np.ptp(moved) else ""
    added = sum(flow.is_pinned(value) for value in region.powers)
    return Repair(
        label(first.producer() or first.consumers()[0]),
        "rescaled",
        f"{region.cause}: scaled {where} by {factor}{by_channel}",
        f"{added} more Mul" if added else "none",
    )
