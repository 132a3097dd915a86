"""Classification losses."""

from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.normalization import log_softmax
from minigrad.onnx_frontend.registry import Frozen, op

Reduction = Literal["none", "sum", "mean"]


@op("NegativeLogLikelihoodLoss", since=12, kernels=True)
def negative_log_likelihood(
    log_probabilities: Tensor,
    target: Tensor,
    weight: Frozen | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    if target.shape != log_probabilities.shape[:1] + log_probabilities.shape[2:]:
        raise ValueError(
            f"target of shape {list(target.shape)} does not match scores of shape {list(log_probabilities.shape)}"
        )
    ignored = torch.zeros_like(target, dtype=torch.bool) if ignore_index is None else target == ignore_index
    classes = target.masked_fill(ignored, 0)
    target_scores = upcast(mg.gather(log_probabilities, 1, classes.unsqueeze(1))).squeeze(1).masked_fill(ignored, 0)
    sample_weights = ~ignored if weight is None else upcast(mg.gather_rows(weight, classes)).masked_fill(ignored, 0)
    loss = -target_scores * sample_weights
    if reduction != "none":
        loss = loss.sum() / sample_weights.sum() if reduction == "mean" else loss.sum()
    return loss.to(log_probabilities.dtype)


@op("SoftmaxCrossEntropyLoss", since=12, outputs=2, kernels=True)
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weight: Frozen | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    log_probabilities = log_softmax(upcast(scores), axis=1)
    loss = negative_log_likelihood(log_probabilities, labels, weight, ignore_index=ignore_index, reduction=reduction)
    return loss.to(scores.dtype), log_probabilities.to(scores.dtype)
