"""The text of a program, from this folder's WGSL or CUDA files and the neuron table."""

import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.neurons import FUNCTIONS, NEURONS, SLOPE_DERIVATIVE
from normfold.runtime.layer.kernels.gpu.memory import COPY_AXES, Variant
from normfold.runtime.layer.kernels.gpu.plan import THREADS

GRID_WIDTH = 128
"""The blocks in a row of a WGSL launch: few idle ones in the last row, and the 65,535 rows that
every adapter allows still cover 2 GiB at 512 bytes a block."""

_CALL = re.compile(rf"\b({'|'.join(FUNCTIONS)})\(")
_FLOAT = re.compile(r"\b\d+\.\d+(e[-+]?\d+)?")
_WGSL_TYPES = {"float32": "f32", "float16": "f16"}
_CUDA_TYPES = {"float32": "float", "float16": "Half", "float64": "double"}


def wgsl_source(program: Variant, buffers: Sequence[str]) -> str:
    """`buffers` names the bindings that hold x, dy and the result."""
    stored, target = _types(program, _WGSL_TYPES)
    wide = program.width > 1
    text = _text(
        program,
        "wgsl",
        stored=stored,
        target=target,
        pack=f"vec4<{stored}>" if wide else stored,
        widen="vec4f" if wide else "widen_one",
        kept="" if wide else ".x",
        grid_width=GRID_WIDTH,
        **dict(zip(("x", "dy", "out"), buffers, strict=True)),
    )
    return "enable f16;\n" * ("f16" in (stored, target)) + text


def cuda_source(program: Variant) -> str:
    stored, target = _types(program, _CUDA_TYPES)
    # Four blocks on each multiprocessor leave a thread 64 registers; eight lanes need more.
    resident = 2 if program.grouped and program.width == 8 else 4
    grouped = str(program.grouped).lower()
    return _text(program, "cu", stored=stored, target=target, grouped=grouped, resident=resident)


def _types(program: Variant, names: dict[str, str]) -> tuple[str, str]:
    for dtype in (program.dtype, program.target):
        if dtype.name not in names:
            raise NormfoldError(f"This device cannot copy {dtype}. Use float32.")
    return names[program.dtype.name], names[program.target.name]


def _text(program: Variant, suffix: str, **values: object) -> str:
    names = (
        ["common", "neurons", "tiles"] if program.source == "tiles" else ["common", program.source]
    )
    folder = files("normfold.runtime.layer.kernels.gpu")
    text = "\n".join((folder / f"{name}.{suffix}").read_text("utf-8") for name in names)
    row = NEURONS[program.neuron]
    return Template(text).substitute(
        values,
        threads=THREADS,
        axes=COPY_AXES,
        width=program.width,
        sloped=str(program.neuron == "prelu").lower(),
        formula=_spelt(row.formula),
        derivative=_spelt(row.derivative),
        slope_derivative=_spelt(SLOPE_DERIVATIVE),
    )


def _spelt(formula: str) -> str:
    """With float32 literals, and calls to our own functions rather than the language's."""
    return _CALL.sub(r"nf_\1(", _FLOAT.sub(r"\g<0>f", formula))
