"""`CPU_SHORTCUTS`: calls on CPU tensors that go directly to a PyTorch op.

Argument checks and routing take longer than a small CPU op itself, so a public function first offers the call to its
shortcut. That returns None if PyTorch's op would give another result or gradient, or rejects the arguments. The call
then takes the usual route, which raises minigrad's own error.

The elementwise and slice shortcuts are valid under any tracer or transform. The others apply only to eager calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from minigrad.aten import composite, cpu
from minigrad.core.router import Route, is_eager, select_route
from minigrad.kernels.runtime.index_errors import INTERPRETED

BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)  # tensor subclasses and `fuse` proxies take the usual route
_NUMBER_TYPES = (float, int)
# PyTorch rejects a number beyond the range of the tensor's dtype, which minigrad rounds.
_FLOAT16_MIN, _FLOAT16_MAX = -65504, 65504


def _try_indexing_op(
    function: Callable[..., Tensor], x: Tensor, dim: int, index: Any, *source: Tensor
) -> Tensor | None:
    if type(index) is Tensor and is_eager() and x.numel() and index.is_cpu:
        try:
            return function(x, dim, index, *source)
        except cpu.ARGUMENT_ERRORS:
            pass
    return None


def _try_row_gather(function: Callable[..., Tensor], x: Tensor, dim: int, index: Any) -> Tensor | None:
    """PyTorch's gradient of a 16-bit row gather does not accumulate in float32."""
    return _try_indexing_op(function, x, dim, index) if not x.requires_grad or x.itemsize > 2 else None


def _try_gather_rows(x: Tensor, index: Any) -> Tensor | None:
    if type(index) is Tensor and index.ndim == 1 and x.ndim and (not x.requires_grad or x.itemsize > 2):
        return _try_indexing_op(cpu.index_select, x, 0, index)
    return None


def _try_index_add(x: Tensor, dim: int, index: Any, source: Tensor, alpha: float) -> Tensor | None:
    return _try_indexing_op(torch.index_add, x, dim, index, source) if alpha == 1 and x.itemsize > 2 else None


def _try_scatter_add(x: Tensor, dim: int, index: Any, src: Tensor) -> Tensor | None:
    """PyTorch's backward pass fails if `src` is larger than `index`."""
    if type(index) is Tensor and getattr(src, "shape", None) == index.shape:
        return _try_indexing_op(torch.scatter_add, x, dim, index, src)
    return None


def _try_embedding_bag_max(
    table: Tensor, index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int
) -> Tensor | None:
    if select_route((table, index, offsets)) is Route.CPU:
        return cpu.try_embedding_bag(table, None, index, offsets, bag_count, padding_idx, "max")
    return None


def _is_supported_number(x: Tensor, number: Any) -> bool:
    """Return whether PyTorch and minigrad convert `number` to the dtype of `x` in the same way."""
    return type(number) in _NUMBER_TYPES and x.dtype.is_floating_point and _FLOAT16_MIN < number < _FLOAT16_MAX


def _try_clamp(x: Tensor, low: Any, high: Any) -> Tensor | None:
    if (low is None or _is_supported_number(x, low)) and (high is None or _is_supported_number(x, high)):
        return x.clamp(low, high)
    return None


# The ops below can fail to broadcast. Dynamo cannot catch that error, so under it they take the usual route.


def _try_extremum(function: Callable[..., Tensor], a: Tensor, b: Any) -> Tensor | None:
    if type(b) is not Tensor:
        return function(a, a.new_full((), b)) if _is_supported_number(a, b) else None
    try:
        return function(a, b) if b.is_cpu and not is_dynamo_compiling() else None
    except RuntimeError:
        return None


def _try_where(condition: Tensor, a: Tensor, b: Any) -> Tensor | None:
    if type(condition) is not Tensor or not condition.is_cpu or is_dynamo_compiling():
        return None
    try:
        return torch.where(condition, a, b) if (b.is_cpu if type(b) is Tensor else _is_supported_number(a, b)) else None
    except RuntimeError:
        return None


def _try_select_argmax(v0: Tensor, v1: Any, r0: Any, r1: Any) -> Tensor | None:
    if is_dynamo_compiling() or not all([type(x) is Tensor and x.is_cpu for x in (v1, r0, r1)]):
        return None
    try:
        return torch.where(v0 >= v1, r0, r1)
    except RuntimeError:
        return None


# The caller has checked that the op's data operand is on the CPU.
CPU_SHORTCUTS: dict[str, Callable[..., Tensor | None]] = {
    "gather_rows": _try_gather_rows,
    "index_select": partial(_try_row_gather, cpu.index_select),
    "index_add": _try_index_add,
    "gather": partial(_try_indexing_op, torch.gather),
    "scatter_add": _try_scatter_add,
    "embedding": partial(_try_row_gather, cpu.embedding),
    "embedding_bag_max": _try_embedding_bag_max,
    "slice_rows": composite.copy_range,
    "relu": lambda x: x.relu() if x.dtype.is_floating_point else None,
    "abs": lambda x: x.abs() if x.dtype.is_floating_point else None,
    "sign": lambda x: (x.detach() if x.requires_grad else x).sign() if x.dtype.is_floating_point else None,
    "minimum": partial(_try_extremum, torch.minimum),
    "maximum": partial(_try_extremum, torch.maximum),
    "clamp": _try_clamp,
    "where": _try_where,
    "select_argmax": _try_select_argmax,
}
if INTERPRETED:  # CPU tensors then run on the kernels
    CPU_SHORTCUTS.update(dict.fromkeys(CPU_SHORTCUTS, lambda *_: None))
