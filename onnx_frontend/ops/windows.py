"""The geometry of a sliding window, shared by convolutions and pooling."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def pad_spatial(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last `len(before)` axes of `x` with `value`. A negative amount crops."""
    pairs = list(zip(before, after, strict=True))
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value)


def align_with_channels(values: Tensor, rank: int) -> Tensor:
    """Append axes of size 1, so that axis 0 of `values` broadcasts against axis 1 of a tensor of rank `rank`."""
    return values[(..., *[None] * (rank - 1 - values.ndim))]


class Window(NamedTuple):
    """Sliding-window parameters. Each field has one entry per spatial axis; `before` and `after` are the padding."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]
    """The part of `after` that `ceil_mode` adds beyond the declared padding."""

    def get_span(self, axis: int) -> int:
        """Return the extent of the dilated kernel along `axis`."""
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def supports_torch_pooling(self) -> bool:
        """Return whether the padding is symmetric and at most half the kernel size, as PyTorch's pooling requires."""
        return self.before == self.after and all(2 * pad <= self.kernel[axis] for axis, pad in enumerate(self.before))

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        return pad_spatial(x, self.before, self.after, value)

    def extract_patches(self, padded: Tensor) -> Tensor:
        """Return a view of the windows of `padded`, of shape [..., *output_sizes, *kernel]."""
        first_spatial_axis = padded.ndim - len(self.kernel)
        for axis, stride in enumerate(self.strides):
            padded = padded.unfold(first_spatial_axis + axis, self.get_span(axis), stride)[..., :: self.dilations[axis]]
        return padded

    def sum_patches(self, padded: Tensor) -> Tensor:
        return self.extract_patches(padded).sum(tuple(range(-len(self.kernel), 0)))

    def get_padded_size(self, axis: int, output_size: int) -> int:
        """Return the input size along `axis`, including padding, that `output_size` windows cover."""
        return (output_size - 1) * self.strides[axis] + self.get_span(axis)


def build_explicit_window(
    rank: int,
    kernel: Sequence[int],
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
) -> Window:
    """Validate the attributes of a window with `rank` spatial axes, and apply ONNX's defaults."""
    pads, strides, dilations = pads or [0] * (2 * rank), strides or [1] * rank, dilations or [1] * rank
    for name, values in (("kernel_shape", kernel), ("strides", strides), ("dilations", dilations)):
        if len(values) != rank or any(value < 1 for value in values):
            raise ValueError(f"{name} must have a positive entry for each of {rank} spatial axes, got {list(values)}")
    if len(pads) != 2 * rank or any(pad < 0 for pad in pads):
        raise ValueError(f"pads must have two non-negative entries for each of {rank} spatial axes, got {list(pads)}")
    return Window(list(kernel), list(strides), list(dilations), list(pads[:rank]), list(pads[rank:]), [0] * rank)


def split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    """Return the padding before and after an axis. If `total` is odd, SAME_UPPER puts the extra element after."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def check_padding(auto_pad: AutoPad, pads: Sequence[int] | None) -> None:
    if pads and auto_pad != "NOTSET" and any(pads):
        raise ValueError(f"pads {list(pads)} cannot be combined with auto_pad={auto_pad}")


def resolve_window(
    sizes: Sequence[int],
    kernel: Sequence[int],
    auto_pad: AutoPad,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    ceil_mode: int = 0,
) -> Window:
    """Return the window for the spatial `sizes`, with `auto_pad` and `ceil_mode` converted to explicit padding.

    With that padding, floor division gives the correct output size in every mode.
    """
    check_padding(auto_pad, pads)
    window = build_explicit_window(len(sizes), kernel, pads, strides, dilations)
    for axis, size in enumerate(sizes):
        stride, span = window.strides[axis], window.get_span(axis)
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max((size - 1) // stride * stride + span - size, 0)
            window.before[axis], window.after[axis] = split_padding(total, auto_pad)
        elif ceil_mode and auto_pad == "NOTSET":
            end = window.before[axis] + size
            last_start = -((span - end - window.after[axis]) // stride) * stride
            if last_start >= end:  # A window may not start in the trailing padding.
                last_start -= stride
            required_padding = max(last_start + span - end, 0)
            window.overhang[axis], window.after[axis] = max(required_padding - window.after[axis], 0), required_padding
    return window


def get_spatial_rank_index(x: Tensor) -> int:
    """Return the index of the (1-d, 2-d, 3-d) PyTorch function for `x`, of shape [batch, channels, *spatial]."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"expected batch, channels and 1 to 3 spatial axes, got shape {list(x.shape)}")
    return x.ndim - 3
