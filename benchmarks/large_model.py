"""Peak memory of converting a model that is too large for one ONNX file.

    python benchmarks/large_model.py [--gigabytes 2.5] [--folder DIR]

Every weight belongs to a convolution whose norm folds, so all of the model is rewritten. ONNX
Runtime then runs both files, each in a process of its own. Needs twice the size in free disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS = 4096

RUN = f"""
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
x = numpy.random.default_rng(0).standard_normal((1, {CHANNELS}, 2, 2), numpy.float32)
numpy.save(sys.argv[2], onnxruntime.InferenceSession(sys.argv[1], options).run(None, {{"x": x}})[0])
"""


def write_model(path, gigabytes):
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((CHANNELS, CHANNELS, 1, 1), np.float32) * (2 / CHANNELS) ** 0.5
    nodes, tensors, x = [], [], "x"
    with path.with_suffix(".data").open("wb") as data:
        for layer in range(int(np.ceil(gigabytes * 1e9 / kernel.nbytes))):
            weight = onnx.TensorProto(name=f"w{layer}", data_type=1, dims=kernel.shape)
            weight.data_location = onnx.TensorProto.EXTERNAL
            place = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": kernel.nbytes,
            }
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            np.roll(kernel, layer, axis=0).tofile(data)
            vectors = rng.uniform(0.5, 1.5, (4, CHANNELS)).astype(np.float32)
            norm = [numpy_helper.from_array(v, f"n{layer}.{i}") for i, v in enumerate(vectors)]
            tensors += [weight, *norm]
            c, b, r = (f"{stem}{layer}" for stem in "cbr")
            nodes += [
                helper.make_node("Conv", [x, weight.name], [c]),
                helper.make_node("BatchNormalization", [c, *(t.name for t in norm)], [b]),
                helper.make_node("Relu", [b], [r]),
            ]
            x = r
    ends = [[helper.make_tensor_value_info(name, 1, [1, CHANNELS, 2, 2])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "large", *ends, tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return path.with_suffix(".data").stat().st_size


def measure(*command):
    """Seconds, and peak resident bytes, which include mapped pages."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2.5)
    parser.add_argument("--folder", type=Path, help="where to keep the temporary files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source, folded = Path(folder, "source.onnx"), Path(folder, "folded.onnx")
        size = write_model(source, args.gigabytes)
        normfold = Path(sys.executable).with_name("normfold")
        seconds, peak = measure(normfold, "convert", source, "-o", folded, "--no-check")
        for model in (source, folded):
            measure(sys.executable, "-c", RUN, model, model.with_suffix(".npy"))
        before, after = (np.load(model.with_suffix(".npy")) for model in (source, folded))
        nodes = onnx.load(folded, load_external_data=False).graph.node
    norms = sum(node.op_type == "BatchNormalization" for node in nodes)
    error = np.linalg.norm(after - before) / np.linalg.norm(before)
    print("| Model | Time | Peak memory | Memory / size | Norms left | Error |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {size / 1e9:.2f} GB | {seconds:.1f} s | {peak / 1e9:.2f} GB | {peak / size:.2f} "
        f"| {norms} | {error:.1e} |"
    )


if __name__ == "__main__":
    main()
