import half_cases
import numpy as np
import onnx
import onnxruntime
import pytest
from fold_cases import Net
from small_models import anonymise, residual_net, save_text, spoil

import normfold

RNG = np.random.default_rng(0)


def as_is(path):
    return path


def folded(path):
    normfold.convert(path, out := path.with_name("folded.onnx"), check=False)
    return out


def packaged(path):
    normfold.convert(path, out := path.with_suffix(".mlpackage"), check=False)
    return out


def folded_by_onnx_runtime(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(out := path.with_name("peer.onnx"))
    onnxruntime.InferenceSession(str(path), options)
    return out


def folded_and_renamed(path):
    return anonymise(folded(path))


ROUTES = [as_is, anonymise, folded, packaged, folded_by_onnx_runtime, folded_and_renamed]
FAULTS = [
    ("norm0", 3, lambda mean: mean + 0.5, "different statistics"),
    ("norm1", 4, lambda variance: variance * [1, 1, 3, 1], "different statistics"),
    ("conv1", 1, lambda w: w + 0.3 * w.std() * RNG.standard_normal(w.shape), "different weights"),
    ("conv2", 1, lambda w: w * 1.5, "different weights"),
    ("conv0", 1, lambda w: w[::-1], "different weights"),
    ("head", 1, lambda w: -w, "different weights"),
]


@pytest.mark.parametrize("route", ROUTES)
def test_a_right_conversion_raises_no_alarm(tmp_path, route):
    candidate = route(residual_net(tmp_path / "b.onnx"))
    parity = normfold.verify(residual_net(tmp_path / "a.onnx"), candidate, layers=True)
    assert (parity.passed, parity.first_divergence) == (True, None)
    assert len(parity.layers) >= 8


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("node", "slot", "change", "cause"), FAULTS)
def test_the_spoilt_layer_and_no_other_is_named(tmp_path, route, node, slot, change, cause):
    source = residual_net(tmp_path / "a.onnx")
    parity = normfold.verify(source, route(spoil(source, tmp_path / "b.onnx", node, slot, change)))
    assert (parity.first_divergence.node, parity.first_divergence.cause) == (node, cause)
    assert sum(layer.diverges for layer in parity.layers) == 1


@pytest.mark.parametrize("route", [as_is, folded, folded_by_onnx_runtime])
def test_another_epsilon_is_told_from_other_statistics(tmp_path, route):
    source = residual_net(tmp_path / "a.onnx")
    model = onnx.load(source)
    norm = next(node for node in model.graph.node if node.name == "norm1")
    norm.attribute.append(onnx.helper.make_attribute("epsilon", 1e-3))
    onnx.save(model, tmp_path / "b.onnx")
    first = normfold.verify(source, route(tmp_path / "b.onnx"), layers=True).first_divergence
    assert (first.node, first.cause) == ("norm1", "epsilon")
    assert "0.001" in first.detail


def test_a_divergence_fails_even_where_a_squashing_op_hides_it(tmp_path, cli):
    text = "(float[1,4] x) => (float[1,4] y) <float k = {{{}}}> {{h = Add(x, k)  y = Tanh(h)}}"
    a, b = (save_text(tmp_path / f"{k}.onnx", text.format(k)) for k in (5000, 6000))
    result = cli("verify", a, b, "--json")
    assert (result.exit_code, result.json["first_divergence"]["node"]) == (1, "h")


def test_a_lookalike_tensor_is_no_false_alarm(tmp_path):
    text = "(float[1,64] x) => (float[1,64] y) <float p = {0.01}, float q = {0.03}> {%s}"
    a = save_text(tmp_path / "a.onnx", text % "e = Exp(x) h = Add(e, p) s = Add(h, q) y = Sin(s)")
    b = save_text(tmp_path / "b.onnx", text % "f = Exp(x) g = Add(f, q) t = Add(g, p) y = Sin(t)")
    assert normfold.verify(a, b, layers=True).passed


def cast_naively(model):
    for tensor in model.graph.initializer:
        with np.errstate(over="ignore"):
            half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


@pytest.mark.parametrize(
    ("case", "op", "cause"),
    [
        (half_cases.variance_beyond_half, "BatchNormalization", "overflow"),
        (half_cases.overflow_before_norm, "Conv", "overflow"),
        (half_cases.underflow_before_norm, "Conv", "underflow"),
        (half_cases.squares_overflow, "Mul", "overflow"),
    ],
)
def test_float16_faults_are_named_and_our_repairs_are_seen_through(tmp_path, case, op, cause):
    case(net := Net(case.__name__))
    onnx.save(net.model(), source := tmp_path / "a.onnx")
    onnx.save(cast_naively(net.model()), tmp_path / "b.onnx")
    first = normfold.verify(source, tmp_path / "b.onnx").first_divergence
    assert (first.op, first.cause) == (op, cause)

    x = RNG.standard_normal((8, *net.shapes["x"][1:]))
    normfold.convert(source, tmp_path / "c.mlpackage", inputs=x)
    parity = normfold.verify(source, tmp_path / "c.mlpackage", inputs=x, layers=True)
    assert parity.passed
    assert parity.layers[0].tensor in (net.nodes[0].output[0], net.nodes[1].output[0])


@pytest.mark.parametrize(("gain", "rest", "named"), [(1, 1, None), (3e4, 1e-3, "faint")])
def test_underflow_is_a_divergence_only_where_it_matters(tmp_path, gain, rest, named):
    def saved(dtype):
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        path = save_text(
            tmp_path / f"{dtype}.onnx",
            f"""(float[1,64] x) => (float[1,64] y) {{
                h = Cast<to={code}>(x)  [faint] f = Mul(h, small)  r = Relu(f)  g = Mul(r, gain)
                t = Mul(h, rest)  s = Add(g, t)  y = Cast<to=1>(s)
            }}""",
        )
        model = onnx.load(path)
        for name, number in {"small": 2**-23, "gain": gain, "rest": rest}.items():
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.array(number, dtype), name)
            )
        onnx.save(model, path)
        return path

    parity = normfold.verify(saved("float32"), saved("float16"), layers=True)

    assert (parity.first_divergence and parity.first_divergence.node) == named
    assert parity.passed == (named is None)
