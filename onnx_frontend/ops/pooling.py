"""Pooling ops and MaxUnpool."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.windows import (
    AutoPad,
    Window,
    build_explicit_window,
    get_spatial_rank_index,
    pad_spatial,
    resolve_window,
)
from minigrad.onnx_frontend.registry import Ints, op


@op("MaxPool", outputs=2)
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints | None = None,
    output_count: int,
) -> list[Tensor]:
    pool: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[get_spatial_rank_index(x)]
    geometry = resolve_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    values, padding, return_indices = x if x.is_floating_point() else x.float(), geometry.before, output_count > 1
    if return_indices or not geometry.supports_torch_pooling():
        values, padding = geometry.pad(values, -torch.inf), [0] * len(padding)
    result = pool(values, geometry.kernel, geometry.strides, padding, geometry.dilations, return_indices=return_indices)
    if not return_indices:
        return [result.to(x.dtype)]
    return [result[0].to(x.dtype), _convert_pool_indices(result[1], x.shape, geometry, column_major=storage_order == 1)]


def _convert_pool_indices(plane_indices: Tensor, shape: torch.Size, geometry: Window, column_major: bool) -> Tensor:
    """Convert PyTorch's indices into one padded plane to ONNX's indices into the flattened, unpadded input."""
    sizes = shape[2:]
    planes = torch.arange(shape[0] * shape[1], device=plane_indices.device).reshape(*shape[:2], *[1] * len(sizes))
    flat_indices = planes * math.prod(sizes)
    for axis in reversed(range(len(sizes))):
        padded_size = geometry.before[axis] + sizes[axis] + geometry.after[axis]
        stride = math.prod(sizes[:axis] if column_major else sizes[axis + 1 :])
        flat_indices = (
            flat_indices + (plane_indices % padded_size - geometry.before[axis]).clamp(0, sizes[axis] - 1) * stride
        )
        plane_indices = plane_indices // padded_size
    return flat_indices


@op("MaxUnpool", since=9, kernels=True)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if output_shape is None:
        geometry = build_explicit_window(x.ndim - 2, kernel_shape, pads, strides, None)
        sizes = [
            geometry.get_padded_size(axis, size) - geometry.before[axis] - geometry.after[axis]
            for axis, size in enumerate(x.shape[2:])
        ]
        output_shape = [*x.shape[:2], *sizes]
    return mg.scatter_rows(x.new_zeros(math.prod(output_shape)), indices, x).reshape(list(output_shape))


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    geometry = resolve_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    # avg_pool3d lacks 16-bit floats on the CPU, and rejects an input that is smaller than the kernel.
    if (
        x.ndim in (3, 4)
        and geometry.supports_torch_pooling()
        and max(geometry.dilations) == 1
        and not any(geometry.overhang)
    ):
        pool = (F.avg_pool1d, F.avg_pool2d)[x.ndim - 3]
        return pool(x, geometry.kernel, geometry.strides, geometry.before, count_include_pad=bool(count_include_pad))
    values = upcast(x)
    declared_padding = [after - overhang for after, overhang in zip(geometry.after, geometry.overhang, strict=True)]
    count_mask = pad_spatial(
        values.new_ones(x.shape[2:]), geometry.before, declared_padding, float(bool(count_include_pad))
    )
    counts = geometry.sum_patches(pad_spatial(count_mask, [0] * count_mask.ndim, geometry.overhang))
    return (geometry.sum_patches(geometry.pad(values)) / counts).to(x.dtype)


@op("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    geometry = resolve_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return torch.linalg.vector_norm(geometry.extract_patches(geometry.pad(x)), p, tuple(range(2 - x.ndim, 0)))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, tuple(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else mg.abs(x)
