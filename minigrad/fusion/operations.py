"""The tables of fusible ops, keyed by the `__name__` of the PyTorch function or method."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from minigrad.fusion import private, values, views
from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.scalar_ops import make_call
from minigrad.fusion.values import Value


class Operation:
    """A fusible op. It is hashed by identity, as part of a key of the build cache.

    Args:
        build: Returns the result's Value, given the operands' Values and the constant arguments.
        is_numeric: Whether its Python numbers are kernel arguments. Otherwise they are compile-time constants.
        is_view: Whether the result aliases the first argument in eager PyTorch.
        function: For an elementwise op, the function that it applies.
    """

    __slots__ = ("build", "function", "is_numeric", "is_view")

    def __init__(
        self, build: Callable[..., Value], is_numeric: bool = False, is_view: bool = False, function: Any = None
    ) -> None:
        self.build, self.is_numeric, self.is_view, self.function = build, is_numeric, is_view, function


# Elementwise functions. Python numbers given to those in the first list are kernel arguments, so they can change
# without a new program.
NUMERIC_OP_NAMES = """
    add sub subtract mul multiply div divide true_divide truediv floor_divide floordiv remainder mod fmod pow eq ne
    lt le gt ge greater greater_equal less less_equal not_equal and_ or_ xor bitwise_and bitwise_or bitwise_xor
    clamp clip clamp_min clamp_max where masked_fill lerp
""".split()
ELEMENTWISE_OP_NAMES = """
    abs absolute neg negative invert sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2
    log10 log1p sin cos tan asin acos atan atan2 arcsin arccos arctan arctan2 sinh cosh tanh asinh acosh atanh erf
    erfc erfinv special_erf special_erfc special_erfinv floor ceil trunc round frac minimum maximum logaddexp xlogy
    addcmul addcdiv isnan isinf isfinite logical_and logical_or logical_xor logical_not bitwise_not relu
    relu6 leaky_relu elu selu celu gelu silu mish softplus softsign sigmoid special_expit logit log_sigmoid hardtanh
    hardsigmoid hardswish tanhshrink threshold
""".split()
ELEMENTWISE_OP_NAMES.append(private.THRESHOLD_FUNCTION)
# PyTorch special-cases these exponents, so they are compile-time constants.
FIXED_EXPONENTS = (0, 1, 2, 3, -1, -2, 0.5, -0.5)


@cache
def get_elementwise_operation(
    function: Callable[..., Any], is_numeric: bool, conditions: Sequence[int | str] = ()
) -> Operation:
    return Operation(partial(values.build_elementwise, function, conditions), is_numeric, function=function)


def _build_detach(x: Value) -> Value:
    return Value(make_call(torch.detach, x.node), x.dims, x.dtype)


def _build_as_tensor(x: Any, dtype: torch.dtype | None = None) -> Value:
    return values.fill_dims(values.as_value(x).dims, x, dtype)


def _build_full_like(fill: Any, x: Value, *, dtype: torch.dtype | None = None) -> Value:
    return values.fill_dims(x.dims, values.as_scalar(fill), dtype or x.dtype)


def _build_full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None) -> Value:
    if not all(isinstance(n, int) for n in size):
        raise_unsupported("a new tensor whose size is computed", "Use zeros_like or full_like of a slice.")
    return values.fill_dims(values.make_dims(size), values.as_scalar(fill_value), dtype)


def _build_constant(fill: float, *size: Any, dtype: torch.dtype | None = None) -> Value:
    return _build_full(size[0] if isinstance(size[0], (tuple, list)) else size, fill, dtype=dtype)


def _transform_affine(transform: Callable[[int, int, int], tuple[int, int]], x: Value, other: int) -> Value:
    assert x.affine
    return values.make_affine_value(x.affine.item_axis, *transform(x.affine.start, x.affine.step, other))


CAST = Operation(values.round_value)
AMAX_ALLOW_EMPTY = Operation(partial(values.build_reduction, "amax_allow_empty"))
FULL_EXTREMA = {name: Operation(partial(values.build_reduction, name)) for name in ("max", "min")}
INDEX = Operation(views.build_index, is_view=True)
GUARD = Operation(values.guard_number)
LENGTH = Operation(views.build_length)
# An affine function of a range's item stays affine under these ops with a Python integer `n`.
AFFINE_OPERATIONS = {
    name: Operation(partial(_transform_affine, transform))
    for name, transform in {
        "add": lambda start, step, n: (start + n, step),
        "radd": lambda start, step, n: (start + n, step),
        "sub": lambda start, step, n: (start - n, step),
        "rsub": lambda start, step, n: (n - start, -step),
        "mul": lambda start, step, n: (start * n, step * n),
        "rmul": lambda start, step, n: (start * n, step * n),
    }.items()
}
FACTORIES = {
    "arange": Operation(values.arange),
    "linspace": Operation(values.linspace),
    "full": Operation(_build_full),
    "zeros": Operation(partial(_build_constant, 0.0)),
    "ones": Operation(partial(_build_constant, 1.0)),
    "zeros_like": Operation(partial(_build_full_like, 0)),
    "ones_like": Operation(partial(_build_full_like, 1)),
    "full_like": Operation(lambda x, fill_value, dtype=None: _build_full_like(fill_value, x, dtype=dtype)),
    "as_tensor": Operation(_build_as_tensor, is_view=True),
    "tensor": Operation(lambda x, dtype=None: _build_detach(_build_as_tensor(x, dtype))),
}
_VIEWS = (views.permute, views.transpose, views.unsqueeze, views.squeeze, views.expand)
OPERATIONS = {
    **{name: Operation(partial(values.build_reduction, name)) for name in ("sum", "mean", "amax", "amin")},
    **{function.__name__: Operation(function, is_view=True) for function in _VIEWS},
    **{
        function.__name__: Operation(partial(values.build_matvec, function))
        for function in (torch.matmul, torch.mv, torch.dot)
    },
    "__getitem__": INDEX,
    "detach": Operation(_build_detach, is_view=True),
    "clone": Operation(lambda x: values.cast_value(x, x.dtype)),
}

IN_PLACE_ADVICE = "Compute a new value instead of changing one in place; torch.where replaces some elements."
_ADVICE_BY_NAMES = {
    "item tolist numpy cpu": "Keep it a tensor, and use the result after the call.",
    "view reshape flatten repeat": "Reshape the arguments outside; inside, index with None.",
    "stack cat": "Return the parts as a tuple, or sum them in a loop.",
    "argmax argmin sort topk cumsum cumprod prod": "Of the reductions, sum, mean, amax and amin can be fused.",
    "gather index_select embedding take": "Index instead: x[index].",
    "linear bmm mm einsum": "Write a matrix-vector product with @; compute a matmul of two matrices with PyTorch.",
}


def get_advice(name: str) -> str:
    """Return the replacement that a FusionError suggests for the unsupported op `name`."""
    if name.endswith("_"):  # which includes `__setitem__`
        return IN_PLACE_ADVICE
    default = "Compute it outside the function and pass the result in."
    return next((advice for names, advice in _ADVICE_BY_NAMES.items() if name in names.split()), default)
