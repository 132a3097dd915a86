"""The public gather and scatter ops. Each passes its name to a primitive of `ops/gather_scatter.py`.

An out-of-bounds index raises `IndexError` if it is on the CPU. On a GPU it triggers a device-side assert, or raises
`IndexError` inside `checked()`.
"""

import torch
from torch import Tensor

from minigrad.aten.cpu_shortcuts import BASE_TENSOR_TYPES, CPU_SHORTCUTS
from minigrad.core.dtypes import upcast
from minigrad.core.router import select_route
from minigrad.core.validation import check_integer, create_choice_error, create_non_tensor_error, promote_under_autocast
from minigrad.kernels.runtime.address import INDEX_RULES, IndexForm
from minigrad.ops import gather_scatter
from minigrad.ops.gather_scatter import NO_PADDING_IDX
from minigrad.plans import Index, IndexPlan, RowIndex, unpack_index

REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def _prepare_index(op_name: str, x: Tensor, index: RowIndex, dim: int) -> tuple[Tensor, Tensor | None]:
    if not isinstance(x, Tensor):
        raise create_non_tensor_error(op_name, "the data", x)
    if isinstance(index, IndexPlan) and INDEX_RULES[op_name].form is not IndexForm.AXIS:
        raise TypeError(f"{op_name}: an IndexPlan holds row indices, which this op does not take")
    return unpack_index(op_name, index, dim, x.shape, x.device)


def apply_gather(op_name: str, x: Tensor, index: RowIndex, dim: int, padding_idx: int = NO_PADDING_IDX) -> Tensor:
    """Check the arguments of a gather op, and call the primitive."""
    if type(index) is Tensor and isinstance(x, Tensor) and index.is_cpu == x.is_cpu:
        # The common case needs no conversion, and skips the call of `Primitive.__call__`.
        return gather_scatter.gather.dispatch_table[select_route((x,))](x, index, None, op_name, dim, padding_idx)
    return gather_scatter.gather(x, *_prepare_index(op_name, x, index, dim), op_name, dim, padding_idx)


def _apply_scatter(
    op_name: str, x: Tensor, index: RowIndex, updates: Tensor, dim: int, reduce: str, alpha: float = 1
) -> Tensor:
    """Check the arguments of a scatter op, and call the primitive."""
    if reduce not in REDUCTIONS:
        raise create_choice_error(op_name, "reduce", reduce, REDUCTIONS)
    index, groups = _prepare_index(op_name, x, index, dim)
    if not isinstance(updates, Tensor):
        raise create_non_tensor_error(op_name, "the updates", updates)
    if updates.dtype != x.dtype:
        x, updates = promote_under_autocast(op_name, x, "the updates", updates)
    if reduce == "mean" and x.dtype == torch.bool:
        raise TypeError(f"{op_name}: a mean of bool values is not defined")
    if alpha != 1:
        updates = upcast(updates) * (alpha if x.is_floating_point() else torch.tensor(alpha).to(x.dtype).item())
    if (
        groups is None
        and reduce not in ("none", "add")
        and (x.requires_grad or updates.requires_grad)
        and torch.is_grad_enabled()
    ):
        groups = gather_scatter.group_index(index, x.shape, op_name, dim)  # backward scatters at this index again
    return gather_scatter.scatter(x, updates, index, groups, x.shape, op_name, dim, reduce)


def gather_rows(x: Tensor, index: RowIndex) -> Tensor:
    """Return `x[index]`.

    Args:
        x: a tensor of shape `[row_count, *features]`.
        index: an int32 or int64 tensor of any shape, a list or an `IndexPlan`. Negative indices count from the end.

    Returns:
        A new tensor of shape `[*index.shape, *features]`.

    Raises:
        TypeError: if `x` is not a tensor, or `index` has another dtype.
        ValueError: if `index` is on another GPU, or is a plan for another size or device.
        IndexError: if an index is out of bounds; on a GPU, only inside `checked()`.
    """
    if type(x) in BASE_TENSOR_TYPES and x.is_cpu and (output := CPU_SHORTCUTS["gather_rows"](x, index)) is not None:
        return output
    return apply_gather("gather_rows", x, index, 0)


