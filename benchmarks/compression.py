"""What `--bits` costs in top-1, beside coremltools' palettes.

    uv run python benchmarks/compression.py ZOO PHOTOS [--only TEXT]... [--keep FOLDER]

ZOO is a folder that fixtures/make_zoo.py wrote, whose two ResNets are trained. PHOTOS is a copy of
the repository EliSchwartz/imagenet-sample-images: one photograph a class, in order. Every eighth
calibrates, and the other 875 score. Each saved package is read back, and its weights are expanded
and run in float32 on ONNX Runtime. `loss` is the measure of docs/compression.md: first as the
conversion reported it, and then on the 875. Seconds are of one thread, for the whole
conversion but its check; set OMP_NUM_THREADS=1 for NumPy.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from PIL import Image

import normfold
from normfold.runtime.engines import ort as engine
from normfold.runtime.engines.emulation import widen
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, make_names_unique
from normfold.runtime.graph.quantised import expanded

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SCORED = [index for index in range(1000) if index % 8]

OURS = [  # model, bits, with samples, minimum OS
    ("resnet18", 4, True, "iOS18"),
    ("resnet18", 4, False, "iOS18"),
    ("resnet18", 3, True, "iOS18"),
    ("resnet18", 2, True, "iOS18"),
    ("resnet18", 2, False, "iOS18"),
    ("resnet18", 4, True, "iOS16"),
    ("resnet18", 4, False, "iOS16"),
    ("resnet50", 4, True, "iOS18"),
    ("resnet50", 4, True, "iOS16"),
]
THEIRS = {
    "one palette": {},
    "groups of 4, scaled": {
        "granularity": "per_grouped_channel",
        "group_size": 4,
        "enable_per_channel_scale": True,
    },
}


def read_photos(folder):
    """As timm crops them for these weights."""
    pixels = np.empty((1000, 224, 224, 3), np.uint8)
    for index, path in enumerate(sorted(folder.glob("*.JPEG"))):
        image = Image.open(path).convert("RGB")
        sizes = [max(235, round(side * 235 / min(image.size))) for side in image.size]
        left, top = ((side - 224) // 2 for side in sizes)
        image = image.resize(sizes, Image.Resampling.BICUBIC)
        pixels[index] = image.crop((left, top, left + 224, top + 224))
    return pixels


def normalised(pixels):
    x = (pixels / np.float32(255) - MEAN) / DEVIATION
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2))


def logits(path, pixels):
    model = read_model(path)
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        alias(node.outputs[0], builder_before(node).constant(expanded(node)))
    widen(model)
    make_names_unique(model)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    runs = (session.run(None, {"x": normalised(pixels[i : i + 1])})[0] for i in SCORED)
    return np.concatenate(list(runs))


def contestants(name, source, folder, samples):
    """Each is a title, and a function that writes a package and may return its report."""
    for model, bits, sampled, system in OURS:
        if model == name:

            def ours(path, bits=bits, sampled=sampled, system=system):
                options = normfold.CoreMLOptions(minimum_os=system)
                inputs = {"x": samples} if sampled else None
                flags = {"inputs": inputs, "bits": bits, "coreml": options, "check": False}
                return normfold.convert(source, path, **flags).outputs[0].compression

            yield f"--bits {bits}, {'125 samples' if sampled else 'none'}, {system}", ours
    for title, settings in THEIRS.items():

        def theirs(path, settings=settings):
            ct, plain = apple.coremltools(), folder / f"{name}.mlpackage"
            options = normfold.CoreMLOptions(minimum_os="iOS18")
            normfold.convert(source, plain, coreml=options, check=False)
            optimize = ct.optimize.coreml
            # Its own exact k-means, which needs no scikit-learn.
            kmeans = ct.models.neural_network.quantization_utils._get_kmeans_lookup_table_and_weight
            optimize._quantization_passes._get_kmeans_lookup_table_and_weight = (
                lambda bits, weight, **_: kmeans(bits, weight, force_kmeans1d=True)
            )
            config = optimize.OptimizationConfig(optimize.OpPalettizerConfig(nbits=4, **settings))
            with apple.quiet():
                model = ct.models.MLModel(str(plain), skip_model_load=True)
                optimize.palettize_weights(model, config).save(str(path))

        yield f"coremltools, 4 bits, {title}", theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", action="append", help="rows whose title has this text")
    parser.add_argument("--keep", type=Path, help="a folder for the packages")
    arguments = parser.parse_args()
    usual = engine.session_options
    engine.session_options = lambda optimise, threads=0: usual(optimise=optimise, threads=1)
    apple.coremltools()
    pixels = read_photos(arguments.photos)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        for name in ("resnet18", "resnet50"):
            source = arguments.zoo / f"{name}.onnx"
            rows = [
                (f"{name} {title}", write)
                for title, write in contestants(name, source, folder, normalised(pixels[::8]))
                if any(text in f"{name} {title}" for text in arguments.only or [""])
            ]
            if rows:
                score(source, rows, folder, pixels)


def score(source, rows, folder, pixels):
    stored = (value.const_value for value in read_model(source).graph.initializers.values())
    weights = sum(tensor.size for tensor in stored if len(tensor.shape) > 1)
    exact = logits(source, pixels)
    best = 100 * np.mean(exact.argmax(axis=1) == SCORED)
    print(f"{source.stem} float32: top-1 {best:.1f}", flush=True)
    for title, write in rows:
        path = folder / ("_".join(filter(None, map(_letters, title.split()))) + ".mlpackage")
        start = time.process_time()
        report = write(path)
        seconds = time.process_time() - start
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        found = logits(path, pixels)
        top1 = 100 * np.mean(found.argmax(axis=1) == SCORED)
        loss = np.sqrt((found - exact).var(axis=1).sum() / (exact - exact.mean(0)).var(1).sum())
        reported = "-" if report is None else f"{report.losses[0].loss:.2f}"
        print(
            f"{title}: top-1 {top1:.1f}, {best - top1:.1f} points lost, "
            f"{8 * size / weights:.2f} bits a weight, loss {reported} and {loss:.2f}, "
            f"{seconds:.0f} s",
            flush=True,
        )


def _letters(word):
    return "".join(filter(str.isalnum, word))


if __name__ == "__main__":
    main()
