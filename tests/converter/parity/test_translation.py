"""The translation question: what it must catch, what it must let pass, and what it leaves open."""

import numpy as np
import onnx
import pytest
import spoilers
from fold_cases import Net
from small_models import anonymise, residual_net, spoil
from verdict_cases import CASES, edited, model, reweighted, saved, twice, weights

import normfold
from normfold.converter.parity.translation import steps


def verified(folder, reference, other, route=None, **options):
    onnx.save(reference, a := folder / "a.onnx")
    onnx.save(other, b := folder / "b.onnx")
    return normfold.verify(a, route(b) if route else b, **options)


def answer(*args, **options):
    return verified(*args, **options).questions["translation"]


def packaged(path):
    normfold.convert(path, out := path.with_suffix(".mlpackage"), check=False)
    return out


def halved(path):
    normfold.convert(path, out := path.with_name("half.onnx"), precision="fp16", check=False)
    return out


@pytest.mark.parametrize(
    ("case", "expected"),
    [(case, "failed") for case in CASES["wrong"]] + [(case, "passed") for case in CASES["right"]],
)
def test_known_verdicts_with_and_without_samples(tmp_path, case, expected):
    reference, package, inputs = saved(case, tmp_path)
    for given in (None, inputs):
        parity = normfold.verify(reference, package, inputs=given)
        assert parity.questions["translation"] == expected
        assert (parity.first_divergence is None) == parity.passed == (expected == "passed")


@pytest.mark.parametrize("spoiler", spoilers.SPOILERS)
def test_each_kind_of_fault_is_caught_in_an_anonymous_half_file(tmp_path, spoiler):
    n = Net("faults")
    x = n.op("Relu", n.bn(n.conv(n.input([1, 3, 12, 12]), 8, 3, 3, 3, pads=[1] * 4), 8))
    x = n.op("Add", x, n.bn(n.conv(x, 8, 8, 3, 3, pads=[1] * 4), 8))
    x = n.op("Concat", x, n.op("Sigmoid", n.op("Mul", x, n.weight(8, 1, 1))), axis=1)
    best = n.op("ArgMax", x, axis=1, keepdims=0)
    looked_up = n.op("ReduceMean", n.op("Gather", n.weight(16, 5), best), axes=[1, 2], keepdims=0)
    x = n.op("Flatten", n.op("GlobalAveragePool", x))
    n.output(n.op("Add", n.op("Gemm", x, n.weight(16, 5), n.weight(5)), looked_up), [1, 5])
    spoiler(other := n.model(), np.random.default_rng(1))

    assert answer(tmp_path, n.model(), other, lambda path: anonymise(halved(path))) == "failed"


BLOCK = """(float[1,3,12,12] x) => (float[1,4,10,10] y) {
    c = Conv(x, w, b)
    r = Relu(c)
    y = Conv(r, v)
}"""
W, B, V = weights(8, 3, 3, 3), weights(8), weights(4, 8, 1, 1)


@pytest.mark.parametrize("route", [None, anonymise, packaged])
@pytest.mark.parametrize("low", [0.1, 0.97])
def test_a_scale_moved_across_a_relu_cancels(tmp_path, route, low):
    s = np.linspace(low, 1 / low, 8)
    moved = {"w": W * s[:, None, None, None], "b": B * s, "v": V / s[:, None, None]}
    assert answer(tmp_path, *reweighted(BLOCK, moved, w=W, b=B, v=V), route) == "passed"


@pytest.mark.parametrize("route", [None, anonymise, packaged])
def test_a_channel_that_no_generated_input_fires_is_still_judged(tmp_path, route):
    b = np.where(np.arange(8) == 2, -3000, B)
    models = reweighted(BLOCK, {"b": np.where(np.arange(8) == 2, -2500, B)}, w=W, b=b, v=V)
    assert verified(tmp_path, *models, route).first_divergence.node == "c"


@pytest.mark.parametrize(("error", "expected"), [(2.0**-11, "passed"), (2.0**-8, "failed")])
def test_rounded_weights_excuse_their_bound_and_no_more(tmp_path, error, expected):
    """Each weight errs the way that its input points, which is the worst that rounding can do."""
    text = "(float[1,256] x) => (float[1,4] y) { a = Abs(x)  y = MatMul(a, w) }"
    w = weights(256, 4).astype(np.float16).astype(np.float64)
    reference, other = reweighted(text, {"w": w}, w=w + 0.99 * error * np.abs(w))
    assert answer(tmp_path, reference, other, halved) == expected


def test_a_shift_that_a_softmax_removes_is_no_fault(tmp_path):
    text = "(float[1,4] x) => (float[1,4] y) { h = Add(x, k)  y = Softmax(h) }"
    assert answer(tmp_path, *reweighted(text, {"k": 2.0}, k=1.0)) == "passed"


