"""What a conversion returns, and the part of it that the saved file remembers."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from normfold.converter.parity.results import Parity
from normfold.converter.passes.compress.report import CompressionReport
from normfold.converter.passes.fold.report import NormFate
from normfold.converter.passes.half.report import Repair
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record
from normfold.runtime.graph.safe_inputs import SafeInputs

CHANGES = Record("normfold.changes", 2)


@dataclass
class OutputReport:
    """One output file. `parity` is None where the check was turned off.

    `float32_share` is the share of a float16 file's arithmetic that its `float32_ops` do.
    """

    path: Path
    format: str
    precision: Literal["fp16", "fp32", "fp64"]
    size: int
    norms: list[NormFate]
    merged_branches: int
    repairs: list[Repair]
    float32_ops: list[str]
    float32_share: float
    safe_inputs: SafeInputs
    parity: Parity | None = None
    compression: CompressionReport | None = None

    def __repr__(self) -> str:
        folded = sum(norm.folded for norm in self.norms)
        return (
            f"<{self.path}: {self.format}, {self.precision}, {self.size:,} bytes, {folded} of "
            f"{len(self.norms)} norms folded, {len(self.repairs)} repairs, parity {self.parity}>"
        )


@dataclass
class ConversionReport:
    """`written` is false only in the report of a `ParityError`."""

    outputs: list[OutputReport] = field(default_factory=list)
    written: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class ParityError(NormfoldError):
    """A converted model does not compute what its source does, so nothing was written."""

    def __init__(self, message: str, report: ConversionReport) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, ConversionReport]]:
        return type(self), (str(self), self.report)


def record_changes(model: ir.Model, norms: list[NormFate], repairs: list[Repair]) -> None:
    changes = {
        "norms": [[norm.name, norm.folded, norm.reason, norm.neuron] for norm in norms],
        "repairs": [asdict(repair) for repair in repairs],
    }
    model.metadata_props.update(CHANGES.dump(changes))


def recorded_changes(model: ir.Model) -> tuple[list[NormFate], list[Repair]] | None:
    """None where another tool wrote the model, or the record is not one that we can read."""
    try:
        return CHANGES.load(
            model.metadata_props,
            lambda changes: (
                [NormFate(*row) for row in changes["norms"]],
                [Repair(**row) for row in changes["repairs"]],
            ),
        )
    except NormfoldError:
        return None
