"""What each framework means by momentum, and how it keeps its moving variance."""

from typing import NamedTuple


class Convention(NamedTuple):
    """A framework's defaults, and its rule for the moving statistics.

    Momentum is the share of the old value that is kept, unless it `weighs_batch`. A `debiased`
    average is a weighted mean of the batches alone, so the first replaces the starting values.
    """

    epsilon: float
    momentum: float
    unbiased: bool
    weighs_batch: bool = False
    debiased: bool = False


CONVENTIONS = {
    "turi": Convention(1e-5, 0.9, unbiased=False),
    "onnx": Convention(1e-5, 0.9, unbiased=False),
    "pytorch": Convention(1e-5, 0.1, unbiased=True, weighs_batch=True),
    "cudnn": Convention(1e-5, 0.1, unbiased=True, weighs_batch=True),
    "keras": Convention(1e-3, 0.99, unbiased=False),
    "tensorflow": Convention(1e-3, 0.99, unbiased=True),  # Keras 2 and TF layers, when fused.
    "mlcompute": Convention(1e-5, 0.99, unbiased=False),
    "caffe": Convention(1e-5, 0.999, unbiased=True, debiased=True),
    "darknet": Convention(1e-5, 0.99, unbiased=True),
    "mxnet": Convention(1e-3, 0.9, unbiased=False),
    "gluon": Convention(1e-5, 0.9, unbiased=False),
    "paddle": Convention(1e-5, 0.9, unbiased=False),
    "flax": Convention(1e-5, 0.99, unbiased=False),
}
