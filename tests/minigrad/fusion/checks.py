"""Helpers that compare fused results and gradients with those of eager PyTorch on the CPU."""

import torch

import minigrad as mg
from minigrad.fusion import execution, programs
from minigrad.fusion.proxy import Trace
from minigrad.kernels.runtime.index_errors import INTERPRETED


def _run_with_gradients(call, args, device, seed=0):
    args = [x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in args]
    inputs = [x.requires_grad_() for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
    outputs = call(*args)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator, differentiable = torch.Generator().manual_seed(seed), [y for y in outputs if y.requires_grad]
    upstream = [(torch.randint(-4, 5, y.shape, generator=generator) / 4).to(y) for y in differentiable]
    gradients = torch.autograd.grad(differentiable, inputs, upstream, allow_unused=True) if differentiable else ()
    return [y.requires_grad for y in outputs], outputs, gradients


def assert_matches_eager(fused, eager, args, device, **tolerances):
    actual, expected = _run_with_gradients(fused, args, device), _run_with_gradients(eager, args, "cpu")
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def trace_call(fn, args, kwargs):
    """Return the `ProgramCall` of `fn(*args, **kwargs)`, and its input tensors."""
    tree = execution.run_on_proxies(fn, trace := Trace(), args, kwargs)
    return (execution.get_program(trace, [tree]), trace.numbers, trace.device), trace.tensors


def interpret_function(fn):
    """Return `fn` as a traced program that runs, with its gradient program, on the interpreter instead of kernels."""

    def run_interpreted(*args, **kwargs):
        call, tensors = trace_call(fn, args, kwargs)
        return programs.apply_interpreted_program(call, float("inf"), *tensors)[0]

    return run_interpreted


def fuse_or_interpret(device, fn):
    return (mg.fuse if INTERPRETED or device.type == "cuda" else interpret_function)(fn)


def check_fuse(fn, *args, device, **tolerances):
    assert_matches_eager(mg.fuse(fn), fn, args, device, **tolerances)


def check_sapply(fn, items, *args, device, **tolerances):
    def run_loop(*args):
        return torch.stack([fn(i, *args) for i in items])

    assert_matches_eager(lambda *args: mg.sapply(fn, items, *args), run_loop, args, device, **tolerances)


def create_normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)), dtype=dtype)
