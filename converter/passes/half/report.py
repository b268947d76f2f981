"""What narrowing did to a model."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir


class Fault(NamedTuple):
    """Why a node stays float32, and what would bring it back to float16."""

    reason: str
    remedy: str


Faults = dict[ir.Node, Fault]


@dataclass(frozen=True)
class Repair:
    """One change that float16 called for, named after the node where the trouble starts.

    Where ops stay float32, `remedy` says what would bring them back.
    """

    node: str
    kind: Literal["rescaled", "norm", "mask", "epsilon", "float32"]
    detail: str
    cost: str
    remedy: str | None = None


@dataclass
class HalfReport:
    """`float32_ops` names the source's node for each op that still computes in float32, and
    `float32_share` is their share of the arithmetic. A model that was narrowed
    `from_norms_alone` has never been run."""

    repairs: list[Repair] = field(default_factory=list)
    float32_ops: list[str] = field(default_factory=list)
    float32_share: float = 0.0
    from_norms_alone: bool = False
    warnings: list[str] = field(default_factory=list)
