"""Reading and running an .aimodel that another tool wrote, whole or not."""

import asyncio
import hashlib
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from core_ai import save_as_it_is
from half_models import parse

import normfold
from normfold import NormfoldError
from normfold.runtime.engines import coreai as engine
from normfold.runtime.formats.coreai import worker
from normfold.runtime.formats.coreai.process import CoreAIProcess


@pytest.fixture(scope="module")
def asset(tmp_path_factory):
    text = """g (float16[N,2] x, bool flag) => (float16[N,2] y) <float16[2] w = {16384, 16896}> {
        scaled = Mul(x, w)
        y = Where(flag, scaled, x)
    }"""  # The text form gives float16 as bits: these are 2 and 3.
    return save_as_it_is(parse(text), tmp_path_factory.mktemp("asset") / "gain.aimodel")


def test_it_runs_quietly_at_any_batch_and_inside_an_event_loop(asset, capfd):
    async def in_a_notebook():
        session = normfold.load(asset)
        return session, session.run({"x": np.float16([[1, 2], [3, 3e4]]).T, "flag": np.True_})

    session, found = asyncio.run(in_a_notebook())

    assert list(map(str, session.inputs)) == ["x: float16 [?, 2]", "flag: bool []"]
    assert session.half and not session.emulated
    assert found["y"].tolist() == [[2, 9], [4, np.inf]]
    assert capfd.readouterr() == ("", "")


def flip_a_byte(path):
    data = bytearray((path / "main.mlirb").read_bytes())
    data[len(data) // 2] ^= 1
    (path / "main.mlirb").write_bytes(data)


def cut_short_with_its_hash(path):
    (path / "main.mlirb").write_bytes(data := (path / "main.mlirb").read_bytes()[:300])
    (path / "main.hash").write_bytes(hashlib.sha256(data).digest())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "is damaged"),
        (cut_short_with_its_hash, "finds no function"),
        (lambda path: (path / "metadata.json").write_text("{"), "Cannot read"),
        (lambda path: (path / "main.mlirb").unlink(), "a folder with main.mlirb"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_damaged_asset_gets_a_message(damage, message, asset, tmp_path):
    damage(copy := shutil.copytree(asset, tmp_path / "copy.aimodel"))

    with pytest.raises(NormfoldError, match=message):
        normfold.load(copy)


def test_a_crash_of_the_runtime_is_an_error_and_leaves_no_files(asset):
    process = CoreAIProcess()
    process.call("Cannot load", "load", str(asset), "main", None)

    os.kill(process._process.pid, signal.SIGSEGV)

    with pytest.raises(NormfoldError, match=r"Cannot run: .* crashed \(Segmentation fault"):
        process.call("Cannot run", "run", {})
    with pytest.raises(NormfoldError, match="has ended"):
        process.call("Cannot run", "run", {})
    assert not process._log.parent.exists()


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac may have the compute units")
def test_off_a_mac_there_is_only_the_cpu():
    assert "not a device" in engine.describe("cpu")
    for device in ("gpu", "ane"):
        with pytest.raises(NormfoldError, match="need macOS 27"):
            engine.describe(device)


def test_on_a_mac_a_device_becomes_the_preferred_compute_unit(monkeypatch):
    options = SimpleNamespace(cpu_only=lambda: "only CPU", from_preferred_compute_unit_kind=str)
    kinds = SimpleNamespace(gpu=lambda: "GPU", neural_engine=lambda: "Neural Engine")
    stand_in = SimpleNamespace(SpecializationOptions=options, ComputeUnitKind=kinds)
    monkeypatch.setattr(worker, "runtime", stand_in)

    chosen = [worker._specialization(device) for device in ("auto", "cpu", "gpu", "ane")]

    assert chosen == [None, "only CPU", "GPU", "Neural Engine"]
