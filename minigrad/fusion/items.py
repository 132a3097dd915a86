"""`sapply`: the function is traced with one proxy that represents every item."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minigrad.core import router
from minigrad.core.private import is_transform_active
from minigrad.core.router import CPU_ROUTES, KERNEL_ROUTES, Route, is_eager, select_route
from minigrad.fusion import intervals, values
from minigrad.fusion.cache import build_and_cache, build_cache
from minigrad.fusion.dispatch import dispatch_call
from minigrad.fusion.errors import FusionError, raise_unsupported
from minigrad.fusion.execution import generate_source, run_on_proxies, run_trace
from minigrad.fusion.host_state import ADVICE, StateLog
from minigrad.fusion.interpreter import LoopRequired
from minigrad.fusion.operations import IN_PLACE_ADVICE
from minigrad.fusion.private import RANDOM_FUNCTION_PREFIXES, requires_full_graph
from minigrad.fusion.proxy import Proxy, Trace, find_trace, is_tracing
from minigrad.fusion.purity import PurityGuard
from minigrad.fusion.pytree import get_leaves, map_leaves
from minigrad.fusion.values import Value
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.runtime.index_errors import INTERPRETED

Items = Tensor | Sequence[float]

# Limits of the interpreter on the CPU. The loop is as fast for fewer or larger items, and needs less memory.
MIN_CPU_ITEM_COUNT = 32
MAX_CPU_ELEMENTS_PER_ITEM = 2**14
MAX_CPU_ELEMENT_COUNT = 2**26

_FACTORY_NAMES = ("arange", "linspace", "zeros", "ones", "full")
_RANDOM_PREFIXES = (
    *"rand normal bernoulli binomial multinomial poisson gumbel rrelu".split(),
    *RANDOM_FUNCTION_PREFIXES,
)
_IN_PLACE_OPERATORS = ("__setitem__", "__iand__", "__ior__", "__ixor__")


class _SapplyMode(TorchFunctionMode):
    """Intercepts calls without a proxy operand too: traces factories, and rejects random and in-place ops."""

    def __init__(self, trace: Trace, log: StateLog | None) -> None:
        super().__init__()
        self._trace, self._log = trace, log

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if find_trace([args, [*kwargs.values()]]):
            return dispatch_call(function, self._trace, args, kwargs)
        # A minigrad op on real tensors allocates and fills its own buffers, so its calls are exempt.
        if not sys._getframe(1).f_globals["__name__"].startswith("minigrad."):
            if name in _FACTORY_NAMES:
                return dispatch_call(function, self._trace, args, kwargs)
            if name.startswith(_RANDOM_PREFIXES) or "dropout" in name:
                raise_unsupported(name, "Draw the numbers for all items outside, and index them.")
            if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.startswith("__")):
                raise_unsupported(name, IN_PLACE_ADVICE)
            if self._log:
                self._log.eager_numbers += [x for x in get_leaves([args, kwargs]) if isinstance(x, Number)]
        return function(*args, **kwargs)


def _build_range_item(item_count: int, start: int, step: int) -> tuple[Node, Value]:
    item_axis = ir.make_axis(ir.ITEM_ORDER, item_count)
    return item_axis, values.make_affine_value(item_axis, start, step)


def _build_tensor_item(items: Value, is_weak: bool) -> tuple[Node, Value]:
    item_axis, dims = ir.make_axis(ir.ITEM_ORDER, items.get_shape()[0]), items.dims[1:]
    node = ir.make_load(items.node.detail, (item_axis, *values.get_indices(dims)), items.dtype)
    return item_axis, Value(node, dims, items.dtype, is_weak)


def _trace_once(
    trace: Trace, fn: Callable[..., Any], items: Items, args: Sequence[Any], log: StateLog | None
) -> tuple[Node, Any]:
    args, is_list = [trace.wrap_tensor(x) for x in args], not isinstance(items, (range, Tensor))
    key: tuple[Any, ...]  # a builder and its arguments
    if isinstance(items, range):
        key = _build_range_item, len(items), items.start, items.step
    else:
        integers = [x for x in items if not isinstance(x, float)] if is_list else []
        dtype = torch.float64 if is_list and len(integers) < len(items) else None
        intervals.check_exact(max(map(abs, integers), default=0), dtype or torch.int64)
        trace.items = torch.as_tensor(items, dtype=dtype)
        key = _build_tensor_item, trace.add_tensor(trace.items), is_list
    item_axis, item = build_cache.get(key) or build_and_cache(key, *key)
    if is_list:
        trace.intervals[item] = intervals.enclose_numbers(items, item.dtype, bool(integers))  # type: ignore[arg-type]
    run = partial(run_on_proxies, fn, trace, (Proxy(trace, item, False), *args), {})
    with _SapplyMode(trace, log):
        tree = log.run_function(fn, run) if log else run()
    return item_axis, tree


def _summarize_trace(trace: Trace, tree: Any, log: StateLog) -> tuple[str, list[Node]]:
    """Return the numbers, as text so that NaNs compare equal, and the output nodes, which are interned."""
    return repr((trace.numbers, log.eager_numbers)), [x.value.node for x in get_leaves(tree) if type(x) is Proxy]


def _is_pure(fn: Callable[..., Any], args: Sequence[Any]) -> bool:
    return PurityGuard(fn, [x for x in args if not isinstance(x, Tensor)], reads_tensors=True).is_pure


def _trace_items(trace: Trace, fn: Callable[..., Any], items: Items, args: Sequence[Any]) -> tuple[Node, Any]:
    """Return the item axis and the result of `fn`. Unless `fn` is provably pure, a second trace checks host state."""
    log = None if _is_pure(fn, args) else StateLog()
    item_axis, tree = _trace_once(trace, fn, items, args, log)
    if log:
        log.take_snapshots()
        _, second_tree = _trace_once(second_trace := Trace(), fn, items, args, second_log := StateLog())
        second_log.take_snapshots()
        mutation = log.find_shared_mutation(second_log)
        if not mutation and _summarize_trace(trace, tree, log) != _summarize_trace(
            second_trace, second_tree, second_log
        ):
            mutation = "a function whose two traces differ, since one trace runs for all items"
        if mutation:
            trace.mutates_host_state = True
            raise_unsupported(mutation, ADVICE)
    for x in get_leaves(tree):
        if not isinstance(x, (Proxy, Tensor)):
            raise TypeError(f"sapply: the function must return tensors, got {type(x).__name__}")
    return item_axis, tree


def _normalize_items(items: Any) -> Items:
    if not isinstance(items, (Tensor, range)):
        items = [x.item() if hasattr(x, "item") else x for x in items]
        if not all(isinstance(x, (int, float)) for x in items):
            raise TypeError("sapply: items must be a range, a tensor or a sequence of numbers")
    if not len(items):
        raise ValueError("sapply: got no items, so the shape of the result is unknown")
    return items


class _CachedDowncast(torch.autograd.Function):
    """`upcast.to(original.dtype)` without a copy, where `upcast` is `original.float()`."""

    @staticmethod
    def forward(ctx: Any, upcast: Tensor, original: Tensor) -> Tensor:
        return original.view_as(original)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


def _run_loop(fn: Callable[..., Any], items: Items, args: Sequence[Any]) -> Any:
    """The reference implementation. The items' gradients of a 16-bit argument accumulate in a float32 copy of it."""
    needs_copy = is_transform_active() or select_route(args) is Route.TRACED
    upcasts = [x.float() if isinstance(x, Tensor) and x.requires_grad and x.itemsize == 2 else None for x in args]

    def downcast_argument(x: Any, upcast: Tensor | None) -> Any:
        if upcast is None:
            return x
        return upcast.to(x.dtype) if needs_copy else _CachedDowncast.apply(upcast, x.detach())

    trees = [fn(i, *map(downcast_argument, args, upcasts)) for i in items]
    columns = zip(*map(get_leaves, trees), strict=True)
    return map_leaves(lambda _: torch.stack([torch.as_tensor(x) for x in next(columns)]), trees[0])


