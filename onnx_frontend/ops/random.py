"""Random ops. They use PyTorch's default generator, or, with a `seed` attribute, repeat their values on every call."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.registry import Shaped, op


def create_generator(seed: float | None, device: torch.device) -> torch.Generator | None:
    """Return a generator seeded with the bits of `seed`, a float, so that 0.25 and 0.5 give different values."""
    if seed is None:
        return None
    return torch.Generator(device).manual_seed(struct.unpack("<I", struct.pack("<f", seed))[0])


@op("RandomNormal", hostable=False)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Tensor:
    samples = torch.empty(shape, dtype=ctx.dtype(dtype), device=ctx.device)
    return samples.normal_(mean, scale, generator=create_generator(seed, ctx.device))


@op("RandomNormalLike", hostable=False)
def random_normal_like(
    like: Shaped,
    *,
    dtype: torch.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Tensor:
    return random_normal(shape=like.shape, dtype=dtype or like.dtype, mean=mean, scale=scale, seed=seed, ctx=ctx)


@op("RandomUniform", hostable=False)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Tensor:
    samples = torch.empty(shape, dtype=ctx.dtype(dtype), device=ctx.device)
    return samples.uniform_(low, high, generator=create_generator(seed, ctx.device))


@op("RandomUniformLike", hostable=False)
def random_uniform_like(
    like: Shaped,
    *,
    dtype: torch.dtype | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Tensor:
    return random_uniform(shape=like.shape, dtype=dtype or like.dtype, low=low, high=high, seed=seed, ctx=ctx)


@op("Bernoulli", hostable=False)
def bernoulli(p: Tensor, *, dtype: torch.dtype | None = None, seed: float | None = None, ctx: Context) -> Tensor:
    samples = torch.empty_like(upcast(p), memory_format=torch.contiguous_format).uniform_(
        generator=create_generator(seed, p.device)
    )
    return (samples < p).to(ctx.dtype(dtype or p.dtype))


@op("Multinomial", hostable=False)
def multinomial(
    logits: Tensor, *, dtype: torch.dtype = torch.int32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    probabilities = upcast(logits).softmax(-1)
    return torch.multinomial(
        probabilities, sample_size, replacement=True, generator=create_generator(seed, logits.device)
    ).to(dtype)
