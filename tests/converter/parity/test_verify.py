import numpy as np
import onnx
import pytest
from small_models import anonymise, residual_net, save_text

import normfold

X = np.random.default_rng(0).standard_normal((6, 4, 10, 10), np.float32)


def pair(tmp_path, signature, reference, candidate):
    return [
        save_text(tmp_path / f"{name}.onnx", f"{signature} {{{body}}}")
        for name, body in (("a", reference), ("b", candidate))
    ]


@pytest.mark.parametrize("batches", [(1, 4), (4, 1), ("n", 4), (4, "n")])
def test_models_pair_across_names_and_batch_sizes(tmp_path, batches):
    a, b = (residual_net(tmp_path / f"{i}.onnx", batch=n) for i, n in enumerate(batches))
    parity = normfold.verify(a, anonymise(b), inputs={"x": X}, layers=True)
    assert (parity.passed, parity.samples) == (True, 6)
    assert normfold.verify(a, b).passed
    assert not normfold.verify(a, residual_net(tmp_path / "c.onnx", "other", batches[1])).passed


def test_no_usable_input_is_not_a_pass(tmp_path, cli):
    body = "z = Sub(x, x)  y = Div(z, z)"
    a, b = pair(tmp_path, "(float[1,3] x) => (float[1,3] y)", body, body)
    parity = normfold.verify(a, b)
    assert (parity.checked, parity.passed) == (False, False)
    result = cli("verify", a, b)
    assert result.exit_code == 2
    assert "--inputs" in result.stderr


def test_a_missing_or_misshapen_output_fails(tmp_path):
    a = save_text(
        tmp_path / "a.onnx",
        "(float[1,4] x) => (float[1,4] y, float[1,4] z) {y = Abs(x) z = Neg(x)}",
    )
    b = save_text(
        tmp_path / "b.onnx", "(float[1,4] x) => (float[1,8] y) {y = Concat<axis=1>(x, x)}"
    )
    problems = [output.problem for output in normfold.verify(a, b).outputs]
    assert problems == ["its shape is [1, 8], not [1, 4]", "the candidate has no such output"]


@pytest.mark.parametrize("inputs", [None, "dog.png"])
@pytest.mark.parametrize("name", ["my_network", "my_network_image"])
def test_real_core_ml_exports_pass(shared_models, name, inputs):
    folder = shared_models / "cifar10-bn"
    files = folder / "my_network.onnx", folder / f"{name}.mlmodel"
    for order in (files, files[::-1]):
        parity = normfold.verify(*order, inputs=inputs and folder / inputs, layers=True)
        assert parity.passed
        assert parity.error < 1e-5


def test_a_real_export_bug_is_traced_to_the_first_norms_statistics(shared_models, cli):
    import onnx

    folder = shared_models / "cifar10-bn"
    nodes = onnx.load(folder / "my_network.onnx").graph.node
    norm = next(node for node in nodes if node.op_type == "BatchNormalization")
    result = cli(
        "verify", folder / "my_network.onnx", folder / "my_network_image_ct4.mlmodel", "--json"
    )
    first = result.json["first_divergence"]
    assert result.exit_code == 1
    assert (first["node"], first["cause"]) == (norm.name or norm.output[0], "different statistics")


def test_a_map_output_is_refused_as_such(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
    g (float[n,2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    with pytest.raises(normfold.NormfoldError, match="is a map"):
        normfold.verify(path, path)
