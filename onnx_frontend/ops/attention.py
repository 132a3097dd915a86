"""Attention, its linear variant, and rotary position embeddings."""

import functools
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.core.router import Route, select_route
from minigrad.onnx_frontend.ops.axes import check_shape
from minigrad.onnx_frontend.ops.normalization import softmax
from minigrad.onnx_frontend.registry import Frozen, op
from minigrad.ops import attention as attention_op


def split_heads(x: Tensor, head_count: int | None) -> Tensor:
    """View [batch, length, head_count * head_size] as [batch, head_count, length, head_size]; keep a 4-d `x`."""
    if x.ndim == 4 and head_count in (None, 0, x.shape[1]):
        return x
    if x.ndim != 3 or not head_count or x.shape[2] % head_count:
        raise ValueError(f"cannot split a tensor of shape {list(x.shape)} into {head_count} heads")
    return x.unflatten(2, (head_count, x.shape[2] // head_count)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape [batch, head_count, length, head_size] to [batch, length, head_count * head_size]."""
    return x.transpose(1, 2).flatten(2)


def _repeat_heads(x: Tensor, head_count: int) -> Tensor:
    if head_count % x.shape[1]:
        raise ValueError(f"head count {head_count} must be a multiple of the {x.shape[1]} shared heads")
    return x if head_count == x.shape[1] else x.repeat_interleave(head_count // x.shape[1], 1)


def _build_key_masks(
    q: Tensor, k: Tensor, offset: int, lengths: Tensor | None, left_window: int, right_window: int
) -> list[Tensor]:
    """Return one boolean mask per constraint on the keys that a query attends to.

    Args:
        q: Queries, [batch, heads, query_count, head_size].
        k: Keys, [batch, heads, key_count, head_size].
        offset: The position of the first query among the keys.
        lengths: The number of non-padding keys, [batch]. The queries are aligned with the last of them.
        left_window: The maximum distance to an earlier key, or a negative value for no limit.
        right_window: The same for a later key. 0 gives causal attention.
    """
    key_positions = torch.arange(k.shape[2], device=q.device)
    query_positions = torch.arange(offset, offset + q.shape[2], device=q.device).unsqueeze(1)
    masks = []
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        query_positions = query_positions + (lengths - q.shape[2])
        masks.append(key_positions < lengths)
    if left_window >= 0:
        masks.append(key_positions >= query_positions - left_window)
    if right_window >= 0:
        masks.append(key_positions <= query_positions + right_window)
    return masks


def _build_attention_bias(mask: Tensor | None, key_masks: list[Tensor], q: Tensor, key_count: int) -> Tensor:
    """Combine `mask` and `key_masks` into a 4-d additive bias, which is -inf for masked keys."""
    bias = q.new_zeros(1, 1, 1, key_count)
    if mask is not None:
        additive = torch.where(mask, q.new_zeros(()), -torch.inf) if mask.dtype == torch.bool else mask.to(q.dtype)
        bias = bias + F.pad(additive, (0, key_count - mask.shape[-1]), value=-torch.inf)
    return torch.where(functools.reduce(torch.logical_and, key_masks), bias, -torch.inf) if key_masks else bias


def _run_fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """Run PyTorch's fused attention, or minigrad's if a GPU gradient is required.

    PyTorch's backward kernel uses atomic additions, so it is not deterministic.
    """
    if select_route((q, k, v, bias)) is not Route.KERNELS_WITH_GRAD:
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)
    causal_mask = _build_key_masks(q, k, 0, None, -1, 0)[0] if causal else None
    options = attention_op.AttentionOptions(q.shape[3] ** -0.5 if scale is None else scale, -math.inf, softmax)
    return attention_op.attention(q, k, v, bias, causal_mask, options)


@op("Attention", since=23, outputs=4)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
    output_count: int,
) -> list[Tensor]:
    """Softmax runs in at least float32, even if `softmax_precision` is lower. A fully masked query gives zeros."""
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset = 0
    if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
        k, v, offset = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2), past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if mask is not None and mask.shape[-1] > k.shape[2]:
        raise ValueError(f"a mask of shape {list(mask.shape)} is longer than the {k.shape[2]} keys")
    if q.is_cpu:  # The fused kernel rounds the probabilities to 16 bits, which is faster only on a GPU.
        q = upcast(q)
    keys, values = (_repeat_heads(part, q.shape[1]).to(q.dtype) for part in (k, v))
    use_fused_kernel = output_count < 4 and softcap <= 0 and softmax_precision != 11
    needs_key_masks = (
        nonpad_kv_seqlen is not None or max(left_window_size, right_window_size) >= 0 or (is_causal and offset > 0)
    )
    stages: list[Tensor] = []
    if use_fused_kernel and mask is None and not needs_key_masks:
        y = _run_fused_attention(q, keys, values, None, bool(is_causal), scale)
    else:
        key_masks = _build_key_masks(
            q, k, offset, nonpad_kv_seqlen, left_window_size, 0 if is_causal else right_window_size
        )
        bias = _build_attention_bias(mask, key_masks, q, k.shape[2])
        fully_masked = bias.isneginf().all(-1, keepdim=True)
        if use_fused_kernel:
            y = _run_fused_attention(q, keys, values, bias.masked_fill(fully_masked, 0), False, scale)
            y = y.masked_fill(fully_masked, 0)
        else:
            stages = _compute_score_stages(
                q.double() if softmax_precision == 11 else upcast(q), keys, bias, fully_masked, scale, softcap
            )
            y = stages[3] @ values.to(stages[3].dtype)
    outputs = [(merge_heads(y) if query.ndim == 3 else y).to(query.dtype), k, v]
    return [*outputs, stages[qk_matmul_output_mode].to(query.dtype)] if output_count == 4 else outputs


