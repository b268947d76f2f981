"""Models that rounding spoils with nothing out of range."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from fold_cases import Net
from half_models import half_error, narrowed, noise, op_types, parse, relative_error

import normfold
from normfold.converter.passes.half.casts import cast_to_half

SHAPE = (4, 6, 6)


def blocks(net, y, count):
    for _ in range(count):
        y = net.op("Add", y, net.conv(net.op("Relu", y), 4, 4, 1, 1, gain=0.3))
    return y


@pytest.mark.parametrize("samples", [{"x": noise(6, *SHAPE)}, None], ids=["samples", "none"])
def test_the_few_ops_that_cancel_are_found_among_many(samples):
    net = Net("cancelling")
    y = blocks(net, net.input([1, *SHAPE]), 7)
    raised = net.op("Add", y, net.const(1500.0), out="raised")
    y = net.op("Sub", raised, net.op("ReduceMean", raised, axes=[2, 3], out="mean"), out="centred")
    net.output(blocks(net, y, 7), [1, *SHAPE])
    source, fresh = net.model(), {"x": noise(1, *SHAPE, seed=1)}

    plain = ir.from_proto(onnx.shape_inference.infer_shapes(source))
    cast_to_half(plain, (), {})
    model, report = narrowed(source, samples)

    assert half_error(source, plain, fresh) > 2e-2
    assert half_error(source, model, fresh) < 3e-3
    assert op_types(model, ir.DataType.FLOAT) == ["Add", "ReduceMean", "Sub"]
    assert [(r.kind, r.cost) for r in report.repairs] == [("float32", "3 ops in float32")]


def test_a_branch_keeps_in_float32_only_the_ops_that_need_it():
    arm = "a = Tanh(x) b = Mul(a, x) c = Softplus(b) d = Sigmoid(c) raised = Add(d, far)"
    source = parse(f"""g (float[4,64] x, bool flag) => (float[4,64] y) <float far = {{1500}}> {{
        h = If(flag) <then_branch = t () => (float[4,64] raised) {{ {arm} }},
                      else_branch = e () => (float[4,64] same) {{ same = Neg(x) }}>
        mean = ReduceMean(h)
        y = Sub(h, mean)
    }}""")
    feeds = {"x": noise(4, 64), "flag": np.array(True)}

    model, _ = narrowed(source, feeds)

    assert op_types(model, ir.DataType.FLOAT) == ["If", "Add", "ReduceMean", "Sub"]
    assert half_error(source, model, feeds | {"x": noise(4, 64, seed=1)}) < 5e-3


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniform<shape = [4, 64]>()"])
def test_a_model_that_draws_noise_is_tried_too(draw, cli, tmp_path):
    source = parse(f"""g (float[4,64] x, float[1] gain) => (float[4,64] y) <float far = {{1500}}> {{
        drawn = {draw}  hiss = Mul(drawn, gain)  a = Add(x, hiss)  b = Tanh(a)
        raised = Add(b, far)  mean = ReduceMean(raised)  y = Sub(raised, mean)
    }}""")
    onnx.save(source, path := tmp_path / "source.onnx")

    done = cli("convert", path, "-o", out := tmp_path / "out.mlpackage", "--json")

    assert done.exit_code == 0
    assert done.json["outputs"][0]["float32_ops"] == ["raised", "mean", "y"]
    x = noise(4, 64, seed=1)
    got = normfold.load(out, device="cpu").run({"x": x, "gain": np.zeros(1, np.float32)})["y"]
    assert relative_error(got, np.tanh(x) - np.tanh(x).mean()) < 3e-3


def test_one_hard_sample_among_easy_ones_is_enough():
    net = Net("rare")
    x = net.input([1, *SHAPE])
    y = net.op("Sub", x, net.op("ReduceMean", x, axes=[2, 3]))
    net.output(blocks(net, y, 4), [1, *SHAPE])
    samples = noise(40, *SHAPE)
    samples[31] += 900

    model, report = narrowed(net.model(), {"x": samples})

    assert len(report.float32_ops) == 2
    assert half_error(net.model(), model, {"x": samples[31:32]}) < 3e-3


def test_a_chaotic_model_keeps_only_its_last_steps_in_float16():
    """The logistic map doubles any error at each step."""
    net = Net("chaos")
    y = net.input([1, 64])
    for _ in range(10):
        y = net.op("Mul", net.op("Sub", y, net.op("Mul", y, y)), net.const(4.0))
    net.output(net.op("Neg", y), [1, 64])
    feeds = {"x": np.linspace(0.1, 0.9, 64, dtype=np.float32)[None]}

    model, report = narrowed(net.model(), feeds)

    assert half_error(net.model(), model, feeds) < 2e-2
    assert 0.3 < report.float32_share < 0.8


@pytest.mark.parametrize(("tolerance", "exit_code"), [("2e-2", 0), ("1e-7", 1)])
def test_a_miss_without_samples_is_repaired_or_fails(tolerance, exit_code, cli, tmp_path):
    net = Net("touchy")
    y = net.input([1, 32])
    for _ in range(7):
        y = net.op("Sin", net.op("MatMul", y, net.const(0.57 * net.rng.normal(size=(32, 32)))))
    net.output(y, [1, 32])
    onnx.save(net.model(), source := tmp_path / "source.onnx")
    np.savez(fresh := tmp_path / "fresh.npz", x=noise(32, 32))
    out = tmp_path / "half.onnx"

    done = cli("convert", source, "-o", out, "--precision=fp16", "--tolerance", tolerance)

    assert (done.exit_code, out.exists()) == (exit_code, not exit_code)
    if out.exists():
        assert cli("verify", source, out, "--inputs", fresh).exit_code == 0
        assert "of the arithmetic" in done.stdout and "--tolerance" in done.stdout
    else:
        assert "--precision fp32" in done.stderr
