import pytest
import torch
import torch.nn.functional as F

import minigrad as mg
from tests.oracles import assert_equal, assert_matches_torch, create_sample, run_with_gradients

pytestmark = pytest.mark.kernels
IDS = [[1, 4, 4], [0, 4, 1]]


@pytest.mark.parametrize("options", [{}, {"padding_idx": 4}, {"padding_idx": -6}, {"scale_grad_by_freq": True}])
def test_options_match_pytorch(ops, device, options):
    ids, weight = torch.tensor(IDS, device=device), create_sample((6, 4), torch.float32, device)
    assert_matches_torch(
        lambda i, w: ops.embedding(i, w, **options),
        lambda i, w: F.embedding(i, w, **options),
        ids,
        weight,
        rtol=0,
        atol=1e-6,
    )


@pytest.mark.parametrize("norm_type", [1.0, 2.0])
def test_max_norm_rewrites_only_the_rows_read(ops, device, norm_type):
    torch_weight = torch.randn(6, 4) * torch.tensor([0.01, 3, 3, 3, 3, 3])[:, None]
    weight = torch_weight.to(device, copy=True).requires_grad_()
    output = ops.embedding(torch.tensor(IDS, device=device), weight, max_norm=1.0, norm_type=norm_type)
    torch.testing.assert_close(
        output.cpu(), F.embedding(torch.tensor(IDS), torch_weight, max_norm=1.0, norm_type=norm_type)
    )
    torch.testing.assert_close(weight.cpu(), torch_weight)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_the_sparse_gradient_is_the_dense_one_coalesced(ops, device, options):
    ids, weight = torch.tensor(IDS, device=device), create_sample((6, 4), torch.float32, device)
    _, sparse = run_with_gradients(lambda w: ops.embedding(ids, w, sparse=True, **options), weight)
    _, dense = run_with_gradients(lambda w: F.embedding(ids.cpu(), w, **options), weight.cpu())
    assert sparse.is_coalesced()
    assert sparse.indices().tolist() == [[0, 4] if "padding_idx" in options else [0, 1, 4]]
    torch.testing.assert_close(sparse.to_dense().cpu(), dense)


def test_sparse_adam_matches_pytorch(ops, device):
    initial_weight, ids, results = torch.randn(6, 4, device=device), torch.tensor(IDS, device=device), []
    for embedding in (ops.embedding, F.embedding):
        weight = torch.nn.Parameter(initial_weight.clone())
        optimizer = torch.optim.SparseAdam([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            embedding(ids, weight, sparse=True).square().sum().backward()
            optimizer.step()
        results.append(weight)
    torch.testing.assert_close(*results)
    assert_equal(results[0][2], initial_weight[2])


def test_invalid_arguments(device):
    ids = torch.tensor(IDS, device=device)
    with pytest.raises(ValueError, match="matrix"):
        mg.embedding(ids, torch.ones(6, device=device))
    with pytest.raises(IndexError, match="padding_idx 6"):
        mg.embedding(ids, torch.ones(6, 1, device=device), padding_idx=6)


@pytest.mark.parametrize("sparse", [False, True])
def test_frequency_scaling_under_torch_func(sparse, device):
    index, weight = torch.tensor([1, 1, 3], device=device), torch.randn(4, 2, device=device)

    def make_loss(embedding, **options):
        return lambda weight: embedding(index, weight, scale_grad_by_freq=True, **options).pow(3).sum()

    actual = torch.func.hessian(make_loss(mg.embedding, sparse=sparse))(weight)
    torch.testing.assert_close(actual, torch.func.hessian(make_loss(F.embedding))(weight))


@pytest.mark.parametrize("sparse", [False, True])
def test_frequency_scaling_survives_export(sparse, device):
    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4, 1, device=device))

        def forward(self, index):
            return mg.embedding(index, self.weight, scale_grad_by_freq=True, sparse=sparse)

    index = torch.tensor([1, 1, 3], device=device)
    module = torch.export.export(Lookup(), (index,)).module()
    module(index).sum().backward()
    assert module.weight.grad.flatten().tolist() == [0, 1, 0, 1]
