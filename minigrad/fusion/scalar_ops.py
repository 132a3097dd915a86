"""Lowers PyTorch's elementwise functions and their derivatives to graph primitives.

A function runs on symbolic scalars, whose `__torch_dispatch__` records each ATen op. Running autograd on the same
scalars records PyTorch's own derivative formula, so none is written here.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from minigrad.fusion import private
from minigrad.fusion.errors import FusionError, raise_unsupported
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.formulas import SCALAR_BOUNDS_ARE_STRICT, promote_dtypes
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.codegen.primitives import PRIMITIVES

Operand = Any  # a SymbolicScalar, a real 0-d tensor or a number


def _decompose_pow(x: Tensor, exponent: float) -> Tensor:
    """Special-case the same exponents as PyTorch, so that the results are bitwise equal."""
    if exponent in (1, 2, 3):
        return reduce(torch.mul, [x] * int(exponent))
    if exponent in (-1, -2):
        return _decompose_pow(x, -exponent).reciprocal()
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return x.pow(torch.full_like(x, exponent)) if exponent else torch.ones_like(x)


def _exceeds_floor(remainder: Tensor, b: Operand) -> Tensor:
    """Whether a truncating division by `b` with this `remainder` gave a quotient above the floor."""
    return (remainder != 0) & ((remainder < 0) != (b < 0))


def _decompose_remainder(a: Operand, b: Operand) -> Tensor:
    remainder = torch.fmod(a, b)
    return torch.where(_exceeds_floor(remainder, b), remainder + b, remainder)


def _decompose_div(a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return a / b
    is_float = promote_dtypes([a, b]).is_floating_point
    if rounding_mode == "trunc":
        return _apply_primitive("div", a, b).trunc()
    remainder = torch.fmod(a, b)
    floor = _apply_primitive("div", a - remainder, b).round() - _exceeds_floor(remainder, b).to(remainder.dtype)
    return torch.where(torch.as_tensor(b == 0), a / b, floor) if is_float else floor


def _decompose_clamp(x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    x = x if min is None else _apply_primitive("maximum", x, min)
    return x if max is None else _apply_primitive("minimum", x, max)


@cache
def use_scalar_overload(clamp: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `clamp` to have PyTorch's derivative for number bounds, although its bounds arrive as symbolic scalars."""

    def clamp_strictly(x: Operand, *bounds: Operand, **named_bounds: Operand) -> Tensor:
        result = clamp(x, *bounds, **named_bounds)
        if not getattr(x, "requires_grad", False):  # only `_compute_vjp` sets it
            return result
        differs = [x != bound for bound in (*bounds, *named_bounds.values()) if bound is not None]
        return torch.where(reduce(torch.bitwise_and, differs, x == result), x, result.detach())

    return clamp_strictly if SCALAR_BOUNDS_ARE_STRICT else clamp


def _decompose_gelu(x: Tensor, approximate: str = "none") -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    return _apply_primitive("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)


def _decompose_sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _decompose_fill(x: Tensor, value: Operand, dtype: torch.dtype | None = None, **ignored_options: Any) -> Tensor:
    return SymbolicScalar(_to_node(value, dtype or x.dtype))


def _decompose_cast(x: "SymbolicScalar", dtype: torch.dtype | None = None, **ignored_options: Any) -> Tensor:
    if dtype in (torch.float16, torch.bfloat16):
        return SymbolicScalar(ir.make_node(f"to_{str(dtype).removeprefix('torch.')}", [x.node], None, torch.float32))
    return SymbolicScalar(ir.make_cast(x.node, dtype or x.dtype))


def _decompose_identity(x: "SymbolicScalar", *args: Any, **kwargs: Any) -> Tensor:
    return SymbolicScalar(x.node)


# ATen ops in terms of simpler ones. An op that is neither here nor in `PRIMITIVES` uses PyTorch's decomposition.
_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(
        ["alias", "broadcast_in_dim", "clone", "detach", "expand", "sum", "view", "view_of"], _decompose_identity
    ),
    **dict.fromkeys([private.TO_COPY_OP, "convert_element_type"], _decompose_cast),
    **dict.fromkeys(["sign", "sgn"], _decompose_sign),
    "copy": lambda x, source: _decompose_identity(source),
    **dict.fromkeys(["fill", "full_like"], _decompose_fill),
    "ones_like": partial(_decompose_fill, value=1),
    **dict.fromkeys(["empty_like", "zeros_like"], partial(_decompose_fill, value=0)),
    "new_zeros": lambda x, size, **options: _decompose_fill(x, 0, **options),
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha=1: torch.sub(b, a, alpha=alpha),
    "div": _decompose_div,
    "floor_divide": partial(_decompose_div, rounding_mode="floor"),
    "remainder": _decompose_remainder,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: _apply_primitive("div", 1.0, x),
    "sigmoid": lambda x: (1 + (-x).exp()).reciprocal(),
    "clamp": _decompose_clamp,
    "clamp_min": _decompose_clamp,
    "clamp_max": lambda x, max: _decompose_clamp(x, max=max),
    "relu": lambda x: _decompose_clamp(x, 0),
    "gelu": _decompose_gelu,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "masked_fill": lambda x, mask, value: _apply_primitive("where", mask, value, x),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "logical_not": lambda x: x == 0,
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else -1 - x,
}


