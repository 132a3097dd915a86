"""The five scatter strategies, and the choice among them. All five are deterministic."""

from enum import Enum, auto
from typing import NamedTuple

import torch

from minigrad.kernels.runtime.iteration import IterationSpace
from minigrad.kernels.segment.grouping import IndexKeys
from minigrad.kernels.segment.reduce_launch import get_accumulator_dtype

# Up to these index counts, sorting takes no more launches than a block reduction, and less time than OVERWRITE.
BLOCK_REDUCTION_INDEX_THRESHOLD = 2**10
OVERWRITE_INDEX_THRESHOLD = 2**15
MAX_OVERWRITE_ROWS_PER_INDEX = 16  # bounds the table of last writers
# A block reduction costs more per value than the segmented reduction, so it is faster only for narrow rows. The limit
# is higher for up to MAX_LAUNCH_BOUND_INDICES indices, where launch overhead dominates.
MAX_BLOCK_REDUCTION_WIDTH = 8
MAX_LAUNCH_BOUND_INDICES = 2**16
MAX_LAUNCH_BOUND_PRIVATIZED_WIDTH = 32
MAX_LAUNCH_BOUND_ATOMIC_WIDTH = 16
MAX_PRIVATIZED_ELEMENTS = 2**13
# FIXED_POINT zeroes and reads 12 bytes per output element, and its atomics need those in the cache. So the output may
# have a constant number of elements plus a multiple of the number of values, up to a maximum.
FIXED_POINT_BASE_ELEMENTS, FIXED_POINT_ELEMENTS_PER_VALUE, MAX_FIXED_POINT_ELEMENTS = 2**18, 4, 2**21
FIXED_POINT_INDEX_LIMIT = 2**30  # exclusive; each doubling of the index count costs one bit of precision
ATOMIC_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


class ScatterStrategy(Enum):
    """An algorithm for a scatter. PRIVATIZED, ATOMIC and FIXED_POINT are *block reductions*: they sort only blocks."""

    SORTED = auto()  # `kernels/segment`: sort the index, then reduce each segment; supports every scatter
    OVERWRITE = auto()  # `scatter_overwrite.py`: find each row's last writer with an atomic maximum
    PRIVATIZED = auto()  # `scatter_privatized.py`: each program sums into its own copy of a small output
    ATOMIC = auto()  # `scatter_atomic.py`: integer atomics on the output, for order-independent reductions
    FIXED_POINT = auto()  # `scatter_fixed_point.py`: float sums as integer atomics


class ScatterProblem(NamedTuple):
    """What a strategy builds its launches from. The fields are as for `SegmentReduction`."""

    keys: IndexKeys
    reduce: str
    position_space: IterationSpace
    row_space: IterationSpace
    column_space: IterationSpace
    dtype: torch.dtype
    values_dtype: torch.dtype
    has_base: bool
    max_extent: int
    device: torch.device


def select_scatter_strategy(
    *,
    reduce: str,
    index_count: int,
    row_count: int,
    width: int,
    dtype: torch.dtype,
    values_dtype: torch.dtype,
    has_base: bool,
    include_base: bool,
    in_place: bool,
    can_prefill: bool,
    is_grouped: bool,
) -> ScatterStrategy:
    """Return the fastest strategy that supports a scatter of `index_count` rows into an output [row_count, width].

    Args:
        reduce: "none", "add", "mean", "mul", "max" or "min".
        index_count: The number of indices.
        row_count: The number of output rows.
        width: The number of elements in a row.
        dtype: The dtype of the output.
        values_dtype: The dtype of the values.
        has_base: Whether the output starts from a base tensor rather than from zeros.
        include_base: Whether an indexed row's initial value is part of its reduction, as in PyTorch's `include_self`.
        in_place: Whether the output is the base.
        can_prefill: Whether a flat copy or fill initializes the output, or it needs no initialization.
        is_grouped: Whether the index is already sorted, by an `IndexPlan`.
    """
    if is_grouped or not include_base:
        return ScatterStrategy.SORTED
    if reduce == "none":
        is_dense = index_count > OVERWRITE_INDEX_THRESHOLD and row_count <= MAX_OVERWRITE_ROWS_PER_INDEX * index_count
        return ScatterStrategy.OVERWRITE if is_dense and not in_place else ScatterStrategy.SORTED
    if index_count <= BLOCK_REDUCTION_INDEX_THRESHOLD or width == 0:
        return ScatterStrategy.SORTED

    is_launch_bound, element_count = index_count <= MAX_LAUNCH_BOUND_INDICES, row_count * width
    is_float_sum = reduce == "add" and dtype.is_floating_point
    max_privatized_width = MAX_LAUNCH_BOUND_PRIVATIZED_WIDTH if is_launch_bound else MAX_BLOCK_REDUCTION_WIDTH
    if is_float_sum and width <= max_privatized_width and element_count <= MAX_PRIVATIZED_ELEMENTS:
        return ScatterStrategy.PRIVATIZED
    if width > (MAX_LAUNCH_BOUND_ATOMIC_WIDTH if is_launch_bound else MAX_BLOCK_REDUCTION_WIDTH):
        return ScatterStrategy.SORTED
    if is_float_sum:
        max_elements = FIXED_POINT_BASE_ELEMENTS + FIXED_POINT_ELEMENTS_PER_VALUE * index_count * width
        fits = index_count < FIXED_POINT_INDEX_LIMIT and element_count <= min(max_elements, MAX_FIXED_POINT_ELEMENTS)
        is_float32 = get_accumulator_dtype(reduce, dtype, values_dtype) == torch.float32
        return ScatterStrategy.FIXED_POINT if fits and is_float32 else ScatterStrategy.SORTED
    is_order_independent = reduce == "add" or (reduce in ("max", "min") and has_base)  # only a sum can start from zeros
    supports_atomics = is_order_independent and can_prefill and values_dtype == dtype and dtype in ATOMIC_DTYPES
    return ScatterStrategy.ATOMIC if supports_atomics else ScatterStrategy.SORTED
