"""`--bits` and `--max-size`, judged by ONNX Runtime and coremltools on the saved files."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from small_models import oracle, relative_error
from written_packages import emulate, noise, op_types, with_weights

import normfold
from normfold import CoreMLOptions, NormfoldError, ParityError
from normfold.converter.pipeline import compression, passes
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.quantised import read_quantised

PRODUCTS = ("conv", "conv_transpose", "linear", "matmul")

# name: the nodes, the shape of x, its channel axis, the shape of w, the length of the bias
LAYERS = {
    "conv": ("y = Conv<pads=[1,0,1,2], strides=[2,1]>(x, w, b)",
             (1, 24, 9, 8), 1, (48, 24, 3, 2), 48),
    "grouped": ("y = Conv<group=2, dilations=[2]>(x, w)", (1, 48, 30), 1, (96, 24, 3), 0),
    "depthwise": ("y = Conv<group=256>(x, w, b)", (1, 256, 8, 8), 1, (256, 1, 5, 5), 256),
    "transposed": ("y = ConvTranspose<strides=[2,2]>(x, w, b)",
                   (1, 32, 5, 5), 1, (32, 48, 2, 2), 48),
    "transposed_groups": ("y = ConvTranspose<group=2>(x, w, b)", (1, 48, 20), 1, (48, 48, 3), 96),
    "gemm": ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", (24, 48), 1, (48, 128), 128),
    "gemm_flipped": ("y = Gemm<transB=1>(x, w)", (24, 48), 1, (128, 48), 0),
    "matmul": ("h = MatMul(x, w) y = Add(b, h)", (1, 24, 48), 2, (48, 128), 128),
    "matmul_bare": ("y = MatMul(x, w)", (1, 2, 12, 48), 3, (48, 128), 0),
    "matmul_left": ("y = MatMul(w, x)", (1, 48, 24), 1, (128, 48), 0),
    "shared": ("h = MatMul(x, w) y = MatMul(h, w)", (1, 48, 80), 2, (80, 80), 0),
}  # fmt: skip


def lifelike(shape, axis, count, seed):
    """Like a network's own tensors: off centre, and alike in nearby channels and places."""
    x = noise(count * shape[0], *shape[1:], seed=seed)
    for along in {axis, len(shape) - 1}:
        for _ in range(3):
            x = x + np.roll(x, 1, along)
    return x / x.std() + 2


def save_layer(path, name, weights=None):
    nodes, x_shape, _, shape, bias = LAYERS[name]
    w = noise(*shape, seed=5) / 8 if weights is None else weights
    extra = {"b": noise(bias, seed=6)} if bias else {}
    proto = with_weights(f"(float{list(x_shape)} x) => (float y) {{ {nodes} }}", w=w, **extra)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(proto, path)
    return path


def samples_for(name, count=20, seed=1):
    return {"x": lifelike(*LAYERS[name][1:3], count, seed)}


def expanded_by_coremltools(path):
    ct = apple.coremltools()
    with apple.quiet():
        model = ct.models.MLModel(str(path), skip_model_load=True)
        spec, load = model.get_spec(), ct.converters.mil.frontend.milproto.load.load
        program = load(spec, spec.specificationVersion, model.weights_dir)
        ct.optimize.coreml._quantization_passes.WeightDecompressor(lambda op: True).apply(program)
    (layer,) = (op for op in program.functions["main"].operations if op.op_type in PRODUCTS)
    return (layer.x if layer.op_type == "matmul" else layer.weight).val


