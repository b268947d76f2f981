"""Bringing a reference to the form of the detector that it is compared with."""

import contextlib
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.comparison import Subject
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.decoding import (
    Decoding,
    add_decoding,
    decode,
    fits,
    recorded_conversion,
)
from normfold.converter.passes.interface.detector import probe, wanted_stage
from normfold.converter.passes.interface.detector_layout import find_decoding
from normfold.converter.passes.interface.options import DETECTORS, CoreMLOptions
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import exact_session, session_of
from normfold.runtime.graph.interface import input_specs, mark_classes, output_specs
from normfold.runtime.graph.shape_limits import usual_shapes
from normfold.runtime.graph.suppression import mark_suppression, suppress_in_graph, suppression_of
from normfold.runtime.graph.values import extent
from normfold.runtime.samples.fitting import channel_axis


def like_candidate(
    reference: Subject, candidate: Subject, options: CoreMLOptions | None = None
) -> Subject:
    """The reference, with the outputs and the stage that the candidate ought to have.

    `options` are those of the conversion. Without them, the candidate's record stands in.
    """
    own, theirs = suppression_of(reference.model), suppression_of(candidate.model)
    if own is None and theirs is None:
        return reference
    model = reference.model.clone()
    if own is not None:
        if theirs is not None:
            mark_suppression(model, wanted_stage(own, options or CoreMLOptions()))
            return Subject(model, reference.session)
        suppress_in_graph(model)
        return Subject(model, exact_session(model, rounding=False))

    canonicalise(model)
    made = recorded_conversion(candidate.model)
    if made is not None and fits(made.decoding, model):
        decoding = made.decoding
    else:
        decoding = _guess_decoding(model, candidate.model)
    add_decoding(model, decoding)
    canonicalise(model)
    if options is not None:
        mark_suppression(model, wanted_stage(None, options))
    elif made is not None:
        mark_suppression(model, made.stage)
        mark_classes(model, made.classes)
    spec = reference.session.inputs[0]
    down = -3 if channel_axis(spec) == -1 else -2

    def execute(feeds: Tensors) -> dict[str, Array]:
        height, width = np.shape(feeds[spec.name])[down:][:2]
        return decode(reference.session.run(dict(feeds)), decoding, height, width)

    session = session_of(model, execute, reference.session.engine)
    return Subject(model, replace(session, half=reference.session.half))


def _guess_decoding(model: ir.Model, detector: ir.Model) -> Decoding:
    """For another tool's detector. A wrong guess cannot pass, since all values are compared."""
    spec, count = input_specs(detector)[0], extent(detector.graph.outputs[0], 1) or 0
    shape = usual_shapes(detector).get(spec.name) or spec.shape or ()
    with contextlib.suppress(NormfoldError):
        seen = probe(model, [n if isinstance(n, int) else 1 for n in shape], spec.image)
        for family in ("yolov8", *DETECTORS):
            with contextlib.suppress(NormfoldError):
                return find_decoding(seen, family, range(count))
    raise NormfoldError(
        f"The candidate is a detector of {count} classes, but the reference's outputs are not the "
        f"boxes and scores of one: {'; '.join(map(str, output_specs(model)))}."
    )
