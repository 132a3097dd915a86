"""Ops that sort or select elements by value. Most of their output sizes depend on the data."""

import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.indexing import take
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.registry import Number, op


@op("TopK", outputs=2)
def top_k(x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Ties are ordered by index, which `torch.topk` does not guarantee. `sorted=0` permits any order."""
    size = x.shape[wrap_axis(axis, x.ndim)]
    if not 0 <= k <= size:
        raise ValueError(f"k must be from 0 to {size}, got {k}")
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k).contiguous(), indices.narrow(axis, 0, k).contiguous()


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@op("Compress", kernels=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ValueError(f"the condition must be a vector, got shape {list(condition.shape)}")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, wrap_axis(axis, x.ndim))
    return take(x, condition[: x.shape[axis]].nonzero()[:, 0], axis)


@op("Unique", outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, wrap_axis(axis, x.ndim))
    unique_dim = None if x.ndim == 1 else axis
    _, inverse, counts = torch.unique(upcast(x.detach()), return_inverse=True, return_counts=True, dim=unique_dim)
    positions = torch.arange(x.shape[axis], device=x.device)
    first_indices = mg.scatter_rows(torch.full_like(counts, x.shape[axis]), inverse, positions, "min")
    if not sorted:
        first_indices, order = first_indices.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return take(x, first_indices, axis), first_indices, inverse, counts
