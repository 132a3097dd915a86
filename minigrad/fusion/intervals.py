"""Interval analysis of arithmetic on Python numbers, such as the items of `sapply`.

Kernels compute in int64 and float64. Python's integers are unbounded, and it raises where a kernel gives inf or NaN.
An op whose integers may be inexact raises FusionError. One that Python may reject gets a run-time check.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product, starmap
from typing import Any, NamedTuple

import torch

from minigrad.fusion.errors import raise_unsupported

_EXACT_BITS = {torch.int64: 63, torch.float64: 53}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


class Interval(NamedTuple):
    """Inclusive bounds. `has_integers` is whether Python may hold an int, which it can where `dtype` is float64."""

    low: float
    high: float
    dtype: torch.dtype
    has_integers: bool = True

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high


# The message of each run-time check, and its condition as a function of the left operand, right operand and result.
ZERO_DIVISOR = "division of a Python number by zero"
ZERO_BASE = "a Python zero to a negative power"
NEGATIVE_BASE = "a negative Python number to a fractional power"
POWER_OVERFLOW = "a power of Python numbers overflows float64"
ERROR_CONDITIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    ZERO_DIVISOR: lambda a, b, result: b == 0,
    ZERO_BASE: lambda a, b, result: (a == 0) & (b < 0),
    NEGATIVE_BASE: lambda a, b, result: (a < 0) & (b % 1 > 0),
    POWER_OVERFLOW: lambda a, b, result: (abs(result) == math.inf) & (abs(a) < math.inf) & (abs(b) < math.inf),
}


def check_exact(magnitude: float, dtype: torch.dtype = torch.int64) -> None:
    """Raise FusionError unless `dtype` represents every integer of up to `magnitude` exactly."""
    if magnitude > 2 ** _EXACT_BITS[dtype] - (dtype == torch.int64):
        raise_unsupported(
            f"a Python integer that may exceed 2**{_EXACT_BITS[dtype]}, the exact range of {dtype}",
            "Compute in floats, as in 2.0 ** i; or compute the values for all items outside, and index them.",
        )


def enclose_numbers(numbers: Sequence[float], dtype: torch.dtype, has_integers: bool) -> Interval:
    if dtype == torch.float64 and any(map(math.isnan, numbers)):
        return Interval(-math.inf, math.inf, dtype, has_integers)
    return Interval(min(numbers), max(numbers), dtype, has_integers)


@lru_cache(maxsize=4096, typed=True)
def enclose_number(number: float) -> Interval:
    is_float = type(number) is float
    return enclose_numbers([number], torch.float64 if is_float else torch.int64, not is_float)


def _compute_power(base: float, exponent: float, dtype: torch.dtype) -> float:
    """Return `base ** exponent` for `base >= 0`, or inf where that is out of range."""
    if dtype == torch.int64:  # `values._prepare_integer_power` checks for a negative exponent at run time
        return base ** min(max(exponent, 0), 64)
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        return math.inf


def _find_extremes(function: Callable[..., Any], dtype: torch.dtype, operands: Sequence[Interval]) -> list[float]:
    """Return numbers whose minimum and maximum enclose every result of `function`."""
    a, b = operands[0], operands[-1]
    absolute = [max(a.low, -a.high, 0), a.magnitude]
    if function is operator.abs:
        return absolute
    if function is operator.pow:
        powers = [_compute_power(base, exponent, dtype) for base, exponent in product(absolute, b[:2])]
        return powers if a.low >= 0 else [-max(powers), max(powers)]
    if function in _BITWISE:
        if function is operator.and_ and (masks := [x.high for x in operands if x.low >= 0]):
            return [0, min(masks)]
        power = 1 << int(max(a.magnitude, b.magnitude)).bit_length()
        return [0 if min(a.low, b.low) >= 0 else -power, power - 1]
    if function is operator.mod:
        margin = int(dtype == torch.int64)
        low, high = min(b.low + margin, 0), max(b.high - margin, 0)
        return [low, min(high, a.high) if a.low >= 0 else high]
    if function in _DIVISIONS and b.has_zero:
        limit = a.magnitude if b.dtype != torch.float64 else math.inf
        return [-limit - (dtype == torch.float64), limit + (dtype == torch.float64)]
    return list(starmap(function, product(*[x[:2] for x in operands])))


def _find_errors(function: Callable[..., Any], a: Interval, b: Interval, result: Interval) -> tuple[str, ...]:
    if function is not operator.pow or result.dtype != torch.float64:
        return (ZERO_DIVISOR,) if function in _DIVISIONS and b.has_zero else ()
    possible = {
        ZERO_BASE: a.has_zero and b.low < 0,
        NEGATIVE_BASE: a.low < 0 and b.dtype == torch.float64,
        POWER_OVERFLOW: result.magnitude == math.inf,
    }
    return tuple(message for message, is_possible in possible.items() if is_possible)


@lru_cache(maxsize=4096)
def analyze_operation(
    function: Callable[..., Any], dtype: torch.dtype, *operands: Interval
) -> tuple[Interval, tuple[str, ...]]:
    """Return the interval of an operator's result of `dtype`, and the keys of `ERROR_CONDITIONS` that may hold."""
    a, b = operands[0], operands[-1]
    if dtype == torch.bool:
        if {a.dtype, b.dtype} == {torch.int64, torch.float64}:  # Python compares an int with a float exactly
            check_exact(math.nextafter(min(a.magnitude, b.magnitude), math.inf), torch.float64)
        return Interval(0, 1, dtype), ()
    has_integers = a.has_integers and b.has_integers
    if has_integers and function is operator.truediv:  # Python rounds only the quotient, not the operands
        check_exact(max(a.magnitude, b.magnitude), torch.float64)
        has_integers = False
    if function is operator.pow and b.high < 0:
        has_integers = False
    result = enclose_numbers(_find_extremes(function, dtype, operands), dtype, has_integers)
    errors = _find_errors(function, a, b, result)
    if dtype == torch.int64 or (has_integers and ZERO_BASE not in errors):
        check_exact(result.magnitude, dtype)
    elif has_integers:  # only the non-negative exponents give integers
        check_exact(_compute_power(a.magnitude, b.high, dtype), dtype)
    return result, errors
