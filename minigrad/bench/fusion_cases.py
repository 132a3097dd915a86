"""The catalog's entries for `fuse` and `sapply`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.bench.catalog import EAGER, Functions, OpCalls, bind_arguments
from minigrad.bench.harness import MINIGRAD
from minigrad.bench.inputs import Inputs

NATIVE = "PyTorch's own op"


def _compute_ppo_loss(ratio: Tensor, advantage: Tensor) -> Tensor:
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def _compute_huber_loss(x: Tensor, target: Tensor) -> Tensor:
    error = (x - target).abs()
    return torch.where(error < 1, 0.5 * error * error, error - 0.5)


def _compute_gelu(x: Tensor, bias: Tensor) -> Tensor:
    x = x + bias
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


def _compute_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centered = x - x.mean(-1, keepdim=True)
    return centered * torch.rsqrt((centered * centered).mean(-1, keepdim=True) + 1e-5) * weight + bias


def _compute_softmax(x: Tensor) -> Tensor:
    weights = (x - x.detach().amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


class FusibleFunction(NamedTuple):
    decomposition: Callable[..., Tensor]
    native: Callable[..., Tensor] | None  # the equivalent built-in op
    roles: tuple[str, ...]  # the attribute of `Inputs` for each argument
    pass_count: int  # reads and writes of a full-sized tensor, forward and backward


FUSE_SUITE_FUNCTIONS = ("ppo", "huber", "gelu", "norm")
FUNCTIONS = {
    "ppo": FusibleFunction(_compute_ppo_loss, None, ("probability_ratio", "y"), 8),
    "huber": FusibleFunction(_compute_huber_loss, partial(F.huber_loss, reduction="none"), ("x", "y"), 8),
    "gelu": FusibleFunction(_compute_gelu, lambda x, bias: F.gelu(x + bias), ("x", "bias"), 5),
    "norm": FusibleFunction(
        _compute_layer_norm, lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), ("x", "row", "bias"), 5
    ),
    "softmax": FusibleFunction(_compute_softmax, partial(torch.softmax, dim=-1), ("x",), 5),
    "loss": FusibleFunction(lambda x, target: _compute_huber_loss(x, target).mean(), F.huber_loss, ("x", "y"), 6),
}


def build_fuse(inputs: Inputs, name: str) -> OpCalls:
    decomposition, native, roles, pass_count = FUNCTIONS[name]
    args = [getattr(inputs, role) for role in roles]
    functions = {MINIGRAD: mg.fuse(decomposition), EAGER: decomposition, **({NATIVE: native} if native else {})}
    return OpCalls(bind_arguments(functions, *args), pass_count * args[0].nbytes)


def _draw_lengths(inputs: Inputs, distribution: str) -> Tensor:
    """Return `inputs.count` lengths of at most `inputs.width`: "uniform", or Pareto with exponent 1 and minimum 16."""
    uniform = torch.rand(inputs.count, device=inputs.device)
    return (uniform * inputs.width if distribution == "uniform" else 16 / uniform).clamp(max=inputs.width).long()


def build_ragged_sums(inputs: Inputs) -> OpCalls:
    """The sum of a prefix of each row."""
    columns = torch.arange(inputs.width, device=inputs.device)
    end = torch.randint(inputs.width, (inputs.count,), device=inputs.device)
    functions: Functions = {
        MINIGRAD: partial(mg.sapply, lambda i, x, end: x[i, : end[i]].sum(), range(inputs.count)),
        EAGER: lambda x, end: torch.where(columns < end[:, None], x, 0).sum(1),
    }
    return OpCalls(bind_arguments(functions, inputs.x, end))


def build_ragged_pair_sums(inputs: Inputs, length_distribution: str) -> OpCalls:
    """The sum of a prefix of each row of `x + y`. The byte count is for the forward pass."""
    x, y, end = inputs.x, inputs.y, _draw_lengths(inputs, length_distribution)
    width, device = inputs.width, inputs.device
    functions: Functions = {
        MINIGRAD: partial(mg.sapply, lambda i, x, y, end: (x[i, : end[i]] + y[i, : end[i]]).sum(), range(len(x))),
        EAGER: lambda x, y, end: torch.where(torch.arange(width, device=device) < end[:, None], x + y, 0).sum(1),
    }
    return OpCalls(bind_arguments(functions, x, y, end), (2 * int(end.sum()) + len(x)) * x.itemsize + end.nbytes)


def build_edge_dots(inputs: Inputs) -> OpCalls:
    """The dot product of the two rows that each edge connects, without an `IndexPlan`."""
    x, src, dst = inputs.table, inputs.index, inputs.destination_index
    functions: Functions = {
        MINIGRAD: partial(mg.sapply, lambda i, x, src, dst: (x[src[i]] * x[dst[i]]).sum(), range(len(src))),
        EAGER: lambda x, src, dst: (x.index_select(0, src) * x.index_select(0, dst)).sum(1),
    }
    return OpCalls(bind_arguments(functions, x, src, dst), 3 * x.nbytes + 4 * src.nbytes + 2 * len(src) * x.itemsize)


def build_segment_sums(inputs: Inputs) -> OpCalls:
    """Each segment's sum of squares. minigrad takes the segments' offsets, and the baseline each element's segment."""
    segment_count, lengths = inputs.count, _draw_lengths(inputs, "uniform")
    offsets, segment_ids = F.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    x = inputs.draw_operand(len(segment_ids))
    sum_segments = partial(mg.sapply, lambda i, x, ptr: x[ptr[i] : ptr[i + 1]].square().sum(), range(segment_count))
    functions: Functions = {
        MINIGRAD: lambda x: sum_segments(x, offsets),
        EAGER: lambda x: x.new_zeros(segment_count).index_add(0, segment_ids, x * x),
    }
    return OpCalls(bind_arguments(functions, x), 3 * x.nbytes)


def build_column_arithmetic(inputs: Inputs) -> OpCalls:
    """Arithmetic on each column of two matrices, stacked as rows. The byte count is for the forward pass."""
    functions: Functions = {
        MINIGRAD: partial(mg.sapply, lambda i, x, y: (x[:, i] + y[:, i]) * y[:, i], range(inputs.width)),
        EAGER: lambda x, y: ((x + y) * y).T.contiguous(),
    }
    return OpCalls(bind_arguments(functions, inputs.x, inputs.y), 3 * inputs.x.nbytes)
