"""The fused ops that ONNX Runtime's optimizers emit, in the domain `com.microsoft`."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.ops.arithmetic import add_optional
from minigrad.onnx_frontend.ops.convolution import conv
from minigrad.onnx_frontend.ops.linear import gemm
from minigrad.onnx_frontend.ops.normalization import apply_layer_norm, compute_layer_statistics, rms_normalization
from minigrad.onnx_frontend.ops.recurrent import ActivationName, build_activations
from minigrad.onnx_frontend.ops.windows import AutoPad
from minigrad.onnx_frontend.registry import Floats, Ints, Weight, op

microsoft_op = functools.partial(op, domain="com.microsoft")


@microsoft_op("Gelu")
@microsoft_op("BiasGelu")
def bias_gelu(x: Tensor, bias: Weight | None = None) -> Tensor:
    return F.gelu(add_optional(x, bias))


@microsoft_op("FastGelu")
def fast_gelu(x: Tensor, bias: Weight | None = None) -> Tensor:
    return F.gelu(add_optional(x, bias), approximate="tanh")


@microsoft_op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@microsoft_op("FusedMatMul")
def fused_matmul(
    a: Weight,
    b: Weight,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB and b.ndim > 1)


@microsoft_op("FusedGemm")
def fused_gemm(
    a: Weight,
    b: Weight,
    c: Weight | None = None,
    *,
    activation: ActivationName,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    alphas, betas = ([] if value is None else [value] for value in (activation_alpha, activation_beta))
    (activate,) = build_activations([activation], alphas, betas)
    return activate(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@microsoft_op("FusedConv")
def fused_conv(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    residual: Tensor | None = None,
    *,
    activation: Literal["Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"] | None = None,
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    y = conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = add_optional(y, residual)
    if activation == "Clip":
        return mg.clamp(y, *activation_params)
    if activation is None:
        return y
    (activate,) = build_activations([activation], activation_params[:1], activation_params[1:])
    return activate(y)


op("SimplifiedLayerNormalization")(rms_normalization)  # ONNX Runtime registers this op in the default domain.


@microsoft_op("SkipLayerNormalization", outputs=4)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Weight,
    beta: Weight | None = None,
    bias: Weight | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int,
    ctx: Context,
) -> list[Tensor]:
    total = add_optional(x + skip, bias)
    y = apply_layer_norm(total, gamma, beta, -1, epsilon)
    return [y, *compute_layer_statistics(total, -1, epsilon, ctx), total] if output_count > 1 else [y]


@microsoft_op("SkipSimplifiedLayerNormalization", outputs=4)
def skip_simplified_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Weight,
    bias: Weight | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int,
    ctx: Context,
) -> list[Tensor]:
    """RMS normalization does not center its input, so the mean output is 0."""
    total = add_optional(x + skip, bias)
    y = rms_normalization(total, gamma, epsilon=epsilon)
    if output_count == 1:
        return [y]
    inverse_rms = torch.rsqrt(upcast(total).square().mean(-1, keepdim=True) + epsilon).to(ctx.dtype(torch.float32))
    return [y, torch.zeros_like(inverse_rms), inverse_rms, total]


@microsoft_op("EmbedLayerNormalization", outputs=3, kernels=True)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Weight | None = None,
    position_embedding: Weight | None = None,
    segment_embedding: Weight | None = None,
    gamma: Weight | None = None,
    beta: Weight | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Tensor]:
    """The second output is the number of unmasked tokens in each row."""
    if (
        word_embedding is None
        or position_embedding is None
        or gamma is None
        or (segment_ids is None) != (segment_embedding is None)
    ):
        raise ValueError(
            "word_embedding, position_embedding and gamma are required, "
            "and segment_ids and segment_embedding must be given together"
        )
    if position_ids is None:
        position_ids = torch.arange(ids.shape[1], device=ids.device)
    total = mg.embedding(ids, word_embedding) + mg.embedding(position_ids, position_embedding)
    if segment_ids is not None and segment_embedding is not None:
        total = total + mg.embedding(segment_ids, segment_embedding)
    lengths = ids.new_zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    return [apply_layer_norm(total, gamma, beta, -1, epsilon), lengths.int(), total]