@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_beats_plain_rounding(tmp_path, name):
    source, path = save_layer(tmp_path / "m.onnx", name), tmp_path / "small.onnx"
    (report,) = normfold.convert(source, path, inputs=samples_for(name), bits=4).outputs
    assert [layer.bits for layer in report.compression.layers] == [4]
    w = noise(*LAYERS[name][3], seed=5) / 8
    assert path.stat().st_size < w.size / 2 + 4000
    step = 0.335 * w.std()  # The best even grid of 16 levels for such numbers.
    plain = save_layer(tmp_path / "p.onnx", name, (np.floor(w / step).clip(-8, 7) + 0.5) * step)
    feeds = samples_for(name, 1, seed=2)
    exact, ours, theirs = (oracle(p, feeds)["y"] for p in (source, path, plain))
    assert relative_error(ours, exact) < 0.5 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("name", "bits", "minimum_os"),
    [
        ("conv", 2, "iOS18"),
        ("matmul", 6, "iOS18"),
        ("transposed", 3, "iOS18"),
        ("gemm", 4, "iOS16"),
        ("matmul", 2, "iOS17"),
        ("matmul_left", 4, "iOS16"),
        ("transposed_groups", 4, "iOS16"),
        ("grouped", 8, "iOS16"),
    ],
)
def test_coremltools_expands_our_weights_as_we_do(tmp_path, name, bits, minimum_os):
    source, path = save_layer(tmp_path / "m.onnx", name), tmp_path / "m.mlpackage"
    options = CoreMLOptions(minimum_os=minimum_os)
    (report,) = normfold.convert(
        source, path, inputs=samples_for(name), bits=bits, coreml=options
    ).outputs
    assert report.parity.questions == dict.fromkeys(report.parity.questions, "passed")
    stored = [kind for kind in op_types(path) if kind.startswith("constexpr_")]
    wanted = ["constexpr_affine_dequantize" if bits == 8 else "constexpr_lut_to_dense"]
    assert stored == wanted + ["constexpr_blockwise_shift_scale"] * (minimum_os == "iOS18")
    assert report.size < np.prod(LAYERS[name][3]) * bits / 8 + 5000

    theirs = expanded_by_coremltools(path)
    (ours,) = filter(None, (read_quantised(node.outputs[0]) for node in read_model(path).graph))
    ours = ours.dequantised().astype(np.float16)
    assert np.array_equal(theirs, ours) or np.array_equal(theirs, ours.T)
    feeds = samples_for(name, 1, seed=2)
    assert relative_error(emulate(path, feeds)[0], oracle(source, feeds)["y"]) < 0.5**bits


@pytest.mark.parametrize("minimum_os", ["iOS16", "iOS18"])
def test_a_table_keeps_its_faint_rows(tmp_path, minimum_os):
    table = noise(200, 64) * np.geomspace(0.01, 10, 200, dtype=np.float32)[:, None]
    proto = with_weights("(int32[1,50] x) => (float[1,50,64] y) { y = Gather(t, x) }", t=table)
    onnx.save(proto, source := tmp_path / "m.onnx")
    ids, path = (
        np.random.default_rng(0).integers(0, 200, (20, 50), np.int32),
        tmp_path / "m.mlpackage",
    )
    options = CoreMLOptions(minimum_os=minimum_os)
    (report,) = normfold.convert(source, path, inputs={"x": ids}, bits=4, coreml=options).outputs
    assert report.size < table.size / 2 + 5000
    (rows,) = emulate(path, {"x": np.arange(50, dtype=np.int32)[None]})[0]
    assert relative_error(rows, table[:50]) < 0.12


def test_a_layer_within_a_branch_is_compressed(tmp_path):
    text = """(float[1,64] x, bool c) => (float[1,96] y) { y = If(c) <
        then_branch = a () => (float[1,96] p) { p = MatMul(x, w) },
        else_branch = b () => (float[1,96] q) { h = MatMul(x, w) q = Abs(h) }> }"""
    onnx.save(with_weights(text, w=noise(64, 96)), source := tmp_path / "m.onnx")
    samples = {"x": noise(20, 64), "c": np.array(True)}
    (report,) = normfold.convert(source, tmp_path / "o.onnx", inputs=samples, bits=4).outputs
    feeds = {"x": noise(1, 64, seed=3), "c": np.array(False)}
    assert report.size < 64 * 96 / 2 + 3000
    assert relative_error(oracle(report.path, feeds)["y"], oracle(source, feeds)["y"]) < 0.15


@pytest.fixture(scope="module")
def two_paths(tmp_path_factory):
    """Two layers alike, but that the second counts a hundred times as much."""
    text = """(float[N,128] x) => (float[N,128] y) {
        [faint] a = MatMul(x, u)  [touchy] b = MatMul(x, v)  t = Tanh(b)  r = Tanh(a)
        s = Mul(t, k)  y = Add(r, s) }"""
    arrays = {name: noise(128, 128, seed=seed) / 16 for seed, name in enumerate("uv")}
    path = tmp_path_factory.mktemp("two") / "m.onnx"
    onnx.save(with_weights(text, k=np.float32(100), **arrays), path)
    return path, {"x": noise(200, 128, seed=7)}


@pytest.mark.parametrize(("suffix", "size"), [(".onnx", "21kB"), (".mlpackage", 24_000)])
def test_a_size_is_spent_on_the_touchy_layer(tmp_path, two_paths, suffix, size):
    source, samples = two_paths
    (report,) = normfold.convert(
        source, tmp_path / f"m{suffix}", inputs=samples, max_size=size
    ).outputs
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= (21_000 if size == "21kB" else size)
    widths = {layer.name: layer.bits for layer in report.compression.layers}
    assert widths["faint"] == 2 and widths["touchy"] >= 6


def test_a_size_holds_when_the_file_grows_unforeseen(tmp_path, two_paths, monkeypatch):
    foreseen = compression._file_size
    monkeypatch.setattr(compression, "_file_size", lambda *given: foreseen(*given) - 6000)
    source, samples = two_paths
    normfold.convert(source, tmp_path / "m.onnx", inputs=samples, max_size=21_000, check=False)
    assert (tmp_path / "m.onnx").stat().st_size <= 21_000


