"""Known faults of devices: found in coremltools' files, and absent from those that we write."""

from pathlib import Path

import device_cases
import numpy as np
import onnx
import pytest
from coreml_files import mb, network, noise, save_program, save_spec
from written_packages import emulate, one_node, op_types, oracle, write

import normfold
from normfold.runtime.formats.coreml.faults import KNOWN_FAULTS, device_faults
from normfold.runtime.formats.coreml.read import read_coreml

X, HALF, WHOLE = noise(2, 4), noise(2, 4).astype(np.float16), np.ones((2, 4), np.int32)
Q, V = noise(1, 3, 4), np.ones(4, np.float32)
POOL = {"kernel_sizes": [2], "strides": [2]}


def shifted(x):
    x = mb.sub(x=x, y=mb.reduce_max(x=x, axes=[1], keep_dims=True))
    return mb.reduce_log_sum_exp(x=x, axes=[1])


def attend(x, mask):
    return mb.scaled_dot_product_attention(query=x, key=x, value=x, attn_mask=mask)


def flexible():
    from coremltools.converters.mil import get_new_symbol

    length = get_new_symbol()
    return {"x": (1, length, 4), "mask": (1, length, length)}


FAULTY = {
    "softplus": (lambda x: mb.softplus(x=x), {"x": HALF}),
    "log_sum_exp": (lambda x: mb.reduce_log_sum_exp(x=x, axes=[1]), {"x": HALF}),
    "power_of_two": (lambda x: mb.pow(x=2.0, y=x), {"x": X}),
    "integer_linear": (lambda x: mb.linear(x=x, weight=WHOLE), {"x": WHOLE}),
    "integer_matmul": (lambda x: mb.matmul(x=x, y=WHOLE.T), {"x": WHOLE}),
    "scalar_gather": (
        lambda x, i: mb.gather(x=x, indices=mb.squeeze(x=i)),
        {"x": noise(2, 2, 2, 2, 2), "i": np.zeros(1, np.int32)},
    ),
    "batch_norm_3d": (
        lambda x: mb.batch_norm(x=x, mean=V, variance=V),
        {"x": noise(1, 4, 2, 2, 2)},
    ),
    "same_lower_pool": (lambda x: mb.max_pool(x=x, pad_type="same_lower", **POOL), {"x": Q}),
    "fractional_upsample": (
        lambda x: mb.upsample_nearest_neighbor(
            x=x, scale_factor_height=1.0, scale_factor_width=1.5
        ),
        {"x": noise(1, 1, 2, 4)},
    ),
    "wide_squeeze": (lambda x: mb.squeeze(x=x, axes=[0, 1]), {"x": Q}),
    "flexible_attention_mask": (attend, flexible()),
}
SOUND = {
    "float32 softplus": (lambda x: mb.softplus(x=x), {"x": X}),
    "shifted log-sum-exp": (shifted, {"x": HALF}),
    "a square": (lambda x: mb.pow(x=x, y=2.0), {"x": X}),
    "a power of three": (lambda x: mb.pow(x=3.0, y=x), {"x": X}),
    "a float linear": (lambda x: mb.linear(x=x, weight=X), {"x": X}),
    "a pool": (lambda x: mb.max_pool(x=x, pad_type="same", **POOL), {"x": Q}),
    "a fixed mask": (attend, {"x": Q, "mask": noise(1, 3, 3)}),
}


def found(path):
    return [fault.name for fault in device_faults(read_coreml(path))]


@pytest.mark.parametrize("fault", KNOWN_FAULTS, ids=lambda fault: fault.name)
def test_each_fault_is_found_documented_and_not_written_again(tmp_path, fault):
    theirs = save_program(tmp_path / "theirs.mlpackage", *FAULTY[fault.name], "iOS18")
    assert found(theirs) == [fault.name]
    manual = Path(__file__).parents[4] / "docs" / "mac.md"
    assert f"`{fault.name}`" in manual.read_text()

    normfold.convert(theirs, ours := tmp_path / "ours.mlpackage", check=False)
    assert found(ours) == []


