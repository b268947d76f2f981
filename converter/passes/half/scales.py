"""How large a model's inputs are, as far as its graph says."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.estimate import NormMoments, implied_scales
from normfold.converter.passes.half.input_uses import input_uses
from normfold.converter.passes.half.probes import BYTE_SCALES, is_picture
from normfold.runtime.graph.float16 import LARGEST
from normfold.runtime.graph.interface import IMAGE_KEY, describe
from normfold.runtime.graph.ops import MOVES_DATA
from normfold.runtime.graph.values import op

_SIMILAR = 8.0  # Within this factor of 1, standard normal noise stands for the data.
_SOUND_SCALES = (8192.0, 65536.0)


def input_scales(traced: ChannelGraph, statistics: NormMoments) -> dict[ir.Value, float]:
    """The size of each float input that is not about 1. The first norms know best."""
    scales = implied_scales(traced, statistics)
    for value in traced.graph.inputs:
        if (
            value in traced.channels
            and value not in scales
            and IMAGE_KEY not in value.metadata_props
        ):
            scales[value] = _from_factors(traced, value) or _from_constants(value) or 1.0
    return {value: scale for value, scale in scales.items() if not 1 / _SIMILAR < scale < _SIMILAR}


def _from_factors(traced: ChannelGraph, start: ir.Value) -> float | None:
    """Bytes or 16-bit sound, where the first factors bring just those down to about 1.

    A picture's preprocessing has often been folded into its first layer, so that counts too.
    """
    value, gain, picture = start, 1.0, is_picture(describe(start))
    while node := next(
        (
            n
            for n in value.consumers()
            if n in traced.layers or op(n) in (*MOVES_DATA, "Add", "Sub")
        ),
        None,
    ):
        if (layer := traced.layers.get(node)) is not None:
            if picture or not layer.mixes:
                gain *= float(np.median(layer.spread(np.ones(traced.channels[layer.source].size))))
            if layer.mixes:
                break
        value = node.outputs[0]
    for low, high in (BYTE_SCALES, _SOUND_SCALES):
        if low * gain <= 1 <= high * gain:
            return 1 / gain
    return None


def _from_constants(value: ir.Value) -> float | None:
    """An input is about as large as what it is compared with, or what is taken from it."""
    uses = input_uses(value)
    sizes = [float(np.abs(array).max()) for array in (*uses.landmarks, *uses.offsets)]
    return max((size / 2 for size in sizes if 2 * _SIMILAR <= size <= LARGEST), default=None)
