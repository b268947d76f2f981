"""What a comparison of two models finds."""

from dataclasses import dataclass, field
from typing import Literal

from normfold.runtime.formats.coreml.faults import DeviceFault

Answer = Literal["passed", "failed", "unproved"]


@dataclass(frozen=True)
class OutputParity:
    """`error` is the worst sample's ‖candidate − reference‖₂ over the reference's size, in the
    worst `part` if the output has several. NaN never passes."""

    name: str
    passed: bool
    error: float
    tolerance: float
    worst_sample: int
    max_difference: float
    top1_agreement: float | None
    problem: str | None = None
    part: str | None = None


@dataclass(frozen=True)
class LayerParity:
    """A tensor of the reference that has a counterpart in the candidate.

    `error` is all of the difference; `local_error` is the part made since the tensors paired
    before it, and is NaN where those are already not finite. A peak is the largest magnitude.
    """

    node: str
    op: str
    tensor: str
    candidate_tensor: str
    error: float
    local_error: float
    limit: float
    diverges: bool
    reference_peak: float
    candidate_peak: float


@dataclass(frozen=True)
class Divergence:
    """`node` is the likeliest of `nodes`, the reference's nodes that the candidate computes as one
    step. `cause` is overflow, underflow, different statistics, different weights, epsilon,
    not finite, different operation or compression."""

    node: str
    op: str
    tensor: str
    nodes: list[str]
    cause: str
    detail: str
    local_error: float


@dataclass(frozen=True)
class Finding:
    """The answer to one question. `reason` says in a short clause what it rests on.

    `checked` is false where no input could be found to run.
    """

    answer: Answer
    reason: str
    checked: bool = True
    notes: list[str] = field(default_factory=list)
    samples: int = 0
    outputs: list[OutputParity] = field(default_factory=list)
    layers: list[LayerParity] = field(default_factory=list)
    first_divergence: Divergence | None = None


@dataclass(frozen=True)
class Parity:
    """`questions` holds the answers on interface, translation and precision, and `reasons` what
    each rests on. `passed` is true if none failed or, in a strict check, if all passed. It is false
    too where no input could be found to run, and `checked` is false."""

    passed: bool
    checked: bool
    engine: str
    emulated: bool
    samples: int
    generated_inputs: bool
    outputs: list[OutputParity]
    notes: list[str] = field(default_factory=list)
    layers: list[LayerParity] = field(default_factory=list)
    first_divergence: Divergence | None = None
    questions: dict[str, Answer] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    device_faults: list[DeviceFault] = field(default_factory=list)

    @property
    def error(self) -> float:
        """The worst output's error; NaN if any is NaN, or if nothing was checked."""
        errors = [output.error for output in self.outputs]
        return max(errors, key=lambda error: (error != error, error), default=float("nan"))

    def __repr__(self) -> str:
        answers = ", ".join(f"{question} {answer}" for question, answer in self.questions.items())
        verdict = "passed" if self.passed else "failed" if self.checked else "not checked"
        first = self.first_divergence
        where = "" if first is None else f"; diverges at '{first.node}' ({first.cause})"
        return f"<Parity {verdict}: {answers}; error {self.error:.1e}{where}>"