@pytest.mark.parametrize(("bias", "node"), [(B, None), (B * (np.arange(8) != 3), "h")])
def test_tensors_pair_across_layouts(tmp_path, bias, node):
    reference = model(
        """(float[1,6,5,3] x) => (float[1,6,5,4] y) {
            g = MatMul(x, w)  h = Add(g, b)  r = Relu(h)  y = MatMul(r, v)
        }""",
        w=W[:, :, 0, 0].T, b=B, v=V[:, :, 0, 0].T,
    )  # fmt: skip
    other = model(
        """(float[1,6,5,3] x) => (float[1,6,5,4] y) {
            t0 = Transpose<perm=[0,3,1,2]>(x)  t1 = Conv(t0, w, b)  t2 = Relu(t1)  t3 = Conv(t2, v)
            y = Transpose<perm=[0,2,3,1]>(t3)
        }""",
        w=W[:, :, :1, :1], b=bias, v=V,
    )  # fmt: skip
    parity = verified(tmp_path, reference, other, layers=True)
    assert {(row.tensor, row.candidate_tensor) for row in parity.layers} >= {
        ("h", "t1"),
        ("r", "t2"),
    }
    assert (parity.first_divergence and parity.first_divergence.tensor) == node


@pytest.mark.parametrize("route", [None, anonymise, packaged])
@pytest.mark.parametrize(
    ("old", "new", "node", "detail"),
    [
        ("Relu(c)", "Sigmoid(c)", "r", "has Sigmoid in its place"),
        ("Relu(c)", "LeakyRelu(c)", "r", "has LeakyRelu in its place"),
        ("y = Conv(r, v)", "z = Conv(r, v)  y = Softmax<axis=1>(z)", "y", "adds Softmax"),
    ],
)
def test_another_op_is_not_called_different_weights(tmp_path, route, old, new, node, detail):
    first = verified(tmp_path, *edited(BLOCK, old, new, w=W, b=B, v=V), route).first_divergence
    assert (first.node, first.cause) == (node, "different operation")
    assert detail in first.detail


@pytest.mark.parametrize("offset", [0, -7])
def test_reset_statistics_are_named_though_nothing_after_them_agrees(tmp_path, offset):
    """An offset on all logits keeps the outputs close, however much differs before them."""
    source = residual_net(tmp_path / "source.onnx")
    spoil(source, source, "head", 2, lambda bias: bias + offset)
    other = onnx.load(source)
    norm = next(node for node in other.graph.node if node.name == "norm0")
    for slot, change in ((3, lambda mean: mean + 3), (4, lambda variance: variance / 50)):
        spoilers.rewrite(spoilers.stored(other)[norm.input[slot]], change)
    parity = verified(tmp_path, onnx.load(source), other, lambda path: anonymise(halved(path)))
    assert [row.node for row in parity.layers if row.diverges] == ["norm0"]
    assert parity.first_divergence.cause == "different statistics"


@pytest.mark.parametrize(
    ("sizes", "right", "wrong", "where"),
    [
        (
            "N,4",
            "y = Softmax<axis=1>(x)",
            "f = Flatten<axis=0>(x)  s = Softmax(f)  d = Shape(x)  y = Reshape(s, d)",
            "differs on noise",
        ),
        (
            "1,1,H,W",
            "y = Relu(x)",
            "t = Transpose<perm=[0,1,3,2]>(x)  z = Sub(t, t)  s = Add(x, z)  y = Relu(s)",
            "does not run on noise of the size",
        ),
    ],
)
def test_several_samples_and_oblong_sizes_are_tried(tmp_path, sizes, right, wrong, where):
    text = f"(float[{sizes}] x) => (float[{sizes}] y) {{ {right} }}"
    parity = verified(tmp_path, *edited(text, right, wrong))
    assert parity.questions["translation"] == "failed"
    assert where in parity.reasons["translation"]


@pytest.mark.parametrize("route", [None, packaged])
@pytest.mark.parametrize("row", [0, 4500, 8999])
def test_every_row_of_a_table_is_looked_up(tmp_path, route, row):
    text = "(int64[1,4] ids) => (float[1,4,8] y) { e = Gather(table, ids)  y = Tanh(e) }"
    table = weights(9000, 8, gain=90)
    spoilt = table * np.where(np.arange(9000) == row, 1.02, 1)[:, None]
    first = verified(
        tmp_path, *reweighted(text, {"table": spoilt}, table=table), route
    ).first_divergence
    assert (first.node, first.cause) == ("e", "different weights")


BRANCH = """(float[1,8] x) => (float[1,8] y) {
    top = ReduceMax<keepdims=0>(x)
    loud = Greater(top, level)
    y = If(loud) <
        then_branch = a () => (float[1,8] p) { h = MatMul(x, w)  p = Tanh(h) },
        else_branch = b () => (float[1,8] q) { q = Neg(x) }>
}"""


