"""The private PyTorch names that routing and tracing use. Those for launches are in `kernels/runtime/private.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

is_functorch_active = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
disable_torch_function = torch._C.DisableTorchFunction


def is_transform_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return is_functorch_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which the Dynamo of PyTorch 2.11 evaluates as true under `torch.compile` too."""
    return torch.compiler.is_exporting()


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` on the CPU, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def get_registered_member(module: torch.nn.Module, name: str) -> Any:
    """Return the parameter or submodule `name`, or None. This takes a third of the time of `getattr`."""
    parameter = module._parameters.get(name)
    return module._modules.get(name) if parameter is None else parameter


def has_storage(grad: torch.Tensor) -> bool:
    """Return False for two kinds of gradient: zero tensors, and the batched tensors of `is_grads_batched`."""
    return torch._C._has_storage(grad) and not grad._is_zerotensor()


def get_fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves `torch.func` and costs microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
