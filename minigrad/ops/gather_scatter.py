"""The gather and scatter primitives, each the other's gradient.

Every indexing op is one of these two. `op_name` selects its row of `INDEX_RULES` in `kernels/runtime/address.py`.
`groups` is the index sorted by row (see `kernels/segment/grouping.py`), or None to let the scatter sort it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigrad.aten import composite, cpu
from minigrad.core.dtypes import upcast
from minigrad.core.lazy import LazyModule
from minigrad.core.primitive import Arguments, Gradients, Primitive, PrimitiveFunction
from minigrad.core.router import KERNEL_ROUTES, select_gradient_route
from minigrad.kernels.runtime.address import check_values_shape, resolve_address

NO_PADDING_IDX = -1

_scatter_kernels = LazyModule("minigrad.kernels.indexing.scatter")


def group_index(index: Tensor, shape: Sequence[int], op_name: str, dim: int) -> Tensor | None:
    """Return the `groups` of `index`, for several scatters into data of `shape`; None if the kernels cannot run."""
    if select_gradient_route((index,)) not in KERNEL_ROUTES:
        return None
    return _scatter_kernels.group_index(index, tuple(shape), op_name, dim)


def _create_fake_gather(
    x: Tensor, index: Tensor, groups: Tensor | None, op_name: str, dim: int, padding_idx: int
) -> Tensor:
    return x.new_empty(resolve_address(op_name, dim, x.shape, index.shape, index.dtype).values_shape)


class Gather(PrimitiveFunction):
    """Read `x` at `index`. Row `padding_idx`, unless it is `NO_PADDING_IDX`, gets no gradient."""

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Tensor) -> None:
        x, index, groups, op_name, dim, padding_idx = arguments
        ctx.save_for_backward(index, groups)
        ctx.options = x.shape, op_name, dim, padding_idx

    @staticmethod
    def compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
        index, groups = ctx.saved_tensors
        shape, op_name, dim, padding_idx = ctx.options
        x_grad = scatter(None, grad, index, groups, shape, op_name, dim, "add")
        if padding_idx != NO_PADDING_IDX:
            x_grad[padding_idx].zero_()
        return (x_grad,)


gather = Primitive(
    "gather(Tensor x, Tensor index, Tensor? groups, str op, SymInt dim, SymInt frozen) -> Tensor",
    function=Gather,
    differentiable_count=1,
    launcher="minigrad.kernels.indexing.gather:launch_gather",
    reference=composite.gather,
    fake=_create_fake_gather,
    cpu=cpu.gather,
    cpu_supports_autograd=cpu.gather_supports_autograd,
)


def _create_fake_scatter(
    x: Tensor | None,
    updates: Tensor,
    index: Tensor,
    groups: Tensor | None,
    shape: Sequence[int],
    op_name: str,
    dim: int,
    reduce: str,
) -> Tensor:
    check_values_shape(resolve_address(op_name, dim, shape, index.shape, index.dtype), updates.shape)
    return (updates if x is None else x).new_empty(shape)


class Scatter(PrimitiveFunction):
    """Reduce `updates` into a copy of `x` at `index`. If `x` is None, sum them into zeros of `shape`."""

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Tensor) -> None:
        x, updates, index, groups, shape, op_name, dim, reduce = arguments
        ctx.options = shape, op_name, dim, reduce
        values = (x, updates, output) if reduce in ("max", "min") else (x, updates) if reduce == "mul" else ()
        ctx.save_for_backward(index, groups, *values)

    @staticmethod
    def compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
        index, groups, *values = ctx.saved_tensors
        shape, op_name, dim, reduce = ctx.options
        needs_grad = ctx.needs_input_grad
        indexer = _Indexer(index, groups, shape, op_name, dim)
        x_grad: Tensor | None
        if reduce in ("add", "mean"):
            x_grad = grad if reduce == "add" else _divide_by_term_count(indexer, grad)
            updates_grad = indexer.gather(x_grad) if needs_grad[1] else None
        elif reduce == "none":
            x_grad, updates_grad = _compute_overwrite_gradients(indexer, grad, needs_grad)
        elif reduce == "mul":
            x_grad, updates_grad = _compute_product_gradients(indexer, grad, *values)
        else:
            x_grad, updates_grad = _compute_extremum_gradients(indexer, grad, *values)
        return x_grad if needs_grad[0] else None, updates_grad


scatter = Primitive(
    "scatter(Tensor? x, Tensor updates, Tensor index, Tensor? groups, SymInt[] shape, str op, SymInt dim, str reduce)"
    " -> Tensor",
    function=Scatter,
    differentiable_count=2,
    launcher="minigrad.kernels.indexing.scatter:launch_scatter",
    reference=composite.scatter,
    fake=_create_fake_scatter,
    cpu=cpu.scatter,
    cpu_supports_autograd=cpu.scatter_supports_autograd,
)


class _Indexer(NamedTuple):
    """Gathers and scatters at the index of one scatter call, from which that call's gradients are built."""

    indices: Tensor
    groups: Tensor | None
    shape: Sequence[int]
    op_name: str
    dim: int

    def gather(self, data: Tensor) -> Tensor:
        return gather(data, self.indices, self.groups, self.op_name, self.dim, NO_PADDING_IDX)

    def scatter(self, data: Tensor, values: Tensor, reduce: str = "add") -> Tensor:
        return scatter(data, values, self.indices, self.groups, data.shape, self.op_name, self.dim, reduce)

    def compute_per_row_shapes(self) -> tuple[list[int], list[int]]:
        """Return the shapes of the data and the values with one element per row, which suffice for counting rows."""
        address = resolve_address(self.op_name, self.dim, self.shape, self.indices.shape, self.indices.dtype)
        column_dims = [d for d, i in zip(address.data_dims, address.index_dims, strict=True) if i is None]
        return (
            [1 if d in column_dims else size for d, size in enumerate(self.shape)],
            [1 if i is None else size for size, i in zip(address.values_shape, address.index_dims, strict=True)],
        )


