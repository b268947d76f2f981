"""Accuracy on foggy Fashion-MNIST after `adapt` and `train` on 2,048 foggy images.

    python benchmarks/training_accuracy.py FOLDER

fixtures/fashion_data.py writes FOLDER. Each saved model is scored by ONNX Runtime on the 10,000
foggy test images.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import normfold

MODEL = Path(__file__).parent.parent / "fixtures" / "fashion.onnx"
TRAIN = partial(normfold.train, labels="label", epochs=3)
JOBS = {
    "`adapt`": normfold.adapt,
    "`train --params norms --lr 5e-3`": partial(TRAIN, params="norms", lr=5e-3),
    "`train --params all --lr 1e-3`": partial(TRAIN, params="all", lr=1e-3),
}


def accuracy(model, test):
    session = ort.InferenceSession(model)
    logits = [session.run(None, {"image": part})[0] for part in np.split(test["image"], 20)]
    return np.mean(np.concatenate(logits).argmax(1) == test["label"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    test = dict(np.load(args.folder / "foggy_test.npz"))
    print(f"| Model | Accuracy, seed 0 | Range over {args.seeds} seeds | Time |\n|---|--:|--:|--:|")
    print(f"| As shipped | {accuracy(MODEL, test):.1%} | | |")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "tuned.onnx")
        for title, job in JOBS.items():
            scores, times = [], []
            for seed in range(args.seeds):
                start = time.perf_counter()
                job(MODEL, out, inputs=args.folder / "foggy_train.npz", seed=seed)
                times.append(time.perf_counter() - start)
                scores.append(accuracy(out, test))
            spread = f"{min(scores):.1%} to {max(scores):.1%}"
            print(f"| {title} | {scores[0]:.1%} | {spread} | {np.median(times):.1f} s |")


if __name__ == "__main__":
    main()
