"""PyTorch's modules on minigrad's ops. Only `forward` differs, so arguments, methods and `state_dict`s are the same."""

import torch
from torch import Tensor

from minigrad.elementwise import relu
from minigrad.embeddings import embedding, embedding_bag
from minigrad.plans import IndexPlan

__all__ = ["Embedding", "EmbeddingBag", "ReLU"]


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, with a deterministic gradient that is accumulated in float32 or wider."""

    def forward(self, input: Tensor | IndexPlan) -> Tensor:
        """Return the rows `input`, with shape `[*input.shape, embedding_dim]`. See `minigrad.embedding`."""
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with a deterministic gradient. Only a sparse one synchronizes with the GPU."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Return one row per bag, with shape `[bag_count, embedding_dim]`. See `embeddings.embedding_bag`."""
        return embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )


class ReLU(torch.nn.ReLU):
    """`torch.nn.ReLU`, saving one bit per element for backward. With `inplace=True` it runs `torch.relu_`."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.relu_(input) if self.inplace else relu(input)
