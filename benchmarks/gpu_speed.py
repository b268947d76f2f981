"""Norm and ReLU on an NVIDIA GPU, beside PyTorch with cuDNN, `torch.compile` and a device copy.

    python benchmarks/gpu_speed.py [--half] [--channels-last]

Needs the extras `cuda` and `gpu`, and a CUDA build of PyTorch. A time is that of many calls in a
row, up to the moment when the device has finished, divided by their number; so it includes
Python's overhead wherever the device would wait for it. The best of five turns counts. Every
result is first compared with PyTorch's. WGSL shows as nan where no GPU adapter takes the type.
"""

import argparse
import math
import time

import numpy as np
import torch
import torch._functorch.config

import normfold
from normfold.runtime.engines import gpu_adapter
from normfold.runtime.layer.kernels.protocol import kernels_for

SHAPES = [(64, 64, 112, 112), (64, 256, 56, 56), (64, 512, 28, 28), (64, 2048, 7, 7)]
PASSES = ("inference", "training forward", "backward")
COLUMNS = ("CUDA", "WGSL", "cuDNN", "torch.compile")
RATIOS = {
    "speed over cuDNN": ("cuDNN", "CUDA"),
    "speed over torch.compile": ("torch.compile", "CUDA"),
    "copies": ("CUDA", "copy"),
    "WGSL / CUDA": ("WGSL", "CUDA"),
}
TURNS, CALLS = 5, 50


def normfold_calls(device, x, dy, out, vectors):
    weights = normfold.BatchNormWeights(x.shape[1], *vectors)
    layer = normfold.BatchNorm(weights, "relu", device=device)
    state = layer.forward(x)[1]
    return {
        "inference": lambda: layer(x, out),
        "training forward": lambda: layer.forward(x, out=out)[0],
        "backward": lambda: layer.backward(dy, state, out).x,
    }


def wgsl_calls(x, dy, vectors):
    """The calls, and one that waits for the device by fetching a single value."""
    order = np.argsort(x.stride())[::-1].tolist()
    x, dy, out = (
        normfold.GpuArray(t.permute(order).cpu().numpy()).transpose(*np.argsort(order).tolist())
        for t in (x, dy, x)
    )
    return normfold_calls("gpu", x, dy, out, vectors), lambda: out[:1, :1, :1, :1].numpy()


def pytorch_calls(x, dy, vectors, wrap):
    gamma, beta, mean, variance = (torch.tensor(v, device=x.device) for v in vectors)
    leaves = [t.detach().requires_grad_() for t in (x, gamma, beta)]

    @wrap
    def inference(x, gamma, beta):
        return torch.nn.functional.batch_norm(x, mean, variance, gamma, beta).relu_()

    @wrap
    def training(x, gamma, beta):
        return torch.nn.functional.batch_norm(x, None, None, gamma, beta, training=True).relu_()

    y = training(*leaves)
    return {
        "inference": lambda: inference(x, gamma, beta),
        "training forward": lambda: training(*leaves),
        "backward": lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)[0],
    }


def seconds(call, wait):
    times = []
    for _ in range(TURNS + 1):  # The first turn compiles.
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        times.append((time.perf_counter() - start) / CALLS)
    return min(times[1:])


def on_host(result):
    return np.asarray(result.detach().cpu() if torch.is_tensor(result) else result, np.float32)


def has_wgsl(half):
    try:
        adapter, dtypes = gpu_adapter.find_adapter(), kernels_for("gpu").dtypes
    except normfold.NormfoldError as error:
        print(f"WGSL: {error}")
        return False
    print(f"WGSL: {gpu_adapter.describe(adapter)}, in {' and '.join(map(str, dtypes))}")
    return not gpu_adapter.is_software(adapter) and (np.float16 in dtypes or not half)


def measure(shape, dtype, memory_format, wgsl):
    """Seconds by pass and contestant."""
    torch.manual_seed(0)
    torch.compiler.reset()  # Or a second shape would be compiled as a dynamic one.
    x, dy, out = (
        torch.randn(shape, dtype=dtype, device="cuda").contiguous(memory_format=memory_format)
        for _ in range(3)
    )
    rng = np.random.default_rng(0)
    vectors = rng.uniform([[0.5], [-1], [-0.2], [0.1]], 1, (4, shape[1])).astype(np.float32)
    wait = torch.cuda.synchronize
    contestants = {
        "CUDA": (normfold_calls("cuda", x, dy, out, vectors), wait),
        "cuDNN": (pytorch_calls(x, dy, vectors, lambda function: function), wait),
        "torch.compile": (pytorch_calls(x, dy, vectors, torch.compile), wait),
    }
    if wgsl:
        contestants["WGSL"] = wgsl_calls(x, dy, vectors)
    copy, times = seconds(lambda: out.copy_(x), wait), {}
    for name in PASSES:
        expected = on_host(contestants["cuDNN"][0][name]())
        times[name] = {"copy": copy, "WGSL": math.nan}
        for who, (calls, finish) in contestants.items():
            error = np.linalg.norm(on_host(calls[name]()) - expected) / np.linalg.norm(expected)
            assert error < 1e-2, (shape, name, who, error)
            times[name][who] = seconds(calls[name], finish)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--half", action="store_true", help="float16 in place of float32")
    parser.add_argument("--channels-last", action="store_true")
    args = parser.parse_args()
    dtype = torch.float16 if args.half else torch.float32
    memory_format = torch.channels_last if args.channels_last else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    torch._functorch.config.donated_buffer = False  # One graph is differentiated many times.

    print(f"CUDA: {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    wgsl = has_wgsl(args.half)
    headings = ["shape", "pass", *(f"{who} µs" for who in COLUMNS), *RATIOS]
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    ratios = {name: [] for name in PASSES}
    for shape in SHAPES:
        for name, times in measure(shape, dtype, memory_format, wgsl).items():
            ratios[name].append([times[above] / times[below] for above, below in RATIOS.values()])
            cells = [f"{1e6 * times[who]:.0f}" for who in COLUMNS]
            cells += [f"{ratio:.2f}" for ratio in ratios[name][-1]]
            print(f"| {'×'.join(map(str, shape))} | {name} | {' | '.join(cells)} |", flush=True)
    for name, rows in ratios.items():
        means = (f"{mean:.2f}" for mean in np.exp(np.log(rows).mean(0)))
        print(f"| geometric mean | {name} |{' |' * len(COLUMNS)} {' | '.join(means)} |")


if __name__ == "__main__":
    main()
