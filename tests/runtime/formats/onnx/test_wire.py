import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from tuning_models import save, weights_of

from normfold import NormfoldError
from normfold.runtime.formats.onnx.read import read_onnx
from normfold.runtime.formats.onnx.wire import parse_lean, write_lean


@pytest.fixture
def path(tmp_path):
    text = """g (float[1,300] x) => (float[1,500] y) {
        a = MatMul(x, first)  b = Add(a, bias)  c = Cast<to=1>(second)  y = MatMul(b, c)
    }"""
    second = np.random.default_rng(0).normal(size=(400, 500)).astype(np.float16)
    return save(tmp_path / "in.onnx", text, first=(300, 400), bias=(400,), second=second)


def test_large_weights_go_round_protobuf_and_give_the_same_bytes(path):
    with path.open("rb") as file:
        proto, places = parse_lean(file)
    assert list(places) == ["first", "second"] and proto.ByteSize() < 4000

    model = read_onnx(path)
    write_lean(model, written := io.BytesIO())

    for name, array in weights_of(path).items():
        np.testing.assert_array_equal(
            model.graph.initializers[name].const_value, array, strict=True
        )
    assert written.getvalue() == ir.to_proto(model).SerializeToString()


def test_a_large_weight_that_is_cut_short_is_refused(path):
    model, whole = onnx.load(path), path.read_bytes()
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    for damaged, message in [(whole[:300_000], "in.onnx"), (model.SerializeToString(), "damaged")]:
        path.write_bytes(damaged)
        with pytest.raises(NormfoldError, match=message):
            read_onnx(path)
