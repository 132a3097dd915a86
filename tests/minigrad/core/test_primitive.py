"""`Primitive` and `MutatingPrimitive` on every route, through small ops that need what the built-in ops do not."""

from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from minigrad.core import router
from minigrad.core.primitive import MutatingPrimitive, Primitive, PrimitiveFunction
from tests.oracles import assert_equal, run_with_gradients

launch_log = []


def make_launcher(reference):
    """Mock a kernel launcher: it writes to memory without autograd or the version counters noticing."""

    def launch(*tensors):
        launch_log.append(reference)
        return reference(*[x.data for x in tensors])

    return launch


def compute_row_max(x):
    return tuple(x.max(1))


class RowMax(PrimitiveFunction):
    @staticmethod
    def save_context(ctx, arguments, output):
        ctx.save_for_backward(output[1])
        ctx.shape = arguments[0].shape

    @staticmethod
    def compute_gradients(ctx, maximum_grad, argmax_grad):
        return (maximum_grad.new_zeros(ctx.shape).scatter(1, ctx.saved_tensors[0][:, None], maximum_grad[:, None]),)


row_max = Primitive(
    "test_row_max(Tensor x) -> (Tensor, Tensor)",
    function=RowMax,
    differentiable_count=1,
    launcher=make_launcher(compute_row_max),
    reference=compute_row_max,
    fake=lambda x: (x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.int64)),
)


class MultiplyAdd(PrimitiveFunction):
    @staticmethod
    def save_context(ctx, arguments, output):
        ctx.save_for_backward(*arguments[1:])

    @staticmethod
    def compute_gradients(ctx, grad):
        a, b = ctx.saved_tensors
        return grad, grad * b, grad * a


launch_multiply_add = make_launcher(torch.addcmul)
multiply_add = Primitive(
    "test_multiply_add(Tensor x, Tensor a, Tensor b) -> Tensor",
    function=MultiplyAdd,
    differentiable_count=3,
    launcher=f"{__name__}:launch_multiply_add",
    reference=torch.addcmul,
    fake=lambda x, a, b: x.new_empty(x.shape),
)


def accumulate_square_reference(total, x):
    total.add_(x * x)


class AccumulateSquare(PrimitiveFunction):
    @staticmethod
    def save_context(ctx, arguments, output):
        ctx.save_for_backward(arguments[1])

    @staticmethod
    def compute_gradients(ctx, total_grad):
        return total_grad, 2 * ctx.saved_tensors[0] * total_grad


accumulate_square = MutatingPrimitive(
    "test_accumulate_square(Tensor(a!) total, Tensor x) -> ()",
    function=AccumulateSquare,
    differentiable_count=2,
    launcher=make_launcher(accumulate_square_reference),
    reference=accumulate_square_reference,
    fake=lambda total, x: None,
)


def scale_by_step_reference(x, step):
    return x * step.add_(1).clone()


class ScaleByStep(PrimitiveFunction):
    @staticmethod
    def save_context(ctx, arguments, output):
        ctx.save_for_backward(output[1])  # the updated `step`

    @staticmethod
    def compute_gradients(ctx, grad, step_grad):
        return (grad * ctx.saved_tensors[0],)


scale_by_step = MutatingPrimitive(
    "test_scale_by_step(Tensor x, Tensor(a!) step) -> Tensor",
    function=ScaleByStep,
    differentiable_count=1,
    launcher=make_launcher(scale_by_step_reference),
    reference=scale_by_step_reference,
    fake=lambda x, step: x.new_empty(x.shape),
)


@pytest.fixture(params=["kernels", "cpu", "reference", "compiled kernels", "compiled cpu"])
def on_route(request, monkeypatch):
    """A decorator that sends a function's ops along one route. CPU tensors reach the kernels as in the interpreter."""
    uses_kernels = request.param.endswith("kernels")
    monkeypatch.setattr(router, "INTERPRETED", request.param == "reference" or uses_kernels)
    monkeypatch.setattr(router, "HAS_TRITON", True)
    launch_log.clear()

    def wrap(function):
        if request.param.startswith("compiled"):
            torch.compiler.reset()
            return torch.compile(function, fullgraph=True, backend="aot_eager")

        def call(*arguments):
            with router.force_reference() if request.param == "reference" else nullcontext():
                return function(*arguments)

        return call

    yield wrap
    assert bool(launch_log) == uses_kernels


def create_inputs(count, requires_grad=False):
    return [torch.randn(3, 4, dtype=torch.float64, requires_grad=requires_grad) for _ in range(count)]


