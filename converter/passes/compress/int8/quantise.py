"""The steps of `--int8`, in order."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.calibration import Calibration
from normfold.converter.passes.compress.int8.equalise import plan_equalising, trace_region
from normfold.converter.passes.compress.int8.grids import ByteGrid, choose_grid, round_to_grid
from normfold.converter.passes.compress.int8.region import find_region
from normfold.converter.passes.compress.int8.statistics import measure_histograms, measure_spreads
from normfold.converter.passes.compress.int8.touchy import without_touchy
from normfold.converter.passes.compress.int8.weights import round_bias, round_weights, write_bytes
from normfold.converter.passes.compress.matrices import find_matrices
from normfold.converter.passes.compress.moments import gather_moments
from normfold.converter.passes.compress.options import Packing
from normfold.converter.passes.compress.report import LayerWidth
from normfold.converter.passes.half.layers import absorb_gemm_factors
from normfold.converter.passes.half.operands import index_arithmetic, is_float
from normfold.converter.passes.half.rescale import rescale
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.palettes import want_palettes
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.rounded_activations import rounded_activations
from normfold.runtime.graph.values import is_constant
from normfold.runtime.samples.batching import Batch

_TRIAL_RUNS = 4


def quantise(
    model: ir.Model, calibration: Calibration, packing: Packing, half: bool
) -> list[LayerWidth]:
    """In place. `half` says that the model will be narrowed to float16."""
    graph, runs = model.graph, calibration.fit
    absorb_gemm_factors(graph)
    make_names_unique(model)
    nodes, grids = _equalise_and_choose_grids(model, _layers(model), runs, half)
    layers = without_touchy(model, _read(nodes), grids, runs[:_TRIAL_RUNS])
    steps = {layer.node: grids[layer.x].step for layer in layers}

    matrices = find_matrices(model)
    widths = [
        LayerWidth(m.name, 8, m.size, any(x.node in steps for x in m.layers)) for m in matrices
    ]
    floats = [matrix for matrix in matrices if read_quantised(matrix.value) is None]
    rounded = [
        (matrix, round_weights(matrix, moments, steps, half))
        for matrix, moments in gather_moments(model, floats, runs)
    ]
    for matrix, weights in rounded:
        write_bytes(matrix, weights)
    region = find_region(graph, layers)
    for value in region.tensors:
        round_to_grid(value, grids[value], region.nodes)
    if packing.integer_biases and not half:  # Float16 cannot hold so fine a step.
        for node, step in steps.items():
            round_bias(node, step)
    want_palettes(graph)
    return widths


def _read(nodes: Sequence[ir.Node]) -> list[Linear]:
    return [layer for layer in map(read_linear, nodes) if layer is not None]


def _layers(model: ir.Model) -> list[Linear]:
    """Those that could compute in integers: none within a branch or a loop can be watched."""
    if rounded_activations(model.graph):
        raise NormfoldError("The source already rounds its activations; leave --int8 out.")
    stored = {layer.node for matrix in find_matrices(model) for layer in matrix.layers}
    nodes = stored - index_arithmetic(model.graph)
    layers = _read([node for node in model.graph if node in nodes])
    if found := [layer for layer in layers if is_float(layer.x) and not is_constant(layer.x)]:
        return found
    if layers and uses_half(model):
        raise NormfoldError("--int8 needs a float32 source, or else --precision fp32.")
    raise NormfoldError(
        "--int8 finds no convolution or matrix product with float weights, outside branches and "
        "loops. To compress weights alone, use --bits 8."
    )


def _equalise_and_choose_grids(
    model: ir.Model, layers: list[Linear], runs: Sequence[Batch], half: bool
) -> tuple[list[ir.Node], dict[ir.Value, ByteGrid]]:
    """The layers whose tensors are finite, and a grid for each tensor that they need rounded."""
    region = find_region(model.graph, layers)
    traced = trace_region(model.graph, region, layers)
    channels = {value: traced.channels[value] for value in region.tensors}
    spreads = measure_spreads(model, channels, runs)
    if unsound := [value for value in region.tensors if value not in spreads]:
        lost = region.needing(unsound)
        if not 0 < len(rest := [x for x in layers if x.node not in lost]) < len(layers):
            raise NormfoldError(
                f"--int8 finds no range for '{unsound[0].name}': on the samples it is infinite, "
                "NaN or empty."
            )
        return _equalise_and_choose_grids(model, rest, runs, half)

    rescalings = plan_equalising(traced, spreads, layers)
    powers = {value: own for rescaling in rescalings for value, own in rescaling.powers.items()}
    factors = {
        value: np.ldexp(np.ones(channels[value].size), powers.get(value, 0))
        for value in region.tensors.values()
    }
    histograms = measure_histograms(model, channels, spreads, factors, runs)
    chosen = {value: choose_grid(histogram, half) for value, histogram in histograms.items()}
    rescale(traced, rescalings, {})
    make_names_unique(model)
    # A Mul may now stand before a tensor's readers, and its result takes that tensor's place.
    places = zip(region.tensors.values(), find_region(model.graph, layers).tensors, strict=True)
    return [layer.node for layer in layers], {value: chosen[first] for first, value in places}
