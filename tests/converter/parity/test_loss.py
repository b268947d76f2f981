"""The loss of compression must see damage that a plain relative error would hide."""

import onnx_ir as ir
import pytest
from written_packages import noise, with_weights

from normfold.converter.parity.loss import measure_loss
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.runtime.samples.batching import Batch

# name: the type of y, and the nodes from the layer's result h to it
HIDING = {
    "an offset that all scores share": ("float[8,16]", "y = Add(h, big)"),
    "anchors": ("float[8,4,4]", "a = Add(h, anchors) y = Reshape(a, square)"),
    "a flat sigmoid": ("float[8,16]", "a = Add(h, big) y = Sigmoid(a)"),
    "large boxes beside it": ("float[8,32]", "a = Mul(x, big) y = Concat<axis=1>(a, h)"),
    "a label": ("int64[8,1]", "y = ArgMax<axis=1>(h)"),
}


def model(name, w):
    kind, nodes = HIDING[name]
    proto = with_weights(
        f"(float[8,16] x) => ({kind} y) {{ h = MatMul(x, w) {nodes} }}",
        w=w, big=noise(1) * 0 + 100, anchors=noise(16) * 20, square=[8, 4, 4],
    )  # fmt: skip
    canonicalise(found := ir.from_proto(proto))
    return found


@pytest.mark.parametrize("name", HIDING)
@pytest.mark.parametrize(("share", "passed"), [(0.1, True), (0.9, False)])
def test_the_loss_is_the_share_of_the_signal_that_noise_makes(name, share, passed):
    w, batches = noise(16, 16), [Batch({"x": noise(8, 16, seed=n)}, 8, 8) for n in range(2, 8)]
    spoilt = w + share * noise(16, 16, seed=1)
    (found,) = measure_loss(model(name, w), model(name, spoilt), batches, {})
    assert found.passed == passed and found.loss == pytest.approx(share, rel=0.2)
