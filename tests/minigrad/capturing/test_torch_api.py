"""The installed PyTorch has the CUDA names, signatures and messages that `capture` uses. Most need no GPU."""

import ast
import inspect
import mmap
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import torch

import minigrad as mg
from minigrad.capturing import graphs, private, recorder

PACKAGE = Path(mg.__file__).parent
SOURCES = [*PACKAGE.glob("capturing/*.py"), *PACKAGE.glob("acceleration/*.py")]

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")


def resolve_torch_name(node):
    """Return the object that an expression such as `torch.cuda.Stream` names, or None for any other expression."""
    root, _, path = ast.unparse(node).partition(".")
    if root in ("torch", "_C") and path.replace(".", "").isidentifier():
        return attrgetter(path)(torch if root == "torch" else torch._C)
    return None


def test_torch_names_exist_and_accept_the_arguments():
    checked_calls = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute):
            resolve_torch_name(node)
        elif isinstance(node, ast.Call) and (name := ast.unparse(node.func)).startswith("torch.cuda."):
            target = resolve_torch_name(node.func)
            keywords = {keyword.arg: None for keyword in node.keywords}
            if target is not torch.cuda.CUDAGraph:  # its arguments depend on the version
                inspect.signature(target).bind(*node.args, **keywords)
                checked_calls.add(name)
    assert {"torch.cuda.memory_snapshot", "torch.cuda.use_mem_pool", "torch.cuda.Stream"} <= checked_calls


def test_optional_private_functions_exist():
    functions = private.capturing, graphs.current_device, graphs.current_stream
    assert all(map(callable, functions))
    for function in (private.stop_allocating_to_pool, private.release_pool):
        assert function.__doc__.count("arg") == 2  # the device and the pool, in pybind11's signature


@pytest.mark.filterwarnings("error")
def test_backend_settings_are_hashable():
    assert len({tuple(get() for get in private.BACKEND_SETTINGS) for _ in range(2)}) == 1


def test_the_messages_that_capture_matches_exist():
    library = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    if not library.exists():
        pytest.skip("needs libtorch_cuda.so")
    messages = ["The CUDA Graph is empty", *recorder._ADVICE.keys() - {"stream is capturing"}]  # that is the driver's
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        assert [message for message in messages if contents.find(message.encode()) < 0] == []


def test_a_graph_has_a_state_for_each_generator(monkeypatch):
    signature, generators = inspect.signature(torch.cuda.CUDAGraph.__new__), [torch.Generator() for _ in range(12)]
    cuda_graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", constructor := mock.Mock(return_value=cuda_graph))
    graph = graphs.Graph(torch.device("cpu"), generators)
    assert graph._record(lambda: 7) == 7
    assert cuda_graph.capture_begin.call_count == cuda_graph.capture_end.call_count == 2
    arguments = signature.bind(None, **constructor.call_args_list[0].kwargs).arguments
    registered = {call.args[0] for call in cuda_graph.register_generator_state.call_args_list}
    if "num_rng_states" in signature.parameters:
        assert arguments["num_rng_states"] > len(generators) and not registered
    else:
        assert registered == set(generators)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*register_generator_state")
def test_a_function_draws_from_many_generators(dev):
    generators = [torch.Generator(dev) for _ in range(12)]

    def draw():
        return torch.stack([torch.rand(4, device=dev, generator=generator) for generator in generators])

    results, captured = [], mg.capture(draw)
    for fn in (draw, captured):
        for seed, generator in enumerate(generators):
            generator.manual_seed(seed)
        results.append(torch.stack([fn() for _ in range(4)]))
    assert torch.equal(*results) and captured.capture_info().replays == 3