class SymbolicScalar(Tensor):
    """A 0-d tensor that has a graph node in place of a value."""

    node: Node
    __torch_function__ = private.disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, node: Node) -> "SymbolicScalar":
        symbol = private.make_wrapper_subclass(cls, (), dtype=node.dtype)
        symbol.node = node
        return symbol

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name.endswith("_") and not name.endswith("__"):
            assert isinstance(args[0], SymbolicScalar), op
            args[0].node = ir.make_cast(getattr(torch.ops.aten, name[:-1])(*args, **kwargs).node, args[0].dtype)
            return args[0]
        if name == "pow" and not isinstance(args[1], Tensor):
            return _decompose_pow(*args)
        if name in ("ceil", "floor", "round", "trunc") and not args[0].is_floating_point():
            return _decompose_identity(*args)
        if name in PRIMITIVES and not kwargs and not (name in ("add", "sub") and len(args) == 3):
            return _apply_primitive(name, *args)
        result = (_DECOMPOSITIONS.get(name) or op.decompose)(*args, **kwargs)
        if result is NotImplemented and (decomposition := private.get_decomposition(op)):
            result = decomposition(*args, **kwargs)
        if result is NotImplemented:
            raise FusionError("an option that is computed" if name == private.ITEM_OP else op)
        return result


def _apply_primitive(name: str, *operands: Operand) -> SymbolicScalar:
    conditions = [_to_node(operands[0], torch.bool)] if name == "where" else []
    operands = operands[len(conditions) :]
    dtype = promote_dtypes(operands)
    if name == "div" and dtype.is_floating_point and isinstance(divisor := operands[1], (int, float)) and divisor == 2:
        return _apply_primitive("mul", operands[0], 0.5)  # exact and cheaper; occurs in the gradients of ties
    computes_in_int32 = dtype == torch.bool and name not in ("where", "bitwise_and", "bitwise_or", "bitwise_xor")
    node = ir.make_primitive(
        name, *conditions, *(_to_node(x, torch.int32 if computes_in_int32 else dtype) for x in operands)
    )
    return SymbolicScalar(ir.make_cast(node, dtype) if computes_in_int32 else node)


def _to_node(x: Operand, dtype: torch.dtype) -> Node:
    if isinstance(x, SymbolicScalar):
        return ir.make_cast(x.node, dtype)
    if isinstance(x, Tensor):  # autograd's ZeroTensor arrives as a meta tensor when it infers a result's dtype
        x = 0 if x.is_meta else x.item()
    return ir.make_constant(x, dtype)


def _compute_vjp(function: Callable[..., Tensor], operand_index: int, *symbols: Tensor) -> Tensor | None:
    """Return the gradient of operand `operand_index`, or None if it is 0. The last of `symbols` is the upstream one."""
    *operands, grad = symbols
    operands[operand_index].requires_grad_()
    result = function(*operands)
    if result is None or not result.requires_grad:
        return None
    return torch.autograd.grad(result, operands[operand_index], grad, create_graph=True, allow_unused=True)[0]


class ScalarFunction:
    """An elementwise `function` specialized to operand `dtypes`. It is the `detail` of a "call" node.

    Attributes:
        formula: Its graph of primitives over "operand" nodes, or None for a derivative that is identically 0.
    """

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[torch.dtype | None]) -> None:
        self.function, self._dtypes = function, dtypes
        self._derivatives: dict[int, ScalarFunction] = {}
        self._operands = [ir.make_node("operand", (), k, dtype) for k, dtype in enumerate(dtypes)]
        # A new thread is free of the caller's grad mode, autocast, hooks and modes. Anomaly mode is process-wide.
        with torch.autograd.set_detect_anomaly(False), ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._record_formula)
        if isinstance(error := future.exception(), FusionError):
            raise_unsupported(f"{error}, which this call or its gradient needs", "Decompose it into simpler ops.")
        self.formula: Node | None = future.result()

    def _record_formula(self) -> Node | None:
        result = self.function(*map(SymbolicScalar, self._operands))
        return None if result is None else _to_node(result, result.dtype)

    def __call__(self, *args: Node) -> Node:
        assert self.formula
        return ir.make_node("call", args, self, self.formula.dtype)

    def get_derivative(self, operand_index: int) -> "ScalarFunction":
        """Return the vector-Jacobian product for one operand, a function of the operands and upstream gradient."""
        if operand_index not in self._derivatives:
            assert self.formula
            function = partial(_compute_vjp, self.function, operand_index)
            self._derivatives[operand_index] = ScalarFunction(function, (*self._dtypes, self.formula.dtype))
        return self._derivatives[operand_index]

    def inline_formula(self, args: Sequence[Node]) -> Node:
        assert self.formula
        return ir.rewrite_nodes([self.formula], dict(zip(self._operands, args, strict=True)))[0]


_get_scalar_function = lru_cache(maxsize=4096)(ScalarFunction)


def make_call(function: Callable[..., Tensor], *args: Node) -> Node:
    """Return a differentiable node for `function(*args)`. The formula is cached by the identity of `function`."""
    return _get_scalar_function(function, tuple(arg.dtype for arg in args))(*args)


@cache
def _get_cast_function(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype)


def convert_dtype(x: Node, dtype: torch.dtype) -> Node:
    """Cast `x` differentiably. A 16-bit float `dtype` rounds the value, which is still held in float32."""
    if x.dtype == dtype:
        return x
    if x.op == "number" and dtype in (torch.float32, torch.float64):
        return ir.make_number(x.detail, dtype)
    if x.dtype is None:
        return convert_dtype(ir.make_cast(x, torch.int64), dtype)
    return make_call(_get_cast_function(dtype), x)


def inline_calls(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` with each "call" node replaced by its formula."""

    def inline_node(node: Node) -> Node:
        return node.detail.inline_formula(node.args) if node.op == "call" else node

    return ir.rewrite_nodes(roots, {}, inline_node)
