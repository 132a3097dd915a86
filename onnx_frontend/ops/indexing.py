"""Gather and scatter ops, which all run on minigrad's kernels.

The generated code passes `known`: the index values that are available on the host, or only their minimum and maximum.
Checking them before the launch makes an out-of-bounds index raise IndexError on every device.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.indexing import scatter_along, take, take_along
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.registry import Weight, op

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
KnownIndices = Sequence[int]


def check_known_indices(
    known: KnownIndices, data: Tensor, indices: Tensor, first_axis: int, tuples: bool = False
) -> None:
    """Raise IndexError if a value in `known` is out of bounds for `data`.

    Args:
        known: Host values of `indices`, in row-major order.
        data: The tensor that is indexed.
        indices: The index tensor. Only its shape is read.
        first_axis: The axis of `data` that an index, or the first coordinate of a tuple, refers to.
        tuples: Whether the last axis of `indices` holds coordinates for consecutive axes of `data`.
    """
    # Under torch.compile the values may be symbolic sizes, and a comparison would add a guard on them.
    if torch.compiler.is_compiling() or not known or indices.numel() == 0:
        return
    tuple_length = indices.shape[-1] if tuples and indices.ndim else 1
    for position, index in enumerate(known):
        axis = wrap_axis(first_axis + position % tuple_length, data.ndim)
        if not -data.shape[axis] <= int(index) < data.shape[axis]:
            raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {data.shape[axis]}")


@op("Gather", kernels=True)
def gather(data: Weight, indices: Tensor, *, axis: int = 0, known: KnownIndices = ()) -> Tensor:
    check_known_indices(known, data, indices, axis)
    return take(data, indices, axis)


@op("GatherElements", kernels=True)
def gather_elements(data: Weight, indices: Tensor, *, axis: int = 0, known: KnownIndices = ()) -> Tensor:
    check_known_indices(known, data, indices, axis)
    return take_along(data, indices, axis)


@op("GatherND", kernels=True)
def gather_nd(data: Weight, indices: Tensor, *, batch_dims: int = 0, known: KnownIndices = ()) -> Tensor:
    check_known_indices(known, data, indices, batch_dims, tuples=True)
    return mg.gather_nd(data, indices, batch_dims)


@op("Scatter", kernels=True)
@op("ScatterElements", kernels=True)
def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
    known: KnownIndices = (),
) -> Tensor:
    check_known_indices(known, data, indices, axis)
    return scatter_along(data, indices, updates, axis, reduction)


@op("ScatterND", kernels=True)
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none", known: KnownIndices = ()
) -> Tensor:
    if indices.ndim and indices.shape[-1] == 0:  # An empty tuple addresses the whole tensor.
        return mg.scatter_rows(data.unsqueeze(0), indices.new_zeros(indices.shape[:-1]), updates, reduction).squeeze(0)
    check_known_indices(known, data, indices, 0, tuples=True)
    return mg.scatter_nd(data, indices, updates, reduction)


@op("TensorScatter", kernels=True)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = wrap_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError("axis must not be the batch axis")
    batch_indices, offsets = (torch.arange(update.shape[dim], device=cache.device) for dim in (0, axis))
    positions = offsets if starts is None else starts.unsqueeze(1) + offsets
    if mode == "circular":
        positions = positions % cache.shape[axis]
    index_tuples = torch.stack(torch.broadcast_tensors(batch_indices.unsqueeze(1), positions), -1)
    return mg.scatter_nd(cache.movedim(axis, 1), index_tuples, update.movedim(axis, 1)).movedim(1, axis)
