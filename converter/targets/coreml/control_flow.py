"""If as `cond` and Loop as `while_loop`, where canonical form could not decide or unroll them."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph import values
from normfold.runtime.graph.source_names import source_name

LowerBody = Callable[[ir.Graph, Sequence[Var]], list[Var]]
"""Builds a subgraph in the current block, from its inputs to its outputs."""


def if_(node: ir.Node, condition: Var, *, lower: LowerBody) -> list[Var]:
    def arm(name: str) -> list[Var]:
        try:
            return _block_results(lower(node.attributes[name].as_graph(), []))
        except NormfoldError as error:
            raise NormfoldError(
                f"{error} It lies in an arm of '{source_name(node)}'; if the app never takes that "
                "arm, --pin the input that decides."
            ) from error

    return _listed(
        mil.language().Builder.cond(
            pred=_variable(sizes.reshape(condition, [])),
            _true_fn=lambda: arm("then_branch"),
            _false_fn=lambda: arm("else_branch"),
        )
    )


def loop(
    node: ir.Node, most: Var | None = None, first: Var | None = None, *starts: Var, lower: LowerBody
) -> list[Var]:
    """Its variables are the step, whether to go on, the carried values and the rows so far."""
    body, count = node.attributes["body"].as_graph(), len(starts)
    if any(value.shape is None for value in body.inputs):
        raise Unsupported("the ranks of the values that it carries are not known")
    most = None if most is None else sizes.reshape(most, [])
    stacks = [_Stack(value) for value in node.outputs[count:]]

    def goes_on(step: Var, go: Var, *_: Var) -> Var:
        if most is None:
            return mb.identity(x=go)
        return mb.logical_and(x=go, y=mb.less(x=step, y=most))

    def one_step(step: Var, go: Var, *held: Var) -> list[Var]:
        counters = zip((step, go), body.inputs, strict=False)
        given = [sizes.reshape(x, [1] * (values.rank(value) or 0)) for x, value in counters]
        again, *results = lower(body, [*given, *held[:count]])
        rows = zip(stacks, held[count:], results[count:], strict=True)
        added = [stack.add(so_far, row, step) for stack, so_far, row in rows]
        counted = [mb.add(x=step, y=1), sizes.reshape(again, [])]
        return _block_results([*counted, *results[:count], *added])

    go = mil.const(np.array(True)) if first is None else sizes.reshape(first, [])
    initial = [mil.const(np.array(0, np.int32)), go, *starts, *(s.empty() for s in stacks)]
    _, _, *results = mil.language().Builder.while_loop(
        _cond=goes_on, _body=one_step, loop_vars=tuple(map(_variable, initial))
    )
    rows = (stack.result(x) for stack, x in zip(stacks, results[count:], strict=True))
    return [*results[:count], *rows]


def repeat(count: Var, starts: Sequence[Var], body: Callable[..., list[Var]]) -> list[Var]:
    """The values that `body(index, *values)` ends with. `count` and `index` are vectors of one."""

    def one_step(index: Var, *held: Var) -> list[Var]:
        return _block_results([mb.add(x=index, y=1), *body(index, *held)])

    _, *results = mil.language().Builder.while_loop(
        _cond=lambda index, *_: sizes.reshape(mb.less(x=index, y=count), []),
        _body=one_step,
        loop_vars=tuple(map(_variable, [sizes.vector([0]), *starts])),
    )
    return list(results)


class _Stack:
    """The rows that a loop returns, one a step.

    Where their number is known they fill a tensor of fixed shape. Else they are joined on to a
    spare first row, since Core ML has no empty tensors.
    """

    def __init__(self, value: ir.Value) -> None:
        shape = values.sizes(value)
        if not shape or None in shape[1:] or value.dtype is None:
            raise Unsupported(f"the rows of its output '{value.name}' must have a fixed shape")
        self._count, self._row = shape[0], shape[1:]
        self._dtype = mil.held_as(value.dtype.numpy())

    def empty(self) -> Var:
        zero = mil.numeric(mil.const(np.zeros((), self._dtype)))
        return mil.language().Builder.fill(shape=[self._count or 1, *self._row], value=zero)

    def add(self, so_far: Var, row: Var, step: Var) -> Var:
        row = sizes.unsqueeze(mil.numeric(row), [0])
        if self._count is None:
            return mb.concat(values=[so_far, row], axis=0)
        place = sizes.reshape(step, [1])
        return mb.scatter(data=so_far, indices=place, updates=row, axis=0, mode="update")

    def result(self, rows: Var) -> Var:
        rows = sizes.sliced(rows, {0: slice(1, None)}) if self._count is None else rows
        return mil.cast(rows, self._dtype)


def _variable(x: Var) -> Var:
    """A copy whose value the builder does not know.

    It would take a loop's first values for those of every step, and fold them into the body.
    """
    if x.sym_val is None:
        return x
    x = mil.language().Builder.identity(x=x)
    x._sym_val = None
    return x


def _block_results(results: Sequence[Var]) -> list[Var]:
    """Each result of a block is a variable of its own, made inside it."""
    block = mil.language().block.curr_block()
    own: list[Var] = []
    for x in map(_variable, results):
        borrowed = x.op is None or x.op.enclosing_block is not block or any(x is y for y in own)
        own.append(mil.language().Builder.identity(x=x) if borrowed else x)
    return own


def _listed(result: Var | Sequence[Var]) -> list[Var]:
    return list(result) if isinstance(result, list | tuple) else [result]


CONTROL_FLOW: dict[str, Callable[..., list[Var]]] = {"If": if_, "Loop": loop}
