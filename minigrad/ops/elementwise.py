"""Dispatch and autograd for all elementwise ops. `op_name` is a key of `FORMULAS` in `kernels/codegen/formulas.py`.

Forward saves `bits`, one bit per element for each flag of the formula, instead of the inputs. The `BackwardPlan` of
`kernels/codegen/pointwise.py` computes the gradients from those.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from minigrad.core.lazy import LazyModule
from minigrad.core.primitive import Gradients
from minigrad.core.private import get_fast_apply
from minigrad.core.router import Route, build_dispatch_table, select_gradient_route, select_route
from minigrad.fusion.proxy import Proxy
from minigrad.kernels.codegen.formulas import FORMULAS, Operand, check_broadcast

_kernels = LazyModule("minigrad.kernels.codegen.pointwise")


class Elementwise(torch.autograd.Function):
    """The forward kernel of `op_name`."""

    @staticmethod
    def forward(ctx: Any, op_name: str, *operands: Operand) -> Tensor:
        output, bits, ctx.backward_plan = _kernels.launch_elementwise(op_name, operands, ctx.needs_input_grad[1:])
        ctx.save_for_backward(bits)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, *_GRADIENT_DISPATCH[select_gradient_route((grad,))](ctx.backward_plan, ctx.saved_tensors[0], grad)


class ElementwiseGradient(torch.autograd.Function):
    """The backward kernel, as a differentiable function of `grad`."""

    @staticmethod
    def forward(ctx: Any, backward_plan: Any, bits: Tensor, grad: Tensor) -> Gradients:
        ctx.backward_plan = backward_plan
        ctx.save_for_backward(bits)
        return tuple(backward_plan.launch_backward(bits, grad))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        # Each input's gradient is an elementwise multiple of `grad`, and such a linear map is its own transpose.
        backward_plan, (bits,) = ctx.backward_plan, ctx.saved_tensors
        terms = [
            backward_plan.compute_reference_gradient(bits, i, grad).to(backward_plan.dtype)
            for i, grad in enumerate(grads)
            if grad is not None
        ]
        return None, None, sum(terms[1:], terms[0])


def _compute_reference(op_name: str, operands: Sequence[Operand]) -> Tensor:
    if not any(isinstance(x, Tensor) for x in operands):
        raise TypeError(f"{op_name}: at least one operand must be a tensor")
    return FORMULAS[op_name].evaluate_reference(operands)


def _compute_reference_gradients(backward_plan: Any, bits: Tensor, grad: Tensor) -> list[Tensor | None]:
    return [
        None if layout is None else backward_plan.compute_reference_gradient(bits, i, grad)
        for i, layout in enumerate(backward_plan.gradient_layouts)
    ]


_apply_with_grad = get_fast_apply(Elementwise)
_FORWARD_DISPATCH = build_dispatch_table(
    launcher=lambda op_name, operands: _kernels.launch_elementwise(op_name, operands, None)[0],
    launcher_with_grad=lambda op_name, operands: _apply_with_grad(op_name, *operands),
    reference=_compute_reference,
)
_GRADIENT_DISPATCH = build_dispatch_table(
    launcher=lambda backward_plan, bits, grad: backward_plan.launch_backward(bits, grad),
    launcher_with_grad=ElementwiseGradient.apply,
    reference=_compute_reference_gradients,
)


def apply_elementwise(op_name: str, *operands: Any) -> Tensor:
    """Run an elementwise op on tensors and numbers, or record it if an operand is a `fuse` proxy."""
    for x in operands:
        if type(x) is not float and type(x) is not int and not (isinstance(x, Tensor) and (x.is_cuda or x.ndim)):
            if proxies := [x for x in operands if type(x) is Proxy]:
                return proxies[0].apply_formula(op_name, operands)  # type: ignore[return-value]
            operands = _normalize_operands(op_name, operands)
            break
    route = select_route(operands)
    try:
        return _FORWARD_DISPATCH[route](op_name, operands)
    except (RuntimeError, OverflowError) as error:
        if route is Route.TRACED:  # a tracer's own errors must reach it unchanged
            raise
        if isinstance(error, RuntimeError):  # report a shape mismatch with the same error on every route
            check_broadcast(op_name, [x.shape for x in operands if isinstance(x, Tensor)])
        error.args = (f"{op_name}: {error}",)
        raise error from None


def _normalize_operands(op_name: str, operands: Sequence[Any]) -> tuple[Operand, ...]:
    """Convert numbers to Python's built-in types, and move 0-d CPU tensors to the device of the other operands."""
    values = [_convert_operand(op_name, x) for x in operands]
    devices = [x.device for x in values if isinstance(x, Tensor) and not x.is_cpu]
    if devices:
        values = [x.to(devices[0], non_blocking=True) if isinstance(x, Tensor) and not x.ndim else x for x in values]
    return tuple(values)


def _convert_operand(op_name: str, value: Any) -> Operand:
    if isinstance(value, (Tensor, bool)):
        return value
    if is_dynamo_compiling() and isinstance(value, np.ndarray) and not value.ndim:
        return torch.as_tensor(value).item()  # Dynamo represents a NumPy scalar as a 0-d array
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(f"{op_name}: operands must be tensors or real numbers, got {type(value).__name__}")
