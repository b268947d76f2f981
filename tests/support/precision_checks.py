"""Asking the precision question alone, in each of the three ways that it can be asked."""

from dataclasses import replace

import onnx
from verdict_cases import model

import normfold
from normfold.converter.parity.comparison import Comparison, as_candidate, as_reference
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.output_pairing import pair_by_value
from normfold.converter.parity.precision import check_precision
from normfold.converter.parity.recorded import replay
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.source import open_source
from normfold.runtime.samples.read import read_samples


def precision(reference, candidate, inputs=None, tolerances=None, device=None):
    """`device` is a file that runs in the candidate's place, unseen, as other hardware would."""
    ours = as_reference(open_source(reference, ImportOptions(), {}))
    theirs = as_candidate(candidate)
    if device is not None:
        session = replace(as_candidate(device).session, engine="a device", emulated=False)
        theirs = replace(theirs, session=session)
    interfaces = match_interfaces(ours.model, theirs.model)
    samples = None if inputs is None else read_samples(inputs, ours.session.inputs)
    half, limits = theirs.session.half, tolerances or {}
    comparison = Comparison(ours, theirs, interfaces, samples, half, limits)
    return check_precision(pair_by_value(comparison))


def against_recording(reference, candidate, inputs, graph=True):
    theirs = as_candidate(candidate)
    session, expected = theirs.session, normfold.load(reference).run(inputs)
    samples, shown = read_samples(inputs, session.inputs), theirs.model if graph else None
    return replay(session, samples, expected, session.half, {}, False, None, shown)


def in_float16(source):
    """A float16 copy whose every op rounds, made by none of our passes."""
    proto = onnx.shape_inference.infer_shapes(onnx.load(source))
    graph, single, half = proto.graph, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    kept = {name for n in graph.node if n.op_type == "NonMaxSuppression" for name in n.input[2:]}
    for tensor in graph.initializer:
        if tensor.data_type == single and tensor.name not in kept:
            array = onnx.numpy_helper.to_array(tensor).astype("float16")
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == single:
            value.type.tensor_type.elem_type = half
    for attribute in (a for node in graph.node for a in node.attribute):
        if attribute.name == "to" and attribute.i == single:
            attribute.i = half
    onnx.save(proto, path := source.with_suffix(".half.onnx"))
    return path


def saved(path, text, **constants):
    onnx.save(model(text, **constants), path)
    return path
