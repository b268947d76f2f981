"""The neurons that can follow a norm, in one table: formula, derivative, ONNX and Core ML form.

A formula is text in `x`, `a`, `b` and `c` that reads the same in Python, WGSL and CUDA: float
literals, `+ - * /`, single comparisons, and the calls listed in `FUNCTIONS`, which each back end
defines. Comparisons are arranged so that a NaN comes out as NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "choose": np.where,  # choose(condition, if true, if false)
    "abs": np.abs,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,  # As in C: a negative base is fine with a whole exponent.
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": lambda x: 1.0 / (1.0 + np.exp(-x)),
}

INPUT = object()
"""Stands for the neuron's own input among the operands of a step."""


class Op:
    """One op, whose first input is the result of the step before."""

    def __init__(self, op: str, *operands: Any, **attributes: Any) -> None:
        self.op, self.operands, self.attributes = op, operands, attributes


Spelling = Callable[[Any, float, float], Sequence[Op]]


@dataclass(frozen=True)
class Row:
    """`defaults` names the parameters that the neuron takes; None means that it must be given."""

    defaults: Mapping[str, float | None]
    formula: str
    derivative: str
    onnx: Spelling
    coreml: Spelling


def _onnx_affine(a: float, b: float = 0.0) -> list[Op]:
    scale = [] if a == 1 else [Op("Mul", a)]
    return scale if b == 0 else [*scale, Op("Add", b)]


def _coreml_affine(a: float, b: float = 0.0) -> list[Op]:
    return [] if (a, b) == (1, 0) else [Op("linear_activation", alpha=a, beta=b)]


# A slope of 0 must give 0 for -inf as well.
_RELU = "choose(x < 0.0, choose(a == 0.0, 0.0, a * x), x)"
_RELU_DERIVATIVE = "choose(x < 0.0, a, 1.0)"
_PHI = "(0.5 + 0.5 * erf(x * 0.7071067811865476))"

SLOPE_DERIVATIVE = "choose(x > 0.0, 0.0, x)"
"""The derivative of PReLU by its slope."""

