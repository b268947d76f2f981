"""What narrowing did to a model."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Repair:
    """One change that float16 called for, named after the node where the trouble starts."""

    node: str
    kind: Literal["rescaled", "norm", "mask", "epsilon", "float32"]
    detail: str
    cost: str


@dataclass
class HalfReport:
    """`float32_ops` names the source's node for each op that still computes in float32."""

    repairs: list[Repair] = field(default_factory=list)
    float32_ops: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
