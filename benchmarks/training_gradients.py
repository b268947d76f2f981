"""Whole-network gradients beside PyTorch's, for models of the zoo.

    python benchmarks/training_gradients.py ZOO [NAME ...]

Needs torch, torchvision and timm; fixtures/make_zoo.py writes ZOO. The error is ‖ours − exact‖₂ /
‖exact‖₂ over all weights, where exact is PyTorch in float64. PyTorch's own error in float32 stands
beside it: a value that rounds to the other side of a ReLU's kink changes a gradient for both.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from normfold.converter.jobs.tuning import Tuning
from normfold.converter.pipeline.settings import Settings
from normfold.runtime.training.losses import Loss
from normfold.runtime.training.network import Network
from normfold.runtime.training.norms import live, stored

sys.path.insert(0, str(Path(__file__).parent.parent / "fixtures"))
import make_zoo

BATCH = 4


def with_normfold(path, x, labels):
    """The gradients by name, with live statistics and with frozen ones."""
    with tempfile.TemporaryDirectory() as folder:
        job = Tuning(path, [Path(folder, "unused.onnx")], {"x": x}, Settings())
    parameters = job.parameters(job.find_norms(required=False), weights=True)
    model = job.working_copy(parameters, ["y"])
    network = Network(model, parameters, job.data, BATCH, trainable=True)
    for statistics in (live, stored):
        network.forward(np.arange(BATCH), statistics)
        loss = Loss("softmax", network.output.shape[1:], 0, True, 1.0)
        network.backward(loss(network.output, labels)[1])
        yield {name: array.copy() for name, array in network.named_gradients.items()}


def with_pytorch(name, x, labels, training, dtype):
    model = make_zoo.build(name).to(dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.training = training
    torch.nn.functional.cross_entropy(model(x.to(dtype)), labels).backward()
    return {key: value.grad.numpy() for key, value in model.named_parameters()}


def error(gradients, exact):
    misses = sum(np.sum((gradients[key] - exact[key]) ** 2) for key in exact)
    return np.sqrt(misses / sum(np.sum(array**2) for array in exact.values()))


def errors(zoo, name, seed):
    """Ours and PyTorch's in float32, with live statistics and with frozen ones."""
    x, labels = make_zoo.images(name, BATCH, seed=seed), torch.arange(BATCH) * 200
    results = with_normfold(zoo / f"{name}.onnx", x.numpy(), labels.numpy())
    for ours, training in zip(results, (True, False), strict=True):
        exact = with_pytorch(name, x, labels, training, torch.float64)
        theirs = with_pytorch(name, x, labels, training, torch.float32)
        yield error(ours, exact), error(theirs, exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=["resnet18", "mobilenetv3_small_100"])
    parser.add_argument("--batches", type=int, default=9)
    args = parser.parse_args()
    print("Median, worst, and batches within 1e-3.\n")
    print("| Model | Statistics | normfold | PyTorch in float32 |\n|---|---|---|---|")
    for name in args.names:
        found = np.array([list(errors(args.zoo, name, seed)) for seed in range(args.batches)])
        for statistics, sides in zip(("live", "frozen"), found.transpose(1, 2, 0), strict=True):
            cells = (f"{np.median(e):.1e}, {e.max():.1e}, {np.sum(e < 1e-3)}" for e in sides)
            print(f"| {name} | {statistics} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
