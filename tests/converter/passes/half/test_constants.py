"""Masks, bounds and epsilons that float16 cannot hold."""

import numpy as np
import pytest
from half_models import half_error, narrowed, noise, parse

from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.values import constant

MASKINGS = {
    "added": "masked = Add(x, row)",
    "selected": "masked = Where(keep, x, low)",
    "multiplied": """flags = Cast<to = 1>(keep) hide = Sub(one, flags) bias = Mul(hide, low)
                     masked = Add(x, bias)""",
}


@pytest.mark.parametrize("low", ["-1e9", "-3.4e38"])
@pytest.mark.parametrize("spelling", MASKINGS)
def test_a_mask_hides_as_much_in_float16(spelling, low):
    source = parse(f"""
        g (float[2,4] x, bool[2,4] keep) => (float[2,4] y)
        <float low = {{{low}}}, float one = {{1}}, float[4] row = {{0, {low}, 0, {low}}}> {{
            {MASKINGS[spelling]}
            y = Softmax(masked)
        }}""")
    feeds = {"x": noise(2, 4), "keep": np.array([[1, 0, 1, 0]] * 2, bool)}

    model, report = narrowed(source)

    assert [repair.kind for repair in report.repairs] == ["mask"]
    assert half_error(source, model, feeds) < 2e-3
    assert not exact_runner(model, rounding=True)(feeds)["y"][:, 1].any()


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, row)",  # The huge numbers are the result.
        "big = Mul(x, gain) moved = Add(big, row) y = Softmax(moved)",  # They rival the scores.
    ],
)
def test_a_huge_negative_constant_that_is_no_mask_is_left_alone(body):
    source = parse(f"""
        g (float[64,2] x) => (float[64,2] y) <float[2] row = {{0, -1e5}}, float gain = {{1e5}}> {{
            {body}
        }}""")

    model, report = narrowed(source)

    assert "mask" not in [repair.kind for repair in report.repairs]
    assert half_error(source, model, {"x": noise(64, 2)}) < 1e-3


def test_bounds_beyond_float16_stay_finite_and_cost_nothing():
    source = parse("""
        g (float[8] x) => (float[8] y) <float low = {-0.5}, float high = {3.4e38}> {
            y = Clip(x, low, high)
        }""")

    model, report = narrowed(source)

    assert report.repairs == []
    assert all(np.isfinite(constant(v)).all() for v in model.graph.initializers.values())
    assert half_error(source, model, {"x": noise(8)}) < 1e-3


@pytest.mark.parametrize("guard", ["Add(size, tiny)", "Max(size, tiny)", "Clip(size, tiny)"])
def test_an_epsilon_still_guards_its_division(guard):
    source = parse(f"""
        g (float[2,4] x) => (float[2,4] y) <float tiny = {{1e-12}}, int64[1] last = {{1}}> {{
            t = Tanh(x)
            size = ReduceL2(t, last)
            safe = {guard}
            y = Div(t, safe)
        }}""")
    x = noise(2, 4) * np.float32([[1], [0]])

    model, report = narrowed(source)

    assert [repair.kind for repair in report.repairs] == ["epsilon"]
    assert half_error(source, model, {"x": x}) < 2e-3


def test_a_layer_norm_keeps_an_epsilon_that_float16_holds():
    source = parse("""
        g (float[2,4] x) => (float[2,4] y) <float[4] gamma = {1, 2, 3, 4}> {
            t = Tanh(x)
            y = LayerNormalization<epsilon = 1e-12>(t, gamma)
        }""")

    model, _ = narrowed(source)

    (norm,) = (node for node in model.graph if node.op_type == "LayerNormalization")
    assert np.float16(norm.attributes.get_float("epsilon")) > 0
    assert half_error(source, model, {"x": noise(2, 4)}) < 2e-3


def test_a_huge_constant_that_nothing_can_absorb_keeps_its_op_in_float32():
    source = parse("""
        g (float[8] x) => (float[8] y) <float top = {1e6}, float offset = {1000}> {
            t = Tanh(x)
            moved = Add(t, offset)
            [ratio] y = Div(top, moved)
        }""")

    model, report = narrowed(source)

    assert "ratio" in report.float32_ops and "t" not in report.float32_ops
    assert half_error(source, model, {"x": noise(8)}) < 1e-3
