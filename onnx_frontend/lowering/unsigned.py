"""Emulation of uint16, uint32 and uint64, which PyTorch can store and cast but supports in few ops.

In a model that uses these dtypes, each op runs on int64 and its outputs are cast back. That is exact for uint16 and
uint32. A uint64 keeps its bit pattern, which is correct for data movement and modular arithmetic. Ops that compare
values receive them with the sign bit flipped, and the remaining ops have a uint64 implementation here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minigrad.onnx_frontend.ops import elementwise, reduction
from minigrad.onnx_frontend.registry import HOST_IMPLEMENTATIONS, Lowering
from minigrad.onnx_frontend.schemas import Schema

EMULATED_UNSIGNED_DTYPES = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)

# Ops that read the dtype itself, compute in floating point, or only forward their inputs.
_UNWRAPPED_OPS = {
    *("Cast", "CastLike", "BitCast", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"),
    *("QuantizeLinear", "DequantizeLinear", "DequantizePacked", "Shrink"),
    *("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Optional"),
    *("OptionalGetElement", "SequenceConstruct", "SequenceInsert", "SplitToSequence"),
}
_COMPARISON_OPS = {
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Clip"),
    *("ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "Unique"),
}


def _is_greater_or_equal_uint64(a: Tensor, b: Tensor) -> Tensor:
    return (a ^ _SIGN_BIT) >= (b ^ _SIGN_BIT)


def _halve_uint64(x: Tensor) -> Tensor:
    return (x >> 1) & ~_SIGN_BIT


def _divide_uint64(a: Tensor, b: Tensor) -> Tensor:
    """`a // 2` is nonnegative as an int64, and `2 * (a // 2 // b)` is at most 1 less than the quotient."""
    quotient = torch.where(b < 0, 0, 2 * (_halve_uint64(a) // b))
    return quotient + _is_greater_or_equal_uint64(a - quotient * b, b)


def _shift_uint64(x: Tensor, y: Tensor, *, direction: Any) -> Tensor:
    if direction == "LEFT":
        return elementwise.bit_shift(x, y, direction=direction)
    return torch.where(y == 0, x, elementwise.bit_shift(_halve_uint64(x), y - 1, direction=direction))


def _pow_uint64(x: Tensor, y: Any) -> Tensor:
    return elementwise.power(x, y.view(torch.uint64).double() if x.is_floating_point() else y)


# These take and return int64 tensors that hold uint64 bit patterns.
_UINT64_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: x,
    "BitShift": _shift_uint64,
    "Div": _divide_uint64,
    "Mod": lambda a, b, fmod=0: a - _divide_uint64(a, b) * b,
    "Pow": _pow_uint64,
    "ReduceL1": reduction.reduce_sum,
    "Sign": lambda x: x != 0,
}


def add_unsigned_support(lowering: Lowering, op_type: str, schema: Schema) -> Lowering:
    """Return the lowering of a default-domain op, wrapped if necessary to accept `EMULATED_UNSIGNED_DTYPES`."""
    if op_type in _UNWRAPPED_OPS:
        return lowering
    wrapper = _wrap_function(lowering.function, op_type, schema.input_types, schema.output_types)
    return dataclasses.replace(lowering, function=wrapper, is_builtin=False)


@functools.cache
def _wrap_function(
    function: Callable[..., Any], op_type: str, input_types: tuple[str, ...], output_types: tuple[str, ...]
) -> Callable[..., Any]:
    def run_as_int64(*args: Any, **attributes: Any) -> Any:
        is_emulated = [isinstance(x, Tensor) and x.dtype in EMULATED_UNSIGNED_DTYPES for x in args]
        if not any(is_emulated):
            return function(*args, **attributes)
        # Maps type variables to dtypes. A schema's last one applies to all the remaining tensors of a variadic op.
        dtypes = {input_types[min(i, len(input_types) - 1)]: x.dtype for i, x in enumerate(args) if is_emulated[i]}
        has_uint64, reduction_mode = torch.uint64 in dtypes.values(), attributes.get("reduction")
        if has_uint64 and reduction_mode == "mean":
            raise TypeError("a mean of uint64 values is not supported")
        xor_mask = _SIGN_BIT if has_uint64 and (op_type in _COMPARISON_OPS or reduction_mode in ("max", "min")) else 0
        signed_args = [x.long() ^ xor_mask if emulated else x for x, emulated in zip(args, is_emulated, strict=True)]
        implementation = _UINT64_IMPLEMENTATIONS.get(op_type, function) if has_uint64 else function
        result = implementation(*signed_args, **attributes)

        def restore_dtype(index: int, y: Tensor) -> Tensor:
            dtype = dtypes.get(output_types[min(index, len(output_types) - 1)])
            return y if dtype is None else (y ^ xor_mask).to(dtype)

        if isinstance(result, Tensor):
            return restore_dtype(0, result)
        return [restore_dtype(index, y) for index, y in enumerate(result)]

    run_as_int64.__name__ = function.__name__
    if function in HOST_IMPLEMENTATIONS:
        HOST_IMPLEMENTATIONS[run_as_int64] = HOST_IMPLEMENTATIONS[function]
    return run_as_int64
