"""Parses advanced indexing, such as `x[i]`, `x[:, i, j]` or `x[i, :, j]`, for `aten::index` and `aten::index_put`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minigrad.acceleration.eligibility import INVALID_ARGUMENTS, MASK_INDEX, FallbackRequired


class Subscript(NamedTuple):
    indexed_dims: tuple[int, ...]  # the dimensions of `x` that have an index tensor
    indices: Sequence[Tensor]  # one for each of `indexed_dims`, broadcast to a common shape
    output_dim: int  # where the result has that shape: at `indexed_dims[0]` if the dimensions are adjacent, else at 0
    output_shape: tuple[int, ...]

    def stack_indices(self) -> Tensor:
        """Return the coordinates, of shape `(*index_shape, len(indexed_dims))`."""
        return torch.stack(list(self.indices), -1)

    def move_indexed_dims_first(self, x: Tensor) -> Tensor:
        return x.movedim(self.indexed_dims, tuple(range(len(self.indexed_dims))))


def parse_subscript(x: Tensor, optional_indices: Sequence[Tensor | None]) -> Subscript:
    """Parse ATen's `indices` argument, which has None for each sliced dimension."""
    indexed_dims, indices, shape = [], [], x.shape
    for dim, index in enumerate(optional_indices):
        if index is not None:
            if index.dtype is torch.bool or index.dtype is torch.uint8:
                raise FallbackRequired(MASK_INDEX)
            indexed_dims.append(dim)
            indices.append(index)
    if not indices or len(optional_indices) > len(shape):
        raise FallbackRequired(INVALID_ARGUMENTS)
    if len(indices) > 1:
        try:
            indices = torch.broadcast_tensors(*indices)
        except RuntimeError:
            raise FallbackRequired(INVALID_ARGUMENTS) from None
    output_dim = indexed_dims[0] if indexed_dims[-1] - indexed_dims[0] < len(indexed_dims) else 0
    sliced_sizes = [size for dim, size in enumerate(shape) if dim not in indexed_dims]
    output_shape = (*sliced_sizes[:output_dim], *indices[0].shape, *sliced_sizes[output_dim:])
    return Subscript(tuple(indexed_dims), indices, output_dim, output_shape)


def upload_cpu_indices(x: Tensor, subscript: Subscript) -> Subscript:
    """Copy CPU indices to `x.device`. PyTorch accepts a CPU index for a tensor on any device."""
    if x.is_cpu or not any(index.is_cpu for index in subscript.indices):
        return subscript
    return subscript._replace(indices=[index.to(x.device) if index.is_cpu else index for index in subscript.indices])
