"""Activation functions. Relu, Sigmoid and Tanh are rows of `elementwise.ELEMENTWISE_OPS`."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.ops.arithmetic import to_floating_point
from minigrad.onnx_frontend.registry import Weight, op


def apply_pytorch_gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    if approximate == "none" and x.is_cpu and x.dtype == torch.float32:
        # oneDNN's GELU has an absolute error of up to 5e-7, which is a large relative error for negative `x`.
        return (x * -(0.5**0.5)).erfc() * (0.5 * x)
    return apply_pytorch_gelu(x, approximate=approximate)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu", since=7, kernels=True)
def prelu(x: Tensor, slope: Weight) -> Tensor:
    return mg.where(x > 0, x, x * slope)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("HardSigmoid", kernels=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return mg.clamp(alpha * x + beta, 0.0, 1.0)


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


@op("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    """`F.softplus` returns `x` above `threshold`. Its default of 20 is too low for float64 precision."""
    return F.softplus(x, threshold=40)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@op("ThresholdedRelu", kernels=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return mg.where(x > alpha, x, 0.0)


@op("Shrink", kernels=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    values = to_floating_point(x)
    return mg.where(values < -lambd, values + bias, mg.where(values > lambd, values - bias, 0.0)).to(x.dtype)
