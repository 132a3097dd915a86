"""The private PyTorch and Triton APIs that compiling, launching and allocating use.

Those on a per-call path each save about a microsecond. `tests/kernels/runtime/test_private.py` covers each of them.
Triton is imported inside functions, because `import minigrad` imports this module.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

# These return the current device's index and a device's raw stream handle. They are None in CPU builds of PyTorch.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

Allocator = Callable[[], Tensor]
ArgumentPath = tuple[int, ...]  # a parameter's index, followed by indices into its nested tuples


def compile_with_types(
    kernel: Any,
    type_codes: Sequence[Any],
    constants: Mapping[ArgumentPath, Any],
    divisors: Mapping[ArgumentPath, int],
    options: dict[str, Any],
    target: Any,
) -> Any:
    """Compile a `@triton.jit` function for an explicit signature, bypassing Triton's specialization on values.

    Args:
        kernel: the function.
        type_codes: for each parameter, a code such as "*fp32", "i32" or "constexpr", or a nested tuple of codes.
        constants: the value of each "constexpr".
        divisors: the known divisor of an integer, or the known alignment in bytes of a pointer.
        options: the backend's options, such as `num_warps`.
        target: a `GPUTarget`, or None for the current device.

    Returns:
        Triton's `CompiledKernel`.
    """
    import triton

    signature = dict(zip(kernel.arg_names, type_codes, strict=True))
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options)


class LoadedKernel(NamedTuple):
    """A kernel on one device, called as `run(*grid, stream, *handles, *args)`."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    # Triton unloads the module behind `handles` when this object is collected. CUDA graphs refer to that module too.
    compiled: Any


def load_kernel(compiled: Any) -> LoadedKernel:
    """Load a compiled kernel on the current device."""
    run = compiled.run  # loads the module and sets `compiled.function`
    return LoadedKernel(run, (compiled.function, compiled.packed_metadata, None, None, None), compiled)


def compute_triton_key() -> str:
    """Return Triton's hash of its own installation, which is part of every cache key. Triton caches the result."""
    from triton.runtime.cache import triton_key

    return triton_key()


def get_driver() -> Any:
    """Return Triton's active driver. The first call initializes it, which may compile a C extension."""
    import triton

    return triton.runtime.driver.active


def query_device_limits(device_index: int) -> tuple[int, int]:
    """Return a device's maximum shared memory per program, in bytes, and its warp size."""
    properties = get_driver().utils.get_device_properties(device_index)
    return properties["max_shared_mem"], properties["warpSize"]


def make_allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Allocator:
    """Return a function that allocates an uninitialized tensor, which is contiguous if `strides` is None."""
    shape = tuple(shape)
    strides = compute_contiguous_strides(shape) if strides is None else tuple(strides)
    allocate = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return allocate
    allocate_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    device_index = device.index
    return lambda: allocate_on_current_device(shape, strides, dtype) if current_device() == device_index else allocate()


def compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of `torch.empty(shape)`."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def compute_ordered_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of `torch.empty_permuted(shape, order)`: `order` lists the dimensions, outermost first."""
    stride_by_dim = dict(zip(order, compute_contiguous_strides([shape[d] for d in order]), strict=True))
    return tuple(stride_by_dim[d] for d in range(len(shape)))


class InterpretedLibdevice:
    """A replacement for libdevice, which Triton's interpreter lacks. It calls the PyTorch function of the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, "round" if name == "rint" else name)

        def call_function(*args: Any) -> Any:
            prototype = sum(args[1:], args[0])  # has the broadcast shape and the dtype of the result
            data = function(*(torch.tensor(arg.handle.data) for arg in args)).numpy()
            return type(prototype)(type(prototype.handle)(data, prototype.handle.dtype), prototype.type)

        return call_function
