import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

from normfold.converter.sources.checkpoints import inspect_checkpoint

RNG = np.random.default_rng(0)
GAMMA, BETA, MEAN = RNG.standard_normal((3, 4), np.float32)
VARIANCE = RNG.uniform(1e-3, 1e-2, 4).astype(np.float32)  # Small, so that epsilon shows.
VECTORS = (GAMMA, BETA, MEAN, VARIANCE)
TORCH = "bn.weight bn.bias bn.running_mean bn.running_var"


def named(names=TORCH, **more):
    return {name: v for name, v in zip(names.split(), VECTORS, strict=True) if name != "-"} | more


def save(folder, arrays, suffix=".npz"):
    path = folder / f"weights{suffix}"
    np.savez(path, **arrays) if suffix == ".npz" else safetensors.numpy.save_file(arrays, path)
    return path


def formula(x, epsilon=1e-5, gamma=GAMMA, beta=BETA, axis=1):
    x = np.moveaxis(x.astype(np.float64), axis, -1)
    return np.moveaxis(
        (x - MEAN) / np.sqrt(VARIANCE + np.float64(epsilon)) * gamma + beta, -1, axis
    )


def written(cli, path, *options, layer="bn", shape=(2, 4, 3, 5)):
    """The summary, an input, and what ONNX Runtime makes of it with the written file."""
    out, sizes = path.with_name("out.onnx"), ",".join(map(str, shape))
    result = cli("convert", path, "--layer", layer, "--shape", sizes, "-o", out, *options)
    assert result.exit_code == 0, result.stderr
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    return result.stdout, x, onnxruntime.InferenceSession(out).run(None, {"x": x})[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("names", "framework", "epsilon"),
    [
        (TORCH, "PyTorch", 1e-5),
        (TORCH.replace("bn.", "module._orig_mod.bn."), "PyTorch", 1e-5),
        ("bn.gamma bn.bias bn.running_mean bn.running_var", "PyTorch", 1e-5),
        ("bn/gamma:0 bn/beta:0 bn/moving_mean:0 bn/moving_variance:0", "Keras", 1e-3),
        ("bn_gamma bn_beta bn_running_mean bn_running_var", "Gluon and Turi Create", 1e-5),
        ("bn_gamma bn_beta bn_running_mean bn_running_std", "Keras 1", 1e-3),
        ("arg:bn_gamma arg:bn_beta aux:bn_moving_mean aux:bn_moving_var", "MXNet", 1e-3),
        ("bn/gamma bn/beta bn/avg_mean bn/avg_var", "Chainer", 2e-5),
        ("bn.scales bn.biases bn.rolling_mean bn.rolling_variance", "Darknet", 1e-5),
        ("bn.weight bn.bias bn._mean bn._variance", "Paddle", 1e-5),
        ("bn_scale bn_offset bn_mean bn_variance", "Paddle", 1e-5),
        ("bn.gamma bn.beta bn.mean bn.variance", "Core ML", 1e-5),
        ("params/bn/scale params/bn/bias batch_stats/bn/mean batch_stats/bn/var", "Flax", 1e-5),
        ("bn.scale bn.B bn.mean bn.var", "ONNX", 1e-5),
    ],
)
def test_each_frameworks_names_and_default_epsilon(cli, tmp_path, names, framework, epsilon):
    path = save(tmp_path, named(names), ".safetensors")
    assert [norm.name for norm in inspect_checkpoint(path).norms] == ["bn"]

    summary, x, y = written(cli, path)

    assert_close(y, formula(x, epsilon))
    assert f"Epsilon is {epsilon:g}, the {framework} default" in summary


@pytest.mark.parametrize(
    ("names", "gamma", "beta"),
    [
        ("- bn.bias bn.running_mean bn.running_var", 1, BETA),
        ("bn.weight - bn.running_mean bn.running_var", GAMMA, 0),
        ("- - bn.running_mean bn.running_var", 1, 0),
        ("- - batch_stats.bn.mean batch_stats.bn.var", 1, 0),
    ],
)
def test_gamma_and_beta_may_be_absent(cli, tmp_path, names, gamma, beta):
    _, x, y = written(cli, save(tmp_path, named(names)))
    assert_close(y, formula(x, gamma=gamma, beta=beta))


def test_other_normalisations_are_not_batch_norms(tmp_path):
    arrays = named("LayerNorm.weight LayerNorm.bias scaler.mean scaler.var")
    arrays |= named("gn/gamma gn/beta normalization/mean normalization/variance")
    assert inspect_checkpoint(save(tmp_path, arrays)).norms == []


def test_epsilon_is_the_options_then_the_files(cli, tmp_path):
    path = save(tmp_path, named(**{"bn.eps": np.array(0.25)}))

    summary, x, y = written(cli, path)
    assert_close(y, formula(x, 0.25))
    assert "Epsilon is 0.25, from the file" in summary
    summary, x, y = written(cli, path, "--epsilon", "0")
    assert_close(y, formula(x, 0))
    assert "Epsilon is 0, as given" in summary


@pytest.mark.parametrize(
    ("shape", "options", "axis"),
    [((7, 4), (), 1), ((1, 3, 5, 4), (), 3), ((1, 4, 4), (), 1), ((1, 4, 4), ("--axis", "-1"), 2)],
)
def test_images_and_matrices(cli, tmp_path, shape, options, axis):
    _, x, y = written(cli, save(tmp_path, named()), *options, shape=shape)
    assert_close(y, formula(x, axis=axis))


