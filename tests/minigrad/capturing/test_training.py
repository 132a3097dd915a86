"""The n-th captured call has the n-th plain call's effects on weights, gradients and optimizers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import minigrad as mg
from minigrad.capturing.api import CaptureError

OPTIMIZERS = {
    "adam": partial(optim.Adam, lr=0.01),
    "adamw": partial(optim.AdamW, lr=0.01, amsgrad=True),
    "fused": partial(optim.Adam, lr=0.01, fused=True),
    "sgd": partial(optim.SGD, lr=0.05),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "rmsprop": pytest.param(partial(optim.RMSprop, lr=0.001), marks=pytest.mark.gpu),
    "radam": pytest.param(partial(optim.RAdam, lr=0.01), marks=pytest.mark.gpu),
    "unfused": pytest.param(partial(optim.Adam, lr=0.01, fused=False), marks=pytest.mark.gpu),
}
close = partial(assert_close, rtol=1e-4, atol=1e-5)


class Trainer:
    def __init__(self, dev, make=OPTIMIZERS["adam"]):
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).to(dev)
        self.optimizer = make(self.net.parameters())

    def backward(self, x):
        loss = (self.net(x) - x[:, :2]).square().mean()
        loss.backward()
        return loss

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.backward(x)
        self.optimizer.step()
        return loss

    def step_then_clear(self, x):
        loss = self.backward(x)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def step_with_zeros(self, x):
        self.optimizer.zero_grad(set_to_none=False)
        loss = self.backward(x)
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        self.optimizer.step()
        return loss


def assert_same(a, b):
    close(a.net.state_dict(), b.net.state_dict())
    close([p.grad for p in a.net.parameters()], [p.grad for p in b.net.parameters()])
    close(a.optimizer.state_dict()["state"], b.optimizer.state_dict()["state"])
    assert a.optimizer.state_dict()["param_groups"] == b.optimizer.state_dict()["param_groups"]


def batches(dev, n):
    return torch.randn(n, 16, 4, device=dev).unbind()


def test_the_first_call_trains_once(dev):
    w = nn.Parameter(torch.ones((), device=dev))
    optimizer = optim.SGD([w], lr=0.25)

    @mg.capture
    def step():
        optimizer.zero_grad()
        w.backward()
        optimizer.step()

    for expected in (0.75, 0.5, 0.25, 0.0):
        assert step() is None
        assert w.item() == expected
    assert step.capture_info() == (4, 3, 1)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_and_a_schedule_are_followed_by_one_recording(dev, make):
    ours, plain = Trainer(dev, make), Trainer(dev, make)
    schedulers = [optim.lr_scheduler.ExponentialLR(t.optimizer, 0.7) for t in (ours, plain)]
    step = mg.capture(ours.step)
    for x in batches(dev, 6):
        close(step(x), plain.step(x))
        for scheduler in schedulers:
            scheduler.step()
        assert_same(ours, plain)
    assert step.capture_info() == (6, 5, 1)


@pytest.mark.parametrize("name", ["step_then_clear", "step_with_zeros"])
def test_other_places_for_zero_grad(dev, name):
    ours, plain = Trainer(dev), Trainer(dev)
    step = mg.capture(getattr(ours, name))
    for x in batches(dev, 5):
        close(step(x), getattr(plain, name)(x))
        assert_same(ours, plain)
    assert step.capture_info() == (5, 4, 1)


@pytest.mark.parametrize("every", [1, 3])
def test_gradients_accumulate_for_an_optimizer_outside(dev, every):
    ours, plain = Trainer(dev), Trainer(dev)
    backward = mg.capture(ours.backward)
    for i, x in enumerate(batches(dev, 12), 1):
        close(backward(x), plain.backward(x))
        assert_same(ours, plain)
        for trainer in (ours, plain) if i % every == 0 else ():
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
    assert backward.capture_info().replays >= 10


def test_an_optimizer_step_alone_reads_gradients_made_outside(dev):
    ours, plain = Trainer(dev), Trainer(dev)
    update = mg.capture(ours.optimizer.step)
    for x in batches(dev, 5):
        for trainer, step in ((ours, update), (plain, plain.optimizer.step)):
            trainer.optimizer.zero_grad()
            trainer.backward(x)
            step()
        assert_same(ours, plain)
    assert update.capture_info().replays == 4


@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach, lambda g: g.view(-1)])
def test_a_gradient_that_is_kept_is_not_overwritten(dev, keep):
    ours, plain, kept, expected = Trainer(dev), Trainer(dev), [], []
    step = mg.capture(ours.step)
    for x in batches(dev, 8):
        step(x), plain.step(x)
        kept.append(keep(ours.net[0].weight.grad))
        expected.append(keep(plain.net[0].weight.grad))
    close(kept, expected)
    assert step.capture_info().replays >= 5


def test_plain_steps_other_shapes_and_a_checkpoint_come_in_between(dev):
    ours, plain = Trainer(dev), Trainer(dev)
    step = mg.capture(ours.step)
    for i, x in enumerate(batches(dev, 16)):
        x = x[: 8 + 8 * (i % 2)]
        held = (ours.step if i in (0, 7) else step)(x)  # the loss keeps the gradient accumulators alive
        close(held, plain.step(x))
        if i == 4:
            saved = copy.deepcopy((plain.net.state_dict(), plain.optimizer.state_dict()))
        for trainer in (ours, plain) if i == 9 else ():
            trainer.net.load_state_dict(saved[0])
            trainer.optimizer.load_state_dict(copy.deepcopy(saved[1]))
        assert_same(ours, plain)
    assert step.capture_info().graphs == 2


def test_other_settings_of_the_optimizer_and_frozen_layers_are_followed(dev):
    ours, plain = Trainer(dev), Trainer(dev)
    step = mg.capture(ours.step)
    for i, x in enumerate(batches(dev, 12)):
        for trainer in (ours, plain):
            trainer.optimizer.param_groups[0]["weight_decay"] = 0.5 * (i >= 3)
            trainer.net[0].requires_grad_(not 6 <= i < 9)
        close(step(x), plain.step(x))
        assert_same(ours, plain)
    assert step.capture_info().replays >= 8


def test_a_target_network_refreshed_in_place_needs_no_new_recording(dev):
    net = nn.Linear(4, 2).to(dev)
    target = copy.deepcopy(net)
    gap = mg.capture(torch.no_grad()(lambda x: (net(x) - target(x)).abs().sum()))
    for x in batches(dev, 5):
        net.weight.data.add_(1)
        assert gap(x) > 0
        target.load_state_dict(net.state_dict())
        assert gap(x) == 0
    assert gap.capture_info() == (10, 9, 1)


def test_an_argument_gets_its_gradient_from_a_backward_inside(dev):
    backward = mg.capture(lambda x: x.square().sum().backward())
    xs = [torch.randn(3, device=dev, requires_grad=True) for _ in range(4)]
    for x in [*xs, *xs]:
        backward(x)
    close([x.grad for x in xs], [4 * x.detach() for x in xs])
    assert backward.capture_info().replays >= 5


def test_a_hook_on_a_parameter_is_recorded(dev):
    w = torch.ones(2, device=dev, requires_grad=True)
    w.register_hook(lambda grad: grad * 10)
    backward = mg.capture(lambda x: (w * x).sum().backward())
    for i in range(4):
        w.grad = None
        backward(torch.full((2,), float(i), device=dev))
        assert w.grad.tolist() == [10 * i] * 2


def test_a_parameters_hooks_and_what_they_read_are_followed(dev):
    w, x, factor = torch.ones(2, device=dev, requires_grad=True), torch.ones(2, device=dev), [10]
    backward = mg.capture(lambda x: (w * x).sum().backward())

    def gradients():
        found = set()
        for _ in range(3):
            w.grad = None
            backward(x)
            found |= set(w.grad.tolist())
        return found

    assert gradients() == {1}
    with w.register_hook(lambda grad: grad * factor[0]):
        assert gradients() == {10}
        factor[0] = 3
        assert gradients() == {3}
        with w.register_post_accumulate_grad_hook(lambda w: (w.grad.neg_(), None)[1]):
            assert gradients() == {-3}
    assert gradients() == {1}
    assert backward.capture_info().replays == 11


def test_autograd_notices_that_a_replay_changed_a_weight(dev):
    trainer, (x,) = Trainer(dev), batches(dev, 1)
    step = mg.capture(trainer.step)
    step(x), step(x)
    stale = trainer.net[3].weight.square().sum()
    step(x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        stale.backward()


@pytest.mark.parametrize("size", [1, 100])
def test_a_scheduler_stepped_inside_is_refused_and_nothing_changes(dev, size):
    ours, plain = Trainer(dev), Trainer(dev)
    scheduler, other = (optim.lr_scheduler.StepLR(t.optimizer, size) for t in (ours, plain))
    step, (x,) = mg.capture(lambda x: (ours.step(x), scheduler.step())), batches(dev, 1)
    step(x), plain.step(x), other.step()
    with pytest.raises(CaptureError, match="scheduler"):
        step(x)
    assert_same(ours, plain)
    assert scheduler.state_dict() == other.state_dict()


def test_a_rate_that_the_function_reads_is_not_frozen(dev):
    trainer, (x,) = Trainer(dev), batches(dev, 1)
    step = mg.capture(lambda x: (trainer.step(x), trainer.optimizer.param_groups[0]["lr"]))
    for rate in (0.1, 0.1, 0.1, 0.2, 0.2, 0.1):
        trainer.optimizer.param_groups[0]["lr"] = rate
        assert step(x)[1] == rate


def test_a_step_with_a_closure(dev):
    ours, plain = Trainer(dev), Trainer(dev)

    def step(trainer, x):
        loss = trainer.optimizer.step(lambda: trainer.backward(x))
        trainer.optimizer.zero_grad()
        return loss

    captured = mg.capture(step)
    for x in batches(dev, 4):
        close(captured(ours, x), step(plain, x))
        assert_same(ours, plain)
    assert captured.capture_info().replays == 3


@pytest.mark.gpu
def test_a_gradient_scaler_with_a_fused_optimizer(dev):
    def step(trainer, scaler, x):
        trainer.optimizer.zero_grad()
        scaler.scale(trainer.net(x).square().mean()).backward()
        scaler.step(trainer.optimizer)
        scaler.update()

    ours, plain = ((Trainer(dev, OPTIMIZERS["fused"]), torch.amp.GradScaler(growth_interval=2)) for _ in range(2))
    captured = mg.capture(step)
    for x in batches(dev, 5):
        captured(*ours, x), step(*plain, x)
        assert_same(ours[0], plain[0])
        assert ours[1].get_scale() == plain[1].get_scale()
    assert captured.capture_info().replays == 4


def test_a_returned_gradient_is_not_overwritten(dev):
    w = torch.zeros(2, device=dev, requires_grad=True)
    f, found = mg.capture(lambda x: ((w * x).sum().backward(), w.grad)[1]), []
    for i in range(4):
        w.grad = torch.ones(2, device=dev)
        found.append(f(torch.full((2,), float(i), device=dev)))
    assert [x[0].item() for x in found] == [1, 2, 3, 4]


def test_torch_func_and_compiled_code_inside(dev):
    net = nn.Linear(4, 4).to(dev)
    compiled = torch.compile(lambda x: net(x).tanh().sum(), backend="aot_eager")

    def step(x):
        net.zero_grad()
        compiled(x).backward()
        return net.weight.grad, torch.func.grad(lambda x: x.sin().sum())(x)

    captured = mg.capture(step)
    for x in batches(dev, 4):
        close(captured(x), (torch.autograd.grad(net(x).tanh().sum(), net.weight)[0], x.cos()))
    assert captured.capture_info().replays == 3