@pytest.mark.parametrize("name", SOUND)
def test_the_sound_neighbours_of_a_fault_raise_no_alarm(tmp_path, name):
    assert found(save_program(tmp_path / "m.mlpackage", *SOUND[name], "iOS18")) == []


def test_a_neural_network_may_run_its_softplus_in_float16(tmp_path):
    builder = network({"x": (4,)})
    builder.add_activation("soft", "SOFTPLUS", "x", "y")
    (fault,) = device_faults(read_coreml(save_spec(tmp_path / "m.mlmodel", builder.spec)))
    assert (fault.name, fault.ops) == ("softplus", ["soft"])


@pytest.mark.parametrize("case", device_cases.CASES, ids=lambda case: case.__name__)
def test_the_field_cases_are_written_in_safe_forms(tmp_path, case):
    graph, inputs = case(np.random.default_rng(0))
    onnx.save(graph, source := tmp_path / "m.onnx")
    normfold.convert(source, ours := tmp_path / "m.mlpackage", check=False)

    assert found(ours) == []
    assert not {"softplus", "reduce_log_sum_exp", "pow", "matmul", "linear"} & set(op_types(ours))
    (got,), (wanted,) = emulate(ours, inputs), oracle(graph, inputs)
    assert np.linalg.norm(got - wanted) < 3e-3 * np.linalg.norm(wanted)


def test_log_softmax_and_a_layers_softplus_are_written_safely(tmp_path):
    assert found(write(one_node("LogSoftmax", [2, 4], dtype=np.float16), tmp_path / "m")) == []
    layer = normfold.BatchNorm(
        normfold.BatchNormWeights(4), neuron=normfold.Neuron("softplus", a=2, b=3)
    )
    normfold.convert(layer, path := tmp_path / "layer.mlpackage", shape=(2, 4))
    assert "softplus" not in op_types(path)


@pytest.mark.parametrize(
    ("name", "answer", "code"), [("softplus", "unproved", 0), ("power_of_two", "failed", 1)]
)
def test_inspect_and_verify_point_a_fault_out(cli, tmp_path, name, answer, code):
    theirs = save_program(tmp_path / "theirs.mlpackage", *FAULTY[name])
    np.savez(samples := tmp_path / "x.npz", x=X)
    verify = ("verify", theirs, theirs, "--inputs", samples)

    for command in (("inspect", theirs), verify):
        (fault,) = cli(*command, "--json").json["device_faults"]
        assert fault["name"] == name
        assert fault["source"] in "".join(cli(*command).stdout.split())
    outcome = cli(*verify, "--json")
    assert (outcome.json["questions"]["precision"], outcome.exit_code) == (answer, code)


def test_a_reverse_lstm_taken_in_time_order_fails(tmp_path):
    """What a converter writes if it assumes that Core ML returns the steps as ONNX does."""
    w, r, zeros = noise(16, 3), noise(16, 4), np.zeros((1, 4), np.float32)
    in_onnx = [np.concatenate([np.split(m, 4)[i] for i in (0, 2, 1, 3)])[None] for m in (w, r)]
    graph = one_node("LSTM", [5, 1, 3], *in_onnx, hidden_size=4, direction="reverse")
    onnx.save(graph, source := tmp_path / "m.onnx")

    def passes(finish):
        def build(x):
            y, _, _ = mb.lstm(
                x=x, initial_h=zeros, initial_c=zeros, weight_ih=w, weight_hh=r,
                direction="reverse", output_sequence=True,
            )  # fmt: skip
            return mb.expand_dims(x=finish(y), axes=[1], name="y0")

        theirs = save_program(tmp_path / "m.mlpackage", build, {"x": (5, 1, 3)})
        return normfold.verify(source, theirs).passed

    assert passes(lambda y: mb.reverse(x=y, axes=[0]))
    assert not passes(lambda y: y)
