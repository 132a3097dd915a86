"""Ops that pad, mask or permute a tensor's elements."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.indexing import take
from minigrad.onnx_frontend.ops.axes import wrap_axes
from minigrad.onnx_frontend.registry import Ints, Number, op

PadMode = Literal["constant", "reflect", "edge", "wrap"]
BlockOrder = Literal["DCR", "CRD"]


@op("Pad", since=2)
def pad(
    data: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Ints | None = None,
    *,
    mode: PadMode = "constant",
) -> Tensor:
    """Negative `pads` crop, which is applied before any padding."""
    dims = wrap_axes(range(data.ndim) if axes is None else axes, data.ndim)
    if len(pads) != 2 * len(dims):
        raise ValueError(f"expected {2 * len(dims)} pads, got {list(pads)}")
    pad_widths = [(0, 0)] * data.ndim
    for dim, before, after in zip(dims, pads[: len(dims)], pads[len(dims) :], strict=True):
        size = data.shape[dim]
        if size + before + after < 0:
            raise ValueError(f"the pads {list(pads)} crop more than the {size} elements of axis {dim}")
        if (remaining := size + min(before, 0) + min(after, 0)) < 0:  # The crop extends into the opposite padding.
            data, before, after = data.narrow(dim, 0, 0), 0, size + before + after
        elif before < 0 or after < 0:
            data = data.narrow(dim, max(-before, 0), remaining)
        pad_widths[dim] = max(before, 0), max(after, 0)
    if mode == "constant":
        return _pad_constant(value, data, pad_widths)
    for dim, (before, after) in enumerate(pad_widths):
        if before > 0 or after > 0:
            data = take(data, _compute_pad_indices(mode, data.shape[dim], before, after, data.device), dim)
    return data


def _pad_constant(value: Tensor | float | None, data: Tensor, pad_widths: Sequence[tuple[int, int]]) -> Tensor:
    if not isinstance(value, Tensor):
        return F.pad(data, [width for widths in reversed(pad_widths) for width in widths], value=value)
    axis_layouts = list(zip(data.shape, pad_widths, strict=True))
    padded = data.new_empty([before + size + after for size, (before, after) in axis_layouts]).copy_(value.reshape(()))
    padded[tuple([slice(before, before + size) for size, (before, _) in axis_layouts])] = data
    return padded


def _compute_pad_indices(mode: PadMode, size: int, before: int, after: int, device: torch.device) -> Tensor:
    """Return the input index that each element of a padded axis copies."""
    if size == 0:
        raise ValueError(f"an empty axis cannot be padded in mode {mode!r}")
    positions = torch.arange(-before, size + after, device=device)
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()


@op("Trilu")
def trilu(x: Tensor, k: Number = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, x.shape[1] // blocksize**2)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    unshuffled = F.pixel_unshuffle(x, blocksize)
    if mode == "CRD":
        return unshuffled
    return unshuffled.unflatten(1, (x.shape[1], blocksize**2)).transpose(1, 2).flatten(1, 2)


@op("ReverseSequence", kernels=True)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(
            f"batch_axis must differ from time_axis, and lengths must have shape [{x.shape[batch_axis]}]; "
            f"got batch_axis={batch_axis}, time_axis={time_axis} and shape {list(lengths.shape)}"
        )
    steps, ends = torch.arange(x.shape[time_axis], device=x.device), lengths.unsqueeze(1)
    source_indices = torch.where(steps < ends, ends - 1 - steps, steps)
    return mg.gather_nd(x.transpose(0, batch_axis), source_indices.unsqueeze(-1), 1).transpose(0, batch_axis)
