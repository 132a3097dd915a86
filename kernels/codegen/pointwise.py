"""The launchers of the elementwise ops: broadcasting, strides and type promotion around the formula kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigrad.kernels.codegen.formulas import FORMULAS, Formula, Operand, check_broadcast, check_integer_range
from minigrad.kernels.codegen.ir import get_compute_dtype
from minigrad.kernels.codegen.template import Input, Output, generate_formula_kernel
from minigrad.kernels.runtime.iteration import IterationSpace, compute_extent
from minigrad.kernels.runtime.launch import (
    TRITON_DTYPES,
    Launch,
    Pointer,
    Scalar,
    TensorLayout,
    cache_plan,
    cdiv,
    check_operands,
    make_vector_pointer,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import Allocator, compute_ordered_strides, make_allocator

BLOCK_SIZE = 1024
BLOCKS_PER_PROGRAM = 16  # blocks that one program accumulates for the gradient of a periodic input
MIN_SEGMENT_LENGTH = 256  # a block sums its segments sequentially, so `sum_to_size` is faster for shorter ones


def _make_input(name: str, dtype: torch.dtype, is_number: bool = False) -> Input:
    return Input(name, TRITON_DTYPES[dtype], TRITON_DTYPES[get_compute_dtype(dtype)], is_number)


class OutputGeometry:
    """The broadcast shape of `operands` and the output's strides. Kernels iterate in the output's memory order.

    As in PyTorch, that order is the one of the first operand that is not broadcast.

    Attributes:
        dim_order: the dimensions, outermost in memory first.
        plane_bytes: the size of one flag's bit plane, padded to whole blocks.
    """

    def __init__(self, op_name: str, operands: Sequence[TensorLayout]) -> None:
        check_broadcast(op_name, [x.shape for x in operands])
        rank = max(len(x.shape) for x in operands)
        shapes = [(1,) * (rank - len(x.shape)) + tuple(x.shape) for x in operands]
        self.shape = tuple(min(set(sizes) - {1}, default=1) for sizes in zip(*shapes, strict=True))
        self.element_count, self.device = math.prod(self.shape), operands[0].device
        self.dim_order = list(range(rank))
        nontrivial_dims = [d for d in self.dim_order if self.shape[d] > 1]
        for strides in map(self.broadcast_strides, operands):
            if all(strides[d] for d in nontrivial_dims):
                for d, source in zip(nontrivial_dims, sorted(nontrivial_dims, key=lambda d: -strides[d]), strict=True):
                    self.dim_order[d] = source
                break
        self.strides = compute_ordered_strides(self.shape, self.dim_order)
        self.plane_bytes = cdiv(self.element_count, BLOCK_SIZE) * BLOCK_SIZE // 8

    def permute_to_memory_order(self, values: Sequence[int]) -> list[int]:
        """Return per-dimension `values` in the order of `dim_order`."""
        return [values[d] for d in self.dim_order]

    def broadcast_strides(self, x: TensorLayout) -> list[int]:
        """Return the strides of `x` expanded to `shape`, with 0 for dimensions of size 1."""
        strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
        return [0] * (len(self.shape) - len(strides)) + strides

    def split_sizes(self, x: TensorLayout) -> tuple[list[int], list[int]]:
        """Return two suffixes of the output's sizes in memory order, for an operand `x`.

        Returns:
            The *period*, after which the elements of `x` repeat, as a bias does after each row; and the *segment*, over
            which `x` is constant, as a column is over each row.
        """
        sizes = self.permute_to_memory_order(self.shape)
        operand_sizes = self.permute_to_memory_order((1,) * (len(sizes) - len(x.shape)) + tuple(x.shape))
        varying_dims = [d for d, size in enumerate(operand_sizes) if size > 1]
        return (sizes[varying_dims[0] :], sizes[varying_dims[-1] + 1 :]) if varying_dims else ([], sizes)

    def make_output_allocator(self, dtype: torch.dtype) -> Allocator:
        """Return a function that allocates a tensor with `shape` and `strides`."""
        return make_allocator(self.shape, dtype, self.device, self.strides)

    def build_launch(
        self,
        kernel: Any,
        inputs: Sequence[TensorLayout],
        output_dtypes: Sequence[torch.dtype],
        scalars: Sequence[Scalar] = (),
        block_stride: int = 0,
        segment_lengths: Sequence[int] = (),
    ) -> Launch:
        """Bind a kernel from `generate_formula_kernel`.

        Args:
            kernel: the kernel.
            inputs: its tensor inputs.
            output_dtypes: the dtype of each of its outputs.
            scalars: its number inputs.
            block_stride: if nonzero, each program processes `BLOCKS_PER_PROGRAM` blocks that are this many apart.
            segment_lengths: one for each output with `is_segmented`.
        """
        strides = [self.permute_to_memory_order(self.broadcast_strides(x)) for x in inputs]
        space = IterationSpace(self.permute_to_memory_order(self.shape), *strides)
        dtypes = [x.dtype for x in inputs] + list(output_dtypes)
        vector_width = 16 // max(dtype.itemsize for dtype in (*dtypes, torch.float16))
        per_call = [*(make_vector_pointer(dtype, vector_width) for dtype in dtypes), Pointer(torch.uint8), *scalars]
        block_count = cdiv(self.element_count, BLOCK_SIZE)
        padded_count = self.element_count + block_stride * BLOCKS_PER_PROGRAM * BLOCK_SIZE
        return Launch(
            kernel,
            cdiv(block_count, block_stride * BLOCKS_PER_PROGRAM) * block_stride if block_stride else block_count,
            self.device,
            **dict(zip(kernel.arg_names, per_call, strict=False)),
            row_count=self.element_count,
            block_stride=block_stride,
            blocks_per_program=BLOCKS_PER_PROGRAM,
            row_layout=space.build_layout(math.gcd(vector_width, space.sizes[-1])),
            sizes=(self.plane_bytes, *segment_lengths),
            OFFSET_DTYPE=select_offset_dtype(padded_count, *(compute_extent(x.shape, x.strides) for x in inputs)),
            BLOCK_SIZE=BLOCK_SIZE,
        )


class BackwardPlan:
    """Everything except the saved flags that the backward pass of one call signature needs.

    Attributes:
        dtype: the dtype of the forward output.
        gradient_layouts: the layout of each input that needs a gradient, and None for each other.
        flag_names: the flags that the forward kernel saves, in the order of their bit planes.
    """

    def __init__(
        self,
        op_name: str,
        formula: Formula,
        geometry: OutputGeometry,
        dtype: torch.dtype,
        gradient_layouts: Sequence[TensorLayout | None],
    ) -> None:
        self.op_name, self.formula, self.geometry, self.dtype = op_name, formula, geometry, dtype
        self.gradient_layouts = gradient_layouts
        self.flag_names = tuple(formula.get_required_flags([layout is not None for layout in gradient_layouts]))

    def launch_backward(self, flags: Tensor, grad: Tensor) -> list[Tensor | None]:
        """Return each input's gradient, or None if it needs none, from the saved `flags` and the upstream `grad`."""
        launch, allocators, finalizers = _build_backward_launch(self, grad.stride())
        outputs = [allocate() for allocate in allocators]
        launch(grad.data_ptr(), *[y.data_ptr() for y in outputs], flags.data_ptr())
        remaining = iter(outputs)
        return [finalize and finalize(next(remaining)) for finalize in finalizers]

    def compute_reference_gradient(self, flags: Tensor, input_index: int, grad: Tensor) -> Tensor:
        """Return one input's gradient in the broadcast shape, computed with differentiable PyTorch ops."""
        shifts = torch.arange(8, dtype=torch.uint8, device=flags.device)
        planes = ((flags[..., None] >> shifts) & 1).bool().flatten(1)
        masks = {
            name: plane.as_strided(self.geometry.shape, self.geometry.strides)
            for name, plane in zip(self.flag_names, planes, strict=True)
        }
        expression = self.formula.gradients[self.formula.inputs[input_index]]
        return eval(expression, {"where": torch.where, "grad": grad, **masks})


