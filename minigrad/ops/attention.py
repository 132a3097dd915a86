"""Scaled dot-product attention: the choice of implementation, the autograd Function and the reference."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.lazy import LazyModule
from minigrad.core.private import get_fast_apply, has_storage
from minigrad.core.router import KERNEL_ROUTES, Route, select_route

MAX_HEAD_DIMS = {torch.float16: 256, torch.bfloat16: 256, torch.float32: 128}  # halved if a gradient is required
MIN_CUDNN_MULTIPLICATIONS = 2**28  # in `q @ k.mT`; from here cuDNN's kernel is faster

_attention_kernels = LazyModule("minigrad.kernels.attention.launch")
_matmul_kernels = LazyModule("minigrad.kernels.matmul.launch")


class AttentionOptions(NamedTuple):
    """The constants in `softmax(where(mask, q @ k.mT * scale, fill_value) + bias, axis=axis) @ v`."""

    scale: float
    fill_value: float
    softmax: Callable[..., Tensor] = torch.softmax  # only the reference calls it
    axis: int = -1
    invert_mask: bool = False  # whether true in `mask` excludes a key
    safe_softmax: bool = False  # whether a query with no finite score gives zeros instead of NaN
    keys_transposed: bool = False  # whether the argument `k` is already `k.mT`
    bias_is_zero: bool = False  # whether `bias` is known to be all zeros, so that only its shape matters


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """`attention` in PyTorch ops, which materialize the scores."""
    scores = torch.matmul(q * options.scale, k if options.keys_transposed else k.mT)
    if mask is not None:
        limit = torch.finfo(scores.dtype).max if math.isfinite(options.fill_value) else math.inf
        fill_value = min(max(options.fill_value, -limit), limit)
        scores = torch.where(mask, fill_value, scores) if options.invert_mask else torch.where(mask, scores, fill_value)
    if bias is not None:
        scores = scores + bias
    if not options.safe_softmax:
        return torch.matmul(options.softmax(scores, axis=options.axis).to(v.dtype), v)
    is_nan = options.softmax(scores.detach(), axis=options.axis).isnan()
    probs = options.softmax(scores.masked_fill(is_nan, 0), axis=options.axis).masked_fill(is_nan, 0)
    return torch.matmul(probs.to(v.dtype), v)


class _Attention(torch.autograd.Function):
    """The attention kernels. The reference computes higher-order and batched gradients."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias_and_mask: tuple[Any, Any], options: AttentionOptions
    ) -> Tensor:
        output, stats = _attention_kernels.launch_attention((q, k, v, *bias_and_mask), options, save_stats=True)
        ctx.save_for_backward(q, k, v, *bias_and_mask, output, stats)
        ctx.options = options._replace(keys_transposed=False)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *operands, output, stats = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        if not create_graph and has_storage(grad_output):
            grad_output = grad_output.resolve_neg()
            grads = _attention_kernels.launch_attention_backward(operands, ctx.options, output, stats, grad_output)
            return *grads, None, None
        with torch.enable_grad():  # the views keep the three gradients separate when `q`, `k` and `v` are one tensor
            q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in operands[:3])
            output = reference_attention(q, k, v, operands[3], operands[4], ctx.options)
        return *torch.autograd.grad(output, (q, k, v), grad_output, create_graph=create_graph), None, None


_apply_attention = get_fast_apply(_Attention)


def _get_batch_shape(
    q: Tensor, k: Tensor, v: Tensor, score_operands: list[Tensor], axis: int
) -> tuple[int, ...] | None:
    """Return the batch shape of `q`, or None if only the reference supports these shapes.

    The other implementations need nonempty operands that broadcast to that batch shape, and a softmax over the keys.
    """
    batch_shape = q.shape[:-2]
    for x in (k, v, *score_operands):
        shape = x.shape[:-2]
        if shape != batch_shape and (
            len(shape) > len(batch_shape)
            or any(n != 1 and n != m for n, m in zip(shape[::-1], batch_shape[::-1], strict=False))
        ):
            return None
    scores_shape = q.shape[-2], k.shape[-2]
    broadcasts_to_scores = all(
        n in (1, size) for x in score_operands for n, size in zip(x.shape[::-1], scores_shape[::-1], strict=False)
    )
    has_valid_sizes = q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2] and q.numel() and v.numel()
    return batch_shape if broadcasts_to_scores and has_valid_sizes and axis in (-1, q.ndim - 1) else None


