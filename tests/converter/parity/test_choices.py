"""Near ties may fall either way, and no other choice may."""

import numpy as np
import pytest
from precision_checks import against_recording, in_float16, precision, saved
from verdict_cases import normal, weights

from normfold.converter.parity.comparison import as_candidate

HEAD = "(float[1,{rows},8] x) => ({outputs}) {{ h = MatMul(x, w)  g = MatMul(x, v)  {body} }}"
CONSTANTS = {
    "w": weights(8, 4),
    "v": weights(8, 4)[::-1],
    "u": weights(8),
    "limit": 0.3,
    "other": 0.4,
    "gain": 20.0,
    "k": [40],
    "first": [0],
    "last": 2,
}

# The outputs, the nodes, and a passage with the fault that replaces it.
CHOICES = {
    "argmax": ("int64[] y", "s = Add(h, gain)  y = ArgMax<axis=2>(s)", "ArgMax", "ArgMin"),
    "threshold": (
        "float[] y",
        "on = Greater(h, limit)  e = Exp(g)  y = Where(on, e, gain)",
        "limit",
        "other",
    ),
    "floor": ("float[] y", "s = Mul(h, gain)  f = Floor(s)  y = Sin(f)", "Floor", "Round"),
    "cast": (
        "int32[] y",
        "t = Mul(h, gain)  s = Mul(t, gain)  y = Cast<to=6>(s)",
        "Mul(t, gain)",
        "Add(t, gain)",
    ),
    "topk": (
        "float[] y",
        """s = MatMul(x, u)  p = Sigmoid(s)  best, at = TopK(p, k)
           flat = Reshape(at, k)  y = Gather<axis=1>(g, flat)""",
        "TopK(",
        "TopK<largest=0>(",
    ),
    "two_stages": (
        "float[] y",
        """s = MatMul(x, u)  p = Sigmoid(s)  best, at = TopK(p, k)  flat = Reshape(at, k)
           kept = Gather<axis=1>(g, flat)  y = Hardmax<axis=2>(kept)""",
        "(g, flat)",
        "(h, flat)",
    ),
    "nonzero": (
        "float[] y",
        """s = Add(h, gain)  m = Add(limit, gain)  on = Greater(s, m)  at = NonZero(on)
           rows = Transpose(at)  y = GatherND(g, rows)""",
        "GatherND(g",
        "GatherND(h",
    ),
    "suppression": (
        "float[] y",
        """s = MatMul(x, u)  p = Sigmoid(s)  scores = Unsqueeze(p, first)  boxes = Sigmoid(h)
           kept = NonMaxSuppression(boxes, scores, k, limit)  at = Gather<axis=1>(kept, last)
           y = Gather<axis=1>(g, at)""",
        "k, limit",
        "k, other",
    ),
}


@pytest.fixture(params=CHOICES)
def files(request, tmp_path):
    """The source, its float16 copy, a faulty one, and samples on which some tie falls otherwise."""
    outputs, body, old, new = CHOICES[request.param]
    rows = 50 if request.param == "argmax" else 1000
    source, faulty = (
        saved(tmp_path / f"{i}.onnx", HEAD.format(rows=rows, outputs=outputs, body=b), **CONSTANTS)
        for i, b in enumerate((body, body.replace(old, new)))
    )
    half, session = in_float16(source), as_candidate(in_float16(source)).session
    exact = as_candidate(source).session
    for seed in range(200):
        x = {"x": normal(np.random.default_rng(seed), 1, rows, 8)}
        ours, theirs = exact.run(x)["y"], session.run(x)["y"]
        if ours.shape != theirs.shape:
            break
        if ours.dtype.kind == "i" and np.mean(ours != theirs) > 0.02:
            break
        if ours.dtype.kind == "f" and np.linalg.norm(ours - theirs) > 0.02 * np.linalg.norm(ours):
            break
    else:
        pytest.fail("No tie fell the other way.")
    return source, half, in_float16(faulty), x


