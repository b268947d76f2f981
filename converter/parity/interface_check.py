"""Interface: whether inputs, outputs, preprocessing and class names are what they should be."""

from collections import Counter
from collections.abc import Iterator, Sequence

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.metric import squeezed
from normfold.converter.parity.results import Answer, Finding
from normfold.runtime.base.types import Array
from normfold.runtime.engines.first_norms import ask_norms
from normfold.runtime.engines.session import Session
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.pins import describe_pins, recorded_pins
from normfold.runtime.graph.shape_limits import input_limits, shape_limits
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.values import is_read
from normfold.runtime.samples.pixels import (
    describe_preprocessing,
    pixel_misfit,
    same_preprocessing,
    some_pictures,
)

Remark = tuple[Answer, str]


def check_interface(c: Comparison, translation: Finding) -> Finding:
    remarks = [
        *_ends(c),
        *_pins(c),
        *_state(c),
        *_classes(c.reference.session.classes, c.candidate.session.classes, c.classes),
    ]
    for spec, other in c.interfaces.inputs:
        if other is not None and spec.name in c.interfaces.images:
            remarks += _preprocessing(c, spec, other, translation)
    return _summarised(remarks, list(_notes(c)))


def check_recorded_interface(session: Session, classes: Sequence[object] | None) -> Finding:
    """A recording was made from the same samples, so precision judges any preprocessing."""
    return _summarised(list(_classes(None, session.classes, classes)), [])


def _summarised(remarks: list[Remark], notes: list[str]) -> Finding:
    """The worst answer, with the reasons for it."""
    answers: tuple[Answer, ...] = ("failed", "unproved")
    for answer in answers:
        if reasons := [reason for found, reason in remarks if found == answer]:
            return Finding(answer, "; ".join(reasons), notes=notes)
    reasons = ["inputs and outputs match", *(reason for _, reason in remarks)]
    return Finding("passed", "; ".join(reasons), notes=notes)


def _ends(c: Comparison) -> Iterator[Remark]:
    for spec, other in c.interfaces.outputs:
        if other is None:
            yield "failed", f"the candidate has no output for '{spec.name}'"
        elif spec.is_static and other.is_static and _sizes(spec)[1:] != _sizes(other)[1:]:
            ours, theirs = (squeezed(_sizes(side)) for side in (spec, other))
            # A fixed batch may differ, and either may lack the axis.
            if not {ours, ours[1:]} & {theirs, theirs[1:]}:
                yield "failed", f"output {spec} has become {other}"
    used = {value.name for value in c.reference.model.graph.inputs if is_read(value)}
    for spec, other in c.interfaces.inputs:
        if other is None and spec.name in used:
            yield "unproved", f"the candidate has no input for '{spec.name}'"


def _pins(c: Comparison) -> Iterator[Remark]:
    """By now the reference has been given the candidate's pins, for the inputs that it had."""
    ours, theirs = recorded_pins(c.reference.model), recorded_pins(c.candidate.model)
    for name, pin in theirs.items():
        if name in ours and ours[name].numbers != pin.numbers:
            yield "failed", f"'{name}' is pinned to {pin}, but to {ours[name]} in the reference"
    if shared := {name: pin for name, pin in theirs.items() if name in ours}:
        yield "passed", f"the file has pinned {describe_pins(shared)}, so the reference is fed that"


def _state(c: Comparison) -> Iterator[Remark]:
    ours, theirs = state_pairs(c.reference.model), state_pairs(c.candidate.model)
    if names := ", ".join(map(repr, theirs or ours)):
        yield "passed", f"each model carries its own state in {names}"


def _sizes(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(size for size in spec.shape or () if isinstance(size, int))


def _notes(c: Comparison) -> Iterator[str]:
    paired = {other.name for _, other in c.interfaces.outputs if other is not None}
    for spec in c.candidate.session.outputs:
        if spec.name not in paired:
            yield f"The candidate's output '{spec.name}' has no counterpart, and is not checked."
    for spec, other in c.interfaces.outputs:
        if other is not None and spec.name in c.interfaces.guessed and len(paired) > 1:
            yield f"Output '{spec.name}' is paired with '{other.name}' by value; --pair overrides."
    theirs = input_limits(c.candidate.model)
    for value, (_, other) in zip(c.reference.model.graph.inputs, c.interfaces.inputs, strict=False):
        limits = shape_limits(value)
        if limits and other and str(limits) != str(theirs.get(other.name)):
            takes = theirs.get(other.name, other)
            yield f"Input '{value.name}' takes {limits}, but the candidate's takes {takes}."


def _classes(
    ours: Sequence[object] | None, theirs: Sequence[object] | None, given: Sequence[object] | None
) -> Iterator[Remark]:
    """Of the reference's class names, the candidate's, and those that the user gave."""
    wanted, whose = (ours, "the reference") if given is None else (given, "--classes")
    if wanted is None and theirs is None:
        return
    if theirs is None:
        yield "unproved", f"the candidate has no class names, though {whose} has"
    elif wanted is None:
        yield "unproved", "nothing confirms the class names (give --classes)"
    elif len(wanted) != len(theirs):
        yield "failed", f"the candidate has {len(theirs)} class names, and {whose} {len(wanted)}"
    else:
        names = [(str(a), str(b)) for a, b in zip(wanted, theirs, strict=True)]
        if wrong := [index for index, (a, b) in enumerate(names) if a != b]:
            right, found = names[wrong[0]]
            how = (
                "are in another order"
                if Counter(map(str, wanted)) == Counter(map(str, theirs))
                else "differ"
            )
            yield (
                "failed",
                f"the class names {how}: number {wrong[0]} is '{found}', but {whose} has '{right}'",
            )
        else:
            yield "passed", f"the class names are those of {whose}"


def _preprocessing(
    c: Comparison, spec: TensorSpec, other: TensorSpec, translation: Finding
) -> Iterator[Remark]:
    if spec.image is not None and other.image is not None:
        return  # Each has its own in its graph, so translation compares them.
    built_in, assumed = spec.image or other.image, c.interfaces.images[spec.name]
    assert built_in is not None
    what = f"'{spec.name}' is fed {describe_preprocessing(built_in)}"
    if not same_preprocessing(built_in, assumed):
        # Another tool may have put the rest into the graph.
        answer: Answer = "passed" if translation.answer == "passed" else "failed"
        rest = "and the graph makes that" if answer == "passed" else "but the flags say"
        yield answer, f"{what}, {rest} {describe_preprocessing(assumed)}"
        return
    pictures = None if c.samples is None else some_pictures(c.samples[spec.name], spec)
    if pictures is not None and (misfit := pixel_misfit(pictures)) is not None:
        yield "failed", f"{what}, under which {misfit}"
    elif spec.name in c.interfaces.flagged:
        yield "passed", "the preprocessing is that of the flags"
    else:
        yield _by_the_norms(c, spec, other, what, pictures)


def _by_the_norms(
    c: Comparison, spec: TensorSpec, other: TensorSpec, what: str, pictures: Array | None
) -> Remark:
    image = c.interfaces.images[spec.name]
    opinion = ask_norms(c.reference.model, spec.name, image, pictures) or ask_norms(
        c.candidate.model, other.name, image, pictures
    )
    if opinion is not None and opinion.contradicts:
        return "failed", f"{what}, which the first norms contradict: {opinion.advice}"
    if opinion is None or not opinion.agrees:
        return "unproved", f"{what}, which nothing confirms (give --scale, --mean and --std)"
    if image.layout == "BGR":
        return "unproved", f"{what}, and the norms cannot confirm that order (give the flags)"
    return "passed", "the first norms agree with the preprocessing"
