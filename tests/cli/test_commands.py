import subprocess
import sys

import numpy as np
import pytest
from small_models import oracle, residual_net, save_text

import normfold
from normfold.cli.main import COMMANDS

X = np.random.default_rng(0).standard_normal((12, 4, 10, 10), np.float32)


def test_help_lists_every_command_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-c", "import normfold.cli.main as m; m.start()"]
    result = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in result.stdout for name in COMMANDS)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "onnx", "coremltools", "llvmlite", "rich"}


def test_a_conversion_prints_its_summary_and_no_library_noise(tmp_path, fashion):
    command = [sys.executable, "-c", "import normfold.cli.main as m; m.start()", "convert", fashion]
    result = subprocess.run(
        [*command, "-o", tmp_path / "m.mlpackage"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "6 of 6 folded" in result.stdout
    assert len(result.stdout.splitlines()) < 10


def test_every_public_name_loads():
    assert all(getattr(normfold, name).__name__ == name for name in normfold.__all__)
    with pytest.raises(AttributeError):
        normfold.nothing  # noqa: B018


def test_run_saves_outputs_and_names_the_top_classes(tmp_path, cli):
    expected = oracle(residual_net(tmp_path / "free.onnx", batch="n"), {"x": X})["y"]
    np.savez(tmp_path / "x.npz", x=X)
    names = ["ant", "[red]bee", "cat", "dog", "eel"]
    (tmp_path / "names.txt").write_text("\n".join(names))
    command = ["run", residual_net(tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz"]
    command += ["--classes", tmp_path / "names.txt", "--top", 5]

    result = cli(*command, "-o", tmp_path / "y.npz")

    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-4)
    assert "ONNX Runtime, CPU" in result.stdout
    assert f"Sample 0: {names[expected[0].argmax()]} (" in result.stdout
    assert "[red]bee" in result.stdout
    top = cli(*command, "--json").json["top"]
    assert [row["classes"][0]["index"] for row in top] == expected.argmax(axis=1).tolist()
    (tmp_path / "names.txt").write_text("ant\nbee")
    assert "2 class names" in cli(*command).stderr


def test_run_saves_an_output_of_any_name(tmp_path, cli):
    model = save_text(tmp_path / "m.onnx", "(float[1,2] x) => (float[1,2] file) {file = Neg(x)}")
    np.save(tmp_path / "x.npy", [[1.0, 2.0]])
    cli("run", model, "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert np.load(tmp_path / "y.npz")["file"].tolist() == [[-1, -2]]


def test_bench_gives_ratios_to_the_first_model_and_flags_emulation(tmp_path, cli, fashion):
    normfold.convert(fashion, tmp_path / "m.mlpackage", check=False)
    result = cli("bench", fashion, tmp_path / "m.mlpackage", "--runs", 7, "--json")
    first, second = result.json["models"]
    assert second["speedup"] == pytest.approx(first["median_ms"] / second["median_ms"])
    assert 0 < first["median_ms"] <= first["p90_ms"]
    assert first["shapes"] == {"image": [1, 1, 28, 28]}
    assert ("emulated" in result.stderr) == second["emulated"] == (sys.platform != "darwin")


def test_a_bug_of_ours_is_one_line_and_never_reads_as_failed_parity(monkeypatch, fashion):
    from click.testing import CliRunner

    from normfold.cli.main import main

    monkeypatch.setattr("normfold.converter.jobs.verify.open_source", lambda *_: 1 / 0)
    result = CliRunner().invoke(main, ["verify", str(fashion), str(fashion)])
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1
    assert "ZeroDivisionError" in result.stderr
