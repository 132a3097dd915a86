"""The steps that `fuse` and `sapply` share: run a function on proxies, build its program, and run the program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from minigrad.core.router import KERNEL_ROUTES, Route, select_route
from minigrad.fusion import values
from minigrad.fusion.cache import build_and_cache, build_cache
from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.programs import Program, executor, run_program
from minigrad.fusion.proxy import Trace, get_dtype_settings, is_tracing
from minigrad.fusion.values import Value
from minigrad.kernels.codegen.ir import Node, Result, Write


def run_on_proxies(fn: Callable[..., Any], trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of `fn`, called with each tensor argument replaced by a proxy of `trace`."""
    token = is_tracing.set(True)
    try:
        if kwargs:
            return fn(*map(trace.wrap_tensor, args), **{name: trace.wrap_tensor(x) for name, x in kwargs.items()})
        return fn(*map(trace.wrap_tensor, args))
    finally:
        is_tracing.reset(token)


def _build_program(item_axis: Node | None, outputs: Sequence[Value], tensors: Sequence[Tensor]) -> Program:
    results = []
    for value in outputs:
        shape, indices = value.get_shape(), values.get_indices(value.dims)
        if values.RAGGED in shape:
            raise_unsupported(
                "a result whose length depends on the data",
                "Reduce it; or, for a window of fixed length, index with start + torch.arange(length).",
            )
        value = values.fill_dims(value.dims, value, None)
        if item_axis:
            shape, indices = [item_axis.detail.limit, *shape], (item_axis, *indices)
        results.append(Result(tuple(shape), value.dtype, (Write(indices, value.node),)))
    return Program("sapply" if item_axis else "fuse", [(tuple(x.shape), x.dtype) for x in tensors], results)


def get_program(trace: Trace, outputs: Sequence[Any], item_axis: Node | None = None) -> Program:
    """Return the program that computes `outputs`. For `sapply`, `item_axis` is the first dimension of each result."""
    output_values = tuple([trace.encode_argument(x) for x in outputs])
    key = item_axis, output_values, get_dtype_settings(), *trace.input_values.values()
    return build_cache.get(key) or build_and_cache(key, _build_program, item_axis, output_values, trace.tensors)


def _move_to_trace_device(op_name: str, x: Tensor, trace: Trace) -> Tensor:
    """As in eager PyTorch, 0-d tensors and indices may be on the CPU. So may the items of `sapply`."""
    if x.device != trace.device and not (x.is_cpu and (x is trace.items or not x.ndim or not x.is_floating_point())):
        raise ValueError(f"{op_name}: all tensors must be on one device, got {trace.device} and {x.device}")
    return x.to(trace.device, non_blocking=True)


def run_trace(
    trace: Trace,
    outputs: Sequence[Any],
    item_axis: Node | None = None,
    allowed_routes: Sequence[Route] = KERNEL_ROUTES,
    max_element_count: float = math.inf,
) -> Sequence[Tensor] | None:
    """Compute `outputs`, or return None if the route of the traced tensors is not in `allowed_routes`.

    The route can differ from that of the arguments, because a trace also holds tensors from closures and attributes.
    `max_element_count` is as in `run_program`.
    """
    program, tensors, device = get_program(trace, outputs, item_axis), trace.tensors, trace.device
    if trace.device_count > 1:
        tensors = [_move_to_trace_device(program.op, x, trace) for x in tensors]
    route = select_route(tensors or [torch.empty(0, device=device)])
    if route not in allowed_routes:
        return None
    return run_program(route, (program, trace.numbers, device), tensors, max_element_count)


def generate_source(trace: Trace, outputs: Sequence[Any], item_axis: Node | None = None) -> str:
    """Return the source of the forward kernels, then that of the backward kernels if an input requires a gradient."""
    program, tensors = get_program(trace, outputs, item_axis), trace.tensors
    plan = executor.get_execution_plan(program, tensors, trace.device)
    sources = plan.get_sources()
    if any(needs_input_grad := tuple(x.requires_grad for x in tensors)):
        backward_plan = program.get_gradient(needs_input_grad).predict_execution_plan(tensors, plan, trace.device)
        sources += [f"# backward\n{source}" for source in backward_plan.get_sources()]
    return "\n".join(sources)
