"""Reductions and cumulative ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.arithmetic import to_floating_point
from minigrad.onnx_frontend.ops.axes import wrap_axes, wrap_axis
from minigrad.onnx_frontend.registry import Ints, Number, op

Reducer = Callable[[Tensor, list[int]], Tensor]
"""Reduces the given axes, of which there is at least one, and keeps them with size 1."""


def _register_lowering(name: str, lowering: Callable[..., Tensor]) -> Callable[..., Tensor]:
    lowering.__name__ = name.lower()  # the function's name in the generated source
    return op(name)(lowering)


def _register_reduction(name: str, reducer: Reducer) -> Callable[..., Tensor]:
    def lowering(data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        dims = wrap_axes(axes or (() if noop_with_empty_axes else range(data.ndim)), data.ndim)
        if not dims:
            # Reduce over a new axis of size 1, which is not the identity for ops such as ReduceL1.
            return reducer(data.unsqueeze(0), [0]).squeeze(0).to(data.dtype)
        result = reducer(data, dims).to(data.dtype)
        return result if keepdims else result.squeeze(dims)

    return _register_lowering(name, lowering)


def _compute_sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True)


def _compute_product(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x


def _compute_extremum(x: Tensor, dims: list[int], largest: bool) -> Tensor:
    """Return the maximum or minimum. An empty reduction, which PyTorch rejects, gives the identity element."""
    if all(x.shape[dim] != 0 for dim in dims):
        return x.amax(dims, keepdim=True) if largest else x.amin(dims, keepdim=True)
    if x.is_floating_point():
        low, high = -torch.inf, torch.inf
    else:
        low, high = (False, True) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.new_full([1 if dim in dims else size for dim, size in enumerate(x.shape)], low if largest else high)


reduce_sum = _register_reduction("ReduceSum", _compute_sum)
_register_reduction("ReduceMean", lambda x, dims: to_floating_point(x).mean(dims, keepdim=True))
reduce_prod = _register_reduction("ReduceProd", _compute_product)
_register_reduction("ReduceMax", lambda x, dims: _compute_extremum(x, dims, largest=True))
_register_reduction("ReduceMin", lambda x, dims: _compute_extremum(x, dims, largest=False))
_register_reduction("ReduceL1", lambda x, dims: _compute_sum(x.abs(), dims))
_register_reduction("ReduceL2", lambda x, dims: torch.linalg.vector_norm(to_floating_point(x), 2, dims, keepdim=True))
_register_reduction("ReduceSumSquare", lambda x, dims: _compute_sum(upcast(x).square(), dims))
_register_reduction("ReduceLogSum", lambda x, dims: _compute_sum(upcast(to_floating_point(x)), dims).log())
_register_reduction("ReduceLogSumExp", lambda x, dims: upcast(to_floating_point(x)).logsumexp(dims, keepdim=True))


def _register_arg_reduction(name: str, find_index: Callable[..., Tensor]) -> None:
    def lowering(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return data.shape[axis] - 1 - find_index(data.flip(axis), axis, bool(keepdims))
        return find_index(data, axis, bool(keepdims))

    _register_lowering(name, lowering)


def _register_cumulative_op(name: str, accumulate: Callable[..., Tensor], identity: int) -> None:
    def lowering(x: Tensor, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = wrap_axis(axis, x.ndim)
        values = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis] != 0:
            start = torch.full_like(values.narrow(axis, 0, 1), identity)
            values = torch.cat([start, values.narrow(axis, 0, x.shape[axis] - 1)], axis)
        totals = accumulate(upcast(values), axis).to(x.dtype)
        return totals.flip(axis) if reverse else totals

    _register_lowering(name, lowering)


_register_arg_reduction("ArgMax", torch.argmax)
_register_arg_reduction("ArgMin", torch.argmin)
_register_cumulative_op("CumSum", torch.cumsum, 0)
_register_cumulative_op("CumProd", torch.cumprod, 1)


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return upcast(x).logcumsumexp(wrap_axis(axis, x.ndim)).to(x.dtype)
