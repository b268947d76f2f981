"""coremltools' MIL builder, as the lowerings use it. Importing this does not load coremltools."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml import apple

Var: TypeAlias = Any
"""A MIL variable. Its `.val` is an array if it is a constant, and None otherwise."""

MAX_RANK = 5
IOS16, IOS17, IOS18 = 7, 8, 9  # Versions of the file format.

_MIL_NAMES = {"float16": "fp16", "float32": "fp32", "int32": "int32", "bool": "bool"}


class Unsupported(Exception):
    """A node has a form that Core ML lacks. The message completes "Cannot write node N: "."""


@functools.cache
def language() -> Any:
    """`coremltools.converters.mil.mil`."""
    return apple.coremltools().converters.mil.mil


class _FoldingMil:
    """MIL's builder with two changes: floats take the op's precision, and constants are folded."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def build(**arguments: Any) -> Any:
            given = (arguments.get(key) for key in ("x", "y", "a", "b", "data"))
            typed = next((dtype(x) for x in given if isinstance(x, language().Var)), np.float32)
            for key, value in arguments.items():
                if isinstance(value, float | np.ndarray) and np.result_type(value) == np.float64:
                    arguments[key] = rounded(value, typed)
            with np.errstate(all="ignore"):
                result = getattr(language().Builder, op)(**arguments)
            return (
                list(map(_folded, result)) if isinstance(result, list | tuple) else _folded(result)
            )

        return build


mb = _FoldingMil()


def _folded(x: Var) -> Var:
    return x if x.val is None or x.op.op_type == "const" else const(np.asarray(x.val, dtype(x)))


def const(array: Array) -> Var:
    return language().Builder.const(val=array if array.ndim else array[()])


def rounded(value: float | Array, to: Any) -> Any:
    with np.errstate(over="ignore"):
        result = np.asarray(value, to)
    if (np.isfinite(value) != np.isfinite(result)).any():
        raise Unsupported(f"its parameters do not fit {result.dtype}; try --precision fp32")
    return result if result.ndim else result[()]


def dtype(x: Var) -> np.dtype[Any]:
    return np.dtype(language().types.nptype_from_builtin(x.dtype))  # type: ignore[no-any-return]


def is_float(x: Var) -> bool:
    return dtype(x).kind == "f"


def held_as(source: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a program holds numbers of an ONNX type."""
    if source.name in _MIL_NAMES:
        return source
    if source.name in ("float64", "bfloat16"):
        return np.dtype(np.float32)
    if np.issubdtype(source, np.integer):
        return np.dtype(np.int32)
    raise Unsupported(f"Core ML has no type for {'strings' if source.kind == 'O' else source}")


def mil_type(of: np.dtype[Any]) -> Any:
    return language().types.string_to_builtin(_MIL_NAMES[of.name])


def cast(x: Var, to: Any) -> Var:
    return x if dtype(x) == to else mb.cast(x=x, dtype=_MIL_NAMES[np.dtype(to).name])


def numeric(x: Var) -> Var:
    """Booleans as integers, for the ops that refuse them."""
    return cast(x, np.int32) if dtype(x).kind == "b" else x


def scalar(value: float, like: Var) -> Any:
    return dtype(like).type(value)


def wide(x: Var) -> Array:
    """A constant in float64, in which parameters are worked out before they are rounded once."""
    return np.asarray(x.val, np.float64)


def integers(x: Var) -> list[int]:
    return [int(value) for value in np.ravel(x.val)]


def operations(block: Any) -> Iterator[Any]:
    """The ops of a function or block in order, each after those of its own blocks."""
    for op in block.operations:
        for inner in op.blocks:
            yield from operations(inner)
        yield op


def version() -> int:
    """The version of the file format that the program is being built for."""
    return int(language().block.curr_opset_version())
