"""The main loops of `matmul_kernel`, and the other device functions that its generated code calls.

A main loop reduces over K and returns a `(BLOCK_M, BLOCK_N)` float32 accumulator. It addresses `x` as an implicit GEMM:
the offset of element (m, k) is the sum of an offset for m and an offset for k. `geometry.py` computes their strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from minigrad.kernels.runtime.device_math import maximum
from minigrad.kernels.runtime.index_errors import INTERPRETED
from minigrad.kernels.runtime.iteration import compute_offset

_UPCAST_DOT_OPERANDS = tl.constexpr(INTERPRETED)  # the interpreter would multiply the raw bits of bfloat16 values


class MainloopParams(NamedTuple):
    """A kernel argument: the sizes and strides that a main loop uses.

    Operand 0 of `m_layout` and `k_layout` is `x`. With padding, operands 1 and 2 are the image's row and column.
    """

    m_layout: Any
    k_layout: Any
    weight_k_layout: Any
    k: Any
    base_offset: Any  # of element (0, 0) in `x`; negative with padding
    image_bounds: Any  # (top padding, left padding, height, width), or () without padding
    n: Any
    weight_n_stride: Any


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `a @ b + accumulator`: `tl.dot`, with correct bfloat16 results in the interpreter."""
    if _UPCAST_DOT_OPERANDS:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision=PRECISION)


@triton.jit
def _compute_window_origin(m_index: tl.tensor, params: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the image row and column of each window's first pixel. Without padding the result is unused."""
    row, column = m_index, m_index
    if len(params.image_bounds) > 0:
        row = compute_offset(m_index, params.m_layout, 1) - params.image_bounds[0]
        column = compute_offset(m_index, params.m_layout, 2) - params.image_bounds[1]
    return row, column


@triton.jit
def _mask_padding(
    mask: tl.tensor, row: tl.tensor, column: tl.tensor, k_index: tl.tensor, params: tl.tuple
) -> tl.tensor:
    """Clear `mask` where element `k_index` of the window with origin (`row`, `column`) is outside the image."""
    if len(params.image_bounds) > 0:
        row += compute_offset(k_index, params.k_layout, 1)
        column += compute_offset(k_index, params.k_layout, 2)
        mask = mask & (row >= 0) & (row < params.image_bounds[2]) & (column >= 0) & (column < params.image_bounds[3])
    return mask


@triton.jit
def matmul_mainloop(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    m_index: tl.tensor,
    m_mask: tl.tensor,
    n_index: tl.tensor,
    params: tl.tuple,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tensor:
    """Accumulate `(BLOCK_M, BLOCK_K) @ (BLOCK_K, BLOCK_N)` tiles over K, in a pipeline of `NUM_STAGES` stages.

    `m_index` and `m_mask` have shape `(BLOCK_M, 1)`, and `n_index` has shape `(1, BLOCK_N)`.
    """
    x_ptr += compute_offset(m_index, params.m_layout, 0) + params.base_offset
    weight_ptr += n_index * params.weight_n_stride
    row, column = _compute_window_origin(m_index, params)
    accumulator = tl.full((m_index.shape[0], n_index.shape[1]), 0, tl.float32)
    for k_start in tl.range(0, params.k, BLOCK_K, num_stages=NUM_STAGES):
        k_index = (k_start + tl.arange(0, BLOCK_K)).to(m_index.dtype)
        x_k_index, weight_k_index = k_index[None, :], k_index[:, None]
        x_mask = _mask_padding(m_mask & (x_k_index < params.k), row, column, x_k_index, params)
        x = tl.load(x_ptr + compute_offset(x_k_index, params.k_layout, 0), x_mask, 0)
        weight = tl.load(
            weight_ptr + compute_offset(weight_k_index, params.weight_k_layout, 0),
            (weight_k_index < params.k) & (n_index < params.n),
            0,
        )
        accumulator = dot(x, weight, accumulator, "ieee")
    return accumulator


@triton.jit
def depthwise_mainloop(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    m_index: tl.tensor,
    m_mask: tl.tensor,
    n_index: tl.tensor,
    params: tl.tuple,
    WINDOW_SIZE: tl.constexpr,
) -> tl.tensor:
    """Reduce each channel's window in an unrolled loop: a weighted sum, or a maximum if `weight_ptr` is None.

    The shapes are those of `matmul_mainloop`. `n_index` is the channel, which has stride 1 in `x`.
    """
    x_ptr += compute_offset(m_index, params.m_layout, 0) + params.base_offset + n_index
    row, column = _compute_window_origin(m_index, params)
    n_mask = n_index < params.n
    identity: tl.constexpr = float("-inf") if weight_ptr is None else 0.0
    accumulator = tl.full((m_index.shape[0], n_index.shape[1]), identity, tl.float32)
    for k in tl.static_range(WINDOW_SIZE):
        k_index = tl.full((1, 1), k, m_index.dtype)
        x = tl.load(
            x_ptr + compute_offset(k_index, params.k_layout, 0),
            _mask_padding(m_mask, row, column, k_index, params) & n_mask,
            identity,
        )
        if weight_ptr is None:
            accumulator = maximum(accumulator, x.to(tl.float32))
        else:
            weight = tl.load(
                weight_ptr + n_index * params.weight_n_stride + compute_offset(k_index, params.weight_k_layout, 0),
                n_mask,
                0,
            )
            accumulator = tl.fma(x.to(tl.float32), weight.to(tl.float32), accumulator)
    return accumulator


@triton.jit
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """The first half of `iteration.sync_dependent_launch`. It must precede every load and store."""
    if DEPENDENT_LAUNCH:
        tl.extra.cuda.gdc_wait()


@triton.jit
def launch_dependent_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """The second half of `iteration.sync_dependent_launch`: allow the next kernel in the stream to start."""
    if DEPENDENT_LAUNCH:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_weight(weight_ptr: tl.tensor, element_count: tl.tensor) -> None:
    """Prefetch this program's partition of `element_count` 16-bit values, 128 cache lines at a time.

    This may run before the previous kernel ends: the data moves only into L2, so that kernel's writes stay visible.
    """
    for start in range(tl.program_id(0) * 8192, element_count, tl.num_programs(0) * 8192):
        line_ptrs = weight_ptr + tl.minimum(start + tl.arange(0, 128) * 64, element_count - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [line_ptrs], tl.int32, False, 1)
