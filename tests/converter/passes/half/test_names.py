"""Reports name the source's own nodes and tensors, whatever the passes have renamed."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from half_models import WildNet, noise, parse

import normfold
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.half.context import Narrowing, norm_clues
from normfold.converter.passes.half.narrow import narrow


def names_in(report):
    quoted = [name for repair in report.repairs for name in re.findall("'(.*?)'", repair.detail)]
    return {*report.float32_ops, *(repair.node for repair in report.repairs), *quoted}


@pytest.mark.parametrize("named_nodes", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_repairs_of_a_folded_network_name_only_what_its_source_has(seed, named_nodes):
    source = WildNet(seed, pinned=True).model()
    for node in () if named_nodes else source.graph.node:
        node.ClearField("name")
    known = {name for node in source.graph.node for name in (node.name, *node.input, *node.output)}
    model = ir.from_proto(source)
    canonicalise(model)
    clues = norm_clues(model)
    fold(model)

    report = narrow(model, Narrowing(clues=clues))

    assert set() < names_in(report) <= known


@pytest.mark.parametrize("suffix", [".onnx", ".mlpackage"])
def test_the_mul_that_scales_a_huge_input_is_reported_under_that_input(tmp_path, suffix):
    source = parse("""
        g (float[1,2] x) => (float[1,2] y) <float[2,2] w = {1e-6, 2e-6, -1e-6, 3e-6}> {
            h = Relu(x)
            y = MatMul(h, w)
        }""")
    onnx.save(source, path := tmp_path / "source.onnx")
    samples = {"x": np.float32(1e6) * noise(4, 2)}

    report = normfold.convert(path, tmp_path / f"out{suffix}", precision="fp16", inputs=samples)

    (output,) = report.outputs
    assert output.float32_ops == ["x"]
    assert names_in(output) <= {"x", "h", "y"}


def test_a_node_with_no_name_keeps_its_label_when_its_result_is_cast():
    model = ir.from_proto(parse("g (float[1,2] x) => (float[1,2] y) { y = Relu(x) }"))
    canonicalise(model)

    narrow(model, Narrowing())

    assert [node.name for node in model.graph if node.op_type == "Relu"] == ["y"]
