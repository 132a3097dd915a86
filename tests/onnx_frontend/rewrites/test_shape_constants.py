"""Values that depend only on shapes are computed once for each signature."""

import pickle

import pytest
import torch

import minigrad as mg
from minigrad.onnx_frontend import op
from minigrad.onnx_frontend.registry import LOWERINGS
from minigrad.onnx_frontend.runtime import optimized_program
from tests.onnx_frontend.graphs import make_tiny_transformer, make_tokens, parse_model, randn, to_f32, to_i64
from tests.onnx_frontend.rewrites.checks import count_calls

RAMP = """(float[N] x) => (y, ramp) <int64 zero = {0}, int64 one = {1}> { n = Size(x) steps = Range(zero, n, one)
    ramp = Cast<to = 1>(steps) y = Mul(x, ramp) }"""


def make_ones(n, device):
    return torch.ones(n, device=device)


def test_a_repeated_call_does_no_shape_arithmetic(device):
    module = mg.load_onnx(make_tiny_transformer(), device)
    assert not {"Shape", "Range", "Concat", "CheckIndices"} & set(count_calls(module))
    inputs = {size: [torch.tensor(x, device=device) for x in make_tokens(*size)] for size in [(2, 5), (5, 2), (1, 9)]}
    first = {size: module(*tensors) for size, tensors in inputs.items()}
    module._program.optimized.code.namespace["main"] = None
    assert all(torch.equal(module(*tensors), first[size]) for size, tensors in inputs.items())


def test_cached_values_cannot_be_mutated_through_an_output(device):
    module = mg.load_onnx(parse_model(RAMP), device)
    for _ in range(3):
        y, ramp = module(make_ones(3, device))
        assert y.tolist() == ramp.tolist() == [0, 1, 2]
        ramp.zero_()


def test_the_cache_handles_inference_mode_dtype_changes_and_pickling(device):
    module = mg.load_onnx(parse_model(RAMP), device)
    with torch.inference_mode():
        module(make_ones(3, device))
    x = make_ones(3, device).requires_grad_()
    module(x)[0].sum().backward()
    assert x.grad.tolist() == [0, 1, 2]
    assert pickle.loads(pickle.dumps(module)).double()(x.double())[1].dtype == torch.float64


def test_a_new_weight_shape_invalidates_the_cache(device):
    text = (
        "(float[N] x) => (y) { n = Size(w) count = Cast<to = 1>(n) s = ReduceSum(w) m = Div(s, count) y = Add(x, m) }"
    )
    module = mg.load_onnx(parse_model(text, w=to_f32([2, 4])), device)
    assert module(make_ones(1, device)).item() == 4
    module.w = torch.nn.Parameter(3 * make_ones(5, device))
    assert module(make_ones(1, device)).item() == 4


@pytest.mark.parametrize(
    "node", ["selected = NonZero(x)", "selected = Unique(x)", "selected = com.example.Positive(x)"]
)
def test_a_data_dependent_shape_is_not_cached(device, monkeypatch, node):
    monkeypatch.setitem(LOWERINGS, ("com.example", "Positive"), [])
    op("Positive", domain="com.example")(lambda x: x[x > 0])
    proto = parse_model(f"(float[3] x) => (y) {{ {node} y = Size(selected) }}")
    proto.opset_import.add(domain="com.example", version=1)
    module = mg.load_onnx(proto, device)
    assert [module.run({"x": x})["y"] for x in ([1, 2, 3], [1, 2, 3], [0, 1, 1], [1, 2, 3])] == [3, 3, 2, 3]


def test_a_shape_that_is_an_input_is_not_cached(device):
    text = "(float[6] x, int64[2] target) => (y) { r = Reshape(x, target) y = Shape(r) }"
    module = mg.load_onnx(parse_model(text), device)
    for target in ([2, 3], [2, 3], [2, 3], [6, 1]):
        assert module.run({"x": randn(6), "target": to_i64(target)})["y"].tolist() == target


def test_the_cache_size_is_bounded(device, monkeypatch):
    monkeypatch.setattr(optimized_program, "MAX_CACHED_BYTES", 1000)
    module = mg.load_onnx(parse_model(RAMP), device)
    for n in (100, 101, 102, 300, 100):
        assert module(make_ones(n, device))[0].tolist() == list(range(n))
    assert 0 < sum(entry.nbytes for entry in module._shape_constant_cache._entries.values()) <= 1000


@pytest.mark.gpu
def test_run_replays_a_repeated_signature(device):
    module, cpu_module = mg.load_onnx(make_tiny_transformer(), device), mg.load_onnx(make_tiny_transformer())
    for step, length in enumerate([5, 6, 5, 5, 5, 7, 5, 5]):
        ids, mask = make_tokens(2, length)
        feeds = {"ids": (ids + step) % 10, "mask": mask}
        torch.testing.assert_close(module.run(feeds)["y"], cpu_module.run(feeds)["y"])
        for copy in (module, cpu_module):
            copy.get_parameter("embed.words.weight").data.mul_(0.9)
    assert module._graph_cache.captured.capture_info().replays >= 3
    with pytest.raises(IndexError, match="index 19"):
        module.run({"ids": ids * 0 + 19, "mask": mask})
    assert pickle.loads(pickle.dumps(module)).run(feeds)["y"].shape == (2, 5, 8)


@pytest.mark.gpu
def test_a_cuda_graph_retains_the_cached_values_that_it_reads(device, monkeypatch):
    monkeypatch.setattr(optimized_program, "MAX_SIGNATURE_COUNT", 1)
    module, x, graph = mg.load_onnx(parse_model(RAMP), device), make_ones(3, device), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        y, _ = module(x)
    allocations = [module(make_ones(n, device))[0] + 7 for n in range(4, 20)]
    graph.replay()
    assert y.tolist() == [0, 1, 2] and len(allocations) == 16


@pytest.mark.gpu
def test_a_captured_module_trains(device):
    modules = [mg.load_onnx(make_tiny_transformer(), device) for _ in range(2)]
    inputs = [torch.tensor(x, device=device) for x in make_tokens(2, 5)]

    def train(module, wrap):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)

        def step(*inputs):
            optimizer.zero_grad()
            module(*inputs).square().mean().backward()
            optimizer.step()

        step = wrap(step)
        for _ in range(6):
            step(*inputs)
        return step

    train(modules[0], lambda step: step)
    assert train(modules[1], mg.capture).capture_info().replays >= 3
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict())
