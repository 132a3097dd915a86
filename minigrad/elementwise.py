"""The public elementwise ops. They run through `ops/elementwise.py`, on the formulas in `kernels/codegen/formulas.py`.

Operands broadcast and promote as in PyTorch, and all but one may be Python numbers.
"""

from typing import Any

import torch
from torch import Tensor

from minigrad.aten.cpu_shortcuts import BASE_TENSOR_TYPES, CPU_SHORTCUTS
from minigrad.fusion.proxy import Proxy
from minigrad.kernels.codegen.formulas import Operand
from minigrad.ops.elementwise import apply_elementwise


def relu(x: Tensor) -> Tensor:
    """`torch.relu`. The gradient at 0 is 0.

    Args:
        x: a tensor of any shape.

    Returns:
        `max(x, 0)`, with the shape and dtype of `x`.

    Raises:
        TypeError: if `x` is not a tensor.
    """
    if type(x) in BASE_TENSOR_TYPES and x.is_cpu and (output := CPU_SHORTCUTS["relu"](x)) is not None:
        return output
    return apply_elementwise("relu", x)


def abs(x: Tensor) -> Tensor:
    """`torch.abs`. The gradient at 0 is 0.

    Args:
        x: a tensor of any shape.

    Returns:
        The absolute values, with the shape of `x`.

    Raises:
        TypeError: if `x` is not a tensor.
    """
    if type(x) in BASE_TENSOR_TYPES and x.is_cpu and (output := CPU_SHORTCUTS["abs"](x)) is not None:
        return output
    return apply_elementwise("abs", x)


def sign(x: Tensor) -> Tensor:
    """`torch.sign`, with the result outside the autograd graph.

    Args:
        x: a tensor of any shape.

    Returns:
        -1, 0 or 1, with the shape and dtype of `x`. NaN gives 0.

    Raises:
        TypeError: if `x` is not a tensor.
    """
    if type(x) in BASE_TENSOR_TYPES and x.is_cpu and (output := CPU_SHORTCUTS["sign"](x)) is not None:
        return output
    return apply_elementwise("sign", _detach_operand(x))


def minimum(a: Operand, b: Operand) -> Tensor:
    """`torch.minimum`. NaN propagates, and ties share the gradient.

    Args:
        a, b: tensors that broadcast. One may be a number.

    Returns:
        The elementwise minimum, with the broadcast shape and the promoted dtype.

    Raises:
        TypeError: if neither operand is a tensor, or one is neither a tensor nor a real number.
        ValueError: if the shapes do not broadcast.
        OverflowError: if a number does not fit the integer dtype of the result.
    """
    if type(a) in BASE_TENSOR_TYPES and a.is_cpu and (output := CPU_SHORTCUTS["minimum"](a, b)) is not None:  # type: ignore[union-attr]
        return output
    return apply_elementwise("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """`torch.maximum`. NaN propagates, and ties share the gradient.

    Args:
        a, b: tensors that broadcast. One may be a number.

    Returns:
        The elementwise maximum, with the broadcast shape and the promoted dtype.

    Raises:
        TypeError, ValueError, OverflowError: as for `minimum`.
    """
    if type(a) in BASE_TENSOR_TYPES and a.is_cpu and (output := CPU_SHORTCUTS["maximum"](a, b)) is not None:  # type: ignore[union-attr]
        return output
    return apply_elementwise("maximum", a, b)


def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`torch.clamp`. The gradient at a bound is that of the installed PyTorch.

    Args:
        x: a tensor of any shape.
        min, max: each a tensor that broadcasts with `x`, a number, or None for no bound.

    Returns:
        `x` limited to `[min, max]`, with the broadcast shape and the promoted dtype.

    Raises:
        ValueError: if both bounds are None, or the shapes do not broadcast.
        TypeError, OverflowError: as for `minimum`.
    """
    if min is None and max is None:
        raise ValueError("clamp: at least one of min and max must be given")
    if type(x) in BASE_TENSOR_TYPES and x.is_cpu and (output := CPU_SHORTCUTS["clamp"](x, min, max)) is not None:
        return output
    if min is None:
        return apply_elementwise("clamp_max", x, max)
    return apply_elementwise("clamp_min", x, min) if max is None else apply_elementwise("clamp", x, min, max)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`torch.where`.

    Args:
        condition: a bool tensor.
        a, b: each a tensor that broadcasts with `condition`, or a number.

    Returns:
        `a` where `condition` is true and `b` elsewhere, with the broadcast shape and the promoted dtype of `a` and `b`.

    Raises:
        TypeError: if `condition` is not a bool tensor.
        ValueError, OverflowError: as for `minimum`.
    """
    if not isinstance(condition, (Tensor, Proxy)) or condition.dtype != torch.bool:
        raise TypeError(f"where: condition must be a bool tensor, got {getattr(condition, 'dtype', type(condition))}")
    if type(a) in BASE_TENSOR_TYPES and a.is_cpu and (output := CPU_SHORTCUTS["where"](condition, a, b)) is not None:  # type: ignore[union-attr]
        return output
    return apply_elementwise("where", condition, a, b)


def select_argmax(v0: Operand | None, v1: Operand | None, r0: Operand | None, r1: Operand | None) -> Tensor:
    """Select the result that belongs to the larger of two values.

    Args:
        v0, v1: the values to compare, which get no gradient.
        r0, r1: the results. All four operands broadcast, and each may be a number, or None for zeros.

    Returns:
        `r0` where `v0 >= v1` and `r1` elsewhere, with the broadcast shape and the promoted dtype of `r0` and `r1`.

    Raises:
        TypeError, ValueError, OverflowError: as for `minimum`.
    """
    if (
        type(v0) in BASE_TENSOR_TYPES
        and v0.is_cpu  # type: ignore[union-attr]
        and (output := CPU_SHORTCUTS["select_argmax"](v0, v1, r0, r1)) is not None
    ):
        return output
    v0, v1 = _detach_operand(v0), _detach_operand(v1)
    if r0 is None and r1 is None:
        r0 = next((v.new_zeros(()) for v in (v0, v1) if hasattr(v, "new_zeros")), None)
    # False is the zero that promotes to any dtype.
    return apply_elementwise("select_argmax", *(False if x is None else x for x in (v0, v1, r0, r1)))


def _detach_operand(x: Any) -> Any:
    return x.detach() if isinstance(x, (Tensor, Proxy)) else x
