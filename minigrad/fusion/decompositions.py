"""Decompositions of PyTorch functions, mostly those with a reduction, into the ops that proxies support.

Each has the name and the keyword arguments of the function that it implements.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.operations import AMAX_ALLOW_EMPTY

TracedTensor = Any  # a `proxy.Proxy`, whose module imports this one


def _compute_maximum(x: TracedTensor, dim: Any) -> TracedTensor:
    """Return the detached maximum along `dim`, which is subtracted so that `exp` cannot overflow."""
    if dim is None:
        raise_unsupported("a softmax without dim", "Pass dim to specify which dimension is normalized.")
    return x.trace.apply_operation(AMAX_ALLOW_EMPTY, (x.detach(), dim, True), {})


def softmax(x: TracedTensor, dim: int | None = None, dtype: Any = None) -> TracedTensor:
    x = x.to(dtype) if dtype else x
    weights = (x - _compute_maximum(x, dim)).exp()
    return weights / weights.sum(dim, keepdim=True)


def log_softmax(x: TracedTensor, dim: int | None = None, dtype: Any = None) -> TracedTensor:
    x = x.to(dtype) if dtype else x
    shifted = x - _compute_maximum(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def nan_to_num(
    x: TracedTensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> TracedTensor:
    if not x.is_floating_point():
        return x.clone()
    max_finite = torch.finfo(x.dtype).max
    high, low = max_finite if posinf is None else posinf, -max_finite if neginf is None else neginf
    return x.masked_fill(x.isnan(), nan or 0.0).masked_fill(x == math.inf, high).masked_fill(x == -math.inf, low)


def _count_true(x: TracedTensor, dim: Any, keepdim: bool) -> TracedTensor:
    return x.long() if dim in ((), []) else x.sum(dim, keepdim)


def logsumexp(x: TracedTensor, dim: Any, keepdim: bool = False) -> TracedTensor:
    x = x if x.is_floating_point() else x.float()
    maximum = _compute_maximum(x, dim)
    maximum = maximum.masked_fill(maximum.isinf(), 0)
    return (x - maximum).exp().sum(dim, keepdim).log() + maximum.sum(dim, keepdim)


def var(
    x: TracedTensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> TracedTensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    element_count = 1
    for d in [dim] if isinstance(dim, int) and x.ndim else dim or range(x.ndim):
        element_count = element_count * x.size(d)
    degrees_of_freedom = element_count - (int(unbiased) if correction is None else correction)
    return (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim) / (degrees_of_freedom * (degrees_of_freedom > 0))


def _safe_sqrt(x: TracedTensor) -> TracedTensor:
    """Return a square root whose gradient at 0 is 0, as in `torch.norm` and `torch.std`."""
    return x.masked_fill(x == 0, 1).sqrt().masked_fill(x == 0, 0)


def norm(
    x: TracedTensor, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> TracedTensor:
    if p not in (1, 2, "fro", None) or out is not None:
        raise_unsupported(f"a norm of order {p!r}", "Write it with abs, pow and sum, or amax.")
    x = x.to(dtype) if dtype else x
    return x.abs().sum(dim, keepdim) if p == 1 else _safe_sqrt(x.square().sum(dim, keepdim))


def normalize(x: TracedTensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> TracedTensor:
    return x / norm(x, p, dim, True, out).clamp(min=eps)


def _get_normalized_dims(x: TracedTensor, shape: Sequence[int]) -> list[int]:
    if tuple(x.shape[x.ndim - len(shape) :]) != tuple(shape):
        raise RuntimeError(f"expected an input that ends in shape {list(shape)}, got {list(x.shape)}")
    return list(range(-len(shape), 0))


def rms_norm(
    x: TracedTensor, normalized_shape: Sequence[int], weight: TracedTensor = None, eps: float | None = None
) -> TracedTensor:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    scaled = x * (x.square().mean(_get_normalized_dims(x, normalized_shape), keepdim=True) + eps).rsqrt()
    return scaled if weight is None else scaled * weight


def layer_norm(
    x: TracedTensor,
    normalized_shape: Sequence[int],
    weight: TracedTensor = None,
    bias: TracedTensor = None,
    eps: float = 1e-5,
    _: bool = True,
) -> TracedTensor:
    scaled = rms_norm(
        x - x.mean(_get_normalized_dims(x, normalized_shape), keepdim=True), normalized_shape, weight, eps
    )
    return scaled if bias is None else scaled + bias


def _compute_huber_loss(error: TracedTensor, delta: float = 1.0) -> TracedTensor:
    # PyTorch's second derivative is 0 at `delta`, whichever derivative its `clamp` has there.
    slope = error.where(error.abs() < delta, error.detach().clamp(-delta, delta))
    return slope * (error - 0.5 * slope)


def _compute_loss(
    loss_function: Callable[..., TracedTensor],
    x: TracedTensor,
    target: TracedTensor,
    reduction: str = "mean",
    **options: Any,
) -> TracedTensor:
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce", "weight")):
        raise_unsupported(
            "a loss with size_average, reduce or weight", "Use reduction='none', then weight and reduce the result."
        )
    losses = loss_function(x - target, **options)
    return {"none": lambda: losses, "mean": losses.mean, "sum": losses.sum}[reduction]()


DECOMPOSITIONS: dict[str, Callable[..., TracedTensor]] = {
    **{f.__name__: f for f in (softmax, log_softmax, logsumexp, var, norm, normalize, rms_norm, layer_norm)},
    "std": lambda *args, **kwargs: _safe_sqrt(var(*args, **kwargs)),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False, dtype=None: norm(x, ord, dim, keepdim, None, dtype),
    "nan_to_num": nan_to_num,
    "outer": lambda a, b: a[:, None] * b,
    "any": lambda x, dim=None, keepdim=False: _count_true(x != 0, dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: _count_true(x == 0, dim, keepdim) == 0,
    "mse_loss": partial(_compute_loss, torch.square),
    "l1_loss": partial(_compute_loss, torch.abs),
    "huber_loss": partial(_compute_loss, _compute_huber_loss),
    "smooth_l1_loss": partial(
        _compute_loss, lambda error, beta=1.0: _compute_huber_loss(error, beta) / beta if beta else error.abs()
    ),
}
