import numpy as np
import onnx
from folding import parse
from safetensors.numpy import save_file


def sick_model(folder, variance):
    model = parse(
        "(float[N,3,4] x) => (float[N,3,4] y)"
        "{ h = BatchNormalization(x, g, g, g, v)  y = Relu(h) }",
        g=[1.0, 0.0, 2.0],
        v=variance,
    )
    model.graph.node[0].name = "[bold]norm\x1b[0m"
    onnx.save(model, folder / "sick.onnx")
    return folder / "sick.onnx"


def test_it_shows_the_interface_the_ops_and_each_norm(cli, fashion):
    outcome = cli("inspect", fashion)
    assert outcome.exit_code == 0
    for words in ("image: float32 [N, 1, 28, 28]", "logits", "6 of 6 would fold", "forecast"):
        assert words in outcome.stdout
    report = cli("inspect", fashion, "--json", "--shape", "2,1,28,28").json
    assert report["outputs"][0]["shape"] == [2, 10]
    assert report["ops"]["BatchNormalization"] == 6
    assert "BatchNormalization" not in report["folded_ops"]
    assert [norm["neuron"] for norm in report["norms"]].count("relu") == 5


def test_it_flags_unhealthy_statistics_and_says_why_a_norm_stays(cli, tmp_path):
    text = cli("inspect", sick_model(tmp_path, [1e-9, 1.0, 1e6])).stdout
    for words in (
        "variance below epsilon in channel 0",
        "gamma zero in channel 1",
        "variance beyond float16 in channel 2",
        "cannot cross Relu",
        "[bold]norm",
    ):
        assert words in text
    assert "\x1b" not in text


def test_faulty_statistics_are_exit_2(cli, tmp_path):
    outcome = cli("inspect", sick_model(tmp_path, [1.0, np.nan, 1.0]))
    assert outcome.exit_code == 2
    assert "NaN in channel 1" in outcome.stderr


def test_it_reads_a_package(cli, fashion, tmp_path):
    package = tmp_path / "kept.mlpackage"
    assert cli("convert", fashion, "-o", package, "--keep-norms", "--no-check").exit_code == 0
    report = cli("inspect", package, "--json").json
    assert (report["format"], report["inputs"][0]["shape"]) == ("coreml", [1, 1, 28, 28])
    assert [norm["folded"] for norm in report["norms"]] == [True] * 6


def test_it_lists_the_norms_of_a_checkpoint(cli, tmp_path):
    roles = ("weight", "bias", "running_mean", "running_var")
    save_file({f"bn1.{r}": np.float32([1, 2]) for r in roles}, tmp_path / "net.safetensors")
    report = cli("inspect", tmp_path / "net.safetensors", "--json").json
    assert [norm["name"] for norm in report["norms"]] == ["bn1"]
