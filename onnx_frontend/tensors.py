"""Conversion of dtypes and tensors between ONNX, NumPy and PyTorch."""

import numpy as np
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

# onnx-ir also converts complex, float8 and sub-byte dtypes, which the lowerings do not support.
_SUPPORTED_DTYPES = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
TORCH_DTYPES = {from_torch_dtype(dtype): dtype for dtype in _SUPPORTED_DTYPES}
NUMPY_DTYPES = {dtype: onnx_type.numpy() for onnx_type, dtype in TORCH_DTYPES.items()}


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def copy_to_tensor(array: np.ndarray) -> Tensor:
    """Copy an array, which may be read-only, memory-mapped or have negative strides."""
    return as_tensor(np.array(array, order="C"))


def as_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the memory of a writable array."""
    if array.dtype == NUMPY_DTYPES[torch.bfloat16]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return `tensor.numpy(force=True)`, with support for bfloat16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(NUMPY_DTYPES[torch.bfloat16])
    return tensor.numpy(force=True)


def cast_constant(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a constant to `dtype` so that finite values stay finite and nonzero values stay nonzero.

    An attention mask's -3.4e38 would otherwise be -inf in float16, where 0 * -inf is NaN, and an epsilon would be 0.
    """
    if not dtype.is_floating_point or dtype == tensor.dtype:
        return tensor.to(dtype)
    finfo, values = torch.finfo(dtype), tensor.double()
    clamped = values.sign() * values.abs().clamp(finfo.smallest_normal * finfo.eps, finfo.max)
    return torch.where(values.isfinite() & (values != 0), clamped, values).to(dtype)
