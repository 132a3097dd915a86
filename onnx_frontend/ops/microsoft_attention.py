"""The attention ops of the domain `com.microsoft`, implemented with the lowerings of the standard ONNX ops."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.indexing import scatter_along
from minigrad.onnx_frontend.ops.arithmetic import add_optional
from minigrad.onnx_frontend.ops.attention import attention, merge_heads, rotary_embedding, split_heads
from minigrad.onnx_frontend.ops.microsoft import microsoft_op
from minigrad.onnx_frontend.registry import Frozen, Ints, Number, Weight


def _build_padding_bias(mask: Tensor, q: Tensor, key_count: int, mask_value: float) -> Tensor:
    """Convert a key padding mask to an additive bias of shape [batch, 1, 1 or queries, key_count].

    A 2-d or 3-d `mask` is 0 for padding. A 1-d `mask` holds each row's end, optionally followed by each row's start.
    """
    batch_size = q.shape[0]
    if mask.ndim == 1 and mask.shape[0] in (batch_size, 2 * batch_size):
        key_positions = torch.arange(key_count, device=q.device)
        valid = key_positions < mask[:batch_size, None]
        mask = valid if mask.shape[0] == batch_size else valid & (key_positions >= mask[batch_size:, None])
    if mask.ndim not in (2, 3) or mask.shape[-1] != key_count:
        raise ValueError(
            f"a padding mask of shape {list(mask.shape)} does not match batch size {batch_size} and {key_count} keys"
        )
    return ((mask <= 0).to(q.dtype) * max(mask_value, torch.finfo(q.dtype).min)).reshape(batch_size, 1, -1, key_count)


@microsoft_op("MultiHeadAttention", outputs=3)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Weight | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """A 4-d `key` and `value` are already split into heads and already include their bias."""
    if bias is not None:
        hidden_size = query.shape[2]
        query = query + bias[:hidden_size]
        if key.ndim == 3:
            key, value = key + bias[hidden_size : 2 * hidden_size], value + bias[2 * hidden_size :]
    q, k, v = (split_heads(part, num_heads) for part in (query, key, value))
    key_count = k.shape[2] + (0 if past_key is None else past_key.shape[2])
    if key_padding_mask is not None:
        attention_bias = add_optional(
            _build_padding_bias(key_padding_mask, q, key_count, mask_filter_value), attention_bias
        )
    y, k, v = attention(
        q, k, v, attention_bias, past_key, past_value, is_causal=unidirectional, scale=scale or None, output_count=3
    )
    return [merge_heads(y), k, v]


@microsoft_op("Attention", outputs=2)
def projected_attention(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Tensor]:
    q, k, v = F.linear(x, weight.T, bias).split(list(qkv_hidden_sizes or [weight.shape[1] // 3] * 3), 2)
    past_key, past_value = (None, None) if past is None else past.unbind()
    y, k, v = multi_head_attention(
        q, k, v, None, mask_index, attention_bias, past_key, past_value,
        mask_filter_value=mask_filter_value, num_heads=num_heads, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip
    return [y, torch.stack([k, v])] if output_count > 1 else [y]


@microsoft_op("RotaryEmbedding")
def rotary_embedding_from_position(
    x: Tensor,
    position_ids: Tensor,
    cos: Frozen,
    sin: Frozen,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """A single value in `position_ids` is the position of the first token."""
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    head_count = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved,
        num_heads=head_count,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@microsoft_op("GroupQueryAttention", outputs=3)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_length: Number = None,
    cos: Frozen | None = None,
    sin: Frozen | None = None,
    *,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
) -> list[Tensor]:
    """Causal attention over a KV cache whose rows end at `last_positions`. An initial prompt is right-padded."""
    if last_positions is None or total_length is None:
        raise ValueError("seqlens_k and total_sequence_length are required")
    if key is None or value is None:
        q, k, v = split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    length, last = q.shape[2], last_positions.reshape(-1, 1)
    start = torch.zeros_like(last) if total_length == length else last + 1 - length
    positions = start + torch.arange(length, device=q.device)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary=1 needs cos_cache and sin_cache")
        q, k = (
            rotary_embedding(
                part, cos, sin, positions, interleaved=rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1]
            )
            for part in (q, k)
        )
    k, v = _update_cache(k, past_key, positions, total_length), _update_cache(v, past_value, positions, total_length)
    key_positions, query_positions = torch.arange(k.shape[2], device=q.device), positions[:, None, :, None]
    mask = (key_positions <= query_positions) & (key_positions <= last[:, None, None])
    if local_window_size > 0:
        mask = mask & (key_positions > query_positions - local_window_size)
    y, *_ = attention(q, k, v, mask, scale=scale or None, softcap=softcap, output_count=1)
    return [merge_heads(y), k, v]


def _update_cache(update: Tensor, past: Tensor | None, positions: Tensor, total_length: int) -> Tensor:
    """Return `past`, padded to `total_length`, with `update` written at `positions`."""
    past = update[:, :, :0] if past is None else past
    cache = F.pad(past, (0, 0, 0, max(total_length - past.shape[2], 0)))
    return scatter_along(cache, positions[:, None, :, None].expand_as(update), update, 2)
