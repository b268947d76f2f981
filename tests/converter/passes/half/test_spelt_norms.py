"""Norms that are spelt out become one op, and stay in float16."""

import numpy as np
import pytest
from half_models import half_error, narrowed, noise
from verdict_cases import model

CENTRED = (
    "m = ReduceMean<axes=[{0}]>(h) d = Sub(h, m) s = Pow(d, two) v = ReduceMean<axes=[{0}]>(s)"
)
ROOT = "e = Add(v, epsilon) r = Sqrt(e)"
SPELLINGS = {
    "layer": f"{CENTRED.format(-1)} {ROOT} n = Div(d, r) g = Mul(n, gamma) y = Add(g, beta)",
    "channels first": f"{CENTRED.format(1)} {ROOT} y = Div(d, r)",
    "group": f"{CENTRED.format('2,3')} {ROOT} y = Div(d, r)",
    "unbiased": f"""{CENTRED.format(3)} u = Mul(v, two) e = Add(u, epsilon) r = Sqrt(e)
        y = Div(d, r)""",
    "keras": f"""{CENTRED.format(3)} {ROOT} i = Reciprocal(r) k = Mul(i, gamma) a = Mul(h, k)
        b = Mul(m, k) c = Sub(beta, b) y = Add(a, c)""",
    "two moments": f"""m = ReduceMean<axes=[3]>(h) s = Mul(h, h) z = ReduceSum(s, last)
        p = Div(z, count) q = Mul(m, m) w = Sub(p, q) v = Relu(w) {ROOT} d = Sub(h, m)
        y = Div(d, r)""",
    "rms": f"""s = Pow(h, two) v = ReduceMean<axes=[3]>(s) {ROOT} i = Div(one, r) n = Mul(h, i)
        y = Mul(gamma, n)""",
}


def after_large_activations(body):
    return model(
        f"(float[2,6,8,8] x) => (float[2,6,8,8] y) {{ t = Tanh(x) h = Mul(t, gain) {body} }}",
        **{"gain": 900.0, "one": 1.0, "two": 2.0, "count": 8.0, "epsilon": 1e-5, "last": [3]},
        gamma=np.linspace(0.5, 2, 8),
        beta=np.linspace(-1, 1, 8),
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_holds_in_float16(spelling):
    source = after_large_activations(SPELLINGS[spelling])

    half, report = narrowed(source)

    assert [repair.kind for repair in report.repairs] == ["norm"]
    assert "Sqrt" not in [node.op_type for node in half.graph]
    assert half_error(source, half, {"x": noise(2, 6, 8, 8)}) < 2e-3


@pytest.mark.parametrize(
    "body",
    [
        f"{CENTRED.format(3)} {ROOT} y = Div(h, r)",  # The mean stays in.
        f"{CENTRED.format(3)} r = Sqrt(v) e = Add(r, gain) y = Div(d, e)",
        f"{CENTRED.format(3)} {ROOT} f = Transpose<perm=[0,1,3,2]>(r) y = Div(d, f)",
    ],
)
def test_what_only_resembles_a_norm_keeps_its_meaning(body):
    source = after_large_activations(body)

    half, report = narrowed(source)

    assert "norm" not in [repair.kind for repair in report.repairs]
    assert half_error(source, half, {"x": noise(2, 6, 8, 8)}) < 3e-3
