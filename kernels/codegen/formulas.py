"""The elementwise ops, one table row each, as expressions that are valid in both Triton and PyTorch.

These ops are piecewise linear, so a gradient depends only on which piece each element is on. Boolean *flags* identify
the piece. The forward kernel saves them as one bit per element, instead of saving the inputs.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

Operand = Tensor | bool | int | float


class Formula(NamedTuple):
    """An elementwise op. Its expressions may use operators, `where` and `abs`.

    Attributes:
        inputs: the names of the operands, in order.
        value: the result, in terms of the inputs and the flags.
        flags: each flag's condition, in terms of the inputs.
        gradients: each differentiable input's gradient, in terms of the flags and linear in the upstream `grad`.
        reference: the op in PyTorch. It also determines the result's dtype and which dtypes raise.
        condition_inputs: inputs that appear only in flags. They are promoted among themselves, not with the others.
        scalar_overload: the formula for number bounds, where PyTorch's derivative differs from that for tensor bounds.
    """

    inputs: tuple[str, ...]
    value: str
    flags: dict[str, str]
    gradients: dict[str, str]
    reference: Callable[..., Tensor]
    condition_inputs: tuple[str, ...] = ()
    scalar_overload: "Formula | None" = None

    def select_overload(self, operands: Sequence[Operand]) -> "Formula":
        """Return `scalar_overload` where PyTorch selects its own, and otherwise this formula.

        That requires one bound to be a number, and any other to be a number or a 0-d tensor without `requires_grad`.
        """
        if self.scalar_overload is None:
            return self
        tensor_bounds = [x for x in operands[1:] if isinstance(x, Tensor)]
        if len(tensor_bounds) == len(operands) - 1 or any(x.ndim or x.requires_grad for x in tensor_bounds):
            return self
        return self.scalar_overload

    def get_required_flags(self, needs_grad: Sequence[bool]) -> list[str]:
        """Return the flags that the gradients of the inputs marked in `needs_grad` read."""
        gradients = [self.gradients[name] for name, needed in zip(self.inputs, needs_grad, strict=True) if needed]
        return [flag for flag in self.flags if flag in re.findall(r"\w+", " ".join(gradients))]

    def evaluate_reference(self, operands: Sequence[Operand]) -> Tensor:
        """Call `reference`, converting Python numbers to 0-d tensors of their promoted dtype where it needs tensors."""
        if all(isinstance(x, Tensor) for x in operands):
            return self.reference(*operands)
        device = next(x for x in operands if isinstance(x, Tensor)).device
        dtypes = self.compute_operand_dtypes(operands)
        overload = self.select_overload(operands)
        if overload is not self and not any(isinstance(x, Tensor) for x in operands[1:]):
            first = _convert_to_tensor(operands[0], dtypes[0], device).to(dtypes[0])
            return overload.reference(first, *(_round_to_range(x, dtypes[0]) for x in operands[1:]))
        tensors = [_convert_to_tensor(x, dtype, device) for x, dtype in zip(operands, dtypes, strict=True)]
        return overload.reference(*tensors)

    def compute_operand_dtypes(self, operands: Sequence[Operand]) -> list[torch.dtype]:
        """Return the dtype to which each operand is promoted."""
        is_condition = [name in self.condition_inputs for name in self.inputs]
        dtype_by_group = {
            group: promote_dtypes([x for x, member in zip(operands, is_condition, strict=True) if member == group])
            for group in set(is_condition)
        }
        return [dtype_by_group[group] for group in is_condition]


def promote_dtypes(operands: Sequence[Operand]) -> torch.dtype:
    """Return `torch.result_type` of any number of operands.

    Within a category (bool, integer, floating point, complex), dimensioned tensors take priority over 0-d tensors, and
    those over Python numbers.
    """
    number_dtypes = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    by_priority: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, Tensor):
            by_priority[0 if x.ndim else 1].append(x.dtype)
        else:
            by_priority[2].append(number_dtypes[type(x)])
    return max([reduce(torch.promote_types, dtypes) for dtypes in by_priority if dtypes], key=_get_category)


def _get_category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def check_broadcast(op_name: str, shapes: Sequence[Sequence[int]]) -> None:
    """Raise ValueError unless `shapes` are broadcastable."""
    if any(len(set(sizes) - {1}) > 1 for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)):
        raise ValueError(f"{op_name}: shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")


def check_integer_range(number: Any, dtype: torch.dtype) -> None:
    """Raise OverflowError if `dtype` is an integer dtype that cannot represent `number`."""
    if _get_category(dtype) == 1 and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
        raise OverflowError(f"the number {number} does not fit {dtype}")


def _convert_to_tensor(x: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x
    check_integer_range(x, dtype)
    return torch.full((), x, dtype=torch.float64 if dtype.is_floating_point else dtype, device=device).to(dtype)


def _round_to_range(number: Any, dtype: torch.dtype) -> Any:
    """Round a number beyond the range of a floating-point `dtype` as a cast does, since PyTorch would reject it."""
    check_integer_range(number, dtype)
    if not dtype.is_floating_point or not abs(number) > (limits := torch.finfo(dtype)).max:
        return number
    return math.copysign(limits.max if abs(number) < limits.max * (1 + limits.eps / 4) else math.inf, number)


def _probe_clamp_gradient(bound_is_tensor: bool) -> float:
    """Return the installed PyTorch's derivative of `clamp` at a bound, which depends on its version."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
        node: Any = (x.clamp(x.detach()) if bound_is_tensor else x.clamp(1.0)).grad_fn
        # Calling the node does not start the autograd engine's threads, which would make a later fork unsafe.
        gradients = node(x.detach())
    return (gradients[0] if bound_is_tensor else gradients).item()


