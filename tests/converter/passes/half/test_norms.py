"""Norms that stay in the model, in a form that float16 holds."""

import numpy as np
import pytest
from fold_cases import Net
from half_models import half_error, narrowed, noise, relative_error

from normfold.runtime.graph.values import constant


def lone_norm(mean, variance, epsilon):
    net = Net("norm")
    stats = net.stats(4) | {"mean": np.full(4, mean), "var": np.full(4, variance)}
    net.output(net.bn(net.input([64, 4, 2]), stats, epsilon=epsilon), [64, 4, 2])
    x = (mean + np.sqrt(variance + epsilon) * noise(64, 4, 2)).astype(np.float16)
    return net.model(), stats, x.astype(np.float32)


def saved_norm(model):
    (node,) = (node for node in model.graph if node.op_type == "BatchNormalization")
    arrays = [constant(value)[:, None] for value in node.inputs[1:]]
    return *arrays, node.attributes.get_float("epsilon")


def test_statistics_that_fit_are_kept():
    source, stats, x = lone_norm(0.5, 30.0, 1e-5)

    model, report = narrowed(source, {"x": x})

    *arrays, epsilon = saved_norm(model)
    assert report.repairs == []
    assert epsilon == np.float32(1e-5)
    for array, original in zip(arrays, stats.values(), strict=True):
        np.testing.assert_array_equal(array.ravel(), np.float32(original).astype(np.float16))


@pytest.mark.parametrize(
    ("mean", "variance", "epsilon", "cause"),
    [
        (100.0, 9.8e5, 1e-5, "beyond float16"),
        (0.0, 4e-7, 1e-9, "too small"),
        (0.0, 0.0, 5e-7, "too small"),
        (16.0078, 1.0, 1e-5, "means are too large"),
    ],
)
def test_a_norm_is_rewritten_so_that_plain_float16_arithmetic_gets_it_right(
    mean, variance, epsilon, cause
):
    source, stats, x = lone_norm(mean, variance, epsilon)
    gamma, beta = stats["gamma"][:, None], stats["beta"][:, None]
    expected = gamma * (x - mean) / np.sqrt(variance + epsilon) + beta

    def in_half(gamma, beta, mean, variance, epsilon):
        with np.errstate(all="ignore"):
            gamma, beta, mean, variance, epsilon = map(
                np.float16, (gamma, beta, mean, variance, epsilon)
            )
            return (np.float16(x) - mean) / np.sqrt(variance + epsilon) * gamma + beta

    model, report = narrowed(source, {"x": x})

    assert [(r.kind, cause in r.detail) for r in report.repairs] == [("norm", True)]
    assert relative_error(in_half(gamma, beta, mean, variance, epsilon), expected) > 3e-3
    assert relative_error(in_half(*saved_norm(model)), expected) < 1e-3
    assert half_error(source, model, {"x": x}) < 1e-3


def test_a_norm_inside_a_branch_is_rewritten_too():
    net = Net("outer")
    x, flag = net.input([1, 4, 2]), net.input([], "flag", bool)
    branches = {}
    for name in ("then_branch", "else_branch"):
        inner = Net(name, prefix=name)
        inner.output(inner.bn(x, inner.stats(4) | {"var": np.full(4, 2e5)}), [1, 4, 2])
        branches[name] = inner.graph()
    net.output(net.op("If", flag, **branches), [1, 4, 2])

    model, report = narrowed(net.model())

    assert [repair.kind for repair in report.repairs] == ["norm", "norm"]
    feeds = {"x": 400 * noise(1, 4, 2), "flag": np.array(True)}
    assert half_error(net.model(), model, feeds) < 2e-3
