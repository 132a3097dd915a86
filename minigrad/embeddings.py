"""`embedding` and `embedding_bag`. They run through `ops/embedding.py` and `ops/embedding_bag.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.aten.cpu_shortcuts import BASE_TENSOR_TYPES, CPU_SHORTCUTS
from minigrad.core.dtypes import INDEX_DTYPES
from minigrad.core.validation import create_choice_error
from minigrad.indexing import apply_gather, take_along
from minigrad.ops.embedding import (
    renormalize_rows,
    scale_gradient_by_frequency,
    sparse_embedding,
    supports_sparse_gradient,
)
from minigrad.ops.embedding_bag import embedding_bag_primitive
from minigrad.ops.gather_scatter import NO_PADDING_IDX, gather
from minigrad.plans import IndexPlan, unpack_index

BAG_MODES = ("sum", "mean", "max")


def _check_table(op_name: str, weight: Tensor, padding_idx: int | None) -> int:
    """Check `weight` and `padding_idx`, and return the latter as a non-negative index or `NO_PADDING_IDX`."""
    if not isinstance(weight, Tensor) or weight.ndim != 2:
        actual = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"{op_name}: weight must be a matrix, got {actual}")
    if padding_idx is None:
        return NO_PADDING_IDX
    row_count = weight.shape[0]
    if not -row_count <= padding_idx < row_count:
        raise IndexError(f"{op_name}: padding_idx {padding_idx} is out of bounds for {row_count} rows")
    return padding_idx % row_count


def embedding(
    input: Tensor | IndexPlan,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, with a deterministic gradient that is accumulated in float32 or wider.

    Args:
        input: int32 or int64 row indices of any shape, or an `IndexPlan`.
        weight: the table, of shape `[row_count, width]`.
        padding_idx: a row that gets no gradient.
        max_norm: if given, each row in `input` with a larger norm is first rescaled to it, in place.
        norm_type: the `p` of that p-norm.
        scale_grad_by_freq: whether to divide each row's gradient by the row's count in `input`.
        sparse: whether the gradient is a coalesced COO tensor. Computing its size synchronizes with the GPU.

    Returns:
        A new tensor of shape `[*input.shape, width]`.

    Raises:
        TypeError: if `input` has another dtype.
        ValueError: if `weight` is not a matrix.
        IndexError: if `padding_idx` is out of bounds. Also if an index is negative or out of bounds; on a GPU, only
            inside `checked()`.
    """
    padding_idx = _check_table("embedding", weight, padding_idx)
    if max_norm is None and not scale_grad_by_freq and not sparse:
        if (
            type(weight) in BASE_TENSOR_TYPES
            and weight.is_cpu
            and (output := CPU_SHORTCUTS["embedding"](weight, padding_idx, input)) is not None
        ):
            return output
        return apply_gather("embedding", weight, input, 0, padding_idx)

    index, groups = unpack_index("embedding", input, 0, weight.shape, weight.device)
    if max_norm is not None:
        renormalize_rows(weight, index, max_norm, norm_type)
    if weight.requires_grad and torch.is_grad_enabled():
        if sparse and supports_sparse_gradient():
            return sparse_embedding(weight, index, padding_idx, scale_grad_by_freq)
        if scale_grad_by_freq:
            weight = scale_gradient_by_frequency(weight, index, groups)
    return gather(weight, index, groups, "embedding", 0, padding_idx)


