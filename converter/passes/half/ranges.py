"""Finding out how large each channel gets: from samples, or else from the norms and from probes."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.estimate import Estimate
from normfold.converter.passes.half.measure import PeakObserver, sample_runs
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Samples, Tensors
from normfold.runtime.graph.float16 import Peaks


def measured_peaks(model: ir.Model, traced: ChannelGraph, samples: Samples) -> Peaks:
    if not traced.channels:
        return {}
    observer = PeakObserver(model, traced)
    for batch in sample_runs(model, samples):
        observer.run(batch.feeds)
    return observer.peaks()


def estimated_peaks(
    model: ir.Model,
    traced: ChannelGraph,
    found: Estimate,
    probes: Iterable[Tensors],
) -> tuple[Peaks, list[str]]:
    """The norms know the real data, so they come first. Probes fill in what is far from a norm.

    Also returns warnings of what only samples could settle.
    """
    peaks = found.peaks | {
        value: np.maximum(peak, found.peaks.get(value, 0))
        for value, peak in _probe(model, traced, probes).items()
    }
    warnings = []
    if unknown := len(traced.channels) - len(peaks):
        warnings.append(
            f"The model does not run on generated inputs, so {unknown} tensors may be too large or "
            "too small for float16; give real samples with --inputs."
        )
    return peaks, warnings


def _probe(model: ir.Model, traced: ChannelGraph, probes: Iterable[Tensors]) -> Peaks:
    """Peaks over the probes that the model runs on; none if there are none."""
    if not traced.channels:
        return {}
    try:
        observer, ran = PeakObserver(model, traced), False
    except NormfoldError:
        return {}
    for feeds in probes:
        try:
            observer.run(feeds)
        except NormfoldError:  # As at an end of a range that the network cannot take.
            continue
        ran = True
    return observer.peaks() if ran else {}
