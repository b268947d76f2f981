"""How often `verify`, with no samples, catches a spoilt model, and how often it fails a sound one.

python benchmarks/verdicts.py FOLDER... [--only NAME...] [--faults 32] [--seed 0]

Each FOLDER holds NAME.onnx with samples in NAME.npz, as fixtures/make_zoo.py writes them. Needs
onnxsim, onnxslim, onnx2coreml, torch and timm beside normfold. The samples serve only to tell, with
plain ONNX Runtime, whether a change does harm.
"""

import argparse
import collections
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import normfold

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from spoilers import SPOILERS, Unsuited

HARM = 0.01  # The change of some sample's output, relative to that output.
MOST_SAMPLES = 4
SMALL = 2_500_000  # Bytes. A larger model is slow to convert, and gets a quarter of the faults.


def session(model, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, save_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, save_as
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def outputs(model, samples):
    """All outputs for each of the first samples."""
    runner = session(model)
    inputs = {given.name: (samples[given.name], len(given.shape)) for given in runner.get_inputs()}
    count = min(MOST_SAMPLES, *(len(array) for array, _ in inputs.values()))
    return [
        output
        for i in range(count)
        for output in runner.run(
            None,
            {n: a[i : i + 1] if a.ndim == rank else a[i, ...] for n, (a, rank) in inputs.items()},
        )
    ]


def change(before, after):
    """The largest relative change of an output; a result that is not finite is infinitely far."""
    errors = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in zip(before, after, strict=True)]
    return np.nan_to_num(errors, nan=np.inf).max()


def by_onnx_runtime(source, folder):
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session(onnx.load(source), level, str(path := folder / "optimised.onnx"))
    return path


def by_onnxsim(source, folder):
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], path := folder / "simplified.onnx")
    return path


def by_onnxslim(source, folder):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), path := folder / "slimmed.onnx")
    return path


def by_onnx2coreml(source, folder):
    import onnx2coreml

    onnx2coreml.convert(str(source)).save(str(path := folder / "peer.mlpackage"))
    return path


def by_coremltools(source, folder):
    """From the PyTorch model that the file was exported from, so only for the zoo."""
    import coremltools
    import make_zoo
    import torch

    x = torch.from_numpy(np.load(source.with_suffix(".npz"))["x"])
    traced = torch.jit.trace(make_zoo.build(source.stem), x)
    inputs = [coremltools.TensorType("x", x.shape)]
    package = coremltools.convert(traced, inputs=inputs, skip_model_load=True)
    package.save(str(path := folder / "apple.mlpackage"))
    return path


def by_normfold(source, folder):
    normfold.convert(source, path := folder / "own.mlpackage", check=False)
    return path


def as_half(source, folder):
    normfold.convert(source, path := folder / "half.onnx", precision="fp16", check=False)
    return path


TOOLS = [by_onnx_runtime, by_onnxsim, by_onnxslim, by_onnx2coreml, by_coremltools, by_normfold]
ROUTES = [by_onnx_runtime, by_normfold, by_onnxslim, as_half]
"""What a spoilt model goes through, in turn, before it is checked."""


def converted(tool, source, folder):
    """None where the tool cannot convert the model."""
    try:
        return tool(source, folder)
    except Exception as error:
        print(f"  {tool.__name__} cannot convert it: {' '.join(str(error).split())[:100]}")
        return None


def check_sound(source, folder, totals):
    for tool in TOOLS:
        if (candidate := converted(tool, source, folder)) is None:
            continue
        parity = normfold.verify(source, candidate)
        answer = parity.questions["translation"]
        totals.update(["unspoilt", f"unspoilt, translation {answer}"])
        if not parity.passed:
            # Float16 does ruin some models. That is so if precision fails on real samples too.
            real = normfold.verify(source, candidate, inputs=source.with_suffix(".npz"))
            ruined = real.questions["precision"] == "failed"
            totals["unspoilt, but wrong on real samples" if ruined else "false alarm"] += 1
        if not parity.passed or answer != "passed":
            print(f"  {tool.__name__}: {parity.questions} {parity.reasons}", flush=True)


def spoilt_models(source, rng, count):
    """Each with its fault, the node that holds it, and how far it moves the outputs."""
    original, samples = onnx.load(source), dict(np.load(source.with_suffix(".npz")))
    before, spoilers = outputs(original, samples), list(rng.permutation(SPOILERS)) * 8
    for spoiler in spoilers:
        (model := onnx.ModelProto()).CopyFrom(original)
        try:
            node = spoiler(model, rng)
            moved = change(before, outputs(model, samples))
        except (Unsuited, ValueError, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            continue
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
            continue
        if moved:
            yield model, spoiler.__name__, node.name or node.output[0], moved
            if not (count := count - 1):
                return


def check_spoilt(source, folder, totals, rng, count):
    for turn, (model, fault, node, moved) in enumerate(spoilt_models(source, rng, count)):
        onnx.save(model, spoilt := folder / "spoilt.onnx")
        route = ROUTES[turn % len(ROUTES)]
        parity = normfold.verify(source, converted(route, spoilt, folder) or spoilt)
        kind, first = "harmful" if moved > HARM else "slight", parity.first_divergence
        found = {
            "": True,
            " caught": not parity.passed,
            " by translation": parity.questions["translation"] == "failed",
            " among the nodes": first is not None and node in first.nodes,
            " named": first is not None and node == first.node,
        }
        totals.update(kind + key for key, true in found.items() if true)
        if not all(found.values()):
            what = f"{fault} at {node}, {route.__name__}, {moved:.1e}"
            print(f"  {kind}: {what}: {parity.reasons['translation']}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME")
    parser.add_argument("--faults", type=int, default=32, help="for each model below 2.5 MB")
    parser.add_argument("--no-sound", action="store_true", help="leave out the unspoilt models")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sources = [path for folder in args.folders for path in sorted(folder.glob("*.onnx"))]
    totals = collections.Counter()
    for source in sources:
        if args.only and source.stem not in args.only:
            continue
        print(f"{source.stem} (after {time.process_time():.0f} s)", flush=True)
        rng = np.random.default_rng([args.seed, zlib.crc32(source.stem.encode())])
        with tempfile.TemporaryDirectory() as name:
            if not args.no_sound:
                check_sound(source, Path(name), totals)
            if count := args.faults // (1 if source.stat().st_size < SMALL else 4):
                check_spoilt(source, Path(name), totals, rng, count)
        print(f"  so far {totals['harmful caught']} of {totals['harmful']} caught", flush=True)
    print(f"\nIn {time.process_time():.0f} s of CPU time:")
    for key, count in sorted({"false alarm": 0, **totals}.items()):
        print(f"{count:5} {key}")


if __name__ == "__main__":
    main()
