"""Trying the float16 model, and keeping in float32 the ops that spoil it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import onnx_ir as ir

from normfold.converter.parity.draws import may_draw
from normfold.converter.passes.half.arithmetic import total_operations
from normfold.converter.passes.half.casts import fit_and_cast
from normfold.converter.passes.half.context import Narrowing
from normfold.converter.passes.half.fixed_noise import fix_noise, noise_nodes
from normfold.converter.passes.half.measure import sample_runs
from normfold.converter.passes.half.operands import half_inputs, half_outputs, with_inner_nodes
from normfold.converter.passes.half.probes import Probes
from normfold.converter.passes.half.rehearsal import Candidate, Rehearsal, emulated
from normfold.converter.passes.half.report import Fault, Faults
from normfold.converter.passes.half.rounding import Build, Goals, find_sensitive
from normfold.converter.passes.half.switchboard import Switchboard
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph import ops
from normfold.runtime.graph.rounded_activations import rounded_activations, without_rounding
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.values import op
from normfold.runtime.graph.walk import subgraphs
from normfold.runtime.samples.batching import Batch, plan

# Samples get room for unseen data where that is cheap. Real data is further from generated inputs,
# so there room is worth more. Noise need only pass. Float32 nearly throughout is no repair.
_ON_SAMPLES: Goals = ((0.5, 0.1), (0.9, 0.9))
_ON_PROBES: Goals = ((0.5, 0.25), (0.7, 0.25), (0.5, 0.9), (0.9, 0.9))
# A model that misses outright is touchy, and its worst real input can be several times as far off.
_AFTER_A_MISS: Goals = ((0.15, 0.6), (0.25, 0.9), (0.5, 0.9), (0.9, 0.9))
# The trial takes single steps, whose errors add up in a state. If one needs mending, aim low.
_WITH_STATE: Goals = ((0.08, 0.5), (0.15, 0.5))
_ON_NOISE: Goals = ((0.95, 0.9),)

_TINY, _TINY_RUNS = 1e6, 64  # A model of so few operations has few numbers a run, so it needs many.
_CLEAR_PASS = 0.25  # Of the limit. Rounding in other places does not make an error four times this.
_MANY_RUNS = 32  # A second pass over more would cost more than saving the model for the first.
_QUICK_TO_SAVE = 1e9  # Operations; a model with more has too many weights to be saved on a doubt.
# Every format rounds these once, so a model of only these need not be saved to be tried.
_ROUNDED_ONCE = {
    *ops.LINEAR, *ops.MOVES_DATA, *ops.POOLS,
    *"Add Clip GlobalAveragePool Mul ReduceMean Relu Sigmoid Softmax Sub Tanh".split(),
}  # fmt: skip


def mend_rounding(
    model: ir.Model, given: Narrowing, probes: Probes | None, wide: Collection[ir.Node]
) -> tuple[Faults, list[str]]:
    """The nodes that must join those in `wide`, and a warning if no such nodes were found."""
    graph, operations = model.graph, total_operations(model.graph)
    if noise_nodes(graph):
        return _mend_copy(model, fix_noise, given, probes, wide)
    if may_draw(model) or not all(isinstance(value.type, ir.TensorType) for value in graph.outputs):
        return {}, []
    # The least rounding tips activations over to other codes, which is no fault of float16's.
    if rounded_activations(graph):
        return _mend_copy(model, without_rounding, given, probes, wide)
    trial = _Trial(model, given, wide)
    unusual = any(op(node) not in _ROUNDED_ONCE for node in graph)
    in_doubt = bool(given.as_saved and given.checked and unusual and operations < _QUICK_TO_SAVE)
    if given.samples is not None:
        runs = sample_runs(model, given.samples)
        if len(runs) > _MANY_RUNS or not trial.passes_clearly(runs, in_doubt):
            trial.mend(runs, _ON_SAMPLES, "the samples")
    elif probes is not None and probes.noise and (count := given.probe_count(operations)):
        lifelike, noise = (
            [plan(probes.specs, feeds, None).batch(0) for feeds in kind]
            for kind in (probes.lifelike(count), probes.noise if given.checked else [])
        )
        try:
            if not trial.passes_clearly(lifelike + noise, in_doubt):
                if operations < _TINY:
                    many = probes.lifelike(_TINY_RUNS)
                    lifelike = [plan(probes.specs, feeds, None).batch(0) for feeds in many]
                trial.mend(lifelike, _ON_PROBES, "generated inputs")
                trial.mend(noise, _ON_NOISE, "noise")
        except NormfoldError:  # The source does not run on them, which the check will say.
            pass
    return trial.faults, trial.warnings[:1]


def _mend_copy(
    model: ir.Model,
    edit: Callable[[ir.Model], object],
    given: Narrowing,
    probes: Probes | None,
    wide: Collection[ir.Node],
) -> tuple[Faults, list[str]]:
    """Try an edited copy in the model's place."""
    copy = model.clone()
    twins = dict(zip(copy.graph.all_nodes(), model.graph.all_nodes(), strict=True))
    edit(copy)
    kept = {node for node in copy.graph.all_nodes() if twins.get(node) in wide}
    faults, warnings = mend_rounding(copy, given, probes, kept)
    return {twins[node]: fault for node, fault in faults.items() if node in twins}, warnings


