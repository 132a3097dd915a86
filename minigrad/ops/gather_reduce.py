"""The primitives of `gather_reduce`, which store nothing per edge except indices and weights.

`gather_reduce` and `edge_dot` are the partial derivatives of one sum over edges `e` and columns `c`,

    sum of  is_extremum[e, c] * weight[e] * a[src[e], c] * b[dst[e], c]

so their gradients, of any order, are again these two. `is_extremum` is 1 for sums and means; for maxima and minima,
see `EdgeList`.
"""

from typing import Any

import torch
from torch import Tensor

from minigrad.aten import composite, cpu
from minigrad.core.dtypes import upcast
from minigrad.core.primitive import Arguments, Gradients, Primitive, PrimitiveFunction
from minigrad.core.router import select_route
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.ops.gather_scatter import scatter

_EDGE_PARAMETERS = (
    "Tensor src, Tensor dst, Tensor? src_groups, Tensor? dst_groups, Tensor? at_src, Tensor? at_dst, Tensor? scale, "
    "bool reverse"
)
_EDGE_END = 2 + len(EdgeList._fields)


class _EdgePrimitive(Primitive):
    """A primitive whose third argument is an `EdgeList`. The registered op takes its fields one by one."""

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = arguments[0], arguments[1], *arguments[2][:-1]
        return self.dispatch_table[select_route(tensors)](*arguments)

    def flatten_arguments(self, arguments: Arguments) -> Arguments:
        return *arguments[:2], *arguments[2], *arguments[3:]

    def unflatten_arguments(self, flat_arguments: Arguments) -> Arguments:
        return *flat_arguments[:2], EdgeList(*flat_arguments[2:_EDGE_END]), *flat_arguments[_EDGE_END:]


class GatherReduce(PrimitiveFunction):
    """Reduce `weight[e] * x[src[e]]` into row `dst[e]` of a `[size, width]` output."""

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Tensor) -> None:
        x, weight, edges, _, reduce = arguments
        ctx.options = x.shape[0], edges.reverse, reduce
        is_extremum = reduce in ("max", "min")
        needs_x = is_extremum or (weight is not None and weight.requires_grad)
        ctx.save_for_backward(x if needs_x else None, weight, output if is_extremum else None, *edges[:-1])

    @staticmethod
    def compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, output, *edge_tensors = ctx.saved_tensors
        row_count, reverse, reduce = ctx.options
        edges, size = EdgeList._make([*edge_tensors, reverse]), grad.shape[0]
        if reduce == "mean":
            ones = edges.dst.new_ones(()).expand(edges.dst.shape)
            degree = scatter(None, ones, edges.dst, edges.dst_groups, (size,), "gather_reduce", 0, "add")
            grad = upcast(grad) / degree.clamp(min=1)[:, None]
        elif output is not None:
            scale = None if weight is None else weight.detach()
            edges = edges._replace(at_src=x.detach(), at_dst=output.detach(), scale=scale)
            tie_count = gather_reduce(torch.ones((), device=x.device).expand(x.shape), None, edges, size, "add")
            # No message equals a NaN output. Dividing by that zero count propagates the NaN, as PyTorch does.
            grad = upcast(grad) / torch.where(output.isnan(), tie_count, tie_count.clamp(min=1))
        return (
            gather_reduce(grad, weight, edges.swap_ends(), row_count, "add") if ctx.needs_input_grad[0] else None,
            edge_dot(x, grad, edges) if ctx.needs_input_grad[1] else None,
        )


gather_reduce = _EdgePrimitive(
    f"propagate(Tensor x, Tensor? weight, {_EDGE_PARAMETERS}, SymInt size, str reduce) -> Tensor",
    function=GatherReduce,
    differentiable_count=2,
    launcher="minigrad.kernels.indexing.gather_reduce:launch_gather_reduce",
    reference=composite.gather_reduce,
    fake=lambda x, weight, edges, size, reduce: x.new_empty(size, x.shape[1]),
    cpu=cpu.gather_reduce,
    cpu_supports_autograd=cpu.gather_reduce_supports_autograd,
)


class EdgeDot(PrimitiveFunction):
    """The dot product of `a[src[e]]` and `b[dst[e]]` for each edge `e`."""

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Tensor) -> None:
        a, b, edges = arguments
        ctx.save_for_backward(a, b, *edges[:-1])
        ctx.reverse = edges.reverse

    @staticmethod
    def compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
        a, b, *edge_tensors = ctx.saved_tensors
        edges = EdgeList._make([*edge_tensors, ctx.reverse])
        return (
            gather_reduce(b, grad, edges.swap_ends(), a.shape[0], "add") if ctx.needs_input_grad[0] else None,
            gather_reduce(a, grad, edges, b.shape[0], "add") if ctx.needs_input_grad[1] else None,
        )


edge_dot = _EdgePrimitive(
    f"edge_dot(Tensor a, Tensor b, {_EDGE_PARAMETERS}) -> Tensor",
    function=EdgeDot,
    differentiable_count=2,
    launcher="minigrad.kernels.indexing.gather_reduce:launch_edge_dot",
    reference=composite.edge_dot,
    fake=lambda a, b, edges: a.new_empty(edges.src.shape),
    cpu=cpu.edge_dot,
)
