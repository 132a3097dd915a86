"""`gather_reduce`: message passing along the edges of a graph. It runs through `ops/gather_reduce.py`."""

import math

from torch import Tensor

from minigrad.core.router import select_route
from minigrad.core.validation import check_size, create_choice_error, promote_under_autocast
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.ops.gather_reduce import gather_reduce as gather_reduce_primitive
from minigrad.plans import RowIndex, unpack_index

REDUCTIONS = ("add", "mean", "max", "min")


def gather_reduce(
    x: Tensor, src: RowIndex, dst: RowIndex, size: int, weight: Tensor | None = None, reduce: str = "add"
) -> Tensor:
    """Reduce the message `weight[e] * x[src[e]]` of each edge `e` into row `dst[e]`, without storing the messages.

    Args:
        x: a floating-point tensor of shape `[row_count, *features]`.
        src, dst: the row indices of the edges' ends, of equal shape. Each is an int32 or int64 tensor, a list or an
            `IndexPlan`. Negative indices count from the end.
        size: the number of output rows.
        weight: one factor per edge, with the shape of `src` and the dtype of `x`.
        reduce: "add", "mean", "max" or "min". Tied messages share the gradient.

    Returns:
        A tensor of shape `[size, *features]`. Rows with no edge are 0.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if `reduce` is unknown, `size` is negative, or shapes or devices differ.
        IndexError: if an index is out of bounds; on a GPU, only inside `checked()`.
    """
    op_name = "gather_reduce"
    if reduce not in REDUCTIONS:
        raise create_choice_error(op_name, "reduce", reduce, REDUCTIONS)
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.ndim:
        raise TypeError(f"{op_name}: x must be a floating-point tensor with at least one dimension")
    size = check_size(op_name, size)
    src, src_groups = unpack_index(op_name, src, 0, x.shape, x.device)
    dst, dst_groups = unpack_index(op_name, dst, 0, (size,), x.device)
    if src.shape != dst.shape:
        raise ValueError(f"{op_name}: src has shape {list(src.shape)} but dst has {list(dst.shape)}")
    if weight is not None:
        if not isinstance(weight, Tensor) or weight.shape != src.shape or weight.device != x.device:
            raise ValueError(f"{op_name}: weight must be a tensor of shape {list(src.shape)} on {x.device}")
        if weight.dtype != x.dtype:
            x, weight = promote_under_autocast(op_name, x, "weight", weight)
        weight = weight if weight.ndim == 1 else weight.reshape(-1)
    if src.ndim != 1:
        src, dst = src.reshape(-1), dst.reshape(-1)
    rows = x if x.ndim == 2 else x.reshape(x.shape[0], math.prod(x.shape[1:]))
    implementation = gather_reduce_primitive.dispatch_table[select_route((rows, weight, src, dst))]
    output = implementation(rows, weight, EdgeList(src, dst, src_groups, dst_groups), size, reduce)
    return output if x.ndim == 2 else output.view(size, *x.shape[1:])
