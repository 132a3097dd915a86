"""Every differentiable op under PyTorch's checkers, transforms and tracers."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.oracles import REDUCTIONS, assert_equal, run_with_gradients

pytestmark = pytest.mark.kernels

# Each takes two 3 x 2 tensors and three indices below 2.
CALLS = {
    "gather_rows": lambda x, y, i: mg.gather_rows(x, i) * y,
    "gather_nd": lambda x, y, i: mg.gather_nd(x * y, i[:, None], 1),
    "index_select": lambda x, y, i: mg.index_select(x * y, 1, i),
    "gather": lambda x, y, i: mg.gather(x * y, 1, i[None]),
    "embedding": lambda x, y, i: mg.embedding(i, x, padding_idx=2) * y,
    "index_add": lambda x, y, i: mg.index_add(x, 0, i, y, alpha=2),
    "scatter_add": lambda x, y, i: mg.scatter_add(x, 0, i[:, None].expand(3, 2), y),
    **{f"scatter_rows-{r}": lambda x, y, i, r=r: mg.scatter_rows(x, i, y, r) for r in REDUCTIONS},
    **{
        f"scatter_nd-{r}": lambda x, y, i, r=r: mg.scatter_nd(x, torch.stack([i, i], 1), y[:, 0], r) for r in REDUCTIONS
    },
    **{
        f"gather_reduce-{r}": lambda x, y, i, r=r: mg.gather_reduce(x, i.roll(1), i, 4, y[:, 0], r)
        for r in ("add", "mean", "max", "min")
    },
    "slice_rows": lambda x, y, i: mg.slice_rows(x * y, 1, 1),
    "split_rows": lambda x, y, i: torch.mul(*mg.split_rows(x * y, [1, 2])),
    "relu": lambda x, y, i: mg.relu(x) * y,
    "abs": lambda x, y, i: mg.abs(x) * y,
    "minimum": lambda x, y, i: mg.minimum(x, y[0]),
    "maximum": lambda x, y, i: mg.maximum(x, y),
    "clamp": lambda x, y, i: mg.clamp(x, y - 0.5, 0.7),
    "where": lambda x, y, i: mg.where(i[:, None] > 0, x, y),
    "select_argmax": lambda x, y, i: mg.select_argmax(x, y, x * y, None),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def inputs(device):
    x, y = (torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    return x, y, torch.tensor([1, 0, 1], device=device)


def sum_all_ops(x, y, i):
    calls = [
        call for name, call in CALLS.items() if not (INTERPRETED and name.endswith(("-min", "-mul", "-mean", "-none")))
    ]
    return sum(call(x, y, i).square().sum() for call in calls)


@each_call
def test_first_and_second_derivatives(call, inputs):
    # The interpreter is slow, so there the Jacobians are checked through random projections.
    options = {"fast_mode": INTERPRETED, "check_undefined_grad": not INTERPRETED, "check_batched_grad": not INTERPRETED}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=not INTERPRETED, **options)
    assert torch.autograd.gradgradcheck(call, inputs, **options)


def test_batched_gradients(inputs):
    x, y, i = inputs

    def fn(x):
        return mg.slice_rows(mg.scatter_rows(y, i, mg.abs(mg.gather_rows(x, i)), "add"), 1, 2)

    jacobian = torch.autograd.functional.jacobian(fn, x, vectorize=True)
    torch.testing.assert_close(jacobian, torch.func.jacrev(fn)(x))


def test_products_have_second_derivatives_at_zeros(device):
    x = torch.tensor([[0.0, 2, 3, 0]], dtype=torch.float64, device=device, requires_grad=True)
    updates = torch.tensor([[2.0, 0, 0, 0], [3, 5, 0, 0]], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, u: mg.scatter_rows(x, [0, 0], u, "mul"), (x, updates), fast_mode=True)


@each_call
def test_torch_func(call, inputs):
    x, y, i = inputs

    def compute_loss(x, i):
        return call(x, y, i).square().sum()

    batch = torch.stack([x, x + 1]).detach(), torch.stack([i, 1 - i])
    with force_reference():
        expected = [run_with_gradients(compute_loss, *sample)[1] / -2 for sample in zip(*batch, strict=True)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        torch.testing.assert_close(torch.vmap(torch.func.grad(compute_loss))(*batch), torch.stack(expected))
    tangent = torch.randn_like(x)
    torch.testing.assert_close(
        torch.func.jvp(lambda x: compute_loss(x, i), (x,), (tangent,))[1], (expected[0] * tangent).sum()
    )
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(compute_loss(forward_ad.make_dual(x.detach(), tangent), i))
    torch.testing.assert_close(dual.tangent, (expected[0] * tangent).sum())


def test_an_out_of_bounds_index_under_vmap(device):
    with pytest.raises(IndexError, match="gather_rows: index 3"):
        torch.vmap(mg.gather_rows, (None, 0))(torch.ones(3, device=device), torch.tensor([[0], [3]], device=device))


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.inductor), True])
def test_compile(inputs, dynamic):
    torch.compiler.reset()
    backend = "inductor" if inputs[0].is_cuda and not dynamic else "aot_eager"
    compiled = torch.compile(sum_all_ops, fullgraph=True, dynamic=dynamic, backend=backend)
    torch.testing.assert_close(run_with_gradients(compiled, *inputs), run_with_gradients(sum_all_ops, *inputs))


def test_compile_with_a_plan_and_around_torch_func(inputs):
    x, _, i = inputs
    plan = mg.IndexPlan(i, 3)

    def compute_loss(x):
        return mg.gather_reduce(mg.embedding(plan, x, scale_grad_by_freq=True), plan, plan, 3).square().sum()

    expected = run_with_gradients(compute_loss, x)
    torch.testing.assert_close(
        run_with_gradients(torch.compile(compute_loss, fullgraph=True, backend="aot_eager"), x), expected
    )
    gradient = torch.func.grad(lambda x: mg.gather_rows(x, i).sum())
    assert_equal(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x.detach())[:, 0], [1, 2, 0])


def test_compile_accepts_numpy_scalar_operands(inputs):
    x, _, _ = inputs
    bound, one = np.float64(0), np.int64(1)

    def compute(x):
        return mg.clamp(x, bound, 1.0), mg.clamp(x, np.float32(0), one), mg.maximum(x, bound), mg.clamp(x, max=one)

    compiled = torch.compile(compute, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_with_gradients(compiled, x), run_with_gradients(compute, x))


class AllOps(torch.nn.Module):
    def forward(self, x, y, i):
        return sum_all_ops(x, y, i)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda args: torch.export.export(AllOps(), args).module(),
        lambda args: make_fx(sum_all_ops)(*args),
    ],
    ids=["export", "make_fx"],
)
def test_tracers_record_the_ops_not_their_results(inputs, trace):
    x, y, i = (t.detach() for t in inputs)
    torch.testing.assert_close(trace((x, y, i))(y, x, 1 - i), sum_all_ops(y, x, 1 - i))


def test_checked_inside_a_compiled_function(inputs):
    x, _, i = inputs
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    def gather_twice(x, i):
        with mg.checked():
            first = mg.gather_rows(x, i)
        return first + mg.gather_rows(x, i % 3)

    torch.testing.assert_close(run_with_gradients(gather_twice, x, i), run_with_gradients(lambda x: 2 * x[i], x))
    with pytest.raises(IndexError, match="gather_rows: index 3"):
        gather_twice(x, i + 2)
    assert graphs[0].count("minigrad.gather_checked") == graphs[0].count("minigrad.gather.default") == 1


def test_checkpointing(inputs):
    def compute_block(x, y, i):
        return mg.scatter_rows(x, i, mg.relu(mg.gather_rows(y, i)), "max")

    recomputed = run_with_gradients(lambda *a: checkpoint(compute_block, *a, use_reentrant=False), *inputs)
    torch.testing.assert_close(recomputed, run_with_gradients(compute_block, *inputs))


def test_autocast_promotes_mixed_operands(device):
    x, w = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        output = mg.index_add(x, 0, torch.tensor([0, 0], device=device), mg.relu(x @ w))
    output.sum().backward()
    assert_equal(output, torch.tensor([[5.0, 5], [1, 1]]))
    assert_equal(w.grad, torch.full((2, 2), 2.0))


def test_changing_the_index_before_backward_is_an_error(inputs):
    x, _, i = inputs
    output = mg.gather_rows(x, i).sum()
    i.zero_()
    try:
        output.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:  # the reference keeps a copy
        assert_equal(x.grad[:, 0], [1, 2, 0])


def test_lazily_negated_and_zero_tensors(device):
    negated = torch.tensor([1 + 2j, 3 - 4j], device=device).conj().imag
    assert_equal(mg.relu(negated), [0, 4])
    assert_equal(mg.gather_rows(negated, [0]), [-2])
    x = torch.ones(2, device=device, requires_grad=True)
    for output in (mg.relu(x), mg.gather_rows(x, [0]), mg.slice_rows(x, 0, 1)):
        # The gradient of sgn is a zero tensor with no storage.
        assert_equal(torch.autograd.grad(output.sgn().sum(), x)[0], [0, 0])


def test_subclasses_and_meta_tensors(device):
    class Tagged(torch.Tensor):
        pass

    x = torch.tensor([-1.0, 2], device=device).as_subclass(Tagged)
    output = mg.gather_rows(mg.relu(x), [1, 0])
    assert type(output) is Tagged
    assert output.tolist() == [2, 0]
    assert mg.gather_rows(torch.ones(3, 2, device="meta"), torch.zeros(5, dtype=torch.int64, device="meta")).shape == (
        5,
        2,
    )


def test_the_cpu_path_needs_neither_triton_nor_onnx():
    code = (
        "import sys, torch; sys.modules['triton'] = sys.modules['onnx'] = None; import minigrad as mg; "
        "x = torch.ones(2, requires_grad=True); mg.relu(mg.gather_rows(x, [0, 0])).sum().backward(); print(x.grad)"
    )
    result = subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True)
    assert result.stdout == "tensor([2., 0.])\n", result.stderr
