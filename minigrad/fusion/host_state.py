"""Detects host state that a function of `sapply` would read or change once per item in a loop.

A function that is not provably pure is traced twice, and `sapply` raises if the two traces differ. Equal traces are not
sufficient: `count // 9` and `random() < 0.9` rarely change from one run to the next. So `sys.monitoring` also reports
the calls in the function's code and in the code that it calls, libraries excepted. Random draws and clock reads raise
at once, and so does an object that both runs access and that has a different state after each.
"""

import gc
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.private import NN_BUILTINS_MODULE, get_forward_hooks
from minigrad.fusion.purity import PURE_BUILTINS, has_nonlocal_stores

ADVICE = "Compute the values for all items outside, and index them."

_LIBRARIES = {*sys.stdlib_module_names, "minigrad", "numpy", "torch", "triton"}
# The trace itself checks calls of functions in these modules. They are the most frequent, so they are tested first.
_TRACED_MODULES = {"minigrad.fusion.proxy", "minigrad.fusion.proxy_methods"}
_TRACED_MODULES |= {"torch", "torch.nn.functional", NN_BUILTINS_MODULE}
_STATELESS_PACKAGES = ("math", "minigrad", "torch")
_STATELESS_BUILTINS = {*PURE_BUILTINS, "enumerate", "zip"}
_RANDOM_MODULES = ("random.", "_random.", "numpy.random.", "secrets.", "uuid.")
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CONTAINERS = (dict, list, tuple, set, deque)
_OPAQUE_TYPES = (str, FunctionType, torch.Tensor)
_SNAPSHOT_DEPTH, _SNAPSHOT_WIDTH = 3, 256


class _Snapshot(NamedTuple):
    """The state of one object after a run."""

    description: str  # for the error message
    state: Any
    retained: Any  # keeps the ids in the key and in `state` from being reused


class StateLog:
    """The objects that one run of a function may have mutated, and their state after it."""

    def __init__(self) -> None:
        self.receivers: dict[int, tuple[Any, str]] = {}  # by id: the first argument of a library call, and its name
        self.variables: dict[CodeType, list[Any]] = {}  # of code with non-local stores, when it returned
        self.eager_numbers: list[Any] = []  # the arguments of PyTorch calls without a proxy, which no trace records
        self.creates_generator = False  # whether the run has constructed a random number generator
        self._snapshots: dict[Any, _Snapshot] = {}

    def run_function(self, fn: Callable[..., Any], run: Callable[[], Any]) -> Any:
        """Return `run()`, which calls `fn`, and log its accesses."""
        _monitor_callable(fn)
        token = _active_log.set(self)
        try:
            return run()
        finally:
            _active_log.reset(token)

    def take_snapshots(self) -> None:
        """Record the state of the logged objects, and of those within `_SNAPSHOT_DEPTH` references of them."""
        for code, variables in self.variables.items():
            description = f"{code.co_qualname}, which changes a value that all items share"
            self._snapshots[code] = _Snapshot(description, _describe_values(variables), None)
            self._snapshot_reachable(variables, code.co_names, description)
        for index, (receiver, name) in enumerate(self.receivers.values()):
            kind: Any = type(receiver)
            description = f"{name}() of a {kind.__name__} that all items share"
            if _is_random_type(kind):  # keyed by call order, since a local generator must have the same seed each time
                description = f"{name}(), which would draw once for all items"
                self._snapshots["generator", index] = _Snapshot(description, _get_generator_state(receiver), None)
            elif hasattr(kind, "__next__"):  # an iterator's position is hidden, so any call is taken to advance it
                self._snapshots["iterator", id(receiver)] = _Snapshot(description, object(), receiver)
            else:
                self._snapshot_reachable([receiver], (), description)
                if issubclass(kind, _CONTAINERS):  # detects a reordering of elements that are not numbers
                    elements = list(islice(receiver, _SNAPSHOT_WIDTH))
                    state = list(map(id, elements))
                    self._snapshots["elements", id(receiver)] = _Snapshot(description, state, (receiver, elements))

    def _snapshot_reachable(self, objects: list[Any], attribute_names: Sequence[str], description: str) -> None:
        for _ in range(_SNAPSHOT_DEPTH):
            next_level = []
            for x in objects:
                if id(x) not in self._snapshots and (children := _get_children(x, attribute_names)) is not None:
                    state = len(x) if issubclass(type(x), _CONTAINERS) else None, _describe_values(children)
                    self._snapshots[id(x)] = _Snapshot(description, state, x)
                    next_level += children
            objects = next_level

    def find_shared_mutation(self, second: "StateLog") -> str | None:
        """Describe an object whose snapshot differs from that of a `second` run, if there is one."""
        for key, snapshot in self._snapshots.items():
            if key in second._snapshots and second._snapshots[key].state != snapshot.state:
                return snapshot.description
        return None


_active_log: ContextVar[StateLog | None] = ContextVar("minigrad_state_log", default=None)


def _is_scalar(x: Any) -> bool:
    kind = type(x)
    return kind in (bool, int, float) or (kind.__module__ == "numpy" and hasattr(kind, "__round__"))


