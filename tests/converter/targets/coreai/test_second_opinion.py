"""Apple's runtime as a second opinion on our emulation of float16, and on the repairs."""

import half_cases
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from core_ai import apple_outputs, save_as_it_is
from fold_cases import Net
from half_models import noise, parse, plain_session, relative_error
from onnx import numpy_helper
from small_models import oracle

import normfold
from normfold.converter.passes.half.report import HalfReport
from normfold.converter.targets.coreai.half import hold_float16
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.dtypes import retype
from normfold.runtime.graph.edits import make_names_unique

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Overflow is the subject.


def both(model, feeds, tmp_path):
    """The first output from Apple's runtime, and from the emulation."""
    name = model.graph.outputs[0].name
    [apple] = apple_outputs(save_as_it_is(ir.to_proto(model), tmp_path / "m.aimodel"), feeds)
    return apple[name], exact_runner(model, rounding=True)(feeds)[name]


def plainly_cast(proto):
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    retype(model, {ir.DataType.FLOAT: ir.DataType.FLOAT16})
    return model


def case(build):
    build(net := Net(build.__name__))
    return net.model(), noise(4, *net.shapes["x"])


def test_every_float16_rounds_overflows_and_underflows_alike(tmp_path):
    model = ir.from_proto(
        parse("""g (float16[63488] x, float16[63488] z) => (float16[63488] y) {
            product = Mul(x, z)
            y = Add(product, x)
        }""")
    )
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = every[np.isfinite(every)]
    feeds = {"x": x, "z": np.random.default_rng(0).permutation(x)}

    apple, emulated = both(model, feeds, tmp_path)

    assert np.isinf(apple).any() and (abs(apple[apple != 0]) < 2**-14).any()
    np.testing.assert_array_equal(apple, emulated)


def test_a_convolution_sums_wider_than_float16_in_both(tmp_path):
    text = "g (float16[1,4096,1,1] x) => (float16[1,1,1,1] y) { y = Conv(x, x) }"
    feeds = {"x": np.ones((1, 4096, 1, 1), np.float16)}

    assert [y.item() for y in both(ir.from_proto(parse(text)), feeds, tmp_path)] == [4096, 4096]


# Resize takes no float16 scales, so that case has no plain cast.
CAST = [build for build in half_cases.CASES if build is not half_cases.concat_of_extremes]


@pytest.mark.parametrize("build", CAST, ids=lambda build: build.__name__)
def test_a_plain_cast_goes_wrong_in_both(build, tmp_path):
    proto, samples = case(build)
    [expected] = plain_session(proto).run(None, {"x": samples[0]})

    for found in both(plainly_cast(proto), {"x": samples[0].astype(np.float16)}, tmp_path):
        assert not relative_error(found.astype(np.float32), expected) < 2e-2


@pytest.mark.parametrize("build", half_cases.CASES, ids=lambda build: build.__name__)
def test_a_repaired_model_is_right_in_both(build, tmp_path):
    proto, samples = case(build)
    onnx.save(proto, source := tmp_path / "in.onnx")
    asset, graph = tmp_path / "out.aimodel", tmp_path / "out.onnx"
    runs = [{"x": x} for x in samples]

    report = normfold.convert(source, asset, graph, precision="fp16", check=False)

    assert report.outputs[0].precision == "fp16"
    emulate = exact_runner(ir.load(graph), rounding=True)
    for feeds, found in zip(runs, apple_outputs(asset, *runs), strict=True):
        [(name, expected)] = oracle(source, feeds).items()
        assert relative_error(found[name], expected) < 2e-3
        assert relative_error(found[name], emulate(feeds)[name]) < 2e-3


ONES = np.ones(4)
# An op whose result fits in float16, its weights, its input's mean and deviation, and whether it
# must leave float16.
INSIDE = [
    ("MatMul(long, w)", {"w": np.full((4096, 3), 1 / 64)}, 1.3, 0.1, False),
    ("Gemm<transB=1>(long, w, b)", {"w": 1 + noise(4, 4096), "b": 500 * ONES}, 1, 0.1, False),
    ("Gemm<transB=1>(long, long)", {}, 1, 0.1, True),
    ("ConvTranspose(x, w)", {"w": np.full((4, 1, 24, 24), 1 / 64)}, 1.3, 0.1, True),
    ("AveragePool<kernel_shape=[3,2], strides=[2,1]>(x)", {}, 2e4, 5e3, False),
    (
        "AveragePool<kernel_shape=[3,3], pads=[1,0,1,2], count_include_pad=1>(x)",
        {},
        2e4,
        5e3,
        False,
    ),
    ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}, 2e4, 5e3, True),
    ("AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", {}, 2e4, 5e3, True),
    ("InstanceNormalization(x, w, w)", {"w": ONES}, 0, 300, True),
    ("LpNormalization(x)", {}, 0, 300, True),
    ("LpPool<kernel_shape=[3,3]>(x)", {}, 0, 300, True),
    ("LRN<size=3>(x)", {}, 0, 300, True),
    ("Mean(x, x, x)", {}, 3e4, 100, True),
    ("ReduceL2(x)", {}, 0, 300, True),
    ("ReduceLogSum(x)", {}, 300, 10, True),
    ("ReduceSumSquare(x)", {}, 0, 1e-4, True),
]


@pytest.mark.parametrize(("call", "weights", "mean", "deviation", "wide"), INSIDE)
def test_an_op_that_goes_wrong_inside_is_respelt(call, weights, mean, deviation, wide, tmp_path):
    proto = parse(f"g (float[1,4,32,32] x) => (y) {{ long = Flatten(x) y = {call} }}")
    for name, array in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.float32(array), name))
    x = (mean + deviation * noise(1, 4, 32, 32)).astype(np.float16)
    model, report = plainly_cast(proto), HalfReport()
    plain, emulated = both(model, {"x": x}, tmp_path)

    hold_float16(model, report)

    make_names_unique(model)
    held, _ = both(model, {"x": x}, tmp_path)
    errors = [relative_error(np.float64(y), np.float64(emulated)) for y in (plain, held)]
    assert not errors[0] < 5e-3 and errors[1] < 1e-3
    assert len(report.float32_ops) == len(report.repairs) == wide
