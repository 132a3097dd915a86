"""The forms of index that the ops accept: a tensor, a list, or an `IndexPlan`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigrad.aten.composite import check_index
from minigrad.core.validation import check_size
from minigrad.kernels.runtime.address import resolve_address
from minigrad.ops import gather_scatter


class IndexPlan:
    """A row index that is checked and sorted once, so that scatters and the gradients of gathers skip that work.

    The plan keeps its own copy of the index, so later writes to the tensor do not affect it. Negative entries count
    from the end, whichever op the plan is given to.

    Args:
        index: int32 or int64 row indices, of any shape. A list gives a plan on the CPU.
        size: the number of rows that they address.

    Raises:
        TypeError: if `index` has another dtype, or `size` is not an integer.
        ValueError: if `size` is negative.
        IndexError: if an index is out of bounds; on a GPU, only inside `checked()`.
    """

    def __init__(self, index: "Index", size: int) -> None:
        index, size = _convert_to_tensor("IndexPlan", index), check_size("IndexPlan", size)
        address = resolve_address("IndexPlan", 0, (size,), index.shape, index.dtype)
        self._groups = gather_scatter.group_index(index, (size,), "IndexPlan", 0)
        if self._groups is None:
            index = check_index(index, address)
        index_dtype = torch.int32 if size < 2**31 else torch.int64
        self._index = index.long().remainder(size).to(index_dtype).contiguous()
        self._size = size

    @property
    def size(self) -> int:
        """The number of rows that the plan addresses."""
        return self._size

    @property
    def shape(self) -> torch.Size:
        """The shape of the index."""
        return self._index.shape

    @property
    def device(self) -> torch.device:
        """The device of the index."""
        return self._index.device

    def to(self, device: torch.device | str | int) -> "IndexPlan":
        """Return this plan if it is on `device`, and otherwise a copy there."""
        moved = self._index.to(device)
        return self if moved is self._index else IndexPlan(moved, self._size)

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout of `_groups` is private to one version of the kernels, so it is rebuilt, not stored.
        return IndexPlan, (self._index, self._size)

    def __repr__(self) -> str:
        return f"IndexPlan(shape={list(self.shape)}, size={self._size}, device='{self.device}')"


Index = Tensor | Sequence[Any]
RowIndex = Index | IndexPlan

torch.serialization.add_safe_globals([IndexPlan])  # loading one runs `__init__`, with all its checks


def _convert_to_tensor(op_name: str, index: Index) -> Tensor:
    if isinstance(index, Tensor):
        return index
    try:
        index = torch.tensor(index, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{op_name}: the index must be a tensor or lists of integers ({error})") from None
    return index if index.numel() else index.long()


def unpack_index(
    op_name: str, index: RowIndex, dim: int, shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return `index` as a tensor on `device`, and its groups if it is an `IndexPlan`. `shape` is that of the data."""
    if isinstance(index, IndexPlan):
        address = resolve_address(op_name, dim, shape, index.shape, index._index.dtype)
        if address.bounds != (index.size,):
            raise ValueError(
                f"{op_name}: the plan was made for {index.size} rows, but the data has {address.bounds[0]}"
            )
        if index.device != device:
            raise ValueError(
                f"{op_name}: the plan is on {index.device} but the data is on {device}; use plan.to(device)"
            )
        return index._index, index._groups
    if not isinstance(index, Tensor):
        index = _convert_to_tensor(op_name, index)
    if index.is_cpu and device.type != "cpu":
        # Checking on the host raises IndexError, where a device-side assert would end the CUDA context.
        address = resolve_address(op_name, dim, shape, index.shape, index.dtype)
        index = check_index(index, address).to(device, non_blocking=True)
    if index.device != device:
        raise ValueError(f"{op_name}: the index is on {index.device} but the data is on {device}")
    return index, None
