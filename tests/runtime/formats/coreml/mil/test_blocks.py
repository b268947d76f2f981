"""Branches, loops and state, in packages that coremltools wrote."""

import numpy as np
import pytest
import tools
from coreml_files import ct, emulate, mb, noise, save_converted, save_program

import normfold

PRECISIONS = [(ct.precision.FLOAT32, 1e-5), (ct.precision.FLOAT16, 1e-2)]


@pytest.mark.parametrize(("precision", "limit"), PRECISIONS)
def test_a_branch_inside_a_loop(tmp_path, precision, limit):
    def build(x, n):
        def body(i, h):
            first = mb.less(x=i, y=1)
            h = mb.cond(
                pred=first, _true_fn=lambda: mb.tanh(x=h), _false_fn=lambda: mb.add(x=h, y=x)
            )
            return mb.add(x=i, y=1), h

        most = mb.squeeze(x=n)
        return mb.while_loop(_cond=lambda i, h: mb.less(x=i, y=most), _body=body, loop_vars=(0, x))[
            1
        ]

    x, options = noise(2, 3), {"compute_precision": precision, "pass_pipeline": None}
    path = save_program(tmp_path / "m.mlpackage", build, {"x": x, "n": np.int32([1])}, **options)
    for n, expected in ((0, x), (1, np.tanh(x)), (4, np.tanh(x) + 3 * x)):
        [actual] = emulate(path, {"x": x, "n": np.int32([n])})
        np.testing.assert_allclose(actual, expected, atol=limit)


def test_a_scripted_loop_from_pytorch(tmp_path):
    torch = tools.need("torch")

    class Halving(torch.nn.Module):
        def forward(self, x):
            while x.abs().sum() > 1.0:
                x = x * 0.5
            return x + 1.0 if x.sum() > 0.0 else x - 1.0

    inputs = [ct.TensorType("x", (4,))]
    path = save_converted(
        tmp_path / "m.mlpackage", torch.jit.script(Halving().eval()), inputs=inputs
    )
    normfold.convert(path, tmp_path / "again.mlpackage", precision="fp32")
    for x in (9 * noise(4), -9 * noise(4), noise(4) / 99):
        for package in (path, tmp_path / "again.mlpackage"):
            [actual] = emulate(package, {"x": x})
            np.testing.assert_allclose(actual, Halving()(torch.from_numpy(x)), atol=1e-6)


def test_state_from_pytorch_is_read_and_kept(tmp_path):
    torch = tools.need("torch")

    class Echo(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 4))
            self.register_buffer("recent", torch.zeros(3, 4))

        def forward(self, x):
            self.total.mul_(0.5).add_(x)
            self.recent[1:2] = self.recent[1:2] * 0.25 - x
            return self.total + self.recent.sum(0, keepdim=True)

    states = [ct.StateType(ct.TensorType(shape=b.shape), n) for n, b in Echo().named_buffers()]
    path = save_converted(
        tmp_path / "m.mlpackage",
        torch.jit.trace(Echo().eval(), torch.zeros(1, 4), check_trace=False),
        "iOS18",
        inputs=[ct.TensorType("x", (1, 4))],
        outputs=[ct.TensorType("y")],
        states=states,
        compute_precision=ct.precision.FLOAT16,
    )
    normfold.convert(path, again := tmp_path / "again.mlpackage")
    described = ct.utils.load_spec(str(again)).description
    names = [
        [f.name for f in part] for part in (described.input, described.output, described.state)
    ]
    assert names == [["x"], ["y"], ["total", "recent"]]
    steps, module = noise(12, 4), Echo()
    expected = np.concatenate([module(torch.from_numpy(x[None])).numpy() for x in steps])
    for package in (path, again):
        np.testing.assert_allclose(normfold.load(package).run(steps)["y"], expected, atol=1e-2)
