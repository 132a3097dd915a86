"""`capture`, and the wrappers that it returns for functions and for modules."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, cast, overload

from torch import nn

from minigrad.capturing.cache import Cache
from minigrad.capturing.errors import CaptureError
from minigrad.capturing.reachable_state import Wrapper

__all__ = ["CaptureError", "CaptureInfo", "Captured", "capture"]

MAX_GRAPHS = 16


class CaptureInfo(NamedTuple):
    """The statistics of a captured function or module.

    Attributes:
        calls: the number of calls.
        replays: the number of those calls that replayed a CUDA graph.
        graphs: the number of graphs in the cache.
    """

    calls: int
    replays: int
    graphs: int


class _Cached(Wrapper):
    _graph_cache: Cache

    def capture_info(self) -> CaptureInfo:
        """Return `CaptureInfo(calls, replays, graphs)`."""
        return CaptureInfo(self._graph_cache.calls, self._graph_cache.replays, len(self._graph_cache))

    def capture_clear(self) -> None:
        """Remove every graph from the cache, and free its memory. Later calls warm up and capture again."""
        self._graph_cache.clear()


class Captured(_Cached):
    """The result of `capture` for a function or a method. A pickle stores the function, but no graph."""

    def __init__(self, fn: Callable[..., Any], max_graphs: int) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._graph_cache, self._max_graphs, self._is_method = Cache(fn, max_graphs), max_graphs, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._graph_cache(args, kwargs, self._is_method)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        self._is_method = True
        return MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self.__wrapped__, self._max_graphs)


@functools.cache
def _captured_class(module_type: Any) -> type:
    """Return a subclass whose instances share the `__dict__`, and thus the state, of the wrapped module."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._graph_cache(args, kwargs)

    members = {
        "__slots__": ("_graph_cache", "_max_graphs", "__wrapped__"),
        "__call__": call,
        "__class__": property(lambda _: module_type),  # for code that calls `self.__class__(...)`, as slicing does
        "__reduce_ex__": lambda self, _: (_captured_module, (self.__wrapped__, self._max_graphs)),
        "__module__": module_type.__module__,
    }
    return type(module_type)(module_type.__name__, (module_type, _Cached), members)


def _captured_module[M: nn.Module](module: M, max_graphs: int) -> M:
    captured: M = object.__new__(_captured_class(cast(Any, type(module))))
    state = {"__dict__": vars(module), "__wrapped__": module, "_max_graphs": max_graphs}
    for name, value in {**state, "_graph_cache": Cache(module, max_graphs)}.items():
        object.__setattr__(captured, name, value)
    return captured


@overload
def capture[M: nn.Module](fn: M, *, max_graphs: int = ...) -> M: ...  # type: ignore[overload-overlap]
@overload
def capture(fn: Callable[..., Any], *, max_graphs: int = ...) -> Captured: ...
@overload
def capture(*, max_graphs: int = ...) -> Callable[[Any], Any]: ...
def capture(fn: Any = ..., *, max_graphs: int = MAX_GRAPHS) -> Any:
    """Replay a function, a module, or a whole training step as a CUDA graph.

    The first call with each signature runs eagerly, the second is captured, and later ones replay the graph. Each call
    has the eager call's effects on tensors, gradients and optimizers; other Python side effects are not replayed. On
    the CPU, every call runs eagerly.

    Args:
        fn: a function, a method or an `nn.Module`. If it is omitted, the result is a decorator.
        max_graphs: the capacity of the graph cache, which evicts the least recently used graph.

    Returns:
        A callable with the signature of `fn` and the methods `capture_info()` and `capture_clear()`. For a module, it
        is a module of the same class that shares all its state.

    Raises:
        TypeError: if `fn` is not callable.
        ValueError: if `max_graphs` is not a positive integer.
        CaptureError: from the call that would be captured, if `fn` does something that a CUDA graph cannot replay, such
            as synchronizing with the host. That call has no effect.
    """
    if type(max_graphs) is not int or max_graphs < 1:
        raise ValueError(f"capture: max_graphs must be a positive integer, got {max_graphs!r}")
    if fn is ...:
        return functools.partial(capture, max_graphs=max_graphs)
    if not callable(fn):
        raise TypeError(f"capture: expected a function or a module, got {type(fn).__name__}")
    fn = fn.__wrapped__ if isinstance(fn, _Cached) else fn
    return _captured_module(fn, max_graphs) if isinstance(fn, nn.Module) else Captured(fn, max_graphs)
