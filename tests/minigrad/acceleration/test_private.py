"""The private PyTorch names in `acceleration/private.py` behave as `accelerate` expects. No test needs a GPU."""

import inspect

import torch
from torch.profiler import ProfilerActivity, profile

from minigrad.acceleration import private, scatters


def test_the_index_put_op_has_the_parameters_of_its_override():
    schema = getattr(torch.ops.aten, private.INDEX_PUT_OP_NAME).default._schema
    assert [argument.name for argument in schema.arguments] == ["self", "indices", "values", "accumulate", "unsafe"]
    assert len(inspect.signature(scatters.run_index_put_).parameters) == len(schema.arguments)


def test_index_put_and_the_gradient_of_a_subscript_run_the_index_put_op():
    x, index = torch.ones(3, requires_grad=True), torch.tensor([1, 1])
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        x[index].sum().backward()
        x.index_put((index,), torch.ones(2), accumulate=True)
        x.detach().index_put_((index,), torch.ones(2), accumulate=True)
    assert [event.name for event in profiler.events()].count(f"aten::{private.INDEX_PUT_OP_NAME}") == 3


def test_destroy_library_removes_registrations_immediately():
    library = torch.library.Library("minigrad_test_private", "DEF")
    library.define("identity(Tensor x) -> Tensor")
    assert hasattr(torch.ops.minigrad_test_private, "identity")
    private.destroy_library(library)
    assert not hasattr(torch.ops.minigrad_test_private, "identity")


def test_disable_dynamo_tracing_skips_a_function_and_its_callees():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    def double(x):
        return x * 2

    def double_and_increment(x):
        return double(x) + 1

    private.disable_dynamo_tracing(double_and_increment)
    call_at_graph_break = torch.compiler.disable(lambda x: double_and_increment(x), recursive=False)
    output = torch.compile(lambda x: call_at_graph_break(x), backend=record_graph)(torch.ones(2))
    assert output.tolist() == [3, 3] and not graphs
