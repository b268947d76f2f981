"""Time and memory of `adapt` and `train` on ResNet-18 at batch 16, beside PyTorch on the CPU.

    python benchmarks/training_speed.py ZOO/resnet18.onnx [--jobs adapt norms all growth]

Needs Linux, torch and timm; fixtures/make_zoo.py writes the model. Each job is a process of its
own, whose time is the median of its batches after the first. The two sides take turns, and the best
of three counts. PyTorch is timed with malloc set never to return memory, which is its best, and its
memory is measured without. Memory is the peak resident size of the whole job, which for normfold
includes writing and checking the result, less that of a process that has only imported the library.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BATCH, BATCHES, TURNS = 16, 5, 3
JOBS = {"adapt": "`adapt`", "norms": "`--params norms` step", "all": "`--params all` step"}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def peak_mib():
    """Unlike getrusage's, this peak is not inherited from the parent."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def with_normfold(job, model, samples):
    import normfold

    for module in ("normfold.converter.jobs.train", "normfold.runtime.layer.kernels.cpu"):
        importlib.import_module(module)
    imported, ticks, out = peak_mib(), [], samples.with_suffix(".onnx")
    common = {"inputs": samples, "batch_size": BATCH}
    if job == "adapt":
        normfold.adapt(model, out, **common, progress=lambda *_: ticks.append(time.perf_counter()))
    else:

        def tick(progress):
            if not progress.saved:  # The last step also writes a checkpoint.
                ticks.append(time.perf_counter())

        normfold.train(model, out, **common, labels="y", params=job, epochs=1, progress=tick)
    return imported, ticks


def with_pytorch(job, model, samples):
    import timm
    import torch

    imported, ticks = peak_mib(), []
    network = timm.create_model("resnet18").train().requires_grad_(job == "all")
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.requires_grad_(True)
    optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad])
    x, y = torch.randn(BATCH, 3, 224, 224), torch.randint(1000, (BATCH,))
    for _ in range(BATCHES if KEEP_MEMORY.items() <= os.environ.items() else 2):
        if job == "adapt":
            with torch.no_grad():
                network(x)
        else:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()
        ticks.append(time.perf_counter())
    return imported, ticks


def measure(side, job, model, samples, environment=()):
    command = [sys.executable, __file__, model, "--child", side, job, samples]
    printed = subprocess.check_output(command, env={**os.environ, **dict(environment)})
    return json.loads(printed)


def write_samples(path, count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 3, 224, 224), np.float32)
    np.savez(path, x=x, y=rng.integers(1000, size=count))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, "growth"], default=[*JOBS, "growth"])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        side, job, samples = args.child
        run = with_normfold if side == "normfold" else with_pytorch
        imported, ticks = run(job, args.model, Path(samples))
        seconds = float(np.median(np.diff(ticks))) if len(ticks) > 1 else None
        print(json.dumps({"seconds": seconds, "mib": peak_mib() - imported}))
        return

    with tempfile.TemporaryDirectory() as folder:
        samples = write_samples(Path(folder, "samples.npz"), BATCH * BATCHES)
        print(
            "| Batch of 16 | normfold | PyTorch | Time ratio | normfold | PyTorch | Memory ratio |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|")
        for job in filter(JOBS.__contains__, args.jobs):
            turns = [
                (
                    measure("normfold", job, args.model, samples),
                    measure("pytorch", job, args.model, samples, KEEP_MEMORY),
                )
                for _ in range(TURNS)
            ]
            ours = min((turn[0] for turn in turns), key=lambda result: result["seconds"])
            seconds = min(turn[1]["seconds"] for turn in turns)
            mib = measure("pytorch", job, args.model, samples)["mib"]
            print(
                f"| {JOBS[job]} | {ours['seconds']:.2f} s | {seconds:.2f} s "
                f"| {ours['seconds'] / seconds:.2f} "
                f"| {ours['mib']:.0f} MiB | {mib:.0f} MiB | {ours['mib'] / mib:.2f} |",
                flush=True,
            )
        if "growth" not in args.jobs:
            return
        print("\n| Memory | 16 samples | 160 samples | Ratio |\n|---|--:|--:|--:|")
        sets = [write_samples(Path(folder, f"{n}.npz"), n) for n in (16, 160)]
        for job in ("adapt", "norms"):
            few, many = (measure("normfold", job, args.model, path)["mib"] for path in sets)
            print(f"| {JOBS[job]} | {few:.0f} MiB | {many:.0f} MiB | {many / few:.2f} |")


if __name__ == "__main__":
    main()
