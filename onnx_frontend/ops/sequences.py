"""Sequences and optionals inside a graph. A sequence is a list that is never mutated; an empty optional is None."""

from typing import Any

import torch
from torch import Tensor

from minigrad.onnx_frontend.host import Host
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.ops.shape import split_with_sizes
from minigrad.onnx_frontend.registry import Number, OnHost, Subgraph, op

Tensors = list[Tensor]


def _wrap_position(position: int, length: int, max_position: int) -> int:
    if not -length <= position <= max_position:
        raise IndexError(f"position {position} is out of bounds for a sequence of {length}")
    return position + length if position < 0 else position


@op("SequenceEmpty", hostable=False)
def sequence_empty(*, dtype: torch.dtype = torch.float32) -> Tensors:
    """`dtype` is unused, since a Python list has no element type."""
    return []


@op("SequenceConstruct", hostable=False)
def sequence_construct(*tensors: Tensor) -> Tensors:
    return list(tensors)


@op("SequenceLength")
def sequence_length(sequence: Tensors) -> Host:
    return Host((len(sequence),), (), torch.int64)


@op("SequenceAt", hostable=False)
def sequence_at(sequence: Tensors, position: Number) -> Tensor:
    return sequence[_wrap_position(position, len(sequence), len(sequence) - 1)]


@op("SequenceInsert", hostable=False)
def sequence_insert(sequence: Tensors, tensor: Tensor, position: Number | None = None) -> Tensors:
    index = len(sequence) if position is None else _wrap_position(position, len(sequence), len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@op("SequenceErase", hostable=False)
def sequence_erase(sequence: Tensors, position: Number | None = None) -> Tensors:
    index = _wrap_position(-1 if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@op("SplitToSequence", hostable=False)
def split_to_sequence(x: Tensor, split: OnHost | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    size = x.shape[wrap_axis(axis, x.ndim)]
    if isinstance(split, Host) and split.shape:
        return list(split_with_sizes(x, split.values, axis))
    chunk_size = 1 if split is None else int(split.item())
    if chunk_size < 1:
        raise ValueError(f"split must be positive, got {chunk_size}")
    parts = split_with_sizes(x, [min(chunk_size, size - start) for start in range(0, size, chunk_size)], axis)
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else list(parts)


@op("ConcatFromSequence", hostable=False)
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@op("SequenceMap", outputs=None)
def sequence_map(sequence: Tensors, *others: Tensors | Tensor, body: Subgraph) -> list[Tensors]:
    other_sequences = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    if any(len(values) != len(sequence) for values in other_sequences):
        raise ValueError(f"the sequences differ in length: {[len(values) for values in (sequence, *other_sequences)]}")
    results = [body.run(*elements) for elements in zip(sequence, *other_sequences, strict=True)]
    return [[result[index] for result in results] for index in range(len(body.output_types))]


@op("Optional", hostable=False)
def optional(content: Any = None, *, type: Any = None) -> Tensor | Tensors | None:
    return content


@op("OptionalHasElement")
def optional_has_element(content: Any = None) -> Host:
    return Host((content is not None,), (), torch.bool)


@op("OptionalGetElement", hostable=False)
def optional_get_element(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional value is empty")
    return content