_TENSOR_BOUNDS_SPLIT_TIES = _probe_clamp_gradient(bound_is_tensor=True) == 0.5
SCALAR_BOUNDS_ARE_STRICT = _probe_clamp_gradient(bound_is_tensor=False) == 0


def _build_extremum_formula(selects_a: str, selects_b: str, reference: Callable[..., Tensor]) -> Formula:
    """Return the formula of `minimum` or `maximum`, given the non-strict comparisons of `a` with `b` that select each.

    As in PyTorch, a tie (both flags) splits the gradient evenly, and a NaN (neither flag) passes it to both inputs.
    """
    return Formula(
        ("a", "b"),
        "where(is_a | (a != a), a, b)",
        {"is_a": f"a {selects_a} b", "is_b": f"a {selects_b} b"},
        {"a": "where(is_b, where(is_a, grad * 0.5, 0), grad)", "b": "where(is_a, where(is_b, grad * 0.5, 0), grad)"},
        reference,
    )


def _build_one_sided_clamp_formula(inside: str, outside: str, reference: Callable[..., Tensor]) -> Formula:
    """Return the formula of a one-sided clamp. `inside` and `outside` are strict comparisons of `x` with the bound."""
    formula = Formula(
        ("x", "bound"),
        "where(inside | (x != x), x, bound)",
        {"inside": f"x {inside}= bound", "outside": f"x {outside} bound"},
        {"x": "where(inside, grad, 0)", "bound": "where(outside, grad, 0)"},
        reference,
    )
    strict = formula._replace(
        value=f"where((x {inside}= bound) | (x != x), x, bound)", flags=formula.flags | {"inside": f"x {inside} bound"}
    )
    scalar_overload = strict if SCALAR_BOUNDS_ARE_STRICT else formula
    if _TENSOR_BOUNDS_SPLIT_TIES:
        formula = _build_extremum_formula(f"{inside}=", f"{outside}=", reference)
    return formula._replace(scalar_overload=scalar_overload)


def _clamp_tensor_overload(*operands: Tensor) -> Tensor:
    # The backward pass of torch.clamp fails if only the lower bound has the broadcast shape.
    dtype = promote_dtypes(operands)
    return torch.clamp(*torch.broadcast_tensors(*(x.to(dtype) for x in operands)))


