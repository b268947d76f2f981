"""Old nodes compute the same once respelt; ONNX Runtime runs both opsets."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import onnx
import pytest
from folding import canonical, parse
from written_packages import oracle

from normfold.converter.passes.canonical.opsets import UPGRADES
from normfold.runtime.formats.onnx.structure import OLDEST_OPSET
from normfold.runtime.graph.values import OPSET

RNG = np.random.default_rng(0)
ARRAYS = {
    "up": [1, 1, 1.5, 2.5],
    "down": [1, 1, 0.6, 0.75],
    "mixed": [1, 1, 0.6, 2.5],
    "nothing": np.zeros(0),
    "index": np.zeros((1, 3, 5, 10), np.int64),
    "boxes": [[0.5, 0.5, 3.0, 4.0]],
    "owners": [0],
    "grid": RNG.uniform(-1, 1, (2, 3, 3, 2)),
    "pairs": [2, 5, 15, 2],
    "c": RNG.uniform(0.5, 2, 3),
    "each": RNG.uniform(0.5, 2, (3, 5, 10)),
}

NODES = [
    (7, "y = Upsample<scales=[1.0,1.0,1.5,2.0]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, up)'),
    (9, "y = Upsample(x, up)"),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, down)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode="linear">(x, mixed)'),
    (11, "y = Resize(x, nothing, down)"),
    (11, "n = Shape(x) k = Add(n, n) y = Resize(x, nothing, nothing, k)"),
    (
        11,
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">'
        "(x, nothing, up)",
    ),
    (9, "y = Softmax(x)"),
    (11, "y = Softmax<axis=3>(x)"),
    (12, "y = LogSoftmax<axis=-2>(x)"),
    (9, "y = Hardmax<axis=2>(x)"),
    (9, "y = Clip<max=0.5>(x)"),
    (9, "y = Clip(x)"),
    (10, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=2.0>(x)"),
    (9, "y = Slice<starts=[1,-3], ends=[3,100], axes=[1,3]>(x)"),
    (9, "y, i = TopK<k=2>(x)"),
    (11, "u = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[0,5]>(u)"),
    (11, "y, z = Split<axis=2, split=[2,3]>(x)"),
    (13, "y, z = Split<axis=3>(x)"),
    (12, "y = ReduceSum<axes=[1]>(x)"),
    (17, "y = ReduceMean<axes=[-1,2]>(x)"),
    (17, "y = ReduceMax(x)"),
    (10, "h, mask = Dropout<ratio=0.5>(x) y = Relu(h)"),
    (9, "k = Slice<starts=[1], ends=[2]>(x) y = Scatter(x, index, k)"),
    (10, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, owners)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (17, "h = Reshape(x, pairs) y = DFT(h)"),
    (7, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0]>(x)"),
    (7, "y = BatchNormalization<spatial=0>(x, each, each, each, each)"),
    (9, "y, a, b, d, e = BatchNormalization(x, c, c, c, c)"),
]


@pytest.mark.parametrize(("opset", "body"), NODES)
@pytest.mark.parametrize("batch", ["2", "N"])
def test_an_old_node_computes_the_same(opset, body, batch):
    source = parse(f"(float[{batch},3,5,10] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **ARRAYS)
    feeds = {"x": RNG.standard_normal((2, 3, 5, 10), np.float32)}
    assert canonical(source, feeds, tolerance=1e-5).model.opset_imports == {"": OPSET}


def test_every_op_that_lost_or_changed_an_attribute_has_an_upgrade():
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "":
            versions[schema.name].append(schema)
    for name, schemas in versions.items():
        for old, new in pairwise(sorted(schemas, key=lambda schema: schema.since_version)):
            changed = new.deprecated or any(
                key not in new.attributes or new.attributes[key].default_value != was.default_value
                for key, was in old.attributes.items()
            )
            if changed and OLDEST_OPSET < new.since_version <= OPSET:
                assert any(since >= new.since_version for since, _ in UPGRADES[name]), name


def test_a_newer_opset_is_kept():
    source = parse("(float[2] x) => (float[2] y) { y = Relu(x) }", 22)
    assert canonical(source).model.opset_imports == {"": 22}


def test_onnxs_version_converter_still_changes_a_shrinking_resize():
    """One reason for UPGRADES. If this fails, see whether the converter can now take its place."""
    source = parse(
        "(float[2,3,5,10] x) => (float[?,?,?,?] y) { y = Resize(x, down) }", 10, down=ARRAYS["down"]
    )
    feeds = {"x": RNG.standard_normal((2, 3, 5, 10), np.float32)}
    (before,) = oracle(source, feeds)
    (after,) = oracle(onnx.version_converter.convert_version(source, OPSET), feeds)
    assert before.shape == after.shape and (before != after).any()
