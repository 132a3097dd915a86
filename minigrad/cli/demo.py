"""`minigrad demo`: train a small model on the ops, then import an ONNX model and compare it with the reference."""

import argparse
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.core.router import HAS_TRITON

USER_COUNT, ITEM_COUNT, WIDTH, BATCH_SIZE, STEP_COUNT = 200, 300, 8, 2048, 200

_MODEL_TEXT = f"""
<ir_version: 10, opset_import: ["" : 18]>
scorer (int64[n] user, int64[n] item) => (float[n] rating)
<int64[1] last = {{1}}, int64 first_item = {{{USER_COUNT}}}> {{
    row = Add(item, first_item)
    user_factors = Gather(table, user)
    item_factors = Gather(table, row)
    products = Mul(user_factors, item_factors)
    score = ReduceSum<keepdims = 0>(products, last)
    rating = Abs(score)
}}
"""


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo", help="train a small model and import an ONNX one, on the GPU if there is one"
    )
    parser.set_defaults(run=_run_demo)


def _predict_ratings(table: Tensor, user: Tensor, item: Tensor, ops: Any = mg) -> Tensor:
    users, items = ops.split_rows(table, [USER_COUNT, ITEM_COUNT])
    return ops.abs((ops.gather_rows(users, user) * ops.gather_rows(items, item)).sum(1))


def _draw_batch(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return skewed user and item ids, so that the gradient sums many duplicates."""
    user, item = torch.rand(2, BATCH_SIZE, device=device).square()
    return (user * USER_COUNT).long(), (item * ITEM_COUNT).long()


def _train_model(device: torch.device) -> tuple[Tensor, list[float]]:
    torch.manual_seed(0)
    true_table = torch.rand(USER_COUNT + ITEM_COUNT, WIDTH, device=device)
    table = torch.rand_like(true_table, requires_grad=True)
    optimizer, losses = torch.optim.Adam([table], lr=0.03), []
    for _ in range(STEP_COUNT):
        ids = _draw_batch(device)
        loss = F.mse_loss(_predict_ratings(table, *ids), _predict_ratings(true_table, *ids))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return table.detach(), torch.stack(losses).tolist()


def _run_demo(args: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    implementation = "Triton kernels" if HAS_TRITON else "PyTorch's ops, since Triton is not installed"
    device_description = (
        f"{torch.cuda.get_device_name()}, with {implementation}" if device.type == "cuda" else "the CPU"
    )
    print(f"Training a recommender of {USER_COUNT} users and {ITEM_COUNT} items on {device_description}")
    table, losses = _train_model(device)
    for step in (1, 10, 50, STEP_COUNT):
        print(f"  step {step:3}: loss {losses[step - 1]:.5f}")
    is_deterministic = torch.equal(table, _train_model(device)[0])
    print(f"  a second run ends in {'the same' if is_deterministic else 'DIFFERENT'} weights, bit for bit")

    print("\nImporting the trained model from ONNX")
    model = onnx.parser.parse_model(_MODEL_TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(table.cpu()), "table"))
    module = mg.load_onnx(model, device)
    print(module.summary())

    ids, cpu_table = _draw_batch(device), table.cpu().requires_grad_()
    ratings, reference_ratings = module(*ids), _predict_ratings(cpu_table, ids[0].cpu(), ids[1].cpu(), mg.reference)
    gradients = torch.autograd.grad(
        [ratings.sum(), reference_ratings.sum()], [module.get_parameter("table"), cpu_table]
    )
    print("Largest difference from the CPU reference, relative to the largest value")
    errors = []
    for name, (actual, expected) in {"ratings": (ratings, reference_ratings), "gradient": gradients}.items():
        errors.append(((actual.cpu() - expected).abs().max() / expected.abs().max()).item())
        print(f"  {name}: {errors[-1]:.1e}")
    return 0 if is_deterministic and max(errors) < 1e-5 and losses[-1] < losses[0] / 10 else 1
