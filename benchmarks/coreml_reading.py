"""How close the emulation of other converters' Core ML files is to PyTorch.

    python benchmarks/coreml_reading.py zoo [NAME...]
    python benchmarks/coreml_reading.py options
    python benchmarks/coreml_reading.py onnx2coreml COMMAND FOLDER

`zoo` and `options` convert with coremltools, and need torch, torchvision and timm. `onnx2coreml`
runs that COMMAND on a FOLDER that fixtures/make_zoo.py wrote. normfold's writer plays no part.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import normfold
from normfold.runtime.formats.coreml import apple

sys.path.insert(0, str(Path(__file__).parent.parent / "fixtures"))

TARGETS = ["iOS15", "iOS16", "iOS17", "iOS18", "iOS26"]
FLOAT32, FLOAT16 = 1e-4, 2e-2


def emulated(path, x):
    [y] = normfold.load(path, device="cpu").run(x).values()
    return y


def error(path, x, expected):
    difference = emulated(path, x).reshape(expected.shape).astype(np.float64) - expected
    return np.linalg.norm(difference) / np.linalg.norm(expected)


def traced(name):
    """A zoo model, an input and PyTorch's output."""
    import make_zoo
    import torch

    model, x = make_zoo.build(name), make_zoo.images(name, 1, seed=0)
    with torch.no_grad(), apple.quiet():
        return torch.jit.trace(model, x), x.numpy(), model(x).numpy()


def convert(model, path, given, target=None, **options):
    ct = apple.coremltools()
    if path.suffix == ".mlmodel":
        options["convert_to"] = "neuralnetwork"
    else:
        options = {"compute_precision": ct.precision.FLOAT32} | options
        options["minimum_deployment_target"] = ct.target[target or "iOS18"]
    with apple.quiet():
        converted = ct.convert(model, inputs=[given], skip_model_load=True, **options)
    converted.save(str(path))
    return converted


def zoo_rows(folder, names):
    import make_zoo

    ct = apple.coremltools()
    for name, target in zip(names or make_zoo.NAMES, itertools.cycle(TARGETS)):
        model, x, y = traced(name)
        for path, form in ((folder / "m.mlpackage", target), (folder / "m.mlmodel", "mlmodel")):
            try:
                convert(model, path, ct.TensorType("x", x.shape), target)
            except TypeError:  # coremltools 9.0 with NumPy 2.4, on a traced size.
                yield f"{name}, {form}", None, FLOAT32
            else:
                yield f"{name}, {form}", error(path, x, y), FLOAT32


def option_rows(folder):
    """Trained ResNet-18, as apps ship it."""
    import torch

    ct = apple.coremltools()
    model, x, y = traced("resnet18")

    def reference(x):
        return model(torch.from_numpy(x)).detach().numpy()

    pixels = np.clip(x * 58 + 116, 0, 255).round()
    image = ct.ImageType("x", x.shape, 1 / 58, [-1.5, -2, -2.5], ct.colorlayout.BGR)
    seen = reference(pixels / 58 + np.float32([-1.5, -2, -2.5]).reshape(3, 1, 1))
    classes = ct.ClassifierConfig([f"class {n}" for n in range(1000)])
    side, small = ct.RangeDim(64, 512, default=224), x[..., :160, :160].copy()
    shapes = {
        "ranged": (1, 3, side, side),
        "enumerated": ct.EnumeratedShapes([x.shape, small.shape]),
    }
    for suffix in ("mlpackage", "mlmodel"):
        path = folder / f"m.{suffix}"
        convert(model, path, image, classifier_config=classes)
        yield f"BGR image classifier, {suffix}", error(path, pixels, seen), FLOAT32
        for kind, shape in shapes.items():
            convert(model, path, ct.TensorType("x", shape))
            yield f"{kind} shapes, {suffix}", error(path, small, reference(small)), FLOAT32
    for target in ("iOS16", "iOS18"):  # Compressed weights are stored differently from iOS 18 on.
        path = folder / "m.mlpackage"
        half = convert(model, path, ct.TensorType("x", x.shape), target, compute_precision=None)
        yield f"float16, {target}", error(path, x, y), FLOAT16
        yield from compressed_rows(folder, half, x, target)


def compressed_rows(folder, model, x, target):
    """Compression changes the answers, so the reference is coremltools' own expansion of it."""
    tools = apple.coremltools().optimize.coreml
    prune = tools.prune_weights, tools.OpMagnitudePrunerConfig(target_sparsity=0.5)
    recipes = {
        "int8": [(tools.linear_quantize_weights, tools.OpLinearQuantizerConfig("linear"))],
        "6-bit palette": [(tools.palettize_weights, tools.OpPalettizerConfig("uniform", 6))],
        "pruned": [prune],
    }
    if target == "iOS18":
        blocks = tools.OpLinearQuantizerConfig(dtype="int4", granularity="per_block")
        groups = tools.OpPalettizerConfig("uniform", 4, granularity="per_grouped_channel")
        recipes = {
            "int4 in blocks": [(tools.linear_quantize_weights, blocks)],
            "pruned, then grouped palettes": [prune, (tools.palettize_weights, groups)],
        }
    small, plain = folder / "small.mlpackage", folder / "plain.mlpackage"
    for name, steps in recipes.items():
        result = model
        with apple.quiet():
            for number, (step, config) in enumerate(steps):
                joint = {"joint_compression": True} if number else {}
                result = step(result, tools.OptimizationConfig(config), **joint)
            result.save(str(small))
            tools.decompress_weights(result).save(str(plain))
        yield f"{name}, {target}", error(small, x, emulated(plain, x)), FLOAT16


def onnx2coreml_rows(folder, command, zoo):
    for source in sorted(zoo.glob("*.onnx")):
        saved = np.load(source.with_suffix(".npz"))
        for suffix, options in (("mlpackage", ["--precision", "fp32"]), ("mlmodel", [])):
            path, row = folder / f"m.{suffix}", f"{source.stem}, {suffix}"
            words = [command, "convert", source, "-o", path, "--format", suffix, *options]
            made = subprocess.run(words, capture_output=True).returncode == 0
            yield row, error(path, saved["x"], saved["y"]) if made else None, FLOAT32


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("zoo")
    part.add_argument("names", nargs="*")
    part.set_defaults(rows=zoo_rows)
    parts.add_parser("options").set_defaults(rows=option_rows)
    part = parts.add_parser("onnx2coreml")
    part.add_argument("command")
    part.add_argument("zoo", type=Path)
    part.set_defaults(rows=onnx2coreml_rows)
    arguments = vars(parser.parse_args())

    missed = False
    print("| File | Error | Limit |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, found, limit in arguments.pop("rows")(Path(folder), **arguments):
            missed |= found is not None and not found <= limit
            shown = "the converter fails" if found is None else f"{found:.1e}"
            print(f"| {name} | {shown} | {limit:.0e} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
