"""Each private PyTorch name in `minigrad.fusion.private` still behaves as fusion expects."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from minigrad.fusion import private


class OpNameError(Exception):
    """Carries the name of the first ATen op that reaches an `OpReporter`."""


class OpReporter(torch.Tensor):
    __torch_function__ = private.disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise OpNameError(op.overloadpacket.__name__)


class CallRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.kwargs_by_name = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.kwargs_by_name[function.__name__] = kwargs or {}
        return function(*args, **(kwargs or {}))


def test_make_wrapper_subclass():
    x = private.make_wrapper_subclass(OpReporter, (), dtype=torch.float64)
    assert (type(x), x.shape, x.dtype) == (OpReporter, (), torch.float64)


def test_disabled_torch_function_impl():
    assert not torch.overrides.has_torch_function((private.make_wrapper_subclass(OpReporter, ()),))


@pytest.mark.parametrize(("method", "op_name"), [("double", private.TO_COPY_OP), ("item", private.ITEM_OP)])
def test_aten_op_names(method, op_name):
    with pytest.raises(OpNameError, match=f"^{op_name}$"):
        getattr(private.make_wrapper_subclass(OpReporter, ()), method)()


def test_get_decomposition():
    x = torch.linspace(-2, 2, 5)
    torch.testing.assert_close(private.get_decomposition(torch.ops.aten.silu.default)(x), F.silu(x))


def test_function_name_and_module():
    assert (F.threshold.__name__, F.gelu.__module__) == (private.THRESHOLD_FUNCTION, private.NN_BUILTINS_MODULE)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_stacklevel_keyword(function):
    with CallRecorder() as recorder:
        function(torch.ones(2), 0)
    assert private.STACKLEVEL_KEYWORD in recorder.kwargs_by_name[function.__name__]


@pytest.mark.parametrize("prefix", private.RANDOM_FUNCTION_PREFIXES)
def test_random_function_prefixes(prefix):
    with CallRecorder() as recorder:
        torch.distributions.Gamma(1.0, 1.0).sample()
        torch.distributions.Dirichlet(torch.ones(2)).sample()
    assert any(name.startswith(prefix) for name in recorder.kwargs_by_name)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_requires_full_graph(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + private.requires_full_graph(), backend="eager", fullgraph=fullgraph)
    assert compiled(torch.zeros(())).item() == fullgraph


def test_forward_hooks_are_listed_in_call_order():
    module = torch.nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    assert private.get_forward_hooks(module) == [repr, print]
