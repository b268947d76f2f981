"""Fold batch norm into ONNX and Core ML models, run them, and prove parity.

Each name loads its module on first use, so importing normfold is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normfold.converter.jobs.adapt import AdaptReport as AdaptReport
    from normfold.converter.jobs.adapt import adapt as adapt
    from normfold.converter.jobs.convert import convert as convert
    from normfold.converter.jobs.evaluate import Evaluation as Evaluation
    from normfold.converter.jobs.evaluate import evaluate as evaluate
    from normfold.converter.jobs.train import TrainReport as TrainReport
    from normfold.converter.jobs.train import train as train
    from normfold.converter.jobs.verify import verify as verify
    from normfold.converter.parity.results import Parity as Parity
    from normfold.converter.passes.interface.options import CoreMLOptions as CoreMLOptions
    from normfold.converter.passes.interface.options import ImageInput as ImageInput
    from normfold.converter.passes.interface.options import SizeRange as SizeRange
    from normfold.converter.pipeline.reports import ConversionReport as ConversionReport
    from normfold.converter.pipeline.reports import OutputReport as OutputReport
    from normfold.converter.pipeline.reports import ParityError as ParityError
    from normfold.runtime.base.errors import NormfoldError as NormfoldError
    from normfold.runtime.engines.session import Session as Session
    from normfold.runtime.engines.table import load as load
    from normfold.runtime.graph.interface import TensorSpec as TensorSpec
    from normfold.runtime.graph.neurons import Neuron as Neuron
    from normfold.runtime.layer.kernels.gpu.wgsl import GpuArray as GpuArray
    from normfold.runtime.layer.kernels.optimizers import SGD as SGD
    from normfold.runtime.layer.kernels.optimizers import Adam as Adam
    from normfold.runtime.layer.layer import BatchNorm as BatchNorm
    from normfold.runtime.layer.state import Gradients as Gradients
    from normfold.runtime.layer.state import State as State
    from normfold.runtime.layer.state import Statistics as Statistics
    from normfold.runtime.layer.weights import BatchNormWeights as BatchNormWeights
    from normfold.runtime.samples.options import ImageOptions as ImageOptions

_HOMES = {
    "Adam": "runtime.layer.kernels.optimizers",
    "AdaptReport": "converter.jobs.adapt",
    "BatchNorm": "runtime.layer.layer",
    "BatchNormWeights": "runtime.layer.weights",
    "ConversionReport": "converter.pipeline.reports",
    "CoreMLOptions": "converter.passes.interface.options",
    "Evaluation": "converter.jobs.evaluate",
    "GpuArray": "runtime.layer.kernels.gpu.wgsl",
    "Gradients": "runtime.layer.state",
    "ImageInput": "converter.passes.interface.options",
    "ImageOptions": "runtime.samples.options",
    "Neuron": "runtime.graph.neurons",
    "NormfoldError": "runtime.base.errors",
    "OutputReport": "converter.pipeline.reports",
    "Parity": "converter.parity.results",
    "ParityError": "converter.pipeline.reports",
    "SGD": "runtime.layer.kernels.optimizers",
    "Session": "runtime.engines.session",
    "SizeRange": "converter.passes.interface.options",
    "State": "runtime.layer.state",
    "Statistics": "runtime.layer.state",
    "TensorSpec": "runtime.graph.interface",
    "TrainReport": "converter.jobs.train",
    "adapt": "converter.jobs.adapt",
    "convert": "converter.jobs.convert",
    "evaluate": "converter.jobs.evaluate",
    "load": "runtime.engines.table",
    "train": "converter.jobs.train",
    "verify": "converter.jobs.verify",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'normfold' has no attribute '{name}'")
        return getattr(importlib.import_module(f"normfold.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
