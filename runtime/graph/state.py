"""State: an input that each run takes from an output of the run before, and that starts at zeros.

In the graph both stay what they are, so that a run depends on its feeds alone. Only the record
says which pairs a file keeps to itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.interface import TensorSpec

STATE = Record("normfold.state", 1)


def stored_pairs(metadata: Mapping[str, str]) -> dict[str, str]:
    pairs = STATE.load(metadata, lambda fields: {k: str(v) for k, v in fields["pairs"].items()})
    return pairs or {}


def state_pairs(model: ir.Model) -> dict[str, str]:
    """The name of each input that is state, and of the output that holds its next value."""
    return stored_pairs(model.metadata_props)


def mark_state(model: ir.Model, pairs: Mapping[str, str]) -> None:
    model.metadata_props.pop(STATE.key, None)
    if pairs:
        model.metadata_props.update(STATE.dump({"pairs": dict(pairs)}))


def zeros(spec: TensorSpec) -> Array:
    return np.zeros([size for size in spec.shape or () if isinstance(size, int)], spec.dtype)


@dataclass
class Carry:
    """Hands state on between the runs of one model. `held` is what the next run is to be fed."""

    pairs: Mapping[str, str]
    held: dict[str, Array]

    def fed(self, feeds: Tensors) -> dict[str, Array]:
        return {**feeds, **self.held}

    def keep(self, feeds: Tensors, outputs: Tensors) -> None:
        """Take the next state from a run. An engine may return float16 as float32."""
        for name, output in self.pairs.items():
            self.held[name] = outputs[output].astype(feeds[name].dtype, copy=False)
