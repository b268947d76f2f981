import numpy as np
import onnx
import pytest
from folding import parse

import normfold
from normfold import NormfoldError
from normfold.converter.jobs.inspect import inspect

ARRAYS = {
    "side": [2**20],
    "sides": [2**20, 2**20],
    "one": [[1.0]],
    "zero": 0.0,
    "tiny": 1e-12,
    "unit": 1.0,
}

HUGE = [
    "big = ConstantOfShape(sides)",
    "s = Concat<axis = 0>(side, side) big = ConstantOfShape(s)",
    "n = Constant<value_ints = [1048576]>() s = Mul(n, side) big = ConstantOfShape(s)",
    "big = Expand(one, sides)",
    "big = Tile(one, sides)",
    "row = ConstantOfShape(side) big = Tile(row, side)",
    "big = Range(zero, unit, tiny)",
]


def saved(folder, body):
    text = (
        f"(float[1] x) => (float[1] y) {{ {body} m = ReduceMax<keepdims = 0>(big) y = Add(x, m) }}"
    )
    onnx.save(parse(text, **ARRAYS), path := folder / "m.onnx")
    return path


@pytest.mark.parametrize("body", HUGE)
def test_a_constant_beyond_the_limit_is_refused_by_every_job(tmp_path, body):
    path = saved(tmp_path, body)
    for job in (
        lambda: normfold.convert(path, tmp_path / "out.onnx"),
        lambda: inspect(path),
        lambda: normfold.verify(path, path),
        lambda: normfold.load(path),
    ):
        with pytest.raises(NormfoldError, match=r"'big' has [\d,]+ elements, beyond the limit"):
            job()


def test_conversion_also_refuses_sizes_that_take_more_to_work_out(tmp_path):
    path = saved(tmp_path, "s = Abs(sides) big = ConstantOfShape(s)")
    with pytest.raises(NormfoldError, match="beyond the limit"):
        normfold.convert(path, tmp_path / "out.onnx")


def test_a_constant_within_the_limit_is_computed(tmp_path):
    path = saved(tmp_path, "big = Expand(one, side)")
    assert normfold.load(path).run({"x": np.ones(1, np.float32)})["y"] == 2
