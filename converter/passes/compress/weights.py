"""Compressing weights alone, to a width or to a size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.calibration import Calibration
from normfold.converter.passes.compress.matrices import Matrix, find_matrices
from normfold.converter.passes.compress.moments import PatchMoments, gather_moments, stretches
from normfold.converter.passes.compress.options import Compression, Packing
from normfold.converter.passes.compress.palettes import fit_grid, without_faint_scales
from normfold.converter.passes.compress.report import LayerWidth
from normfold.converter.passes.compress.rounded import Rounded, mean_shifts
from normfold.converter.passes.compress.rounding import feedback_from, round_columns
from normfold.converter.passes.compress.sensitivity import find_sensitivities
from normfold.converter.passes.compress.widths import Option, choose, smallest
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.palettes import want_palettes

_EXTRA_BITS = 0.39  # A weight, for all else in the file and for wider layers.
_MARGIN = 0.001  # Of a size, for what narrowing may yet add.

FileSize = Callable[[ir.Model], int]


@dataclass(frozen=True)
class _Layer:
    """`rounded` lacks the option that leaves the weights as they are. Damage is relative to the
    layer's own output where no gradient is known; else `touchiness` is the factor between them."""

    options: list[Option]
    rounded: dict[int, Rounded]
    touchiness: float | None


def compress_weights(
    model: ir.Model,
    asked: Compression,
    calibration: Calibration,
    packing: Packing,
    half: bool,
    file_size: FileSize,
) -> list[LayerWidth]:
    """In place. `file_size` says how large a model would be saved."""
    if not (matrices := find_matrices(model)):
        raise NormfoldError(
            f"{asked.flags[0]} finds nothing to compress: the model has no convolution, matrix "
            "product or table with float16 or float32 weights."
        )
    extra = _EXTRA_BITS * sum(matrix.size for matrix in matrices) / 8
    widths = [bits for bits in packing.widths if bits >= (asked.bits or 0)]
    sensitivities = dict(
        zip(map(id, matrices), find_sensitivities(model, matrices, calibration.fit), strict=True)
    )
    layers = []
    for matrix, moments in gather_moments(model, matrices, calibration.fit):
        tried = [b for b in widths if not asked.bits or (b - asked.bits) * matrix.size / 8 <= extra]
        layers.append(_try(matrix, moments, sensitivities[id(matrix)], tried, packing, half))

    want_palettes(model.graph)
    options = _comparable(layers)
    trial = model.clone()
    _apply(find_matrices(trial), layers, list(map(smallest, options)))
    least = file_size(trial)
    if asked.max_size is None:
        allowed = extra * (1 + (asked.bits or 0) / _EXTRA_BITS)
        # Where the graph itself takes more than the extra, there is no size left to keep to.
        spare = allowed * (1 - _MARGIN) - least if least <= allowed else extra
    elif least > asked.max_size:
        raise NormfoldError(
            f"The model does not fit in {asked.max_size:,} bytes: with {widths[0]} bits a weight "
            f"it takes {least:,}."
        )
    else:
        spare = asked.max_size * (1 - _MARGIN) - least
    chosen = choose(options, spare)
    report = [LayerWidth(m.name, c.bits, m.size) for m, c in zip(matrices, chosen, strict=True)]
    _apply(matrices, layers, chosen)
    return report


def _try(
    matrix: Matrix,
    moments: PatchMoments,
    sensitivity: Array | None,
    widths: Sequence[int],
    packing: Packing,
    half: bool,
) -> _Layer:
    """Round a matrix to each width, and see what that costs."""
    assert matrix.value.dtype is not None
    weights, floats = matrix.read(), 2 if half else matrix.value.dtype.bitwidth // 8
    groups, rows, columns = weights.shape
    covariances = moments.take_covariances()
    variances, by_column = np.ones((2, groups, columns), np.float32)
    feedbacks = []
    for part, covariance in zip(stretches(columns), covariances, strict=False):
        variances[:, part] = np.diagonal(covariance, axis1=1, axis2=2)
        feedbacks.append((part, found := feedback_from(covariance, moments.count)))
        np.put_along_axis(by_column[:, part], found.order, found.costs, axis=1)
    del covariances
    energy = np.vecdot(np.square(weights), variances[:, None]).ravel().astype(np.float64)
    if sensitivity is None:
        by_row = np.full(groups * rows, 1 / (energy.sum() or 1))
    else:
        by_row = np.repeat(sensitivity, groups * rows // len(sensitivity))

    count = matrix.scales
    options, rounded = [Option(8 * floats, floats * matrix.size, 0.0)], {}
    for bits in widths:
        costs = np.broadcast_to(by_column[:, None], weights.shape).reshape(count, -1)
        importance = by_row.reshape(count, -1).mean(axis=1, keepdims=True)
        grid = fit_grid(weights.reshape(count, -1), bits, importance, costs, floats == 2)
        if floats == 2 and sensitivity is not None:
            grid = without_faint_scales(grid, importance.ravel())
        scale = np.repeat(grid.scale, groups * rows // count).reshape(groups, rows, 1)
        steps = weights / scale
        codes, misses = np.empty(steps.shape, np.int8), np.zeros((groups, rows))
        for part, found in feedbacks:
            codes[..., part], missed = round_columns(steps[..., part], grid, found)
            misses += missed
        if not feedbacks:
            codes = grid.nearest(steps).astype(np.int8)
            misses = np.square(steps - codes).sum(axis=2)
        shifts = mean_shifts(matrix, moments, (steps - codes) * scale)
        size = -(-bits * matrix.size // 8) + floats * count
        size += packing.layer_bytes // 2 if bits == 8 else packing.layer_bytes + floats * 2**bits
        damage = float(by_row @ (misses * scale[..., 0].astype(np.float64) ** 2).ravel())
        options.append(Option(bits, size, damage))
        rounded[bits] = Rounded(codes, grid.scale, shifts)
    return _Layer(options, rounded, None if sensitivity is None else float(by_row @ energy))


def _comparable(layers: Sequence[_Layer]) -> list[list[Option]]:
    """A layer that no gradient reaches counts as one of the touchier."""
    known = [layer.touchiness for layer in layers if layer.touchiness is not None]
    guess = float(np.quantile(known, 0.75)) if known else 1.0
    return [
        [replace(o, damage=o.damage * guess) if x.touchiness is None else o for o in x.options]
        for x in layers
    ]


def _apply(matrices: Sequence[Matrix], layers: Sequence[_Layer], chosen: Sequence[Option]) -> None:
    for matrix, layer, option in zip(matrices, layers, chosen, strict=True):
        if (rounded := layer.rounded.get(option.bits)) is not None:
            rounded.write(matrix)
