"""Which small numbers matter.

Trained networks are full of channels that are nearly zero and do nothing. A channel only needs
protecting from underflow if later layers magnify it. Its reference size is the magnitude beside
which its errors are judged: its own peak if it counts in full, and more the less it counts.
"""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.channel_maps import PRODUCTS, ChannelMap
from normfold.converter.passes.half.layers import WeightedOp
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import COSTLY_HEADROOM, COSTLY_LOSS, LARGEST, SMALLEST, Peaks
from normfold.runtime.graph.ops import SIZE_READERS

ReferenceSizes = dict[ir.Value, Array]

ACTIVATIONS = ("Celu", "Elu", "Gelu", "HardSwish", "Mish", "Selu", "Softplus", "Swish")
"""Elementwise ops whose slope is about 1 at most, and whose results grow like their operand."""

_GENTLE = (*ACTIVATIONS, "Erf", "HardSigmoid", "Sigmoid", "Softsign", "Tanh")
_ABSOLUTE = ("Softmax", "LogSoftmax", "Exp", "Cos")  # An error in x is a relative error in these.

# References drift upwards a little at each layer, so only a tensor this far below is unimportant.
_NEGLIGIBLE = 32
_WEIGHT_LOSS = 2.0**-11  # Underflow may cost as much as rounding a normal float16 does.


def find_reference_sizes(traced: ChannelGraph, peaks: Peaks) -> ReferenceSizes:
    """Work back from the outputs. A tensor that nothing depends on has an infinite reference."""
    references = {value: np.full(found.size, np.inf) for value, found in traced.channels.items()}

    def in_full(value: ir.Value, at_least: float = 0.0) -> None:
        if value in peaks and (size := max(peaks[value].max(), at_least)) > 0:
            references[value] = np.minimum(references[value], size)

    def settle(value: ir.Value) -> None:
        if value.is_graph_output() or any(u.graph is not traced.graph for u in value.consumers()):
            in_full(value)
        if value in peaks:
            reference, largest = references[value], peaks[value].max()
            reference = np.where(
                reference < _NEGLIGIBLE * largest, np.minimum(reference, largest), reference
            )
            references[value] = np.maximum(reference, peaks[value])

    for node in reversed(traced.graph):
        results = [value for value in node.outputs if value in references]
        for value in results:
            settle(value)
        operands = {slot: x for slot, x in enumerate(node.inputs) if x in references}
        if all(value in peaks for value in results):
            if (layer := traced.layers.get(node)) is not None:
                x = operands.pop(layer.slot)
                references[x] = np.minimum(
                    references[x], _reference_of_input(layer, references[layer.target])
                )
            for mapping in traced.maps.get(node, ()):
                operands.pop(mapping.slot, None)
                _pass_back(node, mapping, references, peaks)
            gentle = node.op_type in _GENTLE and 0 in operands
            if gentle and traced.channels[operands[0]] == traced.channels[results[0]]:
                x = operands.pop(0)
                references[x] = np.minimum(references[x], references[results[0]])
        if node.op_type not in SIZE_READERS:
            for x in operands.values():
                in_full(x, float(node.op_type in _ABSOLUTE))
    for value in traced.graph.inputs:
        if value in references:
            settle(value)
    return references


def _reference_of_input(layer: WeightedOp, reference: Array) -> Array:
    """Errors in all the inputs add up in an output: 1/r_i² = n mean_o(w_oi² / r_o²)."""
    groups, outputs, inputs, _ = layer.weights.shape
    with np.errstate(all="ignore"):
        weight = np.einsum("goi,go->gi", layer.power(), reference.reshape(groups, outputs) ** -2.0)
        result = np.nan_to_num(weight.ravel() * inputs / outputs) ** -0.5
    return np.asarray(result if layer.aligned else result.min())


def _pass_back(
    node: ir.Node, mapping: ChannelMap, references: ReferenceSizes, peaks: Peaks
) -> None:
    reference = references[mapping.target][mapping.targets]
    if node.op_type in PRODUCTS:  # The other operand magnifies errors along with the values.
        if mapping.source not in peaks or not (
            peaks[mapping.source].any() and peaks[mapping.target].any()
        ):
            return
        reference = reference * peaks[mapping.source].max() / peaks[mapping.target].max()
    np.minimum.at(
        references[mapping.source],
        mapping.sources,
        reference if mapping.paired else reference.min(),
    )


def underflow_loss(peak: Array, reference: Array) -> Array:
    """The share of each channel's reference that is lost below float16's smallest step."""
    return np.asarray(np.minimum(peak, SMALLEST / 2) / reference)


def range_fault(peak: Array, reference: Array, limit: float = LARGEST) -> str | None:
    """Why a tensor cannot be float16 as it is."""
    if peak.max() * COSTLY_HEADROOM > limit:
        return f"reaches {peak.max():.3g}"
    loss = underflow_loss(peak, reference)
    if np.mean(loss**2) > COSTLY_LOSS**2:
        return f"falls to {peak[loss.argmax()]:.3g}"
    return None


def weight_fault(
    layer: WeightedOp,
    peaks: Peaks,
    references: ReferenceSizes,
    taken: Array | int = 0,
    given: Array | int = 0,
) -> str | None:
    """Why a layer's weights do not suit float16, once its ends are scaled by these powers of 2."""
    weights = layer.weights
    with np.errstate(over="ignore", under="ignore"):
        if np.any(taken) or np.any(given):
            weights = np.ldexp(weights, layer.shifts(np.asarray(taken), np.asarray(given)))
        largest = max(weights.max(), -weights.min())
        if LARGEST < largest < np.inf:
            return f"a weight of {largest:.3g} is beyond float16"
        if layer.source not in peaks:
            return None
        energy = layer.by_input(np.ldexp(peaks[layer.source], taken)) ** 2
        reference = np.ldexp(references[layer.target], given).reshape(len(weights), -1)
        allowed, step = (_WEIGHT_LOSS * reference) ** 2, SMALLEST / 4
        if (weights.shape[3] * step**2 * energy.sum(axis=1, keepdims=True) <= allowed).all():
            return None  # Even if every weight were that small: the usual case, and quick.
        errors = np.minimum(np.abs(weights), step) / step
        lost = np.einsum("goik,goik,gi->go", errors, errors, energy * step**2)
    if np.mean(lost / allowed) > 1:
        worst = np.unravel_index(np.argmax(lost / allowed), lost.shape)
        return f"weights of {np.abs(weights[worst]).max():.3g} are too small for float16"
    return None
