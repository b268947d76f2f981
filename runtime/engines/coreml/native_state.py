"""Core ML's `MLState`, behind runs that take and return the state like any other tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.coreml.lending import lent
from normfold.runtime.graph.interface import TensorSpec


class NativeState:
    """`specs` are the inputs that are state, if any, and `pairs` names the output of each."""

    def __init__(self, runtime: Any, specs: Sequence[TensorSpec], pairs: Mapping[str, str]) -> None:
        self._runtime, self._specs, self._pairs = runtime, specs, pairs
        self._state = runtime.make_state() if specs else None

    def predict(self, given: Mapping[str, Any], feeds: Tensors) -> tuple[Any, dict[str, Array]]:
        """Core ML's results for the inputs `given`, and the state that follows that in `feeds`."""
        if self._state is None:
            return self._runtime.predict(given), {}
        # Copies, since the bridge wants buffers that it may write to. It takes no float16.
        held = [np.array(feeds[s.name], np.float32, order="C", ndmin=1) for s in self._specs]
        with lent(held):
            for spec, array in zip(self._specs, held, strict=True):
                self._state.write_state(spec.alias or spec.name, array)
            results = self._runtime.predict(given, self._state)
        following = {}
        for spec in self._specs:
            array = np.array(self._state.read_state(spec.alias or spec.name), np.float32)
            following[self._pairs[spec.name]] = array.reshape(feeds[spec.name].shape)
        return results, following
