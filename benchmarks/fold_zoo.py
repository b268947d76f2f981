"""What folding leaves of each zoo model, its error against PyTorch, and how much faster it runs.

python fixtures/make_zoo.py --out ZOO [--dynamo]
python benchmarks/fold_zoo.py ZOO [NAME ...] [--seconds 4]

Latency is ONNX Runtime's on one thread, with its own optimisations on for both models. "Control"
is the same ratio for a second session of the source, and so shows the noise.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import normfold


def count_ops(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def open_session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def error(session, x, y):
    (found,) = session.run(None, {"x": x})
    return np.linalg.norm(found - y) / np.linalg.norm(y)


def race(sessions, feeds, seconds):
    """Seconds for each round and session. They take turns, so that all meet the same conditions."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([])
        for session in sessions:
            session.run(None, feeds)  # Untimed: the caches are still the last model's.
            start = time.perf_counter()
            session.run(None, feeds)
            rounds[-1].append(time.perf_counter() - start)
    return np.array(rounds)


def measure(source, result, seconds):
    report = normfold.convert(source, result, check=False).outputs[0]
    before, after, data = count_ops(source), count_ops(result), np.load(source.with_suffix(".npz"))
    folded = open_session(result)
    cells = [
        source.stem,
        f"{before['BatchNormalization']} → {sum(not norm.folded for norm in report.norms)}",
        f"{before['Conv']} → {after['Conv']}",
        f"{error(folded, data['x'], data['y']):.1e}",
    ]
    if seconds:
        sessions = [open_session(source), folded, open_session(source)]
        times = race(sessions, {"x": data["x"]}, seconds)
        ratios = np.median(times[:, :1] / times[:, 1:], axis=0)
        cells += [f"{1e3 * np.median(times[:, 0]):.1f}", *(f"{ratio:.2f}×" for ratio in ratios)]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=4, help="of timing a model; 0 for none")
    args = parser.parse_args()
    sources = [args.zoo / f"{name}.onnx" for name in args.names] or sorted(args.zoo.glob("*.onnx"))
    columns = ["Model", "Norms", "Convolutions", "Error"]
    columns += ["Source, ms", "Speed-up", "Control"] * bool(args.seconds)
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as folder:
        for source in sources:
            cells = measure(source, Path(folder, "folded.onnx"), args.seconds)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
