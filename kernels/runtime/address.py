"""The addressing model of every indexing op, and its argument checks.

An op relates three tensors: the *data* that is indexed, the *index*, and the *values*, which are a gather's output or a
scatter's updates. Each dimension of the values corresponds to a dimension of the data, of the index, or of both. The
index supplies the coordinates for the data's remaining axes.

This module does not import Triton, because the reference implementations share it.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class IndexForm(Enum):
    """How an index supplies coordinates."""

    AXIS = "the index's dimensions replace one axis of the data, as in `x[index]`"
    TUPLE = "the index's last dimension holds coordinates for the axes after the batch dimensions, as in GatherND"
    ELEMENT = "each value has its own coordinate on one axis, as in `torch.gather`"


class IndexRule(NamedTuple):
    """The indexing semantics of one op."""

    form: IndexForm
    wrap_negative: bool  # whether a negative index counts from the end; if not, it is out of bounds


# Keyed by the op name that error messages show.
INDEX_RULES = {
    "gather_rows": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "scatter_rows": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "gather_reduce": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "IndexPlan": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "take": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "index_select": IndexRule(IndexForm.AXIS, wrap_negative=False),
    "index_add": IndexRule(IndexForm.AXIS, wrap_negative=False),
    "index_reduce": IndexRule(IndexForm.AXIS, wrap_negative=False),
    "embedding": IndexRule(IndexForm.AXIS, wrap_negative=False),
    "embedding_bag": IndexRule(IndexForm.AXIS, wrap_negative=False),
    "x[index]": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "put": IndexRule(IndexForm.AXIS, wrap_negative=True),
    "x[i, j]": IndexRule(IndexForm.TUPLE, wrap_negative=True),
    "gather_nd": IndexRule(IndexForm.TUPLE, wrap_negative=True),
    "scatter_nd": IndexRule(IndexForm.TUPLE, wrap_negative=True),
    "take_along": IndexRule(IndexForm.ELEMENT, wrap_negative=True),
    "scatter_along": IndexRule(IndexForm.ELEMENT, wrap_negative=True),
    "gather": IndexRule(IndexForm.ELEMENT, wrap_negative=False),
    "scatter_add": IndexRule(IndexForm.ELEMENT, wrap_negative=False),
    "scatter_reduce": IndexRule(IndexForm.ELEMENT, wrap_negative=False),
}


class Address(NamedTuple):
    """The mapping from the values of one call to its data and its index.

    Attributes:
        op_name: the key in `INDEX_RULES`.
        values_shape: the shape of a gather's output or a scatter's updates.
        data_dims: for each dimension of the values, the corresponding dimension of the data, or None.
        index_dims: for each dimension of the values, the corresponding dimension of the index, or None.
        axes: the axes of the data for which the index supplies coordinates.
        bounds: the sizes of `axes`.
    """

    op_name: str
    values_shape: tuple[int, ...]
    data_dims: tuple[int | None, ...]
    index_dims: tuple[int | None, ...]
    axes: tuple[int, ...]
    bounds: tuple[int, ...]


def align_strides(dims: Sequence[int | None], strides: Sequence[int]) -> list[int]:
    """Return a tensor's stride along each dimension of the values. `dims` is `Address.data_dims` or `index_dims`."""
    return [0 if dim is None else strides[dim] for dim in dims]


def wrap_dim(op_name: str, dim: int, rank: int) -> int:
    """Return `dim` in the range [0, rank).

    Raises:
        TypeError: `dim` is not an integer.
        IndexError: `dim` is outside [-rank, rank).
    """
    if not isinstance(dim, int):
        raise TypeError(f"{op_name}: dim must be an integer, got {dim!r}")
    if not -rank <= dim < rank:
        raise IndexError(f"{op_name}: dim {dim} is out of range for a tensor with {rank} dimensions")
    return dim % rank


