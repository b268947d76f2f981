"""Rounding with error feedback: each column makes up for the errors of those rounded before it.

With E = W − Q and the inputs' covariance H = L Lᵀ, the outputs' error is ‖E L‖². L is lower
triangular, so going from the last column to the first, column k adds L[k,k]² times the square of

    W[k] + Σ_{j>k} E[j] L[j,k] / L[k,k] − Q[k],

which the nearest code makes least. This is GPTQ, without its inverse.
"""

from dataclasses import dataclass

import numpy as np

from normfold.converter.passes.compress.palettes import Grid
from normfold.runtime.base.types import Array

_DAMPING = 0.01  # Of the mean variance.
_DOUBT = 2.0  # Of each column's own variance, where there are as many patches as columns.
_BLOCK, _PANEL = 64, 256


@dataclass(frozen=True)
class Feedback:
    """For each group: the columns in `order` of rising variance, L over its diagonal as `factors`,
    and in `costs` the diagonal's squares."""

    order: Array
    factors: Array
    costs: Array


def feedback_from(covariance: Array, patches: int) -> Feedback:
    """Few patches show correlations that are only chance, so they are trusted less."""
    groups, columns, _ = covariance.shape
    variances = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    order = np.argsort(variances, axis=1)
    unit = variances.mean(axis=1, keepdims=True)
    unit = np.maximum(unit, 1e-4 * unit.mean() or 1)
    extra = np.take_along_axis(_DAMPING + _DOUBT * columns / patches * variances / unit, order, 1)
    diagonal = np.arange(columns)
    for more in (1, 10, 1000):  # Rounding may leave a covariance a little short of definite.
        if groups == 1:
            matrix = covariance.take(order[0], axis=1).take(order[0], axis=2)
        else:
            matrix = covariance[np.arange(groups)[:, None, None], order[..., None], order[:, None]]
        matrix /= unit[..., None]
        matrix[:, diagonal, diagonal] += more * extra
        try:
            _factorise(matrix)
            break
        except np.linalg.LinAlgError:
            matrix = np.broadcast_to(np.eye(columns, dtype=np.float32), matrix.shape).copy()
    roots = matrix[:, diagonal, diagonal]
    matrix /= roots[:, None]
    return Feedback(order, matrix, roots**2 * unit)


def _factorise(matrix: Array) -> None:
    """Cholesky's factor, in place below the diagonal. NumPy's own would be in float64."""
    for start in range(0, matrix.shape[1], _PANEL):
        end = start + _PANEL
        panel = matrix[:, start:, start:end]
        panel -= matrix[:, start:, :start] @ matrix[:, start:end, :start].swapaxes(1, 2)
        panel[:, :_PANEL] = corner = np.linalg.cholesky(panel[:, :_PANEL])
        if end < matrix.shape[1]:
            panel[:, _PANEL:] = panel[:, _PANEL:] @ np.linalg.inv(corner).swapaxes(1, 2)


def round_columns(steps: Array, grid: Grid, feedback: Feedback) -> tuple[Array, Array]:
    """The codes for weights over their scales, as (group, row, column), and each row's error."""
    groups, order, factors = np.arange(len(steps))[:, None], feedback.order, feedback.factors
    weights = steps.swapaxes(1, 2)[groups, order]
    errors, misses = np.zeros_like(weights), np.zeros(steps.shape[:2])
    for end in range(weights.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = factors[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        targets += weights[:, start:end]
        inner = np.ascontiguousarray(factors[:, start:end, start:end].swapaxes(1, 2))
        own, done = weights[:, start:end], errors[:, start:end]
        for k in range(end - start - 1, -1, -1):
            target = targets[:, k]
            target += (inner[:, k, None, k + 1 :] @ done[:, k + 1 :])[:, 0]
            codes = grid.nearest(target)
            np.subtract(own[:, k], codes, out=done[:, k])
            own[:, k] = codes
        misses += (feedback.costs[:, None, start:end] @ np.square(targets - own))[:, 0]
    codes = np.empty(weights.shape, np.int8)
    codes[groups, order] = weights
    return codes.swapaxes(1, 2), misses
