"""Maps a call of a PyTorch function on proxies to an `Operation` or a decomposition."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from minigrad.fusion import operations, private
from minigrad.fusion.decompositions import DECOMPOSITIONS
from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.operations import FACTORIES, OPERATIONS, Operation, get_elementwise_operation
from minigrad.fusion.scalar_ops import use_scalar_overload
from minigrad.fusion.values import match_result_dtype
from minigrad.kernels.codegen.formulas import FORMULAS

Trace = Any  # `proxy.Trace`, which imports this module

# These are methods of `Proxy`. They reach `__torch_function__` when their first operand is a real tensor.
_PROXY_METHOD_NAMES = (
    "__floordiv__",
    "__and__",
    "__or__",
    "__xor__",
    "__eq__",
    "type_as",
    "expand_as",
    "to",
    "t",
    "is_floating_point",
)

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_IGNORED_KEYWORDS = ("memory_format", "non_blocking", private.STACKLEVEL_KEYWORD)
# By function name, the keyword arguments that its builder takes by position.
_POSITIONAL_KEYWORDS = {"matmul": ["other"], "dot": ["tensor"], "mv": ["vec"], "outer": ["vec2"], "permute": ["dims"]}
_POSITIONAL_KEYWORDS |= {"zeros": ["size"], "ones": ["size"], "layer_norm": ["normalized_shape"]}

Handler = Callable[[Trace, Sequence[Any], dict[str, Any]], Any]


def handle_pow(function: Callable[..., Any], trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_fixed_exponent = len(args) == 2 and isinstance(args[1], (int, float)) and args[1] in operations.FIXED_EXPONENTS
    return trace.apply_operation(get_elementwise_operation(function, not is_fixed_exponent), args, kwargs)


def _handle_elementwise(operation: Operation, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs and kwargs.pop("inplace", False):
        return trace.wrap_tensor(args[0]).assign_in_place(trace.apply_operation(operation, args, kwargs))
    if "out" in kwargs:
        raise_unsupported("out=", operations.IN_PLACE_ADVICE)
    return trace.apply_operation(operation, args, kwargs)


def is_number(x: Any) -> bool:
    """Whether the operand `x` is a Python number in eager execution."""
    return x.value.is_weak if hasattr(x, "value") else x is not None and not isinstance(x, Tensor)


def _handle_clamp(function: Callable[..., Any], trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One number bound selects PyTorch's scalar overload, which takes a 0-d tensor as the other."""
    has_number = any(map(is_number, (*args[1:], *kwargs.values())))
    return _handle_elementwise(
        get_elementwise_operation(use_scalar_overload(function) if has_number else function, True), trace, args, kwargs
    )


def _handle_extremum(name: str, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and not kwargs:
        return trace.apply_operation(operations.FULL_EXTREMA[name], args, kwargs)
    if "dim" in kwargs or isinstance(args[-1], int):
        raise_unsupported(f"{name} along a dimension, which also returns indices", f"Write a{name} instead.")
    return trace.apply_operation(get_elementwise_operation(getattr(torch, f"{name}imum"), False), args, kwargs)


def _handle_factory(operation: Operation, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace.add_requested_device(kwargs.pop("device", None))
    if kwargs.pop("requires_grad", False):
        raise_unsupported("a new tensor that requires grad", "Create it outside the function and pass it in.")
    return trace.apply_operation(operation, args, kwargs)


def _handle_decomposition(
    decomposition: Callable[..., Any], match_dtype: Operation, trace: Trace, args: Any, kwargs: dict[str, Any]
) -> Any:
    result = decomposition(*map(trace.wrap_tensor, args), **{name: trace.wrap_tensor(x) for name, x in kwargs.items()})
    return trace.apply_operation(match_dtype, (result, *args), kwargs)


def _handle_method(name: str, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return getattr(trace.wrap_tensor(args[0]), name)(*args[1:], **kwargs)


def raise_unsupported_op(name: str, *_: Any) -> NoReturn:
    raise_unsupported(name, operations.get_advice(name))


def dispatch_call(
    function: Callable[..., Any], trace: Trace, args: Sequence[Any], kwargs: dict[str, Any] | None
) -> Any:
    """Record `function(*args, **kwargs)` in `trace`, and return the proxy of its result."""
    if not kwargs:
        return _get_handler(function)(trace, args, {})
    kwargs = {_NUMPY_KEYWORDS.get(name, name): x for name, x in kwargs.items() if name not in _IGNORED_KEYWORDS}
    operand_keywords = _POSITIONAL_KEYWORDS.get(function.__name__, ())
    input_args = [kwargs.pop("input")] if "input" in kwargs else []
    return _get_handler(function)(
        trace, (*input_args, *args, *[kwargs.pop(keyword) for keyword in operand_keywords if keyword in kwargs]), kwargs
    )


@cache
def _get_handler(function: Callable[..., Any]) -> Handler:
    name = function.__name__
    if name == "pow":
        return partial(handle_pow, function)
    if name in ("clamp", "clip", "clamp_min", "clamp_max"):
        return partial(_handle_clamp, function)
    if name in operations.NUMERIC_OP_NAMES or name in operations.ELEMENTWISE_OP_NAMES:
        mask_index = 1 if name == "masked_fill" or function is Tensor.where else 0
        conditions = (mask_index, "condition", "mask") if name in ("where", "masked_fill") else ()
        return partial(
            _handle_elementwise, get_elementwise_operation(function, name in operations.NUMERIC_OP_NAMES, conditions)
        )
    if name in OPERATIONS:
        return lambda trace, args, kwargs: trace.apply_operation(OPERATIONS[name], args, kwargs)
    if name in FACTORIES:
        return partial(_handle_factory, FACTORIES[name])
    if name in DECOMPOSITIONS:
        return partial(_handle_decomposition, DECOMPOSITIONS[name], Operation(partial(match_result_dtype, function)))
    if name in ("max", "min"):
        return partial(_handle_extremum, name)
    if name in _PROXY_METHOD_NAMES:
        return partial(_handle_method, name)
    return partial(raise_unsupported_op, name)


@cache
def get_formula_operation(op_name: str, is_scalar_overload: bool = False) -> Operation:
    """Return the operation for minigrad's elementwise op `op_name`, a key of `FORMULAS`."""

    def evaluate_formula(*operands: Any) -> Tensor:
        return FORMULAS[op_name].evaluate_reference(operands)

    return get_elementwise_operation(
        use_scalar_overload(evaluate_formula) if is_scalar_overload else evaluate_formula,
        True,
        (0,) if op_name == "where" else (),
    )
