"""`Proxy`, which replaces a tensor while a function is traced, and `Trace`, which records the inputs of one call."""

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from minigrad.core import private
from minigrad.fusion import dispatch, intervals, operations, values
from minigrad.fusion.cache import build_and_cache, build_cache
from minigrad.fusion.errors import LIBRARY_DIRECTORIES, raise_unsupported
from minigrad.fusion.intervals import Interval
from minigrad.fusion.operations import AFFINE_OPERATIONS, FACTORIES, OPERATIONS, Operation, get_elementwise_operation
from minigrad.fusion.programs import find_active_nodes
from minigrad.fusion.proxy_methods import add_tensor_methods
from minigrad.fusion.values import Value
from minigrad.kernels.codegen.ir import Node, traverse_postorder

MAX_OP_COUNT = 2000

_NEGATE = get_elementwise_operation(operator.neg, False)
_CPU = torch.device("cpu")
_NUMBER_TYPES = (float, int, bool)
is_tracing = ContextVar("minigrad_fusing", default=False)


def _decode_argument(x: Any) -> Any:
    """The inverse of `Trace.encode_argument`."""
    if type(x) is Value:
        return x
    kind, content = x
    if kind is slice:
        return slice(*map(_decode_argument, content))
    return kind(map(_decode_argument, content)) if kind in (tuple, list) else content


