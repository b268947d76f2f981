"""Inputs that were frozen into a model, and the record of them that its file keeps."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array

PINS = Record("normfold.pins", 1)

_SHOWN = 6


@dataclass(frozen=True)
class Pin:
    """`numbers` fill an input of this `shape`, in which None is a size that another input sets."""

    numbers: tuple[float, ...]
    shape: tuple[int | None, ...]

    def array(self) -> Array:
        """The numbers, in a shape that broadcasts to the input's: along its last axis, or whole."""
        whole = len(self.numbers) not in (1, *self.shape[-1:])
        shape = [size or 1 for size in self.shape] if whole else [len(self.numbers)]
        return np.reshape(self.numbers, shape if self.shape else ())

    def __str__(self) -> str:
        shown = (f"{n:g}" if isinstance(n, float) else str(int(n)) for n in self.numbers[:_SHOWN])
        return ",".join(shown) + (",..." if len(self.numbers) > _SHOWN else "")


def recorded_pins(model: ir.Model) -> dict[str, Pin]:
    found = PINS.load(
        model.metadata_props,
        lambda fields: {
            name: Pin(tuple(n + 0 for n in pin["numbers"]), tuple(pin["shape"]))
            for name, pin in fields["inputs"].items()
        },
    )
    return found or {}


def record_pins(model: ir.Model, pins: Mapping[str, Pin]) -> None:
    """Add to the pins that the model has."""
    every = {**recorded_pins(model), **pins}
    model.metadata_props.update(PINS.dump({"inputs": {n: asdict(p) for n, p in every.items()}}))


def describe_pins(pins: Mapping[str, Pin]) -> str:
    return ", ".join(f"'{name}' = {pin}" for name, pin in pins.items())