def scatter_rows(x: Tensor, index: RowIndex, updates: Tensor, reduce: str = "none") -> Tensor:
    """Write or reduce `updates` into the rows `index` of a copy of `x`.

    Args:
        x: a tensor of shape `[row_count, *features]`.
        index: as for `gather_rows`.
        updates: a tensor of shape `[*index.shape, *features]`, with the dtype of `x`.
        reduce: with "none", a row becomes its last update. "add", "mul", "max", "min" and "mean" reduce the row of
            `x` together with its updates.

    Returns:
        A new tensor with the shape of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype, or for a "mean" of bool values.
        ValueError: if `reduce` is unknown, or `updates` has another shape.
        IndexError: if an index is out of bounds; on a GPU, only inside `checked()`.
    """
    return _apply_scatter("scatter_rows", x, index, updates, 0, reduce)


def gather_nd(data: Tensor, indices: Index, batch_dims: int = 0) -> Tensor:
    """ONNX GatherND: read `data` at tuples of coordinates.

    Args:
        data: a tensor of shape `[*batch, *indexed, *features]`.
        indices: an int32 or int64 tensor, or nested lists, of shape `[*batch, *outer, len(indexed)]`. Negative
            coordinates count from the end.
        batch_dims: `len(batch)`.

    Returns:
        A new tensor of shape `[*batch, *outer, *features]`.

    Raises:
        TypeError: if `data` is not a tensor, or `indices` has another dtype or is an `IndexPlan`.
        ValueError: if the shapes or `batch_dims` do not match.
        IndexError: if a coordinate is out of bounds; on a GPU, only inside `checked()`.
    """
    return apply_gather("gather_nd", data, indices, batch_dims)


def scatter_nd(data: Tensor, indices: Index, updates: Tensor, reduce: str = "none") -> Tensor:
    """ONNX ScatterND: write or reduce `updates` into a copy of `data` at tuples of coordinates.

    Args:
        data, indices: as for `gather_nd`, with no batch dimensions.
        updates: a tensor with the shape and dtype of `gather_nd(data, indices)`.
        reduce: as for `scatter_rows`.

    Returns:
        A new tensor with the shape of `data`.

    Raises:
        TypeError, ValueError, IndexError: as for `gather_nd` and `scatter_rows`.
    """
    return _apply_scatter("scatter_nd", data, indices, updates, 0, reduce)


def take(x: Tensor, index: RowIndex, dim: int) -> Tensor:
    """ONNX Gather: `gather_rows` along any dimension."""
    return apply_gather("take", x, index, dim)


def take_along(x: Tensor, index: Index, dim: int) -> Tensor:
    """ONNX GatherElements: `gather`, with negative indices counting from the end."""
    return apply_gather("take_along", x, index, dim)


def scatter_along(x: Tensor, index: Index, updates: Tensor, dim: int, reduce: str = "none") -> Tensor:
    """ONNX ScatterElements, with the reductions of `scatter_rows`. `updates` has the shape of `index`."""
    return _apply_scatter("scatter_along", x, index, updates, dim, reduce)


def _check_vector_index(op_name: str, index: Tensor | IndexPlan) -> Tensor | IndexPlan:
    if not isinstance(index, (Tensor, IndexPlan)):
        raise TypeError(f"{op_name}: the index must be a tensor or an IndexPlan, got {type(index).__name__}")
    if len(index.shape) == 1:
        return index
    if isinstance(index, Tensor) and not index.ndim:
        return index.view(1)
    raise IndexError(f"{op_name}: the index must be a vector, got shape {list(index.shape)}")


def _unsqueeze_scalar(x: Tensor) -> Tensor:
    """PyTorch's indexing ops treat a 0-d tensor as a vector of one element."""
    return x.view(1) if isinstance(x, Tensor) and not x.ndim else x


