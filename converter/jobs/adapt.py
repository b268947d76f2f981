"""`adapt`: measure a saved model's norms again on new data, without its framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

from normfold.converter.jobs.tuning import Tuning
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.settings import Keywords, Settings, takes_settings
from normfold.runtime.base.arguments import require_fraction, require_whole
from normfold.runtime.base.files import StrPath
from normfold.runtime.samples.read import SampleSource
from normfold.runtime.training.adaptation import Movement, measure
from normfold.runtime.training.network import Network

FEW_SAMPLES = 32


@dataclass(frozen=True)
class AdaptReport:
    """`norms` starts with those that moved most."""

    samples: int
    blend: float
    norms: list[Movement]
    conversion: ConversionReport

    def __repr__(self) -> str:
        return f"<Adapted {len(self.norms)} norms to {self.samples} samples: {self.conversion}>"


@takes_settings
def adapt(
    source: StrPath,
    *outputs: StrPath,
    inputs: SampleSource,
    blend: float = 0.0,
    batch_size: int = 64,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    **keywords: Unpack[Keywords],
) -> AdaptReport:
    """Measure every norm's mean and biased variance on unlabelled `inputs`, and save the model.

    `blend` is the share of the old statistics to keep. ONNX outputs always keep their norms, and
    Core ML outputs with `keep_norms`.
    """
    require_whole(1, batch_size=batch_size)
    require_whole(0, seed=seed)
    require_fraction(blend=blend)
    job = Tuning(source, outputs, inputs, Settings(**keywords))
    job.check()
    norms = job.find_norms(required=True)
    data, parameters = job.data, job.parameters(norms, weights=False)
    model = job.working_copy(parameters, [str(node.outputs[0].name) for node in norms])
    size = data.batch_size(batch_size, data.count)
    network = Network(model, parameters, data, size, trainable=False)
    moved = measure(network, data, blend, seed, progress or (lambda done, total: None))
    if data.count < FEW_SAMPLES and not blend:
        job.warnings.append(
            f"The statistics of fewer than {FEW_SAMPLES} samples are noisy. Give more, or keep "
            "part of the old ones, as with --blend 0.5."
        )
    tuned = network.parameters
    del network, model  # Their buffers and sessions would add to the check's.
    return AdaptReport(data.count, blend, moved, job.write(tuned))
