"""Facts about ONNX's standard ops. What a pass does about them stays in that pass.

Test a node with `op(node) in LINEAR`, which is false for a custom op of the same name.
"""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


CONVOLUTIONS = _ops("Conv ConvTranspose")
LINEAR = CONVOLUTIONS | _ops("Gemm MatMul")
"""Sums of products of an input and a weight."""

POOLS = _ops("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _ops("GlobalAveragePool GlobalLpPool GlobalMaxPool")

UNARY = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor "
    "Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
    "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | _ops(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Div Max Mean Min Mod Mul Or Pow PRelu "
    "Sub Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING
"""Each number of the result depends only on those at its own position, after broadcasting."""

RESHAPES = _ops("Flatten Reshape Squeeze Unsqueeze")
"""The same numbers in the same order."""
VIEWS = RESHAPES | _ops("Identity Transpose")
"""Each number of the first input exactly once."""
SELECTIONS = VIEWS | _ops(
    "DepthToSpace Expand Gather GatherElements GatherND Slice SpaceToDepth Split Tile"
)
"""Only numbers of the first input, perhaps repeated or left out."""
MOVES_DATA = SELECTIONS | _ops("Concat Pad Trilu")
"""No arithmetic: only numbers of the inputs, and zeros."""

SCATTERS = _ops("ScatterElements ScatterND")
RESAMPLING = _ops("GridSample Resize")

SIZE_READERS = _ops("Shape Size")
"""These read their input's shape and none of its numbers."""
SIZED_BY_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}
"""The input that lists the sizes of the result."""
GENERATORS = _ops("Constant ConstantOfShape EyeLike OneHot Range")
"""These make a tensor from a description of it."""

REDUCTIONS = _ops(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
"""Their second input lists the axes."""
ALONG_AXIS = _ops("ArgMax ArgMin CumSum DFT Hardmax LogSoftmax LpNormalization Softmax TopK")
"""These work on each line along one axis by itself."""

SAMPLE_NORMS = _ops("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
"""These normalise each sample by its own statistics, then apply a gain (input 1)."""
NORMS = SAMPLE_NORMS | _ops("BatchNormalization LRN MeanVarianceNormalization")

RECURRENT = _ops("GRU LSTM RNN")
QUANTISERS = _ops("DequantizeLinear QuantizeLinear")
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
"""Dropout is random too, but only in training mode."""
