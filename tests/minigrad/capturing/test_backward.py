"""A captured forward pass whose backward pass starts outside."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.capturing.api import CaptureError


@pytest.fixture
def nets(dev):
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 4)).to(dev)
    return mg.capture(copy.deepcopy(plain)), plain


def grads(net):
    return [p.grad for p in net.parameters()]


@pytest.mark.parametrize("forwards", [1, 2, 4])
def test_training_with_several_forwards_before_one_backward(dev, nets, forwards):
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in nets]
    for batch in torch.randn(6, 16, 4, device=dev):
        inputs = [batch.clone().requires_grad_() for _ in nets]
        for net, optimizer, x in zip(nets, optimizers, inputs, strict=True):
            x = x * 1
            for _ in range(forwards):
                x = net(x)
            optimizer.zero_grad()
            x.square().mean().backward()
            optimizer.step()
        assert_close(inputs[0].grad, inputs[1].grad)
        assert_close(*map(grads, nets))
        assert_close(*(net.state_dict() for net in nets))
    assert nets[0].capture_info().replays >= 5 * min(forwards, 2)
    assert nets[0].capture_info().graphs == min(forwards, 2)


def test_a_retained_graph_survives_later_calls(dev, nets):
    xs, found = torch.randn(5, 16, 4, device=dev), []
    for net in nets:
        losses = []
        for x in xs:
            losses.append(net(x).square().sum())
            losses[-1].backward(retain_graph=True)
        found.append(torch.autograd.grad(sum(losses), list(net.parameters())))
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_unused_result_sends_back_nothing(dev):
    a, b = (torch.zeros(2, device=dev, requires_grad=True) for _ in range(2))
    f = mg.capture(lambda x: (a * x, (a * b).sqrt(), x + 1))
    for i in range(5):
        a.grad = None
        used, _, constant = f(torch.full((2,), float(i), device=dev))
        used.sum().backward()
        assert (a.grad.tolist(), b.grad, constant.requires_grad) == ([i, i], None, False)
    assert f.capture_info().replays == 4


def test_hooks_on_parameters_run_once(dev, nets):
    for net in nets:
        net[0].weight.register_hook(lambda grad: grad * 3)
        for x in torch.arange(192.0, device=dev).sin().view(4, 12, 4):
            net(x).square().sum().backward()
    assert_close(*map(grads, nets), rtol=1e-4, atol=1e-4)


def test_gradients_flow_into_an_outside_tensor_that_has_its_own_graph(dev):
    w = torch.ones(2, device=dev, requires_grad=True)
    scale = w * 3
    f = mg.capture(lambda x: (x * scale).sum())
    for i in range(4):
        (grad,) = torch.autograd.grad(f(torch.full((2,), float(i), device=dev)), w, retain_graph=True)
        assert grad.tolist() == [3 * i] * 2


def test_a_weight_changed_before_backward_is_noticed(dev, nets):
    for x in torch.randn(3, 16, 4, device=dev):
        loss = nets[0](x).sum()
    with torch.no_grad():
        nets[0][3].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("plain_steps", [0, 3])
def test_second_derivatives_come_from_plain_calls(dev, plain_steps):
    f, x = mg.capture(lambda x: x.pow(3).sum()), torch.full((2,), 2.0, device=dev, requires_grad=True)
    for _ in range(plain_steps):
        f(x).backward()
    if plain_steps:
        with pytest.raises(CaptureError, match="second derivatives"):
            torch.autograd.grad(f(x), x, create_graph=True)
    for _ in range(3):
        (grad,) = torch.autograd.grad(f(x), x, create_graph=True)
        assert torch.autograd.grad(grad.sum(), x)[0].tolist() == [12, 12]


def test_a_gradient_taken_inside_can_be_trained_on(dev):
    w = torch.full((2,), 2.0, device=dev, requires_grad=True)

    @mg.capture
    def force(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((w * x * x).sum(), x, create_graph=True)[0]

    for i in range(4):
        assert torch.autograd.grad(force(torch.full((2,), float(i), device=dev)).sum(), w)[0].tolist() == [2 * i] * 2
    assert force.capture_info().replays == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(dev, nets, reentrant):
    for x in torch.randn(4, 16, 4, device=dev):
        for net in nets:
            checkpoint(net, x.clone().requires_grad_(), use_reentrant=reentrant).square().mean().backward()
        assert_close(*map(grads, nets))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_keeps_its_dropout_mask(dev, reentrant):
    f = mg.capture(lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=reentrant))
    for _ in range(4):
        x = torch.ones(64, device=dev, requires_grad=True)
        (y := f(x)).sum().backward()
        assert_close(x.grad, y)


def test_a_loss_kept_on_the_module_has_its_gradient(dev):
    class Penalised(nn.Linear):
        def forward(self, x):
            self.penalty = self.weight.square().sum()
            return super().forward(x)

    net = mg.capture(Penalised(2, 1).to(dev))
    for _ in range(4):
        net.zero_grad()
        (net(torch.ones(2, device=dev)).sum() + net.penalty).backward()
        assert_close(net.weight.grad, 1 + 2 * net.weight)


def test_a_backward_pass_that_waits_for_the_gpu_runs_plainly(dev):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * grad.sum().item())

    f = mg.capture(lambda x: Scaled.apply(x * x))
    for i in range(4):
        x = torch.full((2,), float(i), device=dev, requires_grad=True)
        f(x).sum().backward()
        assert x.grad.tolist() == [4 * i] * 2
    assert f.capture_info().replays == 3


@pytest.mark.gpu
@pytest.mark.parametrize("forwards", [1, 2])
def test_attention_with_dropout_and_convolutions(dev, forwards, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    plain = nn.Sequential(nn.Conv1d(6, 8, 1), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)).to(dev)
    both = mg.capture(copy.deepcopy(plain)), plain
    for i, xs in enumerate(torch.randn(4, forwards, 2, 6, 32, device=dev)):
        for net in both:
            torch.manual_seed(i)
            net.zero_grad()
            sum(net(x)[..., 0].square().mean() for x in xs).backward()
        assert_close(*map(grads, both), rtol=1e-2, atol=1e-3)
    assert both[0].capture_info().replays >= 3 * forwards
