"""The check that a conversion makes of each file that it has written."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.compare import compare
from normfold.converter.parity.comparison import Comparison, Subject, as_candidate, as_reference
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.results import Parity
from normfold.converter.pipeline.outputs import Output
from normfold.converter.pipeline.passes import transform_and_write
from normfold.converter.pipeline.reports import (
    ConversionReport,
    OutputReport,
    ParityError,
)
from normfold.converter.sources.source import Source
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.engines.session import session_of
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.shapes import as_shapes


def source_subject(model: ir.Model, source: Source) -> Subject:
    if source.reference is None:
        return as_reference(model)
    return Subject(model, session_of(model, source.reference, "the source's own framework"))


@dataclass(frozen=True)
class Check:
    reference: Subject
    samples: Samples | None
    output: Output
    progress: Progress | None
    report: ConversionReport

    def judge(self, written: OutputReport, draft: Path, spare: ir.Model | None) -> None:
        """Set the file's parity, and raise unless it may be kept. `spare` is it before folding."""
        comparison = self._comparison(draft)
        written.parity = parity = compare(comparison)
        if parity.passed:
            return
        if not parity.checked:
            self.report.warnings.append(f"{written.path} is not checked. {parity.notes[0]}")
            return
        excusable = comparison.half and math.isfinite(parity.error)
        if excusable and spare is not None and self._passes_in_float32(spare, written.path):
            self.report.warnings.append(
                f"{written.path} is {parity.error:.1e} off in float16 on generated inputs, though "
                "right in float32. Noise is not what it was trained on: check it with --inputs."
            )
            return
        if comparison.half and parity.generated_inputs:
            self.report.warnings.append(
                "Float16's ranges were estimated. With --inputs they are measured, and repaired."
            )
        raise ParityError(f"{written.path} was not written: {_failure(parity)}.", self.report)

    def _comparison(self, draft: Path) -> Comparison:
        candidate, settings = as_candidate(draft), self.output.settings
        interfaces = match_interfaces(self.reference.model, candidate.model)
        shapes = [as_shapes(settings.shape)]
        if self.output.target.for_apps:
            trials = settings.app.trial_shapes([s.name for s in candidate.session.inputs])
            shapes = [{**shapes[0], **interfaces.reference_shapes(trial)} for trial in trials]
        half = candidate.session.half
        return Comparison(
            self.reference,
            candidate,
            interfaces,
            self.samples,
            half,
            {},
            shapes,
            False,
            self.progress,
        )

    def _passes_in_float32(self, model: ir.Model, path: Path) -> bool:
        retype(model, TO_FLOAT32)
        wide = replace(self.output, settings=replace(self.output.settings, precision="fp32"))
        with tempfile.TemporaryDirectory() as folder:
            transform_and_write(model, wide, draft := Path(folder, path.name), None)
            return compare(self._comparison(draft)).passed


def _failure(parity: Parity) -> str:
    if (output := next((output for output in parity.outputs if not output.passed), None)) is None:
        assert parity.first_divergence is not None
        return f"it differs from the source at '{parity.first_divergence.node}'"
    miss = f"it is {output.error:.1e} off, and the limit is {output.tolerance:.0e}"
    text = f"output '{output.name}' differs from the source's ({output.problem or miss})"
    if (first := parity.first_divergence) is not None:
        text += f", first at '{first.node}' ({first.cause})"
    return text
