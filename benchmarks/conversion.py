"""Whole-process time and memory of the commands, beside the peers, and the cost of `Session.run`.

python benchmarks/conversion.py MODEL.onnx PEERS

PEERS is the bin folder of an environment with onnx2coreml and onnxslim. Neither that environment
nor this one should have PyTorch, which coremltools would import.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3


def measure(command):
    """Seconds, and the peak resident MiB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def medians(*commands):
    rounds = [[measure(command) for command in commands] for _ in range(ROUNDS)]
    return [
        tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
    ]


def noise(model, count):
    import numpy as np

    import normfold

    rng = np.random.default_rng(0)
    return {
        spec.name: rng.standard_normal((count, *spec.shape[1:]), np.float32)
        for spec in normfold.load(model).inputs
    }


def save_noise(path, model, count):
    import numpy as np

    np.savez(path, **noise(model, count))


def run_overhead(model):
    """Both sides call one ONNX Runtime session, turn about: two sessions differ by more."""
    import onnxruntime

    import normfold

    made = []

    class Recorded(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            made.append(self)

    feeds = noise(model, 1)
    onnxruntime.InferenceSession = Recorded
    session = normfold.load(model)
    calls, times = (lambda: made[0].run(None, feeds), lambda: session.run(feeds)), ([], [])
    for _ in range(200):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("peers", type=Path)
    args = parser.parse_args()
    model, ours = args.model, Path(sys.executable).with_name("normfold")
    with tempfile.TemporaryDirectory() as name:
        package, plain = Path(name, "a.mlpackage"), Path(name, "a.onnx")
        races = {
            "onnx2coreml": (package, ["convert", model, "-o", Path(name, "b.mlpackage")]),
            "onnxslim": (plain, [model, Path(name, "b.onnx")]),
        }
        print("| job | normfold | peer | time | memory |\n|---|---|---|---|---|")
        for peer, (output, arguments) in races.items():
            command = [ours, "convert", model, "-o", output]
            *mine, (peer_t, peer_m) = medians(
                command, [*command, "--no-check"], [args.peers / peer, *arguments]
            )
            for job, (t, m) in zip(("checked", "--no-check"), mine, strict=True):
                print(
                    f"| to {output.suffix}, {job} | {t:.2f} s, {m:.0f} MiB | "
                    f"{peer}: {peer_t:.2f} s, {peer_m:.0f} MiB | "
                    f"{t / peer_t:.2f}x | {m / peer_m:.2f}x |"
                )
        print(f"| --help | {medians([ours, '--help'])[0][0]:.2f} s | | | |")
        for count in (4, 32, 128):
            samples = Path(name, "x.npz")
            # In a child, since a process inherits its parent's peak memory.
            writer = multiprocessing.Process(target=save_noise, args=(samples, model, count))
            writer.start()
            writer.join()
            t, m = measure([ours, "verify", model, package, "--layers", "--inputs", samples])
            print(f"| verify --layers, {count} samples | {t:.1f} s, {m:.0f} MiB | | | |")
    own, wrapped = run_overhead(model)
    print(
        f"| Session.run | {wrapped * 1e3:.2f} ms | ONNX Runtime: {own * 1e3:.2f} ms | "
        f"{wrapped / own - 1:+.2%} | |"
    )


if __name__ == "__main__":
    main()
