"""Norm and ReLU in float32 on all cores, beside PyTorch, ONNX Runtime and a threaded copy.

    python benchmarks/layer_speed.py [first] [last] [matrix] [--plain-malloc]

Needs torch. The process restarts itself with glibc's malloc set never to return memory, or page
faults would slow PyTorch several times over. PyTorch runs its ReLU in place, and its backward
kernels without autograd. The copy is the faster of PyTorch's and NumPy's on one thread a core.
Contestants take turns; a time is the median of the calls in the best turn.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
IMAGES = [(32, 64, 112, 112), (32, 256, 56, 56), (32, 512, 28, 28), (32, 2048, 7, 7)]
SHAPES = {
    "first": IMAGES,
    "last": IMAGES,
    "matrix": [(256, 1024), (4096, 4096), (65536, 256), (1_000_000, 16)],
}
PASSES = ("inference", "training forward", "backward")
TURNS, TURN_SECONDS, FEWEST_CALLS = 9, 0.05, 3
EPSILON = 1e-5


def normfold_calls(x, dy, vectors):
    """With and without `out`."""
    import normfold

    layer = normfold.BatchNorm(normfold.BatchNormWeights(x.shape[1], *vectors), "relu")
    state = layer.forward(x)[1]
    return [
        {
            "inference": lambda out=out: layer(x, out),
            "training forward": lambda out=out: layer.forward(x, out=out)[0],
            "backward": lambda out=out: layer.backward(dy, state, out).x,
        }
        for out in (np.empty_like(x), None)
    ]


def pytorch_calls(x, dy, vectors):
    import torch

    x, dy, gamma, beta, mean, variance = map(torch.from_numpy, (x, dy, *vectors))
    y, *saved = torch.native_batch_norm(x, gamma, beta, None, None, True, 0.1, EPSILON)
    y.relu_()

    def backward():
        g = torch.ops.aten.threshold_backward(dy, y, 0)
        return torch.ops.aten.native_batch_norm_backward(
            g, x, gamma, None, None, *saved, True, EPSILON, [True] * 3
        )[0]

    norm = torch.nn.functional.batch_norm
    return {
        "inference": lambda: norm(x, mean, variance, gamma, beta).relu_(),
        "training forward": lambda: norm(x, None, None, gamma, beta, training=True).relu_(),
        "backward": backward,
    }


def onnxruntime_calls(x, vectors, threads):
    """It has no backward, and takes only channels first."""
    import onnx.parser
    import onnxruntime as ort

    if not x.flags.c_contiguous:
        return {}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    tensor, vector = f"float{list(x.shape)}", f"float[{x.shape[1]}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        norm ({tensor} x, {vector} g, {vector} b, {vector} m, {vector} v) => ({tensor} y) {{
            z = BatchNormalization(x, g, b, m, v)
            y = Relu(z)
        }}""")
    session = ort.InferenceSession(model.SerializeToString(), options)
    feeds = dict(zip("xgbmv", (x, *vectors), strict=True))
    return {"inference": lambda: session.run(None, feeds)[0]}


def copy_calls(x, pool, threads):
    import torch

    source = x.ravel("K")
    target = np.empty_like(source)
    first, *rest = zip(*(np.array_split(a, threads) for a in (target, source)), strict=True)

    def with_numpy():
        others = [pool.submit(np.copyto, *part) for part in rest]
        np.copyto(*first)
        for other in others:
            other.result()

    tensors = torch.from_numpy(target), torch.from_numpy(source)
    return {"numpy": with_numpy, "torch": lambda: torch.Tensor.copy_(*tensors)}


def turn(call):
    time.sleep(0.02)  # OpenMP's threads spin for a while after the contestant before.
    call()
    times = []
    while len(times) < FEWEST_CALLS or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(shape, layout, pool, threads):
    """Seconds by contestant and pass."""
    rng = np.random.default_rng(0)
    stored = (shape[0], *shape[2:], shape[1]) if layout == "last" else shape
    x, dy = (rng.random(stored, np.float32) - 0.5 for _ in range(2))
    if layout == "last":
        x, dy = np.moveaxis(x, -1, 1), np.moveaxis(dy, -1, 1)
    vectors = list(rng.uniform([[0.5], [-1], [-0.2], [0.1]], 1, (4, shape[1])).astype(np.float32))
    given, fresh = normfold_calls(x, dy, vectors)
    contestants = {
        "given": given,
        "fresh": fresh,
        "torch": pytorch_calls(x, dy, vectors),
        "ort": onnxruntime_calls(x, vectors, threads),
        "copy": copy_calls(x, pool, threads),
    }
    for name in PASSES:
        ours, theirs = given[name](), contestants["torch"][name]().numpy()
        assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs), (shape, name)
    calls = {(who, name): call for who, of in contestants.items() for name, call in of.items()}
    turns = [{key: turn(call) for key, call in calls.items()} for _ in range(TURNS)]
    return {key: min(times[key] for times in turns) for key in calls}


def report(layout, pool, threads):
    print(
        f"\n| {layout} | pass | ms | ms, no `out` | PyTorch ms | ONNX Runtime ms "
        f"| speed over PyTorch | the same, no `out` | copies |\n{'|---' * 9}|"
    )
    ratios = {name: [] for name in PASSES}
    for shape in SHAPES[layout]:
        times = measure(shape, layout, pool, threads)
        copy = min(times["copy", "numpy"], times["copy", "torch"])
        for name in PASSES:
            row = [times.get((who, name)) for who in ("given", "fresh", "torch", "ort")]
            ratios[name].append((row[2] / row[0], row[2] / row[1]))
            cells = ["" if seconds is None else f"{1e3 * seconds:.3g}" for seconds in row]
            cells += [f"{ratio:.2f}" for ratio in (*ratios[name][-1], row[0] / copy)]
            print(f"| {'×'.join(map(str, shape))} | {name} | {' | '.join(cells)} |", flush=True)
    for name, pairs in ratios.items():
        given, fresh = map(statistics.geometric_mean, zip(*pairs, strict=True))
        print(f"| geometric mean | {name} | | | | | {given:.2f} | {fresh:.2f} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", help="channels first, channels last, or matrices")
    parser.add_argument("--plain-malloc", action="store_true", help="leave malloc as it is")
    args = parser.parse_args()
    if not args.plain_malloc and not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)

    import torch

    from normfold.runtime.layer.kernels.cpu.threads import thread_count

    threads = thread_count()
    torch.set_num_threads(threads)
    print(f"{threads} threads, PyTorch {torch.__version__}")
    with ThreadPoolExecutor(threads) as pool:
        for layout in args.layouts or SHAPES:
            report(layout, pool, threads)


if __name__ == "__main__":
    main()