def _apply_autocast(x: Tensor) -> Tensor:
    device_type = x.device.type
    if x.dtype in MAX_HEAD_DIMS and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def _sdpa_supports_bias(bias: Tensor, dtype: torch.dtype, options: AttentionOptions) -> bool:
    """PyTorch's SDPA returns zeros for a query whose bias is all -inf, and on a GPU also if it is all -3e38."""
    return bias.is_cpu and bias.dtype == dtype and (options.safe_softmax or not bias.isneginf().all(-1).any())


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Compute `softmax(where(mask, q @ k.mT * scale, fill_value) + bias) @ v`, with deterministic gradients.

    The implementation is the attention kernels, PyTorch's SDPA (only without gradients), or `reference_attention`,
    which accepts any shapes that the formula does.

    Args:
        q: floating-point queries, `(*, L, E)`.
        k: keys, `(*, S, E)`, or `(*, E, S)` with `options.keys_transposed`.
        v: values, `(*, S, Ev)`.
        bias: None, or a tensor that broadcasts with the scores, `(*, L, S)`.
        mask: None, or a boolean tensor that broadcasts with the scores.
        options: the formula's constants.

    Returns:
        A tensor of shape `(*, L, Ev)`, which need not be contiguous.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return reference_attention(q, k, v, bias, mask, options)
    keys, score_operands = k.mT if options.keys_transposed else k, [x for x in (bias, mask) if x is not None]
    batch_shape, route = _get_batch_shape(q, keys, v, score_operands, options.axis), select_route((q, k, v, bias))
    requires_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *score_operands))
    if batch_shape is None or (requires_grad and bias is not None and bias.requires_grad):
        return reference_attention(q, k, v, bias, mask, options)
    if options.bias_is_zero:
        bias = None
    qkv = [
        x if x.shape[:-2] == batch_shape else x.expand(*batch_shape, -1, -1) for x in map(_apply_autocast, (q, keys, v))
    ]
    dtype = qkv[0].dtype
    if any(x.dtype != dtype for x in qkv):
        return reference_attention(q, k, v, bias, mask, options)
    cudnn_supports = bias is None and mask is None and q.stride(-1) == keys.stride(-1) == v.stride(-1) == 1
    is_large = q.ndim == 4 and q.numel() * v.shape[-2] >= MIN_CUDNN_MULTIPLICATIONS and q.shape[-1] in (64, 128)
    prefers_cudnn = cudnn_supports and is_large and not requires_grad and dtype.itemsize == 2
    head_dim_fits = max(q.shape[-1], v.shape[-1]) * (1 + requires_grad) <= MAX_HEAD_DIMS.get(dtype, 0)
    if route in KERNEL_ROUTES and head_dim_fits and _matmul_kernels.is_tuned_device(q.device) and not prefers_cudnn:
        scores_shape = (*batch_shape, q.shape[-2], v.shape[-2])
        bias_and_mask = tuple([None if x is None else x.expand(scores_shape) for x in (bias, mask)])
        if route is Route.KERNELS:
            return _attention_kernels.launch_attention((*qkv, *bias_and_mask), options, save_stats=False)[0]
        return _apply_attention(*qkv, bias_and_mask, options)
    if not requires_grad and mask is None and (bias is None or _sdpa_supports_bias(bias, dtype, options)):
        attn_mask = None if bias is None else bias[(None,) * (q.ndim - bias.ndim)]
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attn_mask, scale=options.scale)
    return reference_attention(q, k, v, bias, mask, options)
