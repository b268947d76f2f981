"""Writes `tests/released/files`: what a release stored, printed and promised.

Run it only with that release installed, from the root of its own checkout:

    python release_record.py FOLDER

The present files are those of commit 4349de0, and are never rewritten.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import helper, numpy_helper

import normfold
from normfold.cli.main import main

TRAINING = {"labels": "label", "params": "all", "epochs": 2, "batch_size": 8, "lr": 1e-2}
JSON_COMMANDS = [
    "convert source.onnx -o o.onnx --precision fp16 --inputs source.npz",
    "verify source.onnx half.onnx --layers",
    "verify classifier.onnx trained.onnx",
    "run app.mlpackage --inputs pixels.npz -o o.npz",
    "inspect source.onnx",
    "inspect app.mlpackage",
    "inspect norm.npz",
    "bench classifier.onnx --runs 1",
    "adapt classifier.onnx --inputs samples.npz -o o.onnx",
    "train classifier.onnx --inputs samples.npz --labels label --epochs 1 -o o.onnx",
    "devices",
]


def key_paths(data, prefix=""):
    """Every key of a JSON value as `a.b[].c`, but for counts, whose keys are data."""
    if isinstance(data, list):
        return {path for item in data for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(data, dict) or prefix.endswith(("ops", "counts")):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): item for key, item in data.items()}
    return {found for path, item in paths.items() for found in (path, *key_paths(item, path))}


def public_names():
    """For each public name, its parameters in order, and its attributes."""
    found = {}
    for name in normfold.__all__:
        item = getattr(normfold, name)
        members = set(dir(item)) if isinstance(item, type) else set()
        if dataclasses.is_dataclass(item):
            members |= {field.name for field in dataclasses.fields(item)}
        parameters = []
        with contextlib.suppress(ValueError):  # An exception with no __init__ has no signature.
            parameters = list(inspect.signature(item).parameters.values())
        found[name] = {
            "positional": [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD],
            "keywords": [p.name for p in parameters],
            "members": sorted(member for member in members if member[0] != "_"),
        }
    return found


def flags():
    commands = {name: main.get_command(None, name) for name in main.list_commands(None)}
    return {
        name: sorted(flag for p in command.params for flag in p.opts if flag.startswith("-"))
        for name, command in commands.items()
    }


def _save(path, nodes, inputs, outputs, weights):
    ends = [[helper.make_tensor_value_info(*end) for end in ends] for ends in (inputs, outputs)]
    tensors = [numpy_helper.from_array(np.float32(a), name) for name, a in weights.items()]
    graph = helper.make_graph(nodes, "g", *ends, tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def _network(path, rng, gain, name, extra=()):
    def node(op, inputs, output, **attributes):
        return helper.make_node(op, inputs.split(), [output], name=f"{output}_node", **attributes)

    nodes = [
        node("Conv", f"{name} w1", "c1"),
        node("Relu", "c1", "r1"),
        node("BatchNormalization", "r1 g1 b1 m1 v1", "n1"),
        node("Conv", "n1 w2", "c2", pads=[1] * 4),
        node("BatchNormalization", "c2 g2 b2 m2 v2", "n2"),
        node("Relu", "n2", "r2"),
        node("GlobalAveragePool", "r2", "pooled"),
        node("Flatten", "pooled", "flat"),
        node("Gemm", "flat w3 b3", "scores", transB=1),
    ]
    if extra:
        nodes.append(node("ArgMax", "scores", "best/class", axis=1, keepdims=0))
    weights = {
        "w1": rng.normal(0, 0.2 * gain, (4, 3, 3, 3)),
        "w2": rng.normal(0, 0.2, (4, 4, 3, 3)),
        "w3": rng.normal(0, 1, (3, 4)),
        "b3": rng.normal(0, 1, 3),
    }
    for index, size in ((1, gain), (2, 1)):
        weights[f"g{index}"], weights[f"b{index}"] = rng.uniform(0.5, 1.5, (2, 4))
        weights[f"m{index}"] = rng.uniform(0.1, 0.5, 4) * size
        weights[f"v{index}"] = rng.uniform(0.2, 0.6, 4) * size**2
    _save(path, nodes, [(name, 1, ["N", 3, 8, 8])], [("scores", 1, ["N", 3]), *extra], weights)


def _converted(rng):
    """normfold.pairing, normfold.changes and normfold.source."""
    _network("source.onnx", rng, 1e5, "input:0", [("best/class", 7, ["N"])])
    pixels = rng.integers(0, 256, (4, 3, 8, 8)).astype(np.float32)
    samples = {"input:0": (pixels / 255 - 0.5) / 0.25}
    np.savez("pixels.npz", **{"input:0": pixels})
    np.savez("source.npz", **samples)
    normfold.convert("source.onnx", "half.onnx", precision="fp16", inputs=samples)
    image = normfold.ImageInput(scale=1 / 255, mean=[0.5], std=[0.25], color="BGR")
    options = normfold.CoreMLOptions(images={"": image}, classes=["ant", "bee", "cat"])
    normfold.convert("source.onnx", "app.mlpackage", coreml=options, inputs=samples)


def _layer(rng):
    """normfold.layer, and what one more step gives."""
    optimizer = normfold.Adam(learning_rate=0.05, weight_decay=0.01)
    weights = normfold.BatchNormWeights(4, optimizer=optimizer, convention="pytorch", label="stem")
    layer = normfold.BatchNorm(weights, neuron=normfold.Neuron("relu", a=0.1), axis=-1)
    x, dy = rng.standard_normal((2, 6, 5, 4)).astype(np.float32)

    def step():
        _, state = layer.forward(x, training=True)
        weights.update(state, layer.backward(dy, state))

    step()
    step()
    layer.save("layer.safetensors")
    weights.save("weights.safetensors")
    y = layer(x)
    step()
    after = {name: getattr(weights, name) for name in ("gamma", "beta", "mean", "variance")}
    np.savez("layer.npz", x=x, dy=dy, y=y, **after)
    names = ("weight", "bias", "running_mean", "running_var")
    np.savez("norm.npz", **{f"bn.{n}": a for n, a in zip(names, after.values(), strict=True)})


def _training(rng):
    """normfold.training in the middle of an epoch, and the model that the whole run gives."""
    _network("classifier.onnx", rng, 1, "x")
    x = rng.standard_normal((32, 3, 8, 8)).astype(np.float32)
    np.savez("samples.npz", x=x, label=rng.integers(0, 3, 32))
    normfold.train("classifier.onnx", "trained.onnx", inputs="samples.npz", **TRAINING)

    def interrupt(now):
        if now.step == 6:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        normfold.train(
            "classifier.onnx", "run.onnx", inputs="samples.npz", checkpoint_every=1,
            progress=interrupt, **TRAINING,
        )  # fmt: skip


def _documented(pages):
    """What the manual shows. Programs only read results, and never make them."""
    manual, names = "".join(pages.values()), public_names()
    for name, facts in names.items():
        shown = {m for m in facts["members"] if re.search(rf"[`.]{m}\b", manual)}
        fields = set() if name == "State" else set(facts["keywords"])
        facts["members"] = [member for member in facts["members"] if member in shown | fields]
        if name in ("ConversionReport", "Parity", "ParityError", "Session", "State"):
            facts["positional"] = facts["keywords"] = []
    block = re.compile(r"^```(?:sh|python)\n.*?^```", re.MULTILINE | re.DOTALL)
    examples = {name: "\n".join(block.findall(text)) for name, text in pages.items()}
    return {"examples": examples, "names": names, "flags": flags(), "json": {}}


if __name__ == "__main__":
    paths = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    promised = _documented({path.name: path.read_text("utf-8") for path in paths})
    os.chdir(sys.argv[1])
    for write in (_converted, _layer, _training):
        write(np.random.default_rng(0))
    for line in JSON_COMMANDS:
        printed = CliRunner().invoke(main, [*line.split(), "--json"]).stdout
        promised["json"][line] = sorted(key_paths(json.loads(printed)))
    for scratch in Path().glob("o.*"):
        scratch.unlink()
    Path("promised.json").write_text(json.dumps(promised, indent=1) + "\n")
