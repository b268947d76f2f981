"""The graphs of fixtures/fold_cases.py, through the command line."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from fold_cases import CASES, Net
from folding import assert_close, run

FAULTS = {
    "nan_gamma": ["gamma", "NaN", "channel 2"],
    "negative_variance": ["variance", "negative", "channel 1"],
    "wrong_param_length": ["4 channels", "[5]"],
}


def save(build, folder):
    net = Net(build.__name__)
    build(net)
    path = folder / "source.onnx"
    onnx.save(net.model(), path, save_as_external_data=net.external, size_threshold=0)
    return net, path


def cases(faulty):
    return [
        pytest.param(*case, id=case[0].__name__) for case in CASES if (case[1] is None) == faulty
    ]


def test_there_are_25():
    assert len(cases(False)) + len(cases(True)) == 25


@pytest.mark.parametrize(("build", "max_bn", "extra"), cases(faulty=False))
def test_a_sound_case_folds_and_computes_the_same(cli, tmp_path, build, max_bn, extra):
    net, path = save(build, tmp_path)
    outcome = cli("convert", path, "-o", tmp_path / "out.onnx")
    assert outcome.exit_code == 0, outcome.stderr

    source, result = onnx.load(path), onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    ops = [node.op_type for node in ir.from_proto(result).graph.all_nodes()]
    before = [node.op_type for node in ir.from_proto(source).graph.all_nodes()]
    assert ops.count("BatchNormalization") <= max_bn
    assert ops.count("Mul") + ops.count("Div") <= extra.get("max_scale", 0)
    assert ops.count("Conv") <= before.count("Conv")

    rng = np.random.default_rng(0)
    feeds = {
        name: rng.standard_normal(shape).astype(net.dtype) for name, shape in net.shapes.items()
    }
    for flag in (False, True):
        if "flag" in feeds:
            feeds["flag"] = np.array(flag)
        found = run(result, feeds)
        for name, wanted in run(source, feeds).items():
            assert_close(found[name], wanted, 2e-3 if net.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("flags", [[], ["--keep-norms"]])
@pytest.mark.parametrize(("build", "max_bn", "extra"), cases(faulty=True))
def test_a_faulty_case_is_refused_by_node_and_channel(cli, tmp_path, build, max_bn, extra, flags):
    net, path = save(build, tmp_path)
    outcome = cli("convert", path, "-o", tmp_path / "out.onnx", *flags)
    assert outcome.exit_code == 2
    for words in [net.nodes[-1].name, *FAULTS[build.__name__]]:
        assert words in outcome.stderr
    assert not (tmp_path / "out.onnx").exists()
