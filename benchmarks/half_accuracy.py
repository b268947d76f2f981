"""Float16 packages of models that a plain cast ruins, and of PaddleOCR, on inputs they never saw.

    python benchmarks/half_accuracy.py [--paddle FOLDER] [--real FOLDER]

The first folder holds det.onnx and rec.onnx. The second holds pairs of NAME.onnx and NAME.test.npz,
with NAME.npz to convert with. Each model is converted with samples and without, and emulated on
others: fresh noise, another page of rendered text, or the test samples. The worst sample counts.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import normfold

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "fixtures"), str(ROOT / "tests" / "support")]


def cases(folder):
    import half_cases

    half_cases.write(half_cases.CASES, folder)
    for name in (build.__name__ for build in half_cases.CASES):
        seen = np.load(folder / f"{name}.npz")["x"]
        fresh = np.random.default_rng(1).standard_normal((16, *seen.shape[1:]), np.float32)
        yield name, folder / f"{name}.onnx", seen, fresh


def paddle(folder):
    from rendered_text import LINES, paddle_inputs, render

    others = {"det": render(LINES[::-1], 320, 480, 20), "rec": render(LINES[3:], 48, 320, 28)}
    for name, seen in others.items():
        yield f"PaddleOCR {name}", folder / f"{name}.onnx", seen, paddle_inputs()[name]


def real(folder):
    for test in sorted(folder.glob("*.test.npz")):
        name = test.name.removesuffix(".test.npz")
        yield name, folder / f"{name}.onnx", dict(np.load(folder / f"{name}.npz")), test


def shape_of(seen):
    if isinstance(seen, dict):
        return {name: shape_of(rows) for name, rows in seen.items()}
    return (1, *seen.shape[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--paddle", type=Path)
    parser.add_argument("--real", type=Path)
    args = parser.parse_args()
    print("| Model | Error, with samples | Float32 ops | Error, without | Float32 ops |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        package = Path(name, "model.mlpackage")
        models = [*cases(Path(name)), *(paddle(args.paddle) if args.paddle else ())]
        models += real(args.real) if args.real else ()
        for title, source, seen, fresh in models:
            cells = []
            for inputs in (seen, None):
                shape = shape_of(seen)
                report = normfold.convert(source, package, inputs=inputs, shape=shape, check=False)
                error = normfold.verify(source, package, inputs=fresh, device="cpu").error
                cells += [f"{error:.1e}", str(len(report.outputs[0].float32_ops))]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
