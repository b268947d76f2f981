"""If, Loop and Scan: decided, unrolled or written, and judged by ONNX Runtime on the source."""

import numpy as np
import onnx
import pytest
from small_models import oracle, relative_error, save_text
from written_packages import noise, op_types, write

import normfold
from normfold import CoreMLOptions, NormfoldError, SizeRange


def numbers(*shape, seed=0, gain=1.0):
    return "{" + ",".join(f"{n:.4f}" for n in gain * noise(*shape, seed=seed).ravel()) + "}"


CELL = f"float[6,8] w = {numbers(6, 8, gain=0.4)}, float[8,8] r = {numbers(8, 8, gain=0.2)}"
START = f"float[1,8] start = {numbers(1, 8, gain=0)}, bool go = {{1}}"

BRANCH = f"""(float[1,1,64] x, int64 rate) => (float[1,4,62] y)
    <int64 high = {{16000}}, float[4,1,3] w = {numbers(4, 1, 3)},
     float[4,1,3] v = {numbers(4, 1, 3, seed=1)}> {{
    wide = Equal(rate, high)
    y = If(wide) <then_branch = a () => (float[1,4,62] p) {{ p = Conv(x, w) }},
                  else_branch = b () => (float[1,4,62] q) {{ q = Conv(x, v) }}>
}}"""


def recurrent(length, steps="steps", more_inputs=""):
    """A cell that returns its last state and every step's."""
    return f"""(float[1,{length},6] x{more_inputs}) => (float[1,8] y, float[N,1,8] all)
        <int64 steps = {{{length}}}, {START}, {CELL}> {{
        y, all = Loop({steps}, go, start) <body = cell (int64 i, bool more, float[1,8] h)
                => (bool again, float[1,8] next, float[1,8] row) {{
            again = Identity(more)
            frame = Gather<axis=1>(x, i)
            a = MatMul(frame, w)
            b = MatMul(h, r)
            s = Add(a, b)
            next = Tanh(s)
            row = Neg(next)
        }}>
    }}"""


def scan(length):
    return f"""(float[1,{length},6] x) => (float[1,8] y, float[1,8,{length}] all)
        <{START}, {CELL}> {{
        y, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                      scan_output_axes=[-1], scan_output_directions=[1],
                      body = cell (float[1,8] h, float[1,6] frame)
                => (float[1,8] next, float[1,8] row) {{
            a = MatMul(frame, w)
            b = MatMul(h, r)
            s = Add(a, b)
            next = Tanh(s)
            row = Neg(next)
        }}>(start, x)
    }}"""


COUNTER = """(float[2,3] x) => (float[2,3] y)
    <bool go = {1}, int64 zero = {0}, int64 two = {2}, int64 end = {7}, float rate = {0.9}> {
    n, y = Loop("", go, zero, x) <body = b (int64 i, bool more, int64 k, float[2,3] h)
            => (bool again, int64 later, float[2,3] next) {
        later = Add(k, two)
        again = Less(later, end)
        less = Mul(h, rate)
        next = Add(less, x)
    }>
}"""

GROWING = """(float[1,3] x, int64 n) => (float[N,3] y) <bool go = {1}, float half = {0.5}> {
    y = Loop(n, go, x) <body = b (int64 i, bool more, float[K,3] h)
            => (bool again, float[L,3] next) {
        again = Identity(more)
        less = Mul(h, half)
        next = Concat<axis=0>(less, x)
    }>
}"""

# It stops by itself, and a branch inside it reads a constant that is also used after the loop.
NESTED = """(float[4] x, int64 n) => (float[4] y)
    <bool go = {1}, int64 one = {1}, int64 never = {9223372036854775807}, float c = {0.75}> {
    z = Loop(never, go, x) <body = b (int64 i, bool more, float[4] h)
            => (bool again, float[4] next) {
        again = Less(i, n)
        second = Equal(i, one)
        next = If(second) <then_branch = t () => (float[4] p) { p = Identity(x) },
                           else_branch = e () => (float[4] q) { q = Mul(h, c) }>
    }>
    y = Add(z, c)
}"""

BY_SHAPE = """(float[N,3] x) => (float[N,3] y) <int64 one = {1}, int64 axis = {0}> {
    shape = Shape(x)
    rows = Gather(shape, axis)
    single = Equal(rows, one)
    y = If(single) <then_branch = t () => (float[N,3] p) { p = Relu(x) },
                    else_branch = e () => (float[N,3] q) { q = Tanh(x) }>
}"""


def counts(*shape, values, name="n"):
    return [{"x": noise(*shape), name: np.array(value)} for value in values]


CASES = {
    "a branch on the sample rate": (
        BRANCH, counts(1, 1, 64, values=(16000, 8000), name="rate"), {"cond"},
    ),
    "a branch on a known shape": (BY_SHAPE, [{"x": noise(1, 3)}], set()),
    "a short loop": (recurrent(5), [{"x": noise(1, 5, 6)}], set()),
    "a long loop": (recurrent(70), [{"x": noise(1, 70, 6)}], {"while_loop"}),
    "steps from an input": (
        recurrent(9, "n", ", int64 n"), counts(1, 9, 6, values=(1, 4, 9)), {"while_loop"},
    ),
    "a counter": (COUNTER, [{"x": noise(2, 3)}], set()),
    "a growing tensor": (GROWING, counts(1, 3, values=(0, 1, 3)), {"while_loop"}),
    "a branch in a loop": (NESTED, counts(4, values=(0, 1, 3)), {"while_loop"}),
    "a short scan": (scan(3), [{"x": noise(1, 3, 6)}], set()),
    "a long scan": (scan(70), [{"x": noise(1, 70, 6)}], {"while_loop"}),
}  # fmt: skip


