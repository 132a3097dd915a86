"""Host values, and their transfer to and from the device.

Shapes, and values computed from them, are Python numbers rather than CPU tensors: reading one never synchronizes with a
device, and `torch.compile` and `torch.export` trace them as symbolic sizes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigrad.onnx_frontend.tensors import TORCH_DTYPES


class Host(NamedTuple):
    """A small tensor as Python numbers, in row-major order."""

    values: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def item(self) -> Any:
        """Return the only element, or raise `ValueError`."""
        if len(self.values) != 1:
            raise ValueError(f"expected one value, got a tensor of shape {list(self.shape)}")
        return self.values[0]

    def to_tensor(self) -> Tensor:
        """Return a new CPU tensor. `Context.upload` creates one on the module's device."""
        return torch.tensor(self.values, dtype=self.dtype, device="cpu").reshape(self.shape)


def to_host(tensor: Tensor) -> Host:
    """Read a tensor's values. This synchronizes with its device, so calls use it only for data-dependent shapes."""
    return Host(tuple(tensor.reshape(-1).tolist()), tuple(tensor.shape), tensor.dtype)


class Context(NamedTuple):
    """A module's device and floating-point dtypes. A lowering receives it as the keyword argument `ctx`.

    Attributes:
        device: The device that the module runs on.
        floats: Maps each floating-point dtype that the file may declare to the dtype that the module uses for it.
            `.half()` and similar calls change the mapping.
    """

    device: torch.device
    floats: dict[torch.dtype, torch.dtype]

    def dtype(self, declared: torch.dtype) -> torch.dtype:
        """Return the dtype that the module uses where the file has `declared`."""
        return self.floats.get(declared, declared)

    def full(self, shape: Any, value: Any, declared: torch.dtype) -> Tensor:
        """Return `torch.full(shape, value)` on the module's device, with dtype `self.dtype(declared)`.

        If that differs from `declared`, a finite `value` is clamped to its finite range.
        """
        dtype = self.dtype(declared)
        if dtype != declared and abs(value) < float("inf"):
            value = max(torch.finfo(dtype).min, min(value, torch.finfo(dtype).max))
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def upload(self, host: Host) -> Tensor:
        """Return `host` as a tensor on the module's device.

        The elements are passed as kernel arguments. Unlike a copy, that neither synchronizes nor breaks a CUDA graph
        capture.
        """
        if len(host.values) <= 1:
            return self.full(host.shape, host.values[0] if host.values else 0, host.dtype)
        return torch.stack([self.full((), value, host.dtype) for value in host.values]).reshape(host.shape)


CPU_CONTEXT = Context(torch.device("cpu"), {dtype: dtype for dtype in TORCH_DTYPES.values() if dtype.is_floating_point})


def run_on_host(
    host_implementation: Callable[..., Any] | None, lowering: Callable[..., Any], /, *args: Any, **attributes: Any
) -> Any:
    """Run an op on host values. If `host_implementation` is None or returns None, run `lowering` on CPU tensors."""
    result = None if host_implementation is None else host_implementation(*args, **attributes)
    if result is not None:
        return result
    result = lowering(*[arg.to_tensor() if isinstance(arg, Host) else arg for arg in args], **attributes)
    return to_host(result) if isinstance(result, Tensor) else [to_host(tensor) for tensor in result]


def round_to_float32(value: float) -> float:
    """Round a finite number to float32's 24-bit significand, with operations that `torch.compile` can trace."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 2**24), exponent - 24) if value else value
