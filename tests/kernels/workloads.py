"""Small workloads that together launch every kernel. Each maps a length to a function and its inputs.

`python -m tests.kernels.workloads [NAME ...]` compares GPU and CPU results, for use under compute-sanitizer.
"""

import sys
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import minigrad as mg
from minigrad.embeddings import embedding_bag
from minigrad.kernels.codegen.primitives import PRIMITIVES
from tests.oracles import REDUCTIONS, run_with_gradients

HALF = torch.float16
DEFAULT_LENGTH, RADIX_LENGTH = 3000, 70_000  # indices of these lengths are merge sorted and radix sorted


def create_index(bound, *shape):
    return torch.randint(bound, shape)


def create_values(*shape, dtype=torch.float32):
    """Return multiples of 0.5, whose sums are exact."""
    return (torch.randint(-3, 4, shape) / 2).to(dtype)


def make_gradient_workload(fn, *inputs):
    return partial(run_with_gradients, fn), *inputs


def load_model_function(text, **shapes):
    """Return an ONNX model with float16 weights of `shapes`, as a function of tensors on any device."""
    from tests.onnx_frontend.graphs import parse_model

    model = parse_model(text, 20, **{name: create_values(*shape).numpy() / 4 for name, shape in shapes.items()})
    module = cache(lambda device: mg.load_onnx(model, device, HALF).requires_grad_(False))
    return lambda *inputs: module(inputs[0].device)(*inputs)


def run_scatters(x, index, updates):
    return [mg.scatter_nd(x, index, updates, reduce) for reduce in REDUCTIONS if reduce != "min"]


def make_gather_reduce_workload(reduce, length):
    def fn(x, src, dst, weight):
        return mg.gather_reduce(x, src, dst, 9, weight, reduce)

    return make_gradient_workload(
        fn, create_values(9, 8), create_index(9, length), create_index(9, length), create_values(length)
    )


def make_embedding_bag_workload(mode, length):
    def fn(table, index, offsets, *weights):
        return embedding_bag(index, table, offsets, mode=mode, per_sample_weights=next(iter(weights), None))

    return make_gradient_workload(
        fn,
        torch.randn(50, 24),
        create_index(50, length),
        torch.tensor([0, 0, 7, length - 1]),
        *[create_values(length)] * (mode == "sum"),
    )


@mg.fuse
def call_math_functions(x, y):
    unary = [
        getattr(torch, name)(x + (name == "acosh"))
        for name, code in PRIMITIVES.items()
        if "libdevice" in code and "1}" not in code
    ]
    binary = [f(x, y) for f in (torch.atan2, torch.fmod, torch.pow, torch.div, torch.maximum, torch.minimum)]
    return sum(unary) + sum(binary) + x.sqrt() + F.gelu(x, approximate="tanh")


def make_replay_buffer_workload(prioritized, length):
    def fn(obs, act, index, priorities):
        fields = {"obs": ((17,), HALF), "act": ((), torch.int64)}
        buffer = mg.ReplayBuffer(5000, fields, obs.device, prioritized=prioritized)
        buffer.add(obs=obs, act=act)
        buffer[index] = {"obs": -obs, "act": act}
        if prioritized:
            buffer.update_priorities(index, priorities)
            buffer.update_priorities(index[:50], priorities[:50])
        batch, sampled_index, _ = buffer.sample_with_weights(length, generator=torch.Generator(obs.device))
        return buffer[index], batch["obs"] - buffer[sampled_index]["obs"]

    return fn, create_values(length, 17), create_index(99, length), create_index(2000, length), torch.rand(length)


def make_matmul_workload(length):
    text = "(float[M, 72] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }"
    return load_model_function(text, w=(72, 40), b=(40,)), create_values(length, 72, dtype=HALF)