def index_select(input: Tensor, dim: int, index: Tensor | IndexPlan) -> Tensor:
    """`torch.index_select`.

    Args:
        input: a tensor of any shape.
        dim: the dimension to index.
        index: an int32 or int64 tensor with at most one dimension, or a 1-d `IndexPlan`.

    Returns:
        A new tensor with the shape of `input`, except that `dim` has the length of `index`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        IndexError: if `dim` is out of range or `index` has several dimensions. Also if an index is negative or out of
            bounds; on a GPU, only inside `checked()`.
    """
    if (
        type(input) in BASE_TENSOR_TYPES
        and input.is_cpu
        and (output := CPU_SHORTCUTS["index_select"](input, dim, index)) is not None
    ):
        return output
    dim = check_integer("index_select", "dim", dim)
    if type(index) is Tensor and index.ndim == 1 and isinstance(input, Tensor) and input.ndim:
        return apply_gather("index_select", input, index, dim)
    data = _unsqueeze_scalar(input)
    output = apply_gather("index_select", data, _check_vector_index("index_select", index), dim)
    return output if data is input else output.view(())


def index_add(input: Tensor, dim: int, index: Tensor | IndexPlan, source: Tensor, *, alpha: float = 1) -> Tensor:
    """`torch.index_add`, with duplicates summed in a fixed order.

    Args:
        input, dim, index: as for `index_select`.
        source: a tensor with the shape and dtype of `index_select(input, dim, index)`.
        alpha: a factor for `source`.

    Returns:
        A new tensor with the shape of `input`.

    Raises:
        TypeError, IndexError: as for `index_select`.
        ValueError: if `source` has another shape.
    """
    if (
        type(input) in BASE_TENSOR_TYPES
        and input.is_cpu
        and (output := CPU_SHORTCUTS["index_add"](input, dim, index, source, alpha)) is not None
    ):
        return output
    data, dim = _unsqueeze_scalar(input), check_integer("index_add", "dim", dim)
    index = _check_vector_index("index_add", index)
    output = _apply_scatter("index_add", data, index, _unsqueeze_scalar(source), dim, "add", alpha)
    return output if data is input else output.view(())


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """`torch.gather`.

    Args:
        input: a tensor of any shape.
        dim: the dimension to index.
        index: an int32 or int64 tensor with the rank of `input`, and no larger than it except in `dim`.
        sparse_grad: must be False.

    Returns:
        A new tensor with the shape of `index`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if the shape of `index` does not fit `input`.
        IndexError: if `dim` is out of range. Also if an index is negative or out of bounds; on a GPU, only inside
            `checked()`.
        NotImplementedError: if `sparse_grad` is true.
    """
    if sparse_grad:
        raise NotImplementedError("gather: sparse_grad=True is not supported; embedding(sparse=True) is")
    if (
        type(input) in BASE_TENSOR_TYPES
        and input.is_cpu
        and (output := CPU_SHORTCUTS["gather"](input, dim, index)) is not None
    ):
        return output
    unsqueezed_index, dim = _unsqueeze_scalar(index), check_integer("gather", "dim", dim)
    if isinstance(index, Tensor) and index.numel() == 0:  # PyTorch accepts an empty index of any shape
        return input.reshape(-1)[:0].reshape(index.shape).clone()
    output = apply_gather("gather", _unsqueeze_scalar(input), unsqueezed_index, dim)
    return output if unsqueezed_index is index else output.view(())


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`torch.scatter_add`, with duplicates summed in a fixed order.

    Args:
        input, dim, index: as for `gather`.
        src: a tensor with the dtype of `input`, at least as large as `index` in each dimension.

    Returns:
        A new tensor with the shape of `input`.

    Raises:
        TypeError, IndexError: as for `gather`.
        ValueError: if the shape of `index` does not fit `input` or `src`.
    """
    if (
        type(input) in BASE_TENSOR_TYPES
        and input.is_cpu
        and (output := CPU_SHORTCUTS["scatter_add"](input, dim, index, src)) is not None
    ):
        return output
    data, index, src = _unsqueeze_scalar(input), _unsqueeze_scalar(index), _unsqueeze_scalar(src)
    dim = check_integer("scatter_add", "dim", dim)
    if isinstance(index, Tensor) and isinstance(src, Tensor):
        if index.numel() == 0:
            return input + src.reshape(-1)[:0].sum().to(input.dtype)
        if src.ndim == index.ndim and src.shape != index.shape:
            src = src[tuple(slice(size) for size in index.shape)]
    output = _apply_scatter("scatter_add", data, index, src, dim, "add")
    return output if data is input else output.view(())