def _compute_score_stages(
    q: Tensor, k: Tensor, bias: Tensor, fully_masked: Tensor, scale: float | None, softcap: float
) -> list[Tensor]:
    """Return the scores for each `qk_matmul_output_mode`: scaled, soft-capped, biased, and after softmax."""
    raw = q @ k.to(q.dtype).mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    capped = softcap * torch.tanh(raw / softcap) if softcap > 0 else raw
    biased = capped + bias
    return [raw, capped, biased, biased.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)]


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Frozen,
    sin: Frozen,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads if x.ndim == 3 else None)
    rotary_size = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[-1] != rotary_size or sin.shape != cos.shape:
        raise ValueError(f"caches of shape {list(cos.shape)} and {list(sin.shape)} cannot rotate {rotary_size} values")
    if position_ids is not None:
        cos, sin = mg.embedding(position_ids, cos), mg.embedding(position_ids, sin)
    cos, sin, pair_axis = cos.unsqueeze(1), sin.unsqueeze(1), -1 if interleaved else -2
    first, second = heads[..., :rotary_size].unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    y = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis).flatten(3)
    y = y if rotary_size == heads.shape[3] else torch.cat([y, heads[..., rotary_size:]], 3)
    return merge_heads(y) if x.ndim == 3 else y


@op("LinearAttention", since=27, outputs=3)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
    output_count: int,
) -> list[Tensor]:
    """Evaluate the recurrence one token at a time. `chunk_size` is a tuning hint that does not affect the result."""
    for name, tensor, rule_name in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (tensor is not None) != (rule_name in update_rule):
            raise ValueError(f"update_rule={update_rule!r} {'needs' if tensor is None else 'takes no'} {name}")
    head_count = v_num_heads or kv_num_heads
    q = _repeat_heads(split_heads(upcast(query), q_num_heads), v_num_heads or q_num_heads)
    k, v = _repeat_heads(split_heads(upcast(key), kv_num_heads), head_count), split_heads(upcast(value), head_count)
    q = q.unflatten(1, (head_count, -1)) * (scale or 1 / math.sqrt(q.shape[3]))
    gate = None if decay is None else split_heads(upcast(decay), head_count).exp()
    state_shape = (*k.shape[:2], k.shape[3], v.shape[3])
    if past_state is not None:
        check_shape("past_state", past_state, state_shape)
    state = k.new_zeros(state_shape) if past_state is None else past_state.to(k.dtype)
    # Each list starts with an empty tensor, so that `torch.cat` gives the correct shape for a sequence of length 0.
    outputs, states = [q.new_empty(q.shape[0], 0, *q.shape[1:3], v.shape[3])], [state.unsqueeze(1)[:, :0]]
    for step in range(query.shape[1]):
        value_update, step_key = v[:, :, step, None], k[:, :, step, :, None]
        if gate is not None:
            state = state * gate[:, :, step, :, None]
        if beta is not None:
            value_update = beta[:, step, :, None, None] * (value_update - step_key.mT @ state)
        state = state + step_key * value_update
        outputs.append((q[:, :, :, step] @ state).unsqueeze(1))
        if output_count > 2:
            states.append(state.unsqueeze(1))
    state_dtype = query.dtype if past_state is None else past_state.dtype
    return [
        torch.cat(outputs, 1).flatten(2).to(query.dtype),
        state.to(state_dtype),
        torch.cat(states, 1).to(state_dtype),
    ]
