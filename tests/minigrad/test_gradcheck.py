import pytest
import torch

import minigrad as mg


class WrongAtOneElement(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.tensor([[2.0, 2], [3, 2]])


@pytest.mark.kernels
def test_correct_gradients_pass_for_any_float_dtype(device):
    a, b = torch.randn(2, device=device).bfloat16(), torch.randn(2, device=device)
    assert mg.gradcheck(mg.maximum, (a, b)) is True
    assert mg.gradcheck(lambda x, sizes: mg.split_rows(x, sizes), (b, [1, 1])) is True


def test_a_wrong_gradient_is_located():
    with pytest.raises(AssertionError, match=r"output 1 at \[1, 0\] .* input 1 at \[1, 0\] is 3 by autograd but 2 by"):
        mg.gradcheck(lambda a, b: (a, WrongAtOneElement.apply(b)), (torch.ones(3), torch.ones(2, 2)))


def test_a_dropped_gradient_fails():
    with pytest.raises(AssertionError, match="is 0 by autograd but 1 by"):
        mg.gradcheck(lambda x: x.detach(), torch.ones(1))


def test_only_inputs_that_require_grad_are_checked():
    assert mg.gradcheck(lambda a, b: a * b.detach(), (torch.ones(1, requires_grad=True), torch.ones(1)))
    with pytest.raises(ValueError, match="no input"):
        mg.gradcheck(torch.neg, torch.arange(2))
