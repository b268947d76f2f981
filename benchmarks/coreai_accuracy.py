"""Float16 .aimodel files on Apple's runtime, against their sources and against our emulation.

    python benchmarks/coreai_accuracy.py [FOLDER...] [--only NAME...]

Runs the models that a plain cast ruins, then each NAME.onnx in a FOLDER on the samples in NAME.npz,
as fixtures/make_zoo.py writes them. "Emulated" is the float16 .mlpackage of the same model, run by
normfold's emulation on any machine. Each figure is ‖a − b‖₂ / ‖b‖₂, for the worst sample.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import normfold
from normfold.runtime.engines.session import exact_session
from normfold.runtime.formats.table import read_model

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))


def distance(found, wanted):
    """Both are the outputs of each sample, by name."""
    errors = [
        np.linalg.norm(a[name].astype(np.float64) - b[name]) / np.linalg.norm(b[name])
        for a, b in zip(found, wanted, strict=True)
        for name in b
    ]
    return np.max(errors)


def measure(source, folder):
    """The errors of Apple's runtime and of the emulation, their gap, and the float32 ops."""
    reference = exact_session(read_model(source), rounding=False)
    with np.load(source.with_suffix(".npz")) as stored:
        arrays = {spec.name: stored[spec.name] for spec in reference.inputs}
    count = len(next(iter(arrays.values())))
    samples = [{name: rows[[index]] for name, rows in arrays.items()} for index in range(count)]
    shape = {name: array.shape for name, array in samples[0].items()}
    asset, package = folder / "model.aimodel", folder / "model.mlpackage"
    report = normfold.convert(source, asset, package, inputs=arrays, shape=shape, check=False)
    sessions = (
        reference,
        normfold.load(asset, "cpu"),
        exact_session(read_model(package), rounding=True),
    )
    exact, apple, emulated = ([session.run(sample) for sample in samples] for session in sessions)
    errors = distance(apple, exact), distance(emulated, exact), distance(apple, emulated)
    return errors, len(report.outputs[0].float32_ops)


def main():
    import half_cases

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    args = parser.parse_args()
    print("| Model | Apple's runtime | Emulated | Gap between them | Float32 ops |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        half_cases.write(half_cases.CASES, cases := Path(name, "cases"))
        for source in (path for f in (cases, *args.folders) for path in sorted(f.glob("*.onnx"))):
            if args.only and source.stem not in args.only:
                continue
            try:
                errors, wide = measure(source, Path(name))
                cells = [*(f"{error:.1e}" for error in errors), str(wide)]
            except normfold.NormfoldError as error:
                cells = [" ".join(str(error).split()), "", "", ""]
            print(f"| {source.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
