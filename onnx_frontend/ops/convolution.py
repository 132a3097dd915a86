"""Convolutions, and Col2Im, the transpose of im2col."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.axes import check_shape
from minigrad.onnx_frontend.ops.windows import (
    AutoPad,
    Window,
    align_with_channels,
    build_explicit_window,
    check_padding,
    get_spatial_rank_index,
    pad_spatial,
    resolve_window,
    split_padding,
)
from minigrad.onnx_frontend.registry import Ints, Weight, op


def get_kernel_shape(weight_shape: Sequence[int], kernel_shape: Ints | None) -> list[int]:
    """Return the spatial sizes of `weight_shape`. Raise ValueError if `kernel_shape` differs from them."""
    if kernel_shape is not None and tuple(kernel_shape) != tuple(weight_shape[2:]):
        raise ValueError(f"kernel_shape {list(kernel_shape)} does not match a weight of shape {list(weight_shape)}")
    return list(weight_shape[2:])


def apply_convolution(geometry: Window, group: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x`, of shape [batch, channels, *spatial]. Asymmetric padding requires a padded copy of `x`."""
    convolve, padding = (F.conv1d, F.conv2d, F.conv3d)[get_spatial_rank_index(x)], geometry.before
    if padding != geometry.after:
        x, padding = geometry.pad(x), [0] * len(padding)
    return convolve(x, weight, bias, geometry.strides, padding, geometry.dilations, group)


