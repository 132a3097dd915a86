"""The operators and tensor methods of `Proxy` that are generated from the tables of ops."""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minigrad.fusion.decompositions import DECOMPOSITIONS
from minigrad.fusion.dispatch import dispatch_call
from minigrad.fusion.operations import (
    AFFINE_OPERATIONS,
    ELEMENTWISE_OP_NAMES,
    NUMERIC_OP_NAMES,
    OPERATIONS,
    get_elementwise_operation,
)

if TYPE_CHECKING:
    from minigrad.fusion.proxy import Proxy


def _make_binary_operator(name: str, is_reflected: bool) -> Callable[["Proxy", Any], "Proxy"]:
    operation = get_elementwise_operation(getattr(operator, name), True)
    affine_operation = AFFINE_OPERATIONS.get("r" * is_reflected + name)

    def apply_operator(self: "Proxy", other: Any) -> "Proxy":
        trace, value = self.trace, self.value
        if affine_operation and value.affine and type(other) is int:
            return trace.run_operation(affine_operation, value, (int, other))
        other = trace.encode_argument(other, True)
        if is_reflected:
            return trace.run_operation(operation, other, value)
        return trace.run_operation(operation, value, other)

    return apply_operator


def _make_in_place_operator(method_name: str) -> Callable[["Proxy", Any], "Proxy"]:
    return lambda self, other: self.assign_in_place(getattr(self, method_name)(other))


def _make_dispatching_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch_call(function, args[0].trace, args, kwargs)


def add_tensor_methods(proxy_class: type["Proxy"]) -> None:
    """Add each fusible operator and method of `Tensor` that `proxy_class` does not define itself."""

    def add_method(name: str, method: Any) -> None:
        if name not in vars(proxy_class):
            setattr(proxy_class, name, method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor"):
        stem = name.strip("_")
        add_method(f"__{stem}__", _make_binary_operator(name, is_reflected=False))
        add_method(f"__r{stem}__", _make_binary_operator(name, is_reflected=True))
        add_method(f"__i{stem}__", _make_in_place_operator(f"__{stem}__"))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        add_method(f"__{name}__", _make_binary_operator(name, is_reflected=False))
    for name in ("abs", "invert"):
        add_method(f"__{name}__", _make_dispatching_method(getattr(operator, name)))
    for name in (*NUMERIC_OP_NAMES, *ELEMENTWISE_OP_NAMES, *OPERATIONS, *DECOMPOSITIONS, "max", "min"):
        if hasattr(Tensor, name):
            add_method(name, _make_dispatching_method(getattr(Tensor, name)))
    for name in ("float", "double", "half", "bfloat16", "long", "int", "short", "bool"):
        add_method(name, partialmethod(proxy_class.to, getattr(torch, name)))
