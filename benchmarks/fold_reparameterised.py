"""Folding from the graph alone, beside timm's own re-parameterisation from the PyTorch source.

python benchmarks/fold_reparameterised.py FOLDER [NAME ...] [--seconds 2]

Exports into FOLDER what is not yet there, which needs torch, torchvision and timm.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from fold_zoo import count_ops, error, open_session, race

import normfold

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))

NAMES = """fastvit_t8 fastvit_sa12 repvit_m0_9 repghostnet_050 ghostnetv3_050 mobileone_s1
repvgg_b1g4 efficientvit_m0""".split()


def export(name, source, mark):
    import make_zoo
    import timm

    model, x = make_zoo.build(name), make_zoo.images(name, 1, seed=0)
    np.savez(source.with_suffix(".npz"), x=x.numpy(), y=model(x).detach().numpy())
    make_zoo.export(model, x, source)
    make_zoo.export(timm.utils.reparameterize_model(model), x, mark)


def measure(source, mark, result, seconds):
    normfold.convert(source, result, check=False)
    paths, data = (source, mark, result), np.load(source.with_suffix(".npz"))
    counts, sessions = list(map(count_ops, paths)), list(map(open_session, paths))
    cells = [source.stem]
    cells += [" / ".join(str(ops[op]) for ops in counts) for op in ("BatchNormalization", "Conv")]
    cells.append(f"{error(sessions[-1], data['x'], data['y']):.1e}")
    times = race(sessions, {"x": data["x"]}, seconds)
    return [*cells, " / ".join(f"{r:.2f}×" for r in np.median(times[:, :1] / times[:, 1:], axis=0))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=2, help="of timing a model")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(
        "| Model | Norms: source / timm / normfold | Convolutions | Error "
        "| Speed-up: timm / normfold |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names:
            source, mark = args.folder / f"{name}.onnx", args.folder / f"{name}.timm.onnx"
            if not mark.exists():
                export(name, source, mark)
            cells = measure(source, mark, Path(scratch, "folded.onnx"), args.seconds)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
