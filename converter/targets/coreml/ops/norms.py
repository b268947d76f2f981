"""Normalisations."""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.sizes import (
    along,
    fixed_size,
    known,
    reshape,
    sizes,
    unsqueeze,
)
from normfold.runtime.base.types import Array
from normfold.runtime.graph.norms import in_training_mode, read_epsilon

_MAX_GAIN_ERROR = 2e-3
"""How far rounding the variance and epsilon may move a channel's gain: two float16 steps."""

_MAX_CANCELLATION = 16
"""How many standard deviations the mean may be from zero before `s x + t` loses too many bits."""


def batch_norm(node: ir.Node, x: Var, *parameters: Var) -> Var:
    """MIL's own op, with its statistics, where it is safe; otherwise a scale and a shift."""
    if in_training_mode(node):
        raise Unsupported("it is in training mode; export the network after model.eval()")
    gamma, beta, mean, variance = map(mil.wide, parameters)
    epsilon = read_epsilon(node)
    deviation = np.sqrt(variance + epsilon)
    centred = bool((abs(mean) <= _MAX_CANCELLATION * deviation).all())
    to = mil.dtype(x)
    safe = to != np.float16 or (centred and _survive_half(gamma, beta, mean, variance, epsilon))
    # A rank-5 batch_norm kills the process on a Mac, so three spatial axes become two.
    if not safe or x.rank < 2 or (x.rank == 5 and None in known(x)[1:]):
        return _scale_and_shift(x, gamma / deviation, beta, mean, centred)
    arguments = {"mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
    if x.rank in (3, 4):
        return mb.batch_norm(x=x, epsilon=epsilon, **arguments)
    shape = sizes(x)
    plane = [1, 1] if x.rank == 2 else [shape[2] * shape[3], shape[4]]
    y = mb.batch_norm(x=reshape(x, shape[:2] + plane), epsilon=epsilon, **arguments)
    return reshape(y, shape)


def _survive_half(gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float) -> bool:
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + epsilon)
        stored = np.sqrt((variance.astype(np.float16) + np.float16(epsilon)).astype(np.float64))
        # The Neural Engine runs the op as a scale and an offset, so these must fit too.
        scale = gamma / deviation
        numbers = np.concatenate([gamma, beta, mean, scale, beta - scale * mean])
        fit = np.isfinite(numbers.astype(np.float16)).all()
        return bool(fit and (abs(stored / deviation - 1) <= _MAX_GAIN_ERROR).all())


def _scale_and_shift(x: Var, scale: Array, beta: Array, mean: Array, centred: bool) -> Var:
    """s (x − c) + (β − s (mean − c)), where c is 0 or the mean as x's type can hold it.

    Near a large mean x − c is exact, whereas s x − s mean would cancel after rounding.
    """
    limits = np.finfo(mil.dtype(x))
    axis = min(1, x.rank - 1)
    centre = np.zeros_like(mean)
    if not centred:
        centre = mean.clip(limits.min, limits.max).astype(limits.dtype).astype(np.float64)
        x = mb.sub(x=x, y=along(centre, axis, x.rank))
    size = abs(scale)
    factors = [scale]
    if size.max() > limits.max or size[size > 0].min(initial=1) < limits.smallest_normal:
        factors = [np.sqrt(size), np.sign(scale) * np.sqrt(size)]
    for factor in factors:
        x = mb.mul(x=x, y=along(factor, axis, x.rank))
    return mb.add(x=x, y=along(beta - scale * (mean - centre), axis, x.rank))


def _epsilon(node: ir.Node, x: Var) -> float:
    """Never rounded away, or a flat input would give 0 / 0."""
    epsilon = read_epsilon(node)
    return epsilon and max(epsilon, float(np.finfo(mil.dtype(x)).smallest_subnormal))


def _affine(x: Var, scale: Var, bias: Var) -> Var:
    y = mb.mul(x=x, y=mil.cast(scale, mil.dtype(x)))
    return y if bias is None else mb.add(x=y, y=mil.cast(bias, mil.dtype(x)))


def _per_channel(x: Var, scale: Var, bias: Var) -> Var:
    shape = [-1] + [1] * (x.rank - 2)
    return _affine(x, reshape(scale, shape), reshape(bias, shape))


def instance_norm(node: ir.Node, x: Var, scale: Var, bias: Var) -> Var:
    shape = sizes(x)
    flat = x if x.rank in (3, 4) else reshape(x, [*shape[:2], -1])
    constant = scale.val is not None and bias.val is not None
    arguments = {"gamma": scale, "beta": bias} if constant else {}
    y = mb.instance_norm(x=flat, epsilon=_epsilon(node, x), **arguments)
    y = y if flat is x else reshape(y, shape)
    return y if constant else _per_channel(y, scale, bias)


