"""Graphs of the kinds that exporters leave, through `convert` and its check."""

import numpy as np
import onnx
import pytest
from written_packages import emulate, noise, oracle, with_weights

import normfold
from normfold.runtime.formats.coreml.read import read_coreml

PICTURE = (1, 3, 16, 16)
SIDE = normfold.SizeRange(16, 64)


def weights(*shape, gain=1.0):
    return noise(*shape, seed=sum(shape)) * np.float32(gain / np.sqrt(np.prod(shape[1:])))


def pictures(seed, shape=PICTURE):
    return {"x": np.random.default_rng(seed).uniform(size=shape).astype(np.float32)}


def candidates(seed):
    corner = np.random.default_rng(seed).uniform(0, 500, (1, 40, 2)).astype(np.float32)
    scores = pictures(seed, (1, 2, 40))["x"]
    return {"boxes": np.concatenate([corner, corner + 120], 2), "scores": scores}


CASES = {
    # name: the graph, its weights, a sample for a seed, and the ranges of x
    "fused_conv": (
        """(float[1,3,16,16] x) => (float[1,4,16,16] y) {
            a = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w)
            y = com.microsoft.FusedConv<activation="HardSigmoid", activation_params=[0.2,0.5]>(a, v)
        }""",
        {"w": weights(8, 3, 3, 3), "v": weights(4, 8, 1, 1)}, pictures, None,
    ),
    "lstm_hard_sigmoid": (
        """(float[5,1,6] x) => (float[5,1,1,8] y) {
            y = LSTM<hidden_size=8, activations=["HardSigmoid","Tanh","Tanh"],
                     activation_alpha=[0.2], activation_beta=[0.5]>(x, w, r, b)
        }""",
        {"w": weights(1, 32, 6, gain=10), "r": weights(1, 32, 8, gain=10), "b": weights(1, 64)},
        lambda seed: {"x": noise(5, 1, 6, seed=seed)}, None,
    ),
    "gru_ranged": (
        """(float[T,1,6] x) => (float[T,1,1,8] y) {
            y = GRU<hidden_size=8, linear_before_reset=1>(x, w, r, b)
        }""",
        {"w": weights(1, 24, 6, gain=5), "r": weights(1, 24, 8, gain=5), "b": weights(1, 48)},
        lambda seed: {"x": noise(9 + seed, 1, 6, seed=seed)}, [normfold.SizeRange(1, 32), 1, 6],
    ),
    "zero_insertion_rank6": (
        """(float[1,3,16,16] x) => (float[1,3,32,32] y) {
            r = Reshape(x, six)  p = Pad(r, pads)  u = Reshape(p, four)
            y = Conv<pads=[1,1,1,1], group=3>(u, w)
        }""",
        {"six": [3, 16, 1, 16, 1, 1], "pads": [0] * 8 + [1, 0, 1, 0], "four": [1, 3, 32, 32],
         "w": weights(3, 1, 3, 3)}, pictures, None,
    ),
    "fake_quantised_conv": (
        """(float[1,3,16,16] x) => (float[1,4,14,14] y) {
            q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear(bytes, fine)
            y = Conv(d, w)
        }""",
        {"step": np.float32(1 / 255), "zero": np.uint8(0), "fine": np.float32(1 / 150),
         "bytes": (weights(4, 3, 3, 3) * 150).astype(np.int8)}, pictures, None,
    ),
    "detector_with_nms": (
        """(float[1,40,4] boxes, float[1,2,40] scores) => (int64[N,3] kept) {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        }""",
        {"most": [10], "overlap": np.float32([0.45]), "least": np.float32([0.25])},
        candidates, None,
    ),
    "deformable_conv": (
        """(float[1,3,16,16] x) => (float[1,4,16,16] y) {
            offset = Conv<pads=[1,1,1,1]>(x, o)
            gate = Conv<pads=[1,1,1,1]>(x, g)  mask = Sigmoid(gate)
            y = DeformConv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w, offset, b, mask)
        }""",
        {"o": weights(18, 3, 3, 3), "g": weights(9, 3, 3, 3), "w": weights(4, 3, 3, 3),
         "b": weights(4)}, pictures, None,
    ),
    "bicubic_skip_ranged": (
        """(float[1,3,H,W] x) => (float[1,3,H2,W2] y) {
            c = Conv<pads=[1,1,1,1]>(x, w)  d = DepthToSpace<blocksize=2, mode="CRD">(c)
            u = Resize<mode="cubic">(x, , scales)
            y = Add(d, u)
        }""",
        {"w": weights(12, 3, 3, 3), "scales": np.float32([1, 1, 2, 2])},
        lambda seed: pictures(seed, (1, 3, 24 + seed, 40)), [1, 3, SIDE, SIDE],
    ),
    "sampled_latent": (
        """(float[1,16] x, float[1] scale) => (float[1,8] y) {
            mean = MatMul(x, w)  noise = RandomNormalLike(mean)  scaled = Mul(noise, scale)
            y = Add(mean, scaled)
        }""",
        {"w": weights(16, 8)},
        lambda seed: {"x": noise(1, 16, seed=seed), "scale": np.float32([0])}, None,
    ),
}  # fmt: skip


@pytest.mark.parametrize("with_samples", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_it_converts_and_holds_on_unseen_samples(tmp_path, name, with_samples):
    text, arrays, sample, ranges = CASES[name]
    proto, output = with_weights(text, **arrays), tmp_path / "m.mlpackage"
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, tmp_path / "m.onnx")
    report = normfold.convert(
        tmp_path / "m.onnx",
        output,
        inputs=sample(0) if with_samples else None,
        coreml=normfold.CoreMLOptions(ranges={"x": ranges} if ranges else {}),
    )
    assert report.outputs[0].parity.questions["translation"] == "passed"
    for feeds in map(sample, (1, 2)):
        (got,), (want,) = emulate(output, feeds), oracle(proto, feeds)
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) < 2e-2 * np.linalg.norm(want)


@pytest.mark.parametrize(
    "draw",
    [
        "r = RandomNormal<shape=[1,8], scale=0.3>()  y = Add(m, r)",
        "p = Sigmoid(m)  y = Bernoulli(p)",
        "i = Multinomial<sample_size=8>(m)  y = Cast<to=1>(i)",
    ],
)
def test_drawing_is_not_mistaken_for_a_fault_or_for_rounding(tmp_path, draw):
    text = f"(float[1,16] x) => (float[1,8] y) {{ m = MatMul(x, w)  {draw} }}"
    onnx.save(with_weights(text, w=weights(16, 8)), tmp_path / "m.onnx")
    output, samples = tmp_path / "m.mlpackage", {"x": noise(1, 16)}
    report = normfold.convert(tmp_path / "m.onnx", output, inputs=samples)
    assert report.outputs[0].parity.passed and not report.warnings
    assert all("seed" not in node.attributes for node in read_coreml(output).graph)
