"""Apple's runtime against our emulation of the same file. These run only on a Mac.

A compute unit that the Mac lacks, or on which Core ML would run nothing, is skipped. The packages
that normfold writes are run by benchmarks/mac_record.py.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
from coreml_files import ct, emulate, mb, network, noise, program, save_converted, save_spec

import normfold
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.coreml import compiling, native
from normfold.runtime.formats.coreml import package

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="needs Apple's Core ML runtime")

FLOAT32, FLOAT16 = 1e-4, 2e-2
X = noise(1, 4, 9, 10)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 8, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(compiling.CACHE_VARIABLE, str(tmp_path / "cache"))


def assert_agrees(path, feeds, limit=FLOAT32, device="cpu"):
    try:
        session = normfold.load(path, device)
    except NormfoldError as error:
        if any(words in str(error) for words in ("finds no", "none of", "needs Apple silicon")):
            pytest.skip(str(error))
        raise
    assert not session.emulated
    for (name, got), wanted in zip(session.run(feeds).items(), emulate(path, feeds), strict=True):
        assert got.shape == wanted.shape, name
        assert np.linalg.norm(got - wanted) <= limit * np.linalg.norm(wanted), name


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Enough work for Core ML to prefer an accelerator."""

    def build(x):
        for seed in range(6):
            x = mb.conv(x=x, weight=noise(64, 64, 3, 3, seed=seed) / 17, pad_type="same")
            x = mb.relu(x=x)
        return x

    path = tmp_path_factory.mktemp("heavy") / "m.mlpackage"
    source = program(build, {"x": (1, 64, 128, 128)}, "iOS16")
    return save_converted(path, source, "iOS16", compute_precision=ct.precision.FLOAT16)


@pytest.mark.parametrize("device", ["cpu", "gpu", "ane", "auto"])
def test_float16_on_each_compute_unit(heavy, device):
    assert_agrees(heavy, {"x": noise(1, 64, 128, 128)}, FLOAT16, device)


POOL = {"kernel_sizes": [3, 3], "strides": [2, 2], "pad_type": "custom", "pad": [1, 1, 1, 1]}
SIZE = {"target_size_height": 13, "target_size_width": 7}
OPEN_DEFINITIONS = {
    "nearest by size": lambda x: mb.resize_nearest_neighbor(x=x, **SIZE),
    "nearest by factor": lambda x: mb.upsample_nearest_neighbor(x=x, scale_factor_width=3),
    "bilinear by size": lambda x: mb.resize_bilinear(x=x, **SIZE),
    "bilinear by a fraction": lambda x: mb.upsample_bilinear(
        x=x, scale_factor_height=1.5, scale_factor_width=1.25, align_corners=False
    ),
    "average past the edge": lambda x: mb.avg_pool(x=x, ceil_mode=True, **POOL),
    "maximum past the edge": lambda x: mb.max_pool(x=x, ceil_mode=True, **POOL),
    "transposed with same padding": lambda x: mb.conv_transpose(
        x=x, weight=noise(4, 2, 3, 3), strides=[2, 2], pad_type="same"
    ),
}


@pytest.mark.parametrize("name", OPEN_DEFINITIONS)
def test_ops_whose_definition_leaves_room(tmp_path, name):
    source = program(OPEN_DEFINITIONS[name], {"x": X})
    assert_agrees(save_converted(tmp_path / "m.mlpackage", source), {"x": X})


@pytest.mark.parametrize("suffix", [".mlpackage", ".mlmodel"])
@pytest.mark.parametrize("layout", ["RGB", "BGR"])
def test_an_image_classifier(tmp_path, suffix, layout):
    def build(x):
        return mb.softmax(x=mb.linear(x=mb.flatten2d(x=x), weight=noise(4, 192) / 8))

    image = ct.ImageType("x", PIXELS.shape, 1 / 128, [-1, -0.5, 0], ct.colorlayout[layout])
    options = {"inputs": [image], "classifier_config": ct.ClassifierConfig(list("dcba"))}
    path = save_converted(tmp_path / f"m{suffix}", program(build, {"x": PIXELS}), **options)
    assert_agrees(path, {"x": PIXELS})


def test_a_range_of_sizes(tmp_path):
    shape = (1, 4, 9, ct.converters.mil.get_new_symbol())
    source = program(lambda x: mb.conv(x=x, weight=noise(2, 4, 3, 3)), {"x": shape})
    given = ct.TensorType("x", (1, 4, 9, ct.RangeDim(4, 32, default=8)))
    assert_agrees(save_converted(tmp_path / "m.mlpackage", source, inputs=[given]), {"x": X})


@pytest.mark.parametrize("instance", [False, True])
def test_a_legacy_batchnorm(tmp_path, instance):
    gamma, beta, mean, root = noise(4, 4)
    builder = network({"x": X.shape[1:]})
    flags = {"compute_mean_var": instance, "instance_normalization": instance}
    builder.add_batchnorm("norm", 4, gamma, beta, mean, root**2, "x", "y", **flags)
    assert_agrees(save_spec(tmp_path / "m.mlmodel", builder.spec), {"x": noise(2, 4, 9, 10)})


def test_a_hard_sigmoid_gate_that_states_no_slope(tmp_path):
    builder = network({"x": (3,), "h": (4,), "c": (4,)}, ["y", "h_out", "c_out"])
    weights = noise(4, 4, 4), noise(4, 4, 3), noise(4, 4)
    builder.add_unilstm(
        "lstm", *weights, 4, 3, ["x", "h", "c"], ["y", "h_out", "c_out"], "SIGMOID_HARD"
    )
    feeds = {"x": noise(1, 3), "h": noise(1, 4), "c": noise(1, 4, seed=1)}
    assert_agrees(save_spec(tmp_path / "m.mlmodel", builder.spec), feeds)


def test_a_model_that_does_not_compile_is_an_error(tmp_path):
    path = save_converted(tmp_path / "m.mlpackage", program(lambda x: mb.relu(x=x), {"x": X}))
    spec = package.read_spec(path)
    spec.specificationVersion = 99
    package.write_spec(path, spec)
    with pytest.raises(NormfoldError, match="Core ML cannot load"):
        normfold.load(path)


def test_the_compute_plan_arrives_as_clean_json(heavy):
    if not native.has_plans():
        pytest.skip("needs macOS 14.4")
    code = "from normfold.cli.main import start; start()"
    words = [sys.executable, "-c", code, "inspect", heavy, "--json"]
    placed = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["placement"]

    assert not placed["forecast"]
    assert [op["kind"] for op in placed["ops"]].count("conv") == 6
    assert set(placed["counts"]) <= {"Neural Engine", "GPU", "CPU"}
    assert len(list(compiling.cache_folder().iterdir())) == 1
