"""Dispatch: `select_route` classifies a call, and the op's dispatch table maps that route to an implementation."""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum, auto
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from minigrad.core.private import count_dispatch_modes, has_storage, is_jit_tracing, is_transform_active
from minigrad.kernels.runtime import index_errors
from minigrad.kernels.runtime.index_errors import INTERPRETED


class Route(StrEnum):
    """The implementation that a call runs on."""

    KERNELS = auto()  # Triton kernels; no input requires a gradient
    KERNELS_WITH_GRAD = auto()  # Triton kernels inside an autograd Function
    REFERENCE = auto()  # PyTorch ops that work on any device and under any transform
    TRACED = auto()  # a registered op or PyTorch ops, which a tracer or a tensor subclass can record
    CPU = auto()  # the reference in its fastest form for eager calls on CPU tensors
    CPU_WITH_GRAD = auto()


KERNEL_ROUTES = Route.KERNELS, Route.KERNELS_WITH_GRAD
CPU_ROUTES = Route.CPU, Route.CPU_WITH_GRAD

DispatchTable = dict[Route, Callable[..., Any]]

# PyTorch has CUDA builds for platforms that Triton lacks, such as Windows. CUDA tensors then run on the reference.
HAS_TRITON = importlib.util.find_spec("triton") is not None

_is_reference_forced = ContextVar("minigrad_force_reference", default=False)


@contextmanager
def force_reference() -> Iterator[None]:
    """Run every op in the block on the reference implementation."""
    token = _is_reference_forced.set(True)
    try:
        yield
    finally:
        _is_reference_forced.reset(token)


class _DynamoState:
    """Settings that change only while Dynamo traces, since it cannot trace a context variable."""

    is_checked = False


dynamo_state = _DynamoState()


@contextmanager
def checked() -> Iterator[None]:
    """Make an out-of-bounds index on the GPU raise `IndexError`, leaving the CUDA context usable.

    Each indexing op in the block synchronizes with its kernel. The setting is local to the current thread.
    """
    if is_dynamo_compiling():
        was_checked, dynamo_state.is_checked = dynamo_state.is_checked, True
        try:
            yield
        finally:
            dynamo_state.is_checked = was_checked
    else:
        with index_errors.checked():
            yield


def select_route(operands: Sequence[Any]) -> Route:
    """Return the route of a call. Operands that are not tensors are ignored."""
    if is_transform_active():
        return Route.REFERENCE
    if is_compiling():
        return Route.TRACED
    if _is_reference_forced.get():
        return _select_reference_route(operands)
    if count_dispatch_modes() or is_jit_tracing():
        return Route.TRACED
    on_kernel_device = on_other_device = requires_grad = False
    for x in operands:
        if x is None:
            continue
        if type(x) is Tensor or type(x) is Parameter:
            if x.is_neg():  # the negation is lazy, and only PyTorch's dispatcher resolves it
                return Route.TRACED
            if on_kernel_device or (x.is_cpu if INTERPRETED else x.is_cuda):
                on_kernel_device = True
            elif not x.is_cpu:
                on_other_device = True
            requires_grad = requires_grad or x.requires_grad
        elif type(x) is not float and isinstance(x, Tensor):
            return Route.TRACED
    if on_kernel_device:
        if not HAS_TRITON:
            return Route.REFERENCE
        return Route.KERNELS_WITH_GRAD if requires_grad and is_grad_enabled() else Route.KERNELS
    if on_other_device:
        return Route.REFERENCE
    return Route.CPU_WITH_GRAD if requires_grad and is_grad_enabled() else Route.CPU


def _select_reference_route(operands: Sequence[Any]) -> Route:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    all_on_cpu = all(type(x) in (Tensor, Parameter) and x.is_cpu and has_storage(x) for x in tensors)
    if INTERPRETED or not all_on_cpu or count_dispatch_modes() or is_jit_tracing():
        return Route.REFERENCE
    return Route.CPU_WITH_GRAD if is_grad_enabled() and any(x.requires_grad for x in tensors) else Route.CPU


def select_gradient_route(tensors: Sequence[Tensor | None]) -> Route:
    """`select_route` for a backward pass, whose gradients may have no storage for a kernel to read."""
    route = select_route(tensors)
    if route in KERNEL_ROUTES:
        for x in tensors:
            if x is not None and not has_storage(x):
                return Route.REFERENCE
    return route


def is_eager() -> bool:
    """Return whether no tracer or transform is active, and the reference is not forced."""
    return not (
        is_compiling()
        or is_transform_active()
        or _is_reference_forced.get()
        or count_dispatch_modes()
        or is_jit_tracing()
    )


def build_dispatch_table(
    *, launcher: str | Callable[..., Any], launcher_with_grad: Callable[..., Any], reference: Callable[..., Any]
) -> DispatchTable:
    """Map each route to an implementation. An op is then called as `table[select_route(tensors)](*arguments)`.

    Args:
        launcher: the implementation for `Route.KERNELS`, or its name as "module:function". That module is imported
            by the first call, which keeps Triton out of `import minigrad`.
        launcher_with_grad: the implementation for `Route.KERNELS_WITH_GRAD`.
        reference: the implementation for all other routes. A tracer thus records PyTorch ops, which it can fuse.
    """

    def import_and_launch(*arguments: Any) -> Any:
        table[Route.KERNELS] = pkgutil.resolve_name(str(launcher))
        return table[Route.KERNELS](*arguments)

    table: DispatchTable = dict.fromkeys(Route, reference)
    table[Route.KERNELS] = import_and_launch if isinstance(launcher, str) else launcher
    table[Route.KERNELS_WITH_GRAD] = launcher_with_grad
    return table
