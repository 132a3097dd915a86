"""Runs a program with PyTorch ops, one tensor per node. It serves `sapply` on the CPU, and batched gradients.

A node's tensor has a dimension for each of the node's axes. A ragged axis is padded to its maximum length, and the
padding is masked in reductions, checks and writes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.aten import composite
from minigrad.fusion.intervals import ERROR_CONDITIONS
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node, Result, Write

if TYPE_CHECKING:
    from minigrad.fusion.programs import ProgramCall


class LoopRequired(Exception):
    """`sapply` must run its Python loop: a node is too large, or the results or errors could differ from the loop's."""


def _divide_safely(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    return torch.div(a, b.masked_fill(b == 0, 1), rounding_mode="trunc")  # padding may hold zeros


_TORCH_OPS: dict[str, Callable[..., Tensor]] = {
    "div": _divide_safely,
    "fmod": lambda a, b: torch.fmod(a, b if b.is_floating_point() else b.masked_fill(b == 0, 1)),
    "gelu_erf": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "nonzero": Tensor.bool,
    "cast": lambda x: x,
    "to_float16": Tensor.half,
    "to_bfloat16": Tensor.bfloat16,
}


@lru_cache(maxsize=4096)
def _sort_axes(axes: frozenset[Node]) -> tuple[Node, ...]:
    return tuple(sorted(axes, key=lambda axis: (axis.detail, id(axis))))


@lru_cache(maxsize=1024)
def _build_schedule(results: tuple[Result, ...]) -> list[tuple[Node, list[Node]]]:
    """Return each node in execution order, with the nodes whose last use it is."""
    roots = [node for result in results for write in result.writes for node in (*write.indices, write.value)]
    nodes = list(ir.traverse_postorder(roots))
    retained = {*roots, *(arg for node in nodes if node.op == "axis" for arg in (node, *node.args))}
    last_uses = {arg: node for node in nodes for arg in node.args if arg not in retained}
    return [(node, [arg for arg in set(node.args) if last_uses.get(arg) is node]) for node in nodes]


class _IndexedView(NamedTuple):
    """The elements that indices select in a tensor. An index that is affine in an axis of its own becomes a slice."""

    view: Tensor  # has the gathered dimensions first, then one for each axis in `sliced`
    row_indices: Tensor | None  # into the flattened gathered dimensions; one dimension per axis in `gathered`
    gathered: tuple[Node, ...]
    sliced: tuple[Node, ...]


def _align_axes(x: Tensor, source_axes: Sequence[Node], target_axes: Sequence[Node]) -> Tensor:
    """Permute and unsqueeze `x`, whose dimensions are `source_axes`, to have one for each of `target_axes`."""
    order = [source_axes.index(axis) for axis in target_axes if axis in source_axes]
    x = x if order == sorted(order) else x.permute(order)
    for dim, axis in enumerate(target_axes):
        x = x if axis in source_axes else x.unsqueeze(dim)
    return x


class _Interpreter:
    """The state of one run: the tensors of the live nodes, and the padded size of each axis."""

    def __init__(self, call: "ProgramCall", tensors: Any, max_element_count: float) -> None:
        self._program, self._numbers, self._device = call
        self._tensors, self._max_element_count = tensors, max_element_count
        self._values: dict[Node, Tensor] = {}
        self._sizes: dict[Node, int] = {}

    def compute_results(self, results: tuple[Result, ...]) -> list[Tensor]:
        for node, dead_nodes in _build_schedule(results):
            if node.op != "axis" and math.prod(self._get_shape(node.axes)) > self._max_element_count:
                raise LoopRequired
            value, dtype = self._compute_node(node), node.dtype or torch.int64
            self._values[node] = value if value.dtype == dtype else value.to(dtype)
            for arg in dead_nodes:
                del self._values[arg]
        return [self._compute_result(result) for result in results]

    def _get_shape(self, axes: Iterable[Node]) -> list[int]:
        return [self._sizes[axis] for axis in axes]

    def _get_aligned_value(self, node: Node, axes: Sequence[Node]) -> Tensor:
        value = self._values[node]
        return _align_axes(value, _sort_axes(node.axes), axes) if node.axes else value

    def _mask_padding(self, x: Tensor, axes: Sequence[Node], masked_axes: Iterable[Node], fill: Any) -> Tensor:
        for axis in masked_axes:
            if axis.args:
                is_in_bounds = self._get_aligned_value(axis, axes) < self._get_aligned_value(axis.args[0], axes)
                x = torch.where(is_in_bounds, x, fill)
        return x

    def _compute_node(self, node: Node) -> Tensor:
        op, axes = node.op, _sort_axes(node.axes)
        if op in ("size", "constant", "number"):
            value = self._numbers[node.detail] if op == "number" else node.detail
            if op == "constant":
                value = (float if node.dtype and node.dtype.is_floating_point else int)(value)
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            return torch.full((), value, dtype=dtype, device=self._device)
        if op == "axis":
            lengths = self._values[node.args[0]] if node.args else None
            size = node.detail.limit if lengths is None else max(int(lengths.max()), 0) if lengths.numel() else 0
            self._sizes[node] = size = min(size, node.detail.limit)
            if size > self._max_element_count:
                raise LoopRequired
            return _align_axes(torch.arange(size, device=self._device), [node], axes)
        if op == "load":
            return self._compute_load(node, axes)
        if op == "reduce":
            return self._compute_reduce(node)
        args = [self._get_aligned_value(arg, axes) for arg in node.args]
        if op == "affine":
            return torch.add(args[1], args[0], alpha=node.detail)
        if op == "check":
            return self._compute_check(node, axes, *args)
        return (node.detail.function if op == "call" else _TORCH_OPS.get(op) or getattr(torch, op))(*args)

    def _compute_check(
        self, node: Node, axes: Sequence[Node], value: Tensor, is_invalid: Tensor, *details: Tensor
    ) -> Tensor:
        if self._program.checks and (errors := self._mask_padding(is_invalid, axes, axes, False)).any():
            if self._max_element_count < math.inf and node.detail in ERROR_CONDITIONS:
                raise LoopRequired
            errors, actual, bound = torch.broadcast_tensors(errors, *details)
            raise IndexError(f"{self._program.op}: {node.detail.format(int(actual[errors][0]), int(bound[errors][0]))}")
        return torch.where(is_invalid, 0, value)

    def _compute_reduce(self, node: Node) -> Tensor:
        (body, *reduced_axes), kind, axes = node.args, node.detail[0], _sort_axes(ir.collect_axes(node.args))
        x, dims, fill = self._get_aligned_value(body, axes), [axes.index(axis) for axis in reduced_axes], 0.0
        if kind != "sum":
            max_value = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max
            fill = max_value if kind == "min" else -max_value - 1
        x = self._mask_padding(x, axes, reduced_axes, fill or 0).expand(self._get_shape(axes))
        if kind == "sum" or 0 in self._get_shape(reduced_axes):
            return x.sum(dims) + fill if fill else x.sum(dims)
        return x.amax(dims) if kind == "max" else x.amin(dims)

    def _resolve_indices(self, x: Tensor, indices: Sequence[Node]) -> _IndexedView:
        use_counts = Counter(axis for index in indices for axis in index.axes)
        gathered: list[Node] = []
        sliced: list[Node] = []
        is_sliced: list[bool] = []
        for index in indices:
            (axis, start), step = (index.args, index.detail) if index.op == "affine" else ((index, ir.make_size(0)), 1)
            if index.op == "size":
                x = x.select(len(is_sliced), index.detail)
                continue
            is_slice = axis.op == "axis" and not axis.args and use_counts[axis] == 1 and start.op == "size" and step > 0
            if is_slice and self._sizes[axis] != x.shape[len(is_sliced)]:
                key = slice(start.detail, start.detail + step * self._sizes[axis], step)
                x = x[(slice(None),) * len(is_sliced) + (key,)]
            (sliced if is_slice else gathered).append(axis if is_slice else index)
            is_sliced.append(is_slice)
        x, row_indices = x.permute(sorted(range(x.ndim), key=is_sliced.__getitem__)), None
        axes = _sort_axes(ir.collect_axes(gathered))
        for index, size in zip(gathered, x.shape, strict=False):
            clamped_index = self._get_aligned_value(index, axes).clamp(0, size - 1)  # padding may be out of bounds
            row_indices = clamped_index if row_indices is None else row_indices * size + clamped_index
        return _IndexedView(
            x, None if row_indices is None else row_indices.expand(self._get_shape(axes)), axes, tuple(sliced)
        )

    def _compute_load(self, node: Node, axes: Sequence[Node]) -> Tensor:
        if not (x := self._tensors[node.detail]).numel():
            return x.new_zeros(self._get_shape(axes))
        view, row_indices, gathered, sliced = self._resolve_indices(x, node.args)
        if row_indices is not None:
            table = view.reshape(-1, *self._get_shape(sliced))
            view = table.index_select(0, row_indices.reshape(-1)).view(self._get_shape(gathered + sliced))
        return _align_axes(view, gathered + sliced, axes)

    def _compute_write(self, shape: Sequence[int], write: Write) -> Tensor:
        write_axes = _sort_axes(ir.collect_axes(write.indices))
        value = self._mask_padding(self._get_aligned_value(write.value, write_axes), write_axes, write_axes, False)
        value, output = value.expand(self._get_shape(write_axes)), value.new_zeros(shape)
        if not output.numel():
            return output
        view, row_indices, gathered, sliced = self._resolve_indices(output, write.indices)
        value = _align_axes(value, write_axes, gathered + sliced)
        if row_indices is not None:
            row_shape = self._get_shape(sliced)
            table = value.new_zeros(math.prod(view.shape[: view.ndim - len(sliced)]), *row_shape)
            rows = value.reshape(row_indices.numel(), *row_shape)
            value = composite.add_rows(table, 0, row_indices.reshape(-1), rows).reshape(view.shape)
        view.copy_(value)
        return output

    def _compute_result(self, result: Result) -> Tensor:
        parts = [self._compute_write(result.shape, write) for write in result.writes]
        return sum(parts[1:], parts[0]).to(result.dtype)


def interpret_program(
    call: "ProgramCall", tensors: Sequence[Tensor | None], max_element_count: float = math.inf
) -> list[Tensor]:
    """Compute the results of `call` on `tensors`.

    Raises:
        LoopRequired: Only if `max_element_count` is finite: a node exceeds it, or Python arithmetic would raise.
        IndexError: A run-time check fails.
    """
    program, _, device = call
    # A forward program calls PyTorch's functions, for bitwise equal results. A gradient's calls exist only as formulas.
    with torch.autocast(device.type, enabled=False):
        return _Interpreter(call, tensors, max_element_count).compute_results(
            program.results if program.checks else program.inlined
        )
