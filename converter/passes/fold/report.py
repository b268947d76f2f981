"""What folding did, norm by norm."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class NormFate:
    """What became of a norm. `reason` says where it went or why it stays, and names no node."""

    name: str
    folded: bool
    reason: str
    neuron: str | None
    spelling: str = "BatchNormalization"
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FoldReport:
    norms: list[NormFate]
    merged_branches: int
    """How many parallel branches fewer the model has."""
