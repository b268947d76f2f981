"""The table of ONNX ops that can be written to Core ML. Importing it does not load coremltools."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from normfold.converter.targets.coreml.ops import (
    activations,
    convolutions,
    elementwise,
    indexing,
    layout,
    norms,
    padding,
    pools,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
    spectra,
)
from normfold.converter.targets.coreml.ops.activations import neuron
from normfold.converter.targets.coreml.ops.elementwise import binary, unary
from normfold.converter.targets.coreml.ops.reductions import global_pool, position, reduction


@dataclass(frozen=True)
class Lowering:
    """`lower` takes the node and its inputs as MIL variables, and returns its output or outputs.

    The inputs at the positions in `constant` must be constants. An op that `wraps` can overflow,
    so it is refused for the narrow integers that Core ML would compute in 32 bits.
    """

    lower: Callable[..., Any]
    constant: tuple[int, ...] = ()
    wraps: bool = False


LOWERINGS: dict[str, Lowering] = {
    # Convolutions, pools and products
    "Conv": Lowering(convolutions.conv),
    "ConvTranspose": Lowering(convolutions.conv_transpose, (1,)),
    "AveragePool": Lowering(pools.average_pool),
    "MaxPool": Lowering(pools.max_pool),
    "LpPool": Lowering(pools.lp_pool),
    "MaxUnpool": Lowering(pools.max_unpool, (2,)),
    "Col2Im": Lowering(convolutions.col2im, (1, 2)),
    "GlobalAveragePool": Lowering(global_pool("reduce_mean")),
    "GlobalMaxPool": Lowering(global_pool("reduce_max")),
    "GlobalLpPool": Lowering(reductions.global_lp_pool),
    "Gemm": Lowering(products.gemm),
    "MatMul": Lowering(products.matmul),
    "Einsum": Lowering(products.einsum, wraps=True),
    "Attention": Lowering(products.attention),
    "LSTM": Lowering(recurrent.lstm, (1, 2, 3, 4, 7)),
    "GRU": Lowering(recurrent.gru, (1, 2, 3, 4)),
    "RNN": Lowering(recurrent.rnn, (1, 2, 3, 4)),
    "STFT": Lowering(spectra.stft, (1, 2, 3)),
    "DFT": Lowering(spectra.dft, (1, 2)),
    # Norms
    "BatchNormalization": Lowering(norms.batch_norm, (1, 2, 3, 4)),
    "InstanceNormalization": Lowering(norms.instance_norm),
    "GroupNormalization": Lowering(norms.group_norm),
    "LayerNormalization": Lowering(norms.layer_norm),
    "RMSNormalization": Lowering(norms.rms_norm),
    "MeanVarianceNormalization": Lowering(norms.mean_variance_norm),
    "LpNormalization": Lowering(norms.lp_norm),
    "LRN": Lowering(norms.local_response_norm),
    # Activations
    "Relu": Lowering(activations.relu),
    "LeakyRelu": Lowering(neuron("relu", alpha=0.01)),
    "PRelu": Lowering(activations.prelu),
    "Elu": Lowering(neuron("elu", alpha=1.0)),
    "Sigmoid": Lowering(neuron("sigmoid")),
    "HardSigmoid": Lowering(neuron("hard_sigmoid", alpha=0.2, beta=0.5)),
    "HardSwish": Lowering(neuron("hard_swish")),
    "Tanh": Lowering(neuron("tanh")),
    "Softplus": Lowering(neuron("softplus")),
    "Softsign": Lowering(neuron("softsign")),
    "Gelu": Lowering(activations.gelu),
    "Swish": Lowering(activations.swish),
    "Mish": Lowering(activations.mish),
    "Selu": Lowering(activations.selu),
    "Celu": Lowering(activations.celu),
    "Clip": Lowering(activations.clip),
    "ThresholdedRelu": Lowering(activations.thresholded_relu),
    "Shrink": Lowering(activations.shrink),
    "Softmax": Lowering(activations.softmax),
    "LogSoftmax": Lowering(activations.log_softmax),
    "Hardmax": Lowering(reductions.hardmax),
    # Functions of one input
    "Abs": Lowering(unary("abs")),
    "Acos": Lowering(unary("acos")),
    "Acosh": Lowering(elementwise.acosh),
    "Asin": Lowering(unary("asin")),
    "Asinh": Lowering(elementwise.asinh),
    "Atan": Lowering(unary("atan")),
    "Atanh": Lowering(unary("atanh")),
    "Ceil": Lowering(unary("ceil")),
    "Cos": Lowering(unary("cos")),
    "Cosh": Lowering(unary("cosh")),
    "Erf": Lowering(unary("erf")),
    "Exp": Lowering(unary("exp")),
    "Floor": Lowering(unary("floor")),
    "Log": Lowering(unary("log", epsilon=0.0)),
    "Neg": Lowering(elementwise.neg, wraps=True),
    "Reciprocal": Lowering(unary("inverse", epsilon=0.0)),
    "Round": Lowering(elementwise.round_to_even),
    "Sign": Lowering(unary("sign")),
    "Sin": Lowering(unary("sin")),
    "Sinh": Lowering(unary("sinh")),
    "Sqrt": Lowering(unary("sqrt")),
    "Tan": Lowering(unary("tan")),
    "Identity": Lowering(elementwise.identity),
    "Cast": Lowering(elementwise.cast),
    # Arithmetic
    "Add": Lowering(binary("add"), wraps=True),
    "Sub": Lowering(binary("sub"), wraps=True),
    "Mul": Lowering(binary("mul"), wraps=True),
    "Div": Lowering(elementwise.div),
    "Mod": Lowering(elementwise.mod),
    "Pow": Lowering(elementwise.power),
    "Max": Lowering(binary("maximum")),
    "Min": Lowering(binary("minimum")),
    "Sum": Lowering(binary("add")),
    "Mean": Lowering(elementwise.mean),
    # Comparisons and logic
    "Equal": Lowering(elementwise.equal),
    "Greater": Lowering(binary("greater")),
    "GreaterOrEqual": Lowering(binary("greater_equal")),
    "Less": Lowering(binary("less")),
    "LessOrEqual": Lowering(binary("less_equal")),
    "And": Lowering(binary("logical_and")),
    "Or": Lowering(binary("logical_or")),
    "Xor": Lowering(binary("logical_xor")),
    "Not": Lowering(unary("logical_not")),
    "IsNaN": Lowering(elementwise.is_nan),
    "IsInf": Lowering(elementwise.is_inf),
    "Where": Lowering(elementwise.where),
    # Reductions
    "ReduceSum": Lowering(reduction("reduce_sum"), (1,), wraps=True),
    "ReduceMean": Lowering(reduction("reduce_mean"), (1,)),
    "ReduceMax": Lowering(reduction("reduce_max"), (1,)),
    "ReduceMin": Lowering(reduction("reduce_min"), (1,)),
    "ReduceProd": Lowering(reduction("reduce_prod"), (1,), wraps=True),
    "ReduceL1": Lowering(reduction("reduce_l1_norm"), (1,), wraps=True),
    "ReduceL2": Lowering(reduction("reduce_l2_norm"), (1,)),
    "ReduceLogSum": Lowering(reduction("reduce_log_sum"), (1,)),
    "ReduceLogSumExp": Lowering(reduction("reduce_log_sum_exp"), (1,)),
    "ReduceSumSquare": Lowering(reduction("reduce_sum_square"), (1,), wraps=True),
    "ArgMax": Lowering(position("reduce_argmax")),
    "ArgMin": Lowering(position("reduce_argmin")),
    "TopK": Lowering(reductions.top_k, (1,)),
    "CumSum": Lowering(reductions.cumsum, (1,), wraps=True),
    # Shapes and layout
    "Shape": Lowering(layout.shape),
    "Size": Lowering(layout.size),
    "ConstantOfShape": Lowering(layout.constant_of_shape),
    "Range": Lowering(layout.range_),
    "Reshape": Lowering(layout.reshape),
    "Flatten": Lowering(layout.flatten),
    "Squeeze": Lowering(layout.squeeze, (1,)),
    "Unsqueeze": Lowering(layout.unsqueeze, (1,)),
    "Transpose": Lowering(layout.transpose),
    "Concat": Lowering(layout.concat),
    "Split": Lowering(layout.split),
    "Slice": Lowering(layout.slice_, (3, 4)),
    "Tile": Lowering(layout.tile),
    "Expand": Lowering(layout.expand),
    "DepthToSpace": Lowering(layout.depth_to_space),
    "SpaceToDepth": Lowering(layout.space_to_depth),
    "Pad": Lowering(padding.pad, (2, 3)),
    "Resize": Lowering(resizing.resize, (1, 2)),
    "GridSample": Lowering(sampling.grid_sample),
    "AffineGrid": Lowering(sampling.affine_grid, (1,)),
    "RoiAlign": Lowering(sampling.roi_align),
    # Indexing
    "Gather": Lowering(indexing.gather),
    "GatherElements": Lowering(indexing.gather_elements),
    "GatherND": Lowering(indexing.gather_nd),
    "ScatterElements": Lowering(indexing.scatter_elements),
    "ScatterND": Lowering(indexing.scatter_nd),
    "ReverseSequence": Lowering(indexing.reverse_sequence),
    "NonZero": Lowering(indexing.non_zero),
    "OneHot": Lowering(indexing.one_hot, (1,)),
    "Trilu": Lowering(indexing.trilu),
}

RESPELT = ("CastLike", "Constant", "Dropout", "Scatter", "Upsample")
"""Ops that canonical form removes or turns into those of the table."""