def accumulate_into_views(accumulate, total, x):
    total = total * 1
    accumulate(total[1:], x[1:])
    accumulate(total[:, 0], x[:, 1])
    return total


def test_several_outputs(on_route):
    (x,), function = create_inputs(1), on_route(lambda x: row_max(x))
    torch.testing.assert_close(function(x), compute_row_max(x))
    torch.testing.assert_close(run_with_gradients(function, x), run_with_gradients(compute_row_max, x))


def test_three_differentiable_inputs(on_route):
    inputs, function = create_inputs(3), on_route(lambda *inputs: multiply_add(*inputs))
    torch.testing.assert_close(function(*inputs), torch.addcmul(*inputs))
    torch.testing.assert_close(run_with_gradients(function, *inputs), run_with_gradients(torch.addcmul, *inputs))


def test_mutation_increments_only_the_mutated_version_counter(on_route):
    total, x = create_inputs(2)
    expected, pointer = total + x * x, total.data_ptr()
    stale_loss = (total * torch.ones((), requires_grad=True)).sum()
    assert on_route(lambda total, x: accumulate_square(total, x))(total, x) is None
    assert_equal(total, expected)
    assert total.data_ptr() == pointer and total._version > 0 and x._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def test_mutation_of_a_parameter_under_no_grad(on_route):
    parameter, x = create_inputs(2, requires_grad=True)
    expected = parameter + x * x
    with torch.no_grad():
        on_route(lambda total, x: accumulate_square(total, x))(parameter, x)
    assert_equal(parameter, expected)
    assert parameter.is_leaf and parameter._version > 0


def test_gradients_flow_through_mutated_views(on_route):
    inputs = create_inputs(2)
    actual = run_with_gradients(on_route(lambda *inputs: accumulate_into_views(accumulate_square, *inputs)), *inputs)
    expected = run_with_gradients(lambda *inputs: accumulate_into_views(accumulate_square_reference, *inputs), *inputs)
    torch.testing.assert_close(actual, expected)


def test_a_mutated_buffer_beside_a_differentiable_output(on_route):
    x, step = torch.ones(2, requires_grad=True), torch.zeros(())
    function = on_route(lambda x, step: scale_by_step(x, step))
    first, second = function(x, step), function(x, step)
    (first + 10 * second).sum().backward()
    assert_equal(x.grad, [21, 21])
    assert step.item() == 2 and step._version >= 2 and not step.requires_grad
    assert_equal(function(x.detach(), step), [3, 3])


@pytest.mark.parametrize("uses_kernels", [False, True])
def test_a_leaf_that_requires_grad_is_not_mutated(monkeypatch, uses_kernels):
    monkeypatch.setattr(router, "INTERPRETED", uses_kernels)
    leaf = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        accumulate_square(leaf, torch.ones(2))
    assert_equal(leaf, [1, 1])


@pytest.mark.parametrize("uses_kernels", [False, True])
def test_higher_order_and_batched_gradients(monkeypatch, uses_kernels):
    monkeypatch.setattr(router, "INTERPRETED", uses_kernels)

    def compute(x, a, b):
        return row_max(accumulate_into_views(accumulate_square, multiply_add(x, a, b), a))[0]

    inputs = create_inputs(3, requires_grad=True)
    assert torch.autograd.gradcheck(compute, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(compute, inputs)


def test_tracers_record_the_mutating_op_unless_a_gradient_is_required():
    for requires_grad, name in ((False, "test_scale_by_step."), (True, "test_scale_by_step_functional.")):
        graph = make_fx(lambda x, step: scale_by_step(x, step))(
            torch.ones(2, requires_grad=requires_grad), torch.ones(())
        )
        assert f"minigrad.{name}default" in graph.code


@pytest.mark.parametrize(
    ("name", "input_count", "requires_grad"),
    [
        ("test_row_max", 1, True),
        ("test_multiply_add", 3, True),
        ("test_accumulate_square", 2, False),
        ("test_accumulate_square_functional", 2, True),
    ],
)
def test_opcheck(name, input_count, requires_grad):
    op = getattr(torch.ops.minigrad, name).default
    assert set(torch.library.opcheck(op, tuple(create_inputs(input_count, requires_grad))).values()) == {"SUCCESS"}


def test_primitive_rejects_a_mutating_schema():
    with pytest.raises(ValueError, match="MutatingPrimitive"):
        Primitive(
            "test_fill(Tensor(a!) x) -> ()", function=RowMax, differentiable_count=0, launcher="", reference=id, fake=id
        )