# In the exponential and the logarithm, `c` is the log of the base: see `Neuron.coefficients`.
NEURONS: dict[str, Row] = {
    "none": Row({}, "x", "1.0", lambda a, b, c: [], lambda a, b, c: []),
    "relu": Row(
        {"a": 0.0},
        _RELU,
        _RELU_DERIVATIVE,
        lambda a, b, c: [Op("LeakyRelu", alpha=a) if a else Op("Relu")],
        lambda a, b, c: [Op("leaky_relu", alpha=a) if a else Op("relu")],
    ),
    "linear": Row(
        {"a": 1.0, "b": 0.0},
        "a * x + b",
        "a",
        lambda a, b, c: _onnx_affine(a, b),
        lambda a, b, c: _coreml_affine(a, b),
    ),
    "sigmoid": Row(
        {},
        "sigmoid(x)",
        "sigmoid(x) * (1.0 - sigmoid(x))",
        lambda a, b, c: [Op("Sigmoid")],
        lambda a, b, c: [Op("sigmoid")],
    ),
    "hard_sigmoid": Row(
        {"a": 0.2, "b": 0.5},
        "choose(a * x + b < 0.0, 0.0, choose(a * x + b > 1.0, 1.0, a * x + b))",
        "choose(a * x + b < 0.0, 0.0, choose(a * x + b > 1.0, 0.0, a))",
        lambda a, b, c: [Op("HardSigmoid", alpha=a, beta=b)],
        lambda a, b, c: [Op("sigmoid_hard", alpha=a, beta=b)],
    ),
    "tanh": Row(
        {"a": 1.0, "b": 1.0},
        "a * tanh(b * x)",
        "a * b * (1.0 - tanh(b * x) * tanh(b * x))",
        lambda a, b, c: [*_onnx_affine(b), Op("Tanh"), *_onnx_affine(a)],
        lambda a, b, c: [Op("tanh") if a == b == 1 else Op("scaled_tanh", alpha=a, beta=b)],
    ),
    "absolute": Row(
        {},
        "abs(x)",
        "choose(x > 0.0, 1.0, choose(x < 0.0, -1.0, x))",
        lambda a, b, c: [Op("Abs")],
        lambda a, b, c: [Op("abs")],
    ),
    "softplus": Row(
        {"a": 1.0, "b": 1.0},
        "a * (choose(b * x < 0.0, 0.0, b * x) + log1p(exp(-abs(b * x))))",
        "a * b * sigmoid(b * x)",
        lambda a, b, c: [*_onnx_affine(b), Op("Softplus"), *_onnx_affine(a)],
        lambda a, b, c: [*_coreml_affine(b), Op("softplus"), *_coreml_affine(a)],
    ),
    "softsign": Row(
        {},
        "x / (1.0 + abs(x))",
        "1.0 / ((1.0 + abs(x)) * (1.0 + abs(x)))",
        lambda a, b, c: [Op("Softsign")],
        lambda a, b, c: [Op("softsign")],
    ),
    "elu": Row(
        {"a": 1.0},
        "choose(x < 0.0, a * expm1(x), x)",
        "choose(x < 0.0, a * exp(x), 1.0)",
        lambda a, b, c: [Op("Elu", alpha=a)],
        lambda a, b, c: [Op("elu", alpha=a)],
    ),
    "prelu": Row(
        {"a": None},
        _RELU,
        _RELU_DERIVATIVE,
        lambda a, b, c: [Op("PRelu", a)],
        lambda a, b, c: [Op("prelu", alpha=a)],
    ),
    "relun": Row(
        {"a": 1.0, "b": 6.0},
        f"choose({_RELU} > b, b, {_RELU})",
        f"choose({_RELU} > b, 0.0, {_RELU_DERIVATIVE})",
        lambda a, b, c: (
            [Op("Clip", 0.0, b)]
            if a == 0 <= b
            else [*([] if a == 1 else [Op("LeakyRelu", alpha=a)]), Op("Min", b)]
        ),
        lambda a, b, c: [Op("relu6") if (a, b) == (0, 6) else Op("clamped_relu", alpha=a, beta=b)],
    ),
    "power": Row(
        {"a": 1.0, "b": 0.0, "c": None},
        "pow(a * x + b, c)",
        "choose(c == 0.0, 0.0, a * c * pow(a * x + b, c - 1.0))",
        lambda a, b, c: [*_onnx_affine(a, b), Op("Pow", c)],
        lambda a, b, c: [*_coreml_affine(a, b), Op("pow", y=c)],
    ),
    "exponential": Row(
        {"a": 1.0, "b": 0.0, "c": -1.0},
        "exp(c * (a * x + b))",
        "a * c * exp(c * (a * x + b))",
        lambda a, b, c: [*_onnx_affine(a * c, b * c), Op("Exp")],
        lambda a, b, c: [*_coreml_affine(a * c, b * c), Op("exp")],
    ),
    "logarithm": Row(
        {"a": 1.0, "b": 0.0, "c": -1.0},
        "log(a * x + b) / c",
        "a / ((a * x + b) * c)",
        lambda a, b, c: [*_onnx_affine(a, b), Op("Log"), *_onnx_affine(1 / c)],
        lambda a, b, c: [*_coreml_affine(a, b), Op("log", epsilon=0.0), *_coreml_affine(1 / c)],
    ),
    "gelu": Row(
        {},
        f"x * {_PHI}",
        f"{_PHI} + x * 0.3989422804014327 * exp(-0.5 * x * x)",
        lambda a, b, c: [Op("Gelu")],
        lambda a, b, c: [Op("gelu", mode="EXACT")],
    ),
    "silu": Row(
        {},
        "x * sigmoid(x)",
        "sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)))",
        lambda a, b, c: [Op("Sigmoid"), Op("Mul", INPUT)],
        lambda a, b, c: [Op("silu")],
    ),
    "hard_swish": Row(
        {},
        "choose(x < -3.0, 0.0, choose(x > 3.0, x, x * (x * 0.16666666666666666 + 0.5)))",
        "choose(x < -3.0, 0.0, choose(x > 3.0, 1.0, x * 0.3333333333333333 + 0.5))",
        lambda a, b, c: [Op("HardSwish")],
        lambda a, b, c: [Op("sigmoid_hard", alpha=1 / 6, beta=0.5), Op("mul", y=INPUT)],
    ),
}

_BY_LETTERS = {name.replace("_", ""): name for name in NEURONS}
_HAVE_A_BASE = ("exponential", "logarithm")


