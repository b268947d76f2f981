"""Finding out how large each channel gets: from samples, or else from the norms and from noise."""

import numpy as np
import onnx_ir as ir

from normfold.converter.half.estimate import Statistics, estimate
from normfold.converter.half.flow import Flow
from normfold.converter.half.limits import Peaks
from normfold.converter.half.measure import Meter, sample_runs
from normfold.converter.parity.generated import generate
from normfold.runtime.errors import NormfoldError
from normfold.runtime.interface import Samples, Tensors, input_specs

# Where the first norm puts the inputs within the first factor of standard normal noise, the noise
# stands for them. Up to the second, both sizes are provided for. Beyond it, the norm is believed.
_SIMILAR, _COMPATIBLE = 8.0, 1024.0


def measured_peaks(model: ir.Model, flow: Flow, samples: Samples) -> Peaks:
    if not flow.channels:
        return {}
    meter = Meter(model, flow)
    for batch in sample_runs(model, samples):
        meter.run(batch.feeds)
    return meter.peaks()


def estimated_peaks(model: ir.Model, flow: Flow, statistics: Statistics) -> Peaks:
    """The norms know the real data, so they come first. Noise fills in what is far from a norm."""
    found = estimate(flow, statistics)
    if len(found.peaks) == len(flow.channels) and not found.doubtful:
        return found.peaks
    probed = _probe(model, flow, found.input_scale or 1.0)
    return found.peaks | {
        value: np.maximum(peak, found.peaks.get(value, 0)) for value, peak in probed.items()
    }


def _probe(model: ir.Model, flow: Flow, scale: float) -> Peaks:
    """Peaks on generated inputs; none if the model cannot be run on any."""
    specs = input_specs(model)
    free = {spec.name for spec in specs if spec.dtype.kind == "f" and spec.image is None}
    ratio = max(scale, 1 / scale)
    scales = [1.0] if ratio < _SIMILAR else [1.0, scale] if ratio < _COMPATIBLE else [scale]
    try:
        meter = Meter(model, flow)
    except NormfoldError:
        return {}

    def run(feeds: Tensors) -> Tensors:
        for factor in scales:
            meter.run({name: x * factor if name in free else x for name, x in feeds.items()})
        return {}

    return meter.peaks() if generate(specs, run, batch=1) else {}
