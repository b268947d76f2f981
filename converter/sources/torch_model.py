"""A whole PyTorch model, through PyTorch's own ONNX exporter, with its norms kept."""

import ast
import contextlib
import inspect
import io
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.sources.stored import require
from normfold.converter.sources.torch_checkpoint import to_numpy
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing, unreadable
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.shapes import Shapes
from normfold.runtime.graph.values import OPSET

Imported = tuple[ir.Model, Callable[[Tensors], dict[str, Array]]]
"""The graph, and a function that runs the model in PyTorch under the graph's names."""

_WANTED = ("a torch.export program", "zip")
_TRAINING_FLAGS = ("training", "train", "use_input_stats")


def import_pt2(path: Path, trust: bool) -> Imported:
    check_file(path)
    with parsing(path, *_WANTED), zipfile.ZipFile(path) as archive:
        if not any(name.endswith(".json") for name in archive.namelist()):
            raise NormfoldError(
                f"'{path}' is not a torch.export program; a checkpoint should be named .pt."
            )
        if archive.testzip() is not None:
            raise unreadable(path, *_WANTED)
    if not trust:
        raise NormfoldError(
            f"Loading '{path}' can run any code that its author put in it, since a .pt2 holds "
            "pickles. Add --trust if you know where it came from."
        )
    torch = _torch(f"Reading '{path}'")
    job = f"load '{path}', which may need another version than {torch.__version__}"
    with reporting(f"PyTorch could not {job}"), path.open("rb") as file:
        program = torch.export.load(file)
    return _import_program(program, None, f"'{path}'")


def import_module(
    module: Any, example_inputs: Any, shapes: Shapes, free_axes: Mapping[str, Collection[int]]
) -> Imported:
    """An `nn.Module` with example inputs (or one input's shape), or an `ExportedProgram`.

    `free_axes` go by argument, with "" for the only one, and stay dynamic in the graph.
    """
    torch = _torch("Converting a PyTorch model")
    if isinstance(module, torch.export.ExportedProgram):
        return _import_program(module, None, "ExportedProgram")
    what = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise NormfoldError("A TorchScript module cannot be exported; pass the original module.")
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    for name, part in module.named_modules():
        # What torch.export gives back keeps the flag set, and refuses eval().
        if part.training and not isinstance(part, torch.fx.GraphModule):
            raise NormfoldError(
                f"{f'Layer {name!r} of {what}' if name else what} is in training mode, where norms "
                "use each batch's statistics and dropout is random. Call model.eval() first."
            )
    if example_inputs is None and len(shapes) == 1:
        check_shape("The input", shape := tuple(*shapes.values()), MAX_INPUT_ELEMENTS)
        example_inputs = torch.zeros(shape)
    if example_inputs is None:
        raise NormfoldError(f"{what} has to be traced: pass example_inputs=(x,).")
    example = torch.utils._pytree.tree_map_only(np.ndarray, _to_torch, example_inputs)
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = tuple(example) if isinstance(example, tuple | list) else (example,), {}
    with reporting(f"PyTorch could not trace {what}"):
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        dynamic = _free(call.arguments, free_axes)
        if dynamic is not None:
            args, kwargs = call.args, call.kwargs
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    return _import_program(program, module, what)


