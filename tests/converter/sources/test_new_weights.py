import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

NORM = ("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
SHAPES = {"fc.weight": (5, 5), **dict.fromkeys(("fc.bias", *NORM), 5)}
PLAIN = f"""h = Gemm<transB=1>(x, "fc.weight", "fc.bias")
            y = BatchNormalization(h, {", ".join(f'"{name}"' for name in NORM)})"""
X = np.random.default_rng(0).standard_normal((3, 5), np.float32)


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(0.1, 2, shape).astype(np.float32) for name, shape in SHAPES.items()}


OLD, NEW = draw(1), draw(2)


def network(w):
    gamma, beta, mean, variance = (w[name] for name in NORM)
    return (X @ w["fc.weight"].T + w["fc.bias"] - mean) / np.sqrt(variance + 1e-5) * gamma + beta


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@pytest.fixture
def update(cli, tmp_path):
    """Convert a graph with new weights; return the outcome and, if it was written, its output."""

    def run(new, body=PLAIN, old=OLD, flags=()):
        header = '<ir_version: 10, opset_import: ["": 20]> g (float[3,5] x) => (float[3,5] y)'
        model = onnx.parser.parse_model(f"{header} {{ {body} }}")
        model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in old.items())
        onnx.save(model, source := tmp_path / "m.onnx")
        np.savez(weights := tmp_path / "w.npz", **new)
        out = tmp_path / "o.onnx"
        result = cli("convert", source, "--weights", weights, *flags, "-o", out)
        y = onnxruntime.InferenceSession(out).run(None, {"x": X})[0] if out.exists() else None
        return result, y

    return run


@pytest.mark.parametrize("prefix", ["", "module.", "model.net."])
def test_the_result_computes_with_the_new_weights(update, prefix):
    new = NEW | {"bn.num_batches_tracked": np.array(9)}
    result, y = update({prefix + name: array.astype(np.float64) for name, array in new.items()})

    np.testing.assert_allclose(y, network(NEW), atol=1e-4)
    assert "Took 6 of 6" in result.stdout and "Not in" not in result.stdout


def test_constants_of_the_models_code_need_no_new_value(update):
    body = 'z = Sub(x, "onnx::Sub_3")  ' + PLAIN.replace("(x,", "(z,")
    _, y = update(NEW, body, OLD | {"onnx::Sub_3": np.full(5, 1e-7, np.float32)})
    np.testing.assert_allclose(y, network(NEW), atol=1e-4)


def test_old_weights_stay_only_when_asked(update):
    new = without(NEW, "fc.bias") | {"aux.bias": NEW["fc.bias"]}
    result, y = update(new)
    assert result.exit_code == 2 and y is None
    assert all(word in result.stderr for word in ("'fc.bias'", "'aux.bias'", "--partial"))

    result, y = update(new, flags=["--partial"])

    np.testing.assert_allclose(y, network(NEW | {"fc.bias": OLD["fc.bias"]}), atol=1e-4)
    assert "left as they were: fc.bias." in result.stdout
    assert "not used: aux.bias." in result.stdout


def test_weights_that_the_exporter_merged_are_parted_again(update):
    body = f'"bn.running_var" = Identity("bn.weight")  {PLAIN}'
    _, y = update(NEW, body, without(OLD, "bn.running_var"))
    np.testing.assert_allclose(y, network(NEW), atol=1e-4)


MATMUL = (
    PLAIN.replace("Gemm<transB=1>(x,", 'MatMul(x, "onnx::MatMul_7") s = Add(h,')
    .replace('"fc.weight", ', "")
    .replace('(h, "bn', '(s, "bn')
)
TRANSPOSED = without(OLD, "fc.weight") | {"onnx::MatMul_7": OLD["fc.weight"].T}


def test_a_linear_that_was_transposed_and_renamed_is_found_by_its_bias(update):
    _, y = update(NEW, MATMUL, TRANSPOSED)
    np.testing.assert_allclose(y, network(NEW), atol=1e-4)


@pytest.mark.parametrize(
    ("new", "body", "old", "cause"),
    [
        (without(NEW, *NORM), PLAIN, OLD, "nothing for 4 of the model's weights"),
        (without(NEW, "fc.weight"), MATMUL, TRANSPOSED, "--partial"),
        (
            without(NEW, "fc.bias", "fc.weight") | {"w": OLD["fc.weight"]},
            MATMUL.replace("onnx::MatMul_7", "w"),
            without(OLD, "fc.weight") | {"w": OLD["fc.weight"], "fc.bias": np.ones(1, np.float32)},
            "nothing for 1 of",
        ),
        ({"other": X}, PLAIN, OLD, "No name in"),
        (NEW | {"fc.weight": X}, PLAIN, OLD, "[5, 5] in the model but [3, 5]"),
        (NEW | {"fc.bias": np.full(5, np.nan)}, PLAIN, OLD, "not finite"),
        (NEW | {"fc.bias": np.full(5, 1e99)}, PLAIN, OLD, "not finite in float32"),
        (NEW | {"fc.bias": np.arange(5)}, PLAIN, OLD, "float32 in the model, not int64"),
        (NEW | {"fc.weight": OLD["fc.weight"].T + 0.01}, PLAIN, OLD, "transposed"),
        ({f"{net}.{n}": a for net in "ab" for n, a in NEW.items()}, PLAIN, OLD, "equally well"),
        (without(NEW, "fc.bias"), MATMUL, TRANSPOSED, "'onnx::MatMul_7', perhaps out of 'fc.w"),
        (NEW, 'y = Gemm<transB=1>(x, "fc.weight", "fc.bias")', without(OLD, *NORM), "folded"),
        (
            NEW,
            PLAIN.replace("bn.running_var", "bn.weight"),
            without(OLD, "bn.running_var"),
            "several layers share 'bn.weight'",
        ),
        (
            without(NEW, "bn.running_var"),
            f'"bn.running_var" = Identity("bn.weight")  {PLAIN}',
            without(OLD, "bn.running_var"),
            "'bn.running_var' copies 'bn.weight'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" not in value else "",
)
def test_what_could_give_a_wrong_network_is_refused(update, new, body, old, cause):
    result, y = update(new, body, old)
    assert result.exit_code == 2 and cause in result.stderr and y is None
