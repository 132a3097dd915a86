"""Split and join along one dimension, each the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigrad.aten import composite
from minigrad.core.lazy import LazyModule
from minigrad.core.private import get_fast_apply
from minigrad.core.router import build_dispatch_table, select_gradient_route

# The lengths of consecutive ranges that cover a dimension. A negative length is a gap, which a split skips and a join
# fills with zeros.
Lengths = tuple[int, ...]

_kernels = LazyModule("minigrad.kernels.indexing.slices")


class Split(torch.autograd.Function):
    """Return a contiguous copy of each range of `x` along `dim` that is not a gap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lengths: Lengths, dim: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.options = lengths, dim
        return _kernels.launch_split(x, lengths, dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        lengths, dim = ctx.options
        remaining_grads = iter(grads)
        parts, join_lengths = [], []
        for length in lengths:
            if length >= 0 and (grad := next(remaining_grads)) is not None:
                parts.append(grad)
                join_lengths.append(length)
            elif length:  # an output without a gradient becomes a gap, unless it is empty
                join_lengths.append(-abs(length))
        if not parts:
            return None, None, None
        return JOIN_DISPATCH[select_gradient_route(parts)](parts, tuple(join_lengths), dim), None, None


class Join(torch.autograd.Function):
    """Concatenate `parts` along `dim`, with zeros in the gaps."""

    @staticmethod
    def forward(ctx: Any, lengths: Lengths, dim: int, *parts: Tensor) -> Tensor:
        ctx.options = lengths, dim
        return _kernels.launch_join(parts, lengths, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *SPLIT_DISPATCH[select_gradient_route((grad,))](grad, *ctx.options)


def _join_with_grad(parts: Sequence[Tensor], lengths: Lengths, dim: int) -> Tensor:
    return Join.apply(lengths, dim, *parts)


SPLIT_DISPATCH = build_dispatch_table(
    launcher="minigrad.kernels.indexing.slices:launch_split",
    launcher_with_grad=get_fast_apply(Split),
    reference=composite.split,
)
JOIN_DISPATCH = build_dispatch_table(
    launcher="minigrad.kernels.indexing.slices:launch_join",
    launcher_with_grad=_join_with_grad,
    reference=composite.join,
)