class _BackwardLaunch(NamedTuple):
    launch: Launch
    allocators: list[Allocator]  # one per output of the kernel
    finalizers: list[Callable[[Tensor], Tensor] | None]  # one per input: from the kernel's output to the gradient


@cache_plan
def _build_backward_launch(plan: BackwardPlan, grad_strides: Sequence[int]) -> _BackwardLaunch:
    """The gradient of a broadcast input is a sum. The kernel computes partial sums where it can, and PyTorch the rest.

    The bit planes fix the kernel's iteration order, so it handles two patterns of `OutputGeometry.split_sizes`: a
    program accumulates blocks that are a multiple of the period apart, or a block sums each segment that it overlaps.
    """
    geometry, accumulator_dtype = plan.geometry, get_compute_dtype(plan.dtype)
    layouts = {i: layout for i, layout in enumerate(plan.gradient_layouts) if layout is not None}
    periods, segments = {}, {}
    for i, layout in layouts.items():
        period, segment = geometry.split_sizes(layout)
        if 0 < math.lcm(math.prod(period), BLOCK_SIZE) * BLOCKS_PER_PROGRAM <= geometry.element_count:
            periods[i] = period
        elif MIN_SEGMENT_LENGTH <= math.prod(segment) <= geometry.element_count:
            segments[i] = segment
    block_stride = math.lcm(BLOCK_SIZE, *map(math.prod, periods.values())) // BLOCK_SIZE if periods else 0
    sizes = geometry.permute_to_memory_order(geometry.shape)
    inverse_order = sorted(range(len(sizes)), key=geometry.dim_order.__getitem__)

    def make_finalizer(i: int, layout: TensorLayout) -> Callable[[Tensor], Tensor]:
        shape, dtype = layout.shape, layout.dtype
        if i in periods:
            sum_shape, dim = [1] * (len(sizes) - len(periods[i])) + periods[i], 0
        elif i in segments:
            sum_shape, dim = sizes[: -len(segments[i])] + [1] * len(segments[i]), 1
        elif tuple(shape) == geometry.shape and dtype == plan.dtype:
            return lambda y: y
        else:
            return lambda y: y.sum_to_size(shape).to(dtype)
        partial_shape = (math.prod(sum_shape), -1) if dim else (-1, math.prod(sum_shape))
        return lambda y: (
            y.view(partial_shape).sum(dim).view(sum_shape).permute(inverse_order).sum_to_size(shape).to(dtype)
        )

    outputs = tuple(
        Output(
            f"grad_{name}",
            plan.formula.gradients[name],
            accumulator_dtype=TRITON_DTYPES[accumulator_dtype] if i in periods else None,
            is_segmented=i in segments,
        )
        for i, name in enumerate(plan.formula.inputs)
        if i in layouts
    )
    kernel = generate_formula_kernel(
        f"{plan.op_name}_backward_kernel", (_make_input("grad", plan.dtype),), plan.flag_names, (), (), outputs
    )
    lengths = {i: math.prod(segment) for i, segment in segments.items()}
    launch = geometry.build_launch(
        kernel,
        [TensorLayout(geometry.shape, grad_strides, plan.dtype, geometry.device)],
        [accumulator_dtype if i in periods or i in segments else plan.dtype for i in layouts],
        block_stride=block_stride,
        segment_lengths=list(lengths.values()),
    )
    partial_counts = dict.fromkeys(periods, launch.program_count * BLOCK_SIZE)
    for i, length in lengths.items():
        partial_counts[i] = geometry.element_count // length * (cdiv(length - 1, BLOCK_SIZE) + 1)
    allocators = [
        make_allocator((partial_counts[i],), accumulator_dtype, geometry.device)
        if i in partial_counts
        else geometry.make_output_allocator(plan.dtype)
        for i in layouts
    ]
    finalizers = [layout and make_finalizer(i, layout) for i, layout in enumerate(plan.gradient_layouts)]
    return _BackwardLaunch(launch, allocators, finalizers)


