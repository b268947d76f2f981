"""Arithmetic on SIMD vectors that writes LLVM IR, and the neurons built from it.

Evaluating a formula of the neuron table on `Traced` values emits its code. The C library has no
vector exp or log, so they are series here, good to a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

LANES = 16
"""One AVX-512 register of float32; LLVM splits it for AVX2 and Arm. Being the same on all
machines, it fixes the order of every sum."""

INT32 = ir.IntType(32)
FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
"""By their size in bytes."""


class FloatFormat(NamedTuple):
    bits: int
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {"float": FloatFormat(32, 23, 127, 7, 5), "double": FloatFormat(64, 52, 1023, 13, 11)}
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # Whole multiples of the first are exact.


def splat(builder: Any, scalar: Any) -> Any:
    vector = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(vector, scalar, INT32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(INT32, LANES)([0] * LANES))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _operator(instruction: str, swapped: bool = False) -> Callable[["Traced", Any], "Traced"]:
    def emit(self: "Traced", other: Any) -> "Traced":
        operands = (self.value, self.like(other).value)[:: -1 if swapped else 1]
        return Traced(self.builder, getattr(self.builder, instruction)(*operands))

    return emit


def _comparison(symbol: str) -> Callable[["Traced", Any], Any]:
    return lambda self, other: self.builder.fcmp_ordered(symbol, self.value, self.like(other).value)


class Traced:
    """A float vector in a function that is being built."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @property
    def format(self) -> FloatFormat:
        return _FORMATS[str(self.value.type.element)]

    __add__, __radd__ = _operator("fadd"), _operator("fadd", swapped=True)
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", swapped=True)
    __mul__, __rmul__ = _operator("fmul"), _operator("fmul", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swapped=True)
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    __eq__ = _comparison("==")

    def __neg__(self) -> "Traced":
        return Traced(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Traced":
        return self.intrinsic("fabs")

    def like(self, other: "Traced | float") -> "Traced":
        if isinstance(other, Traced):
            return other
        return Traced(self.builder, self.value.type([float(other)] * LANES))

    def choose(self, condition: Any, true: "Traced | float", false: "Traced | float") -> "Traced":
        values = self.like(true).value, self.like(false).value
        return Traced(self.builder, self.builder.select(condition, *values))

    def intrinsic(self, name: str, *others: "Traced | float") -> "Traced":
        name = f"llvm.{name}.v{LANES}f{self.format.bits}"
        values = [self.like(other).value for other in (self, *others)]
        return Traced(self.builder, call(self.builder, name, self.value.type, *values))

    def fma(self, factor: "Traced | float", term: "Traced | float") -> "Traced":
        return self.intrinsic("fmuladd", factor, term)

    def resized(self, size: int) -> "Traced":
        """As floats of that many bytes."""
        kind = ir.VectorType(FLOATS[size], LANES)
        convert = self.builder.fpext if 8 * size > self.format.bits else self.builder.fptrunc
        return Traced(self.builder, convert(self.value, kind))

    def total(self) -> "Traced":
        """The sum of all lanes, in the first."""
        x = self.value
        for half in (LANES >> k for k in range(1, LANES.bit_length())):
            picks = (ir.VectorType(INT32, half)(list(range(i, i + half))) for i in (0, half))
            x = self.builder.fadd(*(self.builder.shuffle_vector(x, x, pick) for pick in picks))
        return Traced(self.builder, splat(self.builder, self.builder.extract_element(x, INT32(0))))

    def integers(self, value: int) -> Any:
        return ir.VectorType(ir.IntType(self.format.bits), LANES)([value] * LANES)

    def bits(self) -> Any:
        return self.builder.bitcast(self.value, self.integers(0).type)

    def from_bits(self, bits: Any) -> "Traced":
        return Traced(self.builder, self.builder.bitcast(bits, self.value.type))


def _polynomial(x: Traced, coefficients: Sequence[float]) -> Traced:
    """Σ coefficients[k] x^k"""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _exponentials(x: Traced) -> tuple[Traced, Traced]:
    """exp(x) and exp(x) - 1, from x = n ln 2 + r."""
    builder, (_, mantissa, bias, terms, _) = x.builder, x.format
    limit = (bias + mantissa + 2) * math.log(2)
    x = x.choose(x < -limit, -limit, x.choose(x > limit, limit, x))
    rounder = x.like(1.5 * 2**mantissa)  # Adding it leaves n in the low bits.
    rounded = x.fma(1 / math.log(2), rounder)
    n, whole = rounded - rounder, builder.sub(rounded.bits(), rounder.bits())
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    small = r * _polynomial(r, [1 / math.factorial(k + 1) for k in range(terms)])
    y = small + 1.0
    half = builder.ashr(whole, x.integers(1))
    for power in (half, builder.sub(whole, half)):  # 2^n itself may be out of range.
        y *= x.from_bits(builder.shl(builder.add(power, x.integers(bias)), x.integers(mantissa)))
    return y, x.choose(n == 0.0, small, y - 1.0)


def _log(x: Traced) -> Traced:
    """From x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1))."""
    builder, (_, mantissa, bias, _, terms) = x.builder, x.format
    subnormal = x < 2.0 ** (1 - bias)
    bits = x.choose(subnormal, x * 2.0**mantissa, x).bits()
    whole = builder.ashr(builder.sub(bits, x.like(math.sqrt(0.5)).bits()), x.integers(mantissa))
    m = x.from_bits(builder.sub(bits, builder.shl(whole, x.integers(mantissa))))
    n = Traced(builder, builder.sitofp(whole, x.value.type)) - x.choose(subnormal, mantissa, 0.0)
    s = (m - 1.0) / (m + 1.0)
    y = n * math.log(2) + s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])
    y = x.choose(x < math.inf, y, x)
    return x.choose(x > 0.0, y, x.choose(x == 0.0, -math.inf, math.nan))


