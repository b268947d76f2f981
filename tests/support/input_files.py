"""One small, sound file of every kind that the command line reads."""

import json
import zipfile

import h5py
import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper
from PIL import Image

import normfold

NETWORK = """<ir_version: 10, opset_import: ["": 17]>
    net (float[n,3,4,4] x) => (float[n,2] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, "conv.weight")
        b = BatchNormalization(a, "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
        c = Relu(b)
        d = GlobalAveragePool(c)
        e = Flatten(d)
        y = Gemm<transB = 1>(e, "fc.weight")
    }"""


def write_input_files(folder, channels=4):
    rng = np.random.default_rng(0)
    norm = ("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
    shapes = {"conv.weight": (channels, 3, 3, 3), "fc.weight": (2, channels)}
    shapes |= dict.fromkeys(norm, channels)
    weights = {name: rng.uniform(0.1, 1, s).astype(np.float32) for name, s in shapes.items()}

    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    onnx.save(model, folder / "net.onnx")
    external = {"save_as_external_data": True, "location": "split.data", "size_threshold": 0}
    onnx.save(model, folder / "split.onnx", **external)
    normfold.convert(folder / "net.onnx", folder / "net.mlpackage", keep_norms=True, check=False)

    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    np.savez_compressed(folder / "weights.npz", **weights)
    with h5py.File(folder / "weights.h5", "w") as file:
        for place, name in enumerate(norm):
            file[f"layers/batch_normalization/vars/{place}"] = weights[name]
    layer = {"name": "bn", "epsilon": 0.01, "momentum": 0.9, "scale": True}
    layers = [{"class_name": "BatchNormalization", "config": layer}]
    with zipfile.ZipFile(folder / "weights.keras", "w") as archive:
        archive.write(folder / "weights.h5", "model.weights.h5")
        archive.writestr("config.json", json.dumps({"config": {"layers": layers}}))

    x = rng.standard_normal((4, 3, 4, 4), np.float32)
    np.savez(folder / "samples.npz", x=x, label=[0, 1, 1, 0], y=np.ones((4, 2), np.float32))
    np.save(folder / "samples.npy", x)
    for name in ("photo.png", "photo.jpg"):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / name)
    (folder / "classes.csv").write_text('index,name\n0,"cat, small"\n1,dog\n')
    (folder / "classes.json").write_text('{"id2label": {"0": "cat", "1": "dog"}}')
