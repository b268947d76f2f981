"""The shapes that a user gives for a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.graph.interface import TensorSpec

Shapes = Mapping[str, Sequence[int]]
ShapeArgument = Sequence[int] | Shapes


def as_shapes(shape: ShapeArgument | None) -> Shapes:
    return {} if shape is None else shape if isinstance(shape, Mapping) else {"": shape}


def resolve_shapes(
    given: ShapeArgument | None, specs: Sequence[TensorSpec]
) -> dict[str, tuple[int, ...]]:
    """The user's shapes by input name. The key "" means the only input that could be meant."""
    shapes = as_shapes(given)
    names = {spec.alias: spec.name for spec in specs} | {spec.name: spec.name for spec in specs}
    free = [spec.name for spec in specs if not spec.is_static]
    if len(specs) == 1 or len(free) == 1:
        names[""] = free[0] if free else specs[0].name
    for name in shapes.keys() - names.keys():
        problem = f"There is no input '{name}'" if name else "Say which input --shape is for"
        raise NormfoldError(f"{problem}: the model takes {'; '.join(map(str, specs))}.")
    for shape in shapes.values():
        check_shape("--shape", shape, MAX_INPUT_ELEMENTS)
    return {names[name]: tuple(shape) for name, shape in shapes.items()}


def with_sizes(spec: TensorSpec, shape: Sequence[int | str | None] | None) -> TensorSpec:
    """The spec with its free sizes taken from another shape, aligned at the last axis."""
    if shape is None or spec.shape is None:
        return spec if shape is None else replace(spec, shape=tuple(shape))
    others = ((1,) * len(spec.shape) + tuple(shape))[len(shape) :]
    sizes = (
        other if isinstance(other, int) and not isinstance(own, int) else own
        for own, other in zip(spec.shape, others, strict=True)
    )
    return replace(spec, shape=tuple(sizes))
