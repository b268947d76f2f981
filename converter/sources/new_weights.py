"""Putting a checkpoint's weights into a graph.

Exporters fold norms away, merge equal tensors, and transpose and rename others. Where that has
happened, matching by name would give a network that runs and is wrong, so it is refused.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.sources.norm_names import find_norms
from normfold.converter.sources.stored import Checkpoint, unwrapped
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.ops import LINEAR, NORMS, RECURRENT, VIEWS
from normfold.runtime.graph.values import is_constant, label, maker, op, origin

_LAYERS = LINEAR | NORMS | RECURRENT | {"PRelu"}
_READ_QUANTISED = (
    "ConvInteger",
    "DequantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
)
_NOT_WEIGHTS = ("Resize", "Upsample")
_BOOKKEEPING = ("num_batches_tracked", "n_averaged")
_EXPORTER_NAME = re.compile(r"\w+::|/|(_v_|val_)?\d+$|(t|permute|transpose|view|cat)(_\d+)?$")
_EXPORT_AGAIN = (
    "Export the graph again from the new weights, or with nothing folded or merged "
    "(optimize=False in torch.onnx.export)."
)


@dataclass(frozen=True)
class _Match:
    key: str
    transposed: bool = False


def put_weights(model: ir.Model, checkpoint: Checkpoint, partial: bool) -> list[str]:
    """Replace the model's weights, and return notes on all that did not match.

    Only with `partial` may a layer keep its old weights.
    """
    slots = _constants(model.graph)
    matches = _match(slots, checkpoint)
    used = {match.key for match in matches.values()}
    spare = [
        key for key in checkpoint.tensors if key not in used and not key.endswith(_BOOKKEEPING)
    ]
    kept = [value for value in slots if value not in matches and _is_weight(value, slots[value])]
    _refuse_folded_norms(model.graph, checkpoint, spare)
    if not matches:
        raise NormfoldError(
            f"No name in '{checkpoint.path}' is that of a weight in the model: it has "
            f"{_some_names(spare)}, and the model {_some_names(str(value.name) for value in kept)}."
        )
    arrays = {value: _new_array(checkpoint, match) for value, match in matches.items()}
    doubts = [
        *(doubt for value in arrays for doubt in _misfits(value, slots[value], arrays[value])),
        *_renamed_weights(kept, slots, checkpoint, spare),
        *_merged_weights(arrays, checkpoint, spare),
    ]
    if doubts:
        more = f"; and {len(doubts) - 5} more" if len(doubts) > 5 else ""
        raise NormfoldError(
            f"'{checkpoint.path}' does not fit the model: {'; '.join(doubts[:5])}{more}. "
            + _EXPORT_AGAIN
        )
    stale = [str(value.name) for value in kept if not _is_fixed(value, slots[value])]
    if stale and not partial:
        unused = f" It has {_some_names(spare)} that the model lacks." if spare else ""
        raise NormfoldError(
            f"'{checkpoint.path}' has nothing for {len(stale)} of the model's weights, with "
            f"{_some_names(stale)}.{unused} Save them under the model's names, or add --partial "
            "to keep their old values."
        )
    for value, array in arrays.items():
        _store(value, array.astype(slots[value].dtype.numpy()).reshape(slots[value].shape.numpy()))

    notes = [
        f"Took {len(arrays)} of {len(arrays) + len(kept)} weights from '{checkpoint.path.name}'."
    ]
    if kept:
        names = ", ".join(str(value.name) for value in kept)
        notes.append(f"Not in the checkpoint, so left as they were: {names}.")
    if spare:
        notes.append(f"Not in the model, so not used: {', '.join(spare)}.")
    return [*checkpoint.notes, *notes]


def _constants(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    """Every constant and its tensor. An Identity of one counts: that is how PyTorch's older
    exporter spells a weight that happened to equal another."""
    slots: dict[ir.Value, ir.TensorProtocol] = {}
    for each in (graph, *graph.subgraphs()):
        slots |= {v: v.const_value for v in each.initializers.values() if v.const_value is not None}
        for node in each:
            if node.op_type == "Constant" and "value" in node.attributes:
                slots[node.outputs[0]] = node.attributes["value"].as_tensor()
            elif node.op_type == "Identity" and (source := node.inputs[0]) in slots:
                assert source is not None
                slots[node.outputs[0]] = slots[source]
    return slots


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    readers = {node.op_type for node in value.consumers()} - set(_NOT_WEIGHTS)
    if not tensor.dtype.is_floating_point():
        return tensor.shape.rank() > 1 and not readers.isdisjoint(_READ_QUANTISED)
    return bool(readers) and (tensor.size > 1 or _belongs_to_layer(value))


def _belongs_to_layer(value: ir.Value) -> bool:
    """Whether a layer reads a constant, or it is the bias added to a layer's result."""
    for node in value.consumers():
        if op(node) in _LAYERS or op(node) in _READ_QUANTISED:
            return True
        if (op(node) in VIEWS or op(node) == "Cast") and _belongs_to_layer(node.outputs[0]):
            return True
        if op(node) == "Add" and any(map(_has_weights, node.predecessors())):
            return True
    return False


