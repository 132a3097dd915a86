"""Resize and Upsample, one axis at a time: each output gathers the inputs nearest to its source coordinate."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.indexing import take
from minigrad.onnx_frontend.host import round_to_float32
from minigrad.onnx_frontend.ops.arithmetic import replace_zero_divisors, to_floating_point
from minigrad.onnx_frontend.ops.axes import wrap_axes
from minigrad.onnx_frontend.registry import Floats, Ints, op

Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]


class _ResizedAxis(NamedTuple):
    input_size: int
    output_size: int
    scale: float


@op("Upsample", since=7, kernels=True)
@op("Resize", since=10, kernels=True)
def upsample(x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    """Before opset 11 coordinates are asymmetric, and are rounded up only on an axis that shrinks."""
    if len(scales) != x.ndim:
        raise ValueError(f"expected {x.ndim} scales, got {len(scales)}")
    for dim, scale in enumerate(scales):
        rounding: Rounding = "ceil" if scale < 1 else "floor"
        x = resize(
            x, None, [scale], axes=[dim], coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding
        )
    return x


@op("Resize", since=11, kernels=True)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0, 1] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    dims = wrap_axes(range(x.ndim) if axes is None else axes, x.ndim)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crops and roi else [0.0] * len(dims) + [1.0] * len(dims)
    if len(roi) != 2 * len(dims):
        raise ValueError(f"expected a roi of {2 * len(dims)} values, got {len(roi)}")
    y = x if mode == "nearest" else upcast(to_floating_point(x))
    resized_axes = _resolve_resized_axes([x.shape[dim] for dim in dims], scales, sizes, keep_aspect_ratio_policy)
    for position, axis in enumerate(resized_axes):
        dim, region = dims[position], (roi[position], roi[len(dims) + position])
        if axis.scale == 1 and region == (0, 1):
            continue
        source = _compute_source_coordinates(axis, coordinate_transformation_mode, region, x.device)
        if mode == "nearest":
            y = take(y, _round_coordinates(source, nearest_mode).clamp(0, axis.input_size - 1).long(), dim)
        else:
            filter_scale = min(axis.scale, 1) if antialias else 1
            y = _interpolate_axis(
                y, dim, source, cubic_coeff_a if mode == "cubic" else None, filter_scale, exclude_outside
            )
        if crops:
            outside = (source.float() < 0) | (source.float() > axis.input_size - 1)
            y = y.masked_fill(outside.reshape(-1, *[1] * (x.ndim - 1 - dim)), extrapolation_value)
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


def _resolve_resized_axes(
    input_sizes: list[int], scales: Sequence[float] | None, sizes: Sequence[int] | None, policy: Policy
) -> list[_ResizedAxis]:
    """Return the output size and scale of each resized axis, from either `scales` or `sizes`."""
    if scales and not sizes and len(scales) == len(input_sizes):
        if min(scales) <= 0:
            raise ValueError(f"scales must be positive, got {list(scales)}")
        return [
            _ResizedAxis(size, _scale_size(size, scale), scale) for size, scale in zip(input_sizes, scales, strict=True)
        ]
    if scales or not sizes or len(sizes) != len(input_sizes):
        raise ValueError(f"expected either {len(input_sizes)} scales or {len(input_sizes)} sizes")
    resized_axes = [
        _ResizedAxis(size, output_size, 1 if output_size == size else output_size / size)
        for size, output_size in zip(input_sizes, sizes, strict=True)
    ]
    if policy == "stretch":
        return resized_axes
    scale = (min if policy == "not_larger" else max)([axis.scale for axis in resized_axes])
    return [_ResizedAxis(size, math.floor(size * scale + 0.5), scale) for size in input_sizes]


def _scale_size(size: int, scale: float) -> int:
    """Return the output size. Multiplying by an integer `scale` keeps a symbolic `size` symbolic."""
    return size * int(scale) if scale == int(scale) else math.floor(round_to_float32(size * scale))


def _compute_source_coordinates(
    axis: _ResizedAxis, transform: Transform, region: tuple[float, float], device: torch.device
) -> Tensor:
    """Return the float64 input coordinate of each output index."""
    input_size, output_size, scale = axis
    target = torch.arange(output_size, dtype=torch.float64, device=device)
    if transform == "asymmetric" or (transform in ("pytorch_half_pixel", "align_corners") and output_size == 1):
        return target / scale
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = region
        fraction = target / (output_size - 1) if output_size > 1 else target + 0.5
        return (start + (end - start) * fraction) * (input_size - 1)
    if transform == "tf_half_pixel_for_nn":
        return (target + 0.5) / scale
    shift = (input_size - output_size / scale) / 2 if transform == "half_pixel_symmetric" else 0
    return (target + 0.5) / scale + (shift - 0.5)


def _round_coordinates(source: Tensor, rounding: Rounding) -> Tensor:
    # Round to float32, so that a coordinate that misses a tie only by the error of a float32 scale is a tie.
    source = (source + 1).float().double() - 1
    if rounding == "round_prefer_floor":
        return (source - 0.5).ceil()
    if rounding == "round_prefer_ceil":
        return (source + 0.5).floor()
    return source.floor() if rounding == "floor" else source.ceil()


def _interpolate_axis(
    x: Tensor, dim: int, source: Tensor, cubic_coefficient: float | None, filter_scale: float, exclude_outside: int
) -> Tensor:
    """Filter `x` along `dim` at the coordinates `source`.

    The filter is linear if `cubic_coefficient` is None, and otherwise Keys' cubic. A `filter_scale` below 1 widens it,
    for antialiasing.
    """
    radius = math.ceil((1 if cubic_coefficient is None else 2) / filter_scale)
    pixels = source.floor().unsqueeze(1) + torch.arange(1 - radius, radius + 1, device=x.device)
    distance = (pixels - source.unsqueeze(1)).abs() * filter_scale
    if cubic_coefficient is None:
        weights = (1 - distance).clamp(min=0)
    else:
        near = ((cubic_coefficient + 2) * distance - (cubic_coefficient + 3)) * distance**2 + 1
        weights = torch.where(
            distance <= 1, near, cubic_coefficient * (distance - 1) * (distance - 2).clamp(max=0) ** 2
        )
    clamped_pixels = pixels.clamp(0, x.shape[dim] - 1)
    if exclude_outside:
        weights = weights * (pixels == clamped_pixels)
    if exclude_outside or filter_scale != 1:
        weights = weights / replace_zero_divisors(weights.sum(1, keepdim=True))
    weights = weights.to(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - dim))
    return (take(x, clamped_pixels.long(), dim) * weights).sum(dim + 1)
