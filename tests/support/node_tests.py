"""ONNX's own node tests, sent through the Core ML writer and the emulator.

Run this file to write docs/supported-ops.md afresh.
"""

import functools
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.options import DEFAULT_OS, CoreMLOptions
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.converter.targets.coreml.support import input_name
from normfold.converter.targets.coreml.target import prepare
from normfold.converter.targets.coreml.write import write_package
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.formats.onnx.structure import OLDEST_OPSET
from normfold.runtime.graph.ops import RANDOM

PAGE = Path(__file__).parents[2] / "docs" / "supported-ops.md"
RESPELT = ("CastLike", "Constant", "Dropout", "Scatter", "Upsample")
"""Ops that canonical form removes or turns into those of the table."""
CLAIMED = sorted({*LOWERINGS, *RESPELT})


@dataclass(frozen=True)
class Verdict:
    kind: str  # passed, refused or wrong
    detail: str = ""


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # ONNX seeds NumPy's global generator for each case.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    np.random.set_state(state)
    return cases


@functools.cache
def cases_by_op():
    found = defaultdict(list)
    for case in all_cases():
        [node, *others] = case.model.graph.node
        drawn = node.op_type in RANDOM  # Those cases expect the draws of NumPy's generator.
        if not (others or node.domain or drawn or "_expanded" in case.name):
            found[node.op_type].append(case)
    return found


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def attempt(case, frozen, options=None):
    """Write the case with the inputs named in `frozen` as constants, and run the saved file."""
    inputs, expected = ([_array(value) for value in values] for values in case.data_sets[0])
    model = ir.from_proto(case.model)
    if model.opset_imports[""] < OLDEST_OPSET:  # A case states its op's version, which can be 1.
        model = ir.from_proto(onnx.version_converter.convert_version(case.model, OLDEST_OPSET))
    feeds = dict(zip((value.name for value in model.graph.inputs), inputs, strict=True))
    for value in list(model.graph.inputs):
        if value.name in frozen and isinstance(feeds[value.name], np.ndarray):
            value.const_value = ir.tensor(feeds.pop(value.name), name=value.name)
            model.graph.inputs.remove(value)
            model.graph.register_initializer(value)
    if not feeds:  # Core ML needs an input, even where the case has none.
        model.graph.inputs.append(ir.val("unused", ir.DataType.FLOAT, [1]))
        feeds["unused"] = np.zeros(1, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.mlpackage")
        try:
            canonicalise(model)
            prepare(model, options or CoreMLOptions())
            write_package(model, path, options)
        except NormfoldError as error:
            return Verdict("refused", str(error))
        try:
            results = list(exact_runner(read_coreml(path), rounding=True)(feeds).values())
        except NormfoldError as error:
            return Verdict("wrong", str(error))
    for got, want in zip(results, expected, strict=True):
        if not _agrees(got, want, case.rtol):
            return Verdict("wrong", f"got {got!r}, expected {want!r}")
    return Verdict("passed")


def _agrees(got, want, rtol):
    if got.shape != want.shape or want.dtype.kind in "biu":
        return got.dtype == want.dtype and np.array_equal(got, want)
    half = want.dtype.itemsize == 2
    got, want = got.astype(np.float64), want.astype(np.float64)
    size = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol, size * (4e-3 if half else 1e-6), equal_nan=True)


def judge(case, options=None):
    """Cases feed weights and axes as inputs. Each runs with only those frozen that must be, and
    again with all but the first; it passes if one way does and neither is wrong."""
    [node] = case.model.graph.node
    slots = LOWERINGS[node.op_type].constant if node.op_type in LOWERINGS else ()
    needed = frozenset(name for slot, name in enumerate(node.input) if name and slot in slots)
    ways = dict.fromkeys([needed, frozenset(filter(None, node.input[1:]))])
    verdicts = [attempt(case, frozen, options) for frozen in ways]
    return min(reversed(verdicts), key=lambda v: ("wrong", "passed", "refused").index(v.kind))


@functools.cache
def verdicts(op):
    return {case.name: judge(case) for case in cases_by_op()[op]}


def _reason(op, message):
    """The cause in a refusal, without the names of nodes and the advice."""
    lines = message.splitlines()
    text = (
        lines[1].rpartition("): ")[2] if len(lines) > 1 else message.partition(": ")[2] or message
    )
    text = text.partition(". ")[0].rstrip(".")
    if text.startswith("Core ML has no type for"):
        return "a type that Core ML lacks"
    if text.endswith("arithmetic"):
        return "arithmetic on narrow or unsigned integers"
    return "an empty tensor" if "empty" in text else text


def page():
    rows, total = [], Counter()
    for op in CLAIMED:
        found = verdicts(op).values()
        counts = Counter(verdict.kind for verdict in found)
        total += counts
        slots = LOWERINGS[op].constant if op in LOWERINGS else ()
        constants = ", ".join(f"`{input_name(op, slot)}`" for slot in slots)
        reasons = sorted({_reason(op, v.detail) for v in found if v.kind == "refused"})
        cells = op, constants, counts["passed"], counts["refused"], "; ".join(reasons)
        rows.append("| " + " | ".join(map(str, cells)) + " |")
    return _PAGE.format(
        ops=len(CLAIMED),
        version=onnx.__version__,
        cases=total.total(),
        respelt=", ".join(RESPELT),
        minimum_os=DEFAULT_OS,
        rows="\n".join(rows),
        **{kind: total[kind] for kind in ("passed", "refused", "wrong")},
    )


_PAGE = """\
<!-- Generated by `uv run python tests/support/node_tests.py`. Do not edit. -->
# Ops that can be written to Core ML

normfold writes {ops} ONNX ops to Core ML. Of the {cases} node tests that onnx {version} has for
them, **{passed} pass, {refused} are refused with a reason, and {wrong} are wrong**.

Each test is written as a package for {minimum_os}, read back and run by the emulator; none has run
on a Mac. The tests feed weights and axes as inputs, so each runs twice: with only the inputs frozen
that must be constant, and with all but the first frozen. It passes if one way passes and neither is
wrong. An op that draws random numbers, or for which onnx has no test, has 0 in both columns.

- Any other op is accepted where all its inputs are constant, since it is then computed beforehand.
  So is `SplitToSequence` read by `SequenceAt`.
- `If`, `Loop` and `Scan` are [decided, unrolled or written](state.md#branches-and-loops).
- {respelt} are removed or respelt before writing.
- So are [ONNX Runtime's fused and quantised ops](exported-graphs.md), which has the limits of
  recurrent layers, suppression and random draws too.
- ONNX output keeps every other op, listed or not.

Not written: bitwise ops and strings. Nor are two names that onnx2coreml lists:
`com.microsoft::Inverse`, which no convolutional network needs, and
`ScaledDotProductAttention`, which is that tool's own fusion of MatMul and Softmax.

| Op | Inputs that must be constant | Pass | Refused | Why refused |
|---|---|--:|--:|---|
{rows}
"""

if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
