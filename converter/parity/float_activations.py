"""What a dynamically quantised reference is compared as."""

from dataclasses import replace

from normfold.converter.parity.comparison import Comparison, Subject
from normfold.runtime.engines.session import exact_session
from normfold.runtime.graph.dynamic_quantisation import is_dynamically_quantised, respell_dynamic

_NOTE = (
    "The reference quantises its activations as it runs and the candidate does not, so it is "
    "compared as its 8-bit weights with float activations. Its own outputs differ from those by "
    "the noise of that rounding."
)


def with_float_activations(c: Comparison) -> tuple[Comparison, list[str]]:
    """The comparison to make, and what the user must be told about it."""
    if is_dynamically_quantised(c.reference.model) and not is_dynamically_quantised(
        c.candidate.model
    ):
        model = c.reference.model.clone()
        if respell_dynamic(model):
            reference = Subject(model, exact_session(model, rounding=False))
            return replace(c, reference=reference), [_NOTE]
    return c, []
