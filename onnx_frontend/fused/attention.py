"""The lowering of an attention subgraph that `rewrites/attention.py` has matched."""

from torch import Tensor

from minigrad.onnx_frontend.errors import RewriteNotApplicable
from minigrad.ops.attention import AttentionOptions, attention


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, *, options: AttentionOptions
) -> Tensor:
    """Call `minigrad.ops.attention.attention`.

    Raises:
        RewriteNotApplicable: if `q` is an integer tensor, so that the rewrite dropped a Cast that changes the scores.
    """
    if not q.is_floating_point():
        raise RewriteNotApplicable
    return attention(q, k, v, bias, mask, options)
