"""The launcher of fused functions: it lowers a program for given input strides, then allocates and runs its steps."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from minigrad.kernels.codegen.emitter import KernelEmitter
from minigrad.kernels.codegen.ir import Result
from minigrad.kernels.codegen.lower_writes import lower_result
from minigrad.kernels.codegen.schedule import ExternalCall, KernelGroup, Schedule
from minigrad.kernels.codegen.tiling import Tiling
from minigrad.kernels.runtime import index_errors
from minigrad.kernels.runtime.launch import (
    Launch,
    TensorLayout,
    cache_plan,
    find_missing_variants,
    get_device_limits,
    load_variants,
)
from minigrad.kernels.runtime.private import make_allocator

Step = Callable[[list[Any], Sequence[float], int], None]  # called as `step(buffers, numbers, error_ptr)`


class FusedProgram(Hashable, Protocol):
    """The interface of `minigrad.fusion.programs.Program` that the generator uses. It is hashed by identity."""

    op: str  # "fuse" or "sapply", for kernel names and error messages
    inputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape and dtype of each tensor
    checks: bool  # whether "check" nodes report errors; a backward program does not repeat those of the forward pass

    @property
    def inlined(self) -> tuple[Result, ...]:
        """The results, in terms of the node kinds that `ir.Node` lists."""


def _allocate_zeros(allocate: Callable[[], Any]) -> Tensor:
    return allocate().zero_()


def _run_external_call(call: ExternalCall, buffers: list[Any], numbers: Sequence[float], error_ptr: int) -> None:
    for i, output in zip(call.output_buffers, call.function(*[buffers[i] for i in call.input_buffers]), strict=True):
        buffers[i] = output


class ExecutionPlan:
    """The allocations and steps of a program. Call it with the tensors and the Python numbers to get the results.

    Args:
        program: the traced function.
        strides: the strides of each input, or None for one that the program does not read.
        device: the device of the inputs.
        is_checked: whether a failed check raises IndexError instead of triggering a device-side assert.

    Attributes:
        result_strides: the strides of each result.
        needs_compilation: whether a kernel was not loaded when the plan was built, until `compile_kernels` is called.
    """

    def __init__(self, program: FusedProgram, strides: Sequence[Any], device: torch.device, is_checked: bool) -> None:
        inputs = [
            TensorLayout(shape, s, dtype, device) for (shape, dtype), s in zip(program.inputs, strides, strict=True)
        ]
        schedule = Schedule(inputs, device)
        self._result_buffers = [
            lower_result(schedule, result, preserves_layout=program.op == "fuse") for result in program.inlined
        ]
        self._op_name, self._device, self._is_checked = program.op, device, is_checked
        self._error_messages: list[str] | None = [] if program.checks else None
        self._launches: list[Launch] = []
        self._allocators: list[Callable[[], Any]] = []
        for i, layout in enumerate(schedule.layouts[len(inputs) :], len(inputs)):
            if i in schedule.needs_zeroing:
                allocate = make_allocator(layout.shape, layout.dtype, device, layout.strides)
                self._allocators.append(partial(_allocate_zeros, allocate) if schedule.needs_zeroing[i] else allocate)
            else:
                self._allocators.append(type(None))  # returns None; an external call supplies this buffer
        tasks: list[KernelGroup | ExternalCall] = [*schedule.fuse_groups(), *schedule.calls]
        self._steps = [
            self._build_kernel_step(task, schedule.layouts)
            if isinstance(task, KernelGroup)
            else partial(_run_external_call, task)
            for task in sorted(tasks, key=lambda task: task.level)
        ]
        self.result_strides = [schedule.layouts[i].strides for i in self._result_buffers]
        self.needs_compilation = bool(find_missing_variants(self._launches))

    def get_sources(self) -> list[str]:
        """Return the Triton source of each generated kernel, in launch order."""
        return [inspect.getsource(launch.kernel.fn) for launch in self._launches]

    def compile_kernels(self, *other_plans: "ExecutionPlan") -> None:
        """Compile the kernels of this plan and of `other_plans`, such as the backward pass, in parallel."""
        load_variants(find_missing_variants(launch for plan in (self, *other_plans) for launch in plan._launches))
        self.needs_compilation = False

    def _build_kernel_step(self, group: KernelGroup, layouts: Sequence[TensorLayout]) -> Step:
        tiling = Tiling(group.stores, group.row_axes, layouts, get_device_limits(self._device))
        emitter = KernelEmitter(self._op_name, group.stores, tiling, layouts, self._error_messages)
        has_error_record = self._is_checked and bool(self._error_messages)
        launch = emitter.build_launch(group.partition_count, has_error_record, self._device)
        self._launches.append(launch)
        buffer_indices, get_scalars = list(emitter.pointer_names), emitter.make_scalar_getter()

        def launch_kernel(buffers: list[Any], numbers: Sequence[float], error_ptr: int) -> None:
            launch(*[buffers[i].data_ptr() for i in buffer_indices], error_ptr, *get_scalars(numbers))

        return launch_kernel

    def __call__(self, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> list[Tensor]:
        if self.needs_compilation:
            self.compile_kernels()
        buffers: list[Any] = [*tensors, *[allocate() for allocate in self._allocators]]
        if self._is_checked and self._error_messages:
            run_steps = partial(self._run_steps, buffers, numbers)
            index_errors.launch_with_error_record(run_steps, self._raise_index_error, self._device)
        else:
            self._run_steps(buffers, numbers, 0)
        return [buffers[i] for i in self._result_buffers]

    def _run_steps(self, buffers: list[Any], numbers: Sequence[float], error_ptr: int) -> None:
        for step in self._steps:
            step(buffers, numbers, error_ptr)

    def _raise_index_error(self, record: index_errors.ErrorRecord) -> None:
        message = (self._error_messages or [])[record.check_index]
        raise IndexError(f"{self._op_name}: {message.format(record.value, record.bound)}")


@cache_plan
def _build_execution_plan(
    program: FusedProgram, device: torch.device, is_checked: bool, *strides: Any
) -> ExecutionPlan:
    return ExecutionPlan(program, strides, device, is_checked)


def get_execution_plan(program: FusedProgram, tensors: Sequence[Tensor | None], device: torch.device) -> ExecutionPlan:
    """Return the cached plan of `program` for the strides of `tensors` and the current checked mode."""
    return _build_execution_plan(
        program, device, index_errors.is_checked_mode(), *[None if x is None else x.stride() for x in tensors]
    )
