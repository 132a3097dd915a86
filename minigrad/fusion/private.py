"""The private PyTorch names that only fusion uses. `tests/minigrad/fusion/test_private.py` checks each one."""

from collections.abc import Callable
from typing import Any

import torch

disabled_torch_function_impl = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
get_decomposition = torch._decomp.decomposition_table.get

TO_COPY_OP = "_to_copy"  # the ATen op of `Tensor.to`
ITEM_OP = "_local_scalar_dense"  # the ATen op of `Tensor.item`
THRESHOLD_FUNCTION = "_threshold"  # the `__name__` of `F.threshold`
STACKLEVEL_KEYWORD = "_stacklevel"  # which `F.softmax` and `F.log_softmax` pass to `__torch_function__`
RANDOM_FUNCTION_PREFIXES = ("_standard", "_sample")  # of the samplers that `torch.distributions` calls
NN_BUILTINS_MODULE = "torch._C._nn"  # the `__module__` of builtins such as `F.gelu`


def requires_full_graph() -> bool:
    """Whether the `torch.compile` that is tracing this call forbids graph breaks."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


# The effect of `torch.compiler.assume_constant_result`, without importing the compiler.
requires_full_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that are registered on `module` to run before and after its `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
