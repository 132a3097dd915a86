"""The lowering of a LayerNorm or RMSNorm subgraph that `rewrites/normalization.py` has matched."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.axes import wrap_axes


def fused_normalization(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axes: Sequence[int],
    epsilon: float,
    subtract_mean: bool,
) -> Tensor:
    """Compute LayerNorm over any `axes`, or RMSNorm without `subtract_mean`. `scale` and `bias` broadcast with `x`."""
    dims = sorted(wrap_axes(axes, x.ndim))
    if dims == list(range(dims[0], x.ndim)):
        shape = x.shape[dims[0] :]
        if all(weight is None or (weight.shape == shape and weight.dtype == x.dtype) for weight in (scale, bias)):
            if subtract_mean:
                return F.layer_norm(x, shape, scale, bias, epsilon)
            y, scale = F.rms_norm(x, shape, scale, epsilon), None
        else:
            y = (F.layer_norm if subtract_mean else F.rms_norm)(x, shape, eps=epsilon)
    else:
        y = upcast(x) - upcast(x).mean(dims, keepdim=True) if subtract_mean else upcast(x)
        y = (y * torch.rsqrt(y.square().mean(dims, keepdim=True) + epsilon)).to(x.dtype)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias
