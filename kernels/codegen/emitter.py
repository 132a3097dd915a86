"""Code generation from IR nodes to the statements and arguments of one kernel.

Sizes, strides and most constants are kernel arguments, so the source is independent of their values.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from minigrad.kernels.codegen import ir, template
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.codegen.primitives import PRIMITIVES
from minigrad.kernels.codegen.tiling import Store, Tiling
from minigrad.kernels.runtime.iteration import IterationSpace, compute_extent, hint_value
from minigrad.kernels.runtime.launch import (
    TRITON_DTYPES,
    Launch,
    Multiple,
    Pointer,
    Scalar,
    TensorLayout,
    cdiv,
    make_vector_pointer,
    select_offset_dtype,
)
from minigrad.kernels.segment.reduce_launch import get_reduction_identity

_INLINED_CONSTANTS = {"0", "1", "0.0", "1.0", "-1.0"}  # these enable constant folding
_COMBINE_EXPRESSIONS = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_SCALAR_TYPE_CODES = {torch.float32: "fp32", torch.float64: "fp64"}  # any other scalar is passed as "i64"


def _format_dtype(dtype: torch.dtype | None) -> str:
    if dtype is None:
        return "OFFSET_DTYPE"
    return "tl.int1" if dtype == torch.bool else template.format_dtype(TRITON_DTYPES[dtype])


def _format_identity(reduction: str, dtype: Any) -> str:
    value = get_reduction_identity(reduction, dtype)
    return f"float('{value}')" if math.isinf(value) else str(value)


def _needs_bounds_mask(index: Node) -> bool:
    """A failed check yields index 0, which is still out of bounds in an empty dimension or after a slice's offset."""
    return index.op == "check" or (index.op == "affine" and any(map(_needs_bounds_mask, index.args)))


