"""Learning each channel's range, from samples and from the norms."""

import numpy as np
import onnx
import onnx_ir as ir
from fold_cases import Net
from half_models import half_error, narrowed, noise, parse

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.half.channel_graph import trace
from normfold.converter.passes.half.estimate import estimate, norm_statistics
from normfold.converter.passes.half.ranges import measured_peaks


class WatchedRows:
    def __init__(self, array):
        self.array, self.shape, self.most_read = array, array.shape, 0

    def __getitem__(self, rows):
        self.most_read = max(self.most_read, len(picked := self.array[rows]))
        return picked


def test_peaks_are_per_channel_over_all_samples_which_are_read_a_few_at_a_time():
    model = ir.from_proto(
        parse("""
        g (float[N,3,50] x) => (float[N,50,2] y) <float[3,2] w = {1, -2, 3, 4, -5, 6}> {
            t = Transpose<perm = [0, 2, 1]>(x)
            y = MatMul(t, w)
        }""")
    )
    canonicalise(model)
    x = noise(500, 3, 50) * np.float32([[1], [100], [1e-4]])
    x[-1, 0, 7] = -77
    rows = WatchedRows(x)

    peaks = measured_peaks(model, trace(model.graph), {"x": rows})

    y = x.swapaxes(1, 2) @ np.float32([[1, -2], [3, 4], [-5, 6]])
    by_name = {value.name: peak for value, peak in peaks.items()}
    np.testing.assert_array_equal(by_name["t"], np.abs(x).max(axis=(0, 2)))
    np.testing.assert_allclose(by_name["y"], np.abs(y).max(axis=(0, 1)), rtol=1e-6)
    assert rows.most_read <= 64


def test_the_norms_of_a_trained_network_foretell_its_ranges_after_folding(fashion):
    model = ir.from_proto(onnx.load(fashion))
    canonicalise(model)
    statistics = norm_statistics(model)
    fold(model)
    traced = trace(model.graph)
    images = np.zeros((16, 1, 28, 28), np.float32)
    images[:, :, 4:24, 8:20] = np.random.default_rng(0).uniform(0.4, 0.9, (16, 1, 20, 12))

    estimated = estimate(traced, statistics, {}).peaks

    measured = measured_peaks(model, traced, {"image": images})
    assert len(estimated) > len(measured) * 0.8
    assert all(0.5 < peak.max() / measured[value].max() < 32 for value, peak in estimated.items())


def test_the_first_norm_tells_how_large_the_inputs_are():
    """Inputs of about 200 overflow a branch that no norm sees; standard noise would not."""
    net = Net("pixels")
    x = net.input([1, 3, 8, 8])
    stats = net.stats(4) | {"var": np.full(4, 4e4)}
    net.output(net.bn(net.conv(x, 4, 3, 1, 1), stats), [1, 4, 8, 8])
    y = net.op("Relu", net.conv(x, 4, 3, 1, 1, gain=500))
    net.output(net.conv(y, 4, 4, 1, 1, gain=1e-3), [1, 4, 8, 8])

    model, report = narrowed(net.model())

    assert report.float32_ops == []
    assert half_error(net.model(), model, {"x": 200 * noise(1, 3, 8, 8)}) < 2e-3


def test_ranges_that_cannot_be_learnt_are_warned_of():
    source = parse("""
        g (float[N] x) => (float[7,11] y) <int64[2] shape = {7, 11}> {
            grid = Reshape(x, shape)
            y = Exp(grid)
        }""")

    assert "--inputs" in narrowed(source)[1].warnings[0]
    assert narrowed(source, {"x": noise(77)})[1].warnings == []
