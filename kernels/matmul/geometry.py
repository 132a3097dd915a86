"""Matmuls, convolutions and max pooling as implicit GEMMs of size M x N x K, for the loops in `mainloop.py`.

| Op                     | M                     | N               | K                       |
|------------------------|-----------------------|-----------------|-------------------------|
| matmul                 | leading dimensions    | weight columns  | last dimension of `x`   |
| convolution            | batch x output pixels | output channels | input channels x window |
| depthwise, max pooling | batch x output pixels | channels        | window                  |
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from minigrad.kernels.matmul.mainloop import MainloopParams
from minigrad.kernels.runtime.iteration import IterationSpace, hint_multiples, hint_value
from minigrad.kernels.runtime.launch import TensorLayout

VECTOR_WIDTH = 8  # 16-bit values in one 16-byte load


class MatmulGeometry(NamedTuple):
    """The sizes and addressing of one implicit GEMM."""

    output_shape: tuple[int, ...]
    n_dim: int  # the dimension of the output that is N; the others together are M
    params: MainloopParams
    k: int
    is_depthwise: bool  # whether each output channel reads only its own input channel, as in pooling too
    x: TensorLayout
    weight: TensorLayout | None  # None for max pooling

    @property
    def m(self) -> int:
        return math.prod(self.output_shape) // self.n

    @property
    def n(self) -> int:
        return self.output_shape[self.n_dim]


def _get_layout(tensor: Tensor) -> TensorLayout:
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def _build_mainloop_params(
    m_space: IterationSpace,
    k_space: IterationSpace,
    weight_k_space: IterationSpace,
    n: int,
    weight_n_stride: int,
    vector_width: int,
    base_offset: int = 0,
    image_bounds: tuple[int, ...] = (),
) -> MainloopParams:
    return MainloopParams(
        m_layout=m_space.build_layout(vector_width, is_outer=True),
        k_layout=k_space.build_tile_layout(vector_width),
        weight_k_layout=weight_k_space.build_tile_layout(vector_width),
        k=hint_multiples([k_space.element_count], vector_width)[0],
        base_offset=hint_multiples([base_offset], vector_width)[0],
        image_bounds=image_bounds,
        n=hint_multiples([n], vector_width)[0],
        weight_n_stride=hint_value(weight_n_stride, vector_width),
    )


def build_matmul_geometry(x: Tensor, weight: Tensor, n: int) -> MatmulGeometry:
    """Return the geometry of `x @ weight[:, :n]`.

    Args:
        x: `(*, K)`.
        weight: `(K, at least n)`. Further columns are padding, which allows vectorized loads of its rows.
        n: the number of output columns.
    """
    m_space = IterationSpace(x.shape[:-1], x.stride()[:-1])
    k_space = IterationSpace(x.shape[-1:], x.stride()[-1:])
    weight_k_space = IterationSpace(weight.shape[:1], weight.stride()[:1])
    params = _build_mainloop_params(m_space, k_space, weight_k_space, weight.shape[1], weight.stride(1), VECTOR_WIDTH)
    output_shape = (*x.shape[:-1], n)
    return MatmulGeometry(output_shape, x.ndim - 1, params, x.shape[-1], False, _get_layout(x), _get_layout(weight))


def build_window_geometry(
    x: Tensor,
    weight: Tensor | None,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads_before: Sequence[int],
    pads_after: Sequence[int],
) -> MatmulGeometry | None:
    """Return the geometry of a 1-d or 2-d convolution or max pooling, or None if the output would be empty.

    Args:
        x: `(batch, C, *spatial)`. Depthwise convolution and pooling require `x.stride(1) == 1`.
        weight: `(N, C, *kernel_shape)`; `(C, 1, *kernel_shape)` for a depthwise convolution; None for max pooling.
        kernel_shape, strides, dilations, pads_before, pads_after: one entry per spatial dimension.
    """
    batch_size, channel_count, *input_sizes = x.shape
    batch_stride, channel_stride, *pixel_strides = x.stride()
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
    output_sizes = [
        (size + before + after - span) // stride + 1
        for size, before, after, span, stride in zip(input_sizes, pads_before, pads_after, spans, strides, strict=True)
    ]
    if min(output_sizes) < 1:
        return None
    is_depthwise = weight is None or weight.shape[1] != channel_count
    has_padding = any(pads_before) or any(pads_after)
    missing_dim_count = 2 - len(input_sizes)  # a 1-d input is an image of height 1
    dims = list(range(1 + len(input_sizes)))

    def build_space(sizes: Sequence[int], stride: int, steps: Sequence[int], order: Sequence[int]) -> IterationSpace:
        """Iterate over a batch or channel dimension with `stride`, and the spatial dimensions in `steps` pixels."""
        operand_strides = [[stride, *(step * pixel for step, pixel in zip(steps, pixel_strides, strict=True))]]
        if has_padding:  # the image's row and column are two more operands, for the bounds check
            operand_strides += [
                [0, *(step * (dim + missing_dim_count == axis) for dim, step in enumerate(steps))] for axis in range(2)
            ]
        return IterationSpace(*([values[dim] for dim in order] for values in (sizes, *operand_strides)))

    k_sizes = [1 if is_depthwise else channel_count, *kernel_shape]
    k_order = [*dims[1:], 0] if channel_stride == 1 else dims  # K follows the memory order of `x`
    n = channel_count if weight is None else weight.shape[0]
    weight_n_stride, *weight_k_strides = [0] * x.ndim if weight is None else weight.stride()
    k_space = build_space(k_sizes, channel_stride, dilations, k_order)
    params = _build_mainloop_params(
        build_space([batch_size, *output_sizes], batch_stride, strides, dims),
        k_space,
        IterationSpace([k_sizes[dim] for dim in k_order], [weight_k_strides[dim] for dim in k_order]),
        n,
        weight_n_stride,
        VECTOR_WIDTH // 2 if channel_count % VECTOR_WIDTH and channel_stride == 1 else VECTOR_WIDTH,
        -sum(pad * stride for pad, stride in zip(pads_before, pixel_strides, strict=True)),
        (*[0] * missing_dim_count, *pads_before, *[1] * missing_dim_count, *input_sizes) if has_padding else (),
    )
    output_shape, weight_layout = (batch_size, n, *output_sizes), None if weight is None else _get_layout(weight)
    return MatmulGeometry(output_shape, 1, params, k_space.element_count, is_depthwise, _get_layout(x), weight_layout)