class KernelEmitter:
    """Generates the kernel that executes `stores`, using `template.generate_kernel`.

    The kernel's per-call arguments are the buffers in `pointer_names`, `error_ptr`, and the scalars that
    `make_scalar_getter` gives. A subclass may override `_emit_prologue` and `_emit_expression`.

    Args:
        op_name: the prefix of the kernel's name and of its error messages.
        stores: the stores to execute.
        tiling: their tile shape.
        layouts: the layout of each buffer.
        error_messages: a list to which each check's message is appended, at its `ErrorRecord.check_index`. With None,
            checks report no errors.

    Attributes:
        kernel: the `triton.jit` function.
        pointer_names: the parameter name for the index of each buffer that the kernel accesses, in parameter order.
    """

    device_modules: tuple[ModuleType, ...] = ()  # further modules whose device functions the statements call

    def __init__(
        self,
        op_name: str,
        stores: Sequence[Store],
        tiling: Tiling,
        layouts: Sequence[TensorLayout],
        error_messages: list[str] | None,
    ) -> None:
        self.op_name, self.tiling, self.layouts, self._error_messages = op_name, tiling, layouts, error_messages
        self.pointer_names: dict[int, str] = {}
        self._number_nodes: list[Any] = []  # the "number" and "constant" nodes that are scalar arguments
        self._constant_nodes: list[Any] = []
        self._size_arguments: list[Any] = []  # the kernel's `sizes`
        self._row_strides: list[tuple[int, ...]] = []  # the operands of the kernel's `row_layout`
        self._variables: dict[Node, str] = {}  # the nodes that are in scope
        self._masks: dict[Node, str] = dict.fromkeys(tiling.row_axes, "row_mask")  # one for each axis in scope
        self._padded_masks: dict[Node, str] = {}  # for ragged axes: masks with the length rounded up to whole vectors
        self._variable_count = self._max_offset = 0

        self._statements = prologue = [f"zero = tl.full({(1,) * tiling.rank}, 0, OFFSET_DTYPE)"]
        for axis in tiling.grid_axes:
            block_count = self._emit_assignment(f"tl.cdiv({self._format_length(axis)}, {tiling.block_sizes[axis]})")
            self._emit_axis(axis, f"program % {block_count}")
            prologue.append(f"program //= {block_count}")
        for axis in tiling.resident_axes:
            self._emit_axis(axis, "0")
        accumulators = {
            store: self._emit_accumulator(store.reduction, store.value, [*tiling.row_axes, *store.indices])
            for store in stores
            if store.reduction
        }
        prologue_variables = dict(self._variables)

        body: list[str] = []
        self._statements = body
        for store in stores:
            if store.reduction:
                axes = [*tiling.row_axes, *store.indices]
                self._emit_accumulation(accumulators[store], store.reduction, store.value, axes)
            else:
                axes = ir.sort_axes(ir.collect_axes(store.indices))
                self._emit_loops(axes, store.nodes, partial(self._emit_store, store))

        self._variables, self._statements = prologue_variables, (epilogue := [])
        for store, accumulator in accumulators.items():
            layout, pointer = layouts[store.buffer_index], self._get_pointer_name(store.buffer_index)
            start = f"{pointer} + program * {self._add_size_argument(layout.strides[0], hint=True)}"
            offset, mask = self._format_access(layout.shape[1:], layout.strides[1:], store.indices)
            epilogue.append(f"tl.store({start} + {offset}, reduce_dim({accumulator}, 0, {store.reduction!r}), {mask})")

        prologue[:0] = self._emit_prologue()
        parameters = [*self.pointer_names.values(), "error_ptr"]
        parameters += [f"number{k}_value" for k in range(len(self._number_nodes))]
        parameters += [f"constant{k}_value" for k in range(len(self._constant_nodes))]
        self.kernel = template.generate_kernel(
            f"{op_name}_kernel", parameters, prologue, body, epilogue, tiling.rank, self.device_modules
        )

    def build_launch(self, partition_count: int, has_error_record: bool, device: torch.device) -> Launch:
        """Bind the kernel to its grid and sizes.

        Args:
            partition_count: the number of programs that divide the rows if a store reduces across them, or else 0.
            has_error_record: whether failed checks write to `error_ptr` instead of asserting.
            device: the device of the buffers.
        """
        tiling, vector_width = self.tiling, self.tiling.vector_width
        layouts = [self.layouts[i] for i in self.pointer_names]
        row_shape = [axis.detail.limit for axis in tiling.row_axes]
        rows = IterationSpace(row_shape, *self._row_strides or [(0,) * len(row_shape)])
        if tiling.rank == 1:
            row_layout = rows.build_layout(math.gcd(vector_width, rows.sizes[-1]))
        else:
            row_layout = rows.build_tile_layout(vector_width)
        vectorizes_rows = tiling.is_contiguous_across_rows and rows.sizes[-1] % vector_width == 0
        per_call = [
            *(make_vector_pointer(x.dtype, vector_width) for x in layouts),
            Pointer(torch.int64) if has_error_record else None,
            *(Scalar(_SCALAR_TYPE_CODES.get(node.dtype, "i64")) for node in self._number_nodes + self._constant_nodes),
        ]
        block_count = cdiv(rows.element_count, tiling.row_block_size)
        padded_row_count = rows.element_count + partition_count * tiling.row_block_size
        extents = [compute_extent(x.shape, x.strides) for x in layouts]
        return Launch(
            self.kernel,
            (partition_count or block_count) * tiling.grid_tile_count,
            device,
            tiling.num_warps,
            **dict(zip(self.kernel.arg_names, per_call, strict=False)),
            row_count=Multiple(rows.element_count, vector_width) if vectorizes_rows else rows.element_count,
            block_stride=partition_count,
            blocks_per_program=cdiv(block_count, partition_count or 1),
            row_layout=row_layout,
            sizes=tuple(self._size_arguments),
            OFFSET_DTYPE=select_offset_dtype(self._max_offset, padded_row_count, *extents),
            BLOCK_SIZE=tiling.row_block_size,
        )

    def make_scalar_getter(self) -> Callable[[Sequence[float]], list[float]]:
        """Return a function that maps a call's Python numbers to the kernel's scalar arguments."""
        number_indices = [node.detail for node in self._number_nodes]
        constants = [(float if node.dtype.is_floating_point else int)(node.detail) for node in self._constant_nodes]
        return lambda numbers: [numbers[k] for k in number_indices] + constants

    def _emit_prologue(self) -> list[str]:
        """Return the kernel's first statements. This is called last, when `pointer_names` is complete."""
        return [template.DEFAULT_PROLOGUE]

    def _emit_assignment(self, expression: str) -> str:
        """Assign `expression` to a new variable, and return its name."""
        self._variable_count += 1
        self._statements.append(f"v{self._variable_count} = {expression}")
        return f"v{self._variable_count}"

    def _add_size_argument(self, value: int, hint: bool = False) -> str:
        """Append `value` to `sizes`, with `hint_value` if `hint` is set, and return the expression that reads it.

        Equal values are not merged, since that would make the source depend on which sizes happen to be equal.
        """
        self._size_arguments.append(hint_value(value, self.tiling.vector_width) if hint else value)
        self._max_offset = max(self._max_offset, abs(value))
        return f"tl.full((), sizes[{len(self._size_arguments) - 1}], OFFSET_DTYPE)"

    def _get_pointer_name(self, buffer_index: int) -> str:
        """Return the name of a buffer's parameter, which the first use adds."""
        return self.pointer_names.setdefault(buffer_index, f"buffer{len(self.pointer_names)}_ptr")

    def _add_row_operand(self, strides: Iterable[int]) -> str:
        """Add an operand with these strides along the row axes to `row_layout`, and return its offset expression."""
        self._row_strides.append(tuple(strides))
        return f"compute_offset(row_index, row_layout, {len(self._row_strides) - 1})"

    def _get_variable(self, node: Node) -> str:
        """Return an expression for the value of `node`, first emitting its computation if it is not in scope."""
        if node.op == "size":
            return f"(zero + {self._add_size_argument(node.detail)})"
        if node not in self._variables:
            self._emit_nodes([node])
        if node not in self._variables:  # a row axis: its coordinate is the offset for one-hot strides
            coordinate = self._add_row_operand(int(axis is node) for axis in self.tiling.row_axes)
            self._variables[node] = self._emit_assignment(coordinate)
        return self._variables[node]

    def _emit_nodes(self, roots: Iterable[Node]) -> None:
        """Emit `roots` and their dependencies, except those that vary along an axis that is not in scope yet."""
        for node in ir.traverse_postorder(roots, self._variables.__contains__):
            if node.op not in ("axis", "size") and node not in self._variables and self._masks.keys() >= node.axes:
                self._variables[node] = self._emit_assignment(self._emit_expression(node))

    def _emit_expression(self, node: Node) -> str:
        """Return the expression that computes `node`, after emitting any statements that it needs."""
        dtype = _format_dtype(node.dtype)
        if node.op == "constant" and node.detail in _INLINED_CONSTANTS:
            return f"tl.full(zero.shape, {node.detail}, {dtype})"
        if node.op in ("constant", "number"):
            scalars = self._number_nodes if node.op == "number" else self._constant_nodes
            scalars.append(node)
            argument_dtype = dtype if node.dtype and node.dtype.is_floating_point else "tl.int64"
            return f"tl.full(zero.shape, {node.op}{len(scalars) - 1}_value, {argument_dtype}).to({dtype})"
        if node.op == "load":
            layout = self.layouts[node.detail]
            offset, mask = self._format_access(layout.shape, layout.strides, node.args, is_load=True)
            value = f"tl.load({self._get_pointer_name(node.detail)} + {offset}, {mask}, 0)"
            return f"{value} != 0" if node.dtype == torch.bool else f"{value}.to({dtype})"
        if node.op == "reduce":
            return self._emit_reduction(node.detail[0], node.args[0], node.args[1:])
        if node.op == "affine":
            (index, start), step = node.args, node.detail
            base = self._add_size_argument(start.detail, hint=True) if start.op == "size" else self._get_variable(start)
            return f"{base} + {self._get_variable(index)} * {self._add_size_argument(step, hint=step == 1)}"
        args = [self._get_variable(arg) for arg in node.args]
        if node.op == "check":
            return self._emit_check(node, *args)
        return PRIMITIVES[node.op].format(*args, dtype=dtype)

    def _emit_check(self, node: Node, result: str, failed: str, value: str, bound: str) -> str:
        if self._error_messages is not None:
            check_index = len(self._error_messages)
            self._error_messages.append(node.detail)
            message = (
                f"{self.op_name}: {node.detail.format('?', '?')} (inside minigrad.checked() this is an IndexError)"
            )
            condition = f"{failed} & {self._format_mask(node.axes)}"
            self._statements.append(
                f"report_failed_check({condition}, {value}, {bound}, error_ptr, {check_index}, {message!r})"
            )
        return f"tl.where({failed}, 0, {result}).to(OFFSET_DTYPE)"

    def _format_mask(self, axes: Iterable[Node], padded_axes: Iterable[Node] = ()) -> str:
        masks = [(self._padded_masks if axis in padded_axes else self._masks)[axis] for axis in ir.sort_axes(axes)]
        return " & ".join(dict.fromkeys(masks)) or "(zero == 0)"

    def _format_access(
        self, shape: Sequence[int], strides: Sequence[int], indices: Sequence[Node], is_load: bool = False
    ) -> tuple[str, str]:
        """Return the offset and mask expressions for the element at `indices` of a buffer."""
        row_strides, terms, bounds_masks, padded_axes = dict.fromkeys(self.tiling.row_axes, 0), [], [], []
        for index, size, stride in zip(indices, shape, strides, strict=True):
            if index in row_strides:
                row_strides[index] += stride
            elif index is not ir.make_size(0):
                terms.append(f"{self._get_variable(index)} * {self._add_size_argument(stride, hint=True)}")
            if _needs_bounds_mask(index):
                variable = self._get_variable(index)
                bounds_masks.append(f"({variable} >= 0) & ({variable} < {self._add_size_argument(size)})")
            # A ragged load may read all of its last vector if that is within the tensor. The extra values are unused.
            is_only_use = sum(index in other.axes for other in indices) == 1
            if is_load and index in self._padded_masks and is_only_use and size % self.tiling.vector_width == 0:
                padded_axes.append(index)
        if any(index in row_strides for index in indices):
            terms.insert(0, self._add_row_operand(row_strides.values()))
        axes = ir.collect_axes(indices)
        terms += [] if axes else ["zero"]
        return f"({' + '.join(terms)})", " & ".join([self._format_mask(axes, padded_axes), *bounds_masks])

    def _emit_store(self, store: Store) -> None:
        layout, pointer = self.layouts[store.buffer_index], self._get_pointer_name(store.buffer_index)
        value = f"round_to_dtype({self._get_variable(store.value)}, {pointer}.dtype.element_ty)"
        offset, mask = self._format_access(layout.shape, layout.strides, store.indices)
        self._statements.append(f"tl.store({pointer} + {offset}, {value}, {mask})")

    def _format_length(self, axis: Node) -> str:
        self._max_offset = max(self._max_offset, axis.detail.limit)
        if axis.args:
            return f"tl.where({self._format_mask(axis.args[0].axes)}, {self._get_variable(axis.args[0])}, 0)"
        return self._add_size_argument(axis.detail.limit, hint=not axis.detail.typical and axis.detail.limit > 1)

    def _emit_axis(self, axis: Node, block_index: str, length: str | None = None) -> None:
        """Bring an inner axis into scope: emit its coordinates and masks for the block at `block_index`."""
        tiling, length = self.tiling, length or self._format_length(axis)
        block_size, width = tiling.block_sizes[axis], tiling.vector_width
        unsqueeze = template.format_unsqueeze(tiling.tile_dims[axis], tiling.rank)
        coordinates = f"{block_index} * {block_size} + tl.arange(0, {block_size}){unsqueeze}.to(OFFSET_DTYPE)"
        if axis.args:  # broadcast to the shape of the mask
            coordinates += f" + tl.full({length}.shape, 0, OFFSET_DTYPE)"
        self._variables[axis] = variable = self._emit_assignment(coordinates)
        self._masks[axis] = self._emit_assignment(f"{variable} < {length}")
        if axis.args:
            self._padded_masks[axis] = self._emit_assignment(f"{variable} < tl.cdiv({length}, {width}) * {width}")

    def _emit_loops(self, axes: Sequence[Node], roots: Sequence[Node], emit_body: Callable[[], None]) -> None:
        """Call `emit_body` inside a loop for each of `axes` that needs one, hoisting the invariants of `roots`."""
        self._emit_nodes(roots)
        tiling = self.tiling
        loop_axes = [x for x in axes if x in tiling.block_sizes and x not in (*tiling.resident_axes, *tiling.grid_axes)]
        if not loop_axes:
            emit_body()
            return
        axis, outer_scope = loop_axes[0], (self._statements, self._variables, self._masks, self._padded_masks)
        length = self._emit_assignment(self._format_length(axis))
        max_length = self._emit_assignment(f"tl.max({length})") if axis.args else length
        block_index = self._emit_assignment("tl.full((), 0, OFFSET_DTYPE)")
        self._variables = {node: name for node, name in self._variables.items() if axis not in node.axes}
        self._statements, self._masks, self._padded_masks = [], dict(self._masks), dict(self._padded_masks)
        self._emit_axis(axis, block_index, length)
        self._emit_loops(loop_axes[1:], roots, emit_body)
        loop_body = template.indent_statements([*self._statements, f"{block_index} += 1"])
        self._statements, self._variables, self._masks, self._padded_masks = outer_scope
        self._statements += [f"while {block_index} * {tiling.block_sizes[axis]} < {max_length}:", *loop_body]

    def _emit_accumulator(self, reduction: str, value: Node, axes: Iterable[Node]) -> str:
        shape = ["1"] * self.tiling.rank
        for axis in ir.collect_axes([value, *axes]):
            shape[self.tiling.tile_dims.get(axis, 0)] = str(self.tiling.block_sizes.get(axis, "BLOCK_SIZE"))
        identity = _format_identity(reduction, value.dtype)
        return self._emit_assignment(f"tl.full(({', '.join(shape)},), {identity}, {_format_dtype(value.dtype)})")

    def _format_masked_term(self, reduction: str, value: Node, axes: Iterable[Node]) -> str:
        mask = self._format_mask(ir.collect_axes(axes))
        return f"tl.where({mask}, {self._get_variable(value)}, {_format_identity(reduction, value.dtype)})"

    def _emit_accumulation(self, accumulator: str, reduction: str, value: Node, axes: Iterable[Node]) -> None:
        term = self._format_masked_term(reduction, value, axes)
        self._statements.append(f"{accumulator} = {_COMBINE_EXPRESSIONS[reduction].format(accumulator, term)}")

    def _emit_reduction(self, reduction: str, body: Node, axes: Sequence[Node]) -> str:
        if all(axis in self.tiling.resident_axes for axis in axes):
            result = self._format_masked_term(reduction, body, axes)
        else:
            result = self._emit_accumulator(reduction, body, axes)
            self._emit_loops(axes, [body], partial(self._emit_accumulation, result, reduction, body, axes))
        for axis in axes:
            result = f"reduce_dim({result}, {self.tiling.tile_dims[axis]}, {reduction!r})"
        return result
