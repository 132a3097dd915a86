"""TfIdfVectorizer, on integer tokens."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.registry import op


@op("TfIdfVectorizer")
def tf_idf_vectorizer(
    tokens: Tensor,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] | None = None,
    ctx: Context,
) -> Tensor:
    """`pool_int64s` holds the 1-grams, then the 2-grams and so on; `ngram_counts` holds each length's offset."""
    pool = torch.tensor(pool_int64s, device=ctx.device)
    counts_by_length = []
    for length, flat_ngrams in enumerate(pool.tensor_split(list(ngram_counts))[1:], 1):
        skips = range(max_skip_count + 1 if length > 1 else 1) if min_gram_length <= length <= max_gram_length else ()
        counts_by_length.append(_count_ngrams(tokens.long(), flat_ngrams.reshape(-1, length), skips))
    zeros = tokens.new_zeros((max(ngram_indexes) + 1, *tokens.shape[:-1]), dtype=torch.int64)
    counts = mg.scatter_rows(zeros, list(ngram_indexes), torch.cat(counts_by_length, -1).movedim(-1, 0), "add").movedim(
        0, -1
    )
    result = (counts > 0 if mode == "IDF" else counts).to(ctx.dtype(torch.float32))
    return result if mode == "TF" or weights is None else result * result.new_tensor(weights)


def _count_ngrams(tokens: Tensor, ngrams: Tensor, skips: Sequence[int]) -> Tensor:
    """Count each row of `ngrams` in the last axis of `tokens`, summed over the skip distances `skips`."""
    counts = tokens.new_zeros((*tokens.shape[:-1], ngrams.shape[0]))
    for skip in skips:
        span = (ngrams.shape[1] - 1) * (skip + 1) + 1
        if span > tokens.shape[-1]:
            break
        windows = tokens.unfold(-1, span, 1)[..., :: skip + 1]
        counts += (windows.unsqueeze(-2) == ngrams).all(-1).sum(-2)
    return counts
