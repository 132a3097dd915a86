"""Channels-last copies of several convolution weights, or of an image with few channels, in one launch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.runtime.iteration import sync_dependent_launch
from minigrad.kernels.runtime.launch import Launch, cache_plan, cdiv, make_vector_pointer
from minigrad.kernels.runtime.private import compute_ordered_strides

BLOCK_SIZE = 2048


class CopyDescriptor(NamedTuple):
    """A kernel argument that describes the copy of one tensor."""

    first_block: Any  # in the output buffer
    # In elements from `base_ptr`, plus 2^32. The bias makes it always an int64, so no address needs another variant.
    biased_offset: Any
    element_count: Any  # with padding
    padded_channel_count: Any
    channel_count: Any
    spatial_size: Any  # the product of the spatial dimensions


@triton.jit
def channels_last_kernel(
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    copies: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Copy contiguous `(N, C, *spatial)` tensors to the order `(N, *spatial, C)`, and pad `C` with zeros.

    Grid: one program per tile of `(BLOCK_SIZE,)` output elements. Each copy starts at a tile boundary.

    Args:
        base_ptr: the input with the lowest address. Elements are read as int16.
        output_ptr: one buffer for all the copies.
        copies: a `CopyDescriptor` per input.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    block = tl.program_id(0)
    first_block, biased_offset, element_count, padded_channel_count, channel_count, spatial_size = copies[0]
    for k in tl.static_range(1, len(copies)):
        if block >= copies[k].first_block:
            first_block, biased_offset, element_count, padded_channel_count, channel_count, spatial_size = copies[k]
    index = ((block - first_block) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)).to(tl.uint32)
    padded_channel_count, channel_count = padded_channel_count.to(tl.uint32), channel_count.to(tl.uint32)
    spatial_size = spatial_size.to(tl.uint32)
    pixel, channel = index // padded_channel_count, index % padded_channel_count
    input_offset = (pixel // spatial_size * channel_count + channel) * spatial_size + pixel % spatial_size
    values = tl.load(
        base_ptr + (biased_offset - 2**32) + input_offset, (index < element_count) & (channel < channel_count), 0
    )
    tl.store(output_ptr + block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), values)


@cache_plan
def _build_channels_last_plan(
    device: torch.device, shapes: tuple[torch.Size, ...], offsets: tuple[int, ...], channel_multiple: int
) -> tuple[Launch, list[tuple[torch.Size, tuple[int, ...], int]]]:
    """Return the launch, and for each copy its shape, strides and storage offset in the output buffer."""
    padded_shapes = [torch.Size([n, cdiv(c, channel_multiple) * channel_multiple, *rest]) for n, c, *rest in shapes]
    block_counts = (cdiv(shape.numel(), BLOCK_SIZE) for shape in padded_shapes)
    *first_blocks, block_count = itertools.accumulate(block_counts, initial=0)
    copies, views = [], []
    for shape, padded_shape, offset, first_block in zip(shapes, padded_shapes, offsets, first_blocks, strict=True):
        channel_dim = int(shape[1] > 1 or channel_multiple > 1)  # 0 for a depthwise weight, of shape (C, 1, ...)
        sizes = padded_shape.numel(), padded_shape[channel_dim], shape[channel_dim], math.prod(shape[2:])
        copies.append(CopyDescriptor(first_block, offset + 2**32, *sizes))
        strides = compute_ordered_strides(padded_shape, [1 - channel_dim, *range(2, len(shape)), channel_dim])
        views.append((padded_shape, strides, first_block * BLOCK_SIZE))
    launch = Launch(
        channels_last_kernel,
        block_count,
        device,
        base_ptr=make_vector_pointer(torch.int16),
        output_ptr=make_vector_pointer(torch.int16, 8),
        copies=tuple(copies),
        BLOCK_SIZE=BLOCK_SIZE,
    )
    return launch, views


def launch_channels_last(tensors: Sequence[Tensor], channel_multiple: int = 1) -> list[Tensor]:
    """Return a channels-last copy of each tensor.

    Args:
        tensors: contiguous `(N, C, *spatial)` tensors of one 16-bit dtype, with fewer than 2^31 elements in total.
        channel_multiple: `C` is padded with zeros to a multiple of this.

    Returns:
        Views of one new buffer.
    """
    addresses = [tensor.data_ptr() for tensor in tensors]
    base_address = min(addresses)
    offsets = tuple([(address - base_address) // 2 for address in addresses])
    shapes = tuple([tensor.shape for tensor in tensors])
    launch, views = _build_channels_last_plan(tensors[0].device, shapes, offsets, channel_multiple)
    output = tensors[0].new_empty(launch.program_count * BLOCK_SIZE)
    launch(base_address, output.data_ptr())
    return [output.as_strided(*view) for view in views]
