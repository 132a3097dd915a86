"""`fuse`, and `trace_program`, which the ONNX frontend uses to fuse its ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigrad.core.router import KERNEL_ROUTES, select_route
from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.execution import generate_source, get_program, run_on_proxies, run_trace
from minigrad.fusion.programs import Program, ProgramCall, run_program
from minigrad.fusion.proxy import Proxy, Trace, get_dtype_settings, is_tracing
from minigrad.fusion.purity import PurityGuard
from minigrad.fusion.pytree import get_leaves, map_leaves

MAX_CACHED_SIGNATURES = 256  # per fused function

_RESULT_PLACEHOLDER = object()
_LEAF_TYPES = (Proxy, Tensor, int, float, str, type(None), torch.Size, torch.dtype, torch.device)


class _CachedTrace(NamedTuple):
    """The trace of a pure function for one signature, which can be reused while `guard` is valid."""

    guard: PurityGuard
    call: ProgramCall
    tree_spec: Any  # the function's return value, with `_RESULT_PLACEHOLDER` for each proxy


def _get_output_proxies(tree: Any) -> list[Proxy]:
    leaves = get_leaves(tree)
    for x in leaves:
        if not isinstance(x, _LEAF_TYPES):
            raise_unsupported(f"a result of type {type(x).__name__}", "Return tensors in tuples, lists or dicts.")
    return [x for x in leaves if type(x) is Proxy]


def _make_tree_spec(tree: Any) -> Any:
    return map_leaves(lambda x: _RESULT_PLACEHOLDER if type(x) is Proxy else x, tree)


def _unflatten_results(tree_spec: Any, results: Sequence[Tensor]) -> Any:
    remaining = iter(results)
    return map_leaves(lambda x: next(remaining) if x is _RESULT_PLACEHOLDER else x, tree_spec)


def fuse(fn: Callable[..., Any]) -> Any:
    """Compile a function of PyTorch ops to one forward kernel and one backward kernel.

    Each call uses the current values of closures, globals and attributes. On CPU tensors, and under `torch.compile`,
    `torch.export` and `torch.func`, `fn` itself runs.

    Args:
        fn: A function of tensors of any shape and of other Python values. It returns a tensor, or nested tuples, lists
            and dicts of tensors. `docs/fuse.md` lists the ops that it may use.

    Returns:
        A function with the signature and results of `fn`, differentiable to any order. Its method
        `source(*args, **kwargs)` returns the source of the kernels for those arguments.

    Raises:
        FusionError: From a call of the returned function, if `fn` uses an op or a construct that cannot be fused.
        ValueError: From such a call, if tensors other than 0-d and index tensors on the CPU differ in device.
    """
    cached_traces: dict[Any, _CachedTrace] = {}

    @functools.wraps(fn, updated=())
    def run_fused(*args: Any, **kwargs: Any) -> Any:
        route = select_route((*args, *kwargs.values()) if kwargs else args)
        if route not in KERNEL_ROUTES or is_tracing.get():
            return fn(*args, **kwargs)
        tensors, non_tensor_args = [], []
        signature: list[Any] = [get_dtype_settings(), *kwargs]
        for x in args:
            if isinstance(x, Tensor):
                tensors.append(x)
                signature += x.shape, x.dtype, x.device
            else:
                non_tensor_args.append(x)
                signature.append(None)
        cached = cached_traces.get(key := tuple(signature))
        if cached and cached.guard.is_valid(non_tensor_args):
            results, tree_spec = run_program(route, cached.call, tensors), cached.tree_spec
            return results[0] if tree_spec is _RESULT_PLACEHOLDER else _unflatten_results(tree_spec, results)

        guard, trace = PurityGuard(fn, non_tensor_args), Trace()
        tree = run_on_proxies(fn, trace, args, kwargs)
        outputs, tree_spec = _get_output_proxies(tree), _make_tree_spec(tree)
        if (traced_results := run_trace(trace, outputs)) is None:
            return fn(*args, **kwargs)
        inputs_are_args = not kwargs and trace.device_count == 1 and list(map(id, tensors)) == list(trace.input_values)
        is_reusable = guard.is_pure and inputs_are_args and not trace.reads_requires_grad
        if is_reusable and not any(isinstance(x, Tensor) for x in get_leaves(tree_spec)):
            if len(cached_traces) >= MAX_CACHED_SIGNATURES:
                cached_traces.clear()
            call = get_program(trace, outputs), trace.numbers, trace.device
            cached_traces[key] = _CachedTrace(guard, call, tree_spec)
        return _unflatten_results(tree_spec, traced_results)

    def generate_fuse_source(*args: Any, **kwargs: Any) -> str:
        tree = run_on_proxies(fn, trace := Trace(), args, kwargs)
        return generate_source(trace, _get_output_proxies(tree))

    run_fused.source = generate_fuse_source  # type: ignore[attr-defined]
    return run_fused


def trace_program(fn: Callable[..., Sequence[Any]], args: Sequence[Any]) -> tuple[Program, list[float]]:
    """Trace `fn` without running any kernel.

    Args:
        fn: A function that reads only its arguments, and returns a sequence of tensors.
        args: Its arguments. Only the shape and dtype of a tensor are used.

    Returns:
        The program, whose inputs are the tensors in `args`, and the Python numbers to run it with.

    Raises:
        FusionError: If `fn` uses an op or a dtype that cannot be fused.
    """
    meta_args = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x for x in args]
    outputs = run_on_proxies(fn, trace := Trace(), meta_args, {})
    return get_program(trace, outputs), trace.numbers