def test_the_inside_of_both_arms_is_judged(tmp_path):
    w = weights(8, 8)
    assert answer(tmp_path, *twice(BRANCH, w=w, level=20.0)) == "passed"
    parity = verified(tmp_path, *reweighted(BRANCH, {"w": 1.1 * w}, w=w, level=20.0))
    assert parity.first_divergence.node == "h"


def test_an_arm_that_no_input_reaches_is_unproved(tmp_path):
    parity = verified(tmp_path, *twice(BRANCH, w=weights(8, 8), level=1e9))
    assert parity.questions["translation"] == "unproved"
    assert "both arms of 'y'" in parity.reasons["translation"]


def test_an_inside_that_cannot_be_paired_is_unproved(tmp_path):
    """The same function, with the channels of each hidden layer in another order."""
    body = "".join(f"m{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(m{i})  " for i in range(5))
    text = f"(float[1,16] h0) => (float[1,16] h5) {{ {body} }}"
    rng, same = np.random.default_rng(0), np.arange(16)
    orders = [same, *(rng.permutation(16) for _ in range(4)), same]
    ours = {f"w{i}": rng.normal(size=(16, 16)) / 4 for i in range(5)}
    theirs = {f"w{i}": ours[f"w{i}"][orders[i]][:, orders[i + 1]] for i in range(5)}
    for route in (None, anonymise):
        parity = verified(tmp_path, *reweighted(text, theirs, **ours), route)
        assert (parity.passed, parity.questions["translation"]) == (True, "unproved")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", "passed"),
        ("Exp(x)", "Abs(x)", "failed"),
        ("Add(", "Sub(", "failed"),
        ("RandomNormalLike(x)", "RandomUniformLike(x)", "failed"),
        ("RandomNormalLike(x)", "RandomNormalLike<scale=2.0>(x)", "failed"),
        ("RandomNormalLike(x)", "Sub(x, x)", "unproved"),
    ],
)
def test_a_model_is_checked_around_its_random_numbers(tmp_path, old, new, expected):
    text = """(float[1,8] x) => (float[1,8] y) {
        s = Exp(x)  r = RandomNormalLike(x)  n = Mul(s, r)  y = Add(x, n)
    }"""
    assert answer(tmp_path, *edited(text, old, new)) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [("Greater(", "Less("), ("ArgMax<axis=1>", "ArgMin<axis=1>"), ("Add(i, one)", "Add(i, two)")],
)
def test_integers_and_booleans_count(tmp_path, old, new):
    text = """(float[1,8] x) => (bool[1,8] above, int64[1,1] label) {
        above = Greater(x, zero)  i = ArgMax<axis=1>(x)  label = Add(i, one)
    }"""
    constants = {"zero": 0.0, "one": 100_001, "two": 100_002}
    assert answer(tmp_path, *twice(text, **constants)) == "passed"
    assert answer(tmp_path, *edited(text, old, new, **constants)) == "failed"


def test_a_quantised_model_agrees_with_its_copy_and_not_with_other_codes(tmp_path):
    text = """(float[1,16] x) => (float[1,8] y) {
        q, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        f = Cast<to=1>(sums)
        y = Mul(f, step)
    }"""
    w = np.rint(weights(16, 8, gain=100)).astype(np.int8)
    assert answer(tmp_path, *twice(text, w=w), anonymise) == "passed"
    assert (
        answer(tmp_path, *reweighted(text, {"w": w + np.eye(16, 8, dtype="i1")}, w=w)) == "failed"
    )


@pytest.mark.parametrize(("gain", "expected"), [(1, "passed"), (1.05, "failed")])
def test_a_loop_is_one_piece(tmp_path, gain, expected):
    text = """(float[1,8] x) => (float[1,8] y) {
        y = Loop(n, , x)<body = g (int64 i, bool go, float[1,8] h) => (bool on, float[1,8] t) {
            on = Identity(go)  m = MatMul(h, w)  t = Tanh(m)
        }>
    }"""
    w = weights(8, 8)
    assert answer(tmp_path, *reweighted(text, {"w": gain * w}, w=w, n=3), halved) == expected


def test_a_tolerance_admits_coarser_weights(tmp_path):
    models = reweighted(BLOCK, {"w": np.round(W * 200) / 200}, w=W, b=B, v=V)
    assert answer(tmp_path, *models) == "failed"
    assert answer(tmp_path, *models, tolerance=0.05) == "passed"


def test_a_run_too_large_to_keep_is_judged_in_wider_pieces(tmp_path, monkeypatch):
    source = residual_net(tmp_path / "source.onnx")
    every = normfold.verify(source, source, layers=True).layers
    monkeypatch.setattr(steps, "_KEPT_BYTES", 8000)
    fewer = normfold.verify(source, source, layers=True)
    assert fewer.passed and 2 < len(fewer.layers) < len(every)
    spoilers.channel_negated(other := onnx.load(source), np.random.default_rng(0))
    assert answer(tmp_path, onnx.load(source), other) == "failed"
