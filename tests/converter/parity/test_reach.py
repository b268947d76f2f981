"""Faults in places that no usual input reaches: late positions, last rows, thresholds."""

import numpy as np
import onnx
import pytest
from verdict_cases import model, reweighted, twice, weights

import normfold


def verified(folder, reference, other, half=False):
    onnx.save(reference, a := folder / "a.onnx")
    onnx.save(other, b := folder / "b.onnx")
    if half:
        normfold.convert(b, b := folder / "half.onnx", precision="fp16", check=False)
    return normfold.verify(a, b)


POSITIONS = {
    "slice": "p = Slice(table, start, length)",
    "gather": "at = Slice(ids, start, length)  p = Gather(table, at)",
    "offset": "n = Squeeze(length)  end = Add(n, two)  at = Range(two, end, one)"
    "  p = Gather(table, at)",
}


def positions(form, table, other):
    text = f"""(float[b,n,4] x) => (float[b,n,4] y) {{
        length = Shape<start=1, end=2>(x)  {POSITIONS[form]}  y = Add(x, p)
    }}"""
    constants = {"start": [0], "one": 1, "two": 2, "ids": np.arange(len(table))}
    return reweighted(text, {"table": other}, table=table, **constants)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("form", POSITIONS)
def test_every_position_is_reached(tmp_path, form, half):
    table = weights(700, 4, gain=26)
    assert verified(tmp_path, *positions(form, table, table), half).questions == {
        "interface": "passed",
        "translation": "passed",
        "precision": "unproved",
    }
    last_spoilt = table * (np.arange(700) < 699)[:, None].astype(np.float32)
    for other in (last_spoilt, table[:300]):
        parity = verified(tmp_path, *positions(form, table, other), half)
        assert parity.questions["translation"] == "failed"


def test_a_position_too_far_to_try_is_unproved(tmp_path):
    table = weights(5000, 4, gain=70)
    parity = verified(tmp_path, *positions("slice", table, table[:4000]))
    assert parity.questions["translation"] == "unproved"


@pytest.mark.parametrize(
    "body", ["y = Gather(table, ids)", "at = Unsqueeze(ids, last)  y = GatherND(table, at)"]
)
def test_a_table_that_lacks_or_spoils_its_last_rows_fails(tmp_path, body):
    text, table = f"(int64[1,8] ids) => (float[1,8,4] y) {{ {body} }}", weights(5000, 4)
    assert verified(tmp_path, *twice(text, table=table, last=[-1])).passed
    for other in (table[:-2], np.concatenate([table[:-1], -table[-1:]])):
        parity = verified(tmp_path, *reweighted(text, {"table": other}, table=table, last=[-1]))
        assert parity.first_divergence.node == "y"


ALARM = "(float[1,16] x) => (bool[1,1] y) {{ h = MatMul(x, w)  p = Sigmoid(h)  {} }}"


@pytest.mark.parametrize(
    ("body", "passed"),
    [
        ("y = Greater(p, near)", False),
        ("y = Less(near, p)", False),
        ("y = Less(limit, p)", True),
        ("q = Mul(p, two)  t = Mul(limit, two)  y = Greater(q, t)", True),
        ("y = Greater(h, logit)", True),
    ],
)
def test_a_threshold_that_no_input_comes_near_is_compared(tmp_path, body, passed):
    constants = {"w": weights(16, 1), "limit": 0.9, "near": 0.88, "two": 2.0, "logit": np.log(9)}
    reference = model(ALARM.format("y = Greater(p, limit)"), **constants)
    parity = verified(tmp_path, reference, model(ALARM.format(body), **constants))
    assert parity.passed == passed
    assert passed or parity.first_divergence.detail == "its threshold is 0.88, not 0.9"


def test_another_rate_of_dropout_fails(tmp_path):
    text = "(float[1,16] x) => (float[1,16] y) { d = Dropout(x, rate, on)  y = Tanh(d) }"
    assert verified(tmp_path, *twice(text, rate=0.1, on=True)).passed
    assert not verified(tmp_path, *reweighted(text, {"rate": 0.5}, rate=0.1, on=True)).passed


SILENT = {
    "conv": ("y = Conv(r, v)", (4, 8, 1, 1)),
    "head": ("p = GlobalAveragePool(r)  f = Flatten(p)  y = Gemm<transB=1>(f, v)", (4, 8)),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("form", SILENT)
def test_weights_behind_a_channel_that_noise_leaves_silent_are_compared(tmp_path, form, half):
    body, shape = SILENT[form]
    text = f"""(float[1,3,8,8] x) => (float[] y) {{
        t = Tanh(x)  c = Conv(t, w, b)  r = Relu(c)  {body}
    }}"""
    w, b, v = weights(8, 3, 8, 7), np.zeros(8), weights(*shape)
    # Channel 5 answers to one pattern, and to nothing else.
    w[5] = np.where(np.arange(7) % 2, 0.1, -0.1)
    b[5], spoilt = -12, v.copy()
    spoilt[:, 5] = 0
    assert verified(tmp_path, *twice(text, w=w, b=b, v=v), half).passed
    first = verified(
        tmp_path, *reweighted(text, {"v": spoilt}, w=w, b=b, v=v), half
    ).first_divergence
    assert first.node == "y"
