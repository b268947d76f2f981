"""How well `verify --layers` does on the zoo: false alarms, and spoilt layers named.

python benchmarks/layer_search.py ZOO [--spoil 20] [--seed 0] [NAME ...]

ZOO is a folder that fixtures/make_zoo.py wrote. Each model is converted to both formats and must
raise no alarm. Then one norm or weight is spoilt at random places before converting, and the
reference's node must be named.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import normfold

FORMATS = (".onnx", ".mlpackage")


def spoil(model, rng):
    """Change one parameter that a single node reads; returns that node's name and the change."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    readers = [name for node in model.graph.node for name in node.input]
    kind = rng.choice(["gamma", "beta", "mean", "variance", "noise", "noise", "scaled", "filter"])
    slot = {"gamma": 1, "beta": 2, "mean": 3, "variance": 4}.get(kind)
    ops = ("BatchNormalization",) if slot else ("Conv", "Gemm")
    nodes = [
        node
        for node in model.graph.node
        if node.op_type in ops
        and (name := node.input[slot or 1]) in stored
        and readers.count(name) == 1
    ]
    node = nodes[rng.integers(len(nodes))]
    tensor = stored[node.input[slot or 1]]
    array = numpy_helper.to_array(tensor).copy()
    if kind in ("gamma", "variance", "scaled"):
        array *= 1.25
    elif kind == "filter":
        array[np.argmax(np.abs(array).reshape(len(array), -1).sum(axis=1))] *= -1
    else:
        array += 0.25 * np.sqrt(np.mean(array**2)) * rng.standard_normal(array.shape)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return node.name, kind


def compare(source, changed, output):
    normfold.convert(changed, output, check=False)
    return normfold.verify(source, output, inputs=source.with_suffix(".npz"), layers=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--spoil", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    sources = [args.zoo / f"{name}.onnx" for name in args.names] or sorted(args.zoo.glob("*.onnx"))
    rng = np.random.default_rng(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("| model | format | paired | alarms | nearest to its limit |\n|---|---|---|---|---|")
        for source in sources:
            for suffix in FORMATS:
                layers = compare(source, source, folder / f"out{suffix}").layers
                alarms = sum(layer.diverges for layer in layers)
                nearest = max(layer.local_error / layer.limit for layer in layers)
                print(
                    f"| {source.stem} | {suffix} | {len(layers)} | {alarms} | {nearest:.0%} |",
                    flush=True,
                )

        print("\n| model | format | spoilt | change | named | cause |\n|---|---|---|---|---|---|")
        exact = among = 0
        for turn in range(args.spoil):
            source, suffix = sources[rng.integers(len(sources))], FORMATS[turn % 2]
            model = onnx.load(source)
            node, kind = spoil(model, rng)
            onnx.save(model, folder / "spoilt.onnx")
            first = compare(
                source, folder / "spoilt.onnx", folder / f"out{suffix}"
            ).first_divergence
            exact += first is not None and node == first.node
            among += first is not None and node in first.nodes
            found = "nothing | " if first is None else f"{first.node} | {first.cause}"
            print(f"| {source.stem} | {suffix} | {node} | {kind} | {found} |", flush=True)
        print(f"\nOf {args.spoil}: {exact} named as the node, {among} among the nodes of its step.")


if __name__ == "__main__":
    main()