class _ForwardPlan(NamedTuple):
    launch: Launch
    allocate_output: Allocator
    numbers: list[tuple[int, torch.dtype]]  # the index and the promoted dtype of each operand that is a Python number
    backward_plan: BackwardPlan | None
    allocate_flags: Allocator | None


@cache_plan
def _build_forward_plan(op_name: str, needs_grad: Sequence[bool] | None, *operands: Any) -> _ForwardPlan:
    """Each of `operands` is a tuple with the fields of `TensorLayout`, or the type of a Python number."""
    formula = FORMULAS[op_name]
    layouts = {i: TensorLayout(*x) for i, x in enumerate(operands) if isinstance(x, tuple)}
    for layout in layouts.values():
        check_operands(op_name, layout.dtype, *(x.device for x in layouts.values()))
    # Promotion and overloads depend only on dtypes, `requires_grad` and whether a tensor is 0-d.
    samples = [
        torch.zeros([1] * bool(layouts[i].shape), dtype=layouts[i].dtype, device="cpu") if i in layouts else x()
        for i, x in enumerate(operands)
    ]
    output_dtype, dtypes = formula.evaluate_reference(samples).dtype, formula.compute_operand_dtypes(samples)
    for sample, needed in zip(samples, needs_grad or (), strict=False):
        if needed:
            sample.requires_grad_()
    formula = formula.select_overload(samples)
    geometry = OutputGeometry(op_name, list(layouts.values()))
    backward_plan = allocate_flags = None
    if needs_grad is not None:
        gradient_layouts = [layouts[i] if needed else None for i, needed in enumerate(needs_grad)]
        backward_plan = BackwardPlan(op_name, formula, geometry, output_dtype, gradient_layouts)
        flags_shape = len(backward_plan.flag_names), geometry.plane_bytes
        allocate_flags = make_allocator(flags_shape, torch.uint8, geometry.device)
    kernel = generate_formula_kernel(
        f"{op_name}_kernel",
        tuple(_make_input(name, dtypes[i], i not in layouts) for i, name in enumerate(formula.inputs)),
        (),
        tuple(f"{flag} = {condition}" for flag, condition in formula.flags.items()),
        backward_plan.flag_names if backward_plan else (),
        (Output("output", formula.value),),
    )
    numbers = [(i, dtypes[i]) for i in range(len(operands)) if i not in layouts]
    scalars = [Scalar("fp64" if dtype.is_floating_point else "i64") for _, dtype in numbers]
    launch = geometry.build_launch(kernel, list(layouts.values()), [output_dtype], scalars)
    return _ForwardPlan(launch, geometry.make_output_allocator(output_dtype), numbers, backward_plan, allocate_flags)


