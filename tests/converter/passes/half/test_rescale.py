"""Rescaling by powers of two: exact, recorded, and enough wherever a factor can pass."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from fold_cases import Net
from half_models import (
    WildNet,
    half_error,
    narrowed,
    noise,
    op_types,
    parse,
    plain_session,
    relative_error,
)

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.half.channel_graph import trace
from normfold.converter.passes.half.ranges import measured_peaks
from normfold.converter.passes.half.rescale import rescale
from normfold.converter.passes.half.rescale_plan import plan_rescalings
from normfold.converter.passes.half.sensitivity import find_reference_sizes
from normfold.runtime.graph import lineage

SHAPE = (4, WildNet.SIDE, WildNet.SIDE)


def all_tensors(proto, feeds):
    names = [name for node in proto.graph.node for name in node.output]
    del proto.graph.output[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return feeds | dict(zip(names, plain_session(proto).run(names, feeds), strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_every_rescaled_tensor_is_its_source_times_the_recorded_power_of_two(seed):
    source = WildNet(seed, pinned=True).model()
    model = ir.from_proto(source)
    canonicalise(model)
    traced = trace(model.graph)
    peaks = measured_peaks(model, traced, {"x": noise(4, *SHAPE)})

    rescalings = plan_rescalings(traced, peaks, find_reference_sizes(traced, peaks))
    rescale(traced, rescalings, peaks)

    lineage.record(model)
    links, feeds = lineage.recorded(model), {"x": noise(1, *SHAPE, seed=1)}
    before, after = all_tensors(source, feeds), all_tensors(ir.to_proto(model), feeds)
    assert bool(links) == bool(rescalings) == (seed != 15)  # That one needs no rescaling.
    for name, array in after.items():
        link = links.get(name, lineage.Lineage(name, np.ones(()), np.zeros(())))
        assert (np.frexp(link.scale)[0] == 0.5).all()
        assert relative_error(array / link.scale, before[link.source]) < 1e-5


@pytest.mark.parametrize("seed", range(100, 160))
def test_a_network_with_wild_channels_comes_out_right(seed):
    pinned, measured = seed % 3 == 0, seed % 2 == 0
    source = WildNet(seed, pinned).model()

    model, report = narrowed(source, {"x": noise(8, *SHAPE)} if measured else None)

    assert half_error(source, model, *({"x": noise(1, *SHAPE, seed=k)} for k in (1, 2, 3))) < 5e-3
    if not pinned:
        assert op_types(model, ir.DataType.FLOAT) == []
        assert len(model.graph) <= len(source.graph.node) + 2
        assert {repair.cost for repair in report.repairs} <= {"none"}


def two_layers(gain):
    net = Net("two")
    y = net.op("Relu", net.conv(net.input([1, 3, 6, 6]), 8, 3, 3, 3, gain=gain, bias=False))
    net.output(net.conv(y, 4, 8, 3, 3, gain=10 / gain, bias=False), [1, 4, 2, 2])
    return net.model()


def test_there_is_room_for_inputs_larger_than_those_measured():
    source = two_layers(gain=4000)  # Its samples stay below 32768.

    model, _ = narrowed(source, {"x": noise(2, 3, 6, 6)})

    assert half_error(source, model, {"x": 30 * noise(1, 3, 6, 6, seed=1)}) < 2e-3


@pytest.mark.parametrize(("op", "wide"), [("MatMul", True), ("Add", False)])
def test_matrix_products_have_half_the_range_of_other_ops(op, wide):
    source = parse(f"g (float[1,1] x) => (float[1,1] y) {{ y = {op}(x, x) }}")

    _, report = narrowed(source, {"x": np.float32([[150 if op == "MatMul" else 11250]])})

    assert bool(report.float32_ops) == wide


def test_dead_channels_and_negligible_branches_are_not_repaired():
    net = Net("dead")
    x = net.input([1, 4, 6, 6])
    weight = net.rng.normal(0, 0.5, (4, 4, 1, 1)) * np.reshape([1, 1e-12, 1, 1e-6], (4, 1, 1, 1))
    y = net.conv(net.op("Relu", net.op("Conv", x, net.const(weight))), 4, 4, 1, 1)
    faint = net.op("Mul", net.conv(y, 4, 4, 1, 1), net.const(1e-7))
    net.output(net.op("Add", y, faint), [1, 4, 6, 6])

    for samples in (None, {"x": noise(4, 4, 6, 6)}):
        model, report = narrowed(net.model(), samples)

        assert report.repairs == []
        assert half_error(net.model(), model, {"x": noise(1, 4, 6, 6)}) < 2e-3


def test_a_small_branch_joins_a_huge_stream_through_one_float16_mul():
    net = Net("joined")
    x = net.input([1, 4, 6, 6])
    y = net.op("Add", net.conv(x, 4, 4, 1, 1, gain=1e5), net.op("Exp", x))
    net.output(net.conv(y, 4, 4, 1, 1, gain=1e-5, bias=False), [1, 4, 6, 6])

    model, report = narrowed(net.model())

    assert [(repair.kind, repair.cost) for repair in report.repairs] == [("rescaled", "1 more Mul")]
    assert half_error(net.model(), model, {"x": noise(1, 4, 6, 6)}) < 2e-3


def test_inputs_beyond_float16_are_scaled_down_before_any_layer():
    source = two_layers(gain=1e-3)
    x = 1e6 * noise(2, 3, 6, 6)
    source.graph.node.append(
        onnx.helper.make_node("LpNormalization", [source.graph.output[0].name], ["unit"], axis=1)
    )
    source.graph.output[0].name = "unit"

    model, _ = narrowed(source, {"x": x})

    assert op_types(model, ir.DataType.FLOAT16).count("Conv") == 2
    assert half_error(source, model, {"x": x[:1]}) < 2e-3


def test_attention_scores_are_scaled_through_their_projection():
    net = Net("attention")
    x = net.input([1, 6, 8])
    q, k = (net.op("MatMul", x, net.weight(8, 8, gain=200)) for _ in range(2))
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1]))
    weights = net.op("Softmax", net.op("Mul", scores, net.const(1e-5)))
    net.output(net.op("MatMul", weights, x), [1, 6, 8])

    model, report = narrowed(net.model())

    assert report.float32_ops == []
    assert half_error(net.model(), model, {"x": noise(1, 6, 8)}) < 3e-3


def test_shared_weights_are_rescaled_only_for_the_layer_that_needs_it():
    net = Net("shared")
    x, weight = net.input([1, 4, 6, 6]), net.weight(4, 4, 1, 1, gain=400)
    first = net.op("Conv", x, weight)
    net.output(first, [1, 4, 6, 6])
    y = net.op("Relu", net.op("Conv", first, weight))
    net.output(net.conv(y, 4, 4, 1, 1, gain=1e-4, bias=False), [1, 4, 6, 6])

    model, report = narrowed(net.model())

    assert report.float32_ops == []
    assert half_error(net.model(), model, {"x": noise(1, 4, 6, 6)}) < 2e-3


def test_a_mul_that_is_added_may_tell_apart_channels_that_were_not():
    """The channels of a product of two tensors are unknown until a Mul takes a factor off it."""
    source = parse("""
        g (float[1,4,4] x) => (float[1,1,4] y, float[1,4,4] s)
        <float big = {3e4}, float one = {1}, float[1,4,1] w = {1e-5, 2e-5, -1e-5, 3e-5}> {
            a = Mul(x, big)
            gate = Tanh(x)
            p = MatMul(gate, a)
            n = Abs(p)
            s = Add(n, one)
            b = Div(p, s)
            y = Conv(b, w)
        }""")

    model, report = narrowed(source)

    assert "rescaled" in {repair.kind for repair in report.repairs}
    assert half_error(source, model, {"x": noise(1, 4, 4)}) < 5e-3


@pytest.mark.parametrize("form", ["weights first", "transposed input", "quantised", "alpha"])
def test_rescaling_takes_every_layer_that_folding_takes(form):
    net = Net("forms")

    def layer(x, gain):
        if form == "weights first":
            return net.op("MatMul", net.weight(4, 4, gain=gain), x)
        if form == "transposed input":
            return net.op("Gemm", x, net.weight(4, 4, gain=gain), transA=1)
        codes = net.const(net.rng.integers(-100, 100, (4, 4)), dtype=np.int8)
        if form == "alpha":
            return net.op("Gemm", x, net.op("DequantizeLinear", codes, net.const(0.01)), alpha=gain)
        weights = net.op("DequantizeLinear", codes, net.const(gain / 100))
        return net.op("Gemm", x, weights, net.const(np.arange(4) * min(gain, 1)))

    net.output(layer(net.op("Relu", layer(net.input([4, 4]), 1e6)), 1e-6), [4, 4])
    net.opset = 20

    model, report = narrowed(net.model(), {"x": noise(4, 4)})

    assert [(repair.kind, repair.cost) for repair in report.repairs] == [("rescaled", "none")]
    assert half_error(net.model(), model, {"x": noise(4, 4, seed=1)}) < 2e-3
