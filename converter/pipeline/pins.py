"""Pinning a source's inputs: as the user asks, or as a saved file says that they were."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.pinning import pin_inputs, resolve_pins
from normfold.converter.pipeline.settings import Settings
from normfold.converter.sources.source import Source
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.interface import describe, input_specs
from normfold.runtime.graph.pins import Pin, describe_pins, recorded_pins
from normfold.runtime.graph.shapes import as_shapes


def pin_as_asked(source: Source, settings: Settings) -> tuple[Source, Settings]:
    """The source without its pinned inputs, and the settings that are left to apply to it."""
    if not settings.pin:
        return source, settings
    shapes = as_shapes(settings.shape)
    pins = resolve_pins(source.model, settings.pin, shapes)
    left = {name: shape for name, shape in shapes.items() if name not in {*pins, *settings.pin}}
    note = f"Pinned, and no longer among the inputs: {describe_pins(pins)}."
    source = replace(_pinned(source, pins), notes=[*source.notes, note])
    return source, replace(settings, pin=None, shape=left)


def pin_as_recorded(reference: Source, candidate: ir.Model) -> Source:
    """The reference with the values that the candidate has frozen, for the inputs that it has."""
    recorded = recorded_pins(candidate)
    specs = [describe(value) for value in reference.model.graph.inputs] if recorded else []
    wanted = {spec.name: recorded[spec.name] for spec in specs if spec.name in recorded}
    if not wanted:
        return reference
    # Resolved again, so that a pin which does not suit this reference is refused.
    numbers = {name: pin.array() for name, pin in wanted.items()}
    shapes = {name: [n or 0 for n in p.shape] for name, p in wanted.items() if None not in p.shape}
    return _pinned(reference, resolve_pins(reference.model, numbers, shapes))


def _pinned(source: Source, pins: Mapping[str, Pin]) -> Source:
    """The source's own framework still takes every input, so it is fed the pinned ones."""
    dtypes = {spec.name: spec.dtype for spec in input_specs(source.model) if spec.name in pins}
    pin_inputs(source.model, pins)
    if (run := source.reference) is None:
        return source
    model = source.model.clone()
    others = list(model.graph.outputs)
    model.graph.outputs[:] = [v for node in model.graph for v in node.outputs if v.name in dtypes]
    discard(others)
    pinned = exact_runner(model)

    def reference(feeds: Tensors) -> dict[str, Array]:
        held = {name: np.asarray(array, dtypes[name]) for name, array in pinned(feeds).items()}
        return run({**feeds, **held})

    return replace(source, reference=reference)
