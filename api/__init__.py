"""Fold batch norm into ONNX and Core ML models, run them, and prove parity.

Each name loads its module on first use, so importing normfold is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normfold.converter.convert import convert as convert
    from normfold.converter.coreml.options import CoreMLOptions as CoreMLOptions
    from normfold.converter.coreml.options import ImageInput as ImageInput
    from normfold.converter.coreml.options import SizeRange as SizeRange
    from normfold.converter.parity.results import Parity as Parity
    from normfold.converter.parity.verify import verify as verify
    from normfold.converter.reports import ConversionReport as ConversionReport
    from normfold.converter.reports import ParityError as ParityError
    from normfold.converter.tuning import adapt as adapt
    from normfold.converter.tuning import train as train
    from normfold.runtime.errors import NormfoldError as NormfoldError
    from normfold.runtime.kernels.wgsl import GpuArray as GpuArray
    from normfold.runtime.layer.layer import BatchNorm as BatchNorm
    from normfold.runtime.layer.optimizers import SGD as SGD
    from normfold.runtime.layer.optimizers import Adam as Adam
    from normfold.runtime.layer.state import Gradients as Gradients
    from normfold.runtime.layer.state import State as State
    from normfold.runtime.layer.state import Statistics as Statistics
    from normfold.runtime.layer.weights import BatchNormWeights as BatchNormWeights
    from normfold.runtime.neurons import Neuron as Neuron
    from normfold.runtime.samples.options import ImageOptions as ImageOptions
    from normfold.runtime.session import Session as Session
    from normfold.runtime.session import load as load

_HOMES = {
    "Adam": "runtime.layer.optimizers",
    "BatchNorm": "runtime.layer.layer",
    "BatchNormWeights": "runtime.layer.weights",
    "ConversionReport": "converter.reports",
    "CoreMLOptions": "converter.coreml.options",
    "GpuArray": "runtime.kernels.wgsl",
    "Gradients": "runtime.layer.state",
    "ImageInput": "converter.coreml.options",
    "ImageOptions": "runtime.samples.options",
    "Neuron": "runtime.neurons",
    "NormfoldError": "runtime.errors",
    "Parity": "converter.parity.results",
    "ParityError": "converter.reports",
    "SGD": "runtime.layer.optimizers",
    "Session": "runtime.session",
    "SizeRange": "converter.coreml.options",
    "State": "runtime.layer.state",
    "Statistics": "runtime.layer.state",
    "adapt": "converter.tuning",
    "convert": "converter.convert",
    "load": "runtime.session",
    "train": "converter.tuning",
    "verify": "converter.parity.verify",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'normfold' has no attribute '{name}'")
        return getattr(importlib.import_module(f"normfold.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
