"""Accuracy and speed of `--int8`, beside ONNX Runtime's own quantiser.

    uv run python benchmarks/int8.py PHOTOS MODEL.onnx... [--every N] [--packages] [--made]

PHOTOS holds 1,000 ImageNet photographs, one a class and in order, as the repository
EliSchwartz/imagenet-sample-images does. A model takes `x` of 1x3x224x224 with ImageNet's
preprocessing, as those from fixtures/make_zoo.py do. Every eighth photograph calibrates, and the
other 875 are scored, or every Nth of those.

The peer gets the folded model, a scale for each channel, and its defaults otherwise. Times are
medians on one thread of ONNX Runtime, with the files taking turns. `--packages` adds a Core ML
package, which is emulated and so has no time, and `--made` a conversion with no samples. With
`--keep FOLDER`, files that are already there are used again.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import quantization
from PIL import Image

import normfold

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TURNS = 40


def photograph(path):
    picture = Image.open(path).convert("RGB")
    width, height = (round(side * 256 / min(picture.size)) for side in picture.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture.crop((left, top, left + 224, top + 224)), np.float32)
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1))


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.feeds = ({"x": x[None]} for x in samples)

    def get_next(self):
        return next(self.feeds, None)


def write_files(source, folder, samples, args):
    def ours(**flags):
        return lambda path: normfold.convert(source, path, check=False, **flags)

    def peer(kind):
        folded = folder / f"{source.stem}.0.onnx"
        options = {"per_channel": True, "activation_type": quantization.QuantType[kind]}
        return lambda path: quantization.quantize_static(folded, path, Reader(samples), **options)

    fitted = ours(int8=True, inputs={"x": samples})
    rows = [
        ("float32", ".onnx", ours(), True),
        ("ONNX Runtime's quantiser", ".onnx", peer("QInt8"), True),
        ("the same, with unsigned activations", ".onnx", peer("QUInt8"), True),
        ("--int8", ".onnx", fitted, True),
        ("--int8, no samples", ".onnx", ours(int8=True), args.made),
        ("--int8, Core ML", ".mlpackage", fitted, args.packages),
    ]
    files = {}
    for number, (name, suffix, write, wanted) in enumerate(rows):
        if wanted:
            files[name] = path = folder / f"{source.stem}.{number}{suffix}"
            if not path.exists():
                write(path)
    return files


def runner(path):
    if path.suffix != ".onnx":
        session = normfold.load(path, device="cpu")
        return lambda x: session.run({"x": x})["y"]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def median_times(runs, x):
    times = {name: [] for name in runs}
    for _ in range(TURNS):
        for name, run in runs.items():
            run(x)  # Its weights come back into the cache.
            start = time.perf_counter()
            run(x)
            times[name].append(time.perf_counter() - start)
    return {name: np.median(seconds) for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--packages", action="store_true")
    parser.add_argument("--made", action="store_true")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    photos = sorted(args.photos.glob("*.JPEG"))
    samples = np.stack([photograph(path) for path in photos[::8]])
    labels = np.array([label for label in range(len(photos)) if label % 8])[:: args.every]
    print("| Model | File | MB | Top-1 | Agreement | Speed |\n|---|---|--:|--:|--:|--:|")
    for source in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            files = write_files(source, args.keep or Path(scratch), samples, args)
            runs = {name: runner(path) for name, path in files.items()}
            pictures = (photograph(photos[label])[None] for label in labels)
            picked = np.array([[run(x).argmax() for run in runs.values()] for x in pictures]).T
            native = {name: runs[name] for name, path in files.items() if path.is_file()}
            times = median_times(native, samples[:1])
            for (name, path), own in zip(files.items(), picked, strict=True):
                size = sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file())
                speed = f"{times['float32'] / times[name]:.2f}" if name in times else ""
                scores = f"{np.mean(own == labels):.1%} | {np.mean(own == picked[0]):.1%}"
                print(f"| {source.stem} | {name} | {size / 1e6:.1f} | {scores} | {speed} |")


if __name__ == "__main__":
    main()
