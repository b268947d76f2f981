"""How close Core ML packages of real networks are to their sources, by emulation.

    uv run python benchmarks/coreml_accuracy.py [--zoo FOLDER]... [--paddle FOLDER]

A zoo folder is one that fixtures/make_zoo.py wrote: its models are converted to float16 and
compared with PyTorch's saved outputs. The PaddleOCR folder holds det.onnx, rec.onnx and cls.onnx:
they are converted to float32 and compared with ONNX Runtime, optimisations off, on rendered text.
The converter never sees these inputs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

import normfold

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from rendered_text import paddle_inputs

ZOO_LIMIT, PADDLE_LIMIT = 1e-2, 1e-4


def error(source, x, expected, precision):
    """The worst sample's ‖package − expected‖ / ‖expected‖."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "model.mlpackage")
        normfold.convert(source, package, shape=x.shape, precision=precision, check=False)
        [y] = normfold.load(package, device="cpu").run({"x": x}).values()
    rows = len(expected)
    difference = (y.astype(np.float64) - expected).reshape(rows, -1)
    return max(
        np.linalg.norm(difference, axis=1) / np.linalg.norm(expected.reshape(rows, -1), axis=1)
    )


def zoo_rows(folder):
    for source in sorted(folder.glob("*.onnx")):
        saved = np.load(source.with_suffix(".npz"))
        found = error(source, saved["x"], saved["y"], "fp16")
        yield f"{folder.name}/{source.stem}", "float16", found, ZOO_LIMIT


def paddle_rows(folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, x in paddle_inputs().items():
        source = folder / f"{name}.onnx"
        [expected] = ort.InferenceSession(source, options).run(None, {"x": x})
        yield f"PaddleOCR {name}", "float32", error(source, x, expected, "fp32"), PADDLE_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--zoo", type=Path, action="append", default=[])
    parser.add_argument("--paddle", type=Path)
    arguments = parser.parse_args()
    sweeps = [
        *map(zoo_rows, arguments.zoo),
        paddle_rows(arguments.paddle) if arguments.paddle else [],
    ]
    print("| Model | Precision | Error | Limit | Within |\n|---|---|--:|--:|---|")
    missed = False
    for sweep in sweeps:
        for name, precision, found, limit in sweep:
            within = found <= limit
            missed |= not within
            verdict = "yes" if within else "NO"
            print(f"| {name} | {precision} | {found:.1e} | {limit:.0e} | {verdict} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
