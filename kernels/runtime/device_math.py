"""Device functions with PyTorch's numerics, for the ops where Triton's built-in functions differ."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from minigrad.kernels.runtime.index_errors import INTERPRETED
from minigrad.kernels.runtime.private import InterpretedLibdevice

if INTERPRETED:
    libdevice = InterpretedLibdevice()


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded division; Triton's float32 `/` is approximate. Integer quotients round toward zero."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float32:
        quotient = tl.div_rn(a, b)
    elif a.dtype == tl.float64:
        quotient = a / b
    else:
        quotient = a // b
    return quotient


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded square root; Triton's float32 `tl.sqrt` is approximate."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`torch.fmod`: the remainder has the sign of `a`."""
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`torch.pow`. Integers use exponentiation by squaring, and a negative exponent gives 0 unless `x` is 1 or -1."""
    if x.dtype.is_floating():
        result = libdevice.pow(x, exponent)
    else:
        result = tl.where((exponent < 0) & (tl.abs(x) != 1), 0, 1).to(x.dtype)
        x, exponent = tl.broadcast(x, exponent)
        for _ in range(64):
            result = tl.where(exponent & 1 != 0, result * x, result)
            x *= x
            exponent >>= 1
    return result


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`torch.maximum`: NaN propagates."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`torch.minimum`: NaN propagates."""
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def gelu_erf(x: tl.tensor) -> tl.tensor:
    """Float32 GELU in half the instructions of `erf`.

    `log2_tail` is a minimax polynomial for the logarithm of the normal tail probability, which it gives within 1.1e-7.
    """
    t = tl.abs(x)
    log2_tail = tl.fma(t, 6.46521312e-06, -3.61653001e-05)
    log2_tail = tl.fma(tl.fma(tl.fma(log2_tail, t, -0.000479527254), t, 0.0074776425), t, -0.0527530089)
    log2_tail = tl.fma(tl.fma(tl.fma(log2_tail, t, -0.459136248), t, -1.15111172), t, -1.0)
    tail = tl.where(t < 5.9, tl.exp2(log2_tail), 0.0)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """Float32 GELU with `approximate="tanh"`, using the identity (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))."""
    return x / (1 + tl.exp2(x * tl.fma(x * x, -0.1029432396, -2.302208198)))


@triton.jit
def bitcast_with_extreme_nan(x: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Bitcast floats to signed integers, mapping NaN beyond +inf if REDUCE is "max" and beyond -inf if it is "min"."""
    signed_dtype: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    nan_bits: tl.constexpr = -1 if REDUCE == "min" else (1 << signed_dtype.primitive_bitwidth - 1) - 1
    return tl.where(x != x, nan_bits, x.to(signed_dtype, bitcast=True))


@triton.jit
def _flip_negative_magnitude(bits: tl.tensor) -> tl.tensor:
    """Map float bit patterns to integers that compare as the floats do. The mapping is its own inverse."""
    return tl.where(bits < 0, bits ^ ((1 << bits.dtype.primitive_bitwidth - 1) - 1), bits)


@triton.jit
def reduce_dim(x: tl.tensor, DIM: tl.constexpr, REDUCE: tl.constexpr) -> tl.tensor:
    """Reduce dimension DIM of a tile to size 1 with "sum", "max" or "min".

    `tl.max` and `tl.min` ignore NaN, so floats are reduced as integer keys, among which NaN is the extremum.
    """
    if REDUCE == "sum":
        result = tl.sum(x, DIM, keep_dims=True)
    else:
        keys = _flip_negative_magnitude(bitcast_with_extreme_nan(x, REDUCE)) if x.dtype.is_floating() else x
        result = tl.max(keys, DIM, keep_dims=True) if REDUCE == "max" else tl.min(keys, DIM, keep_dims=True)
        if x.dtype.is_floating():
            result = _flip_negative_magnitude(result).to(x.dtype, bitcast=True)
    return result
