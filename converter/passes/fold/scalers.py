"""Scalers: the nodes that are a scale and shift, as a norm or arithmetic with a constant is."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.converter.passes.fold.affine import Affine, Reals, require_fit, too_large
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.channels import MOST_CHANNELS
from normfold.runtime.graph.edits import set_inputs, supersede
from normfold.runtime.graph.norms import (
    ROLES,
    NormParameters,
    in_training_mode,
    norm_faults,
    read_epsilon,
    read_norm,
    stored_vectors,
)
from normfold.runtime.graph.values import add_constant, constant, label, op, operands, rank

_ADVICE = "Export the model from a sound checkpoint."

_ARITHMETIC: dict[tuple[str | None, int], Callable[[Reals], tuple[ArrayLike, ArrayLike]]] = {
    # (op, slot of the tensor): constant -> (scale, shift)
    ("Add", 0): lambda c: (1.0, c),
    ("Add", 1): lambda c: (1.0, c),
    ("Sub", 0): lambda c: (1.0, -c),
    ("Sub", 1): lambda c: (-1.0, c),
    ("Mul", 0): lambda c: (c, 0.0),
    ("Mul", 1): lambda c: (c, 0.0),
    ("Div", 0): lambda c: (1 / c, 0.0),
}


@dataclass(frozen=True)
class Scaler:
    """A node that computes `affine` of its input in `slot`."""

    node: ir.Node
    slot: int
    affine: Affine
    statistics: NormParameters | None = None
    """Set if the node is a BatchNormalization."""
    written: bool = True
    """False while the node does not yet compute what the scaler says."""
    as_convolution: bool = False
    """Whether to write it as a depthwise Conv rather than a Mul and an Add."""

    @property
    def x(self) -> ir.Value:
        return operands(self.node)[self.slot]

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def large_inputs(self) -> bool:
        """Whether it shrinks a channel a hundredfold, so that even tiny weights may matter."""
        stats = self.statistics
        factors = np.abs(self.affine.scale) if stats is None else 1 / stats.deviation
        return bool(((factors > 0) & (factors < 1e-2)).any())

    def followed_by(self, after: Affine) -> "Scaler":
        """A norm that also applies `after`. Only gamma and beta change."""
        stats = self.statistics
        assert stats is not None
        scale, shift = after.along(1, len(stats.gamma))
        stats = stats._replace(gamma=scale * stats.gamma, beta=scale * stats.beta + shift)
        return self._with_parameters(stats, self.affine.then(after))

    def preceded_by(self, before: Affine) -> "Scaler":
        """A norm that first applies `before`, with the statistics of its new input."""
        stats, whole = self.statistics, before.then(self.affine)
        assert stats is not None
        scale, shift = before.along(1, len(stats.gamma))
        divisor = np.where(scale == 0, 1.0, scale)
        mean, variance = (stats.mean - shift) / divisor, stats.variance.clip(0) / divisor**2
        # Rounded first, so that gamma and beta make up for it.
        dtype = self._dtypes[-1]
        require_fit(dtype, mean, variance)
        mean, variance = (a.astype(dtype.numpy()).astype(np.float64) for a in (mean, variance))
        stats = stats._replace(mean=mean, variance=variance)
        if not (variance + stats.epsilon > 0).all():
            raise too_large(dtype)
        scale, shift = whole.along(1, len(mean))
        stats = stats._replace(gamma=scale * stats.deviation, beta=shift + scale * mean)
        return self._with_parameters(stats, whole)

    @property
    def _dtypes(self) -> list[ir.DataType]:
        """The types of a norm's four parameters."""
        return [value.dtype for value in self.node.inputs[1:] if value and value.dtype]

    def _with_parameters(self, stats: NormParameters, affine: Affine) -> "Scaler":
        require_fit(self._dtypes[0], stats.gamma, stats.beta)
        return replace(self, affine=affine, statistics=stats, written=False)


