import onnx

from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.runtime.graph import ops

CLASSIFIED = {op for name, group in vars(ops).items() if name.isupper() for op in group}

# No fact of the table holds for these, so each pass takes them as opaque.
OPAQUE = set(
    "AffineGrid Attention Col2Im DeformConv Einsum MaxUnpool NonMaxSuppression NonZero "
    "ReverseSequence RoiAlign STFT".split()
)


def test_every_op_that_we_write_is_classified():
    assert LOWERINGS.keys() - CLASSIFIED == OPAQUE


def test_the_table_names_only_real_ops():
    assert all(map(onnx.defs.has, CLASSIFIED))
    assert {onnx.defs.get_schema(op).max_input for op in ops.UNARY} == {1}
