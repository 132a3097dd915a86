"""Axis and shape arithmetic, shared by the lowerings and their host implementations."""

import math
from collections.abc import Sequence

from torch import Tensor

_MAX_SLICE_BOUND = 2**61
"""Larger than any axis size, and smaller than the slice bounds for which PyTorch emits a warning."""


def check_shape(name: str, tensor: Tensor, expected_shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the input called `name` has `expected_shape`."""
    if tensor.shape != expected_shape:
        raise ValueError(f"{name} must have shape {list(expected_shape)}, got {list(tensor.shape)}")


def wrap_axis(axis: int, rank: int) -> int:
    """Return `axis` as an index in [0, rank). Raise ValueError if it is outside [-rank, rank)."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def wrap_axes(axes: Sequence[int], rank: int) -> list[int]:
    wrapped = [wrap_axis(axis, rank) for axis in axes]
    if len(set(wrapped)) != len(wrapped):
        raise ValueError(f"axes {list(axes)} contain a duplicate axis")
    return wrapped


def infer_flatten_shape(shape: Sequence[int], axis: int) -> tuple[int, int]:
    """Return the product of the sizes before `axis` and the product of the remaining sizes."""
    if axis != len(shape):
        axis = wrap_axis(axis, len(shape))
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def infer_reshape_shape(input_shape: Sequence[int], target_shape: Sequence[int], allowzero: int) -> list[int]:
    """Return `target_shape` with each 0 replaced by the input's size, unless `allowzero`. A -1 is not resolved."""
    return (
        list(target_shape)
        if allowzero
        else [input_shape[axis] if size == 0 else size for axis, size in enumerate(target_shape)]
    )


def infer_squeeze_shape(shape: Sequence[int], axes: Sequence[int] | None) -> list[int]:
    if axes is None:
        return [size for size in shape if size != 1]
    removed_axes = wrap_axes(axes, len(shape))
    if any(shape[axis] != 1 for axis in removed_axes):
        raise ValueError(f"cannot squeeze axes {list(axes)} of shape {list(shape)}")
    return [size for axis, size in enumerate(shape) if axis not in removed_axes]


def infer_unsqueeze_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    result = list(shape)
    for axis in sorted(wrap_axes(axes, len(shape) + len(axes))):
        result.insert(axis, 1)
    return result


def resolve_slices(
    shape: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> tuple[list[slice], list[int]]:
    """Convert Slice's inputs to slices with positive steps, since PyTorch does not support negative steps.

    Returns:
        One slice for each axis of `shape`, and the axes to flip after slicing.
    """
    axes = wrap_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("starts, ends, axes and steps must have the same length")
    axis_slices, flipped_axes = [slice(None)] * len(shape), []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step == 0:
            raise ValueError(f"steps must not contain 0, got {list(steps)}")
        if step < 0:
            # Unlike Python, ONNX clamps a start below -size to the first element.
            size = shape[axis]
            first = min(max(start + size if start < 0 else start, 0), size - 1)
            stop = min(max(end + size if end < 0 else end, -1), size - 1)
            step = min(-step, size + 1)
            count = max((first - stop + step - 1) // step, 0)
            start, end = (first - (count - 1) * step, first + 1) if count > 0 else (0, 0)
            flipped_axes.append(axis)
        axis_slices[axis] = slice(
            max(start, -_MAX_SLICE_BOUND), max(end, -_MAX_SLICE_BOUND), min(step, _MAX_SLICE_BOUND)
        )
    return axis_slices, flipped_axes
