"""Every MIL op that can be read.

A reading takes the builder and then the op's parameters, under their MIL names and with their MIL
defaults. Its annotations say what each must be: a `Tensor` may be computed, anything else must be
constant. A parameter that a reading does not name is refused.
"""

from collections.abc import Callable, Sequence

from normfold.runtime.formats.coreml.mil import (
    compression,
    draws,
    elementwise,
    indexing,
    layout,
    norms,
    products,
    recurrent,
    resizing,
    suppression,
    windows,
)
from normfold.runtime.graph.builder import Tensor

Reading = Callable[..., Tensor | Sequence[Tensor]]

_UNARY = {
    "abs": "Abs", "acos": "Acos", "asin": "Asin", "atan": "Atan", "atanh": "Atanh", "ceil": "Ceil",
    "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp", "floor": "Floor",
    "logical_not": "Not", "relu": "Relu", "round": "Round", "sigmoid": "Sigmoid", "sign": "Sign",
    "sin": "Sin", "sinh": "Sinh", "softplus": "Softplus", "softsign": "Softsign", "sqrt": "Sqrt",
    "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_BINARY = {
    "add": "Add", "equal": "Equal", "greater": "Greater", "greater_equal": "GreaterOrEqual",
    "less": "Less", "less_equal": "LessOrEqual", "logical_and": "And", "logical_or": "Or",
    "logical_xor": "Xor", "maximum": "Max", "minimum": "Min", "mul": "Mul", "pow": "Pow",
    "real_div": "Div", "sub": "Sub",
}  # fmt: skip
_REDUCTIONS = {
    "reduce_l1_norm": "ReduceL1", "reduce_l2_norm": "ReduceL2", "reduce_log_sum": "ReduceLogSum",
    "reduce_log_sum_exp": "ReduceLogSumExp", "reduce_max": "ReduceMax", "reduce_mean": "ReduceMean",
    "reduce_min": "ReduceMin", "reduce_prod": "ReduceProd", "reduce_sum": "ReduceSum",
    "reduce_sum_square": "ReduceSumSquare",
}  # fmt: skip
_NAMED_AS_THE_OP: list[Reading] = [
    draws.random_bernoulli, draws.random_categorical, draws.random_normal, draws.random_uniform,
    elementwise.cast, elementwise.clamped_relu, elementwise.clip, elementwise.dequantize,
    elementwise.elu, elementwise.exp2, elementwise.floor_div, elementwise.gelu, elementwise.inverse,
    elementwise.leaky_relu, elementwise.linear_activation, elementwise.log, elementwise.mod,
    elementwise.not_equal, elementwise.prelu, elementwise.quantize, elementwise.relu6,
    elementwise.rsqrt, elementwise.scaled_tanh, elementwise.select, elementwise.sigmoid_hard,
    elementwise.silu, elementwise.softplus_parametric, elementwise.square, elementwise.threshold,
    elementwise.thresholded_relu,
    indexing.argsort, indexing.gather, indexing.gather_along_axis, indexing.gather_nd,
    indexing.non_zero, indexing.one_hot, indexing.scatter, indexing.scatter_along_axis,
    indexing.scatter_nd, indexing.slice_by_index, indexing.slice_by_size, indexing.slice_update,
    indexing.sliding_windows, indexing.topk,
    layout.band_part, layout.batch_to_space, layout.concat, layout.crop, layout.depth_to_space,
    layout.expand_dims, layout.fill, layout.fill_like, layout.flatten2d, layout.identity,
    layout.pad, layout.pixel_shuffle, layout.pixel_unshuffle, layout.range_1d, layout.reshape,
    layout.reshape_like, layout.reverse, layout.shape, layout.space_to_batch,
    layout.space_to_depth, layout.split, layout.squeeze, layout.stack, layout.tile,
    layout.transpose,
    norms.batch_norm, norms.cumsum, norms.instance_norm, norms.l2_norm, norms.layer_norm,
    norms.local_response_norm, norms.softmax,
    products.einsum, products.linear, products.matmul, products.scaled_dot_product_attention,
    recurrent.gru, recurrent.lstm, recurrent.rnn,
    resizing.affine, resizing.resample, resizing.resize, resizing.resize_bilinear,
    resizing.resize_nearest_neighbor, resizing.upsample_bilinear,
    resizing.upsample_nearest_neighbor,
    suppression.non_maximum_suppression,
    windows.avg_pool, windows.conv, windows.conv_transpose, windows.l2_pool, windows.max_pool,
]  # fmt: skip
_COMPRESSED: list[Reading] = [
    compression.affine_dequantize, compression.blockwise_shift_scale, compression.cast,
    compression.lut_to_dense, compression.lut_to_sparse, compression.sparse_blockwise_shift_scale,
    compression.sparse_to_dense,
]  # fmt: skip

READINGS: dict[str, Reading] = {
    **{name: elementwise.unary(op_type) for name, op_type in _UNARY.items()},
    **{name: elementwise.binary(op_type) for name, op_type in _BINARY.items()},
    **{name: norms.reduction(op_type) for name, op_type in _REDUCTIONS.items()},
    "reduce_argmax": norms.extreme_index("ArgMax"),
    "reduce_argmin": norms.extreme_index("ArgMin"),
    **{reading.__name__: reading for reading in _NAMED_AS_THE_OP},
    **{f"constexpr_{reading.__name__}": reading for reading in _COMPRESSED},
}
