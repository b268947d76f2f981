"""Finding out how large each channel gets: from samples, or else from the norms and from noise."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.estimate import NormMoments, estimate, implied_scales
from normfold.converter.passes.half.measure import PeakObserver, sample_runs
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Samples, Tensors
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.samples.generated import generate

# Where the first norm puts the inputs within the first factor of standard normal noise, the noise
# stands for them. Up to the second, both sizes are provided for. Beyond it, the norm is believed.
_SIMILAR, _COMPATIBLE = 8.0, 1024.0


def measured_peaks(model: ir.Model, traced: ChannelGraph, samples: Samples) -> Peaks:
    if not traced.channels:
        return {}
    observer = PeakObserver(model, traced)
    for batch in sample_runs(model, samples):
        observer.run(batch.feeds)
    return observer.peaks()


def estimated_peaks(
    model: ir.Model, traced: ChannelGraph, statistics: NormMoments
) -> tuple[Peaks, list[str]]:
    """The norms know the real data, so they come first. Noise fills in what is far from a norm.

    Also returns warnings of what only samples could settle.
    """
    scales = {
        value: scale
        for value, scale in implied_scales(traced, statistics).items()
        if not 1 / _SIMILAR < scale < _SIMILAR
    }
    found = estimate(traced, statistics, scales)
    if len(found.peaks) == len(traced.channels) and not found.doubtful and not scales:
        return found.peaks, []
    remote = {value: s for value, s in scales.items() if not 1 / _COMPATIBLE < s < _COMPATIBLE}
    trials = [scales] if scales else []
    if found.doubtful or not remote:
        trials.append({})
    peaks = found.peaks | {
        value: np.maximum(peak, found.peaks.get(value, 0))
        for value, peak in _probe(model, traced, trials).items()
    }
    warnings = [
        f"The first norm implies that input '{value.name}' is of size {scale:.0e}, so generated "
        "inputs say little about float16; give real samples with --inputs."
        for value, scale in remote.items()
    ]
    if unknown := len(traced.channels) - len(peaks):
        warnings.append(
            f"The model does not run on generated inputs, so {unknown} tensors may be too large or "
            "too small for float16; give real samples with --inputs."
        )
    return peaks, warnings


def _probe(model: ir.Model, traced: ChannelGraph, trials: list[dict[ir.Value, float]]) -> Peaks:
    """Peaks on generated inputs, scaled as each trial says; none if the model runs on none."""
    try:
        observer = PeakObserver(model, traced)
    except NormfoldError:
        return {}

    def run(feeds: Tensors) -> Tensors:
        for scales in trials:
            scaled = {str(x.name): feeds[str(x.name)] * scale for x, scale in scales.items()}
            observer.run({**feeds, **scaled})
        return {}

    return observer.peaks() if generate(input_specs(model), run, batch=1) else {}
