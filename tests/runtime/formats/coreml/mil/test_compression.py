"""Weights that coremltools' own compressors stored, against its own decompression."""

import numpy as np
import pytest
from coreml_files import ct, emulate, mb, noise, program
from written_packages import op_types

import normfold
from normfold.runtime.formats.coreml import apple, package
from normfold.runtime.formats.coreml.mil.program import main_function

optimize = ct.optimize.coreml
WEIGHT = noise(8, 16)


def quantised(**options):
    return optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig, options


def palettised(**options):
    return optimize.palettize_weights, optimize.OpPalettizerConfig, {"mode": "uniform"} | options


PRUNED = optimize.prune_weights, optimize.OpMagnitudePrunerConfig, {"target_sparsity": 0.6}
BLOCKS = {"granularity": "per_block", "block_size": 4}
GROUPS = {"granularity": "per_grouped_channel", "group_size": 2}


def rebuilt(path):
    """The weight, as the product of the identity with it."""
    return emulate(path, {"x": np.eye(16, dtype=np.float32)})[0].T


def converted(build, target):
    options = {"compute_precision": ct.precision.FLOAT32, "pass_pipeline": ct.PassPipeline.EMPTY}
    source = program(build, {"x": (16, 16)}, target)
    return ct.convert(source, minimum_deployment_target=getattr(ct.target, target), **options)


@pytest.mark.parametrize(
    ("target", "steps", "op"),
    [
        ("iOS16", [quantised(mode="linear", dtype="uint8")], "affine_dequantize"),
        ("iOS16", [palettised(nbits=6)], "lut_to_dense"),
        ("iOS16", [PRUNED], "sparse_to_dense"),
        ("iOS18", [quantised(mode="linear", dtype="int4", **BLOCKS)], "blockwise_shift_scale"),
        ("iOS18", [palettised(nbits=3, **GROUPS)], "lut_to_dense"),
        ("iOS18", [palettised(nbits=2), quantised(granularity="per_tensor")], "lut_to_dense"),
        ("iOS18", [PRUNED, palettised(nbits=4)], "lut_to_sparse"),
        ("iOS18", [PRUNED, quantised(dtype="uint4")], "sparse_blockwise_shift_scale"),
    ],
)
def test_compressed_weights_expand_as_coremltools_expands_them(tmp_path, target, steps, op):
    path, plain = tmp_path / "m.mlpackage", tmp_path / "plain.mlpackage"
    with apple.quiet():
        model = converted(lambda x: mb.linear(x=x, weight=WEIGHT), target)
        for i, (compress, config, options) in enumerate(steps):
            config = optimize.OptimizationConfig(config(weight_threshold=0, **options))
            model = compress(model, config, **({"joint_compression": True} if i else {}))
        model.save(str(path))
        optimize.decompress_weights(model).save(str(plain))

    kinds = [
        {op.type for op in main_function(package.read_spec(p))[1].operations} for p in (path, plain)
    ]
    assert f"constexpr_{op}" in kinds[0] and kinds[1] == {"const", "linear"}
    assert np.corrcoef(rebuilt(plain).ravel(), WEIGHT.ravel())[0, 1] > 0.8
    np.testing.assert_allclose(rebuilt(path), rebuilt(plain), atol=1e-6)

    for options in ({"precision": "fp32"}, {"coreml": normfold.CoreMLOptions(minimum_os="iOS18")}):
        report = normfold.convert(path, again := tmp_path / "again.mlpackage", **options)
        assert f"constexpr_{op}" in op_types(again) and not report.warnings
        np.testing.assert_allclose(rebuilt(again), rebuilt(plain), rtol=2e-3)


def test_a_norm_stays_rather_than_a_palette_be_lost(tmp_path):
    table, indices = noise(1, 1, 256, 1), np.arange(128, dtype=np.uint8).reshape(8, 16)

    def build(x):
        y = mb.linear(x=x, weight=mb.constexpr_lut_to_dense(indices=indices, lut=table))
        return mb.mul(x=y, y=noise(8, seed=1))

    with apple.quiet():
        converted(build, "iOS18").save(str(source := tmp_path / "m.mlpackage"))
    normfold.convert(source, tmp_path / "a.mlpackage")
    assert "constexpr_lut_to_dense" in op_types(tmp_path / "a.mlpackage")
    options = normfold.CoreMLOptions(minimum_os="iOS16")
    assert (
        "as floats"
        in normfold.convert(source, tmp_path / "b.mlpackage", coreml=options).warnings[0]
    )
    assert "as floats" in normfold.convert(source, tmp_path / "c.onnx").notes[0]


@pytest.mark.parametrize("axis", [0, -1])
def test_a_table_of_vectors_fills_its_axis(tmp_path, axis):
    uint2 = ct.converters.mil.mil.types.np_uint2_dtype
    indices = (
        np.random.default_rng(0).integers(0, 4, (4, 16) if axis == 0 else (8, 8)).astype(uint2)
    )
    table = noise(1, 1, 4, 2)

    def build(x):
        weight = mb.constexpr_lut_to_dense(indices=indices, lut=table, vector_axis=axis)
        return mb.linear(x=x, weight=weight)

    with apple.quiet():
        converted(build, "iOS18").save(str(tmp_path / "m.mlpackage"))

    vectors = table[0, 0][indices]
    expected = vectors.swapaxes(1, 2) if axis == 0 else vectors
    np.testing.assert_array_equal(rebuilt(tmp_path / "m.mlpackage"), expected.reshape(8, 16))


def test_a_float16_constant_is_widened(tmp_path):
    def build(x):
        weight = mb.constexpr_cast(source_val=WEIGHT.astype(np.float16), output_dtype="fp32")
        return mb.linear(x=x, weight=weight)

    with apple.quiet():
        converted(build, "iOS16").save(str(tmp_path / "m.mlpackage"))
    np.testing.assert_array_equal(rebuilt(tmp_path / "m.mlpackage"), WEIGHT.astype(np.float16))