def _steps(graph: ir.Graph) -> Iterator[ir.Node]:
    """What can stay float32 on its own. A loop is one step, since it rounds what it carries."""
    for node in graph:
        if op(node) == "If":
            yield from (inner for arm in subgraphs(node) for inner in _steps(arm))
        else:
            yield node


class _Trial:
    def __init__(self, model: ir.Model, given: Narrowing, wide: Collection[ir.Node]) -> None:
        self._model, self._given, self._wide = model, given, with_inner_nodes(wide)
        self._last: tuple[object, Candidate] | None = None
        self.faults: Faults = {}
        self.warnings: list[str] = []

    def passes_clearly(self, batches: Iterable[Batch], as_saved: bool) -> bool:
        rehearsal = Rehearsal(self._model, batches, self._given.tolerances)
        return rehearsal.worst(self._build(as_saved, ()))[0] <= _CLEAR_PASS

    def mend(self, batches: Iterable[Batch], goals: Goals, what: str) -> None:
        rehearsal = Rehearsal(self._model, batches, self._given.tolerances)
        saved = partial(self._build, True)
        if goals is _ON_NOISE and rehearsal.worst(saved(()))[0] > _ON_NOISE[0][0]:
            rehearsal.allow_for_touchiness()
        if goals is _ON_PROBES and rehearsal.worst(saved(()))[0] > 1:
            goals = _AFTER_A_MISS
        if goals is _ON_SAMPLES and state_pairs(self._model):
            needed = rehearsal.worst(saved(()))[0] > goals[0][0]
            goals = (*_WITH_STATE, *goals) if needed else goals
        nodes = [
            node
            for node in _steps(self._model.graph)
            if node not in self._wide and node not in self.faults
            if half_inputs(node) or half_outputs(node) or subgraphs(node)
        ]
        found = find_sensitive(nodes, rehearsal, goals, saved, partial(self._quick, nodes))
        if found.after > 1:
            self.warnings.append(
                f"Rounding to float16 moves the outputs by {found.after:.2g} times the limit on "
                f"{what}, and no set of ops is to blame; convert with --precision fp32."
            )
        reason = f"on {what}, rounding took {found.before:.0%} of the limit, now {found.after:.0%}"
        remedy = "allow more with --tolerance" + (
            "" if self._given.samples else ", or give --inputs"
        )
        self.faults |= dict.fromkeys(found.nodes, Fault(reason, remedy))

    def _quick(self, nodes: list[ir.Node]) -> Build:
        if any(map(subgraphs, self._model.graph)):
            return partial(self._build, False)
        return Switchboard(self._model, nodes)

    def _build(self, saved: bool, kept: Collection[ir.Node]) -> Candidate:
        read_back = self._given.as_saved if saved else None
        chosen = with_inner_nodes([*self._wide, *self.faults, *kept])
        if self._last is None or self._last[0] != (read_back, chosen):
            self._last, copy = None, self._model.clone()
            pairs = zip(self._model.graph.all_nodes(), copy.graph.all_nodes(), strict=True)
            fit_and_cast(copy, {twin for node, twin in pairs if node in chosen}, {})
            self._last = (read_back, chosen), emulated(read_back(copy) if read_back else copy)
        return self._last[1]
