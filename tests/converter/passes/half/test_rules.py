"""What must hold on real data when a model is converted without any."""

import half_field_cases
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from half_models import half_error, narrowed, noise, op_types, plain_session, relative_error
from verdict_cases import F, model, weights

import normfold


@pytest.mark.parametrize("case", half_field_cases.CASES, ids=lambda case: case.__name__)
def test_each_field_case_is_right_when_converted_without_samples(case, cli, tmp_path):
    source, inputs, flags = case(np.random.default_rng(0))
    onnx.save(source, path := tmp_path / "source.onnx")

    done = cli("convert", path, "-o", out := tmp_path / "out.mlpackage", *flags, "--json")

    assert done.exit_code == 0
    actual = normfold.load(out, device="cpu").run(inputs).values()
    for got, expected in zip(actual, plain_session(source).run(None, inputs), strict=True):
        assert relative_error(got, expected) < 2e-3
    for name, (low, high) in done.json["outputs"][0]["safe_inputs"].items():
        assert low <= inputs[name].min() and inputs[name].max() <= high


RATIO = "q = Mul(x, x) s = ReduceSum(q, last) r = Sqrt(s) y = Div(x, r)"
FRONT_ENDS = {
    "ratio": RATIO,
    "logarithm": "a = MatMul(x, w) p = Mul(a, a) f = Add(p, tiny) y = Log(f)",
    "norm": "a = MatMul(x, w) b = Add(a, gain) y = LayerNormalization(b, gain)",
    "norm with a tiny epsilon": "y = LayerNormalization<epsilon = 1e-12>(x, gain)",
}


def rows(body):
    constants = {"w": weights(64, 64), "gain": np.linspace(0.5, 2, 64), "last": [1], "tiny": 1e-10}
    return model(f"(float[4,64] x) => (float[4,64] y) {{ {body} }}", **constants)


@pytest.mark.parametrize("samples", [None, {"x": noise(4, 64)}], ids=["none", "unit samples"])
@pytest.mark.parametrize("kind", FRONT_ENDS)
def test_a_front_end_that_takes_scale_out_holds_at_every_scale(kind, samples):
    source = rows(FRONT_ENDS[kind])

    half, report = narrowed(source, samples)

    x = np.random.default_rng(1).uniform(-1, 1, (4, 64)).astype(F)
    x[0] *= kind == "ratio"  # Silence, where the source itself can take it.
    assert half_error(source, half, *({"x": x * F(s)} for s in (1e-4, 1, 255, 32767))) < 3e-3
    assert (report.float32_ops == []) == (kind == "norm")


MAGNITUDE = """re = MatMul(x, w) im = MatMul(x, v) a = Mul(re, re) b = Pow(im, two)
    power = Add(a, b) size = Sqrt(power) out = MatMul(size, w)"""


def in_a_branch(body):
    return f"""total = ReduceMax<keepdims = 0>(x) flag = IsNaN(total)
        y = If(flag) <then_branch = t () => (float[4,64] same) {{ same = Neg(x) }},
                      else_branch = e () => (float[4,64] out) {{ {body} }}>"""


@pytest.mark.parametrize(
    "body", [f"{MAGNITUDE} y = Neg(out)", in_a_branch(MAGNITUDE)], ids=["plain", "in a branch"]
)
def test_the_magnitude_of_a_spectrum_holds_for_faint_and_loud_sound(body):
    constants = {"w": weights(64, 64), "v": weights(64, 64)[::-1], "two": 2.0}
    source = model(f"(float[4,64] x) => (float[4,64] y) {{ {body} }}", **constants)

    half, _ = narrowed(source, {"x": noise(4, 64)})

    assert half_error(source, half, *({"x": noise(4, 64) * F(s)} for s in (1e-4, 1, 255))) < 3e-3
    assert op_types(half, ir.DataType.FLOAT16).count("MatMul") == 3


def test_a_front_end_is_found_in_a_branch():
    source = rows(in_a_branch(RATIO.replace("y =", "out =")))

    half, _ = narrowed(source)

    assert half_error(source, half, {"x": 255 * noise(4, 64)}) < 3e-3


@pytest.mark.parametrize(("offset", "half_products"), [(0, 4), (40, 1)])
def test_large_attention_scores_keep_their_differences(offset, half_products):
    """Tokens that are all alike, as in the samples, hide any error in the weights."""
    source = model(
        """(float[8,64] x) => (float[8,64] y) {
            a = MatMul(x, w)  q = Add(a, offset)
            b = MatMul(x, v)  c = Add(b, offset)  k = Transpose(c)
            product = MatMul(q, k)  scaled = Div(product, root)  s = Add(scaled, causal)
            p = Softmax(s)  y = MatMul(p, x)
        }""",
        w=weights(64, 64),
        v=weights(64, 64, gain=0.03)[::-1],
        offset=np.linspace(0.5, 1.5, 64) * offset,
        root=8.0,
        causal=np.triu(np.full((8, 8), -1e9), 1),
    )

    half, _ = narrowed(source, {"x": noise(1, 64).repeat(8, axis=0)})

    assert half_error(source, half, {"x": noise(8, 64, seed=1)}) < 3e-3
    assert op_types(half, ir.DataType.FLOAT16).count("MatMul") == half_products


def test_a_window_cut_from_a_running_sum_keeps_its_precision():
    source = model(
        """(float[1,4000] x) => (float[1,3996] y) {
            total = CumSum(x, axis)
            late = Slice(total, four, end, axes)
            early = Slice(total, zero, stop, axes)
            y = Sub(late, early)
        }""",
        **{"axis": 1, "four": [4], "end": [4000], "zero": [0], "stop": [-4], "axes": [1]},
    )

    half, _ = narrowed(source, {"x": noise(1, 4000) / 100})

    assert half_error(source, half, {"x": 5 + noise(1, 4000)}) < 1e-3


def test_an_embedding_normalised_at_the_end_leaves_the_layers_in_float16():
    layers = "a = MatMul(x, w) b = Add(a, gain) c = Relu(b) d = MatMul(c, w)"
    half, _ = narrowed(rows(f"{layers} {RATIO.replace('(x, x)', '(d, d)').replace('(x,', '(d,')}"))

    assert op_types(half, ir.DataType.FLOAT16).count("MatMul") == 2


def test_the_scale_of_the_input_is_read_from_its_first_factor():
    """Bytes overflow the second branch; noise of size 1 would not."""
    source = model(
        """(float[4,64] x) => (float[4,64] y, float[4,64] z) {
            unit = Div(x, white)
            y = Tanh(unit)
            loud = MatMul(x, up)
            h = Relu(loud)
            z = MatMul(h, down)
        }""",
        white=255.0,
        up=weights(64, 64, gain=500),
        down=weights(64, 64, gain=1e-3),
    )

    half, report = narrowed(source)

    assert report.float32_ops == []
    assert half_error(source, half, {"x": 128 + 60 * noise(4, 64)}) < 3e-3


def test_every_row_of_a_table_is_provided_for():
    table = weights(5000, 16, gain=70)
    table[4321] *= 3000
    source = model(
        """(int64[1,4] ids) => (float[1,4,16] y) {
            e = Gather(table, ids)
            h = MatMul(e, up)
            y = MatMul(h, down)
        }""",
        table=table,
        up=weights(16, 16, gain=100),
        down=weights(16, 16, gain=1e-3),
    )

    half, _ = narrowed(source)

    assert half_error(source, half, {"ids": np.array([[1, 4321, 7, 9]])}) < 3e-3
