"""Host implementations of the ops used in shape arithmetic, on Python numbers.

Each takes the arguments of its lowering, with a `Host` in place of each tensor. It returns None to fall back to the
lowering on CPU tensors: on overflow, for an unsupported dtype, and for most errors.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from minigrad.onnx_frontend.host import Host, round_to_float32
from minigrad.onnx_frontend.ops import creation, elementwise, indexing, reduction, shape
from minigrad.onnx_frontend.ops.axes import (
    infer_reshape_shape,
    infer_squeeze_shape,
    infer_unsqueeze_shape,
    resolve_slices,
    wrap_axes,
    wrap_axis,
)
from minigrad.onnx_frontend.registry import register_host_implementation

_INTEGER_LIMITS = {torch.int32: 2**31, torch.int64: 2**63}


def _build_host_value(values: Sequence[Any], sizes: Sequence[int], dtype: torch.dtype) -> Host | None:
    """Return `values` rounded to `dtype`, or None if a value is out of range or `dtype` is unsupported."""
    if dtype in _INTEGER_LIMITS:
        limit = _INTEGER_LIMITS[dtype]
        # Symbolic sizes are skipped, since a comparison would add a guard on them.
        if any(type(value) is int and not -limit <= value < limit for value in values):
            return None
    elif dtype == torch.float32:
        if not all(value == 0 or 1e-37 < abs(value) < 1e38 for value in values):
            return None
        values = [round_to_float32(value) for value in values]
    elif dtype not in (torch.bool, torch.float64):
        return None
    return Host(tuple(values), tuple(sizes), dtype)


def _compute_axis_offsets(x: Host) -> list[list[int]]:
    """Return, for each axis, the offset into `x.values` of each index along that axis."""
    return [[i * math.prod(x.shape[axis + 1 :]) for i in range(size)] for axis, size in enumerate(x.shape)]


def _select_elements(x: Host, offsets: list[list[int]], sizes: Sequence[int] | None = None) -> Host:
    """Return the elements at the Cartesian product of the per-axis `offsets`, with shape `sizes` if given."""
    positions = [0]
    for axis in offsets:
        positions = [position + offset for position in positions for offset in axis]
    sizes = [len(axis) for axis in offsets] if sizes is None else sizes
    return Host(tuple([x.values[position] for position in positions]), tuple(sizes), x.dtype)


@register_host_implementation(shape.identity)
def identity(x: Host) -> Host:
    return x


@register_host_implementation(shape.reshape)
def reshape(data: Host, target: Sequence[int], *, allowzero: int = 0) -> Host | None:
    sizes = infer_reshape_shape(data.shape, target, allowzero)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = len(data.values) // -math.prod(sizes)
    is_valid = math.prod(sizes) == len(data.values) and all(size >= 0 for size in sizes)
    return Host(data.values, tuple(sizes), data.dtype) if is_valid else None


@register_host_implementation(shape.squeeze)
def squeeze(data: Host, axes: Sequence[int] | None = None) -> Host:
    return Host(data.values, tuple(infer_squeeze_shape(data.shape, axes)), data.dtype)


@register_host_implementation(shape.unsqueeze)
def unsqueeze(data: Host, axes: Sequence[int]) -> Host:
    return Host(data.values, tuple(infer_unsqueeze_shape(data.shape, axes)), data.dtype)


@register_host_implementation(shape.transpose)
def transpose(data: Host, *, perm: Sequence[int] | None = None) -> Host | None:
    offsets = _compute_axis_offsets(data)
    if perm is None:
        return _select_elements(data, offsets[::-1])
    return (
        _select_elements(data, [offsets[axis] for axis in perm]) if sorted(perm) == list(range(len(offsets))) else None
    )


@register_host_implementation(shape.concat)
def concat(*inputs: Host, axis: int) -> Host | None:
    first = inputs[0]
    if wrap_axis(axis, len(first.shape)) != 0 or any(not x.shape or x.shape[1:] != first.shape[1:] for x in inputs):
        return None
    values = tuple([value for x in inputs for value in x.values])
    return Host(values, (sum([x.shape[0] for x in inputs]), *first.shape[1:]), first.dtype)


@register_host_implementation(shape.slice_)
def slice_(
    data: Host,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Host:
    axis_slices, flipped_axes = resolve_slices(data.shape, starts, ends, axes, steps)
    offsets = [axis[axis_slice] for axis, axis_slice in zip(_compute_axis_offsets(data), axis_slices, strict=True)]
    return _select_elements(
        data,
        [axis_offsets[::-1] if axis in flipped_axes else axis_offsets for axis, axis_offsets in enumerate(offsets)],
    )


@register_host_implementation(indexing.gather)
def gather(data: Host, indices: Host, *, axis: int = 0) -> Host | None:
    axis = wrap_axis(axis, len(data.shape))
    if not all(-data.shape[axis] <= index < data.shape[axis] for index in indices.values):
        return None
    if len(data.shape) == 1:
        return Host(tuple([data.values[index] for index in indices.values]), indices.shape, data.dtype)
    offsets = _compute_axis_offsets(data)
    offsets[axis] = [offsets[axis][index] for index in indices.values]
    return _select_elements(data, offsets, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


@register_host_implementation(creation.constant_of_shape, may_expand=True)
def constant_of_shape(sizes: Sequence[int], *, value: Host = creation.DEFAULT_FILL_VALUE, **_: Any) -> Host | None:
    if any(size < 0 for size in sizes):
        return None
    return Host((value.item(),) * math.prod(sizes), tuple(sizes), value.dtype)


@register_host_implementation(shape.expand, may_expand=True)
def expand(x: Host, sizes: Sequence[int]) -> Host | None:
    if len(x.values) != 1 or len(x.shape) > len(sizes):
        return None
    return constant_of_shape(sizes, value=x)


@register_host_implementation(creation.range_, may_expand=True)
def range_(start: Host, limit: Any, delta: Any, **_: Any) -> Host | None:
    if start.dtype.is_floating_point or delta == 0:
        return None
    values = tuple(range(start.item(), limit, delta))
    return Host(values, (len(values),), start.dtype)


@register_host_implementation(creation.cast)
def cast(x: Host, *, to: torch.dtype, **_: Any) -> Host | None:
    if to == x.dtype:
        return x
    if to == torch.bool:
        return _build_host_value([value != 0 for value in x.values], x.shape, to)
    if to.is_floating_point:
        return _build_host_value([torch.sym_float(value) for value in x.values], x.shape, to)
    if x.dtype in _INTEGER_LIMITS:
        return _build_host_value(x.values, x.shape, to)
    return _build_host_value([torch.sym_int(value) for value in x.values], x.shape, to) if _is_finite(x) else None


@register_host_implementation(reduction.reduce_prod)
def reduce_prod(
    data: Host, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Host | None:
    if len(data.shape) != 1 or data.dtype.is_floating_point or (noop_with_empty_axes and not axes):
        return None
    wrap_axes(axes or (), 1)
    return _build_host_value([math.prod(data.values)], (1,) if keepdims else (), data.dtype)


def _is_finite(x: Host) -> bool:
    return not x.dtype.is_floating_point or all(abs(value) < math.inf for value in x.values)


def _map_elements(function: Callable[..., Any], inputs: Sequence[Host], dtype: torch.dtype) -> Host | None:
    """Apply `function` elementwise, or return None unless the inputs are finite and broadcast trivially.

    Each input must have the result's shape or one element.
    """
    rank = max([len(x.shape) for x in inputs])
    non_scalar_shapes = [x.shape for x in inputs if len(x.values) != 1]
    if any(sizes != non_scalar_shapes[0] for sizes in non_scalar_shapes) or not all(_is_finite(x) for x in inputs):
        return None
    sizes = (1,) * (rank - len(non_scalar_shapes[0])) + non_scalar_shapes[0] if non_scalar_shapes else (1,) * rank
    columns = [x.values * math.prod(sizes) if len(x.values) == 1 else x.values for x in inputs]
    values = [function(*row) for row in zip(*columns, strict=True)]
    return None if any(value is None for value in values) else _build_host_value(values, sizes, dtype)


def _register_elementwise(name: str, function: Callable[..., Any], dtype: torch.dtype | None = None) -> None:
    def implementation(*inputs: Host) -> Host | None:
        return _map_elements(function, inputs, dtype or inputs[0].dtype)

    implementation.__name__ = name.lower()
    register_host_implementation(elementwise.ELEMENTWISE_OPS[name])(implementation)


def _divide_numbers(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    if isinstance(a, (float, torch.SymFloat)):
        return a / b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC_OPS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Ceil": lambda x: math.copysign(math.ceil(x), x),
    "Div": _divide_numbers,
    "Floor": lambda x: math.copysign(math.floor(x), x),
    "Max": lambda *values: max(values),
    "Min": lambda *values: min(values),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sqrt": lambda x: math.sqrt(x) if x >= 0 else None,
    "Sub": operator.sub,
}
_BOOLEAN_OPS: dict[str, Callable[..., Any]] = {
    "And": operator.and_,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Not": operator.not_,
    "Or": operator.or_,
}

for _name, _function in (_ARITHMETIC_OPS | _BOOLEAN_OPS).items():
    _register_elementwise(_name, _function, torch.bool if _name in _BOOLEAN_OPS else None)


@register_host_implementation(elementwise.mod)
def mod(a: Host, b: Host, *, fmod: int = 0) -> Host | None:
    if fmod or a.dtype.is_floating_point:
        return None
    return _map_elements(lambda x, y: None if y == 0 else x % y, (a, b), a.dtype)


@register_host_implementation(elementwise.where)
def where(condition: Host, x: Host, y: Host) -> Host | None:
    return _map_elements(lambda is_true, a, b: a if is_true else b, (condition, x, y), x.dtype)
