"""Ops that a device gets wrong in their plain form: what is written instead, and its numbers."""

import numpy as np
import pytest
from written_packages import check, emulate, noise, one_node, op_types, oracle, parse, write


def written(tmp_path, proto, feeds):
    path = write(proto, tmp_path / "m.mlpackage")
    return emulate(path, feeds)[0], set(op_types(path))


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_a_backward_lstm_runs_forwards_between_two_flips(direction):
    count = 1 + (direction == "bidirectional")
    weights = noise(count, 16, 3), noise(count, 16, 4, seed=1), noise(count, 32, seed=2)
    proto = one_node("LSTM", [None, 2, 3], *weights, outputs=3, hidden_size=4, direction=direction)
    assert check(proto, (5, 2, 3), (9, 2, 3)).count("reverse") == 2


@pytest.mark.parametrize(("dtype", "limit"), [(np.float16, 2e-3), (np.float32, 1e-6)])
def test_softplus_keeps_its_digits_at_both_ends(tmp_path, dtype, limit):
    x = np.append(np.linspace(-9, 30, 400), [6e4, np.inf, -np.inf]).astype(dtype)
    y, ops = written(tmp_path, one_node("Softplus", x.shape, dtype=dtype), {"x": x})
    assert "softplus" not in ops
    np.testing.assert_allclose(y, np.logaddexp(0, x.astype(np.float64)), rtol=limit)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("terms", [32, 70_000])
def test_log_sum_exp_takes_large_infinite_and_many_terms(tmp_path, dtype, terms):
    x = (noise(5, terms) * [[0], [1], [300], [1], [1]]).astype(dtype)
    x[3], x[4, 0] = -np.inf, np.inf
    proto = one_node("ReduceLogSumExp", x.shape, [1], keepdims=0, dtype=dtype)
    y, ops = written(tmp_path, proto, {"x": x})
    assert "reduce_log_sum_exp" not in ops
    np.testing.assert_allclose(y, np.logaddexp.reduce(x.astype(np.float64), 1), rtol=2e-3)


@pytest.mark.parametrize(
    ("base", "exponent", "shape"),
    [
        ("float two = {2}", "float", "float[31]"),
        ("float[2,1] two = {2,2}", "float", "float[2,31]"),
        ("float two = {2}", "int32", "float[31]"),
        ("int32 two = {2}", "int32", "int32[31]"),
        ("int32 two = {2}", "float", "int32[31]"),
    ],
)
def test_a_power_of_two_is_no_pow(tmp_path, base, exponent, shape):
    proto = parse(f"({exponent}[31] x) => ({shape} y) <{base}> {{ y = Pow(two, x) }}")
    feeds = {"x": np.arange(31, dtype=np.int32) if exponent == "int32" else 3 * noise(31)}
    y, ops = written(tmp_path, proto, feeds)
    assert "pow" not in ops
    np.testing.assert_allclose(y, oracle(proto, feeds)[0], rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "left", "right", "attributes"),
    [
        ("MatMul", (4, 8), (8, 3), {}),
        ("MatMul", (8,), (2, 8, 3), {}),
        ("MatMul", (2, 1, 4, 8), (3, 8, 2), {}),
        ("MatMul", (2, 1, 2, 4, 3), (3, 2), {}),
        ("MatMul", (260, 261), (261, 262), {}),
        ("Gemm", (4, 8), (3, 8), {"transB": 1}),
        ("Einsum", (4, 8), (8, 3), {"equation": "ik,kj->ij"}),
    ],
)
def test_integer_products_are_exact_without_a_matrix_op(tmp_path, op, left, right, attributes):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9000, 9000, shape, np.int32) for shape in (left, right))
    w //= 1 + x.shape[-1] // 16  # The sums pass float32's 24 bits, and stay within 32.
    y, ops = written(tmp_path, one_node(op, left, w, dtype=np.int32, **attributes), {"x": x})
    assert not ops & {"matmul", "linear"}
    np.testing.assert_array_equal(y, x @ (w.T if op == "Gemm" else w), strict=True)


@pytest.mark.parametrize("axis", [0, 2, 4])
def test_a_computed_scalar_index_into_five_axes(tmp_path, axis):
    proto = parse(f"""(float[3,2,4,2,5] x, int64 i) => (float[?,?,?,?] y) {{
        y = Gather<axis={axis}>(x, i)
    }}""")
    x = noise(3, 2, 4, 2, 5)
    y, _ = written(tmp_path, proto, {"x": x, "i": np.array(-2)})
    np.testing.assert_array_equal(y, x.take(-2, axis), strict=True)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_nearest_sampling_takes_the_even_pixel_at_a_tie(padding, aligned):
    steps = np.arange(-24, 25, dtype=np.float32) / 8
    grid = np.stack(np.meshgrid(steps, steps), -1)[None]
    options = {"mode": "nearest", "padding_mode": padding, "align_corners": aligned}
    proto = one_node("GridSample", [1, 2, None, None], grid, **options)
    check(proto, (1, 2, 4, 8), (1, 2, 5, 3))
