"""ONNX's Conv and MaxPool as implementations of `minigrad.ops.matmul.MatmulOp`, which documents their methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import HALF_DTYPES
from minigrad.core.lazy import LazyModule
from minigrad.onnx_frontend.ops.convolution import apply_convolution, get_kernel_shape
from minigrad.onnx_frontend.ops.pooling import max_pool
from minigrad.onnx_frontend.ops.windows import Window, resolve_window
from minigrad.ops.matmul import VECTOR_WIDTH, supports_matmul_kernel

MAX_WINDOW_SIZE = 49  # for the depthwise main loop, which is unrolled
MAX_CHANNELS_LAST_ELEMENTS = 2**28  # exclusive; `channels_last_kernel` uses 32-bit offsets

_geometry = LazyModule("minigrad.kernels.matmul.geometry")
_channels_last = LazyModule("minigrad.kernels.matmul.channels_last")

AttributeItems = tuple[tuple[str, Any], ...]


def _to_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _pad_channels(x: Tensor) -> Tensor:
    """Return a channels-last copy of `x`, with its channels zero-padded to a multiple of 4."""
    if x.shape[1] < VECTOR_WIDTH and x.numel() < MAX_CHANNELS_LAST_ELEMENTS and x.is_contiguous():
        return _channels_last.launch_channels_last([x], VECTOR_WIDTH // 2)[0]
    return F.pad(x.movedim(1, -1), (0, -x.shape[1] % (VECTOR_WIDTH // 2))).contiguous().movedim(-1, 1)


@lru_cache(maxsize=4096)
def _get_window(attribute_items: AttributeItems, x_shape: torch.Size, weight_shape: torch.Size | None) -> Window:
    attributes = dict(attribute_items)
    if weight_shape is None:
        kernel_shape = attributes["kernel_shape"]
    else:
        kernel_shape = get_kernel_shape(weight_shape, attributes.get("kernel_shape"))
    options: list[Any] = [attributes.get(name) for name in ("pads", "strides", "dilations", "ceil_mode")]
    return resolve_window(x_shape[2:], kernel_shape, attributes.get("auto_pad", "NOTSET"), *options)


def _build_window_geometry(
    attributes: AttributeItems, x: Tensor, weight: Tensor | None, weight_shape: torch.Size | None
) -> Any:
    if x.ndim > 4:
        return None
    kernel_shape, strides, dilations, pads_before, pads_after, _ = _get_window(attributes, x.shape, weight_shape)
    return _geometry.build_window_geometry(x, weight, kernel_shape, strides, dilations, pads_before, pads_after)


def _supports_depthwise_mainloop(x: Tensor, kernel_shape: Sequence[int]) -> bool:
    is_channels_last = x.ndim > 2 and x.stride(1) == 1
    return x.dtype in (*HALF_DTYPES, torch.float32) and is_channels_last and math.prod(kernel_shape) <= MAX_WINDOW_SIZE


@dataclass(frozen=True)
class Convolution:
    """A Conv node. The kernel supports one group, or one group per channel, over one or two spatial dimensions."""

    attributes: AttributeItems

    @cached_property
    def group(self) -> int:
        return dict(self.attributes).get("group", 1)

    def prefers_channels_last_weight(self, shape: Sequence[int]) -> bool:
        """Return whether a channels-last copy of a weight of this shape allows vectorized loads."""
        if len(shape) not in (3, 4) or math.prod(shape[2:]) < 2 or not all(shape):
            return False
        channel_count = shape[1] if self.group == 1 else shape[0] if tuple(shape[:2]) == (self.group, 1) else 1
        return channel_count % VECTOR_WIDTH == 0

    def compute_reference(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return apply_convolution(_get_window(self.attributes, x.shape, weight.shape), self.group, x, weight, bias)

    def supports_dtype(self, dtype: torch.dtype) -> bool:
        return dtype in HALF_DTYPES or self.group > 1

    def needs_repacking(self, x: Tensor, weight: Tensor) -> bool:
        if x.dtype not in HALF_DTYPES or x.ndim not in (3, 4) or weight.ndim != x.ndim:
            return False
        if x.shape[1] % VECTOR_WIDTH:
            return self.group == 1 and x.shape[1] == weight.shape[1] and not self._has_aligned_window_rows(x, weight)
        if x.stride(1) != 1:
            return True
        return self.group == 1 and self.prefers_channels_last_weight(weight.shape) and weight.stride(1) != 1

    def _has_aligned_window_rows(self, x: Tensor, weight: Tensor) -> bool:
        """Return whether every row of every window consists of whole vectors of `x`, as in a patch embedding."""
        attributes = dict(self.attributes)
        sizes = attributes.get("strides", (1,))[-1], weight.shape[-1], x.shape[-1]
        return not any(attributes.get("pads", ())) and math.gcd(VECTOR_WIDTH, *sizes) == VECTOR_WIDTH

    def repack_operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[1] % VECTOR_WIDTH:  # such as an RGB image, whose pixels are then loaded as 4 channels
            return _pad_channels(x), _pad_channels(weight)
        return _to_channels_last(x), _to_channels_last(weight) if self.group == 1 else weight

    def build_geometry(self, x: Tensor, weight: Tensor, weight_shape: torch.Size) -> Any:
        if x.ndim != len(weight_shape) or x.ndim < 3:
            return None
        if 1 < self.group == x.shape[1] == weight_shape[0] and weight_shape[1] == 1:
            is_supported = _supports_depthwise_mainloop(x, weight_shape[2:])
        else:
            is_supported = self.group == 1 and weight.shape[1] == x.shape[1] and x.dtype in HALF_DTYPES
        return _build_window_geometry(self.attributes, x, weight, weight_shape) if is_supported else None


@dataclass(frozen=True)
class MaxPooling:
    """A MaxPool node. The kernel supports channels-last inputs with one or two spatial dimensions."""

    attributes: AttributeItems

    def compute_reference(self, x: Tensor, weight: None, bias: None) -> Tensor:
        return max_pool(x, **dict(self.attributes))[0]

    def supports_dtype(self, dtype: torch.dtype) -> bool:
        return True

    def needs_repacking(self, x: Tensor, weight: None) -> bool:
        return False

    def repack_operands(self, x: Tensor, weight: None) -> tuple[Tensor, None]:
        return x, None

    def build_geometry(self, x: Tensor, weight: None, weight_shape: None) -> Any:
        is_supported = _supports_depthwise_mainloop(x, dict(self.attributes)["kernel_shape"])
        return _build_window_geometry(self.attributes, x, None, None) if is_supported else None


def copy_weights_to_channels_last(*weights: Tensor) -> Sequence[Tensor]:
    """Return channels-last copies of convolution weights if `matmul_kernel` will read them, and otherwise `weights`."""
    dtype = weights[0].dtype
    if dtype not in HALF_DTYPES or not supports_matmul_kernel(weights):
        return weights
    if all(w.dtype == dtype and w.is_contiguous() and w.numel() < MAX_CHANNELS_LAST_ELEMENTS for w in weights):
        return _channels_last.launch_channels_last(weights)
    return weights
