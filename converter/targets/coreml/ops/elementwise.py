"""Arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb, scalar

Lower = Callable[..., Var]


def unary(op: str, **arguments: float) -> Lower:
    return lambda node, x: getattr(mb, op)(x=x, **arguments)


def binary(op: str) -> Lower:
    """An op of two inputs, or of any number, taken from the left."""
    return lambda node, *xs: functools.reduce(lambda x, y: getattr(mb, op)(x=x, y=y), xs)


def identity(node: ir.Node, x: Var) -> Var:
    return x


def cast(node: ir.Node, x: Var) -> Var:
    source, target = node.inputs[0], ir.DataType(node.attributes["to"].as_int())
    if target == ir.DataType.BFLOAT16:
        raise Unsupported("Core ML has no type for bfloat16")
    held, given = mil.held_as(target.numpy()), source and source.dtype
    if target.is_integer() and target.bitwidth < 32 and given and given.is_integer():
        return _wrapped(mil.numeric(x), target)
    if held.kind == "b" and mil.dtype(x).kind != "b":  # Core ML might truncate 0.5 first.
        return mb.not_equal(x=x, y=scalar(0, x))
    return mil.cast(x, held)


def _wrapped(x: Var, to: ir.DataType) -> Var:
    """An integer cut down to the bits of a narrow type."""
    period = 2**to.bitwidth
    turns = mb.floor_div(x=mb.sub(x=x, y=int(to.min)), y=period)
    return mb.sub(x=x, y=mb.mul(x=turns, y=period))


def neg(node: ir.Node, x: Var) -> Var:
    return mb.mul(x=x, y=scalar(-1, x))


def mean(node: ir.Node, *xs: Var) -> Var:
    # Scaling first keeps the sum within float16's range.
    return binary("add")(node, *(mb.mul(x=x, y=1 / len(xs)) for x in xs))


def div(node: ir.Node, x: Var, y: Var) -> Var:
    if mil.is_float(x):
        return mb.real_div(x=x, y=y)
    # ONNX rounds towards zero, and MIL down.
    quotient = mb.floor_div(x=mb.abs(x=x), y=mb.abs(x=y))
    return mb.mul(x=quotient, y=mb.mul(x=mb.sign(x=x), y=mb.sign(x=y)))


def mod(node: ir.Node, x: Var, y: Var) -> Var:
    if node.attributes.get_int("fmod", 0):  # The sign of x.
        return mb.mul(x=mb.mod(x=mb.abs(x=x), y=mb.abs(x=y)), y=mb.sign(x=x))
    if mil.is_float(x):
        raise Unsupported("on floats it must have fmod=1")
    return floor_mod(x, y)


def floor_mod(x: Var, y: Var) -> Var:
    """x mod y, with the sign of y. Apple leaves MIL's own op open for negative numbers."""
    return mb.sub(x=x, y=mb.mul(x=mb.floor_div(x=x, y=y), y=y))


def power(node: ir.Node, x: Var, y: Var) -> Var:
    if y.val is not None and y.rank <= x.rank and np.size(y.val) == 1 and np.all(y.val == 2):
        return mb.mul(x=x, y=x)
    if x.val is not None and np.all(x.val == 2):
        return _power_of_two(x, y)
    if mil.is_float(x) or not mil.is_float(y):
        return mb.pow(x=x, y=mil.cast(y, mil.dtype(x)))
    return mil.cast(mb.pow(x=mil.cast(x, np.float32), y=mil.cast(y, np.float32)), np.int32)


def _power_of_two(twos: Var, y: Var) -> Var:
    """Core ML's `pow` takes a constant 2 for the exponent, on whichever side it stands."""
    if mil.is_float(twos):
        result = mb.exp2(x=mil.cast(y, mil.dtype(twos)))
    else:
        result = mb.exp2(x=mil.cast(y, np.float32))
        if not mil.is_float(y):  # A whole power must not be cut down for being a hair short.
            result = mb.add(x=result, y=0.25)
        result = mil.cast(mb.floor(x=result), np.int32)
    if np.size(twos.val) == 1 and twos.rank <= y.rank:
        return result
    return mb.mul(x=result, y=np.ones_like(twos.val))


def round_to_even(x: Var) -> Var:
    """Right whichever way Core ML's own `round` takes a half, which Apple leaves open."""
    nearest = mb.round(x=x)
    tie = mb.equal(x=mb.abs(x=mb.sub(x=x, y=nearest)), y=0.5)
    return mb.select(cond=tie, a=mb.mul(x=mb.round(x=mb.mul(x=x, y=0.5)), y=2.0), b=nearest)


def asinh(node: ir.Node, x: Var) -> Var:
    """sign(x) log(|x| + sqrt(x² + 1))"""
    root = mb.sqrt(x=mb.add(x=mb.mul(x=x, y=x), y=1.0))
    return mb.mul(x=mb.sign(x=x), y=mb.log(x=mb.add(x=mb.abs(x=x), y=root), epsilon=0.0))


def acosh(node: ir.Node, x: Var) -> Var:
    """log(x + sqrt(x − 1) sqrt(x + 1))"""
    root = mb.mul(x=mb.sqrt(x=mb.sub(x=x, y=1.0)), y=mb.sqrt(x=mb.add(x=x, y=1.0)))
    return mb.log(x=mb.add(x=x, y=root), epsilon=0.0)


def equal(node: ir.Node, x: Var, y: Var) -> Var:
    return mb.equal(x=mil.numeric(x), y=mil.numeric(y))


def is_nan(node: ir.Node, x: Var) -> Var:
    return mb.not_equal(x=x, y=x)


def is_inf(node: ir.Node, x: Var) -> Var:
    positive = node.attributes.get_int("detect_positive", 1)
    negative = node.attributes.get_int("detect_negative", 1)
    if positive and negative:
        return mb.equal(x=mb.abs(x=x), y=np.inf)
    return mb.equal(x=x, y=np.inf if positive else -np.inf if negative else np.nan)


def where(node: ir.Node, condition: Var, a: Var, b: Var) -> Var:
    # MIL infers the shape from `a` and `b` alone, so they must span the condition too.
    y = mb.select(cond=condition, a=a, b=b)
    spanned = condition.rank <= y.rank and all(
        size in (1, other)
        for size, other in zip(condition.shape[::-1], y.shape[::-1], strict=False)
    )
    if spanned:
        return y
    zeros = mb.mul(x=mil.cast(condition, mil.dtype(mil.numeric(a))), y=scalar(0, mil.numeric(a)))
    return mb.select(
        cond=condition, a=mil.cast(mb.add(x=mil.numeric(a), y=zeros), mil.dtype(a)), b=b
    )
