"""Comparison with PyTorch's ops on their OpInfo samples. MINIGRAD_ALL_SAMPLES=1 runs all samples."""

import os
import random

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from minigrad.core.dtypes import upcast
from tests.minigrad.acceleration.test_opinfo import get_op_infos
from tests.oracles import DTYPES, run_with_gradients

RUN_ALL_SAMPLES = bool(os.environ.get("MINIGRAD_ALL_SAMPLES"))


def load_samples(name, device, max_dtype_count=None):
    """Return a shuffled list of samples for each dtype that both sides support, or for `max_dtype_count` of them."""
    info, generator = get_op_infos()[name], random.Random(name)
    dtypes = [dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]
    if max_dtype_count and not RUN_ALL_SAMPLES:
        float_dtypes = [dtype for dtype in dtypes if dtype.is_floating_point] or dtypes
        dtypes = [generator.choice(float_dtypes), *generator.sample(dtypes, min(max_dtype_count - 1, len(dtypes)))]
    samples_by_dtype = []
    for dtype in dtypes:
        dtype_samples = list(info.sample_inputs(device, dtype))
        dtype_samples += [sample.noncontiguous() for sample in dtype_samples]
        samples_by_dtype.append(generator.sample(dtype_samples, len(dtype_samples)))
    return samples_by_dtype


def _run_on_leaves(function, leaves, spec, requires_grad):
    def call(*leaves):
        args, kwargs = tree_unflatten(list(leaves), spec)
        return function(*args, **kwargs)

    if requires_grad:
        return [y.to_dense().cpu() for y in run_with_gradients(call, *leaves)]
    result = call(*leaves)
    return [y.cpu() for y in ([result] if torch.is_tensor(result) else result)]


def compare_on_sample(actual_fn, expected_fn, sample, requires_grad=True, **tolerances):
    """Compare values, dtypes and gradients. minigrad rounds 16-bit results once, so PyTorch runs in float32."""
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def copy_leaves(convert):
        return [convert(x.to("cpu", copy=True)) if torch.is_tensor(x) else x for x in leaves]

    expected = _run_on_leaves(expected_fn, copy_leaves(lambda x: x), spec, requires_grad)
    if any(torch.is_tensor(x) and upcast(x) is not x for x in leaves):
        precise_results = _run_on_leaves(expected_fn, copy_leaves(upcast), spec, requires_grad)
        expected = [
            precise.to(y.dtype) if y.is_floating_point() else y
            for precise, y in zip(precise_results, expected, strict=True)
        ]
    actual = _run_on_leaves(actual_fn, leaves, spec, requires_grad)
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{text}\n{sample}", **tolerances)
