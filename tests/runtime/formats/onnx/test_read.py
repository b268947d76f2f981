import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.onnx import structure as onnx_structure
from normfold.runtime.formats.onnx.read import data_files, read_onnx
from normfold.runtime.graph.interface import input_specs


def parse(body, signature="(float[2] x) => (float[2] y)", opset=20, rest=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "f": 1]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {rest}")


def weighted(count=1, size=2):
    rng = np.random.default_rng(0)
    arrays = {f"w{i}": rng.standard_normal(size, np.float32) for i in range(count)}
    model = parse(f"y = Sum(x, {', '.join(arrays)})", f"(float[{size}] x) => (float[{size}] y)")
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return model, arrays


def read(folder, model):
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return read_onnx(folder / "m.onnx")


def save_external(folder, count=1, size=2):
    model, arrays = weighted(count, size)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return onnx.load(folder / "m.onnx", load_external_data=False), arrays


@pytest.mark.parametrize("opset", [1, 3, 6])
def test_the_first_opsets_keep_their_meaning(cli, tmp_path, opset):
    consumed = ", consumed_inputs = [0, 0, 0, 1, 1]" if opset < 6 else ""
    model = parse(
        f"""b = BatchNormalization<is_test = 1{consumed}>(x, g, g, g, g)
            m = Mul<broadcast = 1>(b, g)
            y = Add(m, x)""",
        "(float[1,2,2,2] x, float[2] g = {2, 5}) => (float[1,2,2,2] y)",
        opset,
    )
    model.ir_version = 3
    onnx.save(model, tmp_path / "old.onnx")

    assert cli("convert", tmp_path / "old.onnx", "-o", tmp_path / "new.onnx").exit_code == 0

    x = np.random.default_rng(0).standard_normal((1, 2, 2, 2), np.float32)
    g = np.reshape([2, 5], (2, 1, 1))
    (y,) = onnxruntime.InferenceSession(tmp_path / "new.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, ((x - g) / np.sqrt(g + 1e-5) * g + g) * [2, 5] + x, atol=1e-5)


def test_exporters_habits_are_undone(tmp_path):
    model = parse(
        "y = Relu(h)  h = Add(x, w)", "(float[-1,2] x, float[2] w = {1,2}) => (float[-1,2] y)", 7
    )
    model.opset_import[0].domain = "ai.onnx"

    result = read(tmp_path, model)

    assert [(spec.name, spec.shape) for spec in input_specs(result)] == [("x", (None, 2))]
    assert len(result.graph.inputs) == 1 and result.opset_imports[""] == 7
    assert [node.op_type for node in result.graph] == ["Add", "Relu"]
    assert result.graph.outputs[0].shape.is_dynamic(0)


@pytest.mark.parametrize("size", [2, 2**18])
def test_external_data_is_read_without_holding_files_open(tmp_path, size):
    _, arrays = save_external(tmp_path, 3, size)
    open_before = len(os.listdir("/dev/fd"))  # noqa: PTH208

    model = read_onnx(tmp_path / "m.onnx")

    for name, array in arrays.items():
        np.testing.assert_array_equal(model.graph.initializers[name].const_value.numpy(), array)
    assert len(os.listdir("/dev/fd")) <= open_before  # noqa: PTH208
    assert data_files(model) == [(tmp_path / "w").resolve()]
    np.testing.assert_array_equal(
        numpy_helper.to_array(ir.to_proto(model).graph.initializer[2]), arrays["w2"]
    )


def test_a_download_cache_of_links_is_read(tmp_path):
    _, arrays = save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)

    model = read_onnx(tmp_path / "snapshot" / "m.onnx")

    np.testing.assert_array_equal(model.graph.initializers["w0"].const_value.numpy(), arrays["w0"])


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(tmp_path, route):
    model, _ = save_external(tmp_path / "model")
    outside = (tmp_path / "model" / "w").rename(tmp_path / "outside")
    (tmp_path / "model" / "link").symlink_to(outside)
    location = {"parent": "../outside", "absolute": str(outside), "link": "link"}[route]
    model.graph.initializer[0].external_data[0].value = location

    with pytest.raises(NormfoldError, match="outside its folder"):
        read(tmp_path / "model", model)


