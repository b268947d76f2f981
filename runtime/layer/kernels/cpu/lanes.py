# mypy: disable-error-code="untyped-decorator, misc"
"""A SIMD vector type for Numba, with its loads, stores and arithmetic.

Leaving loops to LLVM's vectoriser would cost masked tails, streaming stores and float16, and would
make the order of a sum depend on addresses. Memory is reached by pointers; float16 is uint16.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from normfold.runtime.graph.neurons import NEURONS, SLOPE_DERIVATIVE
from normfold.runtime.layer.kernels.cpu.formulas import (
    INT32,
    LANES,
    Traced,
    call,
    emit_formula,
    formula_switch,
    splat,
)

NEURON_CODES = {name: code for code, name in enumerate(NEURONS)}
_INT64 = ir.IntType(64)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


def _instruction(result: Any, arguments: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, given `emit(builder, *values)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result == types.void else value

    return result(*arguments), generate


def _overload_operator(symbol: Any, name: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return _instruction(x, (x, y), lambda builder, x, y: getattr(builder, name)(x, y))

    @overload(symbol, jit_options={"forceinline": True})
    def _(x, y):  # type: ignore[no-untyped-def]
        if isinstance(x, Lanes) and x == y:
            return lambda x, y: apply(x, y)


for _symbol, _name in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul"}.items():
    _overload_operator(_symbol, _name)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z"""

    def emit(builder: Any, *values: Any) -> Any:
        x, y, z = (Traced(builder, value) for value in values)
        return x.intrinsic("fmuladd", y, z).value

    return _instruction(x, (x, y, z), emit)


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    return _instruction(Lanes(scalar), (scalar,), splat)


@intrinsic
def narrow(_: Any, x: Any, memory: Any) -> Any:
    """Float64 lanes in the type that the pointer points to."""

    def emit(builder: Any, x: Any, base: Any) -> Any:
        return builder.fptrunc(x, ir.VectorType(base.type.pointee, LANES))

    return _instruction(Lanes(memory.dtype), (x, memory), emit)


@intrinsic
def widen(_: Any, x: Any) -> Any:
    double = ir.VectorType(ir.DoubleType(), LANES)
    return _instruction(Lanes(types.float64), (x,), lambda builder, x: builder.fpext(x, double))


