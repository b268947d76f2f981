"""Running a graph over a batch: our own calls see all of it, ONNX Runtime one chunk at a time.

The graph is cut at the calls, and each stretch between two is a session. The graph's shapes are
those of one chunk, so a model with a fixed batch size runs unchanged, whatever the batch. Chunks
run side by side on our threads, which leaves no pool of ONNX Runtime's to spin against the
kernels. Every tensor that outlives its stretch has a fixed place, bound once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import open_session, run_failure, session_options
from normfold.runtime.graph.values import IR_VERSION
from normfold.runtime.graph.walk import reads
from normfold.runtime.training.buffers import Buffer, allocate, return_freed_memory
from normfold.runtime.training.tape import shape
from normfold.runtime.training.workers import Workers

_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Call:
    """`run` takes the arrays of its node's inputs, less the shared ones, then those of its outputs
    that are read, then any `scratch` that it asks for, in floats. `in_place`, the output may be
    an input's very array."""

    run: Callable[..., None]
    scratch: int = 0
    in_place: bool = True


@dataclass(frozen=True)
class Phase:
    """The caller fills `inputs` before it runs and may read `outputs` until the next one does."""

    inputs: Sequence[ir.Value]
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]


@dataclass(eq=False)
class _Stretch:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)


class Executor:
    """`shared` arrays are read by every chunk as they are at that time. Each value in `totals`
    is summed over the chunks into its array. All other arrays are [chunk, *the value's shape].
    """

    def __init__(
        self,
        phases: Sequence[Phase],
        opsets: Mapping[str, int],
        chunks: int,
        calls: Mapping[ir.Node, Call],
        shared: Mapping[ir.Value, Array],
        totals: Mapping[ir.Value, Array],
    ) -> None:
        self._opsets, self._chunks, self._calls = opsets, chunks, calls
        self._shared, self._totals = shared, totals
        self._workers = Workers(chunks)
        self._buffers: dict[ir.Value, Buffer] = {}
        steps = [_cut(phase.nodes, calls) for phase in phases]
        self._place(phases, steps)
        _offer_new_arena()
        self._phases = [[self._compile(step) for step in part] for part in steps]
        _offer_new_arena()  # Now the first belongs to these sessions alone, and goes with them.
        return_freed_memory()

    def __getitem__(self, value: ir.Value) -> Array:
        return self._buffers[value].array

    def run(self, phase: int) -> None:
        for step in self._phases[phase]:
            step()

    def _place(self, phases: Sequence[Phase], steps: Sequence[Sequence[_Stretch]]) -> None:
        """Find what each step must hand on, and for how long, and give it memory."""
        timeline: list[_Stretch] = []
        born: dict[ir.Value, int] = {}
        last: dict[ir.Value, int] = {}
        for phase, part in zip(phases, steps, strict=True):
            timeline.append(_Stretch([], []))  # The caller's turn.
            for value in phase.inputs:
                born[value] = last[value] = len(timeline) - 1
            for step in part:
                last |= dict.fromkeys(step.inputs, len(timeline))
                born |= {value: len(timeline) for node in step.nodes for value in node.outputs}
                timeline.append(step)
            last |= dict.fromkeys(phase.outputs, len(timeline))

        for value, time in born.items():
            if value not in last and value not in self._totals:
                continue
            step = timeline[time]
            step.outputs.append(value)
            # A total has a running sum and a scratch array for each worker.
            lead = (self._workers.count, 2) if value in self._totals else (self._chunks,)
            sizes = (*lead, *shape(value))
            assert value.dtype is not None
            buffer = Buffer(sizes, value.dtype.numpy(), time, time)
            if step.nodes and (call := self._calls.get(step.nodes[0])) and call.in_place:
                spent = (self._buffers.get(v) for v in step.inputs[::-1] if last[v] == time)
                buffer = next((b for b in spent if b and b.shape == sizes), buffer)
            buffer.last = last.get(value, time)
            self._buffers[value] = buffer
        for time, step in enumerate(timeline):
            if step.nodes and (call := self._calls.get(step.nodes[0])) and call.scratch:
                step.scratch.append(Buffer((call.scratch,), np.dtype(np.float32), time, time))
        scratch = (buffer for step in timeline for buffer in step.scratch)
        allocate([*dict.fromkeys(self._buffers.values()), *scratch])

    def _compile(self, step: _Stretch) -> Callable[[], None]:
        if (call := self._calls.get(step.nodes[0])) is not None:
            arrays = [self[v] for v in (*step.inputs, *step.outputs) if v not in self._shared]
            return partial(call.run, *arrays, *(buffer.array for buffer in step.scratch))

        workers, chunks = self._workers, self._chunks
        session = _session(step, self._opsets, workers.cores_each)
        bindings = [self._bind(session, step, chunk) for chunk in range(chunks)]
        totals = [(self._totals[v], self[v]) for v in step.outputs if v in self._totals]

        def work(worker: int, chunk: int) -> None:
            try:
                session.run_with_iobinding(bindings[chunk])
            except Exception as error:  # Its exceptions have no base class of their own.
                raise run_failure(error) from error
            for _, sums in totals if chunk > worker else ():
                with np.errstate(all="ignore"):
                    sums[worker, 0] += sums[worker, 1]

        def run() -> None:
            workers.run(chunks, work)
            for total, sums in totals:
                np.sum(sums[:, 0], axis=0, out=total)

        return run

    def _bind(self, session: ort.InferenceSession, step: _Stretch, chunk: int) -> ort.IOBinding:
        binding = session.io_binding()
        for bind, values in (
            (binding.bind_input, step.inputs),
            (binding.bind_output, step.outputs),
        ):
            for value in values:
                if value in self._shared:
                    array = self._shared[value]
                elif value in self._totals:
                    turn, worker = divmod(chunk, self._workers.count)
                    array = self[value][worker, min(turn, 1), ...]
                else:
                    array = self[value][chunk, ...]
                bind(value.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return binding


def _cut(nodes: Sequence[ir.Node], calls: Collection[ir.Node]) -> list[_Stretch]:
    steps = []
    for _, group in groupby(nodes, lambda node: node if node in calls else None):
        stretch = list(group)
        made = {value for node in stretch for value in node.outputs}
        read = dict.fromkeys(value for node in stretch for value in reads(node))
        steps.append(
            _Stretch(stretch, [v for v in read if v not in made and v.const_value is None])
        )
    return steps


def _offer_new_arena() -> None:
    """One arena for the temporaries of all sessions opened from now on.

    With one each, every session would keep its own peak; with none, malloc's heap fragments.
    """
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    cpu = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({}))


