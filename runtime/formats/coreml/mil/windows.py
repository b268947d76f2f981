"""Readings of the MIL ops that slide a window: convolutions and pools.

This arithmetic must share no formula with the writer (`converter/targets/coreml`) or with
`graph/windows.py`, which that uses. A saved file is checked by reading it back, and a mistake made
on both sides would cancel.
"""

from collections.abc import Sequence
from typing import Any

from normfold.runtime.formats.coreml.builder import (
    Decoder,
    Unreadable,
    choose,
    dtype,
    fixed,
    rank,
    sizes,
)
from normfold.runtime.graph.builder import Tensor

_AUTO_PAD = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def conv(
    b: Decoder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    filters, channels, *kernel = fixed(sizes(weight))
    _check_channels(x, channels * groups, bias, filters)
    if groups < 1 or filters % groups:
        raise ValueError(f"{filters} filters do not divide into {groups} groups")
    strides, dilations = _steps(x, strides), _steps(x, dilations)
    return b.op(
        "Conv",
        x,
        b.cast(weight, dtype(x)),
        None if bias is None else b.cast(bias, dtype(x)),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        group=groups,
        **_padding(x, _spans(kernel, dilations), strides, pad_type, pad),
    )


def conv_transpose(
    b: Decoder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    channels, filters, *kernel = fixed(sizes(weight))
    _check_channels(x, channels, bias, filters * groups)
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels do not divide into {groups} groups")
    strides, dilations = _steps(x, strides), _steps(x, dilations)
    begins, ends = _explicit_pads(len(kernel), pad if pad_type == "custom" else None)
    choose(dict.fromkeys(["valid", "custom", *_AUTO_PAD]), pad_type, "pad_type")
    for i, (span, stride) in enumerate(zip(_spans(kernel, dilations), strides, strict=True)):
        crop = span - stride if pad_type in _AUTO_PAD else begins[i] + ends[i]
        if output_shape:
            (size,) = fixed([sizes(x)[2 + i]])
            crop = (size - 1) * stride + span - output_shape[i - len(kernel)]
        if pad_type in _AUTO_PAD:
            begins[i] = max(crop + (pad_type == "same_lower"), 0) // 2
        elif crop > begins[i] + ends[i]:
            raise Unreadable("with an output_shape smaller than its padding gives")
        ends[i] = crop - begins[i]  # Negative where the output runs on past the last window.
        if -ends[i] >= max(stride, dilations[i]):
            raise ValueError("its output_shape is more than a stride past its last window")
    return b.op(
        "ConvTranspose",
        x,
        b.cast(weight, dtype(x)),
        None if bias is None else b.cast(bias, dtype(x)),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        group=groups,
        pads=begins + [max(end, 0) for end in ends],
        output_padding=[max(-end, 0) for end in ends],
    )


def max_pool(
    b: Decoder,
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    return b.op("MaxPool", x, **_pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode))


def l2_pool(
    b: Decoder,
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    return b.op("LpPool", x, p=2, **_pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode))


def avg_pool(
    b: Decoder,
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    window = _pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    counted = not exclude_padding_from_average
    begins, ends = _explicit_pads(len(kernel_sizes), pad if pad_type == "custom" else None)
    if counted and ceil_mode and window["pads"] != begins + ends:
        # As in PyTorch, the padding counts but the last window's overhang does not.
        if any(begins + ends):
            x = b.op("Pad", x, [0, 0, *begins, 0, 0, *ends])
        window["pads"] = [
            all_ - own for all_, own in zip(window["pads"], begins + ends, strict=True)
        ]
        counted = False
    return b.op("AveragePool", x, count_include_pad=int(counted), **window)


def _pooling(
    x: Tensor,
    kernel: list[int],
    pad_type: str,
    strides: list[int] | None,
    pad: list[int] | None,
    ceil_mode: bool,
) -> dict[str, Any]:
    strides = _steps(x, strides)
    window = {"kernel_shape": _steps(x, kernel), "strides": strides}
    padding = _padding(x, kernel, strides, pad_type, pad)
    if ceil_mode and pad_type in _AUTO_PAD:
        raise ValueError(f"ceil_mode does not go with pad_type '{pad_type}'")
    if ceil_mode and None in sizes(x)[2:]:
        padding["ceil_mode"] = 1
    elif ceil_mode:
        # Spelt as padding, since ONNX versions disagree on when the last window is dropped.
        pads, count = padding["pads"], len(kernel)
        for i, size in enumerate(fixed(sizes(x)[2:])):
            padded = pads[i] + size + pads[count + i]
            last = -((kernel[i] - padded) // strides[i]) * strides[i]
            if last < pads[i] + size or padded == size:
                pads[count + i] += last + kernel[i] - padded
    if any(p >= k for p, k in zip(padding.get("pads", ()), kernel * 2, strict=False)):
        raise Unreadable("with a window that holds only padding")
    return window | padding


def _padding(
    x: Tensor, spans: Sequence[int], strides: Sequence[int], pad_type: str, pad: list[int] | None
) -> dict[str, Any]:
    """ONNX attributes, with explicit amounts wherever they do not depend on a flexible size."""
    if pad_type in ("valid", "custom"):
        begins, ends = _explicit_pads(len(spans), pad if pad_type == "custom" else None)
        for size, span, begin, end in zip(sizes(x)[2:], spans, begins, ends, strict=True):
            if size is not None and begin + size + end < span:
                raise ValueError(f"its window of {span} is larger than its input of {size}")
        return {"pads": begins + ends}
    auto_pad = choose(_AUTO_PAD, pad_type, "pad_type")
    totals = []
    for size, span, stride in zip(sizes(x)[2:], spans, strides, strict=True):
        if size is None and stride > 1:
            return {"auto_pad": auto_pad}
        totals.append(max(span - ((size or 0) % stride or stride), 0))
    less, more = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return {"pads": less + more if pad_type == "same" else more + less}


def _explicit_pads(count: int, pad: list[int] | None) -> tuple[list[int], list[int]]:
    pad = pad or [0] * 2 * count
    if len(pad) != 2 * count or min(pad) < 0:
        raise ValueError(f"{pad} is no padding of {count} axes")
    return pad[::2], pad[1::2]


def _steps(x: Tensor, steps: list[int] | None) -> list[int]:
    steps = steps or [1] * (rank(x) - 2)
    if not 3 <= rank(x) <= 5 or len(steps) != rank(x) - 2 or min(steps) < 1:
        raise ValueError(f"the window parameter {steps} does not suit an input of rank {rank(x)}")
    return steps


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _check_channels(x: Tensor, channels: int, bias: Tensor | None, filters: int) -> None:
    if sizes(x)[1] not in (None, channels):
        raise ValueError(f"its weights take {channels} channels but its input has {sizes(x)[1]}")
    if bias is not None and sizes(bias) != (filters,):
        raise ValueError(f"its bias has shape {sizes(bias)} for {filters} filters")