@intrinsic
def add_up(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            picks = (ir.VectorType(INT32, half)(list(range(i, i + half))) for i in (0, half))
            x = builder.fadd(*(builder.shuffle_vector(x, x, pick) for pick in picks))
        return builder.extract_element(x, INT32(0))

    return _instruction(x.dtype, (x,), emit)


@intrinsic
def keep(_: Any, x: Any, live: Any) -> Any:
    """The first `live` lanes, then zeros."""

    def emit(builder: Any, x: Any, live: Any) -> Any:
        return builder.select(_mask(builder, live), x, x.type(None))

    return _instruction(x, (x, types.int64), emit)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """It does not keep the array alive."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


def _to_boundary(builder: Any, address: Any, dtype: Any) -> Any:
    index = builder.udiv(builder.ptrtoint(address, _INT64), _INT64(dtype.bitwidth // 8))
    return builder.and_(builder.neg(index), _INT64(LANES - 1))


@intrinsic
def to_boundary(_: Any, memory: Any, at: Any) -> Any:
    """How many values lie between memory[at] and the start of an aligned vector."""

    def emit(builder: Any, base: Any, at: Any) -> Any:
        return _to_boundary(builder, builder.gep(base, [at]), memory.dtype)

    return _instruction(types.int64, (memory, types.int64), emit)


@intrinsic
def aligned(_: Any, memory: Any) -> Any:
    """The pointer, moved on to the start of an aligned vector."""

    def emit(builder: Any, base: Any) -> Any:
        return builder.gep(base, [_to_boundary(builder, base, memory.dtype)])

    return _instruction(memory, (memory,), emit)


def _mask(builder: Any, live: Any) -> Any:
    indices = ir.VectorType(INT32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", indices, splat(builder, builder.trunc(live, INT32)))


def _vector_at(builder: Any, base: Any, at: Any) -> tuple[Any, Any, str]:
    """The pointer, the vector's type, and their suffix in the names of LLVM's intrinsics."""
    element = base.type.pointee
    kind = ir.VectorType(element, LANES)
    address = builder.bitcast(builder.gep(base, [at]), kind.as_pointer())
    return address, kind, f"v{LANES}{element.intrinsic_name}.p0"


@intrinsic
def load(_: Any, memory: Any, at: Any, live: Any) -> Any:
    """memory[at : at + live], then zeros. A constant `live` of LANES becomes a plain load."""
    half = memory.dtype == types.uint16

    def emit(builder: Any, base: Any, at: Any, live: Any) -> Any:
        address, kind, suffix = _vector_at(builder, base, at)
        operands = address, INT32(1), _mask(builder, live), kind(None)
        values = call(builder, f"llvm.masked.load.{suffix}", kind, *operands)
        if not half:
            return values
        values = builder.bitcast(values, ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(values, ir.VectorType(ir.FloatType(), LANES))

    result = Lanes(types.float32 if half else memory.dtype)
    return _instruction(result, (memory, types.int64, types.int64), emit)


@intrinsic
def store(_: Any, memory: Any, at: Any, values: Any, live: Any, stream: Any) -> Any:
    """memory[at : at + live] = values. To `stream` past the caches, it must be aligned."""

    def emit(builder: Any, base: Any, at: Any, values: Any, live: Any, stream: Any) -> None:
        address, kind, suffix = _vector_at(builder, base, at)
        if memory.dtype == types.uint16:
            values = builder.fptrunc(values, ir.VectorType(ir.HalfType(), LANES))
            values = builder.bitcast(values, kind)
        whole = builder.icmp_signed("==", live, _INT64(LANES))
        with builder.if_else(builder.and_(stream, whole)) as (streaming, caching):
            with streaming:
                written = builder.store(values, address, align=LANES * memory.dtype.bitwidth // 8)
                written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
            with caching:
                operands = values, address, INT32(1), _mask(builder, live)
                call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *operands)

    return _instruction(types.void, (memory, types.int64, values, types.int64, types.boolean), emit)


@intrinsic
def prefetch(_: Any, memory: Any, at: Any) -> Any:
    """Start to bring memory[at] into the second-level cache. Any address is harmless."""

    def emit(builder: Any, base: Any, at: Any) -> None:
        address = builder.bitcast(builder.gep(base, [at]), ir.IntType(8).as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))

    return _instruction(types.void, (memory, types.int64), emit)


@intrinsic
def fetch_add(_: Any, memory: Any, at: Any, amount: Any) -> Any:
    """Atomically add, and return the old value. Streamed stores are complete by then."""

    def emit(builder: Any, base: Any, at: Any, amount: Any) -> Any:
        builder.fence("seq_cst")
        return builder.atomic_rmw("add", builder.gep(base, [at]), amount, "seq_cst")

    return _instruction(types.int64, (memory, types.int64, types.int64), emit)


@intrinsic
def peek(_: Any, memory: Any, at: Any) -> Any:
    """Read what another thread's `fetch_add` left."""

    def emit(builder: Any, base: Any, at: Any) -> Any:
        return builder.load_atomic(builder.gep(base, [at]), "acquire", 8)

    return _instruction(types.int64, (memory, types.int64), emit)


def _neuron(column: str) -> Any:
    """The intrinsic (code, x, a, b, c) for a column of the table.

    The code is chosen at run time, so that one compilation serves all neurons. The rectifier,
    which also covers PReLU and no neuron at all, is inline; the others cost a call a vector.
    """
    texts = [getattr(row, column) for row in NEURONS.values()]

    def emit(builder: Any, code: Any, *operands: Any) -> Any:
        result = emit_formula(builder, texts[NEURON_CODES["relu"]], *operands)
        before = builder.block
        other = builder.icmp_signed("!=", code, _INT64(NEURON_CODES["relu"]))
        with builder.if_then(other, likely=False):
            function = formula_switch(builder.module, column, texts, result.type)
            called, inside = builder.call(function, [code, *operands]), builder.block
        merged = builder.phi(result.type)
        merged.add_incoming(result, before)
        merged.add_incoming(called, inside)
        return merged

    @intrinsic
    def apply(_: Any, code: Any, x: Any, a: Any, b: Any, c: Any) -> Any:
        return _instruction(x, (types.int64, x, a, b, c), emit)

    return apply


activate, derivative = _neuron("formula"), _neuron("derivative")


def _elementwise(text: str) -> Any:
    @intrinsic
    def apply(_: Any, x: Any) -> Any:
        return _instruction(x, (x,), lambda builder, x: emit_formula(builder, text, x))

    return apply


slope_derivative = _elementwise(SLOPE_DERIVATIVE)
inverse_root = _elementwise("1.0 / sqrt(x)")
at_least_zero = _elementwise("choose(x < 0.0, 0.0, x)")
zeros = _elementwise("0.0")
