"""ONNX Runtime's fused ops, against its own kernels."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from written_packages import emulate, noise, oracle, write

import normfold
from normfold.converter.passes.canonical.canonicalise import canonicalise

X = (2, 5, 8)
WINDOW = {"pads": [1, 0, 1, 0], "strides": [1, 2]}
FILTERS, PICTURE = noise(4, 3, 3, 3, seed=1), (1, 3, 6, 7)
GAIN, SHIFT, SKIP = noise(8, seed=2), noise(8, seed=3), noise(*X, seed=4)
QKV = noise(8, 24, seed=5) / 2, noise(24, seed=6)
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
KEYS = noise(2, 3, 8, seed=7), noise(2, 3, 8, seed=8)
CACHE = noise(2, 2, 2, 3, 4, seed=9)
TABLES = noise(9, 8, seed=1), noise(7, 8, seed=2), noise(2, 8, seed=3), GAIN, SHIFT
IDS = np.int32([[3, 8, 0, 1, 1], [2, 4, 5, 6, 7]])
GATE = [0.1, 0.4]
TWO = {"num_heads": 2}

CASES = [
    # op, x, the other inputs, attributes, and optionally the outputs that are read
    ("FusedConv", PICTURE, [FILTERS], {"activation": "Relu", **WINDOW}),
    ("FusedConv", PICTURE, [FILTERS, GAIN[:4], noise(1, 4, 4, 5)], {"activation": "Tanh"}),
    ("FusedConv", PICTURE, [FILTERS], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("FusedConv", PICTURE, [FILTERS], {"activation": "LeakyRelu", "activation_params": [0.3]}),
    ("FusedConv", PICTURE, [FILTERS], {"activation": "HardSigmoid", "activation_params": GATE}),
    ("FusedGemm", (3, 8), [QKV[0].T, QKV[1]], {"activation": "Relu", "transB": 1, "beta": 2.0}),
    ("FusedGemm", (3, 8), [QKV[0]], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedMatMul", X, [SKIP], {"transB": 1, "alpha": 0.25}),
    ("FusedMatMul", X, [noise(2, 5, 3)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
    ("Gelu", X, [], {}),
    ("BiasGelu", X, [SHIFT], {}),
    ("FastGelu", X, [SHIFT], {}),
    ("QuickGelu", X, [], {}),
    ("QuickGelu", X, [], {"alpha": 1.0}),
    ("SimplifiedLayerNormalization", X, [SKIP[0]], {"axis": 1, "epsilon": 0.1}),
    ("SkipLayerNormalization", X, [SKIP, GAIN, SHIFT, -GAIN], {"epsilon": 0.1}, (0, 3)),
    ("SkipLayerNormalization", X, [SKIP[0], GAIN], {}),
    ("SkipSimplifiedLayerNormalization", X, [SKIP, GAIN, SHIFT], {"epsilon": 0.1}, (0, 3)),
    ("EmbedLayerNormalization", IDS, [MASK, *TABLES, MASK], {}, (0, 1, 2)),
    ("EmbedLayerNormalization", IDS, [None, *TABLES[:2], None, GAIN, SHIFT, None, IDS % 7], {}),
    ("Attention", X, [*QKV], TWO),
    ("Attention", X, [*QKV, MASK], {"scale": 0.2, "mask_filter_value": -3.0, **TWO}),
    ("Attention", X, [*QKV, np.int32([3, 4])], TWO),
    ("Attention", X, [*QKV, np.int32([3, 5, 1, 2])], TWO),
    ("Attention", X, [*QKV, np.int32(noise(2, 5, 5) > -1), None, noise(1, 2, 5, 5)], TWO),
    ("Attention", X, [*QKV], {"qkv_hidden_sizes": [6, 6, 12], **TWO}),
    ("Attention", X, [*QKV, MASK], {"unidirectional": 1, **TWO}),
    ("Attention", X, [*QKV, None, CACHE], {"unidirectional": 1, **TWO}, (0, 1)),
    ("MultiHeadAttention", X, [*KEYS, QKV[1], MASK[:, 2:]], TWO),
    ("MultiHeadAttention", X, [*CACHE, None, None, noise(2, 1, 5, 3)], TWO),
    ("MultiHeadAttention", X, [SKIP, -SKIP], {"unidirectional": 1, **TWO}),
    ("MultiHeadAttention", X, [*KEYS, None, None, None, *CACHE], TWO, (0, 1, 2)),
]  # fmt: skip


def fused(kind, x, constants, attributes, read=(0,)):
    x = noise(*x) if isinstance(x, tuple) else x
    names = ["" if array is None else f"c{slot}" for slot, array in enumerate(constants)]
    count = max(read[-1] + 1, 2 if kind.startswith("Embed") else 1)
    results = [f"y{i}" if i in read or kind.startswith("Embed") else "" for i in range(count)]
    domain = "" if kind.startswith("Simplified") else "com.microsoft"
    given = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *names], results, domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info("x", given, x.shape)],
        [helper.make_empty_tensor_value_info(results[slot]) for slot in read],
        [
            numpy_helper.from_array(c, name)
            for c, name in zip(constants, names, strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), {"x": x}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_fused_op_becomes_standard_ops_that_core_ml_has(tmp_path, case):
    proto, feeds = fused(*case)
    model, wanted = ir.from_proto(proto), oracle(proto, feeds)
    canonicalise(model)
    assert list(model.opset_imports) == [""]
    standard = ir.to_proto(model)
    onnx.checker.check_model(standard, full_check=True)
    for results in (
        oracle(standard, feeds),
        emulate(write(proto, tmp_path / "m.mlpackage"), feeds),
    ):
        for got, want in zip(results, wanted, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=2e-5)


def test_a_form_with_no_respelling_is_kept():
    model = ir.from_proto(fused("Attention", X, [*QKV], {"do_rotary": 1, **TWO})[0])
    canonicalise(model)
    assert [node.op_type for node in model.graph] == ["Attention"]


def test_a_malformed_fused_op_gets_a_message():
    with pytest.raises(normfold.NormfoldError, match="not a valid Attention"):
        canonicalise(ir.from_proto(fused("Attention", X, [*QKV], {})[0]))
