"""Fourier transforms, window functions and mel filters. A last axis of size 1 is real, and one of size 2 complex."""

import math

import torch
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.registry import Frozen, Number, op


@op("DFT", since=20)
def dft(x: Tensor, dft_length: Number = None, axis: Number = None, *, inverse: int = 0, onesided: int = 0) -> Tensor:
    """Computed in float64, since in float32 the rounding error of the largest bins dominates the smallest bins."""
    dim = wrap_axis(-2 if axis is None else axis, x.ndim)
    if dim == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ValueError(
            f"the last axis must have size 1 or 2 and differ from axis, got shape {list(x.shape)} and axis {axis}"
        )
    parts = x.double().unbind(-1)
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    if inverse and onesided:
        return torch.fft.irfft(signal, dft_length, dim).unsqueeze(-1).to(x.dtype)
    if onesided and signal.is_complex():
        raise ValueError("onesided=1 needs a real signal")
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, dft_length, dim).resolve_conj()).to(x.dtype)


@op("DFT", since=17)
def dft_with_axis_attribute(
    x: Tensor, dft_length: Number = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@op("STFT", since=17)
def stft(
    signal: Tensor, frame_step: Number, window: Frozen | None = None, frame_length: Number = None, *, onesided: int = 1
) -> Tensor:
    """PyTorch's exporter omits the last axis of a real `signal`."""
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.shape[0]
    if window is not None and window.shape != (frame_length,):
        raise ValueError(f"a window of shape {list(window.shape)} does not match frame_length {frame_length}")
    frames = upcast(signal.unsqueeze(-1) if signal.ndim == 2 else signal).unfold(1, frame_length, frame_step)
    return dft((frames if window is None else frames * window).mT, onesided=onesided).to(signal.dtype)


def _build_cosine_window(
    coefficients: list[float], size: int, periodic: int, dtype: torch.dtype, ctx: Context
) -> Tensor:
    angles = torch.arange(size, dtype=torch.float64, device=ctx.device) * math.tau / (size if periodic else size - 1)
    terms = [coefficient * torch.cos(order * angles) for order, coefficient in enumerate(coefficients)]
    return torch.stack(terms).sum(0).to(ctx.dtype(dtype))


def _register_cosine_window(name: str, coefficients: list[float]) -> None:
    @op(name, since=17)
    def cosine_window(
        size: Number, *, output_datatype: torch.dtype = torch.float32, periodic: int = 1, ctx: Context
    ) -> Tensor:
        return _build_cosine_window(coefficients, size, periodic, output_datatype, ctx)


_register_cosine_window("HannWindow", [0.5, -0.5])
_register_cosine_window("BlackmanWindow", [0.42, -0.5, 0.08])
_register_cosine_window("HammingWindow", [25 / 46, -21 / 46])


@op("HammingWindow", since=29)
def hamming_window(
    size: Number,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: torch.dtype = torch.float32,
    periodic: int = 1,
    ctx: Context,
) -> Tensor:
    return _build_cosine_window([alpha, -beta], size, periodic, output_datatype, ctx)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Number,
    dft_length: Number,
    sample_rate: Number,
    lower_edge_hertz: Number,
    upper_edge_hertz: Number,
    *,
    output_datatype: torch.dtype = torch.float32,
    ctx: Context,
) -> Tensor:
    """Triangular filters whose corners are evenly spaced on the mel scale, proportional to log(1 + hertz / 700)."""
    low, high = math.log1p(lower_edge_hertz / 700), math.log1p(upper_edge_hertz / 700)
    corner_count = num_mel_bins + 2
    mels = low + torch.arange(corner_count, dtype=torch.float64, device=ctx.device) * (high - low) / corner_count
    corners = (dft_length + 1) * 700 * mels.expm1() // sample_rate
    left, center, right = corners[:-2], corners[1:-1], corners[2:]
    bins = torch.arange(dft_length // 2 + 1, device=ctx.device).unsqueeze(1)
    half_widths = torch.where(bins < center, center - left, right - center).clamp(min=1)
    return (1 - (bins - center).abs() / half_widths).clamp(min=0).to(ctx.dtype(output_datatype))