def _describe_values(values: Sequence[Any]) -> list[str | None]:
    """Return the scalars among `values` as text, so that NaNs compare equal, and None for each other object."""
    return [repr(x) if _is_scalar(x) else None for x in values]


def _get_children(x: Any, attribute_names: Sequence[str]) -> list[Any] | None:
    """Return up to `_SNAPSHOT_WIDTH` objects that `x` holds, or None if `x` is not inspected.

    Of a module or a class, only `attribute_names` are read.
    """
    kind = type(x)
    if _is_scalar(x) or issubclass(kind, _OPAQUE_TYPES) or kind.__module__.startswith("minigrad.fusion"):
        return None
    if issubclass(kind, (ModuleType, type)):
        return list(map(vars(x).get, attribute_names))
    if kind.__module__ == "numpy" and hasattr(kind, "flat"):
        return x.flat[:_SNAPSHOT_WIDTH].tolist()
    content = x if issubclass(kind, _CONTAINERS) else vars(x) if kind.__dictoffset__ else gc.get_referents(x)
    return list(islice(content.values() if hasattr(content, "values") else content, _SNAPSHOT_WIDTH))


def _get_generator_state(generator: Any) -> object:
    try:
        return pickle.dumps(generator)
    except (NotImplementedError, TypeError, pickle.PicklingError):  # such as `random.SystemRandom`
        return object()


@cache
def _get_tool_id() -> int:
    monitoring = sys.monitoring
    for tool_id in (4, 3, 5, 2, 1, 0):  # 4 and 3 are not reserved for debuggers, coverage or profilers
        if monitoring.get_tool(tool_id) in (None, "minigrad"):
            if not monitoring.get_tool(tool_id):
                monitoring.use_tool_id(tool_id, "minigrad")
            monitoring.register_callback(tool_id, monitoring.events.CALL, _check_call)
            monitoring.register_callback(tool_id, monitoring.events.PY_RETURN, _log_return)
            return tool_id
    raise RuntimeError("sapply needs a sys.monitoring tool id, and all 6 are in use")


def _monitor_callable(fn: Any) -> bool:
    """Enable events in the code that a call of `fn` runs, and return False if that is library code.

    The events stay enabled, because switching them de-optimizes the code.
    """
    kind = type(fn)
    if kind is FunctionType:
        if sys.monitoring.get_local_events(_get_tool_id(), fn.__code__):
            return True
        if fn.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            events = sys.monitoring.events
            return_event = events.PY_RETURN if has_nonlocal_stores(fn.__code__) else 0
            sys.monitoring.set_local_events(_get_tool_id(), fn.__code__, events.CALL | return_event)
            return True
        return hasattr(fn, "__wrapped__") and _monitor_callable(fn.__wrapped__)
    if kind is MethodType or kind is partial:
        return _monitor_callable(fn.__func__ if kind is MethodType else fn.func)
    if issubclass(kind, torch.nn.Module):
        for module in fn.modules():
            for method in (module.forward, *get_forward_hooks(module)):
                _monitor_callable(method)
        return True
    if issubclass(kind, type):
        return _monitor_callable(fn.__new__) | _monitor_callable(fn.__init__)
    return callable(fn) and type(kind.__call__) is FunctionType and _monitor_callable(kind.__call__)


@lru_cache(maxsize=1024)
def _is_random_type(kind: Any) -> bool:
    return any(f"{base.__module__}.".startswith(_RANDOM_MODULES) for base in kind.__mro__)


def _check_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
    """The callback of the CALL event."""
    if (log := _active_log.get()) is None:
        return
    if type(function) in (FunctionType, BuiltinFunctionType) and function.__module__ in _TRACED_MODULES:
        return
    if _monitor_callable(function):
        return
    while type(function) is partial:
        function, first_argument = function.func, function.args[0] if function.args else first_argument
    name = getattr(function, "__name__", "")
    module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    if module.startswith("minigrad.replay."):
        raise_unsupported(f"ReplayBuffer.{name}(), which would run once for all items", ADVICE)
    if module.partition(".")[0] in _STATELESS_PACKAGES or (module == "builtins" and name in _STATELESS_BUILTINS):
        return
    receiver = getattr(function, "__self__", None)
    receiver = first_argument if receiver is None or type(receiver) is ModuleType else receiver
    kind: Any = type(receiver)
    if _is_random_type(kind) or f"{module}.".startswith(_RANDOM_MODULES) or function is os.urandom:
        if isinstance(function, type) or name == "default_rng":
            log.creates_generator = True
        elif not (log.creates_generator and _is_random_type(kind)):  # otherwise the generator may be local and seeded
            raise_unsupported(f"{name}(), which would draw once for all items", ADVICE)
    if (module == "time" and name.startswith(_CLOCKS)) or (name in ("now", "utcnow") and isinstance(receiver, type)):
        raise_unsupported(f"{name}(), which would read the clock once for all items", ADVICE)
    log.receivers[id(receiver)] = receiver, name


def _log_return(code: CodeType, offset: int, result: Any) -> None:
    """The callback of the PY_RETURN event, which is enabled in code with non-local stores."""
    if (log := _active_log.get()) is not None:
        frame = sys._getframe(1)
        variable_names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        log.variables[code] = [*map(frame.f_locals.get, variable_names), *map(frame.f_globals.get, code.co_names)]