@op("Conv")
def conv(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    geometry = resolve_window(
        x.shape[2:], get_kernel_shape(weight.shape, kernel_shape), auto_pad, pads, strides, dilations
    )
    return apply_convolution(geometry, group, x, weight, bias)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    convolve, rank = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[get_spatial_rank_index(x)], x.ndim - 2
    check_padding(auto_pad, pads)
    geometry = build_explicit_window(rank, get_kernel_shape(weight.shape, kernel_shape), pads, strides, dilations)
    before, after, extra_padding = geometry.before, geometry.after, list(output_padding or [0] * rank)
    if len(extra_padding) != rank or (output_shape and len(output_shape) not in (rank, x.ndim)):
        raise ValueError(f"output_padding and output_shape must have an entry for each of {rank} spatial axes")
    if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        for axis, size in enumerate(x.shape[2:]):
            output_size = output_shape[axis - rank] if output_shape else size * geometry.strides[axis]
            total_padding = geometry.get_padded_size(axis, size) + extra_padding[axis] - output_size
            before[axis], after[axis] = (
                split_padding(total_padding, auto_pad) if total_padding > 0 else (0, total_padding)
            )
    torch_output_padding = [extra_padding[axis] + before[axis] - after[axis] for axis in range(rank)]
    if all(0 <= amount < geometry.strides[axis] for axis, amount in enumerate(torch_output_padding)):
        return convolve(x, weight, bias, geometry.strides, before, torch_output_padding, group, geometry.dilations)
    uncropped = convolve(x, weight, None, geometry.strides, 0, 0, group, geometry.dilations)
    y = pad_spatial(
        uncropped, [-amount for amount in before], [extra_padding[axis] - after[axis] for axis in range(rank)]
    )
    return y if bias is None else y + align_with_channels(bias, y.ndim)


def _interpolate_linear(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Sample `x` at fractional coordinates by multilinear interpolation, with zero padding.

    Args:
        x: Shape [batch, channels, *spatial].
        coordinates: One tensor of shape [batch, *points] per spatial axis.

    Returns:
        A tensor of shape [batch, *points, channels].
    """
    pixels, neighbors = x.movedim(1, -1).contiguous(), []
    for coordinate, size in zip(coordinates, x.shape[2:], strict=True):
        low = coordinate.detach().floor()
        taps = [(low, 1 - (coordinate - low)), (low + 1, coordinate - low)]
        neighbors.append(
            [(index.clamp(0, size - 1).long(), weight * ((index >= 0) & (index < size))) for index, weight in taps]
        )
    total = x.new_zeros(())
    for corner in itertools.product(*neighbors):
        indices, weights = zip(*corner, strict=True)
        samples = mg.gather_nd(pixels, torch.stack(indices, -1), batch_dims=1)
        total = total + samples * functools.reduce(torch.mul, weights).unsqueeze(-1)
    return total


@op("DeformConv", since=19, kernels=True)
def deform_conv(
    x: Tensor,
    weight: Weight,
    offset: Tensor,
    bias: Weight | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """Sample `x` at each kernel position plus its `offset`, then reduce the samples with a 1x1 convolution."""
    batch_size, _, *sizes = x.shape
    geometry = resolve_window(sizes, get_kernel_shape(weight.shape, kernel_shape), "NOTSET", pads, strides, dilations)
    rank, tap_count, output_sizes = len(sizes), math.prod(geometry.kernel), offset.shape[2:]
    tap_offsets = upcast(offset).reshape(batch_size * offset_group, tap_count, rank, math.prod(output_sizes))
    ranges = [
        torch.arange(-geometry.before[axis], size + geometry.after[axis], device=x.device)
        for axis, size in enumerate(sizes)
    ]
    tap_coordinates = geometry.extract_patches(torch.stack(torch.meshgrid(ranges, indexing="ij")))
    if tap_coordinates.shape[1 : rank + 1] != output_sizes:
        raise ValueError(
            f"offset of shape {list(offset.shape)} does not match "
            f"the output sizes {list(tap_coordinates.shape[1 : rank + 1])}"
        )
    points = tap_offsets + tap_coordinates.reshape(rank, -1, tap_count).permute(2, 0, 1)
    samples = _interpolate_linear(x.reshape(batch_size * offset_group, -1, *sizes), points.unbind(2))
    if mask is not None:
        samples = samples * mask.reshape(*samples.shape[:3], 1)
    columns = samples.movedim(-1, 1).reshape(batch_size, -1, math.prod(output_sizes)).to(x.dtype)
    return F.conv1d(columns, weight.flatten(1).unsqueeze(-1), bias, groups=group).unflatten(2, output_sizes)


@op("CausalConvWithState", since=27, outputs=2)
def causal_conv_with_state(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    past_state: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    batch_size, channel_count, length = x.shape
    state_shape = (batch_size, channel_count, (weight.shape[2] - 1) * dilation)
    if past_state is not None:
        check_shape("past_state", past_state, state_shape)
    history = torch.cat([x.new_zeros(state_shape) if past_state is None else past_state, x], 2)
    y = F.conv1d(history, weight, bias, dilation=dilation, groups=channel_count) if length else x
    return y if activation == "none" else F.silu(y), history[:, :, length:]


@op("Col2Im", since=18, kernels=True)
def col2im(
    columns: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    geometry = resolve_window(image_shape, block_shape, "NOTSET", pads, strides, dilations)
    pixel_count, tap_count = math.prod(image_shape), math.prod(block_shape)
    # Values in the padding accumulate in an extra pixel at index `pixel_count`, which is then dropped.
    pixel_indices = geometry.pad(
        torch.arange(pixel_count, device=columns.device).reshape(list(image_shape)), pixel_count
    )
    target_indices = geometry.extract_patches(pixel_indices).reshape(-1, tap_count).T
    if columns.ndim != 3 or columns.shape[1] % tap_count or columns.shape[2] != target_indices.shape[1]:
        raise ValueError(
            f"expected shape [batch, channels * {tap_count}, {target_indices.shape[1]}], got {list(columns.shape)}"
        )
    values = columns.unflatten(1, (-1, tap_count)).flatten(2)
    image = mg.index_add(values.new_zeros(*values.shape[:2], pixel_count + 1), 2, target_indices.flatten(), values)
    return image[:, :, :pixel_count].unflatten(2, image_shape)