def assert_agrees(source, package, feeds, limit):
    session = normfold.load(package)
    for given in feeds:
        actual = session.run(given)
        for name, expected in oracle(source, given).items():
            assert actual[name].shape == expected.shape
            assert relative_error(actual[name], expected) < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-2), ("fp32", 1e-5)])
@pytest.mark.parametrize("case", CASES)
def test_control_flow_is_written_only_where_it_must_be(tmp_path, case, precision, limit):
    text, feeds, kept = CASES[case]
    source, package = save_text(tmp_path / "m.onnx", text), tmp_path / "m.mlpackage"
    normfold.convert(source, package, precision=precision)
    assert {"cond", "while_loop"} & set(op_types(package)) == kept
    assert_agrees(source, package, feeds, limit)


@pytest.mark.parametrize("case", ["a branch on the sample rate", "a short loop", "a long loop"])
def test_samples_prove_it_and_the_package_converts_again(tmp_path, case):
    text, feeds, _ = CASES[case]
    source = save_text(tmp_path / "m.onnx", text)
    first, second = tmp_path / "first.mlpackage", tmp_path / "second.mlpackage"
    report = normfold.convert(source, first, inputs=feeds[0])
    assert report.outputs[0].parity.questions["precision"] == "passed"
    normfold.convert(first, second)
    for package in (first, second):
        assert_agrees(source, package, feeds, 2e-2)


def test_a_scan_takes_a_range_of_lengths(tmp_path):
    source, package = save_text(tmp_path / "m.onnx", scan("T")), tmp_path / "m.mlpackage"
    normfold.convert(source, package, coreml=CoreMLOptions(ranges={"x": [1, SizeRange(1, 20), 6]}))
    assert_agrees(source, package, [{"x": noise(1, n, 6)} for n in (1, 7, 20)], 2e-2)


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        ("a branch on the sample rate", "q = Conv(x, v)", "q = Conv(x, w)"),
        ("a long loop", "b = MatMul(h, r)", "b = MatMul(start, r)"),
        ("a counter", "end = {7}", "end = {9}"),
    ],
)
def test_a_fault_inside_is_found(tmp_path, case, right, wrong):
    text, package = CASES[case][0], tmp_path / "m.mlpackage"
    normfold.convert(save_text(tmp_path / "bad.onnx", text.replace(right, wrong)), package)
    assert not normfold.verify(save_text(tmp_path / "m.onnx", text), package).passed


def test_an_op_that_core_ml_lacks_is_named_inside_a_branch(tmp_path):
    text = BRANCH.replace("q = Conv(x, v)", "c = Conv(x, v) q = mine.Odd(c)")
    source = tmp_path / "m.onnx"
    save_text(source, text, opset='20, "mine": 1')
    with pytest.raises(NormfoldError, match="mine::Odd"):
        normfold.convert(source, tmp_path / "m.mlpackage")


def test_a_probability_from_either_arm_is_measured_as_one(tmp_path):
    """Float16 has few digits for a probability of 1e-7, and no app needs them."""
    text = """(float[1] x, bool loud) => (float[1] y) <float low = {-16}> {
        y = If(loud) <then_branch = t () => (float[1] p) { a = Add(x, low) p = Sigmoid(a) },
                      else_branch = e () => (float[1] q) { q = Sigmoid(x) }>
    }"""
    source, package = save_text(tmp_path / "m.onnx", text), tmp_path / "m.mlpackage"
    normfold.convert(source, package, check=False)
    assert normfold.verify(source, package, inputs={"x": [-0.5], "loud": True}, strict=True).passed


def test_an_arm_that_cannot_run_is_refused_until_it_is_pinned_away(tmp_path):
    text = f"""(float[1,N] x, bool wide) => (float[1,8] y) <{CELL}> {{
        y = If(wide) <then_branch = t () => (float[1,8] p) {{ p = MatMul(x, r) }},
                      else_branch = e () => (float[1,8] q) {{ q = MatMul(x, w) }}>
    }}"""
    source, package = save_text(tmp_path / "m.onnx", text), tmp_path / "m.mlpackage"
    with pytest.raises(NormfoldError, match=r"arm of 'y'.*--pin"):
        normfold.convert(source, package, shape=(1, 8))
    normfold.convert(source, package, shape=(1, 8), pin={"wide": True})
    assert "cond" not in op_types(package)


@pytest.mark.parametrize("new_axis", [0, 1])
def test_lists_that_a_loop_appends_to_become_its_rows(tmp_path, new_axis):
    text = f"""(float[2,3] x, int64 n) => (float[2,3] last, float[] y, float[] z)
    <bool go = {{1}}> {{
        none = SequenceEmpty<dtype=1>()
        some, last, others = Loop(n, go, none, x, none) <body = b (
            int64 i, bool more, seq(float) a, float[2,3] h, seq(float) c
        ) => (bool again, seq(float) a2, float[2,3] next, seq(float) c2) {{
            again = Identity(more)
            next = Cos(h)
            a2 = SequenceInsert(a, next)
            c2 = SequenceInsert(c, h)
        }}>
        y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(some)
        z = ConcatFromSequence<axis=0, new_axis={new_axis}>(others)
    }}"""
    source, package = save_text(tmp_path / "m.onnx", text), tmp_path / "m.mlpackage"
    write(onnx.load(source), package)
    assert_agrees(source, package, counts(2, 3, values=(1, 4)), 1e-5)