def make_convolution_workload(length):
    text = """(float[N, 3, H, W] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem)
        p = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(a)
        y = Conv<pads = [1, 1, 1, 1], group = 8>(p, depthwise)
    }"""
    fn = load_model_function(text, stem=(8, 3, 3, 3), depthwise=(8, 1, 2, 2))
    return fn, create_values(length // 1000, 3, 14, 11, dtype=HALF)


def make_attention_workload(length):
    text = """(float[B, M, D] q, float[B, N, D] k, float[B, N, D] v, float[B, M, N] bias, bool[B, M, N] mask) => (y) {
        t = Transpose<perm = [0, 2, 1]>(k)
        r = MatMul(q, t)
        low = Constant<value = float {-30}>()
        m = Where(mask, r, low)
        s = Add(m, bias)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    module, query_count, key_count = load_model_function(text), length // 40, 90

    def fn(q, k, v, bias, mask):
        return run_with_gradients(lambda *operands: module(*operands, bias, mask), q, k, v)

    operands = [create_values(2, size, 32, dtype=HALF) / 2 for size in (query_count, key_count, key_count)]
    return (
        fn,
        *operands,
        create_values(2, query_count, key_count, dtype=HALF),
        create_index(4, 2, query_count, key_count) > 0,
    )


WORKLOADS = {
    "gather": lambda length: make_gradient_workload(
        mg.gather_rows, create_values(5000, 64, dtype=torch.bfloat16), create_index(5000, length)
    ),
    "radix sort": lambda length: make_gradient_workload(
        mg.gather_rows, create_values(5000, 64, dtype=torch.bfloat16), create_index(5000, RADIX_LENGTH + length)
    ),
    "scatter": lambda length: (
        run_scatters,
        create_values(900, 8),
        create_index(8, length, 2) * create_index(2, length, 1),
        create_values(length).sign(),
    ),
    "overwrite": lambda length: (
        mg.scatter_rows,
        create_values(900, 8),
        create_index(900, RADIX_LENGTH + length),
        create_values(RADIX_LENGTH + length, 8),
    ),
    "fixed point": lambda length: (
        partial(mg.scatter_rows, reduce="add"),
        create_values(9000, 3),
        create_index(9000, length),
        create_values(length, 3),
    ),
    "edges": partial(make_gather_reduce_workload, "max"),
    "bags": partial(make_embedding_bag_workload, "sum"),
    "bag maxima": partial(make_embedding_bag_workload, "max"),
    "slices": lambda length: make_gradient_workload(
        lambda x: mg.split_rows(x, [length - 2, 2])[0], create_values(length, 8)
    ),
    "relu": lambda length: make_gradient_workload(mg.relu, create_values(length, dtype=HALF)),
    "clamp": lambda length: make_gradient_workload(
        lambda x, low: mg.clamp(x, low, 0.5 * length), create_values(length, 8), create_values(8)
    ),
    "column": lambda length: make_gradient_workload(
        mg.minimum, create_values(length // 50, 301, dtype=HALF), create_values(length // 50, 1, dtype=HALF)
    ),
    "final sums": lambda length: make_gradient_workload(
        mg.fuse(lambda x, row, scale: x * row * scale), create_values(length, 8), create_values(8), create_values()
    ),
    "fuse": lambda length: make_gradient_workload(
        mg.fuse(lambda x, y: (x.clamp(-1 / length, length).exp() * y).mean()),
        create_values(length, 8),
        create_values(length, 8),
    ),
    "fuse rows": lambda length: make_gradient_workload(
        mg.fuse(lambda x, w: F.gelu(x.float() / x.float().amax(-1, keepdim=True) + w) * (length / 7)),
        torch.rand(length, 64).bfloat16(),
        create_values(1, 64),
    ),
    "math functions": lambda length: (call_math_functions, torch.rand(length) * 0.9 + 0.05, torch.rand(length) + 0.5),
    "sapply": lambda length: make_gradient_workload(
        lambda x, index: mg.sapply(
            lambda i, x, index: x[index[i], : index[i + 1]].sum() + x[i] @ x[index[i]], range(length), x, index
        ),
        create_values(length, 8),
        create_index(8, length + 1),
    ),
    "segments": lambda length: make_gradient_workload(
        lambda v, offsets: mg.sapply(
            lambda i, v, offsets: v[offsets[i] : offsets[i + 1]].amax(), range(length), v, offsets
        ),
        create_values(length * 7),
        F.pad(create_index(7, length) + 1, (1, 0)).cumsum(0),
    ),
    "buffer": partial(make_replay_buffer_workload, False),
    "priorities": partial(make_replay_buffer_workload, True),
    "matmul": make_matmul_workload,
    "convolutions": make_convolution_workload,
    "attention": make_attention_workload,
}


def prepare_workload(name, device, length=DEFAULT_LENGTH):
    """Return the workload's function, which returns a list of tensors, and its inputs on `device`."""
    torch.default_generator.manual_seed(0)
    fn, *inputs = WORKLOADS[name](length)
    return lambda *arguments: tree_leaves(fn(*arguments)), [x.to(device) for x in inputs]


def assert_matches_cpu(results, fn, inputs):
    for actual, expected in zip(results, fn(*(x.cpu() for x in inputs)), strict=True):
        tolerance = 0 if not actual.is_floating_point() else max(4 * torch.finfo(actual.dtype).eps, 1e-5)
        scale = expected.abs().max().item()
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance * scale)


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        fn, inputs = prepare_workload(name, "cuda")
        assert_matches_cpu(fn(*inputs), fn, inputs)
        print(name, "matches the CPU", flush=True)
