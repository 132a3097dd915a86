"""The published all-MiniLM-L6-v2 graph. Set MINIGRAD_MINILM to a local copy to run without the network."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import minigrad as mg
from tests.onnx_frontend.graphs import make_tokens, run_ort

LOCAL_COPY = os.environ.get("MINIGRAD_MINILM")
pytestmark = [] if LOCAL_COPY else [pytest.mark.network]


@pytest.fixture(scope="module")
def path():
    if LOCAL_COPY:
        return LOCAL_COPY
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture
def module(path, device):
    return mg.load_onnx(path, device)


def make_feeds(batch, length):
    ids, mask = make_tokens(batch, length, vocabulary=30522)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def make_inputs(device, batch=2, length=16):
    return {name: torch.tensor(array, device=device) for name, array in make_feeds(batch, length).items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_matches_onnx_runtime_at_two_sizes(dtype, tolerance, module, path):
    module.to(dtype)
    for size in [(1, 7), (3, 40)]:
        expected = run_ort(path, make_feeds(*size))["last_hidden_state"]
        actual = module.run(make_feeds(*size))["last_hidden_state"]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_every_weight_is_trainable_under_its_onnx_name(module, path, device):
    float_names = {
        tensor.name for tensor in onnx.load(path).graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT
    }
    assert dict(module.named_parameters()).keys() == module.state_dict().keys() == float_names
    inputs, target = make_inputs(device), torch.randn(2, 384, device=device)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(**inputs).mean(1), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in module.parameters())
    updated_rows = module.get_parameter("embeddings.word_embeddings.weight").grad.any(1).nonzero().flatten()
    assert updated_rows.tolist() == inputs["input_ids"].unique().tolist()


def test_gradient_agrees_with_a_finite_difference(module, device):
    module.double()
    inputs, weights = make_inputs(device, 2, 6), list(module.parameters())
    grad_output = torch.randn(2, 6, 384, dtype=torch.float64, device=device)
    direction = [torch.randn_like(weight) for weight in weights]

    def compute_loss_after_step(step):
        for weight, delta in zip(weights, direction, strict=True):
            weight.data.add_(delta, alpha=step)
        return (module(**inputs) * grad_output).sum()

    gradients = torch.autograd.grad(compute_loss_after_step(0), weights)
    directional_derivative = sum((gradient * delta).sum() for gradient, delta in zip(gradients, direction, strict=True))
    assert (compute_loss_after_step(1e-7) - compute_loss_after_step(-2e-7)).item() / 2e-7 == pytest.approx(
        directional_derivative.item(), rel=1e-5
    )


def test_example_improves_accuracy_and_saves_the_weights(path, tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_minilm.py"))
    example["main"]([path, "--out", str(tmp_path / "tuned.onnx")])
    before, after, saved = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert before < 50 and after == saved > 90


@pytest.mark.gpu
def test_training_step_runs_minigrad_kernels_without_synchronizing(module, device):
    inputs = make_inputs(device)
    module(**inputs).square().mean().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            module(**inputs).square().mean().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events()]
    assert sum(name.startswith("attention_backward_kernel") for name in kernels) == 6
    assert sum(name.startswith("reduce_kernel") for name in kernels) >= 3
