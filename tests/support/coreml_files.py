"""Core ML files made by coremltools alone, so that the reader is tested apart from our writer."""

import numpy as np

from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.coreml.read import read_coreml

ct = apple.coremltools()
mb = ct.converters.mil.Builder
types = ct.converters.mil.mil.types


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def program(build, inputs, target="iOS17"):
    """`inputs` maps each name to an example array, or to a shape of float32."""
    opset = getattr(ct.target, target)
    placeholders = {
        name: mb.placeholder(x.shape, types.numpy_type_to_builtin_type(x.dtype))
        if isinstance(x, np.ndarray)
        else mb.placeholder(x)
        for name, x in inputs.items()
    }
    result = ct.converters.mil.Program()
    with ct.converters.mil.Function(placeholders, opset_version=opset) as function:
        outputs = build(**function.inputs)
        function.set_outputs(list(outputs) if isinstance(outputs, list | tuple) else [outputs])
    result.add_function("main", function)
    return result


def save_converted(path, source, target="iOS17", **options):
    """The suffix picks the format. A package is float32 unless the options say otherwise."""
    if path.suffix == ".mlmodel":
        options["convert_to"] = "neuralnetwork"
    else:
        defaults = {"compute_precision": ct.precision.FLOAT32, "convert_to": "mlprogram"}
        options = defaults | {"minimum_deployment_target": getattr(ct.target, target)} | options
    with apple.quiet():
        ct.convert(source, skip_model_load=True, **options).save(str(path))
    return path


def save_program(path, build, inputs, target="iOS17", **options):
    """The ops as they were built: no pass may fuse or fold them."""
    options.setdefault("pass_pipeline", ct.PassPipeline.EMPTY)
    return save_converted(path, program(build, inputs, target), target, **options)


def save_with_image_output(path, build, pixels, layout="RGB"):
    """coremltools takes `outputs` only from a framework; a program has to carry its own."""
    source = program(build, {"x": pixels})
    source.functions["main"].set_output_types([ct.ImageType(color_layout=ct.colorlayout[layout])])
    return save_converted(path, source)


def network(inputs, outputs=("y",), exact=False, **options):
    """A NeuralNetworkBuilder; `inputs` maps each name to its shape."""
    given = [(name, ct.models.datatypes.Array(*shape)) for name, shape in inputs.items()]
    return ct.models.neural_network.NeuralNetworkBuilder(
        given, [(name, None) for name in outputs], disable_rank5_shape_mapping=exact, **options
    )


def save_spec(path, spec):
    path.write_bytes(spec.SerializeToString())
    return path


def emulate(path, feeds):
    """The outputs, in order."""
    return list(exact_runner(read_coreml(path), rounding=True)(feeds).values())


def op_types(path):
    return [node.op_type for node in read_coreml(path).graph]
