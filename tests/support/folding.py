"""Folding a model, and holding the result against ONNX Runtime's run of the source."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.fold.report import FoldReport
from normfold.runtime.graph import lineage


def parse(text, opset=20, **arrays):
    """A model from the text of its graph. Arrays become initializers; reals become float32."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, data in arrays.items():
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def feeds_for(model, seed=0, size=3):
    """Standard normal inputs; every dynamic size is `size`."""
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        if value.name not in {tensor.name for tensor in model.graph.initializer}:
            kind = value.type.tensor_type
            shape = [dim.dim_value or size for dim in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds[value.name] = np.asarray(rng.standard_normal(shape)).astype(dtype)
    return feeds


def run(model, feeds, inner=False):
    """The outputs or, with `inner`, every tensor of the main graph, by name."""
    if inner:
        model, source = onnx.ModelProto(), model
        model.CopyFrom(source)
        names = {name for node in model.graph.node for name in node.output if name}
        names -= {value.name for value in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(model.SerializeToString(), options)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:  # Float64 convolutions.
        session = ReferenceEvaluator(model)
    names = [value.name for value in model.graph.output]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_close(found, wanted, tolerance, name=""):
    assert found.shape == np.shape(wanted), name
    found, wanted = found.astype(np.float64), np.asarray(wanted, np.float64)
    limit = tolerance * max(np.abs(wanted).max(initial=0), 1)
    assert np.abs(found - wanted).max(initial=0) <= limit, name


@dataclass
class Result:
    model: ir.Model
    report: FoldReport | None

    @property
    def ops(self):
        return [node.op_type for node in self.model.graph.all_nodes()]

    @property
    def counts(self):
        return Counter(self.ops)


def canonical(source, feeds=None, shapes=None, tolerance=1e-6):
    """Canonicalise, and check the outputs, the inner tensors and their stated shapes."""
    model = ir.from_proto(source)
    canonicalise(model, shapes)
    _check(source, model, feeds, tolerance)
    return Result(model, None)


def folded(source, feeds=None, tolerance=2e-5, **options):
    """Canonicalise and fold, and check as `canonical` does, following the lineage."""
    model = ir.from_proto(source)
    canonicalise(model)
    report = fold(model, **options)
    _check(source, model, feeds, tolerance)
    return Result(model, report)


def _check(source, model, feeds, tolerance):
    feeds = feeds_for(source) if feeds is None else feeds
    lineage.record(model)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert [v.name for v in proto.graph.output] == [v.name for v in source.graph.output]
    before, after = run(source, feeds, inner=True), run(proto, feeds, inner=True)
    links = lineage.recorded(model)
    for value in (value for node in model.graph for value in node.outputs):
        found = after.get(value.name)
        if not isinstance(found, np.ndarray):
            continue
        if value.shape is not None:
            sizes = zip(value.shape, found.shape, strict=True)
            assert all(said == size for said, size in sizes if isinstance(said, int)), value.name
        if value.name in before:
            assert found.dtype == before[value.name].dtype, value.name
            assert_close(found, before[value.name], tolerance, value.name)
        elif (link := links.get(value.name)) and link.source in before:
            scaled = link.scale * before[link.source]
            slack = max(1, np.abs(scaled).max() / max(1, np.abs(found).max()))
            assert_close(found, scaled + link.shift, tolerance * slack * 10, value.name)
    for graph in model.graphs():
        assert all(value.uses() for value in graph.initializers.values())
