"""Tensor arithmetic that several lowerings share."""

from torch import Tensor


def to_floating_point(x: Tensor) -> Tensor:
    """Convert an integer or bool tensor to float64. A floating-point tensor is returned unchanged."""
    return x if x.is_floating_point() else x.double()


def replace_zero_divisors(divisor: Tensor) -> Tensor:
    """Replace each 0 by 1, so that dividing a zero numerator gives 0 instead of NaN."""
    return divisor.masked_fill(divisor == 0, 1)


def add_optional(x: Tensor, addend: Tensor | None) -> Tensor:
    """Return `x + addend`, or `x` if `addend` is None."""
    return x if addend is None else x + addend
