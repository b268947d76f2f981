"""Which devices a Mac is said to have, and which limit applies on them."""

import onnxruntime
import pytest
from stand_in_mac import Mac

import normfold
from normfold.runtime.engines import providers
from normfold.runtime.engines.table import ENGINES


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """ONNX Runtime's Core ML provider is native too: the CPU provider takes its ops."""
    monkeypatch.setattr(providers, "_is_mac", lambda: True)
    provider = providers._Provider("CPUExecutionProvider", "stand-in", {})
    monkeypatch.setattr(providers, "_core_ml", lambda *arguments: provider)
    return Mac(monkeypatch, tmp_path)


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_a_float32_onnx_file_has_the_float16_limit_on_the_neural_engine(mac, fashion):
    limits = {
        device: normfold.verify(fashion, fashion, device=device).outputs[0].tolerance
        for device in ("gpu", "ane")
    }
    assert limits == {"gpu": 1e-4, "ane": 2e-2}


@pytest.mark.filterwarnings("ignore:Duplicate provider")
@pytest.mark.parametrize(
    ("facts", "available"),
    [({}, True), ({"devices": ["cpu", "gpu"]}, False), ({"version": "12.6"}, False)],
)
def test_the_neural_engine_is_listed_only_where_it_would_be_used(mac, facts, available):
    vars(mac).update(facts)
    for engine in ("onnx", "coreml"):
        if available:
            assert ENGINES[engine].describe("ane")
        else:
            with pytest.raises(normfold.NormfoldError, match="Neural Engine"):
                ENGINES[engine].describe("ane")


def test_an_onnx_runtime_that_cannot_say_where_ops_run_is_refused(mac, fashion, monkeypatch):
    owner = onnxruntime.InferenceSession.__base__
    monkeypatch.delattr(owner, "get_provider_graph_assignment_info")
    with pytest.raises(normfold.NormfoldError, match=r"needs ONNX Runtime 1\.24"):
        normfold.load(fashion, "gpu")
