"""An ML Program's interface, and programs that are unsupported or invalid."""

import shutil

import numpy as np
import pytest
from coreml_files import (
    ct,
    emulate,
    mb,
    noise,
    program,
    save_converted,
    save_program,
    save_with_image_output,
)

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import apple, features, package
from normfold.runtime.formats.coreml.mil.program import main_function
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.graph.interface import ImageSpec, class_names, input_specs, output_specs
from normfold.runtime.graph.shape_limits import check_feeds

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 2, 4)).astype(np.float32)


def test_an_image_input_takes_pixels_and_states_its_preprocessing(tmp_path):
    image = ct.ImageType("x", PIXELS.shape, 0.5, [1, -2, 3], ct.colorlayout.BGR)
    source = program(lambda x: mb.abs(x=x), {"x": PIXELS})
    options = {"inputs": [image], "compute_precision": ct.precision.FLOAT16}
    path = save_converted(tmp_path / "m.mlpackage", source, **options)

    assert input_specs(read_coreml(path))[0].image == ImageSpec("BGR", (0.5,) * 3, (1, -2, 3))
    expected = np.abs(PIXELS * 0.5 + np.reshape([1, -2, 3], (3, 1, 1)))
    np.testing.assert_array_equal(emulate(path, {"x": PIXELS})[0], expected)


def test_an_image_output_is_clipped_to_the_range_of_a_byte(tmp_path):
    def build(x):
        return mb.linear_activation(x=x, alpha=2.0, beta=-100.0)

    path = save_with_image_output(tmp_path / "m.mlpackage", build, PIXELS)
    np.testing.assert_array_equal(
        emulate(path, {"x": PIXELS})[0], np.clip(2 * PIXELS - 100, 0, 255)
    )


@pytest.mark.parametrize("classes", [["cat", "dog", "eel"], [7, 3, 5]])
def test_a_classifier_gives_its_probabilities_and_classes(tmp_path, classes):
    x, options = noise(1, 3), {"classifier_config": ct.ClassifierConfig(classes)}
    path = save_program(tmp_path / "m.mlpackage", lambda x: mb.softmax(x=x), {"x": x}, **options)

    model = read_coreml(path)
    assert class_names(model) == classes
    assert [spec.name for spec in output_specs(model)] == ["classLabel_probs"]
    np.testing.assert_allclose(emulate(path, {"x": x})[0], np.exp(x) / np.exp(x).sum(), 1e-6)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (ct.EnumeratedShapes([(1, 4), (1, 8)], default=(1, 8)), r"\[1, 4\]"),
        ((1, ct.RangeDim(2, 4, default=3)), r"\[1, 2..4\]"),
    ],
)
def test_flexible_sizes_are_symbolic_and_keep_their_limits(tmp_path, shape, message):
    source = program(lambda x: mb.relu(x=x), {"x": (1, ct.converters.mil.get_new_symbol())})
    path = save_converted(tmp_path / "m.mlpackage", source, inputs=[ct.TensorType("x", shape)])

    model = read_coreml(path)
    assert input_specs(model)[0].shape == output_specs(model)[0].shape == (1, "x_size1")
    check_feeds(model.graph.inputs, {"x": noise(1, 4)})
    with pytest.raises(NormfoldError, match=rf"\[1, 5\], but the Core ML model takes.*{message}"):
        check_feeds(model.graph.inputs, {"x": noise(1, 5)})


def test_the_default_function_is_the_one_that_is_read(tmp_path):
    described = ct.utils.MultiFunctionDescriptor()
    for name in ("relu", "abs"):
        part = tmp_path / f"{name}.mlpackage"
        save_program(part, lambda x, op=name: getattr(mb, op)(x=x), {"x": (2,)}, "iOS18")
        with apple.quiet():
            described.add_function(str(part), "main", name)
    described.default_function_name = "abs"
    with apple.quiet():
        ct.utils.save_multifunction(described, str(tmp_path / "m.mlpackage"))

    assert emulate(tmp_path / "m.mlpackage", {"x": np.float32([-1, 2])})[0].tolist() == [1, 2]