def resolve_address(
    op_name: str, dim: int, shape: Sequence[int], index_shape: Sequence[int], index_dtype: torch.dtype
) -> Address:
    """Validate the shapes of a call and return its `Address`.

    Args:
        op_name: a key of `INDEX_RULES`.
        dim: the indexed axis or, for `IndexForm.TUPLE`, the number of batch dimensions.
        shape: the shape of the data.
        index_shape: the shape of the index.
        index_dtype: the dtype of the index.

    Raises:
        TypeError: `index_dtype` is not int32 or int64.
        IndexError: `dim` is out of range.
        ValueError: `index_shape` is incompatible with `shape`.
    """
    if index_dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op_name}: the index must be int32 or int64, got {index_dtype}")
    form, rank = INDEX_RULES[op_name].form, len(shape)
    dim_pairs: list[tuple[int | None, int | None]]  # (data dimension, index dimension) for each one of the values
    if form is IndexForm.TUPLE:
        _check_tuple_index(op_name, dim, shape, index_shape)
        axes = tuple(range(dim, dim + int(index_shape[-1])))
        dim_pairs = [(d if d < dim else None, d) for d in range(len(index_shape) - 1)]
        dim_pairs += [(d, None) for d in range(axes[-1] + 1, rank)]
    elif form is IndexForm.AXIS:
        axes = (wrap_dim(op_name, dim, rank),)
        dim_pairs = [(d, None) for d in range(rank)]
        dim_pairs[axes[0] : axes[0] + 1] = [(None, d) for d in range(len(index_shape))]
    else:
        axes = (wrap_dim(op_name, dim, rank),)
        if len(index_shape) != rank or any(index_shape[d] > shape[d] for d in range(rank) if d != axes[0]):
            raise ValueError(
                f"{op_name}: an index of shape {list(index_shape)} does not fit data of shape {list(shape)}; it must "
                f"have the same rank and may be larger only in dimension {axes[0]}"
            )
        dim_pairs = [(None if d == axes[0] else d, d) for d in range(rank)]
    return Address(
        op_name,
        tuple(shape[data_dim or 0] if d is None else index_shape[d] for data_dim, d in dim_pairs),
        tuple(data_dim for data_dim, _ in dim_pairs),
        tuple(index_dim for _, index_dim in dim_pairs),
        axes,
        tuple(shape[axis] for axis in axes),
    )


def resolve_kernel_address(
    op_name: str, dim: int, shape: Sequence[int], index_shape: Sequence[int], index_dtype: torch.dtype
) -> Address:
    """`resolve_address`, which also raises IndexError for a nonempty index into an axis of size 0.

    Kernels replace an out-of-bounds coordinate with 0 before they access memory, so coordinate 0 must exist.
    """
    address = resolve_address(op_name, dim, shape, index_shape, index_dtype)
    if 0 in address.bounds and 0 not in index_shape:
        axis = address.axes[address.bounds.index(0)]
        raise IndexError(f"{op_name}: every index is out of bounds for dimension {axis} with size 0")
    return address


def _check_tuple_index(op_name: str, batch_dims: int, shape: Sequence[int], index_shape: Sequence[int]) -> None:
    if not shape or not index_shape:
        raise ValueError(
            f"{op_name}: data and indices need at least one dimension each, got shapes {list(shape)} and "
            f"{list(index_shape)}"
        )
    min_rank = min(len(shape), len(index_shape))
    if not isinstance(batch_dims, int) or not 0 <= batch_dims < min_rank:
        raise ValueError(f"{op_name}: batch_dims must be an integer from 0 to {min_rank - 1}, got {batch_dims!r}")
    if tuple(shape[:batch_dims]) != tuple(index_shape[:batch_dims]):
        raise ValueError(
            f"{op_name}: data {list(shape)} and indices {list(index_shape)} differ in their {batch_dims} "
            "batch dimensions"
        )
    if not 1 <= index_shape[-1] <= len(shape) - batch_dims:
        raise ValueError(
            f"{op_name}: index tuples must have 1 to {len(shape) - batch_dims} components for data of shape "
            f"{list(shape)}, got {index_shape[-1]}"
        )


def check_values_shape(address: Address, shape: Sequence[int]) -> None:
    """Raise ValueError unless `shape`, that of a scatter's updates, is `address.values_shape`."""
    if tuple(shape) != address.values_shape:
        raise ValueError(
            f"{address.op_name}: the index needs updates of shape {list(address.values_shape)}, got {list(shape)}"
        )


def check_index_bounds(op_name: str, index: Tensor, axes: Sequence[int], bounds: Sequence[int]) -> None:
    """Raise IndexError if a coordinate of `index` is out of bounds for its axis. Synchronizes with the device."""
    if not index.numel():
        return
    form, wrap_negative = INDEX_RULES[op_name]
    components = index.unbind(-1) if form is IndexForm.TUPLE else (index,)
    for component, axis, bound in zip(components, axes, bounds, strict=True):
        low, high = map(int, torch.aminmax(component))
        if high >= bound or low < (-bound if wrap_negative else 0):
            value = high if high >= bound else low
            raise IndexError(f"{op_name}: index {value} is out of bounds for dimension {axis} with size {bound}")


def check_offsets(op_name: str, offsets: Tensor, item_count: int) -> None:
    """Raise ValueError unless `offsets` is nondecreasing from 0 to at most `item_count`. Synchronizes the device."""
    if not offsets.numel() or offsets.is_meta:
        return
    if offsets[0] != 0:
        raise ValueError(f"{op_name}: the first offset must be 0, got {int(offsets[0])}")
    if (offsets.diff() < 0).any():
        raise ValueError(f"{op_name}: offsets must not decrease")
    if offsets[-1] > item_count:
        raise ValueError(f"{op_name}: offset {int(offsets[-1])} is past the end of the {item_count} items")