class Trace:
    """One run of a function on proxies. It holds the tensors and Python numbers used, in order of first use."""

    __slots__ = (
        "_nodes",
        "device",
        "device_count",
        "input_values",
        "intervals",
        "is_grad_enabled",
        "items",
        "mutates_host_state",
        "numbers",
        "reads_requires_grad",
        "tensors",
    )

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.input_values: dict[int, Value] = {}  # by the id of each of `tensors`
        self.items: Tensor | None = None  # the items of `sapply`, unless they are a range
        self.mutates_host_state = False
        self.reads_requires_grad = False  # whether the graph depends on which of `tensors` require a gradient
        self.is_grad_enabled = is_grad_enabled()
        self.device = _CPU  # the first device that is not the CPU, if there is one
        self.device_count = 0  # exact up to 1; any greater value means several devices
        self.intervals: dict[Value, Interval] = {}  # of the weak values whose bounds depend on this call's numbers
        self._nodes: set[Node] = set()  # the distinct results of ops, which `MAX_OP_COUNT` limits

    def add_tensor(self, x: Tensor) -> Value:
        """Return the Value that loads `x`, and make `x` an input if it is not one yet."""
        value = self.input_values.get(id(x))
        if value is None:
            key = len(self.tensors), x.shape, x.dtype
            self.input_values[id(x)] = value = build_cache.get(key) or build_and_cache(key, values.make_input, *key)
            self.tensors.append(x)
            self._add_device(x.device)
        return value

    def add_number(self, x: float) -> Value:
        """Make `x` a kernel argument, and return its weak Value."""
        key = len(self.numbers), type(x)
        if type(x) is int and x.bit_length() > 63 and x != -(2**63):
            intervals.check_exact(abs(x))
        self.numbers.append(+x)  # a bool as an integer
        return build_cache.get(key) or build_and_cache(key, values.make_number_argument, *key)

    def encode_argument(self, x: Any, is_numeric: bool = False) -> Any:
        """Return `x` in hashable form, for a cache key: a Value, or a pair of a type and its content.

        If `is_numeric`, a Python number becomes a kernel argument instead of a part of the key.
        """
        kind = type(x)
        if kind is Proxy:
            if x.trace is not self:
                raise_unsupported(
                    "a value that was retained from another call", "Return it, and pass it to the next call."
                )
            return x.value
        if kind in _NUMBER_TYPES:
            return self.add_number(x) if is_numeric else (kind, x)
        if isinstance(x, Tensor):
            return self.add_tensor(x)
        if kind is slice:
            return kind, (self.encode_argument(x.start), self.encode_argument(x.stop), self.encode_argument(x.step))
        if isinstance(x, (tuple, list)):
            return list if kind is list else tuple, tuple([self.encode_argument(element) for element in x])
        if isinstance(x, numbers.Real):
            return self.encode_argument(int(x) if isinstance(x, numbers.Integral) else float(x), is_numeric)
        if kind.__hash__ is None:
            raise_unsupported(f"an operand of type {kind.__name__}", "Pass a tensor.")
        return kind, x

    def run_operation(self, operation: Operation, *encoded: Any, keywords: tuple[str, ...] = ()) -> "Proxy":
        """Apply `operation` to `encoded` arguments, the last of which are those that `keywords` names."""
        if is_grad_enabled() is not self.is_grad_enabled:
            raise_unsupported(
                "a change of grad mode or a custom autograd.Function", "Use .detach() to stop a gradient."
            )
        key = operation, encoded, keywords, get_dtype_settings()
        value = build_cache.get(key) or self._build_value(key)
        self._nodes.add(value.node)
        if len(self._nodes) > MAX_OP_COUNT:
            raise_unsupported(f"more than {MAX_OP_COUNT:,} ops", "Replace the loop with a slice and a reduction.")
        if value.is_weak and operation.function:
            value = self._check_arithmetic(operation.function, encoded, value)
        return Proxy(self, value, not operation.is_view)

    def _get_interval(self, encoded: Any) -> Interval:
        if type(encoded) is not Value:
            return intervals.enclose_number(encoded[1])
        interval = encoded.interval or self.intervals.get(encoded)
        return interval or intervals.enclose_number(self.numbers[encoded.node.detail])

    def _check_arithmetic(self, function: Callable[..., Any], encoded: Sequence[Any], result: Value) -> Value:
        """Return the `result` of an operator on Python numbers, with a check for each error that Python may raise."""
        interval, errors = intervals.analyze_operation(function, result.dtype, *map(self._get_interval, encoded))
        self.intervals[result] = interval
        for message in errors:
            if message == intervals.ZERO_DIVISOR and (affine := encoded[1].affine):
                if affine.start % affine.step:  # no item makes the divisor 0
                    continue
                raise_unsupported(message, "Exclude the item whose divisor is 0.")
            left, right = [Proxy(self, x, False) if type(x) is Value else x[1] for x in encoded]
            invalid = intervals.ERROR_CONDITIONS[message](left, right, Proxy(self, result, False))
            result = self.run_operation(operations.GUARD, result, invalid.value, (str, message)).value
            self.intervals[result] = interval
        return result

    def _build_value(self, key: Any) -> Value:
        operation, encoded, keywords, _ = key
        args, positional_count = [_decode_argument(x) for x in encoded], len(encoded) - len(keywords)
        return build_and_cache(
            key, operation.build, *args[:positional_count], **dict(zip(keywords, args[positional_count:], strict=True))
        )

    def apply_operation(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> "Proxy":
        """Encode `args` and `kwargs`, and apply `operation` to them."""
        if operation.is_view and type(args[0]) is Proxy:
            args[0].is_mutable = False
        encoded = [self.encode_argument(x, operation.is_numeric) for x in args]
        if not kwargs:
            return self.run_operation(operation, *encoded)
        encoded += [self.encode_argument(x, operation.is_numeric and name != "alpha") for name, x in kwargs.items()]
        return self.run_operation(operation, *encoded, keywords=tuple(kwargs))

    def selects_scalar_overload(self, bounds: Sequence[Any]) -> bool:
        """`Formula.select_overload` for the `bounds` of `clamp`, which may be proxies."""
        tensor_bounds = [x for x in bounds if not dispatch.is_number(x)]
        return len(tensor_bounds) < len(bounds) and not any(x.ndim or self._requires_grad(x) for x in tensor_bounds)

    def _requires_grad(self, x: "Proxy | Tensor") -> bool:
        self.reads_requires_grad = True
        if isinstance(x, Tensor):
            return x.requires_grad
        nodes = list(traverse_postorder([x.value.node]))
        return x.value.node in find_active_nodes(nodes, [tensor.requires_grad for tensor in self.tensors])

    def wrap_tensor(self, x: Any) -> Any:
        """Return a proxy if `x` is a tensor, and otherwise `x`."""
        return Proxy(self, self.add_tensor(x), False) if isinstance(x, Tensor) else x

    def add_requested_device(self, device: Any) -> None:
        """Record the `device` argument of a factory or of `Tensor.to`."""
        if device is not None and device != self.device:
            self._add_device(torch.empty(0, device=device).device)  # resolves "cuda" to the current device index

    def _add_device(self, device: torch.device) -> None:
        if not self.device_count or device != self.device:
            self.device_count += 1
            self.device = device if self.device == _CPU else self.device


def get_dtype_settings() -> tuple[Any, ...]:
    """Return the autocast dtypes and the default dtype, which affect result dtypes and so belong in cache keys."""
    autocast_dtypes = private.is_any_autocast_enabled() and tuple(map(_get_autocast_dtype, ("cuda", "cpu")))
    return autocast_dtypes, torch.get_default_dtype()


def _get_autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def find_trace(arguments: Any) -> Trace | None:
    """Return the trace of the first proxy in `arguments`, which may hold nested tuples, lists and slices."""
    for x in arguments:
        if type(x) is Proxy:
            return x.trace
        if isinstance(x, (tuple, list, slice)):
            trace = find_trace((x.start, x.stop, x.step) if isinstance(x, slice) else x)
            if trace:
                return trace
    return None


def _make_unsupported_method(description: str, advice: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: raise_unsupported(description, advice)


class Proxy:
    """A tensor, or a Python number that depends on the item, during tracing. It records ops instead of computing them.

    Attributes:
        trace: The trace that it belongs to.
        value: Its graph.
        is_mutable: Whether it is an intermediate result without views, so that an in-place op affects no other tensor.
    """

    __slots__ = ("is_mutable", "trace", "value")
    __array_ufunc__ = None  # makes NumPy's numbers defer to the operators here

    def __init__(self, trace: Trace, value: Value, is_mutable: bool) -> None:
        self.trace, self.value, self.is_mutable = trace, value, is_mutable

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        trace = args[0].trace if args and type(args[0]) is Proxy else find_trace([args, [*(kwargs or {}).values()]])
        assert trace
        return dispatch.dispatch_call(function, trace, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return dispatch.raise_unsupported_op(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Raise in a user's `isinstance` test, which reads this before it returns False and takes the wrong branch."""
        caller = sys._getframe(1).f_code
        is_user_code = not caller.co_filename.startswith(LIBRARY_DIRECTORIES) or caller is torch.is_tensor.__code__
        if is_user_code and "isinstance" in caller.co_names and is_tracing.get():
            raise_unsupported(
                "a test of a tensor's or an item's type", "Test it outside the function, or compare with None."
            )
        return Proxy

    def apply_formula(self, op_name: str, operands: Sequence[Any]) -> "Proxy":
        """Apply minigrad's elementwise op `op_name`, a key of `FORMULAS`, to `operands`."""
        if op_name == "select_argmax":  # its compared operands are promoted separately
            return self.apply_formula("where", [operands[0] >= operands[1], *operands[2:]])
        is_scalar_overload = op_name.startswith("clamp") and self.trace.selects_scalar_overload(operands[1:])
        return self.trace.apply_operation(dispatch.get_formula_operation(op_name, is_scalar_overload), operands, {})

    def assign_in_place(self, result: "Proxy") -> "Proxy":
        """Complete an in-place op by taking the value of `result`. A Python number is immutable, so it is rebound."""
        if self.value.is_weak:
            return result
        if not self.is_mutable:
            raise_unsupported("an in-place change to an argument or a view", operations.IN_PLACE_ADVICE)
        if result.value.get_shape() != self.value.get_shape() or not torch.can_cast(result.dtype, self.dtype):
            raise RuntimeError(f"a {result.dtype} result of shape {result.value.get_shape()} cannot be stored in place")
        self.value = (result if result.dtype == self.dtype else result.to(self.dtype)).value
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.value.dims)

    @property
    def shape(self) -> Any:
        """The sizes. That of a ragged dimension is a proxy of a Python integer."""
        sizes = self.value.get_shape()
        if values.RAGGED not in sizes:
            return torch.Size(sizes)
        run_length_op = partial(self.trace.run_operation, operations.LENGTH, self.value)
        return tuple(run_length_op((int, d)) if n == values.RAGGED else n for d, n in enumerate(sizes))

    @property
    def T(self) -> "Proxy":
        return self.permute(list(range(self.ndim))[::-1])

    @property
    def mT(self) -> "Proxy":
        return self.transpose(-2, -1)

    def t(self) -> "Proxy":
        return self.T

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        element_count = 1
        for size in self.shape:
            element_count = element_count * size
        return element_count

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def contiguous(self, memory_format: Any = None) -> "Proxy":
        return self

    __pos__ = contiguous

    def to(self, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> "Proxy":
        for target in targets:
            dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
            device = target if isinstance(target, (str, torch.device)) else device
        self.trace.add_requested_device(device)
        if device is not None and torch.device(device).type != self.device.type:
            dispatch.raise_unsupported_op("cpu")
        if dtype is None or (dtype == self.dtype and dtype not in (torch.float16, torch.bfloat16)):
            return self
        converted = self.trace.apply_operation(operations.CAST, (self, dtype), {})
        if dtype == self.dtype:  # PyTorch returns the tensor itself
            self.is_mutable = converted.is_mutable = False
        return converted

    def type_as(self, other: Any) -> "Proxy":
        return self.to(other.dtype)

    def expand_as(self, other: Any) -> "Proxy":
        return self.expand(other.shape)

    def new_zeros(self, *size: Any, dtype: Any = None, device: Any = None) -> "Proxy":
        return self.trace.apply_operation(FACTORIES["zeros"], size, {"dtype": dtype or self.dtype})

    def __len__(self) -> int:
        if not self.ndim:
            raise_unsupported(
                "len() or torch.tensor() of a 0-d tensor", "Use the tensor itself, with .to(dtype) or .detach()."
            )
        if type(size := self.shape[0]) is Proxy:
            raise_unsupported("len() of a slice whose length differs per item", "Write .shape[0] instead.")
        return size

    def __iter__(self) -> Iterator["Proxy"]:
        return iter([self[k] for k in range(len(self))])

    def __getitem__(self, keys: Any) -> "Proxy":
        self.is_mutable, trace = False, self.trace
        return trace.run_operation(operations.INDEX, self.value, trace.encode_argument(keys))

    def __matmul__(self, other: Any) -> "Proxy":
        return self.trace.apply_operation(OPERATIONS["matmul"], (self, other), {})

    def __pow__(self, other: Any) -> "Proxy":
        return dispatch.handle_pow(operator.pow, self.trace, (self, other), {})

    def __neg__(self) -> "Proxy":
        if self.value.affine:
            return self.trace.run_operation(AFFINE_OPERATIONS["mul"], self.value, (int, -1))
        return self.trace.run_operation(_NEGATE, self.value)

    def __repr__(self) -> str:
        return f"traced tensor of shape {self.value.get_shape()}, {self.dtype}"

    def __hash__(self) -> int:
        if self.value.is_weak:  # as a number it would be found in a set or a dict
            raise_unsupported("an item as a key of a dict or a set", "Put the table in a tensor, and index that.")
        return id(self)

    __bool__ = _make_unsupported_method(
        "a branch on a tensor's value", "Write torch.where(condition, a, b); for integers, a * condition."
    )
    __float__ = _make_unsupported_method(
        "float() or a math function of a tensor's value", "Use torch's function on the tensor."
    )
    __int__ = __index__ = _make_unsupported_method(
        "a tensor's value as a Python integer", "Index tensors with it directly; for a loop, slice and reduce."
    )
    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = __divmod__ = _make_unsupported_method(
        "a shift or divmod", "Use *, // and %."
    )
    __round__ = _make_unsupported_method("Python's round", "Use torch.round.")
    __setitem__ = _make_unsupported_method("assignment to elements", operations.IN_PLACE_ADVICE)


add_tensor_methods(Proxy)
