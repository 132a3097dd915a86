"""Validation and conversion of a call's inputs, according to the graph's declarations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from minigrad.onnx_frontend.errors import escape_unprintable
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.tensors import NUMPY_DTYPES, TORCH_DTYPES, copy_to_tensor, format_dtype, to_numpy

DeclaredShape = tuple[int | str, ...]


def get_declared_shape(value: ir.Value) -> DeclaredShape | None:
    """Return the sizes, with a name or "?" for each dynamic dimension. Some exporters write those as -1."""
    if value.shape is None:
        return None
    return tuple((size if size >= 0 else "?") if isinstance(size, int) else size.value or "?" for size in value.shape)


def format_shape(shape: Sequence[int | str] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join(map(escape_unprintable, shape))}]"


class InputSpec(NamedTuple):
    """A graph input. `dtype` and `shape` are None if the file does not declare them."""

    name: str
    dtype: torch.dtype | None
    shape: DeclaredShape | None
    on_device: bool
    """False for an input that only the host reads, such as Reshape's shape. Such an input may be on any device."""

    @classmethod
    def from_value(cls, value: ir.Value, on_device: bool) -> "InputSpec":
        dtype = None if value.dtype is None else TORCH_DTYPES[value.dtype]
        return cls(value.name or "", dtype, get_declared_shape(value), on_device)

    def get_expected_dtype(self, ctx: Context) -> torch.dtype | None:
        return ctx.dtype(self.dtype) if self.dtype is not None and self.on_device else self.dtype

    def check_tensor(self, tensor: Any, ctx: Context) -> None:
        """Raise `TypeError` for a wrong type or dtype, and `ValueError` for a wrong device or shape."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"input {self.name!r} must be a tensor, got {type(tensor).__name__}; run() takes arrays")
        dtype = self.get_expected_dtype(ctx)
        if dtype is not None and tensor.dtype not in (dtype, dtype if self.on_device else ctx.dtype(dtype)):
            both_float = dtype.is_floating_point and tensor.is_floating_point()
            if not (both_float and torch.is_autocast_enabled(ctx.device.type)):
                raise TypeError(f"input {self.name!r} must be {format_dtype(dtype)}, got {format_dtype(tensor.dtype)}")
        if self.on_device and tensor.device != ctx.device:
            raise ValueError(f"input {self.name!r} is on {tensor.device}, but the module is on {ctx.device}")
        if self.shape is not None and not _matches_shape(tensor.shape, self.shape):
            raise ValueError(
                f"input {self.name!r} must have shape {format_shape(self.shape)}, got {format_shape(tensor.shape)}"
            )

    def convert_array(self, data: Any, ctx: Context) -> Tensor:
        """Copy an array, a tensor or a nested list to a tensor with this input's dtype and device.

        A 1-D array with the right number of elements is reshaped if the input's shape is static.

        Raises:
            TypeError: `data` is not numeric, or the cast would change an integer or overflow a float.
            ValueError: `data` is a ragged list.
        """
        try:
            array = to_numpy(data) if isinstance(data, Tensor) else np.asarray(data)
        except ValueError as error:
            raise ValueError(f"input {self.name!r} is not an array: {error}") from error
        dtype = self.get_expected_dtype(ctx)
        if dtype is not None and array.dtype != NUMPY_DTYPES[dtype]:
            is_numeric = array.dtype.kind in "biuf" or array.dtype in NUMPY_DTYPES.values()
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(NUMPY_DTYPES[dtype]) if is_numeric else array
            if not is_numeric or not _is_safe_cast(array, converted, dtype):
                raise TypeError(
                    f"input {self.name!r} must be {format_dtype(dtype)}, which cannot represent its "
                    f"{array.dtype} values"
                )
            array = converted
        static_sizes = [size for size in self.shape or () if isinstance(size, int)]
        is_static = self.shape is not None and len(static_sizes) == len(self.shape)
        if is_static and array.shape == (math.prod(static_sizes),):
            array = array.reshape(static_sizes)
        return copy_to_tensor(array).to(ctx.device if self.on_device else "cpu")


def _is_safe_cast(array: np.ndarray, converted: np.ndarray, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return np.array_equal(np.isfinite(converted), np.isfinite(array))
    return np.array_equal(converted, array)


def _matches_shape(shape: Sequence[int], declared: DeclaredShape) -> bool:
    if len(shape) != len(declared):
        return False
    return all(isinstance(expected, str) or size == expected for size, expected in zip(shape, declared, strict=True))


def order_inputs(specs: list[InputSpec], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Return a call's arguments in the order of `specs`. Raise `TypeError` unless each input has exactly one."""
    names = [spec.name for spec in specs]
    if len(positional) > len(names):
        raise TypeError(f"got {len(positional)} inputs, but the model's inputs are {names}")
    for name in named:
        if name not in names:
            raise TypeError(f"unknown input {name!r}; the model's inputs are {names}")
        if name in names[: len(positional)]:
            raise TypeError(f"input {name!r} was given twice")
    missing = [name for name in names[len(positional) :] if name not in named]
    if missing:
        raise TypeError(f"missing inputs {missing}")
    return [*positional, *[named[name] for name in names[len(positional) :]]]