def read_scaler(node: ir.Node) -> Scaler | str | None:
    """The scaler that a node is; or, for a norm that is none, why not."""
    if op(node) == "BatchNormalization":
        return _read_norm(node)
    if op(node) == "Neg" and (dimensions := _float_rank(node.inputs[0])) is not None:
        return Scaler(node, 0, Affine.of(-1.0, 0.0, dimensions))
    for slot in (0, 1):
        if (read := _ARITHMETIC.get((op(node), slot))) is None:
            continue
        x, other = operands(node)[slot], operands(node)[1 - slot]
        if (dimensions := _float_rank(x)) is None or x.const_value is not None:
            continue
        if other.const_value is None or not 0 < other.const_value.size <= MOST_CHANNELS:
            continue
        if (array := constant(other)) is None or _grows(x, array.shape):
            continue
        numbers = array.astype(np.float64)
        if 1 < numbers.size == max(numbers.shape) and np.isnan(numbers).any():
            raise NormfoldError(
                f"Node '{label(node)}' ({node.op_type}) has a constant that is NaN in channel "
                f"{np.isnan(numbers).argmax()}: a NaN parameter or a negative variance. {_ADVICE}"
            )
        with np.errstate(all="ignore"):
            scale, shift = read(numbers)
        if np.isfinite(scale).all() and np.isfinite(shift).all():
            return Scaler(node, slot, Affine.of(scale, shift, dimensions))
    return None


def _float_rank(x: ir.Value | None) -> int | None:
    """The rank of a float tensor; None for any other."""
    return rank(x) if x and x.dtype and x.dtype.is_floating_point() else None


def _grows(x: ir.Value, shape: tuple[int, ...]) -> bool:
    """Whether broadcasting with that shape could give a larger tensor than x."""
    assert x.shape is not None
    pairs = zip(reversed(shape), reversed(x.shape.dims), strict=False)
    return len(shape) > len(x.shape) or any(size != 1 and size != had for size, had in pairs)


def _read_norm(node: ir.Node) -> Scaler | str:
    for role, problem in norm_faults(stored_vectors(node), read_epsilon(node)):
        raise NormfoldError(f"The {role} of norm '{label(node)}' is {problem}. {_ADVICE}")
    if in_training_mode(node):
        return "it is in training mode, and normalises with batch statistics"
    if (stats := read_norm(node)) is None:
        return "its parameters are only known at run time"
    if not stats.gamma.size:
        return "it has no channels"
    if (dimensions := _float_rank(node.inputs[0])) is None:
        return "the rank of its input is not known"
    scale, shift = stats.scale, stats.beta - stats.scale * stats.mean
    shape = (-1, *[1] * (dimensions - 2))
    return Scaler(node, 0, Affine.of(scale.reshape(shape), shift.reshape(shape), dimensions), stats)


def insert_scaler(before: ir.Node, x: ir.Value, affine: Affine, name: str) -> Scaler:
    """A new scaler. A placeholder holds its place, so that it is rounded only if it stays."""
    require_fit(x.dtype, affine.scale, affine.shift)
    node = builder_before(before).op("Identity", x, name=name, like=x).producer()
    assert node is not None
    return Scaler(node, 0, affine, written=False)


def write_scaler(scaler: Scaler) -> None:
    node, x, y, affine = scaler.node, scaler.x, scaler.y, scaler.affine
    graph, name = node.graph, label(node)
    assert graph is not None and x.shape is not None
    if (stats := scaler.statistics) is not None:
        parameters = [
            add_constant(graph, f"{name}.{role}", getattr(stats, role), old.dtype if old else None)
            for role, old in zip(ROLES, node.inputs[1:], strict=True)
        ]
        set_inputs(node, [x, *parameters])
        return
    build = builder_before(node, name)
    if scaler.as_convolution:
        channels = x.shape[1]
        assert isinstance(channels, int)
        scale, shift = affine.along(1, channels)
        kernel = scale.reshape(-1, *[1] * (affine.rank - 1))
        weight = add_constant(graph, f"{name}.weight", kernel, x.dtype)
        bias = add_constant(graph, f"{name}.bias", shift, x.dtype)
        supersede(y, build.op("Conv", x, weight, bias, name=name, like=x, group=channels))
        return
    for op_type, role, numbers, needed in (
        ("Mul", "scale", affine.scale, affine.scales or not affine.shifts),
        ("Add", "shift", affine.shift, affine.shifts),
    ):
        if needed:
            parameter = add_constant(graph, f"{name}.{role}", numbers, x.dtype)
            x = build.op(op_type, x, parameter, like=x)
    supersede(y, x)