def _convert_number(value: Any, dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float(value)
    check_integer_range(value, dtype)
    return int(value)


def launch_elementwise(
    op_name: str, operands: Sequence[Operand], needs_grad: Sequence[bool] | None
) -> tuple[Tensor, Tensor | None, BackwardPlan | None]:
    """Run the forward kernel of an elementwise op.

    Args:
        op_name: a key of `FORMULAS`.
        operands: broadcastable tensors, at least one, and Python numbers.
        needs_grad: a tuple that says for each operand whether it needs a gradient, or None for no backward pass.

    Returns:
        The output, the flags to save (uint8, one bit plane per row) and the plan that reads them. The last two are None
        if `needs_grad` is.

    Raises:
        TypeError: a dtype is not supported.
        ValueError: the shapes do not broadcast, or the devices differ.
        OverflowError: a number is out of range for its promoted integer dtype.
    """
    layouts, pointers = [], []
    for x in operands:
        if type(x) is not float and isinstance(x, Tensor):
            layouts.append((x.shape, x.stride(), x.dtype, x.device))
            pointers.append(x.data_ptr())
        else:
            layouts.append(type(x))  # type: ignore[arg-type]
    launch, allocate_output, numbers, backward_plan, allocate_flags = _build_forward_plan(op_name, needs_grad, *layouts)
    output, flags = allocate_output(), allocate_flags and allocate_flags()
    values = [_convert_number(operands[i], dtype) for i, dtype in numbers] if numbers else numbers
    launch(*pointers, output.data_ptr(), 0 if flags is None else flags.data_ptr(), *values)
    return output, flags, backward_plan
