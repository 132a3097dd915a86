"""Matmuls with a fused epilogue: when `matmul_kernel` applies, its plan and its launch.

The kernel is for inference only; with gradients, cuBLAS and cuDNN run the reference. As in a grouped GEMM, one launch
can compute several *problems* on the same `x`. A problem is the sequence `(weight, bias, *epilogue_args)`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import HALF_DTYPES
from minigrad.core.lazy import LazyModule
from minigrad.core.private import is_any_autocast_enabled, onednn_linear
from minigrad.core.router import Route, select_route
from minigrad.fusion.api import trace_program
from minigrad.fusion.errors import FusionError

if TYPE_CHECKING:
    from minigrad.kernels.matmul.geometry import MatmulGeometry
    from minigrad.kernels.matmul.launch import MatmulLauncher

VECTOR_WIDTH = 8  # 16-bit values in one 16-byte load
MIN_ONEDNN_MULTIPLICATIONS = 2**20
MIN_SIZE_FOR_PADDING = 512  # of both M and N; from here, padding a misaligned weight saves more than the copy costs

_HAS_ONEDNN_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_configs = LazyModule("minigrad.kernels.matmul.configs")
_geometry = LazyModule("minigrad.kernels.matmul.geometry")
_kernels = LazyModule("minigrad.kernels.matmul.launch")


class MatmulOp(Hashable, Protocol):
    """An op that `matmul_kernel` can compute as an implicit GEMM. `weight` is None for max pooling."""

    def compute_reference(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        """Compute the op with PyTorch."""

    def supports_dtype(self, dtype: torch.dtype) -> bool:
        """Return False if the kernel never applies to `dtype`, so that a call can skip the lookup of its plan."""

    def needs_repacking(self, x: Tensor, weight: Any) -> bool:
        """Return whether the kernel must read the result of `repack_operands` instead of `x` and `weight`."""

    def repack_operands(self, x: Tensor, weight: Any) -> tuple[Tensor, Any]:
        """Return `x` and `weight`, padded or reordered in memory for vectorized loads."""

    def build_geometry(self, x: Tensor, weight: Any, weight_shape: Any) -> "MatmulGeometry | None":
        """Return None if the kernel does not support the operands. `weight_shape` is the shape before repacking."""


def _prefers_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """On AMD processors oneDNN uses AVX-512 and PyTorch's BLAS does not, so oneDNN takes half the time."""
    if not (
        x.is_cpu and _HAS_ONEDNN_AVX512 and x.ndim > 1 and x.numel() * min(weight.shape) >= MIN_ONEDNN_MULTIPLICATIONS
    ):
        return False
    parameters = [weight] if bias is None else [weight, bias]
    is_supported = x.dtype == torch.float32 and all(y.dtype == x.dtype and y.is_contiguous() for y in parameters)
    is_enabled = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return is_supported and is_enabled and select_route((x, *parameters)) is Route.CPU


