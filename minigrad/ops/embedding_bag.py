"""The primitive of `embedding_bag`, which stores no row per item.

Forward has its own kernel. Backward is `gather_reduce` from bags to rows, so gradients of any order follow.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.aten import composite, cpu
from minigrad.core.primitive import Arguments, Gradients, Primitive, PrimitiveFunction
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.ops.gather_reduce import edge_dot, gather_reduce
from minigrad.ops.gather_scatter import NO_PADDING_IDX, scatter


def _create_fake_embedding_bag(
    table: Tensor, weights: Tensor | None, index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int, reduce: str
) -> Tensor:
    return (index if reduce == "argmax" else table).new_empty(bag_count, table.shape[1])


class EmbeddingBag(PrimitiveFunction):
    """Reduce the rows `table[index]`, times `weights`, over the bags that start at `offsets`.

    `reduce` is "add", "mean" or "argmax". The last has no gradient: for each bag and column it returns the row that
    holds the first maximum, or -1 if the bag is empty.
    """

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Tensor) -> None:
        table, weights, index, offsets, bag_count, padding_idx, reduce = arguments
        ctx.options = table.shape[0], bag_count, padding_idx, reduce
        ctx.save_for_backward(table if weights is not None and weights.requires_grad else None, weights, index, offsets)

    @staticmethod
    def compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
        table, weights, index, offsets = ctx.saved_tensors
        row_count, bag_count, padding_idx, reduce = ctx.options
        bag_index = composite.compute_bag_index(index, offsets, bag_count, padding_idx)
        has_last_offset = offsets.shape[0] > bag_count
        if has_last_offset:
            index = index.masked_fill(bag_index == bag_count, 0)  # items after the last offset may be out of bounds
        if padding_idx != NO_PADDING_IDX or has_last_offset:
            grad = F.pad(grad, (0, 0, 0, 1))  # zeros for the extra bag that holds the skipped items
        if reduce == "mean":
            if padding_idx == NO_PADDING_IDX:
                bag_sizes = F.pad(offsets[1:], (0, 1), value=index.shape[0]) - offsets
            else:
                ones = torch.ones_like(bag_index)
                bag_sizes = scatter(None, ones, bag_index, None, (bag_count + 1,), "embedding_bag", 0, "add")
            weights = bag_sizes.clamp(min=1).to(torch.promote_types(grad.dtype, torch.float32)).reciprocal()[bag_index]
        needs_grad = ctx.needs_input_grad
        return (
            gather_reduce(grad, weights, EdgeList(bag_index, index), row_count, "add") if needs_grad[0] else None,
            edge_dot(table, grad, EdgeList(index, bag_index)) if needs_grad[1] else None,
        )


embedding_bag_primitive = Primitive(
    "pool(Tensor table, Tensor? weights, Tensor index, Tensor offsets, SymInt bags, SymInt padding, str reduce)"
    " -> Tensor",
    function=EmbeddingBag,
    differentiable_count=2,
    launcher="minigrad.kernels.embedding.embedding_bag:launch_embedding_bag",
    reference=composite.embedding_bag,
    fake=_create_fake_embedding_bag,
    cpu=cpu.embedding_bag,
)