def test_everything_unsupported_is_named_at_once(tmp_path):
    def build(x):
        x = mb.conv_quantized(
            x=x,
            weight=np.ones((3, 3, 1), np.uint8),
            quantization_type="linear",
            quant_scale=1.0,
            quant_bias=0.0,
            name="old",
        )
        x = mb.local_response_norm(x=x, size=2, name="even")
        return mb.reverse_sequence(x=x, lengths=[1], seq_axis=1, name="back")

    with pytest.raises(NormfoldError) as caught:
        read_coreml(save_program(tmp_path / "m.mlpackage", build, {"x": (1, 3, 4)}))

    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[1] == "conv_quantized: 'old'" and lines[3] == "reverse_sequence: 'back'"
    assert lines[2].startswith("local_response_norm with an even size")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def build(x):
        y = mb.conv(x=x, weight=noise(4, 3, 1, 1), name="conv")
        y = mb.batch_norm(x=y, mean=noise(4), variance=np.ones(4, np.float32), name="norm")
        return mb.gelu(x=y, name="y")

    return save_program(tmp_path_factory.mktemp("program") / "m.mlpackage", build, {"x": PIXELS})


def dimension(named, axis):
    return named.type.tensorType.dimensions[axis].constant


def three_statistics(spec, ops):
    mean = ops[ops["norm"].inputs["mean"].arguments[0].name]
    dimension(mean.outputs[0], 0).size = dimension(mean.attributes["val"], 0).size = 3
    del mean.attributes["val"].immediateValue.tensor.floats.values[3]


def new_mode(spec, ops):
    mode = ops[ops["y"].inputs["mode"].arguments[0].name]
    mode.attributes["val"].immediateValue.tensor.strings.values[0] = "NEW"


def huge_weights(spec, ops):
    weight = ops[ops["conv"].inputs["weight"].arguments[0].name]
    dimension(weight.attributes["val"], 0).size = 2**40


EDITS = {
    "gelu with mode 'NEW': 'y'": new_mode,
    "gelu with the parameter 'power'": lambda s, o: (
        o["y"].inputs["power"].CopyFrom(o["y"].inputs["x"])
    ),
    "gelu with the parameter 'hint'": lambda s, o: (
        o["y"].attributes["hint"].CopyFrom(o["y"].attributes["name"])
    ),
    "batch_norm with a computed 'mean'": lambda s, o: (
        o["norm"].inputs["mean"].CopyFrom(o["norm"].inputs["x"])
    ),
    r"batch_norm 'norm' is invalid: it has parameters of shape \(3,\)": three_statistics,
    r"declared as float32 \[1, 4, 9, 4\]": lambda s, o: setattr(
        dimension(o["conv"].outputs[0], 2), "size", 9
    ),
    "reads 'ghost'": lambda s, o: setattr(o["y"].inputs["x"].arguments[0], "name", "ghost"),
    "two tensors the same name": lambda s, o: setattr(o["norm"].outputs[0], "name", "conv"),
    "input 'x' is invalid: it is declared": lambda s, o: s.description.input[
        0
    ].type.multiArrayType.shape.pop(),
    "opset is 'CoreML99'": lambda s, o: setattr(s.mlProgram.functions["main"], "opset", "CoreML99"),
    "INVALID_ARRAY_DATA_TYPE': 'cache'": lambda s, o: s.description.state.add(name="cache"),
    "beyond the limit": huge_weights,
    "newer normfold": lambda s, o: s.description.metadata.userDefined.update(
        {features.ORIGIN.key: '{"version": 2}'}
    ),
    "metadata is damaged": lambda s, o: s.description.metadata.userDefined.update(
        {features.ORIGIN.key: "[]"}
    ),
}


@pytest.mark.parametrize("message", EDITS)
def test_what_is_unknown_or_contradictory_is_never_guessed(original, tmp_path, message):
    path = shutil.copytree(original, tmp_path / "m.mlpackage")
    spec = package.read_spec(path)
    EDITS[message](spec, {op.outputs[0].name: op for op in main_function(spec)[1].operations})
    package.write_spec(path, spec)
    with pytest.raises(NormfoldError, match=message):
        read_coreml(path)
