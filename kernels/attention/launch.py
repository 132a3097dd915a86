"""Launchers of the attention kernels in `flash.py`, which also defines the shapes `L`, `S`, `E` and `Ev`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from minigrad.kernels.attention.flash import (
    BIAS,
    MASK,
    AttentionFlags,
    AttentionParams,
    BlockSizes,
    attention_backward_kernel,
    attention_kernel,
)
from minigrad.kernels.runtime.iteration import IterationSpace, compute_extent, hint_multiples, hint_value
from minigrad.kernels.runtime.launch import (
    Const,
    Launch,
    Pointer,
    Scalar,
    TensorLayout,
    cache_plan,
    cdiv,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import Allocator, compute_ordered_strides, make_allocator


class ScoreOptions(Protocol):
    """The fields of `minigrad.ops.attention.AttentionOptions` that the kernels use."""

    scale: float
    fill_value: float
    invert_mask: bool
    safe_softmax: bool


class TileConfig(NamedTuple):
    block_queries: int
    block_keys: int
    num_stages: int
    num_warps: int = 4


def _select_forward_config(batch_size: int, query_count: int, key_count: int, row_bytes: int) -> TileConfig:
    if batch_size * cdiv(query_count, 64) < 96 or query_count <= 16:
        block_queries, block_keys = 16, 128 if key_count > 64 and row_bytes <= 256 else 64
    else:
        block_queries, block_keys = 64, 32 if row_bytes <= 64 else 64
    return TileConfig(block_queries, block_keys, 1 if key_count <= block_keys else 3 if block_keys == 32 else 2)


def _select_backward_config(row_bytes: int) -> TileConfig:
    return TileConfig(64, 64, 2) if row_bytes <= 128 else TileConfig(32, 32, 2)


def _select_dot_precision(dtype: torch.dtype) -> str:
    """tf32x3 is as accurate as IEEE float32, and several times faster. ROCm lacks it."""
    return "tf32x3" if dtype == torch.float32 and not torch.version.hip else "ieee"


def _make_dense_layout(x: TensorLayout, last_dim_size: int) -> TensorLayout:
    """Return a dense layout in the dimension order of `x`, so that inverting the views that made `x` needs no copy."""
    shape = (*x.shape[:-1], last_dim_size)
    order = sorted(range(len(shape)), key=lambda dim: -(x.strides[dim] or math.inf))
    return x._replace(shape=shape, strides=compute_ordered_strides(shape, order))


def _build_attention_launch(
    kernel: Any, layouts: Sequence[TensorLayout | None], has_stats: bool, invert_mask: bool, safe_softmax: bool
) -> Launch:
    """Return the launch of either kernel. `layouts` follows the operand indices of `flash.py`."""
    q, k, v, bias, mask = layouts[:5]
    assert q and k and v
    # An absent mask or bias takes the layout of `q`, since a tuple in a kernel cannot hold None beside pointers.
    operands = [layout or q for layout in layouts]
    (query_count, qk_dim), (key_count, v_dim) = q.shape[-2:], v.shape[-2:]
    vector_width = 16 // q.dtype.itemsize
    batch_space = IterationSpace(q.shape[:-2], *(x.strides[:-2] for x in operands))
    batch_size = batch_space.element_count
    padded_dims = [max(next_power_of_two(size), 16) for size in (qk_dim, v_dim)]
    row_bytes = max(padded_dims) * q.dtype.itemsize
    if kernel is attention_backward_kernel:
        config = _select_backward_config(row_bytes)
        tile_count = cdiv(query_count, config.block_queries) + cdiv(key_count, config.block_keys)
    else:
        config = _select_forward_config(batch_size, query_count, key_count, row_bytes)
        tile_count = cdiv(query_count, config.block_queries)

    def hint_strides(x: TensorLayout, may_broadcast: bool) -> tuple[Any, ...]:
        return tuple(None if may_broadcast and not s else hint_value(s, vector_width) for s in x.strides[-2:])

    precision = _select_dot_precision(q.dtype)
    flags = config.num_stages, precision, mask is not None, bias is not None, invert_mask, safe_softmax
    fields = (
        batch_space.build_layout(vector_width, is_outer=True),
        tuple(hint_strides(x, index in (BIAS.value, MASK.value)) for index, x in enumerate(operands)),
        *(hint_multiples([size], vector_width)[0] for size in (query_count, key_count, qk_dim, v_dim)),
        BlockSizes(*map(Const, (config.block_queries, config.block_keys, *padded_dims))),
        AttentionFlags(*map(Const, flags)),
    )
    pointers = [make_vector_pointer(x.dtype, vector_width) for x in operands]
    pointers.append(Pointer(torch.float32) if has_stats else None)
    max_offset = max(batch_size * query_count * 2, *(compute_extent(x.shape, x.strides) for x in operands))
    return Launch(
        kernel,
        batch_size * tile_count,
        q.device,
        config.num_warps,
        **dict(zip(kernel.arg_names, pointers, strict=False)),
        scale_value=Scalar("fp32"),
        fill_value=Scalar("fp32"),
        params=AttentionParams(*fields),
        OFFSET_DTYPE=select_offset_dtype(max_offset),
    )


def _make_layout_allocator(x: TensorLayout) -> Allocator:
    return make_allocator(x.shape, x.dtype, x.device, x.strides)


@cache_plan
def _build_attention_plan(
    save_stats: bool, invert_mask: bool, safe_softmax: bool, *layouts: Any
) -> tuple[Launch, Allocator]:
    q, _, v, *_ = layouts
    output = _make_dense_layout(q, v.shape[-1])
    launch = _build_attention_launch(attention_kernel, [*layouts, output], save_stats, invert_mask, safe_softmax)
    return launch, _make_layout_allocator(output)


@cache_plan
def _build_attention_backward_plan(invert_mask: bool, *layouts: Any) -> tuple[Launch, list[Allocator]]:
    grads = [_make_dense_layout(x, x.shape[-1]) for x in layouts[:3]]
    launch = _build_attention_launch(attention_backward_kernel, [*layouts, *grads], True, invert_mask, False)
    return launch, list(map(_make_layout_allocator, grads))


def _get_layouts(tensors: Sequence[Tensor | None]) -> list[TensorLayout | None]:
    return [None if x is None else TensorLayout(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def launch_attention(operands: Sequence[Any], options: ScoreOptions, save_stats: bool) -> tuple[Tensor, Tensor | None]:
    """Launch `attention_kernel`.

    Args:
        operands: `(q, k, v, bias, mask)`, with equal batch dimensions. `bias` and `mask` are None or `(*, L, S)`.
        options: how the scores are scaled and masked.
        save_stats: whether to compute the softmax statistics that `launch_attention_backward` needs.

    Returns:
        The output `(*, L, Ev)`, in the dimension order of `q`, and the statistics `(*, L, 2)` or None.
    """
    layouts = _get_layouts(operands)
    launch, allocate_output = _build_attention_plan(save_stats, options.invert_mask, options.safe_softmax, *layouts)
    output = allocate_output()
    stats = output.new_empty((*output.shape[:-1], 2), dtype=torch.float32) if save_stats else None
    launch(*[0 if x is None else x.data_ptr() for x in (*operands, output, stats)], options.scale, options.fill_value)
    return output, stats


def launch_attention_backward(
    operands: Sequence[Any], options: ScoreOptions, output: Tensor, stats: Tensor, grad_output: Tensor
) -> list[Tensor]:
    """Return the gradients of `q`, `k` and `v`, given the arguments and results of `launch_attention`."""
    tensors = [*operands, output, grad_output]
    launch, allocators = _build_attention_backward_plan(options.invert_mask, *_get_layouts(tensors))
    grads = [allocate() for allocate in allocators]
    launch(*[0 if x is None else x.data_ptr() for x in (*tensors, *grads, stats)], options.scale, options.fill_value)
    return grads
