"""Float16 packages, made by the `normfold` command and emulated on inputs that it never saw.

    python benchmarks/half_accuracy.py [FOLDER...] [--paddle FOLDER] [--only NAME...]
                                       [--samples with|without] [--keep FOLDER]

A FOLDER holds NAME.onnx, NAME.npz to convert with and NAME.test.npz to judge on (else NAME.npz
again). A JSON file in it may give `convert` flags, as {NAME: {"flags": [...]}}. `--paddle` holds
det.onnx and rec.onnx, for rendered text. With neither, fixtures/half_cases.py gives the graphs.

The error is the L2 norm of the difference over that of ONNX Runtime's output, with optimisations
off, for the worst output of the worst sample. Convolutions and matrix products are counted in the
saved program. `--keep` keeps the packages, and converts only those that are not there yet.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import normfold
from normfold.runtime.formats.coreml.apple import proto

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "fixtures"), str(ROOT / "tests" / "support")]

PRODUCTS = {"conv", "conv_transpose", "linear", "matmul", "einsum", "scaled_dot_product_attention"}


def write_hard_cases(folder):
    import half_cases

    half_cases.write(half_cases.CASES, folder)
    for name in (build.__name__ for build in half_cases.CASES):
        shape = (16, *np.load(folder / f"{name}.npz")["x"].shape[1:])
        fresh = np.random.default_rng(1).standard_normal(shape, np.float32)
        np.savez(folder / f"{name}.test.npz", x=fresh)


def write_paddle(models, folder):
    from rendered_text import LINES, paddle_inputs, render

    others = {"det": render(LINES[::-1], 320, 480, 20), "rec": render(LINES[3:], 48, 320, 28)}
    flags = {}
    for name, seen in others.items():
        (folder / f"{name}.onnx").write_bytes((models / f"{name}.onnx").read_bytes())
        np.savez(folder / f"{name}.npz", x=seen)
        np.savez(folder / f"{name}.test.npz", x=paddle_inputs()[name])
        flags[name] = {"flags": ["--shape", ",".join(map(str, (1, *seen.shape[1:])))]}
    (folder / "flags.json").write_text(json.dumps(flags))


def convert(source, package, flags):
    """The command's JSON report, or its complaint."""
    if not (record := package.with_suffix(".json")).exists():
        command = [sys.executable, "-c", "from normfold.cli.main import start; start()", "convert"]
        done = subprocess.run(
            [*command, source, "-o", package, "--json", *flags], capture_output=True, text=True
        )
        if done.returncode:
            return f"exit {done.returncode}: {' '.join(done.stderr.split())[-300:]}"
        record.write_text(done.stdout)
    return json.loads(record.read_text())


def one_by_one(samples, reference):
    """Each sample's feeds. An array with an axis more than its input has is a stack of them."""
    shapes = {x.name: x.shape for x in reference.get_inputs()}
    first, samples = next(iter(shapes)), {name: samples[name] for name in shapes}
    if shapes[first][0] != 1 and len(samples[first]) == shapes[first][0]:
        return [samples]
    if shapes[first][0] != 1 and samples[first].shape[1:2] == (1,) and len(shapes[first]) == 3:
        return [samples]  # Time comes first, as in a recurrent layer.
    if len(samples[first]) == 1:
        return [samples]
    return [
        {
            n: np.asarray(a[i] if a.ndim > len(shapes[n]) else a[i : i + 1])
            for n, a in samples.items()
        }
        for i in range(len(samples[first]))
    ]


def errors(source, package, samples):
    """The worst relative error, and the largest difference in any scores that lie in 0..1."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    reference, session = onnxruntime.InferenceSession(source, options), normfold.load(package)
    relative, absolute = [], []
    for feeds in one_by_one(samples, reference):
        outputs = session.run({spec.name: feeds[spec.name] for spec in session.inputs})
        for right, got in zip(reference.run(None, feeds), outputs.values(), strict=True):
            right, got = right.astype(np.float64), got.reshape(right.shape)
            if "attention_mask" in feeds and right.ndim == 3:  # Nobody reads the padding's vectors.
                right, got = (a[feeds["attention_mask"] > 0] for a in (right, got))
            relative.append(np.linalg.norm(got - right) / max(np.linalg.norm(right), 1e-30))
            joined = right.ndim == 3 and right.shape[1] < right.shape[2]  # Boxes, then scores.
            for a, b in [(right, got), *([(right[:, 4:], got[:, 4:])] if joined else [])]:
                if a.size and a.min() >= 0 and a.max() <= 1:
                    absolute.append(np.abs(b - a).max())
    return np.max(relative), np.max(absolute) if absolute else None


def half_products(package):
    def types(block):
        for op in block.operations:
            yield from (kind for inner in op.blocks for kind in types(inner))
            if op.type in PRODUCTS:
                yield op.outputs[0].type.tensorType.dataType

    model = proto().Model_pb2.Model.FromString(next(package.rglob("*.mlmodel")).read_bytes())
    main = model.mlProgram.functions["main"]
    found = list(types(main.block_specializations[main.opset]))
    return f"{found.count(proto().MIL_pb2.FLOAT16)} of {len(found)}"


def measure(source, package, flags, samples):
    if isinstance(report := convert(source, package, flags), str):
        return [report]
    written = report["outputs"][0]
    try:
        relative, absolute = errors(source, package, samples)
    except normfold.NormfoldError as error:
        return [str(error)]
    ranges = written["safe_inputs"].items()
    safe = all(low <= samples[n].min() and samples[n].max() <= high for n, (low, high) in ranges)
    return [
        f"{relative:.1e}",
        "" if absolute is None else f"{absolute:.1e}",
        half_products(package),
        f"{written['float32_share']:.1%}",
        "yes" if safe else "no",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--paddle", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--samples", choices=["with", "without"])
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    print("| Model | Samples | Error | In 0..1 | Float16 products | Float32 share | Inputs safe |")
    print("|---|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as name:
        made, kept = Path(name), args.keep or Path(name)
        kept.mkdir(exist_ok=True)
        if args.paddle:
            write_paddle(args.paddle, made)
        elif not args.folders:
            write_hard_cases(made)
        for source in [file for at in (made, *args.folders) for file in sorted(at.glob("*.onnx"))]:
            if args.only and source.stem not in args.only:
                continue
            indexes = [json.loads(file.read_text()) for file in source.parent.glob("*.json")]
            flags = [f for index in indexes for f in index.get(source.stem, {}).get("flags", [])]
            seen, test = source.with_suffix(".npz"), source.with_suffix(".test.npz")
            samples = dict(np.load(test if test.exists() else seen))
            for mode in [args.samples] if args.samples else ["without", "with"]:
                given = [*flags, "--inputs", seen] if mode == "with" else flags
                cells = measure(source, kept / f"{source.stem}.{mode}.mlpackage", given, samples)
                print(f"| {source.stem} | {mode} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
