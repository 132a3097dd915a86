"""The private PyTorch names that capturing relies on."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from minigrad.kernels.runtime.locks import create_lock

_C: Any = torch._C

version = attrgetter("_version")
bump_versions = _C._increment_version
address = _C.TensorBase.data_ptr
storage_users = _C._storage_Use_Count  # of a `storage_id`
swap = _C._swap_tensor_impl
copy_all = torch._foreach_copy_
add_all = torch._foreach_add_
tree_nodes = _pytree.SUPPORTED_NODES
saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)
function_modes = _C._len_torch_function_stack

# CPU builds of PyTorch lack these, and never call them.
capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
stop_allocating_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)
release_pool: Any = getattr(_C, "_cuda_releasePool", None)

# Each getter behind a switch of `torch.backends`, whose properties take a microsecond each.
BACKEND_SETTINGS: tuple[Callable[[], Any], ...] = (
    _C._get_deterministic_algorithms,
    partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    partial(_C._get_fp32_precision_getter, "cuda", "rnn"),
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
)

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_hooks = attrgetter(*TENSOR_HOOKS)
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def hooks(tensors: Iterable[Tensor]) -> list[Any]:
    """The functions that a backward pass calls for these leaves."""
    return [hook for found in filter(None, chain.from_iterable(map(_hooks, tensors))) for hook in found.values()]


def is_wrapped(x: Tensor) -> bool:
    """Whether `torch.func` or a compiler has put it in place of a tensor."""
    return _C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x)


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state") or hasattr(module, "_fsdp_wrapped_module")


def layout_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Whether the tensors still have their dtypes, devices, shapes, strides and `requires_grad`."""
    if not tensors:
        return lambda: True
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return partial(guards.check, *tensors)


_autograd: Any = torch.autograd
_run_backward = _autograd._engine_run_backward
_wrappers: dict[int, Callable[..., Any]] = {}
_lock = create_lock()


def _wrapped_backward(*args: Any, **kwargs: Any) -> Any:
    wrapper = _wrappers.get(threading.get_ident())
    return wrapper(_run_backward, *args, **kwargs) if wrapper else _run_backward(*args, **kwargs)


@contextmanager
def around_backward(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's backward passes to `wrapper(run, roots, grads, retain_graph, ...)`.

    A function mode is off while it handles `backward`, and this is the only place below that to turn it on again.
    """
    with _lock:
        _wrappers[threading.get_ident()] = wrapper
        _autograd._engine_run_backward = _wrapped_backward
    try:
        yield
    finally:
        with _lock:
            del _wrappers[threading.get_ident()]
            if not _wrappers:
                _autograd._engine_run_backward = _run_backward
