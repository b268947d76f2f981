"""A session that keeps a model's state to itself, as Core ML does for an app."""

from dataclasses import replace

import onnx_ir as ir

from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import Session
from normfold.runtime.graph.state import Carry, state_pairs


def carrying(session: Session, model: ir.Model) -> Session:
    """`session` takes and returns the model's state like any other tensor; the result does not."""
    if not (pairs := state_pairs(model)):
        return session
    carry = Carry(pairs, {})

    def step(feeds: Tensors) -> dict[str, Array]:
        outputs = session._execute(fed := carry.fed(feeds))
        carry.keep(fed, outputs)
        return {name: array for name, array in outputs.items() if name not in pairs.values()}

    stateful = replace(
        session,
        inputs=[spec for spec in session.inputs if spec.name not in pairs],
        outputs=[spec for spec in session.outputs if spec.name not in pairs.values()],
        state=carry.held,
        _execute=step,
        _states=[spec for spec in session.inputs if spec.name in pairs],
    )
    stateful.reset()
    return stateful