@dataclass(frozen=True, init=False, repr=False)
class Neuron:
    """An activation and its parameters, such as `Neuron("relu", a=0.1)`.

    Parameters that it takes are filled with their defaults, and the others stay None. PReLU's
    `a` is a tuple with one slope a channel, or a single one for all.
    """

    name: str
    a: float | tuple[float, ...] | None
    b: float | None
    c: float | None

    def __init__(
        self,
        name: str = "none",
        a: ArrayLike | None = None,
        b: float | None = None,
        c: float | None = None,
    ) -> None:
        known = _BY_LETTERS.get(str(name).lower().replace("_", "").replace("-", ""))
        if known is None:
            raise NormfoldError(
                f"There is no neuron {name!r}. Choose from {', '.join(NEURONS)}. "
                "Leaky ReLU is relu with a slope a, and ReLU6 is relun with a=0."
            )
        object.__setattr__(self, "name", known)
        for key, given in {"a": a, "b": b, "c": c}.items():
            object.__setattr__(self, key, _parameter(known, key, given))
        if known in _HAVE_A_BASE:
            assert self.c is not None
            if (self.c <= 0 and self.c != -1) or (known == "logarithm" and self.c == 1):
                raise NormfoldError(
                    f"c={self.c} cannot be the base of the {known} neuron. "
                    "Give a positive base other than 1, or -1 for e."
                )

    def __repr__(self) -> str:
        given = "".join(f", {key}={getattr(self, key)}" for key in NEURONS[self.name].defaults)
        return f"Neuron({self.name!r}{given})"

    def __str__(self) -> str:
        """A short name for reports: parameters show only where they are not the defaults."""
        changed = [
            f"{key}={value:g}"
            for key, default in NEURONS[self.name].defaults.items()
            if isinstance(value := getattr(self, key), float) and value != default
        ]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    def coefficients(self) -> tuple[Any, float, float]:
        """What `a`, `b` and `c` stand for in the table. `a` is an array for PReLU."""
        c = self.c or 0.0
        if self.name in _HAVE_A_BASE:
            c = 1.0 if c == -1 else math.log(c)
        return np.array(self.a) if self.name == "prelu" else self.a or 0.0, self.b or 0.0, c

    def __call__(self, x: ArrayLike, axis: int = 1) -> Array:
        """f(x) in float64. `axis` holds the channels, and matters only to PReLU."""
        return self._evaluate(NEURONS[self.name].formula, np.asarray(x, np.float64), axis)

    def derivative(self, x: ArrayLike, axis: int = 1) -> Array:
        """f′(x) in float64."""
        return self._evaluate(NEURONS[self.name].derivative, np.asarray(x, np.float64), axis)

    def _evaluate(self, text: str, x: Array, axis: int) -> Array:
        a, b, c = self.coefficients()
        return evaluate(text, x, _along(a, axis, x.ndim), b, c)

    def to_onnx(self, build: Builder, x: ir.Value, axis: int = 1) -> ir.Value:
        """Apply the neuron to x, which needs a dtype and, for PReLU, a rank."""
        a, b, c = self.coefficients()
        if np.size(a) > 1:
            assert x.shape is not None
            a = _along(a, axis, len(x.shape))
        assert x.dtype is not None
        y, dtype = x, x.dtype.numpy()
        for step in NEURONS[self.name].onnx(a, b, c):
            operands = [x if v is INPUT else np.asarray(v, dtype) for v in step.operands]
            y = build.op(step.op, y, *operands, like=x, **step.attributes)
        return y

    def to_coreml(self, mb: Any, x: Any, dtype: type[np.floating[Any]]) -> Any:
        """Apply the neuron to a MIL variable of that dtype.

        PReLU reads channels on axis 1, and Core ML takes unequal slopes only at rank 4.
        """
        y = x
        for step in NEURONS[self.name].coreml(*self.coefficients()) or [Op("identity")]:
            arguments = {
                key: x if value is INPUT else value if isinstance(value, str) else dtype(value)
                for key, value in step.attributes.items()
            }
            if step.op == "softplus":
                y = _coreml_softplus(mb, y, dtype)
            else:
                y = getattr(mb, step.op)(x=y, **arguments)
        return y


def _coreml_softplus(mb: Any, x: Any, dtype: type[np.floating[Any]]) -> Any:
    """max(x, 0) + log(1 + e), with e = exp(−|x|). MIL's own op overflows on the Neural Engine.

    What the sum 1 + e rounds away is added back, or float16 would give 0 for all x below −7.6.
    """
    e = mb.exp(x=mb.mul(x=mb.abs(x=x), y=dtype(-1)))
    total = mb.add(x=e, y=dtype(1))
    lost = mb.sub(x=e, y=mb.sub(x=total, y=dtype(1)))
    return mb.add(x=mb.relu(x=x), y=mb.add(x=mb.log(x=total, epsilon=dtype(0)), y=lost))


def evaluate(text: str, x: Array, a: Any, b: float, c: float) -> Array:
    """One of this module's formulas, in NumPy."""
    with np.errstate(all="ignore"):  # Both sides of a `choose` are computed.
        y = eval(text, dict(FUNCTIONS), {"x": x, "a": a, "b": b, "c": c})
    return np.array(np.broadcast_to(y, x.shape), np.float64)


def _along(slopes: Any, axis: int, rank: int) -> Any:
    if np.size(slopes) == 1:
        return slopes
    return slopes.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _parameter(name: str, key: str, given: ArrayLike | None) -> float | tuple[float, ...] | None:
    defaults = NEURONS[name].defaults
    if key not in defaults:
        if given is not None:
            raise NormfoldError(f"The {name} neuron has no parameter {key}; leave it out.")
        return None
    if given is None and (given := defaults[key]) is None:
        raise NormfoldError(f"The {name} neuron needs its parameter {key}, which has no default.")
    try:
        values = np.asarray(given, np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise NormfoldError(f"Parameter {key} of the {name} neuron must be a number.") from error
    if not values.size or not np.isfinite(values).all():
        raise NormfoldError(f"Parameter {key} of the {name} neuron must be finite, got {given}.")
    if name == "prelu":
        return tuple(values.tolist())
    if values.size > 1:
        raise NormfoldError(
            f"Parameter {key} of the {name} neuron must be one number; "
            "only prelu takes one a channel."
        )
    return float(values[0])
