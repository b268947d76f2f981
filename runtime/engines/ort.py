"""Running IR models on ONNX Runtime: tuned for speed, or exactly as written."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.emulation import widen
from normfold.runtime.graph.dtypes import HALVES
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.values import initializer_to_input, weights

INLINE_BYTES = 1_900_000_000
"""Weights beyond this go to external data: protobuf holds 2 GiB, graph included."""

_LENT_BYTES = 1 << 16  # Above any constant that decides a shape.

_FATAL_ONLY = 4  # ONNX Runtime logs each error that it also raises.


class NoKernelError(NormfoldError):
    """The model is sound, but ONNX Runtime has no kernel for one of its ops, types or versions."""


def reason(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its codes and C++ source locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?::\w+\(.*?\)( const)?( \[with .*?\])? |\w+ )", "", text)
    return text.rstrip(". ")[:400]


def run_failure(error: Exception) -> NormfoldError:
    return NormfoldError(f"The model fails on these inputs: {reason(error)}.")


def session_options(*, optimise: bool, threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Such sessions take turns with others, which a spinning pool would starve.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False  # Each would keep its own peak.
    return options


@contextmanager
def loadable(model: ir.Model | Path | bytes) -> Iterator[str | bytes]:
    """What to hand to InferenceSession, for a model of any size."""
    if not isinstance(model, ir.Model):
        yield str(model) if isinstance(model, Path) else model
        return
    tensors = list(weights(model))
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    if not external and sum(tensor.nbytes for tensor in tensors) <= INLINE_BYTES:
        yield ir.to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        ir.save(model, path, external_data="model.data", size_threshold_bytes=1024)
        yield str(path)


def open_session(
    model: ir.Model | Path | bytes,
    *,
    optimise: bool,
    threads: int = 0,
    providers: Sequence[Any] | None = None,
    options: ort.SessionOptions | None = None,
) -> ort.InferenceSession:
    """`options` replaces the usual ones, and may itself have chosen the provider."""
    if options is None:
        options = session_options(optimise=optimise, threads=threads)
        providers = providers or ["CPUExecutionProvider"]
    with loadable(model) as source:
        try:
            session = ort.InferenceSession(source, options, providers, enable_fallback=0)
        except Exception as error:  # Its exceptions have no base class of their own.
            lacking = re.search("NOT_IMPLEMENTED|Unsupported model IR|official support", str(error))
            subject = model if isinstance(model, Path) else "the model"
            message = f"ONNX Runtime cannot load {subject}: {reason(error)}."
            raise (NoKernelError if lacking else NormfoldError)(message) from error
    session._model_bytes = None  # A copy of all weights, kept only for changing the providers.
    return session


def session_runner(session: ort.InferenceSession) -> Runner:
    names = [output.name for output in session.get_outputs()]

    def run(feeds: Tensors) -> dict[str, Array]:
        try:
            return dict(zip(names, session.run(names, feeds), strict=True))
        except Exception as error:
            raise run_failure(error) from error

    return run


def exact_runner(
    model: ir.Model, *, rounding: bool = False, extra_outputs: Sequence[str] = ()
) -> Runner:
    """Run each op as written, with no optimisation. Float16 runs, and comes back, as float32.

    `extra_outputs` names tensors of the main graph to return too. The model is not changed.
    """
    halves = {v.name: v.dtype.numpy() for v in model.graph.inputs if v.dtype and v.dtype in HALVES}
    names = [spec.name for spec in input_specs(model)]
    model = model.clone()
    widen(model, rounding)
    graph = model.graph
    wanted = set(extra_outputs) - {value.name for value in graph.outputs}
    graph.outputs.extend([v for node in graph for v in node.outputs if v.name in wanted])
    for scope in model.graphs():
        for node in scope:
            for value in node.outputs:
                value.shape = None  # Stale ones are common, and ONNX Runtime would trust them.
            _avoid_zero_deviation(node)
    lent = _weights_as_inputs(graph)
    try:
        execute = session_runner(open_session(model, optimise=False))
    except NoKernelError as error:
        execute = _evaluator(model, error)

    def run(feeds: Tensors) -> dict[str, Array]:
        given = {name: feeds[name] for name in names}
        for name in given.keys() & halves.keys():
            given[name] = given[name].astype(halves[name]).astype(np.float32)
        return execute(given | lent)

    return run


def _avoid_zero_deviation(node: ir.Node) -> None:
    """ONNX Runtime aborts the process on a normal draw whose deviation is not positive."""
    if node.op_type in ("RandomNormal", "RandomNormalLike"):
        scale = abs(node.attributes.get_float("scale", 1.0))
        node.attributes["scale"] = ir.AttrFloat32("scale", scale or float(np.finfo("f4").tiny))


def _weights_as_inputs(graph: ir.Graph) -> dict[str, Array]:
    """Make inputs of the large weights, and return what to feed them.

    ONNX Runtime reads an input in place, where a weight is copied three times on its way in.
    """
    lent = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.nbytes < _LENT_BYTES:
            continue
        lent[name] = np.require(tensor.numpy(), requirements=("C", "A"))
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        initializer_to_input(graph, name)
    return lent


def _evaluator(model: ir.Model, cause: NoKernelError) -> Runner:
    """onnx's slow NumPy evaluator, for what ONNX Runtime lacks, such as float64 convolutions."""
    from onnx.reference import ReferenceEvaluator

    for node in model.graph.all_nodes():
        # Before opset 14 the evaluator takes any momentum, even the default, to mean training.
        if node.op_type == "BatchNormalization" and len(node.outputs) == 1:
            node.attributes["momentum"] = ir.AttrFloat32("momentum", 1.0)
    try:
        evaluator = ReferenceEvaluator(ir.to_proto(ir.external_data.load_to_model(model)))
    except Exception as error:
        raise cause from error

    def run(feeds: Tensors) -> dict[str, Array]:
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(None, dict(feeds))
        except Exception as error:
            raise run_failure(error) from error
        return dict(zip(evaluator.output_names, map(np.asarray, results), strict=True))

    return run
