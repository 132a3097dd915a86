"""The ops that ONNX Runtime's quantizers emit, in the domain `com.microsoft`."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.arithmetic import add_optional
from minigrad.onnx_frontend.ops.gguf import unpack_bits
from minigrad.onnx_frontend.ops.microsoft import microsoft_op
from minigrad.onnx_frontend.ops.pooling import global_average_pool
from minigrad.onnx_frontend.ops.quantized import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
)
from minigrad.onnx_frontend.registry import Frozen, Weight

microsoft_op("QuantizeLinear")(quantize_linear)
microsoft_op("DequantizeLinear")(dequantize_linear)


def _dequantize_input(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return (x.int() - zero_point) * upcast(scale)


def _quantize_output(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    """Quantize `y`. Without a `zero_point`, the result has the dtype of `like`."""
    return quantize_linear(y, upcast(scale), like.new_zeros(()) if zero_point is None else zero_point)


def _register_qlinear_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @microsoft_op(name)
    def qlinear_binary(
        a: Frozen,
        a_scale: Frozen,
        a_zero_point: Frozen,
        b: Frozen,
        b_scale: Frozen,
        b_zero_point: Frozen,
        y_scale: Frozen,
        y_zero_point: Frozen | None = None,
    ) -> Tensor:
        y = function(_dequantize_input(a, a_scale, a_zero_point), _dequantize_input(b, b_scale, b_zero_point))
        return _quantize_output(y, y_scale, y_zero_point, a)


_register_qlinear_binary("QLinearAdd", torch.add)
_register_qlinear_binary("QLinearMul", torch.mul)


@microsoft_op("QLinearSigmoid")
def qlinear_sigmoid(
    x: Tensor, scale: Frozen, zero_point: Frozen, y_scale: Frozen, y_zero_point: Frozen | None = None
) -> Tensor:
    return _quantize_output(_dequantize_input(x, scale, zero_point).sigmoid(), y_scale, y_zero_point, x)


@microsoft_op("QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Tensor,
    scale: Frozen,
    zero_point: Frozen,
    y_scale: Frozen,
    y_zero_point: Frozen | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantize_output(F.leaky_relu(_dequantize_input(x, scale, zero_point), alpha), y_scale, y_zero_point, x)


@microsoft_op("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor,
    scale: Frozen,
    zero_point: Frozen,
    y_scale: Frozen,
    y_zero_point: Frozen,
    *,
    channels_last: Literal[0] = 0,
) -> Tensor:
    return _quantize_output(global_average_pool(_dequantize_input(x, scale, zero_point)), y_scale, y_zero_point, x)


@microsoft_op("QLinearConcat")
def qlinear_concat(y_scale: Frozen, y_zero_point: Frozen, *triples: Frozen, axis: int) -> Tensor:
    """Each input is followed by its scale and its zero point."""
    parts = [_dequantize_input(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return _quantize_output(torch.cat(parts, axis), y_scale, y_zero_point, triples[0])


@microsoft_op("QGemm")
def qgemm(
    a: Frozen,
    a_scale: Frozen,
    a_zero_point: Frozen,
    b: Frozen,
    b_scale: Frozen,
    b_zero_point: Frozen,
    c: Frozen | None = None,
    y_scale: Frozen | None = None,
    y_zero_point: Frozen | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without `y_scale`, the result is floating-point."""
    accumulator = add_optional(
        matmul_integer(a.T if transA else a, b.T if transB else b, a_zero_point, b_zero_point), c
    )
    y = accumulator * (alpha * upcast(a_scale) * upcast(b_scale))
    return y.to(a_scale.dtype) if y_scale is None else _quantize_output(y, y_scale, y_zero_point, a)


@microsoft_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Frozen,
    b: Frozen,
    a_scale: Frozen,
    b_scale: Frozen,
    a_zero_point: Frozen | None = None,
    b_zero_point: Frozen | None = None,
    bias: Weight | None = None,
) -> Tensor:
    product = matmul_integer(a, b, a_zero_point, b_zero_point) * (upcast(a_scale) * upcast(b_scale))
    return add_optional(product.to(a_scale.dtype), bias)


@microsoft_op("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Frozen, b_scale: Frozen, b_zero_point: Frozen | None = None, bias: Weight | None = None
) -> Tensor:
    quantized, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft_op("MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Frozen,
    scales: Frozen,
    zero_points: Frozen | None = None,
    g_idx: Frozen | None = None,
    bias: Weight | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    block_size: int,
) -> Tensor:
    """`accuracy_level` permits computing with `a` in a lower precision. It is ignored."""
    quantized, scales = unpack_bits(b.reshape(N, -1), bits)[:, :K].to(scales.dtype), scales.reshape(N, -1)
    block_indices = torch.arange(K, device=a.device) // block_size if g_idx is None else g_idx[:K]
    if zero_points is None:
        quantized = quantized - 2 ** (bits - 1)
    else:
        zero_points = zero_points.reshape(N, -1)
        quantized = quantized - mg.index_select(
            zero_points if zero_points.is_floating_point() else unpack_bits(zero_points, bits), 1, block_indices
        )
    return F.linear(a, quantized * mg.index_select(scales, 1, block_indices), bias)