@pytest.mark.parametrize(
    ("neuron", "expected"),
    [
        ("relu", lambda z: np.maximum(z, 0)),
        ("relu:0.1", lambda z: np.where(z < 0, 0.1 * z, z)),
        ("relun:b=3,a=0", lambda z: np.clip(z, 0, 3)),
        ("prelu:a=act.weight", lambda z: np.where(z < 0, BETA[:, None, None] * z, z)),
    ],
)
def test_neurons_take_parameters(cli, tmp_path, neuron, expected):
    _, x, y = written(cli, save(tmp_path, named(**{"act.weight": BETA})), "--neuron", neuron)
    assert_close(y, expected(formula(x)))


def test_a_norm_becomes_a_checked_package(cli, tmp_path):
    path, out = save(tmp_path, named()), tmp_path / "n.mlpackage"
    x = np.random.default_rng(1).standard_normal((1, 4, 3, 3), np.float32)
    np.savez(tmp_path / "io.npz", x=x, y=np.maximum(formula(x), 0).astype(np.float32))

    cli("convert", path, "--layer", "bn", "--neuron", "relu", "--shape", "1,4,3,3", "-o", out)

    io = tmp_path / "io.npz"
    assert cli("verify", out, "--inputs", io, "--expected", io).exit_code == 0


def test_bfloat16_is_read(cli, tmp_path):
    arrays = named() | {"bn.weight": GAMMA.astype(ml_dtypes.bfloat16)}
    _, x, y = written(cli, save(tmp_path, arrays, ".safetensors"))
    assert_close(y, formula(x, gamma=arrays["bn.weight"].astype(np.float32)))


def test_a_layer_is_found_by_an_ending_only_if_that_is_unique(cli, tmp_path):
    arrays = named(TORCH.replace("bn.", "model.a.bn."))
    arrays |= {name.replace(".a.", ".b."): vector + 1 for name, vector in arrays.items()}
    path = save(tmp_path, arrays)

    _, x, y = written(cli, path, layer="a.bn")
    assert_close(y, formula(x))
    result = cli("convert", path, "--layer", "bn", "--shape", "1,4", "-o", tmp_path / "o.onnx")
    assert result.exit_code == 2 and "more than one" in result.stderr


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, "", "no graph. You can write one norm (--layer bn"),
        ({}, "--layer nb --shape 1,4", "Did you mean 'bn'?"),
        ({}, "--layer bn", "--shape 1,4,H,W"),
        ({}, "--layer bn --shape 1,5,5", "has 4 channels"),
        ({}, "--layer bn --shape 1,4,99999,99999", "beyond the limit"),
        ({}, "--layer bn --shape 1,4 --epsilon -1", "epsilon must be"),
        ({}, "--layer bn --shape 1,4 --neuron swush", "no neuron 'swush'"),
        ({}, "--layer bn --shape 1,4 --neuron relu:d=1", "parameters are a, b and c"),
        ({}, "--layer bn --shape 1,4 --neuron relu:a=big", "neither a number nor a tensor"),
        ({}, "--layer bn --shape 1,4 --weights w.npz", "--weights is for a model file"),
        ({"bn.running_var": -VARIANCE}, "--layer bn --shape 1,4", "variance is negative"),
        ({"bn.bias": BETA[:3]}, "--layer bn --shape 1,4", "beta has 3 values"),
    ],
)
def test_refusals_say_what_to_do(cli, tmp_path, changes, options, cause):
    path = save(tmp_path, named() | changes)
    result = cli("convert", path, *options.split(), "-o", tmp_path / "o.onnx")
    assert result.exit_code == 2 and cause in result.stderr


def test_a_model_file_has_no_use_for_layer(cli, fashion, tmp_path):
    result = cli("convert", fashion, "--layer", "bn", "-o", tmp_path / "o.onnx")
    assert result.exit_code == 2 and "--layer is for a checkpoint" in result.stderr


def test_inspect_lists_norms_in_order_with_their_health(cli, tmp_path):
    statistics = {
        "n1": (MEAN, VARIANCE, "ok"),
        "n2": (np.zeros(4), np.ones(4), "as if never trained"),
        "n3": (MEAN, VARIANCE * [1, 0, 1, 1], "below epsilon in channel 1"),
        "n10": (MEAN, VARIANCE + 1e5, "beyond float16 in 4 of 4 channels"),
        "n11": (
            MEAN * [1, 1, np.nan, 1],
            VARIANCE,
            "UNUSABLE: its mean is NaN in channel 2",
        ),
        "n12": (MEAN, None, "UNUSABLE: its running_var is missing"),
    }
    arrays = {}
    for name, (mean, variance, _) in reversed(statistics.items()):
        arrays |= {f"{name}.weight": GAMMA, f"{name}.running_mean": mean}
        arrays |= {} if variance is None else {f"{name}.running_var": variance}
    path = save(tmp_path, arrays)

    rows = cli("inspect", path).stdout.splitlines()[2:-1]

    for row, (name, (*_, health)) in zip(rows, statistics.items(), strict=True):
        assert row.split()[0] == name and health in row
    assert [norm["name"] for norm in cli("inspect", path, "--json").json["norms"]] == [*statistics]