def _log1p(x: Traced) -> Traced:
    u = x + 1.0  # The quotient undoes the rounding of u.
    return x.choose(u == 1.0, x, _log(u) * (x / (u - 1.0)))


def _tanh(x: Traced) -> Traced:
    e = _exponentials(-2.0 * abs(x))[1]
    return (e / (e + 2.0)).intrinsic("copysign", x)


def _erf(x: Traced) -> Traced:
    if x.format.bits == 64:
        return _lane_by_lane("erf", x)
    t = 1.0 / (1.0 + 0.3275911 * abs(x))  # Abramowitz and Stegun 7.1.26, within 1.5e-7.
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (1.0 - tail * _exponentials(-x * x)[0]).intrinsic("copysign", x)


def _lane_by_lane(name: str, *operands: Traced) -> Traced:
    """A function of the C library."""
    builder, kind = operands[0].builder, operands[0].value.type
    name += "f" * (operands[0].format.bits == 32)
    result = kind(ir.Undefined)
    for lane in map(INT32, range(LANES)):
        scalars = [builder.extract_element(operand.value, lane) for operand in operands]
        result = builder.insert_element(result, call(builder, name, kind.element, *scalars), lane)
    return Traced(builder, result)


_FUNCTIONS: dict[str, Callable[..., Traced]] = {
    "abs": abs,
    "exp": lambda x: _exponentials(x)[0],
    "expm1": lambda x: _exponentials(x)[1],
    "log": _log,
    "log1p": _log1p,
    "pow": lambda x, y: _lane_by_lane("pow", x, y),
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1.0 / (1.0 + _exponentials(-x)[0]),
}


def formula(text: str, x: Traced, **parameters: Traced) -> Traced:
    """What a formula of the neuron table gives for x, and for its a, b and c."""
    return x.like(eval(text, {**_FUNCTIONS, "choose": x.choose}, {"x": x, **parameters}))