def _has_weights(node: ir.Node) -> bool:
    """A product of two computed tensors, as in attention, has none."""
    return op(node) in LINEAR and any(is_constant(origin(v, VIEWS)) for v in node.inputs)


def _is_fixed(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Whether the exporter made a constant out of the model's code, so no checkpoint has it.

    Such are a grid or an input's mean, and the ones and zeros of a layer with no scale or bias.
    """
    if not _has_exporter_name(value):
        return False
    is_table = any(node.op_type == "Gather" and slot == 0 for node, slot in value.uses())
    if not (is_table or _belongs_to_layer(value)):
        return True
    return any(np.all(tensor.numpy() == neutral) for neutral in (0, 1))


def _plain_name(name: str) -> str:
    return unwrapped(name).removesuffix(":0").replace("/", ".")


def _match(slots: Iterable[ir.Value], checkpoint: Checkpoint) -> dict[ir.Value, _Match]:
    values = {value: _plain_name(str(value.name)) for value in slots}
    keys = {_plain_name(key): key for key in checkpoint.tensors}
    ours, theirs = _prefixes(set(values.values()), set(keys), checkpoint)
    matches = {
        value: _Match(keys[key])
        for value, name in values.items()
        if name.startswith(ours) and (key := theirs + name.removeprefix(ours)) in keys
    }
    # A Linear on more than two axes becomes MatMul and Add. Its weight is transposed and loses its
    # name, but its bias says which it was.
    used = {match.key for match in matches.values()}
    for bias, match in list(matches.items()):
        key = match.key.removesuffix("bias") + "weight"
        adds = [node for node in bias.consumers() if node.op_type == "Add"]
        for term in (term for add in adds for term in add.inputs):
            product = maker(term)
            if product is None or product.op_type != "MatMul" or key in used:
                continue
            weight = product.inputs[1]
            if weight in values and key in checkpoint.tensors and _has_exporter_name(weight):
                assert weight is not None
                matches.setdefault(weight, _Match(key, transposed=True))
    return matches


def _has_exporter_name(value: ir.Value | None) -> bool:
    return value is not None and _EXPORTER_NAME.match(str(value.name)) is not None


def _prefixes(names: set[str], keys: set[str], checkpoint: Checkpoint) -> tuple[str, str]:
    """What to take off the model's names and put before the rest, where one side was wrapped."""
    if names & keys:
        return "", ""

    def heads(longer: set[str], shorter: set[str]) -> Iterator[str]:
        cuts = ((text, dot.end()) for text in longer for dot in re.finditer(r"\.", text))
        return (text[:cut] for text, cut in cuts if text[cut:] in shorter)

    votes = Counter((head, "") for head in heads(names, keys))
    votes.update(("", head) for head in heads(keys, names))
    best = votes.most_common(2)
    if len(best) == 2 and best[0][1] == best[1][1]:
        first, second = ("".join(prefixes) for prefixes, _ in best)
        raise NormfoldError(
            f"The names in '{checkpoint.path}' fit the model equally well under '{first}' and "
            f"under '{second}'; save the one network with the model's own names."
        )
    return best[0][0] if best else ("", "")


def _new_array(checkpoint: Checkpoint, match: _Match) -> Array:
    array = checkpoint.array(match.key)
    return array.T if match.transposed else array


def _refuse_folded_norms(graph: ir.Graph, checkpoint: Checkpoint, spare: list[str]) -> None:
    """A folded weight may keep its name, and the unfolded one would then take its place."""
    unused = {
        math.prod(checkpoint.tensors[norm.mean].shape): norm.name
        for norm in reversed(find_norms(checkpoint))
        if norm.mean in spare
    }
    for node in graph.all_nodes() if unused else ():
        if (layer := read_linear(node)) is None:
            continue
        if any(op(reader) == "BatchNormalization" for reader in node.outputs[0].consumers()):
            continue
        if layer.outputs in unused:
            raise NormfoldError(
                f"'{checkpoint.path}' has norms that the model lacks, such as "
                f"'{unused[layer.outputs]}'. They seem to be folded into layers such as "
                f"'{label(node)}', which therefore cannot take new weights. {_EXPORT_AGAIN}"
            )


def _misfits(value: ir.Value, old: ir.TensorProtocol, new: Array) -> Iterator[str]:
    shape = old.shape.numpy()
    is_vector = sum(size > 1 for size in shape) <= 1
    if new.shape != shape and not (is_vector and new.size == old.size and new.squeeze().ndim <= 1):
        yield (
            f"'{value.name}' is {format_shape(shape)} in the model "
            f"but {format_shape(new.shape)} in the checkpoint"
        )
        return
    if old.dtype.is_floating_point() != (new.dtype.kind not in "biu"):
        yield f"'{value.name}' is {old.dtype.numpy()} in the model, not {new.dtype}"
        return
    with np.errstate(all="ignore"):
        lost = ~np.isfinite(new.astype(old.dtype.numpy())) & (new != old.numpy().reshape(new.shape))
    if lost.any():
        yield f"the new '{value.name}' is not finite in {old.dtype.numpy()}"
    elif len(shape) == 2 and shape[0] == shape[1] > 3:
        # A square matrix fits either way round, but a fine-tuned one resembles what it was.
        was, now = old.numpy().astype(np.float64), new.astype(np.float64)
        if np.linalg.norm(now.T - was) < 0.5 * np.linalg.norm(now - was):
            yield f"'{value.name}' seems to be stored transposed in the model"


def _renamed_weights(
    kept: list[ir.Value],
    slots: Mapping[ir.Value, ir.TensorProtocol],
    checkpoint: Checkpoint,
    spare: list[str],
) -> Iterator[str]:
    by_size = {math.prod(checkpoint.tensors[key].shape): key for key in reversed(spare)}
    for value in filter(_has_exporter_name, kept):
        if (key := by_size.get(slots[value].size)) is not None:
            yield f"the exporter made '{value.name}', perhaps out of '{key}'"


def _merged_weights(
    arrays: Mapping[ir.Value, Array],
    checkpoint: Checkpoint,
    spare: list[str],
) -> Iterator[str]:
    """A tensor with several readers may stand for several that were equal when it was exported."""
    for value, array in arrays.items():
        for node in value.consumers():
            if node.op_type == "Identity" and node.outputs[0] not in arrays:
                yield f"'{node.outputs[0].name}' copies '{value.name}', and has no new value"
        if len([node for node, _ in value.uses() if node.op_type != "Identity"]) < 2:
            continue
        for key in (key for key in spare if checkpoint.tensors[key].shape == array.shape):
            if not np.array_equal(checkpoint.array(key), array):
                yield f"several layers share '{value.name}', one of them perhaps as '{key}'"
                break


def _store(value: ir.Value, array: Array) -> None:
    tensor = ir.tensor(np.asarray(array, order="C"), name=value.name)
    if (node := value.producer()) is None:
        value.const_value = tensor
    else:
        node.op_type = "Constant"
        node.resize_inputs(0)
        node.attributes["value"] = ir.AttrTensor("value", tensor)


def _some_names(names: Iterable[str]) -> str:
    first = [f"'{name}'" for name, _ in zip(names, range(3), strict=False)]
    return f"names such as {', '.join(first)}" if first else "no weights"