def test_no_prefix_of_a_model_is_taken_for_one(tmp_path):
    model, _ = weighted()
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(NormfoldError, match=r"cut\.onnx.*truncated"):
            read_onnx(tmp_path / "cut.onnx")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (parse("y = Relu(z)"), "reads 'z', which nothing defines"),
        (parse("h = Relu(x)"), "nothing computes output 'y'"),
        (parse("y = Relu(x)  y = Abs(x)"), "'y' is defined twice"),
        (parse("y = Add(x, h)  h = Abs(y)"), "cycle"),
        (parse("y = Relu(x)", "(float[2] x) => ()"), "no outputs"),
        (parse("y = PRelu(x, x)", opset=6), "opset 6.*PRelu"),
        (parse("y = Mul<broadcast = 1, axis = 0>(x, x)", opset=6), "opset 6.*Mul"),
        (parse("y = Add(x, x)", "(float[n] x) => (float[n] y)", 6), "opset 6.*export it again"),
        (parse("y = Relu(x)", opset=999), "upgrade"),
        (parse("y = Relu(x)", "(float[99999,99999] x) => (float[] y)"), "'x'.* beyond the limit"),
    ],
)
def test_unsound_graphs_are_refused(tmp_path, model, cause):
    with pytest.raises(NormfoldError, match=cause):
        read(tmp_path, model)


@pytest.mark.parametrize(
    ("dims", "keep_data", "cause"),
    [
        ([3], True, "does not fit its shape"),
        ([2], False, "has no data"),
        ([-2], True, "negative size"),
        ([2**20, 2**20], False, "beyond the limit of 4,294,967,296"),
    ],
)
def test_a_weight_must_be_what_it_claims(tmp_path, dims, keep_data, cause):
    model, _ = weighted()
    model.graph.initializer[0].dims[:] = dims
    if not keep_data:
        model.graph.initializer[0].ClearField("raw_data")

    with pytest.raises(NormfoldError, match=f"Tensor 'w0' of .*{cause}"):
        read(tmp_path, model)


def functions(levels, calls):
    """Each level calls the next `calls` times."""
    header = '<domain: "f", opset_import: ["": 20, "f": 1]>'
    chain = lambda op: " ".join(f"v{i + 1} = {op}(v{i})" for i in range(calls))  # noqa: E731
    ops = [*(f"f.F{level}" for level in range(1, levels)), "Relu"]
    bodies = (f"{header} F{n} (v0) => (v{calls}) {{ {chain(op)} }}" for n, op in enumerate(ops))
    return parse("y = f.F0(x)", rest=" ".join(bodies))


def test_functions_count_as_they_will_be_inlined(tmp_path):
    assert len(read(tmp_path, functions(3, 10)).functions) == 3
    with pytest.raises(NormfoldError, match="nodes, beyond the limit of 1,000,000"):
        read(tmp_path, functions(12, 10))


def test_nesting_is_limited(tmp_path):
    recursive = functions(1, 1)
    recursive.functions[0].node[0].CopyFrom(helper.make_node("F0", ["v0"], ["v1"], domain="f"))
    body = "y0 = Relu(x)"
    for level in range(1, onnx_structure.MAX_NESTING + 2):
        inner = f"b () => (float[2] y{level - 1}) {{ {body} }}"
        other = "e () => (float[2] z) { z = Abs(x) }"
        body = f"y{level} = If(c) <then_branch = {inner}, else_branch = {other}>"
    nested = parse(f"{body}  y = Abs(y{level})", "(float[2] x, bool c) => (float[2] y)")

    for model in (recursive, nested):
        with pytest.raises(NormfoldError, match="beyond the limit of 24 levels"):
            read(tmp_path, model)
