"""Elementwise ops. An op without attributes is one row of `ELEMENTWISE_OPS`."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.core.private import is_transform_active
from minigrad.core.router import Route, select_route
from minigrad.kernels.codegen.formulas import SCALAR_BOUNDS_ARE_STRICT
from minigrad.onnx_frontend.registry import Operand, op

TensorFunction = Callable[..., Tensor]


def _divide_tensors(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.div(a, b)
    if not (a.is_cpu and a.dtype.is_signed):
        return torch.div(a, b, rounding_mode="trunc")
    # On a CPU, dividing the minimum integer by -1 terminates the process with SIGFPE.
    return torch.where(b == -1, -a, torch.div(a, torch.where(b == -1, 1, b), rounding_mode="trunc"))


def _compute_sign(x: Tensor) -> Tensor:
    """ONNX propagates NaN, whereas PyTorch returns 0."""
    return mg.where(x.isnan(), x.detach(), mg.sign(x)) if x.is_floating_point() else mg.sign(x)


# The binder reads a lowering's inputs from its signature, which PyTorch's built-in functions do not expose.
def _wrap_unary(function: TensorFunction) -> TensorFunction:
    return lambda x: function(x)


def _wrap_binary(function: TensorFunction) -> TensorFunction:
    return lambda a, b: function(a, b)


def _wrap_variadic(function: TensorFunction) -> TensorFunction:
    return lambda first, *others: functools.reduce(function, others, first)


ELEMENTWISE_OPS = {
    "Abs": _wrap_unary(mg.abs),
    "Acos": _wrap_unary(torch.acos),
    "Acosh": _wrap_unary(torch.acosh),
    "Add": _wrap_binary(torch.add),
    "And": _wrap_binary(torch.logical_and),
    "Asin": _wrap_unary(torch.asin),
    "Asinh": _wrap_unary(torch.asinh),
    "Atan": _wrap_unary(torch.atan),
    "Atanh": _wrap_unary(torch.atanh),
    "BitwiseAnd": _wrap_binary(torch.bitwise_and),
    "BitwiseNot": _wrap_unary(torch.bitwise_not),
    "BitwiseOr": _wrap_binary(torch.bitwise_or),
    "BitwiseXor": _wrap_binary(torch.bitwise_xor),
    "Ceil": _wrap_unary(torch.ceil),
    "Cos": _wrap_unary(torch.cos),
    "Cosh": _wrap_unary(torch.cosh),
    "Div": _wrap_binary(_divide_tensors),
    "Equal": _wrap_binary(torch.eq),
    "Erf": _wrap_unary(torch.erf),
    "Exp": _wrap_unary(torch.exp),
    "Expm1": _wrap_unary(torch.expm1),
    "Floor": _wrap_unary(torch.floor),
    "Greater": _wrap_binary(torch.gt),
    "GreaterOrEqual": _wrap_binary(torch.ge),
    "IsNaN": _wrap_unary(torch.isnan),
    "Less": _wrap_binary(torch.lt),
    "LessOrEqual": _wrap_binary(torch.le),
    "Log": _wrap_unary(torch.log),
    "Log1p": _wrap_unary(torch.log1p),
    "Max": _wrap_variadic(mg.maximum),
    "Min": _wrap_variadic(mg.minimum),
    "Mul": _wrap_binary(torch.mul),
    "Neg": _wrap_unary(torch.neg),
    "Not": _wrap_unary(torch.logical_not),
    "Or": _wrap_binary(torch.logical_or),
    "Reciprocal": _wrap_unary(torch.reciprocal),
    "Relu": _wrap_unary(mg.relu),
    "Round": _wrap_unary(torch.round),
    "Sigmoid": _wrap_unary(torch.sigmoid),
    "Sign": _wrap_unary(_compute_sign),
    "Sin": _wrap_unary(torch.sin),
    "Sinh": _wrap_unary(torch.sinh),
    "Sqrt": _wrap_unary(torch.sqrt),
    "Sub": _wrap_binary(torch.sub),
    "Sum": _wrap_variadic(torch.add),
    "Tan": _wrap_unary(torch.tan),
    "Tanh": _wrap_unary(torch.tanh),
    "Xor": _wrap_binary(torch.logical_xor),
}
_KERNEL_OP_NAMES = {"Abs", "Max", "Min", "Relu", "Sign"}

for _name, _lowering in ELEMENTWISE_OPS.items():
    _lowering.__name__ = _name.lower()
    op(_name, kernels=_name in _KERNEL_OP_NAMES)(_lowering)


@op("Pow")
def power(x: Tensor, y: Operand) -> Tensor:
    """The result has the dtype of `x`, regardless of the dtype of `y`."""
    exponent_is_float = y.is_floating_point() if isinstance(y, Tensor) else isinstance(y, float)
    base = x.double() if exponent_is_float and not x.is_floating_point() else x
    return torch.pow(base, y).to(x.dtype)


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if fmod:
        return torch.fmod(a, b)
    # ONNX gives a zero remainder the sign of the divisor; PyTorch does not specify its sign.
    return torch.remainder(a, b).copysign(b) if a.is_floating_point() else torch.remainder(a, b)


@op("Where", kernels=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return mg.where(condition, x, y)


def _clamp_strictly(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """Return `mg.clamp(x, low, high)`, with a gradient for `x` only strictly between the bounds."""
    inside = x < high if low is None else x > low if high is None else (x > low) & (x < high)  # type: ignore[operator]
    return mg.where(inside, x, mg.clamp(x.detach(), low, high))


_clamp_strictly_fused = mg.fuse(_clamp_strictly)


@op("Clip", kernels=True)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """If no bound requires a gradient, the derivative is that of `torch.clamp` with number bounds.

    Since opset 11 the bounds are tensors, with which recent PyTorch versions give `x` half the gradient at a bound
    instead of 0. Converting them to numbers would synchronize with the device.
    """
    if min is None and max is None:
        return x
    # Under `vmap` and `jvp`, `x` does not have `requires_grad`.
    if torch.is_grad_enabled() and (x.requires_grad or is_transform_active()):
        bounds = [bound for bound in (min, max) if bound is not None]
        if SCALAR_BOUNDS_ARE_STRICT and all(isinstance(bound, Tensor) and not bound.requires_grad for bound in bounds):
            uses_kernels = select_route((x, min, max)) is Route.KERNELS_WITH_GRAD
            return (_clamp_strictly_fused if uses_kernels else _clamp_strictly)(x, min, max)  # type: ignore[arg-type]
    return mg.clamp(x, min, max)


@op("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return (sum(others, upcast(first)) / (1 + len(others))).to(first.dtype)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    """A shift that is negative or at least the bit width gives 0, or -1 for a right shift of a negative `x`."""
    bit_width = 8 * x.dtype.itemsize
    in_range, shift = (y >= 0) & (y < bit_width), y.clamp(0, bit_width - 1)
    if direction == "LEFT":
        return torch.where(in_range, x << shift, 0)
    return torch.where(in_range, x >> shift, x >> (bit_width - 1) >> 1)
