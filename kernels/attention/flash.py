"""FlashAttention forward and backward: scores are computed a tile at a time and never stored.

Each output row is written by one program, without atomics, so gradients are deterministic. The forward kernel saves
each query's maximum score and inverse softmax denominator separately, not as a logsumexp: in that sum, a masked score
of -3e38 would absorb the denominator.

Shapes below omit the batch dimensions. `L` and `S` count the queries and keys; `E` and `Ev` are the head dimensions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from minigrad.kernels.matmul.mainloop import dot
from minigrad.kernels.runtime.iteration import compute_offset, round_to_dtype, sync_dependent_launch

# Operand indices in `AttentionParams.batch_layout` and `AttentionParams.matrix_strides`.
Q, K, V, BIAS, MASK, OUTPUT, GRAD_OUTPUT, GRAD_Q, GRAD_K, GRAD_V = map(tl.constexpr, range(10))


class BlockSizes(NamedTuple):
    """Compile-time tile sizes. The head dimensions are rounded up to powers of two."""

    queries: Any
    keys: Any
    qk_dim: Any
    v_dim: Any


class AttentionFlags(NamedTuple):
    """Compile-time options."""

    num_stages: Any
    precision: Any  # the `input_precision` of `tl.dot`
    has_mask: Any
    has_bias: Any
    invert_mask: Any  # whether true in the mask excludes a key
    safe_softmax: Any  # whether a query with no finite score gives zeros instead of NaN


class AttentionParams(NamedTuple):
    """A kernel argument: sizes, strides and compile-time options."""

    batch_layout: Any  # a `StridedLayout` over the batch dimensions, which include the heads
    matrix_strides: Any  # each operand's last two strides
    query_count: Any
    key_count: Any
    qk_dim: Any
    v_dim: Any
    block: Any  # `BlockSizes`
    flags: Any  # `AttentionFlags`


@triton.jit
def _compute_tile_offsets(
    batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, params: tl.tuple, OPERAND: tl.constexpr
) -> tl.tensor:
    strides = params.matrix_strides[OPERAND]
    batch_offset = compute_offset(batch, params.batch_layout, OPERAND)
    return batch_offset + rows[:, None] * strides[0] + columns[None, :] * strides[1]


@triton.jit
def _load_tile(
    pointer: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    params: tl.tuple,
    OPERAND: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load whole rows of a `(row_count, column_count)` matrix. Elements out of bounds are 0."""
    columns = tl.arange(0, BLOCK_COLUMNS).to(rows.dtype)
    in_bounds = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(pointer + _compute_tile_offsets(batch, rows, columns, params, OPERAND), in_bounds, 0)


@triton.jit
def _store_tile(
    pointer: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    params: tl.tuple,
    OPERAND: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile.shape[1]).to(rows.dtype)
    in_bounds = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    pointers = pointer + _compute_tile_offsets(batch, rows, columns, params, OPERAND)
    tl.store(pointers, round_to_dtype(tile, pointer.dtype.element_ty), in_bounds)


@triton.jit
def _make_accumulator(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLUMNS), 0, tl.float32)


@triton.jit
def _load_broadcast_tile(
    pointer: tl.tensor, batch: tl.tensor, queries: tl.tensor, keys: tl.tensor, params: tl.tuple, OPERAND: tl.constexpr
) -> tl.tensor:
    """Load a tile of the mask or the bias. A broadcast dimension has the stride None, and size 1 in the tile."""
    strides = params.matrix_strides[OPERAND]
    pointer += compute_offset(batch, params.batch_layout, OPERAND) + tl.full((1, 1), 0, queries.dtype)
    in_bounds = tl.full((1, 1), 1, tl.int1)
    if strides[0] is not None:
        pointer += queries[:, None] * strides[0]
        in_bounds &= (queries < params.query_count)[:, None]
    if strides[1] is not None:
        pointer += keys[None, :] * strides[1]
        in_bounds &= (keys < params.key_count)[None, :]
    return tl.load(pointer, in_bounds, 0)


