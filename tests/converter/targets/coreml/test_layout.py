"""Padding, slicing, shape arithmetic and tensors of high rank, against ONNX Runtime."""

import numpy as np
import pytest
from written_packages import check, noise, one_node, parse

from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph import ops

SEEDS = range(12)
FAR = 2**63 - 1


def numpy_pad(pads, mode):
    pairs = np.reshape(pads, (2, -1)).T
    return lambda proto, feeds: [np.pad(feeds["x"], pairs, mode)]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("flexible", [False, True])
def test_pad_on_every_axis(mode, flexible):
    pads = np.int64([0, 1, 2, 0, 3, 1, 0, 1, 2, 1])
    shapes = [(2, 3, 4, 5, 6), (2, 3, 6, 4, 5)][: 1 + flexible]
    model = one_node("Pad", (2, 3, None, None, None) if flexible else shapes[0], pads, mode=mode)
    check(model, *shapes, reference=numpy_pad(pads, mode))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pad_by_more_than_the_size(mode):
    pads = np.int64([0, 7, 0, 4])
    check(one_node("Pad", (2, 3), pads, mode=mode), (2, 3), reference=numpy_pad(pads, mode))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_to_a_multiple_of_a_flexible_size(mode):
    # PyTorch lists the amounts from the last axis, in pairs, and the exporter rearranges them.
    model = parse(f"""(float[1,2,h,w] x) => (float[] y) {{
        hw = Shape<start = 2>(x) four = Constant<value_ints = [4, 4]>() over = Mod(hw, four)
        lack = Sub(four, over) zeros = Constant<value_ints = [0, 0, 0, 0, 1]>()
        zero = Constant<value_ints = [0]>() listed = Concat<axis = 0>(zeros, lack, zero)
        s = Constant<value_ints = [4, 2]>() pairs = Reshape(listed, s) sides = Transpose(pairs)
        all = Constant<value_ints = [8]>() pads = Reshape(sides, all)
        y = Pad<mode = "{mode}">(x, pads) }}""")
    ops = check(model, (1, 2, 6, 8), (1, 2, 9, 5))
    assert ops.count("gather") == 2 and "pad" not in ops


def test_negative_pads_crop():
    check(one_node("Pad", (4, 6), np.int64([-1, 2, 1, -3]), np.float32(1.5)), (4, 6))


@pytest.mark.parametrize("seed", SEEDS)
def test_slice(seed):
    rng = np.random.default_rng(seed)
    steps = rng.choice([1, 1, 2, -1, -2], 2)
    lows, highs = rng.choice([-FAR, -100, -6, 0, 1], 2), rng.choice([FAR, 100, -1, 6], 2)
    starts, ends = np.where(steps > 0, lows, highs), np.where(steps > 0, highs, lows)
    shapes = [(7, 2, 9), (10, 2, 7)][: 1 + seed % 2]
    declared = (None, 2, None) if seed % 2 else shapes[0]
    check(one_node("Slice", declared, starts, ends, np.int64([0, -1]), steps), *shapes)


