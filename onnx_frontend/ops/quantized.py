"""Quantization, and matmul and convolution of quantized tensors.

Integer matmuls and convolutions run in float64, which represents every sum exactly, is supported on every device, and
is not affected by TF32 or autocast.
"""

from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.ops.convolution import conv
from minigrad.onnx_frontend.ops.windows import AutoPad, align_with_channels
from minigrad.onnx_frontend.registry import Frozen, Ints, op
from minigrad.onnx_frontend.tensors import TORCH_DTYPES

# ONNX type codes, for attributes in which 0 means that the dtype is inferred from the inputs.
FloatCode = Literal[0, 1, 10, 11, 16]
IntegerCode = Literal[0, 2, 3, 4, 5]
_DTYPES_BY_CODE = {int(code): dtype for code, dtype in TORCH_DTYPES.items()}


def _align_parameter(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Reshape a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    if values.numel() == 1:
        return values.reshape(())
    dim = wrap_axis(axis, x.ndim)
    if block_size:
        return values.repeat_interleave(block_size, dim).narrow(dim, 0, x.shape[dim])
    if values.shape != (x.shape[dim],):
        raise ValueError(
            f"scale or zero point of shape {list(values.shape)} does not match axis {axis} of shape {list(x.shape)}"
        )
    return values.reshape(-1, *[1] * (x.ndim - 1 - dim))


def _round_and_saturate(scaled: Tensor, zero_point: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Round `scaled` half to even, add `zero_point`, and clamp to the range of `dtype`."""
    limits = torch.iinfo(dtype)
    return mg.clamp(upcast(scaled.detach()).round() + zero_point, limits.min, limits.max).to(dtype)


@op("QuantizeLinear", since=10)
def quantize_linear(
    x: Tensor,
    scale: Frozen,
    zero_point: Frozen | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: IntegerCode = 0,
    precision: FloatCode = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` applies only to the 8-bit float types, which are unsupported."""
    dtype = _DTYPES_BY_CODE.get(output_dtype, torch.uint8) if zero_point is None else zero_point.dtype
    if _DTYPES_BY_CODE.get(output_dtype, dtype) != dtype:
        raise ValueError(f"output_dtype is {_DTYPES_BY_CODE[output_dtype]} but the zero point is {dtype}")
    compute_dtype = _DTYPES_BY_CODE.get(precision, scale.dtype if scale.is_floating_point() else torch.float64)
    scaled = x.to(compute_dtype) / _align_parameter(scale, x, axis, block_size).to(compute_dtype)
    return _round_and_saturate(
        scaled, 0 if zero_point is None else _align_parameter(zero_point.int(), x, axis, block_size), dtype
    )


@op("DequantizeLinear", since=10)
def dequantize_linear(
    x: Frozen,
    scale: Frozen,
    zero_point: Frozen | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: FloatCode = 0,
    ctx: Context,
) -> Tensor:
    centered = x.int() if zero_point is None else x.int() - _align_parameter(zero_point.int(), x, axis, block_size)
    y = centered * upcast(_align_parameter(scale, x, axis, block_size))
    return y.to(ctx.dtype(_DTYPES_BY_CODE[output_dtype]) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear", since=11, outputs=3)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = upcast(x.detach())
    low, high = torch.aminmax(values)
    low, high = low.clamp(max=0), high.clamp(min=0)
    # CUDA divides by a Python number by multiplying with its reciprocal, which can differ in the last bit.
    scale = ((high - low) / values.new_full((), 255)).masked_fill(high == low, 1)
    zero_point = _round_and_saturate(-low / scale, 0, torch.uint8)
    return _round_and_saturate(values / scale, zero_point, torch.uint8), scale.to(x.dtype), zero_point


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None) -> Tensor:
    return x.double() if zero_point is None else x.double() - zero_point


def _align_with_rows(values: Tensor) -> Tensor:
    return values.unsqueeze(1) if values.ndim == 1 and len(values) > 1 else values


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Frozen, b: Frozen, a_zero_point: Frozen | None = None, b_zero_point: Frozen | None = None
) -> Tensor:
    """Converting through int64 makes an int32 overflow wrap around."""
    row_zero_point = None if a_zero_point is None else _align_with_rows(a_zero_point)
    return (_subtract_zero_point(a, row_zero_point) @ _subtract_zero_point(b, b_zero_point)).long().int()


@op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Frozen,
    a_scale: Frozen,
    a_zero_point: Frozen,
    b: Frozen,
    b_scale: Frozen,
    b_zero_point: Frozen,
    y_scale: Frozen,
    y_zero_point: Frozen,
) -> Tensor:
    multiplier = upcast(_align_with_rows(a_scale)) * upcast(b_scale) / upcast(_align_with_rows(y_scale))
    return _round_and_saturate(
        matmul_integer(a, b, a_zero_point, b_zero_point) * multiplier,
        _align_with_rows(y_zero_point),
        y_zero_point.dtype,
    )


@op("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weight: Frozen,
    x_zero_point: Frozen | None = None,
    weight_zero_point: Frozen | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """The result is rounded because cuDNN may select an FFT algorithm, whose sums are not exact integers."""
    filters = _subtract_zero_point(
        weight, None if weight_zero_point is None else _align_parameter(weight_zero_point, weight, 0)
    )
    y = conv(
        _subtract_zero_point(x, x_zero_point),
        filters,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return y.round().long().int()


@op("QLinearConv", since=10)
def qlinear_conv(
    x: Tensor,
    x_scale: Frozen,
    x_zero_point: Frozen,
    weight: Frozen,
    weight_scale: Frozen,
    weight_zero_point: Frozen,
    y_scale: Frozen,
    y_zero_point: Frozen,
    bias: Frozen | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    accumulator = conv_integer(
        x,
        weight,
        x_zero_point,
        weight_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    accumulator = accumulator if bias is None else accumulator + align_with_channels(bias, x.ndim)
    multiplier = upcast(x_scale) * upcast(weight_scale) / upcast(y_scale)
    return _round_and_saturate(
        accumulator * _align_parameter(multiplier, accumulator, 1), y_zero_point, y_zero_point.dtype
    )
