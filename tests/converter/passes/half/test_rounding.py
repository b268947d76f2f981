"""Models that rounding spoils with nothing out of range."""

import numpy as np
import onnx_ir as ir
from fold_cases import Net
from half_models import half_error, narrowed, noise, op_types

SHAPE = (4, 6, 6)


def blocks(net, y, count):
    for _ in range(count):
        y = net.op("Add", y, net.conv(net.op("Relu", y), 4, 4, 1, 1, gain=0.3))
    return y


def test_the_few_ops_that_cancel_are_found_among_many():
    net = Net("cancelling")
    y = blocks(net, net.input([1, *SHAPE]), 7)
    raised = net.op("Add", y, net.const(1500.0), out="raised")
    y = net.op("Sub", raised, net.op("ReduceMean", raised, axes=[2, 3], out="mean"), out="centred")
    net.output(blocks(net, y, 7), [1, *SHAPE])
    source, fresh = net.model(), {"x": noise(1, *SHAPE, seed=1)}

    unaware, _ = narrowed(source)
    model, report = narrowed(source, {"x": noise(6, *SHAPE)})

    assert half_error(source, unaware, fresh) > 2e-2
    assert half_error(source, model, fresh) < 3e-3
    assert op_types(model, ir.DataType.FLOAT) == ["Add", "ReduceMean", "Sub"]
    assert [(r.kind, r.cost) for r in report.repairs] == [("float32", "3 ops in float32")]


def test_one_hard_sample_among_easy_ones_is_enough():
    net = Net("rare")
    x = net.input([1, *SHAPE])
    y = net.op("Sub", x, net.op("ReduceMean", x, axes=[2, 3]))
    net.output(blocks(net, y, 4), [1, *SHAPE])
    samples = noise(40, *SHAPE)
    samples[31] += 900

    model, report = narrowed(net.model(), {"x": samples})

    assert len(report.float32_ops) == 2
    assert half_error(net.model(), model, {"x": samples[31:32]}) < 3e-3


def test_a_model_that_needs_float32_throughout_says_so():
    """The logistic map doubles any error at each step."""
    net = Net("chaos")
    y = net.input([1, 64])
    for _ in range(18):
        y = net.op("Mul", net.op("Sub", y, net.op("Mul", y, y)), net.const(4.0))
    net.output(y, [1, 64])

    _, report = narrowed(net.model(), {"x": np.linspace(0.1, 0.9, 64, dtype=np.float32)[None]})

    assert report.float32_ops == []
    assert "--precision fp32" in report.warnings[0]
