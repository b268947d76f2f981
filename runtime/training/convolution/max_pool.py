"""MaxPool over planes, with its winners, which ONNX Runtime finds one number at a time."""

import functools
import math

import onnx_ir as ir
from llvmlite import ir as llvm

from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import attribute, fixed_shape, operands
from normfold.runtime.graph.windows import read_window
from normfold.runtime.layer.kernels.cpu.formulas import INT32, LANES, Traced, call
from normfold.runtime.layer.kernels.cpu.tracing import INT64, Address, Emitter, Mutable, Whole
from normfold.runtime.training.convolution.kernels import ARGUMENTS
from normfold.runtime.training.convolution.script import Script
from normfold.runtime.training.convolution.workshop import Stage, Workshop
from normfold.runtime.training.executor import Call
from normfold.runtime.training.rules.windows import read_geometry
from normfold.runtime.training.tape import Grads, Tape

LEAST_POOLED = 1 << 21
"""Numbers in a batch. Fewer do not repay the compiling."""

_Pair = tuple[int, int]


def suits(node: ir.Node, chunks: int) -> bool:
    """A winner's place in its plane is kept as a float, which must be exact."""
    x, (y, *indices) = operands(node)[0], node.outputs
    sizes, window = fixed_shape(x) or (), read_window(node)
    if len(sizes) != 4 or indices or y.dtype != ir.DataType.FLOAT or not fixed_shape(y):
        return False
    if chunks * math.prod(sizes) < LEAST_POOLED or math.prod(sizes[2:]) > 1 << 24:
        return False
    g = read_geometry(node, x, y, window.kernel)
    # Runtimes disagree on these: a window with nothing in it, and SAME with dilations.
    vague = (g.after > g.reach).any() or (window.is_same and max(window.dilations) > 1)
    return not vague and math.prod(window.kernel) <= 25 and max(window.strides) <= 2


class FusedPool:
    def __init__(self, node: ir.Node, shop: Workshop) -> None:
        kernel = attribute(node, "kernel_shape", ())
        self._shop, self._window = (
            shop,
            read_geometry(node, operands(node)[0], node.outputs[0], kernel),
        )

    def forward(self) -> Call:
        g = self._window

        def plan(x: Array, y: Array, *winners: Array) -> list[Stage]:
            window = (tuple(part.tolist()) for part in (g.kernel, g.strides, g.dilations))
            kernel = _maxima(*window, bool(winners))

            def write(script: Script, n: int) -> None:
                found = winners[0][n] if winners else 0
                script.call(kernel, x[n], y[n], found, len(x[n]), *g.wide, *g.narrow, *g.before)

            return [self._shop.stage(len(x), write)]

        return self._shop.call({}, plan)

    def rule(self, calls: dict[ir.Node, Call], t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
        """The forward node is made to record its winners, so that its input need not be kept."""

        def plan(winners: Array, dy: Array, dx: Array) -> list[Stage]:
            def write(script: Script, n: int) -> None:
                script.clear(dx[n])
                script.call(_scattering(), winners[n], dy[n], dx[n], *dy.shape[1:], dx.shape[2])

            return [self._shop.stage(len(dy), write)]

        node.resize_outputs(2)
        y, winners = node.outputs
        winners.name, winners.type, winners.shape = t.unique(t.scope), y.type, y.shape
        dx = t.op("PoolGradient", winners, dy)
        calls[t.nodes[-1]] = self._shop.call({}, plan)
        return (dx,)


@functools.cache
def _maxima(kernel: _Pair, strides: _Pair, dilations: _Pair, record: bool) -> int:
    code = Emitter(ARGUMENTS)
    x, y, winners = (code.address(argument, 4) for argument in code.arguments[:3])
    planes, height, width, rows, columns, top, left = code.arguments[3:10]
    zeros, step = code.zeros(4), strides[1]
    lanes = Traced(code.builder, zeros.value.type([float(step * lane) for lane in range(LANES)]))
    for plane in code.range(0, planes):
        for row in code.range(0, rows):
            for column in code.range(0, columns, LANES):
                best, winner = Mutable(zeros.like(-math.inf)), Mutable(zeros)
                for down in range(0, kernel[0] * dilations[0], dilations[0]):
                    line = row * strides[0] + down - top
                    with code.when(line > -1), code.when(line < height):
                        for across in range(0, kernel[1] * dilations[1], dilations[1]):
                            first = column * step + across - left
                            start = x + (plane * height + line) * width
                            taps = _taps(start, first, width, step)
                            place = (line * width + first).as_lanes().resized(4) + lanes
                            winner.set(place.choose(taps > best.get(), place, winner.get()))
                            best.set(taps.choose(taps > best.get(), taps, best.get()))
                at = (plane * rows + row) * columns + column
                live = (columns - column).at_most(LANES)
                (y + at).store(best.get(), live)
                if record:
                    (winners + at).store(winner.get(), live)
    return code.compiled()


def _taps(line: Address, first: Whole, width: Whole, step: int) -> Traced:
    """line[first + step·lane], with −∞ outside the line."""
    builder, parts = line.builder, []
    vector = llvm.VectorType(llvm.FloatType(), LANES)
    for part in range(step):
        start = first + part * LANES
        before = Whole(builder, builder.neg(start.value)).first_lanes()
        inside = builder.and_((width - start).first_lanes(), builder.not_(before))
        arguments = (line + start).value, INT32(4), inside, vector([-math.inf] * LANES)
        parts.append(call(builder, f"llvm.masked.load.v{LANES}f32.p0", vector, *arguments))
    picks = llvm.VectorType(INT32, LANES)([step * lane for lane in range(LANES)])
    return Traced(builder, builder.shuffle_vector(parts[0], parts[-1], picks))


@functools.cache
def _scattering() -> int:
    code = Emitter(ARGUMENTS)
    winners, dy, dx = (code.address(argument, 4) for argument in code.arguments[:3])
    planes, narrow, wide = code.arguments[3:6]
    for plane in code.range(0, planes):
        for at in code.range(plane * narrow, (plane + 1) * narrow):
            winner = code.builder.load((winners + at).value, typ=llvm.FloatType())
            place = dx + plane * wide + Whole(code.builder, code.builder.fptosi(winner, INT64))
            place.store_first(place.broadcast() + (dy + at).broadcast())
    return code.compiled()
