"""The passes over a tile, each compiled alone for one type, walk and neuron when first needed.

With d = x - centre and z = d * scale + shift:

    moments    Σ d, Σ d²
    normalise  out = f(z)
    sums       Σ g, Σ g d, and for PReLU Σ dy min(z, 0)       where g = dy f′(z)
    gradient   out = g * scale + d * tilt + offset

Each function gives the address of the machine code.
"""

import functools

from normfold.runtime.graph.neurons import NEURONS, SLOPE_DERIVATIVE
from normfold.runtime.layer.kernels.cpu import channels
from normfold.runtime.layer.kernels.cpu.formulas import Traced, formula
from normfold.runtime.layer.kernels.cpu.job import Job, Specialty, Tile
from normfold.runtime.layer.kernels.cpu.sweeps import Terms, sum_up, write_out
from normfold.runtime.layer.kernels.cpu.tracing import Address, Emitter, Whole


def _read(tile: Tile, tensor: Address, at: Whole, live: Whole | None) -> Traced:
    (tensor + at + tile.ahead).prefetch()
    return (tensor + at).load(live)


def _kept(values: Traced, live: Whole | None) -> Traced:
    return values if live is None else values.choose(live.first_lanes(), values, 0.0)


class _Fused:
    """The neuron, with the names of the terms that z and it need."""

    def __init__(self, tile: Tile) -> None:
        self.names = ("centre", "scale", "shift", "a")[: 3 if tile.kind.flat else 4]
        self._row = NEURONS[tile.kind.neuron]
        self._numbers = {name: tile.job.number(name).resized(tile.working) for name in "bc"}

    def __call__(self, column: str, terms: Terms, z: Traced) -> Traced:
        a = terms.get("a") or z.like(0.0)
        return formula(getattr(self._row, column), z, a=a, **self._numbers)


@functools.cache
def moments(kind: Specialty) -> int:
    def summand(terms: Terms, at: Whole, live: Whole | None, sums: list[Traced]) -> list[Traced]:
        d = _kept(_read(tile, tile.x, at, live) - terms["centre"], live).resized(8)
        return [sums[0] + d, d.fma(d, sums[1])]

    tile = Tile(kind)
    channels.set_pivots(tile)
    channels.clear_sums(tile, 2)
    sum_up(tile, ["centre"], summand, 2, 8)
    channels.gather_sums(tile, 2)
    channels.finish_moments(tile)
    return tile.code.compiled()


@functools.cache
def normalise(kind: Specialty) -> int:
    def outcome(terms: Terms, at: Whole, live: Whole | None) -> Traced:
        d = _read(tile, tile.x, at, live) - terms["centre"]
        return neuron("formula", terms, d.fma(terms["scale"], terms["shift"]))

    neuron = _Fused(tile := Tile(kind))
    channels.set_terms(tile, neuron.names)
    write_out(tile, neuron.names, outcome)
    return tile.code.compiled()


@functools.cache
def sums(kind: Specialty) -> int:
    def summand(terms: Terms, at: Whole, live: Whole | None, sums: list[Traced]) -> list[Traced]:
        d = _kept(_read(tile, tile.x, at, live) - terms["centre"], live)
        z, dy = d.fma(terms["scale"], terms["shift"]), _read(tile, tile.dy, at, live)
        g = _kept(dy * neuron("derivative", terms, z), live)
        by_slope = [dy.fma(formula(SLOPE_DERIVATIVE, z), total) for total in sums[2:]]
        return [sums[0] + g, g.fma(d, sums[1]), *by_slope]

    neuron, rows = _Fused(tile := Tile(kind)), 3 if kind.neuron == "prelu" else 2
    channels.set_terms(tile, neuron.names)
    channels.clear_sums(tile, rows)
    sum_up(tile, neuron.names, summand, rows, tile.working)
    channels.gather_sums(tile, rows)
    channels.finish_gradients(tile, rows)
    return tile.code.compiled()


@functools.cache
def gradient(kind: Specialty) -> int:
    def outcome(terms: Terms, at: Whole, live: Whole | None) -> Traced:
        d, scale = _read(tile, tile.x, at, live) - terms["centre"], terms["scale"]
        z = d.fma(scale, terms["shift"])
        g = _read(tile, tile.dy, at, live) * neuron("derivative", terms, z)
        dx = g.fma(scale, d.fma(terms["tilt"], terms["offset"])) if kind.training else g * scale
        return dx + (tile.out + at).load(live) if kind.add else dx

    neuron = _Fused(tile := Tile(kind))
    names = (*neuron.names, "tilt", "offset") if kind.training else neuron.names
    channels.set_terms(tile, names)
    write_out(tile, names, outcome)
    return tile.code.compiled()


@functools.cache
def merged_moments() -> int:
    code = Emitter(1)
    channels.merge_moments(Job(code, *code.arguments))
    return code.compiled()


@functools.cache
def merged_sums(prelu: bool) -> int:
    code = Emitter(1)
    channels.merge_gradients(Job(code, *code.arguments), 3 if prelu else 2)
    return code.compiled()
