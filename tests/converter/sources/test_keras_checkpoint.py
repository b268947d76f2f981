"""The files here are laid out as Keras 2.0 and Keras 3 write them."""

import json
import zipfile

import h5py
import numpy as np
import pytest
from small_models import oracle

from normfold.converter.sources.checkpoints import (
    inspect_checkpoint,
    read_checkpoint,
    read_stored_norm,
)
from normfold.converter.sources.norm_names import find_norms
from normfold.runtime.base.errors import NormfoldError

GAMMA, BETA, MEAN, VARIANCE = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
STATISTICS = {"mean": MEAN, "variance": VARIANCE}


def layer(class_name, name, **config):
    return {"class_name": class_name, "config": {"name": name, **config}}


def norm(name, epsilon, class_name="BatchNormalization", **config):
    return layer(class_name, name, epsilon=epsilon, momentum=0.99, **config)


MODEL = layer(
    "Functional",
    "model",
    layers=[
        layer("Lambda", "code", function="raise SystemExit"),
        norm("whole", 0.1),
        layer("LayerNormalization", "ln", epsilon=0.2),
        norm("no_gamma", 0.3, scale=False),
        norm("no_beta", 0.4, center=False),
        layer("Sequential", "inner", layers=[norm("bare", 0.5, "MyBN", scale=False, center=False)]),
    ],
)
EXPECTED = {
    "whole": (0.1, {"gamma": GAMMA, "beta": BETA, **STATISTICS}),
    "no_gamma": (0.3, {"beta": BETA, **STATISTICS}),
    "no_beta": (0.4, {"gamma": GAMMA, **STATISTICS}),
    "inner/bare": (0.5, STATISTICS),
}
GROUPS = {
    "whole": "layers/batch_normalization",
    "no_gamma": "layers/batch_normalization_1",
    "no_beta": "layers/batch_normalization_2",
    "inner/bare": "layers/sequential/layers/my_bn",
}


def write_numbered(path):
    with h5py.File(path, "w") as file:
        for name, group in GROUPS.items():
            for place, array in enumerate(EXPECTED[name][1].values()):
                file[f"{group}/vars/{place}"] = array
        for place in range(4):
            file[f"optimizer/vars/{place}"] = GAMMA
        file["layers/layer_normalization/vars/0"] = GAMMA
        file["layers/layer_normalization/vars/1"] = BETA
    return path


def write_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(write_numbered(path.with_suffix(".h5")), "model.weights.h5")
        archive.writestr("config.json", json.dumps(MODEL))
    return path


def write_named(path):
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps(MODEL)
        for name, (_, arrays) in EXPECTED.items():
            scope = name if "/" in name else f"{name}/{name}_1"
            for role, array in arrays.items():
                variable = f"moving_{role}" if role in STATISTICS else role
                file[f"model_weights/{scope}/{variable}:0"] = array
        file["model_weights/ln/ln/gamma:0"], file["model_weights/ln/ln/beta:0"] = GAMMA, BETA
    return path


@pytest.mark.parametrize(
    ("write", "name"), [(write_archive, "m.keras"), (write_named, "m.h5"), (write_named, "m.keras")]
)
def test_each_vector_gets_its_role_and_each_norm_its_epsilon(tmp_path, write, name):
    checkpoint = read_checkpoint(write(tmp_path / name))

    norms = [read_stored_norm(checkpoint, keys) for keys in find_norms(checkpoint)]

    np.testing.assert_equal({n.name: (n.epsilon, arrays) for n, arrays in norms}, EXPECTED)
    assert all(n.epsilon_stored for n, _ in norms)


def test_weights_alone_do_not_say_whether_a_vector_is_gamma_or_beta(tmp_path):
    norms = inspect_checkpoint(write_numbered(tmp_path / "m.weights.h5")).norms

    assert [(n.name, n.epsilon, n.epsilon_stored, bool(n.faults)) for n in norms] == [
        ("batch_normalization", 1e-3, False, False),
        ("batch_normalization_1", 1e-3, False, True),
        ("batch_normalization_2", 1e-3, False, True),
    ]


@pytest.mark.parametrize("route", ["link", "storage", "virtual"])
def test_data_in_other_files_is_not_followed(tmp_path, route):
    other, name = str(write_numbered(tmp_path / "other.h5")), "model_weights/n/n/gamma:0"
    with h5py.File(write_named(tmp_path / "m.h5"), "a") as file:
        if route == "link":
            file[name] = h5py.ExternalLink(other, "optimizer/vars/0")
        elif route == "storage":
            file.create_dataset(name, (3,), "f4", external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((3,), "f4")
            layout[:] = h5py.VirtualSource(other, "optimizer/vars/0", (3,))
            file.create_virtual_dataset(name, layout)

    with pytest.raises(NormfoldError, match="behind a link"):
        read_checkpoint(tmp_path / "m.h5")


def test_a_dataset_cannot_claim_all_memory(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        for role in ("moving_mean", "moving_variance"):
            file.create_dataset(f"bn/bn/{role}:0", (2**40,), "f4", chunks=(8,))

    with pytest.raises(NormfoldError, match="beyond the limit"):
        inspect_checkpoint(tmp_path / "m.h5")


def test_a_trained_keras_2_model(shared_models):
    norms = inspect_checkpoint(next((shared_models / "keras-xception").glob("*.hdf5"))).norms

    assert [n.name for n in norms] == [f"batch_normalization_{i}" for i in range(1, 15)]
    assert all(n.epsilon == 1e-3 and n.epsilon_stored and not n.faults for n in norms)


@pytest.mark.parametrize(
    ("stored", "shape", "axis"),
    [
        (-1, (1, 3, 3, 3), 3),
        ([3], (1, 3, 3, 3), 3),
        (1, (1, 3, 3, 3), 1),
        (2, (1, 3, 3, 3), 2),
        (None, (1, 3, 3, 3), 3),
        (-1, (1, 3, 4, 4), 1),
    ],
)
def test_the_stored_axis_is_used_where_it_fits(cli, tmp_path, stored, shape, axis):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        for role, array in {"moving_mean": MEAN, "moving_variance": VARIANCE}.items():
            file[f"model_weights/bn/bn/{role}:0"] = array
        if stored is not None:
            model = layer("Sequential", "model", layers=[norm("bn", 1e-3, axis=stored)])
            file.attrs["model_config"] = json.dumps(model)
    out, sizes = tmp_path / "o.onnx", ",".join(map(str, shape))
    assert cli("convert", path, "--layer", "bn", "--shape", sizes, "-o", out).exit_code == 0

    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = (np.moveaxis(x, axis, -1) - MEAN) / np.sqrt(VARIANCE + 1e-3)
    np.testing.assert_allclose(oracle(out, {"x": x})["y"], np.moveaxis(expected, -1, axis), 1e-5)