def _session(step: _Stretch, opsets: Mapping[str, int], threads: int) -> ort.InferenceSession:
    """Frozen weights are constants here, which ONNX Runtime repacks for its fastest kernels."""
    empty = ir.Graph(inputs=(), outputs=(), nodes=(), opset_imports=dict(opsets), name="stretch")
    proto = ir.to_proto(ir.Model(empty, ir_version=IR_VERSION))
    graph = proto.graph
    graph.node.extend(map(ir.serde.serialize_node, step.nodes))
    graph.input.extend(map(ir.serde.serialize_value, step.inputs))
    graph.output.extend(map(ir.serde.serialize_value, step.outputs))

    options = session_options(optimise=True, threads=threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False
    large = {}
    for value in dict.fromkeys(value for node in step.nodes for value in reads(node)):
        if (tensor := value.const_value) is None:
            continue
        entry = graph.initializer.add()
        if tensor.nbytes > _INLINE_BYTES and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.INT32):
            # A session keeps the bytes of its model, so weights go round them.
            entry.dims.extend(tensor.shape.numpy())
            entry.data_type, entry.data_location = tensor.dtype, entry.EXTERNAL
            entry.external_data.add(key="location", value="memory")
            large[value.name] = ort.OrtValue.ortvalue_from_numpy(
                np.ascontiguousarray(tensor.numpy())
            )
        else:
            ir.serde.serialize_tensor_into(entry, tensor)
        entry.name = value.name
    options.add_external_initializers(list(large), list(large.values()))
    model, providers = proto.SerializeToString(), ["CPUExecutionProvider"]
    return open_session(model, optimise=True, providers=providers, options=options)