SHAPE_ARITHMETIC = {
    "flatten": "y = Flatten<axis = 2>(x)",
    "copied sizes": "s = Constant<value_ints = [0, 0, -1]>() y = Reshape(x, s)",
    "channel shuffle": """
        n = Shape<end = 1>(x) c = Shape<start = 1, end = 2>(x) hw = Shape<start = 2>(x)
        two = Constant<value_ints = [2]>() half = Div(c, two)
        s = Concat<axis = 0>(n, two, half, hw) split = Reshape(x, s)
        moved = Transpose<perm = [0, 2, 1, 3, 4]>(split) all = Shape(x) y = Reshape(moved, all)""",
    "scalar sizes": """
        s = Shape(x) i = Constant<value_int = 2>() j = Constant<value_int = -1>()
        h = Gather(s, i) w = Gather(s, j) area = Mul(h, w) zero = Constant<value_ints = [0]>()
        a = Unsqueeze(area, zero) rest = Constant<value_ints = [-1]>()
        to = Concat<axis = 0>(rest, a) y = Reshape(x, to)""",
    "expand": "m = GlobalAveragePool(x) s = Shape(x) e = Expand(m, s) y = Concat<axis = 1>(e, x)",
    "expand what may be empty": """
        rows = Shape<end = 1>(x) one = Constant<value_ints = [1]>() last = Sub(rows, one)
        zero = Constant<value_ints = [0]>() fewer = Slice(x, zero, last, zero)
        s = Shape(fewer) e = Expand(fewer, s) y = Concat<axis = 0>(e, x)""",
    "fill": "s = Shape(x) f = ConstantOfShape<value = float[1] {2}>(s) y = Concat<axis = 3>(x, f)",
    "grid": """
        s = Shape(x) j = Constant<value_int = 3>() w = Gather(s, j) one = Constant<value_int = 1>()
        zero = Constant<value_int = 0>() r = Range(zero, w, one) f = Cast<to = 1>(r)
        y = Add(x, f)""",
    "crop to half": """
        hw = Shape<start = 2>(x) two = Constant<value_ints = [2, 2]>() ends = Div(hw, two)
        starts = Constant<value_ints = [1, 0]>() axes = Constant<value_ints = [2, 3]>()
        y = Slice(x, starts, ends, axes)""",
    "split": "y, rest = Split<axis = 3, num_outputs = 2>(x)",
    "empty parts": """
        lengths = Constant<value_ints = [1, 0, 3]>() a, b, c = Split<axis = 1>(x, lengths)
        nothing = Relu(b) y = Concat<axis = 1>(c, nothing, a)""",
    "size": "n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)",
    "mask": """
        zero = Constant<value_float = 0.0>() one = Constant<value_float = 1.0>()
        positive = Greater(x, zero) y = Where(positive, one, zero)""",
    "triangle": "y = Trilu(x)",
    "group norm": """
        g = Constant<value_floats = [1.0, 2.0, -1.0, 0.5]>()
        y = GroupNormalization<num_groups = 2>(x, g, g)""",
    "einsum": 'y = Einsum<equation = "nchw,ndhw->ncd">(x, x)',
    "reverse": """
        n = Shape<end = 1>(x) three = Constant<value_ints = [3]>() lengths = Expand(three, n)
        y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)""",
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic_at_flexible_sizes(name):
    model = parse(f"(float[n,4,h,w] x) => (float[] y) {{ {SHAPE_ARITHMETIC[name]} }}", opset=21)
    check(model, (1, 4, 6, 8), (3, 4, 9, 5))


def test_a_flexible_batch_needs_no_shape_ops():
    model = parse("""(float[n,4,2,3] x) => (float[] y) {
        n = Shape<end = 1>(x) rest = Constant<value_ints = [-1]>()
        to = Concat<axis = 0>(n, rest) y = Reshape(x, to) }""")
    assert check(model, (1, 4, 2, 3), (5, 4, 2, 3)) == ["reshape"]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_transpose_of_high_rank(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, rng.integers(6, 9)).tolist()
    size, order = int(np.prod(shape)), rng.permutation(len(shape)).tolist()
    batch = seed % 2
    model = parse(f"""(float[{"n" if batch else 2},{size}] x) => (float[] y) {{
        s = Constant<value_ints = {[-1, *shape]}>() high = Reshape(x, s)
        moved = Transpose<perm = {[0] + [axis + 1 for axis in order]}>(high)
        y = Flatten(moved) }}""")
    check(model, *[(2, size), (3, size)][: 1 + batch])


HIGH_RANK = {
    "broadcast": "m = ReduceMean(h, axes) d = Sub(h, m) r = Relu(d)",
    "softmax": "r = Softmax<axis = 3>(h)",
    "split and join": "a, b = Split<axis = 1, num_outputs = 2>(h) r = Concat<axis = -2>(b, a)",
    "gather": "i = Constant<value_int = 1>() r = Gather<axis = 2>(h, i)",
    "slice": "one = Constant<value_ints = [1, 1]>() r = Slice(h, one, axes, axes)",
    "attention": "t = Transpose<perm = [0, 1, 2, 3, 5, 4]>(h) r = MatMul(h, t)",
    "repeat": "m = ReduceMax(h, axes) all = Shape(h) r = Expand(m, all)",
    "pixel unshuffle": "r = Transpose<perm = [0, 1, 3, 5, 2, 4]>(h)",
    "lose axes": "m = ReduceSum<keepdims = 0>(h, axes) u = Unsqueeze(m, axes) r = Mul(u, h)",
    "squeeze": "m = ReduceMin(h, axes) r = Squeeze(m, axes)",
    "constant": "c = Constant<value = float[2,1,1,1,1,3] {1, 2, 3, 4, 5, 6}>() r = Mul(h, c)",
}


def high_rank(body, sizes="6,12"):
    return parse(f"""(float[2,2,{sizes},2] x) => (float[] y) {{
        a1 = Shape<end = 3>(x) a2 = Constant<value_ints = [2, -1, 3]>() s = Concat<axis = 0>(a1, a2)
        axes = Constant<value_ints = [2, 4]>() h = Reshape(x, s) {body} y = Flatten(r) }}""")


@pytest.mark.parametrize("name", HIGH_RANK)
def test_other_ops_at_high_rank(name):
    assert "shape" not in check(high_rank(HIGH_RANK[name]), (2, 2, 6, 12, 2))
    check(high_rank(HIGH_RANK[name], "p,q"), (2, 2, 6, 12, 2), (2, 2, 3, 15, 2))


def applied_at_rank_6(op):
    """Nodes that apply the op to values within its domain; a second operand is broadcast."""
    setup = """u = Sigmoid(h) v = ReduceMax(u, axes) w = Exp(u) m = ReduceMean(u, axes)
        p = Greater(u, m) q = Less(v, m) low = Constant<value_float = 0.4>()"""
    calls = dict.fromkeys(("And", "Or", "Xor"), "(p, q)") | {
        "Acosh": "(w)", "Cast": "<to = 6>(w)", "Clip": "(u, low)", "Mod": "<fmod = 1>(w, v)",
        "Not": "(p)", "Where": "(p, h, v)", "ThresholdedRelu": "(h)", "Shrink": "(h)",
    }  # fmt: skip
    usual = "(u)" if op in ops.UNARY else "(u, axes)" if op in ops.REDUCTIONS else "(h, v)"
    usual = "(u, v)" if op == "Pow" else usual
    return f"{setup} done = {op}{calls.get(op, usual)} r = Cast<to = 1>(done)"


@pytest.mark.parametrize("op", sorted((ops.ELEMENTWISE | ops.REDUCTIONS) & LOWERINGS.keys()))
def test_every_elementwise_op_and_reduction_at_rank_6(op):
    model = high_rank(applied_at_rank_6(op))
    model.opset_import[0].version = 24 if op == "Swish" else 20
    check(model, (2, 2, 6, 12, 2))


@pytest.mark.parametrize(
    ("picked", "op"),
    [(np.s_[..., 1:3], "concat"), (np.s_[:, :1], "concat"), (np.s_[..., ::2], "scatter_nd"),
     (np.s_[:, 1:, 1:], "scatter_nd"), (np.s_[..., 2:0:-1], "scatter_nd")],
)  # fmt: skip
def test_assignment_to_a_slice_at_rank_5_as_in_yolo(picked, op):
    shape = (1, 3, 2, 2, 4)
    indices = np.stack([along[picked] for along in np.indices(shape)], -1)
    assert (
        check(one_node("ScatterND", shape, indices, noise(*indices.shape[:-1], seed=1)), shape)[-1]
        == op
    )


def test_an_op_that_needs_its_high_rank_is_refused_by_name():
    with pytest.raises(NormfoldError, match=r"Trilu \('r'\).*rank 6"):
        check(high_rank("r = Trilu(h)"), (2, 2, 6, 12, 2))


@pytest.mark.parametrize(
    ("equation", "other"),
    [
        ("bhwc,hkc->bhwk", (3, 2, 5)),
        ("bhwc,bhwc", (2, 3, 4, 5)),
        ("...c,kc->k...", (6, 5)),
        ("bhwc,bhk->kc", (2, 1, 3)),
        ("bhwc,z->zhb", (2,)),
    ],
)
def test_einsum(equation, other):
    check(one_node("Einsum", (2, 3, 4, 5), noise(*other, seed=1), equation=equation), (2, 3, 4, 5))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})],
)
def test_recurrent_layers_with_unequal_gates(op, gates, attributes):
    # ONNX's own cases give all gates the same weights, which hides a wrong order.
    shapes = [(2, gates * 3, 4), (2, gates * 3, 3), (2, gates * 6)]
    weights = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    weights += [None, noise(2, 2, 3, seed=5)]
    weights += [noise(2, 2, 3, seed=6), noise(2, 9, seed=7)] * (op == "LSTM")
    attributes = {"hidden_size": 3, "direction": "bidirectional", **attributes}
    check(one_node(op, (5, 2, 4), *weights, outputs=2, **attributes), (5, 2, 4))
