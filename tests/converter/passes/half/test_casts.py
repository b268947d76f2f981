"""Retyping: any valid model comes out valid, with its interface and its names."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from half_models import half_error, narrowed, noise, op_types, parse, plain_session

from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import input_specs, output_specs

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def test_a_healthy_model_is_all_float16_with_no_repairs_and_keeps_its_names(fashion):
    source = onnx.load(fashion)
    images = np.random.default_rng(0).random((4, 1, 28, 28), np.float32)

    for samples in (None, {"image": images}):
        model, report = narrowed(source, samples)

        assert (report.repairs, report.float32_ops, report.warnings) == ([], [], [])
        assert op_types(model, SINGLE) == []
        assert [n.op_type for n in model.graph].count("Cast") == 2
        assert {v.dtype for v in model.graph.initializers.values()} <= {HALF, ir.DataType.INT64}
        assert {n.name for n in source.graph.node} <= {n.name for n in model.graph}
        tensors = {value.name for node in model.graph for value in node.outputs}
        assert {name for node in source.graph.node for name in node.output} <= tensors
        assert input_specs(model) == input_specs(ir.from_proto(source))
        assert output_specs(model) == output_specs(ir.from_proto(source))
        assert 1e-5 < half_error(source, model, {"image": images}) < 5e-3


@pytest.mark.parametrize("kind", ["float16", "float", "double"])
def test_the_interface_keeps_its_type(kind):
    source = parse(f"""
        g ({kind}[2,3] x) => ({kind}[2,3] y, {kind}[2,3] z, {kind}[2] c) <{kind}[3] w> {{
            y = Mul(x, w)
            z = Relu(y)
        }}""")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(source.graph.input[0].type.tensor_type.elem_type)
    weights = {"w": np.array([0.3, -2, 7], dtype), "c": np.array([1, 2], dtype)}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    x = noise(2, 3).astype(dtype)

    model, _ = narrowed(source, {"x": x})

    y, z, c = plain_session(ir.to_proto(model)).run(["y", "z", "c"], {"x": x})
    assert y.dtype == z.dtype == c.dtype == dtype
    assert op_types(model, HALF)[:2] == ["Mul", "Relu"]
    np.testing.assert_allclose(z, np.maximum(x * weights["w"], 0), rtol=2e-3)
    np.testing.assert_array_equal(c, [1, 2])


def test_narrowing_again_keeps_the_float32_ops_chosen_before():
    source = parse("""
        g (float16[4] x) => (float16[4] y) {
            a = Relu(x)
            b = Neg(a)
            wide = Cast<to = 1>(b)
            e = Exp(wide)
            c = Cast<to = 10>(e)
            y = Sqrt(c)
        }""")

    model, report = narrowed(source)

    assert op_types(model, SINGLE) == ["Exp"]
    assert [repair.detail for repair in report.repairs] == ["the source keeps it in float32"]


def test_sizes_worked_out_in_floats_stay_exact():
    """Float16 has no 4099, and Resize takes its scales in float32 only."""
    source = parse("""
        g (float[1,1,N] x) => (float[1,1,M] y, float[1,1,K] z)
        <float[3] triple = {1, 1, 3}, float[3] scales = {1, 1, 2}> {
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            larger = Mul(real, triple)
            sizes = Cast<to = 7>(larger)
            y = Resize(x, , , sizes)
            z = Resize(x, , scales)
        }""")

    model, report = narrowed(source)

    assert op_types(model, HALF) == ["Resize", "Resize"]
    assert report.float32_ops == []
    assert half_error(source, model, {"x": noise(1, 1, 4099)}) < 1e-3


def test_indices_that_pass_through_floats_stay_exact():
    source = parse("""
        g (float[1,5000] x) => (int64[1,1] row) <float width = {3}> {
            best = ArgMax<axis = 1>(x)
            real = Cast<to = 1>(best)
            part = Div(real, width)
            row = Cast<to = 7>(part)
        }""")
    x = np.zeros((1, 5000), np.float32)
    x[0, 4997] = 1

    model, _ = narrowed(source)

    assert exact_runner(model, rounding=True)({"x": x})["row"].item() == 4997 // 3


def test_ops_with_no_float16_form_stay_float32_and_are_reported():
    source = parse("""
        g (float[2,4] x, int64 place) => (float[2,4] y) <float[2,4] g, int64 at = {0}> {
            a = Relu(x)
            [custom] g = com.microsoft.Trilu(a)
            b = Neg(g)
            [pack] first = SequenceConstruct(a)
            [grow] list = SequenceInsert(first, b, place)
            [stack] both = ConcatFromSequence<axis = 0, new_axis = 1>(list)
            y = Gather(both, at)
        }""")

    model, report = narrowed(source)

    assert {"custom", "pack", "stack"} <= set(report.float32_ops)
    assert {"Relu", "Gather"} <= set(op_types(model, HALF))
    assert half_error(source, model, {"x": noise(2, 4), "place": np.array(1)}) < 1e-3


def test_a_constant_shared_by_both_precisions_is_rounded_only_for_float16():
    source = parse("""
        g (float[1,3] x) => (float[1,3] y, float[1,1] z) <float[1,3] w = {0.1, 0.2, 0.3}> {
            y = Add(x, w)
            z = com.microsoft.CDist<metric = "sqeuclidean">(x, w)
        }""")

    model, _ = narrowed(source)

    operands = {n.op_type: n.inputs[1].const_value.numpy() for n in model.graph if n.inputs[1:]}
    assert operands["Add"].dtype == np.float16
    np.testing.assert_array_equal(operands["CDist"], np.float32([[0.1, 0.2, 0.3]]))


def test_branches_and_loops_are_narrowed_inside():
    source = parse("""
        g (float[4] x, bool flag) => (float[4] y, float[3,4] steps)
        <int64 three = {3}, bool go = {1}, float gain = {0.7}> {
            a = Tanh(x)
            b = If(flag) <
                then_branch = t () => (float[4] p) { p = Mul(a, gain) },
                else_branch = e () => (float[4] q) <float one = {1}> { q = Add(x, one) }>
            y, steps = Loop(three, go, b) <body = l (int64 i, bool on, float[4] h) =>
                (bool still, float[4] next, float[4] seen) {
                    still = Identity(on)
                    next = Add(h, a)
                    seen = Neg(h)
                }>
        }""")

    model, report = narrowed(source)

    assert op_types(model, SINGLE) == report.float32_ops == []
    feeds = [{"x": noise(4), "flag": np.array(flag)} for flag in (True, False)]
    assert half_error(source, model, *feeds) < 2e-3


def test_overflow_inside_a_branch_keeps_its_ops_in_float32():
    source = parse("""
        g (float[4] x, bool flag) => (float[4] y) <float big = {3000}> {
            a = Mul(x, big)
            [choice] b = If(flag) <
                then_branch = t () => (float[4] p) { square = Mul(a, a) p = Sqrt(square) },
                else_branch = e () => (float[4] q) { q = Neg(a) }>
            y = Relu(b)
        }""")

    model, report = narrowed(source)

    assert report.float32_ops == ["square", "p"]
    assert op_types(model, HALF) == ["Mul", "Neg", "Relu"]
    assert half_error(source, model, {"x": noise(4), "flag": np.array(True)}) < 2e-3


def test_quantised_ops_are_narrowed_unless_their_scale_would_be_lost():
    source = parse("""
        g (float[2,3] x) => (float[2,2] y)
        <float step = {0.03125}, int8 zero = {0}, int8[3,2] w = {90, -20, 33, 127, -70, 5},
         float w_step = {0.0078125}, int32[2] b = {30000000, -50000000}, float b_step = {1e-8}> {
            q = QuantizeLinear(x, step, zero)
            d = DequantizeLinear(q, step, zero)
            weight = DequantizeLinear(w, w_step, zero)
            [bias] bias = DequantizeLinear(b, b_step)
            y = Gemm(d, weight, bias)
        }""")

    model, report = narrowed(source)

    assert "bias" in report.float32_ops and "Gemm" in op_types(model, HALF)
    assert half_error(source, model, {"x": noise(2, 3)}) < 2e-3
