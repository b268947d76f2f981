"""Making an input take an image, by putting its preprocessing in the graph for fold to absorb."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.interface.options import ImageInput, is_channels_last
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.interface import ImageSpec, describe, mark_image


def take_image(graph: ir.Graph, value: ir.Value, image: ImageInput) -> None:
    """Replace an input by one of the same name that takes float32 pixels, channels first."""
    spec = describe(value)
    last = is_channels_last(spec.shape)
    if spec.image is not None:
        raise NormfoldError(f"Input '{spec.name}' already takes an image; leave --image out.")
    shape = spec.shape or ()
    shape = tuple(shape[axis] for axis in (0, 3, 1, 2)) if last else shape
    if len(shape) != 4 or shape[:2] not in ((1, 1), (1, 3)):
        raise NormfoldError(
            f"An image input needs a batch of 1 and 1 or 3 channels, as in [1, 3, height, width] "
            f"or [1, height, width, 3], but the input is {spec}."
        )
    channels = 1 if shape[1] == 1 else 3
    if not {len(image.shift), len(image.deviation)} <= {1, channels}:
        raise NormfoldError(
            f"--mean and --std take one number, or one for each of the {channels} in input {spec}."
        )
    assert value.dtype is not None
    std = np.broadcast_to(image.deviation, channels)
    usual = 1 / 255 if value.dtype.is_floating_point() else 1
    scale, bias = (image.scale or usual) / std, -np.asarray(image.shift) / std + 0.0
    if usual == 1 and ((scale != 1).any() or bias.any()):
        raise NormfoldError(
            f"Input {spec} takes whole pixels; leave out --scale, --mean and --std."
        )

    pixels = y = ir.val(
        spec.name, ir.DataType.FLOAT, shape, metadata_props=dict(value.metadata_props)
    )
    pixels.doc_string = value.doc_string
    layout = "GRAYSCALE" if channels == 1 else image.color
    mark_image(pixels, ImageSpec(layout, tuple(scale.tolist()), tuple(bias.tolist())))
    b = Builder(graph, spec.name, next(iter(graph), None))
    if value.dtype != pixels.dtype:
        y = b.op("Cast", y, to=value.dtype)
    if (scale != 1).any():
        y = b.op("Mul", y, scale.reshape(1, -1, 1, 1).astype(value.dtype.numpy()))
    if bias.any():
        y = b.op("Add", y, bias.reshape(1, -1, 1, 1).astype(value.dtype.numpy()))
    if last:
        y = b.op("Transpose", y, perm=[0, 2, 3, 1])
    value.replace_all_uses_with(y, replace_graph_outputs=True)
    graph.inputs[graph.inputs.index(value)] = pixels