def group_norm(node: ir.Node, x: Var, scale: Var, bias: Var) -> Var:
    groups, shape = node.attributes["num_groups"].as_int(), sizes(x)
    # Two axes rather than one long one keep the op within the Neural Engine's limits.
    grouped = reshape(x, [shape[0], groups, -1, shape[-1] if x.rank > 2 else 1])
    y = mb.instance_norm(x=grouped, epsilon=_epsilon(node, x))
    if fixed_size(scale, 0) == groups:  # Before opset 21 there is one scale a group.
        return reshape(_per_channel(y, scale, bias), shape)
    return _per_channel(reshape(y, shape), scale, bias)


def layer_norm(node: ir.Node, x: Var, scale: Var, bias: Var = None) -> list[Var]:
    first = node.attributes.get_int("axis", -1) % x.rank
    axes, epsilon = list(range(first, x.rank)), _epsilon(node, x)
    if all(p is None or (p.val is not None and p.shape == x.shape[first:]) for p in (scale, bias)):
        y = mb.layer_norm(x=x, axes=axes, gamma=scale, beta=bias, epsilon=epsilon)
    else:
        y = _affine(mb.layer_norm(x=x, axes=axes, epsilon=epsilon), scale, bias)
    if len(node.outputs) == 1:
        return [y]
    x = mil.cast(x, np.float32)
    mean = mb.reduce_mean(x=x, axes=axes, keep_dims=True)
    return [y, mean, mb.rsqrt(x=_mean_square(mb.sub(x=x, y=mean), axes), epsilon=epsilon)]


def _mean_square(x: Var, axes: list[int]) -> Var:
    return mb.reduce_mean(x=mb.mul(x=x, y=x), axes=axes, keep_dims=True)


def rms_norm(node: ir.Node, x: Var, scale: Var) -> Var:
    axes = list(range(node.attributes.get_int("axis", -1) % x.rank, x.rank))
    full = mil.cast(x, np.float32)  # Squares overflow float16 from 256.
    gain = mb.rsqrt(x=_mean_square(full, axes), epsilon=_epsilon(node, full))
    return _affine(mil.cast(mb.mul(x=full, y=gain), mil.dtype(scale)), scale, None)


def mean_variance_norm(node: ir.Node, x: Var) -> Var:
    axes = [axis % x.rank for axis in node.attributes.get_ints("axes", [0, 2, 3]) or range(x.rank)]
    full = mil.cast(x, np.float32)
    centred = mb.sub(x=full, y=mb.reduce_mean(x=full, axes=axes, keep_dims=True))
    epsilon = node.attributes.get_float("epsilon", 1e-9)
    deviation = mb.add(x=mb.sqrt(x=_mean_square(centred, axes)), y=epsilon)
    return mil.cast(mb.real_div(x=centred, y=deviation), mil.dtype(x))


def lp_norm(node: ir.Node, x: Var) -> Var:
    reduce: Any = mb.reduce_l1_norm if node.attributes.get_int("p", 2) == 1 else mb.reduce_l2_norm
    norm = reduce(x=x, axes=[node.attributes.get_int("axis", -1) % x.rank], keep_dims=True)
    return mb.real_div(x=x, y=mb.select(cond=mb.equal(x=norm, y=0.0), a=1.0, b=norm))


def local_response_norm(node: ir.Node, x: Var) -> Var:
    size, get = node.attributes["size"].as_int(), node.attributes.get_float
    alpha, beta, bias = get("alpha", 1e-4), get("beta", 0.75), get("bias", 1.0)
    if size % 2 and x.rank in (3, 4):
        return mb.local_response_norm(x=x, size=size, alpha=alpha, beta=beta, k=bias)
    # Apple does not say on which side an even window is longer, so pool over the channels.
    shape = sizes(x)
    squares = unsqueeze(reshape(mb.mul(x=x, y=x), [*shape[:2], -1]), [1])
    pad = [(size - 1) // 2, size // 2, 0, 0]
    mean = mb.avg_pool(x=squares, kernel_sizes=[size, 1], pad_type="custom", pad=pad)
    base = mb.add(x=mb.mul(x=reshape(mean, shape), y=alpha), y=bias)
    return mb.mul(x=x, y=mb.pow(x=base, y=-beta))
