"""The options that embeddings add to a row gather: `scale_grad_by_freq`, `sparse` and `max_norm`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from minigrad.core.dtypes import upcast
from minigrad.core.private import is_exporting, is_transform_active
from minigrad.core.router import Route, select_route
from minigrad.ops.gather_scatter import NO_PADDING_IDX, gather, scatter


def _gather_rows(weight: Tensor, index: Tensor) -> Tensor:
    return gather(weight, index, None, "embedding", 0, NO_PADDING_IDX)


def _sum_rows(values: Tensor, index: Tensor, groups: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    return scatter(None, values, index, groups, shape, "embedding", 0, "add")


class DivideGradient(torch.autograd.Function):
    """The identity on `weight`, with row `i` of its gradient divided by `counts[i]`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, counts: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (upcast(grad) / ctx.saved_tensors[0].clamp(min=1)[:, None]).to(grad.dtype), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Tensor:
        return tangent.view_as(tangent)


@torch.library.custom_op("minigrad::divide_gradient", mutates_args=())
def _divide_gradient_op(weight: Tensor, counts: Tensor) -> Tensor:
    """`DivideGradient` for tracers: an exported program keeps a registered op's gradient, but not a Function's."""
    return weight.clone()


_divide_gradient_op.register_fake(lambda weight, counts: torch.empty_like(weight))
_divide_gradient_op.register_autograd(DivideGradient.backward, setup_context=DivideGradient.setup_context)


def scale_gradient_by_frequency(weight: Tensor, index: Tensor, groups: Tensor | None) -> Tensor:
    """Return `weight`, with each row's gradient divided by the number of times that `index` holds the row."""
    divide_gradient = _divide_gradient_op if select_route((weight,)) is Route.TRACED else DivideGradient.apply
    return divide_gradient(weight, _sum_rows(torch.ones_like(index), index, groups, (weight.shape[0],)))


def _compute_sparse_gradient(
    grad: Tensor, index: Tensor, row_count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """Return a coalesced COO gradient for the rows in `index`. Counting them synchronizes with the GPU."""
    rows, inverse, counts = index.unique(return_inverse=True, return_counts=True)
    values = _sum_rows(grad, inverse, None, (len(rows), grad.shape[-1]))
    if scale_grad_by_freq:
        values = (upcast(values) / counts[:, None]).to(grad.dtype)
    if padding_idx != NO_PADDING_IDX:
        (retained,) = (rows != padding_idx).nonzero(as_tuple=True)
        rows, values = rows[retained], values[retained]
    shape = row_count, grad.shape[-1]
    return torch.sparse_coo_tensor(rows[None].long(), values, shape, is_coalesced=True, check_invariants=False)


# The number of rows depends on the data, but is no part of a sparse tensor's metadata, so a tracer need not know it.
_sparse_gradient_op = torch.library.custom_op(
    "minigrad::sparse_gradient",
    _compute_sparse_gradient,
    mutates_args=(),
    schema="(Tensor grad, Tensor index, SymInt row_count, SymInt frozen, bool by_frequency) -> Tensor",
)


@_sparse_gradient_op.register_fake
def _create_fake_sparse_gradient(grad: Tensor, index: Tensor, row_count: int, *_: Any) -> Tensor:
    rows, values = index.new_empty(1, 0, dtype=torch.int64), grad.new_empty(0, grad.shape[-1])
    return torch.sparse_coo_tensor(rows, values, (row_count, grad.shape[-1]), check_invariants=False)


class SparseEmbedding(torch.autograd.Function):
    """`weight[index]`, with a sparse gradient that holds each gathered row once, in ascending order."""

    @staticmethod
    def save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
        weight, index, padding_idx, scale_grad_by_freq = inputs
        ctx.save_for_backward(index)
        ctx.options = weight.shape[0], padding_idx, scale_grad_by_freq

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        SparseEmbedding.save_context(ctx, inputs)
        return _gather_rows(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        compute_gradient = _sparse_gradient_op if select_route((grad,)) is Route.TRACED else _compute_sparse_gradient
        return compute_gradient(grad, *ctx.saved_tensors, *ctx.options), None, None, None


# Dynamo cannot trace a Function that returns a sparse gradient, but leaves a registered op's gradient to AOTAutograd.
_sparse_embedding_op = torch.library.custom_op(
    "minigrad::sparse_embedding",
    lambda weight, index, *_: _gather_rows(weight, index),
    mutates_args=(),
    schema="(Tensor weight, Tensor index, SymInt frozen, bool by_frequency) -> Tensor",
)
_sparse_embedding_op.register_fake(lambda weight, index, *_: weight.new_empty(*index.shape, weight.shape[1]))
_sparse_embedding_op.register_autograd(SparseEmbedding.backward, setup_context=SparseEmbedding.save_context)


def supports_sparse_gradient() -> bool:
    """Return whether a gradient may be sparse: under `torch.func` and `torch.export` it is dense."""
    return not is_transform_active() and not is_exporting()


def sparse_embedding(weight: Tensor, index: Tensor, padding_idx: int, scale_grad_by_freq: bool) -> Tensor:
    """Apply `SparseEmbedding`, or under `torch.compile` its registered form."""
    apply = _sparse_embedding_op if is_compiling() else SparseEmbedding.apply
    return apply(weight, index, padding_idx, scale_grad_by_freq)


@torch.no_grad()
def renormalize_rows(weight: Tensor, index: Tensor, max_norm: float, norm_type: float) -> None:
    """Rescale in place each row of `weight` that is in `index` and has a norm above `max_norm`."""
    if index.numel() > weight.shape[0]:  # the whole table is then smaller than the gathered rows
        is_used = _sum_rows(torch.ones_like(index), index, None, (weight.shape[0],))[:, None] > 0
        norm_dtype = torch.promote_types(weight.dtype, torch.float32)
        norms = torch.linalg.vector_norm(weight.detach(), norm_type, dim=-1, keepdim=True, dtype=norm_dtype)
        weight.detach().mul_(torch.where(is_used & (norms > max_norm), max_norm / (norms + 1e-7), 1))
        return
    rows = upcast(_gather_rows(weight, index))
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    # A CUDA graph replay in checked mode continues after an index error. The gather has then read row 0.
    index = index.masked_fill((index < 0) | (index >= weight.shape[0]), 0)
    # Duplicates write equal values, so their order does not matter.
    weight.detach()[index] = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(weight.dtype)