def _clamp_scalar_overload(x: Tensor, low: Any, high: Any) -> Tensor:
    """`torch.clamp` with its derivative for number bounds. Given 0-d tensors, it would copy them to the host."""
    if not isinstance(low, Tensor):
        return torch.clamp(x, low, high)
    dtype = promote_dtypes((x, low, high))
    x, low, high = x.to(dtype), low.to(dtype), high.to(dtype)
    inside = (x > low) & (x < high) if SCALAR_BOUNDS_ARE_STRICT else (x >= low) & (x <= high)
    # The bounds stay attached: under `vmap` and `jvp`, a differentiated tensor does not have `requires_grad`.
    return torch.where(inside, x, _clamp_tensor_overload(x.detach(), low, high))


def _build_clamp_formula() -> Formula:
    formula = Formula(
        ("x", "low", "high"),
        "where(x != x, x, where(low != low, low, where((x > high) | (high < low) | (high != high), high, "
        "where(x < low, low, x))))",
        {
            "inside": "(x >= low) & (x <= high)",
            "below": "(x < low) & (low < high)",
            "above": "(x > high) | (high < low)",
        },
        {"x": "where(inside, grad, 0)", "low": "where(below, grad, 0)", "high": "where(above, grad, 0)"},
        _clamp_tensor_overload,
    )
    scalar = formula._replace(reference=_clamp_scalar_overload)
    if SCALAR_BOUNDS_ARE_STRICT:
        scalar = scalar._replace(flags={"inside": "(x > low) & (x < high)"})
    if _TENSOR_BOUNDS_SPLIT_TIES:
        # `inside` with one other flag is a tie. All three mean a NaN `x` with `high < low`,
        # where both `x` and `high` get `grad`.
        formula = formula._replace(
            flags={
                "inside": "~((x < low) | (x > high))",
                "below": "((x < low) & (low <= high)) | ((x == low) & (low < high)) | ((x != x) & (high < low))",
                "above": "((x > high) & (low <= high)) | ((x == high) & (low < high)) | (high < low)",
            },
            gradients={
                "x": "where(inside, where(below != above, grad * 0.5, grad), 0)",
                "low": "where(below & ~above, where(inside, grad * 0.5, grad), 0)",
                "high": "where(above, where(inside & ~below, grad * 0.5, grad), 0)",
            },
        )
    return formula._replace(scalar_overload=scalar)


_SELECTION_GRADIENTS = {"a": "where(is_a, grad, 0)", "b": "where(is_a, 0, grad)"}
_SIGN_FLAGS = {"positive": "x > 0", "negative": "x < 0"}

FORMULAS = {
    "relu": Formula(
        ("x",), "where(inactive, 0, x)", {"inactive": "x <= 0"}, {"x": "where(inactive, 0, grad)"}, torch.relu
    ),
    "abs": Formula(
        ("x",), "abs(x)", _SIGN_FLAGS, {"x": "where(positive, grad, where(negative, -grad, grad * 0))"}, torch.abs
    ),
    "sign": Formula(("x",), "where(positive, 1, where(negative, -1, 0))", _SIGN_FLAGS, {}, torch.sign),
    "minimum": _build_extremum_formula("<=", ">=", torch.minimum),
    "maximum": _build_extremum_formula(">=", "<=", torch.maximum),
    "clamp_min": _build_one_sided_clamp_formula(">", "<", torch.clamp_min),
    "clamp_max": _build_one_sided_clamp_formula("<", ">", torch.clamp_max),
    "clamp": _build_clamp_formula(),
    "where": Formula(
        ("condition", "a", "b"),
        "where(is_a, a, b)",
        {"is_a": "condition != 0"},
        _SELECTION_GRADIENTS,
        torch.where,
        ("condition",),
    ),
    "select_argmax": Formula(
        ("v0", "v1", "a", "b"),
        "where(is_a, a, b)",
        {"is_a": "v0 >= v1"},
        _SELECTION_GRADIENTS,
        lambda v0, v1, a, b: torch.where(v0 >= v1, a, b),
        ("v0", "v1"),
    ),
}