def _replace_leaves(tree: Any, results: Sequence[Tensor]) -> Any:
    remaining = iter(results)
    return map_leaves(lambda _: next(remaining), tree)


def _run_on_cpu(fn: Callable[..., Any], items: Items, args: Sequence[Any]) -> Any:
    """Interpret all items at once if `fn` is pure and the sizes are within the limits. Otherwise run the loop."""
    if len(items) >= MIN_CPU_ITEM_COUNT and is_eager() and _is_pure(fn, args):
        # If tracing fails, the loop either succeeds or raises eager PyTorch's error.
        with suppress(LoopRequired, RuntimeError, TypeError, ValueError):
            item_axis, tree = _trace_items(trace := Trace(), fn, items, args)
            max_element_count = min(len(items) * MAX_CPU_ELEMENTS_PER_ITEM, MAX_CPU_ELEMENT_COUNT)
            if (results := run_trace(trace, get_leaves(tree), item_axis, CPU_ROUTES, max_element_count)) is not None:
                return _replace_leaves(tree, results)
    return _run_loop(fn, items, args)


def sapply(fn: Callable[..., Any], items: Items, *args: Any) -> Any:
    """Compute `torch.stack([fn(i, *args) for i in items])` in one kernel.

    `sapply.source(fn, items, *args)` returns the source of the kernels.

    Args:
        fn: A function of one item and `args`. It returns a tensor, or nested tuples, lists and dicts of tensors, of the
            same shapes for every item. `docs/fuse.md` lists the ops that it may use.
        items: A range or a sequence of `N` numbers, or a tensor of shape `(N, ...)`.
        *args: Tensors and other Python values, which every item receives.

    Returns:
        The result of `fn`, with each tensor of shape `S` replaced by one of shape `(N, *S)`. It is differentiable to
        any order.

    Raises:
        FusionError: On the kernels, if `fn` cannot be fused or uses host state that changes per item.
        IndexError: If an index is out of bounds. One that depends on GPU data is a device-side assert, except inside
            `minigrad.checked()`.
        TypeError: If an element of a sequence `items` is not a number or, on the kernels, a result is not a tensor.
        ValueError: If `items` is empty.
    """
    if torch.compiler.is_dynamo_compiling():
        if requires_full_graph():
            return _run_loop(fn, _normalize_items(items), args)
        return torch.compiler.disable(sapply)(fn, items, *args)  # a graph break costs less than an unrolled loop
    items, trace = _normalize_items(items), Trace()
    if is_tracing.get():
        return _run_loop(fn, items, args)
    # Without tensor arguments, only tracing `fn` reveals the device of its tensors.
    has_tensors = any(isinstance(x, Tensor) for x in args)
    is_device_unknown = not has_tensors and router.HAS_TRITON and (INTERPRETED or torch.cuda.is_available())
    route = select_route((items, *args))
    if not (is_device_unknown or route in KERNEL_ROUTES):
        return _run_on_cpu(fn, items, args) if route in CPU_ROUTES else _run_loop(fn, items, args)
    try:
        item_axis, tree = _trace_items(trace, fn, items, args)
        results = run_trace(trace, get_leaves(tree), item_axis)
    except FusionError:
        if trace.mutates_host_state or select_route([torch.empty(0, device=trace.device)]) in KERNEL_ROUTES:
            raise
        return _run_loop(fn, items, args)
    return _run_on_cpu(fn, items, args) if results is None else _replace_leaves(tree, results)


def _generate_sapply_source(fn: Callable[..., Any], items: Items, *args: Any) -> str:
    item_axis, tree = _trace_items(trace := Trace(), fn, _normalize_items(items), args)
    return generate_source(trace, get_leaves(tree), item_axis)


sapply.source = _generate_sapply_source  # type: ignore[attr-defined]
