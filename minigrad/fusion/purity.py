"""Bytecode analysis that proves a function pure, so that `fuse` can reuse its trace without running it again.

A pure function reads only immutable values, the pure parts of `torch` and `math`, and other pure functions. Any other
function is traced on every call.
"""

import dis
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from minigrad.fusion import operations
from minigrad.fusion.decompositions import DECOMPOSITIONS
from minigrad.fusion.proxy import Proxy

_IMMUTABLE_TYPES = (bool, int, float, str, type(None), torch.dtype)
_PURE_MODULES = ("math", "minigrad", "torch", "torch.nn.functional")
PURE_BUILTINS = ("abs", "float", "int", "len", "max", "min", "range", "sum")
_PURE_ATTRIBUTES = {
    *operations.NUMERIC_OP_NAMES,
    *operations.ELEMENTWISE_OP_NAMES,
    *operations.FACTORIES,
    *DECOMPOSITIONS,
    *dir(Proxy),
    *dir(math),
}
_PURE_ATTRIBUTES |= {
    "nn",
    "functional",
    "select_argmax",
    "logsigmoid",
    "float16",
    "float32",
    "float64",
    "int32",
    "int64",
}
# An exception handler could catch a FusionError, and a class pattern would test the type of a proxy.
_IMPURE_OPCODES = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS", "PUSH_EXC_INFO")
_ELEMENT_STORES = ("SUBSCR", "SLICE")


def _get_store_target(instruction: dis.Instruction, code: CodeType) -> str | None:
    """Return the suffix of a STORE or DELETE opcode, or None for other opcodes and for local variables of `code`."""
    action, _, target = instruction.opname.partition("_")
    is_local = target.startswith("FAST") or (target == "DEREF" and instruction.argval not in code.co_freevars)
    return target if action in ("STORE", "DELETE") and not is_local else None


@lru_cache(maxsize=1024)
def has_nonlocal_stores(code: CodeType) -> bool:
    """Whether `code` may change a global, a free variable, an attribute, an element or, as `+=` can, an object."""
    return any(
        _get_store_target(instruction, code) or (instruction.opname == "BINARY_OP" and instruction.argrepr[-1] == "=")
        for instruction in dis.get_instructions(code)
    )


def _is_pure_attribute(attribute: str) -> bool:
    return attribute in _PURE_ATTRIBUTES and not attribute.startswith("_")


@lru_cache(maxsize=1024)
def _find_global_reads(code: CodeType) -> frozenset[str] | None:
    """Return the global names that `code` reads, or None if it may have side effects."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            if (nested_names := _find_global_reads(instruction.argval)) is None:
                return None
            names |= nested_names
        elif instruction.opname == "LOAD_GLOBAL":
            names.add(instruction.argval)
        elif (
            _get_store_target(instruction, code) not in (None, *_ELEMENT_STORES)  # all containers are local
            or instruction.opname in _IMPURE_OPCODES
            or (instruction.opcode in dis.hasname and not _is_pure_attribute(instruction.argval))
        ):
            return None
    return frozenset(names)


class PurityGuard:
    """Checks that `fn` is pure, and records the globals, closure cells and defaults that its trace depends on.

    Args:
        fn: The function to analyze.
        non_tensor_args: Its positional arguments that are not tensors.
        reads_tensors: Whether closure cells and globals may hold tensors.

    Attributes:
        is_pure: Whether the analysis succeeded.
    """

    def __init__(self, fn: Callable[..., Any], non_tensor_args: Sequence[Any], reads_tensors: bool = False) -> None:
        self._non_tensor_args, self._reads_tensors = non_tensor_args, reads_tensors
        self._getters: list[Callable[[], Any]] = []
        self._visited_functions: set[Any] = set()
        self.is_pure = all(type(x) in _IMMUTABLE_TYPES for x in non_tensor_args) and self._check_pure(fn)
        self._expected_values = list(map(operator.call, self._getters)) if self.is_pure else []

    def is_valid(self, non_tensor_args: Sequence[Any]) -> bool:
        """Whether the recorded values and `non_tensor_args` are the same objects as at construction."""
        is_unchanged = all(map(operator.is_, map(operator.call, self._getters), self._expected_values))
        return is_unchanged and all(map(operator.is_, non_tensor_args, self._non_tensor_args))

    def _check_pure(self, value: Any) -> bool:
        if type(value) is tuple:
            return all(map(self._check_pure, value))
        if type(value) is ModuleType:
            return value.__name__ in _PURE_MODULES
        if type(value) is not FunctionType:
            return type(value) in _IMMUTABLE_TYPES or (self._reads_tensors and isinstance(value, torch.Tensor))
        if value in self._visited_functions:
            return True
        self._visited_functions.add(value)
        names, scope = _find_global_reads(value.__code__), value.__globals__
        if names is None or value.__kwdefaults__ or vars(value):
            return False
        if not all(name in scope or name in PURE_BUILTINS for name in names):
            return False
        getters = [partial(getattr, value, "__defaults__"), *(partial(scope.get, name) for name in names)]
        getters += [partial(_read_cell, cell) for cell in value.__closure__ or ()]
        self._getters += [partial(getattr, value, "__code__"), *getters]
        return all(self._check_pure(getter()) for getter in getters)


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a name that is not bound yet
        return cell