def test_a_ruined_model_is_not_written(tmp_path, cli):
    text = "(float[N,96] x) => (float[N,96] y) { a = MatMul(x, u) s = Sin(a) y = MatMul(s, v) }"
    onnx.save(with_weights(text, u=noise(96, 96), v=noise(96, 96, seed=1)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", noise(100, 96, seed=2))
    words = (
        "convert",
        tmp_path / "m.onnx",
        "-o",
        tmp_path / "o.onnx",
        "--inputs",
        tmp_path / "x.npy",
    )
    result = cli(*words, "--bits", 3)
    assert result.exit_code == 1 and not (tmp_path / "o.onnx").exists()
    assert "by compression, 'y' loses" in result.stdout and "Translation: passed" in result.stdout
    assert "may have ruined" in cli(*words, "--bits", 3, "--no-check").stderr
    cli("verify", tmp_path / "m.onnx", tmp_path / "o.onnx", "--report", tmp_path / "r.html")
    assert "ABOVE the limit of 0.5" in (tmp_path / "r.html").read_text()
    result = cli(*words, "--bits", 3, "--tolerance", 2, "--json")
    found = result.json["outputs"][0]["compression"]
    feeds = {"x": noise(500, 96, seed=3)}
    real = relative_error(*(oracle(tmp_path / f"{name}.onnx", feeds)["y"] for name in "om"))
    assert (result.exit_code, found["samples"], found["made_samples"]) == (0, 20, False)
    assert found["losses"][0]["loss"] == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("step", ["fold", "narrow"])
def test_a_fault_beside_the_compression_is_not_taken_for_its_loss(tmp_path, monkeypatch, step):
    real = getattr(passes, step)

    def spoilt(model, *given, **keywords):
        report = real(model, *given, **keywords)
        bias = next(node for node in model.graph if node.op_type == "Conv").inputs[2]
        array = bias.const_value.numpy()
        bias.const_value = type(bias.const_value)(array + np.eye(48, dtype=array.dtype)[3] / 2)
        return report

    monkeypatch.setattr(passes, step, spoilt)
    source = save_layer(tmp_path / "m.onnx", "conv")
    with pytest.raises(ParityError, match="translation failed"):
        normfold.convert(source, tmp_path / "m.mlpackage", inputs=samples_for("conv"), bits=4)


def test_palettes_stay_when_converted_again(tmp_path):
    paths = [tmp_path / name for name in ("a.mlpackage", "b.mlpackage", "c.onnx", "d.mlpackage")]
    source = save_layer(tmp_path / "m.onnx", "conv")
    normfold.convert(source, paths[0], inputs=samples_for("conv"), bits=4, check=False)
    for earlier, path in pairwise(paths):
        (report,) = normfold.convert(earlier, path).outputs
        assert report.parity.questions["translation"] == "passed"
        assert report.size < 48 * 24 * 6 / 2 + 5000


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("o.onnx", {"bits": 5}, "is 2, 3, 4, 6 or 8"),
        ("o.onnx", {"bits": 4, "max_size": "1MB"}, "give one"),
        ("o.onnx", {"max_size": "big"}, "a size such as 5MB"),
        ("o.onnx", {"max_size": "3kB"}, "does not fit in 3,000 bytes"),
        ("o.onnx", {"bits": 4, "inputs": None}, "needs samples"),
        ("o.mlpackage", {"bits": 3, "coreml": CoreMLOptions(minimum_os="iOS17")}, "from iOS18"),
        ("o.mlpackage", {"bits": 8, "coreml": CoreMLOptions(minimum_os="iOS15")}, "from iOS16"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, two_paths, output, flags, message):
    with pytest.raises(NormfoldError, match=message):
        normfold.convert(two_paths[0], tmp_path / output, **{"inputs": two_paths[1]} | flags)
    assert not list(tmp_path.iterdir())


def test_a_dead_channel_does_not_keep_its_layer_from_float16(tmp_path):
    weights = noise(48, 24, 3, 2, seed=5) / 8
    weights[3] *= 1e-12
    source = save_layer(tmp_path / "m.onnx", "conv", weights)
    path, samples = tmp_path / "m.mlpackage", samples_for("conv")
    (report,) = normfold.convert(source, path, inputs=samples, bits=4).outputs
    assert not report.float32_ops
    feeds = samples_for("conv", 1, seed=2)
    (got,), (wanted,) = emulate(path, feeds), oracle(source, feeds).values()
    errors = np.square(got - wanted).mean(axis=(0, 2, 3))
    assert errors[3] < np.median(errors)
