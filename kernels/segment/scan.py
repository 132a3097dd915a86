"""The reduction operators, and a segmented inclusive scan with them."""

import triton
import triton.language as tl

from minigrad.kernels.runtime.device_math import maximum, minimum


@triton.jit
def combine_values(a: tl.tensor, b: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Apply REDUCE, one of "add", "mul", "max" and "min". All four propagate NaN."""
    if REDUCE == "add":
        combined = a + b
    elif REDUCE == "mul":
        combined = a * b
    elif REDUCE == "max":
        combined = maximum(a, b)
    else:
        combined = minimum(a, b)
    return combined


# `tl.associative_scan` passes no constexpr to its operator, so each reduction has its own. An operand summarizes a
# range: whether a segment starts in it, and the reduction of the values from the last such start.


@triton.jit
def _combine_add(a_starts: tl.tensor, a: tl.tensor, b_starts: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a_starts | b_starts, tl.where(b_starts, b, a + b)


@triton.jit
def _combine_mul(a_starts: tl.tensor, a: tl.tensor, b_starts: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a_starts | b_starts, tl.where(b_starts, b, a * b)


@triton.jit
def _combine_max(a_starts: tl.tensor, a: tl.tensor, b_starts: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a_starts | b_starts, tl.where(b_starts, b, combine_values(a, b, "max"))


@triton.jit
def _combine_min(a_starts: tl.tensor, a: tl.tensor, b_starts: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a_starts | b_starts, tl.where(b_starts, b, combine_values(a, b, "min"))


@triton.jit
def scan_segments(starts_segment: tl.tensor, values: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Scan `values` [rows, columns] along axis 0, restarting at each row where `starts_segment` [rows, 1] is set."""
    operands = tl.broadcast_to(starts_segment, values.shape), values
    if REDUCE == "add":
        operands = tl.associative_scan(operands, 0, _combine_add)
    elif REDUCE == "mul":
        operands = tl.associative_scan(operands, 0, _combine_mul)
    elif REDUCE == "max":
        operands = tl.associative_scan(operands, 0, _combine_max)
    else:
        operands = tl.associative_scan(operands, 0, _combine_min)
    return operands[1]
