"""Compares each overridden op with PyTorch's kernel on the same device, on PyTorch's OpInfo samples."""

import os
import re
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import settings
from torch.utils._pytree import tree_leaves, tree_map_only

import minigrad as mg
from minigrad.acceleration.eligibility import (
    EMPTY_INPUT,
    MASK_INDEX,
    NO_ACCUMULATION,
    NO_SPEEDUP,
    ORDER_INDEPENDENT,
    UNSUPPORTED_LAYOUT,
)
from minigrad.kernels.runtime.index_errors import INTERPRETED

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("no_size_thresholds"), pytest.mark.filterwarnings("ignore")]

# For each OpInfo, the overrides that its samples must run.
EXPECTED_ATEN_OPS = {
    "__getitem__": {"index", "_index_put_impl_"},
    "index_select": {"index_select", "index_add_"},
    "gather": {"gather", "scatter_add_"},
    "take": {"put_"},
    "nn.functional.embedding": {"index_select", "embedding_dense_backward"},
    "index_put": {"_index_put_impl_"},
    "put": {"put_"},
    "index_add": {"index_add", "index_add_"},
    "index_reduce.mean": {"index_reduce", "index_reduce_"},
    "index_reduce.prod": {"index_reduce", "index_reduce_"},
    "scatter": {"scatter", "scatter_"},
    "scatter_add": {"scatter_add", "scatter_add_"},
    "scatter_reduce.sum": {"scatter_reduce", "scatter_reduce_"},
    "scatter_reduce.mean": {"scatter_reduce", "scatter_reduce_"},
    "scatter_reduce.prod": {"scatter_reduce", "scatter_reduce_"},
}


@cache
def get_op_infos():
    # This import would freeze PyTorch's flags and switch Hypothesis's profile, for all other tests too.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    settings.load_profile("seeded")
    return {info.full_name: info for info in op_db}


def clone_arguments(sample):
    call = (sample.input, *sample.args), sample.kwargs
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), call)


def compute_results(info, sample):
    """Return the results of the functional variant with its gradients, and of the in-place and `out=` variants."""
    args, kwargs = clone_arguments(sample)
    out = info.op(*args, **kwargs)
    results = [out, out.stride() if out.numel() > 1 else ()]
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    if not (info.name == "scatter" and "reduce" in kwargs):  # PyTorch has no derivative for it
        grad_output = torch.arange(out.numel(), device=out.device).view(out.shape).to(out.dtype).cos()
        results += [grad.to_dense() for grad in torch.autograd.grad(out, leaves, grad_output, materialize_grads=True)]
    with torch.no_grad():
        if info.inplace_variant:
            args, kwargs = clone_arguments(sample)
            assert info.inplace_variant(*args, **kwargs) is args[0]
            results += [args[0], args[0]._version]
        if info.supports_out:
            args, kwargs = clone_arguments(sample)
            results.append(info.op(*args, **kwargs, out=out.new_empty(0)))
    return results


@pytest.mark.parametrize("name", EXPECTED_ATEN_OPS)
def test_samples(name, device):
    info = get_op_infos()[name]
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    if name == "scatter":  # without `reduce` it is not overridden
        samples = [s for s in info.sample_inputs(device, torch.float64) if "reduce" in s.kwargs]
    if INTERPRETED and not os.environ.get("MINIGRAD_ALL_SAMPLES") and info.inplace_variant and len(samples) > 4:
        samples = samples[1 :: len(samples) // 2 + 1]  # all of them take the interpreter over a minute
    expected = [compute_results(info, sample) for sample in samples]
    with mg.accelerate() as run:
        for sample, expected_results in zip(samples, expected, strict=True):
            torch.testing.assert_close(
                compute_results(info, sample), expected_results, msg=lambda text, s=sample: f"{text}\n{s}"
            )
    assert EXPECTED_ATEN_OPS[name] <= set(run.taken), run.report()
    assert {reason for _, reason in run.left} <= {
        ORDER_INDEPENDENT,
        EMPTY_INPUT,
        UNSUPPORTED_LAYOUT,
        MASK_INDEX,
        NO_SPEEDUP,
        NO_ACCUMULATION,
    }, run.report()


@pytest.mark.parametrize("name", EXPECTED_ATEN_OPS)
def test_error_inputs(name, device):
    info = get_op_infos()[name]
    for case in info.error_inputs(device) if info.error_inputs_func else ():
        sample = case.sample_input
        with mg.accelerate(), pytest.raises((case.error_type, IndexError)) as caught:
            info.op(sample.input, *sample.args, **sample.kwargs)
        # On the CPU these include out-of-bounds indices, which the interpreter reports as `checked()` does.
        if not re.match(r"\S+: index -?\d+ is out of bounds for dimension", str(caught.value)):
            assert isinstance(caught.value, case.error_type)
            assert re.search(case.error_regex, str(caught.value))
