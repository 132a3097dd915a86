"""GridSample and AffineGrid."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.windows import get_spatial_rank_index
from minigrad.onnx_frontend.registry import Ints, op

# Opset 20 renamed "bilinear" and "bicubic"; PyTorch uses the older names.
_TORCH_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@op("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    is_1d = get_spatial_rank_index(x) == 0
    if is_1d:  # PyTorch has no 1-d form, so sample an image of height 1 at y = 0.
        x, grid = x.unsqueeze(2), F.pad(grid, (0, 1)).unsqueeze(1)
    dtype = torch.promote_types(x.dtype, upcast(grid).dtype) if x.is_floating_point() else torch.float64
    y = F.grid_sample(x.to(dtype), grid.to(dtype), _TORCH_MODES.get(mode, mode), padding_mode, bool(align_corners))
    return (y.squeeze(2) if is_1d else y).to(x.dtype)


@op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    """ONNX does not define the coordinate of an axis of size 1 with `align_corners`. It is 0, as in PyTorch."""
    matrix, axis_coordinates = upcast(theta), []
    for length in size[2:]:
        indices = torch.arange(length, dtype=matrix.dtype, device=theta.device)
        axis_coordinates.append((2 * indices + 1 - length) / (max(length - 1, 1) if align_corners else length))
    points = torch.stack(torch.meshgrid(axis_coordinates, indexing="ij")[::-1], -1)
    # Multiply and sum, since a matmul could round the coordinates to TF32 or, under autocast, to 16 bits.
    matrix = matrix.reshape(size[0], *[1] * len(axis_coordinates), len(axis_coordinates), len(axis_coordinates) + 1)
    return ((matrix[..., :-1] * points.unsqueeze(-2)).sum(-1) + matrix[..., -1]).to(theta.dtype)
