"""Batch norms whose statistics float16 cannot hold.

y = gain (x - mean) + beta with gain = gamma / sqrt(variance + epsilon) has many spellings. We pick
statistics that float16 holds exactly, and move what that changes into gamma and beta, in float64.
"""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.constants import replace_constant
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import LARGEST, SMALLEST, SMALLEST_NORMAL
from normfold.runtime.graph.norms import read_norm

# The error that rounding the statistics may cause, on average and in the worst channel.
_TYPICAL_ERROR, _WORST_ERROR = 2.0**-10, 2.0**-7
# Variances with room to spare in float16: 16 times the new epsilon, and a quarter of the maximum.
_LOWEST_VARIANCE, _HIGHEST_VARIANCE = 2.0**-10, 2.0**14


def _rounded(numbers: Array | float) -> Array:
    return np.asarray(numbers).astype(np.float16).astype(np.float64)


def norm_fault(node: ir.Node) -> str | None:
    """What goes wrong when the statistics are simply rounded to float16."""
    if (parameters := read_norm(node)) is None:
        return None
    gamma, beta, mean, variance, epsilon = parameters
    total = variance + epsilon
    if total.max() > LARGEST:
        return f"a variance of {total.max():.3g} is beyond float16"
    if np.abs(mean).max() > LARGEST:
        return f"a mean of {np.abs(mean).max():.3g} is beyond float16"

    def too_large(change: Array) -> bool:
        """Judge a change in the normalised value by what it does to the output."""
        errors = np.abs(gamma * change) / (np.abs(gamma) + np.abs(beta) + SMALLEST)
        return not (errors.max() <= _WORST_ERROR and np.mean(errors**2) <= _TYPICAL_ERROR**2)

    with np.errstate(divide="ignore", invalid="ignore"):
        if too_large(np.sqrt(total / (_rounded(variance) + _rounded(epsilon))) - 1):
            return f"a variance plus epsilon of {total.min():.3g} is too small for float16"
    if too_large((_rounded(mean) - mean) / np.sqrt(total)):
        return "its means are too large beside its deviations to be rounded to float16"
    return None


def respell_norm(node: ir.Node, taken: Array | int = 0, given: Array | int = 0) -> None:
    """Rewrite a norm with safe statistics, for an input scaled by 2^taken and an output by 2^given.

    A variance that float16 can hold keeps its meaning.
    """
    parameters = read_norm(node)
    assert parameters is not None
    gamma, beta, mean, variance, epsilon = parameters
    gain = np.ldexp(parameters.scale, given - taken)
    mean, total = np.ldexp(mean, taken), np.ldexp(variance + epsilon, 2 * taken)

    total = np.where((total >= _LOWEST_VARIANCE) & (total <= _HIGHEST_VARIANCE), total, 1.0)
    safe_variance = _rounded(total - SMALLEST_NORMAL)
    safe_mean = _rounded(np.clip(mean, -LARGEST, LARGEST))
    gamma = gain * np.sqrt(safe_variance + SMALLEST_NORMAL)
    beta = np.ldexp(beta, given) + gain * (safe_mean - mean)
    for slot, array in enumerate((gamma, beta, safe_mean, safe_variance), start=1):
        replace_constant(node, slot, array)
    node.attributes["epsilon"] = ir.AttrFloat32("epsilon", SMALLEST_NORMAL)
