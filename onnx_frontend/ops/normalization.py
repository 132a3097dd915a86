"""Softmax, normalization ops and Dropout."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.ops.arithmetic import replace_zero_divisors
from minigrad.onnx_frontend.ops.axes import wrap_axes, wrap_axis
from minigrad.onnx_frontend.ops.random import create_generator
from minigrad.onnx_frontend.ops.windows import align_with_channels
from minigrad.onnx_frontend.registry import Frozen, Ints, Number, Weight, op


@op("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@op("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """PyTorch rounds a dominant class's log-probability to 0, so it is recomputed with `log1p` from the others."""
    y = upcast(x).log_softmax(axis)
    detached = y.detach()
    dominant = detached > -0.5
    other_probability = detached.exp().masked_fill(dominant, 0).sum(axis, keepdim=True)
    return torch.where(dominant, y - detached + torch.log1p(-other_probability), y).to(x.dtype)


@op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x


def _wrap_flattened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the lowering for opsets before 13, which flatten the axes from `axis` onward into one."""

    def lowering(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(x.flatten(wrap_axis(axis, x.ndim))).reshape(x.shape)

    lowering.__name__ = f"{function.__name__}_flattened"
    return lowering


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    op(_name)(_wrap_flattened(_function))


def apply_batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float) -> Tensor:
    """Normalize `x` with the given per-channel statistics, using only elementwise ops that `fuse` can trace."""
    gain = align_with_channels(scale * torch.rsqrt(upcast(var) + epsilon), x.ndim)
    return ((upcast(x) - align_with_channels(mean, x.ndim)) * gain + align_with_channels(bias, x.ndim)).to(x.dtype)


@op("BatchNormalization", since=14, outputs=3)
def batch_normalization(
    x: Tensor,
    scale: Weight,
    bias: Weight,
    mean: Frozen,
    var: Frozen,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    """In training mode the updated running statistics are returned; `mean` and `var` are not modified."""
    if training_mode:
        batch_var, batch_mean = torch.var_mean(upcast(x), [0, *range(1 + mean.ndim, x.ndim)], correction=0)
        pairs = [(mean, batch_mean), (var, batch_var)]
        running_statistics = [
            (running_value * momentum + batch_value * (1 - momentum)).to(running_value.dtype)
            for running_value, batch_value in pairs
        ]
        return [
            apply_batch_norm(x, scale, bias, batch_mean, batch_var, epsilon),
            *running_statistics,
            batch_mean.to(x.dtype),
            batch_var.to(x.dtype),
        ]
    dtypes_supported = scale.dtype == bias.dtype == mean.dtype and scale.dtype in (
        x.dtype,
        torch.promote_types(x.dtype, torch.float32),
    )
    if dtypes_supported and x.ndim > mean.ndim == 1 and not (mean.requires_grad or var.requires_grad):
        return [F.batch_norm(x, mean, var, scale, bias, eps=epsilon)]
    return [apply_batch_norm(x, scale, bias, mean, var, epsilon)]


@op("BatchNormalization", since=7, outputs=5)
def batch_normalization_by_outputs(
    x: Tensor,
    scale: Weight,
    bias: Weight,
    mean: Frozen,
    var: Frozen,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[0, 1] = 1,
    output_count: int,
) -> list[Tensor]:
    """Before opset 14, a node with more than one output runs in training mode."""
    expected_shape = x.shape[1:2] if spatial else x.shape[1:]
    if x.ndim > 1 and mean.shape != expected_shape:
        raise ValueError(
            f"with spatial={spatial} the statistics must have shape {list(expected_shape)}, got {list(mean.shape)}"
        )
    return batch_normalization(
        x, scale, bias, mean, var, epsilon=epsilon, momentum=momentum, training_mode=output_count > 1
    )


@op("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Weight, bias: Weight, *, epsilon: float = 1e-5, num_groups: int, stash_type: Literal[1] = 1
) -> Tensor:
    """`F.group_norm` rejects a group of one element, for which ONNX defines the result."""
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("GroupNormalization", since=18)
def group_normalization_per_group(
    x: Tensor, scale: Weight, bias: Weight, *, epsilon: float = 1e-5, num_groups: int
) -> Tensor:
    """Before opset 21 there is one scale and one bias for each group."""
    scale, bias = (values.repeat_interleave(x.shape[1] // num_groups) for values in (scale, bias))
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


@op("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Weight, bias: Weight, *, epsilon: float = 1e-5) -> Tensor:
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


def apply_layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float) -> Tensor:
    shape = x.shape[wrap_axis(axis, x.ndim) :]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    scaled = F.layer_norm(x, shape, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def compute_layer_statistics(x: Tensor, axis: int, epsilon: float, ctx: Context) -> list[Tensor]:
    """Return the mean and the inverse standard deviation over the axes from `axis` onward."""
    var, mean = torch.var_mean(upcast(x), list(range(wrap_axis(axis, x.ndim), x.ndim)), correction=0, keepdim=True)
    return [value.to(ctx.dtype(torch.float32)) for value in (mean, torch.rsqrt(var + epsilon))]


@op("LayerNormalization", outputs=3)
def layer_normalization(
    x: Tensor,
    scale: Weight,
    bias: Weight | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    output_count: int,
    ctx: Context,
) -> list[Tensor]:
    y = apply_layer_norm(x, scale, bias, axis, epsilon)
    return [y, *compute_layer_statistics(x, axis, epsilon, ctx)] if output_count > 1 else [y]


@op("RMSNormalization", since=23)
def rms_normalization(
    x: Tensor, scale: Weight, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor:
    shape = x.shape[wrap_axis(axis, x.ndim) :]
    if scale.shape == shape and scale.dtype == x.dtype:
        return F.rms_norm(x, shape, scale, epsilon)
    return F.rms_norm(x, shape, eps=epsilon).to(scale.dtype) * scale


@op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(upcast(x), wrap_axes(axes, x.ndim) or None, correction=0, keepdim=True)
    return ((upcast(x) - mean) / (deviation + epsilon)).to(x.dtype)


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    """A zero vector gives zeros. Dividing by the maximum magnitude first prevents overflow of the squares."""
    if x.numel() == 0:
        return x
    scaled = upcast(x) / replace_zero_divisors(x.detach().abs().amax(axis, keepdim=True))
    return (scaled / replace_zero_divisors(torch.linalg.vector_norm(scaled, p, axis, keepdim=True))).to(x.dtype)


@op("LRN")
def lrn(x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Tensor:
    """For an even `size`, ONNX's window has its extra channel after the center, and PyTorch's has it before."""
    squares = F.pad(upcast(x).square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    return (x / (bias + alpha / size * squares.unfold(1, size, 1).sum(-1)) ** beta).to(x.dtype)


@op("Dropout", since=12, outputs=2, hostable=False)
def dropout(
    x: Tensor, ratio: Number = None, training_mode: Number = None, *, seed: int | None = None, output_count: int
) -> Sequence[Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if not training_mode or ratio == 0:
        return [x, torch.ones_like(x, dtype=torch.bool)] if output_count > 1 else [x]
    if not 0 < ratio < 1:
        raise ValueError(f"ratio must be in [0, 1), got {ratio}")
    mask = torch.rand(x.shape, generator=create_generator(seed, x.device), device=x.device) >= ratio
    return x * mask / (1 - ratio), mask


@op("Dropout", since=10, outputs=2)
def dropout_inference(x: Tensor, *, ratio: float = 0.5, output_count: int) -> Sequence[Tensor]:
    """Before opset 12, Dropout has no training mode, so `ratio` is unused."""
    return dropout(x, output_count=output_count)


@op("Dropout", since=7, outputs=2)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5, output_count: int) -> Sequence[Tensor]:
    return [value.to(x.dtype) for value in dropout(x, output_count=output_count)]
