"""Checking a model with state: many steps in a row, in which each model carries its own."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.interfaces import Interfaces, Pairs, in_layout_of
from normfold.converter.parity.trials import Trial, Trials
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows, Runner, Samples, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.pins import recorded_pins
from normfold.runtime.graph.shapes import with_sizes
from normfold.runtime.graph.state import Carry, state_pairs, zeros
from normfold.runtime.graph.values import weights
from normfold.runtime.samples.batching import Batch, Plan, plan_steps
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, row_names
from normfold.runtime.samples.rows import LazyRows
from normfold.runtime.samples.withheld import check_pinned, starting_state

# Float16 loses what is below 2^-11 of a sum. Over this many steps that can add up to six times the
# usual tolerance, so a state that drifts is seen to.
_STEPS = 256
_FEWEST_STEPS = 16
_WORK = 1 << 31  # Weights and input numbers, times steps. A large model gets fewer steps.
_USES_OF_AN_INPUT = 1 << 10  # A rough count of the operations that each input number leads to.


@dataclass(frozen=True)
class CarriedPairs:
    """The pairs that each model carries: its own state, and what is state in the other."""

    reference: Mapping[str, str]
    candidate: Mapping[str, str]

    def __bool__(self) -> bool:
        return bool(self.reference or self.candidate)


def find_stream(interfaces: Interfaces, reference: ir.Model, candidate: ir.Model) -> CarriedPairs:
    ours, theirs = state_pairs(reference), state_pairs(candidate)
    forward = [_partners(interfaces.inputs), _partners(interfaces.outputs)]
    back = [{other: name for name, other in names.items()} for names in forward]
    return CarriedPairs(_renamed(theirs, *back) | ours, _renamed(ours, *forward) | theirs)


def _partners(pairs: Pairs) -> dict[str, str]:
    return {spec.name: other.name for spec, other in pairs if other is not None}


def _renamed(
    pairs: Mapping[str, str], inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> dict[str, str]:
    return {inputs[a]: outputs[b] for a, b in pairs.items() if a in inputs and b in outputs}


def _sized(interfaces: Interfaces) -> list[TensorSpec]:
    """The reference's inputs, with the sizes that the candidate fixes."""
    return [
        spec if other is None else with_sizes(spec, in_layout_of(spec, other))
        for spec, other in interfaces.inputs
    ]


def read_inputs(
    interfaces: Interfaces,
    reference: ir.Model,
    candidate: ir.Model,
    inputs: SampleSource,
    images: ImageOptions | None,
) -> Samples:
    """The samples of a comparison. With state, each input has one entry a step, and each state's
    entries are all its starting value."""
    carried = find_stream(interfaces, reference, candidate).reference
    free = [pair for pair in interfaces.inputs if pair[0].name not in carried]
    check_pinned(inputs, recorded_pins(reference) | recorded_pins(candidate), len(free))
    samples = replace(interfaces, inputs=free).read(inputs, images)
    if not carried:
        return samples
    states = [spec for spec in _sized(interfaces) if spec.name in carried]
    runs = plan_steps([spec for spec in _sized(interfaces) if spec.name not in carried], samples)
    steps: dict[str, Rows] = {name: _by_step(runs, name) for name in samples}
    starts = {s.name: zeros(s) for s in states} | starting_state(inputs, states, len(free))
    return steps | {name: np.broadcast_to(a, (len(runs), *a.shape)) for name, a in starts.items()}


def _by_step(runs: Plan, name: str) -> LazyRows:
    alone = replace(runs, steps={name: runs.steps[name]})
    first, files = alone.batch(0).feeds[name], row_names(runs.samples)
    return LazyRows(
        (len(runs), *first.shape),
        first.dtype,
        lambda picked: np.stack([alone.batch(step).feeds[name] for step in picked]),
        files and files[:: max(runs.size, 1)],
    )


def with_states(
    interfaces: Interfaces, reference: ir.Model, candidate: ir.Model, samples: Samples
) -> Samples:
    """Samples from `read_inputs`, with the state that the reference has at each step.

    Each step is then a sample on its own, as the passes want them. The states wait on disk.
    """
    if not (carried := find_stream(interfaces, reference, candidate).reference):
        return samples
    states = {name: _on_disk(samples[name]) for name in carried}
    run, carry = exact_runner(reference), Carry(carried, {})
    for step in range(len(next(iter(states.values())))):
        given = {name: np.array(rows[step : step + 1][0]) for name, rows in samples.items()}
        feeds = carry.fed(interfaces.feeds(given)[0])
        for name, rows in states.items():
            rows[step] = feeds[name]
        carry.keep(feeds, run(feeds))
    return {**samples, **states}


def _on_disk(like: Rows) -> Array:
    with tempfile.TemporaryFile() as file:  # The mapping outlives it.
        return np.memmap(file, like[:1].dtype, "w+", shape=like.shape)


def as_steps(trials: Trials, stream: CarriedPairs, reference: ir.Model) -> Trials:
    """The trials over and over, until there are enough steps for drift to show.

    Generated ones start from a state of zeros, and their numbers are shuffled for each step.
    """
    if not (stream and len(trials)):
        return trials
    numbers = sum(array.size for array in trials.batch(0).feeds.values())
    work = sum(tensor.size for tensor in weights(reference)) + _USES_OF_AN_INPUT * numbers
    count = max(int(np.clip(_WORK // max(work, 1), _FEWEST_STEPS, _STEPS)), len(trials))

    def step(index: int) -> Batch:
        feeds = dict(trials.batch(index % len(trials)).feeds)
        rng = np.random.default_rng(index)
        for name, array in feeds.items() if trials.generated else ():
            if name in stream.reference:
                feeds[name] = np.zeros_like(array)
            elif array.dtype.kind == "f":
                feeds[name] = rng.permutation(array.ravel()).reshape(array.shape)
        return Batch(feeds, 1, 0)

    samples = count if trials.generated else trials.samples
    return replace(trials, samples=samples, firsts=range(count), batch=step, expected=())


def follow(
    reference: Runner, stream: CarriedPairs, steps: Iterable[Trial], trials: Trials
) -> Iterator[tuple[Trial, Tensors]]:
    """Each step with the reference's own state, and its outputs.

    Steps that the user did not give end where the reference cannot go on, as when a cache is full.
    """
    carry, given = Carry(stream.reference, {}), 1 if trials.generated else trials.samples
    for step in steps:
        step = replace(step, reference=carry.fed(step.reference))
        try:
            outputs = reference(step.reference)
        except NormfoldError:
            if step.first < given:
                raise
            return
        finite = all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f")
        if step.first >= given and not finite:
            return
        carry.keep(step.reference, outputs)
        yield step, outputs


def describe_steps(trials: Trials) -> str:
    again = ", going through the samples again" * (len(trials) > trials.samples)
    return f"Each model carried its own state, for up to {len(trials)} steps in a row{again}."
