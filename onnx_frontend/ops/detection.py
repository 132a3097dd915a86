"""Ops on boxes: pooling over regions, and non-maximum suppression."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.windows import pad_spatial
from minigrad.onnx_frontend.registry import Floats, Ints, op


class _Taps(NamedTuple):
    """Bilinear interpolation taps along one axis. Each field has shape [regions, bins, taps]."""

    pixel_index: Tensor
    weight: Tensor
    valid: Tensor  # False for the taps that pad a region to the maximum sample count


def _compute_taps(
    start: Tensor, length: Tensor, bin_count: int, size: int, sampling_ratio: int, average: bool
) -> _Taps:
    start, bin_size = start[:, None, None], length[:, None, None] / length.new_full((), bin_count)
    sample_count = torch.full_like(start, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    max_sample_count = sampling_ratio if sampling_ratio > 0 else max(int(sample_count.max()), 1)
    sample_index, divisor = torch.arange(max_sample_count, device=start.device), sample_count.clamp(min=1)
    bin_start = start + torch.arange(bin_count, device=start.device)[:, None] * bin_size
    coordinate = bin_start + (sample_index + 0.5) * bin_size / divisor
    sample_weight = ((coordinate >= -1) & (coordinate <= size)) / (divisor if average else 1)
    coordinate = coordinate.clamp(0, size - 1)
    low, fraction = coordinate.floor().long(), coordinate.frac()
    return _Taps(
        torch.cat([low, (low + 1).clamp(max=size - 1)], -1),
        torch.cat([sample_weight * (1 - fraction), sample_weight * fraction], -1),
        (sample_index < sample_count).repeat(1, bin_count, 2),
    )


def _register_roi_align(since: int, default_mode: Literal["half_pixel", "output_half_pixel"]) -> None:
    @op("RoiAlign", since=since, kernels=True)
    def roi_align(
        x: Tensor,
        rois: Tensor,
        batch_indices: Tensor,
        *,
        coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = default_mode,
        mode: Literal["avg", "max"] = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Tensor:
        """Reduce weighted pixels into bins. `sampling_ratio=0` synchronizes to read the maximum sample count."""
        (_, channel_count, height, width), region_count = x.shape, rois.shape[0]
        if region_count == 0:
            return x.new_zeros(0, channel_count, output_height, output_width)
        half_pixel = coordinate_transformation_mode == "half_pixel"
        corners = upcast(rois) * spatial_scale - (0.5 if half_pixel else 0)
        lengths = corners[:, 2:] - corners[:, :2]
        lengths = lengths if half_pixel else lengths.clamp(min=1)
        vertical_taps = _compute_taps(
            corners[:, 1], lengths[:, 1], output_height, height, sampling_ratio, mode == "avg"
        )
        horizontal_taps = _compute_taps(
            corners[:, 0], lengths[:, 0], output_width, width, sampling_ratio, mode == "avg"
        )
        rows = _Taps(*(field[:, :, None, :, None] for field in vertical_taps))
        columns = _Taps(*(field[:, None, :, None, :] for field in horizontal_taps))
        source = (batch_indices.reshape(-1, 1, 1, 1, 1) * height + rows.pixel_index) * width + columns.pixel_index
        bin_count = region_count * output_height * output_width
        target = torch.arange(bin_count, device=x.device).reshape(*source.shape[:3], 1, 1).expand_as(source)
        edges = [source, target, (rows.weight * columns.weight).to(x.dtype)]
        if sampling_ratio <= 0:
            edges = [field[rows.valid & columns.valid] for field in edges]
        source, target, weight = (field.flatten() for field in edges)
        pixels = x.permute(0, 2, 3, 1).reshape(-1, channel_count)
        y = mg.gather_reduce(pixels, source, target, bin_count, weight, "add" if mode == "avg" else "max")
        return y.reshape(region_count, output_height, output_width, channel_count).permute(0, 3, 1, 2)


_register_roi_align(10, "output_half_pixel")
_register_roi_align(16, "half_pixel")


@op("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Floats, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Tensor:
    """A bin outside the image gives 0."""
    pooled = [x.new_zeros(0, x.shape[1], *pooled_shape)]
    for roi_offset in range(0, len(rois), 5):
        scaled = [corner * spatial_scale for corner in rois[roi_offset + 1 : roi_offset + 5]]
        left, top, right, bottom = (int(corner + math.copysign(0.5, corner)) for corner in scaled)
        height, width = max(bottom - top + 1, 1), max(right - left + 1, 1)
        cropped = x[int(rois[roi_offset]), :, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        before = [min(max(-top, 0), height), min(max(-left, 0), width)]
        after = [height - before[0] - cropped.shape[1], width - before[1] - cropped.shape[2]]
        bins = F.adaptive_max_pool2d(pad_spatial(cropped, before, after, -torch.inf), list(pooled_shape))
        pooled.append(bins.masked_fill(bins.isneginf(), 0).unsqueeze(0))
    return torch.cat(pooled)


@op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Ints | None = None,
    iou_threshold: Floats | None = None,
    score_threshold: Floats | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """Run on the host, since selection is sequential and determines the output size."""
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not match scores of shape {list(scores.shape)}")
    max_box_count, max_iou = (max_output_boxes_per_class or [0])[0], (iou_threshold or [0.0])[0]
    first, second = np.split(upcast(boxes).numpy(force=True), 2, -1)
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for batch_index, class_scores in enumerate(upcast(scores).numpy(force=True)):
        for class_index, score in enumerate(class_scores):
            candidates = np.flatnonzero(score > score_threshold[0]) if score_threshold else np.arange(len(score))
            ranked = candidates[np.argsort(-score[candidates], kind="stable")]
            selected += [
                (batch_index, class_index, box)
                for box in _select_boxes(low[batch_index], high[batch_index], ranked, max_box_count, max_iou)
            ]
    return torch.tensor(selected, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def _select_boxes(
    low: np.ndarray, high: np.ndarray, ranked: np.ndarray, max_box_count: int, max_iou: float
) -> list[int]:
    """Greedily select boxes in `ranked` order. `low` and `high` are their corners, of shape [boxes, 2]."""
    selected: list[int] = []
    while len(ranked) and len(selected) < max_box_count:
        best, ranked = ranked[0], ranked[1:]
        selected.append(int(best))
        intersection = (np.minimum(high[best], high[ranked]) - np.maximum(low[best], low[ranked])).clip(0).prod(-1)
        union = (high[best] - low[best]).prod() + (high[ranked] - low[ranked]).prod(-1) - intersection
        iou = np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)
        ranked = ranked[iou <= max_iou]
    return selected
