"""What a Mac demands of a package: names, ranks, types and a form that Apple's own code reads."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from tools import need
from written_packages import check, noise, one_node, operations, oracle, parse, write

import normfold
from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.lowerings import LOWERINGS, Lowering
from normfold.converter.targets.coreml.mil import mb
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.coreml.package import read_spec

AWKWARD = """(float[2,3] "in:0", float[2,3] in_0, float[2,3] state)
    => (float[2,3] "12/out:0", float[2,3] var_12_out_0, float[2,3] "输出", float[2,3] "输入",
        float[2,3] in_0) {
    "a.b" = Sub("in:0", in_0) "a/b" = Mul("a.b", state) "12/out:0" = Tanh("a/b")
    var_12_out_0 = Neg("a/b") "输出" = Abs("a.b") "输入" = Identity("输出") }"""


def test_forbidden_names_change_without_collision_and_the_originals_still_work(cli, tmp_path):
    model, source, package = parse(AWKWARD), tmp_path / "m.onnx", tmp_path / "m.mlpackage"
    onnx.save(model, source)
    feeds = {value.name: noise(2, 3, seed=seed) for seed, value in enumerate(model.graph.input)}
    np.savez(samples := tmp_path / "x.npz", **feeds)
    assert cli("convert", source, "-o", package, "--precision", "fp32").exit_code == 0

    inputs = [feature.name for feature in read_spec(package).description.input]
    assert inputs == ["in_0_1", "in_0", "var_state"]
    names = inputs + [output.name for op in operations(package) for output in op.outputs]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) for name in names)

    assert cli("verify", source, package, "--inputs", samples).exit_code == 0
    assert cli("run", package, "--inputs", samples, "-o", tmp_path / "y.npz").exit_code == 0
    found = np.load(tmp_path / "y.npz")
    assert list(found) == ["12/out:0", "var_12_out_0", "输出", "输入", "in_0_output"]
    np.testing.assert_allclose(list(found.values()), oracle(model, feeds), atol=1e-6)


def test_types_that_apps_cannot_pass_are_changed_and_still_work(tmp_path):
    model = parse("""(uint8[3] bytes, bool[3] flags, int64 index) => (double y, bool[3] flipped) {
        wide = Cast<to = 11>(bytes) y = Gather(wide, index) flipped = Not(flags) }""")
    package = write(model, tmp_path / "m.mlpackage")
    described = read_spec(package).description
    arrays = [f.type.multiArrayType for f in (*described.input, *described.output)]
    assert {array.ArrayDataType.Name(array.dataType) for array in arrays} == {"FLOAT32", "INT32"}
    assert all(array.shape for array in arrays)
    feeds = {"bytes": np.uint8([3, 250, 7]), "flags": np.bool_([1, 0, 1]), "index": np.array(-2)}
    found = normfold.load(package).run(feeds)
    assert (found["y"], found["flipped"].tolist()) == (250, [False, True, False])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(2, 3)], ["reshape", "batch_norm", "reshape"]),
        ([(2, 3, 4)], ["batch_norm"]),
        ([(2, 3, 4, 5, 6)], ["reshape", "batch_norm", "reshape"]),
        ([(2, 3, 4, 5, 6), (1, 3, 2, 5, 3)], ["mul", "add"]),
    ],
)
def test_a_norm_of_any_rank_is_written_in_a_form_that_macs_run(shapes, expected):
    declared = shapes[0] if len(shapes) == 1 else (None, 3, None, 5, None)
    gamma, beta, mean, deviation = noise(4, 3)
    ops = check(one_node("BatchNormalization", declared, gamma, beta, mean, deviation**2), *shapes)
    assert ops[-len(expected) :] == expected


def _rank_5_norm(node, x):
    return mb.batch_norm(x=x, mean=np.zeros(2), variance=np.ones(2))


def _reflected_channels(node, x):
    y = mb.pad(x=x, pad=[0, 0, 1, 0] + [0] * 6, mode="reflect")
    return mb.split(x=y, split_sizes=[2, 1], axis=1)[0]


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (_rank_5_norm, "needs an input of rank 3 or 4"),
        (_reflected_channels, "an axis before the last two"),
        (lambda node, x: mb.reduce_max(x=x, axes=[0]), "would give the shape"),
        (lambda node, x: mil.cast(x, np.int32), "would give int32"),
        (lambda node, x: mb.squeeze(x=mb.expand_dims(x=x, axes=[0]), axes=[0]), "rank 6"),
    ],
)
def test_a_program_that_a_mac_would_reject_is_not_saved(monkeypatch, tmp_path, lower, message):
    monkeypatch.setitem(LOWERINGS, "Relu", Lowering(lower))
    with pytest.raises(normfold.NormfoldError, match=message):
        write(one_node("Relu", (2, 2, 3, 4, 5)), tmp_path / "m.mlpackage")
    assert not (tmp_path / "m.mlpackage").exists()


def test_all_unsupported_ops_are_listed_at_once(cli, tmp_path):
    onnx.save(
        parse("""(float[3,3] x, int64[1] k) => (float a, float[N] b, float[] c) {
            a = Det(x) b = Unique(x) c, where = TopK(x, k) }"""),
        source := tmp_path / "m.onnx",
    )
    result = cli("convert", source, "-o", tmp_path / "m.mlpackage")
    assert result.exit_code == 2
    assert all(word in result.stderr for word in ("Det", "Unique", "K must be a const"))


def test_apples_own_code_opens_the_package_and_infers_the_same_types(fashion, tmp_path):
    ct = apple.coremltools()
    need("coremltools.libmilstoragepython")
    from coremltools.converters.mil.frontend.milproto.load import load

    normfold.convert(fashion, package := tmp_path / "m.mlpackage", check=False, keep_norms=True)
    with apple.quiet():
        opened = ct.models.MLModel(str(package), skip_model_load=True)
        spec = opened.get_spec()
        program = load(spec, spec.specificationVersion, opened.weights_dir)
    theirs = [op for op in program.functions["main"].operations if op.op_type != "const"]
    assert [(op.op_type, list(op.outputs[0].shape)) for op in theirs] == [
        (op.type, [axis.constant.size for axis in op.outputs[0].type.tensorType.dimensions])
        for op in operations(package)
    ]


WITHOUT_NATIVE_LIBRARIES = """
import sys
for name in ("libmilstoragepython", "libmodelpackage", "libcoremlpython"):
    sys.modules["coremltools." + name] = None
from normfold.cli.main import start
start()
"""


def test_the_same_bytes_are_written_in_silence_without_apples_native_libraries(fashion, tmp_path):
    usual, blocked = tmp_path / "usual.mlpackage", tmp_path / "blocked.mlpackage"
    normfold.convert(fashion, usual, check=False)
    command = [sys.executable, "-c", WITHOUT_NATIVE_LIBRARIES, "convert", fashion, "-o", blocked]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    first, second = (
        {file.name: file.read_bytes() for file in package.rglob("*.*") if file.is_file()}
        for package in (usual, blocked)
    )
    assert first == second and len(first) == 3
