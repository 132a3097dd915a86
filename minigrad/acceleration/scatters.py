"""Overrides of ATen's scatter ops, on the deterministic segmented reduction.

A reduction whose rounding depends on the order of accumulation is overridden at any size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minigrad.acceleration import eligibility, private, subscripts
from minigrad.acceleration.eligibility import (
    FLOAT_DTYPES,
    INVALID_ARGUMENTS,
    NO_ACCUMULATION,
    NUMERIC_DTYPES,
    ORDER_INDEPENDENT,
    UNSUPPORTED_LAYOUT,
    FallbackRequired,
)
from minigrad.core.dtypes import upcast
from minigrad.core.lazy import LazyModule
from minigrad.kernels.runtime.index_errors import is_checked_mode

_kernels = LazyModule("minigrad.kernels.indexing.scatter")


@dataclass(slots=True)
class ScatterCall:
    """The checked arguments of a scatter op, as `launch_scatter` takes them."""

    values: Tensor
    index: Tensor
    op_name: str
    dim: int
    reduce: str
    include_self: bool = True
    alpha: float = 1

    def scale_values(self, values: Tensor) -> Tensor:
        return values if self.alpha == 1 else upcast(values) * self.alpha

    def run_in_place(self, x: Tensor) -> Tensor:
        values, index = eligibility.resolve_overlaps(x, self.values, self.index)
        _kernels.launch_scatter_in_place(
            _view_at_least_1d(x),
            self.scale_values(values),
            index,
            self.op_name,
            self.dim,
            self.reduce,
            self.include_self,
        )
        return x

    def run_out_of_place(self, x: Tensor) -> Tensor:
        if not self.include_self or not x.ndim:
            return self.run_in_place(x.clone(memory_format=torch.contiguous_format))
        values = self.scale_values(self.values)
        return _kernels.launch_scatter(x, values, self.index, None, x.shape, self.op_name, self.dim, self.reduce)


def _view_at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.view(1)


def _check_scatter_operands(
    x: Tensor, index: Tensor, values: Tensor, supported_dtypes: frozenset[torch.dtype] = FLOAT_DTYPES
) -> None:
    if x.dtype not in supported_dtypes and x.dtype in eligibility.INTEGER_DTYPES:
        raise FallbackRequired(ORDER_INDEPENDENT)
    eligibility.check_operands(x, index, supported_dtypes)
    if values.dtype != x.dtype or values.device != x.device:
        raise FallbackRequired(INVALID_ARGUMENTS)


def _translate_reduction(aten_name: str, kernel_names: dict[str, str]) -> str:
    if aten_name not in kernel_names:
        raise FallbackRequired(ORDER_INDEPENDENT if aten_name in ("amax", "amin") else INVALID_ARGUMENTS)
    return kernel_names[aten_name]


def _parse_row_scatter(
    op_name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool, alpha: float = 1
) -> ScatterCall:
    """Parse an op whose `index` has one entry for each slice of `source` along `dim`."""
    _check_scatter_operands(x, index, source)
    dim, shape = eligibility.normalize_dim(x, dim), x.shape
    if index.ndim > 1 or source.ndim != x.ndim:
        raise FallbackRequired(INVALID_ARGUMENTS)
    source = _view_at_least_1d(source)
    if source.shape != (*shape[:dim], index.numel(), *shape[dim + 1 :]):
        raise FallbackRequired(INVALID_ARGUMENTS)
    return ScatterCall(source, _view_at_least_1d(index), op_name, dim, reduce, include_self, alpha)


def _parse_element_scatter(
    op_name: str, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> ScatterCall:
    """Parse an op whose `index` has one entry for each element that it reads from `src`."""
    _check_scatter_operands(x, index, src)
    dim, index, src = eligibility.normalize_dim(x, dim), _view_at_least_1d(index), _view_at_least_1d(src)
    index_shape = index.shape
    if not eligibility.is_within_shape(index_shape, _view_at_least_1d(x).shape, dim):
        raise FallbackRequired(INVALID_ARGUMENTS)
    # No two values then share a destination, as in the gradient of `logits.gather(1, labels[:, None])`.
    if index_shape[dim] == 1 and not is_checked_mode():
        raise FallbackRequired(ORDER_INDEPENDENT)
    if src.shape != index_shape:
        if not eligibility.is_within_shape(index_shape, src.shape):
            raise FallbackRequired(INVALID_ARGUMENTS)
        src = src.as_strided(index_shape, src.stride())
    return ScatterCall(src, index, op_name, dim, reduce, include_self)


def parse_index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> ScatterCall:
    if isinstance(alpha, complex):
        raise FallbackRequired(INVALID_ARGUMENTS)
    return _parse_row_scatter("index_add", x, dim, index, source, "add", True, alpha)


def parse_index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> ScatterCall:
    reduce = _translate_reduction(reduce, {"mean": "mean", "prod": "mul"})
    return _parse_row_scatter("index_reduce", x, dim, index, source, reduce, include_self)


def parse_scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> ScatterCall:
    return _parse_element_scatter("scatter_add", x, dim, index, src, "add")


def parse_scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> ScatterCall:
    reduce = _translate_reduction(reduce, {"sum": "add", "mean": "mean", "prod": "mul"})
    return _parse_element_scatter("scatter_reduce", x, dim, index, src, reduce, include_self)


def parse_scatter(x: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str) -> ScatterCall:
    reduce = _translate_reduction(reduce, {"add": "add", "multiply": "mul"})
    return _parse_element_scatter("scatter_reduce", x, dim, index, src, reduce)


def _build_variants(
    parse_call: Callable[..., ScatterCall], functional_name: str, in_place_name: str, out_name: str
) -> dict[str, Callable[..., Tensor]]:
    """Return the overrides of an op's functional, in-place and `out=` variants, by ATen overload name."""

    def run_functional(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return parse_call(x, *args, **kwargs).run_out_of_place(x)

    def run_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return parse_call(x, *args, **kwargs).run_in_place(x)

    def run_with_out(x: Tensor, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        call = parse_call(x, *args, **kwargs)
        if out is x:
            return call.run_in_place(x)
        eligibility.check_out_argument(out, x, call.values, call.index)
        result = call.run_out_of_place(x)
        return (out if out.numel() else out.resize_(x.shape)).copy_(result)

    return {functional_name: run_functional, in_place_name: run_in_place, out_name: run_with_out}


def run_index_put_(
    x: Tensor, optional_indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    """Integer dtypes are overridden too, for speed: PyTorch accumulates the duplicates of a row serially."""
    if not accumulate:
        raise FallbackRequired(NO_ACCUMULATION)
    subscript = subscripts.upload_cpu_indices(x, subscripts.parse_subscript(x, optional_indices))
    indexed_dims, indices, output_dim, output_shape = subscript
    if not values.ndim and values.is_cpu:
        values = values.to(x.device)
    for index in indices:
        _check_scatter_operands(x, index, values, NUMERIC_DTYPES)
    values, index, *_ = eligibility.resolve_overlaps(x, values, *indices)
    if values.shape != output_shape:
        try:
            values = values.expand(output_shape)
        except RuntimeError:
            raise FallbackRequired(INVALID_ARGUMENTS) from None
    if len(indexed_dims) == 1:
        _kernels.launch_scatter_in_place(x, values, index, "x[index]", output_dim, "add", True)
    else:
        values = values.movedim(tuple(range(output_dim, output_dim + index.ndim)), tuple(range(index.ndim)))
        target = subscript.move_indexed_dims_first(x)
        _kernels.launch_scatter_in_place(target, values, subscript.stack_indices(), "x[i, j]", 0, "add", True)
    return x


def run_put_(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`put_` also computes the gradient of `take`."""
    if not accumulate:
        raise FallbackRequired(NO_ACCUMULATION)
    _check_scatter_operands(x, index, source)
    if index.dtype != torch.int64 or source.numel() != index.numel():
        raise FallbackRequired(INVALID_ARGUMENTS)
    if not x.is_contiguous():
        raise FallbackRequired(UNSUPPORTED_LAYOUT)
    source, index = eligibility.resolve_overlaps(x, source, index)
    _kernels.launch_scatter_in_place(x.view(-1), source.reshape(index.shape), index, "put", 0, "add", True)
    return x


def run_embedding_dense_backward(
    grad_output: Tensor, index: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    eligibility.check_operands(grad_output, index, FLOAT_DTYPES)
    shape = grad_output.shape
    if not shape or shape[:-1] != index.shape or num_weights <= 0:
        raise FallbackRequired(INVALID_ARGUMENTS)
    reduce = "mean" if scale_grad_by_freq else "add"
    weight_shape = num_weights, shape[-1]
    grad_weight = _kernels.launch_scatter(None, grad_output, index, None, weight_shape, "embedding", 0, reduce)
    if 0 <= padding_idx < num_weights:
        grad_weight[padding_idx].zero_()
    return grad_weight


SCATTER_OVERRIDES: dict[str, Callable[..., Tensor]] = {
    **_build_variants(parse_index_add, "index_add", "index_add_", "index_add.out"),
    **_build_variants(parse_index_reduce, "index_reduce", "index_reduce_", "index_reduce.out"),
    **_build_variants(parse_scatter_add, "scatter_add", "scatter_add_", "scatter_add.out"),
    **_build_variants(parse_scatter_reduce, "scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"),
    **_build_variants(parse_scatter, "scatter.reduce", "scatter_.reduce", "scatter.reduce_out"),
    private.INDEX_PUT_OP_NAME: run_index_put_,
    "put_": run_put_,
    "embedding_dense_backward": run_embedding_dense_backward,
}
