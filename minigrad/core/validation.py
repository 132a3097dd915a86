"""Argument checks that several ops share. Each error message starts with the op's name.

A function call is a measurable part of a small op's host time, so the ops test the cheapest conditions inline and call
a `create_*_error` function only to report a failure.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def create_non_tensor_error(op_name: str, argument_name: str, value: Any) -> TypeError:
    return TypeError(f"{op_name}: {argument_name} must be a tensor, got {type(value).__name__}")


def create_choice_error(op_name: str, argument_name: str, value: Any, choices: Sequence[str]) -> ValueError:
    return ValueError(f"{op_name}: {argument_name} must be one of {', '.join(choices)}; got {value!r}")


def check_integer(op_name: str, argument_name: str, value: Any) -> int:
    """Return `value` as an `int` or `SymInt`. NumPy integers are accepted, and tensors are not."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{op_name}: {argument_name} must be an integer, got {value!r}")
    return operator.index(value)


def check_size(op_name: str, size: Any) -> int:
    """Return the argument `size` as a non-negative integer."""
    size = check_integer(op_name, "size", size)
    if size < 0:
        raise ValueError(f"{op_name}: size must not be negative, got {size}")
    return size


def promote_under_autocast(op_name: str, x: Tensor, other_name: str, other: Tensor) -> tuple[Tensor, Tensor]:
    """Cast two tensors of different dtypes to their common dtype.

    Raises:
        TypeError: unless both are floating-point and autocast is enabled.
    """
    if not (x.is_floating_point() and other.is_floating_point() and torch.is_autocast_enabled(x.device.type)):
        raise TypeError(f"{op_name}: {other_name} must have the dtype of the data, {x.dtype}, got {other.dtype}")
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)