def test_the_reference_follows_the_candidates_ties(files):
    source, half, faulty, x = files
    found = precision(source, half, x)
    assert found.answer == "passed"
    assert precision(source, faulty, x).answer == "failed"


def test_ties_are_allowed_for_on_a_device_that_hides_them(files):
    source, half, faulty, x = files
    assert precision(source, source, x, device=half).answer != "failed"
    assert precision(source, source, x, device=faulty).answer == "failed"


def test_ties_are_allowed_for_in_a_recording(files):
    source, half, faulty, x = files
    assert against_recording(source, half, x).answer != "failed"
    assert against_recording(source, faulty, x).answer == "failed"


def test_a_choice_from_scores_that_are_off_is_no_tie(tmp_path):
    text = "(float[1,8] x) => (int64[1,1] y) { h = MatMul(x, w)  y = ArgMax<axis=1>(h) }"
    w, x = weights(8, 10), normal(np.random.default_rng(0), 64, 8)
    source = saved(tmp_path / "a.onnx", text, w=w)
    wrong = in_float16(saved(tmp_path / "b.onnx", text, w=w * (np.arange(10) > 0)))
    assert precision(source, wrong, x).answer == "failed"
    assert against_recording(source, wrong, x).answer == "failed"


def test_a_list_in_another_order_is_no_tie(tmp_path):
    text = """(float[1,200] x) => (int64[1,50] y) {
        best, at = TopK(x, k)  y = Gather<axis=1>(at, order)
    }"""
    x, order = normal(np.random.default_rng(0), 2, 200), np.arange(50)
    source = saved(tmp_path / "a.onnx", text, k=[50], order=order)
    wrong = in_float16(saved(tmp_path / "b.onnx", text, k=[50], order=order[::-1]))
    assert against_recording(source, wrong, x).answer == "failed"


def test_a_lone_logit_may_cross_its_threshold_by_a_rounding_error(tmp_path):
    text = "(float[1,64] x) => (bool[1,1] y) { h = MatMul(x, w)  y = Greater(h, zero) }"
    w, x = weights(64, 1), normal(np.random.default_rng(0), 16, 64)
    x -= (x @ w - 1e-5) * w.T / np.sum(w**2)
    source = saved(tmp_path / "a.onnx", text, w=w, zero=0.0)
    assert not as_candidate(half := in_float16(source)).session.run(x)["y"].all()
    assert precision(source, half, x).answer == "passed"
    assert against_recording(source, half, x).answer == "passed"


@pytest.mark.parametrize(
    "body",
    [
        "y = Cast<to=7>(x)",
        "at = Cast<to=7>(x)  f = Cast<to=1>(at)  r = Floor(f)  y = Cast<to=7>(r)",
    ],
)
def test_an_id_that_float16_cannot_hold_is_no_tie(tmp_path, body):
    source = saved(tmp_path / "a.onnx", f"(float[1,8] x) => (int64[1,8] y) {{ {body} }}")
    ids = np.arange(2049, 2057, dtype=np.float32)[None]
    assert precision(source, in_float16(source), ids).answer == "failed"
    assert against_recording(source, in_float16(source), ids).answer == "failed"


@pytest.mark.parametrize("gain", [0, 1e-4])
@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("bool[] y", "p = Sigmoid(h)  y = Greater(p, even)"),
        ("int64[] y", "p = Softmax(h)  y = ArgMax<axis=1>(p)"),
    ],
)
def test_a_dead_layer_makes_no_ties_against_a_recording(tmp_path, output, body, batch, gain):
    text = f"(float[{batch},8] x) => ({output}) {{ h = MatMul(x, w)  {body} }}"
    w, x = weights(8, 3), normal(np.random.default_rng(0), 12, 8)
    source = saved(tmp_path / "a.onnx", text, w=w, even=0.5)
    dead = saved(tmp_path / "b.onnx", text, w=-gain * w, even=0.5)
    assert against_recording(source, dead, x).answer == "failed"
    assert against_recording(source, in_float16(dead), x).answer == "failed"