@triton.jit
def _compute_scores(
    q: tl.tensor,
    k: tl.tensor,
    score_args: tl.tuple,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    params: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a `(block.queries, block.keys)` tile of scores, and which of them the mask has not replaced."""
    bias_ptr, mask_ptr, scale, fill_value = score_args
    scores = dot(q, tl.trans(k), _make_accumulator(q.shape[0], k.shape[0]), params.flags.precision) * scale
    is_unmasked = tl.full((1, 1), 1, tl.int1)
    if params.flags.has_mask:
        mask = _load_broadcast_tile(mask_ptr, batch, queries, keys, params, MASK)
        is_unmasked = (mask == 0) == params.flags.invert_mask
        scores = tl.where(is_unmasked, scores, fill_value)
    if params.flags.has_bias:
        bias = _load_broadcast_tile(bias_ptr, batch, queries, keys, params, BIAS)
        bias_fp32 = bias.to(tl.float32)
        if bias.dtype == tl.float16:  # a value near float16's minimum is a mask, so scale it until it absorbs any score
            bias_fp32 = tl.where(bias_fp32 < -32768, bias_fp32 * 2.0**64, bias_fp32)
        scores += bias_fp32
    return tl.where((keys < params.key_count)[None, :], scores, float("-inf")), is_unmasked


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    output_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scale_value: tl.tensor,
    fill_value: tl.tensor,
    params: tl.tuple,
    OFFSET_DTYPE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Compute `softmax(where(mask, q @ k.mT * scale_value, fill_value) + bias) @ v` with an online softmax.

    Grid: `cdiv(L, block.queries)` programs per batch element. Each computes a `(block.queries, block.v_dim)` tile of
    the output, in a loop over `(block.queries, block.keys)` tiles of scores.

    Args:
        q_ptr, k_ptr, v_ptr: `(L, E)`, `(S, E)` and `(S, Ev)`.
        bias_ptr, mask_ptr: `(L, S)`. They are read only if `flags.has_bias` and `flags.has_mask`, respectively.
        output_ptr: `(L, Ev)`.
        stats_ptr: None, or contiguous float32 `(L, 2)` for each query's maximum score and inverse denominator.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    program, tile_count = tl.program_id(0).to(OFFSET_DTYPE), tl.cdiv(params.query_count, params.block.queries)
    batch = program // tile_count
    queries = program % tile_count * params.block.queries + tl.arange(0, params.block.queries)
    score_args = (bias_ptr, mask_ptr, scale_value, fill_value)
    q = _load_tile(q_ptr, batch, queries, params.query_count, params.qk_dim, params, Q, params.block.qk_dim)
    row_max = tl.full((params.block.queries,), -3.4028234663852886e38, tl.float32)
    row_sum = tl.full((params.block.queries,), 0, tl.float32)
    output = _make_accumulator(params.block.queries, params.block.v_dim)
    for key_start in tl.range(0, params.key_count, params.block.keys, num_stages=params.flags.num_stages):
        keys = (key_start + tl.arange(0, params.block.keys)).to(OFFSET_DTYPE)
        k = _load_tile(k_ptr, batch, keys, params.key_count, params.qk_dim, params, K, params.block.qk_dim)
        v = _load_tile(v_ptr, batch, keys, params.key_count, params.v_dim, params, V, params.block.v_dim)
        scores = _compute_scores(q, k, score_args, batch, queries, keys, params)[0]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        exp_scores, correction = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(exp_scores, 1)
        output = dot(round_to_dtype(exp_scores, v.dtype), v, output * correction[:, None], params.flags.precision)
    inverse_sum = 1 / row_sum
    if params.flags.safe_softmax:
        inverse_sum = tl.where(row_sum == 0, 0, inverse_sum)
    output *= inverse_sum[:, None]
    _store_tile(output_ptr, output, batch, queries, params.query_count, params.v_dim, params, OUTPUT)
    if stats_ptr is not None:
        stats_ptr += (batch * params.query_count + queries) * 2
        tl.store(stats_ptr, row_max, queries < params.query_count)
        tl.store(stats_ptr + 1, inverse_sum, queries < params.query_count)


@triton.jit
def _load_query_state(
    query_ptrs: tl.tuple, batch: tl.tensor, queries: tl.tensor, params: tl.tuple
) -> tuple[tl.tensor, ...]:
    """Return `(q, grad_output, row_max, inverse_sum, delta)`, where `delta = (output * grad_output).sum(1)`."""
    q_ptr, output_ptr, grad_output_ptr, stats_ptr = query_ptrs
    q = _load_tile(q_ptr, batch, queries, params.query_count, params.qk_dim, params, Q, params.block.qk_dim)
    output = _load_tile(
        output_ptr, batch, queries, params.query_count, params.v_dim, params, OUTPUT, params.block.v_dim
    )
    grad_output = _load_tile(
        grad_output_ptr, batch, queries, params.query_count, params.v_dim, params, GRAD_OUTPUT, params.block.v_dim
    )
    stats_ptr += (batch * params.query_count + queries) * 2
    row_max = tl.load(stats_ptr, queries < params.query_count, 0)
    inverse_sum = tl.load(stats_ptr + 1, queries < params.query_count, 0)
    return q, grad_output, row_max, inverse_sum, tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)


@triton.jit
def _compute_scores_vjp(
    query_state: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    score_args: tl.tuple,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    params: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a recomputed tile of probabilities, and the gradient of `q @ k.mT * scale` in that tile."""
    q, grad_output, row_max, inverse_sum, delta = query_state
    scores, is_unmasked = _compute_scores(q, k, score_args, batch, queries, keys, params)
    in_bounds = (queries < params.query_count)[:, None]
    probs = tl.where(in_bounds, tl.exp(scores - row_max[:, None]) * inverse_sum[:, None], 0)
    grad_probs = dot(grad_output, tl.trans(v), _make_accumulator(q.shape[0], k.shape[0]), params.flags.precision)
    return (
        round_to_dtype(probs, q.dtype),
        round_to_dtype(tl.where(is_unmasked, probs * (grad_probs - delta[:, None]), 0), q.dtype),
    )


@triton.jit
def attention_backward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scale_value: tl.tensor,
    fill_value: tl.tensor,
    params: tl.tuple,
    OFFSET_DTYPE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Compute the gradients of `q`, `k` and `v`.

    Grid: `cdiv(L, block.queries) + cdiv(S, block.keys)` programs per batch element. Those of the first term each
    compute `block.queries` rows of `grad_q`, in a loop over the keys. The others each compute `block.keys` rows of
    `grad_k` and `grad_v`, in a loop over the queries. Both recompute `(block.queries, block.keys)` tiles of scores.

    The pointers are those of `attention_kernel`, and each `grad_*_ptr` has the shape of its tensor.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    program, query_tile_count = tl.program_id(0).to(OFFSET_DTYPE), tl.cdiv(params.query_count, params.block.queries)
    tile_count = query_tile_count + tl.cdiv(params.key_count, params.block.keys)
    batch, tile_index = program // tile_count, program % tile_count
    score_args = (bias_ptr, mask_ptr, scale_value, fill_value)
    query_ptrs = (q_ptr, output_ptr, grad_output_ptr, stats_ptr)
    # The branches use distinct names, since Triton requires a name that both assign to have one type.
    if tile_index < query_tile_count:
        fixed_queries = tile_index * params.block.queries + tl.arange(0, params.block.queries)
        fixed_state = _load_query_state(query_ptrs, batch, fixed_queries, params)
        grad_q = _make_accumulator(params.block.queries, params.block.qk_dim)
        for key_start in tl.range(0, params.key_count, params.block.keys, num_stages=params.flags.num_stages):
            keys = (key_start + tl.arange(0, params.block.keys)).to(OFFSET_DTYPE)
            k = _load_tile(k_ptr, batch, keys, params.key_count, params.qk_dim, params, K, params.block.qk_dim)
            v = _load_tile(v_ptr, batch, keys, params.key_count, params.v_dim, params, V, params.block.v_dim)
            grad_qk = _compute_scores_vjp(fixed_state, k, v, score_args, batch, fixed_queries, keys, params)[1]
            grad_q = dot(grad_qk, k, grad_q, params.flags.precision)
        grad_q *= scale_value
        _store_tile(grad_q_ptr, grad_q, batch, fixed_queries, params.query_count, params.qk_dim, params, GRAD_Q)
    else:
        fixed_keys = (tile_index - query_tile_count) * params.block.keys + tl.arange(0, params.block.keys)
        fixed_k = _load_tile(k_ptr, batch, fixed_keys, params.key_count, params.qk_dim, params, K, params.block.qk_dim)
        fixed_v = _load_tile(v_ptr, batch, fixed_keys, params.key_count, params.v_dim, params, V, params.block.v_dim)
        grad_k = _make_accumulator(params.block.keys, params.block.qk_dim)
        grad_v = _make_accumulator(params.block.keys, params.block.v_dim)
        for query_start in tl.range(0, params.query_count, params.block.queries, num_stages=params.flags.num_stages):
            queries = (query_start + tl.arange(0, params.block.queries)).to(OFFSET_DTYPE)
            state = _load_query_state(query_ptrs, batch, queries, params)
            probs, grad_scores = _compute_scores_vjp(
                state, fixed_k, fixed_v, score_args, batch, queries, fixed_keys, params
            )
            grad_k = dot(tl.trans(grad_scores), state[0], grad_k, params.flags.precision)  # state[0] is q
            grad_v = dot(tl.trans(probs), state[1], grad_v, params.flags.precision)  # state[1] is grad_output
        grad_k *= scale_value
        _store_tile(grad_k_ptr, grad_k, batch, fixed_keys, params.key_count, params.qk_dim, params, GRAD_K)
        _store_tile(grad_v_ptr, grad_v, batch, fixed_keys, params.key_count, params.v_dim, params, GRAD_V)
