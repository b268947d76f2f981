"""Weights as signed bytes, with a step for each output channel, and biases as integer sums."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.int8.grids import storable
from normfold.converter.passes.compress.matrices import Matrix
from normfold.converter.passes.compress.moments import PatchMoments, stretches
from normfold.converter.passes.compress.palettes import Grid
from normfold.converter.passes.compress.rounded import Rounded, mean_shifts
from normfold.converter.passes.compress.rounding import feedback_from, round_columns
from normfold.converter.passes.half.constants import set_input
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import set_inputs
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.values import label, operand

_TOP = 127
_LARGEST_BIAS = 2.0**29  # In steps. The rest of int32's range is left to the sum.


def write_bytes(matrix: Matrix, rounded: Rounded) -> None:
    """With a zero point, which some runtimes look for before they fuse a layer."""
    [(reader, slot), *_] = matrix.value.uses()
    rounded.write(matrix)
    stored = read_quantised(reader.inputs[slot])
    assert stored is not None
    zero = builder_before(stored.node).constant(stored.zero, f"{label(stored.node)}.zero")
    set_inputs(stored.node, [*stored.node.inputs, zero])


def round_weights(
    matrix: Matrix, moments: PatchMoments, steps: Mapping[ir.Node, float], half: bool
) -> Rounded:
    """With error feedback. `steps` are those of the layers' inputs, where they are rounded."""
    weights = matrix.read()
    groups, rows, columns = weights.shape
    scale = np.abs(weights).reshape(matrix.scales, -1).max(axis=1) / _TOP
    for layer in matrix.layers:
        if layer.node in steps and (bias := layer.bias()) is not None and bias.shape == scale.shape:
            scale = np.maximum(scale, np.abs(bias) / steps[layer.node] / _LARGEST_BIAS)
    scale = storable(scale, half, upward=True)
    by_row = np.repeat(scale, groups * rows // len(scale)).reshape(groups, rows, 1)
    exact, grid = weights / by_row, Grid(scale, np.arange(-_TOP, _TOP + 1, dtype=np.float32))
    codes = np.rint(exact).clip(-_TOP, _TOP).astype(np.int8)
    for part, covariance in zip(stretches(columns), moments.take_covariances(), strict=False):
        feedback = feedback_from(covariance, moments.count)
        codes[..., part] = round_columns(exact[..., part], grid, feedback)[0]
    return Rounded(codes, scale, mean_shifts(matrix, moments, (exact - codes) * by_row))


def round_bias(node: ir.Node, step: float) -> None:
    """Make a bias int32, in steps of the sum that it joins. `step` is that of the input."""
    layer = read_linear(node)
    if layer is None or layer.quantised is None or not layer.quantised_by_output:
        return
    steps, bias = layer.quantised.scale * np.float32(step), layer.bias()
    if operand(node, 2) is None or bias is None or bias.shape != (layer.outputs,):
        return
    if np.abs(codes := np.rint(bias / steps)).max() <= 2 * _LARGEST_BIAS:
        arrays = codes.astype(np.int32), steps, np.zeros(steps.shape, np.int32)
        stored = builder_before(node).op("DequantizeLinear", *arrays, axis=0)
        stored.type, stored.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(bias.shape)
        set_input(node, 2, stored)
