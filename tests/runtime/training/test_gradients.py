"""Every rule against central differences of ONNX Runtime's forward pass."""

import numpy as np
import onnx_ir as ir
import pytest

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.ops import RECURRENT
from normfold.runtime.graph.walk import backward_slice, reads
from normfold.runtime.training.gradients import GRADIENTS, differentiate

STEP = 1 / 256


def case(op, *inputs, outputs=1, positive=False, opset=20, **attributes):
    """A tuple is the shape of an input to differentiate; anything else is a constant."""
    return op, inputs, outputs, positive, opset, attributes


def floats(*numbers):
    return np.array(numbers, np.float32)


UNARY = """Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish
Neg Relu Round Selu Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
IMAGE = (2, 2, 5, 6)
PADDINGS = [
    {},
    {"pads": [1, 0, 2, 1]},
    {"pads": [1, 1, 1, 1], "strides": [2, 3]},
    {"auto_pad": "VALID", "strides": [2, 2]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 1]},
    {"auto_pad": "SAME_LOWER", "strides": [1, 2]},
    {"pads": [2, 1, 0, 1], "dilations": [2, 3]},
    {"pads": [1, 1, 1, 1], "dilations": [2, 1], "strides": [2, 2]},
]
COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"

CASES = [
    *(case(op, (3, 8)) for op in UNARY.split()),
    *(case(op, (3, 4), positive=True) for op in ("Log", "Reciprocal", "Sqrt")),
    *(case(op, (3, 8), alpha=0.3) for op in ("Celu", "Elu", "LeakyRelu", "Selu", "HardSigmoid")),
    case("Swish", (3, 4), alpha=1.7, opset=24),
    case("Gelu", (3, 8), approximate="tanh"),
    case("Cast", (3,), to=1),
    case("Clip", (3, 8), np.float32(0), np.float32(2)),
    case("Clip", (3, 8), None, np.float32(1)),
    case("Clip", (3, 8), np.float32(1)),
    case("PRelu", (2, 3, 4), (3, 1)),
    *(
        case(op, *shapes)
        for op in ("Add", "Sub", "Mul", "Max", "Min")
        for shapes in [((2, 1, 3), (4, 1)), ((), (2, 3))]
    ),
    *(case(op, (2, 3), (3,), (2, 1)) for op in ("Sum", "Mean", "Max")),
    *(case(op, (2, 1, 3), (2, 1), positive=True) for op in ("Div", "Pow")),
    case("Pow", (2, 3), np.float32(2)),
    case("Pow", (2, 3), [3]),
    case("Where", np.array([[True], [False]]), (2, 3), (3,)),
    *(
        case(f"Reduce{op}", (2, 3, 2), [0, -1], positive=op == "LogSum")
        for op in REDUCTIONS.split()
    ),
    case("ReduceMean", (2, 3, 2), [1], keepdims=0),
    case("ReduceMax", (2, 3), keepdims=0),
    case("ReduceSum", (2, 3), noop_with_empty_axes=1),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", (2, 3, 4)),
    case("CumSum", (3, 4), np.int64(1)),
    case("CumSum", (3, 4), np.int64(0), exclusive=1, reverse=1),
    *(case(op, (2, 3, 4), axis=axis) for op in ("Softmax", "LogSoftmax") for axis in (0, 1, -1)),
    *(case("LpNormalization", (2, 3, 4), axis=1, p=p) for p in (1, 2)),
    case("LayerNormalization", (2, 3, 4), (4,), (4,)),
    case("LayerNormalization", (2, 3, 4), (3, 4), axis=1, epsilon=0.5),
    case("InstanceNormalization", (2, 3, 4), (3,), (3,), epsilon=0.1),
    case("GroupNormalization", (2, 4, 3), (4,), (4,), num_groups=2, opset=21),
    case("Reshape", (2, 3, 4), [0, -1]),
    case("Flatten", (2, 3, 4), axis=2),
    case("Squeeze", (2, 1, 4), [1]),
    case("Unsqueeze", (2, 4), [0, -1]),
    case("Transpose", (2, 3, 4)),
    case("Transpose", (2, 3, 4), perm=[1, 2, 0]),
    case("Expand", (3, 1), [2, 1, 4]),
    case("Tile", (2, 3), [3, 2]),
    case("Concat", (2, 1, 2), (2, 3, 2), (2, 2, 2), axis=-2),
    case("Split", (2, 6), [1, 3, 2], axis=1, outputs=3),
    *(case("DepthToSpace", (2, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("SpaceToDepth", (2, 2, 4, 2), blocksize=2),
    case("Slice", (4, 5), [1, -3], [3, 99]),
    case("Slice", (4, 7), [99, 1], [-99, 6], [0, -1], [-2, 3]),
    case("Slice", (4, 5), [-99], [2], [1]),
    case("Pad", (3, 4), [1, -1, 0, 2], np.float32(3)),
    *(case("Pad", (3, 4), [1, 2, 2, 0], mode=mode) for mode in ("reflect", "edge", "wrap")),
    case("Pad", (3, 4), [1, 2], None, [-1], mode="reflect"),
    case("Gather", (5, 3), [[0, 4], [4, -1]]),
    case("Gather", (2, 4, 3), np.int32(2), axis=-2),
    case("Gather", (2, 3), [2, 0, 2], axis=1),
    case("GatherElements", (3, 4), [[0, 0], [3, -1]], axis=1),
    case("GatherND", (3, 4, 2), [[0, 1], [2, -1], [0, 1]]),
    case("GatherND", (2, 3, 2), [[[1], [1]], [[0], [2]]], batch_dims=1),
    case("ScatterElements", (2, 4), [[0, 2], [3, 1]], (2, 2), axis=1),
    case("ScatterElements", (3, 2), [[0, 2], [0, 2]], (2, 2), reduction="add"),
    case("ScatterND", (4, 2), [[3], [0]], (2, 2)),
    case("ScatterND", (4, 2), [[3, 0], [1, 1]], (2,), reduction="add"),
    case("Gemm", (2, 3), (3, 4)),
    case("Gemm", (2, 3), (4, 3), (4,), transB=1),
    case("Gemm", (3, 2), (3, 4), (2, 1), transA=1, alpha=0.5, beta=2.0),
    case("Gemm", (3, 2), (4, 3), (), transA=1, transB=1, alpha=2.0),
    *(
        case("MatMul", a, b)
        for a, b in [
            ((2, 3), (3, 4)),
            ((2, 2, 3), (3, 4)),
            ((2, 3), (2, 3, 4)),
            ((2, 1, 2, 3), (3, 3, 2)),
            ((3,), (2, 3, 2)),
            ((2, 2, 3), (3,)),
            ((3,), (3,)),
        ]
    ),
    *(
        case("Einsum", *shapes, equation=equation)
        for equation, *shapes in [
            ("bhqd,bhkd->bhqk", (1, 2, 3, 2), (1, 2, 2, 2)),
            ("...ij, ...jk", (2, 1, 2, 3), (1, 2, 3, 2)),
            ("ij,j,jK->Ki", (2, 3), (3,), (3, 2)),
            ("ij,ij->i", (2, 1), (2, 3)),
            ("ijk->j", (2, 3, 2)),
            ("i,i", (3,), (3,)),
            ("iij,j->i", (3, 3, 2), (2,)),
            ("ii", (3, 3)),
        ]
    ),
    *(case("Conv", IMAGE, (3, 2, 3, 2), (3,), **padding) for padding in PADDINGS),
    *(case("Conv", IMAGE, (2, 1, 3, 2), group=2, **padding) for padding in PADDINGS),
    case("Conv", (2, 4, 4, 3), (6, 2, 2, 2), (6,), group=2),
    case("Conv", (2, 2, 4, 3), (4, 1, 2, 2), group=2, strides=[2, 2]),
    case("Conv", IMAGE, (3, 2, 1, 1)),
    case("Conv", (2, 1, 128), (2, 1, 1)),
    case("Conv", (1, 2, 128), (4, 1, 1), group=2),
    case("Conv", IMAGE, (3, 2, 1, 1), strides=[2, 2]),
    case("Conv", IMAGE, (3, 2, 1, 1), strides=[3, 4], auto_pad="SAME_LOWER"),
    case("Conv", IMAGE, (3, 2, 1, 1), pads=[2, 1, 0, 3]),
    case("Conv", (2, 2, 9), (3, 2, 3), strides=[2], pads=[2, 0]),
    case("Conv", (1, 2, 3, 4, 3), (2, 2, 2, 3, 2), strides=[1, 2, 1], pads=[0, 1, 1, 1, 0, 0]),
    *(case("ConvTranspose", (2, 2, 3, 4), (2, 3, 3, 2), (3,), **pad) for pad in PADDINGS),
    case("ConvTranspose", (2, 4, 3), (4, 3, 2), group=2, strides=[3], output_padding=[2]),
    case(
        "ConvTranspose", (1, 2, 3), (2, 1, 3), group=2, strides=[2], pads=[1, 1], output_padding=[1]
    ),
    case("ConvTranspose", (1, 2, 3, 2), (2, 1, 3, 3), strides=[2, 2], output_shape=[6, 4]),
    case("ConvTranspose", (1, 2, 3, 2), (2, 1, 3, 3), strides=[3, 2], output_shape=[10, 6]),
    case(
        "ConvTranspose", (1, 1, 3), (1, 1, 3), strides=[2], output_shape=[6], auto_pad="SAME_UPPER"
    ),
    *(
        case(op, IMAGE, kernel_shape=[3, 2], **padding, **more)
        for padding in PADDINGS
        for op, more in [
            ("MaxPool", {}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
        ]
    ),
    *(
        case(op, (1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, **more)
        for op, more in [
            ("MaxPool", {"storage_order": 1}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1, "pads": [1, 0, 1, 0]}),
        ]
    ),
    *(case(op, (2, 2, 7), kernel_shape=[2], strides=[2]) for op in ("MaxPool", "AveragePool")),
    *(case(op, (1, 2, 3, 3, 3), kernel_shape=[2, 2, 2]) for op in ("MaxPool", "AveragePool")),
    *(
        case("Resize", (1, 2, 3, 5), *target, mode=mode, coordinate_transformation_mode=coordinates)
        for coordinates in COORDINATES.split()
        for mode in ("nearest", "linear", "cubic")
        for target in [(None, floats(1, 1, 2.5, 0.7)), (None, None, [1, 2, 7, 3])]
    ),
    case("Resize", (1, 1, 8, 4), None, None, [3, 4], axes=[2, 3], mode="linear", antialias=1),
    case("Resize", (1, 2, 4), None, floats(1, 1, 2), mode="linear"),
    case("Resize", (1, 1, 2, 2, 3), None, floats(1, 1, 2, 2, 2), mode="linear"),
    case(
        "Resize",
        *((1, 1, 4, 4), floats(0, 0, 0.2, 0.1, 1, 1, 0.9, 1.3), None, [1, 1, 4, 5]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=5.0,
    ),
]


def as_model(nodes, inputs, outputs, opset):
    constants = {v for node in nodes for v in reads(node) if v.const_value}
    graph = ir.Graph(
        inputs, outputs, nodes=nodes, initializers=constants, opset_imports={"": opset}, name="g"
    )
    return ir.Model(graph, ir_version=10)


def single_node(op, inputs, outputs, attributes):
    values = []
    for slot, given in enumerate(inputs):
        if isinstance(given, tuple):
            values.append(ir.val(f"x{slot}", ir.DataType.FLOAT, given))
        elif given is None:
            values.append(None)
        else:
            values.append(ir.val(f"c{slot}", const_value=ir.tensor(np.asarray(given))))
    results = [ir.val(f"y{index}", ir.DataType.FLOAT) for index in range(outputs)]
    node = ir.node(op, values, attributes, outputs=results)
    return node, [value for value in values if value is not None and value.const_value is None]


def spread_out(rng, variables, positive):
    """Distinct values in about (-4, 4), none within a step of another or of a multiple of 1/2."""
    sizes = [int(np.prod(value.shape.numpy())) for value in variables]
    grid = (np.arange(-256, 256) + 0.5) / 64
    grid = grid[(grid > 0.5) & (grid < 2)] if positive else grid
    pool = rng.choice(grid, sum(sizes), replace=False).astype(np.float32)
    pieces = np.split(pool, np.cumsum(sizes)[:-1])
    return {v.name: p.reshape(v.shape.numpy()) for v, p in zip(variables, pieces, strict=True)}


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "positive", "opset", "attributes"),
    CASES,
    ids=[f"{row[0]}-{index}" for index, row in enumerate(CASES)],
)
def test_rule_agrees_with_finite_differences(op, inputs, outputs, positive, opset, attributes):
    rng = np.random.default_rng(0)
    node, variables = single_node(op, inputs, outputs, attributes)
    feeds = spread_out(rng, variables, positive)
    forward = exact_runner(as_model([node], variables, node.outputs, opset))
    node, variables = single_node(op, inputs, outputs, attributes)
    for value, array in zip(node.outputs, forward(feeds).values(), strict=True):
        value.shape = ir.Shape(array.shape)
    y = node.outputs[outputs // 2]
    dy = ir.val("dy", y.dtype, y.shape)
    weighting = rng.uniform(-1, 1, y.shape.numpy()).astype(np.float32)

    tape = differentiate([node], variables, y, dy)
    results = [tape.op("Identity", tape.gradient(value)) for value in variables]
    for result in results:
        result.dtype = ir.DataType.FLOAT
    nodes = backward_slice([node, *tape.nodes], results)
    backward = exact_runner(as_model(nodes, [*variables, dy], results, opset))
    gradients = backward(feeds | {"dy": weighting}).values()

    for (name, array), gradient in zip(feeds.items(), gradients, strict=True):
        expected = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            step = np.zeros_like(array)
            step[index] = STEP
            up, down = (
                forward(feeds | {name: np.asarray(array + s)})[y.name] for s in (step, -step)
            )
            expected[index] = ((up - down) * weighting).sum(dtype=np.float64) / (2 * STEP)
        assert gradient.shape == array.shape
        np.testing.assert_allclose(gradient, expected, atol=1e-3 * max(1, abs(expected).max()))


def test_every_rule_has_a_case():
    assert {row[0] for row in CASES} == set(GRADIENTS) - RECURRENT  # See test_recurrent_rules.py.


def test_product_with_a_zero_has_the_gradient_of_the_other_factors():
    node, (x,) = single_node("ReduceProd", [(3, 3), [1]], 1, {"keepdims": 0})
    node.outputs[0].shape, dy = ir.Shape([3]), ir.val("dy", ir.DataType.FLOAT, [3])
    tape = differentiate([node], [x], node.outputs[0], dy)
    run = exact_runner(as_model([node, *tape.nodes], [x, dy], [tape.gradient(x)], 20))

    (dx,) = run({"x0": floats([2, 3, 4], [2, 0, 4], [0, 0, 4]), "dy": floats(1, 1, 1)}).values()

    np.testing.assert_array_equal(dx, [[12, 8, 6], [0, 8, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (case("Tan", (3,)), "no gradient rule for Tan"),
        (case("Clip", (3,), ()), "its input 'x1' has no gradient rule"),
        (case("ScatterElements", (3,), [0], (1,), reduction="mul"), "not 'mul'"),
    ],
)
def test_a_missing_rule_is_named_rather_than_taken_for_zero(row, message):
    node, variables = single_node(row[0], row[1], 1, row[-1])
    node.outputs[0].shape = ir.Shape([3])
    with pytest.raises(NormfoldError, match=message):
        differentiate([node], variables, node.outputs[0], ir.val("dy"))
