"""Ops that read or change a tensor's shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.host import Host
from minigrad.onnx_frontend.ops.axes import (
    infer_flatten_shape,
    infer_reshape_shape,
    infer_squeeze_shape,
    infer_unsqueeze_shape,
    resolve_slices,
    wrap_axis,
)
from minigrad.onnx_frontend.registry import Ints, Shaped, op


@op("Shape")
def get_shape(data: Shaped, *, start: int = 0, end: int | None = None) -> Host:
    sizes = tuple(data.shape)[start:end]
    return Host(sizes, (len(sizes),), torch.int64)


@op("Size")
def get_size(data: Shaped) -> Host:
    return Host((math.prod(data.shape),), (), torch.int64)


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@op("Reshape", since=5)
def reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return data.reshape(infer_reshape_shape(data.shape, shape, allowzero))


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(infer_flatten_shape(x.shape, axis))


@op("Squeeze")
def squeeze(data: Tensor, axes: Ints | None = None) -> Tensor:
    return data.reshape(infer_squeeze_shape(data.shape, axes))


@op("Unsqueeze")
def unsqueeze(data: Tensor, axes: Ints) -> Tensor:
    return data.reshape(infer_unsqueeze_shape(data.shape, axes))


@op("Transpose")
def transpose(data: Tensor, *, perm: Ints | None = None) -> Tensor:
    return data.permute(tuple(range(data.ndim))[::-1] if perm is None else tuple(perm))


@op("Concat", since=4)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


def _should_copy_slice(x: Tensor) -> bool:
    """Return whether to slice `x` with minigrad's copying ops instead of taking a view.

    The backward pass of a view takes PyTorch several kernels, unless `torch.compile` fuses them.
    """
    return x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def split_with_sizes(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    return mg.split_rows(x, sizes, axis) if _should_copy_slice(x) else x.split_with_sizes(sizes, axis)


@op("Split", since=2, outputs=None)
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> tuple[Tensor, ...]:
    size = x.shape[wrap_axis(axis, x.ndim)]
    if split is None:
        if num_outputs is None and size % output_count:
            raise ValueError(f"cannot split {size} into {output_count} equal parts")
        chunk_size = -(-size // (num_outputs or output_count))
        split = [min(chunk_size, max(size - part * chunk_size, 0)) for part in range(num_outputs or output_count)]
    if len(split) != output_count:
        raise ValueError(f"split has {len(split)} sizes, but the node has {output_count} outputs")
    return split_with_sizes(x, split, axis)


@op("Slice")
def slice_(data: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axis_slices, flipped_axes = resolve_slices(data.shape, starts, ends, axes, steps)
    if _should_copy_slice(data):
        index_ranges = [range(size)[axis_slice] for size, axis_slice in zip(data.shape, axis_slices, strict=True)]
        sliced_axes = [axis for axis, rows in enumerate(index_ranges) if len(rows) != data.shape[axis]]
        if len(sliced_axes) == 1 and not flipped_axes and (rows := index_ranges[sliced_axes[0]]) and rows.step == 1:
            return mg.slice_rows(data, rows.start, len(rows), sliced_axes[0])
    return data[tuple(axis_slices)].flip(flipped_axes) if flipped_axes else data[tuple(axis_slices)]


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    target = [1] * (x.ndim - len(shape)) + list(shape)
    if any(size < 0 for size in target):
        raise ValueError(f"cannot expand to the negative sizes in {list(shape)}")
    input_shape = [1] * (len(target) - x.ndim) + list(x.shape)
    return x.expand(
        [
            input_size if target_size == 1 else target_size
            for input_size, target_size in zip(input_shape, target, strict=True)
        ]
    )


@op("Tile", since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"expected {x.ndim} repeats, got {list(repeats)}")
    return x.repeat(repeats)
