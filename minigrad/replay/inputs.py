"""Validation and conversion of `ReplayBuffer`'s arguments: field declarations, settings, batches and indices.

A `label` parameter starts an error message and names the argument, as in "ReplayBuffer.add: field 'obs'".
"""

import ctypes
import math
import operator
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minigrad.kernels.replay.storage import BatchLayout, Field, round_up

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED_DTYPES = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FIELD_DTYPES = (torch.bool, *_UNSIGNED_DTYPES, *_SIGNED_DTYPES, *_FLOAT_DTYPES)

# These keep `(priority + eps) ** alpha` within the range of float64.
_MAX_SETTING_VALUES = {
    "alpha": 4.0,
    "eps": torch.finfo(torch.float32).max,
    "largest_priority": torch.finfo(torch.float32).max,
}


def parse_integer(label: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{label} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{label} must be at least {minimum}, got {value}")
    return operator.index(value)


def parse_setting(op_name: str, name: str, value: Any) -> float:
    """Return the `value` of `alpha`, `beta`, `eps` or `largest_priority` as a float, after checking its range."""
    if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
        raise TypeError(f"{op_name}: {name} must be a number, got {value!r}")
    number, maximum = float(value), _MAX_SETTING_VALUES.get(name, math.inf)
    if not (0 <= number <= maximum and math.isfinite(number)):
        expected = "finite and not negative" if math.isinf(maximum) else f"from 0 to {maximum:g}"
        raise ValueError(f"{op_name}: {name} must be {expected}, got {number}")
    return number


def parse_fields(declarations: Mapping[str, Any]) -> list[Field]:
    if not isinstance(declarations, Mapping) or not all(isinstance(name, str) for name in declarations):
        raise TypeError(
            f"ReplayBuffer: fields must map each name to a shape or to (shape, dtype), got {declarations!r}"
        )
    if not declarations:
        raise ValueError("ReplayBuffer: fields must declare at least one field")
    fields = []
    for name, spec in declarations.items():
        has_dtype = isinstance(spec, (tuple, list)) and len(spec) == 2 and not isinstance(spec[1], (int, np.integer))
        shape, dtype = spec if has_dtype else (spec, torch.float32)
        if dtype not in _FIELD_DTYPES:
            raise TypeError(f"ReplayBuffer: field {name!r} needs a torch dtype for bool or real numbers, got {dtype!r}")
        sizes = shape if isinstance(shape, (tuple, list)) else [shape]
        label = f"ReplayBuffer: each size in the shape of field {name!r}"
        fields.append(Field(name, tuple(parse_integer(label, size, 0) for size in sizes), dtype))
    return fields


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def convert_to_tensor(label: str, value: Any, device: torch.device) -> Tensor:
    """Return `value` as a CPU tensor if it is on the host, and as a tensor on `device` otherwise."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or (value.numel() and not value.data_ptr()):
            raise TypeError(f"{label} must be a dense tensor with storage")
        return value.resolve_neg() if value.is_cpu or value.device == device else value.to(device)
    if isinstance(value, (list, tuple)) and value and all(isinstance(item, Tensor) for item in value):
        return convert_to_tensor(label, torch.stack(list(value)), device)
    try:
        array = np.asarray(value)
        if not array.flags.writeable or min(array.strides, default=0) < 0:  # `from_numpy` supports neither
            array = array.copy()
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{label} must be a tensor, an array or numbers ({error})") from None


def create_graph_constant(label: str, value: Any, x: Tensor, device: torch.device) -> Tensor:
    """Return the CPU tensor `x`, converted from `value`, on `device` during a CUDA graph capture.

    A copy from pageable memory cannot be captured, so each element is a fill. Only Python numbers may become constants.
    """
    if isinstance(value, (Tensor, np.ndarray)) or (
        isinstance(value, (list, tuple)) and any(isinstance(item, (Tensor, np.ndarray)) for item in value)
    ):
        raise RuntimeError(f"{label} is on the host, where a CUDA graph would not see it change; move it to {device}")
    elements = [torch.full((), element, dtype=x.dtype, device=device) for element in x.reshape(-1).tolist()]
    return torch.stack(elements).view(x.shape) if elements else torch.empty_like(x, device=device)


@cache
def _is_range_contained(source_dtype: torch.dtype, target_dtype: torch.dtype) -> bool:
    if source_dtype == torch.bool or target_dtype.is_floating_point:
        return True
    source, target = torch.iinfo(source_dtype), torch.iinfo(target_dtype)
    return target.min <= source.min and source.max <= target.max


def _check_conversion(label: str, x: Tensor, dtype: torch.dtype) -> None:
    """Raise unless converting `x` to `dtype` preserves every value, apart from rounding to a floating-point dtype."""
    if x.dtype not in _FIELD_DTYPES or not torch.can_cast(x.dtype, dtype):
        raise TypeError(f"{label} has dtype {dtype}, to which {x.dtype} does not convert safely")
    if _is_range_contained(x.dtype, dtype):
        return
    if not x.is_cpu:
        raise TypeError(f"{label} has dtype {dtype}, which cannot hold every {x.dtype}; convert the tensor first")
    for value in int(x.numpy().min()), int(x.numpy().max()):
        if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            raise ValueError(f"{label} has dtype {dtype}, which cannot hold {value}")


def parse_batch(
    op_name: str,
    fields: Sequence[Field],
    values: Mapping[str, Any],
    batch_shape: tuple[int, ...] | None,
    device: torch.device,
) -> list[Tensor]:
    """Return a tensor of shape `(batch_size, *field.shape)` for each field.

    Each value must have the shape `(*batch_shape, *field.shape)`. If `batch_shape` is None, the first field determines
    it as `()` or `(batch_size,)`. Host values are converted to the field's dtype and stay on the CPU.
    """
    try:
        ordered_values = [values[field.name] for field in fields]
    except KeyError:
        ordered_values = []
    if not len(ordered_values) == len(values) == len(fields):
        names = [field.name for field in fields]
        errors = [f"field {name!r} is missing" for name in names if name not in values]
        errors += [f"field {name!r} is unknown" for name in values if name not in names]
        raise ValueError(f"{op_name}: {', '.join(errors)}; the fields are {', '.join(names)}")
    batch = []
    for (name, shape, dtype), x in zip(fields, ordered_values, strict=True):
        if type(x) is not Tensor or x.dtype != dtype or x.device != device or x.is_neg():
            x = _convert_field_value(f"{op_name}: field {name!r}", x, dtype, device)
        if batch_shape is None:
            batch_shape = tuple(x.shape[: x.ndim > len(shape)])
        if x.shape != batch_shape + shape:
            raise ValueError(
                f"{op_name}: field {name!r} has items of shape {list(shape)}, so this call needs "
                f"{list(batch_shape + shape)}, got {list(x.shape)}"
            )
        batch.append(x if len(batch_shape) == 1 else x.reshape(torch.Size(batch_shape).numel(), *shape))
    return batch


def _convert_field_value(label: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = convert_to_tensor(label, value, device)
    if x.dtype != dtype:
        if x.numel():
            _check_conversion(label, x, dtype)
        x = x.to(dtype) if x.is_cpu or not x.numel() else x  # the kernel converts a device tensor
    return create_graph_constant(label, value, x, device) if x.is_cpu and is_capturing(device) else x


def stage_batch(
    batch: Sequence[Tensor], device: torch.device
) -> tuple[tuple[BatchLayout, ...], list[int], Tensor | None]:
    """Return the layouts and addresses of `batch` on `device`, and a staging tensor that must outlive the launch.

    CPU tensors are packed into one snapshot and uploaded in one copy, so the caller may modify them immediately.
    """
    addresses: list[int] = []
    batch_layouts, host_fields, staging_bytes = [], [], 0
    for x in batch:
        if x.is_cpu and device.type != "cpu":
            x = x.detach().contiguous()
            host_fields.append((len(addresses), staging_bytes, x))
            staging_bytes += round_up(x.nbytes, 16)
        batch_layouts.append(BatchLayout(x.stride(), x.dtype))
        addresses.append(x.data_ptr())
    if not host_fields:
        return tuple(batch_layouts), addresses, None
    snapshot = np.empty(staging_bytes, np.uint8)
    for _, offset, x in host_fields:
        ctypes.memmove(snapshot.ctypes.data + offset, x.data_ptr(), x.nbytes)
    staging = torch.from_numpy(snapshot).to(device, non_blocking=True)
    for field_index, offset, _ in host_fields:
        addresses[field_index] = staging.data_ptr() + offset
    return tuple(batch_layouts), addresses, staging


def check_slots(op_name: str, index: Tensor, size: int, capacity: int | None = None) -> None:
    """Raise IndexError unless `index` is in `[-size, size)`. Synchronizes if `index` is on a GPU.

    With `capacity`, for a write, `index` may also name empty slots if they extend the filled ones without a gap.
    """
    if not index.numel():
        return
    min_index, max_index = map(int, torch.aminmax(index))
    if min_index < -size or max_index >= (capacity or size):
        invalid_index = min_index if min_index < -size else max_index
        bound = f"{size} filled slots" + (f" of {capacity}" if capacity else "")
        raise IndexError(f"{op_name}: index {invalid_index} is out of bounds for a buffer with {bound}")
    if max_index >= size and len(index[index >= size].unique()) != max_index + 1 - size:
        raise IndexError(
            f"{op_name}: index {max_index} would leave an empty slot before it, as only {size} slots are filled"
        )


def check_priorities(op_name: str, priorities: Tensor) -> None:
    """Raise ValueError for a negative or non-finite priority. Synchronizes if `priorities` is on a GPU."""
    invalid = priorities[~((priorities >= 0) & priorities.float().isfinite())]
    if len(invalid):
        raise ValueError(f"{op_name}: a priority must be finite in float32 and not negative, got {invalid[0].item()}")
