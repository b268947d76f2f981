import numpy as np
import onnx_ir as ir
import pytest
from folding import assert_close, feeds_for, folded, parse, run

from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.neuron_matching import match_neuron
from normfold.runtime.graph.neurons import NEURONS, Neuron

NUMBERS = {"zero": 0.0, "one": 1.0, "three": 3.0, "six": 6.0, "half": 0.5, "sixth": 1 / 6}
NUMBERS |= {"root": 2**0.5, "inverse": 0.5**0.5, "tall": np.ones((1, 1, 1, 1))}
NUMBERS |= {"slopes": [[0.1], [0.2], [0.3]], "across": [0.1, 0.2, 0.3]}


def graph(body):
    return parse(f"(float[2,3,3] x) => (float[2,3,3] y) {{ {body} }}", **NUMBERS)


def matched(source, **options):
    return match_neuron(ir.from_proto(source).graph.inputs[0], **options)


SPELLINGS = [
    ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "HardSwish"),
    ("a = Add(three, x) c = Clip(a, zero, six) d = Mul(c, sixth) y = Mul(d, x)", "HardSwish"),
    ("a = Add(x, three) r = Relu(a) c = Min(r, six) d = Div(x, six) y = Mul(c, d)", "HardSwish"),
    ("g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)", "HardSwish"),
    ("a = Add(x, three) c = Clip(a, zero, six) y = Div(c, six)", "HardSigmoid"),
    ("g = Sigmoid(x) y = Mul(x, g)", "Sigmoid Mul"),
    ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", "Gelu"),
    ("h = Mul(half, x) d = Mul(x, inverse) e = Erf(d) a = Add(one, e) y = Mul(h, a)", "Gelu"),
    ("r = Max(zero, x) y = Min(r, six)", "Clip"),
    ("h = Mul(x, half) y = Max(h, x)", "LeakyRelu"),
    ("y = PRelu(x, slopes)", "PRelu"),
]


@pytest.mark.parametrize(("body", "form"), SPELLINGS)
def test_a_spelling_is_recognised_and_written_in_its_own_form(body, form):
    source = graph(body)
    feeds = {"x": 4 * feeds_for(source)["x"]}
    match = matched(source)
    assert (match.output.name, len(match.nodes)) == ("y", len(source.graph.node))
    assert_close(match.neuron(feeds["x"]), run(source, feeds)["y"], 1e-6)
    assert folded(source, feeds).ops == form.split()


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, three) c = Clip(a, zero, three) m = Mul(x, c) y = Div(m, six)",
        "g = HardSigmoid(x) y = Mul(x, g)",
        "h = Mul(x, half) g = Sigmoid(h) y = Mul(x, g)",
        "d = Div(x, three) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        'y = Gelu<approximate="tanh">(x)',
        "y = PRelu(x, across)",
        "y = Clip(x, one, six)",
        "y = Mul(x, tall)",
        "y = Sub(one, x)",
        "y = custom.Relu(x)",
        "r = Relu(x) y = Add(r, x)",
    ],
)
def test_a_near_miss_is_no_neuron(body):
    assert matched(graph(body)) is None


def test_an_inner_result_that_is_read_elsewhere_ends_the_match():
    source = graph("g = Sigmoid(x) h = Mul(x, g) y = Add(h, g)")
    assert matched(source) is None
    assert matched(source, only_reader=False).neuron == Neuron("sigmoid")


@pytest.mark.parametrize("name", [name for name in NEURONS if name != "none"])
def test_each_neuron_is_found_in_its_own_onnx_form(name):
    values = {"a": [0.25, 0.5, 2] if name == "prelu" else 0.25, "b": 1.5, "c": 2.0}
    neuron = Neuron(name, **{key: values[key] for key in NEURONS[name].defaults})
    x = ir.val("x", ir.DataType.FLOAT, [2, 3])
    y = neuron.to_onnx(Builder(ir.Graph([x], [], nodes=[]), "f"), x)
    match, numbers = match_neuron(x), np.linspace(-4, 7, 12).reshape(4, 3)
    assert (match.neuron.name, match.output) == (name, y)
    assert_close(match.neuron(numbers), neuron(numbers), 1e-6)
