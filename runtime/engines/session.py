"""A loaded model, whatever its format and engine, that runs any number of samples."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress, Runner, Samples
from normfold.runtime.engines import ort
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.interface import (
    TensorSpec,
    class_names,
    input_specs,
    output_specs,
    shape_fits,
)
from normfold.runtime.graph.pins import Pin, recorded_pins
from normfold.runtime.graph.shape_limits import ShapeLimits
from normfold.runtime.graph.state import zeros
from normfold.runtime.graph.suppression import SAMPLE, Suppression
from normfold.runtime.samples.batching import Batch, Plan, fixed_rows, plan, plan_steps
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples
from normfold.runtime.samples.withheld import check_pinned, starting_state

_BATCH_BYTES = 4 << 20  # Of one input or output, in one run of a model whose batch size is free.
_BATCH_ROWS = 256

THRESHOLDS = ("normfold.iou_threshold", "normfold.confidence_threshold")
"""The feeds through which a detector's engine is given other thresholds than the file's."""


@dataclass(frozen=True)
class Session:
    """`engine` says in words what runs the model; `emulated` is true where that only imitates
    the engine that the file is meant for, and `half` where it computes in float16.

    `state` has what a package with state now holds, by name. It is no input or output.
    """

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    engine: str
    emulated: bool
    classes: list[str] | list[int] | None
    half: bool
    _execute: Runner
    _limits: Mapping[str, ShapeLimits] = field(default_factory=dict)
    """Of the inputs whose first axis is flexible, and so takes only some sizes."""
    suppression: Suppression | None = None
    """A detector's last stage. Its first two outputs then have a row for each detection."""

    def __repr__(self) -> str:
        inputs, outputs = ("; ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        classes = f", {len(self.classes):,} classes" if self.classes else ""
        return f"<Session ({inputs}) -> ({outputs}){classes}, on {self.engine}>"

    def with_thresholds(
        self, *, iou: float | None = None, confidence: float | None = None
    ) -> "Session":
        """The same detector with other thresholds. Nothing is loaded again."""
        if iou is None and confidence is None:
            return self
        if self.suppression is None:
            raise NormfoldError("The two thresholds are for a detector, and this model is none.")
        stage = self.suppression.overridden(iou, confidence)
        numbers = map(np.array, (stage.iou_threshold, stage.confidence_threshold))
        given = dict(zip(THRESHOLDS, numbers, strict=True))
        return replace(self, suppression=stage, _execute=lambda x: self._execute({**given, **x}))

    state: dict[str, Array] = field(default_factory=dict, compare=False)
    _states: Sequence[TensorSpec] = ()
    _pins: Mapping[str, Pin] = field(default_factory=dict)
    _check_images: Callable[[Samples, ImageOptions], None] | None = None

    def reset(self) -> None:
        """Set the state to zeros, as for a new stream. A model without state has nothing to do."""
        self.state.update({spec.name: zeros(spec) for spec in self._states})

    def run(
        self,
        inputs: SampleSource,
        progress: Progress | None = None,
        images: ImageOptions | None = None,
    ) -> dict[str, Array]:
        """Outputs by name. Samples are stacked on the batch axis, whatever size the model fixes.

        An input may also be a PIL image or a list of them, which `images` describes. Without its
        scaling, 0 to 1 is used, unless the network's norms contradict that.
        """
        if progress is None and images is None and type(inputs) is dict and self._takes(inputs):
            return self._execute(inputs)
        samples = take_samples(self, inputs, images)
        if self._check_images is not None:
            self._check_images(samples, images or ImageOptions())
        results = list(stream(self, plan_runs(self, samples), progress))
        if len(results) == 1:
            return results[0]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _takes(self, feeds: Samples) -> bool:
        return len(feeds) == len(self.inputs) and all(
            type(array := feeds.get(spec.name)) is np.ndarray
            and array.dtype == spec.dtype
            and shape_fits(array.shape, spec.shape)
            and (spec.name not in self._limits or self._limits[spec.name].allow(array.shape))
            for spec in self.inputs
        )

    def _run_batch(self, runs: Plan, batch: Batch) -> dict[str, tuple[Array, bool]]:
        """Each output without its padding, and whether it has a batch axis."""
        outputs = self._execute(batch.feeds)
        batched = {
            name: bool(batch.size) and a.shape[:1] == (batch.size,) for name, a in outputs.items()
        }
        if batch.count < batch.size:
            # Padding is harmless only if other padding gives the same answers.
            feeds = dict(batch.feeds)
            for name in (name for name, step in runs.steps.items() if step == batch.size):
                feeds[name] = feeds[name].copy()
                feeds[name][batch.count :] = 0
            others = self._execute(feeds)
            for name, array in outputs.items():
                kept = slice(batch.count) if batched[name] else ...
                if not _same(array[kept], others[name][kept]):
                    raise NormfoldError(
                        f"Output '{name}' depends on all {batch.size} samples of the model's fixed "
                        f"batch, so give a multiple of {batch.size}, not {runs.count}."
                    )
                outputs[name] = array[kept]
        return {name: (array, batched[name]) for name, array in outputs.items()}


def take_samples(
    session: Session, inputs: SampleSource, images: ImageOptions | None = None
) -> Samples:
    """The samples of the next runs. If they hold a state, its first entry replaces the present."""
    check_pinned(inputs, session._pins, len(session.inputs))
    samples = read_samples(inputs, session.inputs, images)
    if session._states:
        session.state.update(starting_state(inputs, session._states, len(session.inputs)))
    return samples


def stream(
    session: Session, runs: Plan, progress: Progress | None = None
) -> Iterator[dict[str, Array]]:
    """Each run's outputs. Joined on their first axis, they are what `Session.run` returns."""
    shapes: dict[str, tuple[int, ...]] = {}
    for done, batch in enumerate(runs, start=1):
        outputs = session._run_batch(runs, batch)
        lists = [spec.name for spec in session.outputs[:2]] if session.suppression else []
        if len(runs) > 1:
            if lists:
                outputs[SAMPLE] = np.full(len(outputs[lists[0]][0]), done - 1), True
            for name, (array, batched) in outputs.items():
                batched = batched or name in lists
                outputs[name] = (array := array if batched else array[None]), batched
                if shapes.setdefault(name, array.shape[1:]) != array.shape[1:]:
                    raise NormfoldError(
                        f"Output '{name}' changes its shape from sample to sample; "
                        "run one at a time."
                    )
        yield {name: array for name, (array, _) in outputs.items()}
        if progress is not None:
            progress(min(done * max(runs.size, 1), runs.count), runs.count)


def plan_runs(session: Session, samples: Samples, size: int | None = None) -> Plan:
    """Cut the samples into runs; a free first axis is cut only if its rows are independent."""
    if session._states:  # Each run changes the state, so none may be made as a test.
        return plan_steps(session.inputs, samples)
    shapes: list[Sequence[object]] = [rows.shape for rows in samples.values()]
    shapes += [spec.shape for spec in session.outputs if spec.shape]
    row = max((math.prod(n for n in s[1:] if isinstance(n, int)) for s in shapes), default=1)
    size = size or int(np.clip(_BATCH_BYTES // (4 * max(row, 1)), 1, _BATCH_ROWS))
    whole, allowed = plan(session.inputs, samples, None), _allowed_rows(session, samples)
    size = allowed[max(bisect.bisect_right(allowed, min(size, whole.count)) - 1, 0)]
    runs = _plan_of(session, samples, size)
    if len(runs) == len(whole) or len(allowed) == 1:
        return runs
    return runs if _rows_are_independent(session, samples, *allowed[:2]) else whole


def _allowed_rows(session: Session, samples: Samples) -> Sequence[int]:
    """The sizes that a free first axis may have, in order."""
    for name, limits in session._limits.items():
        if limits.choices:
            rest = list(samples[name].shape[1:])
            fitting = {shape[0] for shape in limits.choices if shape[1:] == rest}
            return sorted(fitting) or limits.default[:1]
        low, high = limits.ranges[0]
        return range(max(low, 1), high + 1 if high >= 0 else 2**31)
    return range(1, 2**31)


def _plan_of(session: Session, samples: Samples, size: int) -> Plan:
    """A first axis that takes only some sizes counts as fixed, so that a short run is padded."""
    specs = [
        replace(spec, shape=(size, *spec.shape[1:]))
        if spec.shape and spec.name in session._limits
        else spec
        for spec in session.inputs
    ]
    return plan(specs, samples, size)


def _rows_are_independent(session: Session, samples: Samples, few: int, more: int) -> bool:
    """Whether the last `few` rows of a run of `more` give the same on their own."""
    if any(fixed_rows(spec) or spec.shape == () for spec in session.outputs):
        return False
    try:
        runs = _plan_of(session, samples, more)
        feeds = runs.batch(0).feeds
        last = {n: a[-few:] if runs.steps[n] == more else a for n, a in feeds.items()}
        together, alone = session._execute(feeds), session._execute(last)
    except NormfoldError:
        return False
    return all(a.shape[:1] == (more,) and _same(a[-few:], alone[n]) for n, a in together.items())


def _same(a: Array, b: Array) -> bool:
    """Equal but for rounding, which may differ with the batch size."""
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    size = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return np.allclose(a, b, rtol=0, atol=1e-3 * size, equal_nan=True)


def session_of(
    model: ir.Model, execute: Runner, engine: str, emulated: bool = False, half: bool = False
) -> Session:
    """`half` is for an engine that computes in float16 whatever the model stores."""
    inputs, outputs, half = input_specs(model), output_specs(model), half or uses_half(model)
    return Session(
        inputs,
        outputs,
        engine,
        emulated,
        class_names(model),
        half,
        execute,
        _pins=recorded_pins(model),
    )


def exact_session(model: ir.Model, *, rounding: bool) -> Session:
    """The model as written; with `rounding`, float16 is emulated rather than run as float32."""
    emulated = rounding and uses_half(model)
    engine = "ONNX Runtime, optimisations off" + (", float16 emulated" if emulated else "")
    return session_of(model, ort.exact_runner(model, rounding=rounding), engine, emulated)
