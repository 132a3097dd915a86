"""Ops that create a tensor from host values or convert its dtype."""

import math
from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.host import Context, Host
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.registry import Ints, Number, OnHost, Shaped, op
from minigrad.onnx_frontend.tensors import format_dtype

DEFAULT_FILL_VALUE = Host((0.0,), (1,), torch.float32)


@op("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Host = DEFAULT_FILL_VALUE, ctx: Context) -> Tensor:
    return ctx.full(shape, value.item(), value.dtype)


# `saturate` and `round_mode` apply only to the 8-bit float types, which are unsupported.
@op("Cast", since=6)
def cast(x: Tensor, *, to: torch.dtype, saturate: int = 1, round_mode: str = "up", ctx: Context) -> Tensor:
    return x.to(ctx.dtype(to))


@op("CastLike")
def cast_like(x: Tensor, like: Shaped, *, saturate: int = 1, round_mode: str = "up", ctx: Context) -> Tensor:
    return x.to(ctx.dtype(like.dtype))


@op("BitCast")
def bit_cast(x: Tensor, *, to: torch.dtype, ctx: Context) -> Tensor:
    if x.dtype.itemsize != to.itemsize:
        raise TypeError(f"cannot bitcast {format_dtype(x.dtype)} to {format_dtype(to)}: their bit widths differ")
    return x.view(to).to(ctx.dtype(to))


@op("EyeLike")
def eye_like(like: Shaped, *, dtype: torch.dtype | None = None, k: int = 0, ctx: Context) -> Tensor:
    if len(like.shape) != 2:
        raise ValueError(f"expected a matrix, got shape {list(like.shape)}")
    rows, columns = (torch.arange(size, device=ctx.device) for size in like.shape)
    return (rows.unsqueeze(1) + k == columns).to(ctx.dtype(dtype or like.dtype))


@op("OneHot", since=9, kernels=True)
def one_hot_without_negatives(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = wrap_axis(axis, indices.ndim + 1)
    classes = torch.arange(int(depth), device=indices.device).reshape([-1] + [1] * (indices.ndim - axis))
    off_value, on_value = values.reshape(2)
    return mg.where(indices.long().unsqueeze(axis) == classes, on_value, off_value)


@op("OneHot", since=11, kernels=True)
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    int_indices = indices.long()
    return one_hot_without_negatives(int_indices + (int_indices < 0) * int(depth), depth, values, axis=axis)


@op("Range")
def range_(start: OnHost, limit: Number, delta: Number, *, stash_type: Literal[1] = 1, ctx: Context) -> Tensor:
    first = start.item()
    if delta == 0:
        raise ValueError("delta must not be 0")
    if not start.dtype.is_floating_point:
        count = max(-((first - limit) // delta), 0)
        return torch.arange(first, first + count * delta, delta, dtype=start.dtype, device=ctx.device)
    # Divide in the inputs' precision: a range of 0.3 with delta 0.1 has 3 elements in float32, but 4 in float64.
    compute_dtype = torch.promote_types(start.dtype, torch.float32)
    span, step = Host((limit - first, delta), (2,), compute_dtype).to_tensor()
    steps = torch.arange(max(math.ceil((span / step).item()), 0), dtype=compute_dtype, device=ctx.device)
    return (first + steps * delta).to(ctx.dtype(start.dtype))
