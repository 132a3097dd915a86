"""`gradcheck`: a function's gradients against finite differences in float64.

`torch.autograd.gradcheck` cannot replace it: that raises a RuntimeError that prints whole Jacobians without locating
the mismatch, and calls `fn` more often than the manual states.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _compute_jacobians(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return autograd's Jacobian for each input, with a row for each element of the outputs."""
    flat = _flatten_outputs(outputs)
    jacobians = [flat.new_zeros(len(flat), x.numel()) for x in inputs]
    for row in range(len(flat) if flat.requires_grad else 0):
        grads = torch.autograd.grad(flat[row], inputs, retain_graph=True, materialize_grads=True)
        for jacobian, grad in zip(jacobians, grads, strict=True):
            jacobian[row] = grad.to_dense().flatten()
    return jacobians


def _flatten_outputs(outputs: Sequence[Tensor]) -> Tensor:
    return torch.cat([y.double().flatten() for y in outputs])


def _locate_element(tensors: Sequence[Tensor], position: int) -> tuple[int, list[int]]:
    """Convert a position in the concatenation of the flattened `tensors` to a tensor's index and coordinates."""
    for tensor_index, tensor in enumerate(tensors):
        if position < tensor.numel():
            return tensor_index, [int(i) for i in np.unravel_index(position, tensor.shape)]
        position -= tensor.numel()
    raise IndexError(position)


def gradcheck(
    fn: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
) -> bool:
    """Compare the gradients of `fn` with central differences.

    Args:
        fn: returns a tensor or a sequence of tensors. It is called twice for each element that is checked.
        inputs: the arguments of `fn`. Floating-point tensors are copied to float64. Those that require grad are
            checked, or all of them if none does.
        eps: the step of the differences.
        atol, rtol: the tolerances, as for `torch.isclose`.

    Returns:
        True.

    Raises:
        AssertionError: naming the first derivative that differs.
        ValueError: if no input is a floating-point tensor.
    """
    originals = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    float_indices = [i for i, x in enumerate(originals) if isinstance(x, Tensor) and x.is_floating_point()]
    if not float_indices:
        raise ValueError("gradcheck: no input is a floating-point tensor")
    checked_indices = [i for i in float_indices if originals[i].requires_grad] or float_indices
    args = list(originals)
    for i in float_indices:
        copy = originals[i].detach().to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        args[i] = copy.requires_grad_(i in checked_indices)

    def evaluate_outputs() -> list[Tensor]:
        result = fn(*args)
        return [result] if isinstance(result, Tensor) else list(result)

    with torch.enable_grad():
        outputs = evaluate_outputs()
        jacobians = _compute_jacobians(outputs, [args[i] for i in checked_indices])
    for i, jacobian in zip(checked_indices, jacobians, strict=True):
        elements = args[i].detach().view(-1)
        for position, original in enumerate(elements.tolist()):
            perturbed = []
            for value in (original + eps, original - eps):
                elements[position] = value
                perturbed.append(_flatten_outputs(evaluate_outputs()).detach())
            elements[position] = original
            numerical, analytical = (perturbed[0] - perturbed[1]) / (2 * eps), jacobian[:, position]
            mismatches = (~torch.isclose(analytical, numerical, rtol=rtol, atol=atol)).nonzero()
            if len(mismatches):
                row = int(mismatches[0])
                output, output_position = _locate_element(outputs, row)
                raise AssertionError(
                    f"gradcheck: the derivative of output {output} at {output_position} with respect to input {i} "
                    f"at {_locate_element([args[i]], position)[1]} is {analytical[row]:.6g} by autograd but "
                    f"{numerical[row]:.6g} by finite differences"
                )
    return True