def _free(arguments: dict[str, Any], free_axes: Mapping[str, Collection[int]]) -> Any:
    """The `dynamic_shapes` of a trace. Tracing takes a size of 1 as fixed, so those are doubled."""
    import torch

    tensors = [name for name, x in arguments.items() if torch.is_tensor(x)]
    dynamic = torch.export.ShapesCollection()
    for name in tensors:
        x = arguments[name]
        wanted = free_axes.get(name, free_axes.get("", ()) if len(tensors) == 1 else ())
        if axes := [axis for axis in wanted if axis < x.ndim]:
            arguments[name] = x = x.repeat(
                [1 + (a in axes and n == 1) for a, n in enumerate(x.shape)]
            )
            dynamic[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return dynamic if len(dynamic) else None


def _torch(purpose: str) -> Any:
    torch = require("torch", "torch", purpose)
    require("onnxscript", "torch", purpose)
    return torch


def _import_program(program: Any, module: Any, what: str) -> Imported:
    import torch
    from torch.utils import _pytree as pytree

    _refuse_training(program, what)
    signature, calls = program.graph_signature, program.call_spec
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    with reporting(f"PyTorch could not export {what} to ONNX"):
        # The exporter's own optimiser would fold the norms, in float32 and with no report.
        exported = torch.onnx.export(
            program, dynamo=True, optimize=False, opset_version=OPSET, verbose=False
        )
        module = program.module() if module is None else module
    model: ir.Model = exported.model
    _tidy(model)
    # Stand-ins, since some classes of results take nothing but tensors.
    stand_ins = [None if name is None else torch.empty(0) for name in signature.user_outputs]
    results = pytree.tree_unflatten(stand_ins, calls.out_spec)
    leaves = pytree.tree_leaves_with_path(results)
    _name_outputs(model.graph, [path for path, leaf in leaves if leaf is not None])
    inputs = [value.name for value in model.graph.inputs]
    outputs = [str(value.name) for value in model.graph.outputs]

    def reference(feeds: Tensors) -> dict[str, Array]:
        def argument(leaf: Any) -> Any:  # The name of an input, or a value fixed by tracing.
            if leaf not in inputs:
                return leaf
            tensor, like = _to_torch(feeds[leaf]), examples[leaf]
            return tensor.to(like.device, like.dtype) if torch.is_tensor(like) else tensor.item()

        args, kwargs = pytree.tree_unflatten(map(argument, signature.user_inputs), calls.in_spec)
        with reporting(f"PyTorch could not run {what}"), torch.no_grad():
            leaves = [x for x in pytree.tree_leaves(module(*args, **kwargs)) if x is not None]
        arrays = (to_numpy(torch.as_tensor(leaf)) for leaf in leaves)
        return dict(zip(outputs, arrays, strict=True))

    return model, reference


def _refuse_training(program: Any, what: str) -> None:
    """The trace shows what flags do not: a saved program, or `F.dropout(x)` with no `training`."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes if hasattr(part, "graph") else ():
            if (schema := getattr(node.target, "_schema", None)) is None:
                continue
            given = {argument.name: argument.default_value for argument in schema.arguments}
            given |= dict(zip(given, node.args, strict=False)) | dict(node.kwargs)
            training = any(given.get(flag) for flag in _TRAINING_FLAGS)
            varies = given.get("running_mean") is not None or given.get("p") or given.get("dropout")
            if (training and (varies or "rrelu" in schema.name)) or given.get("dropout_p"):
                scopes = [scope for scope, _ in node.meta.get("nn_module_stack", {}).values()]
                layer = scopes[-1] if scopes and scopes[-1] else node.name
                raise NormfoldError(
                    f"{what} was traced in training mode ({schema.name} in '{layer}'). Call "
                    "model.eval() first, and pass training=self.training to functional calls."
                )


def _tidy(model: ir.Model) -> None:
    """Name norms after their modules, and keep the module's weights from being written to."""
    graph = model.graph
    taken = {node.name for node in graph}
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if node.op_type == "BatchNormalization" and scopes[1:-1] and scopes[-2] not in taken:
            node.name = scopes[-2]
            taken.add(node.name)
    for value in graph.initializers.values():
        assert value.const_value is not None
        array = value.const_value.numpy().view()
        array.flags.writeable = False  # It is still the module's own memory.
        value.const_value = ir.Tensor(array, value.const_value.dtype, name=value.name)


def _name_outputs(graph: ir.Graph, paths: Sequence[Sequence[Any]]) -> None:
    """Outputs take their dictionary keys or field names, or else `output`, `output_1`..."""
    if len(paths) != len(graph.outputs):
        raise NormfoldError(
            "The model changes its inputs or buffers as it runs, which a graph cannot do; "
            "remove those in-place updates from its forward method."
        )
    taken = {value.name for value in (*graph.inputs, *graph.initializers.values())}
    taken |= {value.name for node in graph.all_nodes() for value in node.outputs}
    build = Builder(graph, taken=taken)
    for place, path in enumerate(paths):
        words = [str(getattr(k, "key", getattr(k, "name", getattr(k, "idx", "")))) for k in path]
        name = "_".join(words) if words and not words[0].isdigit() else ""
        name = name or (f"output_{place}" if place else "output")
        while name in build.names:
            name += "_out"
        # A node of its own, since the value may be an input or be returned twice.
        result = graph.outputs[place]
        graph.outputs[place] = build.op("Identity", result, name=name, like=result)


def _to_torch(array: Array) -> Any:
    import torch

    if array.dtype == ir.DataType.BFLOAT16.numpy():
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))  # A copy: the model may write to it.


@contextlib.contextmanager
def reporting(failure: str, quiet: bool = True) -> Iterator[None]:
    """Run a library quietly, and boil its pages of advice down to the first cause."""
    stderr = io.StringIO() if quiet else sys.stderr
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # A failed trace also prints the graph so far.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(stderr):
            yield
    except (NormfoldError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        line = re.sub(r"\x1b\[[0-9;]*m", "", str(cause)).strip().partition("\n")[0][:300]
        raise NormfoldError(f"{failure}: {line or type(cause).__name__}") from error
    finally:
        logging.disable(earlier)
