"""What must fold, and what must stay. `folded` checks the numbers of every tensor."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from folding import feeds_for, folded, parse

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import constant

RNG = np.random.default_rng(0)
NORM = {
    "g": [1.5, -0.7, 0.9, 2.0],
    "b": [0.4, -1.0, 0.3, 0.8],
    "m": [-0.5, 0.6, 1.1, 0.2],
    "v": [0.3, 2.0, 0.7, 0.5],
}
PARTS = {
    **NORM,
    "positive": [1.5, 0.7, 0.0, 2.0],
    "w": RNG.normal(0, 0.2, (4, 4, 3, 3)),
    "point": RNG.normal(0, 0.5, (4, 4, 1, 1)),
    "half": RNG.normal(0, 0.5, (2, 4, 1, 1)),
    "depth": RNG.normal(0, 0.3, (4, 1, 3, 3)),
    "pair": RNG.normal(0, 0.3, (4, 2, 3, 3)),
    "row": RNG.normal(0, 0.3, (4, 4, 1, 3)),
    "column": RNG.normal(0, 0.3, (4, 4, 3, 1)),
    "matrix": RNG.normal(0, 0.5, (4, 4)),
    "wide": RNG.normal(0, 0.1, (64, 4)),
    "s": np.reshape([0.5, 2.0, 1.5, 0.1], (4, 1, 1)),
    "t": np.reshape([0.3, -1.0, 2.0, 0.7], (4, 1, 1)),
    "two": 2.0,
}


def graph(body, output="float[?,?,?,?]", x="float[2,4,4,4]", opset=20, dtype=None, **arrays):
    """BN(h) is a norm with a negative gamma, and BN+(h) one without."""
    body = body.replace("BN+(", "BN(positive|").replace(" SAME(", "<pads = [1,1,1,1]>(")
    lines = []
    for line in body.split(";"):
        if "BN(" in line:
            start, operand = line.rstrip(") \n").split("BN(")
            gamma, _, operand = operand.rpartition("|")
            line = f"{start}BatchNormalization({operand}, {gamma or 'g'}, b, m, v)"
        lines.append(line)
    model = parse(f"({x} x) => ({output} y) {{ {' '.join(lines)} }}", opset, **PARTS | arrays)
    for tensor in model.graph.initializer if dtype else ():
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype), tensor.name))
    return model


FOLDS = {
    # name: (graph, the ops that are left)
    "max_pool": (
        graph("c = Conv(x, point); p = MaxPool<kernel_shape=[2,2]>(c); y = BN+(p)"),
        "Conv MaxPool",
    ),
    "average_pool_that_skips_padding": (
        graph(
            "c = Conv(x, point); p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c); y = BN(p)"
        ),
        "Conv AveragePool",
    ),
    "sum_of_two_inputs": (
        graph("r = Tanh(x); c = Conv(r, point); d = Conv SAME(x, w); e = Sub(c, d); y = BN(e)"),
        "Tanh Conv Conv Sub",
    ),
    "layer_scale_across_relu": (graph("c = Conv(x, w); r = Relu(c); y = Mul(r, s)"), "Conv Relu"),
    "scale_into_padded_conv": (graph("h = Mul(s, x); y = Conv SAME(h, w)"), "Conv"),
    "after_relu": (graph("r = Relu(x); h = BN(r); y = Conv<group=4>(h, depth)"), "Relu Conv"),
    "into_every_reader": (
        graph("h = BN(x); c = Conv(h, half); d = Conv(h, half); y = Mul(c, d)"),
        "Conv Conv Mul",
    ),
    "pool_and_flatten_into_gemm": (
        graph(
            "h = BN(x); p = GlobalAveragePool(h); f = Flatten(p); y = Gemm(f, matrix)", "float[2,4]"
        ),
        "GlobalAveragePool Flatten Gemm",
    ),
    "flatten_with_dynamic_batch": (
        graph("h = BN(x); f = Flatten(h); y = Gemm(f, wide)", "float[N,4]", "float[N,4,4,4]"),
        "Flatten Gemm",
    ),
    "forward_through_concat": (
        graph(
            "h = BN(x); j = Concat<axis=1>(x, h); y = Conv(j, eight)",
            eight=RNG.normal(0, 0.3, (3, 8, 1, 1)),
        ),
        "Concat Conv",
    ),
    "one_part_of_a_split": (
        graph(
            "c = Conv(x, eight); p, q = Split<axis=1, num_outputs=2>(c); h = BN(q); y = Mul(p, h)",
            eight=RNG.normal(0, 0.3, (8, 4, 1, 1)),
        ),
        "Conv Split Mul",
    ),
    "tokens_of_dynamic_shape": (
        graph(
            "c = MatMul(x, matrix); f = Flatten<axis=2>(c); h = BN(f);"
            "n = Shape(c); y = Reshape(h, n)",
            "float[N,T,4]",
            "float[N,T,4]",
        ),
        "MatMul Add Flatten Shape Reshape",
    ),
    "pixels_of_dynamic_shape": (
        graph(
            "c = Conv(x, point); f = Reshape(c, flat); y = BN(f)",
            "float[N,4,?]",
            "float[N,4,H,W]",
            flat=[0, 4, -1],
        ),
        "Conv Reshape",
    ),
    "matmul_with_its_bias": (
        graph("c = MatMul(x, matrix); d = Add(c, b); y = BN(d)", "float[3,4]", "float[3,4]"),
        "MatMul Add",
    ),
    "forward_into_matmul_with_its_bias": (
        graph("h = BN(x); c = MatMul(h, matrix); y = Add(c, b)", "float[3,4]", "float[3,4]"),
        "MatMul Add",
    ),
    "frozen_norm_with_run_time_arithmetic": (
        graph(
            "r = Sqrt(v); k = Reciprocal(r); f = Mul(g, k); fm = Mul(m, f); o = Sub(b, fm);"
            "f4 = Reshape(f, axes); o4 = Reshape(o, axes);"
            "c = Conv(x, w); h = Mul(c, f4); y = Add(h, o4)",
            axes=[1, -1, 1, 1],
        ),
        "Conv",
    ),
    "parameters_behind_cast": (
        graph("k = Cast<to=1>(g16); c = Conv(x, w); y = BN(k|c)", g16=np.float16(NORM["g"])),
        "Conv",
    ),
    "float64": (
        graph("c = Conv(x, w); y = BN(c)", "double[2,4,2,2]", "double[2,4,4,4]", dtype=np.float64),
        "Conv",
    ),
    "per_position_into_gemm": (
        graph(
            "h = BatchNormalization<spatial=0>(x, pg, pb, pm, pv);"
            "f = Flatten(h); y = Gemm(f, wide, b)",
            "float[2,4]",
            opset=7,
            **{name: RNG.uniform(0.5, 2, (4, 4, 4)) for name in ("pg", "pb", "pm", "pv")},
        ),
        "Flatten Reshape Flatten Gemm",
    ),
    "repvgg": (
        graph(
            "c = Conv SAME(x, w); d = Conv(x, point); p = BN(c); q = BN+(d); r = BN(x);"
            "e = Add(p, q); y = Add(e, r)"
        ),
        "Conv",
    ),
    "repmixer": (
        graph(
            "c = Conv<group=4, pads=[1,1,1,1]>(x, depth); p = BN(c); q = BN+(x); d = Sub(p, q);"
            "e = Mul(d, s); y = Add(x, e)",
            x="float[N,4,H,W]",
        ),
        "Conv",
    ),
    "norm_after_branches": (
        graph("c = Conv SAME(x, w); e = Add(c, x); y = BN(e)"),
        "Conv",
    ),
    "asymmetric_grouped_and_pooled_branches": (
        graph(
            "a = Conv SAME(x, w); c = Conv<pads=[0,1,0,1]>(x, row);"
            "d = Conv<pads=[1,0,1,0]>(x, column);"
            "e = Conv<group=2, pads=[1,1,1,1]>(x, pair);"
            "p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x);"
            "y = Sum(a, c, d, e, p)"
        ),
        "Conv",
    ),
    "strided_branches": (
        graph(
            "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w); d = Conv<strides=[2,2]>(x, point);"
            "y = Sub(c, d)",
            x="float[N,4,H,W]",
        ),
        "Conv",
    ),
    "branches_among_other_terms": (
        graph("c = Conv SAME(x, w); r = Tanh(x); e = Sub(c, r); d = Conv(x, point); y = Add(e, d)"),
        "Tanh Conv Sub",
    ),
    "norms_in_parallel": (graph("p = BN(x); q = BN+(x); e = Sub(p, q); y = Add(e, x)"), "Conv"),
    "norm_beside_its_layer": (graph("c = Conv(x, w); p = BN(c); y = Add(p, c)"), "Conv"),
    "two_heads": (
        graph(
            "p = BN(x); q = BN+(x); c = Gemm(p, matrix); d = Gemm<transB=1>(q, matrix, b);"
            "e = Add(c, d); y = Div(e, two)",
            "float[3,4]",
            "float[3,4]",
        ),
        "Gemm",
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_folds(name):
    source, left = FOLDS[name]
    result = folded(source)
    assert result.ops == left.split()
    assert all(norm.folded for norm in result.report.norms)


STAYS = {
    # name: (graph, words of the reason)
    "relu_on_both_sides": (
        graph("c = Conv(x, w); r = Relu(c); h = BN+(r); y = Relu(h)"),
        "cannot cross Relu",
    ),
    "max_pool": (
        graph("c = Conv(x, point); p = MaxPool<kernel_shape=[2,2]>(c); y = BN(p)"),
        "negative scale cannot cross MaxPool",
    ),
    "pool_that_counts_padding": (
        graph(
            "c = Conv(x, point);"
            "p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(c); y = BN(p)"
        ),
        "counts its zero padding",
    ),
    "second_reader": (graph("c = Conv(x, w); h = BN(c); y = Max(h, c)"), "another reader"),
    "same_padding": (graph('h = BN(x); y = Conv<auto_pad="SAME_UPPER">(h, w)'), "pads with zeros"),
    "transposed_conv": (graph("h = BN(x); y = ConvTranspose(h, w)"), "unevenly"),
    "axis_of_equal_size": (
        graph("c = Conv(x, point); f = Transpose<perm=[0,2,1,3]>(c); y = BN(f)"),
        "another axis",
    ),
    "run_time_parameters": (
        graph("k = ReduceMax<keepdims=0>(x, axes); c = Conv(x, w); y = BN(k|c)", axes=[0, 2, 3]),
        "run time",
    ),
    "run_time_weights": (
        graph("k = Concat<axis=0>(x, x); c = Conv(x, k); y = BN(c)"),
        "no constant weights",
    ),
    "huge_mean": (
        graph("h = BN(x); y = Conv(h, w)", m=[1e6, 0, 0, 0]),
        "lose the result",
    ),
}


@pytest.mark.parametrize("name", STAYS)
def test_stays_and_says_why(name):
    source, words = STAYS[name]
    result = folded(source)
    (norm,) = result.report.norms
    assert not norm.folded
    assert words in norm.reason
    assert result.counts["BatchNormalization"] == 1


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[0,1,0,1]>(x, row); d = Conv<pads=[1,0,1,0]>(x, column); y = Add(c, d)",
        "c = Conv<group=4, pads=[1,1,1,1]>(x, depth); d = Conv(x, point); y = Add(c, d)",
        "c = Conv SAME(x, w); d = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w); y = Add(c, d)",
    ],
)
def test_branches_that_would_cost_more_as_one_stay_apart(body):
    result = folded(graph(body))
    assert (result.ops, result.report.merged_branches) == (["Conv", "Conv", "Add"], 0)


def test_a_constant_that_grows_the_tensor_is_no_scale():
    source = graph("c = Conv(x, one); y = Mul(c, s)", one=RNG.normal(0, 1, (1, 4, 1, 1)))
    assert folded(source).ops == ["Conv", "Mul"]


def test_a_kept_norm_takes_in_the_next_but_keeps_its_statistics():
    result = folded(graph("h = BN(x); k = BN+(h); y = Mul(k, s)"))
    (node,) = result.model.graph
    for value, role in zip(node.inputs[3:], "mv", strict=True):
        np.testing.assert_array_equal(constant(value), np.float32(NORM[role]))
    assert [norm.folded for norm in result.report.norms] == [False, True, True]


def test_a_spelt_norm_that_stays_becomes_one_mul_and_one_add():
    source = graph("a = Sub(x, t); c = Div(a, s); d = Mul(c, t); e = Add(d, s); y = Relu(e)")
    result = folded(source)
    assert result.ops == ["Mul", "Add", "Relu"]
    (norm,) = result.report.norms
    assert (norm.folded, norm.spelling, norm.neuron) == (False, "Sub, Div, Mul, Add", "relu")
    assert folded(source, keep_norms=True).ops == ["Sub", "Div", "Mul", "Add", "Relu"]


def test_a_plain_matmul_and_bias_are_left_as_they_are():
    source = graph("c = MatMul(x, matrix); y = Add(c, b)")
    nodes = folded(source).model.graph
    assert [[v.name for v in node.inputs] for node in nodes] == [["x", "matrix"], ["c", "b"]]


def half(body, **arrays):
    return graph(body, "float16[?,?,?,?]", "float16[2,4,4,4]", dtype=np.float16, **arrays)


def fold_only(source):
    model = ir.from_proto(source)
    canonicalise(model)
    return model, fold(model)


def test_weights_are_rounded_once_however_many_steps_fold():
    model, _ = fold_only(half("c = Conv(x, w); a = Div(c, s); d = Mul(a, t); y = BN(d)"))
    w, s, t, g, v = (np.float16(PARTS[name]).astype(np.float64) for name in "wstgv")
    factor = (t / s).ravel() * g / np.sqrt(v + np.float32(1e-5))
    wanted = (w * factor.reshape(4, 1, 1, 1)).astype(np.float16)
    np.testing.assert_array_equal(constant(model.graph[0].inputs[1]), wanted)


@pytest.mark.parametrize(
    "arrays",
    [
        {"w": PARTS["w"] * 1e3, "g": [6e3, 1, 1, 1]},
        {"w": PARTS["w"] * 1e-3, "v": [6e4, 1, 1, 1]},
    ],
    ids=["overflow", "underflow"],
)
def test_weights_that_would_not_fit_float16_are_not_made(arrays):
    _, report = fold_only(half("c = Conv(x, w); y = BN(c)", **arrays))
    assert "do not fit float16" in report.norms[0].reason


def test_a_dead_float16_channel_still_folds():
    _, report = fold_only(half("c = Conv(x, w); y = BN(c)", g=[1e-6, 1, 1, 1]))
    assert report.norms[0].folded


def test_a_factor_that_keeps_float16_finite_stays():
    source = graph(
        "h = Cast<to=10>(x); c = Conv(h, w16); f = Cast<to=1>(c); y = Mul(f, large)",
        w16=np.float16(PARTS["w"]),
        large=65536.0,
    )
    assert "Mul" in folded(source).ops


def test_a_float32_norm_folds_into_a_float16_conv():
    source = graph(
        "h = Cast<to=10>(x); c = Conv(h, w16); f = Cast<to=1>(c); y = BN(f)",
        w16=np.float16(PARTS["w"]),
    )
    assert folded(source, tolerance=2e-3).ops == ["Cast", "Conv", "Cast"]


def test_quantised_weights_stay_integers_with_positive_scales():
    source = graph(
        "k = DequantizeLinear<axis=0>(codes, steps); c = Conv(x, k); y = BN(c)",
        codes=RNG.integers(-127, 128, (4, 4, 3, 3), np.int8),
        steps=[0.01, 0.02, 0.005, 0.01],
        g=[1.0, -2.0, 0.0, 0.5],
    )
    result = folded(source)
    assert result.ops == ["DequantizeLinear", "Conv"]
    codes, scale, _ = map(constant, result.model.graph[0].inputs)
    assert codes.dtype == np.int8
    assert (scale > 0).all()


def test_norms_fold_inside_a_function_and_a_loop():
    source = graph(
        """y = Loop(count, "", x) <body = inner (int64 i, bool go, float[2,4,4,4] h)
           => (bool again, float[2,4,4,4] next) { again = Identity(go)
           next = custom.Block(h, point, g, b, m, v) }>""",
        count=2,
    )
    source.functions.append(
        onnx.parser.parse_function("""<domain: "custom", opset_import: ["": 20]>
            Block (h, w, g, b, m, v) => (y)
            { c = Conv(h, w) y = BatchNormalization(c, g, b, m, v) }""")
    )
    assert folded(source).ops == ["Loop", "Identity", "Conv"]


def test_a_norm_in_a_branch_leaves_the_outer_layer_alone():
    source = graph(
        """c = Conv(x, point); k = ReduceSum<keepdims=0>(x); flag = Greater(k, two);
           y = If(flag) <then_branch = a () => (float[2,4,4,4] p)
                         { p = BatchNormalization(c, g, b, m, v) },
                         else_branch = z () => (float[2,4,4,4] q) { q = Relu(x) }>"""
    )
    feeds = {"x": np.abs(feeds_for(source)["x"])}
    assert "outside its subgraph" in folded(source, feeds).report.norms[0].reason


def test_a_layer_after_a_custom_op_still_absorbs():
    model, report = fold_only(
        graph("h = custom.Conv(x, w); k = Relu(h); c = Conv(k, w); y = BN(c)")
    )
    assert [node.domain for node in model.graph] == ["custom", "", ""]
    assert report.norms[0].folded


def test_a_custom_op_is_not_taken_for_its_standard_namesake():
    source = graph("c = custom.Conv(x, w); y = BN(c)")
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("c", 1, [2, 4, 2, 2]))
    assert not fold_only(source)[1].norms[0].folded


def test_a_spelt_norm_with_a_negative_variance_is_refused():
    with pytest.raises(NormfoldError, match=r"NaN in channel 1"):
        fold_only(graph("r = Sqrt(t); c = Conv(x, w); y = Div(c, r)"))


def test_a_long_chain_needs_no_deep_recursion():
    steps = " ".join(f"h{k + 1} = Add(h{k}, x)" for k in range(1500))
    result = folded(graph(f"h0 = Conv(x, point); {steps}; y = BN(h1500)"), tolerance=1e-4)
    assert result.ops == ["Conv"]
