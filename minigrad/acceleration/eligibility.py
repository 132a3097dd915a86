"""Checks of whether minigrad's kernels support a call. An invalid call falls back, so PyTorch raises its own error."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from minigrad.aten.composite import is_reference_index
from minigrad.core.dtypes import INDEX_DTYPES

FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGER_DTYPES = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMERIC_DTYPES = FLOAT_DTYPES | INTEGER_DTYPES

# The reasons for a fallback. These strings are public: they are in the keys of `Acceleration.left`.
EMPTY_INPUT = "nothing to do"
INVALID_ARGUMENTS = "arguments that do not fit together"
MASK_INDEX = "indexed by a mask"
MEMORY_OVERLAP = "overlapping memory"
NO_ACCUMULATION = "overwrites rather than sums"
NO_SPEEDUP = "a read that PyTorch does as fast"
ORDER_INDEPENDENT = "the result does not depend on the order"
REFERENCE_CALL = "part of minigrad.reference"
UNSUPPORTED_DTYPE = "a dtype that the kernels do not cover"
UNSUPPORTED_LAYOUT = "a memory layout that the kernels do not cover"


class FallbackRequired(Exception):
    """Redirects a call to PyTorch's kernel. Its argument is the reason. It must be raised before any write."""


def check_operands(x: Tensor, index: Tensor, supported_dtypes: frozenset[torch.dtype]) -> None:
    if not x.numel() or not index.numel():
        raise FallbackRequired(EMPTY_INPUT)
    if x.dtype not in supported_dtypes:
        raise FallbackRequired(UNSUPPORTED_DTYPE)
    if index.dtype not in INDEX_DTYPES or index.device != x.device:
        raise FallbackRequired(INVALID_ARGUMENTS)
    if is_reference_index(index):
        raise FallbackRequired(REFERENCE_CALL)


def normalize_dim(x: Tensor, dim: int) -> int:
    """Return the non-negative form of `dim`. PyTorch indexes a 0-d tensor as a 1-d one."""
    rank = x.ndim or 1
    if not -rank <= dim < rank:
        raise FallbackRequired(INVALID_ARGUMENTS)
    return dim % rank


def is_within_shape(index_shape: Sequence[int], shape: Sequence[int], ignored_dim: int | None = None) -> bool:
    """Return whether `index_shape` has the rank of `shape`, and is no larger in any dimension but `ignored_dim`."""
    return len(index_shape) == len(shape) and all(
        size <= shape[dim] or dim == ignored_dim for dim, size in enumerate(index_shape)
    )


def has_descending_strides(x: Tensor) -> bool:
    """Return whether the nonzero strides descend. Otherwise PyTorch gives `x[index]` a non-contiguous result."""
    dims = [(stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if stride]
    return all(outer >= inner for outer, inner in pairwise(dims))


@lru_cache(maxsize=1024)
def _compute_span(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, bool]:
    """Return the maximum element offset plus one, and whether the layout provably has no internal overlap."""
    span, is_non_overlapping = 1, True
    for stride, size in sorted(zip(strides, shape, strict=True)):
        is_non_overlapping = is_non_overlapping and (size == 1 or stride >= span)
        span += (size - 1) * stride
    return span, is_non_overlapping


def _get_address_range(x: Tensor) -> tuple[int, int, bool]:
    """Return the start and end address of `x`, and whether it is non-overlapping and dense."""
    start, (span, is_non_overlapping) = x.data_ptr(), _compute_span(x.shape, x.stride())
    return start, start + span * x.itemsize, is_non_overlapping and span == x.numel()


def resolve_overlaps(target: Tensor, *sources: Tensor) -> list[Tensor]:
    """Return `sources`, with a copy of each one whose address range intersects that of `target`.

    PyTorch raises for an overlap between dense tensors, so those calls fall back. It does not check other views.
    """
    if not _compute_span(target.shape, target.stride())[1]:
        raise FallbackRequired(MEMORY_OVERLAP)
    target_start, target_end, is_target_dense = _get_address_range(target)
    resolved_sources = []
    for source in sources:
        source_start, source_end, is_source_dense = _get_address_range(source)
        intersects = source_start < target_end and target_start < source_end
        if intersects and is_target_dense and is_source_dense:
            raise FallbackRequired(MEMORY_OVERLAP)
        resolved_sources.append(source.clone() if intersects else source)
    return resolved_sources


def check_out_argument(out: Tensor, x: Tensor, *sources: Tensor) -> None:
    """Fall back unless `out` is empty or has the shape of `x`, and overlaps no input: PyTorch would warn or raise."""
    if out.dtype != x.dtype or out.device != x.device or (out.numel() and out.shape != x.shape):
        raise FallbackRequired(INVALID_ARGUMENTS)
    if out.numel():
        resolve_overlaps(out, x, *sources)
    elif any(source.untyped_storage() is out.untyped_storage() for source in (x, *sources)):
        raise FallbackRequired(MEMORY_OVERLAP)