@dataclass(frozen=True)
class Linear:
    """The `MatmulOp` `x @ weight + bias`."""

    transposed: bool  # whether `weight` is `(N, K)`, as in `torch.nn.Linear`, instead of `(K, N)`

    def compute_reference(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        linear = onednn_linear if _prefers_onednn(x, weight, bias) else F.linear
        return linear(x, weight if self.transposed else weight.mT, bias)

    def compute_grouped_reference(self, x: Tensor, problems: Sequence[Sequence[Any]]) -> Sequence[Tensor]:
        """Compute several `(weight, bias)` problems with PyTorch, as one matmul if that is faster."""
        weights, biases = zip(*problems, strict=True)
        # Autograd would save the concatenated weights. Under autocast it saves a copy of them anyway.
        saves_copy = torch.is_grad_enabled() and x.requires_grad and not torch.is_autocast_enabled("cuda")
        if not x.is_cuda or x.numel() < weights[0].numel() or saves_copy:
            return [self.compute_reference(x, *problem) for problem in problems]
        n_dim = 0 if self.transposed else 1
        output = self.compute_reference(x, torch.cat(weights, n_dim), None if biases[0] is None else torch.cat(biases))
        return output.split_with_sizes([weight.shape[n_dim] for weight in weights], -1)

    def supports_dtype(self, dtype: torch.dtype) -> bool:
        return dtype in HALF_DTYPES

    def needs_repacking(self, x: Tensor, weight: Tensor) -> bool:
        m, n = math.prod(x.shape[:-1]), weight.shape[1]
        return not self.transposed and n % VECTOR_WIDTH != 0 and min(m, n) >= MIN_SIZE_FOR_PADDING

    def repack_operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x, F.pad(weight, (0, -weight.shape[1] % VECTOR_WIDTH))

    def build_geometry(self, x: Tensor, weight: Tensor, weight_shape: torch.Size) -> "MatmulGeometry | None":
        weight = weight.mT if self.transposed else weight
        is_aligned = min(weight.stride()) == 1 and max(weight.stride()) % VECTOR_WIDTH == 0
        if x.dtype not in HALF_DTYPES or x.ndim < 2 or x.shape[-1] != weight.shape[0] or not is_aligned:
            return None
        return _geometry.build_matmul_geometry(x, weight, weight_shape[0 if self.transposed else 1])


def supports_matmul_kernel(args: Sequence[Any]) -> bool:
    """Return whether `args`, which start with a tensor, are on a tuned GPU and need neither gradients nor autocast."""
    return (
        select_route(args) is Route.KERNELS
        and not is_any_autocast_enabled()
        and _kernels.is_tuned_device(args[0].device)
    )


class MatmulPlan(NamedTuple):
    """What `launch_matmul` needs for one combination of shapes, strides, dtypes and non-tensor arguments."""

    launcher: "MatmulLauncher"
    numbers: list[float]  # the Python numbers that the epilogue uses
    repack_operands: Callable[[Tensor, Any], tuple[Tensor, Any]] | None


def build_matmul_plan(
    op: MatmulOp, x: Tensor, problems: Sequence[Sequence[Any]], epilogue: Callable[..., Sequence[Tensor]] | None
) -> MatmulPlan | None:
    """Trace the epilogue and generate `matmul_kernel` for these operands.

    Args:
        op: the op that each problem computes.
        x: the input that all problems share.
        problems: each is `(weight, bias, *epilogue_args)`, with `bias` None or `(N,)`. Corresponding tensors must have
            equal shapes, strides and dtypes, and other corresponding arguments must be equal.
        epilogue: None, or a pointwise function of the op's result and `epilogue_args` that `mg.fuse` could trace.

    Returns:
        The plan, or None if the kernel does not support the operands or the epilogue, or PyTorch's op is faster.
    """
    weight, bias, *epilogue_args = problems[0]
    if not x.numel() or any(tensor is not None and tensor.dtype != x.dtype for tensor in (weight, bias)):
        return None
    weight_shape = None if weight is None else weight.shape
    repack_operands = op.repack_operands if op.needs_repacking(x, weight) else None
    if repack_operands:
        x, weight = repack_operands(x, weight)
    geometry = op.build_geometry(x, weight, weight_shape)
    if geometry is None or not _configs.is_faster_than_library(geometry):
        return None
    if bias is not None and bias.shape != (geometry.n,):
        return None

    def apply_bias_and_epilogue(y: Tensor, bias: Tensor | None, *args: Any) -> Sequence[Tensor]:
        if bias is not None:
            y = y + bias[(slice(None), *[None] * (y.ndim - 1 - geometry.n_dim))]
        return [y] if epilogue is None else epilogue(y, *args)

    accumulator = torch.empty(geometry.output_shape, dtype=x.dtype, device="meta")
    try:
        program, numbers = trace_program(apply_bias_and_epilogue, [accumulator, bias, *epilogue_args])
    except FusionError:
        return None
    if not _kernels.supports_epilogue(program, geometry):
        return None
    operand_strides = [arg.stride() for arg in (bias, *epilogue_args) if isinstance(arg, Tensor)]
    launcher = _kernels.MatmulLauncher(program, geometry, operand_strides, len(problems))
    return MatmulPlan(launcher, numbers, repack_operands)


def launch_matmul(plan: MatmulPlan, x: Tensor, problems: Sequence[Sequence[Any]]) -> list[Tensor]:
    """Return the epilogue's outputs for each problem in turn. The operands must have the signature of `plan`."""
    launcher, numbers, repack_operands = plan
    kernel_problems = []
    for weight, *args in problems:
        if repack_operands:
            x, weight = repack_operands(x, weight)
        kernel_problems.append([weight, *[arg for arg in args if isinstance(arg, Tensor)]])
    return launcher(x, kernel_problems, numbers)