def _flatten_bags(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Convert a 1-d, 2-d or jagged `input` to 1-d indices, offsets and weights, and return these and the bag count."""
    if not isinstance(input, Tensor) or input.dtype not in INDEX_DTYPES:
        actual = getattr(input, "dtype", type(input))
        raise TypeError(f"embedding_bag: the input must be an int32 or int64 tensor, got {actual}")
    if weights is not None and weights.shape != input.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights has shape {list(weights.shape)}, the input {list(input.shape)}"
        )
    if input.ndim == 1:
        if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.dtype not in INDEX_DTYPES:
            raise ValueError("embedding_bag: a 1-d input needs offsets, as a 1-d int32 or int64 tensor")
        if offsets.device != input.device:
            raise ValueError(f"embedding_bag: the offsets are on {offsets.device} but the input is on {input.device}")
        if include_last_offset and not offsets.shape[0]:
            raise ValueError("embedding_bag: include_last_offset needs at least one offset")
        return input, offsets, weights, offsets.shape[0] - int(include_last_offset)
    if input.ndim != 2:
        raise ValueError(f"embedding_bag: the input must have 1 or 2 dimensions, got shape {list(input.shape)}")
    if offsets is not None:
        raise ValueError("embedding_bag: each row of a 2-d input is a bag, so offsets must be None")
    bag_count, length = input.shape
    if input.is_nested:
        return input.values(), input.offsets(), None if weights is None else weights.values(), bag_count  # type: ignore[attr-defined]
    offsets = torch.arange(0, bag_count * length, length, device=input.device) if length else input.new_zeros(bag_count)
    return input.reshape(-1), offsets, None if weights is None else weights.reshape(-1), bag_count


def _gather_sparse_table(
    weight: Tensor, index: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> tuple[Tensor, Tensor, int]:
    """Return the rows that `index` reads, as a table with a sparse gradient, and `index` and `padding_idx` into it."""
    padding_row, item_count = None if padding_idx == NO_PADDING_IDX else padding_idx, index.shape[0]
    if not torch.compiler.is_compiling():
        rows, index = index.unique(return_inverse=True)
        table = embedding(rows, weight, padding_row, sparse=True)
        if padding_row is not None:
            padding_idx = next(iter((rows == padding_row).nonzero()[:, 0].tolist()), NO_PADDING_IDX)
        return scale_gradient_by_frequency(table, index, None) if scale_grad_by_freq else table, index, padding_idx
    # Traced shapes cannot depend on the data, so the table has one row per item, then the padding row.
    item_index = torch.arange(item_count, device=index.device)
    if padding_row is not None:
        item_index = item_index.masked_fill(index == padding_row, item_count)
        index, padding_idx = F.pad(index, (0, 1), value=padding_row), item_count
    table = embedding(index, weight, padding_row, scale_grad_by_freq=scale_grad_by_freq, sparse=True)
    return table, item_index, padding_idx


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`, with a deterministic gradient in every mode.

    Args:
        input: int32 or int64 row indices: `[item_count]` with `offsets`, or `[bag_count, length]`, dense or jagged.
        weight: the floating-point table, of shape `[row_count, width]`.
        offsets: for a 1-d `input`, the position at which each bag starts.
        max_norm, norm_type, scale_grad_by_freq, sparse: as for `embedding`.
        mode: "sum", "mean" or "max".
        per_sample_weights: for mode "sum", a factor for each item, with the shape of `input`.
        include_last_offset: whether `offsets` has an extra entry, the end of the last bag.
        padding_idx: a row that is left out of every bag.

    Returns:
        A new tensor of shape `[bag_count, width]`. Empty bags are 0.

    Raises:
        TypeError: if an argument has the wrong dtype.
        ValueError: if a shape or `offsets` is invalid, `mode` is unknown, or mode "max" is combined with `sparse` or
            `scale_grad_by_freq`.
        IndexError: as for `embedding`.
        NotImplementedError: for `per_sample_weights` in a mode other than "sum".
    """
    padding_idx = _check_table("embedding_bag", weight, padding_idx)
    if not weight.is_floating_point():
        raise TypeError(f"embedding_bag: weight must be floating-point, got {weight.dtype}")
    if mode not in BAG_MODES:
        raise create_choice_error("embedding_bag", "mode", mode, BAG_MODES)
    if mode == "max" and (sparse or scale_grad_by_freq):
        raise ValueError("embedding_bag: mode 'max' supports neither sparse nor scale_grad_by_freq")
    index, offsets, item_weights, bag_count = _flatten_bags(input, offsets, per_sample_weights, include_last_offset)
    if item_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"embedding_bag: per_sample_weights needs mode 'sum', got {mode!r}")
        if item_weights.is_floating_point() and torch.is_autocast_enabled(weight.device.type):
            item_weights = item_weights.to(weight.dtype)
        if item_weights.dtype != weight.dtype or item_weights.device != weight.device:
            raise TypeError(
                f"embedding_bag: per_sample_weights must be {weight.dtype} on {weight.device}, "
                f"got {item_weights.dtype} on {item_weights.device}"
            )
    if index.device != weight.device:
        index, _ = unpack_index("embedding_bag", index, 0, weight.shape, weight.device)
        offsets = offsets.to(weight.device)
    if not bag_count:
        index, item_weights = index[:0], None if item_weights is None else item_weights[:0]

    if max_norm is not None:
        renormalize_rows(weight, index, max_norm, norm_type)
    if weight.requires_grad and torch.is_grad_enabled():
        if sparse and supports_sparse_gradient():
            weight, index, padding_idx = _gather_sparse_table(weight, index, padding_idx, scale_grad_by_freq)
        elif scale_grad_by_freq:
            weight = scale_gradient_by_frequency(weight, index, None)
    bags = index, offsets, bag_count, padding_idx
    if mode != "max" or not index.shape[0]:
        return embedding_bag_primitive(weight, item_weights, *bags, "mean" if mode == "mean" else "add")
    if weight.is_cpu and (output := CPU_SHORTCUTS["embedding_bag_max"](weight, *bags)) is not None:
        return output
    argmax = embedding_bag_primitive(weight.detach(), None, *bags, "argmax")
    return take_along(weight, argmax, 0).masked_fill(argmax < 0, 0)