def _compute_overwrite_gradients(indexer: _Indexer, grad: Tensor, needs_grad: Sequence[bool]) -> Gradients:
    """Each row's gradient goes to its last update, or to `x` if it has none."""
    data_shape, values_shape = indexer.compute_per_row_shapes()
    positions = torch.arange(math.prod(values_shape), device=grad.device).view(values_shape)
    last_writer = indexer.scatter(positions.new_full((), -1).expand(data_shape), positions, "none")
    return (
        torch.where(last_writer < 0, grad, 0) if needs_grad[0] else None,
        torch.where(indexer.gather(last_writer) == positions, indexer.gather(grad), 0) if needs_grad[1] else None,
    )


def _divide_by_term_count(indexer: _Indexer, grad: Tensor) -> Tensor:
    """Return the gradient of each term of a mean. The row of `x` counts as one term."""
    data_shape, values_shape = indexer.compute_per_row_shapes()
    one = torch.ones((), dtype=torch.int64, device=grad.device)
    return (upcast(grad) / indexer.scatter(one.expand(data_shape), one.expand(values_shape))).to(grad.dtype)


def _compute_extremum_gradients(
    indexer: _Indexer, grad: Tensor, x: Tensor, updates: Tensor, output: Tensor
) -> Gradients:
    """The gradient is divided equally among the elements that equal the maximum or minimum."""
    x_is_extremum, update_is_extremum = x == output, updates == indexer.gather(output.detach())
    grad_per_tie = (upcast(grad) / indexer.scatter(x_is_extremum.int(), update_is_extremum.int())).to(grad.dtype)
    return grad_per_tie * x_is_extremum, indexer.gather(grad_per_tie) * update_is_extremum


def _compute_product_gradients(indexer: _Indexer, grad: Tensor, x: Tensor, updates: Tensor) -> Gradients:
    """Each factor's gradient is the product of the other factors: that of the nonzero ones, times their zeros.

    float64 keeps the whole product in range whenever the product of the others is. A single zero enters as a tensor,
    not as a constant, which makes second derivatives correct at zeros too.
    """
    factors = (x.double(), updates.double())
    is_zero = [factor == 0 for factor in factors]
    nonzero = [torch.where(mask, 1, factor) for mask, factor in zip(is_zero, factors, strict=True)]
    zeros = [torch.where(mask, factor, 0) for mask, factor in zip(is_zero, factors, strict=True)]
    row_totals = [
        grad * indexer.scatter(nonzero[0], nonzero[1], "mul"),
        indexer.scatter(is_zero[0].int(), is_zero[1].int()),
        indexer.scatter(zeros[0], zeros[1]),
    ]

    def multiply_other_factors(operand: int, product: Tensor, zero_count: Tensor, zero_sum: Tensor) -> Tensor:
        other_zero_count = zero_count - is_zero[operand].int()
        single_zero = torch.where(other_zero_count == 1, zero_sum - zeros[operand], 0)
        return (product / nonzero[operand] * torch.where(other_zero_count == 0, 1, single_zero)).to(grad.dtype)

    return multiply_other_factors(0, *row_totals), multiply_other_factors(1, *map(indexer.gather, row_totals))
