"""Checks on a program before it is saved, in place of the validator that only Macs have.

coremltools' builder infers a type and shape for every op but checks little else. Its results are
compared with those of ONNX's own inference, and with the limits of Core ML's runtime.
"""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import MAX_RANK, Unsupported, Var
from normfold.converter.targets.coreml.names import is_valid
from normfold.converter.targets.coreml.sizes import known
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph import values
from normfold.runtime.graph.interface import format_shape


def check_result(value: ir.Value, var: Var) -> None:
    """Raise `Unsupported` unless a variable has the type and shape that ONNX infers."""
    ours, theirs = known(var), values.sizes(value)
    if 0 in ours:
        raise Unsupported("its output is empty, and Core ML has no empty tensors")
    if value.dtype is not None and mil.dtype(var) != mil.held_as(value.dtype.numpy()):
        raise Unsupported(
            f"Core ML would give {mil.dtype(var)} where ONNX has {value.dtype.numpy()}"
        )
    if theirs is not None and (
        len(ours) != len(theirs)
        or any(None not in pair and pair[0] != pair[1] for pair in zip(ours, theirs, strict=True))
    ):
        raise Unsupported(
            f"Core ML would give the shape {format_shape(ours)} "
            f"where ONNX has {format_shape(theirs)}"
        )


def check_program(program: Any) -> None:
    function = program.functions["main"]
    if (fault := next(_faults(function), None)) is not None:
        raise NormfoldError(
            f"Core ML would not load this model: {fault}. Convert to .onnx instead."
        )
    program._check_early_error_out_for_invalid_program()


def _faults(function: Any) -> Iterator[str]:
    if not function.inputs or not function.outputs:
        yield "it needs at least one input and one output"
    seen = set()
    ops = list(mil.operations(function))
    for var in (*function.inputs.values(), *(v for op in ops for v in op.outputs)):
        if not is_valid(var.name) or var.name in seen:
            yield f"the name '{var.name}' is forbidden or used twice"
        seen.add(var.name)
        if var.op is not None and "classify" in (
            var.op.op_type,
            *(c.op_type for c in var.child_ops),
        ):
            continue  # Labels are not tensors.
        is_palette = any(var is op.inputs.get("lut") for op in var.child_ops)  # It has two more.
        if var.rank > MAX_RANK and not is_palette:
            yield f"'{var.name}' has rank {var.rank}, and the limit is {MAX_RANK}"
        if 0 in known(var):
            yield f"'{var.name}' is empty"
    for op in ops:
        holds, rule = _RULES.get(op.op_type, (lambda op: True, ""))
        if not holds(op):
            yield f"{op.op_type} '{op.name}' {rule}"


def _one_a_channel(op: Any, *roles: str) -> bool:
    given = [op.inputs[role] for role in roles if op.inputs.get(role) is not None]
    return op.x.rank in (3, 4) and all(
        var.rank == 1 and known(op.x)[1] in (None, var.shape[0]) for var in given
    )


def _channels_divide(op: Any, by: int) -> bool:
    return op.x.rank == 4 and (known(op.x)[1] or 0) % by == 0


_PER_CHANNEL = "needs an input of rank 3 or 4, and parameters of one number a channel"
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "batch_norm": (
        lambda op: _one_a_channel(op, "mean", "variance", "gamma", "beta"),
        _PER_CHANNEL,
    ),
    "instance_norm": (lambda op: _one_a_channel(op, "gamma", "beta"), _PER_CHANNEL),
    "conv": (
        lambda op: op.x.rank == op.weight.rank and op.weight.shape[0] % op.groups.val == 0,
        "has weights that do not fit its input's rank or its groups",
    ),
    "conv_transpose": (
        lambda op: op.x.rank == op.weight.rank and known(op.x)[1] in (None, op.weight.shape[0]),
        "has weights that do not fit its input",
    ),
    "pad": (
        lambda op: op.mode.val == "constant" or not op.pad.val[:-4].any(),
        "reflects or repeats an axis before the last two",
    ),
    "depth_to_space": (
        lambda op: _channels_divide(op, op.block_size.val**2),
        "has channels that do not divide into its blocks",
    ),
    "pixel_shuffle": (
        lambda op: _channels_divide(op, op.upscale_factor.val**2),
        "has channels that do not divide into its blocks",
    ),
}
