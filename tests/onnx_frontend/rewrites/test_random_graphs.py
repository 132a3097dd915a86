"""Differential test of the optimized program against the original graph, on random graphs."""

from random import Random

import onnx
import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import minigrad as mg
from minigrad.core.router import force_reference
from tests.onnx_frontend.rewrites.checks import to_tuple
from tests.onnx_frontend.rewrites.random_graphs import draw_graph

pytestmark = pytest.mark.kernels

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-2}  # relative to max(abs(expected)), after several layers


def compute_derivatives(module, arrays, device, dtype, order):
    """Return a list with the outputs, and then the derivatives of each order up to `order`."""
    inputs = [torch.tensor(x, device=device, dtype=dtype if x.dtype.kind == "f" else None) for x in arrays]
    leaves = [*(x.requires_grad_() for x in inputs if x.is_floating_point()), *module.parameters()]
    with torch.set_grad_enabled(order > 0):
        levels = [to_tuple(module(*inputs))]
    for level in range(order):
        losses = [(y * torch.arange(y.numel()).cos().view(y.shape).to(y)).sum() for y in levels[-1] if y.requires_grad]
        zeros = [torch.zeros_like(x) for x in leaves]
        grads = losses and torch.autograd.grad(losses, leaves, create_graph=level + 1 < order, allow_unused=True)
        levels.append([zero if x is None else x for x, zero in zip(grads or zeros, zeros, strict=True)])
    return levels


def assert_matches_reference(proto, feeds, device, dtype, order):
    module, reference = mg.load_onnx(proto, device, dtype), mg.load_onnx(proto, dtype=torch.float64)
    with force_reference():
        expected_levels = compute_derivatives(reference, feeds.values(), "cpu", torch.float64, order)
    for call_order in (0, order):  # the second call uses the cached shape constants
        for actual, expected in zip(
            compute_derivatives(module, feeds.values(), device, dtype, call_order), expected_levels, strict=False
        ):
            scale = max([1, *(x.abs().max().item() for x in expected if x.numel())])
            for a, b in zip(actual, expected, strict=True):
                torch.testing.assert_close(a.cpu(), b.to(dtype), rtol=0, atol=TOLERANCES[dtype] * scale)


@given(st.integers(0, 2**32), st.sampled_from([(torch.float32, 1), (torch.float32, 2), (torch.float16, 0)]))
def test_outputs_and_gradients(device, seed, dtype_and_order):
    proto, feeds = draw_graph(Random(seed))
    note(onnx.printer.to_text(proto))
    assert_matches_reference(proto, feeds, device, *dtype_and_order)
