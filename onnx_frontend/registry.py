"""The registry of lowerings, which are the Python functions that implement ONNX ops, and their parameter annotations.

Positional parameters are the op's inputs and keyword-only parameters its attributes. An attribute annotated
`Literal[...]` accepts only those values; `torch.dtype` converts an ONNX type code to a dtype; a tensor attribute is
passed as a `Host`. The generated code supplies three keyword arguments: `ctx`, the module's `Context`; `output_count`;
and `known`, the indices of a gather or scatter, or their bounds, if the host can compute them.
"""

import dataclasses
import enum
import inspect
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from minigrad.onnx_frontend.host import Host

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(enum.Enum):
    """How an op uses an input. A plain `Tensor` is `DATA`; the annotations below select the others."""

    DATA = enum.auto()
    WEIGHT = enum.auto()
    FROZEN = enum.auto()
    OPERAND = enum.auto()
    SHAPE = enum.auto()
    LIST = enum.auto()
    NUMBER = enum.auto()
    HOST = enum.auto()

    @property
    def on_host(self) -> bool:
        """Whether the op reads the input's values on the host."""
        return self in (Role.LIST, Role.NUMBER, Role.HOST)


Weight = Annotated[Tensor, Role.WEIGHT]
"""A tensor. A floating-point Constant that feeds this input becomes a parameter."""
Frozen = Annotated[Tensor, Role.FROZEN]
"""A tensor. A stored tensor that feeds this input becomes a buffer: running statistics, quantized weights, scales."""
Operand = Annotated[Tensor | float, Role.OPERAND]
"""A tensor, or a Python number if the input is a rank-0 constant."""
Shaped = Annotated[Tensor | Host, Role.SHAPE]
"""An input of which the op reads only `shape` and `dtype`."""

# Inputs read on the host. If an older opset has an attribute with the parameter's name instead, that is passed.
Ints = Annotated[Sequence[int], Role.LIST]
Floats = Annotated[Sequence[float], Role.LIST]
Number = Annotated[Any, Role.NUMBER]
OnHost = Annotated[Host | Tensor, Role.HOST]
"""A host value, with `shape`, `dtype` and `item()`."""


class Subgraph(NamedTuple):
    """A graph attribute, as a function from its inputs to its outputs. Values from outer scopes are already bound."""

    run: Callable[..., tuple[Any, ...]]
    output_types: tuple[tuple[torch.dtype | None, tuple[int, ...]], ...]
    """The declared dtype and shape of each output, with 0 for an unknown size."""


@dataclass(frozen=True)
class HostValueCounts:
    """Annotates a `Subgraph` whose first `input_count` inputs and first `output_count` outputs are `Host` values."""

    input_count: int = 0
    output_count: int = 0


@dataclass(frozen=True)
class Lowering:
    """A function that implements an op, with the arguments of `op` and its parsed signature."""

    function: Callable[..., Any]
    since: int
    outputs: int | None
    kernels: bool
    hostable: bool
    is_builtin: bool
    """Whether `function` is minigrad's own, unwrapped. Rewrites infer an op's semantics from its name only then."""
    parameters: dict[str, inspect.Parameter]
    hints: dict[str, list[Any]]
    """The annotation of each parameter and of "return", flattened into its union members and `Annotated` metadata."""
    roles: dict[str, Role]

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        since: int,
        outputs: int | None,
        kernels: bool,
        hostable: bool,
        is_builtin: bool = True,
    ) -> "Lowering":
        parameters = dict(inspect.signature(function).parameters)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            raise TypeError(f"{function.__name__} must name each attribute that it handles, not take **keywords")
        annotations = typing.get_type_hints(function, include_extras=True)
        hints = {name: _flatten_annotation(annotations.get(name)) for name in [*parameters, "return"]}
        roles = {name: next((hint for hint in hints[name] if isinstance(hint, Role)), Role.DATA) for name in parameters}
        return cls(function, since, outputs, kernels, hostable, is_builtin, parameters, hints, roles)

    @property
    def returns_host(self) -> bool:
        return self.hints["return"] == [Host]

    @property
    def backend_name(self) -> str:
        """What runs the op, as shown by `OnnxModule.summary` and docs/onnx-ops.md."""
        return "host" if self.returns_host else "minigrad kernels" if self.kernels else "PyTorch"


@dataclass(frozen=True)
class HostImplementation:
    """An op's implementation on `Host` values. See `register_host_implementation`."""

    function: Callable[..., Host | None]
    may_expand: bool


LOWERINGS: dict[tuple[str, str], list[Lowering]] = defaultdict(list)
"""The lowerings of each `(domain, op_type)`, in order of registration."""
HOST_IMPLEMENTATIONS: dict[Callable[..., Any], HostImplementation] = {}
"""Keyed by `Lowering.function`."""


def op(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    outputs: int | None = 1,
    kernels: bool = False,
    hostable: bool = True,
) -> Callable[[Function], Function]:
    """Register the decorated function as the lowering of an ONNX op.

    Args:
        name: The op type.
        since: The first opset that it applies to. It applies to later ones until the op's next lowering.
        domain: The op's domain. The default is ONNX's own.
        outputs: The maximum number of outputs, or None for any number. Unless it is 1, the function returns a sequence.
        kernels: Whether it runs on minigrad's kernels, as reported by `OnnxModule.summary`.
        hostable: False if it must not run on the host even when all its inputs are host values, because it is random
            or does not return tensors.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        TypeError: The decorated function takes `**keywords`.
    """

    def register_lowering(function: Function) -> Function:
        lowering = Lowering.from_function(function, since, outputs, kernels, hostable, is_builtin=False)
        LOWERINGS[domain, name].append(lowering)
        return function

    return register_lowering


def mark_lowerings_as_builtin() -> None:
    """Set `is_builtin` on every lowering registered so far. The package calls this once, after importing `ops`."""
    for lowerings in LOWERINGS.values():
        lowerings[:] = [dataclasses.replace(lowering, is_builtin=True) for lowering in lowerings]


def register_host_implementation(
    lowering: Callable[..., Any], *, may_expand: bool = False
) -> Callable[[Function], Function]:
    """Register the decorated function as the implementation of `lowering` on `Host` values.

    The function may return None to fall back to running `lowering` on CPU tensors.

    Args:
        lowering: A function that was registered with `op`.
        may_expand: Whether the output may be much larger than the inputs. Such an op runs on the host only where a
            shape depends on it.
    """

    def register_function(function: Function) -> Function:
        HOST_IMPLEMENTATIONS[lowering] = HostImplementation(function, may_expand)
        return function

    return register_function


def find_lowering(domain: str, name: str, opset: int) -> Lowering | None:
    """Return the lowering with the highest `since` at or below `opset`. Ties go to the one registered last."""
    candidates = [lowering for lowering in LOWERINGS.get((domain, name), ()) if lowering.since <= opset]
    return max(reversed(candidates), key=lambda lowering: lowering.since, default=None)


def _flatten_annotation(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        return [hint for argument in typing.get_args(annotation) for hint in _flatten_annotation(argument)]
    return [annotation]
